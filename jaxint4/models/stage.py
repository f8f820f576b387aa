"""A stage: one branch of the residual stream, such as attention or an MLP.

A stage holds only settings, and describes its weights. Calibration, merging and diagnosis go by
that description, so they know no layer's name.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxint4.core.arrays.sharding import by_sequence
from jaxint4.models.layers import Norm

# By name: a `Linear`, or a norm's weight.
Weights = Mapping[str, Any]
Stream = Float[Array, "batch time hidden"]


class Context(NamedTuple):
    """Where the tokens stand. A token sees only earlier ones of its own segment."""

    positions: Int[Array, "batch time"]
    segments: Int[Array, "batch time"] | None = None


@dataclasses.dataclass(frozen=True)
class Site:
    """Linear layers that share an input.

    Attributes:
        outputs: By name, each layer's width.
        source: The norm or linear layer whose weights can absorb a scale on the input, if any.
        repeats: The input holds this many copies of each `copy_width` channels of the source's
            output, as when several query heads read the same values.
        joins_stream: The output is the stage's result.
        is_gated: A gate follows, which leaves the outputs' gradients almost uncorrelated.
    """

    inputs: int
    outputs: tuple[tuple[str, int], ...]
    source: str | None = None
    repeats: int = 1
    copy_width: int = 1
    joins_stream: bool = False
    is_gated: bool = False

    @property
    def layers(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.outputs)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stage:
    """Computes `x + multiplier * output_norm(branch(input_norm(x)))`.

    A subclass defines `branch` and `sites`. One that mixes tokens, such as attention, also defines
    its state for generation.

    Attributes:
        input_norm, output_norm: The names of those norms' weights, if the stage has them.
        biases: The linear layers that have one.
    """

    hidden: int
    norm: Norm = dataclasses.field(default_factory=Norm)
    input_norm: str | None = None
    output_norm: str | None = None
    multiplier: float = 1.0
    biases: tuple[str, ...] = ()

    def __call__(
        self, weights: Weights, x: Stream, context: Context, state: Any = None
    ) -> tuple[Stream, Any]:
        normed = self.norm(x, weights[self.input_norm]) if self.input_norm else x
        y, state = self.branch(weights, normed, context, state)
        return self.join(weights, x, y), state

    def join(self, weights: Weights, x: Stream, y: Stream) -> Stream:
        """Adds the branch's result to the residual stream."""
        y = self.norm(y, weights[self.output_norm]) if self.output_norm else y
        return by_sequence(x + y * self.multiplier)

    def branch(
        self, weights: Weights, x: Stream, context: Context, state: Any
    ) -> tuple[Stream, Any]:
        raise NotImplementedError

    def sites(self) -> tuple[Site, ...]:
        """All the linear layers, in the order that they run."""
        raise NotImplementedError

    def inner_norms(self) -> dict[str, int]:
        """The width of each norm inside the branch."""
        return {}

    def init_state(
        self, weights: Weights, batch: int, slots: int, dtype: DTypeLike, mesh: Mesh | None
    ) -> Any:
        """Returns an empty state for `slots` tokens: a pytree of arrays [batch, ...], or None."""
        return None

    def can_rewind(self, written: int, kept: int) -> bool:
        """Whether a state that has seen `written` tokens can continue after the first `kept`."""
        return True
