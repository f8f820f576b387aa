"""Reading safetensors files as Hugging Face lays them out: one file, or shards and an index."""

import glob
import json
import math
import mmap
import sys
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors

from jaxint4.checkpoints.files.checksums import memory_of
from jaxint4.checkpoints.files.source import MOST_SETTINGS_BYTES, Source
from jaxint4.core.paths import list_names

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
PATTERNS = (SINGLE, INDEX, "model-*-of-*.safetensors")

# A tensor's shape, and the types that it may have, as the files spell them.
Spec = tuple[tuple[int, ...], tuple[str, ...]]
FLOATS = ("F32", "BF16", "F16")
TYPES = {"BF16": np.dtype(jnp.bfloat16)} | {
    f"{kind.upper()}{bits}": np.dtype(f"<{kind}{bits // 8}")
    for kind in "fiu"
    for bits in (8, 16, 32, 64)[kind == "f" :]
}
_ALIGNMENT = 64  # XLA's CPU backend then uses an array's memory as it is


class _Entry(NamedTuple):
    path: Path
    start: int
    shape: tuple[int, ...]
    type_name: str


class Tensors:
    """Reads tensors one at a time. Opening checks every file's header against its size."""

    def __init__(self, source: Source, single: str = SINGLE) -> None:
        self._entries: dict[str, _Entry] = {}
        for path in find_shards(source, single):
            entries = _read_header(path)
            if repeated := [name for name in entries if name in self._entries]:
                raise ValueError(f"{min(repeated)} is in two shards of {source}.")
            self._entries |= entries

    def rename(self, old: str, new: str) -> None:
        self._entries[new] = self._entries.pop(old)

    def forget(self, name: str) -> None:
        del self._entries[name]

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: entry.shape for name, entry in self._entries.items()}

    def shape(self, name: str) -> tuple[int, ...]:
        return self._entries[name].shape

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def type_name(self, name: str) -> str:
        """The type as the file spells it, such as "BF16"."""
        return self._entries[name].type_name

    def __getitem__(self, name: str) -> np.ndarray:
        return self.read(name)

    def read(self, name: str, index: int | None = None) -> np.ndarray:
        """Reads a tensor, or only one index of its first axis."""
        path, start, shape, _ = self._entries[name]
        tensor = aligned_empty(shape if index is None else shape[1:], self.dtype(name))
        with path.open("rb") as file:
            file.seek(start + (index or 0) * tensor.nbytes)
            if file.readinto(memory_of(tensor)) != tensor.nbytes:
                raise ValueError(f"{path} was truncated while it was being read.")
        return tensor

    def mapped(self, name: str) -> np.ndarray:
        """Memory-maps a tensor, so that copying a slice reads only that slice's pages."""
        path, start, shape, _ = self._entries[name]
        return np.asarray(np.memmap(path, self.dtype(name), "r", start, shape))

    def part(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        return self.mapped(name)[index].copy()

    def dtype(self, name: str) -> np.dtype:
        if (kind := self.type_name(name)) not in TYPES:
            raise ValueError(f"{name} has type {kind}, which is not supported.")
        return TYPES[kind]


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype, fresh: int = 32 << 20) -> np.ndarray:
    """Like `np.empty`, but aligned. Arrays of `fresh` bytes or more get prefaulted pages."""
    size = math.prod(shape) * dtype.itemsize
    if size >= fresh and sys.platform == "linux":  # NumPy's huge pages are slow to fault in a VM
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
        return np.frombuffer(pages, dtype).reshape(shape)
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def find_shards(source: Source, single: str = SINGLE) -> list[Path]:
    names, index = [single], f"{single}.index.json"
    if source.has(index) and not source.has(single):
        places = source.json(index).get("weight_map")
        if not isinstance(places, dict):
            raise ValueError(f"{source.folder / index} has no weight_map.")
        names = sorted(set(map(str, places.values())))
        if outside := [name for name in names if Path(name).name != name]:
            raise ValueError(f"{index} points outside its folder, to {outside[0]!r}.")
        if odd := [name for name in names if not name.endswith(".safetensors")]:
            raise ValueError(f"{index} points to {odd[0]!r}, which is not a safetensors file.")
    source.fetch([glob.escape(name) for name in names])
    if missing := [name for name in names if not (source.folder / name).is_file()]:
        pickled = " Pickled weights (.bin, .pt) are never read." if missing == [single] else ""
        raise FileNotFoundError(f"{source} has no {list_names(missing)}.{pickled}")
    return [source.folder / name for name in names]


def read_metadata(source: Source, single: str) -> dict[str, str]:
    """Returns the metadata in the header of a checkpoint's first file."""
    path = find_shards(source, single)[0]
    _read_header(path)  # for its clearer errors
    with safetensors.safe_open(path, "numpy", backend="pread") as file:
        return file.metadata() or {}


def _read_header(path: Path) -> dict[str, _Entry]:
    """safetensors validates the header, but gives no offsets and cannot read into a buffer."""
    with path.open("rb") as file:
        if (start := file.read(8)) == b"version ":
            raise ValueError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
        if (length := int.from_bytes(start, "little")) > MOST_SETTINGS_BYTES:
            raise ValueError(
                f"{path} is truncated or damaged: its header claims {length:,} bytes, and the "
                f"limit is {MOST_SETTINGS_BYTES >> 20} MiB."
            )
        try:
            with safetensors.safe_open(path, "numpy", backend="pread") as checked:
                names = checked.keys()
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from error
        header = json.loads(file.read(length))
    entries = ((name, header[name]) for name in names)
    return {
        name: _Entry(path, 8 + length + x["data_offsets"][0], tuple(x["shape"]), x["dtype"])
        for name, x in entries
    }
