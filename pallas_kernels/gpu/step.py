"""One step of the contraction, as one warpgroup computes it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.block import Index, Place, divide, load_channels
from pallas_kernels.gpu.decode import Constants, decode_tile
from pallas_kernels.gpu.mosaic import mma
from pallas_kernels.gpu.plan import GROUPS_PER_ROW, PANEL, TILE

# Each strip's sums, unless wgmma holds them, and the next step's meta-scales.
Carry = tuple[list[Array], list[list[Array]]]


class Stage(NamedTuple):
    """One step's operands in shared memory.

    Attributes:
        x: [rows, contracted columns].
        words: [panels, 64 rows for each nibble of each tile, 64].
        scales: [panels, groups, 64], or None to read them from global memory.
        zeros: [panels, rows of zero points, 64], likewise.
    """

    x: Any
    words: Any
    scales: Any
    zeros: Any


def contract(
    place: Place, constants: Constants, loop: Callable[[Callable[..., Carry], Carry], Carry]
) -> Array:
    """Returns the warpgroup's sums [columns, rows].

    `loop(fn, carry)` must call `fn(step, stage, carry)` for each step, once its stage is loaded.
    """
    plan = place.plan
    shape, width = (PANEL, plan.tiling.rows), plan.tiling.width

    def run(acc_refs: list[Any], sums: list[Array]) -> Array:
        step = functools.partial(_step, place, constants, acc_refs)
        sums, _ = loop(step, (sums, _read_metas(place, 0)))
        total = jnp.concatenate(sums or [ref[...] for ref in acc_refs])
        return total if constants.gain is None else total / constants.gain

    if plan.target.has_wgmma and not plan.target.interpret:  # the interpreter's needs refs
        return pl.run_scoped(lambda refs: run(refs, []), [plgpu.ACC(shape, jnp.float32)] * width)
    zeros = jnp.zeros(shape, jnp.float32)
    return run([], [plgpu.layout_cast(zeros, plgpu.Layout.MMA_ACC(plan.problem.dtype))] * width)


def _step(
    place: Place, constants: Constants, acc_refs: list[Any], step: Index, stage: Stage, carry: Carry
) -> Carry:
    plan, tiling, sums = place.plan, place.plan.tiling, list(carry[0])
    upcoming = _read_metas(place, step + 1)  # a step early, to hide the wait for global memory

    def add(strip: int, weights: Array, position: Index) -> None:
        x_ref = stage.x.at[:, pl.ds(position * PANEL, PANEL)].T
        if sums:
            sums[strip] = mma(plan.target, sums[strip], weights, x_ref)
        else:
            plgpu.wgmma(acc_refs[strip], weights, x_ref)
            plgpu.wgmma_wait(1)  # the next plane decodes meanwhile

    for i, ((panel, tile), metas) in enumerate(zip(_own_tiles(place), carry[1], strict=True)):
        plane = _decode(place, constants, step, stage, panel, tile, metas)
        if plan.problem.transposed:
            for strip in range(tiling.width):
                add(strip, plane(strip), panel)
        else:
            for p in range(TILE // PANEL):
                add(i % tiling.width, plane(p), tile * (TILE // PANEL) + p)
    if acc_refs:
        plgpu.wgmma_wait(0)
    return sums, upcoming


def _own_tiles(place: Place) -> list[tuple[Index, Index]]:
    """The panel and tile, within a stage, of everything that this warpgroup decodes."""
    tiling = place.plan.tiling
    first_strip = place.team * tiling.width
    along = [place.piece * tiling.depth + depth for depth in range(tiling.depth)]
    if place.plan.problem.transposed:
        return [(panel, divide(first_strip, TILE // PANEL)) for panel in along]
    return [(first_strip + strip, tile) for tile in along for strip in range(tiling.width)]


def _read_metas(place: Place, step: Index) -> list[list[Array]]:
    double_quantized = place.weights[0].meta is not None
    count = pl.cdiv(TILE, place.plan.problem.group * GROUPS_PER_ROW) if double_quantized else 0

    def of_tile(panel: Index, tile: Index) -> list[Array]:
        row = divide(place.first_group(place.origin(step)[1] + tile), GROUPS_PER_ROW)
        return [place.read("meta", step, panel, row + i) for i in range(count)]

    return [of_tile(*at) for at in _own_tiles(place)]


def _decode(
    place: Place,
    constants: Constants,
    step: Index,
    stage: Stage,
    panel: Index,
    tile: Index,
    metas: list[Array],
) -> Callable[[int], Array]:
    plan, problem = place.plan, place.plan.problem
    first_tile = place.origin(step)[1]
    first_group = place.first_group(first_tile)

    def reader(field: str, first_row: Index) -> Callable[[Index], Array]:
        if (ref := getattr(stage, field)) is None:
            return functools.partial(place.read, field, step, panel)
        return lambda row: load_channels(plan, ref.at[panel, row - first_row])

    digits = problem.bits // 4
    words = stage.words.at[panel] if len(stage.words.shape) == 3 else stage.words
    return decode_tile(
        plan,
        constants,
        [words.at[pl.ds((tile * digits + digit) * PANEL, PANEL)] for digit in range(digits)],
        first_tile + tile,
        (place.team * plan.tiling.width) & 3 if problem.transposed else 0,
        reader("scales", first_group),
        reader("zeros", divide(first_group, GROUPS_PER_ROW)) if problem.has_zeros else None,
        metas,
    )
