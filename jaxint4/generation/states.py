"""Copying between caches. Each array of a stage's state has the batch as its first axis."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxint4.models.decoder import Cache, Model


def grown(model: Model, cache: Cache, slots: int, dtype: np.dtype) -> Cache:
    """Returns a cache with room for `slots` tokens, and deletes the old one."""
    batch = len(jax.tree.leaves(cache)[0])
    return tuple(
        _replacing(old, _insert(block.init_state(batch, slots, dtype), old, 0))
        for block, old in zip(model.layers, cache, strict=True)
    )


def with_row(cache: Cache, single: Cache, row: int) -> Cache:
    """Copies one sequence's cache into a row of a batch's, which is donated."""
    return tuple(_insert(*states, row) for states in zip(cache, single, strict=True))


def only_rows(cache: Cache, rows: np.ndarray) -> Cache:
    """Returns these rows, and deletes the old cache."""
    return tuple(_replacing(state, _take(state, rows)) for state in cache)


def recurrent_states(model: Model, cache: Cache) -> Cache:
    """Returns a copy of the recurrent stages' states, with None for the others."""
    return tuple(
        tuple(
            _copy(state) if stage.is_recurrent else None for stage, state in zip(*both, strict=True)
        )
        for both in zip(model.config.blocks, cache, strict=True)
    )


def with_states(cache: Cache, states: Cache) -> Cache:
    """The inverse of `recurrent_states`."""
    return tuple(
        tuple(old if new is None else new for old, new in zip(*both, strict=True))
        for both in zip(cache, states, strict=True)
    )


@jax.jit
def _copy(state: Any) -> Any:
    return jax.tree.map(jnp.copy, state)


@functools.partial(jax.jit, donate_argnames="state")
def _insert(state: Any, part: Any, row: int) -> Any:
    def one(whole: Array, some: Array) -> Array:
        # The source may have more slots, but the prompt uses only those that fit.
        return lax.dynamic_update_slice_in_dim(whole, some[tuple(map(slice, whole.shape))], row, 0)

    return jax.tree.map(one, state, part)


@jax.jit
def _take(state: Any, rows: Array) -> Any:
    return jax.tree.map(lambda whole: whole[rows], state)


def _replacing(old: Any, new: Any) -> Any:
    """Frees a layer as soon as it is copied, so that two whole caches are never held."""
    jax.block_until_ready(new)
    for array in jax.tree.leaves(old):
        array.delete()
    return new
