"""Reading a text file a line at a time, within limits."""

import re
from collections.abc import Iterator
from pathlib import Path

MOST_FILE_BYTES = 8 << 30
MOST_TEXT_BYTES = 256 << 20  # of plain text, which is tokenized whole
MOST_ROW_CHARACTERS = 16 << 20
_UNREADABLE = re.compile("[\0\udc80-\udcff]")


def read_lines(path: Path, most_bytes: int = MOST_FILE_BYTES) -> Iterator[str]:
    """Yields each line with its end. One past the limit on a row comes in several parts."""
    if path.stat().st_size > most_bytes:
        raise ValueError(f"{path} is past the limit of {most_bytes >> 20:,} MiB. Use a part of it.")
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        line, begins = 1, True
        while text := file.readline(MOST_ROW_CHARACTERS + 1):
            if "\0" in text or (not text.isascii() and _UNREADABLE.search(text)):
                fault = "holds null bytes, so it is" if "\0" in text else "is"
                raise ValueError(f"{path}, line {line}: this {fault} not UTF-8. Save it as UTF-8.")
            # Files joined with `cat` keep each one's byte-order mark.
            yield text.removeprefix("\ufeff") if begins else text
            line += (begins := text.endswith("\n"))


def too_long(path: Path, line: int) -> ValueError:
    return ValueError(
        f"{path}, line {line}: the row is past the limit of {MOST_ROW_CHARACTERS:,} characters, "
        "or a quote is not closed."
    )
