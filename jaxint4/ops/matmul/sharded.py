"""A product on a mesh: each device runs its kernel on its own shard of the weight.

The compiler cannot partition a kernel, so this says what each device gets. Only packed arrays and
activations move.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, P, lax
from jax.sharding import AbstractMesh, NamedSharding

from jaxint4.core.arrays import sharding
from jaxint4.core.arrays.quantized import Split, is_quantized
from jaxint4.core.arrays.sharding import DATA, MODEL
from jaxint4.ops.matmul import xla
from jaxint4.ops.matmul.activations import RUN
from jaxint4.ops.matmul.groups import Grouped
from jaxint4.ops.matmul.product import Product, Weight, in_floats

Multiply = Callable[[Array, tuple[Weight, ...], Product], Array]


def multiply(
    x: Array, weights: tuple[Weight, ...], product: Product, *, local: Multiply, named: bool
) -> Array:
    """Runs `local` on each device. A float weight goes to XLA, unless a kernel was `named`."""
    if (mesh := sharding.traced_mesh(x, weights)) is None:
        return local(x, weights, product)
    if mesh.explicit_axes:
        again = functools.partial(multiply, product=product, local=local, named=named)
        rows = P(jax.typeof(x).sharding.spec[0], None)
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(again, out_sharding=rows)(x, weights)
    if isinstance(weights[0], Grouped):
        return _by_groups(x, weights[0], product, local, mesh)
    if not (named or is_quantized(weights[0])):
        result = xla.multiply(x, weights, product, by_panel=False)
        if product.transposed:  # an output head is too large to gather
            return result
        by_rows = NamedSharding(mesh, P(_rows(x, mesh), P.UNCONSTRAINED))
        return lax.with_sharding_constraint(result, by_rows)
    return _by_shards(x, weights, product, local, mesh)


def _by_shards(
    x: Array, weights: tuple[Any, ...], product: Product, local: Multiply, mesh: AbstractMesh
) -> Array:
    first = weights[0]
    usable = len(weights) == 1 and is_quantized(first) and sharding.fits(first, mesh)
    split = first.split if usable else Split()
    kept = Split(*(tuple(axis for axis in side if axis != DATA) for side in split))
    contracted, columns = kept[::-1] if product.transposed else kept
    rows = _rows(x, mesh)
    if contracted and x.shape[1] // sharding.count(mesh, contracted) % RUN:
        x, weights, product = in_floats(x, weights, product)  # a run would lie on two devices

    def on_device(x: Array, weights: tuple[Any, ...]) -> Array:
        if any(split):
            weights = (_local_shard(weights[0], kept, mesh),)
        if not contracted:
            return local(x, weights, product)
        partial = local(x, weights, dataclasses.replace(product, out_dtype=np.dtype("float32")))
        return lax.psum(partial, contracted).astype(product.out_dtype)

    if DATA in sum(split, ()):
        # Without this tie to x, XLA gathers all layers first and keeps them for the backward pass.
        x, weights = lax.optimization_barrier((x, weights))
    return jax.shard_map(
        on_device,
        mesh=mesh,
        in_specs=(P(rows, contracted), sharding.leaf_spec(split)),
        out_specs=P(rows, columns),
        axis_names=set(mesh.auto_axes),
        check_vma=False,
    )(x, weights)


def _by_groups(
    x: Array, weight: Grouped, product: Product, local: Any, mesh: AbstractMesh
) -> Array:
    """Expert parallelism: "model" divides the matrices, and the other axes divide the rows."""
    free = [axis for axis in mesh.auto_axes if axis == MODEL]
    rows, matrices = _rows(x, mesh), sharding.axis_for(len(weight.edges) - 1, mesh, *free)

    def on_device(x: Array, stack: Any, edges: Array) -> Array:
        count = stack.shape[0]
        first, start = (lax.axis_index(axes) if axes else 0 for axes in (matrices, rows))
        edges = lax.dynamic_slice_in_dim(edges, first * count, count + 1) - start * len(x)
        result = local(x, (Grouped(stack, edges.clip(0, len(x))),), product)
        return lax.psum(result, matrices) if matrices else result

    return jax.shard_map(
        on_device,
        mesh=mesh,
        in_specs=(P(rows), P(matrices), P()),
        out_specs=P(rows),
        axis_names=set(mesh.auto_axes),
        check_vma=False,
    )(x, weight.stack, weight.edges)


def _rows(x: Array, mesh: AbstractMesh) -> tuple[str, ...]:
    return sharding.axis_for(len(x), mesh, *(axis for axis in mesh.auto_axes if axis != MODEL))


def _local_shard(weight: Any, kept: Split, mesh: AbstractMesh) -> Any:
    """All-gathers along "data", which leaves the device its shard along "model"."""
    for axis, names in enumerate(weight.split[::-1]):
        if DATA in names:
            gather = functools.partial(lax.all_gather, axis_name=DATA, axis=axis, tiled=True)
            weight = jax.tree.map(gather, weight)
    inputs = weight.inputs // sharding.count(mesh, kept.inputs)
    outputs = weight.outputs // sharding.count(mesh, kept.outputs)
    return sharding.resized(weight, inputs, outputs, Split())
