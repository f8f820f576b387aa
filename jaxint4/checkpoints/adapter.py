"""An adapter's folder: the factors, the tokenizer, and which base they belong on.

It is a native checkpoint of the kind "adapter". Nothing in it comes from the training data.
"""

import contextlib
import dataclasses
import hashlib
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxint4.checkpoints import native, structure, tensors
from jaxint4.checkpoints.checks import adapts
from jaxint4.checkpoints.foreign import packed
from jaxint4.checkpoints.source import Source
from jaxint4.core.array import is_quantized
from jaxint4.core.format import Format
from jaxint4.core.lora import LoraArray, base_of, is_lora
from jaxint4.core.meshes import with_factors_placed
from jaxint4.core.paths import list_names
from jaxint4.core.processes import is_leader
from jaxint4.core.trees import map_weights, named_leaves
from jaxint4.models.decoder import TABLES, Model

KIND = "adapter"


@dataclasses.dataclass(frozen=True)
class Adapter:
    """What the folder holds.

    Attributes:
        weights: Each adapted path's `LoraArray`, without its base.
        base: A hub id, or an absolute path.
        format: What a float base is rounded to.
        fingerprint: Of the weights that were trained on.
        float_files: A digest of the float files that those were rounded from, if they were.
            Another device may round a few weights the other way, and it is still the same base.
    """

    weights: dict[str, LoraArray]
    base: str
    format: Format | None
    fingerprint: str
    float_files: str | None


def write(model: Model, folder: Path, base: Source) -> None:
    """Writes the adapters of a model that is `base`, rounded to nearest if that is float."""
    leaves = named_leaves(model)
    weights = {
        leaf.names[0]: dataclasses.replace(leaf.value, base=None)  # type: ignore[arg-type]
        for leaf in leaves
        if is_lora(leaf.value)
    }
    fmt = None if is_rounded(base) else kernel_format(model)
    files = _files_digest(base) if fmt else None
    fields = Adapter(weights, str(base), None, fingerprint(model), files)
    described = vars(fields) | {"format": fmt and structure.describe_format(fmt)}
    native.write(described, folder, KIND, version=2 if fmt and fmt != fmt.plain else 1)
    if is_leader():
        model.files.write(folder)


def read(source: Source) -> Adapter:
    if not is_adapter(source):
        raise ValueError(f"{source} is not an adapter's folder.")
    fields = native.read_tree(source, native.read_manifest(source))
    match fields:
        case {"weights": dict(weights), "base": str(), "format": dict() | None as fmt} if weights:
            if all(isinstance(path, str) and is_lora(lora) for path, lora in weights.items()):
                with contextlib.suppress(TypeError):
                    return Adapter(**fields | {"format": fmt and Format(**fmt)})
    raise ValueError(f"{source} is damaged: its {native.MANIFEST} does not describe an adapter.")


def is_adapter(source: Source) -> bool:
    return source.has(native.MANIFEST) and native.read_manifest(source).kind == KIND


def is_rounded(source: Source) -> bool:
    """Whether a checkpoint holds quantized weights."""
    if manifest := native.find_manifest(source):
        return "quantized" in structure.keys_in(manifest.tree)
    return packed.read_settings(source) is not None


def kernel_format(model: Model) -> Format | None:
    bases = (base_of(leaf.value) for leaf in named_leaves(model.layers))
    return next((base.format for base in bases if is_quantized(base)), None)


def check_base(adapter: Adapter, model: Any, source: Source) -> None:
    if fingerprint(model) == adapter.fingerprint:
        return
    same_format = isinstance(model, Model) and kernel_format(model) == adapter.format
    if not (same_format and adapter.float_files and adapter.float_files == _files_digest(source)):
        rounded = f", rounded to {adapter.format}" if adapter.format else ""
        raise ValueError(
            f"{source} is not the base that the adapter was trained on: its weights differ from "
            f"those that {adapter.base} had then{rounded}."
        )


def attach(model: Model, weights: dict[str, LoraArray]) -> Model:
    """Puts each adapter on the weight at its path."""
    model = model.untied() if weights.keys() & TABLES else model
    found = {leaf.names[0]: leaf.value for leaf in named_leaves(model)}
    if odd := [path for path, lora in weights.items() if not adapts(lora, found.get(path))]:
        raise ValueError(f"The adapter and the model disagree about {list_names(odd)}.")
    if taken := [path for path in weights if is_lora(found[path])]:
        raise ValueError(f"These weights have adapters already: {list_names(taken)}.")

    def adapt(path: str, base: Any) -> Any:
        lora = weights.get(path)
        return base if lora is None else with_factors_placed(dataclasses.replace(lora, base=base))

    return map_weights(adapt, model)


def fingerprint(tree: Any) -> str:
    """A digest of all but the adapters, which is the same on every backend."""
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


def _files_digest(source: Source) -> str:
    patterns = native.MANIFEST, *tensors.PATTERNS
    paths = [path for pattern in patterns for path in sorted(source.folder.glob(pattern))]
    if not source.has(native.MANIFEST):  # an index may give its shards any names
        paths += tensors.find_shards(source)
    digest = hashlib.sha256()
    for path in filter(Path.is_file, dict.fromkeys(paths)):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
