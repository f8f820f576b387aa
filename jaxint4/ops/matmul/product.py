"""What a kernel is asked to compute."""

import dataclasses
from typing import Any

import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxint4.core.arrays.quantized import QuantizedArray
from jaxint4.core.formats.format import Activations
from jaxint4.ops.matmul.activations import round_activations, with_byte_levels

Weight = Array | QuantizedArray


@dataclasses.dataclass(frozen=True)
class Product:
    """x[rows, contracted] times one or more matrices, with the results side by side.

    A quantized weight is its matrix [inputs, outputs], whatever its `in_axes`. Several weights
    must be untransposed, quantized, and differ only in their outputs.

    Attributes:
        transposed: Contract the matrix's second axis, as the gradient in x does.
        out_dtype: The type of the result. Sums are float32 whatever it is.
        activations: The grid that x is rounded to first, if any. The weights are then quantized.
    """

    transposed: bool
    out_dtype: np.dtype
    activations: Activations | None = None

    def columns(self, weight: Weight) -> int:
        return matrix_shape(weight)[0 if self.transposed else 1]

    def unrounded(self) -> "Product":
        return dataclasses.replace(self, activations=None)


def in_floats(
    x: Array, weights: tuple[Any, ...], product: Product, dtype: DTypeLike = np.float32
) -> tuple[Array, tuple[Weight, ...], Product]:
    """Restates a product that rounds its activations as one of floats, already rounded."""
    if product.activations is None:
        return x, weights, product
    rounded = round_activations(x, product.activations).astype(dtype)
    return rounded, tuple(map(with_byte_levels, weights)), product.unrounded()


def matrix_shape(weight: Weight) -> tuple[int, ...]:
    if isinstance(weight, QuantizedArray):
        return weight.inputs, weight.outputs
    return weight.shape[-2:]
