"""Gemma 4's stages. What its layers pass to later ones travels in the stream's extra channels."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxint4.models.layers import project
from jaxint4.models.stage import Context, Shapes, Site, Stage, Stream, Weights
from jaxint4.models.stages.attention import SelfAttention
from jaxint4.models.stages.experts import Experts
from jaxint4.models.stages.mlp import gated


@dataclasses.dataclass(frozen=True, kw_only=True)
class SharingAttention(SelfAttention):
    """Attention with normalized values, whose keys and values may be another layer's.

    A layer that reads another's keys still has a cache of its own.

    Attributes:
        projections: Those it has: without `v_proj` the values are the keys, and with `q_proj`
            alone both come from the stream.
        shared_at: The channel of the stream where it reads keys and values, or else leaves them.
    """

    projections: tuple[str, ...]
    shared_at: int | None = None
    is_one_projection = False

    def __call__(
        self, weights: Weights, stream: Stream, context: Context, state: Any = None
    ) -> tuple[Stream, Any]:
        q, *own = project(self.normed(weights, stream), *(weights[x] for x in self.projections))
        start = self.shared_at or 0
        shared = (..., slice(start, start + 2 * self.widths[1]))
        if own:
            k = self.norm(self.by_heads(own[0]), weights["k_norm"])
            v = self.norm(self.by_heads(own[-1]), jnp.ones(self.attention.head_dim))
            if self.shared_at:
                stream = stream.at[shared].set(jnp.concatenate([k, v], 2).reshape(*q.shape[:2], -1))
        else:
            k, v = jnp.split(self.by_heads(stream[shared]), 2, 2)
        q = self.norm(self.by_heads(q), weights["q_norm"])
        mixed, state = self.mix(q, k, v, context, state)
        return self.join(weights, stream, weights["o_proj"](mixed)), state

    def sites(self) -> tuple[Site, ...]:
        first, last = super().sites()
        outputs = tuple(pair for pair in first.outputs if pair[0] in self.projections)
        return dataclasses.replace(first, outputs=outputs), dataclasses.replace(last, source=None)

    def inner_norms(self) -> dict[str, int]:
        names = ("q_norm", "k_norm") if "k_proj" in self.projections else ("q_norm",)
        return dict.fromkeys(names, self.attention.head_dim)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExpertsBesideMLP(Experts):
    """The shared MLP, the router and the experts each normalize the stream in their own way."""

    input_norm: str | None = None

    def branch(
        self, weights: Weights, x: Stream, context: Context, state: None
    ) -> tuple[Stream, None]:
        assert self.shared
        dense, _ = self.shared.branch(weights, self.shared.normed(weights, x), context, None)
        tokens = x.reshape(-1, self.hidden)
        gain = weights["router_scale"].astype(jnp.float32) * self.hidden**-0.5
        chosen, shares = self.router(weights, self.norm(tokens, gain))
        tokens = self.norm(tokens, weights["pre_feedforward_layernorm_2"])
        mixed = self.mix(weights, tokens, chosen, shares * weights["expert_scales"][chosen])
        mixed = self.norm(mixed, weights["post_feedforward_layernorm_2"]).reshape(x.shape)
        return self.norm(dense, weights["post_feedforward_layernorm_1"]) + mixed, None

    def inner_norms(self) -> dict[str, int]:
        names = "pre_feedforward_layernorm", "pre_feedforward_layernorm_2"
        names_after = "post_feedforward_layernorm_1", "post_feedforward_layernorm_2"
        return dict.fromkeys(names + names_after, self.hidden)

    def parameters(self) -> Shapes:
        scales = {"router_scale": (self.hidden,), "expert_scales": (self.count,)}
        return super().parameters() | scales


@dataclasses.dataclass(frozen=True, kw_only=True)
class PerLayerInput(Stage):
    """Gates this layer's own embedding of each token into the stream.

    The embeddings of all layers fill the stream from channel `start`. Each layer takes the first
    `width` and rotates the rest forward, so that the layers can share their compiled code.
    """

    start: int
    width: int
    activation: str
    is_one_projection = False

    def __call__(
        self, weights: Weights, stream: Stream, context: Context, state: Any = None
    ) -> tuple[Stream, None]:
        front, own, later = jnp.split(stream, [self.start, self.start + self.width], -1)
        gate: Array = weights["per_layer_input_gate"](stream[..., : self.hidden])
        y = weights["per_layer_projection"](gated(self.activation, gate, own))
        return self.join(weights, jnp.concatenate([front, later, own], -1), y), None

    def sites(self) -> tuple[Site, ...]:
        return (
            Site(self.hidden, (("per_layer_input_gate", self.width),), is_gated=True),
            Site(self.width, (("per_layer_projection", self.hidden),), joins_stream=True),
        )
