"""Replacing some of a folder's entries atomically: all or none, even if the process is killed.

The target may be a mount point or a working directory, so it cannot be renamed itself. Files are
staged in a hidden folder inside it: `new` holds those to move in, and `old` those moved out. An
exchange is unfinished while `old` exists and `new` is not empty.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

WORK, LOCK = ".jaxint4-saving", ".jaxint4-lock"
_WAIT_SECONDS = 10  # for an exchange that is still running, which is a few renames


def staging(folder: Path) -> Path:
    return folder / WORK / "new"


@contextlib.contextmanager
def opened(folder: Path, wait: float = 0) -> Iterator[None]:
    """Locks the folder, and rolls back any unfinished exchange on entry and on exit."""
    import filelock

    try:
        lock = filelock.FileLock(folder / LOCK).acquire(wait)
    except filelock.Timeout:
        raise FileExistsError(f"Another save to {folder} is under way.") from None
    with lock:
        try:
            _undo(folder)
            yield
        finally:
            _undo(folder)
            with contextlib.suppress(OSError):
                (folder / LOCK).unlink()


def recover(folder: Path) -> None:
    """Puts back what was there before a save that was killed during its exchange."""
    if _is_half_done(folder):
        with opened(folder, _WAIT_SECONDS):
            pass


def exchange(folder: Path, leaving: Sequence[str], coming: Sequence[str]) -> None:
    """Call it inside `opened`. Each list ends with the name that marks a complete checkpoint.

    The old marker moves out first and the new one in last, so no tool can load a mix of the two.
    """
    work, new, old = folder / WORK, staging(folder), folder / WORK / "old"
    for path, names in {work / "leaving": leaving, work / "coming": coming}.items():
        path.write_bytes(os.fsencode("".join(f"{name}\0" for name in names)))
    _flush(*work.rglob("*"))
    old.mkdir()
    _flush(work)
    for name in reversed(leaving):
        (folder / name).rename(old / name)
    for name in coming:
        (new / name).rename(folder / name)
    _flush(folder)
    if any(new.iterdir()):  # a stray file, such as .DS_Store, would make it look unfinished
        new.rename(work / "stray")


def _is_half_done(folder: Path) -> bool:
    parts = folder / WORK, staging(folder), folder / WORK / "old"
    return all(path.is_dir() and not path.is_symlink() for path in parts) and any(
        parts[1].iterdir()
    )


def _undo(folder: Path) -> None:
    """Rolls back an unfinished exchange. It can be run again if it is itself killed."""
    work, new, old = folder / WORK, staging(folder), folder / WORK / "old"
    if _is_half_done(folder):
        for name in reversed(_names(work / "coming")):
            if os.path.lexists(folder / name) and not os.path.lexists(new / name):
                (folder / name).rename(new / name)
        for name in _names(work / "leaving"):
            if os.path.lexists(old / name):
                (old / name).rename(folder / name)
        _flush(folder)
        old.rmdir()
    if work.is_symlink() or work.is_file():
        work.unlink()
    shutil.rmtree(work, ignore_errors=True)


def _names(path: Path) -> list[str]:
    names = os.fsdecode(path.read_bytes()).split("\0")[:-1] if path.is_file() else [""]
    if any(name in ("", "..") or Path(name).name != name for name in names):
        raise ValueError(f"{path} is not what a save leaves. Remove {path.parent}.")
    return names


def _flush(*paths: Path) -> None:
    for path in paths:
        if os.name == "posix" or path.is_file():  # Windows cannot open a folder
            descriptor = os.open(path, os.O_RDWR if path.is_file() else os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
