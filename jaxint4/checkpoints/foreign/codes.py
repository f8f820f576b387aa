"""Converting between a `QuantizedArray` and other tools' packed matrices."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxint4.core.arrays.quantized import QuantizedArray, from_unpacked
from jaxint4.core.formats import packing
from jaxint4.core.formats.format import Format
from jaxint4.core.formats.packing import PANEL


def split(words: Any, axis: int, shifts: Sequence[int]) -> Array:
    """Unpacks a matrix of 32-bit words along an axis, with field i at bit shifts[i]."""
    unsigned = lax.bitcast_convert_type(words, jnp.uint32)
    fields = packing.split_words(unsigned, list(shifts), axis + 1, 32 // len(shifts))
    return lax.collapse(fields, axis, axis + 2)


def join(fields: Array, axis: int, shifts: Sequence[int]) -> Array:
    """The inverse of `split`, to int32. Zeros fill the last word."""
    fields = packing.pad_axis(fields, axis, len(shifts))
    fields = fields.reshape(*fields.shape[:axis], -1, len(shifts), *fields.shape[axis + 1 :])
    words = packing.join_words(fields, list(shifts), axis + 1, np.uint32)
    return lax.bitcast_convert_type(words, jnp.int32)


def in_sequence(bits: int) -> range:
    return range(0, 32, bits)


def from_inputs_first(words: Array, shifts: Sequence[int]) -> Array:
    """Words [n, outputs] -> codes [P, inputs, 64]."""
    return split(packing.to_panels(words), 1, shifts)


def from_outputs_first(words: Array, shifts: Sequence[int]) -> Array:
    """Words [outputs, n] -> codes [P, inputs, 64]. Panels are transposed in the CPU cache."""
    return split(packing.pad_axis(words, 0, PANEL).reshape(-1, PANEL, words.shape[1]).mT, 1, shifts)


def to_outputs_first(weight: QuantizedArray, shifts: Sequence[int]) -> Array:
    """Returns words [outputs, n], for a weight without an order."""
    words = join(weight.unpack()[0], 1, shifts).mT
    return lax.collapse(words, 0, 2)[: weight.outputs]


def assemble(
    codes: Array, scales: Array, zeros: Array | None, fmt: Format, order: Array | None = None
) -> QuantizedArray:
    """Packs codes [P, inputs, 64], and scales and zero points [groups, outputs]."""
    shape = codes.shape[1], scales.shape[1]
    static = {"weight_shape": shape, "in_axes": (0,), "dtype": np.dtype(np.float32)}
    codes = codes if order is None else codes[:, order]
    scales, zeros = jax.tree.map(packing.to_panels, (scales, zeros))
    layout = packing.default_layout()
    return from_unpacked(
        codes, scales, zeros, None, **static, format=fmt, layout=layout, order=order
    )


def order_of(groups: np.ndarray | None, fmt: Format, name: str) -> np.ndarray | None:
    """Turns `g_idx` into the permutation that makes groups contiguous; None if they are."""
    if groups is None:
        return None
    runs = np.arange(len(groups)) // fmt.group_length(len(groups))
    if np.array_equal(groups, runs):
        return None
    order = np.argsort(groups, kind="stable").astype(np.int32)
    if not np.array_equal(groups[order], runs):
        raise ValueError(f"{name} does not deal the inputs into groups of {fmt.group_size}.")
    return order


@functools.partial(jax.jit, static_argnames=("axis", "shifts"))
def pack_words(
    weight: QuantizedArray, zeros: Array, axis: int, shifts: Sequence[int]
) -> tuple[Array, Array]:
    """Packs codes [inputs, outputs] along `axis`, and zero points along the outputs."""
    codes = packing.from_panels(weight.unpack()[0])[:, : weight.outputs]
    return join(weight.to_input_order(codes, 0), axis, shifts), join(zeros, 1, shifts)


@dataclasses.dataclass(frozen=True)
class GroupScales:
    """A weight's float32 scales and its zero points, each [groups, outputs], on the host."""

    scales: np.ndarray
    zeros: np.ndarray
    inputs: int
    length: int

    @classmethod
    def of(cls, weight: QuantizedArray) -> "GroupScales":
        scales, zeros = jax.device_get(_scales_and_zeros(weight))
        if zeros is None:
            zeros = np.broadcast_to(np.uint8(weight.format.midpoint), scales.shape)
        return cls(scales, zeros, weight.inputs, weight.format.group_length(weight.inputs))

    def regrouped(self, size: int | None) -> "GroupScales":
        """Splits each group into smaller ones, which repeat its scale and zero point."""
        length = min(size or self.inputs, self.inputs)
        if length == self.length:
            return self
        rows = np.arange(0, self.inputs, length) // self.length
        return GroupScales(self.scales[rows], self.zeros[rows], self.inputs, length)


@jax.jit
def _scales_and_zeros(weight: QuantizedArray) -> tuple[Array, Array | None]:
    _, scales, zeros = weight.unpack()
    matrices = jax.tree.map(packing.from_panels, (scales.astype(jnp.float32), zeros))
    return jax.tree.map(lambda matrix: matrix[:, : weight.outputs], matrices)
