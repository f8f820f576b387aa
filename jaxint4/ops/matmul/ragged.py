"""`ragged_matmul`: each run of rows times its own matrix of a stack."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxint4.core.arrays.lora import LoraArray, base_of, is_lora
from jaxint4.core.arrays.quantized import QuantizedArray, is_quantized
from jaxint4.core.platform import default_platform
from jaxint4.ops.choice import Choice
from jaxint4.ops.matmul import api, dispatch, primitive
from jaxint4.ops.matmul.adapted import dropped
from jaxint4.ops.matmul.groups import Grouped, edges_of, group_of_rows
from jaxint4.ops.matmul.product import Product, Weight


@functools.partial(jax.jit, static_argnames=("implementation", "transpose", "out_dtype"))
def ragged_matmul(
    x: Float[Array, "rows inputs"],
    weights: Weight | LoraArray,
    group_sizes: Int[Array, " groups"],
    *,
    implementation: str | None = None,
    transpose: bool = False,
    out_dtype: DTypeLike | None = None,
) -> Float[Array, "rows outputs"]:
    """As `lax.ragged_dot`, in one fused launch that reads only the matrices in use.

    The first `group_sizes[0]` rows are multiplied by the first matrix, the next `group_sizes[1]`
    by the second, and so on. Rows after the last group give zeros.

    Args:
        weights: [groups, in, out], dense, quantized or adapted.
        implementation, transpose, out_dtype: As in `matmul`.

    Example:
        >>> from jaxint4 import quantize
        >>> stack = quantize(jnp.array([[[15.0]], [[-30.0]]]))
        >>> ragged_matmul(jnp.ones((3, 1)), stack, jnp.array([1, 2])).ravel().tolist()
        [15.0, -30.0, -30.0]
    """
    api.check_implementation(implementation)
    weights = api.value_of(weights)
    product = _product(x, base_of(weights), group_sizes, transpose, out_dtype)
    edges = edges_of(group_sizes, len(x))
    result = _multiply(x, api.frozen(weights), edges, product, implementation)
    if not is_lora(weights):
        return result
    down, up = (weights.b, weights.a) if transpose else (weights.a, weights.b)
    (x, scale), narrow = dropped(x, weights), weights.compute_dtype
    to_inner = Product(transpose, jnp.dtype(jnp.float32))
    inner = scale * _multiply(x.astype(narrow), down.astype(narrow), edges, to_inner, None)
    to_result = Product(transpose, result.dtype)
    return result + _multiply(inner.astype(narrow), up.astype(narrow), edges, to_result, None)


def explain_ragged(x: Array, weights: Weight | LoraArray, *, transpose: bool = False) -> Choice:
    """As `explain`, for `ragged_matmul`."""
    stack = base_of(api.value_of(weights))
    sizes, edges = (jax.ShapeDtypeStruct((stack.shape[0] + n,), jnp.int32) for n in (0, 1))
    product, dtype = _product(x, stack, sizes, transpose, None), x.dtype
    if is_quantized(stack):
        (dtype, product), stack = api.kernel_types(x.dtype, stack, product), stack.stored
    operands: Any = jax.ShapeDtypeStruct(x.shape, dtype), (Grouped(stack, edges),)  # type: ignore[arg-type]
    return dispatch.choose(operands[0], operands[1], product, default_platform())


def stored_inputs(stack: QuantizedArray, x: Array, edges: Array) -> Array:
    """Brings each row to the stored basis of its own matrix."""
    return _by_rows(QuantizedArray.stored_inputs, stack, x, edges)


def _multiply(
    x: Array, stack: Weight, edges: Array, product: Product, implementation: str | None
) -> Array:
    if not is_quantized(stack):
        return primitive.bind(x, (Grouped(stack, edges),), product, implementation)
    stored, (dtype, inner) = Grouped(stack.stored, edges), api.kernel_types(x.dtype, stack, product)
    if product.transposed:
        result = primitive.bind(x, (stored,), inner, implementation)
        return _by_rows(QuantizedArray.original_rows, stack, result, edges).astype(
            product.out_dtype
        )
    x = stored_inputs(stack, x, edges).astype(dtype)
    return primitive.bind(x, (stored,), inner, implementation)


def _by_rows(change: Any, stack: QuantizedArray, x: Array, edges: Array) -> Array:
    """Each matrix has an order and smoothing of its own, if it has any."""
    if stack.order is None and stack.smoothing is None:
        return change(stack, x, -1)

    def one(row: Array, group: Array) -> Array:
        order, smoothing = jax.tree.map(lambda a: a[group], (stack.order, stack.smoothing))
        return change(dataclasses.replace(stack, order=order, smoothing=smoothing), row, -1)

    return jax.vmap(one)(x, group_of_rows(edges, len(x)))


def _product(
    x: Array, stack: Any, sizes: Any, transpose: bool, out_dtype: DTypeLike | None
) -> Product:
    product = api.checked_product(x, stack, transpose, out_dtype, None)
    if x.ndim != 2 or stack.ndim != 3 or not stack.shape[0] or sizes.shape != stack.shape[:1]:
        raise ValueError(
            "ragged_matmul takes x [rows, in], weights [groups, in, out] and group_sizes [groups]; "
            f"got {x.shape}, {stack.shape} and {sizes.shape}."
        )
    if not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(f"group_sizes must be integers, got {sizes.dtype}.")
    return product
