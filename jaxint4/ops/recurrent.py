"""Mixing tokens through a state of fixed size: a short convolution, and the gated delta rule.

`runs` numbers the packed examples of each row in ascending order, and nothing passes from one to
the next. `valid` marks the tokens that are not padding, which come first in each row.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxint4.core.formats.packing import pad_axis

_CHUNK = 64
_dot = functools.partial(jnp.matmul, precision="highest")  # TF32's errors would grow in the state

Runs = Int[Array, "batch time"]


def runs_of(segments: Int[Array, "batch time"] | None) -> Runs | None:
    if segments is None:
        return None
    return jnp.cumsum(jnp.diff(segments, axis=1, prepend=segments[:, :1]) != 0, 1)


def convolve(
    x: Float[Array, "batch time channels"],
    taps: Float[Array, "channels length"],
    history: Float[Array, "batch length-1 channels"] | None,
    runs: Runs | None,
    valid: Bool[Array, "batch time"] | None,
) -> tuple[Array, Array]:
    """A causal convolution of each channel. Returns float32, and the history that follows it."""
    (batch, time, channels), reach = x.shape, taps.shape[1] - 1
    history = jnp.zeros((batch, reach, channels), x.dtype) if history is None else history
    seen, total = jnp.concatenate([history, x.astype(history.dtype)], 1), jnp.float32(0)
    for lag in range(reach + 1):
        term = (
            seen[:, reach - lag :][:, :time].astype(jnp.float32) * taps[None, None, :, reach - lag]
        )
        if runs is not None and lag:
            term = jnp.where((runs == jnp.roll(runs, lag, 1))[..., None], term, 0)
        total += term
    if valid is None:
        return total, seen[:, time:]
    last = valid.sum(1, keepdims=True) + jnp.arange(reach)[None]
    return total, jnp.take_along_axis(seen, last[..., None], 1)


def delta_rule(
    q: Float[Array, "batch time heads key_dim"],
    k: Float[Array, "batch time heads key_dim"],
    v: Float[Array, "batch time heads value_dim"],
    log_decay: Float[Array, "batch time heads"],
    rate: Float[Array, "batch time heads"],
    state: Float[Array, "batch heads key_dim value_dim"] | None,
    runs: Runs | None,
    valid: Bool[Array, "batch time"] | None,
) -> tuple[Array, Array]:
    """For each token the state S decays, gains `rate * k (v - Sᵀk)ᵀ`, and gives `Sᵀq`.

    This is Gated DeltaNet (Yang et al., 2024). Returns the results and the last state, in float32.
    """
    batch, time, heads, key_dim = q.shape
    state = jnp.zeros((batch, heads, key_dim, v.shape[-1]), jnp.float32) if state is None else state
    if valid is not None:
        log_decay, rate = (jnp.where(valid[..., None], a, 0) for a in (log_decay, rate))
    if time == 1:
        return _one_token(q[:, 0], k[:, 0], v[:, 0], log_decay[:, 0], rate[:, 0], state)
    size = min(_CHUNK, time)
    runs = jnp.zeros((batch, time), jnp.int32) if runs is None else runs
    starts = jnp.broadcast_to(jnp.diff(runs, axis=1, prepend=0), (batch, time))[..., None]

    def in_chunks(array: Array) -> Array:
        """To [chunks, batch, heads, size, ...]."""
        array = pad_axis(array, 1, size).reshape(batch, -1, size, *array.shape[2:])
        return jnp.moveaxis(array, (1, 2), (0, 3))

    chunks = tuple(map(in_chunks, (q, k, v, log_decay, rate, starts)))
    # The backward pass keeps only each chunk's first state.
    state, mixed = lax.scan(jax.checkpoint(_one_chunk, prevent_cse=False), state, chunks)
    return jnp.moveaxis(mixed, (0, 3), (1, 2)).reshape(batch, -1, *v.shape[2:])[:, :time], state


def _one_token(
    q: Array, k: Array, v: Array, log_decay: Array, rate: Array, state: Array
) -> tuple[Array, Array]:
    decay = jnp.exp(log_decay)[..., None]
    recalled, answer = jnp.unstack(_dot(jnp.stack([k, q], -2), state), axis=-2)
    change = rate[..., None] * (v - decay * recalled)
    mixed = decay * answer + (q * k).sum(-1, keepdims=True) * change
    return mixed[:, None], decay[..., None] * state + k[..., None] * change[..., None, :]


def _one_chunk(state: Array, chunk: tuple[Array, ...]) -> tuple[Array, Array]:
    """Each token's change depends on those before it, so they solve a triangular system."""
    q, k, v, log_decay, rate, starts = chunk
    logs, runs = jnp.cumsum(log_decay, -1), jnp.cumsum(starts, -1)
    is_earlier = jnp.tri(q.shape[-2], dtype=bool)[None, None]
    sees = is_earlier & (runs[..., None] == runs[..., None, :])
    between = jnp.exp(jnp.where(sees, logs[..., None] - logs[..., None, :], -jnp.inf))
    from_state = jnp.where(runs == 0, jnp.exp(logs), 0)[..., None]

    overlaps = rate[..., None] * between * _dot(k, k.mT)
    wanted = rate[..., None] * (v - from_state * _dot(k, state))
    changes = lax.linalg.triangular_solve(
        overlaps, wanted, left_side=True, lower=True, unit_diagonal=True
    )
    mixed = from_state * _dot(q, state) + _dot(between * _dot(q, k.mT), changes)
    gained = _dot((k * between[..., -1, :, None]).mT, changes)
    return from_state[..., -1:, :] * state + gained, mixed
