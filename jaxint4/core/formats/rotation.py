"""The blockwise Hadamard rotation, which spreads an outlier over its neighbours.

Checkpoints depend on these matrices, so they never change.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array


@functools.cache
def hadamard(size: int) -> np.ndarray:
    """Sylvester's matrix, made orthonormal, with its rows signed by the Rudin-Shapiro sequence.

    Without the signs, inputs that share an offset would all land in one coordinate.

    Example:
        >>> (np.ones(4) @ hadamard(4)).tolist()
        [1.0, 1.0, 1.0, -1.0]
    """
    index = np.arange(size)
    flips = np.bitwise_count(index[:, None] & index) + np.bitwise_count(index & index >> 1)[:, None]
    return ((-1.0) ** flips / np.sqrt(size)).astype(np.float32)


def rotate(array: Array, block: int | None, axis: int, *, inverse: bool = False) -> Array:
    """Multiplies each run of `block` entries along the axis by `hadamard(block)`, in float32.

    What is left over takes smaller blocks: 200 entries are 3 blocks of 64 and one of 8.
    """
    length, axis = array.shape[axis], axis % array.ndim
    if block is None or min(block, length) < 2:
        return array
    array = array.astype(jnp.promote_types(array.dtype, jnp.float32))
    size = min(block, 1 << (length.bit_length() - 1))
    if length % size:
        parts = jnp.split(array, [length - length % size], axis)
        return jnp.concatenate([rotate(part, size, axis, inverse=inverse) for part in parts], axis)
    matrix = hadamard(size).T if inverse else hadamard(size)
    if axis == array.ndim - 1:
        blocks = array.reshape(*array.shape[:-1], length // size, size)
        return jnp.matmul(blocks, matrix, precision="highest").reshape(array.shape)
    blocks = array.reshape(*array.shape[:axis], length // size, size, *array.shape[axis + 1 :])
    rotated = jnp.tensordot(matrix, blocks, (0, axis + 1), precision="highest")
    return jnp.moveaxis(rotated, 0, axis + 1).reshape(array.shape)
