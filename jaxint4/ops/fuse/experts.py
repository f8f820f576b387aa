"""Products with chosen matrices of a stack, as in a mixture of experts."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxint4.ops.fuse.views import STACK, Index, View

Multiply = Callable[..., Array]  # of x and a matrix, or of x, a stack and its group sizes


def by_position(multiply: Multiply, view: View, x: Array, positions: Index) -> Array:
    """Multiplies x[i] by each matrix in positions[i], to [*positions.shape, rows, outputs]."""
    count, each = positions.shape
    if view.extent[STACK] == 1 or positions.size == 1:
        y = multiply(x.reshape(count * x.shape[1], x.shape[2]), view.matrix(positions[0, 0]))
        y = y.reshape(count, 1, x.shape[1], y.shape[1])
        return jnp.broadcast_to(y, (count, each, *y.shape[2:]))
    if x.shape[1] == 1 or positions.size > 2 * view.extent[STACK]:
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
    """Multiplies each row by the matrix at its position. A negative position gives zeros."""
    count = view.extent[STACK]
    order = jnp.argsort(positions := jnp.where(positions < 0, count, positions))
    sizes = jnp.bincount(positions, length=count + 1)[:-1]
    return by_group(multiply, view, x[order], sizes)[jnp.argsort(order)]


def by_group(multiply: Multiply, view: View, x: Array, sizes: Array) -> Array:
    """Multiplies each run of rows by its matrix, in the order of the whole stack."""
    stack = view.matrices if view.extent[STACK] > 1 else view.chosen(np.zeros(1, np.int32))
    return multiply(x, stack, sizes)


def _map(step: Callable[..., Array], *arrays: Any) -> Array:
    # Without the checkpoint, a gradient would keep a copy of each step's matrix.
    return lax.map(lambda one: jax.checkpoint(step, prevent_cse=False)(*one), arrays)
