"""Outlines: models and weights with a `jax.ShapeDtypeStruct` in place of each array."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax import ShapeDtypeStruct

from jaxint4.checkpoints.files.source import Source, locate
from jaxint4.checkpoints.loading import load_abstract
from jaxint4.checkpoints.native import store as native
from jaxint4.core.checks import Location, local_path
from jaxint4.models.files import Files


def read_outline(location: Location, revision: str | None = None) -> Any:
    """Returns what `load` would, with shapes for arrays. Of a hub model it fetches no weights."""
    if not (path := local_path(location)).is_file():
        return load_abstract(locate(location, [native.MANIFEST], revision, tokenizer=False))
    if path.suffix.lower() != ".json":
        raise ValueError(f"{path} is not a config.json. Give that, or the checkpoint's folder.")
    if path.name == "config.json":
        return read_outline(path.parent, revision)
    # Under any other name, the files beside it belong to some other model.
    with tempfile.TemporaryDirectory() as alone:
        Files().with_json("config.json", Source(path.parent).json(path.name)).write(Path(alone))
        return read_outline(alone)


def has_weights(source: Source) -> bool:
    """Whether the folder holds weights now. An index of absent shards is not enough."""
    return any(source.folder.glob("*.safetensors")) or (source.folder / native.ARRAYS).is_dir()


def once_per_shape[T](fn: Callable[[Any], T]) -> Callable[[Any], T]:
    """Returns a cached `fn` that sees only a weight's outline. A model repeats a few shapes."""
    remembered = functools.cache(lambda tree, leaves: fn(tree.unflatten(leaves)))

    def call(weight: Any) -> T:
        leaves, tree = jax.tree.flatten(weight)
        return remembered(tree, tuple(ShapeDtypeStruct(x.shape, x.dtype) for x in leaves))

    return call
