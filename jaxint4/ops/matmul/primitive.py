"""The product as a JAX primitive, so that every transformation reaches the fused kernels.

It is linear in x, and its transpose is itself with the other axis contracted. So derivatives of
any order keep only the packed weights. The kernel is chosen at lowering, which knows the platform.
Derivatives pass straight through any rounding of the activations.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jaxint4.core import _compat
from jaxint4.ops.matmul import dispatch, sharded, xla
from jaxint4.ops.matmul.groups import Grouped
from jaxint4.ops.matmul.product import Product, Weight, in_floats

product_p = Primitive("jaxint4_matmul")


def bind(
    x: Array, weights: tuple[Weight | Grouped, ...], product: Product, implementation: str | None
) -> Array:
    leaves, tree = jax.tree.flatten(weights)
    x = _compat.varying_with(x, leaves)
    return product_p.bind(x, *leaves, tree=tree, product=product, implementation=implementation)


@functools.partial(jax.jit, static_argnames=("tree", "product", "implementation"))
def _compiled(*operands: Array, **params: Any) -> Array:
    return product_p.bind(*operands, **params)


@product_p.def_impl
def _evaluate(*operands: Array, **params: Any) -> Array:
    with jax.disable_jit(False):  # the kernels exist only as lowerings
        return _compiled(*operands, **params)


@product_p.def_abstract_eval
def _result_type(x: Any, *leaves: Any, tree: Any, product: Product, **_: Any) -> Any:
    columns = sum(map(product.columns, tree.unflatten(leaves)))
    mesh = next((a.sharding.mesh for a in (x, *leaves) if a.sharding.mesh.size), x.sharding.mesh)
    sharding = x.sharding.update(mesh=mesh, spec=jax.P(x.sharding.spec[0], None))
    return x.update(
        shape=(x.shape[0], columns), dtype=product.out_dtype, weak_type=False, sharding=sharding
    )


def _lower(
    platform: str,
    is_one_device: bool,
    x: Array,
    *leaves: Array,
    tree: Any,
    product: Product,
    implementation: str | None,
) -> Array:
    weights = tree.unflatten(leaves)
    if x.size == 0:
        return jnp.zeros((len(x), sum(map(product.columns, weights))), product.out_dtype)
    local = functools.partial(dispatch.multiply, platform=platform, implementation=implementation)
    named = implementation in dispatch.KERNELS
    # The caller's stricter settings are for the caller's code.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        if is_one_device:
            return local(x, weights, product)
        return sharded.multiply(x, weights, product, local=local, named=named)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Array, Array]:
    (x, *leaves), (x_dot, *leaf_dots) = primals, tangents
    result = product_p.bind(*primals, **params)
    linear = {**params, "product": params["product"].unrounded()}
    terms = [] if type(x_dot) is ad.Zero else [product_p.bind(x_dot, *leaves, **linear)]

    def of_leaves(leaves: list[Array]) -> Array:
        weights = params["tree"].unflatten(leaves)
        return xla.multiply(*in_floats(x, weights, params["product"]), by_panel=False)

    # Only the XLA path can differentiate with respect to scales, or to a dense weight.
    if (term := _compat.tangent_of(of_leaves, leaves, leaf_dots)) is not None:
        terms.append(term)
    return result, functools.reduce(jnp.add, terms) if terms else jnp.zeros_like(result)


def _transpose(
    cotangent: Any, x: Any, *leaves: Array, tree: Any, product: Product, implementation: str | None
) -> list[Array | None]:
    if any(map(ad.is_undefined_primal, leaves)):
        raise TypeError("matmul can be transposed in x only. Use jax.vjp for a dense weight.")
    weights = tree.unflatten(leaves)
    dtype = x.aval.dtype
    back = Product(not product.transposed, dtype if len(weights) == 1 else np.dtype("float32"))
    edges = np.cumsum([product.columns(weight) for weight in weights])[:-1]
    parts = jnp.split(ad.instantiate_zeros(cotangent), edges, axis=1)
    terms = [bind(part, (w,), back, implementation) for part, w in zip(parts, weights, strict=True)]
    gradient = functools.reduce(jnp.add, terms).astype(dtype)
    if x.aval.sharding.spec[1] is not None:
        gradient = jax.sharding.reshard(gradient, x.aval.sharding)
    return [gradient, *[None] * len(leaves)]


def _batch(operands: Sequence[Array], axes: Sequence[Any], **params: Any) -> tuple[Array, int]:
    mapped = {i: jnp.moveaxis(operands[i], a, 0) for i, a in enumerate(axes) if a is not None}
    is_grouped = isinstance(params["tree"].unflatten(operands[1:])[0], Grouped)
    if list(mapped) == [0] and not is_grouped:  # more rows for the same weights
        batch, rows, width = mapped[0].shape
        result = product_p.bind(mapped[0].reshape(batch * rows, width), *operands[1:], **params)
        return result.reshape(batch, rows, result.shape[1]), 0

    def one(sliced: dict[int, Array]) -> Array:
        return product_p.bind(*(sliced.get(i, a) for i, a in enumerate(operands)), **params)

    return lax.map(one, mapped), 0


ad.primitive_jvps[product_p] = _jvp
ad.primitive_transposes[product_p] = _transpose
batching.primitive_batchers[product_p] = _batch
for _target, _platform in {"cpu": "cpu", "cuda": "gpu", "tpu": "tpu", None: "this device"}.items():
    _compat.define_lowering(product_p, _target, functools.partial(_lower, _platform))
