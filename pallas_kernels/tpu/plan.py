"""What the kernel is asked for, and the blocks that it cuts the work into."""

import dataclasses
import itertools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

LANES = 128  # output channels in a panel
SLAB = 128  # inputs whose codes are interleaved in the same words
GROUPS_PER_ROW = 4  # of zero points, and of meta-scales
_MIB = 1 << 20


class TpuWeight(NamedTuple):
    """A matrix of P panels, K inputs and G groups, with codes of b bits.

    Attributes:
        words: uint32[P, K*b/32, 128]. In a slab, field j of half h of row i is input 8bj + 2i + h.
        scales: [P, G, 128], floats, or uint8 when there are meta-scales.
        zeros: uint(4b)[P, ceil(G/4), 128]; field j of row i is group 4i + j.
        meta: int32[P, 2 ceil(G/4)], for each four groups of each half of a panel.
    """

    words: Any
    scales: Any
    zeros: Any = None
    meta: Any = None


class Chip(NamedTuple):
    """One TensorCore, as `jax.experimental.pallas.tpu.get_tpu_info` describes it."""

    generation: int
    vmem_bytes: int
    unit_depth: int  # of the matrix unit

    @property
    def budget(self) -> int:
        """What a kernel's blocks may take. The rest is for the compiler's spills, and for XLA."""
        return min(self.vmem_bytes * 5 // 8, 32 * _MIB)

    @property
    def limit(self) -> int:
        """What the compiler is told that it may use."""
        return self.budget * 3 // 2


class Problem(NamedTuple):
    """x[rows, inputs] times the matrix, or x[rows, outputs] times its transpose.

    Attributes:
        group: Inputs that share a scale: 32, 64 or a multiple of 128.
        levels: The value of each code, or None for integers.
        dtype: The type of x: bfloat16, or float32 for products at full precision.
    """

    rows: int
    panels: int
    slabs: int
    bits: int
    group: int
    levels: tuple[float, ...] | None
    has_zeros: bool
    scale_dtype: np.dtype
    transposed: bool
    dtype: np.dtype
    out_dtype: np.dtype

    @property
    def has_meta_scales(self) -> bool:
        return self.scale_dtype == np.uint8

    @property
    def group_rows(self) -> int:
        return -(-self.slabs * SLAB // (self.group * GROUPS_PER_ROW))


@dataclasses.dataclass(frozen=True)
class Plan:
    """A block is `rows` of x by `panels` by `slabs`. One iteration takes `turn` slabs."""

    problem: Problem
    chip: Chip
    rows: int
    panels: int
    slabs: int
    turn: int

    @property
    def columns(self) -> int:
        return self.panels * LANES

    @property
    def grid(self) -> tuple[int, int, int]:
        """Blocks of rows, of the result's columns, and of the contraction."""
        across = -(-self.problem.panels // self.panels)
        down = -(-self.problem.slabs // self.slabs)
        rows = -(-self.problem.rows // self.rows)
        return (rows, down, across) if self.problem.transposed else (rows, across, down)

    @property
    def widths(self) -> tuple[int, int]:
        """The columns in a block of x, and in a block of the result."""
        depth = self.slabs * SLAB
        return (self.columns, depth) if self.problem.transposed else (depth, self.columns)

    @property
    def splices(self) -> bool:
        """Whether codes become bfloat16 by being spliced into its mantissa."""
        problem = self.problem
        return problem.bits == 4 and not problem.levels and problem.dtype == jnp.bfloat16

    @property
    def scales_in_halves(self) -> bool:
        """Whether weights can be scaled in bfloat16: older chips lack it, and scales must fit."""
        fits = self.problem.scale_dtype == jnp.bfloat16 or self.problem.has_meta_scales
        return self.splices and fits and self.chip.generation >= 6

    @property
    def scales_sums(self) -> bool:
        """Whether scaling each group's sums takes fewer operations than scaling its weights."""
        spare = 8 if self.scales_in_halves else 28 if self.splices else 12
        cost = self.rows * 32 // min(self.problem.group, SLAB * self.turn)
        return not self.problem.transposed and cost <= spare

    @property
    def looks_up_halves(self) -> bool:
        """Whether a table's levels go to the matrix unit unscaled, as bfloat16."""
        return bool(self.problem.levels) and self.scales_sums and self.problem.dtype == jnp.bfloat16

    @property
    def vmem_bytes(self) -> int:
        """Two copies of each block, the scratch, and a turn's values if all were spilled."""
        problem, (inner, outer) = self.problem, self.widths
        rows, groups = _round_up(self.rows, 16), _round_up(problem.group_rows, 8) * GROUPS_PER_ROW
        words = self.slabs * SLAB * self.columns * problem.bits // 8
        stored = groups * self.columns * (problem.scale_dtype.itemsize + 2)
        ends = rows * (inner * problem.dtype.itemsize + outer * problem.out_dtype.itemsize)
        scratch = 4 * (rows * outer + groups * self.columns * (1 + problem.has_zeros))
        depth = self.turn * SLAB
        values = 10 * depth * self.columns + 8 * rows * max(depth, self.columns)
        return 2 * (words + stored + ends) + scratch + values


def plan_for(problem: Problem, chip: Chip) -> Plan | None:
    """Returns the best blocks within the chip's budget, or None if even the smallest are not."""
    # Blocks of even size, or a last block of a few rows would cost what a full one does.
    counts = (-(-problem.rows // most) for most in (1024, 512, 256, 128, 16))
    heights = {_round_up(-(-problem.rows // count), 16) for count in counts}
    widths = {min(panels, problem.panels) for panels in (8, 4, 2, 1)}
    plans = []
    for rows, panels, most in itertools.product(heights, widths, (64, 32, 16, 8, 4)):
        turn = math.gcd(problem.slabs, 4)
        count = -(-problem.slabs // most)
        slabs = _round_up(-(-problem.slabs // count), turn)
        plans.append(Plan(problem, chip, 8 if problem.rows <= 8 else rows, panels, slabs, turn))
    fitting = [plan for plan in plans if plan.vmem_bytes <= chip.budget]
    return min(fitting, key=_cost, default=None)


def _cost(plan: Plan) -> float:
    """Bytes moved, with each step's overhead, and the wait for the first block, priced in bytes."""
    problem, (inner, outer), (_, _, contraction) = plan.problem, plan.widths, plan.grid
    words = plan.slabs * SLAB * plan.columns * problem.bits / 8
    scales = problem.group_rows * GROUPS_PER_ROW * plan.columns * 2.5
    x = plan.rows * inner * problem.dtype.itemsize
    step = words + x + scales / (1 if problem.transposed else contraction)
    # The matrix unit does about 256 operations in the time that a byte takes to arrive.
    products = 2 * plan.rows * inner * outer / 256
    return math.prod(plan.grid) * (max(step, products + words) + _MIB / 8) + step


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
