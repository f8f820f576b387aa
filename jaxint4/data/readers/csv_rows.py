"""The rows of a CSV or TSV file, as spreadsheets save it and people type it."""

import collections
import csv
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxint4.data.chat.messages import from_json
from jaxint4.data.columns import Columns, columns_of, plain, unknown_columns
from jaxint4.data.readers.text_files import MOST_ROW_CHARACTERS, read_lines, too_long
from jaxint4.data.rows import at_place

SEPARATORS = ",;\t|"
MOST_COLUMNS = 16_384
_LINES_SEARCHED, _ROWS_SEARCHED = 200, 20  # for the header
_COMMENT = re.compile(f"#(?![{SEPARATORS}])")  # "#" alone names a column of row numbers
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content)["']\s*:""")


class Header(NamedTuple):
    """A candidate for the header: a row near the top of a file, split by one separator."""

    separator: str
    line: int
    cells: list[str]

    @property
    def width(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows each separator. If so, it does in the rows too."""
        rest = list(filter(None, self.cells[1:]))
        return bool(rest) and all(cell.startswith(" ") for cell in rest)

    @property
    def names(self) -> list[str]:
        return [plain(cell.strip().strip('"')) for cell in self.cells]


def csv_records(path: Path, chosen: Columns) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each row's cells, exactly as written, with the line that the row starts on."""
    header = find_header(path, chosen)
    names, first = _names(f"{path}, line {header.line}", header.names), list[str]()
    # A title may hold any quotes, so it is not parsed.
    lines = read_lines(path)
    if [x for x in itertools.islice(lines, header.line - 1) if x.strip(SEPARATORS + " \n")]:
        message = f"{path}: line {header.line} is the header, and the lines above it are skipped."
        warnings.warn(message, stacklevel=2)
    for line, cells in _rows(path, lines, header.separator, header.line, header.is_spaced):
        place = f"{path}, line {line}"
        if line == header.line:
            first = cells
        elif cells == first and header.width > 1:
            message = f"{path} repeats its header, as joined files do. The repeats are skipped."
            warnings.warn(message, stacklevel=2)
        elif any(map(str.strip, cells[len(names) :])):
            raise ValueError(
                f"{place}: {len(cells)} cells under {len(names)} column names. "
                f"Put quotes around text that holds {header.separator!r}."
            )
        elif header.separator == "\t" and _swallows_rows(cells):
            raise ValueError(
                f"{place}: a cell opens with a quote, and runs on over what look like further "
                "rows. Put the cell in quotes and double the quotes in it, or use JSON Lines."
            )
        else:
            filled = zip(names, itertools.chain(cells, itertools.repeat("")), strict=False)
            with at_place(place):
                row = {name: from_json(x, name) if _MESSAGES.match(x) else x for name, x in filled}
            yield line, row


def find_header(path: Path, chosen: Columns) -> Header:
    """Returns the first row that names the columns and has only titles above it.

    `csv.Sniffer` would guess from character counts, which titles and prose cells mislead.
    """
    top, size = list[str](), 0
    for text in itertools.islice(read_lines(path), _LINES_SEARCHED):
        top.append(text)
        if (size := size + len(text)) > MOST_ROW_CHARACTERS:
            break
    rows = [
        Header(separator, *row)
        for separator in sorted(
            SEPARATORS, key=lambda s: (s, path.suffix.lower()) != ("\t", ".tsv")
        )
        for row in itertools.islice(_rows(path, top, separator, strict=False), _ROWS_SEARCHED)
    ]
    if not rows:
        raise ValueError(f"{path} holds no examples.")
    rows.sort(key=lambda row: (row.line, -len(row.cells)))
    advice = ""
    for row in rows:
        if kind := columns_of(row.names, chosen):
            if _follows_titles(row, len(kind), rows, top):
                return row
            advice = f" If line {row.line} is the header, remove the lines above it."
            break
    first = next((row for row in rows if row.width > 1), rows[0])
    raise ValueError(f"{path}, line {first.line}: {unknown_columns(first.cells, chosen)}{advice}")


def _follows_titles(row: Header, named: int, rows: list[Header], top: list[str]) -> bool:
    """Titles are comments, or narrower than the table, or set off from it by an empty line.

    Args:
        named: How many of the row's cells are known names. One, such as "text", may well be data.
    """
    above = [x for x in rows if x.line < row.line and not _COMMENT.match(top[x.line - 1])]
    if named > 1:
        above = [x for x in above if x.separator == row.separator]
    is_set_off = row.line > 1 and not top[row.line - 2].strip(SEPARATORS + " \n")
    is_clear = named > 1 or all(x.width == 1 for x in [*above, row])
    return all(x.width < row.width for x in above) or (is_set_off and is_clear)


def _names(place: str, names: list[str]) -> list[str]:
    names = names[: max(i for i, name in enumerate(names) if name) + 1]
    if len(names) > MOST_COLUMNS:
        raise ValueError(f"{place}: the header is past the limit of {MOST_COLUMNS:,} columns.")
    if twice := [name for name, count in collections.Counter(names).items() if name and count > 1]:
        raise ValueError(f"{place}: two columns are named {twice[0]!r}.")
    return [name or f"column {number}" for number, name in enumerate(names, 1)]


def _swallows_rows(cells: list[str]) -> bool:
    """Many tab-separated files use no quoting, so one stray quote can swallow whole rows."""
    lines = "\t".join(cells).split("\n")
    tabs = len(cells) - 1
    return len(lines) > 1 and tabs > 0 and all(line.count("\t") == tabs for line in lines)


def _rows(
    path: Path,
    lines: Iterable[str],
    separator: str,
    start: int = 1,
    is_spaced: bool = False,
    strict: bool = True,
) -> Iterator[tuple[int, list[str]]]:
    """Yields the rows that are not empty, each with the line that it starts on."""
    line, size = start, 0

    def counted(text: str) -> str:
        nonlocal size
        if (size := size + len(text)) > MOST_ROW_CHARACTERS:
            raise too_long(path, line)
        return text

    reader = csv.reader(
        map(counted, lines), delimiter=separator, skipinitialspace=is_spaced, strict=strict
    )
    while True:
        limit = csv.field_size_limit(MOST_ROW_CHARACTERS)  # a global setting, so restore it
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
        line, size = start + reader.line_num, 0
