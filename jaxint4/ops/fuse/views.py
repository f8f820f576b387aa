"""A weight after any transposes, reshapes and indexing, with nothing decoded yet."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxint4.core.trees.contractions import after_gather

STACK, ROWS, COLUMNS = range(3)

Index = np.ndarray | Array


class UnfusedError(Exception):
    """Says why a use of a weight has no fused form."""


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """The array `matrices[indices[STACK], indices[ROWS], indices[COLUMNS]]`.

    Each index has the view's rank, and at most one of them varies along any axis. Transposing,
    reshaping or slicing the view changes only the indices, and never copies the weight.

    Attributes:
        name: The weight's path.
        matrices: A pytree for `Kernels`. If it holds several, its leaves' first axis is the stack.
        extent: How many matrices, rows and columns it holds.
        fill: The value where an index is negative, after a gather that was out of range.
    """

    name: str
    matrices: Any
    extent: tuple[int, int, int]
    indices: tuple[Index, ...]
    fill: float | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return np.broadcast_shapes(*(index.shape for index in self.indices))

    def axes(self, role: int) -> list[int]:
        """The axes that an index varies along, longest stride first if that is known."""
        index = self.indices[role]
        axes = [axis for axis, size in enumerate(index.shape) if size > 1]
        if isinstance(index, np.ndarray):
            axes.sort(key=lambda axis: -abs(np.diff(index, axis=axis).flat[0]))
        return axes

    def flat(self, role: int, axes: Sequence[int] | None = None) -> Index:
        """An index as a vector, in the order of these axes; by default, of `axes(role)`."""
        index, axes = self.indices[role], self.axes(role) if axes is None else axes
        return index.transpose(*axes, *(a for a in range(index.ndim) if a not in axes)).ravel()

    def is_whole(self, role: int) -> bool:
        """Whether an index is known to run once through all its values, in order."""
        return is_range(self.flat(role)) and self.indices[role].size == self.extent[role]

    def is_same(self, other: "View") -> bool:
        if self.matrices is not other.matrices:
            return False
        pairs = zip(self.indices, other.indices, strict=True)
        return all(isinstance(a, np.ndarray) and np.array_equal(a, b) for a, b in pairs)

    def moved(self, move: Callable[[Index], Index]) -> "View":
        return dataclasses.replace(self, indices=tuple(map(move, self.indices)))

    def with_index(self, role: int, index: Index) -> "View":
        indices = (*self.indices[:role], index, *self.indices[role + 1 :])
        return dataclasses.replace(self, indices=indices)

    def chosen(self, positions: Index) -> Any:
        """Returns these matrices as a stack, still packed."""
        if self.extent[STACK] == 1:
            return jax.tree.map(lambda leaf: lax.broadcast(leaf, positions.shape), self.matrices)
        return jax.tree.map(lambda leaf: pick(leaf, positions, 0), self.matrices)

    def matrix(self, position: Any) -> Any:
        """Returns one matrix of the stack, still packed."""
        if self.extent[STACK] == 1:
            return self.matrices
        return jax.tree.map(
            lambda leaf: lax.dynamic_index_in_dim(leaf, position, keepdims=False), self.matrices
        )


def view_of(name: str, matrices: Any, shape: Sequence[int], *sides: Sequence[int]) -> View:
    """Views a whole weight, given the axes that its stack, rows and columns run along."""

    def index(axes: Sequence[int]) -> np.ndarray:
        sizes = [shape[axis] for axis in axes]
        counted = np.arange(math.prod(sizes), dtype=np.int32).reshape(sizes)
        spread = [size if axis in axes else 1 for axis, size in enumerate(shape)]
        return counted.transpose(np.argsort(axes).tolist()).reshape(spread)

    stack, rows, columns = map(index, sides)
    return View(name, matrices, (stack.size, rows.size, columns.size), (stack, rows, columns))


def is_range(index: Index) -> bool:
    return isinstance(index, np.ndarray) and bool((np.diff(index) == 1).all())


def pick(array: Array, index: Index, axis: int) -> Array:
    if is_range(index):
        return lax.slice_in_dim(array, int(index[0]), int(index[-1]) + 1, axis=axis)
    return jnp.take(array, index, axis, mode="clip")


def reshape(view: View, shape: Sequence[int]) -> View:
    role_of = {axis: role for role in range(3) for axis in view.axes(role)}
    by_role = itertools.groupby(sorted(role_of), role_of.__getitem__)
    runs = [[role, math.prod(view.shape[axis] for axis in axes)] for role, axes in by_role]
    shapes = np.ones((3, len(shape)), int)
    for axis, size in enumerate(shape):
        if size > 1:
            role, left = runs[0]
            if left % size:
                raise UnfusedError("a reshape mixes its inputs, outputs or stack")
            shapes[role, axis], runs[0][1] = size, left // size
            runs = runs[left == size :]
    indices = (i.reshape(new.tolist()) for i, new in zip(view.indices, shapes, strict=True))
    return dataclasses.replace(view, indices=tuple(indices))


def sliced(view: View, slices: dict[int, slice]) -> View:
    def cut(index: Index) -> Index:
        own = {axis: part for axis, part in slices.items() if index.shape[axis] > 1}
        return index[tuple(own.get(axis, slice(None)) for axis in range(index.ndim))]

    return view.moved(cut)


def element(view: View, axis: int, position: int) -> View:
    return sliced(view, {axis: slice(position, position + 1)}).moved(lambda i: i.squeeze(axis))


def _transpose(eqn: Any, view: View) -> list[View]:
    return [view.moved(lambda index: index.transpose(eqn.params["permutation"]))]


def _reshape(eqn: Any, view: View) -> list[View]:
    if order := eqn.params["dimensions"]:
        view = view.moved(lambda index: index.transpose(order))
    return _squeeze(eqn, view)


def _squeeze(eqn: Any, view: View) -> list[View]:
    return [reshape(view, eqn.outvars[0].aval.shape)]


def _broadcast(eqn: Any, view: View) -> list[View]:
    shape = eqn.params["shape"]
    sizes = dict(zip(eqn.params["broadcast_dimensions"], view.shape, strict=True))
    view = reshape(view, [sizes.get(axis, 1) for axis in range(len(shape))])
    copies = [new // old for new, old in zip(shape, view.shape, strict=True)]
    stack = view.indices[STACK]
    return [view.with_index(STACK, stack + np.zeros(copies, stack.dtype))]


def _slice(eqn: Any, view: View) -> list[View]:
    p = eqn.params
    strides = p["strides"] or [1] * len(view.shape)
    return [
        sliced(view, dict(enumerate(map(slice, p["start_indices"], p["limit_indices"], strides))))
    ]


def _reverse(eqn: Any, view: View) -> list[View]:
    return [sliced(view, dict.fromkeys(eqn.params["dimensions"], slice(None, None, -1)))]


def _split(eqn: Any, view: View) -> list[View]:
    edges = itertools.pairwise(itertools.accumulate(eqn.params["sizes"], initial=0))
    return [sliced(view, {eqn.params["axis"]: slice(*edge)}) for edge in edges]


def _unstack(eqn: Any, view: View) -> list[View]:
    return [element(view, eqn.params["axis"], position) for position in range(len(eqn.outvars))]


def _dynamic_slice(eqn: Any, view: View, *starts: Array) -> list[View]:
    role, sizes = _indexed(view, eqn.params["slice_sizes"])
    return [view.with_index(role, lax.dynamic_slice(view.indices[role], starts, sizes))]


def _gather(eqn: Any, view: View, starts: Array) -> list[View]:
    p, numbers = eqn.params, eqn.params["dimension_numbers"]
    role, sizes = _indexed(view, p["slice_sizes"])
    found = lax.gather(view.indices[role], starts, numbers, sizes, mode=p["mode"], fill_value=-1)
    indices = tuple(
        found if r == role else index.reshape(after_gather(eqn, index.shape, 1))
        for r, index in enumerate(view.indices)
    )
    fills = p["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    if fills and view.fill is not None:
        raise UnfusedError("it is gathered twice, with fill values")
    return [
        dataclasses.replace(view, indices=indices, fill=p["fill_value"] if fills else view.fill)
    ]


def _indexed(view: View, sizes: Sequence[int]) -> tuple[int, tuple[int, ...]]:
    """Returns which index a slice of these sizes cuts, and the sizes to cut from it."""
    roles = [r for r in range(3) if any(sizes[axis] < view.shape[axis] for axis in view.axes(r))]
    if len(roles) > 1:
        raise UnfusedError("it is indexed along several of its inputs, outputs and stack at once")
    role = roles[0] if roles else STACK
    return role, tuple(map(min, sizes, view.indices[role].shape))


MOVES: dict[str, Callable[..., list[View]]] = {
    "broadcast_in_dim": _broadcast,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "reshape": _reshape,
    "rev": _reverse,
    "slice": _slice,
    "split": _split,
    "squeeze": _squeeze,
    "transpose": _transpose,
    "unstack": _unstack,
}
