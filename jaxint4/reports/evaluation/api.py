"""How well a model predicts text, and how far it is from another."""

import dataclasses
import heapq
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxint4.core.checks import check_count
from jaxint4.core.progress import Progress
from jaxint4.data.tokenizer import Tokenizer
from jaxint4.models.decoder import Model
from jaxint4.ops.attention.cache import CacheType
from jaxint4.reports.evaluation import inputs as scored
from jaxint4.reports.evaluation.inputs import WINDOW, Piece
from jaxint4.reports.evaluation.passages import Passage, worst_passages
from jaxint4.reports.evaluation.scores import ROWS, Guesses, guesses


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Means over the scored tokens: all but the first of each window, or an example's answers.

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

    def for_card(self, name: str) -> dict[str, float]:
        """The figures for `Card.quality`, labelled with the name of the text."""
        figures = {key: value for key, value in vars(self).items() if isinstance(value, float)}
        return {f"{key} on {self.tokens} tokens of {name}": x for key, x in figures.items()}


def evaluate(
    model: Model,
    tokens: Any,
    reference: Model | None = None,
    *,
    window: int | None = None,
    max_tokens: int | None = None,
    passages: int = 3,
    cache: CacheType | None = None,
    progress: Progress | None = None,
) -> Evaluation:
    """Scores the model on tokens, and against a reference such as its float original.

    Args:
        tokens: int[windows, time], or one sequence to cut into windows, or the `Path` of a text
            file, each window of which opens with the model's start token if it takes one. Or
            whatever `read_examples` takes or returns, of which only the learned part is scored.
        window: The length of those windows, by default 512; or the longest example, by default
            1,024 as in training. Neither is longer than the context.
        max_tokens: Read only this many tokens.
        passages: How many of the worst passages to keep.
        cache: Run the model, but not the reference, through a KV cache of this type.
        progress: Called with the count of windows scored so far, and their total, which for a
            file is an estimate.
    """
    models = check_models(model, reference)
    check_count(WINDOW if window is None else window, "window", least=2)
    check_count(passages, "passages", least=0)
    if max_tokens is not None:
        check_count(max_tokens, "max_tokens", least=2)
    tokenizer = Tokenizer(model.files) if passages and model.files.has_tokenizer else None
    batches = scored.batches(tokens, models, tokenizer, window, max_tokens, may_pack=cache is None)

    sums, worst, count = np.zeros(4), list[Passage](), 0
    for done, (inputs, pieces) in enumerate(batches, 1):
        masks = [piece.mask & (np.arange(len(piece.mask)) > 0) for piece in pieces]
        targets = np.flatnonzero(np.concatenate(masks))
        before = np.pad(targets - 1, (0, -len(targets) % ROWS))  # only these need logits
        states = [
            one.hidden(**inputs, cache=kind)[0, before]
            for one, kind in zip(models, (cache, None), strict=False)
        ]
        found = guesses(models, states, inputs["tokens"][0, targets])
        ours, theirs = found[0], found[-1]
        terms = ours.loss, ours.kl, ours.choice == theirs.choice, theirs.loss
        sums, count = sums + np.sum(terms, axis=1, dtype=np.float64), count + len(targets)
        worst += _passages(pieces, masks, found, passages, tokenizer)
        worst = heapq.nlargest(passages, worst, key=lambda passage: passage.badness)
        if progress:
            progress(done, max(done, round(done / pieces[-1].share)))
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


def _passages(
    pieces: list[Piece],
    masks: list[np.ndarray],
    found: list[Guesses],
    count: int,
    tokenizer: Tokenizer | None,
) -> Iterator[Passage]:
    """Yields the worst passages in each run of scored tokens."""
    seen = 0
    for piece, mask in zip(pieces, masks, strict=True):
        for start, end in np.flatnonzero(np.diff(mask, append=False)).reshape(-1, 2).tolist():
            own = [Guesses(*(x[seen : seen + end - start] for x in one)) for one in found]
            place = piece.offset + start, piece.line, piece.added
            yield from worst_passages(piece.tokens[start : end + 1], own, count, tokenizer, *place)
            seen += end - start
