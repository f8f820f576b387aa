"""Attention on a GPU: the fused kernel for a decoding step, and cuDNN's for whole rows."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxint4.ops import gpu_device, proof
from jaxint4.ops.attention import cudnn, xla
from jaxint4.ops.attention.cache import LayerCache, is_ring
from jaxint4.ops.attention.config import Attention
from jaxint4.ops.choice import Choice
from pallas_kernels.gpu import attention

attend = cudnn.attend


def choose(q: Array, seen: LayerCache | Array | None, config: Attention) -> Choice:
    if not isinstance(cache := seen, LayerCache):
        return cudnn.choose(q, cache, config)
    if q.shape[1] > 1:
        return Choice("xla", "the GPU's attention kernel is for decoding one token")
    if obstacle := _why_unsupported(q, cache, config):
        return Choice("xla", f"the GPU's attention kernel {obstacle}", fallback=True)
    if objection := _why_check_failed(q, cache, config):
        return Choice("xla", f"attention: {objection}", fallback=True)
    return Choice("gpu", "RoPE, the cache write and the softmax are fused")


def attend_cached(
    q: Array, k: Array, v: Array, positions: Array, cache: LayerCache, config: Attention
) -> tuple[Array, LayerCache]:
    angles = positions * config.rope.frequencies(config.head_dim)[None]
    mixed, keys, values = attention.attend(
        q.reshape(len(q), config.kv_heads, -1, config.head_dim),
        k[:, 0],
        v[:, 0],
        jnp.cos(angles),
        jnp.sin(angles),
        positions[:, 0],
        cache.keys,
        cache.values,
        scale=config.scale,
        window=config.window,
        is_ring=is_ring(cache, config),
        target=gpu_device.current_target(),
    )
    return mixed.reshape(len(q), 1, -1), LayerCache(keys, values)


def _why_unsupported(q: Array, cache: LayerCache, config: Attention) -> str | None:
    if not (target := gpu_device.current_target()).has_wgmma:
        return f"needs Hopper, and this is sm_{target.sm}"
    if q.dtype not in (jnp.bfloat16, jnp.float16):
        return f"takes bfloat16 and float16, not {q.dtype}"
    if config.head_dim not in attention.HEAD_DIMS:
        return f"takes heads of {attention.HEAD_DIMS} channels, not {config.head_dim}"
    if config.heads > attention.ROWS * config.kv_heads:
        return f"takes at most {attention.ROWS} query heads for each key head"
    if cache.keys.dtype != q.dtype:
        return f"reads a {q.dtype} cache, not {cache.keys.dtype}"
    return None


def _why_check_failed(q: Array, cache: LayerCache, config: Attention) -> str | None:
    wraps = is_ring(cache, config)
    slots = cache.slots if wraps else min(cache.slots, 4096)  # several steps for every block

    def trial() -> tuple[Any, Any]:
        token = (q.shape[0], 1, config.kv_heads, config.head_dim)
        shapes = q.shape, token, token, (q.shape[0], config.kv_heads, slots, config.head_dim)
        *new, old = (
            jax.random.normal(jax.random.key(i), shape, q.dtype) for i, shape in enumerate(shapes)
        )
        last = slots - 1 + wraps * (slots + 100)
        positions = np.linspace(last, 0, q.shape[0], dtype=np.int32)[:, None]
        fused, portable = (
            jax.jit(functools.partial(run, config=config))(*new, positions, LayerCache(old, -old))
            for run in (attend_cached, xla.attend_cached)
        )
        return fused, portable

    configuration = q.shape, q.dtype, slots, config
    return proof.objection(gpu_device.local_gpu(), configuration, trial, is_new=wraps)
