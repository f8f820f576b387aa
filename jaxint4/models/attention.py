"""The attention stage: grouped-query attention with rotary positions."""

import dataclasses

import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxint4.models.layers import project
from jaxint4.models.stage import Context, Site, Stage, Stream, Weights
from jaxint4.ops.attention.api import attend, attend_cached, empty_cache
from jaxint4.ops.attention.cache import LayerCache, can_rewind
from jaxint4.ops.attention.config import Attention

QKV = ("q_proj", "k_proj", "v_proj")
LINEARS = (*QKV, "o_proj")
NORMS = ("q_norm", "k_norm")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SelfAttention(Stage):
    """Its state is a KV cache.

    Attributes:
        qk_norm: Normalize each head's queries and keys.
    """

    attention: Attention
    input_norm: str | None = "input_layernorm"
    qk_norm: bool = False

    def branch(
        self, weights: Weights, x: Stream, context: Context, state: LayerCache | None
    ) -> tuple[Stream, LayerCache | None]:
        q, k, v = (
            y.reshape(*y.shape[:2], -1, self.attention.head_dim)
            for y in project(x, *(weights[name] for name in QKV))
        )
        if self.qk_norm:
            q, k = self.norm(q, weights["q_norm"]), self.norm(k, weights["k_norm"])
        if state is None:
            return weights["o_proj"](attend(q, k, v, *context, self.attention)), None
        if state.is_quantized and self.qk_norm:
            balance = self._key_balance(weights).astype(q.dtype)
            q, k = q * balance, k / balance
        mixed, state = attend_cached(q, k, v, context.positions, state, self.attention)
        return weights["o_proj"](mixed), state

    def sites(self) -> tuple[Site, ...]:
        config = self.attention
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        widths = tuple(zip(QKV, (queries, keys, keys), strict=True))
        output = (("o_proj", self.hidden),)
        return (
            Site(self.hidden, widths, self.input_norm),
            Site(queries, output, "v_proj", queries // keys, config.head_dim, joins_stream=True),
        )

    def inner_norms(self) -> dict[str, int]:
        return dict.fromkeys(NORMS if self.qk_norm else (), self.attention.head_dim)

    def init_state(
        self, weights: Weights, batch: int, slots: int, dtype: DTypeLike, mesh: Mesh | None
    ) -> LayerCache:
        key_bias = None if self.qk_norm else weights["k_proj"].bias
        return empty_cache(self.attention, batch, slots, dtype, key_bias, mesh)

    def can_rewind(self, written: int, kept: int) -> bool:
        return can_rewind(self.attention, written, kept)

    def _key_balance(self, weights: Weights) -> Array:
        """Powers of two that move half of each outlier in the keys' norm over to the queries.

        The two channels that RoPE rotates together get one factor, so scores stay as they were.
        """
        gains = (self.norm.gain(weights[name]) for name in NORMS)
        q, k = (jnp.log2(jnp.hypot(*jnp.split(gain, 2)) + 1e-6) for gain in gains)
        exponents = jnp.clip(jnp.round((k - q - (k - q).mean()) / 2), -5, 5).astype(jnp.int32)
        return jnp.tile(jnp.ldexp(jnp.float32(1), exponents), 2)
