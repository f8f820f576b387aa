"""One row of a summary."""

import dataclasses
import math
from typing import Any

from jaxint4.core.arrays.lora import base_of, is_lora
from jaxint4.core.arrays.quantized import is_quantized
from jaxint4.core.trees.contractions import Usage
from jaxint4.core.trees.quantizing import is_experts
from jaxint4.ops.choice import Choice
from jaxint4.reports.summary.bits import Bits, nbytes, weight_bits
from jaxint4.reports.summary.budget import is_table


@dataclasses.dataclass(frozen=True)
class Layer:
    """One weight with two or more axes.

    Attributes:
        bits: Per weight, with scales, zero points and any adapter, but not padding.
        nbytes: The memory that it takes, padding included.
        kernel: What multiplies it; "lookup" for an embedding, and "-" if unknown.
        reason: What that kernel does here, or what kept the fused one from running.
        split: Where the bits go, with the padding.
        inputs: A linear layer's input features; None for any other weight.
    """

    name: str
    shape: tuple[int, ...]
    format: str
    bits: float
    nbytes: int
    kernel: str
    reason: str
    split: Bits
    inputs: int | None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def describe(name: str, weight: Any, choice: Choice | None, usage: Usage | None) -> Layer:
    base, split = base_of(weight), weight_bits(weight)
    fmt = str(base.format if is_quantized(base) else base.dtype)
    fmt += ", smoothed" * (is_quantized(base) and base.smoothing is not None)
    fmt += ", act-order" * (is_quantized(base) and base.order is not None)
    fmt += f" + rank {weight.rank}" if is_lora(weight) else ""
    bits = sum(split._replace(padding=0))
    kernel = (choice.implementation, choice.reason) if choice else ("-", "")
    inputs = _inputs(name, weight, usage)
    return Layer(name, tuple(weight.shape), fmt, bits, nbytes(weight), *kernel, split, inputs)


def _inputs(name: str, weight: Any, usage: Usage | None) -> int | None:
    base = base_of(weight)
    if is_table(name) or (usage and not usage.is_linear):
        return None
    if is_quantized(base):
        return base.inputs
    if usage:
        return math.prod(base.shape[axis] for axis in usage.contracted)
    is_kernel = name.rpartition("/")[2] in ("kernel", "") and len(base.shape) == 2 + is_experts(
        name
    )
    return base.shape[-2] if is_kernel and math.prod(base.shape) else None
