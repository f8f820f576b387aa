"""What an adapter records of its base, so that it can find it again and refuse any other.

An adapter's folder is made to be shared, so it names a local base by its folder's name alone.
The whole path stays on this machine, in the user's state folder.
"""

import contextlib
import dataclasses
import hashlib
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxint4.checkpoints.files import tensors
from jaxint4.checkpoints.files.source import Source, locate
from jaxint4.checkpoints.native import store as native
from jaxint4.checkpoints.native import structure
from jaxint4.core.arrays.lora import base_of
from jaxint4.core.arrays.quantized import is_quantized
from jaxint4.core.formats.format import Format
from jaxint4.core.processes import is_leader
from jaxint4.core.trees.leaves import named_leaves
from jaxint4.core.user_folders import user_folder
from jaxint4.models.decoder import Model

_ADAPTER_FILES = native.MANIFEST, "config.json", "adapter_model.safetensors"
_MOVED = "If it has moved, give it as the model, with this folder as the adapter."


@dataclasses.dataclass(frozen=True)
class Base:
    """An adapter's record of its base model.

    Attributes:
        base: A hub id, or a folder's name. Releases up to 0.2.0 wrote an absolute path.
        format: What a float base is quantized to as it is loaded.
        fingerprint: A digest of the weights that were trained on.
        float_files: A digest of files that are known to give those weights. Another device may
            round a few weights the other way, and it is still the same base.
        revision: The commit of a base on the hub.
    """

    base: str
    format: Format | None
    fingerprint: str
    float_files: str | None
    revision: str | None = None

    def to_json(self) -> dict[str, Any]:
        fields = vars(self) | {"format": self.format and structure.describe_format(self.format)}
        return {key: value for key, value in fields.items() if value or key != "revision"}

    @classmethod
    def from_json(cls, fields: Any, adapter: Source) -> "Base":
        match fields:
            case {"base": str(), "fingerprint": str(), "format": dict() | None as fmt}:
                with contextlib.suppress(TypeError):
                    if isinstance(fields.get("revision"), str | None):
                        return cls(**fields | {"format": fmt and Format(**fmt)})
        raise ValueError(f"{adapter} is damaged: it does not describe its base.")

    def remember(self, source: Source, adapter: Path) -> None:
        """Records a local base's path in the user's state folder, for the adapter just written."""
        if source.hub_id or not is_leader():
            return
        try:
            (note := self._path_file(adapter)).parent.mkdir(parents=True, exist_ok=True)
            (new := note.with_suffix(f".{os.getpid()}")).write_bytes(os.fsencode(source.folder))
            new.replace(note)
        except OSError as error:
            warnings.warn(
                f"The base's path could not be noted ({error}). Unless the base is next to the "
                "adapter, give it as the model when you load the adapter.",
                stacklevel=2,
            )

    def find(self, adapter: Source) -> Source:
        """Looks where this machine last saw the base, then beside the adapter, then by its name."""
        if not self.revision:
            with contextlib.suppress(OSError):
                if (
                    noted := Path(os.fsdecode(self._path_file(adapter.folder).read_bytes()))
                ).is_dir():
                    return locate(noted)
        return find_by_name(self.base, self.revision, adapter)

    def check(self, model: Any, source: Source) -> None:
        if fingerprint(model) == self.fingerprint:
            return
        same_format = isinstance(model, Model) and kernel_format(model) == self.format
        if not (same_format and self.has_files_of(source)):
            rounded = f", rounded to {self.format}" if self.format else ""
            raise ValueError(
                f"{source} is not the base that the adapter was trained on: its weights differ "
                f"from those that {self.base} had then{rounded}."
            )

    def has_files_of(self, source: Source) -> bool:
        return self.float_files is not None and self.float_files == files_digest(source)

    def _path_file(self, adapter: Path) -> Path:
        """Where the base's path is kept: one file per adapter, as bases can share a fingerprint."""
        contents = _digest(adapter / name for name in _ADAPTER_FILES)
        return user_folder("state") / "bases" / contents[:32]


def describe(model: Model, source: Source, fmt: Format | None, digest_files: bool) -> Base:
    """Returns the record of a base that came from `source`, rounded to `fmt` if that is given."""
    files = files_digest(source) if digest_files else None
    return Base(source.name, fmt, fingerprint(model), files, source.revision)


def find_by_name(name: str, revision: str | None, adapter: Source) -> Source:
    if (beside := adapter.folder.parent / name).is_dir() and not beside.samefile(adapter.folder):
        return locate(beside)
    try:
        return locate(name, revision=None if Path(name).is_dir() else revision)
    except OSError as error:
        raise FileNotFoundError(f"The base of {adapter} is missing: {error} {_MOVED}") from error


def kernel_format(model: Model) -> Format | None:
    bases = (base_of(leaf.value) for leaf in named_leaves(model.layers))
    return next((base.format for base in bases if is_quantized(base)), None)


def fingerprint(tree: Any) -> str:
    """Returns a digest of all weights except adapters, which is the same on every backend."""
    # A head that was untied to be adapted repeats the embedding, and counts once.
    digests: dict[bytes, None] = {}
    for leaf in named_leaves(tree):
        weight, digest = base_of(leaf.value), hashlib.sha256()
        if is_quantized(weight):
            weight = weight.with_layout("panels")
            if weight.format.rotation:
                digest.update(f"rotation {weight.format.rotation}".encode())
        elif np.ndim(weight) == 1 and jax.dtypes.issubdtype(weight.dtype, np.floating):
            weight = np.asarray(weight, np.float32)  # norms take the activations' type
        for array in jax.tree.leaves(weight):
            digest.update(native.raw_bytes(array).data)
        digests[digest.digest()] = None
    return hashlib.sha256(b"".join(digests)).hexdigest()


def files_digest(source: Source) -> str:
    patterns = native.MANIFEST, *tensors.PATTERNS
    paths = [path for pattern in patterns for path in sorted(source.folder.glob(pattern))]
    if not source.has(native.MANIFEST):  # an index may give its shards any names
        paths += tensors.find_shards(source)
    return _digest(paths)


def _digest(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in filter(Path.is_file, dict.fromkeys(paths)):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
