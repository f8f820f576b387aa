"""Mixed precision: spending a budget of bits on the layers where they undo the most damage."""

import dataclasses
import functools
import heapq
import math
from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxint4.calibration.networks.base import Network
from jaxint4.calibration.sensitivity import Sensitivity
from jaxint4.calibration.solver import feedback
from jaxint4.calibration.solver.gptq import DAMPING, damped
from jaxint4.core.arrays.nearest import quantize_array
from jaxint4.core.formats.format import Format

# For each choice of a layer, where None is to leave it float: its bits in all, and its damage.
Options = dict[Format | None, tuple[float, float]]


def check_budget(bits: float, fmt: Format, sizes: Iterable[tuple[int, int]]) -> None:
    """Takes the count of inputs and of weights of each layer."""
    inputs, weights = zip(*sizes, strict=True)
    least = np.average(list(map(fmt.bits_per_weight, inputs)), weights=weights)
    if not least <= bits <= 32:
        raise ValueError(
            f"bits must be at most 32, and at least the {math.ceil(least * 1000) / 1000} that the "
            f"format takes; got {bits}."
        )


def choose_formats(
    network: Network,
    formats: Mapping[str, Format],
    sensitivity: Mapping[str, Sensitivity],
    bits: float,
    between_outputs: bool,
) -> dict[str, Format]:
    """Returns finer formats that average at most `bits`. A weight left out stays float.

    Args:
        between_outputs: Whether rounding will feed errors forward between outputs.
    """
    options, weights = dict[str, Options](), 0
    for name, path, kernel in (x for x in network.matrices() if x.path in formats):
        weights += kernel.size
        own = options.setdefault(path, {})  # the matrices of a stack share a format
        for fmt in [*_ladder(formats[path], inputs := kernel.shape[-2]), None]:
            size, damage = own.get(fmt, (0.0, 0.0))
            size += kernel.size * fmt.bits_per_weight(inputs) if fmt else 8.0 * kernel.nbytes
            damage += float(_damage(kernel, sensitivity[name], fmt, between_outputs)) if fmt else 0
            own[fmt] = size, damage
    return {path: fmt for path, fmt in allocate(options, bits * weights).items() if fmt}


def allocate(options: Mapping[str, Options], budget: float) -> dict[str, Format | None]:
    """Starts from each layer's first option, and keeps taking the best gain per bit that fits."""
    chosen = {path: next(iter(choices)) for path, choices in options.items()}
    left = budget - sum(options[path][fmt][0] for path, fmt in chosen.items())

    def moves(path: str) -> list[tuple[float, str, int, int]]:
        choices = list(options[path].values())
        now = list(options[path]).index(chosen[path])
        return [
            ((damage - choices[now][1]) / (size - choices[now][0]), path, now, to)
            for to, (size, damage) in enumerate(choices)
            if size > choices[now][0] and damage < choices[now][1]
        ]

    queue = sorted(move for path in options for move in moves(path))
    while queue:
        _, path, start, end = heapq.heappop(queue)
        old, new = (list(options[path])[at] for at in (start, end))
        cost = options[path][new][0] - options[path][old][0]
        if chosen[path] == old and cost <= left:
            chosen[path], left = new, left - cost
            for move in moves(path):
                heapq.heappush(queue, move)
    return chosen


def _ladder(fmt: Format, inputs: int) -> list[Format]:
    sizes = [size for size in (128, 64, 32, 16) if size < fmt.group_length(inputs)]
    wide = dataclasses.replace(fmt, grid="int8", symmetric=not fmt.has_zero_points, table=None)
    finer = (dataclasses.replace(fmt, group_size=size) for size in sizes)
    return list(dict.fromkeys([fmt, *finer, wide]))


@functools.partial(jax.jit, static_argnames=("fmt", "between_outputs"))
def _damage(kernel: Array, known: Sensitivity, fmt: Format, between_outputs: bool) -> Array:
    """Estimates the KL that rounding this layer alone adds, up to a common factor."""
    error = quantize_array(kernel, fmt).dequantize(jnp.float32) - kernel
    outputs = jnp.diagonal(known.outputs, axis1=1, axis2=2)
    if between_outputs:  # only what later outputs cannot make up for counts
        pivots = jax.vmap(feedback.factor)(damped(known.outputs, DAMPING.outputs))[1]
        outputs = outputs.mean() * jnp.maximum(pivots - DAMPING.outputs, 0)
    return (known.inputs @ error**2 @ outputs.ravel()).mean()  # over any experts
