"""What a kernel is asked to compute, and what it answers."""

import dataclasses

import numpy as np
from jax import Array

from jaxint4.core.array import QuantizedArray

Weight = Array | QuantizedArray


@dataclasses.dataclass(frozen=True)
class Product:
    """x[rows, contracted] times one or more matrices, with the results side by side.

    A quantized weight is its matrix [inputs, outputs], whatever its `in_axes`. Several weights
    come only untransposed, all quantized, and alike but for their outputs.

    Attributes:
        transposed: Contract the matrix's second axis, as the gradient in x does.
        out_dtype: The type of the result. Sums are float32 whatever it is.
    """

    transposed: bool
    out_dtype: np.dtype

    def columns(self, weight: Weight) -> int:
        return matrix_shape(weight)[0 if self.transposed else 1]


@dataclasses.dataclass(frozen=True)
class Choice:
    """The kernel that runs a product, and why.

    Attributes:
        implementation: "xla", "cpu", "gpu" or "tpu".
        reason: What the kernel does here, or what kept the fused one from running.
        fallback: Whether this is slower than the backend's fused kernel would be.
    """

    implementation: str
    reason: str
    fallback: bool = False

    def __str__(self) -> str:
        return f"{self.implementation}: {self.reason}"


def matrix_shape(weight: Weight) -> tuple[int, ...]:
    if isinstance(weight, QuantizedArray):
        return weight.inputs, weight.outputs
    return weight.shape[-2:]
