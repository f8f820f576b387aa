"""Causal grouped-query attention, over whole sequences and over a KV cache.

Queries, keys and values are [batch, time, heads, head_dim], before RoPE. Results are [batch, time,
heads * head_dim]. On a mesh, each device runs its kernel on its own sequences and heads.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import P
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxint4.core.arrays.sharding import DATA, MODEL, AnyMesh, axis_for, count, traced_mesh
from jaxint4.ops.attention import cache as caches
from jaxint4.ops.attention import dispatch
from jaxint4.ops.attention.cache import LayerCache
from jaxint4.ops.attention.config import Attention
from jaxint4.ops.choice import Choice

Heads = Float[Array, "batch time heads head_dim"]
PerToken = Int[Array, "batch time"]


def attend(
    q: Heads,
    k: Heads,
    v: Heads,
    positions: PerToken,
    segments: PerToken | None,
    config: Attention,
    sinks: Array | None = None,
) -> Array:
    """Attends within each row, and within each of its `segments`, in memory linear in time."""
    return _by_heads(dispatch.attend, config, sinks, q, k, v, positions, segments)


def attend_cached(
    q: Heads,
    k: Heads,
    v: Heads,
    positions: PerToken,
    cache: LayerCache,
    config: Attention,
    sinks: Array | None = None,
) -> tuple[Array, LayerCache]:
    """Writes the new tokens to the cache, and attends to all that it holds up to each of them.

    A token whose position the cache has no room for is not written.
    """
    return _by_heads(dispatch.attend_cached, config, sinks, q, k, v, positions, cache)


def explain(config: Attention, batch: int, dtype: DTypeLike, cache: DTypeLike) -> Choice:
    """Returns the kernel that decodes one token of each row on the default device, and why."""
    q: Any = jax.ShapeDtypeStruct((batch, 1, config.heads, config.head_dim), dtype)
    empty = functools.partial(caches.empty_cache, config, batch, caches.slots_for(1, batch), cache)
    return dispatch.choose(q, jax.eval_shape(empty), config)


def empty_cache(
    config: Attention,
    batch: int,
    slots: int,
    dtype: DTypeLike,
    key_bias: Array | None,
    mesh: Mesh | None,
) -> LayerCache:
    where = mesh and NamedSharding(mesh, P(*_axes(batch, config, mesh)))
    return _cache_maker(where)(config, batch, slots, dtype, key_bias)


@functools.lru_cache(maxsize=16)
def _cache_maker(where: NamedSharding | None) -> Callable[..., LayerCache]:
    return jax.jit(caches.empty_cache, static_argnums=range(4), out_shardings=where)


def _axes(batch: int, config: Attention, mesh: AnyMesh) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """For sequences, and for heads. A dimension that its axis does not divide is replicated."""
    return axis_for(batch, mesh, DATA), axis_for(config.kv_heads, mesh, MODEL)


def _by_heads(
    fn: Callable[..., Any], config: Attention, sinks: Array | None, *operands: Any
) -> Any:
    if (mesh := traced_mesh(operands)) is None:
        return fn(*operands, config, sinks)
    rows, heads = _axes(len(operands[0]), config, mesh)
    share = count(mesh, heads)
    own = dataclasses.replace(
        config, heads=config.heads // share, kv_heads=config.kv_heads // share
    )
    tokens, cache = P(rows, None, heads), P(rows, heads)
    is_cached = isinstance(operands[-1], LayerCache)
    return jax.shard_map(
        lambda sinks, *local: fn(*local, own, sinks),
        mesh=mesh,
        in_specs=(P(heads), tokens, tokens, tokens, P(rows), cache if is_cached else P(rows)),
        out_specs=(tokens, cache) if is_cached else tokens,
        check_vma=False,
    )(sinks, *operands)
