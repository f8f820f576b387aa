"""The fused product.

It computes the transpose, Wᵀ·Xᵀ: weights are dequantized in registers as the tensor cores' left
operand, so a block needs only 8 rows of x. From Hopper on, one warpgroup loads and others compute.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import epilogue, nibbles, pipeline
from pallas_kernels.gpu.block import Place, locate
from pallas_kernels.gpu.decode import Constants
from pallas_kernels.gpu.mosaic import store, wait_for_last_kernel
from pallas_kernels.gpu.plan import PANEL, GpuWeight, Plan
from pallas_kernels.gpu.step import contract


@functools.partial(jax.jit, static_argnames="plan")
def matmul(
    x: Array, weights: Sequence[GpuWeight], plan: Plan, owners: Array | None = None
) -> list[Array]:
    """Returns x times each matrix, with columns padded to whole blocks.

    Args:
        owners: In a grouped product, each block's matrix. A block with -1 is left unwritten.
    """
    problem = plan.problem
    table = nibbles.table_words(plan) if problem.levels else None
    gain = _float16_gain(weights) if problem.dtype == jnp.float16 else None
    launch = _launch if plan.target.has_tma else _launch_before_hopper
    parts = launch(x, weights, (table, gain, owners), plan)
    sums = [part[0] if len(part) == 1 else part.sum(0) for part in parts]
    return [total[: problem.rows].astype(problem.out_dtype) for total in sums]


def _launch(x: Array, weights: Sequence[GpuWeight], small: Any, plan: Plan) -> list[Array]:
    tiling, table = plan.tiling, small[0]
    # A tiled copy takes under 8 rows or a multiple of 8, and whole tiles of 64 columns.
    x = _pad(x, 8 if len(x) > 8 else 1, PANEL)
    weights = [w._replace(words=w.words.reshape(len(w.words), -1, PANEL)) for w in weights]
    # Two large accumulators need the registers that the loading warpgroup can spare.
    rebalance = tiling.workers == 2 and tiling.width * tiling.rows > 128 and plan.target.has_wgmma

    def body(x_ref: Any, weight_refs: Any, small_refs: Any, *refs: Any) -> None:
        block = functools.partial(one_block, x_ref, small_refs[0], small_refs[1], refs)
        locate(plan, weight_refs).unless_unused(small_refs[2], block)

    def one_block(x_ref: Any, table_ref: Any, gain_ref: Any, refs: Any, place: Place) -> None:
        *out_refs, (stages, last_memory), shared_table, stage_barriers, last_barriers = refs
        thread = lax.axis_index("thread")

        @pl.when(thread == tiling.workers)
        def _() -> None:
            if rebalance and not plan.target.interpret:
                plgpu.set_max_registers(24, action="decrease")
            if shared_table:  # a constant, so it need not wait for the last kernel
                fill_mode = plgpu.OOBFillMode.PROMISE_IN_BOUNDS
                plgpu.copy_gmem_to_smem(table_ref, *shared_table, oob_mode=fill_mode)
            fill = functools.partial(pipeline.fill_stages, place, x_ref, stages, *stage_barriers)
            place.for_own_matrix(fill)

        @pl.when(thread < tiling.workers)
        def _() -> None:
            if rebalance and not plan.target.interpret:
                plgpu.set_max_registers(240, action="increase")
            wait_for_last_kernel(plan.target)
            loop = functools.partial(pipeline.drain_stages, plan, stages, *stage_barriers)
            if shared_table:
                plgpu.barrier_wait(shared_table[1])
            levels = shared_table[0] if shared_table else table_ref
            sums = contract(place, _constants(plan, levels, gain_ref), loop)
            epilogue.sum_and_store(place, sums, out_refs, last_memory, last_barriers)

    # Whole blocks: Mosaic drops an axis of one tile from a copy, and its bounds check with it.
    widths = [(strips + -strips % tiling.strips) * PANEL for strips in plan.problem.strips]
    shapes = [(plan.stored_parts, len(x), width) for width in widths]
    return plgpu.kernel(
        body,
        out_type=[jax.ShapeDtypeStruct(shape, plan.stored_dtype) for shape in shapes],
        scratch_types=[
            plgpu.RefUnion(pipeline.stage_types(plan), epilogue.memory_types(plan)),
            (plgpu.SMEM(table.shape, table.dtype), plgpu.Barrier()) if plan.shares_table else (),
            pipeline.barrier_types(plan),
            epilogue.barrier_types(plan),
        ],
        num_threads=tiling.workers + 1,
        thread_name="thread",
        **_grid(plan),
        **plan.target.kernel_options("int4_matmul", unsafe_no_auto_barriers=True),
    )(x, weights, small)


def _launch_before_hopper(
    x: Array, weights: Sequence[GpuWeight], small: Any, plan: Plan
) -> list[Array]:
    """Without a copy engine: one launch for each matrix, on a padded x, and XLA transposes."""
    x = _pad(x, plan.tiling.rows, plan.problem.tile_length)

    def one(weight: GpuWeight, panels: int) -> Array:
        problem = plan.problem._replace(panels=(panels,))
        own = dataclasses.replace(plan, problem=problem)

        def body(x_ref: Any, refs: GpuWeight, small_refs: Any, out_ref: Any) -> None:
            block = functools.partial(one_block, x_ref, small_refs[0], small_refs[1], out_ref)
            locate(own, [refs]).unless_unused(small_refs[2], block)

        def one_block(
            x_ref: Any, table_ref: Any, gain_ref: Any, out_ref: Any, place: Place
        ) -> None:
            loop = functools.partial(pipeline.load_and_compute, place, x_ref)
            sums = contract(place, _constants(own, table_ref, gain_ref), loop)
            store(out_ref.at[place.part, place.columns(0), place.rows], sums)

        shape = own.stored_parts, problem.strips[0] * PANEL, len(x)
        return plgpu.kernel(
            body,
            out_type=jax.ShapeDtypeStruct(shape, jnp.float32),
            **_grid(own),
            **own.target.kernel_options("int4_matmul"),
        )(x, weight._replace(words=weight.words.reshape(-1, PANEL)), small).mT

    return list(map(one, weights, plan.problem.panels))


def _grid(plan: Plan) -> dict[str, Any]:
    blocks, split = plan.blocks // plan.tiling.split, plan.tiling.split
    if plan.clustered:
        cluster = {"cluster": (split,), "cluster_names": ("split",)}
        return {"grid": (blocks,), "grid_names": ("block",), **cluster}
    return {"grid": (split, blocks), "grid_names": ("split", "block")}


def _constants(plan: Plan, table_ref: Any, gain_ref: Any) -> Constants:
    table = None if table_ref is None else nibbles.open_table(plan, table_ref)
    return Constants(table, None if gain_ref is None else gain_ref[0])


def _float16_gain(weights: Sequence[GpuWeight]) -> Array:
    """The power of two that brings the largest scale into [64, 128).

    Weights then neither overflow float16 nor, unless 2^20 times smaller, lose any precision in it.
    """
    # Read as a float, a meta-scale is the largest scale of its block.
    magnitudes = [jnp.abs(w.scales if w.meta is None else w.meta.view("float32")) for w in weights]
    peak = functools.reduce(jnp.maximum, [m.astype(jnp.float32).max() for m in magnitudes])
    return 64 / power_of_two_below(peak)[None]


def power_of_two_below(magnitudes: Array) -> Array:
    """Rounds float32 down to a power of two that is safe to divide by."""
    exponents = lax.bitcast_convert_type(magnitudes, jnp.int32) & 0x7F800000
    return jnp.clip(lax.bitcast_convert_type(exponents, jnp.float32), 2.0**-110, 2.0**126)


def _pad(x: Array, rows: int, columns: int) -> Array:
    return jnp.pad(x, ((0, -x.shape[0] % rows), (0, -x.shape[1] % columns)))
