"""The derivatives of a flash attention kernel, which keeps no scores for the backward pass.

The gradient runs the kernel's own backward pass. Forward-mode and higher derivatives are those of
the XLA path, and so is the result on any platform but the kernel's.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxint4.ops.attention import xla
from jaxint4.ops.attention.config import Attention

# Takes q, k, v, segments, the forward pass's two results, and the tangents of q, k and v. A
# primitive, so that its transpose can be the backward pass; `custom_vjp` has no forward mode.
_tangent_p = Primitive("jaxint4_attention_tangent")
_KEPT = 6


@dataclasses.dataclass(frozen=True)
class Flash:
    """A kernel for one layer's attention. Segments of length 0 mean that rows are not packed.

    Attributes:
        platform: As `lax.platform_dependent` names it.
        forward: Takes the config, q, k, v and segments. Returns the result, shaped like q, and
            float32[batch, heads, time] with the logarithm of each query's softmax total.
        backward: Takes the same, then those totals, the result and its gradient. Returns the
            gradients of q, k and v.
    """

    config: Attention
    platform: str
    forward: Callable[..., tuple[Array, ...]]
    backward: Callable[..., tuple[Array, ...]]

    def __call__(self, q: Array, k: Array, v: Array, segments: Array) -> Array:
        return _forward(self, q, k, v, segments)[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _forward(kernel: Flash, *operands: Array) -> tuple[Array, Array]:
    batch, time, heads, _ = operands[0].shape

    def elsewhere(*operands: Array) -> tuple[Array, ...]:
        totals = jnp.zeros((batch, heads, time), jnp.float32)
        return _portable(kernel, operands[3])(*operands[:3]), totals

    fused = {kernel.platform: functools.partial(kernel.forward, kernel.config)}
    return lax.platform_dependent(*operands, **fused, default=elsewhere)


@_forward.defjvp
def _forward_jvp(kernel: Flash, operands: Any, tangents: Any) -> tuple[Any, Any]:
    mixed, log_totals = _forward(kernel, *operands)
    tangent = _tangent_p.bind(*operands, log_totals, mixed, *tangents[:3], kernel=kernel)
    return (mixed, log_totals), (tangent, jnp.zeros_like(log_totals))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _backward(kernel: Flash, *operands: Array) -> tuple[Array, ...]:
    fused = {kernel.platform: functools.partial(kernel.backward, kernel.config)}
    elsewhere = functools.partial(_portable_backward, kernel)
    return lax.platform_dependent(*operands, **fused, default=elsewhere)


@_backward.defjvp
def _backward_jvp(kernel: Flash, operands: Any, tangents: Any) -> tuple[Any, Any]:
    return jax.jvp(functools.partial(_portable_backward, kernel), operands, tangents)


def _portable(kernel: Flash, segments: Array) -> Callable[[Array, Array, Array], Array]:
    packed = segments if segments.size else None
    return lambda q, k, v: xla.attend(q, k, v, packed, kernel.config).reshape(q.shape)


def _portable_backward(kernel: Flash, *operands: Array) -> tuple[Array, ...]:
    return jax.vjp(_portable(kernel, operands[3]), *operands[:3])[1](operands[_KEPT])


def _portable_tangent(*operands: Array, kernel: Flash) -> Array:
    return jax.jvp(_portable(kernel, operands[3]), operands[:3], operands[_KEPT:])[1]


def _tangent_jvp(operands: Sequence[Array], tangents: Sequence[Any], kernel: Flash) -> Any:
    tangent = functools.partial(_portable_tangent, kernel=kernel)
    return jax.jvp(tangent, tuple(operands), tuple(map(ad.instantiate_zeros, tangents)))


def _tangent_transpose(gradient: Any, *operands: Any, kernel: Flash) -> list[Array | None]:
    pulled = _backward(kernel, *operands[:_KEPT], ad.instantiate_zeros(gradient))
    pairs = zip(pulled, operands[_KEPT:], strict=True)
    return [None] * _KEPT + [a if ad.is_undefined_primal(b) else None for a, b in pairs]


def _tangent_batch(operands: Sequence[Array], axes: Sequence[Any], kernel: Flash) -> Any:
    """The mapped axis becomes more rows."""
    pairs = list(zip(operands, axes, strict=True))
    size = next(a.shape[axis] for a, axis in pairs if axis is not None)
    mapped = (
        jnp.broadcast_to(a, (size, *a.shape)) if axis is None else jnp.moveaxis(a, axis, 0)
        for a, axis in pairs
    )
    tangent = _tangent_p.bind(*(lax.collapse(a, 0, 2) for a in mapped), kernel=kernel)
    return tangent.reshape(size, -1, *tangent.shape[1:]), 0


_tangent_p.def_impl(_portable_tangent)
_tangent_p.def_abstract_eval(lambda *operands, kernel: operands[_KEPT - 1])
ad.primitive_jvps[_tangent_p] = _tangent_jvp
ad.primitive_transposes[_tangent_p] = _tangent_transpose
batching.primitive_batchers[_tangent_p] = _tangent_batch
mlir.register_lowering(_tangent_p, mlir.lower_fun(_portable_tangent, multiple_results=False))
