"""Quantizing and dequantizing arrays, pytrees and Flax models."""

import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from jaxint4.core.arrays.lora import base_of, is_lora
from jaxint4.core.arrays.nearest import quantize_array
from jaxint4.core.arrays.quantized import is_quantized
from jaxint4.core.formats.format import INT4, Format
from jaxint4.core.formats.packing import PANEL
from jaxint4.core.paths import Patterns, as_patterns, list_names, matches, select
from jaxint4.core.trees.calls import JitTree, as_arguments, check_call, to_jit_tree
from jaxint4.core.trees.contractions import Usage, trace_usage
from jaxint4.core.trees.leaves import Leaf, is_float, map_weights, named_leaves

Axes = int | Sequence[int]

# Leaves that are [vocabulary, features], in Flax and in our own models.
TABLES = ("embedding", "embed_tokens", "lm_head", "embed_tokens_per_layer")
# The layers of our own models whose kernels are [experts, in, out].
EXPERTS = ("experts_gate_up_proj", "experts_down_proj")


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

    The argument is left as it was. Weights that are quantized already keep their format. A weight
    with so few outputs that packing would enlarge it stays float, unless `include` names it or
    there is no other.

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
        >>> import jax.numpy as jnp
        >>> layer = {"kernel": jnp.ones((64, 8)), "bias": jnp.zeros(8)}
        >>> quantize({"up": layer, "head": layer}, skip="head")["up"]["kernel"]
        QuantizedArray(float32[64, 8], int4 asymmetric, group 64)
    """
    convert = functools.partial(quantize_array, fmt=fmt)
    return map_chosen(convert, fmt, tree, skip, include, axes, fn, args)


def map_chosen(
    convert: Callable[..., Any],
    fmt: Format,
    tree: Any,
    skip: Patterns,
    include: Patterns,
    axes: Axes | Mapping[str, Axes] | None,
    fn: Callable[..., Any] | None,
    args: Any,
) -> Any:
    """Replaces each weight that `quantize` selects by `convert(w, axes=, stack_ndim=, name=)`."""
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

    wanted = _choose(leaves, skip, include, traced)
    chosen = contracted_axes(wanted, axes, traced)
    globs = as_patterns(include, "include")
    unnamed = {
        x.names[0]: x.value for x in wanted if not any(matches(x.names[0], g) for g in globs)
    }
    enlarged = {name for name in unnamed if _is_enlarged(unnamed[name], *chosen[name], fmt)}
    if len(enlarged) < len(unnamed):
        chosen = {name: found for name, found in chosen.items() if name not in enlarged}

    def visit(name: str, value: Any) -> Any:
        if name not in chosen:
            return value
        return convert(value, axes=chosen[name][0], stack_ndim=chosen[name][1], name=name)

    return map_weights(visit, tree)


def _is_enlarged(weight: Any, axes: Axes | None, stack: int | None, fmt: Format) -> bool:
    """Whether a weight has so few outputs that padding them to a panel undoes the packing."""
    if weight.ndim < 2 or not isinstance(fmt, Format):
        return False
    inputs = {axis % weight.ndim for axis in np.atleast_1d(-2 if axes is None else axes).tolist()}
    first = min(*inputs, weight.ndim - 2) if stack is None else stack
    outputs = math.prod(
        weight.shape[axis] for axis in range(first, weight.ndim) if axis not in inputs
    )
    return 0 < outputs * 8 * weight.dtype.itemsize <= fmt.bits * PANEL


def traced_axes(tree: Any, fn: Callable[..., Any] | None, args: Any) -> dict[str, Usage] | None:
    """How `fn(tree, *args)` uses each weight that it multiplies or indexes, by its first path."""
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

    def run(placeholders: list[Any], packed: JitTree) -> None:
        (own, rest), by_name = packed.unpack(), dict(zip(weights, placeholders, strict=True))
        fn(map_weights(lambda name, value: by_name.get(name, value), own), *rest)

    found = trace_usage(run, list(weights.values()), to_jit_tree((tree, as_arguments(args))))
    return {name: usage for name, usage in zip(weights, found, strict=True) if usage}


def linear_names(leaves: list[Leaf], traced: Mapping[str, Usage]) -> set[str]:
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
        >>> import jax.numpy as jnp
        >>> dequantize(quantize(jnp.array([0.0, 15.0, 4.2]))).tolist()
        [0.0, 15.0, 4.0]
    """
    return map_weights(
        lambda _, w: w.dequantize(dtype) if is_quantized(w) or is_lora(w) else w, tree
    )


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
    """Each weight's contracted axes and stack rank, by its first path. None means the default."""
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
        if len(shape) > 2 and not is_experts(name):
            raise ValueError(
                f"{name} has shape {shape}, so it may be a stack or an attention projection. Pass "
                "fn= and args= that use it, or say "
                f"which axes are its inputs, as in axes={{{name!r}: -2}} for a stack, or skip it."
            )
        return -1 if _last(name) in TABLES else None, None

    return {leaf.names[0]: of(leaf) for leaf in chosen}


def is_experts(name: str) -> bool:
    return _last(name.removesuffix("/kernel")) in EXPERTS


def _last(name: str) -> str:
    return name.rpartition("/")[2]


def is_matrix(name: str, value: Any) -> bool:
    """A bias or a norm's scale is a vector, even where heads or a stack give it more axes."""
    return is_float(base_of(value)) and value.ndim > 1 and _last(name) not in ("bias", "scale")
