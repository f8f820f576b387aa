"""The GPTQ solver: it finds the codes that best preserve one layer's outputs."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxint4.calibration.solver import feedback, smoothing, storage
from jaxint4.calibration.solver.feedback import Rounded, exact_dot
from jaxint4.core.arrays.nearest import quantize_array
from jaxint4.core.arrays.quantized import QuantizedArray
from jaxint4.core.formats import grids
from jaxint4.core.formats.format import Format
from jaxint4.core.formats.packing import pad_axis

# A format, whose scales and zero points are searched for, or a weight whose own are kept.
Grid = Format | QuantizedArray

_RETRIES = 4
_BASIS = ("format", "dtype", "order", "smoothing")


class Statistics(NamedTuple):
    """A layer's calibration statistics. For inputs X, the target is `X @ weight + residual`.

    Attributes:
        hessian: X.T @ X.
        cross: X.T @ residual, if there is a residual to compensate for.
        outputs: [blocks, size, size]: the diagonal blocks of the loss's Hessian in the outputs.
    """

    hessian: Array
    cross: Array | None = None
    outputs: Array | None = None


class Damping(NamedTuple):
    """What is added to a Hessian's diagonal, as a fraction of the diagonal's mean.

    Attributes:
        rounding: Keeps the codes near the target, which helps on unseen inputs.
        regression: Keeps the target near the weight.
        outputs: As `rounding`, for the feedback between outputs.
    """

    rounding: float = 0.1
    regression: float = 0.5
    outputs: float = 0.3


DAMPING = Damping()


class Solution(NamedTuple):
    """A solved layer.

    Attributes:
        error: Its error on the inputs seen, relative to round-to-nearest's. At most 1.
        note: What was done about statistics that could not be used as they were, if anything.
    """

    weight: QuantizedArray
    error: float
    note: str | None = None


def solve(
    weight: Array,
    seen: Statistics,
    grid: Grid,
    damping: Damping = DAMPING,
    name: str = "The layer",
    smooth: bool | None = None,
) -> Solution:
    """Rounds a float weight [in, out] with error feedback, most important input first.

    Groups stay in place, so the result needs no permutation when it runs.

    Args:
        smooth: Add smoothing factors when `grid` is a format. By default, if it needs them.

    Example:
        >>> x = jax.random.normal(jax.random.key(0), (256, 8)) @ jnp.ones((8, 32))
        >>> weight = jax.random.normal(jax.random.key(1), (32, 4))
        >>> solve(weight, Statistics(x.T @ x), Format()).error < 0.5
        True
    """
    check_finite((weight, seen), name)
    is_fixed = isinstance(grid, QuantizedArray)
    nearest = quantize_array(weight, grid, name=name) if isinstance(grid, Format) else grid
    if nearest.shape != weight.shape or seen.hessian.shape != (len(weight),) * 2:
        raise ValueError(
            f"{name} has shape {weight.shape}, but its grid has shape {nearest.shape} and its "
            f"Hessian {seen.hessian.shape}."
        )
    if isinstance(grid, Format) and smoothing.is_wanted(grid, smooth):
        factors = smoothing.for_layer(weight, seen.hessian)
        nearest = dataclasses.replace(nearest, smoothing=factors)
    if nearest.format.rotation or nearest.order is not None or nearest.smoothing is not None:
        stored = nearest.stored if is_fixed else nearest.format.plain
        weight, seen = in_stored_basis(weight, seen, nearest)
        found = solve(weight, seen, stored, damping, name, smooth=False)
        basis = {field: getattr(nearest, field) for field in _BASIS}
        return found._replace(weight=dataclasses.replace(found.weight, **basis))
    nearest = nearest_on(weight, nearest) if is_fixed else nearest
    if not np.diagonal(seen.hessian).any():
        return Solution(nearest, 1.0, "its inputs were all zero, so it was rounded to nearest")

    note = None
    for _ in range(_RETRIES):
        solved, error = _solve(weight, seen, nearest, damping, is_fixed)
        if np.isfinite(error):  # a failed Cholesky factorization gives NaN, and raises nothing
            break
        damping = Damping(*(max(10 * share, 0.01) for share in damping))
        note = f"its Hessian is singular, so damping was raised to {damping.rounding:g}"
    if not error <= 1:
        return Solution(nearest, 1.0, "error feedback did not help, so it was rounded to nearest")
    return Solution(solved, float(error), note)


@jax.jit
def in_stored_basis(
    weight: Array, seen: Statistics, like: QuantizedArray
) -> tuple[Array, Statistics]:
    hessian = like.stored_inputs(like.stored_inputs(seen.hessian, 0), 1)
    cross = None if seen.cross is None else like.stored_inputs(seen.cross, 0)
    return like.stored_rows(weight), seen._replace(hessian=hessian, cross=cross)


def check_finite(tree: object, name: str) -> None:
    if not all_finite(tree):
        raise ValueError(f"{name} met NaN or infinite values, in its weights or its activations.")


@jax.jit
def all_finite(tree: object) -> Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


@jax.jit
def nearest_on(weight: Array, grid: QuantizedArray) -> QuantizedArray:
    """Rounds to the nearest codes under the scales and zero points of `grid`."""
    weight = grid.stored_rows(weight)
    group = jnp.arange(len(weight)) // grid.format.group_length(len(weight))
    scales, zeros = jax.tree.map(lambda a: a[group], storage.grid_of(grid))
    codes = grids.encode(weight.astype(jnp.float32), scales, zeros, grid.format)
    return storage.with_codes(grid, codes)


@functools.partial(jax.jit, static_argnames="is_fixed")
def _solve(
    weight: Array, seen: Statistics, nearest: QuantizedArray, damping: Damping, is_fixed: bool
) -> tuple[QuantizedArray, Array]:
    target, count = weight.astype(jnp.float32), weight.shape[1]
    if seen.cross is not None:
        unit = jnp.diagonal(seen.hessian).mean()
        lower = jnp.linalg.cholesky(damped(seen.hessian, damping.regression))
        target += jax.scipy.linalg.cho_solve((lower, True), seen.cross / unit)
    hessian = damped(seen.hessian, damping.rounding)
    if seen.outputs is None or seen.outputs.shape[-1] == 1:
        size = max(size for size in range(1, 9) if count % size == 0)
        outputs = jnp.broadcast_to(jnp.eye(size), (count // size, size, size))
    else:
        outputs = damped(seen.outputs, damping.outputs)
    solved, values = (_keep_grid if is_fixed else _search_grid)(target, hessian, outputs, nearest)

    def loss(values: Array) -> Array:
        error = (values - target) / jnp.abs(target).max(initial=1e-30)
        by_block = error.reshape(len(error), len(outputs), -1).swapaxes(0, 1)
        weighted = exact_dot(by_block, outputs).swapaxes(0, 1).reshape(error.shape)
        return (exact_dot(hessian, error) * weighted).sum()

    ours, plain = loss(values), loss(nearest.dequantize(jnp.float32))
    return solved, jnp.where(ours == plain, 1, ours / jnp.maximum(plain, 1e-30))


def damped(hessian: Array, share: float) -> Array:
    """Scales a Hessian, or its diagonal blocks, to a mean diagonal of 1, and adds `share`."""
    unit = jnp.diagonal(hessian, axis1=-2, axis2=-1).mean()
    identity = jnp.broadcast_to(jnp.eye(hessian.shape[-1]), hessian.shape)
    return hessian / jnp.where(unit > 0, unit, 1) + share * identity


def _keep_grid(
    target: Array, hessian: Array, outputs: Array, like: QuantizedArray
) -> tuple[QuantizedArray, Array]:
    order, fmt = jnp.argsort(-jnp.diagonal(hessian)), like.format
    feed, pivots = feedback.factor(hessian[order][:, order])
    group, grid = order // fmt.group_length(len(target)), storage.grid_of(like)

    def columns_of(wanted: Array, columns: Array) -> Rounded:
        scales, zeros = jax.tree.map(lambda a: a[:, columns][group], grid)
        codes, residuals = feedback.on_grid(
            wanted, jnp.zeros_like(wanted), feed, scales, zeros, fmt
        )
        values = grids.decode(codes, scales, zeros, fmt)
        return Rounded(codes, _unless_failed(values, residuals, pivots), scales[:1], None)

    rounded = feedback.over_outputs(target[order], outputs, columns_of)
    back = jnp.argsort(order)
    return storage.with_codes(like, rounded.codes[back]), rounded.values[back]


def _search_grid(
    target: Array, hessian: Array, outputs: Array, like: QuantizedArray
) -> tuple[QuantizedArray, Array]:
    """Chooses each group's scale as it is rounded, so a group's inputs are rounded together."""
    inputs, fmt = len(target), like.format
    length = fmt.group_length(inputs)
    # Inputs that fill a short last group have no weight, no importance and no feedback.
    target, hessian = pad_axis(target, 0, length), pad_axis(pad_axis(hessian, 0, length), 1, length)
    hessian += jnp.diag(1e-9 * (jnp.arange(len(hessian)) >= inputs))
    importance = jnp.diagonal(hessian).reshape(-1, length)
    groups = jnp.argsort(-importance.sum(1))
    order = (length * groups[:, None] + jnp.argsort(-importance[groups])).ravel()
    feed, pivots = feedback.factor(hessian[order][:, order])
    store = storage.rounder(like)

    def columns_of(wanted: Array, columns: Array) -> Rounded:
        rounded = feedback.with_search(
            wanted, feed, pivots, fmt, lambda index, scales: store(groups[index], columns, scales)
        )
        return rounded._replace(values=_unless_failed(rounded.values, wanted, pivots))

    codes, values, *grid = feedback.over_outputs(target[order], outputs, columns_of)
    back = jnp.argsort(order)[:inputs]
    rounded = Rounded(codes[back], values, *jax.tree.map(lambda a: a[jnp.argsort(groups)], grid))
    return storage.with_rounded(like, rounded), values[back]


def _unless_failed(values: Array, *used: Array) -> Array:
    """Returns NaN if anything in `used` is not finite. Rounding alone would hide a NaN."""
    return jnp.where(all_finite(used), values, jnp.nan)
