"""Text of any length, as windows of tokens, in constant memory."""

import collections
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxint4.core.checks import local_path
from jaxint4.data.readers.text_files import read_lines
from jaxint4.data.tokenizer import Tokenizer

_PIECE = 1 << 16  # characters tokenized at once
_REACH = 256  # characters on each side of a cut that may affect the tokens there


class Text(NamedTuple):
    """Text that is read as it is scored.

    Attributes:
        read: Yields it in pieces, from the start on each call.
        size: About how many bytes it has, for progress.
    """

    read: Callable[[], Iterator[str]]
    size: int


def open_text(path: str | os.PathLike[str]) -> Text:
    """Reads a file through once, so that a bad one is refused before any of it is scored."""
    path = local_path(path)
    if path.exists() and not (path.is_file() or path.is_dir()):  # a pipe can be read only once
        pieces = list(_read(path))
        return Text(pieces.__iter__, sum(map(len, pieces)))
    collections.deque(_read(path), maxlen=0)
    return Text(lambda: _read(path), path.stat().st_size)


def _read(path: Path) -> Iterator[str]:
    is_blank = True
    for piece in read_lines(path, math.inf, _PIECE):
        is_blank &= not piece.strip()
        yield piece
    if is_blank:
        raise ValueError(f"{path} is empty, so there is nothing to predict.")


def encode_pieces(tokenizer: Tokenizer, pieces: Iterable[str]) -> Iterator[list[int]]:
    """Yields the ids of the joined pieces, a part at a time, with no special tokens added."""
    encode = functools.partial(tokenizer.encode, add_special_tokens=False)
    # Each part overlaps the previous one, since a tokenizer may treat a text's start specially.
    held, known = "", 0
    for piece in pieces:
        held += piece
        if len(held) < _PIECE:
            continue
        for cut in range(len(held) - _REACH, len(held) - 2 * _REACH, -1):
            before = encode(held[cut - _REACH : cut])
            if encode(held[cut - _REACH : cut + _REACH])[: len(before)] == before:
                yield encode(held[:cut])[known:]
                held, known = held[cut - _REACH :], len(before)
                break
    yield encode(held)[known:]


def in_windows(
    parts: Iterable[Iterable[int]], window: int, start: list[int], most: int | None
) -> Iterator[np.ndarray]:
    """Yields at most `most` tokens, in windows that open with `start`. The last may be short."""
    tokens = itertools.islice(itertools.chain.from_iterable(parts), most and most - len(start))
    return (np.array([*start, *some]) for some in itertools.batched(tokens, window - len(start)))


def check_same_tokens(tokenizer: Tokenizer, other: Tokenizer, pieces: Iterable[str]) -> None:
    sample = "".join(itertools.islice(itertools.chain.from_iterable(pieces), _PIECE))
    if tokenizer.encode(sample) != other.encode(sample):
        raise ValueError("The model and its reference have different tokenizers.")
