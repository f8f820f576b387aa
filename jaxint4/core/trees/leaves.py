"""Walking a tree's weights by path, through Flax's variables."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint4.core._compat import is_variable
from jaxint4.core.arrays.lora import is_lora
from jaxint4.core.arrays.quantized import is_quantized
from jaxint4.core.paths import path_name

_STATE_COLLECTIONS = ("cache/", "batch_stats/")  # linen's


@dataclasses.dataclass
class Leaf:
    """A value in a tree, without Flax's wrapper. A variable that layers share has several names."""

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
    """Reuses the original's NNX variables wherever the value is unchanged, so state is shared."""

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


def is_float(value: Any) -> bool:
    is_array = isinstance(value, jax.Array | np.ndarray)
    return is_quantized(value) or (is_array and jnp.issubdtype(value.dtype, jnp.floating))


def _is_weight(node: Any) -> bool:
    return is_quantized(node) or is_lora(node) or bool(_boxes_of(node))


def _boxes_of(node: Any) -> Any:
    """Returns `core.trees.variables` if the node is a Flax box. Other trees never import Flax."""
    if "flax" not in sys.modules:
        return None
    from jaxint4.core.trees import variables

    return variables if variables.is_box(node) else None
