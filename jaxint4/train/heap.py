"""Keeping freed memory from one training step to the next, on a CPU.

glibc hands large blocks back to the kernel as soon as they are freed, so each step would fault in
all its activations again. That takes a quarter of a small model's time.
"""

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator

from jaxint4.core.platform import default_platform

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # from malloc.h
_KEEPING = {_TRIM_THRESHOLD: 2**31 - 1, _TOP_PAD: 64 << 20, _MMAP_THRESHOLD: 64 << 20}
# Where glibc's own sliding thresholds end up in a process that frees large blocks.
_USUAL = {_TRIM_THRESHOLD: 64 << 20, _TOP_PAD: 128 << 10, _MMAP_THRESHOLD: 32 << 20}


@contextlib.contextmanager
def kept_heap() -> Iterator[None]:
    """Does nothing on other devices and C libraries, or where the user has tuned malloc."""
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if tuned or default_platform() != "cpu" or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for setting in (*_USUAL.items(), *_KEEPING.items()):  # older versions refuse over 32 MiB
        libc.mallopt(*setting)
    try:
        yield
    finally:
        for setting in _USUAL.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)
