"""A matmul of 16-bit operands with float32 sums, whose derivatives are computed the same way.

JAX's own gradient of a bfloat16 product would round the factors' gradients to 16 bits, and widen
and transpose the activations. A `custom_vjp` would rule out `jvp`, so this is a primitive.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import DTypeLike

from jaxint4.core import _compat

dot_p = Primitive("jaxint4_narrow_dot")


def narrow_dot(left: Array, right: Array, compute: np.dtype, out_dtype: DTypeLike) -> Array:
    """Rounds [*stack, m, k] and [*stack, k, n] to `compute`, and multiplies with float32 sums."""
    operands = _compat.varying_with(left, [right]), _compat.varying_with(right, [left])
    return dot_p.bind(*operands, compute=compute, out_dtype=np.dtype(out_dtype))


@dot_p.def_impl
def _multiply(left: Array, right: Array, *, compute: np.dtype, out_dtype: np.dtype) -> Array:
    operands = left.astype(compute), right.astype(compute)
    return jnp.matmul(*operands, preferred_element_type=jnp.float32).astype(out_dtype)


@dot_p.def_abstract_eval
def _result_type(left: Any, right: Any, **params: Any) -> Any:
    return jax.make_jaxpr(functools.partial(_multiply, **params))(left, right).out_avals[0]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Array, Array]:
    # Rounded here, so that the backward pass keeps the narrow copies.
    left, right = (operand.astype(params["compute"]) for operand in primals)
    pairs = (tangents[0], right), (left, tangents[1])
    terms = [narrow_dot(*pair, **params) for pair in pairs if ad.Zero not in map(type, pair)]
    return narrow_dot(left, right, **params), functools.reduce(jnp.add, terms)


def _transpose(cotangent: Any, left: Any, right: Any, *, compute: np.dtype, **_: Any) -> list[Any]:
    cotangent = ad.instantiate_zeros(cotangent).astype(compute)
    if ad.is_undefined_primal(left):
        return [narrow_dot(cotangent, right.mT, compute, left.aval.dtype), None]
    if left.size <= cotangent.size:
        return [None, narrow_dot(left.mT, cotangent, compute, right.aval.dtype)]
    return [None, narrow_dot(cotangent.mT, left, compute, right.aval.dtype).mT]


def _batch(operands: Sequence[Array], axes: Sequence[Any], **params: Any) -> tuple[Array, int]:
    if axes[1] is None:  # more rows for the same right side
        left = jnp.moveaxis(operands[0], axes[0], -3)
        *stack, batch, rows, depth = left.shape
        result = narrow_dot(left.reshape(*stack, batch * rows, depth), operands[1], **params)
        return result.reshape(*stack, batch, rows, result.shape[-1]), len(stack)
    right = jnp.moveaxis(operands[1], axes[1], 0)
    if axes[0] is None:
        return narrow_dot(lax.broadcast(operands[0], right.shape[:1]), right, **params), 0
    return narrow_dot(jnp.moveaxis(operands[0], axes[0], 0), right, **params), 0


def _on_cpu(is_one_device: bool, *operands: Array, compute: np.dtype, out_dtype: np.dtype) -> Array:
    """With a transpose folded in, XLA widens a bfloat16 product or (jax 0.11) cannot run it."""

    def row_major(matrix: Array) -> Array:
        return lax.optimization_barrier(matrix.reshape(-1)).reshape(matrix.shape)

    left, right = (operand.astype(compute) for operand in operands)
    if not is_one_device:  # flattening would move data between devices
        return _multiply(left, right, compute=np.dtype("float32"), out_dtype=out_dtype)
    result = _multiply(row_major(left), row_major(right), compute=compute, out_dtype=out_dtype)
    return row_major(result)


ad.primitive_jvps[dot_p] = _jvp
ad.primitive_transposes[dot_p] = _transpose
batching.primitive_batchers[dot_p] = _batch
mlir.register_lowering(dot_p, mlir.lower_fun(_multiply, multiple_results=False))
_compat.define_lowering(dot_p, "cpu", _on_cpu)
