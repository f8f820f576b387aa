"""Reasoning that is written into a text, between <think> tags."""

import re

OPEN, CLOSE = "<think>", "</think>"
# A model whose prompt opens the block writes only the closing tag, at the start or end of a line.
_BLOCK = re.compile(
    rf"(?:\s*+{OPEN}|(?!.*{OPEN})(?=.*(?:^{CLOSE}|{CLOSE}$)))(.*?){CLOSE}(?:\s*\n| )?",
    re.DOTALL | re.MULTILINE,
)


def split(text: str) -> tuple[str | None, str]:
    """Returns the reasoning that a text opens with, if any, and the rest.

    Example:
        >>> split("<think>\\nHm\\n</think>\\n\\n  Noon")
        ('Hm', '  Noon')
        >>> split("End it with </think> as usual")
        (None, 'End it with </think> as usual')
    """
    block = _BLOCK.match(text) if CLOSE in text else None
    return (block[1].strip(), text[block.end() :]) if block else (None, text)


def split_ending(prompt: str) -> tuple[str, str]:
    """Splits off a prompt's trailing spaces and think tags, which may differ in a full answer.

    Example:
        >>> split_ending("assistant\\n<think>\\n")
        ('assistant', '\\n<think>\\n')
    """
    stem = prompt.rstrip().removesuffix(CLOSE).rstrip().removesuffix(OPEN).rstrip()
    return stem, prompt[len(stem) :]


def without_leading(text: str, *tags: str) -> str:
    """Removes those of the tags that start a text, and empty lines, but not its indentation."""
    return re.sub("^" + "".join(rf"(\s*{tag})?" for tag in tags) + r"(\s*\n)?", "", text)
