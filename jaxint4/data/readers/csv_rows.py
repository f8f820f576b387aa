"""The rows of a CSV or TSV file, as spreadsheets save it."""

import collections
import csv
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from jaxint4.data.readers.text_files import MOST_ROW_CHARACTERS, read_lines, too_long
from jaxint4.data.rows import Columns, columns_of, plain, unknown_columns

SEPARATORS = ",;\t|"
MOST_COLUMNS = 16_384
_LINES_SEARCHED, _ROWS_SEARCHED = 200, 20  # for the header


def table_records(path: Path, chosen: Columns) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields each row's cells by their column's name, with the line that it starts on."""
    lines, top, size = read_lines(path), list[str](), 0
    while size <= MOST_ROW_CHARACTERS and len(top) < _LINES_SEARCHED and (text := next(lines, "")):
        top.append(text)
        size += len(text)
    separator, header_line, header = _find_header(path, top, chosen)
    names = _names(f"{path}, line {header_line}", header)
    for line, cells in _rows(path, itertools.chain(top, lines), separator):
        if line <= header_line:
            continue
        cells = [cell.strip() for cell in cells]
        if any(cells[len(names) :]):
            raise ValueError(
                f"{path}, line {line}: {len(cells)} cells under {len(names)} column names. "
                f"Put quotes around text that holds {separator!r}."
            )
        padded = itertools.chain(cells, itertools.repeat(""))
        row = dict(zip(names, padded, strict=False))
        if any(plain(cell) != name for name, cell in row.items()):  # joined files repeat the header
            yield line, row


def _names(place: str, header: list[str]) -> list[str]:
    names = list(map(plain, header))
    names = names[: max(i for i, name in enumerate(names) if name) + 1]
    if len(names) > MOST_COLUMNS:
        raise ValueError(f"{place}: the header is past the limit of {MOST_COLUMNS:,} columns.")
    if twice := [name for name, count in collections.Counter(names).items() if name and count > 1]:
        raise ValueError(f"{place}: two columns are named {twice[0]!r}.")
    return names


def _find_header(path: Path, top: list[str], chosen: Columns) -> tuple[str, int, list[str]]:
    """The header is the first row that names the columns, under whichever separator."""
    found = []
    for separator in sorted(SEPARATORS, key=lambda s: (s, path.suffix.lower()) != ("\t", ".tsv")):
        rows = _rows(path, top, separator, strict=False)
        found += [(separator, *row) for row in itertools.islice(rows, _ROWS_SEARCHED)]
    if not found:
        raise ValueError(f"{path} holds no examples.")
    found.sort(key=lambda row: (row[1], -len(row[2])))
    if header := next((row for row in found if columns_of(row[2], chosen)), None):
        return header
    _, line, cells = next((row for row in found if sum(map(bool, row[2])) > 1), found[0])
    raise ValueError(f"{path}, line {line}: {unknown_columns(cells, chosen)}")


def _rows(
    path: Path, lines: Iterable[str], separator: str, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """Yields the rows that are not empty, each with the line that it starts on."""
    line, size = 1, 0

    def counted(text: str) -> str:
        nonlocal size
        if (size := size + len(text)) > MOST_ROW_CHARACTERS:
            raise too_long(path, line)
        return text

    reader = csv.reader(
        map(counted, lines), delimiter=separator, skipinitialspace=True, strict=strict
    )
    while True:
        limit = csv.field_size_limit(MOST_ROW_CHARACTERS)  # the process's own, so it is put back
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise ValueError(f"{path}, line {line}: a quote is out of place ({error}).") from None
        finally:
            csv.field_size_limit(limit)
        if cells is None:
            return
        if any(cell.strip() for cell in cells):
            yield line, cells
        line, size = reader.line_num + 1, 0
