"""One step of the grid: a loop over the slabs of a block."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.tpu import decode
from pallas_kernels.tpu.decode import Groups
from pallas_kernels.tpu.plan import LANES, SLAB, Plan, TpuWeight


def kernel(
    x: Any, stored: TpuWeight, table: Any, out: Any, total: Any, groups: Groups, *, plan: Plan
) -> None:
    """The arguments are references to the blocks, and then to the scratch."""
    problem, step = plan.problem, pl.program_id(2)
    first_slab = pl.program_id(1 if problem.transposed else 2) * plan.slabs
    depth, word_rows = plan.turn * SLAB, SLAB * problem.bits // 32

    @pl.when(step == 0)
    def _() -> None:
        total[...] = jnp.zeros_like(total)

    # Going forward, a block keeps its panels through the whole contraction.
    pl.when(problem.transposed or step == 0)(lambda: groups.fill(stored, plan))

    def turn(index: Array, _: None) -> None:
        runs = []
        for slab in range(plan.turn):
            start = pl.multiple_of((index * plan.turn + slab) * word_rows, word_rows)
            panels = [stored.words[p, pl.ds(start, word_rows), :] for p in range(plan.panels)]
            runs += decode.levels(jnp.concatenate(panels, axis=1), table, plan)
        values, first = jnp.concatenate(runs), first_slab * SLAB + index * depth
        inputs = pl.ds(pl.multiple_of(index * depth, depth), depth)
        if plan.scales_sums:
            total[...] += _scaled_sums(x[:, inputs], values, groups, first, plan)
        elif problem.transposed:
            matrix = _scaled_weights(values, groups, first, plan)
            total[:, inputs] += _dot(_inside(x[...], step, plan), _inside(matrix, step, plan), 1)
        else:
            total[...] += _dot(x[:, inputs], _scaled_weights(values, groups, first, plan), 0)

    # The last block may reach past the matrix, where memory holds anything.
    turns = lax.div(jnp.minimum(plan.slabs, problem.slabs - first_slab), plan.turn)
    lax.fori_loop(0, turns, turn, None)

    @pl.when(step == plan.grid[2] - 1)
    def _() -> None:
        out[...] = total[...].astype(out.dtype)


def _scaled_sums(x: Array, values: Array, groups: Groups, first: Array, plan: Plan) -> Array:
    """For few rows: multiplies by the bare levels, then applies each group's scale and zero."""
    rows, problem = len(x), plan.problem
    length = math.gcd(problem.group, len(values))
    depth = max(length, min(plan.chip.unit_depth, len(values)))
    lane = lax.broadcasted_iota(jnp.int32, (rows, depth), 1)
    terms = []
    for start in range(0, len(values), depth):
        # Short groups fill the matrix unit together, each with its own copy of x, blank elsewhere.
        wide, edges = x[:, start : start + depth].astype(jnp.float32), range(0, depth, length)
        copies = [wide]
        if length < depth:
            copies = [jnp.where((lane >= at) & (lane < at + length), wide, 0) for at in edges]
        stacked = jnp.concatenate(copies).astype(x.dtype)
        products = _dot(stacked, values[start : start + depth].astype(x.dtype), 0)
        for index, (at, copy) in enumerate(zip(edges, copies, strict=True)):
            scales, zeros = groups.read(lax.div(first + start + at, problem.group), plan)
            sums = products[index * rows : (index + 1) * rows]
            if zeros is not None:
                sums -= copy.sum(axis=1, keepdims=True) * zeros
            terms.append(sums * scales)
    return sum(terms[1:], terms[0])


def _scaled_weights(values: Array, groups: Groups, first: Array, plan: Plan) -> Array:
    """For many rows: the weights themselves, rounded once to the type of x."""
    dtype = jnp.bfloat16 if plan.scales_in_halves else jnp.float32
    length, parts = math.gcd(plan.problem.group, len(values)), []

    def spread(row: Any) -> Array:
        return jnp.broadcast_to(jnp.float32(row), (length, plan.columns)).astype(dtype)

    for start in range(0, len(values), length):
        scales, zeros = groups.read(lax.div(first + start, plan.problem.group), plan)
        part = values[start : start + length].astype(dtype)
        parts.append((part if zeros is None else part - spread(zeros)) * spread(scales))
    return jnp.concatenate(parts).astype(plan.problem.dtype)


def _inside(block: Array, step: Array, plan: Plan) -> Array:
    """Blanks the columns of a last block that lie past the matrix, and may hold NaN."""
    if plan.problem.panels % plan.panels == 0:
        return block
    column = lax.broadcasted_iota(jnp.int32, block.shape, 1)
    inside = column < plan.problem.panels * LANES - step * plan.columns
    return jnp.where(inside, block.astype(jnp.float32), 0).astype(block.dtype)


def _dot(x: Array, matrix: Array, axis: int) -> Array:
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else lax.Precision.DEFAULT
    return lax.dot_general(x, matrix, (((1,), (axis,)), ((), ())), precision, jnp.float32)
