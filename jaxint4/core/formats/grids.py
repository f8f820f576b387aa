"""The arithmetic between weights and codes. Everything here broadcasts; nothing is packed.

Codes are unsigned: a symmetric grid stores its signed code plus `Format.midpoint`.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxint4.core.formats.format import Format


def covering_scales(low: Array, high: Array, fmt: Format) -> Array:
    """Returns the scales whose grids just span [low, high], where low <= 0 <= high."""
    if fmt.has_zero_points:
        steps = 2**fmt.bits - 1
        return (high / 2 - low / 2) / (steps / 2)  # high - low can overflow
    if not fmt.levels:
        return jnp.maximum(high, -low) / (fmt.midpoint - 1)
    # A table may have any range. A side that it lacks is clipped to its nearest level.
    reaches = max(fmt.levels), -min(fmt.levels)
    above, below = (reach if reach > 0 else max(reaches) for reach in reaches)
    return jnp.maximum(high / above, -low / below)


def zero_points(low: Array, scales: Array, fmt: Format) -> Array | None:
    """Returns the codes that stand for zero when code 0 stands for `low`."""
    if not fmt.has_zero_points:
        return None
    return jnp.clip(jnp.round(-low / scales), 0, 2**fmt.bits - 1).astype(jnp.uint8)


def encode(weights: Array, scales: Array, zeros: Array | None, fmt: Format) -> Array:
    """Returns the nearest code to each weight."""
    steps = _divide(weights, scales)
    if fmt.levels:
        levels, codes = np.unique(np.asarray(fmt.levels, np.float32), return_index=True)
        nearest = jnp.full(steps.shape, codes[0], jnp.uint8)
        for code, boundary in zip(codes[1:], (levels[1:] + levels[:-1]) / 2, strict=True):
            nearest = jnp.where(steps > boundary, np.uint8(code), nearest)
        return nearest
    zero = fmt.midpoint if zeros is None else zeros.astype(steps.dtype)
    return jnp.clip(jnp.round(steps) + zero, 0, 2**fmt.bits - 1).astype(jnp.uint8)


def _divide(weights: Array, scales: Array) -> Array:
    # XLA may multiply by the reciprocal, and the reciprocal of a huge scale is flushed to zero.
    shrink = jnp.where(scales > 2.0**64, 2.0**-32, 1.0)
    return (weights * shrink) / (scales * shrink)


def decode(codes: Array, scales: Array, zeros: Array | None, fmt: Format) -> Array:
    """Returns the float32 value of each code."""
    if fmt.levels:
        steps = jnp.asarray(fmt.levels, jnp.float32).at[codes].get(mode="promise_in_bounds")
    else:
        zero = fmt.midpoint if zeros is None else zeros.astype(jnp.float32)
        steps = codes.astype(jnp.float32) - zero
    return steps * scales.astype(jnp.float32)
