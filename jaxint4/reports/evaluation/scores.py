"""Each token's loss, prediction and KL divergence, for a model and its reference."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxint4.core.arrays.sharding import to_host
from jaxint4.core.platform import default_platform
from jaxint4.models.decoder import Model

ROWS = 128  # tokens whose logits are computed at once


class Guesses(NamedTuple):
    """One model's predictions. Each array is [tokens].

    Attributes:
        loss: The cross-entropy of the true next token.
        choice: The likeliest token.
        confidence: Its probability.
        kl: The KL divergence from the reference, which is the last of the models.
    """

    loss: np.ndarray
    choice: np.ndarray
    confidence: np.ndarray
    kl: np.ndarray


def guesses(models: Sequence[Model], states: Sequence[Array], targets: np.ndarray) -> list[Guesses]:
    """Scores each model's hidden states [time, hidden]. Rows beyond the targets are padding."""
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
    # A few rows stay in a CPU's cache through all the passes over them.
    rows = 2 if default_platform() == "cpu" else len(targets)
    return lax.map(lambda row: _score_row(*row), (targets, logits), batch_size=rows)


def _score_row(target: Array, logits: list[Array]) -> list[Guesses]:
    shifted = [one - one.max() for one in logits]
    totals = [jnp.exp(one).sum() for one in shifted]
    words = jnp.arange(len(logits[0]), dtype=jnp.float32)

    def of(index: int) -> Guesses:
        ours, total = shifted[index], totals[index]
        choice = jnp.where(ours == 0, words, len(words)).min()  # a CPU's argmax is not vectorized
        kl = jnp.zeros(())
        if index < len(logits) - 1:
            gap = (jnp.exp(shifted[-1]) * (shifted[-1] - ours)).sum() / totals[-1]
            kl = gap + jnp.log1p((total - totals[-1]) / totals[-1])
            kl = jnp.where(gap == 0, 0, jnp.maximum(kl, 0))  # equal sums may round differently
        found: Any = jnp.log(total) - ours[target], choice.astype(jnp.int32), 1 / total, kl
        return Guesses(*found)

    return list(map(of, range(len(logits))))
