"""No unproven kernel gives a user a result.

On a kind of device that the project's tests have not passed on, each configuration of a kernel
first runs once beside the XLA path, on random operands.
"""

import concurrent.futures
import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxint4.core.array import QuantizedArray
from jaxint4.core.nearest import quantize_array
from jaxint4.ops import xla
from jaxint4.ops.product import Product

# Each `Device.device_kind` that `benchmarks/gpu` or `benchmarks/tpu` has passed on, with the
# version of JAX, since that is the kernels' compiler.
PROVEN_DEVICES = frozenset({("NVIDIA H100 80GB HBM3", "0.11.2")})
TOLERANCE = 0.02  # of a row's norm: several roundings to bfloat16, and far under one wrong tile

_verdicts: dict[Hashable, str | None] = {}


def objection(
    device: Any, configuration: Hashable, trial: Callable[[], tuple[Any, Any]]
) -> str | None:
    """Returns why a kernel must not run on this device, or None if it may.

    Args:
        device: Where it would run; None when it is only being lowered.
        configuration: Everything that its machine code depends on.
        trial: Runs it, and returns its results and the XLA path's.
    """
    if device is None or (device.device_kind, jax.__version__) in PROVEN_DEVICES:
        return None
    key = device.device_kind, configuration
    if key not in _verdicts:
        # The caller is in the middle of a trace, and a new thread is outside all of JAX's contexts.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            _verdicts[key] = pool.submit(_judge, device, trial).result()
    return _verdicts[key]


def product_objection(
    device: Any,
    x: Array,
    weights: tuple[QuantizedArray, ...],
    product: Product,
    plan: Any,
    run: Callable[..., Array],
) -> str | None:
    """`objection` for a GPU's or a TPU's plan, which `run(x, weights, product, plan)` follows."""
    # A few blocks of rows show all that many would, and keep the trial small.
    rows = min(x.shape[0], 2 * plan.rows + x.shape[0] % plan.rows)
    plan = dataclasses.replace(plan, problem=plan.problem._replace(rows=rows))

    def trial() -> tuple[Array, Array]:
        sample = jax.random.normal(jax.random.key(0), (rows, x.shape[1]), x.dtype)
        others = tuple(_random_like(weight, seed) for seed, weight in enumerate(weights, 1))
        fused = jax.jit(functools.partial(run, product=product, plan=plan))
        portable = jax.jit(functools.partial(xla.multiply, product=product, by_panel=False))
        return fused(sample, others), portable(sample, others)

    return objection(device, plan, trial)


def _random_like(weight: QuantizedArray, seed: int) -> QuantizedArray:
    """A weight for a trial, with this one's shape, format and type of scales."""
    dense = jax.random.normal(jax.random.key(seed), (weight.inputs, weight.outputs), jnp.bfloat16)
    other = quantize_array(dense / 64, weight.format)
    return dataclasses.replace(other, scales=other.scales.astype(weight.scales.dtype))


def _judge(device: Any, trial: Callable[[], tuple[Any, Any]]) -> str | None:
    subject = f"the fused kernel is untested on {device.device_kind} with this JAX, and"
    try:
        with jax.default_device(device):
            results, expected = map(jax.tree.leaves, jax.device_get(trial()))
    except Exception as error:  # compilers refuse with every type of exception
        return f"{subject} it failed there ({type(error).__name__}: {str(error)[:200]})"
    for result, wanted in zip(results, expected, strict=True):
        result, wanted = np.float32(result), np.float32(wanted)
        distance = np.linalg.norm(result - wanted, axis=-1)
        if not np.all(distance <= TOLERANCE * np.linalg.norm(wanted, axis=-1)):
            return f"{subject} its result disagreed with the XLA path's"
    return None
