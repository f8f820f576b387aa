"""Attention within whole rows or packed examples, and its gradient, as generated CPU kernels.

Pairs of tiles in which no token sees another are skipped, so a long row of short examples
costs what the examples would cost alone.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxint4.core.formats.packing import pad_axis
from jaxint4.ops.attention.config import Attention
from jaxint4.ops.attention.cpu.arithmetic import SLOTS
from jaxint4.ops.attention.cpu.launch import launch
from jaxint4.ops.attention.cpu.packed_loops import backward, forward
from jaxint4.ops.attention.flash import Flash


def attend(q: Array, k: Array, v: Array, segments: Array | None, config: Attention) -> Array:
    """Takes queries and keys after RoPE."""
    batch, time = q.shape[:2]
    segments = jnp.zeros((1, time), jnp.int32) if segments is None else segments
    segments = jnp.broadcast_to(segments, (batch, time)) if len(segments) == 1 else segments
    # The machine code trusts these sizes.
    heads = config.heads, config.kv_heads, config.kv_heads
    wanted = [*((batch, time, count, config.head_dim) for count in heads), (batch, time)]
    if (found := [a.shape for a in (q, k, v, segments)]) != wanted:
        raise ValueError(f"Attention needs q, k, v and segments to be {wanted}, got {found}.")
    q_wide, k_wide, v_wide = (pad_axis(a.astype(jnp.float32), 1, SLOTS) for a in (q, k, v))
    segments = pad_axis(segments.astype(jnp.int32), 1, SLOTS)
    mixed = Flash(config, "cpu", _forward, _backward)(q_wide, k_wide, v_wide, segments)
    return mixed[:, :time].reshape(batch, time, -1).astype(v.dtype)


def _forward(config: Attention, *operands: Array) -> tuple[Array, ...]:
    batch, time, heads, _ = shape = operands[0].shape
    tasks = batch * heads * time // SLOTS
    return _run(forward, config, tasks, [shape, (batch, heads, time)], operands)


def _backward(config: Attention, *operands: Array) -> tuple[Array, ...]:
    batch, time, heads, dim = shape = operands[0].shape
    # Each query head has its own sums, so the result does not depend on the threads.
    sums = (batch, config.kv_heads, heads // config.kv_heads, 2, time, dim)
    queries, others = _run(backward, config, batch * heads, [shape, sums], operands)
    keys, values = (
        functools.reduce(jnp.add, (others[:, :, head, part] for head in range(sums[2])))
        for part in range(2)
    )
    return queries, keys.swapaxes(1, 2), values.swapaxes(1, 2)


def _run(loop: Any, config: Attention, tasks: int, shapes: Any, operands: Any) -> tuple[Array, ...]:
    results = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    sizes = {"rows": operands[0].shape[1], "tasks": tasks}
    return tuple(launch(loop, (config,), operands, results, sizes, vmap_method="sequential"))
