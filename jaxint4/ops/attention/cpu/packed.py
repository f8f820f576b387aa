"""Attention within whole rows or packed examples, and its gradient, as generated CPU kernels.

Pairs of tiles in which no token sees another are skipped, so a long row of short examples
costs what the examples would cost alone. The backward pass recomputes the scores. Forward-mode and
higher derivatives are those of the XLA path.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxint4.core.formats.packing import pad_axis
from jaxint4.ops.attention import xla
from jaxint4.ops.attention.config import Attention
from jaxint4.ops.attention.cpu.arithmetic import SLOTS
from jaxint4.ops.attention.cpu.launch import launch
from jaxint4.ops.attention.cpu.packed_loops import backward, forward

# Takes q, k, v, segments, the forward kernel's two results, and the tangents of q, k and v. A
# primitive, so that its transpose can be the backward kernel; `custom_vjp` has no forward mode.
_tangent_p = Primitive("jaxint4_attention_tangent")
_KEPT = 6


def attend(q: Array, k: Array, v: Array, segments: Array | None, config: Attention) -> Array:
    """Takes queries and keys after RoPE."""
    batch, time = q.shape[:2]
    segments = jnp.zeros((1, time), jnp.int32) if segments is None else segments
    segments = jnp.broadcast_to(segments, (batch, time)) if len(segments) == 1 else segments
    # The machine code trusts these sizes.
    heads = config.heads, config.kv_heads, config.kv_heads
    wanted = [*((batch, time, count, config.head_dim) for count in heads), (batch, time)]
    if (found := [a.shape for a in (q, k, v, segments)]) != wanted:
        raise ValueError(f"Attention needs q, k, v and segments to be {wanted}, got {found}.")
    wide = (pad_axis(a.astype(jnp.float32), 1, SLOTS) for a in (q, k, v))
    mixed, _ = _forward(config, *wide, pad_axis(segments.astype(jnp.int32), 1, SLOTS))
    return mixed[:, :time].reshape(batch, time, -1).astype(v.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _forward(config: Attention, *operands: Array) -> tuple[Array, Array]:
    """Returns the result, and log2 of each query's softmax total."""
    batch, time, heads, _ = shape = operands[0].shape
    totals = batch, heads, time

    def on_cpu(*operands: Array) -> tuple[Array, ...]:
        return _run(forward, config, batch * heads * time // SLOTS, [shape, totals], operands)

    def elsewhere(*operands: Array) -> tuple[Array, ...]:
        return _portable(config, operands[3])(*operands[:3]), jnp.zeros(totals, jnp.float32)

    return lax.platform_dependent(*operands, cpu=on_cpu, default=elsewhere)


@_forward.defjvp
def _forward_jvp(config: Attention, operands: Any, tangents: Any) -> tuple[Any, Any]:
    mixed, log_totals = _forward(config, *operands)
    tangent = _tangent_p.bind(*operands, log_totals, mixed, *tangents[:3], config=config)
    return (mixed, log_totals), (tangent, jnp.zeros_like(log_totals))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _backward(config: Attention, *operands: Array) -> tuple[Array, ...]:
    """Takes what `_tangent_p` keeps, and the result's gradient."""
    batch, time, heads, dim = shape = operands[0].shape

    def on_cpu(*operands: Array) -> tuple[Array, ...]:
        # Each query head has its own sums, so the result does not depend on the threads.
        sums = (batch, config.kv_heads, heads // config.kv_heads, 2, time, dim)
        queries, others = _run(backward, config, batch * heads, [shape, sums], operands)
        keys, values = (
            functools.reduce(jnp.add, (others[:, :, head, part] for head in range(sums[2])))
            for part in range(2)
        )
        return queries, keys.swapaxes(1, 2), values.swapaxes(1, 2)

    elsewhere = functools.partial(_portable_backward, config)
    return lax.platform_dependent(*operands, cpu=on_cpu, default=elsewhere)


@_backward.defjvp
def _backward_jvp(config: Attention, operands: Any, tangents: Any) -> tuple[Any, Any]:
    return jax.jvp(functools.partial(_portable_backward, config), operands, tangents)


def _run(loop: Any, config: Attention, tasks: int, shapes: Any, operands: Any) -> tuple[Array, ...]:
    results = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    sizes = {"rows": operands[0].shape[1], "tasks": tasks}
    return tuple(launch(loop, (config,), operands, results, sizes, vmap_method="sequential"))


def _portable(config: Attention, segments: Array) -> Callable[[Array, Array, Array], Array]:
    return lambda q, k, v: xla.attend(q, k, v, segments, config).reshape(q.shape)


def _portable_backward(config: Attention, *operands: Array) -> tuple[Array, ...]:
    return jax.vjp(_portable(config, operands[3]), *operands[:3])[1](operands[_KEPT])


def _portable_tangent(*operands: Array, config: Attention) -> Array:
    return jax.jvp(_portable(config, operands[3]), operands[:3], operands[_KEPT:])[1]


def _tangent_jvp(operands: Sequence[Array], tangents: Sequence[Any], config: Attention) -> Any:
    tangent = functools.partial(_portable_tangent, config=config)
    return jax.jvp(tangent, tuple(operands), tuple(map(ad.instantiate_zeros, tangents)))


def _tangent_transpose(gradient: Any, *operands: Any, config: Attention) -> list[Array | None]:
    pulled = _backward(config, *operands[:_KEPT], ad.instantiate_zeros(gradient))
    pairs = zip(pulled, operands[_KEPT:], strict=True)
    return [None] * _KEPT + [a if ad.is_undefined_primal(b) else None for a, b in pairs]


def _tangent_batch(operands: Sequence[Array], axes: Sequence[Any], config: Attention) -> Any:
    """The mapped axis becomes more rows."""
    pairs = list(zip(operands, axes, strict=True))
    size = next(a.shape[axis] for a, axis in pairs if axis is not None)
    mapped = (
        jnp.broadcast_to(a, (size, *a.shape)) if axis is None else jnp.moveaxis(a, axis, 0)
        for a, axis in pairs
    )
    tangent = _tangent_p.bind(*(lax.collapse(a, 0, 2) for a in mapped), config=config)
    return tangent.reshape(size, -1, *tangent.shape[1:]), 0


_tangent_p.def_impl(_portable_tangent)
_tangent_p.def_abstract_eval(lambda *operands, config: operands[_KEPT - 1])
ad.primitive_jvps[_tangent_p] = _tangent_jvp
ad.primitive_transposes[_tangent_p] = _tangent_transpose
batching.primitive_batchers[_tangent_p] = _tangent_batch
mlir.register_lowering(_tangent_p, mlir.lower_fun(_portable_tangent, multiple_results=False))
