"""Models whose blocks are made on demand, so that one is in memory at a time."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from jaxint4.checkpoints import adapter
from jaxint4.checkpoints.files import tensors
from jaxint4.checkpoints.files.source import Source, locate
from jaxint4.checkpoints.foreign import packed
from jaxint4.checkpoints.loading import is_adapter, load
from jaxint4.checkpoints.native import store as native
from jaxint4.checkpoints.weights import ROUNDED_TWICE, prepare
from jaxint4.core.arrays.nearest import quantize_array
from jaxint4.core.checks import Location
from jaxint4.core.formats.format import Format
from jaxint4.models.block import Block
from jaxint4.models.decoder import Model, build_model, default_dtype
from jaxint4.models.families import parse_config
from jaxint4.models.names import kernel_path


@dataclasses.dataclass(frozen=True)
class Blocks:
    """A lazy sequence that replaces a model's `layers`. It works only outside `jit`."""

    count: int
    make: Callable[[int], Block]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Block:
        return self.make(index)

    def __iter__(self) -> Iterator[Block]:
        return map(self.make, range(self.count))


def open_model(location: Location | Source) -> Model:
    """Returns a float model that reads each block from its files when asked for it."""
    source = locate(location, [native.MANIFEST, tensors.INDEX])
    if is_adapter(source):
        raise ValueError(f"{source} holds an adapter. Merge it first.")
    if adapter.is_rounded(source):
        raise ValueError(f"{source} is quantized already, and {ROUNDED_TWICE}")
    files = source.files()
    if source.has(native.MANIFEST) or files.text("config.json") is None:
        return load(location)  # Orbax reads a checkpoint whole

    parse_config(files.json("config.json"))  # before the weights are fetched
    files, read = packed.open_weights(source, files)
    config = parse_config(files.json("config.json"))
    paths = build_model(config, lambda path, _: path, "float32", files)

    def fill(tree: Any) -> Any:
        return jax.tree.map(lambda path: prepare(path, read(path, None), None, None), tree)

    dtype = default_dtype(read(next(iter(paths.layers[0].kernels.values())), None).dtype)
    block = functools.lru_cache(1)(lambda index: fill(paths.layers[index]))
    head = dataclasses.replace(fill(paths.with_blocks(())), dtype=dtype)
    return head.with_blocks(Blocks(len(paths.layers), block))


def rounded(model: Model, formats: Mapping[str, Format]) -> Model:
    """Returns the model with each block rounded to nearest when asked for."""

    def make(index: int) -> Block:
        block = model.layers[index]
        kernels = {
            name: quantize_array(kernel, formats[path], name=path)
            for name, kernel in block.kernels.items()
            if (path := kernel_path(index, name)) in formats
        }
        return block.with_kernels(kernels)

    return model.with_blocks(Blocks(len(model.layers), make))
