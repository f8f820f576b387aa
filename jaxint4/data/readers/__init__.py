"""Reading rows from files, tables and lists."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxint4.core.checks import Location, local_path
from jaxint4.data.columns import Columns, chosen_columns, columns_of, plain
from jaxint4.data.readers.columnar import is_columnar, parquet_records, table_records, unboxed
from jaxint4.data.readers.csv_rows import csv_records, find_header
from jaxint4.data.readers.json_rows import json_records
from jaxint4.data.readers.text_files import MOST_TEXT_BYTES, read_lines
from jaxint4.data.rows import Row, parse_row

Data = Location | Iterable[Any]

_JSON, _CSV, _TEXT = (".jsonl", ".json", ".ndjson"), (".csv", ".tsv"), (".txt", ".md", ".text")
ROW_SUFFIXES = (*_JSON, *_CSV, ".parquet")


def iter_rows(
    data: Data, prompt_column: str | None = None, completion_column: str | None = None
) -> Iterator[Row]:
    """Yields the rows of a file, a table or a list. A bad one is an error that gives its number."""
    chosen = chosen_columns(prompt_column, completion_column)
    if isinstance(data, Mapping):
        raise TypeError(
            "The data is a file, a table or a list of rows, but this is one dict. Of a dataset "
            'with several splits, choose one, as in dataset["train"].'
        )
    if isinstance(data, str | os.PathLike):
        name = str(path := local_path(data))
        unit, records = _file_records(path, chosen)
    else:
        name, unit = "The data", "row"
        records = enumerate(table_records(data) if is_columnar(data) else map(unboxed, data), 1)
    at = None
    for at, record in records:
        yield parse_row(record, chosen, f"{name}, {unit} {at}")
    if at is None:
        raise ValueError(f"{name} holds no examples.")


def holds_rows(path: Path, chosen: Columns = ()) -> bool:
    """Whether a file is rows and not one text. Spreadsheets save tables as .txt too."""
    if path.suffix.lower() not in _TEXT or not path.is_file():
        return path.suffix.lower() in ROW_SUFFIXES
    try:
        header = find_header(path, chosen)
    except ValueError:
        return False
    # Commas followed by spaces suggest prose, and a table further down suggests Markdown.
    is_first = not any(map(str.strip, itertools.islice(read_lines(path), header.line - 1)))
    is_markdown = header.separator == "|" and not header.cells[0]
    is_table = header.separator == "\t" or (is_first and not (header.is_spaced or is_markdown))
    return is_table and len(columns_of(header.names, chosen) or ()) > 1


def is_readable(data: Any) -> bool:
    """Whether this is data for `iter_rows`, as opposed to token ids, examples or batches."""
    if isinstance(data, str | os.PathLike) or is_columnar(data):
        return True
    first = data[0] if isinstance(data, Sequence) and data else None
    if isinstance(first, Mapping):
        return "tokens" not in first or columns_of(map(plain, first), ()) is not None
    return isinstance(first, str)


def _file_records(path: Path, chosen: Columns) -> tuple[str, Iterable[tuple[int | str, Any]]]:
    """Returns the unit of the row numbers, "line" or "row", and the numbered rows."""
    suffix = path.suffix.lower()
    path.stat()  # a mistyped name is the likeliest mistake
    if suffix not in ROW_SUFFIXES + _TEXT:
        raise ValueError(
            f"The name of {path} must end in one of {', '.join(ROW_SUFFIXES + _TEXT)}. "
            "From a spreadsheet, save it as CSV in UTF-8."
        )
    if suffix == ".parquet":
        return "row", enumerate(parquet_records(path), 1)
    if suffix in _JSON:
        return "line", json_records(path)
    if chosen or holds_rows(path):
        return "line", csv_records(path, chosen)
    text = "".join(read_lines(path, MOST_TEXT_BYTES))
    if re.match(r'[\s\[]*+\{\s*"[^"\n]*"\s*:', text):
        raise ValueError(f"{path} is named as plain text, but holds JSON. Rename it to .jsonl.")
    return "line", [(1, text.rstrip().lstrip("\n"))] if text.strip() else []
