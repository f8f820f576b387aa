"""The state of a training run, and how a checkpoint stores it."""

import dataclasses
import re
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxint4.checkpoints.native import store as native
from jaxint4.core.arrays.sharding import place, placed_mesh

Record = dict[str, float]


@dataclasses.dataclass(frozen=True)
class State:
    """All that a run needs to resume.

    Attributes:
        batches: How many have been read.
        checksum: Of those batches, to detect different data when resuming.
        history: One record for each step, after one for the start.
        carried: The model's mutable state by path, such as batch statistics.
    """

    trainable: Any
    optimizer: Any
    step: int = 0
    batches: int = 0
    checksum: int = 0
    history: list[Record] = dataclasses.field(default_factory=lambda: [{"step": 0}])
    carried: dict[str, Any] = dataclasses.field(default_factory=dict)


def to_saved(state: State) -> dict[str, Any]:
    leaves = jax.tree.leaves((state.trainable, state.optimizer))
    # Orbax takes a fixed time for each array, so they are saved as one.
    arrays = np.concatenate(list(map(native.raw_bytes, leaves)))
    return vars(state) | {"trainable": None, "optimizer": None, "arrays": arrays}


def from_saved(saved: dict[str, Any], start: State) -> State:
    """The inverse of `to_saved`, in the containers of `start`."""
    leaves, tree = jax.tree.flatten((start.trainable, start.optimizer))
    parts = np.split(
        saved.pop("arrays"), np.cumsum([native.raw_bytes(leaf).size for leaf in leaves])[:-1]
    )
    trainable, optimizer = jax.tree.unflatten(tree, map(_like, leaves, parts))
    return State(**saved | {"trainable": trainable, "optimizer": optimizer})


def checksum(tree: Any, start: int = 0) -> int:
    """Returns a CRC-32 of the leaves' values, which is the same in every process."""
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array) or not (array := np.asarray(leaf)).dtype.hasobject:
            start = zlib.crc32(native.raw_bytes(leaf), start)
        elif array.ndim:  # an object array's own bytes are only pointers
            start = checksum(array.tolist(), start)
        else:
            start = checksum(re.sub(r" at 0x\w+", "", repr(leaf)), start)
    return start


def _like(leaf: Array, data: np.ndarray) -> Array:
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        words = _like(jax.random.key_data(leaf), data)
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(leaf))
    array = data.view(leaf.dtype).reshape(leaf.shape)
    if mesh := placed_mesh(leaf):
        return place(array, mesh, leaf.sharding.spec)  # type: ignore[attr-defined]
    return jnp.array(array, device=leaf.sharding if leaf.committed else None)
