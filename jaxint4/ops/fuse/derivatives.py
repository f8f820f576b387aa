"""Passing views into functions with custom derivatives. The function and its rule are fused."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun

from jaxint4.core._compat import CUSTOM_JVP, CUSTOM_VJP, called_jaxpr, rebind
from jaxint4.core.arrays.lora import is_lora
from jaxint4.core.arrays.stand_in import tracing
from jaxint4.ops.fuse.products import arrange
from jaxint4.ops.fuse.replay import Replay
from jaxint4.ops.fuse.views import COLUMNS, ROWS, STACK, UnfusedError, View, pick


def _custom(replay: Replay, eqn: Any, inputs: list[Any]) -> list[Any]:
    """The rule sees a weight as one array. For an adapted one, its update takes the derivative."""
    views = {place: value for place, value in enumerate(inputs) if isinstance(value, View)}
    if any(is_lora(view.matrices) and view.matrices.key is not None for view in views.values()):
        raise UnfusedError("it enters a function with a custom derivative")
    is_jvp = eqn.primitive.name == CUSTOM_JVP
    replay = dataclasses.replace(replay, kernels=dataclasses.replace(replay.kernels, linear=is_jvp))
    kinds = [variable.aval for variable in eqn.invars]
    moving = {
        place: _update(value, kinds[place]) if place in views else value
        for place, value in enumerate(inputs)
        if jnp.issubdtype(kinds[place].dtype, jnp.inexact)
        and (place not in views or is_lora(value.matrices))
    }
    # A rule runs after this trace has ended, so all that is traced must be an argument.
    held = {
        place: (lax.stop_gradient(_checked(value)), _traced(value.indices[STACK]))
        if place in views
        else value
        for place, value in enumerate(inputs)
        if place in views or place not in moving
    }

    def run(function: Callable[..., Any], moving: Any, held: Any, *more: Any) -> Any:
        values = moving | held
        for place, view in views.items():
            matrices, stack = held[place]
            view = dataclasses.replace(view, matrices=matrices)
            values[place] = view if stack is None else view.with_index(STACK, stack)
        with tracing(True):
            jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(kinds, *more)
        operands = [*(values[place] for place in range(len(kinds))), *jax.tree.leaves(more)]
        why = "it is returned from a function with a custom derivative"
        outputs = replay.to_arrays(jaxpr, replay(jaxpr, operands), why)
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    def primal(moving: Any, held: Any) -> list[Array]:
        return run(lambda operands: jaxpr_as_fun(called_jaxpr(eqn))(*operands), moving, held)

    def around(operands: Sequence[Array]) -> tuple[Callable[..., Any], dict[int, Array]]:
        def original(moved: dict[int, Array]) -> list[Array]:
            return rebind(eqn, [moved.get(place, x) for place, x in enumerate(operands)])

        return original, {place: operands[place] for place in moving}

    def push(operands: Sequence[Array], tangents: Any) -> Any:
        original, at = around(operands)
        return jax.jvp(original, [at], [tangents])

    def pull(operands: Sequence[Array], cotangents: Any) -> Any:
        return jax.vjp(*around(operands))[1](cotangents)[0]

    fused: Any
    if is_jvp:
        fused = jax.custom_jvp(primal)
        fused.defjvp(lambda primals, tangents: run(push, *primals, tangents[0]))
    else:
        fused = jax.custom_vjp(primal)
        fused.defvjp(
            lambda *args: (primal(*args), args), lambda args, g: (run(pull, *args, g), None)
        )
    return fused(moving, held)


def _checked(view: View) -> Any:
    """Returns the matrices, and refuses a derivative in scales, which would come out zero."""

    def refuse(*_: Any) -> Any:
        raise ValueError(
            f"The scales of {view.name} cannot be differentiated through a function with a custom "
            "derivative. Use jax.lax.stop_gradient on the weight, or j4.matmul in that function."
        )

    unchanged = jax.custom_jvp(lambda matrices: matrices)
    unchanged.defjvp(refuse)
    return view.matrices if is_lora(view.matrices) else unchanged(view.matrices)


def _traced(index: Any) -> Array | None:
    return index if isinstance(index, jax.Array) else None


def _update(view: View, kind: Any) -> Array:
    """An adapter's dense update. Only its derivative is read, so XLA never computes it."""
    update = view.matrices.update().reshape(view.extent)
    for role in (STACK, ROWS, COLUMNS):
        update = pick(update, view.flat(role), role)
    return arrange(view, update.astype(kind.dtype))


DERIVATIVES = {CUSTOM_JVP: _custom, CUSTOM_VJP: _custom}
