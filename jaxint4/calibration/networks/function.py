"""Any tree as a `Network`, given a function that runs it. It is tapped through `fuse`."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxint4.calibration.networks.base import (
    Matrix,
    Part,
    Plan,
    Reduce,
    outer_sum,
)
from jaxint4.calibration.networks.function_taps import Programs, difference
from jaxint4.calibration.networks.stacks import matrix_at, names_in, restacked
from jaxint4.calibration.solver import awq
from jaxint4.calibration.solver.gptq import (
    Grid,
    Solution,
    Statistics,
    check_finite,
    damped,
    nearest_on,
    solve,
)
from jaxint4.core.arrays.nearest import quantize_array
from jaxint4.core.arrays.quantized import QuantizedArray
from jaxint4.core.formats.format import Format
from jaxint4.core.progress import Progress
from jaxint4.core.trees.calls import JitTree, as_arguments, to_jit_tree
from jaxint4.core.trees.leaves import map_weights, named_leaves

MOST_BATCHES = 10_000
UNSEEN = "no batch multiplies by it, so it was rounded to nearest"
_MOST_BYTES = 2**30  # of statistics held at once, unless one layer needs more
_FARTHEST = 0.5  # of a student's row from the teacher's, as a share of its length

# X.T @ X, and X.T @ (the teacher's X - X).
Sums = tuple[Array, Any]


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


def check_one_device(*trees: Any) -> None:
    if any(len(x.devices()) > 1 for x in jax.tree.leaves(trees) if isinstance(x, Array)):
        raise ValueError("With fn=, the tree and the batches must be on one device. Shard after.")


@dataclasses.dataclass(frozen=True)
class Function:
    """A batch is a tuple of the function's other arguments.

    Attributes:
        students: By path, each weight to work on in a rounded form, which also gives its axes.
    """

    tree: Any
    programs: Programs
    students: Mapping[str, QuantizedArray]
    gated = frozenset[str]()
    has_attention_sink = False

    @property
    def output_width(self) -> int:
        return sum(like.size // like.inputs for like in self.students.values())

    @functools.cached_property
    def _weights(self) -> dict[str, Any]:
        return {leaf.names[0]: leaf.value for leaf in named_leaves(self.tree)}

    @functools.cached_property
    def _places(self) -> dict[str, tuple[str, int]]:
        """By the name of each matrix, its weight's path and its position in the stack."""
        named = ((path, names_in(path, like)) for path, like in self.students.items())
        return {name: (path, at) for path, names in named for at, name in enumerate(names)}

    def matrices(self) -> Iterator[Matrix]:
        for name, (path, at) in self._places.items():
            yield Matrix(name, path, matrix_at(self._weights[path], at, self.students[path]))

    def norms(self) -> dict[str, tuple[Array, float]]:
        return {}

    def replace(self, weights: Mapping[str, Any]) -> Self:
        changed = {self._places[name][0] for name in weights}
        new = {path: restacked(path, self.students[path], weights) for path in changed}
        tree = map_weights(lambda path, old: new.get(path, old), self.tree)
        return dataclasses.replace(self, tree=tree, students={**self.students, **new})

    def outputs(self, batch: tuple[Any, ...]) -> list[Array]:
        return self.programs.outputs(self._call(batch))

    def distance(self, teacher: Self, batches: Sequence[Any]) -> float:
        gaps = (map(difference, self.outputs(x), teacher.outputs(x)) for x in batches)
        return sum(float((gap.astype(jnp.float32) ** 2).sum()) for some in gaps for gap in some)

    def backward(self, batch: Any, towards: Array | Self, reduce: Reduce) -> Iterator[Any]:
        target = towards.outputs(batch) if isinstance(towards, Function) else towards
        sums = self.programs.backward(self._call(batch), dict(self.students), target, reduce)
        for name, (path, at) in self._places.items():
            yield name, jax.tree.map(lambda a, at=at: a[at], sums[path])

    def inputs(
        self, batch: Any, students: Any, rounded: Collection[str], wanted: Collection[str]
    ) -> dict[str, list[np.ndarray]]:
        """Lists the matrices in the order that they first ran, the wanted ones with their inputs.

        Args:
            rounded: The matrices whose student runs, in place of the tree's own weight.
        """

        def flags(names: list[str]) -> tuple[np.ndarray, ...]:
            chosen = (np.array([name in some for name in names]) for some in (rounded, wanted))
            return *chosen, np.arange(len(names), dtype=np.int32)

        names = {path: names_in(path, like) for path, like in students.items()}
        self.programs.seen.clear()
        self.programs.record(self._call(batch), students, {k: flags(x) for k, x in names.items()})
        jax.effects_barrier()
        seen = self.programs.seen
        return {names[path][at]: seen.pop((path, at)) for path, at in list(seen)}

    def sweep(
        self, batches: Sequence[Any], plan: Plan, done: list[Any], state: Any, progress: Progress
    ) -> Iterator[Part]:
        students = {path: self._on_grid(path, grid) for path, grid in plan.grids.items()}
        widths = {x: w.inputs for path, w in students.items() for x in names_in(path, w)}
        order = dict.fromkeys(self.inputs(batches[0], students, (), ())) | widths
        rounded, count = set[str](), 0
        for index, names in enumerate(_in_parts(order, plan.recipe.sweeps)):
            weights = done[index] if index < len(done) else None
            if weights is None:
                solutions = self._solve_part(batches, plan, students, rounded, names)
                yield Part(weights := {k: x.weight for k, x in solutions.items()}, solutions)
            if plan.recipe.feedback:
                students = {path: restacked(path, x, weights) for path, x in students.items()}
                rounded.update(names)
            progress(count := count + len(names), len(order))

    def _on_grid(self, path: str, grid: Grid) -> QuantizedArray:
        like = self.students[path]
        if not isinstance(grid, Format) or grid == like.format:
            return like
        stack = len(like.stack_shape)
        axes = [stack + axis for axis in like.in_axes]
        return quantize_array(self._weights[path], grid, axes=axes, stack_ndim=stack, name=path)

    def _solve_part(
        self, batches: Any, plan: Plan, students: Any, rounded: set[str], names: list[str]
    ) -> dict[str, Solution]:
        sums = {name: dict[int, Sums]() for name in names}  # once some are rounded, for each half
        for index, batch in enumerate(batches):
            ours = self.inputs(batch, students, rounded, sums)
            theirs = self.inputs(batch, students, (), sums) if rounded else {}
            for name in filter(ours.get, names):
                x, own = np.concatenate(ours.pop(name)), sums[name]
                if not rounded:
                    own[0] = _add(own.get(0), x, None)
                    continue
                wanted = np.concatenate(theirs.pop(name, []) or [x])
                wanted = wanted if wanted.shape == x.shape else x  # it took another branch
                pieces = np.array_split(np.stack([x, wanted]), 1 if len(batches) > 1 else 2, axis=1)
                for half, piece in enumerate(pieces, 2 * index // len(batches)):
                    own[half] = _add(own.get(half), *piece)

        solutions = {}
        for name, (path, at) in ((name, self._places[name]) for name in names):
            weight = matrix_at(self._weights[path], at, students[path]).astype(jnp.float32)
            grid = plan.grids[path]
            grid = grid if isinstance(grid, Format) else matrix_at(grid, at, grid)
            solutions[name] = _solve(name, weight, list(sums.pop(name).values()), grid, plan)
        return solutions

    def _call(self, batch: tuple[Any, ...]) -> JitTree:
        return to_jit_tree(((self.tree, *batch), {}))


def _in_parts(widths: Mapping[str, Any], sweeps: int) -> Iterator[list[str]]:
    """Cuts the matrices into at least this many runs, each with statistics that fit in memory."""
    part, held = list[str](), 0
    for name, width in widths.items():
        if part and (held + 16 * width**2 > _MOST_BYTES or len(part) * sweeps >= len(widths)):
            yield part
            part, held = [], 0
        part.append(name)
        held += 16 * width**2
    yield part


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

    On few or similar examples, the rest would overfit. Without `damping` it is all kept: in a
    merge, what earlier layers miss is their update, and not the noise of rounding.
    """
    hessian, drift = jax.tree.map(lambda *sums: sum(sums), *halves)
    if drift is None or (damping is not None and len(halves) == 1):
        return Statistics(hessian)
    if damping is None:
        return Statistics(hessian, drift @ weight)
    sides = [(own, missed @ weight) for own, missed in halves]
    gain = cost = jnp.zeros(())
    for (fitted, cross), (other, other_cross) in (sides, sides[::-1]):
        lower = jnp.linalg.cholesky(damped(fitted, damping))
        change = jax.scipy.linalg.cho_solve((lower, True), cross) / jnp.diagonal(fitted).mean()
        gain += (change * other_cross).sum()
        cost += (change * (other @ change)).sum()
    share = jnp.clip(jnp.nan_to_num(gain / cost), 0, 1)
    return Statistics(hessian, share * (sides[0][1] + sides[1][1]))


def _solve(name: str, weight: Array, halves: list[Sums], grid: Any, plan: Plan) -> Solution:
    recipe, known, is_new = plan.recipe, plan.sensitivity.pop(name, None), isinstance(grid, Format)
    if not halves:
        return Solution((quantize_array if is_new else nearest_on)(weight, grid), 1.0, UNSEEN)
    seen = _statistics(weight, halves, recipe.damping.regression if is_new else None)
    if not recipe.feedback:
        check_finite((weight, seen), name)
        return awq.solve_alone(weight, seen.hessian, grid, name)
    seen = seen._replace(outputs=known.outputs if known else None)
    return solve(weight, seen, grid, recipe.damping, name, recipe.smooth)
