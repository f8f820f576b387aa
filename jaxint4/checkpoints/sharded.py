"""Reading onto a mesh, where each process reads only what its own devices hold."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, P
from jax.sharding import Mesh, NamedSharding

from jaxint4.checkpoints.files.tensors import Tensors
from jaxint4.checkpoints.stacks import Matrices
from jaxint4.core.arrays import sharding
from jaxint4.core.arrays.quantized import QuantizedArray
from jaxint4.core.formats.format import Format
from jaxint4.core.formats.packing import default_layout
from jaxint4.core.trees.meshes import matrix_spec, split_for
from jaxint4.models.names import Names, is_stack


class Piece(NamedTuple):
    """One shard of a matrix, as (index, number of shards) along its inputs and its outputs."""

    inputs: tuple[int, int] = (0, 1)
    outputs: tuple[int, int] = (0, 1)

    def of(self, array: Any, inputs: int) -> Any:
        """Slices this shard out of an array. `inputs` is its input axis, 0 or 1."""
        shares = self[::-1] if inputs else self
        if all(count == 1 for _, count in shares):
            return array
        for axis, (share, count) in enumerate(shares):
            length = array.shape[axis] // count
            array = array[(slice(None),) * axis + (slice(share * length, (share + 1) * length),)]
        return array.copy()

    def given(self, order: np.ndarray | None) -> "Piece":
        """Returns the piece to read. Act-order scatters each group, so it needs all inputs."""
        return self if order is None else Piece(outputs=self.outputs)


def read_floats(
    tensors: Tensors, names: Names, path: str, fmt: Format | None, mesh: Mesh | None
) -> Any:
    """Reads a float weight. On a mesh, it is sharded so that each piece can be quantized alone."""
    name, step = names.tensor(path), -1 if names.is_transposed(path) else 1
    if is_stack(path) and path.endswith("kernel"):
        axes = (0, 1)[::step]
        return Matrices(tensors.shape(name)[0], lambda at: tensors.read(name, at).transpose(axes))
    if not mesh:
        return tensors[name] if step == 1 else tensors[name].T
    shape = tensors.shape(name)[::step]
    spec = matrix_spec(path, shape, fmt, mesh) if len(shape) == 2 else P()
    stored = jax.make_array_from_callback(
        shape[::step],
        NamedSharding(mesh, P(*spec[::step])),
        lambda index: tensors.part(name, index or ()),
    )
    return stored if step == 1 else stored.T


def read_packed(
    read: Callable[[Piece], QuantizedArray],
    path: str,
    sides: tuple[int, int],
    fmt: Format,
    mesh: Mesh,
) -> QuantizedArray:
    """Makes a matrix [inputs, outputs] from the pieces that this process's devices hold."""
    split = split_for(path, sides, fmt, default_layout(), mesh)
    placed = NamedSharding(mesh, sharding.leaf_spec(split))
    deep, wide = (sharding.count(mesh, axes) for axes in split)
    places: Any = placed.addressable_devices_indices_map((wide, deep))
    pieces = {
        device: Piece((rows.start or 0, deep), (panels.start or 0, wide))
        for device, (panels, rows) in places.items()
    }
    parts: dict[jax.Device, list[Array]] = {}
    for piece in dict.fromkeys(pieces.values()):
        weight = read(piece)
        leaves, tree = jax.tree.flatten(dataclasses.replace(weight, order=None))
        if weight.order is not None:  # see `Piece.given`
            leaves = [Piece(inputs=piece.inputs).of(leaf, 1) for leaf in leaves]
        parts |= {d: jax.device_put(leaves, d) for d, own in pieces.items() if own == piece}

    def joined(*leaves: Array) -> Array:
        panels, rows, *rest = leaves[0].shape
        shape = panels * wide, rows * deep, *rest
        return jax.make_array_from_single_device_arrays(shape, placed, leaves)

    whole = jax.tree.unflatten(tree, map(joined, *parts.values()))
    return dataclasses.replace(sharding.resized(whole, *sides, split), order=weight.order)
