"""x times a packed matrix, or times its transpose, with no dense weight outside VMEM."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.tpu.block import kernel
from pallas_kernels.tpu.decode import Groups, run_rows, table_of
from pallas_kernels.tpu.plan import GROUPS_PER_ROW, LANES, SLAB, Plan, TpuWeight

_SEMANTICS: Any = "parallel", "parallel", "arbitrary"


def matmul(
    x: Array, weight: TpuWeight, plan: Plan, interpret: Any = False, owners: Array | None = None
) -> Array:
    """Returns [rows, the result's width with its padding]. x may lack the padding.

    Args:
        owners: For a stack of matrices, the one that each block of rows takes. The last blocks may
            have -1, and are left unwritten.
    """
    problem, (inner, outer) = plan.problem, plan.widths
    widths = problem.slabs * SLAB, problem.panels * LANES
    x_width, out_width = widths[::-1] if problem.transposed else widths
    x = jnp.pad(x, ((0, 0), (0, x_width - x.shape[1])))
    prefetched = () if owners is None else (owners,)
    weight = (jax.vmap(_for_mosaic) if prefetched else _for_mosaic)(weight)
    panels = (*(None for _ in prefetched), plan.panels)

    def place(row: Array, column: Array, step: Array, *owner_refs: Any) -> tuple[Array, ...]:
        """The block's index in the stack if there is one, among the panels, and among the slabs."""
        within = (step, column) if problem.transposed else (column, step)
        return *(jnp.maximum(ref[row], 0) for ref in owner_refs), *within

    def all_groups(leaf: Array) -> pl.BlockSpec:
        return pl.BlockSpec((*panels, *leaf.shape[-2:]), lambda *at: (*place(*at)[:-1], 0, 0))

    def body(*refs: Any) -> None:
        kernel(*refs[len(prefetched) :], plan=plan)

    word_block = *panels, plan.slabs * SLAB * problem.bits // 32, LANES
    weight_specs = jax.tree.map(all_groups, weight)._replace(
        words=pl.BlockSpec(word_block, lambda *at: (*place(*at), 0))
    )
    table = table_of(plan)
    per_group = pltpu.VMEM((GROUPS_PER_ROW * run_rows(plan), plan.columns), jnp.float32)
    out = jax.ShapeDtypeStruct(
        (problem.rows, out_width),
        problem.out_dtype,
        manual_axis_type=jax.typeof(x).manual_axis_type,
    )
    moved = sum(a.size * a.dtype.itemsize for a in jax.tree.leaves((x, weight, out)))
    row_blocks = plan.grid[0] if owners is None else (owners >= 0).sum(dtype=jnp.int32).clip(1)
    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=len(prefetched),
        grid=(row_blocks, *plan.grid[1:]),
        in_specs=[
            pl.BlockSpec((plan.rows, inner), lambda *at: (at[0], at[2])),
            weight_specs,
            None if table is None else pl.BlockSpec(table.shape, lambda *_: (0, 0)),
        ],
        out_specs=pl.BlockSpec((plan.rows, outer), lambda *at: at[:2]),
        scratch_shapes=[
            pltpu.VMEM((plan.rows, outer), jnp.float32),
            Groups(per_group, per_group if problem.has_zeros else None),  # type: ignore[list-item]
        ],
    )
    return pl.pallas_call(
        body,
        out,
        grid_spec=grid,
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("arbitrary",) * 3 if prefetched else _SEMANTICS,
            vmem_limit_bytes=plan.chip.limit,
        ),
        cost_estimate=pl.CostEstimate(2 * x.size * out_width, 0, moved),
        interpret=interpret,
        name="jaxint4_matmul",
    )(*prefetched, x, weight, table)


def _for_mosaic(weight: TpuWeight) -> TpuWeight:
    """Hides float16 as its bits, and spreads each meta-scale over the lanes that it serves."""
    scales, meta = weight.scales, weight.meta
    if scales.dtype == jnp.float16:
        scales = lax.bitcast_convert_type(scales, jnp.uint16)
    if meta is not None:
        meta = jnp.repeat(meta.reshape(len(meta), -1, 2), LANES // 2, axis=2)
        scales = jnp.pad(scales, ((0, 0), (0, -scales.shape[1] % GROUPS_PER_ROW), (0, 0)))
    return weight._replace(scales=scales, meta=meta)
