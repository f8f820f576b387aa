"""The values in a JSON Lines file, or the items of a JSON array, in bounded memory."""

import json
import re
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxint4.data.readers.text_files import MOST_ROW_CHARACTERS, read_lines, too_long
from jaxint4.models.files import MOST_DEPTH

_SPACE = re.compile(r"\s*")


class _VerbatimFloat(float):
    """A number that prints as it was written: 1.50 is not 1.5 to a language model."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise KeyError(statistics.mode(key for key, _ in pairs))
    return found


_DECODER = json.JSONDecoder(parse_float=_VerbatimFloat, object_pairs_hook=_object)


def json_records(path: Path) -> Iterator[tuple[int | str, Any]]:
    """Yields each value with the line that it starts on, and its number if it shares that line."""
    text, last_line, item = _Cursor(path), 0, 0
    in_array = text.consume("[")
    while not text.consume("]") if in_array else text.has_more():
        item, last_line = item + 1 if text.line == last_line else 1, text.line
        yield last_line if item == 1 else f"{last_line}, item {item}", text.value()
        text.consume(",")
    if in_array and (line := text.line) and text.has_more():
        raise ValueError(f"{path}, line {line}: text follows the list. Each row must be an object.")


class _Cursor:
    """A position in a file, with at least one whole row after it in memory.

    `json` parses the values, but cannot stream: a row may span lines, and an array may be one line.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._lines = path, read_lines(path)
        self._text, self._at, self._is_whole, self.line = "", 0, False, 1

    def has_more(self) -> bool:
        """Skips whitespace, and returns whether any text is left."""
        while True:
            self._fill()
            end = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if end == self._at:
                return end < len(self._text)
            self._move(end)

    def consume(self, mark: str) -> bool:
        found = self.has_more() and self._text.startswith(mark, self._at)
        self._at += found
        return found

    def value(self) -> Any:
        place = f"{self._path}, line {self.line}"
        try:
            value, end = _DECODER.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            if error.pos - self._at > MOST_ROW_CHARACTERS or (
                error.msg.startswith("Unterminated") and not self._is_whole
            ):
                raise too_long(self._path, self.line) from None
            line = self.line + self._text.count("\n", self._at, error.pos)
            found = f"line {line}, before {self._text[error.pos : error.pos + 20]!r}"
            raise ValueError(f"{place}: bad JSON. {error.msg}: {found}.") from None
        except KeyError as twice:
            raise ValueError(f"{place}: two fields are named {twice}.") from None
        except RecursionError:
            raise ValueError(f"{place}: the row is nested more than {MOST_DEPTH} deep.") from None
        except ValueError:
            raise ValueError(f"{place}: a number has too many digits. Put it in quotes.") from None
        if end - self._at > MOST_ROW_CHARACTERS:
            raise too_long(self._path, self.line)
        self._move(end)
        return value

    def _move(self, end: int) -> None:
        self.line += self._text.count("\n", self._at, end)
        self._at = end

    def _fill(self) -> None:
        if self._is_whole or (size := len(self._text) - self._at) > MOST_ROW_CHARACTERS + 16:
            return
        parts = [self._text[self._at :]]
        for part in self._lines:
            parts.append(part)
            if (size := size + len(part)) > 1.25 * MOST_ROW_CHARACTERS:
                break
        else:
            self._is_whole = True
        self._text, self._at = "".join(parts), 0
