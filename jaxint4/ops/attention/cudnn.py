"""Attention within whole rows or packed examples on a GPU, through cuDNN's flash attention."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxint4.core.formats.packing import pad_axis
from jaxint4.ops import gpu_device, proof
from jaxint4.ops.attention import xla
from jaxint4.ops.attention.config import Attention
from jaxint4.ops.attention.flash import Flash
from jaxint4.ops.choice import Choice

_LONGEST_PACKED_ROW = 16384  # cuDNN takes segments as a mask, which is 0.5 GB at this length
_TIME_MULTIPLE = 8  # each row of the mask must start at a multiple of 16 bytes


def choose(q: Array, segments: Array | None, config: Attention) -> Choice:
    if gpu_device.local_gpu() is None:
        return Choice("xla", "cuDNN can be compiled only where the GPU is")
    is_packed = segments is not None
    if obstacle := _why_unsupported(q, is_packed, config):
        return Choice("xla", f"the GPU's flash attention {obstacle}", fallback=True)
    if objection := _why_check_failed(q.dtype, is_packed, config):
        return Choice("xla", f"flash attention: {objection}", fallback=True)
    return Choice("gpu", "cuDNN's flash attention")


def attend(q: Array, k: Array, v: Array, segments: Array | None, config: Attention) -> Array:
    """Takes queries and keys after RoPE."""
    batch, time = q.shape[:2]
    segments = jnp.zeros((1, 0), jnp.int32) if segments is None else segments
    segments = jnp.broadcast_to(segments, (batch, segments.shape[1]))
    padded = (pad_axis(a, 1, _TIME_MULTIPLE) for a in (q, k, v, segments))
    return Flash(config, "cuda", _forward, _backward)(*padded)[:, :time].reshape(batch, time, -1)


def _with_pullback(config: Attention, q: Array, k: Array, v: Array, segments: Array) -> Any:
    window = config.window if config.window and config.window < q.shape[1] else None
    attention = functools.partial(
        jax.nn.dot_product_attention,
        mask=(segments[:, :, None] == segments[:, None])[:, None] if segments.size else None,
        scale=config.scale,
        is_causal=True,
        local_window_size=(window - 1, 0) if window else None,
        implementation="cudnn",
    )
    return jax.vjp(attention, q, k, v)


def _forward(config: Attention, *operands: Array) -> tuple[Array, Array]:
    mixed, pullback = _with_pullback(config, *operands)
    [totals] = (leaf for leaf in jax.tree.leaves(pullback) if leaf.dtype == jnp.float32)
    return mixed, totals


def _backward(config: Attention, *operands: Array) -> tuple[Array, ...]:
    """JAX gives cuDNN's backward pass only as a pullback, so the kept results are put into one.

    Its own forward pass is then unused, and never runs.
    """
    *inputs, totals, mixed, gradient = operands

    def kept(leaf: Array) -> Array:
        if leaf.dtype == jnp.float32:
            return totals
        return mixed if leaf is again else leaf

    again, pullback = _with_pullback(config, *inputs)
    return jax.tree.map(kept, pullback)(gradient)


def _why_unsupported(q: Array, is_packed: bool, config: Attention) -> str | None:
    widest = 256 if (sm := gpu_device.current_target().sm) >= 90 else 128
    if sm < 80:
        return f"needs Ampere or newer, and this is sm_{sm}"
    if q.dtype not in (jnp.bfloat16, jnp.float16):
        return f"takes bfloat16 and float16, not {q.dtype}"
    if config.head_dim % 8 or config.head_dim > widest:
        return f"takes heads of up to {widest} channels in multiples of 8, not {config.head_dim}"
    if is_packed and q.shape[1] > _LONGEST_PACKED_ROW:
        return f"takes packed rows of up to {_LONGEST_PACKED_ROW} tokens, not {q.shape[1]}"
    return None


def _why_check_failed(dtype: np.dtype, is_packed: bool, config: Attention) -> str | None:
    time = 200 + min(config.window or 0, 1024)
    segments = np.int32(np.arange(time) >= 50)[None] if is_packed else None

    def with_gradients(fn: Any, q: Array, k: Array, v: Array) -> list[Array]:
        mixed, pullback = jax.vjp(functools.partial(fn, segments=segments, config=config), q, k, v)
        # By whole arrays, since the first query's gradient is zero but for rounding.
        return [x.ravel() for x in (mixed, *pullback(q.reshape(mixed.shape)))]

    def trial() -> tuple[Any, Any]:
        operands = [
            jax.random.normal(jax.random.key(seed), (1, time, heads, config.head_dim), dtype)
            for seed, heads in enumerate((config.heads, config.kv_heads, config.kv_heads))
        ]
        run = jax.jit(with_gradients, static_argnums=0)
        return run(attend, *operands), run(xla.attend, *operands)

    return proof.objection(gpu_device.local_gpu(), (dtype, is_packed, config), trial, is_new=True)
