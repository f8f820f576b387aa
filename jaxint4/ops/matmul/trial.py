"""The first-use check of a GPU's or a TPU's product."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxint4.core.arrays.nearest import quantize_array
from jaxint4.core.arrays.quantized import QuantizedArray
from jaxint4.ops.matmul import xla
from jaxint4.ops.matmul.groups import Grouped, edges_of
from jaxint4.ops.matmul.product import Product
from jaxint4.ops.proof import objection


def product_objection(
    device: Any,
    x: Array,
    weights: tuple[Any, ...],
    product: Product,
    plan: Any,
    run: Callable[..., Array],
) -> str | None:
    """Checks `run(x, weights, product, plan)` against XLA. Returns why it failed, or None."""
    rows, is_grouped = x.shape[0], isinstance(weights[0], Grouped)
    if not is_grouped:  # two whole blocks of rows and the remainder reach every case
        rows = min(rows, 2 * plan.rows + rows % plan.rows)
        plan = dataclasses.replace(plan, problem=plan.problem._replace(rows=rows))

    def trial() -> tuple[Array, Array]:
        sample = jax.random.normal(jax.random.key(0), (rows, x.shape[1]), x.dtype)
        others = tuple(
            _random_groups(w, rows) if is_grouped else _random_like(w, seed)
            for seed, w in enumerate(weights, 1)
        )
        fused = jax.jit(functools.partial(run, product=product, plan=plan))
        portable = jax.jit(functools.partial(xla.multiply, product=product, by_panel=False))
        return fused(sample, others), portable(sample, others)

    return objection(device, plan, trial, is_new=is_grouped)


def _random_groups(weight: Grouped, rows: int) -> Grouped:
    """Uneven groups, over a stack that repeats a few random matrices."""
    count, few = weight.stack.shape[0], [_random_like(weight.outline(), seed) for seed in (1, 2, 3)]
    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves)[np.arange(count) % 3], *few)
    sizes = np.random.default_rng(0).multinomial(rows, np.ones(count) / count)
    return Grouped(stack, edges_of(jnp.asarray(sizes), rows))


def _random_like(weight: QuantizedArray, seed: int) -> QuantizedArray:
    """A weight for a trial, with this one's shape, format and type of scales."""
    dense = jax.random.normal(jax.random.key(seed), (weight.inputs, weight.outputs), jnp.bfloat16)
    other = quantize_array(dense / 64, weight.format)
    return dataclasses.replace(other, scales=other.scales.astype(weight.scales.dtype))
