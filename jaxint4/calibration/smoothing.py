"""Smoothing (Xiao et al., 2023): moving range from large inputs into their weights."""

import functools
from collections.abc import Collection

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxint4.calibration import folding, passes
from jaxint4.calibration.passes import SITES
from jaxint4.core.format import Format
from jaxint4.models.block import Block

_WINDOWS = 8  # a mean square needs far less text than a Hessian
_FLOOR = 1e-3  # of the mean, for inputs and rows that are all but zero


def is_wanted(fmt: Format, asked: bool | None) -> bool:
    """Eight bits have room for an outlier among 64 inputs, and four do not."""
    return fmt.activations == "int4" if asked is None else asked


@jax.jit
def for_layer(kernel: Array, hessian: Array) -> Array:
    """Returns the `QuantizedArray.smoothing` of a kernel [in, out], given its inputs' Hessian."""
    return 1 / _balancing(jnp.diagonal(hessian), _row_squares(kernel))


def _balancing(input_squares: Array, row_squares: Array) -> Array:
    """Returns the factors to divide inputs by, and multiply rows by, for the least rounding error.

    Each side's error grows with its own mean square and is felt through the other's, so the best
    factors give an input and its row the same size.
    """

    def relative(squares: Array) -> Array:
        return squares / jnp.maximum(squares.mean(), 1e-30) + _FLOOR

    return folding.bounded((relative(input_squares) / relative(row_squares)) ** 0.25)


def _row_squares(kernel: Array) -> Array:
    """The mean square of each row, in units of the largest weight, so that it stays in range."""
    kernel = kernel.astype(jnp.float32)
    return ((kernel / jnp.abs(kernel).max(initial=1e-30)) ** 2).mean(1)


def smooth_block(block: Block, stream: Array, quantized: Collection[str]) -> tuple[Block, Array]:
    """Folds smoothing into a float block's own weights, so that it costs nothing to run.

    Also returns what the outputs of `v_proj` were divided by.

    Args:
        stream: [windows, time, hidden], as it enters the block.
        quantized: The names of the layers that will be.
    """
    return _smooth(block, stream[:_WINDOWS], frozenset(quantized))


@functools.partial(jax.jit, static_argnames="quantized")
def _smooth(block: Block, stream: Array, quantized: frozenset[str]) -> tuple[Block, Array]:
    squares, values = _input_squares(block, stream), jnp.ones(1)
    # Backwards, since scaling a layer's inputs changes the outputs of the layer before it.
    for site in reversed(range(len(SITES))):
        if folding.can_fold(site, quantized):
            rows = [_row_squares(getattr(block, name).kernel) for name in SITES[site]]
            sides = squares[site], jnp.stack([row / row.mean().clip(1e-30) for row in rows]).sum(0)
            factors = _balancing(*(folding.pooled(side, site, block.config) for side in sides))
            block, _ = folding.fold(block, site, factors)
            values = folding.of_maker(factors, site, block.config) if site == 1 else values
    return block, values


def _input_squares(block: Block, stream: Array) -> list[Array]:
    def window(x: Array) -> list[Array]:
        after, inputs = passes.trace(block, x[None])
        weights = passes.token_weights(x, after[0])[:, None]
        return [((inputs[site[0]] * weights) ** 2).mean(0) for site in SITES]

    return [squares.mean(0) for squares in lax.map(window, stream)]
