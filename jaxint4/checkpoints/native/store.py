"""The native layout: a manifest, and the arrays in an Orbax checkpoint."""

import contextlib
import dataclasses
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxint4.checkpoints.files.checksums import checksums
from jaxint4.checkpoints.files.source import Source
from jaxint4.checkpoints.native import arrays as stored
from jaxint4.checkpoints.native import structure
from jaxint4.core.arrays.sharding import place, to_host
from jaxint4.core.formats.packing import default_layout
from jaxint4.core.processes import is_leader
from jaxint4.core.progress import Progress
from jaxint4.core.trees.leaves import map_weights, named_leaves
from jaxint4.core.trees.meshes import place_weight
from jaxint4.core.version import __version__
from jaxint4.models.decoder import Model, default_dtype
from jaxint4.models.files import parse_json

MANIFEST = "jaxint4.json"
ARRAYS = "jaxint4.orbax"
VERSION = 3
MOST_MANIFEST_BYTES = 256 << 20
_JSON_DEPTH = 4 * structure.MOST_DEPTH  # a dict takes three levels
DTYPES = ("float32", "bfloat16", "float16")
_KINDS = "model", "tree", "adapter"
_ABOUT = "layout", "version", "library_version", "checksum"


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

    def checksum(self) -> int:
        return zlib.crc32(json.dumps(vars(self)).encode())

    def abstract_arrays(self) -> list[Any]:
        for shape, _, _ in self.arrays:
            if not all(type(length) is int and length > 0 for length in shape):
                raise ValueError(f"an array cannot have the shape {shape}.")
        types = {name: structure.number_type(name) for _, name, _ in self.arrays}
        return [jax.ShapeDtypeStruct(shape, types[name]) for shape, name, _ in self.arrays]


def write(tree: Any, folder: Path, kind: str = "tree", version: int = 1) -> None:
    """Writes the oldest checkpoint version that can hold the tree, but at least `version`."""
    dtype = None
    if isinstance(tree, Model):
        if is_leader():
            tree.files.write(folder)
        chosen = tree.dtype != default_dtype(tree.weight_dtype)
        kind, dtype = "model", tree.dtype.name if chosen else None
        tree = {leaf.names[0]: leaf.value for leaf in named_leaves(tree)}
    arrays: list[Any] = []
    described = structure.describe(tree, arrays)
    if not arrays:
        raise ValueError("There is nothing to save: the tree holds no arrays.")
    if jax.process_count() > 1:  # Orbax accepts process-local arrays only as NumPy arrays
        arrays = [np.asarray(a) if getattr(a, "is_fully_addressable", True) else a for a in arrays]
    sums = zip(arrays, checksums(arrays), strict=True)
    manifest = Manifest(kind, dtype, described, [(a.shape, a.dtype.name, crc) for a, crc in sums])
    if any(key in structure.ADDED for key in structure.keys_in(described)):
        version = max(version, 2)
    about = "jaxint4", version, __version__, manifest.checksum()
    text = json.dumps(dict(zip(_ABOUT, about, strict=True)) | vars(manifest))

    with _explained("This tree would not load again, so it is not saved"):
        if len(text) > MOST_MANIFEST_BYTES:
            raise ValueError(f"its numbers and text take over {MOST_MANIFEST_BYTES >> 20} MiB.")
        structure.rebuild(described, manifest.abstract_arrays())
    stored.write(folder / ARRAYS, arrays)
    if is_leader():
        (folder / MANIFEST).write_text(text)


def find_manifest(source: Source) -> Manifest | None:
    return read_manifest(source) if source.has(MANIFEST) else None


def kind_of(folder: Path) -> str | None:
    """What the native checkpoint in a folder holds; None if there is none, or it is damaged."""
    try:
        return read_manifest(Source(folder)).kind
    except (ValueError, OSError):
        return None


def read_manifest(source: Source) -> Manifest:
    path = source.folder / MANIFEST
    entries = parse_json(source.read(MANIFEST, MOST_MANIFEST_BYTES), path, _JSON_DEPTH)
    version, fields = entries.get("version"), [f.name for f in dataclasses.fields(Manifest)]
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"{source} has checkpoint version {version}, from jaxint4 "
            f"{entries.get('library_version')}, which is newer than this release's version "
            f"{VERSION}. Upgrade jaxint4."
        )
    with _explained(f"{path} is damaged"):
        if missing := [name for name in ("version", *fields) if name not in entries]:
            raise ValueError(f"it has no {missing[0]!r}.")
        if unknown := entries.keys() - {*_ABOUT, *fields}:
            raise ValueError(f"it has the unknown entry {min(unknown)!r}.")
        manifest = Manifest(*(entries[name] for name in fields))
        if version not in range(1, VERSION + 1) or manifest.kind not in _KINDS:
            raise ValueError(f"there is no version {version!r} of the kind {manifest.kind!r}.")
        if manifest.dtype not in (None, *DTYPES):
            raise ValueError(f"a model cannot have the dtype {manifest.dtype!r}.")
        if "checksum" in entries and entries["checksum"] != manifest.checksum():  # 0.1.0 had none
            raise ValueError("it does not match its checksum.")
    return manifest


def read_abstract(source: Source, manifest: Manifest) -> Any:
    """Returns the tree with a `jax.ShapeDtypeStruct` for each array, from the manifest alone."""
    with _explained(f"{source.folder / MANIFEST} is damaged"):
        return structure.rebuild(manifest.tree, manifest.abstract_arrays())


def read_tree(
    source: Source, manifest: Manifest, mesh: Mesh | None = None, progress: Progress | None = None
) -> Any:
    read_abstract(source, manifest)  # finds most damage before any array is fetched
    source.fetch([f"{ARRAYS}/*"])
    with _explained(f"{source} is truncated or damaged"):
        wanted = manifest.abstract_arrays() if mesh is None else _sharded_arrays(manifest, mesh)
        sums = [crc for _, _, crc in manifest.arrays]
        arrays = stored.read(source.folder / ARRAYS, wanted, sums, progress)
        return structure.rebuild(manifest.tree, arrays)


def raw_bytes(array: Any) -> np.ndarray:
    """Returns an array's or a random key's memory, as uint8."""
    if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return np.ascontiguousarray(to_host(array)).reshape(-1).view(np.uint8)


def _sharded_arrays(manifest: Manifest, mesh: Mesh) -> list[Any]:
    """Returns the abstract arrays, with the shardings that `shard` would give them."""
    arrays = manifest.abstract_arrays()
    tree = structure.rebuild(manifest.tree, arrays)
    placed = map_weights(lambda n, w: place_weight(n, w, mesh, layout=default_layout()), tree)
    places = dict(zip(map(id, jax.tree.leaves(tree)), jax.tree.leaves(placed), strict=True))
    found = (places.get(id(array), array) for array in arrays)
    return [array if array.sharding else place(array, mesh) for array in found]


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    """Turns the many errors of malformed JSON, and TensorStore's long ones, into one line."""
    try:
        yield
    except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
        reason = str(error).partition("\n")[0].partition(" [source locations")[0][:400]
        raise ValueError(f"{what}: {reason}") from error
