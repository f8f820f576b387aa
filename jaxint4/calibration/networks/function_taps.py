"""Running any function through `fuse`, to see the inputs and gradients of its matrices."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxint4.calibration.networks.base import Reduce, gradient_tap, zero_sums
from jaxint4.calibration.networks.stacks import matrix_at
from jaxint4.core.arrays.lora import is_lora
from jaxint4.core.arrays.quantized import QuantizedArray, is_quantized, over_stack, to_matrix
from jaxint4.core.trees.calls import JitTree
from jaxint4.core.trees.leaves import is_float
from jaxint4.ops.fuse import run
from jaxint4.ops.fuse.kernels import Kernels
from jaxint4.ops.fuse.views import COLUMNS, ROWS, View
from jaxint4.ops.matmul.groups import Grouped, edges_of, in_turn


class _Pair(NamedTuple):
    """A matrix as the tree has it and as it is rounded, with its own slice of the tap's arrays."""

    teacher: Any
    student: QuantizedArray
    own: Any


# Given a weight's path, a `_Pair`, its inputs and a function that multiplies them by either matrix,
# returns the product. The inputs are None where the matrix is used transposed.
Tap = Callable[[str, _Pair, Array | None, Callable[[Any], Array]], Array]


class Programs:
    """The compiled passes of one function. Each compiles once for each shape of batch."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn, self.seen = fn, collections.defaultdict[tuple[str, int], list[Any]](list)
        self.outputs, self.record = jax.jit(self._outputs), jax.jit(self._record)
        self.backward = jax.jit(self._backward, static_argnames="reduce")

    def _outputs(self, packed: JitTree) -> list[Array]:
        return _floats_in(run(self._fn, packed, Kernels(quiet=True)))

    def _record(self, packed: JitTree, students: Any, flags: Any) -> None:
        """Inputs leave through a callback, since a loop or a branch has no other way out."""

        def keep(path: str, position: Any, *inputs: Any) -> None:
            self.seen[path, int(position)].extend(map(np.array, inputs))

        def tap(path: str, pair: _Pair, x: Array | None, product: Any) -> Array:
            is_rounded, is_wanted, position = pair.own
            tell = functools.partial(
                jax.debug.callback, functools.partial(keep, path), ordered=True
            )
            if x is not None:
                lax.cond(is_wanted, lambda: tell(position, x), lambda: tell(position))
            return lax.cond(
                is_rounded, lambda: product(pair.student), lambda: product(pair.teacher)
            )

        _run_tapped(self._fn, packed, students, flags, tap)

    def _backward(self, packed: JitTree, students: Any, towards: Any, reduce: Reduce) -> Any:
        def tap(path: str, pair: _Pair, x: Array | None, product: Any) -> Array:
            y, own = product(pair.teacher), functools.partial(reduce, path)
            return y if x is None else gradient_tap(own, y, x, pair.student, pair.own)

        def zeros(path: str, like: QuantizedArray) -> Any:
            sides = (jax.ShapeDtypeStruct((2, n), np.float32) for n in (like.inputs, like.outputs))
            one = zero_sums(functools.partial(reduce, path), matrix_at(like, 0, like), *sides)
            return jax.tree.map(lambda a: a[None].repeat(math.prod(like.stack_shape), 0), one)

        sums = {path: zeros(path, like) for path, like in students.items()}
        outputs, pull = jax.vjp(lambda own: _run_tapped(self._fn, packed, students, own, tap), sums)
        if isinstance(towards, list):
            return pull(list(map(difference, outputs, towards)))[0]
        pairs = zip(jax.random.split(towards, len(outputs)), outputs, strict=True)
        return pull([jax.random.rademacher(key, y.shape, y.dtype) for key, y in pairs])[0]


def difference(ours: Array, theirs: Array) -> Array:
    return jnp.where(jnp.isfinite(theirs), ours - theirs, 0).astype(ours.dtype)


def _run_tapped(
    fn: Callable[..., Any], packed: JitTree, students: Mapping[str, Any], own: Any, tap: Tap
) -> list[Array]:
    """Returns the float arrays in the result of `fn`.

    Args:
        own: By path, arrays whose first axis runs over that weight's matrices.
    """
    tapping = _Tapping(quiet=True, students=students, own=own, tap=tap)
    return _floats_in(run(fn, packed, tapping))


def _floats_in(returned: JitTree) -> list[Array]:
    return list(filter(is_float, jax.tree.leaves(returned.unpack()[0])))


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
        return dataclasses.replace(view, matrices=_Pair(teacher, view.matrices, own))

    def multiply(
        self, name: str, x: Array, matrix: Any, side: int, dtype: np.dtype, sizes: Array | None
    ) -> Array:
        product = functools.partial(super().multiply, name, x, side=side, dtype=dtype, sizes=sizes)
        if not isinstance(matrix, _Pair):
            return product(matrix)
        if sizes is not None:  # each matrix has a tap of its own
            one = functools.partial(self.multiply, name, side=side, dtype=dtype, sizes=None)
            return in_turn(one, x, Grouped(matrix, edges_of(sizes, len(x))))
        reads_inputs = side == (COLUMNS if matrix.student.in_axes == (1,) else ROWS)
        return self.tap(name, matrix, x if reads_inputs else None, product)

    def look_up(self, name: str, matrix: Any, side: int, ids: Array) -> Array:
        return super().look_up(name, _teacher(matrix), side, ids)

    def dequantize(self, name: str, matrices: Any, dtype: np.dtype, why: str) -> Array:
        return super().dequantize(name, _teacher(matrices), dtype, why)


def _teacher(matrix: Any) -> Any:
    return matrix.teacher if isinstance(matrix, _Pair) else matrix
