"""Casting and quantizing weights as they are loaded."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxint4.checkpoints.checks import check_finite
from jaxint4.checkpoints.stacks import Matrices, stacked
from jaxint4.core.arrays.lora import LoraArray
from jaxint4.core.arrays.nearest import quantize_array
from jaxint4.core.arrays.quantized import QuantizedArray
from jaxint4.core.formats.format import Format
from jaxint4.core.formats.packing import default_layout
from jaxint4.core.trees.leaves import map_weights
from jaxint4.models.decoder import Model
from jaxint4.models.names import TABLES, is_plain_tensor

ROUNDED_TWICE = "rounding twice loses more than rounding once. Start from the float model."


def prepare(path: str, weight: Any, dtype: np.dtype | None, fmt: Format | None) -> Any:
    """Puts a weight on the device, cast to `dtype` and then quantized to `fmt`, if given.

    An abstract weight gives an abstract result.
    """
    if isinstance(weight, Matrices):
        each = (prepare(path, weight.read(at), dtype, fmt) for at in range(weight.length))
        return stacked(path, list(each))
    if isinstance(weight, LoraArray):
        return dataclasses.replace(weight, base=prepare(path, weight.base, dtype, fmt))
    if isinstance(weight, QuantizedArray):
        if fmt not in (None, weight.format):
            raise ValueError(f"{path} is quantized already ({weight.format}), and {ROUNDED_TWICE}")
        return weight if dtype is None else dataclasses.replace(weight, dtype=dtype)

    # Widening the head would double what each token reads, and change no result.
    is_widened_table = dtype and path in TABLES and dtype.itemsize > weight.dtype.itemsize
    if dtype is None or is_widened_table or is_plain_tensor(path):
        dtype = weight.dtype
    axis = -2 if path.endswith("kernel") else -1
    if isinstance(weight, jax.ShapeDtypeStruct):
        weight = jax.ShapeDtypeStruct(weight.shape, dtype)
        return _quantize_abstract(weight, fmt, axis, default_layout()) if fmt else weight
    if isinstance(weight, np.ndarray):  # XLA transposes much faster than NumPy
        weight = jax.device_put(weight) if weight.flags.c_contiguous else jax.device_put(weight.T).T
    weight = weight if weight.dtype == dtype else weight.astype(dtype)
    if fmt:
        return quantize_array(weight, fmt, axes=axis, name=path)
    check_finite(path, weight)
    return weight


def convert(model: Model, dtype: np.dtype | None, formats: Mapping[str, Format | None]) -> Model:
    """Applies `prepare` to each weight of a model that is loaded already."""
    model = map_weights(lambda path, x: prepare(path, x, dtype, formats.get(path)), model)
    return model if dtype is None else dataclasses.replace(model, dtype=dtype)


@functools.lru_cache
def _quantize_abstract(
    weight: jax.ShapeDtypeStruct, fmt: Format, axis: int, _layout: str
) -> QuantizedArray:
    """Cached, since a model repeats a few shapes. The device's layout is part of the key."""
    return jax.eval_shape(lambda x: quantize_array(x, fmt, axes=axis), weight)
