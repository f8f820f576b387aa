"""AWQ (Lin et al., 2023): enlarge the weights of large inputs, clip, and round to nearest."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxint4.calibration import feedback, folding, passes, storage
from jaxint4.calibration.passes import SITES
from jaxint4.calibration.solver import Solution, check_finite, damped
from jaxint4.calibration.sweep import Streams
from jaxint4.core import grids
from jaxint4.core.array import QuantizedArray
from jaxint4.core.format import Format
from jaxint4.core.nearest import quantize_array
from jaxint4.core.packing import pad_axis
from jaxint4.models.block import Block

_STRENGTHS = (0.0, 0.1, 0.2, 0.3, 0.4)  # powers of an input's mean square
_DAMPING = 0.03


def solve_block(
    block: Block, index: int, streams: Streams, formats: Mapping[str, Format]
) -> tuple[Block, Streams, dict[str, Solution]]:
    """As `sweep.solve_block`. Only the float model runs, so both streams are its own."""
    hessians, stream = _observe(block, streams.teacher)
    paths, kernels, solutions = passes.paths_in(index, formats), {}, {}
    # Backwards, since scaling a layer's inputs changes the outputs of the layer before it.
    for site in reversed(range(len(SITES))):
        chosen = {name: formats[paths[name]] for name in SITES[site] if name in paths}
        before = {name: getattr(block, name).kernel for name in chosen}
        for name in chosen:
            check_finite((before[name], hessians[site]), paths[name])
        hessian, squares = _prepared(hessians[site], site, block)
        strengths = _STRENGTHS if folding.can_fold(site, paths) else _STRENGTHS[:1]
        trials = np.array(
            [[_trial(before[n], hessian, squares, s, chosen[n]) for n in chosen] for s in strengths]
        )
        # The best on average, among the strengths that harm no layer.
        shares = trials / np.maximum(trials[0], 1e-30)
        best = np.where((shares <= 1).all(1), shares.sum(1), np.inf).argmin()
        factors = jnp.ones_like(squares)
        if best:
            block, factors = folding.fold(block, site, folding.bounded(squares ** strengths[best]))
        for name, plain in zip(chosen, trials[0], strict=True):
            kernel = getattr(block, name).kernel
            nearest = quantize_array(kernel, chosen[name], name=paths[name])
            kernels[name], loss = _clip(kernel, hessian, factors, nearest)
            error = float(loss / _unit(before[name]) ** 2 / plain) if plain else 1.0
            solutions[paths[name]] = Solution(kernels[name], error)
    in_order = {path: solutions[path] for path in paths.values()}
    return passes.with_kernels(block, kernels), Streams(stream, stream), in_order


@jax.jit
def _observe(block: Block, stream: Array) -> tuple[list[Array], Array]:
    def add(totals: list[Array], x: Array) -> tuple[list[Array], Array]:
        after, inputs = passes.trace(block, x[None])
        weights = passes.token_weights(x, after[0])[:, None]
        seen = ((inputs[site[0]] * weights).astype(x.dtype) for site in SITES)
        return [t + passes.outer_sum(a, a) for t, a in zip(totals, seen, strict=True)], after[0]

    widths = (getattr(block, site[0]).kernel.shape[0] for site in SITES)
    return lax.scan(add, [jnp.zeros((width, width), jnp.float32) for width in widths], stream)


@functools.partial(jax.jit, static_argnames="site")
def _prepared(hessian: Array, site: int, block: Block) -> tuple[Array, Array]:
    hessian = damped(hessian, _DAMPING)
    return hessian, folding.pooled(jnp.diagonal(hessian), site, block.config)


def _unit(kernel: Array) -> Array:
    return jnp.abs(kernel).astype(jnp.float32).max(initial=1e-15)


def _loss(error: Array, hessian: Array) -> Array:
    return (feedback.exact_dot(hessian, error) * error).sum()


@functools.partial(jax.jit, static_argnames="fmt")
def _trial(kernel: Array, hessian: Array, squares: Array, strength: float, fmt: Format) -> Array:
    factors = folding.bounded(squares**strength)[:, None]
    scaled = kernel * factors
    error = (quantize_array(scaled, fmt).dequantize() - scaled) / factors
    return _loss(error / _unit(kernel), hessian)


@jax.jit
def _clip(
    kernel: Array, hessian: Array, factors: Array, nearest: QuantizedArray
) -> tuple[QuantizedArray, Array]:
    """Gives each group the grid that loses least on its own. Also returns the loss."""
    kernel, hessian = kernel.astype(jnp.float32), hessian / jnp.outer(factors, factors)
    fmt, (inputs, outputs) = nearest.format, kernel.shape
    length, store = fmt.group_length(inputs), storage.rounder(nearest)
    padded = pad_axis(pad_axis(hessian, 0, length), 1, length)

    def group(step: tuple[Array, Array]) -> feedback.Rounded:
        index, weights = step
        own = lax.dynamic_slice(padded, (index * length,) * 2, (length, length))
        grid = feedback.candidate_grids(
            weights, fmt, lambda s: store(index, jnp.arange(outputs), s)
        )
        codes = grids.encode(weights[:, None], *grid, fmt)
        feed, pivots = feedback.factor(own + jnp.diag(jnp.diagonal(own) == 0).astype(own.dtype))
        error = grids.decode(codes, *grid, fmt) - weights[:, None]
        moved = error + jnp.tensordot(feed.T, error, 1)
        return feedback.least_loss(codes, moved, pivots, *grid, fmt)

    groups = pad_axis(kernel, 0, length).reshape(-1, length, outputs)
    found = lax.map(group, (jnp.arange(len(groups)), groups))
    found = jax.tree.map(lambda a: a.reshape(-1, outputs), found)
    clipped = storage.with_rounded(nearest, found._replace(codes=found.codes[:inputs]))
    ours = _loss(found.values[:inputs] - kernel, hessian)
    plain = _loss(nearest.dequantize(jnp.float32) - kernel, hessian)
    better = jax.tree.map(functools.partial(jnp.where, ours < plain), clipped, nearest)
    return better, jnp.where(ours < plain, ours, plain)
