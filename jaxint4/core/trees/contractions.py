"""Tracing a function to learn which axes of its weights it contracts.

`ops.fuse` follows weights through the same primitives, but it must be told these axes first. It
also tracks exact indices and gives up where a reshape mixes axes; this tracks only sets of axes.
"""

import dataclasses
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Literal, jaxprs_in_params

from jaxint4.core._compat import UNCHANGING, scan_operands, while_operands
from jaxint4.core.arrays.stand_in import tracing


class Usage(NamedTuple):
    """How to quantize a weight so that its uses are fused.

    Attributes:
        contracted: The axes that groups lie along.
        stack_ndim: How many leading axes index separate weights.
        is_linear: Whether it is a layer's matrix: multiplied, and never looked up.
    """

    contracted: tuple[int, ...]
    stack_ndim: int
    is_linear: bool


@dataclasses.dataclass(frozen=True)
class _Origin:
    """A value that is part of a weight.

    Attributes:
        axes: For each axis of the value, the weight's axes that it runs along.
        picked: The weight's axes that were indexed, or scanned over, on the way here.
    """

    weight: int
    shape: tuple[int, ...]
    axes: tuple[frozenset[int], ...]
    picked: frozenset[int] = frozenset()

    def along(self, axes: Sequence[int]) -> frozenset[int]:
        return frozenset().union(*(self.axes[axis] for axis in axes))

    def having(self, axes: Any, picked: Sequence[int] = ()) -> "_Origin":
        return dataclasses.replace(self, axes=tuple(axes), picked=self.picked | self.along(picked))

    def without(self, axis: int) -> "_Origin":
        return self.having(self.axes[:axis] + self.axes[axis + 1 :], [axis])


_Origins = list[_Origin | None]


def trace_usage(run: Callable[..., Any], weights: Sequence[Any], rest: Any) -> list[Usage | None]:
    """Says how `run(weights, rest)` uses each. None: it neither multiplies nor indexes it."""
    with tracing(True):
        jaxpr = jax.make_jaxpr(run)([jax.ShapeDtypeStruct(w.shape, w.dtype) for w in weights], rest)
    walk = _Walk()
    axes = [tuple(frozenset([axis]) for axis in range(w.ndim)) for w in weights]
    origins: _Origins = [_Origin(i, w.shape, axes[i]) for i, w in enumerate(weights)]
    walk.through(jaxpr, origins + [None] * (len(jaxpr.invars) - len(origins)))
    return [
        walk.lookups.get(i) or walk.products.get(i) or walk.others.get(i) for i in range(len(axes))
    ]


def after_gather[T](eqn: Any, per_axis: Sequence[T], default: T) -> list[T]:
    """Maps a value for each axis of a gather's operand to one for each axis of its result."""
    numbers = eqn.params["dimension_numbers"]
    gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = (value for axis, value in enumerate(per_axis) if axis not in gone)
    places = dict(zip(numbers.offset_dims, kept, strict=True))
    return [places.get(axis, default) for axis in range(eqn.outvars[0].aval.ndim)]


def is_patchwise(eqn: Any) -> bool:
    """Whether a convolution reads each input at most once, and so is a product of patches."""
    p, shape = eqn.params, eqn.invars[1].aval.shape
    window = [shape[axis] for axis in p["dimension_numbers"].rhs_spec[2:]]
    plain = p["feature_group_count"], p["batch_group_count"], *p["lhs_dilation"], *p["rhs_dilation"]
    return set(plain) == {1} and all(map(operator.le, window, p["window_strides"]))


