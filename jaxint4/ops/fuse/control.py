"""Passing views of weights into calls, branches and loops, whose bodies close over them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxint4.core import _compat
from jaxint4.ops.fuse.replay import Replay
from jaxint4.ops.fuse.views import STACK, UnfusedError, View, element


def _call(replay: Replay, eqn: Any, inputs: list[Any]) -> list[Any]:
    return replay(_compat.called_jaxpr(eqn), inputs)


def _remat(replay: Replay, eqn: Any, inputs: list[Any]) -> list[Any]:
    p, passed = eqn.params, dict[int, int]()

    def body() -> list[Any]:
        outputs = _without(replay(p["jaxpr"], inputs), inputs, passed)
        return replay.to_arrays(p["jaxpr"], outputs, "it is returned from a checkpoint")

    prevent_cse = bool(np.any(p["prevent_cse"]))
    return _restore(
        jax.checkpoint(body, policy=p["policy"], prevent_cse=prevent_cse)(), passed, inputs
    )


def _cond(replay: Replay, eqn: Any, inputs: list[Any]) -> list[Any]:
    p, (which, *operands) = eqn.params, inputs
    if p.get("branches_platforms"):
        raise UnfusedError("it enters a choice between platforms")

    def branch(jaxpr: Any) -> list[Array]:
        return replay.to_arrays(jaxpr, replay(jaxpr, operands), "it is returned from a branch")

    return lax.switch(which, [functools.partial(branch, jaxpr) for jaxpr in p["branches"]])


def _scan(replay: Replay, eqn: Any, inputs: list[Any]) -> list[Any]:
    constants, carried, given = _compat.scan_operands(eqn, inputs)
    p, end, passed = eqn.params, len(constants) + len(carried), dict[int, int]()
    for place, value in enumerate(inputs):
        if place >= end and isinstance(value, View) and len(value.indices[STACK]) != p["length"]:
            why = "it is scanned along an axis that is not a leading one"
            inputs[place] = replay.dense(value, eqn.invars[place], why)
    steps = [_steps(v) if isinstance(v, View) else (v, lambda x: x) for v in inputs[end:]]

    def body(carry: list[Any], sliced: list[Any]) -> tuple[list[Any], list[Any]]:
        operands = [rebuild(one) for (_, rebuild), one in zip(steps, sliced, strict=True)]
        operands = [*constants, *_with_views(carry, carried), *operands]
        outputs = replay(p["jaxpr"], operands)
        stacked = _without(outputs[len(carry) :], operands[end:], passed)
        outputs = [*_next_carry(outputs[: len(carry)], carried), *stacked]
        outputs = replay.to_arrays(p["jaxpr"], outputs, "it is returned from a scan")
        return outputs[: len(carry)], outputs[len(carry) :]

    xs = [sliced for sliced, _ in steps]
    carry, ys = lax.scan(body, _arrays(carried), xs, p["length"], p["reverse"], p["unroll"])
    return [*_with_views(carry, carried), *_restore(ys, passed, given)]


def _while(replay: Replay, eqn: Any, inputs: list[Any]) -> list[Any]:
    for_test, for_body, carried = _compat.while_operands(eqn, inputs)
    p = eqn.params

    def test(carry: list[Any]) -> Array:
        return replay(p["cond_jaxpr"], [*for_test, *_with_views(carry, carried)])[0]

    def body(carry: list[Any]) -> list[Any]:
        outputs = replay(p["body_jaxpr"], [*for_body, *_with_views(carry, carried)])
        after = replay.to_arrays(
            p["body_jaxpr"], _next_carry(outputs, carried), "it is carried by a loop"
        )
        if not p["cond_jaxpr"].outvars[0].aval.ndim:
            return after
        live = test(carry)  # under vmap, each element stops on its own

        def advance(new: Array, old: Array) -> Array:
            return lax.select(lax.broadcast_in_dim(live, new.shape, range(live.ndim)), new, old)

        return jax.tree.map(advance, after, carry)

    carry = lax.while_loop(lambda carry: jnp.any(test(carry)), body, _arrays(carried))
    return _with_views(carry, carried)


def _steps(view: View) -> tuple[Any, Callable[[Any], View]]:
    """Returns what a scan slices in place of a view, and what makes a view of one slice."""
    first, index = element(view, 0, 0), view.indices[STACK]
    length, (count, *sides) = len(index), view.extent
    if length == 1 or not (view.is_whole(STACK) and view.axes(STACK)[0] == 0):
        return index, functools.partial(first.with_index, STACK)
    # The packed arrays themselves are scanned, so that a gradient keeps no copy of them.
    each = count // length
    inner = (each,) if each > 1 else ()
    stacked = jax.tree.map(lambda a: a.reshape(length, *inner, *a.shape[1:]), view.matrices)
    return stacked, lambda one: dataclasses.replace(
        first, matrices=one, extent=(each, sides[0], sides[1])
    )


def _without(outputs: list[Any], inputs: list[Any], passed: dict[int, int]) -> list[Any]:
    """Replaces outputs that are just inputs, as in Flax's transforms, by None; see `_restore`."""
    places = {id(value): place for place, value in enumerate(inputs)}
    passed.update({i: places[id(value)] for i, value in enumerate(outputs) if id(value) in places})
    return [None if place in passed else value for place, value in enumerate(outputs)]


def _restore(outputs: Sequence[Any], passed: dict[int, int], inputs: list[Any]) -> list[Any]:
    return [inputs[passed[place]] if place in passed else v for place, v in enumerate(outputs)]


def _next_carry(outputs: list[Any], carried: list[Any]) -> list[Any]:
    pairs = list(zip(carried, outputs, strict=True))
    if any(isinstance(before, View) and after is not before for before, after in pairs):
        raise UnfusedError("it is changed by a loop")
    return [None if isinstance(before, View) else after for before, after in pairs]


def _arrays(values: list[Any]) -> list[Any]:
    return [None if isinstance(value, View) else value for value in values]


def _with_views(arrays: list[Any], values: list[Any]) -> list[Any]:
    return [value if array is None else array for array, value in zip(arrays, values, strict=True)]


CONTROL: dict[str, Callable[..., list[Any]]] = {"cond": _cond, "scan": _scan, "while": _while}
CONTROL |= {_compat.CHECKPOINT: _remat, **dict.fromkeys(_compat.CALLS, _call)}
