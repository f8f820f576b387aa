"""The decoding loop: each step makes one new token for each prompt."""

import contextlib
import functools
from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxint4.core.arrays.sharding import place, replicated
from jaxint4.generation.prefill import LONGEST_BURST, Memory, Prompts, is_compute_bound
from jaxint4.generation.sampling import NOT_FINITE, Draw, Sampler
from jaxint4.generation.states import only_rows
from jaxint4.models.decoder import Cache, Model
from jaxint4.ops.attention.cache import cache_type, slots_for

_BURST_BYTES = 1 << 31  # weight bytes times rows in one burst: about 50 ms on one core
_FIRST_ROOM = 256  # new tokens that the cache has room for before it grows


def decode(
    model: Model,
    prompts: Prompts,
    steps: int,
    sampler: Sampler,
    key: Array | None = None,
    memory: Memory | None = None,
    slots: int | None = None,
    *,
    cache: DTypeLike | None = None,
    active: Collection[int] | None = None,
    stops: Collection[int] = (),
) -> Iterator[np.ndarray]:
    """Yields int32[batch] `steps` times. The device may run a few steps ahead of the caller.

    Args:
        slots: Fixes the KV cache's size. By default it grows with the answers.
        cache: The KV cache's type; by default, that of the activations.
        active: The unfinished rows. The caller may remove rows, whose tokens are then junk.
        stops: The caller must stop at a step where every row has one of these tokens.
    """
    dtype = model.dtype if cache is None else cache_type(cache)
    count, longest = len(prompts), max(map(len, prompts))
    model = model.at_length(longest + steps - 1)
    active = range(count) if active is None else active
    room = functools.partial(slots_for, batch=count, context=model.config.context)
    size = slots or room(longest + min(steps - 1, _FIRST_ROOM))
    with contextlib.ExitStack() as stack:
        held = stack.enter_context(memory.borrowed()) if memory else Memory()
        if count == 1:
            last = held.read(model, prompts[0], size, dtype)
        else:  # a batch has a cache of its own, and needs the memory only to read its prompts
            used, held = held, Memory()
            last = held.read_batch(model, prompts, size, dtype, used)
            del used
            stack.close()
        batch = _Batch(model, prompts, held, sampler.with_key(key), model.logits(last), stops)

        yield from batch.read(batch.tokens, batch.rows, active)  # without waiting for the compiler

        step, unread = 1, []
        while step < steps:
            batch.shrink(active)
            run = min(batch.burst, steps - step)
            made = batch.advance(step, run, slots or room(longest + step + run - 1))
            unread.append((made, batch.rows))
            step += run
            # Without bursts, stay one step ahead, so that the device works while the caller does.
            while len(unread) > (batch.burst == 1 and step < steps):
                yield from batch.read(*unread.pop(0), active)


class _Batch:
    """The sequences that are still being decoded.

    Attributes:
        rows: Their indices in the list of prompts.
        tokens: The latest token of each, which the cache does not hold yet.
        burst: Steps per compiled call. For a small model, a call's overhead is a fifth of a step.
    """

    def __init__(
        self,
        model: Model,
        prompts: Prompts,
        memory: Memory,
        draw: Draw,
        logits: Array,
        stops: Collection[int],
    ) -> None:
        self._model, self._memory, self._draw = model, memory, draw
        self._leaves, self._tree = jax.tree.flatten(model)  # once, not on every call
        self._count, self._ends = len(prompts), np.array([NOT_FINITE, *stops], np.int32)
        self._positions = place(jnp.asarray(np.int32([*map(len, prompts)])), model.mesh)
        self._uncached: list[int] = []
        self.rows, self.tokens = np.arange(self._count), draw(logits, 0)
        self.burst = 1
        if is_compute_bound(model):
            fitting = _BURST_BYTES // (self._count * sum(leaf.nbytes for leaf in self._leaves))
            self.burst = min(LONGEST_BURST, 1 << (fitting // 2).bit_length())

    def shrink(self, active: Collection[int]) -> None:
        """Once half the rows have finished, drops finished ones, down to a power of two."""
        if 0 < 2 * len(active) <= len(self.rows) and is_compute_bound(self._model):
            finished_last = np.argsort(~np.isin(self.rows, list(active)), stable=True)
            kept = finished_last[: 1 << (len(active) - 1).bit_length()]
            self._memory.cache = only_rows(self._memory.cache, kept)
            self.tokens = jnp.asarray(np.asarray(self.tokens)[kept])
            self._positions = jnp.asarray(np.asarray(self._positions)[kept])
            self.rows, self.burst = self.rows[kept], 1

    def advance(self, step: int, run: int, slots: int) -> Any:
        """Takes `run` steps, and returns the tokens that they make."""
        # The cache is donated, so an interruption must leave none in the memory.
        cache, self._memory.cache = self._memory.cache, ()
        cache = self._memory.with_room(cache, slots)
        operands = self._tree, self._leaves, self.tokens, self._positions, cache
        if self.burst > 1:
            _, made, self.tokens, self._positions, cache = _burst(
                *operands, self._draw, self._ends, step, run
            )
            made = np.asarray(made)[:run]
        else:
            # A shrunken batch is not worth compiling the whole step for, so it runs block by block.
            forward = _compiled_step if len(self.rows) == self._count else _step
            logits, self._positions, cache = forward(*operands)
            made = self.tokens = self._draw(logits, step, self.rows, count=self._count)
            made.copy_to_host_async()
        self._memory.cache = cache
        return made

    def read(self, made: Any, rows: np.ndarray, active: Collection[int]) -> Iterator[np.ndarray]:
        """Yields each step's tokens, indexed by prompt."""
        for some in np.atleast_2d(np.asarray(made)):
            tokens = np.zeros(self._count, np.int32)
            tokens[rows] = some
            if NOT_FINITE in tokens[list(active)]:
                self._memory.cache = ()  # a NaN left in a slot would spoil later prompts too
                raise ValueError(
                    "The model's logits hold NaN or infinity: its weights are damaged, or its "
                    "activations or cache overflow float16, in which case use bfloat16 or float32."
                )
            self._memory.tokens += self._uncached  # a token is cached once the next one is made
            self._uncached = [int(tokens[0])]
            yield tokens


def _step(
    tree: Any, leaves: list[Array], tokens: Array, positions: Array, cache: Cache
) -> tuple[Array, Array, Cache]:
    model = tree.unflatten(leaves)
    hidden, cache = model.step(tokens[:, None], positions[:, None], cache)
    return model.logits(hidden[:, 0]), replicated(positions + 1), cache


_compiled_step = jax.jit(_step, static_argnames="tree", donate_argnames="cache")


@functools.partial(jax.jit, static_argnames="tree", donate_argnames="cache")
def _burst(
    tree: Any,
    leaves: list[Array],
    tokens: Array,
    positions: Array,
    cache: Cache,
    draw: Draw,
    ends: Array,
    step: int,
    run: int,
) -> tuple[Any, ...]:
    """Takes `run` steps, or fewer if every row ends at once."""

    def continues(state: tuple[Any, ...]) -> Array:
        done, _, tokens, *_ = state
        return (done < run) & ~(tokens[:, None] == ends).any(1).all()

    def take_step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        done, made, *operands = state
        logits, positions, cache = _step(tree, leaves, *operands)
        tokens = draw(logits, step + done)
        return done + 1, made.at[done].set(tokens), tokens, positions, cache

    made = jnp.full((LONGEST_BURST, len(tokens)), NOT_FINITE, jnp.int32)
    return lax.while_loop(continues, take_step, (0, made, tokens, positions, cache))
