"""The linear layer and the norm that stages are built from."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxint4.ops.matmul.api import matmul, matmuls
from jaxint4.ops.matmul.product import Weight
from jaxint4.ops.matmul.ragged import ragged_matmul

# For elementwise work: the backward pass keeps its 16-bit inputs, not its float32 intermediates.
recomputed = functools.partial(jax.checkpoint, prevent_cse=False)


@dataclasses.dataclass(frozen=True)
class Tapped:
    """Stands where a kernel stood, inside a trace. The product becomes `tap(inputs, outputs)`."""

    weight: Weight
    tap: Callable[[Any, Array], Array]


class Routed(NamedTuple):
    """The inputs of a stack of experts: a row for each choice of each token, sorted by expert.

    Attributes:
        sizes: Each expert's count of rows.
        experts, tokens, shares: Each row's expert, its token, and its weight in that token's sum.
    """

    rows: Array
    sizes: Array
    experts: Array
    tokens: Array
    shares: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Linear:
    """`x @ kernel + bias`, with the kernel [in, out], quantized or not."""

    kernel: Any
    bias: Array | None = None

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        return project(x, self)[0]

    def by_expert(self, x: Routed, bias_scale: Array | float = 1.0) -> Array:
        """For a kernel [experts, in, out]."""
        y = _tapped(self.kernel, x, lambda weight: ragged_matmul(x.rows, weight, x.sizes))
        return y if self.bias is None else y + (self.bias[x.experts] * bias_scale).astype(y.dtype)


def project_narrow(x: Float[Array, "*batch inputs"], weight: Any) -> Array:
    """For a layer with few outputs, such as a router: weight [out, in], and a float32 result."""
    return _tapped(weight, x, functools.partial(matmul, x, transpose=True, out_dtype=jnp.float32))


def _tapped(weight: Any, x: Any, multiply: Callable[[Any], Array]) -> Array:
    return (
        weight.tap(x, multiply(weight.weight)) if isinstance(weight, Tapped) else multiply(weight)
    )


def project(x: Float[Array, "*batch inputs"], *layers: Linear) -> list[Array]:
    """Applies several layers to one input, in one launch where their formats allow."""
    kernels = [layer.kernel for layer in layers]
    products = matmuls(x, [k.weight if isinstance(k, Tapped) else k for k in kernels])
    products = [
        k.tap(x, y) if isinstance(k, Tapped) else y for k, y in zip(kernels, products, strict=True)
    ]
    return [
        y if layer.bias is None else y + layer.bias.astype(y.dtype)
        for y, layer in zip(products, layers, strict=True)
    ]


@dataclasses.dataclass(frozen=True)
class Norm:
    """RMS normalization of the last axis, multiplied by `offset + weight`."""

    eps: float = 1e-6
    offset: float = 0.0

    def __call__(self, x: Array, weight: Array) -> Array:
        @recomputed
        def normalize(x: Array, weight: Array) -> Array:
            wide = x.astype(jnp.float32)
            wide *= lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
            return (wide * self.gain(weight)).astype(x.dtype)

        return normalize(x, weight)

    def gain(self, weight: Array) -> Array:
        return jnp.asarray(weight, jnp.float32) + self.offset


def soft_capped(logits: Array, cap: float | None) -> Array:
    return logits if cap is None else cap * jnp.tanh(logits / cap)


def soft_cap_gradient(gradient: Array, capped: Array, cap: float | None) -> Array:
    """Carries a gradient in the capped logits back to the plain ones."""
    return gradient if cap is None else gradient * (1 - (capped / cap) ** 2)
