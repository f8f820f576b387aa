"""The CRC-32 of an array whose pieces lie in several processes, none of which sees it whole.

A CRC is a remainder of polynomials over GF(2), so it is linear: each run of bytes adds its own
remainder, times a power of x for the bytes that follow it.
"""

import functools
import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

_POLYNOMIAL, _ONE, _ALL = 0xEDB88320, 1 << 31, 0xFFFFFFFF  # the highest bit is x^0


def checksums(arrays: Sequence[Any]) -> list[int]:
    """Returns what `zlib.crc32` gives for each array's bytes. Every process must call it."""
    spread = [i for i, a in enumerate(arrays) if not getattr(a, "is_fully_addressable", True)]
    found = {}
    if spread:
        from jax.experimental.multihost_utils import process_allgather

        own = np.array([share_of(arrays[i]) for i in spread], np.uint32)
        for i, shares in zip(spread, process_allgather(own).T, strict=True):
            found[i] = joined(shares, arrays[i].nbytes)
    return [found[i] if i in found else zlib.crc32(memory_of(a)) for i, a in enumerate(arrays)]


def share_of(array: Any) -> int:
    """The remainder of the array with zeros in place of what other processes answer for."""
    total = 0
    for shard in array.addressable_shards:
        if shard.replica_id == 0:
            total ^= _remainder(np.asarray(shard.data), shard.index, array.shape)
    return total


def joined(shares: Any, size: int) -> int:
    """Returns the CRC-32 of `size` bytes from every process's share."""
    return int(np.bitwise_xor.reduce(shares)) ^ _times(_ALL, _shift(size)) ^ _ALL


def _remainder(piece: np.ndarray, index: tuple[slice, ...], shape: tuple[int, ...]) -> int:
    cut = max((axis for axis, n in enumerate(shape) if piece.shape[axis] != n), default=0)
    steps = [piece.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    corner = sum((at.start or 0) * step for at, step in zip(index, steps, strict=True))
    total = end = 0
    for at in np.ndindex(piece.shape[:cut]):
        run = memory_of(piece[at])
        last, end = (
            end,
            corner + sum(i * step for i, step in zip(at, steps, strict=False)) + len(run),
        )
        total = _times(total, _shift(end - last)) ^ zlib.crc32(run, _ALL) ^ _ALL
    return _times(total, _shift(piece.itemsize * math.prod(shape) - end))


def memory_of(array: Any) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


@functools.lru_cache(1024)
def _shift(size: int) -> int:
    """x^(8 size): what following bytes multiply a remainder by."""
    if size < 2:
        return _ONE >> 8 * size
    half = _shift(size // 2)
    return _times(_times(half, half), _shift(size % 2))


def _times(a: int, b: int) -> int:
    product = 0
    for bit in range(32):
        product ^= b if a & _ONE >> bit else 0
        b = b >> 1 ^ (_POLYNOMIAL if b & 1 else 0)
    return product
