"""Calibrating any model, given a function that runs it and some batches."""

import dataclasses
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxint4.calibration import awq, solver
from jaxint4.calibration.memory import release_freed
from jaxint4.calibration.passes import outer_sum
from jaxint4.calibration.recipes import check_options
from jaxint4.calibration.solver import DAMPING, Damping, Grid, Solution, Statistics
from jaxint4.calibration.text import Progress
from jaxint4.calibration.traced_taps import Layer, Taps
from jaxint4.core.array import QuantizedArray, to_matrix
from jaxint4.core.calls import as_arguments
from jaxint4.core.format import INT4, Format
from jaxint4.core.lora import is_lora
from jaxint4.core.paths import list_names
from jaxint4.core.trees import map_weights, named_leaves, quantize

MOST_BATCHES = 10_000
_SWEEPS = 6  # of "best", at effort 1
_MOST_BYTES = 2**30  # of statistics held at once, unless one layer needs more
_FARTHEST = 0.5  # of a student's row from the teacher's, as a share of its length


# X.T @ X, and X.T @ (the teacher's X - X).
Sums = tuple[Array, Any]


class Solved(NamedTuple):
    """A calibrated tree. A matrix of a stack is named as in "blocks/kernel[3]".

    Attributes:
        errors: By name, each matrix's error on the batches as a share of plain rounding's.
        notes: By name, any extra damping or fallback that a matrix needed.
    """

    tree: Any
    errors: dict[str, float]
    notes: dict[str, str]


def calibrate_tree(
    tree: Any,
    fmt: Format = INT4,
    data: Any = None,
    method: str = "best",
    *,
    fn: Callable[..., Any],
    smooth: bool | None = None,
    effort: float = 1.0,
    progress: Progress | None = None,
    **choice: Any,
) -> Any:
    """Quantizes the weights that `quantize` would, so that `fn(tree, *batch)` changes least.

    Args:
        data: Batches. Each is a tuple of `fn`'s other arguments, or the only one.
        method: "gptq" rounds each layer with error feedback, on the float model's inputs. "best"
            also undoes the error of earlier layers. "awq" scales inputs and clips.
        smooth: Move range from large inputs into their weights. By default, for int4 activations.
        effort: Multiplies the number of sweeps that "best" makes over the batches.
        **choice: `skip`, `include` and `axes`, as in `quantize`.
    """
    if unknown := sorted(choice.keys() - {"skip", "include", "axes"}):
        raise TypeError(f"With fn=, calibrate does not take {', '.join(unknown)}.")
    check_options(method, effort, smooth)
    batches = as_batches(data)
    nearest = quantize(tree, fmt, fn=fn, args=batches[0], **choice)
    grids = {
        after.names[0]: after.value
        for before, after in zip(named_leaves(tree), named_leaves(nearest), strict=True)
        if type(before.value) is not type(after.value)
    }
    solved = solve_tree(
        tree,
        grids,
        fn,
        batches,
        method,
        keep_grids=False,
        smooth=smooth,
        effort=effort,
        progress=progress,
    )
    for note in dict.fromkeys(solved.notes.values()):
        names = list_names(name for name, own in solved.notes.items() if own == note)
        warnings.warn(f"{names}: {note}.", stacklevel=3)
    return solved.tree


