"""Merging one adapter into its weight."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxint4.calibration import passes, solver
from jaxint4.calibration.solver import Damping, Statistics
from jaxint4.core.array import QuantizedArray, is_quantized, to_matrix
from jaxint4.core.lora import is_lora
from jaxint4.core.sharding import place, placed_mesh, replicated
from jaxint4.core.trees import named_leaves

# Far less than calibration's: damping shrinks the update, and the base needs no help to stay put.
DAMPING = Damping(rounding=0.001, regression=0.01)


def grids_of(tree: Any) -> dict[str, QuantizedArray]:
    """By path, the quantized bases that have adapters."""
    adapted = ((x.names[0], x.value) for x in named_leaves(tree) if is_lora(x.value))
    return {name: weight.base for name, weight in adapted if is_quantized(weight.base)}


def merge_weight(name: str, weight: Any, inputs: Array | None = None) -> Any:
    """Returns a weight without its adapter. With no inputs to go by, it is rounded to nearest."""
    if not is_lora(weight):
        return weight
    if not isinstance(base := weight.base, QuantizedArray):
        return weight.dequantize()
    merged = _round(name or "The weight", weight.dequantize(jnp.float32), base, replicated(inputs))
    if mesh := placed_mesh(base):
        words = place(merged.words, mesh, base.words.sharding.spec)  # type: ignore[attr-defined]
        return dataclasses.replace(base, words=words)
    return merged


def _round(name: str, target: Array, base: QuantizedArray, inputs: Array | None) -> QuantizedArray:
    """Returns `base` with the codes that best give the target, on the inputs if there are any."""
    stack = base.stack_shape[:1]
    if inputs is not None and (
        inputs.shape[-1:] != (base.inputs,) or inputs.shape[: len(stack)] != stack
    ):
        wanted = ", ".join(map(str, (*base.stack_shape, "...", base.inputs)))
        raise ValueError(f"The inputs of {name} must be [{wanted}]; got {inputs.shape}.")
    if stack:
        slices = (jax.tree.map(lambda a, i=i: a[i], (target, base, inputs)) for i in range(*stack))
        return jax.tree.map(lambda *a: jnp.stack(a), *(_round(name, *one) for one in slices))
    grid = dataclasses.replace(base, weight_shape=(base.inputs, base.outputs), in_axes=(0,))
    matrix = to_matrix(target, base.in_axes)
    if inputs is None:
        solved = solver.nearest_on(matrix, grid)
    else:
        rows = passes.rows(inputs).astype(jnp.float32)
        seen = Statistics(jnp.matmul(rows.T, rows, precision="highest"))
        solved = solver.solve(matrix, seen, grid, DAMPING, name).weight
    return dataclasses.replace(base, words=solved.words)
