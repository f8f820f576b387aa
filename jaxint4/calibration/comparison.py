"""The KL from a float model that is too large to hold, and so runs one block at a time."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxint4.calibration import passes
from jaxint4.models.decoder import Model


def compare(original: Model, models: Mapping[str, Model], tokens: np.ndarray) -> dict[str, float]:
    """Returns each model's mean KL from the original, on windows [count, time]."""
    targets = passes.final_states(original, tokens, original.dtype)

    def divergence(model: Model) -> float:
        heads = passes.head_of(model), passes.head_of(original)
        streams = passes.final_states(model, tokens, original.dtype)
        return float(np.mean([_kl(*heads, *pair) for pair in zip(targets, streams, strict=True)]))

    return {name: divergence(model) for name, model in models.items()}


@jax.jit
def _kl(student: Model, teacher: Model, target: Array, stream: Array) -> Array:
    def some_rows(x: Array, wanted: Array) -> Array:
        ours = jax.nn.log_softmax(passes.logits(student, x))
        theirs = jax.nn.log_softmax(passes.logits(teacher, wanted))
        return (jnp.exp(theirs) * (theirs - ours)).sum(-1)

    x, wanted = passes.rows(stream), passes.rows(target)
    return passes.over_rows(some_rows, student.config.vocab, x, wanted).mean()
