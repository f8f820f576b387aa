"""How much the model's predictions depend on each layer's outputs: their Fisher information."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxint4.calibration import passes
from jaxint4.calibration.passes import Gradients
from jaxint4.calibration.text import Progress
from jaxint4.models.block import Block
from jaxint4.models.decoder import Model

# Gating leaves these outputs all but independent, so what seems to tie them is noise.
_GATED = passes.SITES[2]
_MOST_BYTES = 600_000_000  # for all layers together, which sets the size of the blocks


class Sensitivity(NamedTuple):
    """One layer's.

    Attributes:
        outputs: [blocks, size, size]: diagonal blocks of the mean outer product of the gradient.
        inputs: The mean square of each input, with tokens weighted by their squared gradient.
        first_token: The squared gradient at a window's first token, over that at the others.
            Attention parks its spare weight on that token, so it is unlike the rest.
    """

    outputs: Array
    inputs: Array
    first_token: Array

    def with_outputs_divided(self, factors: Array) -> "Sensitivity":
        """For a layer whose outputs are divided by these, so that their gradients grow by them."""
        blocks, size, _ = self.outputs.shape
        each = jnp.broadcast_to(factors, blocks * size).reshape(blocks, size)
        return self._replace(outputs=self.outputs * each[:, :, None] * each[:, None])


def measure(
    model: Model, tokens: np.ndarray, progress: Progress | None = None
) -> dict[str, Sensitivity]:
    """Returns each linear layer's sensitivity, by kernel path, on windows [count, time]."""
    widths = sum(
        shape[1]
        for b in model.config.blocks
        for name, shape in b.linear_shapes().items()
        if name not in _GATED
    )
    reduce = _reducer(_MOST_BYTES // (4 * widths))
    head, totals = passes.head_of(model), dict[int, Any]()
    for done, window in enumerate(tokens):
        pull = functools.partial(random_gradient, head, jax.random.key(done))
        for index, sums in passes.backpropagate(model, window[None], pull, reduce):
            totals[index] = _add(totals[index], sums) if done else sums
        jax.block_until_ready(totals)
        if progress:
            progress(done + 1, len(tokens))
    return {
        passes.kernel_path(index, name): _means(*sums, len(tokens), tokens.shape[1])
        for index in sorted(totals)
        for name, sums in totals.pop(index).items()
    }


@jax.jit
def random_gradient(head: Model, key: Array, stream: Array) -> Array:
    """A gradient whose covariance in the logits is the KL's Hessian, diag(p) - p p^T.

    A random sign for every word gives it with far less noise than one sampled word does.
    """
    vocab, (row_key, word_key) = head.config.vocab, jax.random.split(key)
    by_word = jax.random.bits(word_key, (1, vocab), jnp.uint32)

    def some_rows(x: Array, by_row: Array) -> Array:
        logits = passes.logits(head, x)
        roots = jnp.exp((logits - logits.max(-1, keepdims=True)) / 2)
        total = (roots * roots).sum(-1, keepdims=True)
        signed = jnp.where(by_row * by_word >> 31, roots, -roots) / jnp.sqrt(total)
        gradient = signed - roots * roots / total * signed.sum(-1, keepdims=True)
        return passes.pull_logits(head, x, gradient)[0]

    x = passes.rows(stream)
    by_row = jax.random.bits(row_key, (len(x), 1), jnp.uint32) | 1
    return passes.over_rows(some_rows, vocab, x, by_row).reshape(stream.shape)


@functools.cache
def _reducer(largest: int) -> Any:
    def reduce(_: Block, found: Gradients) -> dict[str, tuple[Array, ...]]:
        sums = dict[str, tuple[Array, ...]]()
        for name, gradient in found.outputs.items():
            count = gradient.shape[1]
            most = 1 if name in _GATED else max(largest, 16)
            size = max(n for n in range(1, most + 1) if count % n == 0)
            squares = (gradient.astype(jnp.float32) ** 2).sum(-1)
            inputs = squares @ found.inputs[name].astype(jnp.float32) ** 2
            # The first token is left out of the outputs, which it would swamp.
            if size > 1:
                blocks = gradient.at[0].set(0).reshape(len(gradient), -1, size).swapaxes(0, 1)
                outputs = passes.outer_sum(blocks, blocks)
            else:
                outputs = (gradient[1:].astype(jnp.float32) ** 2).sum(0)[:, None, None]
            sums[name] = outputs, inputs, squares[0], squares[1:].sum()
        return sums

    return reduce


@functools.partial(jax.jit, donate_argnums=0)
def _add(totals: Any, sums: Any) -> Any:
    return jax.tree.map(jnp.add, totals, sums)


@jax.jit
def _means(
    outputs: Array, inputs: Array, first: Array, rest: Array, windows: int, time: int
) -> Sensitivity:
    rest = jnp.maximum(rest, 1e-30)
    return Sensitivity(
        outputs / (windows * time), inputs / (first + rest), first * (time - 1) / rest
    )
