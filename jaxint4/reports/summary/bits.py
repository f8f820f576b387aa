"""Where a weight's bits go."""

import math
from typing import Any, NamedTuple

import jax

from jaxint4.core.arrays.lora import base_of
from jaxint4.core.arrays.quantized import is_quantized
from jaxint4.core.formats.format import Format


class Bits(NamedTuple):
    """Bits per weight, by what they store. The sum is the weight's whole size.

    Attributes:
        codes: The quantized values, or the floats of a weight that is not quantized.
        inputs: What is kept for each input: act-order's permutation, and smoothing.
    """

    codes: float
    scales: float = 0.0
    zero_points: float = 0.0
    meta_scales: float = 0.0
    inputs: float = 0.0
    adapter: float = 0.0
    padding: float = 0.0


def nbytes(tree: Any) -> int:
    """Returns the bytes in a tree of real or abstract arrays."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def format_bits(fmt: Format, inputs: int, scale_bits: int = 16) -> Bits:
    """Splits `Format.bits_per_weight`."""
    groups = fmt.group_count(inputs) / inputs
    zeros = groups * fmt.offset.bits
    meta = groups * fmt.scale_codec.meta_bits
    return Bits(
        fmt.bits, fmt.bits_per_weight(inputs, scale_bits) - fmt.bits - zeros - meta, zeros, meta
    )


def weight_bits(weight: Any) -> Bits:
    base, per_byte = base_of(weight), 8 / max(math.prod(weight.shape), 1)
    adapter = per_byte * (nbytes(weight) - nbytes(base))
    if not is_quantized(base):
        return Bits(8 * base.dtype.itemsize, adapter=adapter)
    bits = format_bits(base.format, base.inputs, 8 * base.scales.dtype.itemsize)
    bits = bits._replace(inputs=per_byte * nbytes((base.order, base.smoothing)), adapter=adapter)
    return bits._replace(padding=max(0.0, round(per_byte * nbytes(weight) - sum(bits), 9)))
