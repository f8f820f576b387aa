"""Passing any arguments through a trace: arrays as arrays, and all else as it is."""

import dataclasses
import functools
import inspect
import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxint4.core.array import QuantizedArray

_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)
_TRACED = (*_ARRAYS, QuantizedArray, jax.Ref)


class _Fixed(NamedTuple):
    kind: type  # or 1, 1.0 and True would share a trace
    value: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """A tree that `jit` can take or return, whatever its leaves. Shared variables stay shared.

    Attributes:
        slots: For each leaf of `structure`, its place in `traced`, or the leaf itself. None
            where all are traced, in order.
    """

    traced: list[Any]
    structure: Any = dataclasses.field(metadata={"static": True})
    slots: tuple[int | _Fixed, ...] | None = dataclasses.field(metadata={"static": True})

    def unpack(self) -> Any:
        if self.slots is None:
            return self.structure.unflatten(self.traced)
        leaves = (s.value if isinstance(s, _Fixed) else self.traced[s] for s in self.slots)
        return self.structure.unflatten(leaves)


def pack(tree: Any) -> Packed:
    leaves, structure = jax.tree.flatten(tree)
    # The usual case, with no loop in Python. A shared variable would show as a repeated leaf.
    arrays = all(issubclass(kind, _ARRAYS) for kind in set(map(type, leaves)))
    if arrays and len(set(map(id, leaves))) == len(leaves):
        return Packed(leaves, structure, None)
    variable = getattr(sys.modules.get("flax.nnx"), "Variable", ())
    whole = (QuantizedArray, variable)
    leaves, structure = jax.tree.flatten(tree, lambda node: isinstance(node, whole))
    traced: list[Any] = []
    places: dict[int, int] = {}
    slots: list[int | _Fixed] = []
    for leaf in leaves:
        if isinstance(leaf, variable):
            slots.append(places.setdefault(id(leaf), len(traced)))
            if slots[-1] == len(traced):
                traced.append(leaf)
        elif isinstance(leaf, _TRACED):
            slots.append(len(traced))
            traced.append(leaf)
        else:
            slots.append(_fixed(leaf))
    return Packed(traced, structure, tuple(slots))


def unbind(fn: Any) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """Splits a module, a module's method or a partial into a function and what it is bound to."""
    if isinstance(fn, functools.partial):
        inner, args, keywords = unbind(fn.func)
        return inner, (*args, *fn.args), keywords | fn.keywords
    if not callable(fn):
        raise TypeError(f"fn must be a function or a callable module, got {type(fn).__name__}.")
    if inspect.ismethod(fn) and _is_tree(fn.__self__):
        return fn.__func__, (fn.__self__,), {}
    return (operator.call, (fn,), {}) if _is_tree(fn) else (fn, (), {})


def as_arguments(args: Any) -> tuple[Any, ...]:
    """A tuple is several arguments, and anything else is one."""
    return args if type(args) is tuple else (args,)


def _is_tree(value: Any) -> bool:
    return jax.tree_util.is_tree_node(type(value))


def _fixed(value: Any) -> _Fixed:
    try:
        hash(value)
    except TypeError:
        raise TypeError(
            f"A value of type {type(value).__name__} is neither an array, a pytree nor hashable, "
            "so it cannot pass through a trace. Let the function close over it."
        ) from None
    return _Fixed(type(value), value)
