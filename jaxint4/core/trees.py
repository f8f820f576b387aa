"""Quantizing and dequantizing arrays, pytrees and Flax models."""

import dataclasses
import functools
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxint4.core.array import is_quantized
from jaxint4.core.calls import Packed, as_arguments, check_call, is_variable, pack
from jaxint4.core.contractions import Usage, trace_usage
from jaxint4.core.format import INT4, Format
from jaxint4.core.lora import base_of, is_lora
from jaxint4.core.nearest import quantize_array
from jaxint4.core.paths import Patterns, as_patterns, list_names, path_name, select

Axes = int | Sequence[int]

# Leaves that are [vocabulary, features], in Flax and in our own models.
TABLES = ("embedding", "embed_tokens", "lm_head")
_STATE_COLLECTIONS = ("cache/", "batch_stats/")  # linen's


def quantize(
    tree: Any,
    fmt: Format = INT4,
    *,
    skip: Patterns = (),
    include: Patterns = (),
    axes: Axes | Mapping[str, Axes] | None = None,
    fn: Callable[..., Any] | None = None,
    args: Any = (),
) -> Any:
    """Rounds an array, or the `kernel` leaves of a tree or NNX model, to the nearest codes.

    The argument is left as it was. Weights that are quantized already keep their format.

    Args:
        tree: An array [..., in, out], or any pytree.
        fmt: The format of the result.
        skip: Globs over paths joined by "/", for weights to leave as they are.
        include: Globs for further weights to take, such as "embedding". A vector is taken only
            by a glob that ends in its own name.
        axes: The axes that a product contracts, or a mapping from globs to those; the first match
            wins. By default the second-last, and an embedding's last. In a tree, weights with
            three or more axes need it or `fn`: -2 for a stack, 0 for [in, heads, dim].
        fn: Traced as `fn(tree, *args)`, to find the linear layers' weights, whatever their names,
            and their axes. Nothing is computed, so shapes can stand for the arrays in `args`.

    Example:
        >>> layer = {"kernel": jnp.ones((64, 8)), "bias": jnp.zeros(8)}
        >>> quantize({"up": layer, "head": layer}, skip="head")["up"]["kernel"]
        QuantizedArray(float32[64, 8], int4 asymmetric, group 64)
    """
    convert = functools.partial(quantize_array, fmt=fmt)
    return map_chosen(convert, tree, skip=skip, include=include, axes=axes, fn=fn, args=args)


def map_chosen(
    convert: Callable[..., Any],
    tree: Any,
    *,
    skip: Patterns = (),
    include: Patterns = (),
    axes: Axes | Mapping[str, Axes] | None = None,
    fn: Callable[..., Any] | None = None,
    args: Any = (),
) -> Any:
    """Puts `convert(weight, axes=, stack_ndim=, name=)` for each weight that `quantize` takes."""
    leaves = named_leaves(tree)
    if any(is_lora(leaf.value) for leaf in leaves):
        raise ValueError("The tree has adapters. Quantize before add_lora, or use merge_lora.")
    traced = traced_axes(tree, fn, args)
    if [leaf.names for leaf in leaves] == [[""]] and hasattr(leaves[0].value, "dtype"):
        if is_quantized(leaves[0].value):
            raise TypeError("The weight is quantized already. Dequantize it to change its format.")
        if skip or include or isinstance(axes, Mapping):
            raise ValueError("Globs select the leaves of a tree, but this is a single array.")
        found = traced[""][:2] if traced and axes is None else (axes, None)
        return convert(leaves[0].value, axes=found[0], stack_ndim=found[1], name="The weight")

    chosen = contracted_axes(_choose(leaves, skip, include, traced), axes, traced)

    def visit(name: str, value: Any) -> Any:
        if name not in chosen:
            return value
        return convert(value, axes=chosen[name][0], stack_ndim=chosen[name][1], name=name)

    return map_weights(visit, tree)


