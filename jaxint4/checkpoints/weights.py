"""What happens to each weight between a file and a model."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxint4.core.array import QuantizedArray
from jaxint4.core.format import Format
from jaxint4.core.lora import LoraArray
from jaxint4.core.nearest import quantize_array
from jaxint4.core.scales import read_scales
from jaxint4.models.decoder import TABLES
from jaxint4.ops.product import Weight


def prepare(
    path: str, weight: Weight | LoraArray | np.ndarray, dtype: np.dtype | None, fmt: Format | None
) -> Any:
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
        weight = jnp.asarray(weight) if weight.flags.c_contiguous else jnp.asarray(weight.T).T
    # Widening the head would double what each token reads, and change no result.
    if dtype is not None and not (path in TABLES and dtype.itemsize > weight.dtype.itemsize):
        weight = weight.astype(dtype)
    if fmt:
        return quantize_array(weight, fmt, axes=int(path in TABLES), name=path)
    check_finite(path, weight)
    return weight


def check_finite(path: str, weight: Weight) -> None:
    if not _is_finite(weight):
        raise ValueError(f"{path} holds NaN or infinite values as {weight.dtype}.")


@jax.jit
def _is_finite(weight: Weight | LoraArray) -> Array:
    if isinstance(weight, LoraArray):
        return _is_finite(weight.base) & _is_finite(weight.a) & _is_finite(weight.b)
    if isinstance(weight, QuantizedArray):
        weight = read_scales(weight.scales, weight.meta_scales)
    return jnp.isfinite(weight).all()
