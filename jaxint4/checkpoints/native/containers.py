"""`load(like=...)`: restoring a tree's container classes, which a checkpoint does not store."""

import dataclasses
import statistics
from typing import Any

from jaxint4.core.arrays.lora import is_lora
from jaxint4.core.paths import list_names
from jaxint4.core.trees.leaves import map_weights, named_leaves

Shapes = dict[str, tuple[int, ...]]


def in_containers(tree: Any, like: Any) -> Any:
    """Returns the leaves of `tree`, found by their paths, in the containers of `like`."""
    leaves = named_leaves(tree)
    found = {leaf.names[0]: leaf.value for leaf in leaves}
    if len(found) < len(leaves):
        twice = statistics.mode(leaf.names[0] for leaf in leaves)
        raise ValueError(f"Two leaves have the path {twice}, so like cannot tell them apart.")
    # Layers may share a variable, which an NNX state holds under one of their names.
    wanted = {}
    for leaf in named_leaves(like):
        if leaf.value is not None:  # `partition` leaves variables that hold nothing
            wanted[leaf.names[0]] = leaf.value
        if shared := [found.pop(name) for name in leaf.names if name in found]:
            found[leaf.names[0]] = shared[0]
    for name in [name for name in wanted if f"{name}/base" in found and name not in found]:
        if not is_lora(wanted[name]):
            raise ValueError(
                f"{name} was saved from an NNX state, which lacks an adapter's scale. Give like "
                "the same adapters, or save the model itself."
            )
        parts = {part: found.pop(f"{name}/{part}", None) for part in ("base", "a", "b")}
        found[name] = dataclasses.replace(wanted[name], **parts)
    shapes = [{name: _shape(x) for name, x in side.items()} for side in (found, wanted)]
    check_shapes(shapes[0], shapes[1], "like")
    return map_weights(lambda name, _: found.get(name), like)


def _shape(value: Any) -> tuple[int, ...]:
    """Numbers, and the placeholders that `partition` leaves, count as scalars."""
    return getattr(value, "shape", ())


def check_shapes(found: Shapes, wanted: Shapes, what: str) -> None:
    if odd := [path for path in found | wanted if found.get(path) != wanted.get(path)]:
        raise ValueError(f"The checkpoint and {what} disagree about {list_names(odd)}.")
