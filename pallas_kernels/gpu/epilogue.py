"""Adding up the warpgroups that share columns, and storing the result."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.block import Place
from pallas_kernels.gpu.mosaic import store, swizzled
from pallas_kernels.gpu.plan import Plan


def memory_types(plan: Plan) -> tuple[Any, Any]:
    """Room for the partial sums and for the result. It overlays the stages."""
    teams = plan.tiling.teams
    partials = swizzled((teams * plan.senders, *plan.acc_shape), jnp.float32, row_bytes=32)
    allocate: Any = swizzled if plan.stored_dtype.itemsize == 2 else plgpu.SMEM
    result = allocate((teams, *plan.acc_shape[::-1]), plan.stored_dtype)
    return partials if plan.senders else None, result


def barrier_types(plan: Plan) -> tuple[Any, Any]:
    """One barrier that says the stages are done with, and one that says the partial sums are in.

    The teams share the second: a store to another block hangs on any but an array's first barrier.
    """
    workers = plan.tiling.workers
    return (
        plgpu.ClusterBarrier(collective_axes=("split",), num_arrivals=workers)
        if plan.clustered
        else plgpu.Barrier(num_arrivals=workers),
        plgpu.Barrier(num_arrivals=max(plan.senders * plan.tiling.teams, 1)),
    )


def sum_and_store(
    place: Place,
    sums: Array,
    out_refs: Sequence[Any],
    memory: tuple[Any, Any],
    barriers: tuple[Any, Any],
) -> None:
    """The first warpgroup of each team adds the others' sums in a fixed order, and stores them."""
    plan, team, (partials, results), (done, sent) = place.plan, place.team, memory, barriers
    plgpu.commit_smem()  # also joins the four warps, which a cluster barrier does not
    plgpu.barrier_arrive(done)
    plgpu.barrier_wait(done)
    rank = place.piece + (place.part * plan.tiling.slices if plan.clustered else 0)

    @pl.when(rank > 0)
    def _() -> None:
        target = partials.at[team * plan.senders + rank - 1]
        if plan.clustered:
            plgpu.async_store_smem(
                sums,
                target,
                sent,
                cluster_idx=jnp.int32(0),
                cluster_dim="split",
                optimized=False,
            )
        else:
            store(target, sums)
            plgpu.barrier_arrive(sent)

    @pl.when(rank == 0)
    def _() -> None:
        total, result = sums, results.at[team]
        if plan.senders:
            plgpu.barrier_wait(sent)
        for sender in range(plan.senders):
            source = partials.at[team * plan.senders + sender]
            total += plgpu.load(source, layout=plgpu.Layout.WGMMA, optimized=False)
        total = total.astype(plan.stored_dtype)
        total = plgpu.layout_cast(total, plgpu.Layout.WGMMA_TRANSPOSED)
        if total.dtype.itemsize == 2:
            result.T[...] = total
        else:
            store(result.T, total)
        plgpu.commit_smem()

        def send(matrix: int) -> None:  # the copy engine drops rows that are out of bounds
            part = place.part if plan.stored_parts > 1 else 0
            target = out_refs[matrix].at[part, place.rows, place.columns(matrix)]
            plgpu.copy_smem_to_gmem(result, target)

        place.for_own_matrix(send)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
