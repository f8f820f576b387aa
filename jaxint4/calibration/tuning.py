"""Tuning scales and norms, with the codes frozen, towards a teacher's predictions."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxint4.calibration import passes, storage
from jaxint4.calibration.passes import LINEARS, Gradients
from jaxint4.calibration.text import Progress
from jaxint4.core.array import QuantizedArray, to_groups
from jaxint4.core.packing import pad_axis, to_panels
from jaxint4.core.scales import read_scales
from jaxint4.models.block import Block
from jaxint4.models.decoder import Model

LEARNING_RATE = 1e-3


def tune(
    student: Model,
    teacher: Model,
    tokens: np.ndarray,
    targets: Sequence[Array] | None = None,
    *,
    learning_rate: float = LEARNING_RATE,
    norms: bool = True,
    progress: Progress | None = None,
) -> Model:
    """Takes one step of Adam on the KL for each window of `tokens`, [windows, time].

    Args:
        targets: The teacher's `passes.final_states`, if they are at hand.
        norms: Tune the blocks' norms as well as the scales.
    """
    targets = passes.final_states(teacher, tokens) if targets is None else targets
    heads = passes.head_of(student), passes.head_of(teacher)
    gains = [_no_gains(block, norms) for block in student.layers]
    states = [_ADAM.init(gain) for gain in gains]
    blocks = list(student.layers)
    for step, (window, target) in enumerate(zip(tokens, targets, strict=True)):
        rate = np.float32(learning_rate * min((step + 1) / 4, 1 - step / len(tokens)))
        pull = functools.partial(_kl_gradient, *heads, target)
        current = dataclasses.replace(student, layers=tuple(blocks))
        for i, gradients in passes.backpropagate(current, window[None], pull, _gain_gradients):
            gains[i], states[i] = _update(gains[i], states[i], gradients, rate)
            blocks[i] = _with_gains(student.layers[i], gains[i])
        jax.block_until_ready(gains)
        if progress:
            progress(step + 1, len(tokens))
    return dataclasses.replace(student, layers=tuple(blocks))


_ADAM = optax.scale_by_adam(b2=0.99, eps=1e-12)


def _no_gains(block: Block, norms: bool) -> dict[str, Array]:
    shapes = {name: kernel.panels()[1].shape for name, kernel in _quantized(block).items()}
    if norms:
        shapes |= {name: (width,) for name, width in block.config.norm_widths().items()}
    return {name: jnp.zeros(shape, jnp.float32) for name, shape in shapes.items()}


def _quantized(block: Block) -> dict[str, QuantizedArray]:
    kernels = {name: getattr(block, name).kernel for name in LINEARS}
    return {name: k for name, k in kernels.items() if isinstance(k, QuantizedArray)}


def _with_gains(block: Block, gains: dict[str, Array]) -> Block:
    """The codes stay outside `jit`, which would copy them."""
    bare = {n: dataclasses.replace(k, words=None, zeros=None) for n, k in _quantized(block).items()}  # type: ignore[arg-type]
    norms = {name: getattr(block, name) for name in gains if name not in bare}
    bare, norms = _apply(bare, norms, gains, block.config.norm.offset)
    kernels = {
        name: dataclasses.replace(k, scales=bare[name].scales, meta_scales=bare[name].meta_scales)
        for name, k in _quantized(block).items()
    }
    return dataclasses.replace(passes.with_kernels(block, kernels), **norms)


@jax.jit
def _apply(kernels: Any, norms: Any, gains: dict[str, Array], offset: float) -> tuple[Any, Any]:
    def kernel(name: str, old: QuantizedArray) -> QuantizedArray:
        scales = read_scales(*old.panels()[1::2]).astype(jnp.float32)
        return storage.with_scales(old, scales * jnp.exp(gains[name]))

    def norm(name: str, old: Array) -> Array:
        wide = old.astype(jnp.float32)
        return (wide + (wide + offset) * jnp.expm1(gains[name])).astype(old.dtype)

    return {n: kernel(n, k) for n, k in kernels.items()}, {n: norm(n, w) for n, w in norms.items()}


@jax.jit
def _update(gains: Any, state: Any, gradients: Any, rate: Array) -> tuple[Any, Any]:
    steps, state = _ADAM.update({name: gradients[name] for name in gains}, state)
    return jax.tree.map(lambda gain, step: gain - rate * step, gains, steps), state


def _gain_gradients(block: Block, found: Gradients) -> dict[str, Array]:
    offset = block.config.norm.offset
    gradients = {
        n: g * (getattr(block, n).astype(g.dtype) + offset) for n, g in found.norms.items()
    }
    for name, kernel in _quantized(block).items():
        inputs = kernel.stored_inputs(found.inputs[name]).astype(found.inputs[name].dtype)
        dense = to_panels(passes.outer_sum(inputs, found.outputs[name]))
        sums = to_groups(dense * kernel.decode(), kernel.format).sum(2)
        gradients[name] = pad_axis(sums, 1, kernel.scales.shape[1])
    return gradients


@jax.jit
def _kl_gradient(student: Model, teacher: Model, target: Array, stream: Array) -> Array:
    def some_rows(x: Array, wanted: Array) -> Array:
        ours, theirs = passes.logits(student, x), passes.logits(teacher, wanted)
        return passes.pull_logits(student, x, jax.nn.softmax(ours) - jax.nn.softmax(theirs))[0]

    x, wanted = passes.rows(stream), passes.rows(target)
    return passes.over_rows(some_rows, student.config.vocab, x, wanted).reshape(stream.shape)
