"""Solving a block's layers in turn, with the teacher running beside the student.

Each layer aims at the teacher's output, not at its own weights, and so undoes the error that has
built up before it.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxint4.calibration import passes
from jaxint4.calibration.memory import release_freed
from jaxint4.calibration.passes import SITES, outer_sum, rows
from jaxint4.calibration.sensitivity import Sensitivity
from jaxint4.calibration.solver import DAMPING, Damping, Grid, Solution, Statistics, solve
from jaxint4.core.meshes import place_weight
from jaxint4.core.sharding import placed_mesh, to_host
from jaxint4.models.block import Block
from jaxint4.models.decoder import Model
from jaxint4.ops.matmul import matmul


class Streams(NamedTuple):
    """The residual stream [windows, time, hidden] of each model."""

    student: Array
    teacher: Array


def first_streams(teacher: Model, tokens: np.ndarray) -> Streams:
    stream = passes.embed(teacher, tokens)
    return Streams(stream, stream)


def solve_block(
    teacher: Block,
    index: int,
    streams: Streams,
    grids: Mapping[str, Grid],
    damping: Damping = DAMPING,
    sensitivity: Mapping[str, Sensitivity] | None = None,
) -> tuple[Block, Streams, dict[str, Solution]]:
    """Returns the quantized block, the streams that leave it, and each layer's solution.

    Args:
        teacher: Its kernels are arrays, or anything that `matmul` takes and that has `dequantize`.
        grids: By kernel path. A layer that has none keeps the teacher's kernel.
        sensitivity: By kernel path.
    """
    student, solutions = teacher, {}
    for site, names in enumerate(SITES):
        paths = {n: path for n, path in passes.paths_in(index, grids).items() if n in names}
        known = {n: sensitivity[path] for n, path in paths.items()} if sensitivity else {}
        firsts = {n: known[n].first_token if known else None for n in paths}
        sums, kept, after = _observe(site, student, teacher, streams, firsts)
        for name, path in paths.items():
            release_freed()
            kernel = getattr(teacher, name).kernel
            seen = Statistics(*sums.pop(name))._replace(
                outputs=known[name].outputs if known else None
            )
            weight = kernel if isinstance(kernel, Array) else passes.as_matrix(kernel)
            solutions[path] = _solve_in_place(weight, seen, grids[path], damping, path)
        student = passes.with_kernels(student, {n: solutions[p].weight for n, p in paths.items()})
        if after is not None:
            streams = Streams(_advance(site, student, streams.student, kept), after)
        del kept
    return student, streams, solutions


def _solve_in_place(
    weight: Array, seen: Statistics, grid: Grid, damping: Damping, path: str
) -> Solution:
    """On a mesh, each process solves the whole layer on one device, and all keep their pieces."""
    if (mesh := placed_mesh(weight)) is None:
        return solve(weight, seen, grid, damping, path, smooth=False)

    def own_copy(leaf: Any) -> Any:
        return jnp.asarray(to_host(leaf)) if isinstance(leaf, Array) else leaf

    weight, seen, grid = jax.tree.map(own_copy, (weight, seen, grid))
    solution = solve(weight, seen, grid, damping, path, smooth=False)
    return solution._replace(weight=place_weight(path, solution.weight, mesh))


def _input(site: int, block: Block, x: Array) -> Array:
    if site < 2:
        normed = block.attention_input(x)
        return block.attend(normed, *passes.layout_of(x)) if site else normed
    return block.gate(block.mlp_input(x)) if site == 3 else block.mlp_input(x)


@functools.partial(jax.jit, static_argnames="site")
def _observe(
    site: int, student: Block, teacher: Block, streams: Streams, firsts: dict[str, Array | None]
) -> tuple[dict[str, tuple[Array, Array]], Array | None, Array | None]:
    """Returns each layer's Hessian and cross term, attention's output, and the teacher's stream."""
    adds_to_stream = site % 2 == 1

    def window(pair: Streams) -> tuple[Any, Any]:
        ours, theirs = (stream[None] for stream in pair)
        x, wanted = _input(site, student, ours), _input(site, teacher, theirs)
        miss, weights, after = rows(wanted - x), jnp.ones(x.shape[1]), None
        if adds_to_stream:
            after = (teacher.add_attention if site == 1 else teacher.add_mlp)(theirs, wanted)[0]
            miss = matmul(miss, getattr(teacher, SITES[site][0]).kernel)
            if not teacher.config.output_norms:
                miss += rows(theirs - ours)
                weights = passes.token_weights(theirs[0], after)
        sums = {}
        for name, first in firsts.items():
            root = (weights if first is None else weights.at[0].set(jnp.sqrt(first)))[:, None]
            seen, missed = ((a * root).astype(a.dtype) for a in (rows(x), miss))
            sums[name] = outer_sum(seen, seen), outer_sum(seen, missed)
        return sums, (x[0] if site == 1 else None, after)

    def add(totals: Any, pair: Streams) -> tuple[Any, Any]:
        sums, kept = window(pair)
        return jax.tree.map(jnp.add, totals, sums), kept

    shapes = jax.eval_shape(window, Streams(*(stream[0] for stream in streams)))[0]
    sums, (kept, after) = lax.scan(add, jax.tree.map(jnp.zeros_like, shapes), streams)
    if not adds_to_stream:  # the miss was summed in the inputs, which are the narrower side
        for name, (hessian, cross) in sums.items():
            sums[name] = hessian, cross @ passes.as_matrix(getattr(teacher, name).kernel)
    return sums, kept, after


@functools.partial(jax.jit, static_argnames="site")
def _advance(site: int, student: Block, stream: Array, mixed: Array | None) -> Array:
    if site == 1:
        return lax.map(lambda pair: student.add_attention(*pair), (stream, mixed))
    return lax.map(lambda x: student.add_mlp(x, _input(site, student, x)), stream)
