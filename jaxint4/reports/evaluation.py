"""How well a model predicts text, and how far it is from another."""

import dataclasses
import heapq
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxint4.core.checks import check_count
from jaxint4.data import windows
from jaxint4.data.tokenizer import Tokenizer
from jaxint4.data.windows import Text
from jaxint4.models.cache import CacheType
from jaxint4.models.decoder import Model
from jaxint4.reports.passages import Passage, worst_passages
from jaxint4.reports.scores import ROWS, guesses

WINDOW = 512


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Means over the predicted tokens: all but the first of each window.

    Attributes:
        kl: KL(reference || model) in nats. Without a reference, this and the next two are None.
        top1_agreement: How often both models find the same token likeliest.
        worst: The passages with the highest KL, or without a reference the highest perplexity.
    """

    tokens: int
    perplexity: float
    kl: float | None = None
    top1_agreement: float | None = None
    reference_perplexity: float | None = None
    worst: tuple[Passage, ...] = dataclasses.field(default=(), repr=False)


def evaluate(
    model: Model,
    tokens: Any,
    reference: Model | None = None,
    *,
    window: int = WINDOW,
    max_tokens: int | None = None,
    passages: int = 3,
    cache: CacheType | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Evaluation:
    """Scores the model on tokens, and against a reference such as its float original.

    Args:
        tokens: int[windows, time], or one sequence to cut into windows, or the `Path` of a UTF-8
            file. Each window of a file opens with the model's start token, if it takes one.
        window: The length of those windows, if the context allows. The last may be shorter.
        max_tokens: Read only this many of a sequence or a file.
        passages: How many of the worst to keep.
        cache: Run the model, but not the reference, through a KV cache of this type.
        progress: Called with the count of windows scored so far, and their total, which for a
            file is an estimate.
    """
    models = check_models(model, reference)
    check_count(window, "window", least=2)
    check_count(passages, "passages", least=0)
    if max_tokens is not None:
        check_count(max_tokens, "max_tokens", least=2)
    window = min(window, *(one.config.context for one in models))
    tokens = windows.open_text(tokens) if isinstance(tokens, os.PathLike) else tokens
    text = tokens if isinstance(tokens, Text) else None
    tokenizer = Tokenizer(model.files) if text or (passages and _has_tokenizer(model)) else None
    if text and tokenizer:
        if reference and _has_tokenizer(reference):
            windows.check_same_tokens(tokenizer, Tokenizer(reference.files), text)
        start, parts = (
            windows.start_tokens(tokenizer),
            windows.encode_pieces(tokenizer, text.pieces),
        )
        rows, total = windows.in_windows(parts, window, start, max_tokens), 0
    else:
        start, (rows, total) = [], _given_windows(models, tokens, window, max_tokens)

    sums, worst = np.zeros(4), list[Passage]()
    count = offset = width = read = 0
    line = 1 if text and text.has_lines else None
    for done, row in enumerate((row for row in rows if len(row) > 1), 1):
        # Every window takes the first one's shape, so that one shape compiles.
        width = width or max(len(row), min(window, len(row) + -len(row) % ROWS))
        padded = np.pad(row, (0, width - len(row)))[None]
        states = [model.hidden(padded, cache=cache)[0], *(m.hidden(padded)[0] for m in models[1:])]
        found = guesses(models, states, row[1:])
        ours, theirs = found[0], found[-1]
        terms = ours.loss, ours.kl, ours.choice == theirs.choice, theirs.loss
        sums += np.sum(terms, axis=1, dtype=np.float64)
        here = worst_passages(row, found, passages, tokenizer, offset, line, len(start))
        worst = heapq.nlargest(passages, worst + here, key=lambda passage: passage.badness)
        count, offset = count + len(row) - 1, offset + len(row) - len(start)
        if text and tokenizer:
            said = tokenizer.decode(row[len(start) :], skip_special_tokens=False)
            line, read = line and line + said.count("\n"), read + len(said.encode())
            total = -(-done * text.size // max(read, 1))
            total = max(done, min(total, -(-max_tokens // window)) if max_tokens else total)
        if progress:
            progress(done, total)
    if not count:
        raise ValueError("The text has fewer than two tokens, so there is nothing to predict.")

    loss, kl, agreement, reference_loss = (sums / count).tolist()
    compared = (kl, agreement, float(np.exp(reference_loss))) if reference else (None,) * 3
    return Evaluation(count, float(np.exp(loss)), *compared, worst=tuple(worst))  # type: ignore[misc]


def check_models(model: Model, reference: Model | None) -> list[Model]:
    """Returns the model, and then its reference if it has one."""
    models = [model] if reference is None else [model, reference]
    if odd := [type(one).__name__ for one in models if not isinstance(one, Model)]:
        raise TypeError(f"This takes language models from jaxint4.load, not a {odd[0]}.")
    if models[-1].config.vocab != model.config.vocab:
        sizes = " and ".join(str(one.config.vocab) for one in models)
        raise ValueError(f"The model and its reference have different vocabularies: {sizes}.")
    return models


def _has_tokenizer(model: Model) -> bool:
    return "tokenizer.json" in dict(model.files.contents)


def _given_windows(
    models: list[Model], tokens: Any, window: int, most: int | None
) -> tuple[Iterator[np.ndarray], int]:
    """Checks every id, and returns the windows and their count."""
    if isinstance(tokens, str):
        raise TypeError(
            "A string could be text or a file's name. Pass tokenizer.encode(text), or Path(name)."
        )
    tokens = np.asarray(tokens)
    if tokens.ndim not in (1, 2) or tokens.shape[-1] < 2:
        raise ValueError(
            "Scoring needs at least two tokens, as [time] or [windows, time]; "
            f"got shape {tokens.shape}."
        )
    window = tokens.shape[1] if tokens.ndim == 2 else window
    for one in models:
        one.check_tokens(np.atleast_2d(tokens))
        one.check_length(window, "A window")
    flat = tokens.ravel()[:most]
    return map(np.array, itertools.batched(flat, window)), -(-(len(flat) - 1) // window)
