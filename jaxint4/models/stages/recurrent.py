"""Mixers whose state has a fixed size: LFM2's short convolution, and Qwen3.5's gated delta net."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxint4.core.arrays.sharding import place
from jaxint4.models.layers import Norm, project, project_narrow
from jaxint4.models.stage import Context, Shapes, Site, Stage, Stream, Weights
from jaxint4.ops.recurrent import convolve, delta_rule, runs_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShortConvolution(Stage):
    """A gated convolution over `length` tokens. Its state is the latest inputs."""

    length: int
    input_norm: str | None = "input_layernorm"
    is_recurrent = True

    def branch(
        self, weights: Weights, x: Stream, context: Context, state: Any
    ) -> tuple[Stream, Any]:
        before, after, inner = jnp.split(weights["in_proj"](x), 3, -1)
        mixed, history = _convolve(before * inner, weights, context, state)
        mixed += weights["conv_bias"][None, None] if self.biases else 0
        y = weights["o_proj"]((after * mixed).astype(x.dtype))
        return y, None if state is None else history

    def sites(self) -> tuple[Site, ...]:
        return (
            Site(self.hidden, (("in_proj", 3 * self.hidden),), self.input_norm),
            Site(self.hidden, (("o_proj", self.hidden),), joins_stream=True),
        )

    def parameters(self) -> Shapes:
        bias = {"conv_bias": (self.hidden,)} if self.biases else {}
        return {"conv": (self.hidden, 1, self.length), **bias}

    def init_state(
        self, weights: Weights, batch: int, slots: int, dtype: DTypeLike, mesh: Mesh | None
    ) -> Array:
        return _zeros((batch, self.length - 1, self.hidden), mesh)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeltaNet(Stage):
    """Linear attention. Its state is a convolution's latest inputs, and a matrix for each head."""

    length: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    input_norm: str | None = "input_layernorm"
    is_recurrent = True

    def branch(
        self, weights: Weights, x: Stream, context: Context, state: Any
    ) -> tuple[Stream, Any]:
        history, memory = state or (None, None)
        inner, gate = project(x, weights["in_proj_qkv"], weights["in_proj_z"])
        inner, history = _convolve(inner, weights, context, history)
        keys = self.key_heads * self.key_dim
        q, k, v = jnp.split(jax.nn.silu(inner), [keys, 2 * keys], -1)
        rate = jax.nn.sigmoid(project_narrow(x, weights["in_proj_b"]))
        steps = project_narrow(x, weights["in_proj_a"]) + weights["dt_bias"][None, None]
        speeds = jnp.exp(weights["A_log"].astype(jnp.float32))[None, None]
        mixed, memory = delta_rule(
            self._unit_heads(q) * self.key_dim**-0.5,
            self._unit_heads(k),
            v.reshape(*x.shape[:2], -1, self.value_dim),
            -speeds * jax.nn.softplus(steps),
            rate,
            memory,
            runs_of(context.segments),
            context.valid,
        )
        mixed = Norm(self.norm.eps)(mixed, weights["gated_norm"]).reshape(gate.shape)
        y = weights["o_proj"]((mixed * jax.nn.silu(gate.astype(jnp.float32))).astype(x.dtype))
        return y, state and (history, memory)

    def sites(self) -> tuple[Site, ...]:
        # The two narrow layers read the norm's output too, so no scale can be folded into it.
        values = self.value_heads * self.value_dim
        return (
            Site(self.hidden, (("in_proj_qkv", self._channels), ("in_proj_z", values))),
            Site(values, (("o_proj", self.hidden),), joins_stream=True),
        )

    def parameters(self) -> Shapes:
        return {
            "conv": (self._channels, 1, self.length),
            "gated_norm": (self.value_dim,),
            **dict.fromkeys(("in_proj_a", "in_proj_b"), (self.value_heads, self.hidden)),
            **dict.fromkeys(("A_log", "dt_bias"), (self.value_heads,)),
        }

    def init_state(
        self, weights: Weights, batch: int, slots: int, dtype: DTypeLike, mesh: Mesh | None
    ) -> tuple[Array, Array]:
        memory = batch, self.value_heads, self.key_dim, self.value_dim
        return _zeros((batch, self.length - 1, self._channels), mesh), _zeros(memory, mesh)

    @property
    def _channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    def _unit_heads(self, x: Array) -> Array:
        """Neighbouring value heads share a key head."""
        heads = x.reshape(*x.shape[:2], -1, self.key_dim)
        heads *= lax.rsqrt((heads * heads).sum(-1, keepdims=True) + 1e-6)
        return heads.repeat(self.value_heads // self.key_heads, 2)


def _convolve(x: Array, weights: Weights, context: Context, history: Array | None) -> Any:
    return convolve(x, weights["conv"][:, 0], history, runs_of(context.segments), context.valid)


def _zeros(shape: tuple[int, ...], mesh: Mesh | None) -> Array:
    """A state is float32 whatever the KV cache's type, since its errors would add up."""
    return place(jnp.zeros(shape, jnp.float32), mesh)
