"""Models whose blocks are made on demand, so that one is in memory at a time."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from jaxint4.calibration import passes
from jaxint4.checkpoints import adapter, dense, native, tensors
from jaxint4.checkpoints.loading import is_adapter, load
from jaxint4.checkpoints.source import Source, locate
from jaxint4.checkpoints.weights import prepare
from jaxint4.core.checks import Location
from jaxint4.core.format import Format
from jaxint4.core.nearest import quantize_array
from jaxint4.models.block import Block
from jaxint4.models.decoder import Model, build_model, default_dtype, weight_shapes
from jaxint4.models.families import parse_config

ROUNDED_TWICE = "rounding twice loses more than rounding once. Start from the float model."


@dataclasses.dataclass(frozen=True)
class Blocks:
    """Stands for a model's `layers`, outside `jit`."""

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
    stored, files = dense.open_tensors(source, files)
    config = parse_config(files.json("config.json"))
    read = dense.open_weights(stored, source, weight_shapes(config))
    paths = build_model(config, lambda path, _: path, "float32", files)

    def fill(tree: Any) -> Any:
        return jax.tree.map(lambda path: prepare(path, read(path), None, None), tree)

    dtype = default_dtype(read(passes.kernel_path(0, "k_proj")).dtype)
    head = dataclasses.replace(fill(passes.head_of(paths)), dtype=dtype)
    return with_blocks(head, Blocks(len(paths.layers), lambda index: fill(paths.layers[index])))


def rounded(model: Model, formats: Mapping[str, Format]) -> Model:
    """Returns the model with each block rounded to nearest when asked for."""

    def make(index: int) -> Block:
        block = model.layers[index]
        kernels = {
            name: quantize_array(getattr(block, name).kernel, formats[path], name=path)
            for name, path in passes.paths_in(index, formats).items()
        }
        return passes.with_kernels(block, kernels)

    return with_blocks(model, Blocks(len(model.layers), make))


def with_blocks(model: Model, blocks: Any) -> Model:
    return dataclasses.replace(model, layers=blocks)
