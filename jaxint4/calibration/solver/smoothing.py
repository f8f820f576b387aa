"""Smoothing (Xiao et al., 2023): moving range from large inputs into their weights."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxint4.core.formats.format import Format

_LARGEST_FACTOR = 16.0  # keeps float16 weights and activations in range
_FLOOR = 1e-3  # of the mean, for inputs and rows that are almost zero


def is_wanted(fmt: Format, asked: bool | None) -> bool:
    """By default only 4-bit activations are smoothed: 8 bits have enough range for outliers."""
    return fmt.activations == "int4" if asked is None else asked


@jax.jit
def for_layer(kernel: Array, hessian: Array) -> Array:
    """Returns the `QuantizedArray.smoothing` of a kernel [in, out], given its inputs' Hessian."""
    return 1 / balancing(jnp.diagonal(hessian), mean_squares(kernel))


def balancing(input_squares: Array, row_squares: Array) -> Array:
    """Returns the factors to divide inputs by, and multiply rows by, for the least rounding error.

    The rounding error of an input is multiplied by its row of weights, and the other way round, so
    the best factors give the two the same magnitude.
    """

    def relative(squares: Array) -> Array:
        return squares / jnp.maximum(squares.mean(), 1e-30) + _FLOOR

    return bounded((relative(input_squares) / relative(row_squares)) ** 0.25)


def mean_squares(kernel: Array) -> Array:
    """The mean square of each row, in units of the largest weight, so that it stays in range."""
    kernel = kernel.astype(jnp.float32)
    return ((kernel / jnp.abs(kernel).max(initial=1e-30)) ** 2).mean(1)


def bounded(factors: Array) -> Array:
    """Centres positive factors on 1, and limits them."""
    logs = jnp.log(factors)
    return jnp.clip(jnp.exp(logs - logs.mean()), 1 / _LARGEST_FACTOR, _LARGEST_FACTOR)
