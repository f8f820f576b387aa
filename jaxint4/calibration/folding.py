"""Scaling a layer's inputs, and folding the inverse into whatever makes them.

The block computes the same function afterwards, and is still an ordinary block.
"""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxint4.calibration.passes import SITES
from jaxint4.models.block import Block, Linear
from jaxint4.models.config import BlockConfig

_LARGEST_FACTOR = 16.0  # keeps float16 weights and activations in range
_MAKERS = {1: "v_proj", 3: "up_proj"}


def can_fold(site: int, quantized: Collection[str]) -> bool:
    """A layer that was asked to stay float also stays as it was."""
    return all(name in quantized for name in (*SITES[site], _MAKERS.get(site, SITES[site][0])))


def pooled(values: Array, site: int, config: BlockConfig) -> Array:
    """Averages over the inputs that must share a factor: heads that read the same values."""
    if site != 1:
        return values
    heads = values.reshape(config.attention.kv_heads, -1, config.attention.head_dim)
    return jnp.broadcast_to(heads.mean(1, keepdims=True), heads.shape).ravel()


def of_maker(factors: Array, site: int, config: BlockConfig) -> Array:
    """Keeps one `pooled` factor for each output of the layer that makes the site's inputs."""
    heads = config.attention
    return (
        factors.reshape(heads.kv_heads, -1, heads.head_dim)[:, 0].ravel() if site == 1 else factors
    )


def bounded(factors: Array) -> Array:
    """Centres positive factors on 1, and limits them."""
    logs = jnp.log(factors)
    return jnp.clip(jnp.exp(logs - logs.mean()), 1 / _LARGEST_FACTOR, _LARGEST_FACTOR)


@functools.partial(jax.jit, static_argnames="site")
def fold(block: Block, site: int, factors: Array) -> tuple[Block, Array]:
    """Multiplies the rows of the site's kernels by `pooled` factors. Also returns those used."""
    changed: dict[str, Any] = {}
    if site in _MAKERS:
        maker: Linear = getattr(block, _MAKERS[site])
        own = of_maker(factors, site, block.config)
        changed[_MAKERS[site]] = jax.tree.map(lambda a: _times(a, 1 / own), maker)
    else:
        later = "pre_feedforward" if block.config.output_norms else "post_attention"
        name, offset = f"{later if site else 'input'}_layernorm", block.config.norm.offset
        old = getattr(block, name)
        before = old.astype(jnp.float32) + offset
        # The barrier makes XLA round the norm, so that the kernels make up for its rounding too.
        new = jax.lax.optimization_barrier((before / factors - offset).astype(old.dtype))
        after = new.astype(jnp.float32) + offset
        changed[name] = jnp.where(after == 0, old, new)
        factors = jnp.where(after == 0, 1, before / after)
    for name in SITES[site]:
        layer = getattr(block, name)
        changed[name] = Linear(_times(layer.kernel, factors[:, None]), layer.bias)
    return dataclasses.replace(block, **changed), factors


def _times(array: Array, factors: Array) -> Array:
    return (array * jnp.broadcast_to(factors, array.shape)).astype(array.dtype)
