"""Letting code that was written for float arrays read a quantized or adapted weight.

Under `fuse` it gets a placeholder, which is never computed. Anywhere else it gets a dense copy.
"""

import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import DTypeLike

from jaxint4.core import _compat
from jaxint4.core.slow import warn_once

# True while `fuse` traces. It keys jit's caches, so traces made with and without it never mix.
tracing = jax.make_user_context(False)

stand_in_p = Primitive("jaxint4_stand_in")


class WeightArray:
    """The protocols through which JAX, NumPy and Flax read a weight as an array."""

    shape: Any
    dtype: Any

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __jax_array__(self) -> Array:
        raise NotImplementedError

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.__jax_array__(), dtype, copy=copy)

    def __getitem__(self, index: Any) -> Array:
        """How an NNX layer reads its kernel."""
        return self.__jax_array__()[index]

    __iter__ = None  # or Python would iterate by index forever, since JAX raises no IndexError

    def unbox(self) -> Array:
        """How a linen layer reads its kernel. `add_axis` and `remove_axis` complete that API."""
        return self.__jax_array__()

    def add_axis(self, index: int, params: Any) -> Self:
        return self

    remove_axis = add_axis

    def _float_type(self, dtype: DTypeLike | None) -> np.dtype:
        dtype = self.dtype if dtype is None else jnp.dtype(dtype)
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(
                f"dequantize returns floats, not {dtype}. QuantizedArray.codes gives the integers."
            )
        return dtype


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
    warn_once(f"the gradient of {params['name']} is dense. Take gradients outside fuse.")
    tangent = _compat.tangent_of(
        lambda leaves: params["tree"].unflatten(leaves).dequantize(), primals, tangents
    )
    result = stand_in_p.bind(*primals, **params)
    return result, jnp.zeros_like(result) if tangent is None else tangent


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
