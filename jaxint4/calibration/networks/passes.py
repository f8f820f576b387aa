"""Forward and backward passes through one block of a decoder, and through its head."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxint4.calibration.networks.base import Reduce, gradient_tap, rows, zero_sums
from jaxint4.models.block import Block
from jaxint4.models.decoder import Model
from jaxint4.models.layers import Tapped, soft_cap_gradient
from jaxint4.models.stage import Context, Stage
from jaxint4.ops.matmul.api import matmul

_LOGITS_AT_ONCE = 1 << 23


@jax.jit
def forward(block: Block, x: Array) -> Array:
    return _run(block, block.stages, x, lambda name, x, y: y)


def traced(block: Block, x: Array, stages: Sequence[Stage]) -> tuple[Array, dict[str, Any]]:
    """Returns the stream after these stages, and each linear layer's inputs.

    Under `jit`, only what the caller goes on to use is computed.
    """
    after, sides = _kept(block, x, stages)
    return after, {name: inputs for name, (inputs, _) in sides.items()}


@functools.partial(jax.jit, static_argnames="reduce")
def backward(block: Block, x: Array, gradient: Array, reduce: Reduce) -> tuple[Any, Any, Any]:
    """Returns the gradient in x, each linear layer's sums, and the gradient in each norm."""
    kernels = block.kernels

    def run(x: Array, sums: dict[str, Any], norms: dict[str, Array]) -> Array:
        def tap(name: str, x: Array, y: Array) -> Array:
            return gradient_tap(functools.partial(reduce, name), y, x, kernels[name], sums[name])

        return _run(block.replace(**norms), block.stages, x, tap)

    def zeros(name: str) -> Any:
        return zero_sums(functools.partial(reduce, name), kernels[name], *sides[name])

    sides = jax.eval_shape(_inputs_and_outputs, block, x)
    norms = {name: weight.astype(jnp.float32) for name, weight in block.norms.items()}
    return jax.vjp(run, x, {name: zeros(name) for name in kernels}, norms)[1](gradient)


def token_weights(before: Array, after: Array) -> Array:
    """The next norm divides by a token's size, so the few huge tokens count for less."""
    size = jnp.maximum(*(jnp.linalg.norm(x.astype(jnp.float32), axis=-1) for x in (before, after)))
    typical = jnp.median(size)
    return jnp.where(size > typical, typical / size, 1)


def map_logits(fn: Callable[..., Any], ends: Sequence[tuple[Model, Array]], *extra: Array) -> Any:
    """Maps `fn(stream, *logits, *extra)` over slices of rows, so that few logits are held at once.

    Args:
        ends: Models without their blocks, each with the stream that leaves its last block. `fn`
            is given the first one's stream.
    """
    arrays = [*(rows(stream) for _, stream in ends), *extra]
    count, most = len(arrays[0]), max(128, _LOGITS_AT_ONCE // ends[0][0].config.vocab)
    size = max(n for n in range(1, most + 1) if count % n == 0)

    def some_rows(parts: list[Array]) -> Any:
        logits = (h.logits(h.final_norm(x)) for (h, _), x in zip(ends, parts, strict=False))
        return fn(parts[0], *logits, *parts[len(ends) :])

    return lax.map(some_rows, [a.reshape(-1, size, *a.shape[1:]) for a in arrays])


@jax.jit
def kl(student: tuple[Model, Array], teacher: tuple[Model, Array]) -> Array:
    def some_rows(_: Array, *logits: Array) -> Array:
        ours, theirs = map(jax.nn.log_softmax, logits)
        return (jnp.exp(theirs) * (theirs - ours)).sum(-1)

    return map_logits(some_rows, [student, teacher]).mean()


@jax.jit
def kl_gradient(student: tuple[Model, Array], teacher: tuple[Model, Array]) -> Array:
    def some_rows(x: Array, ours: Array, theirs: Array) -> Array:
        return _to_stream(student[0], x, ours, jax.nn.softmax(ours) - jax.nn.softmax(theirs))

    return map_logits(some_rows, [student, teacher]).reshape(student[1].shape)


@jax.jit
def random_gradient(end: tuple[Model, Array], key: Array) -> Array:
    """A gradient whose covariance in the logits is the KL's Hessian, diag(p) - p p^T.

    A random sign for every word gives it with far less noise than one sampled word does.
    """
    (head, stream), (row_key, word_key) = end, jax.random.split(key)
    by_word = jax.random.bits(word_key, (1, head.config.vocab), jnp.uint32)

    def some_rows(x: Array, logits: Array, by_row: Array) -> Array:
        roots = jnp.exp((logits - logits.max(-1, keepdims=True)) / 2)
        total = (roots * roots).sum(-1, keepdims=True)
        signed = jnp.where(by_row * by_word >> 31, roots, -roots) / jnp.sqrt(total)
        centred = signed - roots * roots / total * signed.sum(-1, keepdims=True)
        return _to_stream(head, x, logits, centred)

    by_row = jax.random.bits(row_key, (len(rows(stream)), 1), jnp.uint32) | 1
    return map_logits(some_rows, [end], by_row).reshape(stream.shape)


def _to_stream(head: Model, stream: Array, logits: Array, gradient: Array) -> Array:
    """Carries a gradient in the logits back to the stream."""
    gradient = soft_cap_gradient(gradient, logits, head.config.logit_cap)
    return jax.vjp(head.final_norm, stream)[1](matmul(gradient.astype(stream.dtype), head.head))[0]


def _kept(block: Block, x: Array, stages: Sequence[Stage]) -> tuple[Array, dict[str, Any]]:
    sides = dict[str, Any]()

    def keep(name: str, x: Array, y: Array) -> Array:
        sides[name] = x, y
        return y

    return _run(block, stages, x, keep), sides


def _inputs_and_outputs(block: Block, x: Array) -> dict[str, Any]:
    return {name: (*map(rows, pair),) for name, pair in _kept(block, x, block.stages)[1].items()}


def _run(block: Block, stages: Sequence[Stage], x: Array, tap: Callable[..., Array]) -> Array:
    taps = {name: Tapped(k, functools.partial(tap, name)) for name, k in block.kernels.items()}
    context = Context(jnp.broadcast_to(jnp.arange(x.shape[1]), x.shape[:2]))
    for stage in stages:
        x, _ = stage(block.with_kernels(taps).weights, x, context)
    return x
