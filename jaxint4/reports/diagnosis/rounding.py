"""What rounding did, or would do, to a weight itself. Matrices here are float32[in, out]."""

import dataclasses
import functools
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxint4.core.arrays.lora import is_lora
from jaxint4.core.arrays.nearest import quantize_array
from jaxint4.core.arrays.quantized import QuantizedArray, is_quantized
from jaxint4.core.formats import grids
from jaxint4.core.formats.format import Format

GRIDS = (Format("int4"), Format("int4", symmetric=True), Format("nf4"), Format("fp4"))
GROUP_SIZES = (16, 32, 64, 128, 256, 512, 1024)
SAMPLED_OUTPUTS = 32
_SAMPLED_LAYERS = 32
_UNRELATED = 0.9  # a relative error that rounding never reaches, but unrelated models do


class GroupError(NamedTuple):
    """Rounding to nearest: the relative error, as a root mean square over sampled layers."""

    format: Format
    bits: float
    error: float


@jax.jit
def some_outputs(matrix: Array) -> Array:
    """Returns the first inputs of a few output channels, spread evenly."""
    step = max(1, matrix.shape[1] // SAMPLED_OUTPUTS)
    return matrix[: GROUP_SIZES[-1], : step * SAMPLED_OUTPUTS : step]


def group_errors(samples: Sequence[np.ndarray]) -> tuple[GroupError, ...]:
    """Tries each grid at each group size, up to one that most of the layers can hold."""
    usual = np.median([len(sample) for sample in samples])
    sizes = [size for size in GROUP_SIZES if size <= usual]
    usable = [sample for sample in samples if sizes and len(sample) >= sizes[-1] and sample.any()]
    if not usable:
        return ()
    spread = np.linspace(0, len(usable) - 1, min(len(usable), _SAMPLED_LAYERS)).round().astype(int)
    # Every layer counts alike: each gives as many weights, at the same scale.
    runs = [_runs(usable[index], sizes[-1]) for index in spread]
    weights = np.concatenate([run / (np.sqrt(np.mean(run**2)) or 1) for run in runs]).ravel()
    found = []
    for size in sizes:
        groups = weights.reshape(-1, size)
        low, high = (np.repeat(end(groups, 1, initial=0), size) for end in (np.min, np.max))
        for grid in GRIDS:
            fmt = dataclasses.replace(grid, group_size=size)
            error = float(_rounding_error(weights, low, high, grid))
            found.append(GroupError(fmt, fmt.bits_per_weight(size), error))
    return tuple(found)


def _runs(sample: np.ndarray, length: int) -> np.ndarray:
    runs = sample[: len(sample) // length * length].T.reshape(-1, length)
    return runs[np.linspace(0, len(runs) - 1, SAMPLED_OUTPUTS).round().astype(int)]


@functools.partial(jax.jit, static_argnames="fmt")
def _rounding_error(weights: Array, low: Array, high: Array, fmt: Format) -> Array:
    """Each weight comes with its group's range, so that one program serves all group sizes."""
    scales = jnp.maximum(fmt.offset.covering_scales(low, high), 1e-30)
    scales = jax.lax.reduce_precision(scales, exponent_bits=8, mantissa_bits=7)
    zeros = fmt.offset.zero_points(low, scales)
    values = grids.decode(grids.encode(weights, scales, zeros, fmt), scales, zeros, fmt)
    return relative_error(values, weights)


@jax.jit
def relative_error(changed: Any, original: Any) -> Array:
    """The root mean square of the difference, over that of the original."""
    changed, original = changed.astype(jnp.float32), original.astype(jnp.float32)
    return jnp.sqrt(((changed - original) ** 2).sum() / jnp.maximum((original**2).sum(), 1e-37))


def check_float(name: str, original: Any) -> None:
    if is_quantized(original) or is_lora(original):
        raise ValueError(f"The reference must be the plain float model, but its {name} is not.")


def checked_error(name: str, changed: Any, original: Any) -> float:
    if not (error := float(relative_error(changed, original))) < _UNRELATED:
        raise ValueError(
            f"The reference is not what the model was quantized from: {name} differs by "
            f"{error:.0%}."
        )
    return error


def unfolded(weight: QuantizedArray, original: Array) -> Array | QuantizedArray:
    """Undoes a scale for each input and each output, fitted by least squares.

    Calibration may fold such scales into neighbouring layers. They cancel in the whole model, but
    would pass for error in one layer alone.
    """
    return _rounding_inputs_as(weight, *_unfolded(weight, original))


@jax.jit
def _unfolded(weight: QuantizedArray, original: Array) -> tuple[Array, Array]:
    """Also returns what each input's row was multiplied by."""
    changed, rows = weight.dequantize(jnp.float32), jnp.ones(len(original))
    for axis in (1, 0) * 3:
        overlap = (changed * original).sum(axis, keepdims=True)
        energy = (original * original).sum(axis, keepdims=True)
        # A channel that is mostly noise says nothing about its scale.
        is_known = overlap > jnp.sqrt(energy * (changed * changed).sum(axis, keepdims=True)) / 2
        factors = jnp.where(is_known, energy / overlap, 1)
        changed, rows = changed * factors, rows * factors[:, 0] if axis else rows
    return changed, rows


def simulated(name: str, weight: QuantizedArray) -> Array | QuantizedArray:
    """`rounded_again`, for a matrix whose products may round their inputs too."""
    return _rounding_inputs_as(weight, rounded_again(name, weight), jnp.ones(weight.shape[:-1]))


def _rounding_inputs_as(
    weight: QuantizedArray, matrix: Array, factors: Array
) -> Array | QuantizedArray:
    """Wraps the matrix so that it quantizes `inputs * factors` as `weight` does its inputs."""
    fmt = weight.format
    if not fmt.activations:
        return matrix
    # Only a quantized weight rounds its inputs, so this one takes a grid too fine to matter.
    fine = Format("int8", 32, activations=fmt.activations, rotation=fmt.rotation)
    factors = factors if weight.smoothing is None else factors * weight.smoothing
    return dataclasses.replace(quantize_array(matrix / factors[..., None], fine), smoothing=factors)


def rounded_again(name: str, weight: QuantizedArray) -> Array:
    """The dense weight, with fresh noise as large as rounding to nearest on its grid gives."""
    return _with_noise(weight.with_layout("panels"), jax.random.key(zlib.crc32(name.encode())))


@jax.jit
def _with_noise(weight: QuantizedArray, key: Array) -> Array:
    # Flipping each code's lowest bit moves it to a neighbouring level, which shows its step.
    lowest_bits = np.uint32(0xFFFFFFFF // (2**weight.format.bits - 1))
    moved = dataclasses.replace(weight, words=weight.words ^ lowest_bits)
    dense = weight.dequantize(jnp.float32)
    steps = moved.dequantize(jnp.float32) - dense
    return dense + steps * jax.random.uniform(key, dense.shape, jnp.float32, -0.5, 0.5)
