"""Causal grouped-query attention, over whole sequences and over a cache.

Both functions take queries, keys and values as the projections leave them, [batch, time, heads,
head_dim], and apply the rotary embedding themselves.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxint4.core.packing import default_platform, pad_axis
from jaxint4.models.config import Attention

SLOTS_PER_BLOCK = 128
_QUERIES_PER_BLOCK = 512
_UNSEEN = -1e30  # finite, so that a block with nothing visible gives no NaN


class LayerCache(NamedTuple):
    """Rotated keys, and values: [batch, kv_heads, slots, head_dim]. Slot i holds position i."""

    keys: Array
    values: Array


def empty_cache(config: Attention, batch: int, slots: int, dtype: DTypeLike) -> LayerCache:
    shape = (batch, config.kv_heads, slots + -slots % SLOTS_PER_BLOCK, config.head_dim)
    return LayerCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))


def attend_cached(
    q: Array, k: Array, v: Array, positions: Array, cache: LayerCache, config: Attention
) -> tuple[Array, LayerCache]:
    """Writes the new tokens to the cache, and attends to every slot up to each one's position.

    Args:
        positions: int32[batch, time]. Tokens past the last slot are not written.

    Returns:
        [batch, time, heads * head_dim], and the cache. The cost follows the largest position.
    """
    portable = functools.partial(_attend_by_block, config=config)
    operands = q, k, v, positions, cache

    def fused(kernel: Any, q: Array, k: Array, v: Array, at: Array, held: LayerCache) -> Any:
        mixed, keys, values = kernel.attend(q, k, v, at, *held, config)
        return mixed, LayerCache(keys, values)

    # LLVM and Pallas each add to start-up, and are of no use on other platforms.
    if default_platform() == "cpu":
        from jaxint4.models import cpu_attention

        if cpu_attention.is_available(q.dtype):
            on_cpu = functools.partial(fused, cpu_attention)
            return lax.platform_dependent(*operands, cpu=on_cpu, default=portable)
    elif default_platform() == "gpu":
        from jaxint4.models import gpu_attention

        if gpu_attention.is_available(q, cache, config, portable):
            on_gpu = functools.partial(fused, gpu_attention)
            return lax.platform_dependent(*operands, cuda=on_gpu, default=portable)
    return portable(*operands)


def _attend_by_block(
    q: Array, k: Array, v: Array, positions: Array, cache: LayerCache, config: Attention
) -> tuple[Array, LayerCache]:
    q, k, v = _by_kv_head(q, k, v, positions, config)
    rows, heads = jnp.ogrid[: len(q), : config.kv_heads]
    at = rows[..., None], heads[..., None], positions[:, None]
    cache = LayerCache(
        cache.keys.at[at].set(k, mode="drop", unique_indices=True),
        cache.values.at[at].set(v, mode="drop", unique_indices=True),
    )

    def add_block(block: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """One step of the online softmax."""
        peak, total, mixed = sums
        start = block * SLOTS_PER_BLOCK
        keys, values = (lax.dynamic_slice_in_dim(a, start, SLOTS_PER_BLOCK, 2) for a in cache)
        distance = positions[..., None] - start - jnp.arange(SLOTS_PER_BLOCK)
        scores = _scores(q, keys, _in_window(distance, config), config)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        total = total * decay + weights.sum(-1, keepdims=True)
        return new_peak, total, mixed * decay + _mix(weights, values)

    first = jnp.maximum(positions.min() + 1 - config.window, 0) if config.window else 0
    last = jnp.minimum(positions.max(), cache.keys.shape[2] - 1)
    zero = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
    start = zero + _UNSEEN, zero, jnp.zeros(q.shape, jnp.float32)
    _, total, mixed = lax.fori_loop(
        first // SLOTS_PER_BLOCK, last // SLOTS_PER_BLOCK + 1, add_block, start
    )
    return _by_token(mixed / total).astype(q.dtype), cache


def attend(
    q: Array, k: Array, v: Array, positions: Array, segments: Array | None, config: Attention
) -> Array:
    """Attends within each row, and within each of its `segments`, in memory linear in time."""
    portable = functools.partial(_attend_whole, config=config)
    if segments is not None and default_platform() == "cpu":
        from jaxint4.models.cpu_attention import is_available, packed

        def on_cpu(q: Array, k: Array, v: Array, at: Array, segments: Array) -> Array:
            return packed.attend(config.rope(q, at), config.rope(k, at), v, segments, config)

        if is_available(q.dtype):
            return on_cpu(q, k, v, positions, segments)
    return portable(q, k, v, positions, segments)


def _attend_whole(
    q: Array, k: Array, v: Array, positions: Array, segments: Array | None, config: Attention
) -> Array:
    q, k, v = _by_kv_head(q, k, v, positions, config)
    time = k.shape[2]

    def queries_from(start: Array | int, count: int) -> Array:
        index = start + jnp.arange(count)
        visible = _in_window(index[None, :, None] - jnp.arange(time), config)
        if segments is not None:
            visible &= segments[:, index, None] == segments[:, None]
        scores = _scores(lax.dynamic_slice_in_dim(q, start, count, 3), k, visible, config)
        return _by_token(_mix(jax.nn.softmax(scores), v)).astype(v.dtype)

    if time <= _QUERIES_PER_BLOCK:
        return queries_from(0, time)
    q = pad_axis(q, 3, _QUERIES_PER_BLOCK)
    one_block = jax.checkpoint(lambda start: queries_from(start, _QUERIES_PER_BLOCK))
    blocks = lax.map(one_block, jnp.arange(0, time, _QUERIES_PER_BLOCK))
    return blocks.swapaxes(0, 1).reshape(len(q), q.shape[3], -1)[:, :time]


def _by_kv_head(
    q: Array, k: Array, v: Array, positions: Array, config: Attention
) -> tuple[Array, Array, Array]:
    """Rotates. Queries become [batch, kv_heads, group, time, dim]; the others have no group."""
    q, k, v = (a.swapaxes(1, 2) for a in (config.rope(q, positions), config.rope(k, positions), v))
    return q.reshape(len(q), config.kv_heads, -1, *q.shape[2:]), k, v


def _by_token(mixed: Array) -> Array:
    return jnp.moveaxis(mixed, 3, 1).reshape(len(mixed), mixed.shape[3], -1)


def _in_window(distance: Array, config: Attention) -> Array:
    return (distance >= 0) & (distance < config.window) if config.window else distance >= 0


def _scores(q: Array, keys: Array, visible: Array, config: Attention) -> Array:
    scores = jnp.einsum("bhgtd,bhsd->bhgts", q, keys, preferred_element_type=jnp.float32)
    return jnp.where(visible[:, None, None], scores * config.scale, _UNSEEN)


def _mix(weights: Array, values: Array) -> Array:
    weights = weights.astype(values.dtype)
    return jnp.einsum("bhgts,bhsd->bhgtd", weights, values, preferred_element_type=jnp.float32)
