"""From prompt tokens to new tokens: prefill in chunks, then one step for each token."""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxint4.core.packing import default_platform
from jaxint4.models.decoder import Cache, Model
from jaxint4.models.sampling import NOT_FINITE, Sampler

_FEWEST_SLOTS = 512


def decode(
    model: Model, prompts: Sequence[Sequence[int]], steps: int, sampler: Sampler, seed: int = 0
) -> Iterator[np.ndarray]:
    """Yields int32[batch] `steps` times. The device runs ahead of the reader."""
    key = jax.random.key(seed) if sampler.temperature else None
    lengths = np.array([len(prompt) for prompt in prompts], np.int32)
    cache = model.empty_cache(len(prompts), slots_for(int(lengths.max()) + steps))
    logits, cache = prefill(model, prompts, cache)
    tokens = sampler(logits, key, 0)
    yield _read(tokens)  # before the step compiles

    leaves, tree = jax.tree.flatten(model)  # once, not on every call
    positions = jnp.asarray(lengths)
    pending: collections.deque[Array] = collections.deque()
    for step in range(1, steps):
        logits, positions, cache = _decode_step(tree, leaves, tokens, positions, cache)
        tokens = sampler(logits, key, step)
        tokens.copy_to_host_async()
        pending.append(tokens)
        if len(pending) > 1:
            yield _read(pending.popleft())
    yield from map(_read, pending)


def prefill(model: Model, prompts: Sequence[Sequence[int]], cache: Cache) -> tuple[Array, Cache]:
    """Fills the cache, and returns the logits [batch, vocab] that follow each prompt.

    Short prompts are padded on the right. Later tokens overwrite the padding before they see it.
    """
    lengths = np.array([len(prompt) for prompt in prompts], np.int32)
    sizes = chunk_sizes(int(lengths.max()))
    padded = np.zeros((len(prompts), sum(sizes)), np.int32)
    for row, prompt in zip(padded, prompts, strict=True):
        row[: len(prompt)] = prompt

    start, last = 0, jnp.asarray(np.zeros((len(prompts), model.config.hidden), model.dtype))
    for size in sizes:
        tokens = padded[:, start : start + size]
        positions = np.broadcast_to(np.arange(start, start + size, dtype=np.int32), tokens.shape)
        hidden, cache = model.step(*jax.device_put((tokens, positions)), cache)
        last = _pick(last, hidden, lengths - 1 - start)
        start += size
    return model.logits(last), cache


def chunk_sizes(length: int) -> list[int]:
    """Covers a prompt with chunks of a few fixed sizes, so that few shapes are ever compiled."""
    buckets = (256, 64, 16) if default_platform() == "cpu" else (2048, 512, 128)
    sizes = []
    while length > 0:
        sizes.append(next((size for size in buckets if 4 * length > 3 * size), buckets[-1]))
        length -= sizes[-1]
    return sizes


def slots_for(length: int) -> int:
    """A power of two, since each size of cache compiles its own step."""
    return max(_FEWEST_SLOTS, 1 << (length - 1).bit_length())


@jax.jit
def _pick(last: Array, hidden: Array, index: Array) -> Array:
    """Takes each row's state at `index`, unless its prompt ended in an earlier chunk."""
    return jnp.where(index[:, None] >= 0, hidden[jnp.arange(len(hidden)), index], last)


@functools.partial(jax.jit, static_argnames="tree", donate_argnames="cache")
def _decode_step(
    tree: Any, leaves: list[Array], tokens: Array, positions: Array, cache: Cache
) -> tuple[Array, Array, Cache]:
    model = tree.unflatten(leaves)
    hidden, cache = model.step(tokens[:, None], positions[:, None], cache)
    return model.logits(hidden[:, 0]), positions + 1, cache


def _read(tokens: Array) -> np.ndarray:
    host = np.asarray(tokens)
    if NOT_FINITE in host:
        raise ValueError(
            "The model's logits hold NaN or infinity: its weights are damaged, or its activations "
            "overflow float16, in which case load it with dtype bfloat16 or float32."
        )
    return host
