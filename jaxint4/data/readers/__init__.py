"""Reading rows from JSON Lines, JSON, CSV and plain text."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxint4.data.readers.csv_rows import SEPARATORS, table_records
from jaxint4.data.readers.json_rows import json_records
from jaxint4.data.readers.text_files import MOST_TEXT_BYTES, read_lines
from jaxint4.data.rows import Columns, Row, columns_of, parse_row, plain

Data = str | os.PathLike[str] | Iterable[Any]
Records = Iterator[tuple[int, Any]]

_JSON, _TABLES, _TEXT = (".jsonl", ".json", ".ndjson"), (".csv", ".tsv"), (".txt", ".md", ".text")
ROW_SUFFIXES = _JSON + _TABLES


def read_rows(
    data: Data, prompt_column: str | None = None, completion_column: str | None = None
) -> list[Row]:
    """Returns every row of a file, or of a list of dicts or texts. A bad one is an error."""
    return list(iter_rows(data, prompt_column, completion_column))


def iter_rows(
    data: Data, prompt_column: str | None = None, completion_column: str | None = None
) -> Iterator[Row]:
    """As `read_rows`, one at a time, in memory that does not grow with their number."""
    if (prompt_column is None) != (completion_column is None):
        raise ValueError("Name both the prompt column and the completion column, or neither.")
    chosen = () if prompt_column is None else (plain(prompt_column), plain(completion_column))
    if len(set(chosen)) == 1:
        raise ValueError("The prompt column and the completion column must differ.")
    if isinstance(data, Mapping):
        raise TypeError("The data is a file or a list of rows, but this is one dict.")
    if isinstance(data, str | os.PathLike):
        path = Path(data).expanduser()
        name, unit, records = str(path), "line", _records(path, chosen)
    else:
        name, unit, records = "The data", "row", enumerate(data, 1)
    at = None
    for at, record in records:
        yield parse_row(record, chosen, f"{name}, {unit} {at}")
    if at is None:
        raise ValueError(f"{name} holds no examples.")


def _records(path: Path, chosen: Columns) -> Records:
    suffix = path.suffix.lower()
    if suffix in _JSON:
        return json_records(path)
    if suffix not in _TABLES + _TEXT:
        path.stat()  # a mistyped name is the likelier mistake
        raise ValueError(
            f"The name of {path} must end in one of {', '.join(ROW_SUFFIXES + _TEXT)}. "
            "From a spreadsheet, save it as CSV in UTF-8."
        )
    if suffix in _TABLES or chosen or _starts_with_header(path):
        return table_records(path, chosen)
    text = "".join(read_lines(path, MOST_TEXT_BYTES))
    if re.match(r'[\s\[]*+\{\s*"[^"\n]*"\s*:', text):
        raise ValueError(f"{path} is named as plain text, but holds JSON. Rename it to .jsonl.")
    return iter([(1, text.rstrip().lstrip("\n"))] if text.strip() else [])


def _starts_with_header(path: Path) -> bool:
    """Spreadsheets save tab-separated tables as .txt."""
    first = next(filter(str.strip, read_lines(path)), "")[:4096].replace('"', "")
    cells = (first.split(separator) for separator in SEPARATORS)
    # Prose has commas too, but spaces after them.
    names = ([c for c in one if not c.startswith(" ")] for one in cells)
    return any(len(columns_of(one, ()) or ()) > 1 for one in names)
