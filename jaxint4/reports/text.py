"""Plain text for terminals."""

import re
from collections.abc import Sequence

# Control characters, bidirectional overrides and lone surrogates.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, one_line: bool = False) -> str:
    r"""Escapes control characters, so that text cannot send commands to the terminal.

    Example:
        >>> print(printable("a\x1b[2J"))
        a\x1b[2J
    """
    text = text.replace("\n", "\\n").replace("\t", "\\t") if one_line else text
    return _CONTROL.sub(lambda match: _spelled(ord(match[0])), text)


def _spelled(code: int) -> str:
    return f"\\x{code:02x}" if code < 256 else f"\\u{code:04x}"


def size(nbytes: float) -> str:
    """Returns bytes in decimal units.

    Example:
        >>> size(3_600_000_000), size(512)
        ('3.60 GB', '512 B')
    """
    for unit, name in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if nbytes >= unit:
            return f"{nbytes / unit:.2f} {name}"
    return f"{nbytes:.0f} B"


def table(rows: Sequence[Sequence[str]]) -> str:
    """Aligns rows under the first, which is the header."""
    cells = [[printable(cell, one_line=True) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(
        1, ["-" * width * bool(name) for name, width in zip(cells[0], widths, strict=True)]
    )
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