def solve_tree(
    teacher: Any,
    grids: Mapping[str, QuantizedArray],
    fn: Callable[..., Any],
    batches: Any,
    method: str = "best",
    *,
    keep_grids: bool = True,
    damping: Damping = DAMPING,
    smooth: bool | None = None,
    effort: float = 1.0,
    progress: Progress | None = None,
) -> Solved:
    """Returns the teacher with each weight that `grids` names solved, in that one's format.

    Args:
        teacher: Those weights are floats, or adapted with their grid's axes.
        keep_grids: Choose only the codes, and keep the scales and zero points.
    """
    check_options(method, effort, smooth)
    batches, taps, students = as_batches(batches), Taps(fn, teacher), dict(grids)
    arrays = [leaf for leaf in jax.tree.leaves((teacher, batches)) if isinstance(leaf, Array)]
    if any(len(array.devices()) > 1 for array in arrays):
        raise ValueError("With fn=, the tree and the batches must be on one device. Shard after.")
    originals = {leaf.names[0]: leaf.value for leaf in named_leaves(teacher)}
    layers = [(n, at) for n, w in grids.items() for at in range(math.prod(w.stack_shape))]
    layers = list(dict.fromkeys([*taps(batches[0], grids), *layers]))
    sweeps = math.ceil(_SWEEPS * effort) if method == "best" else 1
    solutions: dict[Layer, Solution] = {}
    for stage in _stages(layers, grids, sweeps):
        rounded = set(solutions) if method == "best" else set()
        weight_of = functools.partial(_float_matrix, originals, grids)
        seen = _observe(taps, batches, students if rounded else grids, rounded, stage)
        for layer in stage:
            name, weight, grid = _name(layer, grids), weight_of(layer), _matrix(grids, layer)
            own: Grid = grid if keep_grids else grid.format
            solutions[layer] = _solve(
                weight, seen.pop(layer, None), own, method, name, damping=damping, smooth=smooth
            )
            if progress:
                progress(len(solutions), len(layers))
        students |= {name: _restacked(name, grids, solutions) for name in dict(stage)}
        release_freed()
    named = {_name(layer, grids): solution for layer, solution in solutions.items()}
    return Solved(
        map_weights(lambda name, value: students.get(name, value), teacher),
        {name: solution.error for name, solution in named.items()},
        {name: solution.note for name, solution in named.items() if solution.note},
    )


def as_batches(data: Any) -> list[tuple[Any, ...]]:
    """Returns each batch as a tuple of arguments. An array or a mapping is one batch."""
    if isinstance(data, Mapping) or hasattr(data, "shape"):
        data = [data]
    if isinstance(data, str | bytes | tuple) or not isinstance(data, Iterable):
        raise TypeError(
            "With fn=, data is a list of batches, as in [x1, x2] or [(x1, mask1), (x2, mask2)]; "
            f"got {type(data).__name__}."
        )
    batches = list(map(as_arguments, itertools.islice(data, MOST_BATCHES + 1)))
    if not 0 < len(batches) <= MOST_BATCHES:
        count = "more" if batches else "none"
        raise ValueError(f"data must hold from 1 to {MOST_BATCHES} batches, but it has {count}.")
    return batches


def _stages(
    layers: list[Layer], grids: Mapping[str, QuantizedArray], sweeps: int
) -> Iterator[list[Layer]]:
    """Cuts the layers into at least this many runs, each with statistics that fit in memory."""
    stage: list[Layer] = []
    held = 0
    for layer in layers:
        size = 16 * grids[layer[0]].inputs ** 2
        if stage and (held + size > _MOST_BYTES or len(stage) >= len(layers) / sweeps):
            yield stage
            stage, held = [], 0
        stage.append(layer)
        held += size
    yield stage


