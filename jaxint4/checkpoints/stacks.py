"""Stacks of experts, and the files that hold each expert's matrices as modules of their own."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxint4.checkpoints.native.containers import Shapes
from jaxint4.core.arrays.quantized import QuantizedArray, is_quantized
from jaxint4.core.formats.packing import from_panels, to_panels
from jaxint4.core.trees.leaves import named_leaves
from jaxint4.models.decoder import Model
from jaxint4.models.names import expert_paths, is_stack


class Matrices(NamedTuple):
    """A stack that is read one matrix at a time, so that it is never whole as floats."""

    length: int
    read: Callable[[int], Any]


def split_shapes(shapes: Shapes) -> Shapes:
    """Replaces each stack by its experts' matrices."""
    split: dict[str, tuple[int, ...]] = {}
    for path, shape in shapes.items():
        if not (is_stack(path) and len(shape) == 3):
            split[path] = shape
            continue
        for expert in range(shape[0]):
            paths = expert_paths(path, expert)
            split |= dict.fromkeys(paths, (shape[1], shape[2] // len(paths)))
    return split


def stored_weights(model: Model) -> Iterator[tuple[str, Any]]:
    """Yields each weight with its path, and stacks split if the family's files have them so."""
    for leaf in named_leaves(model):
        path, weight = leaf.names[0], leaf.value
        if not (is_stack(path) and model.config.names.stacks == "split"):
            yield path, weight
            continue
        for expert in range(weight.shape[0]):
            paths = expert_paths(path, expert)
            yield from zip(paths, _parts(weight, expert, len(paths)), strict=True)


def side_by_side(path: str, matrices: Sequence[Any]) -> Any:
    """Joins one expert's matrices along their outputs."""
    if not any(map(is_quantized, matrices)):
        return np.concatenate([matrix.T for matrix in matrices]).T
    _check_alike(path, matrices)
    if not all(np.array_equal(matrix.order, matrices[0].order) for matrix in matrices):
        raise ValueError(f"The gate and up layers of {path} have their inputs in different orders.")
    return _joined(matrices) if matrices[1:] else matrices[0]


def stacked(path: str, matrices: Sequence[Any]) -> Any:
    _check_alike(path, matrices)
    return _stacked(matrices)


def _check_alike(path: str, matrices: Sequence[Any]) -> None:
    if len({jax.tree.structure(matrix) for matrix in matrices}) > 1:
        raise ValueError(f"The experts of {path} are stored in different formats, and need one.")


@jax.jit
def _stacked(matrices: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *matrices)


@jax.jit
def _joined(matrices: Sequence[QuantizedArray]) -> QuantizedArray:
    columns = jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), *map(_columns, matrices))
    return _packed(matrices[0], *columns)


@functools.partial(jax.jit, static_argnames="count")
def _parts(stack: Any, expert: int, count: int) -> list[Any]:
    matrix = jax.tree.map(lambda leaf: leaf[expert], stack)
    if not is_quantized(matrix):
        return jnp.split(matrix if isinstance(matrix, Array) else matrix.dequantize(), count, 1)
    split = [[None] * count if x is None else jnp.split(x, count, 1) for x in _columns(matrix)]
    return [_packed(matrix, *part) for part in zip(*split, strict=True)]  # type: ignore[call-overload]


def _columns(matrix: QuantizedArray) -> tuple[Array, Array, Array | None]:
    """Codes, scales and zero points, with the outputs as their last axis."""
    return jax.tree.map(lambda a: from_panels(a)[:, : matrix.outputs], matrix.unpack())


def _packed(like: QuantizedArray, codes: Array, scales: Array, zeros: Any) -> QuantizedArray:
    """Scales are no longer double-quantized, since a meta-scale could span two of the matrices."""
    fmt = dataclasses.replace(like.format, double_quant=None)
    like = dataclasses.replace(like, format=fmt, weight_shape=codes.shape)
    return like.with_unpacked(*jax.tree.map(to_panels, (codes, scales, zeros)), None)  # type: ignore[call-arg]
