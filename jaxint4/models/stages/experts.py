"""A mixture of experts: a router sends each token to a few of many gated MLPs."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxint4.core.trees.quantizing import EXPERTS
from jaxint4.models.layers import Routed, project_narrow, recomputed
from jaxint4.models.stage import Context, Shapes, Site, Stage, Stream, Weights
from jaxint4.models.stages.mlp import ACTIVATIONS, GatedMLP

GATE_UP, DOWN = EXPERTS
ROUTER = "router"
SHARED_LINEARS = ("shared_gate_proj", "shared_up_proj", "shared_down_proj")


@dataclasses.dataclass(frozen=True)
class Router:
    """Chooses `active` experts by a softmax of their logits.

    Attributes:
        normalize: Make the chosen experts' weights add up to 1.
        groups: (all, kept). With these, scores are sigmoids. The choice then adds a bias to them,
            and is made within the groups whose two best scores have the highest sum.
        scale: What the weights are multiplied by in the end.
        has_bias: The logits have one.
    """

    active: int
    normalize: bool = True
    groups: tuple[int, int] | None = None
    scale: float = 1.0
    has_bias: bool = False

    def __call__(self, weights: Weights, x: Array) -> tuple[Array, Array]:
        """Returns each token's experts and their float32 weights, both [tokens, active]."""
        logits = project_narrow(x, weights[ROUTER])
        logits += weights["router_bias"][None] if self.has_bias else 0
        scores = jax.nn.sigmoid(logits) if self.groups else jax.nn.softmax(logits)
        ranking = (
            self._within_groups(scores + weights["choice_bias"][None]) if self.groups else logits
        )
        chosen = lax.top_k(ranking, self.active)[1]
        shares = jnp.take_along_axis(scores, chosen, 1)
        if self.normalize:
            shares /= shares.sum(1, keepdims=True) + 1e-20
        return chosen, shares * self.scale

    def _within_groups(self, scores: Array) -> Array:
        count, kept = self.groups or (1, 1)
        if count == kept:
            return scores
        by_group = scores.reshape(len(scores), count, -1)
        best = lax.top_k(lax.top_k(by_group, 2)[0].sum(-1), kept)[1]
        is_kept = (best[..., None] == jnp.arange(count)[None, None]).any(1)
        return jnp.where(is_kept[..., None], by_group, -jnp.inf).reshape(scores.shape)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experts(Stage):
    """The experts are two stacks: gate and up side by side, and down.

    Attributes:
        clamped: gpt-oss's (alpha, limit). Gate and up then alternate, and both are clamped.
        shared: An expert that every token goes through.
        shared_is_gated: Its result is scaled by a sigmoid of one more output.
    """

    count: int
    intermediate: int
    router: Router
    activation: str = "silu"
    clamped: tuple[float, float] | None = None
    shared: GatedMLP | None = None
    shared_is_gated: bool = False
    input_norm: str | None = "post_attention_layernorm"
    is_one_projection = False

    def branch(
        self, weights: Weights, x: Stream, context: Context, state: None
    ) -> tuple[Stream, None]:
        tokens = x.reshape(-1, self.hidden)
        y = self.mix(weights, tokens, *self.router(weights, tokens)).reshape(x.shape)
        if not self.shared:
            return y, None
        inner = self.shared.activations(weights, x)
        if self.shared_is_gated:
            gate = jax.nn.sigmoid(project_narrow(x, weights["shared_expert_gate"]))
            inner = (inner * gate).astype(x.dtype)
        return y + weights[self.shared.layers[-1]](inner), None

    def mix(self, weights: Weights, x: Array, chosen: Array, shares: Array) -> Array:
        """Returns the weighted sum of each token's experts, for x[tokens, hidden]."""
        experts, order = lax.sort_key_val(chosen.ravel(), jnp.arange(chosen.size))
        sizes = (experts[:, None] == jnp.arange(self.count)[None]).sum(0)
        tokens, shares = order // chosen.shape[1], _permuted(shares.ravel(), order)
        routed = Routed(x[tokens], sizes, experts, tokens, shares)
        both = weights[GATE_UP].by_expert(routed)
        # The share goes on the narrow side, where calibration then sees how much each row counts.
        inner = recomputed(self.activations)(both, shares[:, None])
        y = weights[DOWN].by_expert(routed._replace(rows=inner), bias_scale=shares[:, None])
        by_token = _permuted(y, jnp.argsort(order)).reshape(*chosen.shape, -1)
        return by_token.sum(1, dtype=jnp.float32).astype(x.dtype)

    def activations(self, both: Array, shares: Array) -> Array:
        """From the outputs of gate and up [rows, 2 * intermediate], the inputs of down."""
        wide = both.astype(jnp.float32)
        if not self.clamped:
            gate, up = jnp.split(wide, 2, -1)
            return (ACTIVATIONS[self.activation](gate) * up * shares).astype(both.dtype)
        alpha, limit = self.clamped
        gate, up = wide[:, ::2].clip(max=limit), wide[:, 1::2].clip(-limit, limit)
        return (gate * jax.nn.sigmoid(alpha * gate) * (up + 1) * shares).astype(both.dtype)

    def sites(self) -> tuple[Site, ...]:
        # The router reads the norm's output too, so no scale can be folded into that norm.
        first, second = ((GATE_UP, 2 * self.intermediate),), ((DOWN, self.hidden),)
        stack: Any = {"experts": self.count, "active": self.router.active}
        own = (
            Site(self.hidden, first, is_gated=True, **stack),
            Site(self.intermediate, second, joins_stream=not self.shared, **stack),
        )
        return own + (self.shared.sites() if self.shared else ())

    def parameters(self) -> Shapes:
        shapes: Shapes = {ROUTER: (self.count, self.hidden)}
        shapes |= {"router_bias": (self.count,)} if self.router.has_bias else {}
        shapes |= {"choice_bias": (self.count,)} if self.router.groups else {}
        shapes |= {"shared_expert_gate": (1, self.hidden)} if self.shared_is_gated else {}
        return super().parameters() | shapes


def _permuted(rows: Array, order: Array) -> Array:
    return rows.at[order].get(mode="promise_in_bounds", unique_indices=True)
