"""The native layout: a manifest, and the arrays in an Orbax checkpoint."""

import dataclasses
import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from jaxint4.checkpoints import structure
from jaxint4.checkpoints.source import Source
from jaxint4.core.trees import named_leaves
from jaxint4.models.decoder import Model, default_dtype
from jaxint4.models.files import parse_json

MANIFEST = "jaxint4.json"
ARRAYS = "jaxint4.orbax"
VERSION = 1
LIBRARY_VERSION = "0.1.0"  # as in pyproject.toml; a checkout that is not installed has no metadata


@dataclasses.dataclass(frozen=True)
class Manifest:
    """What a checkpoint holds.

    Attributes:
        kind: "model", whose tree maps paths to weights, or "tree".
        dtype: A model's activation type, if it was not the device's default.
        tree: See `structure.describe`.
        arrays: The shape, type and CRC-32 of each array. Orbax would not notice a changed bit.
    """

    kind: str
    dtype: str | None
    tree: Any
    arrays: list[tuple[tuple[int, ...], str, int]]


def write(tree: Any, folder: Path) -> None:
    from orbax.checkpoint import v1 as orbax

    if isinstance(tree, Model):
        tree.files.write(folder)
        chosen = tree.dtype != default_dtype(tree.layers[0].q_proj.kernel.dtype)
        kind, dtype = "model", tree.dtype.name if chosen else None
        tree = {leaf.names[0]: leaf.value for leaf in named_leaves(tree)}
    else:
        kind, dtype = "tree", None
    arrays: list[Any] = []
    described = structure.describe(tree, arrays)
    if not arrays:
        raise ValueError("There is nothing to save: the tree holds no arrays.")
    manifest = Manifest(kind, dtype, described, list(map(_fingerprint, arrays)))
    context = orbax.Context()
    context.array.saving.use_compression = False  # it saves little here, and slows each load
    with context:
        orbax.save(folder / ARRAYS, arrays)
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


def read_tree(source: Source, manifest: Manifest) -> Any:
    from orbax.checkpoint import v1 as orbax

    source.fetch([f"{ARRAYS}/*"])
    try:
        wanted = [np.empty(shape, dtype) for shape, dtype, _ in manifest.arrays]
        arrays = orbax.load(source.folder / ARRAYS, wanted)
        for index, (_, _, checksum) in enumerate(manifest.arrays):
            if _fingerprint(arrays[index])[2] != checksum:
                raise ValueError(f"array {index} does not match its checksum.")
        return structure.rebuild(manifest.tree, arrays)
    except Exception as error:  # Orbax raises the base class for a short file
        reason = str(error.__cause__ or error).partition("\n")[0][:300]
        raise ValueError(f"{source} is truncated or damaged: {reason}") from error


def _fingerprint(array: Any) -> tuple[tuple[int, ...], str, int]:
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return array.shape, array.dtype.name, zlib.crc32(data)
