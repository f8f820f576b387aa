"""Training examples as text for a terminal, with the learned part marked."""

import itertools

from jaxint4.data.encoding import Example
from jaxint4.data.tokenizer import Tokenizer
from jaxint4.reports.text import printable

OPEN, CLOSE = "⟦", "⟧"


def parts_of(example: Example, tokenizer: Tokenizer) -> list[tuple[str, bool]]:
    """Returns the example's text in runs, each with whether it is learned."""
    parts, end, before = [], 0, ""
    for is_learned, run in itertools.groupby(example.mask.tolist()):
        end += len(list(run))
        # From the start each time, since a run decoded alone may lose its first space.
        text = tokenizer.decode(example.tokens[:end], skip_special_tokens=False)
        if end < len(example.tokens):
            text = text.rstrip("\ufffd")  # half a character
        parts.append((text[len(before) :], is_learned))
        before = text
    return parts


def marked(parts: list[tuple[str, bool]], color: bool) -> str:
    """Brackets the learned runs. Such brackets in the data itself are escaped."""
    start, stop = ("\x1b[32m", "\x1b[0m") if color else ("", "")
    escapes = {ord(mark): f"\\u{ord(mark):04x}" for mark in (OPEN, CLOSE)}
    shown = ((printable(text).translate(escapes), is_learned) for text, is_learned in parts)
    return "".join(f"{start}{OPEN}{x}{CLOSE}{stop}" if is_learned else x for x, is_learned in shown)
