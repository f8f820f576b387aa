"""AWQ (Lin et al., 2023): enlarge the weights of large inputs, clip, and round to nearest."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxint4.calibration import feedback, folding, passes, storage
from jaxint4.calibration.passes import SITES
from jaxint4.calibration.solver import Solution, Statistics, check_finite, damped, in_stored_basis
from jaxint4.calibration.sweep import Streams
from jaxint4.core import grids
from jaxint4.core.array import QuantizedArray
from jaxint4.core.format import Format
from jaxint4.core.nearest import fake_quantize_array, quantize_array
from jaxint4.core.packing import pad_axis
from jaxint4.models.block import Block

_STRENGTHS = (0.0, 0.1, 0.2, 0.3, 0.4)  # powers of an input's mean square
_DAMPING = 0.03


def solve_block(
    block: Block, index: int, streams: Streams, formats: Mapping[str, Format]
) -> tuple[Block, Streams, dict[str, Solution]]:
    """As `sweep.solve_block`. Only the float model runs, so both streams are its own."""
    hessians, stream = _observe(block, streams.teacher)
    paths, solutions = passes.paths_in(index, formats), dict[str, Solution]()
    # Backwards, since scaling a layer's inputs changes the outputs of the layer before it.
    for site in reversed(range(len(SITES))):
        chosen = {name: formats[paths[name]] for name in SITES[site] if name in paths}
        for name in chosen:
            check_finite((getattr(block, name).kernel, hessians[site]), paths[name])
        strengths = _STRENGTHS if folding.can_fold(site, paths) else _STRENGTHS[:1]
        block, solved = _solve_site(block, site, hessians.pop(), chosen, strengths)
        solutions = solved | solutions
    block = passes.with_kernels(block, {name: one.weight for name, one in solutions.items()})
    return block, Streams(stream, stream), {paths[name]: one for name, one in solutions.items()}


def solve_alone(weight: Array, hessian: Array, fmt: Format, name: str) -> Solution:
    """For a layer with no neighbour to fold its scaling into, which keeps it as its smoothing."""
    check_finite((weight, hessian), name)
    hessian = damped(hessian, _DAMPING)
    squares = jnp.diagonal(hessian)
    trials = np.array([_trial(weight, hessian, squares, s, fmt) for s in _STRENGTHS])
    strength = _STRENGTHS[trials.argmin()]
    factors = folding.bounded(squares**strength)
    scaled = weight * factors[:, None]
    nearest = quantize_array(scaled, fmt, name=name)
    clipped, loss = _clip(scaled, hessian, factors, nearest, _unit(weight))
    clipped = dataclasses.replace(clipped, smoothing=1 / factors if strength else None)
    return Solution(clipped, float(loss / trials[0]) if trials[0] else 1.0)


def _solve_site(
    block: Block, site: int, hessian: Array, formats: dict[str, Format], strengths: Sequence[float]
) -> tuple[Block, dict[str, Solution]]:
    """Returns the block with the site's scaling folded in, and the site's layers rounded."""
    hessian, squares = _prepared(hessian, site, block)
    kernels = {name: getattr(block, name).kernel for name in formats}
    trials = np.array(
        [[_trial(kernels[n], hessian, squares, s, formats[n]) for n in formats] for s in strengths]
    )
    ranked = np.argsort((trials / np.maximum(trials[0], 1e-30)).sum(1), kind="stable")
    # The best strength on average that harms no layer. Strength 0 never does.
    for strength in (strengths[place] for place in ranked):
        scaled, factors, solutions = block, jnp.ones_like(squares), {}
        if strength:
            scaled, factors = folding.fold(block, site, folding.bounded(squares**strength))
        for (name, fmt), plain in zip(formats.items(), trials[0], strict=True):
            kernel = getattr(scaled, name).kernel
            nearest = quantize_array(kernel, fmt, name=name)
            weight, loss = _clip(kernel, hessian, factors, nearest, _unit(kernels[name]))
            solutions[name] = Solution(weight, float(loss / plain) if plain else 1.0)
        if not strength or all(one.error <= 1 for one in solutions.values()):
            break
    return scaled, solutions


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


@jax.jit
def _unit(kernel: Array) -> Array:
    """Errors are measured in this, so that their squares stay in range."""
    return jnp.abs(kernel).astype(jnp.float32).max(initial=1e-15)


def _loss(error: Array, hessian: Array) -> Array:
    return (feedback.exact_dot(hessian, error) * error).sum()


@functools.partial(jax.jit, static_argnames="fmt")
def _trial(kernel: Array, hessian: Array, squares: Array, strength: float, fmt: Format) -> Array:
    factors = folding.bounded(squares**strength)[:, None]
    scaled = kernel * factors
    error = (fake_quantize_array(scaled, fmt) - scaled) / factors
    return _loss(error / _unit(kernel), hessian)


@jax.jit
def _clip(
    kernel: Array, hessian: Array, factors: Array, nearest: QuantizedArray, unit: Array
) -> tuple[QuantizedArray, Array]:
    """Gives each group the grid that loses least on its own. Also returns the loss."""
    seen = Statistics(hessian / jnp.outer(factors, factors))
    kernel, (hessian, *_) = in_stored_basis(kernel.astype(jnp.float32), seen, nearest)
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
    ours = _loss((found.values[:inputs] - kernel) / unit, hessian)
    plain = _loss((nearest.stored.dequantize(jnp.float32) - kernel) / unit, hessian)
    better = jax.tree.map(functools.partial(jnp.where, ours < plain), clipped, nearest)
    return better, jnp.where(ours < plain, ours, plain)
