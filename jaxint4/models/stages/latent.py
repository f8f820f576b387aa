"""DeepSeek's multi-head latent attention (MLA). The cache holds whole keys and values."""

import dataclasses

import jax.numpy as jnp

from jaxint4.models.layers import Norm, project
from jaxint4.models.stage import Context, Site, Stream, Weights
from jaxint4.models.stages.attention import SelfAttention
from jaxint4.ops.attention.cache import LayerCache

_LATENT_NORM = Norm(1e-6)  # whatever the config says


@dataclasses.dataclass(frozen=True, kw_only=True)
class LatentAttention(SelfAttention):
    """Keys and values come through a narrow layer, and all heads share the channels that rotate.

    Attributes:
        query_rank: The width of the queries' own narrow layer, if they have one.
    """

    query_rank: int | None
    kv_rank: int
    rope_dim: int
    value_dim: int

    def branch(
        self, weights: Weights, x: Stream, context: Context, state: LayerCache | None
    ) -> tuple[Stream, LayerCache | None]:
        heads, dim = self.attention.heads, self.attention.head_dim
        q, latent = project(x, *(weights[name] for name in self.sites()[0].layers))
        if self.query_rank:
            q = weights["q_b_proj"](_LATENT_NORM(q, weights["q_a_layernorm"]))
        latent, turning = jnp.split(latent, [self.kv_rank], -1)
        both = weights["kv_b_proj"](_LATENT_NORM(latent, weights["kv_a_layernorm"]))
        still, v = jnp.split(both.reshape(*x.shape[:2], heads, -1), [dim - self.rope_dim], -1)
        # `Rope` rotates a head's first channels, and the kernels take values as wide as keys.
        q = jnp.roll(self.by_heads(q), self.rope_dim, -1)
        k = jnp.concatenate([turning[:, :, None].repeat(heads, 2), still], -1)
        v = jnp.pad(v, [(0, 0)] * 3 + [(0, dim - self.value_dim)])
        mixed, state = self.mix(q, k, v, context, state)
        mixed = self.by_heads(mixed)[..., : self.value_dim]
        return weights["o_proj"](mixed.reshape(*x.shape[:2], -1)), state

    def sites(self) -> tuple[Site, ...]:
        heads, queries, rank = self.attention.heads, self.widths[0], self.query_rank
        first = ("q_a_proj", rank) if rank else ("q_proj", queries)
        both = queries + heads * (self.value_dim - self.rope_dim)
        latent = "kv_a_proj_with_mqa", self.kv_rank + self.rope_dim
        return (
            Site(self.hidden, (first, latent), self.input_norm),
            *([Site(rank, (("q_b_proj", queries),), "q_a_layernorm")] if rank else []),
            Site(self.kv_rank, (("kv_b_proj", both),), "kv_a_layernorm"),
            Site(heads * self.value_dim, (("o_proj", self.hidden),), joins_stream=True),
        )

    def inner_norms(self) -> dict[str, int]:
        queries = {"q_a_layernorm": self.query_rank} if self.query_rank else {}
        return queries | {"kv_a_layernorm": self.kv_rank}
