"""Each kind of product with a view, as rows times packed matrices."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxint4.core.trees.contractions import is_patchwise
from jaxint4.ops.fuse import experts
from jaxint4.ops.fuse.kernels import Kernels
from jaxint4.ops.fuse.views import COLUMNS, ROWS, STACK, UnfusedError, View, pick

Pairs = tuple[Sequence[int], Sequence[int]]  # axes of x, and the view's axes that they meet


def contract(
    kernels: Kernels, x: Array, view: View, summed: Pairs, batch: Pairs, dtype: np.dtype
) -> Array:
    """Returns `lax.dot_general(x, view, (summed, batch))`."""
    side = _contracted_side(view, summed[1], batch[1])
    other, rank = ROWS + COLUMNS - side, len(view.shape)
    # Axes are labelled by their place in the view; those of x alone come after.
    met = dict(zip((*summed[0], *batch[0]), (*summed[1], *batch[1]), strict=True))
    labels = [met.get(axis, rank + axis) for axis in range(x.ndim)]
    sizes = dict(enumerate(view.shape)) | dict(zip(labels, x.shape, strict=True))
    own = [label for label in labels if label >= rank]
    paired = [axis for axis in view.axes(STACK) if axis in labels]
    unpaired = [axis for axis in view.axes(STACK) if axis not in labels]

    def group(array: Array, labels: Sequence[int], *groups: Sequence[int]) -> Array:
        order = [labels.index(label) for one in groups for label in one if label in labels]
        array = array.transpose(*order, *(a for a in range(array.ndim) if a not in order))
        return array.reshape([math.prod(sizes[label] for label in one) for one in groups])

    x = group(jnp.asarray(x), labels, paired, own, view.axes(side))
    positions = view.flat(STACK, paired + unpaired).reshape(len(x), -1)
    multiply = _multiplier(kernels, view, side, dtype)
    y = experts.by_position(multiply, view, x, positions)
    if view.fill is not None:
        missing = positions[..., None, None] < 0
        filled = x.sum(-1, keepdims=True)[:, None] * jnp.where(missing, view.fill, 0)
        y = jnp.where(missing, filled.astype(dtype), y)

    found = [*paired, *unpaired, *own, *view.axes(other)]
    y = y.reshape([sizes[label] for label in found])
    if across := [place for place, label in enumerate(found) if label in summed[1]]:
        y, found = y.sum(across), [label for label in found if label not in summed[1]]
    wanted = [*batch[1], *own, *(axis for axis in range(rank) if axis not in labels)]
    return group(y, found, *([label] for label in wanted))


def is_wide_float(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize >= 2


def _contracted_side(view: View, summed: Sequence[int], batch: Sequence[int]) -> int:
    for side, other in ((ROWS, COLUMNS), (COLUMNS, ROWS)):
        if {*view.axes(side)} <= {*summed} and {*view.axes(other)}.isdisjoint((*summed, *batch)):
            return side
    raise UnfusedError("a product contracts other axes than it was quantized or adapted along")


def _multiplier(kernels: Kernels, view: View, side: int, dtype: np.dtype) -> experts.Multiply:
    """Returns `x[rows, size] @ matrix` for the part of a matrix that the view holds."""
    if not is_wide_float(dtype):
        raise UnfusedError(f"its product has type {dtype}")
    inputs, outputs = view.flat(side), view.flat(ROWS + COLUMNS - side)

    def multiply(x: Array, matrix: Any, sizes: Array | None = None) -> Array:
        x = x if is_wide_float(x.dtype) else x.astype(jnp.float32)  # counts, masks or float8
        if not view.is_whole(side):
            x = jnp.zeros((len(x), view.extent[side]), x.dtype).at[:, inputs].add(x)
        return pick(kernels.multiply(view.name, x, matrix, side, dtype, sizes), outputs, 1)

    return multiply


def _dot(kernels: Kernels, eqn: Any, left: Any, right: Any) -> Array:
    summed, batch = eqn.params["dimension_numbers"]
    dtype = eqn.outvars[0].aval.dtype
    if isinstance(right, View):
        return contract(kernels, left, right, summed, batch, dtype)
    y = contract(kernels, right, left, summed[::-1], batch[::-1], dtype)
    start, count = len(batch[0]), len(left.shape) - len(summed[0]) - len(batch[0])
    return jnp.moveaxis(y, range(y.ndim - count, y.ndim), range(start, start + count))


def _own_product(kernels: Kernels, eqn: Any, x: Array, view: View, edges: Any = None) -> Array:
    product = eqn.params["product"]
    kernels = dataclasses.replace(kernels, implementation=eqn.params["implementation"])
    if edges is not None:
        summed = [1 + product.transposed]
        return _grouped(kernels, x, view, jnp.diff(edges), summed, [0], product.out_dtype)
    return contract(kernels, x, view, ([1], [int(product.transposed)]), ((), ()), product.out_dtype)


def _convolution(kernels: Kernels, eqn: Any, x: Array, view: View) -> Array:
    if not is_patchwise(eqn):
        raise UnfusedError("it is the kernel of a convolution that is not a product of patches")
    p, out = eqn.params, eqn.outvars[0].aval
    of_x, of_kernel, of_result = p["dimension_numbers"]
    x = x.transpose(of_x[0], *of_x[2:], of_x[1])
    counts, strides = [out.shape[axis] for axis in of_result[2:]], p["window_strides"]
    edges = [
        (before, count * stride - size - before, 0)
        for (before, _), count, stride, size in zip(
            p["padding"], counts, strides, x.shape[1:-1], strict=True
        )
    ]
    x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
    x = x.reshape(len(x), *(n for pair in zip(counts, strides, strict=True) for n in pair), -1)
    within = range(2, x.ndim - 1, 2)
    for axis, own in zip(within, of_kernel[2:], strict=True):
        x = lax.slice_in_dim(x, 0, view.shape[own], axis=axis)
    y = contract(kernels, x, view, ((x.ndim - 1, *within), of_kernel[1:]), ((), ()), out.dtype)
    return jnp.moveaxis(y, range(y.ndim), (of_result[0], *of_result[2:], of_result[1]))


def _ragged_dot(kernels: Kernels, eqn: Any, x: Array, view: View, sizes: Array) -> Array:
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    summed, batch = numbers.dot_dimension_numbers
    groups = tuple(numbers.rhs_group_dimensions)
    usual = x.ndim == 2 and len(groups) == sizes.ndim == 1 and tuple(summed[0]) == (1,)
    plain = not batch[0] and eqn.params["group_offset"] is None and view.fill is None
    if not (usual and plain and len(view.shape) == 3 and {*view.axes(STACK)} <= {*groups}):
        raise UnfusedError("this ragged product is not rows times a stack of matrices")
    return _grouped(kernels, x, view, sizes, summed[1], groups, eqn.outvars[0].aval.dtype)


def _grouped(
    kernels: Kernels, x: Array, view: View, sizes: Array, summed: Any, groups: Any, dtype: np.dtype
) -> Array:
    multiply = _multiplier(kernels, view, _contracted_side(view, summed, groups), dtype)
    if view.is_whole(STACK):
        return experts.by_group(multiply, view, x, sizes)
    group = jnp.searchsorted(jnp.cumsum(sizes), jnp.arange(len(x)), side="right")
    positions = jnp.asarray(view.flat(STACK)).at[group].get(mode="fill", fill_value=-1)
    return experts.by_row(multiply, view, x, positions)


PRODUCTS: dict[str, Callable[..., Array]] = {
    "conv_general_dilated": _convolution,
    "dot_general": _dot,
    "jaxint4_matmul": _own_product,
    "ragged_dot_general": _ragged_dot,
}


def decode(kernels: Kernels, view: View, aval: Any, why: str) -> Array:
    """Returns the view's values. Where it holds a few rows of a table, only those are decoded."""
    try:
        values = _looked_up(kernels, view, why)
    except UnfusedError as reason:
        matrices = view.chosen(view.flat(STACK)) if view.extent[STACK] > 1 else view.matrices
        dense = kernels.dequantize(view.name, matrices, aval.dtype, str(reason))
        values = pick(pick(dense, view.flat(ROWS), -2), view.flat(COLUMNS), -1)
    return arrange(view, values.astype(aval.dtype))


