"""Element grids: the values that a code can stand for, before it is scaled.

Codes are unsigned. `zeros` are the zero points, or None. All arrays broadcast, and none is packed.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

# NormalFloat: Dettmers et al., "QLoRA" (2023), appendix E.
_NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
# E2M1 in its own bit order, divided by its largest value.
_FP4 = tuple(sign * value / 6 for sign in (1, -1) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6))


@dataclasses.dataclass(frozen=True)
class Integers:
    """Evenly spaced values: `code - zero point`, or `code - midpoint` without zero points."""

    bits: int
    levels = None

    @property
    def midpoint(self) -> int:
        return 1 << (self.bits - 1)

    def covering_scales(self, low: Array, high: Array) -> Array:
        return jnp.maximum(high, -low) / (self.midpoint - 1)

    def encode(self, values: Array, zeros: Array | None) -> Array:
        zero = self.midpoint if zeros is None else zeros.astype(values.dtype)
        return jnp.clip(jnp.round(values) + zero, 0, 2**self.bits - 1).astype(jnp.uint8)

    def decode(self, codes: Array, zeros: Array | None) -> Array:
        zero = self.midpoint if zeros is None else zeros.astype(jnp.float32)
        return codes.astype(jnp.float32) - zero


@dataclasses.dataclass(frozen=True)
class Table:
    """A lookup table: `levels[code]`. It takes no zero points."""

    levels: tuple[float, ...]

    @property
    def bits(self) -> int:
        return (len(self.levels) - 1).bit_length()

    def covering_scales(self, low: Array, high: Array) -> Array:
        # If the table has no level of one sign, weights of that sign are clipped.
        reaches = max(self.levels), -min(self.levels)
        above, below = (reach if reach > 0 else max(reaches) for reach in reaches)
        return jnp.maximum(high / above, -low / below)

    def encode(self, values: Array, zeros: Array | None) -> Array:
        levels, codes = np.unique(np.asarray(self.levels, np.float32), return_index=True)
        nearest = jnp.full(values.shape, codes[0], jnp.uint8)
        for code, boundary in zip(codes[1:], (levels[1:] + levels[:-1]) / 2, strict=True):
            nearest = jnp.where(values > boundary, np.uint8(code), nearest)
        return nearest

    def decode(self, codes: Array, zeros: Array | None) -> Array:
        return jnp.asarray(self.levels, jnp.float32).at[codes].get(mode="promise_in_bounds")


Elements = Integers | Table
ELEMENTS: dict[str, Elements] = {
    "int4": Integers(4),
    "nf4": Table(_NF4),
    "fp4": Table(_FP4),
    "int8": Integers(8),
}
