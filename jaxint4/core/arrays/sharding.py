"""How a matrix is sharded over a mesh with axes "data" and "model".

Each shard is itself a valid quantized matrix, so a device can quantize and multiply it alone.
A product leaves the weight sharded along "model", and all-gathers it along "data" while it runs.
"""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jax import Array, P, lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding

from jaxint4.core.arrays.quantized import QuantizedArray, Split
from jaxint4.core.formats import packing
from jaxint4.core.formats.format import Format

DATA, MODEL = "data", "model"
AnyMesh = Mesh | AbstractMesh
Units = tuple[int, int]
_EVERYWHERE = P()


def traced_mesh(*trees: Any) -> AbstractMesh | None:
    """The mesh in the arrays' types; None on one device, and inside `shard_map`."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(trees))
    return next((mesh for mesh in meshes if mesh.size > 1 and not mesh.are_all_axes_manual), None)


def placed_mesh(tree: Any) -> Mesh | None:
    """The mesh that a concrete weight lies on, if the compiler is free to shard over it."""
    leaf = jax.tree.leaves(tree)[0]
    placed = None if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)
    mesh: Any = getattr(placed, "mesh", None)
    is_ours = mesh is not None and mesh.size > 1 and {DATA, MODEL} >= set(mesh.axis_names)
    return mesh if is_ours and set(mesh.axis_types) == {AxisType.Auto} else None


def count(mesh: AnyMesh, axes: tuple[str, ...]) -> int:
    return math.prod(mesh.shape.get(axis, 1) for axis in axes)


def axis_for(length: int, mesh: AnyMesh, *axes: str) -> tuple[str, ...]:
    """Those of the axes that the mesh has, or none unless they divide the length."""
    present = tuple(axis for axis in axes if mesh.shape.get(axis, 1) > 1)
    return () if length % count(mesh, present) else present


def units_of(inputs: int, fmt: Format | None, layout: packing.Layout) -> Units:
    """What a shard's inputs and outputs must be multiples of, so that no packed word is split."""
    if fmt is None:
        return 1, 1
    groups = packing.GROUPS_PER_ROW if fmt.offset.bits or fmt.scale_codec.meta_bits else 1
    depth = math.lcm(groups * fmt.group_length(inputs), packing.padded_inputs(1, layout))
    return depth, packing.panel_width(layout)


def choose_split(shape: tuple[int, int], units: Units, mesh: AnyMesh, by_inputs: bool) -> Split:
    """Shards the preferred dimension over each mesh axis, or else the other, or else neither."""
    sides: list[tuple[str, ...]] = [(), ()]
    for axis, order in ((MODEL, (0, 1) if by_inputs else (1, 0)), (DATA, (1, 0))):
        for side in order if count(mesh, (axis,)) > 1 else ():
            if shape[side] % (units[side] * count(mesh, (*sides[side], axis))) == 0:
                sides[side] += (axis,)
                break
    return Split(*sides)


def split_like(matrix: Any, in_axis: int, fmt: Format, layout: packing.Layout) -> Split:
    """The split for a sharded float matrix once it is quantized: the same, if the units allow."""
    shape = matrix.shape[in_axis], matrix.shape[1 - in_axis]
    along = (*matrix.sharding.spec, None, None)[in_axis]
    by_inputs = MODEL in (along if isinstance(along, tuple) else (along,))
    return choose_split(shape, units_of(shape[0], fmt, layout), matrix.sharding.mesh, by_inputs)


def fits(weight: QuantizedArray, mesh: AnyMesh) -> bool:
    """Whether the weight's split still gives valid shards, on this mesh and in its layout."""
    units = units_of(weight.inputs, weight.format, weight.layout)
    free = set(mesh.axis_names) - set(getattr(mesh, "manual_axes", ()))
    sides = zip(weight.split, (weight.inputs, weight.outputs), units, strict=True)
    return all(
        free.issuperset(axes) and length % (unit * count(mesh, axes)) == 0
        for axes, length, unit in sides
        if axes
    )


def dense_spec(split: Split, in_axis: int, stack_ndim: int = 0) -> P:
    """The partition spec of the float matrix, whose inputs are its axis 0 or 1."""
    return P(*[None] * stack_ndim, *(split[::-1] if in_axis else split))


def leaf_spec(split: Split, stack_ndim: int = 0) -> P:
    """The partition spec of every packed array, in any layout: outputs first, then inputs."""
    return dense_spec(split, 1, stack_ndim)


def resized(weight: QuantizedArray, inputs: int, outputs: int, split: Split) -> QuantizedArray:
    """Updates the weight's shape and split, after its arrays were sharded or gathered."""
    shape = (outputs, inputs) if weight.in_axes == (1,) else (inputs, outputs)
    return dataclasses.replace(weight, weight_shape=shape, split=split)


def place(array: Any, mesh: AnyMesh | None, spec: P = _EVERYWHERE) -> Any:
    """Puts an array, or a description of one, on the mesh. Each process holds the same values."""
    if mesh is None:
        return array
    wanted = NamedSharding(mesh, spec)
    if isinstance(array, jax.ShapeDtypeStruct):
        return array.update(sharding=wanted)
    is_local = isinstance(array, np.ndarray) or placed_mesh(array) is None
    if is_local and not isinstance(array, jax.core.Tracer) and not wanted.is_fully_addressable:
        # device_put would first send the whole array to every process, to compare them.
        return jax.make_array_from_callback(array.shape, wanted, array.__getitem__)
    return jax.device_put(array, wanted)


def replicated(tree: Any) -> Any:
    """Replicates each array that is on a mesh."""

    def one(array: Any) -> Any:
        if not isinstance(array, jax.core.Tracer):
            return place(array, placed_mesh(array))
        mesh = traced_mesh(array)
        return lax.with_sharding_constraint(array, NamedSharding(mesh, P())) if mesh else array

    return jax.tree.map(one, tree)


def by_sequence(array: Array) -> Array:
    """Under `jit`: shards [batch, time, ...] along "data", by sequences or else by tokens."""
    if (mesh := traced_mesh(array)) is None:
        return array
    rows, tokens = (axis_for(length, mesh, DATA) for length in array.shape[:2])
    return lax.with_sharding_constraint(array, NamedSharding(mesh, P(rows, () if rows else tokens)))


def to_host(array: Any) -> np.ndarray:
    """Returns a whole array, wherever its shards are. Every process must call it."""
    if not getattr(array, "is_fully_addressable", True):
        array = _gathered(array)
    return np.asarray(array)


_gathered = jax.jit(replicated)
