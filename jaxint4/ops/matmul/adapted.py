"""Adding LoRA updates to a product."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxint4.core.arrays.lora import LoraArray
from jaxint4.core.arrays.quantized import over_stack
from jaxint4.ops.matmul.narrow import narrow_dot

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


def dropped(x: Array, weight: LoraArray) -> tuple[Array, float]:
    """Returns an adapter's inputs after any dropout, and the scale that makes up for it."""
    if weight.key is None:
        return x, weight.scale
    keep = _dropout_mask(weight.key.reshape(-1)[0], 1 - weight.dropout, x.shape)
    return jnp.where(keep, x, 0), weight.scale / (1 - weight.dropout)


def _updates(x: Array, weights: list[LoraArray], transpose: bool, dtype: np.dtype) -> list[Array]:
    first, scales = weights[0], tuple(weight.scale for weight in weights)
    if first.key is not None:
        x, scale = dropped(x, first)
        scales = (scale,)
    factors = [(w.b.mT, w.a.mT) if transpose else (w.a, w.b) for w in weights]

    def of_matrices(x: Array, factors: Factors) -> list[Array]:
        rows = x.reshape(np.prod(x.shape[:-1], dtype=int), x.shape[-1])
        updates = _low_rank(rows, factors, scales, first.compute_dtype, dtype)
        return [update.reshape(*x.shape[:-1], update.shape[-1]) for update in updates]

    if first.ndim == 2 or x.ndim == 1:
        return over_stack(functools.partial(of_matrices, x), first.ndim - 2)(factors)
    batch = jnp.broadcast_shapes(x.shape[:-2], first.shape[:-2])
    spread = jax.tree.map(lambda a: jnp.broadcast_to(a, batch + a.shape[-2:]), (x, factors))
    return over_stack(of_matrices, len(batch))(*spread)


def _dropout_mask(key: Array, share: float, shape: tuple[int, ...]) -> Array:
    """A dropout mask, from MurmurHash3's finalizer on each index: far cheaper than Threefry."""
    first, second = jax.random.bits(key, (2,), jnp.uint32)
    bits = lax.iota(jnp.uint32, np.prod(shape, dtype=int)).reshape(shape) * (first | 1) + second
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return bits < np.uint32(min(share * 2**32, 2**32 - 1))


def _low_rank(
    x: Array, factors: Factors, scales: Sequence[float], compute: np.dtype, dtype: np.dtype
) -> list[Array]:
    """`scale * x @ down @ up` for each pair, reading x once."""
    downs, ups = zip(*factors, strict=True)
    ranks = [down.shape[1] for down in downs]
    inner = narrow_dot(x, jnp.concatenate(downs, 1), compute, jnp.float32)
    parts = jnp.split(inner * np.repeat(np.float32(scales), ranks)[None], np.cumsum(ranks)[:-1], 1)
    return [narrow_dot(part, up, compute, dtype) for part, up in zip(parts, ups, strict=True)]
