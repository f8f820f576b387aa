"""Handing freed memory back between stages, whose arrays differ too much in size to reuse it."""

import ctypes
import platform


def release_freed() -> None:
    """Only glibc needs this: it would keep a stage's gigabytes beside those of the next."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
