"""Safetensors files as Hugging Face lays them out: one file, or shards and an index."""

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from jaxint4.checkpoints.source import Source
from jaxint4.models.files import parse_json

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
PATTERNS = (SINGLE, INDEX, "model-*-of-*.safetensors")
SHARD_BYTES = 1 << 30

# A tensor's shape, and the types that it may have, as the files spell them.
Spec = tuple[tuple[int, ...], tuple[str, ...]]
FLOATS = ("F32", "BF16", "F16")


class Tensors:
    """Reads tensors one at a time. Opening checks every file's header against its size."""

    def __init__(self, source: Source, single: str = SINGLE) -> None:
        self._files: dict[str, safetensors.safe_open] = {}
        self._paths: dict[str, Path] = {}
        for path in _shards(source, single):
            try:
                # Mapped pages would count as this process's memory until the whole file closed.
                file = safetensors.safe_open(path, "numpy", backend="pread")
            except safetensors.SafetensorError as error:
                raise ValueError(f"{path} is truncated or damaged: {error}") from error
            names = file.keys()
            if repeated := self._files.keys() & names:
                raise ValueError(f"{min(repeated)} is in two shards of {source}.")
            self._files |= dict.fromkeys(names, file)
            self._paths |= dict.fromkeys(names, path)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: self.shape(name) for name in self._files}

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._files[name].get_slice(name).get_shape())

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def type_name(self, name: str) -> str:
        """The type as the file spells it, such as "BF16"."""
        return self._files[name].get_slice(name).get_dtype()

    def __getitem__(self, name: str) -> np.ndarray:
        return self._files[name].get_tensor(name)

    def part(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        """Touches only the pages that hold a slice. The `pread` backend would read them all."""
        with safetensors.safe_open(self._paths[name], "numpy") as file:
            return file.get_slice(name)[index]


def write_file(path: Path, tensors: dict[str, np.ndarray]) -> None:
    try:
        rows = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
        safetensors.numpy.save_file(rows, path, {"format": "pt"})
        path.chmod(path.parent.stat().st_mode & 0o666)  # it is written for its owner alone
    except safetensors.SafetensorError as error:
        raise OSError(f"The weights could not be written: {error}") from error


def write_tensors(folder: Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    """Writes tensors as they come, holding one shard at a time."""
    shard: dict[str, np.ndarray] = {}
    written: list[list[str]] = []
    held = total = 0

    def flush() -> None:
        write_file(folder / str(len(written)), shard)
        written.append(list(shard))
        shard.clear()

    for name, tensor in tensors:
        if shard and held + tensor.nbytes > SHARD_BYTES:
            flush()
            held = 0
        shard[name] = tensor
        held, total = held + tensor.nbytes, total + tensor.nbytes
    flush()

    places: dict[str, str] = {}
    for number, names in enumerate(written):
        numbered = f"model-{number + 1:05}-of-{len(written):05}.safetensors"
        (folder / str(number)).rename(folder / (numbered if len(written) > 1 else SINGLE))
        places |= dict.fromkeys(names, numbered)
    if len(written) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / INDEX).write_text(json.dumps(index, indent=2))


def _shards(source: Source, single: str) -> list[Path]:
    names, index = [single], source.folder / f"{single}.index.json"
    if index.is_file() and not (source.folder / single).is_file():
        places = parse_json(index.read_bytes(), index).get("weight_map")
        if not isinstance(places, dict):
            raise ValueError(f"{index} has no weight_map.")
        names = sorted(set(map(str, places.values())))
        if outside := [name for name in names if Path(name).name != name]:
            raise ValueError(f"{index} points outside its folder, to {outside[0]!r}.")
    source.fetch(names)
    if missing := [name for name in names if not (source.folder / name).is_file()]:
        pickled = " Pickled weights (.bin, .pt) are never read." if missing == [single] else ""
        raise FileNotFoundError(f"{source} has no {', '.join(missing)}.{pickled}")
    return [source.folder / name for name in names]
