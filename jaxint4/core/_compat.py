"""All that depends on the internals of JAX or Flax. Check this file first when upgrading either.

Flax is never imported here: a program that has not imported it holds none of its objects.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, mlir

# JAX's private names for the primitives that hold a jaxpr.
CALLS = ("closed_call", "jit")
CHECKPOINT, CUSTOM_JVP, CUSTOM_VJP = "remat2", "custom_jvp_call", "custom_vjp_call"
# Primitives that leave a weight's values and axes as they are.
UNCHANGING = (
    "convert_element_type",
    "copy",
    "name",
    "pvary",
    "reshard",
    "sharding_constraint",
    "stop_gradient",
)


def called_jaxpr(eqn: JaxprEqn) -> Any:
    return eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]


def scan_operands[T](eqn: JaxprEqn, operands: list[T]) -> tuple[list[T], list[T], list[T]]:
    """Splits a scan's operands into its constants, its carry and those that it slices."""
    start, carried, _ = map(len, eqn.params["ft_in"].unpack())
    return operands[:start], operands[start : start + carried], operands[start + carried :]


def while_operands[T](eqn: JaxprEqn, operands: list[T]) -> tuple[list[T], list[T], list[T]]:
    """Splits a while loop's operands into its test's constants, its body's, and its carry."""
    start, end = eqn.params["cond_nconsts"], eqn.params["cond_nconsts"] + eqn.params["body_nconsts"]
    return operands[:start], operands[start:end], operands[end:]


def rebind(eqn: JaxprEqn, inputs: Sequence[Array]) -> list[Array]:
    """Applies an equation's primitive to new inputs."""
    outputs = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
    return outputs if eqn.primitive.multiple_results else [outputs]


@contextlib.contextmanager
def traced_context(eqn: JaxprEqn) -> Iterator[None]:
    """Restores the settings and the name scope that an equation was traced under."""
    with eqn.ctx.manager, jax.named_scope(str(eqn.source_info.name_stack) or "fuse"):
        yield


def varying_axes(array: Array) -> frozenset[str]:
    """Under `shard_map`, the mesh axes along which the array differs between devices."""
    return jax.typeof(array).manual_axis_type.varying


def varying_with(x: Array, others: Sequence[Array]) -> Array:
    """Under shard_map, a result varies over every mesh axis that an operand varies over."""
    axes = frozenset().union(*map(varying_axes, others)) - varying_axes(x)
    return jax.lax.pcast(x, tuple(sorted(axes)), to="varying") if axes else x


def define_lowering(primitive: Primitive, platform: str | None, fn: Callable[..., Array]) -> None:
    """Lowers a primitive as `fn(is_one_device, *operands, **params)`; None is any platform."""

    def lower(context: Any, *operands: Any, **params: Any) -> Any:
        # Types cannot tell: an array that has left a mesh keeps that mesh in its type.
        is_one_device = getattr(context.module_context.axis_context, "num_devices", None) == 1
        rule = mlir.lower_fun(functools.partial(fn, is_one_device), multiple_results=False)
        return rule(context, *operands, **params)

    mlir.register_lowering(primitive, lower, platform=platform)


def tangent_of(fn: Callable[..., Array], primals: Sequence[Array], tangents: Sequence[Any]) -> Any:
    """In a JVP rule, the tangent of `fn(primals)`, or None if no float operand has a tangent."""
    moving = {
        i: dot
        for i, dot in enumerate(tangents)
        if type(dot) is not ad.Zero and dot.dtype != jax.dtypes.float0
    }

    def of_moving(moved: dict[int, Array]) -> Array:
        return fn([moved.get(i, primal) for i, primal in enumerate(primals)])

    return jax.jvp(of_moving, [{i: primals[i] for i in moving}], [moving])[1] if moving else None


def flax_class(module: str, name: str) -> Any:
    """A class of Flax's for `isinstance`; it matches nothing if that module is not imported."""
    return getattr(sys.modules.get(f"flax.{module}"), name, ())


def is_variable(value: object) -> bool:
    """Whether this is an NNX variable."""
    return isinstance(value, flax_class("nnx", "Variable"))


def module_attributes(module: object) -> dict[str, Any]:
    """An NNX module's attributes, without Flax's own bookkeeping."""
    return {name: value for name, value in vars(module).items() if not name.startswith("_pytree__")}
