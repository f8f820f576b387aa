"""One layer of the decoder. Its weights carry Hugging Face's names."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxint4.core.sharding import by_sequence, placed_mesh
from jaxint4.models.cache import LayerCache
from jaxint4.models.config import BlockConfig, Norm
from jaxint4.models.sharded import attend, attend_cached, empty_cache
from jaxint4.ops.matmul import matmuls
from jaxint4.ops.product import Weight

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Linear:
    """`x @ kernel + bias`, with the kernel [in, out], quantized or not."""

    kernel: Weight
    bias: Array | None = None

    def __call__(self, x: Array) -> Array:
        return project(x, self)[0]


def project(x: Array, *layers: Linear) -> list[Array]:
    """Applies several layers to one input, in one launch where their formats allow."""
    products = matmuls(x, [layer.kernel for layer in layers])
    return [
        y if layer.bias is None else y + layer.bias.astype(y.dtype)
        for y, layer in zip(products, layers, strict=True)
    ]


def rms_norm(x: Array, weight: Array | None, norm: Norm) -> Array:
    """Normalizes the last axis. A norm that the family lacks has no weight, and does nothing."""
    if weight is None:
        return x
    wide = x.astype(jnp.float32)
    wide *= lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + norm.eps)
    return (wide * (weight.astype(jnp.float32) + norm.offset)).astype(x.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Block:
    """Attention, then a gated MLP, each added to the stream x: [batch, time, hidden].

    A call goes through `attention_input`, `attend`, `mlp_input` and `gate`, whose results are the
    inputs of the four sets of linear layers.
    """

    config: BlockConfig = dataclasses.field(metadata={"static": True})
    q_proj: Linear
    k_proj: Linear
    v_proj: Linear
    o_proj: Linear
    gate_proj: Linear
    up_proj: Linear
    down_proj: Linear
    input_layernorm: Array
    post_attention_layernorm: Array
    pre_feedforward_layernorm: Array | None = None
    post_feedforward_layernorm: Array | None = None
    q_norm: Array | None = None
    k_norm: Array | None = None

    @jax.jit
    def __call__(self, x: Array, positions: Array, segments: Array | None = None) -> Array:
        return self._finish(x, self.attend(self.attention_input(x), positions, segments))

    @functools.partial(jax.jit, donate_argnames="cache")
    def step(self, x: Array, positions: Array, cache: LayerCache) -> tuple[Array, LayerCache]:
        """Runs tokens that follow those in the cache, which is donated."""
        q, k, v = self._heads(self.attention_input(x))
        if cache.is_quantized and self.config.qk_norm:
            balance = self._key_balance().astype(q.dtype)
            q, k = q * balance, k / balance
        mixed, cache = attend_cached(q, k, v, positions, cache, self.config.attention)
        return self._finish(x, mixed), cache

    def empty_cache(self, batch: int, slots: int, dtype: DTypeLike) -> LayerCache:
        bias = self.k_proj.bias if self.config.has_plain_key_bias else None
        mesh = placed_mesh(self.input_layernorm)
        return empty_cache(self.config.attention, batch, slots, dtype, bias, mesh)

    def attention_input(self, x: Array) -> Array:
        return rms_norm(x, self.input_layernorm, self.config.norm)

    def attend(self, normed: Array, positions: Array, segments: Array | None = None) -> Array:
        return attend(*self._heads(normed), positions, segments, self.config.attention)

    def add_attention(self, x: Array, mixed: Array) -> Array:
        weight = self.post_attention_layernorm if self.config.output_norms else None
        return x + rms_norm(self.o_proj(mixed), weight, self.config.norm)

    def mlp_input(self, x: Array) -> Array:
        gemma = self.config.output_norms
        weight = self.pre_feedforward_layernorm if gemma else self.post_attention_layernorm
        return rms_norm(x, weight, self.config.norm)

    def gate(self, normed: Array) -> Array:
        gate, up = (y.astype(jnp.float32) for y in project(normed, self.gate_proj, self.up_proj))
        return (ACTIVATIONS[self.config.activation](gate) * up).astype(normed.dtype)

    def add_mlp(self, x: Array, gated: Array) -> Array:
        weight = self.post_feedforward_layernorm
        return x + rms_norm(self.down_proj(gated), weight, self.config.norm)

    def _heads(self, normed: Array) -> tuple[Array, Array, Array]:
        q, k, v = (
            y.reshape(*y.shape[:2], -1, self.config.attention.head_dim)
            for y in project(normed, self.q_proj, self.k_proj, self.v_proj)
        )
        norm = self.config.norm
        return rms_norm(q, self.q_norm, norm), rms_norm(k, self.k_norm, norm), v

    def _key_balance(self) -> Array:
        """Powers of two that move half of each outlier in the keys' norm over to the queries.

        The two channels that turn together get one factor, so scores stay as they were.
        """
        gains = (
            jnp.asarray(w, jnp.float32) + self.config.norm.offset
            for w in (self.q_norm, self.k_norm)
        )
        q, k = (jnp.log2(jnp.hypot(*jnp.split(gain, 2)) + 1e-6) for gain in gains)
        exponents = jnp.clip(jnp.round((k - q - (k - q).mean()) / 2), -5, 5).astype(jnp.int32)
        return jnp.tile(jnp.ldexp(jnp.float32(1), exponents), 2)

    def _finish(self, x: Array, mixed: Array) -> Array:
        x = by_sequence(self.add_attention(x, mixed))
        return by_sequence(self.add_mlp(x, self.gate(self.mlp_input(x))))
