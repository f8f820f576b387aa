"""Writing tensors as safetensors files, one shard at a time.

huggingface_hub's splitter needs every tensor up front, so it would hold the whole float model.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import safetensors.numpy

from jaxint4.checkpoints.files.tensors import INDEX, SINGLE

SHARD_BYTES = 1 << 30


@contextlib.contextmanager
def os_errors(kind: type[Exception]) -> Iterator[None]:
    """Raises an OSError where a library reports one, such as a full disk, only in its message."""
    try:
        yield
    except kind as error:
        if not (code := re.search(r"(?:os error |os_error_code=')(\d+)", str(error), re.I)):
            raise
        raise OSError(int(code[1]), os.strerror(int(code[1]))) from error


def write_file(path: Path, tensors: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    # The library ignores strides, and makes its file readable by the owner alone.
    tensors = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    path.touch()
    mode = path.stat().st_mode
    with os_errors(safetensors.SafetensorError):
        safetensors.numpy.save_file(tensors, path, {"format": "pt"} | metadata)
    with contextlib.suppress(PermissionError):  # some file systems have no modes
        path.chmod(mode)


def write_tensors(folder: Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    """Writes one file, or shards and an index."""
    shard, shard_of, sizes = dict[str, np.ndarray](), dict[str, int](), [0]
    for name, tensor in tensors:
        if shard and sizes[-1] + tensor.nbytes > SHARD_BYTES:
            write_file(folder / str(len(sizes)), shard, {})
            shard.clear()
            sizes.append(0)
        shard[name], shard_of[name] = np.ascontiguousarray(tensor), len(sizes)
        sizes[-1] += tensor.nbytes
    count = len(sizes)
    write_file(folder / (SINGLE if count == 1 else str(count)), shard, {})
    if count > 1:  # the names include the count, which is known only now
        names = {n: f"model-{n:05}-of-{count:05}.safetensors" for n in range(1, count + 1)}
        for number, name in names.items():
            (folder / str(number)).rename(folder / name)
        weight_map = {name: names[number] for name, number in shard_of.items()}
        index = {"metadata": {"total_size": sum(sizes)}, "weight_map": weight_map}
        (folder / INDEX).write_text(json.dumps(index, indent=2))
