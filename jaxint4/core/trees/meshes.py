"""Making a mesh, and putting a tree's weights on it."""

import dataclasses
import numbers
import warnings
from typing import Any

import jax
import numpy as np
from jax import P
from jax.sharding import AbstractMesh, AxisType, Mesh

from jaxint4.core.arrays import sharding
from jaxint4.core.arrays.lora import base_of, is_lora
from jaxint4.core.arrays.quantized import Split, is_quantized
from jaxint4.core.arrays.sharding import DATA, MODEL, AnyMesh
from jaxint4.core.formats import packing
from jaxint4.core.formats.format import Format
from jaxint4.core.formats.packing import Layout
from jaxint4.core.paths import Patterns, as_patterns, list_names, matches, select
from jaxint4.core.slow import SlowPathWarning
from jaxint4.core.trees import quantizing
from jaxint4.core.trees.leaves import map_weights, named_leaves

# The row-parallel layers. Their inputs arrive sharded, so a block needs only two all-reduces.
BY_INPUTS = ("o_proj", "down_proj", "shared_down_proj")
_AUTO = (AxisType.Auto,)


def make_mesh(data: int = 1, model: int = 1) -> Mesh:
    """Arranges the devices of all processes.

    Args:
        data: Devices for data parallelism. Weights are sharded over them too, as in FSDP.
        model: Devices for tensor parallelism. Either size may be -1, for all that remain.
    """
    sizes, devices = [data, model], jax.device_count()
    if any(isinstance(n, bool) or not isinstance(n, numbers.Integral) for n in sizes):
        raise TypeError(f"A mesh's sizes are whole numbers; got data={data!r}, model={model!r}.")
    if min(sizes) == -1 and max(sizes) > 0:
        sizes[sizes.index(-1)] = max(1, devices // max(sizes))
    needed = sizes[0] * sizes[1]
    if min(sizes) < 1 or needed > devices or (needed < devices and jax.process_count() > 1):
        raise ValueError(
            f"A mesh of data={data} by model={model} does not suit the {devices} "
            f"{jax.default_backend()} device(s) found. Choose sizes whose product is {devices}."
        )
    return jax.make_mesh(sizes, (DATA, MODEL), _AUTO * 2)


def check_mesh(mesh: Any) -> Any:
    """Returns the mesh with automatic axes, which leave the activations to the compiler."""
    if not isinstance(mesh, Mesh | AbstractMesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, as from make_mesh; got {mesh!r}.")
    if not mesh.axis_names or not {DATA, MODEL}.issuperset(mesh.axis_names):
        raise ValueError(f"A mesh's axes are {DATA!r} and {MODEL!r}; got {mesh.axis_names}.")
    if jax.sharding.get_abstract_mesh().explicit_axes:
        raise ValueError(
            "jax.set_mesh has set a mesh with explicit axes, and sharded weights need automatic "
            "ones. Set none, or one from jaxint4.make_mesh."
        )
    return mesh.update(axis_types=_AUTO * len(mesh.axis_names))


def shard(tree: Any, mesh: AnyMesh, *, by_inputs: Patterns | None = None) -> Any:
    """Returns a weight, tree or model with its matrices sharded over the mesh.

    Adapters follow their base, and other arrays are copied to every device.

    Args:
        by_inputs: Globs for the matrices to split by inputs along "model"; the others are split by
            outputs. By default, `o_proj` and `down_proj`.
    """
    mesh, leaves = check_mesh(mesh), named_leaves(tree)
    if by_inputs is not None:
        select([name for leaf in leaves for name in leaf.names], by_inputs, "by_inputs")
    patterns = BY_INPUTS if by_inputs is None else as_patterns(by_inputs, "by_inputs")
    placed = map_weights(lambda name, w: place_weight(name, w, mesh, patterns), tree)
    warn_of_copies(placed, mesh)
    return placed


def split_for(
    name: str,
    shape: tuple[int, int],
    fmt: Format | None,
    layout: Layout,
    mesh: AnyMesh,
    by_inputs: tuple[str, ...] = BY_INPUTS,
) -> Split:
    """Chooses how to shard [inputs, outputs]. `fmt` is None for a matrix that stays float."""
    prefers_inputs = any(matches(name, pattern) for pattern in by_inputs)
    units = sharding.units_of(shape[0], fmt, layout)
    return sharding.choose_split(shape, units, mesh, prefers_inputs)


def place_weight(
    name: str,
    weight: Any,
    mesh: AnyMesh,
    by_inputs: tuple[str, ...] = BY_INPUTS,
    layout: Layout | None = None,
) -> Any:
    """Places one leaf of a tree. `layout` is the one it will be repacked in, if not its own."""
    if is_lora(weight):
        base = place_weight(name, weight.base, mesh, by_inputs, layout)
        return with_factors_placed(dataclasses.replace(weight, base=base))
    if quantizing.is_experts(name) and weight.ndim == 3:  # each device holds whole experts
        spec = P(sharding.axis_for(weight.shape[0], mesh, MODEL))
        return jax.tree.map(lambda leaf: sharding.place(leaf, mesh, spec), weight)
    if is_quantized(weight):
        split, shape = Split(), (weight.inputs, weight.outputs)
        if len(weight.weight_shape) == 2 and len(weight.in_axes) == 1:
            split = split_for(name, shape, weight.format, layout or weight.layout, mesh, by_inputs)
        spec = sharding.leaf_spec(split, len(weight.stack_shape))
        packed = dataclasses.replace(weight, split=split, order=None, smoothing=None)
        packed = jax.tree.map(lambda leaf: sharding.place(leaf, mesh, spec), packed)
        whole = weight.order, weight.smoothing
        order, smoothing = jax.tree.map(lambda leaf: sharding.place(leaf, mesh), whole)
        return dataclasses.replace(packed, order=order, smoothing=smoothing)
    if not isinstance(weight, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
        return weight
    if weight.ndim != 2:
        return sharding.place(weight, mesh)
    return sharding.place(weight, mesh, matrix_spec(name, weight.shape, None, mesh, by_inputs))


def matrix_spec(
    name: str,
    shape: tuple[int, ...],
    fmt: Format | None,
    mesh: AnyMesh,
    by_inputs: tuple[str, ...] = BY_INPUTS,
) -> P:
    """The partition spec of a float matrix. With a format, each shard can be quantized alone."""
    in_axis = int(name.rpartition("/")[2] in quantizing.TABLES)
    sides = shape[in_axis], shape[1 - in_axis]
    split = split_for(name, sides, fmt, packing.default_layout(), mesh, by_inputs)
    return sharding.dense_spec(split, in_axis)


def with_factors_placed(lora: Any) -> Any:
    """Shards `a` like the base's rows and `b` like its columns, if the base is on a mesh."""
    base = lora.base
    if (mesh := sharding.placed_mesh(base)) is None:
        return lora
    stack = (*jax.tree.leaves(base)[0].sharding.spec, *[None] * base.ndim)[: lora.a.ndim - 2]
    if is_quantized(base):
        rows, columns = sharding.dense_spec(base.split, base.in_axes[0])
    else:
        rows, columns = (*base.sharding.spec, None, None)[:2] if base.ndim == 2 else (None, None)
    a = sharding.place(lora.a, mesh, P(*stack, rows, None))
    return dataclasses.replace(lora, a=a, b=sharding.place(lora.b, mesh, P(*stack, None, columns)))


def warn_of_copies(tree: Any, mesh: AnyMesh) -> None:
    """Names the quantized weights that a mesh axis could not split."""
    wanted = {axis for axis, size in mesh.shape.items() if size > 1}
    weights = {leaf.names[0]: base_of(leaf.value) for leaf in named_leaves(tree)}
    # Experts are divided along "model" alone, which leaves the others nothing to divide.
    is_even = {
        n: w.shape[0] % mesh.shape.get(MODEL, 1) == 0
        for n, w in weights.items()
        if quantizing.is_experts(n)
    }
    weights = {name: weight for name, weight in weights.items() if not is_even.get(name)}
    whole = {n: w for n, w in weights.items() if is_quantized(w) and wanted - {*sum(w.split, ())}}
    if whole:
        first = next(iter(whole.values()))
        depth, width = sharding.units_of(first.inputs, first.format, first.layout)
        names = list_names(name or "the weight" for name in whole)
        warnings.warn(
            f"The mesh {dict(mesh.shape)} does not divide {names}, so some devices hold the same "
            f"part. Each device needs a multiple of {width} outputs or of {depth} inputs, and the "
            f"first of these has {first.outputs} and {first.inputs} to divide.",
            SlowPathWarning,
            stacklevel=3,
        )
