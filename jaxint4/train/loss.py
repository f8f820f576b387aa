"""The loss of a language model on the next token."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jaxint4.core.arrays.lora import is_lora
from jaxint4.core.platform import default_platform
from jaxint4.models.block import Block
from jaxint4.models.decoder import Model
from jaxint4.models.stage import Context
from jaxint4.train.cross_entropy import cross_entropy

FIELDS = ("tokens", "mask", "positions", "segments")
_REMAT_BYTES = 3 << 29
_rematerialized = jax.jit(jax.checkpoint(Block.__call__))

type Tokens = Int[Array | np.ndarray, "batch time"]


def next_token_loss(
    model: Model, batch: Tokens | Mapping[str, Tokens], *, remat: bool | None = None
) -> tuple[Float[Array, ""], Int[Array, ""]]:
    """Returns the mean cross-entropy over a batch's targets, and their count.

    Outside `jit`, it and its gradient compile one block, however many the model has.

    Args:
        batch: int[batch, time], or a dict of such arrays: "tokens", and any of "mask" (which
            tokens are targets), "segments" (which example each is in) and "positions".
        remat: Recompute each block in the backward pass. By default, when that saves over 1.5 GB
            and a third of an accelerator's free memory.
    """
    tokens, targets, positions, segments = _prepare(**check_batch(model, batch))
    if remat is None:
        widths = sum(
            x.active * (2 * x.inputs + sum(dict(x.outputs).values())) for x in model.config.sites
        )
        remat = tokens.size * widths * model.dtype.itemsize > _most_kept_bytes(model)
    x = model.embed(tokens)
    if factors := [w.a for w in jax.tree.leaves(model.layers[0], is_lora) if is_lora(w)]:
        x = _with_derivative(x, factors[0])
    for block in model.at_positions(positions).layers:
        x = (_rematerialized if remat else Block.__call__)(block, x, Context(positions, segments))
    return cross_entropy(model.final_norm(x), model.head, targets, model.config.logit_cap)


def _most_kept_bytes(model: Model) -> int:
    """An accelerator keeps activations that fit in a third of what the weights leave free."""
    if not (limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")):
        return _REMAT_BYTES
    return max(_REMAT_BYTES, (limit - sum(leaf.nbytes for leaf in jax.tree.leaves(model))) // 3)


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
) -> tuple[Array, Array, Array, Array | None]:
    """Returns tokens, targets (-1 where there is none), positions and, if packed, segments."""
    is_packed = positions is not None or segments is not None
    index = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    segments = jnp.ones_like(tokens) if segments is None else segments
    starts = (index == 0) | (segments != jnp.roll(segments, 1, 1))
    if positions is None:
        positions = index - lax.cummax(jnp.where(starts, index, 0), 1)
    else:
        starts |= positions == 0  # packers often mark examples by their positions alone
    learned = ~starts if mask is None else ~starts & (mask != 0)
    targets = jnp.roll(jnp.where(learned, tokens, -1), -1, 1)
    return tokens, targets, positions, jnp.cumsum(starts, 1) if is_packed else None


@jax.jit
def _with_derivative(x: Array, factor: Array) -> Array:
    """Makes x depend on a LoRA factor, so that the first block shares the others' compiled code."""
    return x + (0 * factor[0, 0]).astype(x.dtype)
