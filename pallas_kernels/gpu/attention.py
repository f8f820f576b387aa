"""One decoding step of attention on Hopper: rotation, the cache write and the softmax, fused.

Each key head's slots are divided among several blocks, and a second kernel merges the results. The
queries of one key head are the first rows of a 64-row tile; the other rows are zero.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.mosaic import (
    Target,
    let_next_kernel_start,
    store,
    swizzled,
    wait_for_last_kernel,
    wgmma,
)

SLOTS = 64  # read in one step
ROWS = 64
HEAD_DIMS = (64, 128, 256)
_STAGES = 2
_MOST_PARTS = 16
_UNSEEN = -1e30  # finite, so that a block with nothing visible gives no NaN
_WEIGHT_COLUMNS = 32  # each row's weight, repeated to the narrowest swizzled tile
_LAYOUT = plgpu.Layout.WGMMA
_Three = tuple[Array, Array, Array]


class _Token(NamedTuple):
    q: Any
    k: Any
    v: Any
    cos: Any
    sin: Any
    positions: Any


class _Memory(NamedTuple):
    q: Any  # and in the end, the result
    keys: Any
    values: Any
    log_weights: Any
    q_ready: Any
    ready: Any


class _Share(NamedTuple):
    """One block's slots: `steps` runs of 64, `stride` apart. Only some may be visible."""

    position: Array
    oldest: Array
    start: Array
    stride: int
    steps: Array
    has_token: Array
    ring: int | None

    def slot(self, position: Array) -> Array:
        return lax.rem(position, self.ring) if self.ring else position


