"""One product for dense and quantized weights."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxint4.core.array import QuantizedArray, over_stack
from jaxint4.core.packing import default_platform
from jaxint4.ops import dispatch, primitive
from jaxint4.ops.product import Choice, Product, Weight


@functools.partial(jax.jit, static_argnames=("implementation", "transpose", "out_dtype"))
def matmul(
    x: Array,
    weight: Weight,
    *,
    implementation: str | None = None,
    transpose: bool = False,
    out_dtype: DTypeLike | None = None,
) -> Array:
    """Returns `x @ weight` without making the weight dense. Sums are float32.

    Args:
        x: [..., in], in float32, bfloat16 or float16.
        weight: [in, out], quantized or not. A stack broadcasts as in `jnp.matmul`.
        implementation: "xla", "cpu" or "gpu": that kernel, or an error. By default, the best.
        transpose: Multiply by the weight's transpose, as a tied output head does.
        out_dtype: The type of the result; by default, that of x.

    Example:
        >>> from jaxint4 import Format, quantize
        >>> weight = quantize(jnp.array([[7.0], [-3.0]]), Format(symmetric=True))
        >>> matmul(jnp.array([1.0, 2.0]), weight).tolist()
        [1.0]
    """
    if implementation not in (None, *dispatch.IMPLEMENTATIONS):
        raise ValueError(
            f"implementation must be one of {dispatch.IMPLEMENTATIONS}, got {implementation!r}."
        )
    product = _product(x, weight, transpose, out_dtype)
    stack = weight.shape[:-2]

    def one_matrix(x: Array, weight: Weight) -> Array:
        return _multiply(x, (weight,), product, implementation)

    if weight.ndim == 1:
        column = weight if isinstance(weight, QuantizedArray) else weight[:, None]
        return one_matrix(x, column)[..., 0]
    if not stack or x.ndim == 1:
        return over_stack(functools.partial(one_matrix, x), len(stack))(weight)
    batch = jnp.broadcast_shapes(x.shape[:-2], stack)
    extra = len(batch) - len(stack)  # leading axes of x alone, which become more rows
    x = jnp.broadcast_to(x, batch + x.shape[-2:])
    weight = jax.tree.map(
        lambda leaf: jnp.broadcast_to(leaf, batch[extra:] + leaf.shape[len(stack) :]), weight
    )
    by_stack = over_stack(one_matrix, len(stack))
    return over_stack(lambda x: by_stack(x, weight), extra)(x)


def matmuls(x: Array, weights: Sequence[Weight]) -> list[Array]:
    """Returns `x @ weight` for each weight, from one kernel launch where they share a format."""
    products = {_product(x, weight, False, None) for weight in weights}
    kinds = {
        (w.format, w.layout, w.scales.dtype)
        if isinstance(w, QuantizedArray) and w.ndim == 2
        else None
        for w in weights
    }
    if len(kinds) != 1 or None in kinds or any(product.transposed for product in products):
        return [matmul(x, weight) for weight in weights]
    edges = np.cumsum([weight.shape[1] for weight in weights])[:-1]
    return jnp.split(_multiply(x, tuple(weights), products.pop(), None), edges, axis=-1)


def explain(x: Array, weight: Weight, *, transpose: bool = False) -> Choice:
    """Returns the kernel that `matmul` would run on the default device, and why.

    Only shapes and types are read, so x may be a `jax.ShapeDtypeStruct`.
    """
    product = _product(x, weight, transpose, None)
    stack_ndim = max(weight.ndim - 2, 0)
    rows = math.prod(x.shape[:-1]) // (
        math.prod(x.shape[-2 - stack_ndim : -2]) if stack_ndim else 1
    )
    one = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[stack_ndim:], a.dtype), weight)
    flat = jax.ShapeDtypeStruct((rows, x.shape[-1]), jax.dtypes.canonicalize_dtype(x.dtype))
    return dispatch.choose(flat, (one,), product, default_platform())  # type: ignore[arg-type]


def _multiply(
    x: Array, weights: tuple[Weight, ...], product: Product, implementation: str | None
) -> Array:
    shape = (*x.shape[:-1], sum(map(product.columns, weights)))
    if x.size == 0:
        return jnp.zeros(shape, product.out_dtype)
    return primitive.bind(x.reshape(-1, x.shape[-1]), weights, product, implementation).reshape(
        shape
    )


def _product(x: Array, weight: Weight, transpose: bool, out_dtype: DTypeLike | None) -> Product:
    """Checks the operands, and says which axis of the stored matrix is contracted."""
    if not (hasattr(weight, "shape") and hasattr(x, "shape")) or isinstance(x, QuantizedArray):
        raise TypeError(
            "matmul takes an array, then an array or a QuantizedArray; "
            f"got {type(x).__name__} and {type(weight).__name__}."
        )
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"x has type {x.dtype}; cast it to float32, bfloat16 or float16.")
    transpose = transpose and weight.ndim > 1
    contracted = weight.shape[-1:] if transpose else weight.shape[-2:][:1]
    if not contracted or x.shape[-1:] != contracted:
        which = "the transpose of a weight" if transpose else "a weight"
        raise ValueError(
            f"Cannot multiply x of shape {x.shape} by {which} of shape {weight.shape}."
        )
    if isinstance(weight, QuantizedArray):
        if len(weight.weight_shape) > 2 or len(weight.in_axes) > 1:
            raise ValueError(
                f"matmul needs a matrix, but this weight of shape {weight.weight_shape} was "
                f"quantized along axes {weight.in_axes}. Reshape it before quantizing."
            )
        transpose ^= weight.in_axes == (1,)
    return Product(transpose, jax.dtypes.canonicalize_dtype(out_dtype or x.dtype))
