"""Dequantizing inside the kernel.

Nothing here moves data between sublanes or needs 4-bit or float16 types, which older chips lack.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.tpu.plan import GROUPS_PER_ROW, LANES, Plan, TpuWeight

# Between 128 and 256, bfloat16 counts in ones: a code in the mantissa of 128 reads as 128 + code.
_SPLICED, _SPLICED_BITS = 128, 0x4300_4300
_ALONG_LANES = lax.GatherDimensionNumbers((), (1,), (1,), (0,), (0,))


class Groups(NamedTuple):
    """A block's scales and zero points as float32 scratch, in which any row can be addressed."""

    scales: Any
    zeros: Any

    def fill(self, stored: TpuWeight, plan: Plan) -> None:
        """Unpacks them. Values packed four to a word go to four runs of rows, one per field."""
        bits = plan.problem.bits
        for panel in range(plan.panels):
            lanes = pl.ds(panel * LANES, LANES)
            if stored.meta is None:
                scales = _as_float32(stored.scales[panel])
                self.scales[: len(scales), lanes] = scales
            else:
                codes, meta = pltpu.bitcast(stored.scales[panel], jnp.int32), stored.meta[panel]
                top, stride = meta >> 16, meta & 0xFFFF
                for field in range(GROUPS_PER_ROW):
                    halves = top - _field(codes, field, 8, 32) * stride
                    self.scales[_run(field, plan), lanes] = _from_bits(halves << 16)
            if stored.zeros is not None:
                words = stored.zeros[panel].astype(jnp.int32)
                for field in range(GROUPS_PER_ROW):
                    zeros = _field(words, field, bits, 4 * bits) + _SPLICED * plan.splices
                    self.zeros[_run(field, plan), lanes] = zeros.astype(jnp.float32)

    def read(self, group: Array, plan: Plan) -> tuple[Array, Any]:
        """Returns scales [1, columns], and the level of zero: a row, a number or None."""
        problem = plan.problem
        by_field = lax.rem(group, GROUPS_PER_ROW) * run_rows(plan) + lax.div(group, GROUPS_PER_ROW)
        scales = self.scales[pl.ds(by_field if problem.has_meta_scales else group, 1), :]
        if problem.has_zeros:
            return scales, self.zeros[pl.ds(by_field, 1), :]
        return scales, None if problem.levels else 2 ** (problem.bits - 1) + _SPLICED * plan.splices


def run_rows(plan: Plan) -> int:
    """Rows of scratch for one field: whole registers, so that every store is aligned."""
    return -(-plan.problem.group_rows // 8) * 8


def table_of(plan: Plan) -> np.ndarray | None:
    """The levels along lanes: as floats, or as bfloat16's bits in each half of a word in turn."""
    if not plan.problem.levels:
        return None
    table = np.resize(np.float32(plan.problem.levels), (8, LANES))
    if not plan.looks_up_halves:
        return table
    bits = table.astype(jnp.bfloat16).view(np.uint16).astype(np.uint32)
    bits[1] <<= 16
    return bits.view(np.int32)


def levels(words: Array, table: Any, plan: Plan) -> list[Array]:
    """Returns a slab's unscaled values, as consecutive runs of rows."""
    bits = plan.problem.bits
    if plan.splices:  # two weights to an operation, and no conversion
        shifted = (words >> shift if shift else words for shift in range(0, 16, 4))
        return [pltpu.bitcast(w & 0x000F_000F | _SPLICED_BITS, jnp.bfloat16) for w in shifted]
    if plan.looks_up_halves:  # each half of a word finds its level in place, with no repacking
        words = lax.bitcast_convert_type(words, jnp.int32)
        low, high = (
            [
                _look_up(table[half : half + 1, :], _field(words, 4 * half + i, 4, 32))
                for i in range(4)
            ]
            for half in range(2)
        )
        return [pltpu.bitcast(a | b, jnp.bfloat16) for a, b in zip(low, high, strict=True)]
    halves = pltpu.bitcast(words, jnp.uint16).astype(jnp.int32)
    codes = (_field(halves, field, bits, 16) for field in range(16 // bits))
    return [c.astype(jnp.float32) if table is None else _look_up(table[:1, :], c) for c in codes]


def _run(field: int, plan: Plan) -> Any:
    return pl.ds(field * run_rows(plan), plan.problem.group_rows)


def _field(words: Array, index: int, bits: int, width: int) -> Array:
    """Takes a field from int32 words whose bits above `width` are zero."""
    shifted = lax.shift_right_logical(words, np.int32(index * bits)) if index else words
    return shifted if (index + 1) * bits == width else shifted & (2**bits - 1)


def _look_up(table: Array, codes: Array) -> Array:
    """`take_along_axis` would double the cost, by wrapping negative indices."""
    table = jnp.broadcast_to(table, (len(codes), LANES))
    panels = (codes[:, start : start + LANES, None] for start in range(0, codes.shape[1], LANES))
    found = [lax.gather(table, p, _ALONG_LANES, (1, 1), mode="promise_in_bounds") for p in panels]
    return jnp.concatenate(found, axis=1)


def _as_float32(scales: Array) -> Array:
    """Widens exactly. uint16 holds the bits of float16, a type that Mosaic refuses."""
    if scales.dtype != jnp.uint16:
        return scales.astype(jnp.float32)
    bits = scales.astype(jnp.int32)
    size = bits & 0x7FFF
    rebias = jnp.where(size >= 0x7C00, np.int32(224 << 23), np.int32(112 << 23))
    normal = _from_bits((size << 13) + rebias)
    value = jnp.where(size < 0x400, size.astype(jnp.float32) * 2.0**-24, normal)
    return jnp.where(bits == size, value, -value)


def _from_bits(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)
