"""Products with chosen matrices of a stack, as in a mixture of experts."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxint4.ops.fuse.views import STACK, Index, View

Multiply = Callable[[Array, Any], Array]

_MOST_ROWS = 256  # in a tile: beyond it the kernels gain little, and the padding grows


def by_position(multiply: Multiply, view: View, x: Array, positions: Index) -> Array:
    """Multiplies x[i] by each matrix in positions[i], to [*positions.shape, rows, outputs]."""
    count, each = positions.shape
    if view.extent[STACK] == 1 or positions.size == 1:
        y = multiply(x.reshape(count * x.shape[1], x.shape[2]), view.matrix(positions[0, 0]))
        y = y.reshape(count, 1, x.shape[1], y.shape[1])
        return jnp.broadcast_to(y, (count, each, *y.shape[2:]))
    if positions.size > 2 * view.extent[STACK]:  # rows that chose the same matrix read it once
        rows = jnp.repeat(x, each, 0).reshape(-1, x.shape[2])
        y = by_row(multiply, view, rows, jnp.repeat(positions.ravel(), x.shape[1]))
    else:
        y = _map(
            lambda step, position: multiply(x[step // each], view.matrix(position)),
            jnp.arange(positions.size),
            positions.ravel(),
        )
    return y.reshape(count, each, x.shape[1], y.shape[-1])


def by_row(multiply: Multiply, view: View, x: Array, positions: Array) -> Array:
    """Multiplies each row by the matrix at its position. A negative position gives zeros.

    The rows are sorted into tiles that each belong to one matrix, and empty tiles are skipped.
    """
    rows, matrices = len(x), view.extent[STACK]
    size = min(_MOST_ROWS, 1 << (max(rows // matrices, 1).bit_length() - 1))
    count = min(rows, (rows + matrices * (size - 1)) // size)
    positions = jnp.where(positions < 0, matrices, positions)
    held = jnp.bincount(positions, length=matrices + 1)
    tiles = -(-held[:-1] // size)
    # A row's slot is its place in sorted order, plus the padding of the matrices before its own.
    padding = jnp.cumulative_sum(tiles * size - held[:-1], include_initial=True)
    slots = jnp.argsort(jnp.argsort(positions)) + padding[positions]
    slots = jnp.where(positions < matrices, slots, count * size)
    tiled = jnp.zeros((count * size, x.shape[1]), x.dtype).at[slots].set(x, mode="drop")
    owners = jnp.searchsorted(jnp.cumsum(tiles), jnp.arange(count), side="right")

    def one(tile: Array, owner: Array) -> Array:
        run = jax.jit(lambda: multiply(tile, view.matrix(owner)))
        blank = run.eval_shape()
        return lax.cond(owner < matrices, run, lambda: jnp.zeros(blank.shape, blank.dtype))

    y = _map(one, tiled.reshape(count, size, -1), owners).reshape(count * size, -1)
    return y.at[slots].get(mode="fill", fill_value=0)


def _map(step: Callable[..., Array], *arrays: Any) -> Array:
    # Without the checkpoint, a gradient would keep a copy of each step's matrix.
    return lax.map(lambda one: jax.checkpoint(step, prevent_cse=False)(*one), arrays)