def traced_axes(tree: Any, fn: Callable[..., Any] | None, args: Any) -> dict[str, Usage] | None:
    """By first name, how `fn(tree, *args)` uses each weight that it multiplies or indexes."""
    if fn is None:
        if as_arguments(args):
            raise ValueError("args are the arguments of fn, so they need fn= too.")
        return None
    check_call(fn, tree, args)
    weights = {
        leaf.names[0]: leaf.value
        for leaf in named_leaves(tree)
        if is_matrix(leaf.names[0], leaf.value)
    }

    def run(posing: list[Any], packed: Packed) -> None:
        (own, rest), by_name = packed.unpack(), dict(zip(weights, posing, strict=True))
        fn(map_weights(lambda name, value: by_name.get(name, value), own), *rest)

    found = trace_usage(run, list(weights.values()), pack((tree, as_arguments(args))))
    return {name: usage for name, usage in zip(weights, found, strict=True) if usage}


def linear_names(leaves: list["Leaf"], traced: Mapping[str, Usage]) -> set[str]:
    """The weights of the traced linear layers: not tables, nor state such as a cache."""
    return {
        name
        for leaf in leaves
        for name in leaf.names
        if (usage := traced.get(leaf.names[0]))
        and usage.is_linear
        and not (leaf.is_state or _last(name) in TABLES)
    }


def dequantize(tree: Any, dtype: DTypeLike | None = None) -> Any:
    """Makes every quantized weight dense again, in its original type unless another is given.

    An adapted weight becomes the sum of its base and its update.

    Example:
        >>> dequantize(quantize(jnp.array([0.0, 15.0, 4.2]))).tolist()
        [0.0, 15.0, 4.0]
    """
    return map_weights(
        lambda _, w: w.dequantize(dtype) if is_quantized(w) or is_lora(w) else w, tree
    )


@dataclasses.dataclass
class Leaf:
    """A value in a tree, out of Flax's box. A variable that layers share has several names."""

    names: list[str]
    value: Any
    is_state: bool = False


def named_leaves(tree: Any) -> list[Leaf]:
    """Lists a tree's leaves, each quantized or adapted weight as one."""
    leaves: dict[object, Leaf] = {}
    for position, (path, node) in enumerate(jax.tree.leaves_with_path(tree, _is_weight)):
        boxes = _boxes_of(node)
        key, value = (("box", id(node)), boxes.unbox(node)) if boxes else (position, node)
        name = path_name(path)
        is_state = name.startswith(_STATE_COLLECTIONS) or bool(boxes and boxes.is_state(node))
        leaves.setdefault(key, Leaf([], value, is_state)).names.append(name)
    return list(leaves.values())


def sharing_variables(tree: Any, original: Any) -> Any:
    """Puts back the original's NNX variables where the values are its own, so that state is one."""

    def choose(new: Any, old: Any) -> Any:
        return old if is_variable(old) and new.get_raw_value() is old.get_raw_value() else new

    return jax.tree.map(choose, tree, original, is_leaf=is_variable)


def map_weights(fn: Callable[[str, Any], Any], tree: Any) -> Any:
    """Returns a tree of `fn(first name, value)`, in new Flax boxes that are shared as before."""
    made: dict[int, Any] = {}

    def visit(path: jax.tree_util.KeyPath, node: Any) -> Any:
        if not (boxes := _boxes_of(node)):
            return fn(path_name(path), node)
        if id(node) not in made:
            made[id(node)] = boxes.rebox(node, fn(path_name(path), boxes.unbox(node)))
        return made[id(node)]

    return jax.tree.map_with_path(visit, tree, is_leaf=_is_weight)


