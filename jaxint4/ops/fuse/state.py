"""Carrying a function's changes to its NNX arguments out of a trace."""

from typing import Any, NamedTuple

import jax

from jaxint4.core._compat import flax_class, module_attributes
from jaxint4.ops.fuse.views import View

Path = tuple[Any, ...]


class Snapshot(NamedTuple):
    """Each piece of state by path, with the arrays that it holds; each module's attributes."""

    state: dict[Path, tuple[Any, list[Any]]]
    attributes: list[tuple[Any, dict[str, Any]]]


class Changes(NamedTuple):
    """What was done since a snapshot. A module is identified by its index in the snapshot.

    Attributes:
        state: Each path that was set, its value, and the arrays that it held before.
        assigned: Attributes that are now other objects, such as a new cache or a Python counter.
    """

    state: list[tuple[Path, Any, list[Any]]]
    assigned: list[tuple[int, str, Any]]
    deleted: list[tuple[int, str]]


def snapshot(tree: Any) -> Snapshot:
    return Snapshot(
        _state(tree), [(module, module_attributes(module)) for module in _modules(tree)]
    )


def changes(tree: Any, before: Snapshot) -> Changes:
    state = [
        (path, now, before.state.get(path, (None, []))[1])
        for path, (now, _) in _state(tree).items()
    ]
    found = Changes([change for change in state if _differs(*change[1:])], [], [])
    for place, (module, old) in enumerate(before.attributes):
        now = module_attributes(module)
        found.deleted.extend((place, name) for name in old if name not in now)
        found.assigned.extend(
            (place, name, value)
            for name, value in now.items()
            if name not in old or (value is not old[name] and not _is_like(value, old[name]))
        )
    return found


def without_unchanged(changed: Changes) -> Changes:
    """Drops state that one of Flax's transforms returned unchanged."""
    state = [change for change in changed.state if _differs(*change[1:])]
    for leaf in jax.tree.leaves((state, changed.assigned)):
        if isinstance(leaf, View):
            raise ValueError(
                f"The function changes or moves {leaf.name}, which is quantized or adapted. "
                "Fuse the loss alone, and take gradients and update outside it."
            )
    return changed._replace(state=[(path, now, []) for path, now, _ in state])


def apply(tree: Any, changed: Changes) -> None:
    if not any(changed):
        return
    from flax import nnx

    modules = _modules(tree) if changed.assigned or changed.deleted else []
    for place, name in changed.deleted:
        vars(modules[place]).pop(name, None)  # a shared module comes twice
    for place, name, value in changed.assigned:
        is_data = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
        setattr(modules[place], name, nnx.data(value) if is_data else value)
    nnx.update(_objects(tree), nnx.from_flat_state([change[:2] for change in changed.state]))


def _differs(now: Any, old: list[Any]) -> bool:
    return list(map(id, jax.tree.leaves(now))) != list(map(id, old))


def _is_like(now: Any, old: Any) -> bool:
    """Whether at most arrays were replaced, so that updating the state is enough."""
    if len({jax.tree.structure(now), jax.tree.structure(old)}) > 1:
        return False
    pairs = zip(jax.tree.leaves(now), jax.tree.leaves(old), strict=True)
    return all(a is b or (isinstance(a, jax.Array) and isinstance(b, jax.Array)) for a, b in pairs)


def _state(tree: Any) -> dict[Path, tuple[Any, list[Any]]]:
    if not (objects := _objects(tree)):
        return {}
    from flax import nnx

    state = nnx.to_flat_state(nnx.state(objects))
    return {path: (value, jax.tree.leaves(value)) for path, value in state}


def _modules(tree: Any) -> list[Any]:
    """In the pytree's order, which is the same inside a trace and outside it."""
    kind, found = flax_class("nnx", "Pytree"), list[Any]()

    def note(node: Any) -> bool:
        if isinstance(node, kind):
            found.append(node)
        return False

    jax.tree.leaves(tree, is_leaf=note)
    return found


def _objects(tree: Any) -> list[Any]:
    if not (pytree := flax_class("nnx", "Pytree")):
        return []
    kinds = pytree, flax_class("nnx", "Variable")
    nodes = jax.tree.leaves(tree, lambda node: isinstance(node, kinds))
    return [node for node in nodes if isinstance(node, kinds)]
