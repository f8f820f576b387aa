"""Compiling an attention kernel, and calling it from JAX."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxint4.ops.cpu import ffi, processor, threads
from jaxint4.ops.cpu.job import Part, Sizes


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
    target = ffi.target("jaxint4_attention", emit, processor.host(), *settings)
    plan = dict.fromkeys(Sizes._fields, 1) | sizes
    limit = threads.thread_limit()
    for count, tasks in (("prepare_threads", "blocks"), ("threads", "tasks")):
        plan[count] = sizes.get(count) or min(limit, plan[tasks])
    numbers = np.array([*plan.values(), *Part(0, 0, 0)], np.int64)
    return jax.ffi.ffi_call(target, results, **options)(*operands, plan=numbers)
