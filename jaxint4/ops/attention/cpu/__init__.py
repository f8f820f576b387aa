"""Attention over the cache as one generated CPU kernel: rotation, cache write and softmax.

XLA takes some twenty operations and a loop for this, which cost a small model a third of its time.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxint4.ops.attention.cache import LayerCache, empty_cache, is_ring
from jaxint4.ops.attention.config import Attention
from jaxint4.ops.attention.cpu import packed, single, tiled
from jaxint4.ops.attention.cpu.heads import Types
from jaxint4.ops.attention.cpu.launch import launch
from jaxint4.ops.choice import Choice
from jaxint4.ops.cpu import ffi, processor

attend = packed.attend


def choose(q: Array, seen: LayerCache | Array | None, config: Attention) -> Choice:
    if obstacle := ffi.obstacle(q.dtype):
        return Choice("xla", f"attention has no CPU kernel: {obstacle}", fallback=True)
    return Choice("cpu", "one generated kernel, with an online softmax")


def attend_cached(
    q: Array, k: Array, v: Array, positions: Array, cache: LayerCache, config: Attention
) -> tuple[Array, LayerCache]:
    (batch, time), dim = positions.shape, config.head_dim
    _check(q, k, v, positions, cache, config)
    if time == 1:
        pieces = -(-cache.slots // single.PIECE)
        sizes = {"spans": pieces, "blocks": batch * config.kv_heads * pieces}
        sizes |= {"tasks": batch * config.heads, "threads": 1}
        emit, scratch = single.emit, sizes["blocks"] * single.sums_per_piece(config)
    else:
        tiles = -(-time // tiled.width(processor.host()))
        sizes = {"spans": tiles, "blocks": batch * time, "tasks": batch * config.heads * tiles}
        emit, scratch = tiled.emit, 1

    angles = positions[..., None] * config.rope.frequencies(dim)
    operands = (
        jnp.concatenate([a.reshape(batch, time, -1) for a in (q, k, v)], -1),  # undoes a split
        positions.astype(jnp.int32),
        jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], -1),
    )
    held, tree = jax.tree.flatten(cache)
    results = (
        jax.ShapeDtypeStruct((batch, time, config.heads * dim), q.dtype),
        jax.ShapeDtypeStruct((scratch,), np.float32),
        *(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in held),
    )
    ring = cache.slots if is_ring(cache, config) else None
    mixed, _, *written = launch(
        emit,
        (config, Types(q.dtype.name, cache.keys.dtype.name, cache.centres is not None, ring)),
        (*operands, *held),
        results,
        sizes | {"rows": time, "depth": cache.slots},
        input_output_aliases={3 + i: 2 + i for i in range(len(held))},
    )
    return mixed, jax.tree.unflatten(tree, written)


def _check(
    q: Array, k: Array, v: Array, positions: Array, cache: LayerCache, config: Attention
) -> None:
    """The machine code trusts these sizes."""

    def wanted() -> tuple[object, ...]:
        counts = config.heads, config.kv_heads, config.kv_heads
        new = (jnp.zeros((*positions.shape, n, config.head_dim), q.dtype) for n in counts)
        bias = None if cache.centres is None else jnp.zeros(config.kv_heads * config.head_dim)
        whole = dataclasses.replace(config, window=None)
        return *new, empty_cache(whole, len(positions), cache.slots, cache.keys.dtype, bias)

    found, needed = (
        jax.tree.map(lambda a: f"{a.dtype}{list(a.shape)}", arrays)
        for arrays in ((q, k, v, cache), jax.eval_shape(wanted))
    )
    if found != needed:
        raise ValueError(f"Attention needs q, k, v and the cache to be {needed}, got {found}.")
