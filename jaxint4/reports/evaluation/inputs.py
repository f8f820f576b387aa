"""Turns the input of `evaluate` (token ids, text or examples) into batches for the model."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxint4.core.checks import local_path
from jaxint4.data import windows
from jaxint4.data.batches import pack
from jaxint4.data.encoding import Example
from jaxint4.data.examples import MAX_LENGTH, Examples, encode_rows
from jaxint4.data.readers import holds_rows, is_readable, iter_rows
from jaxint4.data.rows import Row
from jaxint4.data.tokenizer import Tokenizer
from jaxint4.data.windows import Text
from jaxint4.models.decoder import Model
from jaxint4.reports.evaluation.scores import ROWS

WINDOW = 512


class Piece(NamedTuple):
    """A window or an example.

    Attributes:
        mask: Which tokens are scored.
        offset: The index of its first token, among all that are read.
        share: The fraction of the data that is done once it is scored, for progress.
        line: Where it starts, in a file of plain text.
        added: How many start tokens were put before it.
    """

    tokens: np.ndarray
    mask: np.ndarray
    offset: int
    share: float
    line: int | None = None
    added: int = 0


class Batch(NamedTuple):
    """`inputs` are the arguments of `Model.hidden` for one row, which packs the pieces."""

    inputs: dict[str, Any]
    pieces: list[Piece]


def scored_rows(rows: Iterable[Row], tokenizer: Tokenizer) -> Iterator[Row]:
    return (row.for_model(tokenizer.chat_template is not None) for row in rows)


def opened(
    data: Any, tokenizer: Tokenizer, window: int | None, context: int, most: int | None
) -> Text | Examples:
    """Reads a file or rows, so that a bad one is refused before any of it is scored."""
    if isinstance(data, os.PathLike) and not holds_rows(local_path(data)):
        return windows.open_text(data)
    rows = scored_rows(iter_rows(data), tokenizer)
    return encode_rows(rows, tokenizer, row_limit(window, context), most)


def row_limit(window: int | None, context: int) -> int:
    return min(window or MAX_LENGTH, context)


def batches(
    data: Any,
    models: Sequence[Model],
    tokenizer: Tokenizer | None,
    window: int | None,
    most: int | None,
    may_pack: bool,
) -> Iterator[Batch]:
    """See `evaluate` for the arguments. Short examples share a row, if `may_pack`."""
    if isinstance(data, str):
        raise TypeError(
            "A string could be text or a file's name. Pass tokenizer.encode(text), or Path(name)."
        )
    data = list(data) if isinstance(data, Iterator) else data
    context = min(model.config.context for model in models)
    size = min(window or WINDOW, context)
    if isinstance(data, Text) or is_readable(data):
        tokenizer = tokenizer or Tokenizer(models[0].files)
        data = data if isinstance(data, Text) else opened(data, tokenizer, window, context, most)
        _check_same_tokens(tokenizer, models[1:], data)
        if isinstance(data, Text):
            return _in_rows(_of_text(data, tokenizer, size, most), size, False)
    if isinstance(data, Sequence) and data and isinstance(data[0], Example):
        longest = max(len(example.tokens) for example in data)
        _check(models, np.concatenate([example.tokens for example in data]), longest)
        return _in_rows(_of_examples(data, most), max(longest, min(WINDOW, context)), may_pack)
    if (tokens := np.asarray(data)).ndim not in (1, 2) or tokens.shape[-1] < 2:
        raise ValueError(
            "Scoring needs at least two tokens, as [time] or [windows, time]; "
            f"got shape {tokens.shape}."
        )
    size = tokens.shape[1] if tokens.ndim == 2 else size
    _check(models, tokens, size)
    cut = map(np.array, itertools.batched(tokens.ravel()[:most], size))
    return _in_rows(
        _of_examples([Example(x, np.ones(len(x), bool)) for x in cut], None), size, False
    )


def _check(models: Sequence[Model], tokens: np.ndarray, length: int) -> None:
    for model in models:
        model.check_tokens(np.atleast_2d(tokens))
        model.check_length(length, "A window or an example")


def _check_same_tokens(tokenizer: Tokenizer, others: Sequence[Model], data: Any) -> None:
    for other in others:
        if other.files.has_tokenizer:
            windows.check_same_tokens(tokenizer, Tokenizer(other.files), sample_of(data, tokenizer))


def sample_of(data: Text | Examples, tokenizer: Tokenizer) -> Iterable[str]:
    return data.read() if isinstance(data, Text) else (tokenizer.decode(x.tokens) for x in data)


def _of_text(text: Text, tokenizer: Tokenizer, size: int, most: int | None) -> Iterator[Piece]:
    start, parts = tokenizer.codec.start, windows.encode_pieces(tokenizer, text.read())
    offset, line, read = 0, 1, 0
    for tokens in windows.in_windows(parts, size, start, most):
        decoded = tokenizer.decode(tokens[len(start) :], skip_special_tokens=False)
        read, end = read + len(decoded.encode()), offset + len(tokens) - len(start)
        share = max(max(read, 1) / text.size, end / most if most else 0)
        yield Piece(tokens, np.ones(len(tokens), bool), offset, share, line, len(start))
        offset, line = end, line + decoded.count("\n")


def _of_examples(examples: Sequence[Example], most: int | None) -> Iterator[Piece]:
    offset, total = 0, sum(len(example.tokens) for example in examples)
    total = min(total, most or total)
    for done, (tokens, mask, _) in enumerate(examples, 1):
        if (room := total - offset) > 0:
            share = max(done / len(examples), (offset + len(tokens)) / total if most else 0)
            yield Piece(tokens[:room], mask[:room], offset, share)
        offset += len(tokens)


def _in_rows(pieces: Iterable[Piece], capacity: int, may_pack: bool) -> Iterator[Batch]:
    """A row is never narrower than those before it, so that few shapes compile."""
    held, used, width = list[Piece](), 0, 0
    for piece in itertools.chain((x for x in pieces if x.mask[1:].any()), [None]):
        if held and (piece is None or not may_pack or used + len(piece.tokens) > capacity):
            width = max(width, min(capacity, used + -used % ROWS))
            row = pack([Example(x.tokens, x.mask) for x in held], width)
            names = ("tokens", "positions", "segments") if may_pack else ("tokens",)
            yield Batch({name: row[name] for name in names}, held)
            held, used = [], 0
        if piece:
            held.append(piece)
            used += len(piece.tokens)
