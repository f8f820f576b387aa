"""Scaling a site's inputs, and folding the inverse into the norm or layer that makes them.

The block computes the same function afterwards, and is still an ordinary block, so smoothing and
AWQ cost nothing to run. Sites are folded last first, since each changes the layer before it.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxint4.calibration.networks import passes
from jaxint4.calibration.networks.base import outer_sum, rows
from jaxint4.calibration.solver import awq, smoothing
from jaxint4.calibration.solver.gptq import Solution, check_finite
from jaxint4.core.formats.format import Format
from jaxint4.models.block import Block
from jaxint4.models.stage import Site, Stage

_SMOOTHING_WINDOWS = 8  # a mean square needs far less text than a Hessian


def smoothed(block: Block, stream: Array, quantized: Collection[str]) -> tuple[Block, Any]:
    """Returns the block with smoothing folded in, and what each source's outputs were divided by.

    Args:
        stream: [windows, time, hidden], as it enters the block.
        quantized: The names of the layers that will be.
    """
    return _smoothed(block, stream[:_SMOOTHING_WINDOWS], frozenset(quantized))


def solve_awq(
    block: Block, stream: Array, formats: Mapping[str, Format], path_of: Callable[[str], str]
) -> tuple[Block, Array, dict[str, Solution]]:
    """Returns the scaled float block, the stream that leaves it, and the solutions by layer."""
    (hessians, after), solutions = _observe(block, stream), dict[str, Solution]()
    for stage, site in _dense_sites(block)[::-1]:
        hessian, chosen = hessians.pop(), {n: formats[n] for n in site.layers if n in formats}
        for name in chosen:
            check_finite((block.kernels[name], hessian), path_of(name))

        def scale(factors: Array | None, at: Any = (block, stage, site)) -> Any:
            scaled, used = (
                (at[0], jnp.ones(at[2].inputs)) if factors is None else fold(*at, factors)
            )
            return scaled, scaled.kernels, used

        pool = functools.partial(pooled, site=site) if _can_fold(block, site, formats) else None
        block, solved = awq.solve_site(block.kernels, hessian, chosen, scale, pool)
        solutions = solved | solutions
    return block, after, solutions


def pooled(values: Array, site: Site) -> Array:
    """Averages over the inputs that are copies of one channel, and so must share a factor."""
    copies = values.reshape(-1, site.repeats, site.copy_width)
    return jnp.broadcast_to(copies.mean(1, keepdims=True), copies.shape).ravel()


@functools.partial(jax.jit, static_argnames=("stage", "site"))
def fold(block: Block, stage: Stage, site: Site, factors: Array) -> tuple[Block, Array]:
    """Multiplies the rows of the site's kernels by `pooled` factors. Also returns those used."""
    source = block.weights[name := str(site.source)]
    if name in block.kernels:
        new = jax.tree.map(lambda a: _times(a, 1 / _of_source(factors, site)), source)
    else:
        before = stage.norm.gain(source)
        # The barrier makes XLA round the norm, so that the kernels make up for its rounding too.
        new = lax.optimization_barrier((before / factors - stage.norm.offset).astype(source.dtype))
        after = stage.norm.gain(new)
        new, factors = jnp.where(after == 0, source, new), jnp.where(after == 0, 1, before / after)
    kernels = {layer: _times(block.kernels[layer], factors[:, None]) for layer in site.layers}
    return block.replace(**{name: new}).with_kernels(kernels), factors


@functools.partial(jax.jit, static_argnames="quantized")
def _smoothed(block: Block, stream: Array, quantized: frozenset[str]) -> tuple[Block, Any]:
    def window(x: Array) -> list[Array]:
        return [(a**2).mean(0) for a in _weighted_inputs(block, x)[0]]

    squares, divided = [a.mean(0) for a in lax.map(window, stream)], {}
    for (stage, site), inputs in zip(_dense_sites(block)[::-1], squares[::-1], strict=True):
        if _can_fold(block, site, quantized):
            each = [smoothing.mean_squares(block.kernels[name]) for name in site.layers]
            weights = jnp.stack([row / row.mean().clip(1e-30) for row in each]).sum(0)
            factors = smoothing.balancing(pooled(inputs, site), pooled(weights, site))
            block, _ = fold(block, stage, site, factors)
            divided[site.source] = _of_source(factors, site)
    return block, divided


@jax.jit
def _observe(block: Block, stream: Array) -> tuple[list[Array], Array]:
    def add(totals: list[Array], x: Array) -> tuple[list[Array], Array]:
        inputs, after = _weighted_inputs(block, x)
        seen = (a.astype(x.dtype) for a in inputs)
        return [total + outer_sum(a, a) for total, a in zip(totals, seen, strict=True)], after

    widths = (site.inputs for _, site in _dense_sites(block))
    return lax.scan(add, [jnp.zeros((width, width), jnp.float32) for width in widths], stream)


def _weighted_inputs(block: Block, x: Array) -> tuple[list[Array], Array]:
    """Returns each site's inputs in one window, and the stream that leaves the block."""
    after, inputs = passes.traced(block, x[None], block.stages)
    weights, sites = passes.token_weights(x, after[0])[:, None], _dense_sites(block)
    return [rows(inputs[site.layers[0]]) * weights for _, site in sites], after[0]


def _dense_sites(block: Block) -> list[tuple[Stage, Site]]:
    return [(stage, site) for stage, site in block.sites if not site.experts]


def _can_fold(block: Block, site: Site, quantized: Collection[str]) -> bool:
    """A layer that was asked to stay float also stays as it was."""
    has_source = site.source in block.norms or site.source in quantized
    return has_source and all(name in quantized for name in site.layers)


def _of_source(factors: Array, site: Site) -> Array:
    return factors.reshape(-1, site.repeats, site.copy_width)[:, 0].ravel()


def _times(array: Array, factors: Array) -> Array:
    return (array * jnp.broadcast_to(factors, array.shape)).astype(array.dtype)
