"""Adding adapters to a tree, and splitting what trains from what does not."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxint4.core._compat import is_variable
from jaxint4.core.arrays.lora import LoraArray, base_of, is_lora, split_axes
from jaxint4.core.arrays.quantized import is_quantized
from jaxint4.core.paths import Patterns, as_patterns, list_names, matches, path_name, select
from jaxint4.core.trees import quantizing
from jaxint4.core.trees.leaves import Leaf, is_float, map_weights, named_leaves
from jaxint4.core.trees.meshes import with_factors_placed


def add_lora(
    tree: Any,
    rank: int = 16,
    alpha: float | None = None,
    *,
    key: Array | None = None,
    layers: Patterns | None = None,
    skip: Patterns = (),
    rank_stabilized: bool = False,
    dropout: float = 0.0,
    axes: quantizing.Axes | Mapping[str, quantizing.Axes] | None = None,
    compute_dtype: DTypeLike = jnp.bfloat16,
    fn: Callable[..., Any] | None = None,
    args: Any = (),
) -> Any:
    """Puts an adapter on a weight, or on every linear layer of a tree. It starts by adding zero.

    The factors are float32, so that small steps add up. Call it again to give other layers
    another rank.

    Args:
        rank: The inner size of the factors.
        alpha: The update is multiplied by alpha / rank. By default, twice the rank.
        key: Draws the first factor; by default, `jax.random.key(0)`.
        layers: Globs for the weights to adapt, such as "q_proj" or "lm_head". By default, those
            named "kernel", or the linear layers that `fn` shows.
        skip: Globs for weights to leave out of those.
        rank_stabilized: Multiply by alpha / sqrt(rank) instead.
        dropout: The fraction of each adapter's inputs to drop in training.
        axes: As in `quantize`, for dense weights with three or more axes.
        compute_dtype: The type of the adapters' products.
        fn: As in `quantize`, with `args`.

    Example:
        >>> add_lora({"kernel": jnp.ones((64, 8))}, rank=4, alpha=8)
        {'kernel': LoraArray(float32[64,8], rank=4, scale=2)}
    """
    if isinstance(rank, bool) or not isinstance(rank, numbers.Integral) or rank < 1:
        raise ValueError(f"rank must be a whole number, at least 1; got {rank!r}.")
    alpha = 2 * rank if alpha is None else alpha
    if not 0 < alpha < math.inf:
        raise ValueError(f"alpha must be positive and finite, got {alpha!r}.")
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, got {dropout!r}.")
    if jnp.dtype(compute_dtype).name not in ("bfloat16", "float32"):
        raise ValueError(f"compute_dtype must be bfloat16 or float32, got {compute_dtype!r}.")
    scale = float(alpha / (math.sqrt(rank) if rank_stabilized else rank))

    if layers is not None:
        layers = as_patterns(layers, "layers")
        if hasattr(tree, "untied") and _names_a_table(layers, as_patterns(skip, "skip")):
            tree = tree.untied()  # an adapter belongs to the lookup or to the head, never to both
    traced = quantizing.traced_axes(tree, fn, args)
    chosen = _choose(named_leaves(tree), layers, skip, traced)
    given = quantizing.contracted_axes(
        [x for x in chosen if not is_quantized(x.value)], axes, traced
    )
    keys = jax.random.split(jax.random.key(0) if key is None else key, len(chosen))
    key_of = {leaf.names[0]: keys[index] for index, leaf in enumerate(chosen)}

    def adapt(name: str, base: Any) -> Any:
        if name not in key_of:
            return base
        stack, inputs_first, rows, columns = _as_matrix(name, base, *given.get(name, ()))
        shapes = (*stack, rows, rank), (*stack, rank, columns)
        a, b = _initial_factors(key_of[name], shapes, inputs_first)
        base = base if is_quantized(base) else jnp.asarray(base)
        lora = LoraArray(base, a, b, scale, float(dropout), jnp.dtype(compute_dtype))
        return with_factors_placed(lora)

    return map_weights(adapt, tree)


def partition(tree: Any, include: Patterns = ()) -> tuple[Any, Any]:
    """Returns the adapters' factors, as float32, and all the rest. Each has None in the gaps.

    Args:
        include: Globs for further float arrays to train, such as "bias".
    """
    weights = dict(jax.tree.leaves_with_path(tree, lambda x: is_lora(x) or is_quantized(x)))
    plain = [path_name(p) for p, w in weights.items() if is_float(w) and not is_quantized(w)]
    further = select(plain, include, "include")
    if not further and not any(map(is_lora, weights.values())):
        raise ValueError("The tree has no adapters to train. Call add_lora first.")

    def mark(path: Any, node: Any) -> Any:
        marks = jax.tree.map(lambda _: path_name(path) in further, node)
        if not is_lora(node):
            return marks
        a, b = jax.tree.map(lambda _: True, (node.a, node.b))
        return dataclasses.replace(marks, a=a, b=b)

    marks = jax.tree.leaves(jax.tree.map_with_path(mark, tree, is_leaf=is_lora))
    leaves, structure = jax.tree.flatten(tree)
    pairs = list(zip(leaves, marks, strict=True))
    trainable = [jnp.asarray(x, jnp.float32) if trains else None for x, trains in pairs]
    frozen = [None if trains else x for x, trains in pairs]
    return jax.tree.unflatten(structure, trainable), jax.tree.unflatten(structure, frozen)


def combine(trainable: Any, frozen: Any) -> Any:
    """The inverse of `partition`."""
    return jax.tree.map(
        lambda x, y: y if x is None else x, trainable, frozen, is_leaf=lambda x: x is None
    )


def with_dropout(tree: Any, key: Array) -> Any:
    """Returns the tree for one training step: adapters that have dropout draw it from `key`.

    An NNX model shares its variables with the result, so batch statistics and RNGs advance.
    """
    nodes, structure = jax.tree.flatten(tree, lambda node: is_lora(node) or is_variable(node))
    dropping = [i for i, node in enumerate(nodes) if is_lora(node) and node.dropout]
    keys = jax.random.split(key, len(dropping))
    for index, i in enumerate(dropping):
        stack, own = nodes[i].a.shape[:-2], keys[index]
        nodes[i] = dataclasses.replace(nodes[i], key=jax.random.split(own, stack) if stack else own)
    return jax.tree.unflatten(structure, nodes)


def without_lora(tree: Any) -> Any:
    """Returns the tree with each adapter dropped."""
    return map_weights(lambda _, weight: base_of(weight), tree)


def _names_a_table(layers: tuple[str, ...], skip: tuple[str, ...]) -> bool:
    def among(name: str, patterns: tuple[str, ...]) -> bool:
        return any(matches(name, pattern) for pattern in patterns)

    return any(among(name, layers) and not among(name, skip) for name in quantizing.TABLES)


def _choose(leaves: list[Leaf], layers: Patterns | None, skip: Patterns, traced: Any) -> list[Leaf]:
    matrices = [x for x in leaves if quantizing.is_matrix(x.names[0], x.value)]
    names = [name for leaf in matrices for name in leaf.names]
    if names == [""]:  # a lone weight
        wanted = {""}
    elif layers is None and traced is not None:
        wanted = quantizing.linear_names(matrices, traced)
    else:
        wanted = select(names, "kernel" if layers is None else layers, "layers")
    skipped = select(names, skip)
    chosen = [x for x in matrices if wanted.intersection(x.names) and skipped.isdisjoint(x.names)]
    if not chosen:
        raise ValueError("There is nothing to adapt: no layer is both chosen and not skipped.")
    if taken := [leaf.names[0] for leaf in chosen if is_lora(leaf.value)]:
        raise ValueError(f"These weights have adapters already: {list_names(taken)}.")
    if shared := [leaf.names for leaf in chosen if len(leaf.names) > 1]:
        raise ValueError(
            f"{list_names(shared[0])} are one weight, whose adapters would drift apart. Skip it."
        )
    return chosen


def _as_matrix(
    name: str, base: Any, axes: Any = None, stack: int | None = None
) -> tuple[tuple[int, ...], bool, int, int]:
    """Returns a weight's stack shape, whether its rows are its inputs, its rows and columns."""
    if is_quantized(base):
        stack, in_axes = len(base.stack_shape), base.in_axes
    else:
        in_axes = np.lib.array_utils.normalize_axis_tuple(-2 if axes is None else axes, base.ndim)
        if stack is None or max(in_axes) < base.ndim - 1:
            stack = min(*in_axes, base.ndim - 2)
        in_axes = tuple(axis - stack for axis in in_axes)
    _, rows, columns = split_axes(base.ndim, stack, in_axes)
    if not is_quantized(base) and rows[-1] > min(columns, default=0):
        raise ValueError(f"{name} cannot be adapted: its input axes {in_axes} are not together.")
    sizes = [math.prod(base.shape[axis] for axis in side) for side in (rows, columns)]
    return base.shape[:stack], stack + in_axes[0] in rows, sizes[0], sizes[1]


def _initial_factors(key: Array, shapes: Any, inputs_first: bool) -> tuple[Array, Array]:
    """The factor on the input side is uniform within 1/sqrt(inputs), and the other is zero."""
    bound = (shapes[0][-2] if inputs_first else shapes[1][-1]) ** -0.5
    drawn = jax.random.uniform(key, shapes[not inputs_first], jnp.float32, -bound, bound)
    zero = jnp.zeros(shapes[inputs_first], jnp.float32)
    return (drawn, zero) if inputs_first else (zero, drawn)
