"""The feed-forward stage: a gated MLP, such as SwiGLU."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxint4.models.layers import project, recomputed
from jaxint4.models.stage import Context, Site, Stage, Stream, Weights

LINEARS = ("gate_proj", "up_proj", "down_proj")
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class GatedMLP(Stage):
    """`down(activation(gate(x)) * up(x))`.

    Attributes:
        layers: The names of those three. With two names, the first layer is gate and up together.
    """

    intermediate: int
    activation: str = "silu"
    input_norm: str | None = "post_attention_layernorm"
    layers: tuple[str, ...] = LINEARS

    def branch(
        self, weights: Weights, x: Stream, context: Context, state: None
    ) -> tuple[Stream, None]:
        return weights[self.layers[-1]](self.activations(weights, x)), None

    def activations(self, weights: Weights, x: Stream) -> Array:
        parts = project(x, *(weights[name] for name in self.layers[:-1]))
        return gated(self.activation, *(parts if parts[1:] else jnp.split(parts[0], 2, -1)))

    def sites(self) -> tuple[Site, ...]:
        *firsts, down = self.layers
        widths = tuple((name, 2 * self.intermediate // len(firsts)) for name in firsts)
        source = firsts[1] if firsts[1:] else None
        return (
            Site(self.hidden, widths, self.input_norm, is_gated=True),
            Site(self.intermediate, ((down, self.hidden),), source, joins_stream=True),
        )


@functools.partial(recomputed, static_argnums=0)
def gated(activation: str, gate: Array, up: Array) -> Array:
    wide = ACTIVATIONS[activation](gate.astype(jnp.float32)) * up.astype(jnp.float32)
    return wide.astype(gate.dtype)
