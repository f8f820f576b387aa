"""A list of arrays as an Orbax checkpoint.

Orbax writes it. Reading goes straight to TensorStore, which holds the data: that needs no second
copy of the arrays, and trusts none of Orbax's own metadata.
"""

import contextlib
import logging
import math
import os
import re
import sys
import threading
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxint4.checkpoints.files import checksums
from jaxint4.checkpoints.files.tensors import aligned_empty
from jaxint4.core.processes import is_leader
from jaxint4.core.progress import Progress

_CHUNK_BYTES = 8 << 20  # a chunk is read whole, however little of it a process wants
_INDEX_BYTES = 1 << 30
_READERS = 4
_LAST_WRITE_SECONDS = 5


def write(folder: Path, arrays: list[Any]) -> None:
    from orbax.checkpoint import v1 as orbax

    context = orbax.Context()
    saving = context.array.saving
    saving.use_ocdbt = saving.use_zarr3 = True
    saving.use_compression = False  # it saves little here, and slows each load
    saving.storage_options.chunk_byte_size = _CHUNK_BYTES
    try:
        with context, _without_repeated_errors():
            orbax.save(folder, arrays)
    except ValueError as error:  # TensorStore reports a full disk only in its message
        if not (code := re.search(r"(?:OS error |os_error_code=')(\d+)", str(error))):
            raise
        raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
    if is_leader():  # Orbax writes the absolute path here, and people publish checkpoints
        (folder / "commit_success.txt").write_text("Complete.\n")


def read(
    folder: Path,
    abstract: Sequence[jax.ShapeDtypeStruct],
    sums: Sequence[int],
    progress: Progress | None = None,
) -> list[Any]:
    """Returns NumPy arrays, or JAX arrays if `abstract` has shardings. Checksums are verified."""
    import tensorstore as ts

    _check_size(folder, sum(x.size * x.dtype.itemsize for x in abstract))
    base = {"driver": "file", "path": f"{folder / 'state'}/"}
    # Without a cache, each array would decode the index of all the arrays again.
    cache = ts.Context({"cache_pool": {"total_bytes_limit": _INDEX_BYTES}})
    store = ts.KvStore.open({"driver": "ocdbt", "base": base}, context=cache).result()

    def opened(index: int) -> Any:
        spec, wanted = {"driver": "zarr3", "fill_missing_data_reads": False}, abstract[index]
        found = ts.open(spec, kvstore=store / f"{index}/", read=True).result()
        chunk = math.prod(filter(None, found.chunk_layout.write_chunk.shape or ()))
        if (found.shape, found.dtype.numpy_dtype) != (wanted.shape, wanted.dtype):
            raise ValueError(f"array {index} is not of the shape and type in the manifest.")
        if chunk > max(wanted.size, _CHUNK_BYTES):
            raise ValueError(f"array {index} claims chunks larger than itself.")
        return found

    def read_whole(index: int) -> tuple[np.ndarray, int]:
        array = aligned_empty(abstract[index].shape, abstract[index].dtype, fresh=1 << 20)
        ts.array(array, copy=False, write=True).write(opened(index)).result()
        return array, zlib.crc32(checksums.memory_of(array))

    def read_shards(index: int) -> tuple[Any, None]:
        found, wanted = opened(index), abstract[index]
        return jax.make_array_from_callback(
            wanted.shape, wanted.sharding, lambda at: found[at].read().result()
        ), None

    on_mesh, arrays, found_sums = abstract[0].sharding is not None, [], []
    with ThreadPoolExecutor(_READERS) as pool:
        indices = range(len(abstract))
        for array, crc in map(read_shards, indices) if on_mesh else pool.map(read_whole, indices):
            arrays.append(array)
            found_sums.append(crc)
            if progress:
                progress(len(arrays), len(abstract))
    for index, crc in enumerate(checksums.checksums(arrays) if on_mesh else found_sums):
        if crc != sums[index]:
            raise ValueError(f"array {index} does not match its checksum.")
    return arrays


@contextlib.contextmanager
def _without_repeated_errors() -> Iterator[None]:
    """Keeps a failed save from printing many tracebacks besides the error that it raises.

    Orbax's threads log each failure and keep writing, and TensorStore then reports each write
    that finds its event loop closed.
    """

    def has_no_traceback(record: logging.LogRecord) -> bool:
        return not record.exc_info

    log, before, hook = logging.getLogger("absl"), set(threading.enumerate()), sys.unraisablehook
    log.addFilter(has_no_traceback)
    sys.unraisablehook = lambda x: str(x.exc_value) == "Event loop is closed" or hook(x)
    try:
        yield
    except Exception:
        for thread in set(threading.enumerate()) - before:
            if type(thread).__module__.startswith("orbax"):
                thread.join(_LAST_WRITE_SECONDS)
        raise
    finally:
        log.removeFilter(has_no_traceback)
        sys.unraisablehook = hook


def _check_size(folder: Path, wanted: int) -> None:
    """Refuses a manifest that asks for more bytes than the files hold. Nothing is compressed."""
    paths = [path for path in folder.rglob("*") if not path.is_dir()]
    if odd := [path for path in paths if not path.is_file()]:
        raise ValueError(f"{odd[0]} is not a regular file.")
    if wanted > (held := sum(path.stat().st_size for path in paths)):
        raise ValueError(f"its arrays need {wanted:,} bytes, and {folder.name} has {held:,}.")
