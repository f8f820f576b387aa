"""Scale codecs: how scales are stored. `packing` describes the shapes [P, G, 64] used here."""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

GROUPS_PER_ROW = 4  # groups that share a meta-scale, or a word of zero points
SCALES_PER_BLOCK = 256  # that share a meta-scale: 4 groups of 64 output channels

# bfloat16 bit patterns. The smallest is a normal number, since XLA flushes the others to zero.
_SMALLEST, _LARGEST, _NAN = 0x0080, 0x7F70, 0x7FC0


@dataclasses.dataclass(frozen=True)
class ScaleCodec:
    """Stores scales as floats: bfloat16, or the type that an imported checkpoint used.

    A subclass stores them in fewer bits.
    """

    dtypes: ClassVar[tuple[str, ...]] = ("bfloat16", "float16", "float32")
    meta_bits = 0.0

    def bits(self, float_bits: int) -> float:
        """Bits per scale, with its share of any meta-scale."""
        return float_bits

    def store(self, scales: Array, dtype: DTypeLike | None = None) -> tuple[Array, Array | None]:
        """Returns float32[P, G, 64] as stored scales, and their meta-scales if there are any.

        Args:
            scales: 0 marks a group of zeros. Finite scales are stored as positive ones, so that
                they can be divided by, and the others as NaN.
            dtype: The type of the stored scales that these replace. Floats are only cast to it.
        """
        return to_bfloat16(scales) if dtype is None else scales.astype(dtype), None

    def read(self, stored: Array, meta: Array | None) -> Array:
        """The inverse of `store`: returns floats [P, G, 64]."""
        return self.decode(stored, meta_per_group(meta, stored.shape[1]))

    def encode(self, scales: Array, meta: Array | None) -> Array:
        """Rounds bfloat16 scales to stored ones, under fixed meta-scales that broadcast to them."""
        return scales

    def decode(self, stored: Array, meta: Array | None) -> Array:
        """The inverse of `encode`."""
        return stored


@dataclasses.dataclass(frozen=True)
class DoubleQuantized(ScaleCodec):
    """Scales stored in one byte each, with an int32 meta-scale for each block of 256.

    A scale is the bfloat16 whose bits are `top - code * stride`, where `top` and `stride` are the
    high and low halves of the meta-scale. A positive float's bits are close to its logarithm, so
    the error is relative, and an outlier costs its neighbours little precision. Decoding is integer
    arithmetic, so every backend gets the same bits.

    Attributes:
        unit: The stride is the smallest multiple of this that spans the block. With 1, a range of
            two octaves is lossless. 16 gives 3 bits of mantissa over 32 octaves (unsigned E5M3).
        round_up: Never store a smaller scale than was asked for, which would clip its group.
    """

    unit: int
    round_up: bool
    dtypes = ("uint8",)
    meta_bits = 32 / SCALES_PER_BLOCK

    def bits(self, float_bits: int) -> float:
        return 8 + self.meta_bits

    def store(self, scales: Array, dtype: DTypeLike | None = None) -> tuple[Array, Array | None]:
        (panels, groups, width), unit = scales.shape, self.unit
        blocks = jnp.where(scales == 0, 0, _positive_bits(scales))
        blocks = jnp.pad(blocks, ((0, 0), (0, -groups % GROUPS_PER_ROW), (0, 0)))
        blocks = blocks.reshape(panels, -1, SCALES_PER_BLOCK)
        top = blocks.max(-1, keepdims=True, initial=_SMALLEST)
        top = (top + (unit - 1 if self.round_up else unit // 2)) // unit * unit
        # Any scale serves a group of zeros, so it must not widen the block's range.
        bottom = jnp.where(blocks > 0, blocks, top).min(-1, keepdims=True)
        stride = unit * jnp.maximum(1, -((bottom - top) // (255 * unit)))
        codes = _nearest_codes(jnp.maximum(blocks, bottom), top, stride, self.round_up)
        return codes.reshape(panels, -1, width)[:, :groups], (top << 16 | stride)[..., 0]

    def encode(self, scales: Array, meta: Array | None) -> Array:
        assert meta is not None
        return _nearest_codes(_bits(scales), meta >> 16, meta & 0xFFFF, round_up=False)

    def decode(self, stored: Array, meta: Array | None) -> Array:
        assert meta is not None
        return _from_bits((meta >> 16) - stored.astype(jnp.int32) * (meta & 0xFFFF))


def to_bfloat16(scales: Array) -> Array:
    """Rounds finite scales to positive normal numbers, and the others to NaN."""
    return _from_bits(_positive_bits(scales))


def meta_per_group(meta: Array | None, groups: int) -> Array | None:
    """Repeats meta-scales [P, ceil(G/4)] to [P, G, 1], which broadcasts to the scales."""
    return None if meta is None else jnp.repeat(meta, GROUPS_PER_ROW, axis=1)[:, :groups, None]


def _nearest_codes(bits: Array, top: Array, stride: Array, round_up: bool) -> Array:
    codes = (top - bits + (0 if round_up else stride // 2)) // stride
    return jnp.clip(codes, 0, jnp.minimum(255, (top - _SMALLEST) // stride)).astype(jnp.uint8)


def _positive_bits(scales: Array) -> Array:
    bits = _bits(scales.astype(jnp.bfloat16))
    return jnp.where(jnp.isfinite(scales), jnp.clip(bits & 0x7FFF, _SMALLEST, _LARGEST), _NAN)


def _bits(scales: Array) -> Array:
    return lax.bitcast_convert_type(scales, jnp.uint16).astype(jnp.int32)


def _from_bits(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.bfloat16)
