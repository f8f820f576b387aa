"""The CRC-32 of an array, even one that is sharded over several processes.

A CRC is linear. So each process takes the CRC of the array with zeros in place of the other
processes' shards, and the XOR of those is the CRC of the whole array.
"""

import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

_ONES = 0xFFFFFFFF
_THREADS = 8


def checksums(arrays: Sequence[jax.Array | np.ndarray]) -> list[int]:
    """Returns what `zlib.crc32` gives for each array's bytes. Every process must call it."""
    spread = {i: x for i, x in enumerate(arrays) if not getattr(x, "is_fully_addressable", True)}
    found = {}
    if spread:
        from jax.experimental.multihost_utils import process_allgather

        with ThreadPoolExecutor(_THREADS) as pool:
            own = list(pool.map(lambda x: share_of(x, jax.process_index()), spread.values()))
        sums = np.bitwise_xor.reduce(process_allgather(np.array(own, np.uint32)))
        found = dict(zip(spread, sums.tolist(), strict=True))
    return [found[i] if i in found else zlib.crc32(memory_of(x)) for i, x in enumerate(arrays)]


def share_of(array: Any, process: int) -> int:
    """Returns one process's term of the XOR."""
    padded = np.zeros(array.shape, array.dtype)  # pages that stay zero take no memory
    for shard in array.addressable_shards:
        if shard.replica_id == 0:
            padded[shard.index] = shard.data
    # CRC-32 inverts its register before and after. That must count once, so the others undo it.
    undo = 0 if process == 0 else _ONES
    return zlib.crc32(memory_of(padded), undo) ^ undo


def memory_of(array: jax.Array | np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
