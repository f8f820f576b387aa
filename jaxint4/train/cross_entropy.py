"""A cross-entropy that never holds all the logits."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxint4.core.formats.packing import pad_axis
from jaxint4.core.platform import default_platform
from jaxint4.models.layers import soft_cap_gradient, soft_capped
from jaxint4.ops.matmul.api import matmul


@functools.partial(jax.jit, static_argnames="cap")
def cross_entropy(
    hidden: Array, head: Any, targets: Array, cap: float | None = None
) -> tuple[Array, Array]:
    """Returns the mean loss and the count of targets, holding only a few rows of logits at once.

    Args:
        hidden: [..., features].
        head: [vocab, features]: dense, quantized or adapted.
        targets: int[...]. Rows whose target is negative cost nothing.
        cap: A soft cap on the logits.
    """
    hidden, targets = hidden.reshape(-1, hidden.shape[-1]), targets.ravel()
    rows = min(len(targets), 128 if default_platform() == "cpu" else 1024)
    order, count = jnp.argsort(targets < 0), (targets >= 0).sum()
    hidden = pad_axis(hidden.at[order].get(unique_indices=True), 0, rows)
    targets = pad_axis(targets[order] + 1, 0, rows) - 1
    leaves, tree = jax.tree.flatten(head)
    total = _total(
        tree, cap, hidden.reshape(-1, rows, hidden.shape[1]), leaves, targets.reshape(-1, rows)
    )
    return total / jnp.maximum(count, 1), count


def _chunk_loss(
    tree: Any, cap: float | None, x: Array, leaves: list[Array], targets: Array
) -> tuple[Array, Array]:
    """Returns the summed loss, and the logits' gradient."""
    logits = matmul(x, tree.unflatten(leaves), transpose=True, out_dtype=jnp.float32)
    logits = soft_capped(logits, cap)
    peak = logits.max(1, keepdims=True)
    weights = jnp.exp(logits - peak)
    totals, learned = weights.sum(1, keepdims=True), targets[:, None] >= 0
    losses = jnp.log(totals) + peak - jnp.take_along_axis(logits, targets[:, None], 1)
    hit = targets[:, None] == jnp.arange(logits.shape[1])[None]
    gradient = soft_cap_gradient(weights * (learned / totals) - hit, logits, cap)
    return jnp.where(learned, losses, 0).sum(), gradient


def _chunks_in_use(targets: Array) -> Array:
    return (targets[:, 0] >= 0).sum()


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _total(
    tree: Any, cap: float | None, hidden: Array, leaves: list[Array], targets: Array
) -> Array:
    def add(i: Array, total: Array) -> Array:
        return total + _chunk_loss(tree, cap, hidden[i], leaves, targets[i])[0]

    return lax.fori_loop(0, _chunks_in_use(targets), add, jnp.float32(0))


@functools.partial(_total.defjvp, symbolic_zeros=True)
def _total_jvp(tree: Any, cap: float | None, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Computes each chunk's gradient with its loss, so that its logits are computed only once."""
    (hidden, leaves, targets), (hidden_dot, leaf_dots, _) = primals, tangents
    dots = {
        i: dot
        for i, dot in enumerate(leaf_dots)
        if not isinstance(dot, SymbolicZero) and dot.dtype != jax.dtypes.float0
    }
    trainable = {i: leaves[i] for i in dots}

    def logits_of(x: Array, trainable: dict[int, Array], dtype: Any) -> Array:
        head = tree.unflatten(trainable.get(i, leaf) for i, leaf in enumerate(leaves))
        return matmul(x, head, transpose=True, out_dtype=dtype)

    def add(i: Array, sums: Any) -> Any:
        total, hidden_grad, head_grad = sums
        loss, logits_grad = _chunk_loss(tree, cap, hidden[i], leaves, targets[i])
        # Only the backward half of this runs, in the activations' type.
        _, vjp = jax.vjp(functools.partial(logits_of, dtype=hidden.dtype), hidden[i], trainable)
        x_grad, more = vjp(logits_grad.astype(hidden.dtype))
        return total + loss, hidden_grad.at[i].set(x_grad), jax.tree.map(jnp.add, head_grad, more)

    start = jnp.float32(0), jnp.zeros_like(hidden), jax.tree.map(jnp.zeros_like, trainable)
    total, hidden_grad, head_grad = lax.fori_loop(0, _chunks_in_use(targets), add, start)
    pairs = [(head_grad[i], dot) for i, dot in dots.items()]
    pairs += [] if isinstance(hidden_dot, SymbolicZero) else [(hidden_grad, hidden_dot)]
    change = sum(
        ((jnp.float32(grad) * jnp.float32(dot)).sum() for grad, dot in pairs), jnp.float32(0)
    )
    return total, change