def arrange(view: View, values: Array) -> Array:
    """Turns the view's values from [stack, rows, columns] into its own shape."""
    values = jnp.broadcast_to(values, [index.size for index in view.indices])
    axes = [axis for role in range(3) for axis in view.axes(role)]
    values = values.reshape([view.shape[axis] for axis in axes])
    values = values.transpose(np.argsort(axes).tolist()).reshape(view.shape)
    if view.fill is None:
        return values
    stack, rows, columns = view.indices
    return jnp.where((stack < 0) | (rows < 0) | (columns < 0), view.fill, values).astype(
        values.dtype
    )


def _looked_up(kernels: Kernels, view: View, why: str) -> Array:
    cut = [
        side
        for side in (ROWS, COLUMNS)
        if not isinstance(view.indices[side], np.ndarray)
        or view.indices[side].size < view.extent[side]
    ]
    if not cut or view.indices[STACK].size > 1:
        raise UnfusedError(why)
    side = min(cut, key=lambda side: view.indices[side].size / view.extent[side])
    matrix = view.matrix(view.flat(STACK)[0])
    found = kernels.look_up(view.name, matrix, side, jnp.asarray(view.flat(side)))
    found = pick(found, view.flat(ROWS + COLUMNS - side), 1)
    return found if side == ROWS else found.T
