"""Passing any arguments through `jit`: arrays are traced, and all else is static."""

import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxint4.core._compat import flax_class, is_variable
from jaxint4.core.arrays.quantized import QuantizedArray, is_quantized

_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)
_TRACED = (*_ARRAYS, QuantizedArray, jax.Ref)


class _Static(NamedTuple):
    kind: type  # or 1, 1.0 and True would share a trace
    value: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class JitTree:
    """A tree that `jit` can take or return, whatever its leaves. Shared variables stay shared.

    Attributes:
        slots: For each leaf of `structure`, its place in `traced`, or the leaf itself. None
            where all are traced, in order.
    """

    traced: list[Any]
    structure: Any = dataclasses.field(metadata={"static": True})
    slots: tuple[int | _Static, ...] | None = dataclasses.field(metadata={"static": True})

    def unpack(self) -> Any:
        if self.slots is None:
            return self.structure.unflatten(self.traced)
        leaves = (s.value if isinstance(s, _Static) else self.traced[s] for s in self.slots)
        return self.structure.unflatten(leaves)


def to_jit_tree(tree: Any) -> JitTree:
    leaves, structure = jax.tree.flatten(tree)
    # The usual case, with no loop in Python. A shared variable would show as a repeated leaf.
    arrays = all(issubclass(kind, _ARRAYS) for kind in set(map(type, leaves)))
    if arrays and len(set(map(id, leaves))) == len(leaves):
        return JitTree(leaves, structure, None)
    leaves, structure = jax.tree.flatten(tree, lambda x: is_quantized(x) or is_variable(x))
    traced: list[Any] = []
    places: dict[int, int] = {}
    slots: list[int | _Static] = []
    for leaf in leaves:
        if is_variable(leaf):
            slots.append(places.setdefault(id(leaf), len(traced)))
            if slots[-1] == len(traced):
                traced.append(leaf)
        elif isinstance(leaf, _TRACED):
            slots.append(len(traced))
            traced.append(leaf)
        else:
            slots.append(_static(leaf))
    return JitTree(traced, structure, tuple(slots))


def unbind(fn: Any) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """Splits a module, a module's method or a partial into a function and what it is bound to."""
    if isinstance(fn, functools.partial):
        inner, args, keywords = unbind(fn.func)
        return inner, (*args, *fn.args), keywords | fn.keywords
    if not callable(fn):
        raise TypeError(f"fn must be a function or a callable module, got {type(fn).__name__}.")
    if isinstance(fn, flax_class("linen", "Module")) and fn.scope is None:
        raise TypeError("fn is a linen module, which cannot run by itself. Pass its apply.")
    if inspect.ismethod(fn) and _is_tree(fn.__self__):
        return fn.__func__, (fn.__self__,), {}
    return (operator.call, (fn,), {}) if _is_tree(fn) else (fn, (), {})


def as_arguments(args: Any) -> tuple[Any, ...]:
    """A tuple is several arguments, and anything else is one."""
    return args if type(args) is tuple else (args,)


def check_call(fn: Any, tree: Any, args: Any) -> None:
    """Refuses the likely mistakes in `fn(tree, *args)`, which would fail deep inside a model."""
    if any(bound is tree for bound in unbind(fn)[1]):
        raise TypeError(
            "fn is given the model as its first argument, so it must not be the model or be bound "
            "to it. Pass a function such as lambda model, x: model(x)."
        )
    if isinstance(args, list):
        raise TypeError("args is a tuple of fn's other arguments, as in args=(x,); got a list.")


def _is_tree(value: Any) -> bool:
    return jax.tree_util.is_tree_node(type(value))


def _static(value: Any) -> _Static:
    try:
        hash(value)
    except TypeError:
        raise TypeError(
            f"A value of type {type(value).__name__} is neither an array, a pytree nor hashable, "
            "so it cannot pass through a trace. Let the function close over it."
        ) from None
    return _Static(type(value), value)
