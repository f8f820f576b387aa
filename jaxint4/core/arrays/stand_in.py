"""The dense array that a weight poses as while a function written for floats is traced."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxint4.core.slow import warn_once

# True during such a trace. It keys jit's caches, so traces made with and without it never mix.
tracing = jax.make_user_context(False)

stand_in_p = Primitive("jaxint4_stand_in")


def stand_in(weight: Any, name: str | None = None) -> Array:
    """Returns an array of the weight's shape and type, from which `fuse` recovers the weight."""
    leaves, tree = jax.tree.flatten(weight)
    name = name or f"a closed-over weight of shape {weight.shape}"
    return stand_in_p.bind(*leaves, tree=tree, name=name)


@stand_in_p.def_abstract_eval
def _type(*leaves: Any, tree: Any, name: str) -> Any:
    weight, first = tree.unflatten(leaves), leaves[0]
    sharding = first.sharding.update(spec=jax.P(*[None] * len(weight.shape)))
    return first.update(shape=weight.shape, dtype=weight.dtype, weak_type=False, sharding=sharding)


@stand_in_p.def_impl
def _dense(*leaves: Array, tree: Any, name: str) -> Array:
    warn_once(f"{name} is dequantized at each call, since it is read where fuse cannot follow.")
    return tree.unflatten(leaves).dequantize()


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Array, Array]:
    def dense(moved: dict[int, Array]) -> Array:
        weight = params["tree"].unflatten(moved.get(i, leaf) for i, leaf in enumerate(primals))
        return weight.dequantize()

    warn_once(f"the gradient of {params['name']} is dense. Take gradients outside fuse.")
    moving = {i: dot for i, dot in enumerate(tangents) if type(dot) is not ad.Zero}
    tangent = jax.jvp(dense, [{i: primals[i] for i in moving}], [moving])[1]
    return stand_in_p.bind(*primals, **params), tangent


def _batch(leaves: Sequence[Array], axes: Sequence[Any], **params: Any) -> tuple[Array, int]:
    pairs = list(zip(leaves, axes, strict=True))
    size = next(leaf.shape[axis] for leaf, axis in pairs if axis is not None)
    stacked = [
        jnp.broadcast_to(leaf, (size, *leaf.shape)) if axis is None else jnp.moveaxis(leaf, axis, 0)
        for leaf, axis in pairs
    ]
    return stand_in_p.bind(*stacked, **params), 0


ad.primitive_jvps[stand_in_p] = _jvp
batching.primitive_batchers[stand_in_p] = _batch
mlir.register_lowering(stand_in_p, mlir.lower_fun(_dense, multiple_results=False))
