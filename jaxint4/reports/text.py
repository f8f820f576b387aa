"""Plain text for terminals."""

import re
from collections.abc import Sequence

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    r"""Spells out control characters, so that text cannot drive the terminal.

    Example:
        >>> print(printable("a\x1b[2J"))
        a\x1b[2J
    """
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def size(nbytes: float) -> str:
    """Returns bytes in decimal units.

    Example:
        >>> size(3_600_000_000), size(512)
        ('3.60 GB', '512 B')
    """
    for unit, name in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if nbytes >= unit:
            return f"{nbytes / unit:.2f} {name}"
    return f"{nbytes:.0f} B"


def table(rows: Sequence[Sequence[str]]) -> str:
    """Aligns rows under the first, which is the header."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
