"""The finished work of a calibration, kept on disk so that an interrupted run resumes."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from jaxint4.checkpoints.native import structure

_SUFFIX = ".jaxint4-stage"


@dataclasses.dataclass(frozen=True)
class Journal:
    """Without a folder, it keeps nothing.

    Attributes:
        key: A digest of all that the result depends on. Only entries with this key are read.
    """

    folder: Path | None
    key: str = ""

    def open(self) -> None:
        """Makes the folder, and drops the entries of any other run."""
        if self.folder is None:
            return
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds the user's text
        if not os.access(self.folder, os.W_OK):
            raise PermissionError(f"{self.folder} is not writable.")
        for path in self.folder.glob(f"*{_SUFFIX}"):
            if not path.name.startswith(self.key):
                path.unlink()

    def read(self, entry: str) -> Any:
        """Returns the entry's tree, in plain containers, or None if it is absent or damaged."""
        if self.folder is None:
            return None
        try:
            with safetensors.safe_open(self._path(entry), "numpy") as file:
                arrays = [file.get_tensor(str(index)) for index in range(len(file.keys()))]
                return structure.rebuild(json.loads(file.metadata()["tree"]), arrays)
        except (FileNotFoundError, safetensors.SafetensorError):
            return None

    def write(self, entry: str, tree: Any) -> None:
        if self.folder is None:
            return
        arrays: list[Any] = []
        described = {"tree": json.dumps(structure.describe(tree, arrays))}
        named = {str(index): np.array(a, order="C", copy=None) for index, a in enumerate(arrays)}
        partial = self._path("partial")
        try:
            safetensors.numpy.save_file(named, partial, described)
        except safetensors.SafetensorError as error:
            raise OSError(f"Progress could not be kept in {self.folder}: {error}") from error
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(self._path(entry))

    def cached(self, entry: str, compute: Callable[[], Any]) -> Any:
        if (tree := self.read(entry)) is None:
            self.write(entry, tree := compute())
        return tree

    def _path(self, entry: str) -> Path:
        return Path(self.folder or "") / f"{self.key}-{entry}{_SUFFIX}"


def clear(folder: Path) -> None:
    """Removes every entry, and the folder if nothing else is in it."""
    for path in folder.glob(f"*{_SUFFIX}"):
        path.unlink()
    with contextlib.suppress(OSError):
        folder.rmdir()
