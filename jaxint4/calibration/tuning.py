"""Tuning scales and norms, with the codes frozen, towards a teacher's outputs."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxint4.calibration.networks.base import Network, outer_sum
from jaxint4.calibration.solver import storage
from jaxint4.core.arrays.quantized import is_quantized, over_stack, to_groups
from jaxint4.core.formats.packing import pad_axis, to_panels
from jaxint4.core.progress import Progress
from jaxint4.models.layers import Routed
from jaxint4.ops.matmul import groups

_ADAM = optax.scale_by_adam(b2=0.99, eps=1e-12)


def tune[N: Network](
    student: N, teacher: N, batches: Sequence[Any], learning_rate: float, progress: Progress
) -> N:
    """Takes one step of Adam for each batch. What it trains is the logarithm of a factor."""
    kernels = {x.name: x.weight for x in student.matrices() if is_quantized(x.weight)}
    # The codes stay outside `jit`, which would copy them.
    bare = {name: dataclasses.replace(k, words=None, zeros=None) for name, k in kernels.items()}  # type: ignore[arg-type]
    norms, states, weights, current = student.norms(), dict[str, Any](), dict[str, Any](), student
    for step, batch in enumerate(batches):
        rate = np.float32(learning_rate * min((step + 1) / 4, 1 - step / len(batches)))
        for name, gradient in current.backward(batch, teacher, _scale_gradients):
            if name in kernels:
                (scales, meta), states[name] = _step_scales(
                    bare[name], states.get(name), gradient, rate
                )
                weights[name] = dataclasses.replace(kernels[name], scales=scales, meta_scales=meta)
            elif name in norms:
                now = weights.get(name, norms[name][0])
                weights[name], states[name] = _step_norm(
                    *norms[name], now, states.get(name), gradient, rate
                )
        current = student.replace(jax.block_until_ready(weights))
        progress(step + 1, len(batches))
    return current


def _step(state: Any, gradient: Array, rate: Array) -> tuple[Array, Any]:
    logs, adam = state or (jnp.zeros_like(gradient), _ADAM.init(gradient))
    change, adam = _ADAM.update(gradient, adam)
    return logs - rate * change, adam


@jax.jit
def _step_scales(old: Any, state: Any, gradient: Array, rate: Array) -> tuple[Any, Any]:
    state = _step(state, gradient, rate)

    def scaled(matrix: Any, logs: Array) -> Any:
        scales = matrix.format.scale_codec.read(*matrix.panels()[1::2]).astype(jnp.float32)
        return storage.with_scales(matrix, scales * jnp.exp(logs))

    new = over_stack(scaled, len(old.stack_shape))(old, state[0])
    return (new.scales, new.meta_scales), state


@jax.jit
def _step_norm(
    old: Array, offset: float, now: Array, state: Any, gradient: Array, rate: Array
) -> Any:
    state, wide = (
        _step(state, gradient * (now.astype(jnp.float32) + offset), rate),
        old.astype(jnp.float32),
    )
    return (wide + (wide + offset) * jnp.expm1(state[0])).astype(old.dtype), state


def _scale_gradients(_: str, kernel: Any, x: Any, gradient: Array) -> Array:
    if not is_quantized(kernel):
        return jnp.zeros(())
    if not isinstance(x, Routed):
        return _of_matrix(kernel, x, gradient)
    stack = groups.Grouped(kernel, groups.edges_of(x.sizes, count := len(gradient)))
    blocks = groups.cut(stack.edges, count, groups.block_size(count, stack.edges))
    tiles = blocks.owners, blocks.spread(x.rows), blocks.spread(gradient)
    sums = jax.lax.map(lambda tile: _of_matrix(stack.matrix(tile[0]), tile[1], tile[2]), tiles)
    return jax.ops.segment_sum(sums, blocks.owners, len(x.sizes))


def _of_matrix(kernel: Any, x: Array, gradient: Array) -> Array:
    dense = to_panels(outer_sum(kernel.stored_inputs(x).astype(x.dtype), gradient.astype(x.dtype)))
    sums = to_groups(dense * kernel.decode(), kernel.format).sum(2)
    return pad_axis(sums, 1, kernel.scales.shape[1])
