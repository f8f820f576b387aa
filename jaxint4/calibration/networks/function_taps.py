"""Running any function through `fuse`, with a say in each product of some of its weights."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxint4.core.arrays.lora import is_lora
from jaxint4.core.arrays.quantized import QuantizedArray, is_quantized, over_stack, to_matrix
from jaxint4.core.trees.calls import Packed
from jaxint4.core.trees.leaves import is_float
from jaxint4.ops.fuse import run
from jaxint4.ops.fuse.kernels import Kernels
from jaxint4.ops.fuse.views import COLUMNS, ROWS, View


class Pair(NamedTuple):
    """A matrix as the tree has it and as it is rounded, with its own slice of the tap's arrays."""

    teacher: Any
    student: QuantizedArray
    own: Any


# Given a weight's path, a `Pair`, its inputs, and a function that multiplies them by either matrix,
# returns the product. The inputs are None where the matrix is used transposed.
Tap = Callable[[str, Pair, Array | None, Callable[[Any], Array]], Array]


def run_tapped(
    fn: Callable[..., Any], packed: Packed, students: Mapping[str, Any], own: Any, tap: Tap
) -> list[Array]:
    """Returns the float arrays in the result of `fn`.

    Args:
        own: By path, arrays whose first axis runs over that weight's matrices.
    """
    tapping = _Tapping(quiet=True, students=students, own=own, tap=tap)
    return list(filter(is_float, jax.tree.leaves(run(fn, packed, tapping).unpack()[0])))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Tapping(Kernels):
    students: Mapping[str, QuantizedArray]
    own: Mapping[str, Any]
    tap: Tap

    def takes(self, name: str, value: Any) -> bool:
        return name in self.students or super().takes(name, value)

    def view(self, name: str, weight: Any) -> View:
        if name not in self.students:
            return super().view(name, weight)
        student = self.students[name]
        view = super().view(name, student)
        if is_lora(weight) or is_quantized(weight):
            teacher = super().view(name, weight).matrices
        else:
            as_matrix = functools.partial(to_matrix, in_axes=student.in_axes)
            teacher = over_stack(as_matrix, len(student.stack_shape))(weight)
            teacher = teacher.mT if view.matrices.in_axes == (1,) else teacher
            teacher = teacher.reshape(view.matrices.shape)
        stack = view.matrices.stack_shape
        own = jax.tree.map(lambda a: a.reshape((*stack, *a.shape[1:])), self.own[name])
        return dataclasses.replace(view, matrices=Pair(teacher, view.matrices, own))

    def multiply(self, name: str, x: Array, matrix: Any, side: int, dtype: np.dtype) -> Array:
        product = functools.partial(super().multiply, name, x, side=side, dtype=dtype)
        if not isinstance(matrix, Pair):
            return product(matrix)
        reads_inputs = side == (COLUMNS if matrix.student.in_axes == (1,) else ROWS)
        return self.tap(name, matrix, x if reads_inputs else None, product)

    def look_up(self, name: str, matrix: Any, side: int, ids: Array) -> Array:
        return super().look_up(name, _teacher(matrix), side, ids)

    def dequantize(self, name: str, matrices: Any, dtype: np.dtype, why: str) -> Array:
        return super().dequantize(name, _teacher(matrices), dtype, why)


def _teacher(matrix: Any) -> Any:
    return matrix.teacher if isinstance(matrix, Pair) else matrix
