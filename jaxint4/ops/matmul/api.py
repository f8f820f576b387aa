"""One product for dense and quantized weights."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxint4.core.arrays.lora import LoraArray, base_of, is_lora
from jaxint4.core.arrays.quantized import QuantizedArray, over_stack
from jaxint4.core.formats.format import Activations
from jaxint4.core.platform import default_platform
from jaxint4.ops.choice import Choice
from jaxint4.ops.matmul import dispatch, primitive
from jaxint4.ops.matmul.activations import check_activations
from jaxint4.ops.matmul.adapted import add_updates
from jaxint4.ops.matmul.product import Product, Weight


@functools.partial(
    jax.jit, static_argnames=("implementation", "activations", "transpose", "out_dtype")
)
def matmul(
    x: Array,
    weight: Weight | LoraArray,
    *,
    implementation: str | None = None,
    activations: Activations | None = None,
    transpose: bool = False,
    out_dtype: DTypeLike | None = None,
) -> Array:
    """Returns `x @ weight` without making the weight dense. Sums are float32.

    Args:
        x: [..., in], in float32, bfloat16 or float16.
        weight: [in, out], dense, quantized or adapted. A stack broadcasts as in `jnp.matmul`.
        implementation: "xla", "cpu", "gpu" or "tpu": that one, or an error. By default, the best.
        activations: "int8" or "int4": round each run of 64 inputs of x to that grid first, for a
            quantized weight. By default, as the weight's format says. The gradient passes straight
            through, and adapters see x unrounded.
        transpose: Multiply by the weight's transpose, as a tied output head does.
        out_dtype: The type of the result; by default, that of x.

    Example:
        >>> from jaxint4 import Format, quantize
        >>> weight = quantize(jnp.array([[7.0], [-3.0]]), Format(symmetric=True))
        >>> matmul(jnp.array([1.0, 2.0]), weight).tolist()
        [1.0]
    """
    check_implementation(implementation)
    weight = value_of(weight)
    if is_lora(weight):
        options = {"implementation": implementation, "transpose": transpose, "out_dtype": out_dtype}
        base = matmul(x, frozen(weight), activations=activations, **options)
        return add_updates(x, [base], [weight], transpose)[0]
    product = checked_product(x, weight, transpose, out_dtype, activations)
    stack = weight.shape[:-2]

    def one_matrix(x: Array, weight: Weight) -> Array:
        result = _multiply(_rows(x), (weight,), product, implementation)
        return result.reshape(*x.shape[:-1], result.shape[1])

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


@functools.partial(jax.jit, static_argnames="activations")
def matmuls(
    x: Array, weights: Sequence[Weight], *, activations: Activations | None = None
) -> list[Array]:
    """Returns `x @ weight` for each weight, from one kernel launch where they share a format."""
    weights = [value_of(weight) for weight in weights]
    if any(map(is_lora, weights)):
        bases = matmuls(x, list(map(frozen, weights)), activations=activations)
        return add_updates(x, bases, weights)
    products = {checked_product(x, weight, False, None, activations) for weight in weights}
    kinds = {
        (w.format, w.layout, w.scales.dtype)
        if isinstance(w, QuantizedArray) and w.ndim == 2 and _can_share_launch(w)
        else None
        for w in weights
    }
    if len(kinds) != 1 or None in kinds or any(product.transposed for product in products):
        return [matmul(x, weight, activations=activations) for weight in weights]
    edges = np.cumsum([weight.shape[1] for weight in weights])[:-1]
    # Split before any reshape, so that XLA can cancel it against a kernel's concatenation.
    parts = jnp.split(_multiply(_rows(x), tuple(weights), products.pop(), None), edges, axis=1)
    return [part.reshape(*x.shape[:-1], part.shape[1]) for part in parts]


def explain(
    x: Array, weight: Weight, *, activations: Activations | None = None, transpose: bool = False
) -> Choice:
    """Returns the kernel that `matmul` would run on the default device, and why.

    Only shapes and types are read, so x may be a `jax.ShapeDtypeStruct`.
    """
    weight = base_of(value_of(weight))
    product = checked_product(x, weight, transpose, None, activations)
    stack_ndim = max(weight.ndim - 2, 0)
    # Each matrix of a stack multiplies its own slice of x.
    rows = math.prod(x.shape[: -2 - stack_ndim] + x.shape[-2:-1] if stack_ndim else x.shape[:-1])
    column = () if weight.ndim > 1 or isinstance(weight, QuantizedArray) else (1,)
    dtype = jax.dtypes.canonicalize_dtype(x.dtype)
    if isinstance(weight, QuantizedArray):
        dtype, product = kernel_types(dtype, weight, product)
        weight = weight.stored
    one = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape[stack_ndim:] + column, leaf.dtype), weight
    )
    if 0 in x.shape:
        return Choice("xla", "x is empty")
    flat = jax.ShapeDtypeStruct((rows, x.shape[-1]), dtype)
    return dispatch.choose(flat, (one,), product, default_platform())  # type: ignore[arg-type]


def check_implementation(implementation: str | None) -> None:
    if implementation not in (None, *dispatch.IMPLEMENTATIONS):
        raise ValueError(
            f"implementation must be one of {dispatch.IMPLEMENTATIONS}, got {implementation!r}."
        )


def _multiply(
    x: Array, weights: tuple[Weight, ...], product: Product, implementation: str | None
) -> Array:
    """The kernels see only the stored matrix. Rotation, smoothing and order are applied to x."""
    if not isinstance(first := weights[0], QuantizedArray):
        return primitive.bind(x, weights, product, implementation)
    stored = tuple(weight.stored for weight in weights)  # type: ignore[union-attr]
    dtype, inner = kernel_types(x.dtype, first, product)
    if product.transposed:
        result = primitive.bind(x, stored, inner, implementation)
        return first.original_rows(result, -1).astype(product.out_dtype)
    return primitive.bind(first.stored_inputs(x).astype(dtype), stored, inner, implementation)


def kernel_types(
    dtype: np.dtype, weight: QuantizedArray, product: Product
) -> tuple[np.dtype, Product]:
    """The type of x and the product that the kernel gets: a new basis could overflow float16."""
    if weight.format.rotation is None and weight.smoothing is None:
        return dtype, product
    if product.transposed:
        return dtype, dataclasses.replace(product, out_dtype=_no_float16(product.out_dtype))
    return _no_float16(dtype), product


def _no_float16(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if dtype == np.float16 else dtype


def _rows(x: Array) -> Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _can_share_launch(weight: QuantizedArray) -> bool:
    """Whether the weight can share a launch: it has no order, smoothing or sharding of its own."""
    return weight.order is None and weight.smoothing is None and not any(weight.split)


def frozen(weight: Any) -> Weight:
    return lax.stop_gradient(weight.base) if is_lora(weight) else weight


def value_of(weight: Any) -> Any:
    """Takes a weight out of its NNX variable, if it is in one."""
    return weight.get_value() if hasattr(weight, "get_value") else weight


def checked_product(
    x: Array,
    weight: Weight,
    transpose: bool,
    out_dtype: DTypeLike | None,
    activations: Activations | None,
) -> Product:
    """Checks the operands, and says which axis of the stored matrix is contracted."""
    if not (hasattr(weight, "shape") and hasattr(x, "shape")) or isinstance(x, QuantizedArray):
        raise TypeError(
            "matmul takes an array, then an array or a QuantizedArray; "
            f"got {type(x).__name__} and {type(weight).__name__}."
        )
    check_activations(activations)
    if activations and not isinstance(weight, QuantizedArray):
        raise ValueError(
            f"activations={activations!r} needs a quantized weight, but this one is dense. "
            "Quantize it, or leave activations out."
        )
    out_dtype = x.dtype if out_dtype is None else jnp.dtype(out_dtype)
    dtypes = {"x": x.dtype, "The result": out_dtype}
    if not isinstance(weight, QuantizedArray):
        dtypes["The weight"] = weight.dtype
    for name, dtype in dtypes.items():
        if not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize < 2:
            raise TypeError(f"{name} has type {dtype}; use float32, bfloat16 or float16.")
    transpose = transpose and weight.ndim > 1
    contracted = weight.shape[-1:] if transpose else weight.shape[-2:][:1]
    if not contracted or x.shape[-1:] != contracted:
        which = "the transpose of a weight" if transpose else "a weight"
        raise ValueError(
            f"Cannot multiply x of shape {x.shape} by {which} of shape {weight.shape}."
        )
    if isinstance(weight, QuantizedArray):
        weight.check_leaves()
        if len(weight.weight_shape) != min(weight.ndim, 2) or len(weight.in_axes) > 1:
            raise ValueError(
                f"matmul needs a matrix, but this weight of shape {weight.weight_shape} was "
                f"quantized along axes {weight.in_axes}. Reshape it before quantizing."
            )
        transpose ^= weight.in_axes == (1,)
        activations = activations or (None if transpose else weight.format.activations)
    return Product(transpose, jax.dtypes.canonicalize_dtype(out_dtype), activations)
