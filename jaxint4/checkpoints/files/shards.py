"""Writing safetensors files one tensor at a time. The library would hold a whole file first."""

import collections
import json
import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from jaxint4.checkpoints.files.checksums import memory_of
from jaxint4.checkpoints.files.tensors import INDEX, SINGLE, TYPES

SHARD_BYTES = 1 << 30
_HEADER_BYTES = 256 << 10
_ENTRY_BYTES = 128  # the most that a header takes for a matrix, beside its name
_MOST_WAITING = 4  # tensors: one packed layer
_TYPE_NAMES = {dtype: name for name, dtype in TYPES.items()}


class _File:
    """The header is written last, into space reserved at the start. Spaces fill what is left."""

    def __init__(self, path: Path, room: int, metadata: dict[str, str] | None = None) -> None:
        self.path, self.names, self.size = path, list[str](), 0
        self._header: dict[str, Any] = {"__metadata__": {"format": "pt"} | (metadata or {})}
        self._start = self._end = room + -room % 64
        self._left, self._odd = room - _ENTRY_BYTES, dict[str, np.ndarray]()
        path.touch()

    def takes(self, name: str, tensor: np.ndarray) -> bool:
        fits = self.size + tensor.nbytes <= SHARD_BYTES and len(name) + _ENTRY_BYTES <= self._left
        return fits or not self.names

    def add(self, name: str, tensor: np.ndarray) -> None:
        self.names.append(name)
        self.size, self._left = self.size + tensor.nbytes, self._left - len(name) - _ENTRY_BYTES
        if tensor.nbytes % 8:  # written last, or it would misalign the tensors after it
            self._odd[name] = tensor
        else:
            self._append(name, tensor)

    def finish(self) -> None:
        for name in sorted(self._odd, key=lambda name: -self._odd[name].itemsize):
            self._append(name, self._odd.pop(name))
        header = json.dumps(self._header, separators=(",", ":")).encode().ljust(self._start - 8)
        self._write(0, len(header).to_bytes(8, "little") + header)

    def _append(self, name: str, tensor: np.ndarray) -> None:
        offsets = [self._end - self._start, self._end - self._start + tensor.nbytes]
        kind = _TYPE_NAMES[tensor.dtype]
        self._header[name] = {"dtype": kind, "shape": tensor.shape, "data_offsets": offsets}
        self._write(self._end, memory_of(tensor))
        self._end += tensor.nbytes

    def _write(self, start: int, data: bytes | memoryview) -> None:
        with self.path.open("rb+") as file:
            file.seek(start)
            file.write(data)
            if hasattr(os, "posix_fadvise"):  # makes Linux start writing to the disk now
                os.posix_fadvise(file.fileno(), start, len(data), os.POSIX_FADV_DONTNEED)


def write_file(path: Path, tensors: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    room = sum(len(name) + _ENTRY_BYTES for name in [json.dumps(metadata), *tensors])
    file = _File(path, room, metadata)
    for name, tensor in tensors.items():
        file.add(name, tensor)
    file.finish()


def write_tensors(folder: Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    """Writes one file, or shards and an index. Each tensor goes out while the next is made."""
    files = [_File(folder / "0", _HEADER_BYTES)]

    def add(name: str, tensor: np.ndarray) -> None:
        if not files[-1].takes(name, tensor):
            files[-1].finish()
            files.append(_File(folder / str(len(files)), _HEADER_BYTES))
        files[-1].add(name, tensor)

    with ThreadPoolExecutor(1) as writer:
        waiting = collections.deque[Future[None]]()
        for name, tensor in tensors:
            waiting.append(writer.submit(add, name, tensor))
            if len(waiting) > _MOST_WAITING:
                waiting.popleft().result()
        for write in waiting:
            write.result()
    files[-1].finish()

    places: dict[str, str] = {}
    for number, file in enumerate(files, 1):
        numbered = f"model-{number:05}-of-{len(files):05}.safetensors"
        file.path.rename(folder / (numbered if len(files) > 1 else SINGLE))
        places |= dict.fromkeys(file.names, numbered)
    if len(files) > 1:
        index = {"metadata": {"total_size": sum(x.size for x in files)}, "weight_map": places}
        (folder / INDEX).write_text(json.dumps(index, indent=2))
