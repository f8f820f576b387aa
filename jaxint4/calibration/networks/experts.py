"""Solving a layer's experts one at a time, each on the tokens that the student sends to it.

An expert that saw few tokens would fit their noise. So each Hessian gets a prior that is worth a
fixed count of tokens: all tokens' Hessian for the first layer, and the identity for the second.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxint4.calibration.networks import passes
from jaxint4.calibration.networks.base import as_matrix, outer_sum, rows
from jaxint4.calibration.solver.gptq import Solution, Statistics
from jaxint4.models.block import Block
from jaxint4.models.layers import Linear, Routed
from jaxint4.models.stage import Site, Stage
from jaxint4.models.stages.experts import Experts
from jaxint4.ops.matmul.api import matmul

_PRIOR_TOKENS_PER_INPUT = 0.25
_TOKENS_AT_ONCE = 512

# Given a layer's name, an expert's index, its weight and its statistics; None if it is not solved.
Solve = Callable[[str, int, Any, Statistics], Solution | None]


class Seen(NamedTuple):
    """What the experts meet. Each array's first axis is the token.

    Attributes:
        ours, theirs: The student's and the teacher's inputs.
        experts, shares: The student's choices, and their weights.
        error: What each of a token's experts should undo of the stream's error, per unit of share.
        weights: How much the token counts.
    """

    ours: Array
    theirs: Array
    experts: Array
    shares: Array
    error: Array
    weights: Array


@functools.partial(jax.jit, static_argnames="stage")
def observe(stage: Stage, student: Block, teacher: Block, streams: Any) -> tuple[Seen, Array]:
    """Also returns the teacher's stream after the stage."""
    first, second, *_ = stage.sites()

    def by_token(routed: Routed) -> tuple[Array, Array, Array]:
        order = jnp.argsort(routed.tokens).reshape(-1, first.active)
        return routed.rows[order[:, 0]], routed.experts[order], routed.shares[order]

    def window(pair: Any) -> tuple[Seen, Array]:
        ours, theirs = (stream[None] for stream in pair)
        x, experts, shares = by_token(passes.traced(student, ours, [stage])[1][first.layers[0]])
        after, inputs = passes.traced(teacher, theirs, [stage])
        error = jnp.zeros((len(x), 1), x.dtype)
        if second.joins_stream and not stage.output_norm:
            total = stage.multiplier * (shares**2).sum(1, keepdims=True)
            error = (rows(theirs - ours) / total).astype(x.dtype)
        weights = passes.token_weights(theirs[0], after[0])
        wanted = by_token(inputs[first.layers[0]])[0]
        return Seen(x, wanted, experts, shares, error, weights), after[0]

    seen, after = lax.map(window, streams)
    return jax.tree.map(lambda a: lax.collapse(a, 0, 2), seen), after


def solve(stage: Stage, teacher: Block, seen: Seen, solve_one: Solve) -> dict[str, Solution]:
    """Returns the solved stacks, by name."""
    assert isinstance(stage, Experts)
    first, second, *_ = stage.sites()
    (up,), (down,), chosen = first.layers, second.layers, np.asarray(seen.experts)
    pooled, found = _pooled(seen), {up: list[Any](), down: list[Any]()}
    for expert in range(first.experts):
        before, last = (_expert(teacher.weights[name], expert) for name in (up, down))
        tokens = np.flatnonzero((chosen == expert).any(1))
        sums = _total(functools.partial(_first_sums, seen, expert), tokens)
        statistics = _with_prior(sums[0], sums[1] @ as_matrix(before.kernel), pooled, len(tokens))
        found[up].append(solved := solve_one(up, expert, before.kernel, statistics))

        layers = Linear(solved.weight, before.bias) if solved else before, before, last.kernel
        sums = _total(functools.partial(_second_sums, stage, layers, seen, expert), tokens)
        statistics = _with_prior(sums[0], sums[1], jnp.eye(second.inputs), len(tokens))
        found[down].append(solve_one(down, expert, last.kernel, statistics))
    return {name: _stacked(each) for name, each in found.items() if each[0]}


def clip(teacher: Block, site: Site, solve_one: Solve) -> dict[str, Solution]:
    """Only searches for each group's best scale, with no data."""
    (name,), plain = site.layers, Statistics(jnp.eye(site.inputs))
    kernels = (_expert(teacher.weights[name], at).kernel for at in range(site.experts))
    each: list[Any] = [solve_one(name, at, kernel, plain) for at, kernel in enumerate(kernels)]
    return {name: _stacked(each)} if each[0] else {}


def _total(sums_of: Callable[[np.ndarray], Any], tokens: np.ndarray) -> Any:
    """Adds up chunks of one size, so that one program serves every expert. -1 is padding."""
    padding = -len(tokens) % _TOKENS_AT_ONCE if len(tokens) else _TOKENS_AT_ONCE
    chunks = np.pad(tokens, (0, padding), constant_values=-1).reshape(-1, _TOKENS_AT_ONCE)
    each: Iterator[Any] = map(sums_of, chunks.astype(np.int32))
    return functools.reduce(lambda a, b: jax.block_until_ready(jax.tree.map(jnp.add, a, b)), each)


def _taken(seen: Seen, expert: int, tokens: Array) -> tuple[Seen, Array, Array]:
    """Returns these tokens, and as columns their weights and the expert's share of each."""
    own = jax.tree.map(lambda a: a[tokens], seen)
    shares = jnp.where(own.experts == expert, own.shares, 0).sum(1, keepdims=True)
    return own, jnp.where(tokens >= 0, own.weights, 0)[:, None], shares


@jax.jit
def _first_sums(seen: Seen, expert: int, tokens: Array) -> tuple[Array, Array]:
    own, weights, shares = _taken(seen, expert, tokens)
    return _products(own.ours, own.theirs - own.ours, weights * shares)


@functools.partial(jax.jit, static_argnames="stage")
def _second_sums(
    stage: Experts, layers: Any, seen: Seen, expert: int, tokens: Array
) -> tuple[Array, Array]:
    (own, weights, shares), (student, teacher, last) = _taken(seen, expert, tokens), layers
    ours = stage.activations(student(own.ours), shares)
    miss = matmul(stage.activations(teacher(own.theirs), shares) - ours, last)
    return _products(ours, miss + own.error * shares**2, weights)


def _products(x: Array, miss: Array, weights: Array) -> tuple[Array, Array]:
    seen, missed = ((a * weights).astype(x.dtype) for a in (x, miss))
    return outer_sum(seen, seen), outer_sum(seen, missed)


@jax.jit
def _pooled(seen: Seen) -> Array:
    return _products(seen.ours, seen.ours, seen.weights[:, None])[0]


@jax.jit
def _with_prior(hessian: Array, cross: Array, prior: Array, count: int) -> Statistics:
    per_token = jnp.where(jnp.trace(hessian) > 0, jnp.trace(hessian) / count, 1)
    size = _PRIOR_TOKENS_PER_INPUT * len(hessian) * per_token
    return Statistics(hessian + prior * size / jnp.trace(prior).clip(1e-30), cross)


@jax.jit
def _expert(layer: Linear, index: int) -> Linear:
    return jax.tree.map(lambda leaf: leaf[index], layer)


def _stacked(each: list[Solution]) -> Solution:
    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *(one.weight for one in each))
    notes = [f"in expert {at}, {one.note}" for at, one in enumerate(each) if one.note]
    return Solution(stack, float(np.mean([one.error for one in each])), next(iter(notes), None))
