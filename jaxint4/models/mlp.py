"""The feed-forward stage: a gated MLP, such as SwiGLU."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxint4.models.layers import project, recomputed
from jaxint4.models.stage import Context, Site, Stage, Stream, Weights

LINEARS = ("gate_proj", "up_proj", "down_proj")
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class GatedMLP(Stage):
    intermediate: int
    activation: str = "silu"
    input_norm: str | None = "post_attention_layernorm"

    def branch(
        self, weights: Weights, x: Stream, context: Context, state: None
    ) -> tuple[Stream, None]:
        gate, up = project(x, weights["gate_proj"], weights["up_proj"])
        return weights["down_proj"](recomputed(self._gated)(gate, up)), None

    def _gated(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        wide = ACTIVATIONS[self.activation](gate.astype(jnp.float32)) * up.astype(jnp.float32)
        return wide.astype(gate.dtype)

    def sites(self) -> tuple[Site, ...]:
        widths = ("gate_proj", self.intermediate), ("up_proj", self.intermediate)
        return (
            Site(self.hidden, widths, self.input_norm, is_gated=True),
            Site(self.intermediate, (("down_proj", self.hidden),), "up_proj", joins_stream=True),
        )
