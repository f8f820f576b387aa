"""Rounding one array to the nearest level."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.lib.array_utils import normalize_axis_tuple

from jaxint4.core import grids, packing, sharding
from jaxint4.core.array import (
    QuantizedArray,
    Split,
    from_groups,
    from_matrix,
    matrix_order,
    narrow,
    over_stack,
    pack,
    to_groups,
    to_matrix,
)
from jaxint4.core.format import Format
from jaxint4.core.packing import PANEL
from jaxint4.core.rotation import rotate
from jaxint4.core.scales import read_scales, store_scales

# Below this, a weight's steps are subnormal, which XLA flushes to zero.
_SMALLEST_PEAK = np.float32(2.0**-110)
_FLOAT32 = np.finfo(np.float32)
# Weights rounded at a time: this bounds the float32 temporaries, and keeps them in cache.
_BLOCK = 2**20


def quantize_array(
    weight: Array | np.ndarray,
    fmt: Format,
    *,
    axes: int | Sequence[int] | None = None,
    stack_ndim: int | None = None,
    name: str = "The weight",
) -> QuantizedArray:
    """Rounds a weight to its nearest codes.

    Args:
        weight: [*stack, in, out], unless `axes` says otherwise.
        fmt: The format of the result.
        axes: The axes that a product contracts. Groups lie along them.
        stack_ndim: How many leading axes index separate weights. By default, all that come
            before both the contracted axes and the last two.
        name: What to call the weight in an error.

    Example:
        >>> weight = jnp.array([[7.0], [-14.0], [4.0], [1.2]])
        >>> quantize_array(weight, Format(symmetric=True)).codes().ravel().tolist()
        [4, -7, 2, 1]
    """
    weight, in_axes, stack_ndim = _checked(weight, fmt, axes, stack_ndim, name)
    layout, mesh = packing.default_layout(), sharding.placed_mesh(weight)
    dtype, stored = jax.dtypes.canonicalize_dtype(weight.dtype), weight
    if fmt.rotation:
        stored = _rotated(weight, fmt.rotation, in_axes, stack_ndim)
    if mesh and weight.ndim == 2 and len(in_axes) == 1 and not stack_ndim:
        split = sharding.split_like(weight, in_axes[0], fmt, layout)
        quantized, extremes = _round_pieces(stored, fmt.plain, in_axes, layout, split, mesh)
    else:
        quantized, extremes = _round(stored, fmt.plain, in_axes, stack_ndim, layout)
    _check_magnitudes(extremes, name)
    return dataclasses.replace(quantized, format=fmt, dtype=dtype)


def fake_quantize_array(
    weight: Array | np.ndarray,
    fmt: Format,
    *,
    axes: int | Sequence[int] | None = None,
    stack_ndim: int | None = None,
    name: str = "The weight",
) -> Array:
    """Returns `quantize_array(...).dequantize()` without packing. Its derivative is 1."""
    weight, in_axes, stack_ndim = _checked(weight, fmt, axes, stack_ndim, name)
    values, extremes = _snap(weight, fmt, in_axes, stack_ndim)
    _check_magnitudes(extremes, name)
    return values


def _checked(
    weight: Any, fmt: Format, axes: int | Sequence[int] | None, stack_ndim: int | None, name: str
) -> tuple[Any, tuple[int, ...], int]:
    """Returns the weight, the contracted axes of one weight of its stack, and the stack's rank."""
    if not isinstance(fmt, Format):
        raise TypeError(f"The format must be a jaxint4.Format, such as jaxint4.INT4; got {fmt!r}.")
    if not jnp.issubdtype(weight.dtype, jnp.floating):
        raise TypeError(f"{name} has type {weight.dtype}; only floats can be quantized.")
    if weight.ndim == 0 or weight.size == 0:
        raise ValueError(f"{name} has shape {weight.shape}, so it has no inputs to group.")
    last_matrix = max(weight.ndim - 2, 0)
    in_axes = normalize_axis_tuple(
        last_matrix if axes is None else axes, weight.ndim, f"axes of {name}"
    )
    if stack_ndim is None:
        stack_ndim = min((*in_axes, last_matrix))
    if not in_axes or not 0 <= stack_ndim <= min(in_axes):
        raise ValueError(f"{name} needs a contracted axis after its stack axes; got axes={axes}.")

    if isinstance(weight, np.ndarray) and weight.dtype.itemsize > 4:
        weight = _as_jax_float(weight)
    return weight, tuple(axis - stack_ndim for axis in in_axes), stack_ndim


