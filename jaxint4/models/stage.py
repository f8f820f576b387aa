"""A stage: one branch of the residual stream, such as attention or an MLP.

A stage holds only settings, and describes its weights. Calibration, merging and diagnosis go by
that description, so they know no layer's name.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxint4.core.arrays.sharding import by_sequence
from jaxint4.models.layers import Norm

# By name: a `Linear`, a norm's weight, or another float parameter.
Weights = Mapping[str, Any]
Shapes = dict[str, tuple[int, ...]]
# The residual stream. Any channels after the hidden size carry values from layer to layer.
Stream = Float[Array, "batch time hidden"]


class Context(NamedTuple):
    """Where the tokens stand. A token sees only earlier ones of its own segment.

    Attributes:
        valid: False for the padding at the end of a row, which must not change a state.
    """

    positions: Int[Array, "batch time"]
    segments: Int[Array, "batch time"] | None = None
    valid: Bool[Array, "batch time"] | None = None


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
        experts: If not 0, each layer is a stack of this many matrices, and its input is `Routed`.
        active: The matrices of each layer that one token goes through.
    """

    inputs: int
    outputs: tuple[tuple[str, int], ...]
    source: str | None = None
    repeats: int = 1
    copy_width: int = 1
    joins_stream: bool = False
    is_gated: bool = False
    experts: int = 0
    active: int = 1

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
        scalar: The name of a number that multiplies the whole sum, if there is one.
        is_one_projection: Its last linear layer's output is all that it adds to the stream.
        is_recurrent: Its state cannot go back to an earlier token.
    """

    hidden: int
    norm: Norm = dataclasses.field(default_factory=Norm)
    input_norm: str | None = None
    output_norm: str | None = None
    multiplier: float = 1.0
    biases: tuple[str, ...] = ()
    scalar: str | None = None
    is_one_projection: ClassVar[bool] = True
    is_recurrent: ClassVar[bool] = False

    def __call__(
        self, weights: Weights, x: Stream, context: Context, state: Any = None
    ) -> tuple[Stream, Any]:
        y, state = self.branch(weights, self.normed(weights, x), context, state)
        return self.join(weights, x, y), state

    def normed(self, weights: Weights, x: Stream) -> Stream:
        x = x[..., : self.hidden]
        return self.norm(x, weights[self.input_norm]) if self.input_norm else x

    def join(self, weights: Weights, x: Stream, y: Stream) -> Stream:
        """Adds the branch's result to the residual stream."""
        y = self.norm(y, weights[self.output_norm]) if self.output_norm else y
        total = x[..., : self.hidden] + y * self.multiplier
        total *= weights[self.scalar][0].astype(x.dtype) if self.scalar else 1
        return by_sequence(jnp.concatenate([total, x[..., self.hidden :]], -1))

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

    def parameters(self) -> Shapes:
        """The weights that stay float and are no norms, shaped as files hold them."""
        return {self.scalar: (1,)} if self.scalar else {}

    def at_length(self, length: int) -> Self:
        """Returns the stage as it runs on a sequence of this length."""
        return self

    def init_state(
        self, weights: Weights, batch: int, slots: int, dtype: DTypeLike, mesh: Mesh | None
    ) -> Any:
        """Returns an empty state for `slots` tokens: a pytree of arrays [batch, ...], or None."""
        return None

    def can_rewind(self, written: int, kept: int) -> bool:
        """Whether a state that has seen `written` tokens can continue after the first `kept`."""
        return True
