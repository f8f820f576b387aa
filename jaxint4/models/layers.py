"""The linear layer and the norm that stages are built from."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxint4.ops.matmul.api import matmuls
from jaxint4.ops.matmul.product import Weight

# For elementwise work: the backward pass keeps its 16-bit inputs, not its float32 intermediates.
recomputed = functools.partial(jax.checkpoint, prevent_cse=False)


@dataclasses.dataclass(frozen=True)
class Tapped:
    """Stands where a kernel stood, inside a trace. The product becomes `tap(inputs, outputs)`."""

    weight: Weight
    tap: Callable[[Array, Array], Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Linear:
    """`x @ kernel + bias`, with the kernel [in, out], quantized or not."""

    kernel: Any
    bias: Array | None = None

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        return project(x, self)[0]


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
