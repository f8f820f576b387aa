"""Attention in plain JAX, for every device. See `api` for the arguments."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxint4.core.formats.packing import pad_axis
from jaxint4.ops.attention.cache import SLOTS_PER_BLOCK, LayerCache, is_ring, spread, write
from jaxint4.ops.attention.config import Attention

_QUERIES_PER_BLOCK = 512
_UNSEEN = -1e30  # finite, so that a block with nothing visible gives no NaN


def attend_cached(
    q: Array,
    k: Array,
    v: Array,
    positions: Array,
    cache: LayerCache,
    config: Attention,
    sinks: Array | None = None,
) -> tuple[Array, LayerCache]:
    q, k, v = _by_kv_head(config.rope(q, positions), config.rope(k, positions), v, config)
    wraps, dtype = is_ring(cache, config), q.dtype
    cache = write(cache, k, v, positions % cache.slots if wraps else positions)
    q = spread(q).astype(dtype) if cache.is_quantized else q

    def add_block(block: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """One step of the online softmax."""
        peak, total, mixed = sums
        start = block * SLOTS_PER_BLOCK
        held = jax.tree.map(
            lambda a: lax.dynamic_slice_in_dim(a, start, SLOTS_PER_BLOCK, 2),
            cache._replace(centres=None),
        )
        scores = _scaled(_products(q, held.keys.astype(dtype)), held.key_scales)
        if cache.centres is not None:
            centre = lax.dynamic_slice_in_dim(cache.centres, block, 1, 2)
            scores += (q * centre[:, :, None]).sum(-1, keepdims=True)
        distance = positions[..., None] - start - jnp.arange(SLOTS_PER_BLOCK)
        # A slot of the ring that is not written yet has a negative distance, and keeps it.
        distance = lax.rem(distance, cache.slots) if wraps else distance
        scores = _masked(scores, _in_window(distance, config), config)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        total = total * decay + weights.sum(-1, keepdims=True)
        values = _scaled_values(held).astype(dtype)
        return new_peak, total, mixed * decay + _mix(weights, values)

    first = (
        jnp.maximum(positions.min() + 1 - config.window, 0) if config.window and not wraps else 0
    )
    last = jnp.minimum(positions.max(), cache.slots - 1)
    zero = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
    peak, total = (_UNSEEN, 0) if sinks is None else (_by_head(sinks, config), 1)
    start = zero + peak, zero + total, jnp.zeros(q.shape, jnp.float32)
    _, total, mixed = lax.fori_loop(
        first // SLOTS_PER_BLOCK, last // SLOTS_PER_BLOCK + 1, add_block, start
    )
    return _by_token(mixed / total).astype(dtype), cache


def attend(
    q: Array,
    k: Array,
    v: Array,
    segments: Array | None,
    config: Attention,
    sinks: Array | None = None,
) -> Array:
    """Takes queries and keys after RoPE. The backward pass computes the scores again."""
    q, k, v = _by_kv_head(q, k, v, config)
    time = k.shape[2]
    count = min(time, _QUERIES_PER_BLOCK)
    q = pad_axis(q, 3, count)

    @jax.checkpoint
    def queries_from(start: Array | int) -> Array:
        index = start + jnp.arange(count)
        visible = _in_window(index[None, :, None] - jnp.arange(time), config)
        if segments is not None:
            visible &= segments[:, index, None] == segments[:, None]
        scores = _masked(
            _products(lax.dynamic_slice_in_dim(q, start, count, 3), k), visible, config
        )
        mixed = _mix(jax.nn.softmax(scores), v)
        if sinks is not None:  # the share of the softmax that the sink leaves
            total = jax.nn.logsumexp(scores, -1, keepdims=True)
            mixed *= jax.nn.sigmoid(total - _by_head(sinks, config))
        return _by_token(mixed).astype(v.dtype)

    if time == count:
        return queries_from(0)
    blocks = lax.map(queries_from, jnp.arange(0, time, count))
    return blocks.swapaxes(0, 1).reshape(len(q), q.shape[3], -1)[:, :time]


def _by_kv_head(q: Array, k: Array, v: Array, config: Attention) -> tuple[Array, Array, Array]:
    """Queries become [batch, kv_heads, group, time, dim]; the others have no group."""
    q, k, v = (a.swapaxes(1, 2) for a in (q, k, v))
    return q.reshape(len(q), config.kv_heads, -1, *q.shape[2:]), k, v


def _by_head(sinks: Array, config: Attention) -> Array:
    return sinks.astype(jnp.float32).reshape(1, config.kv_heads, -1, 1, 1)


def _by_token(mixed: Array) -> Array:
    return jnp.moveaxis(mixed, 3, 1).reshape(len(mixed), mixed.shape[3], -1)


def _in_window(distance: Array, config: Attention) -> Array:
    return (distance >= 0) & (distance < config.window) if config.window else distance >= 0


def _products(q: Array, keys: Array) -> Array:
    return jnp.einsum("bhgtd,bhsd->bhgts", q, keys, preferred_element_type=jnp.float32)


def _scaled(scores: Array, scales: Array | None) -> Array:
    return scores if scales is None else scores * scales[:, :, None, None].astype(jnp.float32)


def _scaled_values(held: LayerCache) -> Array:
    """Scaling the weights instead could take them below float16's range."""
    if held.value_scales is None:
        return held.values
    return held.values.astype(jnp.float32) * held.value_scales[..., None].astype(jnp.float32)


def _masked(scores: Array, visible: Array, config: Attention) -> Array:
    return jnp.where(visible[:, None, None], scores * config.scale, _UNSEEN)


def _mix(weights: Array, values: Array) -> Array:
    weights = weights.astype(values.dtype)
    return jnp.einsum("bhgts,bhsd->bhgtd", weights, values, preferred_element_type=jnp.float32)
