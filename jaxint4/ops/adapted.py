"""What adapters add to a product."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxint4.core.lora import LoraArray


def add_updates(
    x: Array, products: Sequence[Array], weights: Sequence[object], transpose: bool = False
) -> list[Array]:
    """Given x times each weight's base, adds x times the update of those that have one."""
    return [
        (y + _update(x, weight, transpose)).astype(y.dtype) if isinstance(weight, LoraArray) else y
        for y, weight in zip(products, weights, strict=True)
    ]


def _update(x: Array, weight: LoraArray, transpose: bool) -> Array:
    dtype, scale = weight.compute_dtype, weight.scale
    down, up = (weight.b.mT, weight.a.mT) if transpose else (weight.a, weight.b)
    if weight.key is not None:
        keep = jax.random.bernoulli(weight.key.reshape(-1)[0], 1 - weight.dropout, x.shape)
        x, scale = jnp.where(keep, x, 0), scale / (1 - weight.dropout)
    if lone := x.ndim == 1:
        x = x[None]
    inner = jnp.matmul(x.astype(dtype), down.astype(dtype), preferred_element_type=jnp.float32)
    inner = (scale * inner).astype(dtype)
    update = jnp.matmul(inner, up.astype(dtype), preferred_element_type=jnp.float32)
    return update[..., 0, :] if lone else update
