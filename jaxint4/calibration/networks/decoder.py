"""Our decoder as a `Network`. It holds one block at a time, so the others can stay on disk."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxint4.calibration.memory import release_freed
from jaxint4.calibration.networks import experts, folding, passes
from jaxint4.calibration.networks.base import Matrix, Part, Plan, Reduce, as_matrix, outer_sum, rows
from jaxint4.calibration.solver.gptq import Solution, Statistics, check_finite, solve
from jaxint4.core.arrays.sharding import placed_mesh, to_host
from jaxint4.core.progress import Progress
from jaxint4.core.trees.leaves import named_leaves
from jaxint4.core.trees.meshes import place_weight
from jaxint4.models.block import Block, build_block
from jaxint4.models.decoder import Model
from jaxint4.models.names import kernel_path, path_in, place_of
from jaxint4.models.stage import Site, Stage
from jaxint4.ops.matmul.api import matmul


class Streams(NamedTuple):
    """The residual stream [windows, time, hidden] of each model."""

    student: Array
    teacher: Array


@dataclasses.dataclass(frozen=True)
class Decoder:
    """A batch is a window of tokens, and `dtype` the type that activations take."""

    tree: Model
    dtype: DTypeLike = jnp.bfloat16
    has_attention_sink = True

    @property
    def gated(self) -> frozenset[str]:
        return frozenset(name for x in self.tree.config.sites if x.is_gated for name in x.layers)

    @property
    def output_width(self) -> int:
        return sum(
            width for x in self.tree.config.sites if not x.is_gated for _, width in x.outputs
        )

    def matrices(self) -> Iterator[Matrix]:
        for index, block in enumerate(self.tree.layers):
            for name, kernel in block.kernels.items():
                yield Matrix(path := kernel_path(index, name), path, kernel)

    def kernel(self, path: str) -> Any:
        index, layer = place_of(path)
        return self.tree.layers[index].kernels[layer]

    def norms(self) -> dict[str, tuple[Array, float]]:
        return {
            path_in(index, name): (weight, block.stages[0].norm.offset)
            for index, block in enumerate(self.tree.layers)
            for name, weight in block.norms.items()
        }

    def replace(self, weights: Mapping[str, Any]) -> Self:
        def block(index: int, stages: tuple[Stage, ...]) -> Block:
            old = functools.cache(lambda: _by_path(index, self.tree.layers[index]))

            def weight(name: str, _: Any) -> Any:
                return (weights if (path := path_in(index, name)) in weights else old())[path]

            return build_block(stages, weight)

        blocks = tuple(block(*pair) for pair in enumerate(self.tree.config.blocks))
        return dataclasses.replace(self, tree=self.tree.with_blocks(blocks))

    def embed(self, tokens: Any) -> Array:
        return dataclasses.replace(self.tree, dtype=np.dtype(self.dtype)).embed(jnp.asarray(tokens))

    def final_stream(self, windows: Any) -> tuple[Model, Array]:
        """Returns the model without its blocks, and the stream that leaves the last of them."""
        streams = [self.embed(window[None]) for window in windows]
        for block in self.tree.layers:
            streams = jax.block_until_ready([passes.forward(block, x) for x in streams])
        return self.tree.with_blocks(()), jnp.concatenate(streams)

    def distance(self, teacher: Self, batches: Any) -> float:
        return float(passes.kl(self.final_stream(batches), teacher.final_stream(batches)))

    def backward(
        self, batch: Any, towards: Array | Self, reduce: Reduce, first_counts: bool = True
    ) -> Iterator[tuple[str, Any]]:
        streams = [self.embed(windows := np.atleast_2d(batch))]
        for block in self.tree.layers:
            streams.append(passes.forward(block, streams[-1]))
        end = self.tree.with_blocks(()), streams.pop()
        if isinstance(towards, Decoder):
            gradient = passes.kl_gradient(end, towards.final_stream(windows))
        else:
            gradient = passes.random_gradient(end, towards)
        gradient = gradient if first_counts else gradient.at[:, 0].set(0)
        for index in reversed(range(len(streams))):
            block = self.tree.layers[index]
            gradient, sums, norms = passes.backward(block, streams.pop(), gradient, reduce)
            yield from ((kernel_path(index, name), sums[name]) for name in reversed(block.kernels))
            yield from ((path_in(index, name), norm) for name, norm in norms.items())

    def check_activations(self) -> None:
        """Raises at the first layer whose input is not finite, if a few tokens show one."""
        x = self.embed(np.arange(min(64, self.tree.config.vocab, self.tree.config.context))[None])
        for index, block in enumerate(self.tree.layers):
            x, inputs = passes.traced(block, x, block.stages)
            for name, value in [*inputs.items(), ([*inputs][-1], x)]:
                check_finite(value, kernel_path(index, name))

    def sweep(
        self, batches: Sequence[Any], plan: Plan, done: list[Any], state: Any, progress: Progress
    ) -> Iterator[Part]:
        streams = Streams(*state) if done else Streams(*[self.embed(batches)] * 2)
        for index in range(len(done), len(self.tree.layers)):
            block, streams, solutions = _solve_block(self.tree.layers[index], index, streams, plan)
            named = {kernel_path(index, name): one for name, one in solutions.items()}
            yield Part(_by_path(index, block), named, tuple(streams))
            progress(index + 1, len(self.tree.layers))


def _by_path(index: int, block: Block) -> dict[str, Any]:
    return {path_in(index, leaf.names[0]): leaf.value for leaf in named_leaves(block)}


def _solve_block(
    teacher: Block, index: int, streams: Streams, plan: Plan
) -> tuple[Block, Streams, dict[str, Solution]]:
    path_of = functools.partial(kernel_path, index)
    grids: Any = {n: plan.grids[path_of(n)] for n in teacher.kernels if path_of(n) in plan.grids}
    known: Any = {name: plan.sensitivity.pop(path_of(name), None) for name in grids}

    def solve_one(name: str, kernel: Any, seen: Statistics, grid: Any, smooth: bool) -> Solution:
        seen = seen._replace(outputs=known[name] and known[name].outputs)
        return _solve(kernel, seen, grid, plan, smooth, path_of(name))

    def solve_expert(name: str, index: int, kernel: Any, seen: Statistics) -> Solution | None:
        if name not in grids:
            return None
        grid = jax.tree.map(lambda a: a[index] if isinstance(a, Array) else a, grids[name])
        return solve_one(name, kernel, seen, grid, plan.recipe.smooth)

    def with_solved(block: Block) -> Block:
        weights = {name: one.weight for name, one in solutions.items()}
        if mesh := placed_mesh(teacher.norms):
            weights = {name: place_weight(path_of(name), x, mesh) for name, x in weights.items()}
        return block.with_kernels(weights)

    if not plan.recipe.feedback:  # only the float model runs
        block, after, solutions = folding.solve_awq(teacher, streams.teacher, grids, path_of)
        for site in (site for _, site in teacher.sites if site.experts):
            solutions |= experts.clip(teacher, site, solve_expert)
        return with_solved(block), Streams(after, after), solutions

    if plan.recipe.smooth:
        teacher, divided = folding.smoothed(teacher, streams.teacher, grids)
        known |= {n: known[n].with_outputs_divided(divided[n]) for n in divided if known.get(n)}
    student, solutions = teacher, {}
    for stage in teacher.stages:
        kept = None
        if stage.sites()[0].experts:
            met, after = experts.observe(stage, student, teacher, streams)
            solutions |= experts.solve(stage, *_on_one_device((teacher, met)), solve_expert)
            student = with_solved(teacher)
            del met
        for site in (site for site in stage.sites() if not site.experts):
            first_tokens = {n: known[n] and known[n].first_token for n in site.layers if n in grids}
            sums, kept, after = _observe(stage, site, student, teacher, streams, first_tokens)
            for name in first_tokens:
                release_freed()
                seen = Statistics(*sums.pop(name))
                solutions[name] = solve_one(name, teacher.kernels[name], seen, grids[name], False)
            student = with_solved(teacher)
        streams = Streams(_advance(stage, student, streams.student, kept), after)
    return student, streams, solutions


def _solve(
    kernel: Any, seen: Statistics, grid: Any, plan: Plan, smooth: bool, path: str
) -> Solution:
    weight = kernel if isinstance(kernel, Array) else as_matrix(kernel)
    weight, seen, grid = _on_one_device((weight, seen, grid))
    solution = solve(weight, seen, grid, plan.recipe.damping, path, smooth)
    return solution._replace(weight=dataclasses.replace(solution.weight, dtype=kernel.dtype))


def _on_one_device[T](tree: T) -> T:
    """On a mesh, each process solves the whole layer on one device, and all keep their pieces."""

    def own_copy(leaf: Any) -> Any:
        is_spread = isinstance(leaf, Array) and placed_mesh(leaf)
        return jnp.asarray(to_host(leaf)) if is_spread else leaf

    return jax.tree.map(own_copy, tree)


@functools.partial(jax.jit, static_argnames=("stage", "site"))
def _observe(
    stage: Stage, site: Site, student: Block, teacher: Block, streams: Streams, first_tokens: Any
) -> tuple[dict[str, tuple[Array, Array]], Array | None, Array]:
    """Returns each layer's Hessian and cross term, and for a stage's last site two more arrays.

    Those are the student's inputs, if they are narrow enough to keep, and the teacher's stream.
    """
    layer, is_kept = site.layers[0], site.joins_stream and site.inputs <= 2 * stage.hidden
    is_kept &= stage.is_one_projection

    def window(pair: Streams) -> tuple[Any, Any]:
        ours, theirs = (stream[None] for stream in pair)
        x, (after, inputs) = (
            passes.traced(student, ours, [stage])[1][layer],
            passes.traced(teacher, theirs, [stage]),
        )
        miss, weights = rows(inputs[layer] - x), jnp.ones(x.shape[1])
        if site.joins_stream:
            miss = matmul(miss, teacher.kernels[layer])
            if not stage.output_norm:  # then this layer can undo the stream's error too
                miss += rows(theirs - ours) / stage.multiplier
                weights = passes.token_weights(theirs[0], after[0])
        sums = {}
        for name, first in first_tokens.items():
            root = (weights if first is None else weights.at[0].set(jnp.sqrt(first)))[:, None]
            seen, missed = ((a * root).astype(a.dtype) for a in (rows(x), miss))
            sums[name] = outer_sum(seen, seen), outer_sum(seen, missed)
        return sums, (x[0] if is_kept else None, after[0] if site.joins_stream else None)

    def add(totals: Any, pair: Streams) -> tuple[Any, Any]:
        sums, kept = window(pair)
        return jax.tree.map(jnp.add, totals, sums), kept

    shapes = jax.eval_shape(window, Streams(*(stream[0] for stream in streams)))[0]
    sums, (kept, after) = lax.scan(add, jax.tree.map(jnp.zeros_like, shapes), streams)
    if not site.joins_stream:  # the miss was summed in the inputs, which are the narrower side
        sums = {n: (own, cross @ as_matrix(teacher.kernels[n])) for n, (own, cross) in sums.items()}
    return sums, kept, after


@functools.partial(jax.jit, static_argnames="stage")
def _advance(stage: Stage, student: Block, stream: Array, kept: Array | None) -> Array:
    if kept is None:
        return lax.map(lambda x: passes.traced(student, x[None], [stage])[0][0], stream)
    last = student.weights[stage.sites()[-1].layers[0]]
    return lax.map(lambda pair: stage.join(student.weights, pair[0], last(pair[1])), (stream, kept))
