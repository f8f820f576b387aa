"""What a model and its reference make of each token."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxint4.core.sharding import to_host
from jaxint4.models.decoder import Model

ROWS = 128  # of logits at once


class Guesses(NamedTuple):
    """One model's, each [tokens].

    Attributes:
        loss: Of the token that really follows.
        choice: The likeliest token.
        confidence: Its probability.
        kl: From the last of the models scored together.
    """

    loss: np.ndarray
    choice: np.ndarray
    confidence: np.ndarray
    kl: np.ndarray


def guesses(models: Sequence[Model], states: Sequence[Array], targets: np.ndarray) -> list[Guesses]:
    """Scores each model's final states [time, hidden], of which the first have these targets."""
    padded = np.pad(targets, (0, len(states[0]) - len(targets))).astype(np.int32)
    parts = []
    for rows in (slice(at, at + ROWS) for at in range(0, len(targets), ROWS)):
        last = models[-1].logits(states[-1][rows])
        scored = [
            jax.tree.map(to_host, _score(padded[rows], [model.logits(state[rows]), last]))
            for model, state in zip(models[:-1], states, strict=False)
        ] or [jax.tree.map(to_host, _score(padded[rows], [last]))]
        parts.append([pair[0] for pair in scored] + scored[-1][1:])
    found = jax.tree.map(lambda *some: np.concatenate(some)[: len(targets)], *parts)
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(found)):
        raise ValueError(
            "The logits hold NaN or infinity: check the weights, or use a wider dtype."
        )
    return found


@jax.jit
def _score(targets: Array, logits: list[Array]) -> list[Guesses]:
    shifted = [one - one.max(-1, keepdims=True) for one in logits]
    totals = [jnp.exp(one).sum(-1) for one in shifted]
    rows, vocab = logits[0].shape
    words = jnp.arange(vocab, dtype=jnp.float32)

    def of(index: int) -> Guesses:
        ours, total = shifted[index], totals[index]
        loss = jnp.log(total) - ours[jnp.arange(rows), targets]
        choice = jnp.where(ours == 0, words, vocab).min(-1)  # a CPU's argmax is not vectorized
        kl = jnp.zeros(rows)
        if index < len(logits) - 1:
            gap = (jnp.exp(shifted[-1]) * (shifted[-1] - ours)).sum(-1) / totals[-1]
            kl = gap + jnp.log1p((total - totals[-1]) / totals[-1])
        return Guesses(loss, choice.astype(jnp.int32), 1 / total, kl)  # type: ignore[arg-type]

    return list(map(of, range(len(logits))))
