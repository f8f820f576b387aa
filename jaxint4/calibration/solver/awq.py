"""AWQ (Lin et al., 2023): enlarge the weights of large inputs, clip, and round to nearest."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxint4.calibration.solver import feedback, storage
from jaxint4.calibration.solver.gptq import Solution, Statistics, damped, in_stored_basis
from jaxint4.calibration.solver.smoothing import bounded
from jaxint4.core.arrays.nearest import fake_quantize_array, quantize_array
from jaxint4.core.arrays.quantized import QuantizedArray
from jaxint4.core.formats import grids
from jaxint4.core.formats.format import Format
from jaxint4.core.formats.packing import pad_axis

_STRENGTHS = (0.0, 0.1, 0.2, 0.3, 0.4)  # powers of an input's mean square
_DAMPING = 0.03


def solve_site[T](
    kernels: Mapping[str, Array],
    hessian: Array,
    formats: Mapping[str, Format],
    fold: Callable[[Array | None], tuple[T, Mapping[str, Array], Array]],
    pooled: Callable[[Array], Array] | None,
) -> tuple[T, dict[str, Solution]]:
    """Rounds layers that share an input. Also returns `fold`'s first result for the best scaling.

    Args:
        fold: Given factors for the inputs, or None, returns a result of its own, the scaled
            kernels, and the factors that it really used.
        pooled: Averages over the inputs that must share a factor. None allows no scaling.
    """
    hessian, strengths = damped(hessian, _DAMPING), _STRENGTHS if pooled else _STRENGTHS[:1]
    squares = (pooled or jnp.asarray)(jnp.diagonal(hessian))
    trials = np.array(
        [[_trial(kernels[n], hessian, squares, s, formats[n]) for n in formats] for s in strengths]
    )
    ranked = np.argsort((trials / np.maximum(trials[0], 1e-30)).sum(1), kind="stable")
    # The best strength on average that harms no layer. Strength 0 never does.
    for strength in (strengths[place] for place in ranked):
        result, scaled, factors = fold(bounded(squares**strength) if strength else None)
        solutions = {}
        for (name, fmt), plain in zip(formats.items(), trials[0], strict=True):
            nearest = quantize_array(scaled[name], fmt, name=name)
            weight, loss = _clip(scaled[name], hessian, factors, nearest, _unit(kernels[name]))
            solutions[name] = Solution(weight, float(loss / plain) if plain else 1.0)
        if not strength or all(one.error <= 1 for one in solutions.values()):
            break
    return result, solutions


def solve_alone(weight: Array, hessian: Array, fmt: Format, name: str) -> Solution:
    """Solves a layer that has no neighbour to fold scaling into. The factors become `smoothing`."""

    def fold(factors: Array | None) -> tuple[Array | None, Mapping[str, Array], Array]:
        used = jnp.ones(len(weight)) if factors is None else factors
        return None if factors is None else 1 / used, {name: weight * used[:, None]}, used

    smoothing, found = solve_site({name: weight}, hessian, {name: fmt}, fold, jnp.asarray)
    return found[name]._replace(weight=dataclasses.replace(found[name].weight, smoothing=smoothing))


@jax.jit
def _unit(kernel: Array) -> Array:
    """Errors are measured in this, so that their squares stay in range."""
    return jnp.abs(kernel).astype(jnp.float32).max(initial=1e-15)


def _loss(error: Array, hessian: Array) -> Array:
    return (feedback.exact_dot(hessian, error) * error).sum()


@functools.partial(jax.jit, static_argnames="fmt")
def _trial(kernel: Array, hessian: Array, squares: Array, strength: float, fmt: Format) -> Array:
    factors = bounded(squares**strength)[:, None]
    scaled = kernel * factors
    error = (fake_quantize_array(scaled, fmt) - scaled) / factors
    return _loss(error / _unit(kernel), hessian)


@jax.jit
def _clip(
    kernel: Array, hessian: Array, factors: Array, nearest: QuantizedArray, unit: Array
) -> tuple[QuantizedArray, Array]:
    """Clips each group to minimize its own loss. Also returns the loss."""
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
        residuals = error + jnp.tensordot(feed.T, error, 1)
        return feedback.least_loss(codes, residuals, pivots, *grid, fmt)

    groups = pad_axis(kernel, 0, length).reshape(-1, length, outputs)
    found = lax.map(group, (jnp.arange(len(groups)), groups))
    found = jax.tree.map(lambda a: a.reshape(-1, outputs), found)
    clipped = storage.with_rounded(nearest, found._replace(codes=found.codes[:inputs]))
    ours = _loss((found.values[:inputs] - kernel) / unit, hessian)
    plain = _loss((nearest.stored.dequantize(jnp.float32) - kernel) / unit, hessian)
    better = jax.tree.map(functools.partial(jnp.where, ours < plain), clipped, nearest)
    return better, jnp.where(ours < plain, ours, plain)
