"""Rounding one array to the nearest level."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.lib.array_utils import normalize_axis_tuple

from jaxint4.core import grids, packing
from jaxint4.core.array import (
    QuantizedArray,
    from_groups,
    matrix_order,
    over_stack,
    pack,
    to_groups,
)
from jaxint4.core.format import Format
from jaxint4.core.scales import read_scales, store_scales

# Below this, a weight's steps are subnormal, which XLA flushes to zero.
_SMALLEST_PEAK = np.float32(2.0**-110)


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
    if not isinstance(fmt, Format):
        raise TypeError(f"The format must be a jaxint4.Format, such as jaxint4.INT4; got {fmt!r}.")
    if not jnp.issubdtype(weight.dtype, jnp.floating):
        raise TypeError(f"{name} has type {weight.dtype}; only floats can be quantized.")
    if weight.ndim == 0 or weight.size == 0:
        raise ValueError(f"{name} has shape {weight.shape}, so it has no inputs to group.")
    last_matrix = max(weight.ndim - 2, 0)
    in_axes = normalize_axis_tuple(last_matrix if axes is None else axes, weight.ndim, "axes")
    if stack_ndim is None:
        stack_ndim = min((*in_axes, last_matrix))
    if not in_axes or not 0 <= stack_ndim <= min(in_axes):
        raise ValueError(f"{name} needs a contracted axis after its stack axes; got axes={axes}.")

    in_axes = tuple(axis - stack_ndim for axis in in_axes)
    quantized, peak = _round(weight, fmt, in_axes, stack_ndim, packing.default_layout())
    if not isinstance(peak, jax.core.Tracer):
        peak = np.asarray(peak).view(np.float32)
        if not np.isfinite(peak):
            raise ValueError(f"{name} holds NaN or infinite values, which cannot be quantized.")
        if 0 < peak.view(np.int32) < _SMALLEST_PEAK.view(np.int32):
            raise ValueError(
                f"{name} is too small for a 16-bit scale: its largest magnitude is {peak:.1e}. "
                "Multiply it by a constant first."
            )
    return quantized


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _round(
    weight: Array, fmt: Format, in_axes: tuple[int, ...], stack_ndim: int, layout: packing.Layout
) -> tuple[QuantizedArray, Array]:
    """Also returns the bits of the largest magnitude, for the checks that need concrete values."""
    shape = weight.shape[stack_ndim:]
    inputs = math.prod(shape[axis] for axis in in_axes)

    def one_weight(one: Array) -> tuple[QuantizedArray, Array]:
        matrix = one.transpose(matrix_order(len(shape), in_axes)).reshape(inputs, -1)
        groups = to_groups(packing.to_panels(matrix), fmt).astype(jnp.float32)
        # An integer maximum, since XLA's float maximum can drop a NaN and flushes tiny numbers.
        peaks = (lax.bitcast_convert_type(groups, jnp.int32) & 0x7FFFFFFF).max(2)
        low, high = groups.min(2, initial=0), groups.max(2, initial=0)
        finite = jnp.isfinite(lax.bitcast_convert_type(peaks, jnp.float32))
        wanted = jnp.where(finite, grids.covering_scales(low, high, fmt), jnp.nan)
        stored, meta = store_scales(wanted, fmt)
        scales = read_scales(stored, meta).astype(jnp.float32)
        zeros = grids.zero_points(low, scales, fmt)
        codes = grids.encode(
            groups, scales[:, :, None], None if zeros is None else zeros[:, :, None], fmt
        )
        static = {"weight_shape": shape, "in_axes": in_axes, "dtype": weight.dtype}
        codes = from_groups(codes, inputs)
        return pack(codes, stored, zeros, meta, format=fmt, layout=layout, **static), peaks.max()

    quantized, peaks = over_stack(one_weight, stack_ndim)(lax.stop_gradient(weight))
    return quantized, peaks.max()
