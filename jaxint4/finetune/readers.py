"""Reading rows from JSON Lines, JSON, CSV and plain text."""

import csv
import io
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxint4.finetune.rows import Columns, Row, columns_of, parse_row, plain, unknown_columns

Data = str | os.PathLike[str] | Iterable[Any]
Records = Iterator[tuple[int, Any]]

_JSON, _TABLES, _TEXT = (".jsonl", ".json", ".ndjson"), (".csv", ".tsv"), (".txt", ".md", ".text")
_ROWS_ABOVE_HEADER = 20
_SPACE = re.compile(r"[\s\ufeff]*")  # files joined with `cat` keep each one's byte-order mark


def read_rows(
    data: Data, prompt_column: str | None = None, completion_column: str | None = None
) -> list[Row]:
    """Returns every row of a file, or of a list of dicts or texts. A bad one is an error."""
    if (prompt_column is None) != (completion_column is None):
        raise ValueError("Name both the prompt column and the completion column, or neither.")
    chosen = () if prompt_column is None else (plain(prompt_column), plain(completion_column))
    if len(set(chosen)) == 1:
        raise ValueError("The prompt column and the completion column must differ.")
    if isinstance(data, str | os.PathLike):
        path = Path(data).expanduser()
        name, unit, records = str(path), "line", _records(path, chosen)
    else:
        name, unit, records = "The data", "row", enumerate(data, 1)
    if not (rows := [parse_row(row, chosen, f"{name}, {unit} {at}") for at, row in records]):
        raise ValueError(f"{name} holds no examples.")
    return rows


def _records(path: Path, chosen: Columns) -> Records:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from error
    if "\0" in text:
        raise ValueError(f"{path} holds null bytes, so it is not UTF-8 text. Save it as UTF-8.")
    suffix = path.suffix.lower()
    if suffix in _JSON:
        return _json_records(path, text)
    if suffix in _TABLES:
        return _table_records(path, text, chosen)
    if suffix not in _TEXT:
        raise ValueError(
            f"The name of {path} must end in one of {', '.join(_JSON + _TABLES + _TEXT)}."
        )
    if chosen:
        raise ValueError(f"{path} is named as plain text, which has no columns. Is it a .csv?")
    if re.match(r'[\s\[]*\{\s*"[^"\n]*"\s*:', text):
        raise ValueError(f"{path} is named as plain text, but holds JSON. Rename it to .jsonl.")
    return iter([(1, text.rstrip().lstrip("\n"))] if text.strip() else [])


def _json_records(path: Path, text: str) -> Records:
    """The items of one array, or else one value after another."""
    # A number is kept as it was written: 1.50 is not 1.5 to a language model.
    decoder = json.JSONDecoder(parse_float=str, parse_int=str)
    line, counted = 1, 0

    def skip(at: int) -> int:
        return _SPACE.match(text, at).end()  # type: ignore[union-attr]

    at = skip(0)
    in_array = text.startswith("[", at)
    at = skip(at + in_array)
    while not text.startswith("]", at) if in_array else at < len(text):
        line, counted = line + text.count("\n", counted, at), at
        try:
            record, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}, column {error.colno}"
            raise ValueError(f"{path}, line {line}: bad JSON. {error.msg}: {where}.") from None
        except RecursionError:
            raise ValueError(f"{path}, line {line}: the JSON is nested too deeply.") from None
        yield line, record
        at = skip(end)
        at = skip(at + text.startswith(",", at))
    if in_array and skip(at + 1) < len(text):
        line += text.count("\n", counted, at)
        raise ValueError(f"{path}, line {line}: text follows the list. Each row must be an object.")


def _table_records(path: Path, text: str, chosen: Columns) -> Records:
    limit = csv.field_size_limit(max(len(text), csv.field_size_limit()))
    try:
        separator, header_line, header = _find_header(path, text, chosen)
        rows = [row for row in _table_rows(path, text, separator) if row[0] > header_line]
    finally:
        csv.field_size_limit(limit)
    names = list(map(plain, header))
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"{path}, line {header_line}: two columns are named {twice[0]!r}.")
    width = max(i for i, name in enumerate(names) if name) + 1
    for line, cells in rows:
        if any(cell.strip() for cell in cells[width:]):
            raise ValueError(
                f"{path}, line {line}: {len(cells)} cells under {width} column names. "
                f"Put quotes around text that holds {separator!r}."
            )
        if list(map(plain, cells)) != names:  # joined files repeat their header
            yield (
                line,
                dict(zip(names, [cell.strip() for cell in cells] + [""] * width, strict=False)),
            )


def _find_header(path: Path, text: str, chosen: Columns) -> tuple[str, int, list[str]]:
    """The header is the first row that names the columns, under whichever separator."""
    found = []
    for separator in "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|":
        rows = _table_rows(path, text, separator, strict=False)
        found += [(separator, *row) for row in itertools.islice(rows, _ROWS_ABOVE_HEADER)]
    if not found:
        raise ValueError(f"{path} holds no examples.")
    found.sort(key=lambda row: (row[1], -len(row[2])))
    if headers := [row for row in found if columns_of(row[2], chosen)]:
        return headers[0]
    _, line, cells = next((row for row in found if sum(map(bool, row[2])) > 1), found[0])
    raise ValueError(f"{path}, line {line}: {unknown_columns(cells, chosen)}")


def _table_rows(
    path: Path, text: str, separator: str, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """Yields the rows that are not empty, each with the line that it starts on."""
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict
    )
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: a quote is out of place ({error}).") from None
