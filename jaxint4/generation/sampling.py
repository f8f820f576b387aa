"""Choosing the next token, on the device."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxint4.core.arrays.sharding import replicated
from jaxint4.core.checks import check_count

NOT_FINITE = -1  # the token for a row whose logits hold NaN or infinity
# (float32[rows, vocab], step) -> int32[rows]. After a batch has shrunk, pass the remaining `rows`
# and the original `count=` too, so that each row gets the sample that it would have had.
Draw = Callable[..., Array]


@dataclasses.dataclass(frozen=True)
class Sampler:
    """How to draw from the logits. Changing a number compiles nothing new.

    Attributes:
        temperature: 0 takes the likeliest token.
        top_k: Draw from only this many of the likeliest tokens.
        top_p: Of those, keep only the fewest whose probabilities add up to this.
    """

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be 0 or more, got {self.temperature}.")
        if self.top_k is not None:
            check_count(self.top_k, "top_k", least=1)
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {self.top_p}.")

    def with_key(self, key: Array | None) -> Draw:
        """Returns a function that is a pytree too, so that it can be an argument under `jit`."""
        if self.temperature == 0:
            return jax.tree_util.Partial(_likeliest)
        top_k = self.top_k and min(self.top_k, 2**31 - 1)
        return jax.tree_util.Partial(_draw, key, float(self.temperature), top_k, self.top_p)


def _likeliest(logits: Array, *_: Any, **__: Any) -> Array:
    return _largest(logits)


@jax.jit
def _largest(logits: Array) -> Array:
    return _first(logits == logits.max(-1, keepdims=True), logits)


@functools.partial(jax.jit, static_argnames="count")
def _draw(
    key: Array,
    temperature: float,
    top_k: int | None,
    top_p: float | None,
    logits: Array,
    step: int,
    rows: Array | None = None,
    *,
    count: int | None = None,
) -> Array:
    weights = jnp.exp((logits - logits.max(-1, keepdims=True)) / jnp.maximum(temperature, 1e-30))
    if top_k is not None:
        weights = _keep_largest(weights, jnp.ones_like(weights), top_k)
    if top_p is not None:
        weights = _keep_largest(weights, weights, top_p * weights.sum(-1, keepdims=True))
    # Inverse CDF sampling. The last candidate has no mass after it, so one always qualifies.
    after = lax.cumsum(weights, axis=1, reverse=True) - weights
    point = jax.random.uniform(jax.random.fold_in(key, step), (count or len(logits), 1))
    point = point if rows is None else point[rows]
    return _first((weights > 0) & (after <= point * weights.sum(-1, keepdims=True)), logits)


def _keep_largest(weights: Array, mass: Array, enough: Array | int) -> Array:
    """Zeroes all but the largest weights, in [0, 1], whose `mass` adds up to `enough`.

    Positive floats sort as their bits do, so the cut is found bit by bit, far faster than a sort.
    """
    bits = lax.bitcast_convert_type(weights, jnp.int32)

    def raise_cut(index: Array, cut: Array) -> Array:
        higher = cut | (1 << 29 >> index).astype(jnp.int32)
        reached = jnp.where(bits >= higher, mass, 0).sum(-1, keepdims=True) >= enough
        return jnp.where(reached, higher, cut)

    cut = lax.fori_loop(0, 30, raise_cut, jnp.zeros((len(weights), 1), jnp.int32))
    return jnp.where(bits >= cut, weights, 0)


def _first(chosen: Array, logits: Array) -> Array:
    """The first chosen index. XLA's CPU code for a float minimum is 8 times as fast as argmax."""
    index = jnp.where(chosen, jnp.arange(chosen.shape[1], dtype=jnp.float32), jnp.inf)
    return replicated(jnp.where(jnp.isfinite(logits), index, NOT_FINITE).min(-1).astype(jnp.int32))
