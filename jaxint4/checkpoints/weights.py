"""What happens to each weight between a file and a model."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxint4.checkpoints.checks import check_finite
from jaxint4.core.arrays.lora import LoraArray
from jaxint4.core.arrays.nearest import quantize_array
from jaxint4.core.arrays.quantized import QuantizedArray
from jaxint4.core.formats.format import Format
from jaxint4.models.names import TABLES


def prepare(path: str, weight: Any, dtype: np.dtype | None, fmt: Format | None) -> Any:
    """Puts a weight on the device, in `dtype` and then `fmt` where those are given."""
    if isinstance(weight, LoraArray):
        return dataclasses.replace(weight, base=prepare(path, weight.base, dtype, fmt))
    if isinstance(weight, QuantizedArray):
        if fmt not in (None, weight.format):
            raise ValueError(
                f"{path} is quantized already ({weight.format}), and rounding twice loses more "
                "than rounding once. Start from the float model."
            )
        return weight if dtype is None else dataclasses.replace(weight, dtype=dtype)

    if isinstance(weight, np.ndarray):  # XLA transposes much faster than NumPy
        weight = jax.device_put(weight) if weight.flags.c_contiguous else jax.device_put(weight.T).T
    # Widening the head would double what each token reads, and change no result.
    if dtype is not None and not (path in TABLES and dtype.itemsize > weight.dtype.itemsize):
        weight = weight.astype(dtype)
    if fmt:
        return quantize_array(weight, fmt, axes=int(path in TABLES), name=path)
    check_finite(path, weight)
    return weight