def _observe(
    taps: Taps,
    batches: list[tuple[Any, ...]],
    students: Mapping[str, QuantizedArray],
    rounded: set[Layer],
    stage: list[Layer],
) -> dict[Layer, dict[int, Sums]]:
    """Returns each layer's sums: once some layers are rounded, for each half of the data."""
    sums: dict[Layer, dict[int, Sums]] = {}
    for index, batch in enumerate(batches):
        ours = taps(batch, students, rounded, set(stage))
        theirs = taps(batch, students, (), set(stage)) if rounded else {}
        for layer in filter(ours.get, stage):
            x, own = np.concatenate(ours.pop(layer)), sums.setdefault(layer, {})
            if not rounded:
                own[0] = _add(own.get(0), x, None)
                continue
            wanted = np.concatenate(theirs.pop(layer, []) or [x])
            wanted = wanted if wanted.shape == x.shape else x  # it took another branch
            pieces = np.array_split(np.stack([x, wanted]), 1 if len(batches) > 1 else 2, axis=1)
            for half, piece in enumerate(pieces, 2 * index // len(batches)):
                own[half] = _add(own.get(half), *piece)
    return sums


@functools.partial(jax.jit, donate_argnums=0)
def _add(totals: Sums | None, x: Array, wanted: Array | None) -> Sums:
    short, drift = x.astype(jnp.bfloat16), None
    if wanted is not None:
        miss, x = wanted.astype(jnp.float32) - x, x.astype(jnp.float32)
        # A row far from the teacher's is another token's: the two models routed it differently.
        is_near = (miss**2).sum(1, keepdims=True) <= _FARTHEST**2 * (x**2).sum(1, keepdims=True)
        drift = outer_sum(short, jnp.where(is_near, miss, 0).astype(jnp.bfloat16))
    sums = outer_sum(short, short), drift
    return sums if totals is None else jax.tree.map(jnp.add, totals, sums)


@jax.jit
def _statistics(weight: Array, halves: list[Sums], damping: float | None) -> Statistics:
    """Keeps as much of the correction for earlier layers as carries from one half to the other.

    On few or like examples, the rest fits only those, and harms all others. Without `damping` it
    is all kept: in a merge, what earlier layers miss is their update, not rounding's noise.
    """
    hessian, drift = jax.tree.map(lambda *sums: sum(sums), *halves)
    if drift is None or (damping is not None and len(halves) == 1):
        return Statistics(hessian)
    if damping is None:
        return Statistics(hessian, drift @ weight)
    sides = [(own, missed @ weight) for own, missed in halves]
    gain = cost = jnp.zeros(())
    for (fitted, cross), (other, other_cross) in (sides, sides[::-1]):
        lower = jnp.linalg.cholesky(solver.damped(fitted, damping))
        change = jax.scipy.linalg.cho_solve((lower, True), cross) / jnp.diagonal(fitted).mean()
        gain += (change * other_cross).sum()
        cost += (change * (other @ change)).sum()
    share = jnp.clip(jnp.nan_to_num(gain / cost), 0, 1)
    return Statistics(hessian, share * (sides[0][1] + sides[1][1]))


def _solve(
    weight: Array, sums: Any, grid: Grid, method: str, name: str, **options: Any
) -> Solution:
    if sums is None:
        nearest = (
            quantize(weight, grid) if isinstance(grid, Format) else solver.nearest_on(weight, grid)
        )
        return Solution(nearest, 1.0, "no batch multiplies by it, so it was rounded to nearest")
    damping = options["damping"].regression if isinstance(grid, Format) else None
    seen = _statistics(weight, list(sums.values()), damping)
    if method == "awq" and isinstance(grid, Format):
        return awq.solve_alone(weight, seen.hessian, grid, name)
    return solver.solve(weight, seen, grid, name=name, **options)


def _name(layer: Layer, grids: Mapping[str, QuantizedArray]) -> str:
    name, position = layer
    return f"{name}[{position}]" if grids[name].stack_shape else name


def _at(weight: Any, position: int, stack: tuple[int, ...]) -> Any:
    return jax.tree.map(lambda a: a[np.unravel_index(position, stack)], weight) if stack else weight


def _matrix(grids: Mapping[str, QuantizedArray], layer: Layer) -> QuantizedArray:
    one = _at(grids[layer[0]], layer[1], grids[layer[0]].stack_shape)
    return dataclasses.replace(one, weight_shape=(one.inputs, one.outputs), in_axes=(0,))


def _float_matrix(
    originals: Mapping[str, Any], grids: Mapping[str, QuantizedArray], layer: Layer
) -> Array:
    name, position = layer
    one = _at(originals[name], position, grids[name].stack_shape)
    one = one.dequantize(jnp.float32) if is_lora(one) else jnp.asarray(one, jnp.float32)
    return to_matrix(one, grids[name].in_axes)


def _restacked(
    name: str, grids: Mapping[str, QuantizedArray], solutions: Mapping[Layer, Solution]
) -> QuantizedArray:
    """Returns the weight with those of its matrices that are solved in their places."""
    like = grids[name]
    layers = [(name, position) for position in range(math.prod(like.stack_shape))]
    parts = [solutions[x].weight if x in solutions else _matrix(grids, x) for x in layers]
    static: Any = {f: getattr(like, f) for f in ("weight_shape", "in_axes", "dtype", "split")}
    if any(part.smoothing is not None for part in parts):
        ones = jnp.ones(like.inputs, jnp.float32)
        parts = [
            dataclasses.replace(p, smoothing=ones) if p.smoothing is None else p for p in parts
        ]
    parts = [dataclasses.replace(part, **static) for part in parts]
    return jax.tree.map(lambda *a: jnp.stack(a).reshape(*like.stack_shape, *a[0].shape), *parts)
