"""Checks on weights before they are saved, and after they are read."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint4.core.arrays.lora import base_of, is_lora
from jaxint4.core.arrays.quantized import QuantizedArray, is_quantized
from jaxint4.core.arrays.sharding import to_host

_SCALES = ("bfloat16", "float16", "float32")


def check_finite(name: str, weight: Any) -> None:
    """Takes a float, quantized or adapted weight. Meta-scales are stored as integer bits."""
    base = base_of(weight)
    meta = base.meta_scales if is_quantized(base) else None
    for leaf in jax.tree.leaves((weight, None if meta is None else meta.view(np.float32))):
        if jnp.issubdtype(leaf.dtype, jnp.floating) and not _is_finite(leaf):
            raise ValueError(f"{name} holds NaN or infinite values as {weight.dtype}.")


def holds_codes(weight: QuantizedArray) -> bool:
    """False for a placeholder with a weight's structure, such as a mask from `partition`."""
    return hasattr(weight.words, "dtype") and np.dtype(weight.words.dtype).kind == "u"


def check_packing(name: str, weight: QuantizedArray) -> None:
    """Checks the packed arrays' shapes and types, since kernels read them unchecked."""
    shape, axes, fmt = weight.weight_shape, weight.in_axes, weight.format
    are_integers = all(type(number) is int for number in (*shape, *axes))
    if not (are_integers and axes and min(shape, default=0) > 0):
        raise ValueError(f"{name} cannot have the shape {shape} and the input axes {axes}.")
    if len({*axes} & {*range(len(shape))}) != len(axes):
        raise ValueError(f"{name} has the shape {shape}, so {axes} cannot be its input axes.")

    stack = weight.words.shape[:-3]
    weight.check_shapes(name, stack)
    for part, dtypes in {"order": ("int32", "int64"), "smoothing": _SCALES}.items():
        if (leaf := getattr(weight, part)) is None:
            continue
        found = getattr(leaf, "shape", None), str(getattr(leaf, "dtype", None))
        if found[0] != (*stack, weight.inputs) or found[1] not in dtypes:
            raise ValueError(f"the {part} of {name} do not suit its shape {shape} and {fmt}.")


def check_order(name: str, weight: QuantizedArray) -> None:
    """Checks that act-order is a permutation, since kernels index with it unchecked."""
    if weight.order is None:
        return
    if (np.sort(to_host(weight.order)) != np.arange(weight.inputs)).any():
        raise ValueError(f"the order of {name} does not list each input once.")


def is_valid_weight(weight: Any) -> bool:
    """Whether this is a weight that a model can multiply by."""
    if is_lora(weight):
        base = weight.base
        return not is_lora(base) and is_valid_weight(base) and factors_fit(weight, base)
    if is_quantized(weight):
        return holds_codes(weight)
    return hasattr(weight, "dtype") and jnp.issubdtype(weight.dtype, jnp.floating)


def factors_fit(lora: Any, base: Any) -> bool:
    """Whether an adapter's factors multiply out to this weight's shape."""
    factors = lora.a, lora.b
    if not all(is_valid_weight(x) and not is_quantized(x) and x.ndim >= 2 for x in factors):
        return False
    (*stack, rows, rank), (*again, inner, columns) = (x.shape for x in factors)
    return (stack, rank) == (again, inner) and (*stack, rows, columns) == getattr(
        base, "shape", None
    )


def _is_finite(array: Any) -> bool:
    is_on_host = isinstance(array, np.ndarray) or [d.platform for d in array.devices()] == ["cpu"]
    if not (is_on_host and array.dtype.name in _SCALES and array.size):
        return bool(_all_finite(array))
    # Read as integers, NaNs and infinities are the largest of each sign. Nothing is compiled.
    bits, size = np.asarray(array), array.dtype.itemsize
    high, low = np.array([np.inf, -np.inf], array.dtype).view(f"u{size}").tolist()
    return bool(bits.view(f"i{size}").max() < high and bits.view(f"u{size}").max() < low)


@jax.jit
def _all_finite(array: Any) -> Any:
    return jnp.isfinite(array).all()
