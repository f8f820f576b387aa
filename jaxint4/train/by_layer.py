"""`jit` for work on every adapter, such as an optimizer's update, that compiles one layer only.

XLA takes tens of milliseconds to compile each array's update: 39 s for Adam on a 32-layer model on
a GPU. So the function's jaxpr is split into a piece for each layer and pieces that they share, such
as a global norm, and identical pieces share compiled code. The split follows only the data flow and
changes no operation, so it needs no rule for any primitive and works for any optimizer.
"""

import collections
import functools
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jaxint4.core.paths import path_name

Var = Any  # a variable of a jaxpr


class _Piece(NamedTuple):
    run: Callable[..., list[Any]]
    inputs: list[Var]
    outputs: list[Var]


def jit_by_layer(fn: Callable[..., Any], donate: bool = False) -> Callable[..., Any]:
    """Like `jax.jit`. In the first argument, a path up to its first number identifies a layer.

    Example:
        >>> halve = jit_by_layer(lambda tree: [x / sum(tree).max() for x in tree])
        >>> [x.tolist() for x in halve([jnp.ones(2), jnp.ones(2)])]
        [[0.5, 0.5], [0.5, 0.5]]
    """
    plans: dict[Hashable, Callable[[list[Any]], Any]] = {}

    def call(*args: Any) -> Any:
        leaves, structure = jax.tree.flatten(args)
        if (kind := (structure, *map(jax.typeof, leaves))) not in plans:
            plans[kind] = _plan(fn, args, donate)
        return plans[kind](leaves)

    return call


def _plan(fn: Callable[..., Any], args: Any, donate: bool) -> Callable[[list[Any]], Any]:
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    jaxpr, structure = closed.jaxpr, jax.tree.structure(shapes)
    paths = (path_name(path) for path, _ in jax.tree.leaves_with_path(args[0]))
    layers = [re.sub(r"(?<=\d)\D.*|^\D*$", "", path) for path in paths]
    groups = _group(jaxpr.eqns, dict(zip(jaxpr.invars, layers, strict=False)))

    # Going backwards, `needed` holds what is still to be read.
    pieces, needed = list[_Piece](), set(_variables(jaxpr.outvars))
    compiled: dict[Hashable, Any] = {}
    spare = {*jaxpr.invars} if donate else set()
    spare |= {var for eqn in jaxpr.eqns for var in eqn.outvars}
    for eqns in reversed(groups):
        made = dict.fromkeys(var for eqn in eqns for var in eqn.outvars)
        read = dict.fromkeys(var for eqn in eqns for var in _variables(eqn.invars))
        inputs, outputs = [v for v in read if v not in made], [v for v in made if v in needed]
        given = _donations(inputs, outputs, lambda var: var in spare and var not in needed)
        if (key := (_signature(eqns, inputs, outputs), given)) not in compiled:
            part = jaxpr.replace(constvars=[], invars=inputs, outvars=outputs, eqns=eqns)
            compiled[key] = _compiled(fn, part, given)
        pieces.insert(0, _Piece(compiled[key], inputs, outputs))
        needed.update(inputs)

    def run(leaves: list[Any]) -> Any:
        values = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *leaves], strict=True)
        )
        for piece in pieces:
            found = piece.run(*(values[var] for var in piece.inputs))
            values.update(zip(piece.outputs, found, strict=True))
        # An array that is returned twice could not be donated to the next call.
        results, seen = [], set[Var]()
        for var in jaxpr.outvars:
            if isinstance(var, Literal):
                results.append(jnp.asarray(var.val, getattr(var.aval, "dtype", None)))
            else:
                results.append(jnp.copy(values[var]) if var in seen else values[var])
                seen.add(var)
        return jax.tree.unflatten(structure, results)

    return run


def _group(eqns: Sequence[Any], layer_of: dict[Var, str]) -> list[list[Any]]:
    """Groups equations by layer and by stage, in an order that they can run in."""
    own: list[set[Any]] = []
    for eqn in eqns:  # arrays keep their layer; a scalar may be meant for all
        own.append({layer_of[var] for var in _variables(eqn.invars) if var in layer_of})
        if len(own[-1]) == 1:
            layer_of |= {var: min(own[-1]) for var in eqn.outvars if var.aval.shape}

    # Others join the layer that reads it, if only one does. Each runs as late as it can.
    readers: dict[Var, set[tuple[int, str | None]]] = collections.defaultdict(set)
    groups: dict[tuple[int, str | None], list[Any]] = collections.defaultdict(list)
    for eqn, layers in zip(reversed(eqns), reversed(own), strict=True):
        later = set().union(*(readers[var] for var in eqn.outvars))
        wanted = layers or {layer for _, layer in later}
        layer = next(iter(wanted)) if len(wanted) == 1 else None
        stage = min((stage - (other != layer) for stage, other in later), default=0)
        groups[stage, layer].append(eqn)
        for var in _variables(eqn.invars):
            readers[var].add((stage, layer))
    return [groups[place][::-1] for place in sorted(groups, key=lambda place: place[0])]


def _donations(
    inputs: list[Var], outputs: list[Var], is_spare: Callable[[Var], bool]
) -> tuple[int, ...]:
    """Returns the indices of the inputs that can be donated to an output."""
    room, places = collections.Counter(var.aval for var in outputs), []
    for place, var in enumerate(inputs):
        if var.aval.shape and room[var.aval] and is_spare(var):
            room[var.aval] -= 1
            places.append(place)
    return tuple(places)


def _signature(eqns: list[Any], inputs: list[Var], outputs: list[Var]) -> Hashable:
    """A cache key, which two pieces share only if they compute the same function."""
    numbers = {var: n for n, var in enumerate([*inputs, *(v for e in eqns for v in e.outvars)])}

    def operand(var: Any) -> Hashable:
        return var.aval, np.asarray(var.val).tobytes() if isinstance(var, Literal) else numbers[var]

    steps = ((e.primitive, *e.params.items(), *map(operand, e.invars)) for e in eqns)
    return *steps, tuple(numbers[var] for var in outputs)


def _compiled(fn: Any, jaxpr: Any, donated: tuple[int, ...]) -> Callable[..., list[Any]]:
    run: Any = functools.partial(jax.core.eval_jaxpr, jaxpr, [])
    run.__name__ = getattr(fn, "__name__", "piece")  # for profiles
    return jax.jit(run, donate_argnums=donated)


def _variables(operands: Sequence[Any]) -> list[Var]:
    return [var for var in operands if not isinstance(var, Literal)]
