"""`Int4Dense` for Flax linen. Its kernel lives in the "frozen" collection, apart from "params"."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from jaxint4.core.arrays.lora import base_of
from jaxint4.core.arrays.nearest import quantize_array
from jaxint4.core.arrays.quantized import QuantizedArray, is_quantized
from jaxint4.core.arrays.stand_in import tracing
from jaxint4.core.formats.format import INT4, Format
from jaxint4.core.trees.variables import is_box, unbox
from jaxint4.nn.affine import affine, refuse_dot_general

__all__ = ["FROZEN", "Int4Dense", "freeze"]

FROZEN = "frozen"


# linen names a layer after its class and draws its weights from that name. So this is "Dense":
# it takes the float layer's place in a checkpoint, and starts from the same weights.
class Dense(nn.Dense):
    """An `nn.Dense` whose kernel is quantized. It takes `format` and all of `nn.Dense`'s arguments.

    Example:
        >>> import jax
        >>> variables = Int4Dense(8).init(jax.random.key(0), jnp.ones(64))
        >>> {collection: list(leaves) for collection, leaves in sorted(variables.items())}
        {'frozen': ['kernel'], 'params': ['bias']}
    """

    format: Format = INT4

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        refuse_dot_general(self.dot_general, self.dot_general_cls)
        kernel = self._kernel((jnp.shape(inputs)[-1], self.features))
        bias = None
        if self.use_bias:
            bias = self.param("bias", self.bias_init, (self.features,), self.param_dtype)
        return affine(inputs, kernel, bias, lambda a: self.promote_dtype(*a, dtype=self.dtype))

    def _kernel(self, shape: tuple[int, int]) -> QuantizedArray:
        name = "/".join((*self.path, "kernel"))
        found: list[Any] = [self.get_variable(place, "kernel") for place in (FROZEN, "params")]
        if not (kernels := [_unboxed(kernel) for kernel in found if kernel is not None]):
            return self._new_kernel(shape, name)
        if not (tracing.value or all(map(is_quantized, map(base_of, kernels)))):
            raise TypeError(
                f"Int4Dense found a float array at {name}. Convert trained variables with "
                "jaxint4.linen.freeze(jaxint4.quantize(variables, format))."
            )
        if kernels[0].shape != shape:
            raise ValueError(f"{name} has shape {kernels[0].shape}, but this call needs {shape}.")
        return kernels[0]

    def _new_kernel(self, shape: tuple[int, int], name: str) -> QuantizedArray:
        if not (self.is_mutable_collection(FROZEN) and self.has_rng("params")):
            raise ValueError(
                f"Int4Dense keeps {name} in the {FROZEN!r} collection, which is missing. Pass it "
                "to apply beside 'params', and list it in nn.scan's or nn.vmap's variable_axes."
            )
        weight = self.kernel_init(self.make_rng("params"), shape, self.param_dtype)
        kernel = quantize_array(_unboxed(weight), self.format, name=name)
        self.put_variable(FROZEN, "kernel", kernel)
        return kernel


Int4Dense = Dense


def freeze(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Moves quantized kernels from "params" to "frozen", where `Int4Dense.init` puts them.

    Args:
        variables: All of a model's collections, as `jaxint4.quantize` returns them.
    """
    if "params" not in variables:
        raise ValueError("freeze takes all of a model's variables, as in {'params': params}.")
    flat = {}
    for (collection, *path), leaf in flatten_dict(dict(variables)).items():
        if collection == "params" and path[-1] == "kernel" and is_quantized(_unboxed(leaf)):
            collection, leaf = FROZEN, _unboxed(leaf)
        flat[collection, *path] = leaf
    frozen = {"params": {}} | unflatten_dict(flat)
    if FROZEN not in frozen:
        raise ValueError("No kernel is quantized. Call jaxint4.quantize(variables, format) first.")
    return frozen


def _unboxed(leaf: Any) -> Any:
    return unbox(leaf) if is_box(leaf) else leaf
