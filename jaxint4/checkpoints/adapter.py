"""An adapter's folder: the factors, the tokenizer, and which base they belong on.

It is a native checkpoint of the kind "adapter". Nothing in it comes from the training data.
"""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from jaxint4.checkpoints import bases
from jaxint4.checkpoints.bases import Base
from jaxint4.checkpoints.checks import factors_fit
from jaxint4.checkpoints.files.source import Source
from jaxint4.checkpoints.foreign import packed
from jaxint4.checkpoints.native import store as native
from jaxint4.checkpoints.native import structure
from jaxint4.core.arrays.lora import LoraArray, is_lora
from jaxint4.core.paths import list_names
from jaxint4.core.processes import is_leader
from jaxint4.core.trees.leaves import map_weights, named_leaves
from jaxint4.core.trees.meshes import with_factors_placed
from jaxint4.models.decoder import Model
from jaxint4.models.names import TABLES

KIND = "adapter"


class Adapter(NamedTuple):
    """`weights` has each adapted path's `LoraArray`, without its base."""

    weights: dict[str, LoraArray]
    base: Base


def record(model: Model, source: Source) -> Base:
    """Describes a model's base, which was loaded from `source` and quantized if that is float."""
    fmt = None if is_rounded(source) else bases.kernel_format(model)
    return bases.describe(model, source, fmt, digest_files=fmt is not None)


def write(model: Model, folder: Path, base: Base) -> None:
    weights = {
        leaf.names[0]: dataclasses.replace(leaf.value, base=None)  # type: ignore[arg-type]
        for leaf in named_leaves(model)
        if is_lora(leaf.value)
    }
    version = 3 if base.revision else 2 if base.format and base.format != base.format.plain else 1
    native.write({"weights": weights} | base.to_json(), folder, KIND, version)
    if is_leader():
        model.files.write(folder)


def read(source: Source) -> Adapter:
    if not is_adapter(source):
        raise ValueError(f"{source} is not an adapter's folder.")
    match native.read_tree(source, native.read_manifest(source)):
        case {"weights": dict(weights), **base} if weights:
            if all(isinstance(path, str) and is_lora(lora) for path, lora in weights.items()):
                return Adapter(weights, Base.from_json(base, source))
    raise ValueError(f"{source} is damaged: its {native.MANIFEST} does not describe an adapter.")


def is_adapter(source: Source) -> bool:
    return source.has(native.MANIFEST) and native.read_manifest(source).kind == KIND


def is_rounded(source: Source) -> bool:
    """Whether a checkpoint holds quantized weights."""
    if manifest := native.find_manifest(source):
        return "quantized" in structure.keys_in(manifest.tree)
    return packed.read_settings(source) is not None


def attach(model: Model, weights: dict[str, LoraArray]) -> Model:
    """Puts each adapter on the weight at its path."""
    model = model.untied() if weights.keys() & TABLES else model
    found = {leaf.names[0]: leaf.value for leaf in named_leaves(model)}
    if odd := [path for path, lora in weights.items() if not factors_fit(lora, found.get(path))]:
        raise ValueError(f"The adapter and the model disagree about {list_names(odd)}.")
    if taken := [path for path in weights if is_lora(found[path])]:
        raise ValueError(f"These weights have adapters already: {list_names(taken)}.")

    def adapt(path: str, base: Any) -> Any:
        lora = weights.get(path)
        return base if lora is None else with_factors_placed(dataclasses.replace(lora, base=base))

    return map_weights(adapt, model)
