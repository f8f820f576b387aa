"""The native layout: a manifest, and the arrays in an Orbax checkpoint."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxint4.checkpoints import structure
from jaxint4.checkpoints.checksums import checksums
from jaxint4.checkpoints.source import Source
from jaxint4.core.meshes import place_weight
from jaxint4.core.packing import default_layout
from jaxint4.core.processes import is_leader
from jaxint4.core.sharding import to_host
from jaxint4.core.trees import map_weights, named_leaves
from jaxint4.models.decoder import Model, default_dtype
from jaxint4.models.files import parse_json

MANIFEST = "jaxint4.json"
ARRAYS = "jaxint4.orbax"
VERSION = 1
_CHUNK_BYTES = 8 << 20  # a chunk is read whole, however little of it a process wants
LIBRARY_VERSION = "0.1.0"  # as in pyproject.toml; a checkout that is not installed has no metadata


@dataclasses.dataclass(frozen=True)
class Manifest:
    """What a checkpoint holds.

    Attributes:
        kind: "model", whose tree maps paths to weights, "tree" or "adapter".
        dtype: A model's activation type, if it was not the device's default.
        tree: See `structure.describe`.
        arrays: The shape, type and CRC-32 of each array. Orbax would not notice a changed bit.
    """

    kind: str
    dtype: str | None
    tree: Any
    arrays: list[tuple[tuple[int, ...], str, int]]


def write(tree: Any, folder: Path, kind: str = "tree") -> None:
    from orbax.checkpoint import v1 as orbax

    if isinstance(tree, Model):
        if is_leader():
            tree.files.write(folder)
        chosen = tree.dtype != default_dtype(tree.layers[0].q_proj.kernel.dtype)
        kind, dtype = "model", tree.dtype.name if chosen else None
        tree = {leaf.names[0]: leaf.value for leaf in named_leaves(tree)}
    else:
        dtype = None
    arrays: list[Any] = []
    described = structure.describe(tree, arrays)
    if not arrays:
        raise ValueError("There is nothing to save: the tree holds no arrays.")
    if jax.process_count() > 1:  # Orbax takes what each process holds for itself only as NumPy's
        arrays = [np.asarray(a) if getattr(a, "is_fully_addressable", True) else a for a in arrays]
    sums = zip(arrays, checksums(arrays), strict=True)
    manifest = Manifest(kind, dtype, described, [(a.shape, a.dtype.name, crc) for a, crc in sums])
    context = orbax.Context()
    context.array.saving.use_compression = False  # it saves little here, and slows each load
    context.array.saving.storage_options.chunk_byte_size = _CHUNK_BYTES
    with context:
        orbax.save(folder / ARRAYS, arrays)
    if not is_leader():
        return
    # Orbax writes the absolute path here, and people publish checkpoints.
    (folder / ARRAYS / "commit_success.txt").write_text("Complete.\n")
    versions = {"version": VERSION, "library_version": LIBRARY_VERSION}
    (folder / MANIFEST).write_text(json.dumps({"layout": "jaxint4"} | versions | vars(manifest)))


def read_manifest(source: Source) -> Manifest:
    path = source.folder / MANIFEST
    entries = parse_json(path.read_bytes(), path)
    version, fields = entries.get("version"), [f.name for f in dataclasses.fields(Manifest)]
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"{source} has checkpoint version {version}, from jaxint4 "
            f"{entries.get('library_version')}, which is newer than this release's version "
            f"{VERSION}. Upgrade jaxint4."
        )
    if missing := [name for name in ("version", *fields) if name not in entries]:
        raise ValueError(f"{path} is damaged: it has no {missing[0]!r}.")
    return Manifest(*(entries[name] for name in fields))


def read_tree(source: Source, manifest: Manifest, mesh: Mesh | None = None) -> Any:
    from orbax.checkpoint import v1 as orbax

    source.fetch([f"{ARRAYS}/*"])
    try:
        arrays = orbax.load(source.folder / ARRAYS, _destinations(manifest, mesh))
        for index, checksum in enumerate(checksums(arrays)):
            if checksum != manifest.arrays[index][2]:
                raise ValueError(f"array {index} does not match its checksum.")
        return structure.rebuild(manifest.tree, arrays)
    except Exception as error:  # Orbax raises the base class for a short file
        reason = str(error.__cause__ or error).partition("\n")[0][:300]
        raise ValueError(f"{source} is truncated or damaged: {reason}") from error


def raw_bytes(array: Any) -> np.ndarray:
    """Returns an array's or a random key's memory, as uint8."""
    if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return np.ascontiguousarray(to_host(array)).reshape(-1).view(np.uint8)


def _destinations(manifest: Manifest, mesh: Mesh | None) -> list[Any]:
    """Where Orbax is to put each array: in memory, or in the pieces that `shard` would cut."""
    if mesh is None:
        return [np.empty(shape, dtype) for shape, dtype, _ in manifest.arrays]
    arrays = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype, _ in manifest.arrays]
    outline = structure.rebuild(manifest.tree, arrays)
    placed = map_weights(lambda n, w: place_weight(n, w, mesh, layout=default_layout()), outline)
    places = dict(zip(map(id, jax.tree.leaves(outline)), jax.tree.leaves(placed), strict=True))
    return [places[id(array)] for array in arrays]
