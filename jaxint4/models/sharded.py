"""`attention` on any number of devices: each runs its kernel on its own sequences and heads."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, P
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from jaxint4.core.sharding import DATA, MODEL, AnyMesh, axis_for, count, traced_mesh
from jaxint4.models import attention
from jaxint4.models.attention import LayerCache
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
    config: Attention, batch: int, slots: int, dtype: DTypeLike, mesh: Mesh | None
) -> LayerCache:
    if mesh is None:
        return attention.empty_cache(config, batch, slots, dtype)
    shapes = jax.eval_shape(lambda: attention.empty_cache(config, batch, slots, dtype))
    where = NamedSharding(mesh, P(*_axes(batch, config, mesh)))
    return jax.tree.map(lambda like: jnp.zeros_like(like, device=where), shapes)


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
