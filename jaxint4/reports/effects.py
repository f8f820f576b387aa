"""What each linear layer's rounding does to a language model's predictions.

Both passes hold one block at a time, so a model that reads its blocks on demand stays on disk.
Neither counts the prediction at a window's first token. Attention parks its spare weight there, so
its activations are huge, and in short windows its own errors would outweigh all the others.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxint4.calibration import passes
from jaxint4.calibration.passes import Gradients
from jaxint4.calibration.sensitivity import random_gradient
from jaxint4.models.block import Block
from jaxint4.models.decoder import Model
from jaxint4.ops.matmul import matmul
from jaxint4.reports.scores import guesses

Site = tuple[int, str]  # a block's index, and a linear layer's name
# Given a site and the reference's kernel there, the kernel to try in its place, if any.
Changed = Callable[[Site, Any], Any]

_SPAN = 16  # tokens whose effects are added before squaring


class Estimate(NamedTuple):
    """One layer's, with the root mean square of each of its input `channels`."""

    site: Site
    original: Any
    changed: Any
    kl: float
    channels: np.ndarray


def estimate(reference: Model, changed: Changed, tokens: np.ndarray) -> Iterator[Estimate]:
    """Estimates to second order the KL from changing each layer alone, in one backward pass.

    The gradient's covariance in the logits is the KL's Hessian, so half the square of its product
    with the change in a layer's outputs has that KL as its mean.
    """

    def pull(stream: Array) -> Array:
        return random_gradient(passes.head_of(reference), jax.random.key(0), stream).at[:, 0].set(0)

    for index, found in passes.backpropagate(reference, tokens, pull, _all_of):
        block = reference.layers[index]
        for name in reversed(passes.LINEARS):
            original = getattr(block, name).kernel
            if (other := changed((index, name), original)) is not None:
                x, gradient = found.inputs[name], found.outputs[name]
                kl, channels = _estimate(x, gradient, original, other, tokens.shape[1])
                yield Estimate((index, name), original, other, float(kl), np.asarray(channels))


def _all_of(_: Block, found: Gradients) -> Gradients:
    return found


@functools.partial(jax.jit, static_argnames="time")
def _estimate(
    x: Array, gradient: Array, original: Any, other: Any, time: int
) -> tuple[Array, Array]:
    if getattr(other, "format", None) and other.format.activations:
        wide = x.astype(jnp.float32)
        change = matmul(wide, other) - matmul(wide, original)
    else:
        error = (passes.as_matrix(other) - passes.as_matrix(original)).astype(x.dtype)
        change = jnp.matmul(x, error, preferred_element_type=jnp.float32)
    effects = (change * gradient).sum(-1).reshape(-1, time)
    # Errors at nearby tokens add up through attention. Longer sums would add mostly noise.
    spans = jnp.pad(effects, ((0, 0), (0, -time % _SPAN))).reshape(-1, _SPAN).sum(-1)
    later = x.reshape(-1, time, x.shape[1])[:, 1:].astype(jnp.float32)
    return (spans**2).sum() / (2 * effects[:, 1:].size), jnp.sqrt((later**2).mean((0, 1)))


def measure(
    model: Model,
    reference: Model,
    changed: Changed,
    sites: Sequence[Site],
    tokens: np.ndarray,
    step: Callable[[], None],
) -> tuple[list[float], float, float]:
    """Returns the KL from changing each site alone, then the whole model's and its agreement."""
    # In 16 bits, the activations' own rounding would drown one layer's effect.
    x, whole = (passes.embed(one, tokens, jnp.float32) for one in (reference, model))
    streams = dict[Site, Array]()
    for index, block in enumerate(reference.layers):
        streams = {site: passes.forward(block, stream) for site, stream in streams.items()}
        for site in (site for site in sites if site[0] == index):
            kernel = changed(site, getattr(block, site[1]).kernel)
            streams[site] = passes.forward(passes.with_kernels(block, {site[1]: kernel}), x)
        x = passes.forward(block, x)
        whole = x if model is reference else passes.forward(model.layers[index], whole)
        jax.block_until_ready((streams, whole))
        step()

    models = [*[reference] * len(sites), model, reference]
    ends = zip(models, [*(streams[site] for site in sites), whole, x], strict=True)
    states = [passes.rows(one.final_norm(stream)) for one, stream in ends]
    *found, theirs = guesses(models, states, np.zeros(tokens.size, np.int32))
    later = np.arange(tokens.size) % tokens.shape[1] > 0
    *kls, total = (max(0.0, float(ours.kl[later].mean())) for ours in found)
    return kls, total, float((found[-1].choice == theirs.choice)[later].mean())
