"""JAX's persistent compilation cache, kept in the user's cache folder."""

import contextlib
import glob
import os
import re
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jaxint4.core.user_folders import user_folder

MOST_BYTES = 512 << 20
_UNREADABLE = "Error reading persistent compilation cache entry for '(.*?)': "


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    """Turns the cache on for one command, unless the user has set it up already."""
    folder, show, start = None, warnings.showwarning, time.time() - 2  # file times are coarse
    # Only a job's first process writes the cache, and processes that disagree on a hit can hang.
    is_job = bool(os.environ.get("JAX_COORDINATOR_ADDRESS"))
    if jax.config.jax_compilation_cache_dir is None and not is_job:
        with contextlib.suppress(OSError):
            folder = user_folder("cache")
    if folder is None:
        yield
        return

    def on_warning(message: Warning | str, *details: Any) -> None:
        """JAX never overwrites a damaged entry. Its warning names only the function."""
        if not (damaged := re.match(_UNREADABLE, str(message))):
            return show(message, *details)
        with contextlib.suppress(OSError):
            for entry in folder.glob(f"{glob.escape(damaged[1])}-*-cache"):
                entry.unlink(missing_ok=True)

    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    warnings.filterwarnings("ignore", "Error writing persistent compilation cache")  # a full disk
    warnings.filterwarnings("always", _UNREADABLE)
    warnings.showwarning = on_warning  # type: ignore[assignment]
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            if folder.stat().st_mtime >= start:
                _trim(folder)


def _trim(folder: Path) -> None:
    """Deletes the least recently used entries that exceed the limit.

    `jax_compilation_cache_max_size` would scan the folder for every entry that it writes, which
    takes far longer than compiling a small function once there are thousands.
    """
    entries, total = [(path.stat(), path) for path in folder.glob("*-cache")], 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_atime):
        if (total := total + status.st_size) > MOST_BYTES:
            path.unlink(missing_ok=True)
