"""Carrying what a function does to its NNX arguments out of a trace."""

import sys
from typing import Any

import jax

from jaxint4.ops.fuse.views import View

Path = tuple[Any, ...]
Snapshot = dict[Path, tuple[Any, list[Any]]]


def snapshot(tree: Any) -> Snapshot:
    """By path, each piece of NNX state and the arrays that it holds now."""
    if not (objects := _objects(tree)):
        return {}
    from flax import nnx

    state = nnx.to_flat_state(nnx.state(objects))
    return {path: (value, jax.tree.leaves(value)) for path, value in state}


def changes(tree: Any, before: Snapshot) -> list[tuple[Path, Any, list[Any]]]:
    """Lists the state that was set since a snapshot, with the arrays that it held then."""
    found = [
        (path, now, before.get(path, (None, []))[1]) for path, (now, _) in snapshot(tree).items()
    ]
    return [(path, now, old) for path, now, old in found if _differs(now, old)]


def real(changed: list[tuple[Path, Any, list[Any]]]) -> list[tuple[Path, Any]]:
    """Drops what one of Flax's transforms only handed back."""
    changed = [(path, now, old) for path, now, old in changed if _differs(now, old)]
    for path, now, old in changed:
        if any(isinstance(leaf, View) for leaf in (*old, *jax.tree.leaves(now))):
            raise ValueError(
                f"The function changes or moves {'/'.join(map(str, path[1:]))}, which is quantized "
                "or adapted. Fuse the loss alone, and take gradients and update outside it."
            )
    return [(path, now) for path, now, _ in changed]


def _differs(now: Any, old: list[Any]) -> bool:
    return list(map(id, jax.tree.leaves(now))) != list(map(id, old))


def apply(tree: Any, changed: list[tuple[Path, Any]]) -> None:
    if changed:
        from flax import nnx

        nnx.update(_objects(tree), nnx.from_flat_state(changed))


def _objects(tree: Any) -> list[Any]:
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return []
    kinds = (nnx.Pytree, nnx.Variable)
    nodes = jax.tree.leaves(tree, lambda node: isinstance(node, kinds))
    return [node for node in nodes if isinstance(node, kinds)]
