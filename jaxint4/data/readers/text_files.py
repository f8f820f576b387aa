"""Reading a text file a piece at a time, within limits."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path

MOST_FILE_BYTES = 8 << 30
MOST_TEXT_BYTES = 256 << 20  # of plain text, which is tokenized whole
MOST_ROW_CHARACTERS = 16 << 20
_UNREADABLE = re.compile("[\0\ud800-\udfff]")


def read_lines(path: Path, most_bytes: float = MOST_FILE_BYTES, piece: int = 0) -> Iterator[str]:
    """Yields each line with its end. The file is UTF-8, unless a byte-order mark says otherwise.

    Args:
        piece: A line longer than this comes in several parts. By default, the limit on a row.
    """
    check_size(path, most_bytes)
    with path.open("rb") as raw:
        # Plain utf-16 and utf-32 require a byte-order mark, so the order is never guessed.
        encoding = re.sub("-[lb]e$", "", json.detect_encoding(raw.peek(4)[:4]))
        file, line, begins = io.TextIOWrapper(raw, encoding, "surrogateescape"), 1, True
        try:
            while text := file.readline(piece or MOST_ROW_CHARACTERS + 1):
                if "\0" in text or (not text.isascii() and _UNREADABLE.search(text)):
                    raise UnicodeError
                # Files joined with `cat` keep each one's byte-order mark.
                yield text.removeprefix("\ufeff") if begins else text
                line += (begins := text.endswith("\n"))
        except UnicodeError:
            raise ValueError(
                f"{path}, line {line}: this is not UTF-8 text, or it holds null bytes. "
                "Save it as UTF-8."
            ) from None


def check_size(path: Path, most_bytes: float = MOST_FILE_BYTES) -> None:
    if path.stat().st_size > most_bytes:
        raise ValueError(
            f"{path} is past the limit of {most_bytes / 2**20:,.0f} MiB. Use a part of it."
        )


def too_long(path: Path, line: int) -> ValueError:
    return ValueError(
        f"{path}, line {line}: the row is past the limit of {MOST_ROW_CHARACTERS:,} characters, "
        "or a quote is not closed."
    )
