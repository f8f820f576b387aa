"""One decoding step of attention through the fused GPU kernel."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxint4.core.slow import warn_once
from jaxint4.models.cache import LayerCache
from jaxint4.models.config import Attention
from jaxint4.ops import proof
from jaxint4.ops.gpu import device
from pallas_kernels.gpu import attention


def is_available(
    q: Array, cache: LayerCache, config: Attention, portable: Callable[..., Any]
) -> bool:
    """Whether the kernel serves this step. `portable` is what it must agree with."""
    batch, time = q.shape[:2]
    if (
        time > 1
        or not device.current_target().has_wgmma
        or q.dtype not in (jnp.bfloat16, jnp.float16)
        or config.head_dim not in attention.HEAD_DIMS
        or config.heads > attention.ROWS * config.kv_heads
    ):
        return False
    if cache.keys.dtype != q.dtype:
        warn_once(f"the GPU's attention kernel reads a {q.dtype} cache, not {cache.keys.dtype}")
        return False

    def trial() -> tuple[Any, Any]:
        token = (batch, 1, config.kv_heads, config.head_dim)
        shapes = q.shape, token, token, (batch, config.kv_heads, slots, config.head_dim)
        a, b, c, old = (
            jax.random.normal(jax.random.key(i), shape, q.dtype) for i, shape in enumerate(shapes)
        )
        positions = np.linspace(slots - 1, 0, batch, dtype=np.int32)[:, None]
        fused = jax.jit(functools.partial(attend, config=config))(a, b, c, positions, old, -old)
        return fused, jax.jit(portable)(a, b, c, positions, LayerCache(old, -old))

    slots = min(cache.slots, 4096)  # enough for every block to take several steps
    objection = proof.objection(device.local_gpu(), (q.shape, q.dtype, slots, config), trial)
    if objection:
        warn_once(f"attention: {objection}")
    return objection is None


def attend(
    q: Array, k: Array, v: Array, positions: Array, keys: Array, values: Array, config: Attention
) -> tuple[Array, Array, Array]:
    """Takes what `attention.attend_cached` does, and returns its result and the two caches."""
    angles = positions * config.rope.frequencies(config.head_dim)[None]
    mixed, keys, values = attention.attend(
        q.reshape(len(q), config.kv_heads, -1, config.head_dim),
        k[:, 0],
        v[:, 0],
        jnp.cos(angles),
        jnp.sin(angles),
        positions[:, 0],
        keys,
        values,
        scale=config.scale,
        window=config.window,
        target=device.current_target(),
    )
    return mixed.reshape(len(q), 1, -1), keys, values
