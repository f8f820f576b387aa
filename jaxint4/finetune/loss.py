"""The loss of a language model on the next token."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxint4.core.packing import default_platform, pad_axis
from jaxint4.models.block import Block
from jaxint4.models.decoder import Model
from jaxint4.ops.matmul import matmul

FIELDS = ("tokens", "mask", "positions", "segments")
_KEPT_BYTES = 3 << 29  # of activations, past which they are recomputed by default
_rematerialized = jax.jit(jax.checkpoint(Block.__call__))


def next_token_loss(model: Model, batch: Any, *, remat: bool | None = None) -> tuple[Array, Array]:
    """Returns the mean cross-entropy over a batch's targets, and their count.

    Outside `jit`, it and its gradient compile one block, however many the model has.

    Args:
        batch: int[batch, time], or a dict of such arrays: "tokens", and any of "mask" (which
            tokens are targets), "segments" (which example each is in) and "positions".
        remat: Recompute each block in the backward pass. By default, when that saves over 1.5 GB.
    """
    tokens, targets, positions, segments = _prepare(**check_batch(model, batch))
    if remat is None:
        widths = sum(8 * block.hidden + 4 * block.intermediate for block in model.config.blocks)
        remat = tokens.size * widths * model.dtype.itemsize > _KEPT_BYTES
    x = model.embed(tokens)
    for block in model.layers:
        x = (_rematerialized if remat else Block.__call__)(block, x, positions, segments)
    return cross_entropy(model.final_norm(x), model.head, targets)


def mean_loss(model: Model, batches: Iterable[Any]) -> float:
    """Returns the loss per target over all the batches."""
    return weighted_mean(next_token_loss(model, batch, remat=False) for batch in batches)


def weighted_mean(pairs: Iterable[tuple[Any, Any]]) -> float:
    scores = [(float(loss), float(weight)) for loss, weight in pairs if weight]
    if not scores:
        raise ValueError("There is nothing to score: no batch holds a target.")
    return sum(loss * weight for loss, weight in scores) / sum(weight for _, weight in scores)


def in_training_dtype(model: Model) -> Model:
    """Activations in bfloat16, except on a CPU that has no instructions for it."""
    if default_platform() == "cpu":
        from jaxint4.ops.cpu import processor

        if not processor.host().has_bfloat16_dot:
            return dataclasses.replace(model, dtype=np.dtype(np.float32))
    return dataclasses.replace(model, dtype=np.dtype(jnp.bfloat16))


def check_batch(model: Model, batch: Any) -> dict[str, Any]:
    """Returns a batch as a dict of arrays, or raises."""
    fields = dict(batch) if isinstance(batch, Mapping) else {"tokens": batch}
    if "tokens" not in fields or fields.keys() - set(FIELDS):
        raise ValueError(
            f"A batch has 'tokens', and may have {', '.join(map(repr, FIELDS[1:]))}; "
            f"this one has {list(fields)}. For other batches, give Trainer a loss of your own."
        )
    tokens = model.check_tokens(fields["tokens"])
    for name, value in fields.items():
        if np.shape(value) != tokens.shape:
            raise ValueError(f"{name} has shape {np.shape(value)}, but tokens has {tokens.shape}.")
    positions = fields.get("positions")
    if isinstance(positions, np.ndarray):
        model.check_length(int(positions.max()) + 1, "An example")
    elif positions is None and "segments" not in fields:
        model.check_length(tokens.shape[1], "A row of the batch")
    return {name: jnp.asarray(value) for name, value in (fields | {"tokens": tokens}).items()}


@jax.jit
def _prepare(
    tokens: Array,
    mask: Array | None = None,
    positions: Array | None = None,
    segments: Array | None = None,
) -> tuple[Array, Array, Array, Array]:
    """Returns tokens, what each predicts or else -1, positions and segments."""
    index = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    segments = jnp.ones_like(tokens) if segments is None else segments
    starts = (index == 0) | (segments != jnp.roll(segments, 1, 1))
    if positions is None:
        positions = index - lax.cummax(jnp.where(starts, index, 0), 1)
    else:
        starts |= positions == 0  # packers often mark examples by their positions alone
    learned = ~starts if mask is None else ~starts & (mask != 0)
    targets = jnp.roll(jnp.where(learned, tokens, -1), -1, 1)
    return tokens, targets, positions, jnp.cumsum(starts, 1)


@jax.jit
def cross_entropy(hidden: Array, head: Any, targets: Array) -> tuple[Array, Array]:
    """Returns the mean loss and the count of targets, holding only a few rows of logits at once.

    Args:
        hidden: [..., features].
        head: [vocab, features]: dense, quantized or adapted.
        targets: int[...]. Rows whose target is negative cost nothing.
    """
    hidden, targets = hidden.reshape(-1, hidden.shape[-1]), targets.ravel()
    rows = min(len(targets), 128 if default_platform() == "cpu" else 1024)
    order, count = jnp.argsort(targets < 0), (targets >= 0).sum()
    hidden = pad_axis(hidden.at[order].get(unique_indices=True), 0, rows)
    targets = pad_axis(targets[order] + 1, 0, rows) - 1
    leaves, tree = jax.tree.flatten(head)
    total = _total(
        tree, hidden.reshape(-1, rows, hidden.shape[1]), leaves, targets.reshape(-1, rows)
    )
    return total / jnp.maximum(count, 1), count


def _chunk_loss(tree: Any, x: Array, leaves: list[Array], targets: Array) -> tuple[Array, Array]:
    """Returns the summed loss, and the logits' gradient."""
    logits = matmul(x, tree.unflatten(leaves), transpose=True, out_dtype=jnp.float32)
    return _softmax_loss(logits, targets)


