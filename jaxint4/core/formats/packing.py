"""The layout of codes, scales and zero points in memory.

Every array is cut into panels of 64 output channels, and the panel is its first axis.
With P panels, K padded inputs, G padded groups and b bits in a code:

    scales  [P, G, 64]
    zeros   uint(4b)[P, ceil(G/4), 64]   field j of row i is group 4i + j
    words   in one of three layouts:

    "panels"  uint32[P, K*b/32, 64], for the CPU kernel and for files. A word holds 32/b
              consecutive inputs, the even ones in its low half and the odd ones in its high half,
              so that one shift lines up a pair for a 16-bit dot product.
    "tiles"   uint16[P, K/256, b/4, 64, 64], for the GPU kernel. Nibble p of word [.., t, h, n, j]
              is nibble h of the code for input 256t + 64p + j and channel n.
    "lanes"   uint32[P, K*b/32, 64], for the TPU kernel. In each slab of 128 inputs, field j of half
              h of row i is input 8bj + 2i + h. A TPU pads a last axis to 128, so in this layout
              every array then has its panels side by side in pairs: see `pair_panels`.
"""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxint4.core.formats.format import Format
from jaxint4.core.formats.scales import GROUPS_PER_ROW
from jaxint4.core.platform import default_platform

Layout = Literal["panels", "tiles", "lanes"]
PANEL = 64
TILE_DEPTH = 256
SLAB_DEPTH = 128


def default_layout() -> Layout:
    platform = default_platform()
    return "tiles" if platform in ("gpu", "cuda") else "lanes" if platform == "tpu" else "panels"


def panel_width(layout: Layout) -> int:
    """Output channels at one index of the arrays' first axis."""
    return 2 * PANEL if layout == "lanes" else PANEL


def padded_inputs(inputs: int, layout: Layout) -> int:
    return round_up(inputs, {"panels": 8, "tiles": TILE_DEPTH, "lanes": SLAB_DEPTH}[layout])


def padded_groups(inputs: int, fmt: Format, layout: Layout) -> int:
    """Rows of scales: one if a single group spans the inputs, else enough for the padding too."""
    if fmt.group_count(inputs) == 1:
        return 1
    return -(-padded_inputs(inputs, layout) // fmt.group_length(inputs))


def packed_types(
    inputs: int, outputs: int, fmt: Format
) -> dict[str, tuple[tuple[int, ...], tuple[str, ...]] | None]:
    """The shape and allowed types of each array of a matrix in "panels"; None if it has none."""
    panels, groups = -(-outputs // PANEL), padded_groups(inputs, fmt, "panels")
    words, rows = padded_inputs(inputs, "panels") * fmt.bits // 32, -(-groups // GROUPS_PER_ROW)
    zeros = (panels, rows, PANEL), (zeros_type(fmt.bits).name,)
    return {
        "words": ((panels, words, PANEL), ("uint32",)),
        "scales": ((panels, groups, PANEL), fmt.scale_codec.dtypes),
        "zeros": zeros if fmt.has_zero_points else None,
        "meta_scales": ((panels, rows), ("int32",)) if fmt.scale_codec.meta_bits else None,
    }


def zeros_type(bits: int) -> np.dtype:
    return np.dtype(f"uint{GROUPS_PER_ROW * bits}")


def round_up(number: int, multiple: int) -> int:
    return number + -number % multiple


def pad_axis(array: Array, axis: int, multiple: int) -> Array:
    """Appends zeros until the axis is a multiple."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % multiple)
    return jnp.pad(array, widths) if widths[axis][1] else array


def to_panels(matrix: Array) -> Array:
    """[rows, N] -> [P, rows, 64]."""
    return pad_axis(matrix, 1, PANEL).reshape(len(matrix), -1, PANEL).swapaxes(0, 1)


def from_panels(panels: Array) -> Array:
    """[P, rows, 64] -> [rows, 64P]."""
    return panels.swapaxes(0, 1).reshape(panels.shape[1], -1)


def pair_panels(array: Array) -> Array:
    """[P, rows, 64] -> [ceil(P/2), rows, 128], and meta-scales [P, rows] -> [ceil(P/2), 2 rows]."""
    pairs = pad_axis(array, 0, 2).reshape(-1, 2, *array.shape[1:]).swapaxes(1, 2)
    return pairs.reshape(*pairs.shape[: array.ndim - 1], -1)


def unpair_panels(array: Array) -> Array:
    """The inverse of `pair_panels`, except that a last panel of padding stays."""
    pairs = array.reshape(len(array), -1, 2, *[PANEL] * (array.ndim - 2)).swapaxes(1, 2)
    return pairs.reshape(-1, *pairs.shape[2:])


def pack_codes(codes: Array, bits: int, layout: Layout) -> Array:
    """uint8[P, inputs, 64] -> words."""
    codes = pad_axis(codes, 1, padded_inputs(codes.shape[1], layout))
    if layout == "lanes":
        codes = codes.reshape(len(codes), -1, 16 // bits, 4 * bits, 2, PANEL).swapaxes(2, 3)
    if layout != "tiles":
        return join_words(
            codes.reshape(len(codes), -1, 32 // bits, PANEL), _paired(bits), 2, np.uint32
        )
    planes = codes.reshape(len(codes), -1, 4, 64, PANEL).swapaxes(3, 4)
    return join_words(split_words(planes, range(0, bits, 4), 2, 4), range(0, 16, 4), 3, np.uint16)


def unpack_codes(words: Array, bits: int, layout: Layout) -> Array:
    """words -> uint8[P, padded inputs, 64]."""
    if layout == "tiles":
        nibbles = split_words(words, range(0, 16, 4), 3, 4)
        codes = join_words(nibbles, range(0, bits, 4), 2, np.uint8).swapaxes(3, 4)
    else:
        codes = split_words(words, _paired(bits), 2, bits)
    if layout == "lanes":
        codes = codes.reshape(len(words), -1, 4 * bits, 16 // bits, 2, PANEL).swapaxes(2, 3)
    return codes.reshape(len(words), -1, PANEL)


def pack_zeros(zeros: Array, bits: int) -> Array:
    """uint8[P, G, 64] -> words."""
    rows = pad_axis(zeros, 1, GROUPS_PER_ROW).reshape(len(zeros), -1, GROUPS_PER_ROW, PANEL)
    return join_words(rows, range(0, 4 * bits, bits), 2, zeros_type(bits))


def unpack_zeros(words: Array, bits: int) -> Array:
    """words -> uint8[P, G rounded up to 4, 64]."""
    return split_words(words, range(0, 4 * bits, bits), 2, bits).reshape(len(words), -1, PANEL)


def _paired(bits: int) -> list[int]:
    return [half + shift for shift in range(0, 16, bits) for half in (0, 16)]


def join_words(fields: Array, shifts: range | list[int], axis: int, dtype: DTypeLike) -> Array:
    """Packs an axis into words, with field i at bit shifts[i]."""
    parts = jnp.unstack(fields.astype(dtype), axis=axis)
    words = parts[0] << shifts[0]
    for part, shift in zip(parts[1:], shifts[1:], strict=True):
        words |= part << shift
    return words


def split_words(words: Array, shifts: range | list[int], axis: int, bits: int) -> Array:
    """The inverse of `join_words`: a new axis of uint8 fields."""
    amounts = np.asarray(shifts, words.dtype).reshape(*[1] * axis, -1, *[1] * (words.ndim - axis))
    return (jnp.expand_dims(words, axis) >> amounts).astype(jnp.uint8) & (2**bits - 1)
