"""Merging one adapter into its weight."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxint4.calibration.networks.stacks import matrix_at, names_in, restacked
from jaxint4.calibration.solver.gptq import Damping, Statistics, nearest_on, solve
from jaxint4.core.arrays.lora import is_lora
from jaxint4.core.arrays.quantized import QuantizedArray, is_quantized
from jaxint4.core.arrays.sharding import place, placed_mesh, replicated
from jaxint4.core.paths import list_names
from jaxint4.core.trees.leaves import named_leaves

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
    merged = _round(name or "The weight", weight, replicated(inputs))
    if mesh := placed_mesh(base):
        words = place(merged.words, mesh, base.words.sharding.spec)  # type: ignore[attr-defined]
        return dataclasses.replace(base, words=words)
    return merged


def _round(name: str, weight: Any, inputs: Array | None) -> QuantizedArray:
    """Returns the base with the codes that best give the weight, on the inputs if there are any."""
    base, stack = weight.base, weight.base.stack_shape
    if inputs is not None:
        if inputs.shape[-1:] != (base.inputs,) or inputs.shape[: len(stack)] != stack:
            wanted = ", ".join(map(str, (*stack, "...", base.inputs)))
            raise ValueError(f"The inputs of {name} must be [{wanted}]; got {inputs.shape}.")
        inputs = inputs.reshape(math.prod(stack), -1, base.inputs).astype(jnp.float32)

    def solved(at: int) -> QuantizedArray:
        target, grid = matrix_at(weight, at, base), matrix_at(base, at, base)
        if inputs is None:
            return nearest_on(target, grid)
        seen = Statistics(jnp.matmul(inputs[at].T, inputs[at], precision="highest"))
        return solve(target, seen, grid, DAMPING, name).weight

    matrices = {one: solved(at) for at, one in enumerate(names_in(name, base))}
    return dataclasses.replace(base, words=restacked(name, base, matrices).words)


def inputs_by_path(data: Any, grids: Mapping[str, Any]) -> dict[str, Any]:
    if not grids:
        return {}
    if data is not None and not isinstance(data, Mapping) and len(grids) == 1:
        data = dict.fromkeys(grids, data)
    if not isinstance(data, Mapping) or grids.keys() - data.keys():
        raise ValueError(
            "This tree is not a loaded model, so it has no activations to go by. Pass fn, which "
            "runs it, with batches as data; or as data a dict with the inputs of each of: "
            f"{list_names(map(repr, grids))}. Or pass method='nearest', which rounds most of a "
            "fine-tune away."
        )
    return {name: jnp.asarray(data[name]) for name in grids}
