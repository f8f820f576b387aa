"""Writing a checkpoint into a folder so that a failure loses nothing."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from jaxint4.checkpoints import card, native, tensors
from jaxint4.checkpoints.foreign import packed, peft
from jaxint4.core.processes import is_leader, wait_for_all
from jaxint4.models import files

_STAGING, _LOCK = ".jaxint4-saving", ".jaxint4-lock"
_FOREIGN = (*packed.SIDE_FILES, peft.CONFIG, peft.WEIGHTS, peft.BASE)
_OWN = (*files.NAMES, *tensors.PATTERNS, native.ARRAYS, native.MANIFEST, *_FOREIGN)
_WEIGHTS = (tensors.SINGLE, tensors.INDEX, native.MANIFEST, peft.WEIGHTS)


def own_entries(folder: Path) -> list[Path]:
    """What a save would replace. The entry that marks a whole checkpoint comes last."""
    entries = [path for pattern in _OWN for path in folder.glob(pattern)]
    entries += filter(card.is_ours, (folder / name for name in card.NAMES))
    return sorted(entries, key=lambda path: path.name in _WEIGHTS)


def check_destination(folder: Path, overwrite: bool) -> None:
    """Raises if a save to this folder would be refused."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"{nearest} is a file, and a checkpoint needs a folder.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise PermissionError(f"{nearest} is not writable.")
    if not overwrite and {path.name for path in folder.glob("*")} - {_STAGING, _LOCK}:
        raise FileExistsError(
            f"{folder} is not empty. Choose another folder, or replace the checkpoint in it with "
            "overwrite=True (--force)."
        )
    own = own_entries(folder)
    if own and own[-1].name not in _WEIGHTS:
        raise FileExistsError(f"{own[0]} is in the way, and is not part of a whole checkpoint.")


def check_apart(folder: Path, source: Path) -> None:
    """Raises if a save to `folder` would replace files that `source` holds or links to."""
    replaced = [folder.resolve() / path.name for path in own_entries(folder)]
    inputs = [source.resolve(), *(path.resolve() for path in source.iterdir())]
    same = folder.exists() and folder.samefile(source)
    if same or any(path.is_relative_to(old) for path in inputs for old in replaced):
        raise FileExistsError(f"{folder} holds the input, which is never replaced.")


@contextlib.contextmanager
def staged(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Gives an empty folder whose entries, once all are written, move into `folder`.

    It lies inside `folder`, which may be a mount point or someone's working directory. The
    processes of a job must all see the same `folder`, and all come here.
    """
    check_destination(folder, overwrite)
    wait_for_all("checked")
    with _staged(folder, overwrite) if is_leader() else contextlib.nullcontext():
        wait_for_all("staged")
        if not (folder / _STAGING).is_dir():
            raise FileNotFoundError(f"{folder} must be on a file system that all processes share.")
        yield folder / _STAGING
        wait_for_all("written")
    wait_for_all("saved")


@contextlib.contextmanager
def _staged(folder: Path, overwrite: bool) -> Iterator[None]:
    import filelock

    created, staging = not folder.exists(), folder / _STAGING
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / _LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise FileExistsError(f"Another save to {folder} is under way.") from None
    with lock:
        try:
            check_destination(folder, overwrite)
            shutil.rmtree(staging, ignore_errors=True)  # left by a save that was killed
            staging.mkdir()
            yield
            _flush(staging)
            _swap(staging, folder)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            with contextlib.suppress(OSError):
                (folder / _LOCK).unlink()
                if created:
                    folder.rmdir()  # succeeds only if the save left nothing


def _flush(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb+") as file:
            os.fsync(file.fileno())


def _swap(staging: Path, folder: Path) -> None:
    """The old mark leaves first and the new one comes last, so no mixture ever loads."""
    replaced = Path(tempfile.mkdtemp(prefix="replaced-", dir=folder))
    moves = [(path, replaced / path.name) for path in reversed(own_entries(folder))]
    moves += [(path, folder / path.name) for path in own_entries(staging)]
    try:
        for old, new in moves:
            old.rename(new)
    except BaseException:
        for old, new in reversed(moves):
            if os.path.lexists(new) and not os.path.lexists(old):
                new.rename(old)
        replaced.rmdir()
        raise
    shutil.rmtree(replaced)
