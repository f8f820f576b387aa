"""What training needs on a mesh. On one device, these change nothing."""

import itertools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxint4.core.arrays.sharding import DATA, count, place, placed_mesh
from jaxint4.train.loss import FIELDS


def mesh_of(tree: Any) -> Mesh | None:
    return next(filter(None, map(placed_mesh, jax.tree.leaves(tree))), None)


def replicate(tree: Any, mesh: Mesh | None) -> Any:
    """Copies to every device the arrays that are not on the mesh yet, such as step counts."""
    return jax.tree.map(lambda leaf: leaf if placed_mesh(leaf) else place(leaf, mesh), tree)


def shardings(tree: Any) -> Any:
    """A tree's shardings. Keeping them fixed makes a resumed run compile the same program."""
    return jax.tree.map(lambda leaf: leaf.sharding, tree) if mesh_of(tree) else None


def stack_rows(window: tuple[Any, ...], mesh: Mesh | None) -> tuple[Any, ...]:
    """Joins the one-row batches that `Batches` gives, so that each device along "data" has a row.

    Any remaining rows run one at a time, sharded along the sequence instead.
    """
    devices = count(mesh, (DATA,)) if mesh else 1
    if devices == 1 or not all(map(_is_packed_row, window)):
        return window
    groups = itertools.batched(window, devices)
    return tuple(b for rows in groups for b in ([_joined(rows)] if len(rows) == devices else rows))


def _is_packed_row(batch: Any) -> bool:
    is_packed = isinstance(batch, Mapping) and batch.keys() == set(FIELDS)
    return is_packed and {np.shape(v) for v in batch.values()} == {(1, np.size(batch["tokens"]))}


def _joined(rows: tuple[Any, ...]) -> dict[str, np.ndarray]:
    """Zeros are padding in every field."""
    length = max(np.size(row["tokens"]) for row in rows)

    def padded(field: Any) -> np.ndarray:
        return np.pad(field, ((0, 0), (0, length - np.size(field))))

    return {name: np.concatenate([padded(row[name]) for row in rows]) for name in FIELDS}
