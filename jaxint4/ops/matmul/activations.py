"""What `activations="int8"` and `"int4"` mean. Every kernel computes the product defined here.

Each row of x is cut into runs of 64 inputs, and each run is rounded to a symmetric grid that just
spans it. A weight's table of levels, if it has one, is rounded to bytes, so that all products are
between integers.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxint4.core.arrays.quantized import QuantizedArray
from jaxint4.core.formats.format import Activations, Format
from jaxint4.core.formats.packing import pad_axis

RUN = 64  # the default group: longer runs would round more coarsely, and be no faster
LARGEST_CODE = {"int8": 127, "int4": 7}
LEAST_PEAK = 2.0**-119  # below it, a run's scale would not be a normal float32


def check_activations(activations: Activations | None) -> None:
    Format(activations=activations)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def round_activations(x: Array, activations: Activations) -> Array:
    """Returns x[..., inputs] as a product sees it, in float32, with a straight-through gradient.

    NaN and infinity come out as NaN, and may take their run with them.

    Example:
        >>> round_activations(jnp.array([7.0, 2.4, -0.6]), "int4").tolist()
        [7.0, 2.0, -1.0]
    """
    largest = LARGEST_CODE[activations]
    padded = pad_axis(x.astype(jnp.float32), -1, RUN)
    runs = padded.reshape(*x.shape[:-1], padded.shape[-1] // RUN, RUN)
    peaks = jnp.maximum(jnp.abs(runs).max(-1, keepdims=True), LEAST_PEAK)
    rounded = jnp.round(runs * (largest / peaks)) * (peaks * (1 / largest))
    return rounded.reshape(padded.shape)[..., : x.shape[-1]]


@round_activations.defjvp
def _straight_through(
    activations: Activations, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    return round_activations(primals[0], activations), tangents[0].astype(jnp.float32)


def byte_levels(levels: tuple[float, ...]) -> tuple[list[int], float]:
    """Returns the signed bytes, and their unit, that come nearest to a table of levels.

    FP4's are exact. No level of NF4 moves by more than 0.004 of the largest.
    """
    table = np.array(levels)
    units = np.abs(table).max() / np.arange(127, 63, -1)
    unit = min(units, key=lambda unit: np.abs(np.round(table / unit) * unit - table).max())
    return np.round(table / unit).astype(int).tolist(), float(unit)


def with_byte_levels(weight: QuantizedArray) -> QuantizedArray:
    """Returns the weight as a product with rounded activations sees it."""
    if not weight.format.levels:
        return weight
    codes, unit = byte_levels(weight.format.levels)
    fmt = dataclasses.replace(weight.format, table=tuple(code * unit for code in codes))
    return dataclasses.replace(weight, format=fmt)
