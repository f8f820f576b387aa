"""The attention stage: grouped-query attention with rotary positions."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxint4.models.layers import project
from jaxint4.models.stage import Context, Shapes, Site, Stage, Stream, Weights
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
        qk_norm: Normalize queries and keys: each head, or if `norms_span_heads`, all together.
        is_fused: One layer, `qkv_proj`, makes queries, keys and values.
        is_gated: After its query, each head has a gate for its result.
        query_growth: (beta, period): queries grow by `beta * log(1 + position // period)`.
    """

    attention: Attention
    input_norm: str | None = "input_layernorm"
    qk_norm: bool = False
    norms_span_heads: bool = False
    is_fused: bool = False
    is_gated: bool = False
    query_growth: tuple[float, int] | None = None

    def branch(
        self, weights: Weights, x: Stream, context: Context, state: LayerCache | None
    ) -> tuple[Stream, LayerCache | None]:
        parts = project(x, *(weights[name] for name in self.sites()[0].layers))
        if self.is_fused:
            queries, keys = self.widths
            parts = jnp.split(parts[0], [queries, queries + keys], -1)
        q, k, v = map(self.by_heads, parts)
        q, gate = (q[:, :, ::2], q[:, :, 1::2]) if self.is_gated else (q, None)
        if self.qk_norm:
            q, k = self._normed(q, weights["q_norm"]), self._normed(k, weights["k_norm"])
        if self.query_growth:
            beta, period = self.query_growth
            growth = 1 + beta * jnp.log1p(context.positions // period)
            q = (q * growth[..., None, None]).astype(q.dtype)
        if self._balances_keys and state is not None and state.is_quantized:
            balance = self._key_balance(weights).astype(q.dtype)
            q, k = q * balance, k / balance
        mixed, state = self.mix(q, k, v, context, state, weights.get("sinks"))
        mixed = mixed if gate is None else mixed * jax.nn.sigmoid(gate).reshape(mixed.shape)
        return weights["o_proj"](mixed), state

    def mix(
        self,
        q: Array,
        k: Array,
        v: Array,
        context: Context,
        state: LayerCache | None,
        sinks: Array | None = None,
    ) -> tuple[Array, LayerCache | None]:
        config = self.attention
        q, k = config.rope.paired(q, power=2), config.rope.paired(k)
        if state is None:
            return attend(q, k, v, context.positions, context.segments, config, sinks), None
        return attend_cached(q, k, v, context.positions, state, config, sinks)

    def by_heads(self, x: Array) -> Array:
        return x.reshape(*x.shape[:2], -1, self.attention.head_dim)

    @property
    def widths(self) -> tuple[int, int]:
        """Of all the queries together, and of all the keys."""
        config = self.attention
        return config.heads * config.head_dim, config.kv_heads * config.head_dim

    def sites(self) -> tuple[Site, ...]:
        (queries, keys), output = self.widths, (("o_proj", self.hidden),)
        if self.is_fused:
            first = Site(self.hidden, (("qkv_proj", queries + 2 * keys),), self.input_norm)
            return first, Site(queries, output, joins_stream=True)
        widths = tuple(zip(QKV, (queries * (1 + self.is_gated), keys, keys), strict=True))
        copies = queries // keys, self.attention.head_dim
        last = Site(queries, output, "v_proj", *copies, joins_stream=True)
        return Site(self.hidden, widths, self.input_norm), last

    def inner_norms(self) -> dict[str, int]:
        widths = self.widths if self.norms_span_heads else [self.attention.head_dim] * 2
        return dict(zip(NORMS, widths, strict=True)) if self.qk_norm else {}

    def parameters(self) -> Shapes:
        sinks = {"sinks": (self.attention.heads,)} if self.attention.has_sinks else {}
        return super().parameters() | sinks

    def at_length(self, length: int) -> Self:
        attention = dataclasses.replace(self.attention, rope=self.attention.rope.at_length(length))
        return dataclasses.replace(self, attention=attention)

    def init_state(
        self, weights: Weights, batch: int, slots: int, dtype: DTypeLike, mesh: Mesh | None
    ) -> LayerCache:
        key_bias = None
        if "k_proj" in self.biases and not self.qk_norm:
            key_bias = self.attention.rope.paired(self.by_heads(weights["k_proj"].bias[None, None]))
        return empty_cache(self.attention, batch, slots, dtype, key_bias, mesh)

    def can_rewind(self, written: int, kept: int) -> bool:
        return can_rewind(self.attention, written, kept)

    def _normed(self, heads: Array, weight: Array) -> Array:
        return self.norm(heads.reshape(*heads.shape[:2], -1, len(weight)), weight).reshape(
            heads.shape
        )

    @property
    def _balances_keys(self) -> bool:
        return self.qk_norm and not self.norms_span_heads

    def _key_balance(self, weights: Weights) -> Array:
        """Powers of two that move half of each outlier in the keys' norm over to the queries.

        The two channels that RoPE rotates together get one factor, so scores stay as they were.
        """
        rope, channels = self.attention.rope, jnp.arange(self.attention.head_dim)
        gains = (rope.paired(self.norm.gain(weights[name])) for name in NORMS)
        q, k = (jnp.log2(jnp.hypot(*jnp.split(gain, 2)) + 1e-6) for gain in gains)
        exponents = jnp.clip(jnp.round((k - q - (k - q).mean()) / 2), -5, 5).astype(jnp.int32)
        factors = jnp.tile(jnp.ldexp(jnp.float32(1), exponents), 2)
        return factors[jnp.argsort(rope.paired(channels))]
