"""Running a jaxpr in which some values are views of weights."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Literal, jaxprs_in_params

from jaxint4.core._compat import UNCHANGING, rebind, traced_context
from jaxint4.core.arrays.stand_in import stand_in_p
from jaxint4.ops.fuse.kernels import Kernels, with_adapter
from jaxint4.ops.fuse.products import PRODUCTS, decode, is_wide_float
from jaxint4.ops.fuse.views import COLUMNS, MOVES, ROWS, UnfusedError, View


@dataclasses.dataclass(frozen=True)
class Replay:
    """An interpreter. Equations that touch no weight run exactly as they were traced.

    Attributes:
        nested: By name, the rules for primitives that hold jaxprs.
        weights: The original weight behind each unmodified view.
    """

    kernels: Kernels
    nested: Mapping[str, Callable[..., list[Any]]]
    weights: dict[View, Any] = dataclasses.field(default_factory=dict)

    def __call__(self, jaxpr: Any, args: Sequence[Any]) -> list[Any]:
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *args], strict=True))

        def read(variables: Sequence[Any]) -> list[Any]:
            return [v.val if isinstance(v, Literal) else values[v] for v in variables]

        for eqn in jaxpr.eqns:
            with traced_context(eqn):
                values.update(zip(eqn.outvars, self._step(eqn, read(eqn.invars)), strict=True))
        return read(jaxpr.outvars)

    def dense(self, value: Any, variable: Any, why: str) -> Array:
        return decode(self.kernels, value, variable.aval, why) if isinstance(value, View) else value

    def to_arrays(self, jaxpr: Any, outputs: Sequence[Any], why: str) -> list[Array]:
        return [self.dense(*pair, why) for pair in zip(outputs, jaxpr.outvars, strict=True)]

    def whole(self, value: Any, variable: Any) -> View | None:
        """Returns a weight's original view if the value equals it, as after two transposes."""
        if not isinstance(value, View):
            return None
        view = next(filter(value.is_same, self.weights), None)
        return view if view and self.weights[view].dtype == variable.aval.dtype else None

    def _step(self, eqn: Any, inputs: list[Any]) -> list[Any]:
        has_views = any(isinstance(value, View) for value in inputs)
        if eqn.primitive is stand_in_p and not has_views:
            weight = eqn.params["tree"].unflatten(inputs)
            view = self.kernels.view(eqn.params["name"], weight)
            self.weights[view] = weight
            return [view]
        if not (has_views or _reads_weights(eqn)):
            return rebind(eqn, inputs)
        try:
            return self._fused(eqn, inputs)
        except UnfusedError as reason:
            why = str(reason)
        pairs = zip(inputs, eqn.invars, strict=True)
        return rebind(eqn, [self.dense(value, variable, why) for value, variable in pairs])

    def _fused(self, eqn: Any, inputs: list[Any]) -> list[Any]:
        name = eqn.primitive.name
        if name in self.nested:
            return self.nested[name](self, eqn, inputs)
        if eqn.primitive is stand_in_p:
            return [with_adapter(eqn.params["tree"].unflatten(inputs))]
        if name in UNCHANGING:
            return [_unchanged(eqn, inputs[0])]
        if name not in MOVES and name not in PRODUCTS:
            raise UnfusedError(f"it is an operand of {name}")
        if all(v.aval.size == 0 for v in eqn.outvars) or (
            name in PRODUCTS and any(v.aval.size == 0 for v in eqn.invars)
        ):
            return list(map(_zeros, eqn.outvars))
        if name in MOVES:
            return list(map(self._decode_if_lookup, MOVES[name](eqn, *inputs), eqn.outvars))
        x, weight, *rest = inputs
        if isinstance(weight, View):
            x = self.dense(x, eqn.invars[0], "it is multiplied by another weight")
        elif name != "dot_general":
            raise UnfusedError(f"it is the first operand of {name}")
        result = PRODUCTS[name](self.kernels, eqn, x, weight, *rest)
        sharding = eqn.params.get("out_sharding")
        return [result if sharding is None else jax.sharding.reshard(result, sharding)]

    def _decode_if_lookup(self, view: View, variable: Any) -> Any:
        """Rows that are chosen at run time are decoded at once: they are a lookup."""
        if variable.aval.size == 0:
            return _zeros(variable)
        if any(isinstance(view.indices[side], Array) for side in (ROWS, COLUMNS)):
            return self.dense(view, variable, "several of its tables are indexed at once")
        return view


def _zeros(variable: Any) -> Array:
    return jnp.zeros(variable.aval.shape, variable.aval.dtype)


def _unchanged(eqn: Any, view: View) -> View:
    dtype = eqn.outvars[0].aval.dtype
    if not is_wide_float(dtype):
        raise UnfusedError(f"it is cast to {dtype}")
    if eqn.primitive.name == "stop_gradient":
        return dataclasses.replace(view, matrices=lax.stop_gradient(view.matrices))
    return view


def _reads_weights(eqn: Any) -> bool:
    inner = (one for jaxpr in jaxprs_in_params(eqn.params) for one in jaxpr.eqns)
    return any(one.primitive is stand_in_p or _reads_weights(one) for one in inner)
