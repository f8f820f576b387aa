"""A run's folder: its checkpoints, its lock, its metrics and its plot."""

import contextlib
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxint4.checkpoints import native
from jaxint4.checkpoints.folder import check_destination
from jaxint4.checkpoints.loading import load
from jaxint4.checkpoints.saving import save
from jaxint4.core.processes import is_leader, wait_for_all
from jaxint4.finetune import history
from jaxint4.finetune.state import Record, State, from_saved, to_saved

CHECKPOINTS = "checkpoints"


class RunFolder:
    """Only the newest checkpoint is kept, and none goes until the next one is whole.

    Args:
        identity: What a run must repeat to resume this one.

    Attributes:
        latest: This run's checkpoint, once it has one.
    """

    def __init__(self, path: Path, identity: dict[str, Any]) -> None:
        self._path, self._saved, self._identity = path, path / CHECKPOINTS, identity
        self.latest: Path | None = None

    @contextlib.contextmanager
    def opened(self, start: State, resume: bool) -> Iterator[State]:
        """Gives the state to go on from, with the folder locked."""
        import filelock

        check_destination(self._saved, overwrite=True)
        self._saved.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self._saved / f".lock{jax.process_index() or ''}")
            held = lock.acquire(blocking=False)
        except filelock.Timeout:
            raise FileExistsError(f"Another run is training in {self._path}.") from None
        with held:
            self._settle()
            self.latest = newest_checkpoint(self._path) if resume else None
            now = self._read(self.latest, start) if self.latest else start
            self.write_metrics(now.history)
            try:
                yield now
            finally:
                history.write_plot(self._path, now.history)

    def save(self, state: State) -> None:
        path = self._saved / f"step-{state.step}"
        if path != self.latest:
            save(to_saved(state) | {"identity": self._identity}, self._saved / f"next-{state.step}")
            self._settle()
            self.latest = path

    def write_metrics(self, records: Sequence[Record], *, append: bool = False) -> None:
        history.write_metrics(self._path, records, append=append)

    def _settle(self) -> None:
        """Puts a whole new checkpoint in the place of all others, which may be another run's."""
        wait_for_all("saved")
        for new in _numbered(self._saved, "next") if is_leader() else []:
            if _is_whole(new):
                for old in _numbered(self._saved, "step"):
                    _remove(old)
                new.rename(new.with_name(new.name.replace("next", "step")))
            else:
                _remove(new)
        wait_for_all("settled")

    def _read(self, path: Path, start: State) -> State:
        saved, ours = load(path), self._identity
        theirs = saved.pop("identity")
        if odd := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
            raise ValueError(
                f"The run in {self._path} had a different {', '.join(odd)}. "
                "Resume it as it was started, or train in another folder."
            )
        return from_saved(saved, start)


def newest_checkpoint(folder: Path) -> Path | None:
    return next(filter(_is_whole, reversed(_numbered(folder / CHECKPOINTS, "step"))), None)


def _numbered(folder: Path, word: str) -> list[Path]:
    found = [path for path in folder.glob("*") if re.fullmatch(f"{word}-[0-9]+", path.name)]
    return sorted(found, key=lambda path: int(path.name.partition("-")[2]))


def _is_whole(path: Path) -> bool:
    return (path / native.MANIFEST).exists()


def _remove(path: Path) -> None:
    (path / native.MANIFEST).unlink(missing_ok=True)  # first, so that no remnant ever loads
    shutil.rmtree(path)