def _choose(
    leaves: list[Leaf], skip: Patterns, include: Patterns, traced: Mapping[str, Usage] | None
) -> list[Leaf]:
    arrays = {name: leaf.value for leaf in leaves for name in leaf.names if is_float(leaf.value)}
    wanted = {name for name in arrays if _last(name) == "kernel"}
    if traced is not None:
        wanted = linear_names(leaves, traced)
    for pattern in as_patterns(include, "include"):
        matrices = [n for n, a in arrays.items() if is_matrix(n, a) or _last(n) == _last(pattern)]
        wanted |= select(matrices, pattern, "include")
    # Matrices first, since a long list of names is cut short.
    skipped = select(sorted(arrays, key=lambda name: arrays[name].ndim < 2), skip)
    chosen = [
        leaf
        for leaf in leaves
        if wanted.intersection(leaf.names) and skipped.isdisjoint(leaf.names)
    ]
    if dense := [leaf for leaf in chosen if not is_quantized(leaf.value)]:
        if traced is not None:
            _warn_of_untraced(leaves, wanted | skipped | traced.keys())
        return dense
    if chosen:
        raise ValueError("The weights are quantized already. Dequantize them to change the format.")
    if wanted:
        raise ValueError(f"There is nothing to quantize: skip={skip!r} matches every weight.")
    cause = "is named 'kernel'" if traced is None else "is a matrix that fn multiplies by"
    raise ValueError(
        f"There is nothing to quantize: no float array in the tree {cause}. "
        f"Choose weights with include=, from: {list_names(arrays)}."
    )


def _warn_of_untraced(leaves: list[Leaf], known: set[str]) -> None:
    """Names the layers that would have been quantized without `fn`."""
    matrices = [x for x in leaves if is_float(x.value) and x.value.ndim == 2]
    missed = [
        x.names[0] for x in matrices if known.isdisjoint(x.names) and not is_quantized(x.value)
    ]
    if kernels := [name for name in missed if _last(name) == "kernel"]:
        warnings.warn(
            f"{list_names(kernels)}: left in float, since this call of fn never multiplies by them "
            "as they are. Name them in include= or skip=.",
            stacklevel=5,
        )


def contracted_axes(
    chosen: list[Leaf], axes: Axes | Mapping[str, Axes] | None, traced: Mapping[str, Usage] | None
) -> dict[str, tuple[Axes | None, int | None]]:
    """By first name, each weight's contracted axes and its stack's rank. None is the default."""
    if not chosen:
        return {}
    names = [name for leaf in chosen for name in leaf.names]
    given: dict[str, Axes | None] = {}
    for pattern, value in (axes if isinstance(axes, Mapping) else {"*": axes}).items():
        given = dict.fromkeys(select(names, pattern, "axes"), value) | given

    def of(leaf: Leaf) -> tuple[Axes | None, int | None]:
        name, shape = leaf.names[0], leaf.value.shape
        if explicit := [given[n] for n in leaf.names if given.get(n) is not None]:
            return explicit[0], None
        if traced and name in traced:
            return traced[name].contracted, traced[name].stack_ndim
        if len(shape) > 2:
            raise ValueError(
                f"{name} has shape {shape}, so it may be a stack or an attention projection. Pass "
                "fn= and args= that use it, or say "
                f"which axes are its inputs, as in axes={{{name!r}: -2}} for a stack, or skip it."
            )
        return -1 if _last(name) in TABLES else None, None

    return {leaf.names[0]: of(leaf) for leaf in chosen}


def _last(name: str) -> str:
    return name.rpartition("/")[2]


def is_matrix(name: str, value: Any) -> bool:
    """A bias or a norm's scale is a vector, even where heads or a stack give it more axes."""
    return is_float(base_of(value)) and value.ndim > 1 and _last(name) not in ("bias", "scale")


def is_float(value: Any) -> bool:
    is_array = isinstance(value, jax.Array | np.ndarray)
    return is_quantized(value) or (is_array and jnp.issubdtype(value.dtype, jnp.floating))


def _is_weight(node: Any) -> bool:
    return is_quantized(node) or is_lora(node) or bool(_boxes_of(node))


def _boxes_of(node: Any) -> Any:
    """Returns `core.variables` if the node is a Flax box. Other trees never import Flax."""
    if "flax" not in sys.modules:
        return None
    from jaxint4.core import variables

    return variables if variables.is_box(node) else None
