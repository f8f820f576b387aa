"""What a training run has reached, and its checkpoints."""

import dataclasses
import re
import shutil
import zlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxint4.checkpoints import native
from jaxint4.checkpoints.loading import load
from jaxint4.checkpoints.saving import save
from jaxint4.core.processes import is_leader, wait_for_all
from jaxint4.core.sharding import place, placed_mesh

Record = dict[str, float]


@dataclasses.dataclass(frozen=True)
class State:
    """All that a run needs to go on.

    Attributes:
        batches: How many have been read.
        checksum: Of those batches, to notice other data on resuming.
        history: One record for each step, after one for the start.
    """

    trainable: Any
    optimizer: Any
    step: int = 0
    batches: int = 0
    checksum: int = 0
    history: list[Record] = dataclasses.field(default_factory=lambda: [{"step": 0}])


def checkpoints(folder: Path) -> list[Path]:
    """Returns the checkpoints in a folder, oldest first, with any that a kill left unfinished."""
    found = [path for path in folder.glob("step-*") if re.fullmatch("step-[0-9]+", path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))


def write(state: State, folder: Path, identity: dict[str, Any]) -> None:
    """Adds a checkpoint, and only then removes the older ones."""
    path = folder / f"step-{state.step}"
    if not (path / native.MANIFEST).exists():
        remove([path] if path.exists() else [])
        leaves = jax.tree.leaves((state.trainable, state.optimizer))
        # Orbax's time goes by the number of arrays, so they travel as one.
        arrays = np.concatenate(list(map(native.raw_bytes, leaves)))
        fields = {"trainable": None, "optimizer": None, "arrays": arrays, "identity": identity}
        save(vars(state) | fields, path)
    remove([old for old in checkpoints(folder) if old != path])


def remove(paths: list[Path]) -> None:
    wait_for_all("listed")
    for path in paths if is_leader() else []:
        (path / native.MANIFEST).unlink(missing_ok=True)  # first, so that no remnant ever loads
        shutil.rmtree(path)
    wait_for_all("removed")


def read(start: State, folder: Path, identity: dict[str, Any]) -> State:
    """Returns the newest checkpoint, in the containers of `start`; or `start` if there is none."""
    whole = [path for path in checkpoints(folder) if (path / native.MANIFEST).exists()]
    if not whole:
        return start
    saved = load(whole[-1])
    theirs = saved.pop("identity")
    if odd := [name for name in identity | theirs if identity.get(name) != theirs.get(name)]:
        raise ValueError(
            f"The run in {folder} had a different {', '.join(odd)}. "
            "Resume it as it was started, or train in another folder."
        )
    leaves, tree = jax.tree.flatten((start.trainable, start.optimizer))
    parts = np.split(
        saved.pop("arrays"), np.cumsum([native.raw_bytes(leaf).size for leaf in leaves])[:-1]
    )
    trainable, optimizer = jax.tree.unflatten(tree, map(_like, leaves, parts))
    return State(**saved | {"trainable": trainable, "optimizer": optimizer})


def checksum(tree: Any, start: int = 0) -> int:
    for leaf in jax.tree.leaves(tree):
        start = zlib.crc32(native.raw_bytes(leaf), start)
    return start


def _like(leaf: Array, data: np.ndarray) -> Array:
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        words = _like(jax.random.key_data(leaf), data)
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(leaf))
    array = data.view(leaf.dtype).reshape(leaf.shape)
    if mesh := placed_mesh(leaf):
        return place(array, mesh, leaf.sharding.spec)  # type: ignore[attr-defined]
    return jnp.array(array, device=leaf.sharding if leaf.committed else None)
