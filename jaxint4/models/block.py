"""One layer of the decoder: its stages, and the weights that they read."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.typing import DTypeLike

from jaxint4.core.arrays.sharding import placed_mesh
from jaxint4.models.layers import Linear
from jaxint4.models.stage import Context, Shapes, Site, Stage, Stream, Weights


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Block:
    """A pytree whose weights are attributes, by Hugging Face's names: `block.q_proj.kernel`.

    Blocks with equal stages share their compiled code.
    """

    stages: tuple[Stage, ...]
    weights: Weights

    @jax.jit
    def __call__(self, x: Stream, context: Context) -> Stream:
        for stage in self.stages:
            x, _ = stage(self.weights, x, context)
        return x

    @functools.partial(jax.jit, donate_argnames="states")
    def step(self, x: Stream, context: Context, states: tuple[Any, ...]) -> tuple[Stream, Any]:
        """Runs tokens that follow those in the stages' states, which are donated."""
        after = []
        for stage, state in zip(self.stages, states, strict=True):
            x, state = stage(self.weights, x, context, state)
            after.append(state)
        return x, tuple(after)

    def init_state(self, batch: int, slots: int, dtype: DTypeLike) -> tuple[Any, ...]:
        mesh = placed_mesh(next(iter(self.norms.values())))
        return tuple(x.init_state(self.weights, batch, slots, dtype, mesh) for x in self.stages)

    @property
    def sites(self) -> list[tuple[Stage, Site]]:
        return [(stage, site) for stage in self.stages for site in stage.sites()]

    @property
    def kernels(self) -> dict[str, Any]:
        return {name: x.kernel for name, x in self.weights.items() if isinstance(x, Linear)}

    @property
    def norms(self) -> dict[str, Any]:
        return {name: self.weights[name] for name in _norm_widths(self.stages)}

    def replace(self, **weights: Any) -> "Block":
        return Block(self.stages, {**self.weights, **weights})

    def with_kernels(self, kernels: Weights) -> "Block":
        return self.replace(**{n: Linear(k, self.weights[n].bias) for n, k in kernels.items()})

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("weights", ()):
            raise AttributeError(f"This block has no weight named {name!r}.")
        return self.weights[name]

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        children = [(jax.tree_util.GetAttrKey(name), x) for name, x in self.weights.items()]
        return children, (self.stages, tuple(self.weights))

    def tree_flatten(self) -> tuple[Any, Any]:
        return self.weights.values(), (self.stages, tuple(self.weights))

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> "Block":
        return cls(static[0], dict(zip(static[1], children, strict=True)))


def build_block(stages: tuple[Stage, ...], weight: Callable[[str, tuple[int, ...]], Any]) -> Block:
    """Asks for each weight as `weight(path, shape)`. Stored fingerprints depend on this order."""
    weights = dict[str, Any]()
    for stage in stages:
        for site in stage.sites():
            stack = (site.experts,) if site.experts else ()
            for name, width in site.outputs:
                bias = weight(f"{name}/bias", (*stack, width)) if name in stage.biases else None
                weights[name] = Linear(weight(f"{name}/kernel", (*stack, site.inputs, width)), bias)
    shapes: Shapes = {name: (width,) for name, width in _norm_widths(stages).items()}
    shapes |= {name: shape for stage in stages for name, shape in stage.parameters().items()}
    return Block(stages, weights | {name: weight(name, shape) for name, shape in shapes.items()})


def _norm_widths(stages: tuple[Stage, ...]) -> dict[str, int]:
    norms = {name: x.hidden for x in stages for name in (x.input_norm, x.output_norm) if name}
    return norms | {name: width for x in stages for name, width in x.inner_norms().items()}
