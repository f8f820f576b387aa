"""From prompt tokens to new tokens, one step for each."""

import functools
from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxint4.core.sharding import place, replicated
from jaxint4.models.cache import cache_type, take_rows
from jaxint4.models.cache import slots_for as slots_for
from jaxint4.models.decoder import Cache, Model
from jaxint4.models.prefill import Memory, Prompts, grown, is_compute_bound, read_batch
from jaxint4.models.sampling import NOT_FINITE, Sampler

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
    wanted: Collection[int] | None = None,
) -> Iterator[np.ndarray]:
    """Yields int32[batch] `steps` times. The device runs a step ahead of the reader.

    Args:
        slots: Fixes the cache's size. By default it grows with the answers.
        cache: Its type; by default, that of the activations.
        wanted: The rows still of use, which the reader may take from. The others' tokens are junk.
    """
    dtype, memory = model.dtype if cache is None else cache_type(cache), memory or Memory()
    lengths = np.array([len(prompt) for prompt in prompts], np.int32)
    count, longest = len(prompts), int(lengths.max())
    room = functools.partial(slots_for, batch=count, context=model.config.context)
    size = slots or room(longest + min(steps - 1, _FIRST_ROOM))
    if count == 1:
        last, held = memory.read(model, prompts[0], size, dtype), memory.cache
    else:
        last, held = read_batch(model, prompts, size, dtype, memory)
        memory = Memory()  # frees the last prompt's cache, unless the caller holds it
        memory.cache = held
    tokens, rows = sampler(model.logits(last), key, 0), np.arange(count)
    yield _read(tokens, rows, count, wanted)  # before the step compiles

    leaves, tree = jax.tree.flatten(model)  # once, not on every call
    positions = place(jnp.asarray(lengths), model.mesh)
    for step in range(1, steps):
        if memory.cache is not held:
            raise ValueError("This answer cannot go on, since a later call has used its memory.")
        previous, memory.cache = (tokens, rows), ()
        if not slots and longest + step > held[0].slots:
            held = grown(model, held, room(longest + step))
        if wanted and 2 * len(wanted) <= len(rows) and is_compute_bound(model):
            # The finished rows go last, and all but enough for a power of two are dropped.
            kept = np.argsort(~np.isin(rows, list(wanted)), stable=True)
            kept = kept[: 1 << (len(wanted) - 1).bit_length()]
            held = tuple(take_rows(layer, kept) for layer in held)
            tokens, positions = (jnp.asarray(np.asarray(a)[kept]) for a in (tokens, positions))
            rows = rows[kept]
        # A dwindling batch would not repay compiling the whole step, so it runs block by block.
        run = _compiled_step if len(rows) == count else _step
        logits, positions, held = run(tree, leaves, tokens, positions, held)
        tokens = sampler(logits, key, step, (rows, count))
        tokens.copy_to_host_async()
        ready = _read(*previous, count, wanted)
        memory.tokens.append(int(ready[0]))
        memory.cache = held
        if step > 1:
            yield ready
    if steps > 1:
        yield _read(tokens, rows, count, wanted)


def _step(
    tree: Any, leaves: list[Array], tokens: Array, positions: Array, cache: Cache
) -> tuple[Array, Array, Cache]:
    model = tree.unflatten(leaves)
    hidden, cache = model.step(tokens[:, None], positions[:, None], cache)
    return model.logits(hidden[:, 0]), replicated(positions + 1), cache


_compiled_step = jax.jit(_step, static_argnames="tree", donate_argnames="cache")


def _read(
    tokens: Array, rows: np.ndarray, count: int, wanted: Collection[int] | None
) -> np.ndarray:
    """Puts the tokens of the rows that still run in their places among all."""
    host = np.zeros(count, np.int32)
    host[rows] = np.asarray(tokens)
    if NOT_FINITE in (host if wanted is None else host[list(wanted)]):
        raise ValueError(
            "The model's logits hold NaN or infinity: its weights are damaged, or its activations "
            "or cache overflow float16, in which case use bfloat16 or float32."
        )
    return host
