"""From prompt tokens to new tokens: prefill in chunks, then one step for each token."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxint4.core.packing import default_platform
from jaxint4.core.sharding import place, replicated
from jaxint4.models.decoder import Cache, Model
from jaxint4.models.sampling import NOT_FINITE, Sampler

_FEWEST_SLOTS = 512


@dataclasses.dataclass
class Memory:
    """One model's cache, kept between prompts so that the start they share is read once."""

    tokens: list[int] = dataclasses.field(default_factory=list)
    cache: Cache = ()

    def take(self, prompt: Sequence[int], slots: int) -> tuple[Cache, int]:
        """Gives up the cache if it has room, with the count of the prompt's tokens it holds."""
        cache, tokens, self.cache, self.tokens = self.cache, self.tokens, (), []
        if not cache or cache[0].keys.shape[2] < slots:
            return (), 0
        # The last token runs again whatever happens, for its logits.
        pairs = zip(tokens, prompt[:-1], strict=False)
        return cache, sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def decode(
    model: Model,
    prompts: Sequence[Sequence[int]],
    steps: int,
    sampler: Sampler,
    key: Array | None = None,
    memory: Memory | None = None,
    slots: int | None = None,
) -> Iterator[np.ndarray]:
    """Yields int32[batch] `steps` times. The device runs a step ahead of the reader."""
    if memory and len(prompts) > 1:
        raise ValueError("A memory holds one conversation, so it takes one prompt at a time.")
    memory = memory or Memory()
    lengths = np.array([len(prompt) for prompt in prompts], np.int32)
    slots = slots or slots_for(int(lengths.max()) + steps - 1)
    cache, known = memory.take(prompts[0], slots)
    logits, cache = prefill(model, prompts, cache or model.empty_cache(len(prompts), slots), known)
    memory.tokens, memory.cache = list(prompts[0]), cache
    tokens = sampler(logits, key, 0)
    yield _read(tokens)  # before the step compiles

    leaves, tree = jax.tree.flatten(model)  # once, not on every call
    positions = place(jnp.asarray(lengths), model.mesh)
    for step in range(1, steps):
        cache, memory.cache, previous = memory.cache, (), tokens
        logits, positions, memory.cache = _decode_step(tree, leaves, tokens, positions, cache)
        tokens = sampler(logits, key, step)
        tokens.copy_to_host_async()
        ready = _read(previous)
        memory.tokens.append(int(ready[0]))
        if step > 1:
            yield ready
    if steps > 1:
        yield _read(tokens)


def prefill(
    model: Model, prompts: Sequence[Sequence[int]], cache: Cache, start: int = 0
) -> tuple[Array, Cache]:
    """Fills the cache from `start`, and returns the logits [batch, vocab] that follow each prompt.

    Short prompts are padded on the right. Later tokens overwrite the padding before they see it.
    """
    lengths = np.array([len(prompt) for prompt in prompts], np.int32)
    sizes = chunk_sizes(int(lengths.max()) - start)
    padded = np.zeros((len(prompts), start + sum(sizes)), np.int32)
    for row, prompt in zip(padded, prompts, strict=True):
        row[: len(prompt)] = prompt

    last = jnp.asarray(np.zeros((len(prompts), model.config.hidden), model.dtype))
    for size in sizes:
        tokens = padded[:, start : start + size]
        positions = np.broadcast_to(np.arange(start, start + size, dtype=np.int32), tokens.shape)
        hidden, cache = model.step(jnp.asarray(tokens), jnp.asarray(positions), cache)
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
    return model.logits(hidden[:, 0]), replicated(positions + 1), cache


def _read(tokens: Array) -> np.ndarray:
    host = np.asarray(tokens)
    if NOT_FINITE in host:
        raise ValueError(
            "The model's logits hold NaN or infinity: its weights are damaged, or its activations "
            "overflow float16, in which case load it with dtype bfloat16 or float32."
        )
    return host
