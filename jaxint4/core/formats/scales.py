"""Scales as they are stored: bfloat16, or double-quantized to one byte.

A positive float's bit pattern is close to its logarithm. So a double-quantized scale is the
bfloat16 whose bits are `top - code * stride`, where `top` and `stride` are the high and low halves
of its block's int32 meta-scale. The error is relative, so an outlier cannot flatten its
neighbours, and integer decoding gives the same bits on every backend.

"int8" takes the smallest stride that spans the block: up to two octaves are lossless. "fp8" takes
stride 16, which leaves 3 bits of mantissa and 32 octaves (unsigned E5M3), and a multiple of 16 for
a block that spans more. A block is 4 groups of one 64-channel panel.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxint4.core.formats.format import Format
from jaxint4.core.formats.packing import GROUPS_PER_ROW, PANEL, pad_axis, pair_panels, unpair_panels

# bfloat16 bit patterns. The smallest is a normal number, since XLA flushes the others to zero.
_SMALLEST, _LARGEST, _NAN = 0x0080, 0x7F70, 0x7FC0


def store_scales(scales: Array, fmt: Format) -> tuple[Array, Array | None]:
    """Rounds float32[P, G, 64] to the stored scales and, if double-quantized, their meta-scales.

    Finite scales come out positive, so they can be divided by. The others come out NaN.
    A scale of 0 marks an empty group. Paired panels stay paired.
    """
    if fmt.double_quant and scales.shape[-1] == 2 * PANEL:
        return jax.tree.map(pair_panels, store_scales(unpair_panels(scales), fmt))
    bits = lax.bitcast_convert_type(scales.astype(jnp.bfloat16), jnp.uint16).astype(jnp.int32)
    bits = jnp.where(jnp.isfinite(scales), jnp.clip(bits & 0x7FFF, _SMALLEST, _LARGEST), _NAN)
    if not fmt.double_quant:
        return _bfloat16(bits), None

    blocks = pad_axis(jnp.where(scales == 0, 0, bits), 1, GROUPS_PER_ROW)
    blocks = blocks.reshape(len(bits), -1, GROUPS_PER_ROW * PANEL)
    unit = 16 if fmt.double_quant == "fp8" else 1
    # A scale that is too small clips its group, which costs an 8-bit grid many steps: round up.
    round_up = fmt.bits == 8
    top = blocks.max(-1, keepdims=True, initial=_SMALLEST)
    top = (top + (unit - 1 if round_up else unit // 2)) // unit * unit
    # Any scale serves an empty group, so it must not widen the block's range.
    bottom = jnp.where(blocks > 0, blocks, top).min(-1, keepdims=True)
    stride = unit * jnp.maximum(1, -((bottom - top) // (255 * unit)))
    codes = (top - jnp.maximum(blocks, bottom) + (0 if round_up else stride // 2)) // stride
    codes = jnp.clip(codes, 0, jnp.minimum(255, (top - _SMALLEST) // stride))
    meta = (top << 16 | stride)[..., 0]
    return codes.astype(jnp.uint8).reshape(len(bits), -1, PANEL)[:, : bits.shape[1]], meta


def read_scales(scales: Array, meta: Array | None) -> Array:
    """Returns the floats [P, G, 64] that stored scales stand for; paired panels stay paired."""
    if meta is None:
        return scales
    if scales.shape[-1] == 2 * PANEL:
        return pair_panels(read_scales(unpair_panels(scales), unpair_panels(meta)))
    words = jnp.repeat(meta, GROUPS_PER_ROW, axis=1)[:, : scales.shape[1], None]
    return _bfloat16((words >> 16) - scales.astype(jnp.int32) * (words & 0xFFFF))


def _bfloat16(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.bfloat16)
