"""Compiling an attention kernel, and calling it from JAX."""

import functools
import hashlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxint4.ops.cpu import ffi, processor, threads
from jaxint4.ops.cpu.ir import I64, PTR, VOID, Function, Module
from jaxint4.ops.cpu.job import Part, Sizes

_registering = threading.Lock()


def launch(
    emit: Callable[..., None],
    settings: tuple[Any, ...],
    operands: Sequence[Array],
    results: Sequence[jax.ShapeDtypeStruct],
    sizes: dict[str, int],
    **options: Any,
) -> Sequence[Array]:
    """Runs the kernel that `emit(prepare, compute, host, *settings)` writes.

    Args:
        sizes: Fields of `Sizes`. `prepare` runs `blocks` tasks, and then `compute` runs `tasks`.
    """
    with _registering:
        target = _target(emit, settings, processor.host())
    plan = dict.fromkeys(Sizes._fields, 1) | sizes
    limit = threads.thread_limit()
    for count, tasks in (("prepare_threads", "blocks"), ("threads", "tasks")):
        plan[count] = sizes.get(count) or min(limit, plan[tasks])
    numbers = np.array([*plan.values(), *Part(0, 0, 0)], np.int64)
    return jax.ffi.ffi_call(target, results, **options)(*operands, plan=numbers)


@functools.cache
def _target(emit: Callable[..., None], settings: tuple[Any, ...], host: processor.Processor) -> str:
    """Compiles and registers a kernel, under a name that JAX's cache finds in any process."""
    module = Module()
    stages = (Function(module, name, VOID, PTR, I64) for name in ("prepare", "compute"))
    emit(*stages, host, *settings)
    identity = repr((emit.__module__, emit.__name__, settings, sorted(host.features))).encode()
    name = f"jaxint4_attention_{hashlib.sha256(identity).hexdigest()[:16]}"
    ffi.register(name, module, host)
    return name
