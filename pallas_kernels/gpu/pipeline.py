"""Bringing each step's operands into shared memory, ahead of the warpgroups that compute."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.block import Index, Place, divide
from pallas_kernels.gpu.mosaic import let_next_kernel_start, swizzled, wait_for_last_kernel
from pallas_kernels.gpu.plan import GROUPS_PER_ROW, PANEL, TILE, Plan
from pallas_kernels.gpu.step import Carry, Stage


def stage_types(plan: Plan) -> Stage:
    """Every stage's shared memory, with the stage as the first axis."""
    problem, tiling = plan.problem, plan.tiling
    panels, tiles = plan.step_shape
    groups = tiles * TILE // problem.group

    def per_channel(rows: int, dtype: Any) -> Any:
        return plgpu.SMEM((plan.stages, panels, rows, PANEL), dtype) if plan.stages_scales else None

    zeros = per_channel(pl.cdiv(groups, GROUPS_PER_ROW), f"uint{GROUPS_PER_ROW * problem.bits}")
    return Stage(
        swizzled(
            (plan.stages, tiling.rows, tiling.step_tiles * problem.tile_length), problem.dtype
        ),
        swizzled((plan.stages, panels, tiles * problem.bits // 4 * PANEL, PANEL), jnp.uint16),
        per_channel(groups, problem.scale_dtype),
        zeros if problem.has_zeros else None,
    )


def barrier_types(plan: Plan) -> tuple[Any, Any]:
    """For each stage, one barrier that says it is full and one that says it is free."""
    copies = sum(memory is not None for memory in stage_types(plan))
    return (
        plgpu.Barrier(num_arrivals=copies, num_barriers=plan.stages),
        plgpu.Barrier(num_arrivals=plan.tiling.workers, num_barriers=plan.stages),
    )


def fill_stages(place: Place, x_ref: Any, stages: Stage, full: Any, free: Any, matrix: int) -> None:
    """The loading warpgroup's whole job. The copy engine fills what is out of bounds with zeros."""
    plan = place.plan

    def weight_copies(step: Index) -> list[tuple[Any, Any]]:
        panel, tile = place.origin(step, matrix)
        group = place.first_group(tile)
        rows = tile * (plan.problem.bits // 4 * PANEL), group, divide(group, GROUPS_PER_ROW)
        return [
            (source.at[pl.ds(panel, target.shape[1]), pl.ds(row, target.shape[2])], target)
            for source, target, row in zip(place.weights[matrix][:3], stages[1:], rows, strict=True)
            if target is not None
        ]

    wait_for_last_kernel(plan.target)
    let_next_kernel_start(plan.target)

    @pl.loop(0, plan.steps)
    def _(step: Array) -> None:
        slot = lax.rem(step, plan.stages)
        pl.when(step >= plan.stages)(lambda: plgpu.barrier_wait(free.at[slot]))
        columns = pl.ds(place.along(step) * plan.problem.tile_length, stages.x.shape[2])
        for source, target in [*weight_copies(step), (x_ref.at[place.rows, columns], stages.x)]:
            plgpu.copy_gmem_to_smem(source, target.at[slot], full.at[slot])


def drain_stages(
    plan: Plan, stages: Stage, full: Any, free: Any, compute: Callable[..., Carry], carry: Carry
) -> Carry:
    """A computing warpgroup's side of `fill_stages`."""

    def one_step(step: Array, carry: Carry) -> Carry:
        slot = lax.rem(step, plan.stages)
        plgpu.barrier_wait(full.at[slot])
        carry = compute(step, Stage(*(None if s is None else s.at[slot] for s in stages)), carry)
        plgpu.commit_smem()  # orders our reads before the copy engine's next writes
        pl.when(step + plan.stages < plan.steps)(lambda: plgpu.barrier_arrive(free.at[slot]))
        return carry

    return lax.fori_loop(0, plan.steps, one_step, carry)


def load_and_compute(
    place: Place, x_ref: Any, compute: Callable[..., Carry], carry: Carry
) -> Carry:
    """Before Hopper: one warpgroup does both, on one tile at a time, and never out of bounds."""
    plan, types = place.plan, stage_types(place.plan)

    def word_block(step: Index) -> tuple[Index, Index]:
        panel, tile = place.origin(step)
        return panel * plan.problem.tiles + tile, 0

    def spec(memory: Any, index: Callable[[Index], tuple[Index, Index]]) -> Any:
        fill = plgpu.OOBFillMode.PROMISE_IN_BOUNDS
        shape, transforms = memory.shape[-2:], memory.transforms
        return plgpu.BlockSpec(shape, index, transforms=transforms, oob_fill_mode=fill)

    def one_step(index: tuple[Array], x_tile: Any, words: Any, carry: Carry) -> Carry:
        carry = compute(index[0], Stage(x_tile, words, None, None), carry)
        if plan.target.interpret:  # which models every copy as the copy engine's
            plgpu.commit_smem()
        return carry

    return plgpu.emit_pipeline(
        one_step,
        grid=(plan.steps,),
        in_specs=[
            spec(types.x, lambda step: (place.row_block, place.along(step))),
            spec(types.words, word_block),
        ],
        max_concurrent_steps=plan.stages,
        init_carry=carry,
    )(x_ref, place.weights[0].words)
