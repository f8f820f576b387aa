"""Error feedback: the weights not yet rounded compensate for each rounding error.

For a Hessian (I + U) D (I + U)^T, with U strictly upper triangular, row i is rounded after adding
`U[:i, i] @ errors[:i]` to it, and the loss is the sum of D times the squared residuals.
This is GPTQ (Frantar et al., 2022) in the form of QuIP (Chee et al., 2023), which needs no inverse.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxint4.core.formats import grids
from jaxint4.core.formats.format import Format
from jaxint4.core.formats.packing import pad_axis

_TILE = 16
_CANDIDATES = 16
_CHUNKS = 8

exact_dot = functools.partial(jnp.matmul, precision="highest")


class Rounded(NamedTuple):
    """Codes and values [inputs, outputs], with scales and zero points [groups, outputs]."""

    codes: Array
    values: Array
    scales: Array
    zeros: Array | None


def factor(hessian: Array) -> tuple[Array, Array]:
    """Returns U and D. They hold NaN unless the Hessian is positive definite."""
    upper = _upper_cholesky(hessian)
    pivots = jnp.diagonal(upper)
    return jnp.triu(upper / pivots, 1), pivots**2


def on_grid(
    target: Array, fed: Array, feed: Array, scales: Array, zeros: Array | None, fmt: Format
) -> tuple[Array, Array]:
    """Rounds the rows of `target` in turn. Returns the codes, and each rounding's residual.

    Args:
        fed: The error feedback that each row gets from rows before the target.
        feed: U.
        scales: One row for all, or one for each row of the target, whose rows broadcast to it.
    """
    count, shape = len(target), scales.shape[1:]
    target, fed, feed = (pad_axis(a, 0, _TILE) for a in (target, fed, pad_axis(feed, 1, _TILE)))

    def tile(errors: Array, start: Array) -> tuple[Array, Any]:
        def own(array: Array, axis: int = 0) -> Array:
            return lax.dynamic_slice_in_dim(array, start, _TILE, axis)

        def row(near: Array, step: tuple[Array, ...]) -> tuple[Array, Any]:
            index, original, wanted, weights = step
            at = jnp.minimum(start + index, len(scales) - 1)
            grid = scales[at], None if zeros is None else zeros[at], fmt
            wanted += jnp.tensordot(weights, near, 1, precision="highest")
            codes = grids.encode(wanted, *grid)
            values = grids.decode(codes, *grid)
            return near.at[index].set(original - values), (codes, wanted - values)

        wanted = own(target + fed) + jnp.tensordot(own(feed, 1).T, errors, 1, precision="highest")
        steps = jnp.arange(_TILE), own(target), wanted, own(own(feed, 1)).T
        near, found = lax.scan(row, jnp.zeros_like(wanted), steps)
        return lax.dynamic_update_slice_in_dim(errors, near, start, 0), found

    errors = jnp.zeros((len(target), *shape), jnp.float32)
    _, (codes, residuals) = lax.scan(tile, errors, jnp.arange(0, len(target), _TILE))
    return codes.reshape(-1, *shape)[:count], residuals.reshape(-1, *shape)[:count]


def with_search(
    target: Array, feed: Array, pivots: Array, fmt: Format, store: Callable[[Array, Array], Array]
) -> Rounded:
    """Rounds whole groups in turn, each on several grids, and keeps the grid with the least loss.

    Args:
        store: Given a group's index and scales [candidates, outputs], returns the nearest scales
            that can be stored.
    """
    length = fmt.group_length(len(target))

    def group(errors: Array, index: Array) -> tuple[Array, Rounded]:
        def own(array: Array, axis: int = 0) -> Array:
            return lax.dynamic_slice_in_dim(array, index * length, length, axis)

        fed = exact_dot(own(feed, 1).T, errors)
        grid = candidate_grids(own(target) + fed, fmt, functools.partial(store, index))
        codes, residuals = on_grid(
            own(target)[:, None], fed[:, None], own(own(feed, 1)), *grid, fmt
        )
        best = least_loss(codes, residuals, own(pivots), *grid, fmt)
        return lax.dynamic_update_slice_in_dim(
            errors, own(target) - best.values, index * length, 0
        ), best

    _, groups = lax.scan(group, jnp.zeros_like(target), jnp.arange(len(target) // length))
    return jax.tree.map(lambda a: a.reshape(-1, a.shape[-1]), groups)


def candidate_grids(
    group: Array, fmt: Format, store: Callable[[Array], Array]
) -> tuple[Array, Array | None]:
    """Returns scales and zero points [1, candidates, outputs] that clip the group more and more."""
    # A longer group has rarer extremes, and a finer grid gains less by clipping them.
    deepest = np.clip(0.04 * np.log2(len(group)) - 0.05, 0.05, 0.5) * (1 if fmt.bits <= 4 else 0.2)
    kept = jnp.linspace(1.02, 1 - deepest, _CANDIDATES, dtype=jnp.float32)[:, None]
    low, high = kept * group.min(0, initial=0)[None], kept * group.max(0, initial=0)[None]
    scales = store(fmt.offset.covering_scales(low, high))[None]
    return scales, fmt.offset.zero_points(low[None], scales)


def least_loss(
    codes: Array, residuals: Array, weights: Array, scales: Array, zeros: Array | None, fmt: Format
) -> Rounded:
    """Picks each output's best candidate, from a group's codes [rows, candidates, outputs]."""
    # In steps of the first grid, since the squares of tiny weights would underflow.
    loss = jnp.tensordot(weights, (residuals / scales[:, :1]) ** 2, 1, precision="highest")
    best = loss.argmin(0)[None, None]
    codes, scales, zeros = jax.tree.map(
        lambda a: jnp.take_along_axis(a, best, 1)[:, 0], (codes, scales, zeros)
    )
    return Rounded(codes, grids.decode(codes, scales, zeros, fmt), scales, zeros)


def over_outputs(
    target: Array, outputs: Array, solve: Callable[[Array, Array], Rounded]
) -> Rounded:
    """Rounds the outputs in chunks, each compensating for the errors of earlier ones.

    This is the same feedback along the other axis, as in YAQA (Tseng et al., 2025).

    Args:
        outputs: [blocks, size, size]: the diagonal blocks of the loss's Hessian in the outputs.
        solve: Given some columns of the target and their indices, rounds them.
    """
    blocks, size, _ = outputs.shape
    chunks = max(count for count in range(1, _CHUNKS + 1) if size % count == 0)
    width = size // chunks
    order = jnp.argsort(-jnp.diagonal(outputs, axis1=1, axis2=2))
    upper = jax.vmap(lambda block, order: _upper_cholesky(block[order][:, order]))(outputs, order)
    chunk_of = np.arange(size) // width
    within = jnp.where(np.equal.outer(chunk_of, chunk_of)[None], upper, 0)
    feed = lax.linalg.triangular_solve(within, upper)
    order += size * jnp.arange(blocks)[:, None]

    def chunk(errors: Array, start: Array) -> tuple[Array, Any]:
        columns = lax.dynamic_slice_in_dim(order, start, width, 1).ravel()
        fed = exact_dot(errors, lax.dynamic_slice_in_dim(feed, start, width, 2))
        wanted = target[:, columns]
        rounded = solve(wanted + fed.swapaxes(0, 1).reshape(wanted.shape), columns)
        new = (wanted - rounded.values).reshape(-1, blocks, width).swapaxes(0, 1)
        return lax.dynamic_update_slice_in_dim(errors, new, start, 2), (columns, rounded)

    errors = jnp.zeros((blocks, len(target), size), jnp.float32)
    columns, rounded = lax.scan(chunk, errors, jnp.arange(0, size, width))[1]
    back = jnp.argsort(columns.ravel())
    return jax.tree.map(lambda a: a.swapaxes(0, 1).reshape(a.shape[1], -1)[:, back], rounded)


def _upper_cholesky(matrix: Array) -> Array:
    """Returns the upper triangular M for which `matrix = M @ M.T`."""
    return jnp.linalg.cholesky(matrix[::-1, ::-1])[::-1, ::-1]
