"""Round-to-nearest quantization of one array."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.lib.array_utils import normalize_axis_tuple

from jaxint4.core.arrays import sharding
from jaxint4.core.arrays.blocks import Blocks
from jaxint4.core.arrays.quantized import (
    QuantizedArray,
    Split,
    from_groups,
    from_matrix,
    from_unpacked,
    narrow,
    over_stack,
    to_groups,
    to_matrix,
)
from jaxint4.core.formats import grids, packing
from jaxint4.core.formats.format import Format
from jaxint4.core.formats.packing import PANEL
from jaxint4.core.formats.rotation import rotate

# Below this, a weight's steps are subnormal, which XLA flushes to zero.
_SMALLEST_PEAK = np.float32(2.0**-110)
_FLOAT32 = np.finfo(np.float32)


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
        quantized, extremes = _round_shards(stored, fmt.plain, in_axes, layout, split, mesh)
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
    values, extremes = _fake_quantize(weight, fmt, in_axes, stack_ndim)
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
    """Refuses NaN, infinite and too small weights, given `_Fitted.extremes` as [*stack, P, 2]."""
    if isinstance(found, jax.core.Tracer):
        return
    extremes = sharding.to_host(found)
    peaks, smallest = extremes[..., 0].max(-1), extremes[..., 1].min()
    if peaks.max() > _FLOAT32.max.view(np.int32):
        raise ValueError(
            f"{name} holds NaN or infinite values (as float32), which cannot be quantized."
        )
    tiny_matrix = ((peaks > 0) & (peaks < _SMALLEST_PEAK.view(np.int32))).any()
    if tiny_matrix or smallest < _FLOAT32.tiny.view(np.int32):
        part, limit = ("it", _SMALLEST_PEAK) if tiny_matrix else ("a group", _FLOAT32.tiny)
        raise ValueError(
            f"{name} is too small for a 16-bit scale: all of {part} lies below {limit:.1e}. "
            "Multiply it by a constant, set those weights to zero, or skip it."
        )


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _rotated(
    weight: Array, block: int, in_axes: tuple[int, ...], stack_ndim: int, inverse: bool = False
) -> Array:
    def one_weight(one: Array) -> Array:
        rotated = rotate(to_matrix(one, in_axes), block, 0, inverse=inverse)
        return from_matrix(rotated, one.shape, in_axes)

    return over_stack(one_weight, stack_ndim)(weight)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def _straight_through(
    weight: Array, fmt: Format, in_axes: tuple[int, ...], stack_ndim: int
) -> tuple[Array, Array]:
    stored = _rotated(weight, fmt.rotation, in_axes, stack_ndim) if fmt.rotation else weight
    blocks = Blocks(weight.shape[:stack_ndim], weight.shape[stack_ndim:], in_axes, PANEL)
    matrices = blocks.matrices(stored)

    def grid_of(index: Array) -> tuple[Any, Array]:
        fitted = _fit(to_groups(blocks.read(matrices, index), fmt), fmt)
        return fitted.grid, fitted.extremes

    def snap(groups: Array, grid: tuple[Array, Array | None]) -> Array:
        codes = _encode(groups, grid, fmt)
        return narrow(grids.decode(codes, *grid, fmt), stored.dtype)

    grid, extremes = lax.map(grid_of, jnp.arange(blocks.count))
    values = blocks.weight(blocks.by_group(snap, matrices, fmt.group_length(blocks.inputs), grid))
    if fmt.rotation:
        values = _rotated(values.astype(jnp.float32), fmt.rotation, in_axes, stack_ndim, True)
        values = narrow(values, weight.dtype)
    return values, extremes.reshape(*blocks.stack, -1, 2)


@_straight_through.defjvp
def _pass_tangent(
    fmt: Format, in_axes: tuple[int, ...], stack_ndim: int, primals: Any, tangents: Any
) -> tuple[Any, Any]:
    values, extremes = _straight_through(*primals, fmt, in_axes, stack_ndim)
    return (values, extremes), (*tangents, np.zeros(extremes.shape, jax.dtypes.float0))


_fake_quantize = jax.jit(_straight_through, static_argnums=(1, 2, 3))


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _round(
    weight: Array, fmt: Format, in_axes: tuple[int, ...], stack_ndim: int, layout: packing.Layout
) -> tuple[QuantizedArray, Array]:
    stack, shape = weight.shape[:stack_ndim], weight.shape[stack_ndim:]
    static = {"weight_shape": shape, "in_axes": in_axes, "dtype": weight.dtype, "layout": layout}
    blocks = Blocks(stack, shape, in_axes, packing.panel_width(layout))
    matrices = blocks.matrices(weight)

    def one_block(index: Array) -> tuple[QuantizedArray, Array]:
        groups = to_groups(blocks.read(matrices, index), fmt)
        grid, scales, meta, extremes = _fit(groups, fmt)
        codes, zeros = _encode(groups, grid, fmt), grid[1]
        codes, zeros = from_groups(codes, blocks.inputs), None if zeros is None else zeros[:, :, 0]
        return from_unpacked(codes, scales, zeros, meta, format=fmt, **static), extremes

    # Without the barrier, XLA packs a word again for each code that the same program reads.
    parts = lax.optimization_barrier(lax.map(one_block, jnp.arange(blocks.count)))
    return jax.tree.map(lambda leaf: leaf.reshape(*stack, -1, *leaf.shape[2:]), parts)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4, 5))
def _round_shards(
    weight: Array, fmt: Format, in_axes: tuple[int], layout: packing.Layout, split: Split, mesh: Any
) -> tuple[QuantizedArray, Array]:
    """Each device rounds its own shard of a matrix."""
    pieces, extremes = jax.shard_map(
        lambda piece: _round(piece, fmt, in_axes, 0, layout),
        mesh=mesh,
        in_specs=sharding.dense_spec(split, in_axes[0]),
        out_specs=(sharding.leaf_spec(split), jax.P(mesh.axis_names)),
        check_vma=False,
    )(weight)
    return dataclasses.replace(pieces, weight_shape=weight.shape, split=split), extremes


def _encode(groups: Array, grid: tuple[Array, Array | None], fmt: Format) -> Array:
    """Plain symmetric rounding leaves out the lowest code, so that -w gets the opposite codes."""
    codes = grids.encode(groups.astype(jnp.float32), *grid, fmt)
    return jnp.maximum(codes, np.uint8(1)) if fmt.symmetric else codes


class _Fitted(NamedTuple):
    """The grids of groups [P, G, length, 64].

    Attributes:
        grid: The float32 scales and the zero points, which broadcast to the groups.
        scales: As they are stored.
        extremes: int32[P, 2]: the largest and the smallest nonzero of the groups' peak
            magnitudes, as float32 bits, which sort as the floats do.
    """

    grid: tuple[Array, Array | None]
    scales: Array
    meta_scales: Array | None
    extremes: Array


def _fit(exact: Array, fmt: Format) -> _Fitted:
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
    wanted = jnp.maximum(fmt.offset.covering_scales(-low, high), _FLOAT32.tiny)
    # Under jit nothing can raise, so a group that has no scale becomes NaN.
    wanted = jnp.where(normal, wanted, jnp.where(peaks, jnp.nan, 0))
    stored, meta = fmt.scale_codec.store(wanted)
    scales = fmt.scale_codec.read(stored, meta).astype(jnp.float32)
    grid = scales[:, :, None], fmt.offset.zero_points(-low[:, :, None], scales[:, :, None])
    smallest = jnp.where(peaks, peaks, largest).min((1, 2))
    extremes = jnp.stack([peaks.max((1, 2)), smallest], -1)
    return _Fitted(grid, stored, meta, extremes)
