"""The feed-forward stage: a gated MLP, such as SwiGLU."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxint4.models.layers import project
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
        both = project(x, weights["gate_proj"], weights["up_proj"])
        gate, up = (y.astype(jnp.float32) for y in both)
        return weights["down_proj"]((ACTIVATIONS[self.activation](gate) * up).astype(x.dtype)), None

    def sites(self) -> tuple[Site, ...]:
        widths = ("gate_proj", self.intermediate), ("up_proj", self.intermediate)
        return (
            Site(self.hidden, widths, self.input_norm, is_gated=True),
            Site(self.intermediate, (("down_proj", self.hidden),), "up_proj", joins_stream=True),
        )
