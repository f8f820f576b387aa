"""A run's folder: its checkpoints, its lock, its metrics and its plot.

The folder may hold the user's own files too, and only what a run wrote is ever replaced. Orbax's
checkpoint manager is not used for that reason: it deletes a step's folder with all that is in it.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxint4.checkpoints.files import swap
from jaxint4.checkpoints.files.source import Source
from jaxint4.checkpoints.folder import check_writable
from jaxint4.checkpoints.loading import load
from jaxint4.checkpoints.native import store as native
from jaxint4.checkpoints.saving import save
from jaxint4.core.processes import is_leader, wait_for_all
from jaxint4.train import history
from jaxint4.train.state import Record, State, from_saved, to_saved

CHECKPOINTS = "checkpoints"
RESUME_ADVICE = "Resume it as it was started, or train in another folder."
_MARK = ".jaxint4-run"  # shows that the metrics are ours, before the first checkpoint
_PARTS = native.MANIFEST, native.ARRAYS, swap.WORK, swap.LOCK


class RunFolder:
    """Keeps only the newest checkpoint. An old one is deleted once the next one is complete.

    Args:
        identity: The settings that must match for a run to resume this one.
        probe: Given a step, returns numbers that identify the optimizer; see `Steps.probe`.
        on_save: Called with each state that has been saved.

    Attributes:
        latest: This run's checkpoint, once it has one.
        has_probe: Whether the checkpoint that was resumed has those numbers. 0.2.0 stored none.
    """

    def __init__(
        self,
        path: Path,
        identity: dict[str, Any],
        probe: Callable[[int], list[float]],
        on_save: Callable[[State], None],
    ) -> None:
        self._path, self._saved = path, path / CHECKPOINTS
        self._identity, self._probe, self._on_save = identity, probe, on_save
        self.latest: Path | None = None
        self.has_probe = self._holds_old_run = False

    @contextlib.contextmanager
    def opened(self, start: State, resume: bool) -> Iterator[State]:
        """Locks the folder, and yields the state to start or resume from."""
        import filelock

        check_run_folder(self._path, resume)
        wait_for_all("checked")
        self._saved.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self._saved / f".lock{jax.process_index() or ''}")
            held = lock.acquire(blocking=False)
        except filelock.Timeout:
            raise FileExistsError(f"Another run is training in {self._path}.") from None
        with held:
            (self._path / _MARK).touch()
            self._rotate()
            self.latest = newest_checkpoint(self._path) if resume else None
            self._holds_old_run = not self.latest and (self._path / history.METRICS).exists()
            state = self._read(self.latest, start) if self.latest else start
            self.write_metrics(state.history)
            try:
                yield state
            finally:
                if not self._holds_old_run:
                    history.write_plot(self._path, state.history)

    def save(self, state: State) -> None:
        path = self._saved / f"step-{state.step}"
        if path == self.latest:
            return
        about = {"identity": self._identity, "probe": self._probe(state.step)}
        save(to_saved(state) | about, self._saved / f"next-{state.step}")
        self._rotate()
        self.latest = path
        self._on_save(state)
        if self._holds_old_run:
            self._holds_old_run = False
            self.write_metrics(state.history)
            history.write_plot(self._path, state.history)

    def write_metrics(self, records: Sequence[Record], *, append: bool = False) -> None:
        """A run that is being replaced keeps its metrics for as long as it keeps its checkpoint."""
        if not self._holds_old_run:
            history.write_metrics(self._path, records, append=append)

    def _rotate(self) -> None:
        """Replaces all older checkpoints, even another run's, with a complete new one."""
        wait_for_all("saved")
        for new in filter(_is_ours, _numbered(self._path, "next") if is_leader() else []):
            if _is_complete(new):
                for old in filter(_is_ours, _numbered(self._path, "step")):
                    _remove(old)
                new.rename(new.with_name(new.name.replace("next", "step")))
            else:
                _remove(new)
        wait_for_all("settled")

    def _read(self, path: Path, start: State) -> State:
        saved, ours = load(path), self._identity
        theirs, probed = saved.pop("identity"), saved.pop("probe", None)
        different = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
        self.has_probe = probed is not None
        if self.has_probe and not different:
            found = self._probe(saved["step"])
            if not np.allclose(found, probed, rtol=1e-3, atol=1e-12, equal_nan=True):
                different = ["learning rate, schedule or optimizer"]
        if different:
            raise ValueError(
                f"The run in {self._path} had a different {', '.join(different)}. {RESUME_ADVICE}"
            )
        return from_saved(saved, start)


def holds_run(folder: Path) -> bool:
    return (folder / _MARK).exists() or newest_checkpoint(folder) is not None


def check_run_folder(folder: Path, resume: bool) -> None:
    """Raises if a run in this folder could replace a file that jaxint4 did not write."""
    check_writable(folder / CHECKPOINTS)
    taken = _numbered(folder, "next") + _numbered(folder, "step")
    if holds_run(folder):
        latest = newest_checkpoint(folder) if resume else None
        ahead = (path for path in taken if not latest or _number(path) > _number(latest))
        taken = [x for x in ahead if not (_is_ours(x) and set(os.listdir(x)) <= set(_PARTS))]
    else:
        taken += filter(os.path.lexists, (folder / history.METRICS, folder / history.PLOT))
    if taken:
        raise FileExistsError(
            f"{taken[0]} is in the way, and is not wholly from a run of jaxint4, so it is never "
            "replaced. Move it, or train in another folder."
        )


def newest_checkpoint(folder: Path) -> Path | None:
    return next(filter(_is_complete, reversed(_numbered(folder, "step"))), None)


def _numbered(folder: Path, word: str) -> list[Path]:
    paths = (folder / CHECKPOINTS).glob("*")
    return sorted((x for x in paths if re.fullmatch(f"{word}-[0-9]+", x.name)), key=_number)


def _number(path: Path) -> int:
    return int(path.name.partition("-")[2])


def _is_complete(path: Path) -> bool:
    """Whether this is a run's checkpoint. Someone may have saved a model under such a name."""
    if native.kind_of(path) != "tree":
        return False
    tree = native.read_manifest(Source(path)).tree
    return {"identity", "history"} <= {str(key) for key, _ in tree.get("dict", ())}


def _is_ours(path: Path) -> bool:
    """Whether this is a complete checkpoint, or what a killed process left of one."""
    is_remnant = path.is_dir() and set(os.listdir(path)) <= set(_PARTS[1:])
    return not path.is_symlink() and (is_remnant or _is_complete(path))


def _remove(path: Path) -> None:
    for part in (path / name for name in _PARTS):  # the manifest first, so that no remnant loads
        shutil.rmtree(part) if part.is_dir() else part.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # a file that someone put there stays
        path.rmdir()
