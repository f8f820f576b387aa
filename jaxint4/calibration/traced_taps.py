"""Running any function with some of its weights rounded, and keeping what those are given."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jaxint4.core.array import QuantizedArray, over_stack, to_matrix
from jaxint4.core.calls import Packed, pack
from jaxint4.core.lora import is_lora
from jaxint4.ops.fuse import run
from jaxint4.ops.fuse.kernels import Kernels
from jaxint4.ops.fuse.views import COLUMNS, ROWS, STACK, View

# One matrix: its weight's path, and its position in that weight's flattened stack.
Layer = tuple[str, int]


class _Pair(NamedTuple):
    """A matrix as it was and as it is rounded, and what a run is to do with it."""

    teacher: Any
    student: QuantizedArray
    is_rounded: Array
    is_wanted: Array
    position: Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Tapping(Kernels):
    students: Mapping[str, tuple[QuantizedArray, Array, Array]]
    keep: Callable[..., None]

    def takes(self, name: str, value: Any) -> bool:
        return name in self.students or super().takes(name, value)

    def view(self, name: str, weight: Any) -> View:
        if name not in self.students:
            return super().view(name, weight)
        student, *flags = self.students[name]
        view = super().view(name, student)
        if is_lora(weight):
            teacher = super().view(name, weight).matrices
        else:
            as_matrix = functools.partial(to_matrix, in_axes=student.in_axes)
            teacher = over_stack(as_matrix, len(student.stack_shape))(weight)
            teacher = (teacher.mT if view.matrices.in_axes == (1,) else teacher).reshape(
                view.matrices.shape
            )
        stack = view.matrices.stack_shape
        is_rounded, is_wanted, position = (
            a.reshape(stack) for a in (*flags, lax.iota(np.int32, view.extent[STACK]))
        )
        pair = _Pair(teacher, view.matrices, is_rounded, is_wanted, position)
        return dataclasses.replace(view, matrices=pair)

    def multiply(self, name: str, x: Array, matrix: Any, side: int, dtype: np.dtype) -> Array:
        product = functools.partial(super().multiply, name, x, side=side, dtype=dtype)
        if not isinstance(matrix, _Pair):
            return product(matrix)
        if side == (COLUMNS if matrix.student.in_axes == (1,) else ROWS):
            keep = functools.partial(self.keep, name)
            tell = functools.partial(jax.debug.callback, keep, matrix.position, ordered=True)
            lax.cond(matrix.is_wanted, lambda: tell(x), tell)
        return lax.cond(
            matrix.is_rounded, lambda: product(matrix.student), lambda: product(matrix.teacher)
        )

    def look_up(self, name: str, matrix: Any, side: int, ids: Array) -> Array:
        return super().look_up(name, _teacher(matrix), side, ids)

    def dequantize(self, name: str, matrices: Any, dtype: np.dtype, why: str) -> Array:
        return super().dequantize(name, _teacher(matrices), dtype, why)


def _teacher(matrix: Any) -> Any:
    return matrix.teacher if isinstance(matrix, _Pair) else matrix


class Taps:
    """Runs `fn(tree, *batch)`. It compiles once for each shape of batch, whatever is asked."""

    def __init__(self, fn: Callable[..., Any], tree: Any) -> None:
        self._tree = tree
        self._seen: dict[Layer, list[np.ndarray]] = collections.defaultdict(list)

        def tapped(packed: Packed, students: Any) -> None:
            run(fn, packed, _Tapping(quiet=True, students=students, keep=self._keep))

        self._run = jax.jit(tapped)

    def __call__(
        self,
        batch: tuple[Any, ...],
        students: Mapping[str, QuantizedArray],
        rounded: Collection[Layer] = (),
        wanted: Collection[Layer] = (),
    ) -> dict[Layer, list[np.ndarray]]:
        """Lists the layers in the order that they first ran, the wanted ones with their inputs.

        Args:
            rounded: The layers whose student runs, in place of the tree's own weight.
        """

        def marks(name: str, layers: Collection[Layer]) -> np.ndarray:
            positions = range(int(np.prod(students[name].stack_shape)))
            return np.array([(name, position) in layers for position in positions])

        flagged = {n: (w, marks(n, rounded), marks(n, wanted)) for n, w in students.items()}
        self._run(pack(((self._tree, *batch), {})), flagged)
        jax.effects_barrier()
        seen, self._seen = self._seen, collections.defaultdict(list)
        return seen

    def _keep(self, name: str, position: Any, *inputs: Any) -> None:
        self._seen[name, int(position)].extend(map(np.array, inputs))
