"""What calibration, merging and diagnosis need of a model.

There are two kinds of network: our decoder, which runs a block at a time, and any function, which
runs whole. The algorithms are written against `Network` alone.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxint4.calibration.recipes import Recipe
from jaxint4.calibration.solver.gptq import Grid, Solution
from jaxint4.core.arrays.sharding import replicated
from jaxint4.core.progress import Progress
from jaxint4.models.layers import Routed

# Given a layer's name within its block, its weight, its inputs [rows, in] and the gradient of its
# outputs [rows, out], returns sums over the rows. It runs under `jit`, so it must be hashable.
# The inputs of a stack of experts are `Routed`.
Reduce = Callable[[str, Any, Any, Array], Any]


class Matrix(NamedTuple):
    """A linear layer's weight [in, out]. One in a stack has a name like "blocks/kernel[3]"."""

    name: str
    path: str
    weight: Any


class Sensitivity(NamedTuple):
    """How much a network's outputs depend on one layer: its Fisher information.

    Attributes:
        outputs: [blocks, size, size]: diagonal blocks of the mean outer product of the gradient.
        inputs: The mean square of each input, with rows weighted by their squared gradient.
        first_token: The squared gradient at a window's first token, over that at the others.
            That token is an attention sink, so it is unlike the rest.
    """

    outputs: Array
    inputs: Array
    first_token: Array

    def with_outputs_divided(self, factors: Array) -> "Sensitivity":
        """For a layer whose outputs are divided by these, so that their gradients grow by them."""
        if self.outputs is None:
            return self
        each = factors.reshape(self.outputs.shape[:2])
        return self._replace(outputs=self.outputs * each[:, :, None] * each[:, None])


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a sweep is to do.

    Attributes:
        grids: By path, a new format, or a base whose scales are kept. Other weights stay.
        sensitivity: By matrix. A sweep removes each entry as it uses it, to free the memory.
    """

    grids: Mapping[str, Grid]
    recipe: Recipe
    sensitivity: dict[str, Sensitivity] = dataclasses.field(default_factory=dict)


class Part(NamedTuple):
    """What one step of a sweep made.

    Attributes:
        weights: By name, all that it changed.
        state: The arrays from which the sweep could go on.
    """

    weights: dict[str, Any]
    solutions: dict[str, Solution]
    state: Any = None


class Network(Protocol):
    @property
    def tree(self) -> Any: ...

    @property
    def gated(self) -> frozenset[str]:
        """The layers whose outputs' gradients are all but uncorrelated."""

    @property
    def output_width(self) -> int:
        """The outputs of all the other layers together."""

    @property
    def has_attention_sink(self) -> bool:
        """Whether a batch is one sequence, whose first row is unlike the rest."""

    def matrices(self) -> Iterator[Matrix]: ...

    def norms(self) -> dict[str, tuple[Array, float]]:
        """The weight of each norm that may be tuned, and what is added to it to make its gain."""

    def replace(self, weights: Mapping[str, Any]) -> Self: ...

    def backward(self, batch: Any, towards: Array | Self, reduce: Reduce) -> Iterator[Any]:
        """Yields each matrix's name with its sums, and each norm's with its gradient.

        Args:
            towards: A teacher, for the gradient of `distance`. Or a key, for a random gradient
                whose covariance is the Hessian of `distance`.
        """

    def distance(self, teacher: Self, batches: Sequence[Any]) -> float:
        """The KL divergence of a language model, and otherwise the squared error of the outputs."""

    def sweep(
        self, batches: Sequence[Any], plan: Plan, done: list[Any], state: Any, progress: Progress
    ) -> Iterator[Part]:
        """Solves the layers in the order that they run, after the parts that are `done`.

        Each layer aims at the output of this network, the teacher, and not at its own weights. So
        it also undoes the error that the layers before it have made.
        """


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def gradient_tap(reduce: Callable[..., Any], y: Array, x: Array, weight: Any, sums: Any) -> Array:
    """Returns a layer's outputs y. The gradient in `sums` is `reduce(weight, x, y's gradient)`."""
    return y


gradient_tap.defvjp(
    lambda reduce, y, x, weight, sums: (y, (x, weight)),
    lambda reduce, kept, dy: (dy, None, None, reduce(kept[1], rows(kept[0]), rows(dy))),
)


def zero_sums(reduce: Callable[..., Any], weight: Any, *operands: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, jax.eval_shape(reduce, weight, *operands))


def as_matrix(weight: Any) -> Array:
    """Returns any kind of weight as float32[in, out]."""
    weight = replicated(weight)  # on a mesh, it travels while still packed
    dequantize = getattr(weight, "dequantize", None)
    return dequantize(jnp.float32) if dequantize else jnp.asarray(weight, jnp.float32)


def rows(x: Any) -> Any:
    return x if isinstance(x, Routed) else x.reshape(-1, x.shape[-1])


def outer_sum(left: Array, right: Array) -> Array:
    """Returns `left.T @ right` in float32."""
    # XLA's CPU product keeps to bfloat16, at twice the speed, only if nothing is transposed.
    left = lax.optimization_barrier(lax.optimization_barrier(left).swapaxes(-1, -2))
    return jnp.matmul(left, right, preferred_element_type=jnp.float32)
