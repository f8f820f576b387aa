"""The first-use check of a GPU's or a TPU's product."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxint4.core.arrays.nearest import quantize_array
from jaxint4.core.arrays.quantized import QuantizedArray
from jaxint4.ops.matmul import xla
from jaxint4.ops.matmul.product import Product
from jaxint4.ops.proof import objection


def product_objection(
    device: Any,
    x: Array,
    weights: tuple[QuantizedArray, ...],
    product: Product,
    plan: Any,
    run: Callable[..., Array],
) -> str | None:
    """Checks `run(x, weights, product, plan)` against XLA. Returns why it failed, or None."""
    # Two whole blocks of rows and the remainder reach every case, and keep the trial small.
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
