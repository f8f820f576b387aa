"""The portable product: plain XLA operations, with at most one layer dense at a time."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxint4.core.arrays.quantized import QuantizedArray
from jaxint4.core.formats import packing
from jaxint4.ops.matmul import groups
from jaxint4.ops.matmul.groups import Blocks, Grouped
from jaxint4.ops.matmul.narrow import narrow_dot
from jaxint4.ops.matmul.product import Product, Weight

_THIN = 128  # a dense matrix with a side this short, such as an adapter's factor


def multiply(x: Array, weights: tuple[Weight, ...], product: Product, *, by_panel: bool) -> Array:
    """Dequantizes and multiplies: `by_panel` keeps the dense part in a CPU's cache."""

    def one(weight: Weight) -> Array:
        if isinstance(weight, Grouped):
            return _grouped(x, weight, product, by_panel)
        if not isinstance(weight, QuantizedArray):
            return dot(x, weight, product.transposed)
        return (_by_panel if by_panel else _whole)(x, weight, product.transposed)

    return jnp.concatenate([one(weight).astype(product.out_dtype) for weight in weights], axis=1)


def dot(x: Array, matrix: Array, transposed: bool) -> Array:
    """x @ matrix or x @ matrix.T, summed in at least float32."""
    dtype = jnp.promote_types(x.dtype, matrix.dtype)
    return lax.dot_general(
        x.astype(dtype),
        matrix.astype(dtype),
        (((x.ndim - 1,), (int(transposed),)), ((), ())),
        preferred_element_type=jnp.promote_types(dtype, jnp.float32),
    )


def _grouped(x: Array, weight: Grouped, product: Product, by_panel: bool) -> Array:
    if isinstance(weight.stack, QuantizedArray) or min(weight.stack.shape[1:]) > _THIN:
        return groups.in_turn(lambda x, w: multiply(x, (w,), product, by_panel=by_panel), x, weight)

    def all_at_once(tiles: Array, blocks: Blocks) -> Array:
        matrices = weight.matrix(blocks.owners)
        matrices = matrices.mT if product.transposed else matrices
        return narrow_dot(tiles, matrices, jnp.result_type(x, matrices), product.out_dtype)

    # A copy of a thin matrix costs less than padding does, so its blocks are smaller.
    size = groups.block_size(-(-len(x) // 4), weight.edges)
    return groups.by_blocks(all_at_once, x, weight.edges, size)


def _whole(x: Array, weight: QuantizedArray, transposed: bool) -> Array:
    # Without this tie to x, XLA may dequantize every layer before the first product.
    x, weight = lax.optimization_barrier((x, weight))
    # float16 would flush small weights to zero.
    dtype = jnp.bfloat16 if x.dtype == jnp.bfloat16 else jnp.float32
    matrix = packing.from_panels(weight.decode().astype(dtype))[:, : weight.outputs]
    return dot(x, matrix, transposed)


def _by_panel(x: Array, weight: QuantizedArray, transposed: bool) -> Array:
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    weight = weight.with_layout("panels") if weight.layout == "lanes" else weight

    def dense(panel: QuantizedArray) -> Array:
        return jax.tree.map(lambda leaf: leaf[None], panel).decode()[0]

    if not transposed:
        panels = lax.map(lambda panel: dot(x, dense(panel), False), weight)
        return packing.from_panels(panels)[:, : weight.outputs]

    def add_panel(total: Array, step: tuple[Array, QuantizedArray]) -> tuple[Array, None]:
        return total + dot(step[0], dense(step[1]), True), None

    start = jnp.zeros_like(x, shape=(len(x), weight.inputs))
    return lax.scan(add_panel, start, (packing.to_panels(x), weight))[0]
