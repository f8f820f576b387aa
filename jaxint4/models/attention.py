"""Causal grouped-query attention, over whole sequences and over a cache, by the best kernel.

Both functions take queries, keys and values as the projections leave them, [batch, time, heads,
head_dim], and apply the rotary embedding themselves.
"""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jaxint4.core.packing import default_platform
from jaxint4.models import xla_attention
from jaxint4.models.cache import LayerCache
from jaxint4.models.config import Attention


def attend_cached(
    q: Array, k: Array, v: Array, positions: Array, cache: LayerCache, config: Attention
) -> tuple[Array, LayerCache]:
    """Writes the new tokens to the cache, and attends to every slot up to each one's position.

    Args:
        positions: int32[batch, time]. Tokens past the last slot are not written.

    Returns:
        [batch, time, heads * head_dim], and the cache. The cost follows the largest position.
    """
    portable = functools.partial(xla_attention.attend_cached, config=config)
    operands = q, k, v, positions, cache
    # LLVM and Pallas each add to start-up, and are of no use on other platforms.
    if default_platform() == "cpu":
        from jaxint4.models import cpu_attention

        if cpu_attention.is_available(q.dtype):
            on_cpu = functools.partial(cpu_attention.attend, config=config)
            return lax.platform_dependent(*operands, cpu=on_cpu, default=portable)
    elif default_platform() == "gpu":
        from jaxint4.models import gpu_attention

        def on_gpu(
            q: Array, k: Array, v: Array, at: Array, held: LayerCache
        ) -> tuple[Array, LayerCache]:
            mixed, keys, values = gpu_attention.attend(q, k, v, at, held.keys, held.values, config)
            return mixed, LayerCache(keys, values)

        if gpu_attention.is_available(q, cache, config, portable):
            return lax.platform_dependent(*operands, cuda=on_gpu, default=portable)
    return portable(*operands)


def attend(
    q: Array, k: Array, v: Array, positions: Array, segments: Array | None, config: Attention
) -> Array:
    """Attends within each row, and within each of its `segments`, in memory linear in time."""
    q, k = config.rope(q, positions), config.rope(k, positions)
    if default_platform() == "cpu":
        from jaxint4.models.cpu_attention import is_available, packed

        if is_available(q.dtype):
            segments = jnp.zeros(q.shape[:2], jnp.int32) if segments is None else segments
            return packed.attend(q, k, v, segments, config)
    return xla_attention.attend(q, k, v, segments, config)
