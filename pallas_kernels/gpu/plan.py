"""Everything about one product's launch that is known before it runs."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.mosaic import Target

PANEL = 64  # output channels in a tile, and inputs in each of its four planes
TILE = 256  # inputs in a tile
GROUPS_PER_ROW = 4  # of zero points, and of meta-scales


class GpuWeight(NamedTuple):
    """One matrix of P panels, each of T tiles and G groups, with b bits in a code.

    Attributes:
        words: uint16[P, T, b/4, 64, 64]. Nibble p of [.., t, h, n, j] is nibble h of the code
            for input 256t + 64p + j and channel n.
        scales: float[P, G, 64], or uint8 if there are meta-scales.
        zeros: uint(4b)[P, ceil(G/4), 64], four groups to a word; None without zero points.
        meta: int32[P, ceil(G/4)]. A scale is the bfloat16 with the bits
            `high half - code * low half`.
    """

    words: Any
    scales: Any
    zeros: Any
    meta: Any


class Problem(NamedTuple):
    """The shapes and types of x times one or more matrices.

    Attributes:
        rows: The rows of x.
        panels: How many panels of 64 outputs each matrix has.
        tiles: How many tiles of 256 inputs each panel has.
        bits: The width of a code.
        group: Inputs that share a scale: a power of two from 32, or a multiple of 256.
        levels: The value of each code, or None for an integer grid.
        transposed: Contract the matrix's outputs.
        dtype: The type of x, and so of the decoded weights: bfloat16 or float16.
        group_rows: In a grouped product, the rows of each block, which has a matrix of its own.
            The matrices lie one after another along the panels.
    """

    rows: int
    panels: tuple[int, ...]
    tiles: int
    bits: int
    group: int
    levels: tuple[float, ...] | None
    has_zeros: bool
    scale_dtype: np.dtype
    transposed: bool
    dtype: np.dtype
    out_dtype: np.dtype
    group_rows: int | None = None

    @property
    def strips(self) -> tuple[int, ...]:
        """Strips of 64 columns in each result."""
        return (self.tiles * TILE // PANEL,) if self.transposed else self.panels

    @property
    def contracted(self) -> int:
        """Tiles along the contraction."""
        return self.panels[0] if self.transposed else self.tiles

    @property
    def tile_length(self) -> int:
        """Columns of x that one tile contracts."""
        return PANEL if self.transposed else TILE


class Tiling(NamedTuple):
    """How a product is cut up.

    Attributes:
        rows: Rows of x in a block.
        width: Strips that one warpgroup computes.
        teams: Warpgroups side by side in a block, which share its x.
        slices: Warpgroups in a block that share strips and divide each step between them.
        depth: Tiles along the contraction that one warpgroup takes in a step.
        split: Blocks that share strips and divide the contraction between them.
        stages: Steps in flight in shared memory.
    """

    rows: int
    width: int = 1
    teams: int = 1
    slices: int = 1
    depth: int = 1
    split: int = 1
    stages: int = 4

    @property
    def strips(self) -> int:
        return self.width * self.teams

    @property
    def workers(self) -> int:
        return self.teams * self.slices

    @property
    def step_tiles(self) -> int:
        return self.slices * self.depth


@dataclasses.dataclass(frozen=True)
class Plan:
    """A problem, cut up for a device."""

    problem: Problem
    tiling: Tiling
    target: Target

    @property
    def rows(self) -> int:
        return self.tiling.rows

    @property
    def steps(self) -> int:
        """Steps that each block takes. Those past the end of the contraction read zeros."""
        return pl.cdiv(self.problem.contracted, self.tiling.split * self.tiling.step_tiles)

    @property
    def stages(self) -> int:
        return min(self.tiling.stages, self.steps)

    @property
    def row_blocks(self) -> int:
        return pl.cdiv(self.problem.rows, self.tiling.rows)

    @property
    def starts(self) -> list[int]:
        """Each matrix's first column block, and then the number of column blocks."""
        counts = (pl.cdiv(strips, self.tiling.strips) for strips in self.problem.strips)
        return [0, *itertools.accumulate(counts)]

    @property
    def blocks(self) -> int:
        return self.row_blocks * self.starts[-1] * self.tiling.split

    @property
    def step_shape(self) -> tuple[int, int]:
        """Panels, and tiles in each, that a block loads in a step."""
        if self.problem.transposed:
            return self.tiling.step_tiles, self.tiling.strips * PANEL // TILE
        return self.tiling.strips, self.tiling.step_tiles

    @property
    def stages_scales(self) -> bool:
        """Whether scales come through shared memory. Async copies refuse the smaller ones."""
        return self.target.has_tma and self.problem.group < TILE

    @property
    def shares_table(self) -> bool:
        """Whether levels are looked up in 32 KiB of shared memory, at half the instructions."""
        return bool(self.problem.levels) and self.target.has_wgmma

    @property
    def clustered(self) -> bool:
        """Whether split blocks sum in each other's shared memory, instead of in a second launch."""
        return self.target.has_wgmma and self.tiling.split > 1 and not self.target.interpret

    @property
    def senders(self) -> int:
        """Warpgroups that hand their sums to each one that stores."""
        return self.tiling.slices * (self.tiling.split if self.clustered else 1) - 1

    @property
    def stored_parts(self) -> int:
        """Partial results that go to global memory, for XLA to add."""
        return 1 if self.clustered else self.tiling.split

    @property
    def stored_dtype(self) -> np.dtype:
        final = self.stored_parts == 1 and self.target.has_tma
        return self.problem.out_dtype if final else np.dtype("float32")

    @property
    def acc_shape(self) -> tuple[int, int]:
        return self.tiling.width * PANEL, self.tiling.rows

    @property
    def layout(self) -> Any:
        """The register layout of decoded weights, which are the product's left operand."""
        wide = self.target.has_wgmma
        return plgpu.Layout.WGMMA if wide else plgpu.Layout.MMA_LHS(self.problem.dtype)
