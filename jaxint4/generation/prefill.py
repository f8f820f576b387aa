"""Prefill: running prompts into the KV cache, reusing any prefix that it already holds."""

import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxint4.core.platform import default_platform
from jaxint4.generation.states import grown, recurrent_states, with_row, with_states
from jaxint4.models.decoder import Cache, Model
from jaxint4.ops.attention.cache import slots_for

Prompts = Sequence[Sequence[int]]
Hidden = Float[Array, "batch hidden"]
LONGEST_BURST = 8  # the most decoding steps in one compiled call
# A template may end a prompt with tokens that it leaves out once the answer is there.
_UNSETTLED = 16
_HANDOVER = threading.RLock()  # reentrant: garbage collection of a stream can take it at any time


@dataclasses.dataclass(eq=False, repr=False)
class Memory:
    """One sequence's KV cache, kept between calls so that a shared prefix is read only once.

    Pass the same one as `memory=` for each turn of a conversation. Calls that overlap are safe,
    but only the first reuses the cache.
    """

    tokens: list[int] = dataclasses.field(default_factory=list, init=False)
    cache: Cache = dataclasses.field(default=(), init=False)
    slots: int = dataclasses.field(default=0, init=False)
    _owner: tuple[Model | None, Any] = dataclasses.field(default=(None, None), init=False)
    _written: int = dataclasses.field(default=0, init=False)  # the most tokens it has ever held
    # Recurrent states cannot go back, so this has a copy of them, and the tokens that it has seen.
    _copy: tuple[Cache, int] = dataclasses.field(default=((), 0), init=False)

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

    def read(self, model: Model, prompt: Sequence[int], slots: int, dtype: np.dtype) -> Hidden:
        """Fills the cache with the prompt, and returns its last hidden state, [1, hidden]."""
        # Prefill donates the cache. Take it out, so that an interruption leaves no deleted arrays.
        cache, tokens, self.cache, self.tokens = self.cache, self.tokens, (), []
        # The last token always runs again, since its hidden state is needed.
        matches = (a == b for a, b in zip(tokens, prompt[:-1], strict=False))
        known = len(list(itertools.takewhile(bool, matches)))
        # Decoding may have written up to two bursts past `tokens`, over a ring buffer's old slots.
        self._written = max(self._written, len(tokens) + 2 * LONGEST_BURST)
        is_usable = bool(cache) and self._owner == (model, dtype)
        (states, seen), is_recurrent = self._copy, model.config.is_recurrent
        if is_usable and is_recurrent:
            cache, known, is_usable = with_states(cache, states), seen, seen <= known
        if not (is_usable and model.can_rewind(self._written, known)):
            del cache
            cache, known = model.empty_cache(1, slots, dtype), 0
            self.slots, self._owner, self._written = slots, (model, dtype), 0
        cache = self.with_room(cache, slots)
        if is_recurrent:
            if (settled := len(prompt) - _UNSETTLED) > known:
                cache, known = prefill(model, [prompt[:settled]], cache, known)[1], settled
            self._copy = recurrent_states(model, cache), known
        last, self.cache = prefill(model, [prompt], cache, known)
        self.tokens = list(prompt)
        return last

    def read_batch(
        self, model: Model, prompts: Prompts, slots: int, dtype: np.dtype, single: "Memory"
    ) -> Hidden:
        """As `read`, for a new batch. `single` may be used to read its prompts one at a time."""
        self.slots, self._owner = slots, (model, dtype)
        cache, lengths = model.empty_cache(len(prompts), slots, dtype), list(map(len, prompts))
        padded = len(prompts) * sum(chunk_sizes(max(lengths)))
        if not is_compute_bound(model) and padded <= 2 * sum(sum(chunk_sizes(n)) for n in lengths):
            last, self.cache = prefill(model, prompts, cache)
            return last
        # One at a time there is no padding, and no shape to compile for each size of batch. In
        # sorted order, each prompt follows the one that it shares the longest prefix with.
        states = {}
        for row in sorted(range(len(prompts)), key=lambda row: list(prompts[row])):
            states[row] = single.read(model, prompts[row], slots_for(max(lengths)), dtype)
            cache = with_row(cache, single.cache, row)
        self.cache = cache
        return jnp.concatenate([states[row] for row in range(len(prompts))])

    def with_room(self, cache: Cache, slots: int) -> Cache:
        """Grows the cache, which the caller has taken out of this memory, to at least `slots`."""
        model, dtype = self._owner
        if slots <= self.slots or model is None:
            return cache
        self.slots = slots
        return grown(model, cache, slots, dtype)


def prefill(model: Model, prompts: Prompts, cache: Cache, start: int = 0) -> tuple[Hidden, Cache]:
    """Fills the cache from `start`, and returns each prompt's last hidden state.

    Short prompts are padded on the right. All of a row's padding goes to the one position after its
    prompt, which the next token overwrites.
    """
    lengths = np.array([len(prompt) for prompt in prompts], np.int32)
    sizes = chunk_sizes(int(lengths.max()) - start)
    padded = np.zeros((len(prompts), start + sum(sizes)), np.int32)
    for row, prompt in zip(padded, prompts, strict=True):
        row[: len(prompt)] = prompt

    last = jnp.asarray(np.zeros((len(prompts), model.config.hidden), model.dtype))
    for size in sizes:
        tokens = padded[:, start : start + size]
        positions = np.minimum(np.arange(start, start + size, dtype=np.int32), lengths[:, None])
        valid = jnp.asarray(positions < lengths[:, None]) if model.config.is_recurrent else None
        hidden, cache = model.step(jnp.asarray(tokens), jnp.asarray(positions), cache, valid)
        last = _pick(last, hidden, lengths - 1 - start)
        start += size
    return last, cache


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
