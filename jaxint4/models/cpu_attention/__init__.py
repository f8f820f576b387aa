"""Attention over the cache as one generated CPU kernel: rotation, cache write and softmax.

XLA takes some twenty operations and a loop for this, which cost a small model a third of its time.
"""

import functools
import hashlib
import threading

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxint4.models.config import Attention
from jaxint4.models.cpu_attention import single, tiled
from jaxint4.models.cpu_attention.heads import Heads
from jaxint4.ops.cpu import ffi, floats, processor, threads
from jaxint4.ops.cpu.ir import I64, PTR, VOID, Function, Module
from jaxint4.ops.cpu.job import Part, Sizes

_registering = threading.Lock()


def is_available(dtype: np.dtype) -> bool:
    """Where it is not, the products have warned about the same cause."""
    known = processor.host().is_supported and ffi.version() in ffi.KNOWN_VERSIONS
    return known and dtype.name in floats.STORAGE


def attend(
    q: Array, k: Array, v: Array, positions: Array, keys: Array, values: Array, config: Attention
) -> tuple[Array, Array, Array]:
    """Computes `attention.attend_cached`. Returns the result, the keys and the values."""
    (batch, time), dim = positions.shape, config.head_dim
    slots = keys.shape[2] // tiled.SLOTS * tiled.SLOTS
    # The machine code trusts these sizes.
    new, held = (batch, time, config.kv_heads, dim), (batch, config.kv_heads, slots, dim)
    wanted = [(s, q.dtype) for s in ((batch, time, config.heads, dim), new, new, held, held)]
    if (found := [(a.shape, a.dtype) for a in (q, k, v, keys, values)]) != wanted:
        raise ValueError(f"Attention needs q, k, v and the cache to be {wanted}, got {found}.")

    host = processor.host()
    tiles = -(-time // tiled.width(host))
    tasks = batch * config.heads * tiles
    workers = min(threads.thread_limit(), tasks)
    sizes = dict.fromkeys(Sizes._fields, 1) | {
        "rows": time,
        "depth": slots,
        "spans": tiles,
        "blocks": batch * time,
        "tasks": tasks,
        "threads": workers,
        "prepare_threads": workers if time > 1 else 1,
    }
    results = (
        jax.ShapeDtypeStruct((batch, time, config.heads * dim), q.dtype),
        jax.ShapeDtypeStruct((tasks, slots + single.LANES if time == 1 else 1), np.float32),
        *(jax.ShapeDtypeStruct(held, q.dtype),) * 2,
    )
    angles = positions[..., None] * config.rope.frequencies(dim)
    with _registering:
        target = _target(config, q.dtype.name, time == 1, host)
    mixed, _, keys, values = jax.ffi.ffi_call(target, results, input_output_aliases={3: 2, 4: 3})(
        jnp.concatenate([a.reshape(batch, time, -1) for a in (q, k, v)], -1),  # undoes a split
        positions.astype(jnp.int32),
        jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], -1),
        keys,
        values,
        plan=np.array([*sizes.values(), *Part(0, 0, 0)], np.int64),
    )
    return mixed, keys, values


@functools.cache
def _target(config: Attention, dtype: str, one_token: bool, host: processor.Processor) -> str:
    """Compiles and registers a kernel, under a name that JAX's cache finds in any process."""
    module = Module()
    compute = single.attend if one_token else functools.partial(tiled.attend, host=host)
    for name, emit in {"prepare": Heads.write_cache, "compute": compute}.items():
        record, task = Function(module, name, VOID, PTR, I64).arguments
        emit(Heads(record, config, dtype), task)
    identity = repr((config, dtype, one_token, sorted(host.features))).encode()
    name = f"jaxint4_attention_{hashlib.sha256(identity).hexdigest()[:16]}"
    ffi.register(name, module, host)
    return name
