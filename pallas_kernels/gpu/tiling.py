"""Choosing a tiling: the measured one if the table has this shape, or else a cost model's best."""

import functools
import itertools
import json
import math
import pathlib
from collections.abc import Iterator

import jax
from jax.experimental import pallas as pl

from pallas_kernels.gpu import epilogue, pipeline
from pallas_kernels.gpu.mosaic import Target
from pallas_kernels.gpu.plan import PANEL, TILE, Plan, Problem, Tiling

TABLE = pathlib.Path(__file__).with_name("tilings.json")
DENSE = "dense"  # the table's word for: dequantize the layer, then call the dense product
_ROW_CLASSES = (8, 16, 32, 64, 128, 256, 512)
_MOST_FUSED_ROWS = 128  # without wgmma, XLA's dense product has the faster instructions
_TABLE_BYTES = 32 << 10
_RESERVED_BYTES = 1 << 10  # the barriers; and as much again that CUDA keeps for each block


def plan_for(problem: Problem, target: Target) -> Plan:
    tuned = DENSE if problem.group_rows else _table().get(table_key(problem, target), DENSE)
    if (
        tuned != DENSE
        and shared_bytes(plan := Plan(problem, Tiling(*tuned), target)) <= target.shared_bytes
    ):
        return plan
    return min(candidates(problem, target), key=estimated_cycles)


def dense_is_faster(problem: Problem, target: Target) -> bool:
    if problem.group_rows:
        return False
    if (tuned := _table().get(table_key(problem, target))) is not None:
        return tuned == DENSE
    return not target.has_wgmma and problem.rows > _MOST_FUSED_ROWS


def table_key(problem: Problem, target: Target) -> str:
    """Problems with one key share a tiling."""
    rows = next((most for most in _ROW_CLASSES if problem.rows <= most), None)
    grid = "table" if problem.levels else f"int{problem.bits}"
    return (
        f"sm{target.sm}x{target.cores} {grid} {problem.tiles * TILE}x{sum(problem.panels) * PANEL}"
        f"{' transposed' * problem.transposed} rows<={rows or 1 << (problem.rows - 1).bit_length()}"
    )


def row_range(transposed: bool, target: Target) -> tuple[int, int]:
    """The fewest and the most rows in a block."""
    if transposed and not target.has_tma:  # a tiled copy needs four tiles of 8 rows
        return 32, 32
    return 8, 128 if target.has_wgmma else 64


def candidates(problem: Problem, target: Target) -> Iterator[Plan]:
    """Every tiling worth trying that the device can run."""
    for tiling in _shapes(problem, target):
        plan = Plan(problem, tiling._replace(stages=8), target)
        if (tiling.split - 1) * plan.steps * tiling.step_tiles >= problem.contracted:
            continue  # a block would have nothing to do
        if not target.has_tma and problem.contracted % tiling.split:
            continue
        one = Plan(problem, tiling._replace(stages=1), target)
        stage = _bytes(pipeline.stage_types(one))
        for resident in range(1, max(2, _most_resident(plan)) + 1):
            room = (target.shared_bytes + _RESERVED_BYTES) // resident - _RESERVED_BYTES
            stages = min(plan.stages, (room - _fixed_bytes(plan)) // stage)
            fitted = Plan(problem, tiling._replace(stages=stages), target)
            if stages >= min(2, plan.steps) and shared_bytes(fitted) <= room:
                yield fitted


def shared_bytes(plan: Plan) -> int:
    overlaid = (
        pipeline.stage_types(plan),
        epilogue.memory_types(plan) if plan.target.has_tma else (),
    )
    return max(map(_bytes, overlaid)) + _fixed_bytes(plan)


def estimated_cycles(plan: Plan) -> float:
    """Each multiprocessor is bound by the slowest of issue, tensor cores, L2 and memory."""
    problem, tiling, target = plan.problem, plan.tiling, plan.target
    cores = target.cores * 7 // 8 if plan.clustered and tiling.split > 2 else target.cores
    queued = pl.cdiv(plan.blocks, cores)
    fit = (target.shared_bytes + _RESERVED_BYTES) // (shared_bytes(plan) + _RESERVED_BYTES)
    resident = min(queued, fit, _most_resident(plan))
    tiles = queued * plan.steps * math.prod(plan.step_shape)
    weight_bytes = PANEL * TILE * problem.bits / 8
    stalls = 1 + 1.0 / (resident * tiling.workers)  # warpgroups hide each other's waits
    issue = 100 * problem.bits * stalls * (2 / tiling.width if problem.transposed else 1)
    x_bytes = 2 * tiling.rows * TILE / tiling.strips
    per_tile = max(issue, 8 * tiling.rows + issue / 4, (weight_bytes + x_bytes) / 32)
    memory = sum(problem.panels) * problem.tiles * weight_bytes / (13 * target.cores)
    start = 1500 + tiles / (queued * plan.steps) * per_tile / 2  # until the first stage is full
    finish = 1000 * (tiling.split - 1) + (1 + plan.senders) * (50 + 4 * tiling.width * tiling.rows)
    busy = tiles * per_tile
    return (
        max(busy, memory)
        + min(busy, memory) / 8
        + queued / resident * (start + finish)
        + shared_bytes(plan) / 100
    )


def _shapes(problem: Problem, target: Target) -> Iterator[Tiling]:
    least, tallest = row_range(problem.transposed, target)
    whole = problem.group_rows or min(tallest, max(least, 1 << (problem.rows - 1).bit_length()))
    if not target.has_tma:
        width = TILE // PANEL if problem.transposed else 1
        yield from (Tiling(whole, width, split=split) for split in range(1, 17))
        return
    most = 240 if target.has_wgmma else 168  # only Hopper's loader gives up its registers
    heights = {min(whole, rows) for rows in ((128, 64) if target.has_wgmma else (64, 32, 16))}
    depths = (2, 4) if problem.transposed else (1,)
    for rows, width, teams, slices, depth, split in itertools.product(
        [whole] if problem.group_rows else heights,
        (1, 2),
        (1, 2, 4),
        (1, 2, 3, 4),
        depths,
        (1, 2, 4),
    ):
        tiling = Tiling(rows, width, teams, slices, depth, split)
        if tiling.workers > 4 or (problem.transposed and tiling.strips != TILE // PANEL):
            continue
        if _registers(problem, tiling, target) <= (96 if tiling.workers > 2 else most):
            yield tiling


def _registers(problem: Problem, tiling: Tiling, target: Target) -> int:
    """About what each computing thread needs."""
    operands = 0 if target.has_wgmma else tiling.width * tiling.rows
    return 56 + 4 * problem.bits + tiling.width * tiling.rows // 2 + operands


def _most_resident(plan: Plan) -> int:
    threads = 128 * (plan.tiling.workers + plan.target.has_tma)
    return max(1, min(4, 65536 // (threads * _registers(plan.problem, plan.tiling, plan.target))))


def _fixed_bytes(plan: Plan) -> int:
    return _RESERVED_BYTES + _TABLE_BYTES * plan.shares_table


def _bytes(memory: object) -> int:
    """Each allocation starts at a multiple of 1 KiB."""
    sizes = (math.prod(m.shape) * m.dtype.itemsize for m in jax.tree.leaves(memory))
    return sum(size + -size % 1024 for size in sizes)


@functools.cache
def _table() -> dict[str, list[int] | str]:
    return json.loads(TABLE.read_text())
