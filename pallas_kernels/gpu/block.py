"""One warpgroup's position in a product, and which weights it reads."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.mosaic import wait_for_last_kernel
from pallas_kernels.gpu.plan import PANEL, TILE, GpuWeight, Plan

Index = Array | int
_ROW_BAND = 8  # row blocks that run together, so that a wave's operands stay in L2


@dataclasses.dataclass(frozen=True)
class Place:
    """One warpgroup's coordinates.

    Attributes:
        weights: The refs of every matrix in the launch.
        part: Which of the `split` blocks this is.
        team: Which of the block's `teams` it belongs to.
        piece: Which of the team's `slices` it is.
        first_panel: Where the block's matrix starts, in a grouped product.
    """

    plan: Plan
    weights: Sequence[GpuWeight]
    row_block: Index
    column_block: Index
    part: Index
    team: Index
    piece: Index
    first_panel: Index = 0

    @property
    def rows(self) -> Any:
        return pl.ds(self.row_block * self.plan.tiling.rows, self.plan.tiling.rows)

    def columns(self, matrix: int) -> Any:
        """This warpgroup's columns of a matrix's result."""
        tiling = self.plan.tiling
        team = (self.column_block - self.plan.starts[matrix]) * tiling.teams + self.team
        return pl.ds(team * tiling.width * PANEL, tiling.width * PANEL)

    def along(self, step: Index) -> Index:
        """The step's first tile along the contraction."""
        return (self.part * self.plan.steps + step) * self.plan.tiling.step_tiles

    def origin(self, step: Index, matrix: int = 0) -> tuple[Index, Index]:
        """The first panel and tile that the block loads in a step."""
        panels, tiles = self.plan.step_shape
        if self.plan.problem.transposed:
            return self.first_panel + self.along(step), self.column_block * tiles
        panel = (self.column_block - self.plan.starts[matrix]) * panels
        return self.first_panel + panel, self.along(step)

    def unless_unused(self, owners_ref: Any, action: Callable[["Place"], None]) -> None:
        """Acts at this place, or in a grouped product at its block's matrix, if it has one."""
        if owners_ref is None:
            return action(self)
        wait_for_last_kernel(self.plan.target)
        owner = owners_ref[self.row_block]
        own = dataclasses.replace(self, first_panel=owner * self.plan.problem.panels[0])
        pl.when(owner >= 0)(functools.partial(action, own))

    def first_group(self, tile: Index) -> Index:
        group = self.plan.problem.group
        return tile * (TILE // group) if group < TILE else divide(tile, group // TILE)

    def for_own_matrix(self, action: Callable[[int], None]) -> None:
        for matrix, (start, stop) in enumerate(itertools.pairwise(self.plan.starts)):
            block = self.column_block
            mine = len(self.weights) == 1 or (block >= start) & (block < stop)
            pl.when(mine)(functools.partial(action, matrix))

    def read(self, field: str, step: Index, panel: Index, row: Index) -> Array:
        """Reads a row of scales, zeros or meta-scales straight from global memory."""

        def from_matrix(matrix: int) -> Array:
            ref = getattr(self.weights[matrix], field)
            # Past the edge, x is zero or the result is dropped: any finite value will do.
            at = (
                jnp.clip(self.origin(step, matrix)[0] + panel, 0, ref.shape[0] - 1),
                jnp.minimum(row, ref.shape[1] - 1),
            )
            return ref[at] if field == "meta" else load_channels(self.plan, ref.at[at])

        value = from_matrix(0)
        for matrix, start in enumerate(self.plan.starts[1:-1], 1):
            value = jnp.where(self.column_block >= start, from_matrix(matrix), value)
        return value


def locate(plan: Plan, weights: Sequence[GpuWeight]) -> Place:
    tiling = plan.tiling
    part, block = lax.axis_index("split"), lax.axis_index("block")
    thread = lax.axis_index("thread") if tiling.workers > 1 else 0
    shape = plan.row_blocks, plan.starts[-1]
    only_row = 0 * block, block  # traced, since Pallas lets only such a slice overhang its array
    at = only_row if plan.row_blocks == 1 else plgpu.planar_snake(block, shape, 0, _ROW_BAND)
    team = lax.rem(thread, tiling.teams) if tiling.teams > 1 else 0
    piece = divide(thread, tiling.teams) if tiling.slices > 1 else 0
    return Place(plan, weights, at[0], at[1], part, team, piece)


def load_channels(plan: Plan, ref: Any) -> Array:
    """Loads one value for each channel of a panel, into the threads that hold its weights."""
    layout = plan.layout.reduce(0 if plan.problem.transposed else 1)
    return plgpu.load(ref, layout=layout, optimized=False)


def divide(index: Index, by: int) -> Index:
    """Floor division of an index, without the corrections for a negative one."""
    if isinstance(index, int):
        return index // by
    return index >> by.bit_length() - 1 if by.bit_count() == 1 else lax.div(index, jnp.int32(by))
