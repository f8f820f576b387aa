"""What adapters add to a product."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxint4.core.array import over_stack
from jaxint4.core.lora import LoraArray

Factors = Sequence[tuple[Array, Array]]


def add_updates(
    x: Array, products: Sequence[Array], weights: Sequence[object], transpose: bool = False
) -> list[Array]:
    """Given x times each weight's base, adds x times the update of those that have one."""
    groups: dict[object, dict[int, LoraArray]] = {}
    for index, weight in enumerate(weights):
        if isinstance(weight, LoraArray):  # adapters that see the same x read it once
            alone = weight.key is not None or weight.ndim > 2
            groups.setdefault(index if alone else weight.compute_dtype.name, {})[index] = weight
    sums = list(products)
    for group in groups.values():
        dtype = products[min(group)].dtype
        for index, update in zip(
            group, _updates(x, [*group.values()], transpose, dtype), strict=True
        ):
            sums[index] += update.astype(sums[index].dtype)
    return sums


def _updates(x: Array, weights: list[LoraArray], transpose: bool, dtype: np.dtype) -> list[Array]:
    first, scales = weights[0], tuple(weight.scale for weight in weights)
    if first.key is not None:
        keep = _keep(first.key.reshape(-1)[0], 1 - first.dropout, x.shape)
        x, scales = jnp.where(keep, x, 0), (first.scale / (1 - first.dropout),)
    factors = [(w.b.mT, w.a.mT) if transpose else (w.a, w.b) for w in weights]

    def of_matrices(x: Array, factors: Factors) -> list[Array]:
        rows = x.reshape(np.prod(x.shape[:-1], dtype=int), x.shape[-1])
        updates = _low_rank((scales, first.compute_dtype, x.dtype, dtype), rows, factors)
        return [update.reshape(*x.shape[:-1], update.shape[-1]) for update in updates]

    if first.ndim == 2 or x.ndim == 1:
        return over_stack(functools.partial(of_matrices, x), first.ndim - 2)(factors)
    batch = jnp.broadcast_shapes(x.shape[:-2], first.shape[:-2])
    spread = jax.tree.map(lambda a: jnp.broadcast_to(a, batch + a.shape[-2:]), (x, factors))
    return over_stack(of_matrices, len(batch))(*spread)


def _keep(key: Array, share: float, shape: tuple[int, ...]) -> Array:
    """A mask from MurmurHash3's last step on each index, which is far cheaper than Threefry."""
    first, second = jax.random.bits(key, (2,), jnp.uint32)
    bits = lax.iota(jnp.uint32, np.prod(shape, dtype=int)).reshape(shape) * (first | 1) + second
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return bits < np.uint32(min(share * 2**32, 2**32 - 1))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _low_rank(static: Any, x: Array, factors: Factors) -> list[Array]:
    """`scale * x @ down @ up` for each pair.

    JAX's own gradient would round the factors' to 16 bits, and widen and transpose the activations.
    """
    return _forward(static, x, factors)[0]


def _forward(static: Any, x: Array, factors: Factors) -> tuple[list[Array], Any]:
    scales, compute, _, out_dtype = static
    x = x.astype(compute)
    downs, edges, gains = _side_by_side(factors, scales, compute)
    inner = (_dot(x, downs) * gains).astype(compute)
    parts = zip(jnp.split(inner, edges, 1), factors, strict=True)
    updates = [_dot(part, up.astype(compute)).astype(out_dtype) for part, (_, up) in parts]
    return updates, (x, inner, factors)


def _backward(static: Any, kept: Any, pulls: list[Array]) -> tuple[Array, Factors]:
    (scales, compute, x_dtype, _), (x, inner, factors) = static, kept
    downs, edges, gains = _side_by_side(factors, scales, compute)
    pulls = [pull.astype(compute) for pull in pulls]
    back = [_dot(g, _turned(up.astype(compute))) for g, (_, up) in zip(pulls, factors, strict=True)]
    at_inner = (jnp.concatenate(back, 1) * gains).astype(compute)
    at_downs = jnp.split(_dot(_turned(at_inner), x), edges)
    at_ups = map(_dot, jnp.split(_turned(inner), edges), pulls)
    gradients = [
        (_turned(at_down).astype(down.dtype), at_up.astype(up.dtype))
        for at_down, at_up, (down, up) in zip(at_downs, at_ups, factors, strict=True)
    ]
    return _dot(at_inner, _turned(downs)).astype(x_dtype), gradients


_low_rank.defvjp(_forward, _backward)


def _side_by_side(factors: Factors, scales: Any, dtype: np.dtype) -> tuple[Array, Any, Any]:
    ranks = [down.shape[1] for down, _ in factors]
    downs = jnp.concatenate([down.astype(dtype) for down, _ in factors], 1)
    return downs, np.cumsum(ranks)[:-1], np.repeat(np.float32(scales), ranks)[None]


def _dot(left: Array, right: Array) -> Array:
    return jnp.matmul(left, right, preferred_element_type=jnp.float32)


def _turned(matrix: Array) -> Array:
    """XLA's CPU product keeps to bfloat16 only if no transpose is folded into it."""
    return lax.optimization_barrier(lax.optimization_barrier(matrix).T)
