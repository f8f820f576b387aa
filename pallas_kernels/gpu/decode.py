"""Dequantizing one tile in registers."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import nibbles
from pallas_kernels.gpu.block import Index, divide
from pallas_kernels.gpu.plan import GROUPS_PER_ROW, PANEL, TILE, Plan


class Constants(NamedTuple):
    """What every tile of a launch shares.

    Attributes:
        table: The levels, or None for an integer grid.
        gain: A factor for the scales, which keeps weights in float16's range.
    """

    table: nibbles.Table | None
    gain: Array | None


def decode_tile(
    plan: Plan,
    constants: Constants,
    word_refs: list[Any],
    tile: Index,
    first_plane: Index,
    read_scales: Callable[[Index], Array],
    read_zeros: Callable[[Index], Array] | None,
    metas: list[Array],
) -> Callable[[int], Array]:
    """Loads a tile, and returns a function that gives its planes, counted from `first_plane`.

    A plane is [channels, inputs], or [inputs, channels] in a transposed product.

    Args:
        word_refs: The tile's words: one ref for each nibble of a code.
        tile: Its position along the inputs.
        read_scales: Reads a group's stored scales, by its index in the whole matrix.
        read_zeros: Reads a row of packed zero points, likewise.
        metas: The meta-scales of the rows that the tile touches.
    """
    problem, layout, (table, gain) = plan.problem, plan.layout, constants
    dtype, bits = problem.dtype, problem.bits
    bias = nibbles.bias(dtype)
    channel_axis = int(problem.transposed)
    digits = [
        nibbles.planes(
            plan,
            plgpu.load(ref.T if problem.transposed else ref, layout=layout),
            4 * first_plane,
            table,
            layout,
        )
        for ref in word_refs
    ]

    def group_at(offset: int) -> tuple[Index, Index]:
        """The group of the input `offset` past the first plane: in the tile, and in all."""
        if problem.group >= TILE:
            return 0, divide(tile, problem.group // TILE)
        local = divide(first_plane * PANEL + offset, problem.group)
        return local, tile * (TILE // problem.group) + local

    @functools.cache
    def scale(offset: int) -> Array:
        local, group = group_at(offset)
        values = read_scales(group)
        if metas:
            meta = metas[0]
            for row, later in enumerate(metas[1:], 1):
                meta = jnp.where(local >= row * GROUPS_PER_ROW, later, meta)
            if problem.transposed:
                values = nibbles.paired_scales(plan, values, meta, layout.reduce(0))
            else:
                pattern = (meta >> 16) - values.astype(jnp.int32) * (meta & 0xFFFF)
                values = lax.bitcast_convert_type(pattern.astype(jnp.uint16), jnp.bfloat16)
        if gain is not None:
            values = values.astype(jnp.float32) * gain
        return values.astype(dtype)

    @functools.cache
    def zero(offset: int, digit: int) -> Array:
        """One nibble of the zero points, biased like the codes."""
        assert read_zeros is not None
        _, group = group_at(offset)
        row = read_zeros(divide(group, GROUPS_PER_ROW))
        shift = (group & (GROUPS_PER_ROW - 1)) * bits + 4 * digit
        if problem.transposed and bits == 4:  # a thread holds channels in pairs, as it does codes
            return nibbles.planes(plan, row, shift, None, layout.reduce(0))[0]
        nibble = (row >> jnp.asarray(shift, row.dtype)).astype(jnp.uint16) & 15
        biased = nibble | nibbles.bias_bits(dtype)
        return lax.bitcast_convert_type(biased, dtype)

    def spread(p: int, per_channel: Callable[[int], Array]) -> Array:
        """Each weight of plane p gets its group's value."""
        span = min(problem.group, PANEL)
        # Planes of one group share a cache entry, unless it is unknown where the first one lies.
        shared = problem.group if not problem.transposed or plan.tiling.width > 1 else span
        offsets = [start // shared * shared for start in range(p * PANEL, (p + 1) * PANEL, span)]
        shape = (PANEL, PANEL) if problem.transposed else (PANEL, span)
        parts = [
            plgpu.layout_cast(lax.broadcast_in_dim(per_channel(at), shape, [channel_axis]), layout)
            for at in offsets
        ]
        if not problem.transposed:
            return jnp.concatenate(parts, axis=1)
        values = parts[0]  # rows belong to different warps, so they cannot be concatenated
        for i, part in enumerate(parts[1:], 1):
            position = plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=layout)
            values = jnp.where(position >= i * span, part, values)
        return values

    def centred(p: int, digit: int) -> Array:
        if read_zeros is not None:
            return digits[digit][p] - spread(p, functools.partial(zero, digit=digit))
        return digits[digit][p] - (bias + 8 * (digit == len(digits) - 1))

    def plane(p: int) -> Array:
        steps = digits[0][p] if table else centred(p, 0)
        if bits == 8:  # exact, since the sum is under 256
            steps += centred(p, 1) * 16
        return steps * spread(p, scale)

    return plane
