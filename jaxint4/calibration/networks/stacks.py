"""Between a weight of any shape, which may be a stack, and its matrices [in, out]."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint4.core.arrays.lora import is_lora
from jaxint4.core.arrays.quantized import QuantizedArray, is_quantized, to_matrix


def names_in(path: str, like: QuantizedArray) -> list[str]:
    if not like.stack_shape:
        return [path]
    return [f"{path}[{position}]" for position in range(math.prod(like.stack_shape))]


def matrix_at(weight: Any, position: int, like: QuantizedArray) -> Any:
    """Returns one matrix of a weight with the axes of `like`. An adapted one becomes float."""
    if stack := like.stack_shape:
        weight = jax.tree.map(lambda a: a[np.unravel_index(position, stack)], weight)
    if is_quantized(weight):
        return dataclasses.replace(weight, weight_shape=(like.inputs, like.outputs), in_axes=(0,))
    dense = weight.dequantize(jnp.float32) if is_lora(weight) else jnp.asarray(weight)
    return to_matrix(dense, like.in_axes)


def restacked(path: str, like: QuantizedArray, matrices: Mapping[str, Any]) -> QuantizedArray:
    """Returns the weight, with those of its matrices replaced that are named in `matrices`."""
    names = names_in(path, like)
    if matrices.keys().isdisjoint(names):
        return like
    parts = [matrices.get(name) or matrix_at(like, at, like) for at, name in enumerate(names)]
    static: Any = {f: getattr(like, f) for f in ("weight_shape", "in_axes", "dtype", "split")}
    if any(part.smoothing is not None for part in parts):
        ones = jnp.ones(like.inputs, jnp.float32)
        parts = [
            dataclasses.replace(x, smoothing=ones) if x.smoothing is None else x for x in parts
        ]
    parts = [dataclasses.replace(part, **static) for part in parts]
    return jax.tree.map(lambda *a: jnp.stack(a).reshape(*like.stack_shape, *a[0].shape), *parts)
