"""Writing a checkpoint into a folder so that a failure loses nothing."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from jaxint4.checkpoints import card
from jaxint4.checkpoints.files import swap, tensors
from jaxint4.checkpoints.files.source import matching
from jaxint4.checkpoints.foreign import packed, peft
from jaxint4.checkpoints.native import store as native
from jaxint4.core.processes import is_leader, wait_for_all
from jaxint4.models import files

_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_NATIVE = (native.ARRAYS, native.MANIFEST)
_SMALL_FILES = tuple(dict.fromkeys(pattern.partition("/")[0] for pattern in files.PATTERNS))
_LIST = ".jaxint4-files"  # lists the optional files that we wrote, to tell them from the user's
_FOREIGN = (*tensors.PATTERNS, *packed.SIDE_FILES, peft.CONFIG, peft.WEIGHTS, peft.BASE)
_WEIGHTS = (tensors.SINGLE, tensors.INDEX, native.MANIFEST, peft.WEIGHTS)


def own_entries(folder: Path) -> list[Path]:
    """Lists a checkpoint's files and folders. The one that marks it as complete comes last."""
    patterns = _NATIVE + _SMALL_FILES + _FOREIGN
    if (folder / native.MANIFEST).exists():
        patterns = _NATIVE + _SMALL_FILES * (native.kind_of(folder) != "tree")
    entries = matching(folder, (*patterns, _LIST))
    cards = list(filter(card.is_ours, (folder / name for name in card.NAMES)))
    if cards or (folder / native.MANIFEST).exists():
        listed = (folder / _LIST).read_text().split("\0") if (folder / _LIST).is_file() else []
        added = {name.partition("/")[0] for name in _optional_files(folder) if name not in listed}
        entries = [path for path in entries if path.name not in added]
    entries += cards
    entries.sort(key=lambda path: path.name in _WEIGHTS)
    return entries if entries and entries[-1].name in _WEIGHTS else []


def _optional_files(folder: Path) -> list[str]:
    paths = matching(folder, (*files.OPTIONAL, f"{files.TEMPLATES}/*"))
    return [path.relative_to(folder).as_posix() for path in paths]


def check_writable(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"{nearest} is a file, and a checkpoint needs a folder.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise PermissionError(f"{nearest} is not writable.")


def check_destination(folder: Path, overwrite: bool, is_model: bool = True) -> None:
    """Raises if a save to this folder would be refused."""
    check_writable(folder)
    swap.recover(folder)
    if not overwrite and {path.name for path in folder.glob("*")} - {swap.WORK, swap.LOCK}:
        raise FileExistsError(
            f"{folder} is not empty. Choose another folder, or replace the checkpoint in it with "
            "overwrite=True (--force)."
        )
    # These would be replaced, or be taken for a part of the new checkpoint.
    taken = matching(folder, _NATIVE + (_SMALL_FILES + _FOREIGN) * is_model)
    if strays := sorted(set(taken) - set(own_entries(folder))):
        raise FileExistsError(
            f"{strays[0]} is in the way, and is not part of the checkpoint that would be replaced. "
            "Move it, or choose another folder."
        )


def check_apart(folder: Path, source: Path) -> None:
    """Raises if a save to `folder` would replace files that `source` holds or links to."""
    replaced = [folder.resolve() / path.name for path in own_entries(folder)]
    inputs = [source.resolve(), *(path.resolve() for path in source.iterdir())]
    same = folder.exists() and folder.samefile(source)
    if same or any(path.is_relative_to(old) for path in inputs for old in replaced):
        raise FileExistsError(f"{folder} holds the input, which is never replaced.")


@contextlib.contextmanager
def staged(folder: Path, overwrite: bool, is_model: bool = True) -> Iterator[Path]:
    """Yields an empty staging folder. On success, its contents move into `folder` atomically.

    Every process of a job must call this, with a `folder` that they share.
    """
    check_destination(folder, overwrite, is_model)
    wait_for_all("checked")
    with _staged(folder, overwrite, is_model) if is_leader() else contextlib.nullcontext():
        wait_for_all("staged")
        if not swap.staging(folder).is_dir():
            raise FileNotFoundError(f"{folder} must be on a file system that all processes share.")
        yield swap.staging(folder)
        wait_for_all("written")
    wait_for_all("saved")


@contextlib.contextmanager
def _staged(folder: Path, overwrite: bool, is_model: bool) -> Iterator[None]:
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with swap.opened(folder):
            check_destination(folder, overwrite, is_model)
            (staging := swap.staging(folder)).mkdir(parents=True)
            yield
            if optional := _optional_files(staging):
                (staging / _LIST).write_text("\0".join(optional))
            names = ([path.name for path in own_entries(x)] for x in (folder, staging))
            swap.exchange(folder, *names)
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        message = f"{folder} could not be written, and is as it was: {error.strerror}"
        raise OSError(error.errno, message) from error
    finally:
        with contextlib.suppress(OSError):
            for path in created:
                path.rmdir()  # succeeds only if the save left nothing
