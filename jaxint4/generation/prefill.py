"""Reading prompts into a cache, without reading again what it already holds."""

import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxint4.core.packing import default_platform
from jaxint4.models.cache import insert, replacing, slots_for
from jaxint4.models.decoder import Cache, Model

Prompts = Sequence[Sequence[int]]
_HANDOVER = threading.RLock()  # an abandoned stream returns its cache whenever it is collected


@dataclasses.dataclass(eq=False, repr=False)
class Memory:
    """The cache of one sequence, kept between calls so that the start they share is read once.

    Pass the same one as `memory=` for each turn of a conversation. Calls that overlap are safe,
    but only the first finds the cache.
    """

    tokens: list[int] = dataclasses.field(default_factory=list, init=False)
    cache: Cache = dataclasses.field(default=(), init=False)
    _model: Model | None = dataclasses.field(default=None, init=False)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator["Memory"]:
        """Moves the contents to a memory that no other call can reach, and back afterwards."""
        own = Memory()
        with _HANDOVER:
            own.__dict__, self.__dict__ = self.__dict__, own.__dict__
        try:
            yield own
        finally:
            with _HANDOVER:
                self.__dict__ = own.__dict__

    def read(self, model: Model, prompt: Sequence[int], slots: int, dtype: np.dtype) -> Array:
        """Makes the cache hold the prompt, and returns the state [1, hidden] that follows it."""
        # Until the prompt is read the cache is donated, so an interruption must leave none here.
        cache, tokens, self.cache, self.tokens = self.cache, self.tokens, (), []
        if not cache or model is not self._model or cache[0].keys.dtype != dtype:
            cache, tokens = model.empty_cache(1, slots, dtype), []
        # The last token runs again whatever happens, for its state.
        matches = (a == b for a, b in zip(tokens, prompt[:-1], strict=False))
        known = len(list(itertools.takewhile(bool, matches)))
        last, self.cache = prefill(model, [prompt], grown(model, cache, slots), known)
        self.tokens, self._model = list(prompt), model
        return last


def read_batch(
    model: Model, prompts: Prompts, slots: int, dtype: np.dtype, memory: Memory
) -> tuple[Array, Cache]:
    """Returns the states [batch, hidden] that follow the prompts, and a new cache of them."""
    cache, lengths = model.empty_cache(len(prompts), slots, dtype), list(map(len, prompts))
    padded = len(prompts) * sum(chunk_sizes(max(lengths)))
    if not is_compute_bound(model) and padded <= 2 * sum(sum(chunk_sizes(n)) for n in lengths):
        return prefill(model, prompts, cache)
    # One at a time there is no padding, no shape to compile for each size of batch, and in sorted
    # order each prompt follows the one that it shares the most with.
    states = {}
    for row in sorted(range(len(prompts)), key=lambda row: list(prompts[row])):
        states[row] = memory.read(model, prompts[row], slots_for(max(lengths)), dtype)
        cache = tuple(insert(*layers, row) for layers in zip(cache, memory.cache, strict=True))
    return jnp.concatenate([states[row] for row in range(len(prompts))]), cache


def prefill(model: Model, prompts: Prompts, cache: Cache, start: int = 0) -> tuple[Array, Cache]:
    """Fills the cache from `start`, and returns the states [batch, hidden] after each prompt.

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
    return last, cache


def grown(model: Model, cache: Cache, slots: int) -> Cache:
    """Returns the cache with at least so many slots."""
    if cache[0].slots >= slots:
        return cache
    return tuple(
        replacing(old, insert(block.empty_cache(len(old.keys), slots, old.keys.dtype), old, 0))
        for block, old in zip(model.layers, cache, strict=True)
    )


def chunk_sizes(length: int) -> list[int]:
    """Covers a prompt with chunks of a few fixed sizes, so that few shapes are ever compiled."""
    buckets = (256, 64, 16) if default_platform() == "cpu" else (2048, 512, 128)
    sizes = []
    while length > 0:
        sizes.append(next((size for size in buckets if 4 * length > 3 * size), buckets[-1]))
        length -= sizes[-1]
    return sizes


def is_compute_bound(model: Model) -> bool:
    """Whether each row of a batch costs about what it would alone, as on one CPU."""
    return default_platform() == "cpu" and model.mesh is None


@jax.jit
def _pick(last: Array, hidden: Array, index: Array) -> Array:
    """Takes each row's state at `index`, unless its prompt ended in an earlier chunk."""
    return jnp.where(index[:, None] >= 0, hidden[jnp.arange(len(hidden)), index], last)
