"""Running a model one block at a time, forwards and backwards, in bfloat16."""

import dataclasses
import functools
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxint4.core.sharding import replicated
from jaxint4.models.block import Block, Linear
from jaxint4.models.decoder import Model
from jaxint4.ops.matmul import matmul
from jaxint4.ops.product import Weight

# The linear layers that share each input, in the order that a block reaches them.
SITES = (("q_proj", "k_proj", "v_proj"), ("o_proj",), ("gate_proj", "up_proj"), ("down_proj",))
LINEARS = tuple(name for site in SITES for name in site)
_LOGITS_AT_ONCE = 1 << 23


class Gradients(NamedTuple):
    """What the backward pass finds in a block.

    Attributes:
        inputs: [tokens, in] for each linear layer.
        outputs: The gradient [tokens, out] at each linear layer's output.
        norms: The gradient of each norm's weight.
    """

    inputs: dict[str, Array]
    outputs: dict[str, Array]
    norms: dict[str, Array]


def kernel_path(index: int, name: str) -> str:
    return f"layers/{index}/{name}/kernel"


def paths_in(index: int, paths: Container[str]) -> dict[str, str]:
    """Returns the block's kernel paths that are among `paths`, by the layer's name."""
    return {name: path for name in LINEARS if (path := kernel_path(index, name)) in paths}


def with_kernels(block: Block, kernels: dict[str, Any]) -> Block:
    layers: dict[str, Any] = {
        name: Linear(kernel, getattr(block, name).bias) for name, kernel in kernels.items()
    }
    return dataclasses.replace(block, **layers)


def as_matrix(weight: Weight) -> Array:
    """Returns any kind of weight as float32[in, out]."""
    weight = replicated(weight)  # on a mesh, it travels while still packed
    dequantize = getattr(weight, "dequantize", None)
    return dequantize(jnp.float32) if dequantize else jnp.asarray(weight, jnp.float32)


def layout_of(x: Array) -> tuple[Array, Array]:
    """Positions and segments. Naming the one segment selects the fused attention kernel."""
    return jnp.broadcast_to(jnp.arange(x.shape[1]), x.shape[:2]), jnp.zeros(x.shape[:2], jnp.int32)


def token_weights(before: Array, after: Array) -> Array:
    """The next norm divides by a token's size, so the few huge tokens count for less."""
    size = jnp.maximum(*(jnp.linalg.norm(x.astype(jnp.float32), axis=-1) for x in (before, after)))
    typical = jnp.median(size)
    return jnp.where(size > typical, typical / size, 1)


def embed(model: Model, tokens: Any, dtype: DTypeLike = jnp.bfloat16) -> Array:
    return dataclasses.replace(model, dtype=np.dtype(dtype)).embed(jnp.asarray(tokens))


@jax.jit
def forward(block: Block, x: Array) -> Array:
    return block(x, *layout_of(x))


def trace(block: Block, x: Array) -> tuple[Array, dict[str, Array]]:
    """Returns the block's output, and the input [tokens, in] of each linear layer."""
    normed = block.attention_input(x)
    mixed = block.attend(normed, *layout_of(x))
    x = block.add_attention(x, mixed)
    renormed = block.mlp_input(x)
    gated = block.gate(renormed)
    seen = zip(SITES, (normed, mixed, renormed, gated), strict=True)
    return block.add_mlp(x, gated), {name: rows(value) for site, value in seen for name in site}


def final_states(model: Model, tokens: np.ndarray, dtype: DTypeLike = jnp.bfloat16) -> list[Array]:
    """Returns the stream [1, time, hidden] that each window leaves the last block with."""
    streams = [embed(model, window[None], dtype) for window in tokens]
    for block in model.layers:
        streams = jax.block_until_ready([forward(block, x) for x in streams])
    return streams


def rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def outer_sum(left: Array, right: Array) -> Array:
    """Returns `left.T @ right` in float32."""
    # XLA's CPU product keeps to bfloat16, at twice the speed, only if nothing is transposed.
    left = lax.optimization_barrier(lax.optimization_barrier(left).swapaxes(-1, -2))
    return jnp.matmul(left, right, preferred_element_type=jnp.float32)


def backpropagate(
    model: Model,
    tokens: Any,
    pull: Callable[[Array], Array],
    reduce: Callable[..., Any],
    *extra: Any,
) -> Iterator[tuple[int, Any]]:
    """Yields each block's index and `reduce(block, gradients, *extra)`, last block first.

    Args:
        pull: Given the stream that leaves the last block, returns the loss's gradient in it.
        reduce: Runs under `jit`, so that what it does not return is never held.
    """
    streams = [embed(model, tokens)]
    for block in model.layers:
        streams.append(forward(block, streams[-1]))
    gradient = pull(streams.pop())
    for index in reversed(range(len(model.layers))):
        gradient, result = _backward(model.layers[index], streams.pop(), gradient, reduce, *extra)
        yield index, result


@functools.partial(jax.jit, static_argnames="reduce")
def _backward(
    block: Block, x: Array, gradient: Array, reduce: Callable[..., Any], *extra: Any
) -> tuple[Array, Any]:
    def run(x: Array, taps: dict[str, Array], norms: dict[str, Any]) -> tuple[Array, Any]:
        layers: dict[str, Any] = {
            name: Linear(getattr(block, name).kernel, tap) for name, tap in taps.items()
        }
        return trace(dataclasses.replace(block, **layers, **norms), x)

    def tap(layer: Linear) -> Array:
        """A bias for each token, whose gradient is that of the layer's output."""
        zeros = jnp.zeros((*x.shape[:2], layer.kernel.shape[1]), x.dtype)
        return zeros if layer.bias is None else zeros + layer.bias.astype(x.dtype)

    taps = {name: tap(getattr(block, name)) for name in LINEARS}
    norms = {name: getattr(block, name).astype(jnp.float32) for name in block.config.norm_widths()}
    _, pull, inputs = jax.vjp(run, x, taps, norms, has_aux=True)
    gradient, outputs, norms = pull(gradient)
    return gradient, reduce(block, Gradients(inputs, jax.tree.map(rows, outputs), norms), *extra)


def head_of(model: Model) -> Model:
    """The model without its blocks, which is all that turning a stream into logits needs."""
    return dataclasses.replace(model, layers=())


def logits(head: Model, stream: Array) -> Array:
    return matmul(head.final_norm(stream), head.head, transpose=True, out_dtype=jnp.float32)


def pull_logits(head: Model, stream: Array, gradient: Array) -> tuple[Array, Array]:
    """Carries a gradient in the logits back to the stream and to the final norm."""
    _, pull = jax.vjp(
        lambda x, norm: dataclasses.replace(head, norm=norm).final_norm(x),
        stream,
        head.norm.astype(jnp.float32),
    )
    return pull(matmul(gradient.astype(stream.dtype), head.head))


def over_rows(fn: Callable[..., Any], vocab: int, *arrays: Array) -> Any:
    """Maps `fn` over slices of the arrays' rows, so that few logits are held at once."""
    count = len(arrays[0])
    size = max(n for n in range(1, max(128, _LOGITS_AT_ONCE // vocab) + 1) if count % n == 0)
    return lax.map(lambda part: fn(*part), [a.reshape(-1, size, *a.shape[1:]) for a in arrays])