def _as_jax_float(weight: np.ndarray) -> np.ndarray:
    """Narrows float64 as JAX would, except that what underflows stays visible to the checks."""
    with np.errstate(over="ignore", under="ignore"):
        cast = weight.astype(jax.dtypes.canonicalize_dtype(np.float64))
    cast[(cast == 0) & (weight != 0)] = _FLOAT32.smallest_subnormal
    return cast


def _check_magnitudes(found: Array, name: str) -> None:
    """Takes the [*stack, P, 2] bits from `_fit`, which compare as their floats do."""
    if isinstance(found, jax.core.Tracer):
        return
    extremes = sharding.to_host(found)
    peaks, faintest = extremes[..., 0].max(-1), extremes[..., 1].min()
    if peaks.max() > _FLOAT32.max.view(np.int32):
        raise ValueError(
            f"{name} holds NaN or infinite values (as float32), which cannot be quantized."
        )
    faint_matrix = ((peaks > 0) & (peaks < _SMALLEST_PEAK.view(np.int32))).any()
    if faint_matrix or faintest < _FLOAT32.tiny.view(np.int32):
        part, limit = ("it", _SMALLEST_PEAK) if faint_matrix else ("a group", _FLOAT32.tiny)
        raise ValueError(
            f"{name} is too small for a 16-bit scale: all of {part} lies below {limit:.1e}. "
            "Multiply it by a constant, set those weights to zero, or skip it."
        )


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _rotated(weight: Array, block: int, in_axes: tuple[int, ...], stack_ndim: int) -> Array:
    def one_weight(one: Array) -> Array:
        return from_matrix(rotate(to_matrix(one, in_axes), block, 0), one.shape, in_axes)

    return over_stack(one_weight, stack_ndim)(weight)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def _straight_through(
    weight: Array, fmt: Format, in_axes: tuple[int, ...], stack_ndim: int
) -> tuple[Array, Array]:
    def one_weight(one: Array) -> tuple[Array, Array]:
        matrix = to_matrix(one, in_axes)
        fitted = _fit(to_groups(matrix[None], fmt), fmt)
        values = from_groups(grids.decode(fitted.codes, *fitted.grid, fmt), len(matrix))[0]
        values = narrow(rotate(values, fmt.rotation, 0, inverse=True), weight.dtype)
        return from_matrix(values, one.shape, in_axes), fitted.extremes

    stored = _rotated(weight, fmt.rotation, in_axes, stack_ndim) if fmt.rotation else weight
    return over_stack(one_weight, stack_ndim)(stored)


@_straight_through.defjvp
def _pass_tangent(
    fmt: Format, in_axes: tuple[int, ...], stack_ndim: int, primals: Any, tangents: Any
) -> tuple[Any, Any]:
    values, extremes = _straight_through(*primals, fmt, in_axes, stack_ndim)
    return (values, extremes), (*tangents, np.zeros(extremes.shape, jax.dtypes.float0))


