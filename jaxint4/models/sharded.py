"""`attention` on any number of devices: each runs its kernel on its own sequences and heads."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, P
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from jaxint4.core.sharding import DATA, MODEL, AnyMesh, axis_for, count, traced_mesh
from jaxint4.models import attention
from jaxint4.models import cache as caches
from jaxint4.models.cache import LayerCache
from jaxint4.models.config import Attention


def attend(
    q: Array, k: Array, v: Array, positions: Array, segments: Array | None, config: Attention
) -> Array:
    return _by_heads(attention.attend, config, q, k, v, positions, segments)


def attend_cached(
    q: Array, k: Array, v: Array, positions: Array, cache: LayerCache, config: Attention
) -> tuple[Array, LayerCache]:
    return _by_heads(attention.attend_cached, config, q, k, v, positions, cache)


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
    """For sequences, and for heads. What an axis does not divide, its devices all compute."""
    return axis_for(batch, mesh, DATA), axis_for(config.kv_heads, mesh, MODEL)


def _by_heads(fn: Callable[..., Any], config: Attention, *operands: Any) -> Any:
    if (mesh := traced_mesh(operands)) is None:
        return fn(*operands, config)
    rows, heads = _axes(len(operands[0]), config, mesh)
    share = count(mesh, heads)
    own = dataclasses.replace(
        config, heads=config.heads // share, kv_heads=config.kv_heads // share
    )
    tokens, cache = P(rows, None, heads), P(rows, heads)
    is_cached = isinstance(operands[-1], LayerCache)
    return jax.shard_map(
        lambda *local: fn(*local, own),
        mesh=mesh,
        in_specs=(tokens, tokens, tokens, P(rows), cache if is_cached else P(rows)),
        out_specs=(tokens, cache) if is_cached else tokens,
        check_vma=False,
    )(*operands)
