"""The arithmetic that the NNX and linen layers share."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxint4.core.arrays.lora import LoraArray, is_lora
from jaxint4.core.arrays.quantized import QuantizedArray
from jaxint4.ops.matmul.api import matmul


def affine(
    inputs: Array,
    kernel: QuantizedArray | LoraArray,
    bias: Array | None,
    promote: Callable[[tuple[Any, ...]], Sequence[Any]],
    out_dtype: DTypeLike | None = None,
) -> Array:
    """Returns `inputs @ kernel + bias` in the types that the float layer would use."""
    if kernel.ndim != 2:
        raise ValueError(
            f"Int4Dense needs one matrix, but its kernel has shape {kernel.shape}. "
            "Call a stack of layers under scan or vmap."
        )
    # Promotion reads only the kernel's type.
    inputs, _, bias = promote((inputs, jnp.zeros((0, 0), kernel.dtype), bias))
    kernel = kernel if is_lora(kernel) else lax.stop_gradient(kernel)
    outputs = matmul(inputs, kernel, out_dtype=out_dtype)
    return outputs if bias is None else outputs + jnp.expand_dims(bias, range(outputs.ndim - 1))


def refuse_dot_general(*functions: Any) -> None:
    if any(function not in (None, lax.dot_general) for function in functions):
        raise ValueError("Int4Dense multiplies with its own kernels, so it takes no dot_general.")
