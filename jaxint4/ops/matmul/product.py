"""What a kernel is asked to compute."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxint4.core.arrays.quantized import QuantizedArray, is_quantized
from jaxint4.core.formats.format import Activations
from jaxint4.ops.matmul.activations import round_activations, with_byte_levels
from jaxint4.ops.matmul.groups import Grouped, mean_rows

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

    def columns(self, weight: Weight | Grouped) -> int:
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
    weights = jax.tree.map(
        lambda w: with_byte_levels(w) if is_quantized(w) else w, weights, is_leaf=is_quantized
    )
    return rounded, weights, product.unrounded()


def as_one_matrix(x: Array, weights: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """For choosing a kernel: a grouped product's mean group and one matrix, as outlines."""
    if not isinstance(weight := weights[0], Grouped):
        return x, weights
    rows = mean_rows(x.shape[0], weight.edges)
    return jax.ShapeDtypeStruct((rows, x.shape[1]), x.dtype), (weight.outline(),)


def quantized_matrices(weights: tuple[Any, ...]) -> tuple[QuantizedArray, ...]:
    """The weights if they are quantized, with a stack's outline of one matrix in its place."""
    matrices = (w.outline() if isinstance(w, Grouped) else w for w in weights)
    return tuple(filter(is_quantized, matrices))


def matrix_shape(weight: Weight | Grouped) -> tuple[int, ...]:
    weight = weight.stack if isinstance(weight, Grouped) else weight
    if isinstance(weight, QuantizedArray):
        return weight.inputs, weight.outputs
    return weight.shape[-2:]
