"""What each linear layer's rounding does to a language model's predictions.

Both passes hold one block at a time, so a model that reads its blocks on demand stays on disk.
Neither counts the prediction at a window's first token. That token is an attention sink, so its
activations are huge, and in short windows its own errors would outweigh all the others.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxint4.calibration.networks import passes
from jaxint4.calibration.networks.base import as_matrix, rows
from jaxint4.calibration.networks.decoder import Decoder
from jaxint4.core.progress import Progress
from jaxint4.models.decoder import Model
from jaxint4.models.layers import Routed
from jaxint4.models.names import kernel_path
from jaxint4.ops.matmul.api import matmul
from jaxint4.ops.matmul.ragged import ragged_matmul
from jaxint4.reports.evaluation.scores import guesses

_SPAN = 16  # tokens whose effects are added before squaring


def input_and_gradient(_: str, kernel: Any, x: Any, gradient: Array) -> tuple[Any, Array]:
    """These leave as gradients, which must be floats."""
    return jax.tree.map(lambda a: a.astype(jnp.float32) if a.dtype.kind == "i" else a, x), gradient


@functools.partial(jax.jit, static_argnames="shape")
def estimate(
    x: Any, gradient: Array, original: Any, other: Any, shape: tuple[int, int]
) -> tuple[Array, Array]:
    """Returns the KL from changing one layer, to second order, and the size of each input.

    The gradient's covariance in the logits is the KL's Hessian, so half the square of its product
    with the change in a layer's outputs has that KL as its mean. `shape` is that of the tokens.
    """
    multiply: Any = functools.partial(matmul, out_dtype=jnp.float32)
    tokens, count, time = jnp.arange(len(gradient)), math.prod(shape), shape[1]
    if isinstance(x, Routed):
        x, sizes, tokens = x.rows, x.sizes.astype(jnp.int32), x.tokens.astype(jnp.int32)
        multiply = functools.partial(ragged_matmul, group_sizes=sizes, out_dtype=jnp.float32)
    if getattr(other, "format", None) and other.format.activations:
        wide = x.astype(jnp.float32)
        change = multiply(wide, other) - multiply(wide, original)
    else:
        change = multiply(x, (as_matrix(other) - as_matrix(original)).astype(x.dtype))
    effects = jax.ops.segment_sum((change * gradient).sum(-1), tokens, count).reshape(-1, time)
    # Errors at nearby tokens add up through attention. Longer sums would add mostly noise.
    spans = jnp.pad(effects, ((0, 0), (0, -time % _SPAN))).reshape(-1, _SPAN).sum(-1)
    squares = (x.astype(jnp.float32) ** 2).mean(0, where=tokens[:, None] % time > 0)
    return (spans**2).sum() / (2 * effects[:, 1:].size), jnp.sqrt(squares)


def measure(
    model: Model,
    reference: Model,
    changes: Mapping[str, Callable[[Any], Any]],
    tokens: np.ndarray,
    progress: Progress,
) -> tuple[dict[str, float], float, float]:
    """Returns the KL from each change alone, then the whole model's KL and its top-1 agreement.

    Args:
        changes: By path, a function from the reference's kernel to the one to try in its place.
    """
    # In 16 bits, the activations' own rounding would drown one layer's effect.
    x, whole = (Decoder(one, jnp.float32).embed(tokens) for one in (reference, model))
    streams = dict[str, Array]()
    for index, block in enumerate(reference.layers):
        streams = {path: passes.forward(block, stream) for path, stream in streams.items()}
        for name, kernel in block.kernels.items():
            if (path := kernel_path(index, name)) in changes:
                streams[path] = passes.forward(block.with_kernels({name: changes[path](kernel)}), x)
        x = passes.forward(block, x)
        whole = x if model is reference else passes.forward(model.layers[index], whole)
        jax.block_until_ready((streams, whole))
        progress(index + 1, len(reference.layers))

    models = [*[reference] * len(streams), model, reference]
    ends = zip(models, [*streams.values(), whole, x], strict=True)
    states = [rows(one.final_norm(stream)) for one, stream in ends]
    *found, theirs = guesses(models, states, np.zeros(tokens.size, np.int32))
    later = np.arange(tokens.size) % tokens.shape[1] > 0
    *kls, total = (max(0.0, float(ours.kl[later].mean())) for ours in found)
    agreement = float((found[-1].choice == theirs.choice)[later].mean())
    return dict(zip(streams, kls, strict=True)), total, agreement
