"""How well a model predicts text, and how far it is from another."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxint4.core.sharding import to_host
from jaxint4.models.decoder import Model
from jaxint4.models.sampling import check_count

WINDOW = 512
_ROWS = 128  # of logits at once


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Means over the predicted tokens: all but the first of each window.

    Attributes:
        kl: KL(reference || model) in nats. Without a reference, this and the rest are None.
        top1_agreement: How often both models find the same token likeliest.
    """

    tokens: int
    perplexity: float
    kl: float | None = None
    top1_agreement: float | None = None
    reference_perplexity: float | None = None


def evaluate(
    model: Model,
    tokens: Any,
    reference: Model | None = None,
    *,
    window: int = WINDOW,
    progress: Callable[[int, int], None] | None = None,
) -> Evaluation:
    """Scores the model on tokens, and against a reference such as its float original.

    Args:
        tokens: int[windows, time], or one sequence to cut into windows.
        window: The length of those windows, if the context allows. The last may be shorter.
        progress: Called with the count of windows scored so far, and their total.
    """
    models = [model] if reference is None else [model, reference]
    if models[-1].config.vocab != model.config.vocab:
        sizes = " and ".join(str(one.config.vocab) for one in models)
        raise ValueError(f"The model and its reference have different vocabularies: {sizes}.")
    check_count(window, "window", least=2)
    rows, lengths = _windows(tokens, min(window, *(one.config.context for one in models)))
    for one in models:
        one.check_tokens(rows)
        one.check_length(rows.shape[1], "A window")

    sums = []
    for done, (row, length) in enumerate(zip(rows, lengths, strict=True), 1):
        states = [one.hidden(row[None])[0] for one in models]
        targets = np.where(np.arange(len(row)) < length - 1, np.roll(row, -1), -1)
        for part in (slice(at, at + _ROWS) for at in range(0, length - 1, _ROWS)):
            logits = [one.logits(state[part]) for one, state in zip(models, states, strict=True)]
            sums.append(to_host(_score(targets[part], *logits)).astype(np.float64))
        if progress:
            progress(done, len(rows))

    count = sum(lengths) - len(lengths)
    means = (np.sum(sums, axis=0) / count).tolist()
    if not all(map(math.isfinite, means)):
        raise ValueError(
            "The logits hold NaN or infinity: check the weights, or use a wider dtype."
        )
    if reference is None:
        return Evaluation(count, float(np.exp(means[0])))
    loss, kl, agreement, reference_loss = means
    return Evaluation(count, float(np.exp(loss)), kl, agreement, float(np.exp(reference_loss)))


def _windows(tokens: Any, window: int) -> tuple[np.ndarray, list[int]]:
    """Returns rows of one length, so that one shape compiles, and how much of each is real."""
    tokens = np.asarray(tokens)
    if tokens.ndim not in (1, 2) or tokens.shape[-1] < 2:
        raise ValueError(
            "Scoring needs at least two tokens, as [time] or [windows, time]; "
            f"got shape {tokens.shape}."
        )
    if tokens.ndim == 2:
        return tokens, [tokens.shape[1]] * len(tokens)
    window = min(window, len(tokens) + -len(tokens) % _ROWS)
    lengths = [min(window, len(tokens) - start) for start in range(0, len(tokens), window)]
    return np.pad(tokens, (0, -len(tokens) % window)).reshape(-1, window), lengths


@jax.jit
def _score(targets: Array, logits: Array, reference: Array | None = None) -> Array:
    """Sums the loss, then the KL, agreement and reference's loss, where there is a target."""

    def loss(log_probs: Array) -> Array:
        return -log_probs[jnp.arange(len(targets)), targets]

    ours = jax.nn.log_softmax(logits)
    terms = [loss(ours)]
    if reference is not None:
        theirs = jax.nn.log_softmax(reference)
        kl = (jnp.exp(theirs) * (theirs - ours)).sum(-1)
        terms += [kl, logits.argmax(-1) == reference.argmax(-1), loss(theirs)]
    return jnp.where(targets >= 0, jnp.stack(terms), 0).sum(-1)