class _Walk:
    """Follows weights through a jaxpr. Of each kind of use, a weight's first is kept."""

    def __init__(self) -> None:
        self.lookups: dict[int, Usage] = {}
        self.products: dict[int, Usage] = {}
        self.others: dict[int, Usage] = {}

    def through(self, jaxpr: Any, origins: _Origins) -> _Origins:
        known = dict(zip(jaxpr.invars, origins, strict=True))

        def read(variables: Sequence[Any]) -> _Origins:
            return [None if isinstance(v, Literal) else known.get(v) for v in variables]

        for eqn in jaxpr.eqns:
            if any(inputs := read(eqn.invars)):
                self._note_product(eqn, inputs)
                outputs = self._enter(eqn, inputs) or (inputs[0] and self._move(eqn, inputs[0]))
                known.update(zip(eqn.outvars, outputs or (), strict=False))
        return read(jaxpr.outvars)

    def _enter(self, eqn: Any, inputs: _Origins) -> _Origins:
        p, name = eqn.params, eqn.primitive.name
        if name == "scan":
            constants, carry, stacked = scan_operands(eqn, inputs)
            sliced = [origin and origin.without(0) for origin in stacked]
            outputs = self.through(p["jaxpr"], constants + carry + sliced)
            whole = dict(zip(sliced, stacked, strict=True))
            return outputs[: len(carry)] + [o and whole.get(o) for o in outputs[len(carry) :]]
        if name == "cond":
            first, *_ = (self.through(branch, inputs[1:]) for branch in p["branches"])
            return first
        if name == "while":
            for_test, for_body, carry = while_operands(eqn, inputs)
            self.through(p["cond_jaxpr"], for_test + carry)
            return self.through(p["body_jaxpr"], for_body + carry)
        bodies = list(jaxprs_in_params(p))
        is_call = len(bodies) == 1 and len(bodies[0].invars) == len(inputs)
        return self.through(bodies[0], inputs) if is_call else []

    def _note_product(self, eqn: Any, inputs: _Origins) -> None:
        p, name = eqn.params, eqn.primitive.name
        side = int(len(inputs) > 1 and inputs[1] is not None)  # of two weights, the right one
        if (origin := inputs[side]) is None:
            return
        fused, batch = True, tuple[int, ...]()
        if name == "dot_general":
            contracted, batch = (pair[side] for pair in p["dimension_numbers"])
        elif name == "ragged_dot_general" and side:
            numbers = p["ragged_dot_dimension_numbers"]
            contracted, batch = numbers.dot_dimension_numbers[0][1], numbers.rhs_group_dimensions
        elif name == "conv_general_dilated" and side:
            contracted, fused = p["dimension_numbers"].rhs_spec[1:], is_patchwise(eqn)
        elif name == "jaxint4_matmul":
            batch = tuple(range(len(origin.axes) - 2))  # a grouped product's stack
            contracted = (len(batch) + p["product"].transposed,)
        else:
            return
        axes = origin.along(contracted)
        others = origin.along([a for a in range(len(origin.axes)) if a not in contracted])
        if axes and axes.isdisjoint(others):
            stacked = [a + 1 for a in origin.picked | origin.along(batch) if a < min(axes)]
            stack_ndim = min(max(stacked, default=0), len(origin.shape) - 2)
            found = Usage(tuple(sorted(axes)), stack_ndim, fused)
            (self.products if fused else self.others).setdefault(origin.weight, found)

    def _move(self, eqn: Any, origin: _Origin) -> _Origins:
        p, name = eqn.params, eqn.primitive.name
        if name in UNCHANGING:
            return [origin]
        if name == "transpose":
            return [origin.having(origin.axes[axis] for axis in p["permutation"])]
        if name == "unstack":
            return [origin.without(p["axis"])] * len(eqn.outvars)
        if name == "gather":
            old, kept = eqn.invars[0].aval.shape, after_gather(eqn, range(len(origin.axes)), -1)
            axes = after_gather(eqn, origin.axes, frozenset[int]())
            cut = [a for a, size in enumerate(p["slice_sizes"]) if size < old[a] or a not in kept]
            return [self._indexed(origin.having(axes, cut), is_lookup=True)]
        if name not in ("slice", "dynamic_slice", "split", "rev", *_RESHAPES):
            return []
        old, news = eqn.invars[0].aval.shape, [v.aval.shape for v in eqn.outvars]
        if name in _RESHAPES:
            same = math.prod(old) == math.prod(news[0]) and (
                name == "squeeze" or not p.get("dimensions")
            )
            return [origin.having(_regrouped(origin, old, news[0]))] if same else []
        for new in news:
            cut = [axis for axis, size in enumerate(new) if size < old[axis]]
            self._indexed(origin.having(origin.axes, cut), is_lookup=False)
        ones = ([a for a, size in enumerate(new) if size == 1 < old[a]] for new in news)
        return [origin.having(origin.axes, picked) for picked in ones]

    def _indexed(self, origin: _Origin, is_lookup: bool) -> _Origin | None:
        """Records indexing. A gather that leaves one axis whole is an embedding lookup."""
        whole = tuple(axis for axis in range(len(origin.shape)) if axis not in origin.picked)
        if not whole or not origin.picked:
            return origin
        if is_lookup and len(whole) == 1:
            self.lookups.setdefault(
                origin.weight, Usage(whole, max(0, min(whole[0], len(origin.shape) - 2)), False)
            )
            return None
        self.others.setdefault(origin.weight, Usage(whole, 0, False))
        return origin


_RESHAPES = ("reshape", "squeeze", "broadcast_in_dim")


def _regrouped(origin: _Origin, old: Sequence[int], new: Sequence[int]) -> list[frozenset[int]]:
    """After a reshape, an axis runs along the old ones whose range of strides it overlaps."""

    def spans(shape: Sequence[int]) -> list[tuple[int, int]]:
        return list(itertools.pairwise(itertools.accumulate(shape, operator.mul, initial=1)))

    return [
        origin.along([a for a, (lo, hi) in enumerate(spans(old)) if max(lo, low) < min(hi, high)])
        for low, high in spans(new)
    ]
