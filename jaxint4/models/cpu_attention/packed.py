"""Attention within packed examples, and its gradient, as generated CPU kernels.

Pairs of tiles in which no token sees another are passed over, so a long row of short examples
costs what the examples would cost alone. The backward pass recomputes the scores.
"""

import functools
import hashlib
import threading
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxint4.core.packing import pad_axis
from jaxint4.models.config import Attention
from jaxint4.models.cpu_attention.packed_loops import SLOTS, Tile, backward, forward
from jaxint4.ops.cpu import ffi, processor, threads
from jaxint4.ops.cpu.ir import I64, PTR, VOID, Function, Module
from jaxint4.ops.cpu.job import Part, Sizes

_registering = threading.Lock()


def attend(q: Array, k: Array, v: Array, segments: Array, config: Attention) -> Array:
    """Computes `attention.attend` for rotated queries and keys."""
    batch, time = q.shape[:2]
    # The machine code trusts these sizes.
    heads = config.heads, config.kv_heads, config.kv_heads
    wanted = [*((batch, time, count, config.head_dim) for count in heads), (batch, time)]
    if (found := [a.shape for a in (q, k, v, segments)]) != wanted:
        raise ValueError(f"Attention needs q, k, v and segments to be {wanted}, got {found}.")
    wide = (pad_axis(a.astype(jnp.float32), 1, SLOTS) for a in (q, k, v))
    mixed = _attend(config, *wide, pad_axis(segments.astype(jnp.int32), 1, SLOTS))
    return mixed[:, :time].reshape(batch, time, -1).astype(v.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(config: Attention, *operands: Array) -> Array:
    return _attend_and_keep(config, *operands)[0]


def _attend_and_keep(config: Attention, *operands: Array) -> tuple[Array, tuple[Array, ...]]:
    batch, time, heads, _ = shape = operands[0].shape
    tasks = batch * heads * time // SLOTS
    mixed, log_totals = _run(forward, config, tasks, [shape, (batch, heads, time)], operands)
    return mixed, (*operands, log_totals, mixed)


def _pull(config: Attention, kept: tuple[Array, ...], gradient: Array) -> tuple[Any, ...]:
    batch, time, heads, dim = shape = gradient.shape
    # Each query head has its own sums, so the result does not depend on the threads.
    sums = (batch, config.kv_heads, heads // config.kv_heads, 2, time, dim)
    queries, others = _run(backward, config, batch * heads, [shape, sums], (*kept, gradient))
    keys, values = (
        sum(others[:, :, head, part] for head in range(sums[2])).swapaxes(1, 2)  # type: ignore[union-attr]
        for part in range(2)
    )
    return queries, keys, values, None


_attend.defvjp(_attend_and_keep, _pull)


def _run(loop: Any, config: Attention, tasks: int, shapes: Any, operands: Any) -> Any:
    workers = min(threads.thread_limit(), tasks)
    sizes = dict.fromkeys(Sizes._fields, 1)
    sizes |= {"rows": operands[0].shape[1], "tasks": tasks, "threads": workers}
    with _registering:
        target = _target(loop, config, len(operands), processor.host())
    results = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    plan = np.array([*sizes.values(), *Part(0, 0, 0)], np.int64)
    return jax.ffi.ffi_call(target, results, vmap_method="sequential")(*operands, plan=plan)


@functools.cache
def _target(loop: Any, config: Attention, operands: int, host: processor.Processor) -> str:
    module = Module()
    Function(module, "prepare", VOID, PTR, I64)
    record, task = Function(module, "compute", VOID, PTR, I64).arguments
    loop(Tile(record, operands, config, host), task)
    identity = repr((config, sorted(host.features))).encode()
    name = f"jaxint4_packed_{loop.__name__}_{hashlib.sha256(identity).hexdigest()[:16]}"
    ffi.register(name, module, host)
    return name
