"""Measuring each layer's Fisher information, from random gradients of a network's outputs."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxint4.calibration.networks.base import Network, Sensitivity, outer_sum
from jaxint4.core.progress import Progress
from jaxint4.models.layers import Routed

_MOST_BYTES = 600_000_000  # for all layers together, which sets the size of the blocks


def measure(
    network: Network, batches: Sequence[Any], seed: int, progress: Progress
) -> dict[str, Sensitivity]:
    """Returns the sensitivity of each matrix, by name."""
    largest = max(16, _MOST_BYTES // (4 * network.output_width))
    reduce = _Sums(largest, network.gated, network.has_attention_sink)
    totals, norms = dict[str, Any](), network.norms()
    for done, batch in enumerate(batches):
        key = jax.random.key((done + (seed << 16)) % 2**31)
        for name, sums in network.backward(batch, key, reduce):
            if name not in norms:
                totals[name] = _add(totals[name], sums) if done else sums
        jax.block_until_ready(totals)
        progress(done + 1, len(batches))
    return {name: _means(*totals.pop(name), len(batches)) for name in list(totals)}


@dataclasses.dataclass(frozen=True)
class _Sums:
    largest: int
    gated: frozenset[str]
    has_sink: bool

    def __call__(self, layer: str, _: Any, x: Any, gradient: Array) -> tuple[Array, ...]:
        if isinstance(x, Routed):  # a layer's experts share one estimate
            x, gradient = x.rows, jnp.where(x.tokens[:, None] > 0, gradient, 0)
        most = 1 if layer in self.gated else self.largest
        size = max(
            n for n in range(1, min(most, gradient.shape[1]) + 1) if gradient.shape[1] % n == 0
        )
        squares = (gradient.astype(jnp.float32) ** 2).sum(-1)
        # The first token is left out of the outputs, which it would swamp.
        later = gradient.at[: self.has_sink].set(0)
        if size > 1:
            blocks = later.reshape(len(later), -1, size).swapaxes(0, 1)
            outputs, powers = outer_sum(blocks, blocks), blocks.astype(jnp.float32) ** 2
            noise = (powers.sum(-1) ** 2).sum() - (powers**2).sum()
        else:
            outputs, noise = (later.astype(jnp.float32) ** 2).sum(0)[:, None, None], jnp.zeros(())
        inputs, count = squares @ x.astype(jnp.float32) ** 2, jnp.float32(len(x))
        return outputs, noise, inputs, squares[0], squares[1:].sum(), count


@functools.partial(jax.jit, donate_argnums=0)
def _add(totals: Any, sums: Any) -> Any:
    return jax.tree.map(jnp.add, totals, sums)


@jax.jit
def _means(
    outputs: Array,
    noise: Array,
    inputs: Array,
    first: Array,
    rest: Array,
    rows: Array,
    batches: int,
) -> Sensitivity:
    """`noise` is the squared size that the off-diagonal sums would have by chance alone."""
    # Ledoit-Wolf shrinkage. On few rows, feedback between outputs would otherwise fit that noise.
    between = outputs * (1 - jnp.eye(outputs.shape[-1])[None])
    outputs -= between * jnp.clip(jnp.nan_to_num(noise / (between**2).sum()), 0, 1)
    rest = jnp.maximum(rest, 1e-30)
    first_token = first * (rows / batches - 1) / rest
    return Sensitivity(outputs / batches, inputs / (first + rest), first_token)