_snap = jax.jit(_straight_through, static_argnums=(1, 2, 3))


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _round(
    weight: Array, fmt: Format, in_axes: tuple[int, ...], stack_ndim: int, layout: packing.Layout
) -> tuple[QuantizedArray, Array]:
    stack, shape = weight.shape[:stack_ndim], weight.shape[stack_ndim:]
    static = {"weight_shape": shape, "in_axes": in_axes, "dtype": weight.dtype, "layout": layout}
    inputs = math.prod(shape[axis] for axis in in_axes)
    # A table [outputs, inputs] is transposed a block at a time, and not copied whole.
    is_table = len(shape) == 2 and in_axes == (1,)
    if not is_table:
        order = matrix_order(len(shape), in_axes)
        weight = weight.transpose(*range(stack_ndim), *(stack_ndim + axis for axis in order))
    matrices = weight.reshape(math.prod(stack), *(shape if is_table else (inputs, -1)))
    channel_axis, width = 1 if is_table else 2, packing.panel_width(layout)
    matrices = packing.pad_axis(matrices, channel_axis, width)
    panels = matrices.shape[channel_axis] // width
    most = max(1, _BLOCK // (inputs * width))
    step = max(count for count in range(1, most + 1) if panels % count == 0)

    def one_block(index: Array) -> tuple[QuantizedArray, Array]:
        matrix, start = jnp.divmod(index, panels // step)
        block = lax.dynamic_index_in_dim(matrices, matrix)
        block = lax.dynamic_slice_in_dim(block, start * step * width, step * width, channel_axis)[0]
        if is_table:
            # A transposition on its own runs four times as fast as one fused with its neighbours.
            block = lax.optimization_barrier(packing.to_panels(lax.optimization_barrier(block).T))
        else:
            block = packing.to_panels(block)
        codes, (_, zeros), scales, meta, extremes = _fit(to_groups(block, fmt), fmt)
        codes, zeros = from_groups(codes, inputs), None if zeros is None else zeros[:, :, 0]
        return pack(codes, scales, zeros, meta, format=fmt, **static), extremes

    blocks = lax.map(one_block, jnp.arange(math.prod(stack) * panels // step))
    return jax.tree.map(lambda leaf: leaf.reshape(*stack, -1, *leaf.shape[2:]), blocks)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4, 5))
def _round_pieces(
    weight: Array, fmt: Format, in_axes: tuple[int], layout: packing.Layout, split: Split, mesh: Any
) -> tuple[QuantizedArray, Array]:
    """Each device rounds its own piece of a matrix."""
    pieces, extremes = jax.shard_map(
        lambda piece: _round(piece, fmt, in_axes, 0, layout),
        mesh=mesh,
        in_specs=sharding.dense_spec(split, in_axes[0]),
        out_specs=(sharding.leaf_spec(split), jax.P(mesh.axis_names)),
        check_vma=False,
    )(weight)
    return dataclasses.replace(pieces, weight_shape=weight.shape, split=split), extremes


class _Fitted(NamedTuple):
    """Groups [P, G, length, width] on their grids.

    Attributes:
        grid: The float32 scales and the zero points, which broadcast to the codes.
        scales: As they are stored, in panels.
        extremes: int32[P, 2]: the bits of the largest and of the smallest nonzero peak.
    """

    codes: Array
    grid: tuple[Array, Array | None]
    scales: Array
    meta_scales: Array | None
    extremes: Array


def _fit(exact: Array, fmt: Format) -> _Fitted:
    """Takes the groups of several panels, or those of one whole matrix."""
    groups = exact.astype(jnp.float32)
    # Extremes of the bits, since XLA's float maximum can drop a NaN and flushes tiny numbers.
    bits = lax.bitcast_convert_type(groups, jnp.int32)
    high = bits.max(2, initial=0)
    low = (bits ^ np.int32(-(2**31))).max(2, initial=0)
    peaks = jnp.maximum(high, low)
    if exact.dtype == jnp.float64:
        peaks = jnp.maximum(peaks, (exact != 0).any(2).astype(peaks.dtype))
    high, low = (lax.bitcast_convert_type(side, jnp.float32) for side in (high, low))
    largest = _FLOAT32.max.view(np.int32)
    normal = (peaks >= _FLOAT32.tiny.view(np.int32)) & (peaks <= largest)
    wanted = jnp.maximum(grids.covering_scales(-low, high, fmt), _FLOAT32.tiny)
    # Under jit nothing can raise, so a group that has no scale becomes NaN.
    wanted = jnp.where(normal, wanted, jnp.where(peaks, jnp.nan, 0))
    width = groups.shape[3]
    stored, meta = store_scales(wanted if width == PANEL else packing.to_panels(wanted[0]), fmt)
    scales = read_scales(stored, meta).astype(jnp.float32)
    scales = scales if width == PANEL else packing.from_panels(scales)[None, :, :width]
    grid = scales[:, :, None], grids.zero_points(-low[:, :, None], scales[:, :, None], fmt)
    faintest = jnp.where(peaks, peaks, largest).min((1, 2))
    extremes = jnp.stack([peaks.max((1, 2)), faintest], -1)
    return _Fitted(grids.encode(groups, *grid, fmt), grid, stored, meta, extremes)