def _softmax_loss(logits: Array, targets: Array) -> tuple[Array, Array]:
    peak = logits.max(1, keepdims=True)
    weights = jnp.exp(logits - peak)
    totals, learned = weights.sum(1, keepdims=True), targets[:, None] >= 0
    losses = jnp.log(totals) + peak - jnp.take_along_axis(logits, targets[:, None], 1)
    hit = targets[:, None] == jnp.arange(logits.shape[1])[None]
    return jnp.where(learned, losses, 0).sum(), weights * (learned / totals) - hit


def _chunks_in_use(targets: Array) -> Array:
    return (targets[:, 0] >= 0).sum()


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _total(tree: Any, hidden: Array, leaves: list[Array], targets: Array) -> Array:
    def add(i: Array, total: Array) -> Array:
        return total + _chunk_loss(tree, hidden[i], leaves, targets[i])[0]

    return lax.fori_loop(0, _chunks_in_use(targets), add, jnp.float32(0))


@functools.partial(_total.defjvp, symbolic_zeros=True)
def _total_jvp(tree: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Takes each chunk's gradient while its logits are at hand, so they are computed only once."""
    (hidden, leaves, targets), (hidden_dot, leaf_dots, _) = primals, tangents
    dots = {
        i: dot
        for i, dot in enumerate(leaf_dots)
        if not isinstance(dot, SymbolicZero) and dot.dtype != jax.dtypes.float0
    }
    moving = {i: leaves[i] for i in dots}

    def logits_of(x: Array, moving: dict[int, Array], dtype: Any) -> Array:
        head = tree.unflatten(moving.get(i, leaf) for i, leaf in enumerate(leaves))
        return matmul(x, head, transpose=True, out_dtype=dtype)

    def add(i: Array, sums: Any) -> Any:
        total, at_hidden, at_head = sums
        loss, at_logits = _chunk_loss(tree, hidden[i], leaves, targets[i])
        # Only the backward half of this runs, in the activations' type.
        _, pull = jax.vjp(functools.partial(logits_of, dtype=hidden.dtype), hidden[i], moving)
        at_x, more = pull(at_logits.astype(hidden.dtype))
        return total + loss, at_hidden.at[i].set(at_x), jax.tree.map(jnp.add, at_head, more)

    start = jnp.float32(0), jnp.zeros_like(hidden), jax.tree.map(jnp.zeros_like, moving)
    total, at_hidden, at_head = lax.fori_loop(0, _chunks_in_use(targets), add, start)
    pairs = [(at_head[i], dot) for i, dot in dots.items()]
    pairs += [] if isinstance(hidden_dot, SymbolicZero) else [(at_hidden, hidden_dot)]
    change = sum(((jnp.float32(at) * jnp.float32(dot)).sum() for at, dot in pairs), jnp.float32(0))
    return total, change