@functools.partial(jax.jit, static_argnames=("scale", "window", "is_ring", "target"))
def attend(
    q: Array,
    k: Array,
    v: Array,
    cos: Array,
    sin: Array,
    positions: Array,
    keys: Array,
    values: Array,
    *,
    scale: float,
    window: int | None,
    is_ring: bool,
    target: Target,
) -> tuple[Array, Array, Array]:
    """Returns the attended values, shaped like q, and the keys and values with the token added.

    Args:
        q: [batch, kv_heads, group, dim], not yet rotated.
        k: [batch, kv_heads, dim], not yet rotated.
        v: [batch, kv_heads, dim].
        cos: float32[batch, dim / 2], of the token's rotation.
        sin: Likewise.
        positions: int32[batch]: the slot to write, and the last to read.
        keys: [batch, kv_heads, slots, dim], with slots a multiple of 64.
        values: Likewise.
        scale: What scores are multiplied by.
        window: How many positions the token sees, itself included.
        is_ring: Position p lies in slot p modulo the count of slots.
        target: The device to compile for.
    """
    batch, kv_heads, group, dim = q.shape
    parts = max(1, min(_MOST_PARTS, keys.shape[2] // SLOTS, target.cores // (batch * kv_heads)))
    kept = group + -group % 8
    if group > 8:  # a tiled copy takes under 8 rows, or a multiple of 8
        q = jnp.pad(q, ((0, 0), (0, 0), (0, kept - group), (0, 0)))
    caches = jax.new_ref(keys), jax.new_ref(values)

    def body(token: _Token, mixed_ref: Any, weight_ref: Any, memory: _Memory) -> None:
        row, head, part = (lax.axis_index(name) for name in ("row", "head", "part"))
        own_caches = [cache.at[row, head] for cache in caches]
        for cache in own_caches if target.overlaps_launches else ():
            plgpu.async_prefetch(cache.at[pl.ds(part * SLOTS, SLOTS)])
        wait_for_last_kernel(target)
        let_next_kernel_start(target)
        overhanging = pl.ds(0 * part, ROWS)  # Pallas allows that only from a traced start
        plgpu.copy_gmem_to_smem(token.q.at[row, head, overhanging], memory.q, memory.q_ready)
        share = _share(token.positions[row], part, parts, keys.shape[2], window, is_ring)
        for step in range(_STAGES):
            _fetch(own_caches, memory, share, step)

        key, value, own_score = _rotate_token(token, row, head, memory)
        # The new token starts the sums from registers, so its slot need not be written first.
        peak = jnp.where(share.has_token, own_score * scale, _UNSEEN)
        total = plgpu.layout_cast(jnp.ones(ROWS, jnp.float32), _LAYOUT.reduce(1))
        add = functools.partial(_add_slots, own_caches, memory, share, scale, target)
        sums = peak, total, _spread(value, 1, dim)
        peak, total, mixed = lax.fori_loop(0, share.steps, add, sums)

        @pl.when(share.has_token & (share.slot(share.position) < keys.shape[2]))
        def _() -> None:
            for cache, new in zip(own_caches, (key, value), strict=True):
                store(cache.at[share.slot(share.position)], new.astype(q.dtype))

        memory.q[...] = (mixed * _spread(1 / total, 0, dim)).astype(q.dtype)
        memory.log_weights[...] = _spread(peak + jnp.log(total), 0, _WEIGHT_COLUMNS)
        plgpu.commit_smem()
        for tile, ref in ((memory.q, mixed_ref), (memory.log_weights, weight_ref)):
            columns = pl.ds(0, tile.shape[1])
            plgpu.copy_smem_to_gmem(tile.at[pl.ds(0, kept)], ref.at[part, row, head, :, columns])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    slot_tiles = swizzled((_STAGES, SLOTS, dim), q.dtype)
    memory = _Memory(
        swizzled((ROWS, dim), q.dtype),
        slot_tiles,
        slot_tiles,
        swizzled((ROWS, _WEIGHT_COLUMNS), jnp.float32),
        plgpu.Barrier(),
        plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES),
    )
    partial_shape = (parts, batch, kv_heads, kept)
    mixed, log_weights = plgpu.kernel(
        body,
        out_type=[
            jax.ShapeDtypeStruct((*partial_shape, max(dim, 128)), q.dtype),  # one for each thread
            jax.ShapeDtypeStruct((*partial_shape, _WEIGHT_COLUMNS), jnp.float32),
        ],
        scratch_types=[memory],
        grid=(batch, kv_heads, parts),
        grid_names=("row", "head", "part"),
        **target.kernel_options("decode_attention", approx_math=True),
    )(_Token(q, k, v, cos, sin, positions))
    merged = _merge(mixed, log_weights, group, target)[..., :dim]
    return merged, jax.freeze(caches[0]), jax.freeze(caches[1])


def _share(
    position: Array, part: Array, parts: int, slots: int, window: int | None, is_ring: bool
) -> _Share:
    oldest = jnp.maximum(position + 1 - window, 0) if window else jnp.int32(0)
    first = lax.div(oldest, SLOTS) + part
    last = lax.div(position if is_ring else jnp.minimum(position, slots - 1), SLOTS)
    steps = lax.div(last - first + parts, parts)
    has_token = (steps > 0) & (first + (steps - 1) * parts == last)
    return _Share(
        position, oldest, first * SLOTS, parts * SLOTS, steps, has_token, slots if is_ring else None
    )


def _fetch(caches: list[Any], memory: _Memory, share: _Share, step: Array | int) -> None:
    @pl.when(step < share.steps)
    def _() -> None:
        stage, first = step & (_STAGES - 1), share.slot(share.start + step * share.stride)
        slots = pl.ds(pl.multiple_of(first, SLOTS), SLOTS)
        for cache, tiles in zip(caches, (memory.keys, memory.values), strict=True):
            plgpu.copy_gmem_to_smem(cache.at[slots], tiles.at[stage], memory.ready.at[stage])


def _rotate_token(token: _Token, row: Array, head: Array, memory: _Memory) -> _Three:
    """Rotates the queries in place. Returns the rotated key, the value, and the key's scores."""
    dim, half = memory.q.shape[1], memory.q.shape[1] // 2

    def vector(ref: Any) -> Array:
        return plgpu.load(ref, layout=_LAYOUT.reduce(0), optimized=False).astype(jnp.float32)

    def rotate(low: Array, high: Array, cos: Array, sin: Array) -> Array:
        rotated = [low * cos - high * sin, high * cos + low * sin]
        return jnp.concatenate([side.astype(token.q.dtype) for side in rotated], axis=-1)

    cos, sin = vector(token.cos.at[row]), vector(token.sin.at[row])
    low, high = (vector(token.k.at[row, head, pl.ds(start, half)]) for start in (0, half))
    key, value = rotate(low, high, cos, sin).astype(jnp.float32), vector(token.v.at[row, head])
    plgpu.barrier_wait(memory.q_ready)
    plain = plgpu.load(memory.q, layout=_LAYOUT).astype(jnp.float32)
    query = rotate(plain[:, :half], plain[:, half:], _spread(cos, 1, half), _spread(sin, 1, half))
    memory.q[...] = query
    plgpu.commit_smem()
    return key, value, (query.astype(jnp.float32) * _spread(key, 1, dim)).sum(1)


def _add_slots(
    caches: list[Any],
    memory: _Memory,
    share: _Share,
    scale: float,
    target: Target,
    step: Array,
    sums: _Three,
) -> _Three:
    """One step of the online softmax."""
    (peak, total, mixed), stage = sums, step & (_STAGES - 1)

    def score(acc_ref: Any) -> Array:
        plgpu.wgmma(acc_ref, memory.q, memory.keys.at[stage].T)
        return acc_ref[...]

    plgpu.barrier_wait(memory.ready.at[stage])
    scores = scale * pl.run_scoped(score, plgpu.ACC((ROWS, SLOTS), jnp.float32))
    slot = plgpu.broadcasted_iota(jnp.int32, (ROWS, SLOTS), 1, layout=_LAYOUT)
    slot += share.start + step * share.stride
    scores = jnp.where((slot >= share.oldest) & (slot < share.position), scores, _UNSEEN)
    new_peak = jnp.maximum(peak, scores.max(1))
    weights, decay = jnp.exp(scores - _spread(new_peak, 0, SLOTS)), jnp.exp(peak - new_peak)
    mixed *= _spread(decay, 0, mixed.shape[1])
    mixed = wgmma(target, mixed, weights.astype(memory.q.dtype), memory.values.at[stage])
    _fetch(caches, memory, share, step + _STAGES)
    return new_peak, total * decay + weights.sum(1), mixed


def _spread(vector: Array, axis: int, columns: int) -> Array:
    """Broadcasts a vector that lies along `axis` to a whole tile."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, (ROWS, columns), [axis]), _LAYOUT)


def _merge(mixed: Array, log_weights: Array, group: int, target: Target) -> Array:
    """A softmax over the parts, with one block for each query head. XLA takes four launches."""
    parts, batch, kv_heads, _, width = mixed.shape

    def body(mixed_ref: Any, weight_ref: Any, out_ref: Any) -> None:
        at = tuple(lax.axis_index(name) for name in ("row", "head", "query"))
        let_next_kernel_start(target)
        wait_for_last_kernel(target)
        logs = [weight_ref[part, *at, 0] for part in range(parts)]
        peak = functools.reduce(jnp.maximum, logs)
        weights = [jnp.exp(log - peak) for log in logs]
        terms = [w * mixed_ref[part, *at].astype(jnp.float32) for part, w in enumerate(weights)]
        total = functools.reduce(jnp.add, terms)
        out_ref[at] = (total / sum(weights)).astype(mixed.dtype)

    return plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((batch, kv_heads, group, width), mixed.dtype),
        grid=(batch, kv_heads, group),
        grid_names=("row", "head", "query"),
        **target.kernel_options("merge_attention", approx_math=True),
    )(mixed, log_weights)
