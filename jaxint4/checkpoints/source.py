"""Finding a checkpoint: a folder, or a repository on the Hugging Face hub."""

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path

from jaxint4.models import files
from jaxint4.models.files import Files

Location = str | os.PathLike[str]

# Small files that hold other tools' settings.
_MARKS = "adapter_config.json", "quant*_config.json"
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclasses.dataclass(frozen=True)
class Source:
    """A checkpoint's folder. For a hub repository it is in the cache, and fills on demand."""

    folder: Path
    hub_id: str | None = None

    def __str__(self) -> str:
        return self.hub_id or str(self.folder)

    def fetch(self, patterns: Sequence[str]) -> None:
        """Downloads these files too, from the same revision."""
        if self.hub_id and patterns:
            _download(self.hub_id, patterns, revision=self.folder.name)

    def files(self) -> Files:
        paths = (self.folder / name for name in files.NAMES)
        return Files(tuple((path.name, path.read_bytes()) for path in paths if path.is_file()))


def locate(
    location: Location | Source, patterns: Sequence[str] = (), revision: str | None = None
) -> Source:
    """Returns the checkpoint, with its small files and those in `patterns` at hand."""
    if isinstance(location, Source):
        location.fetch(patterns)
        return location
    path = Path(location).expanduser()
    if path.is_dir():
        return Source(path.absolute())
    if path.exists():
        raise NotADirectoryError(f"{path} is a file. Give the folder that holds the checkpoint.")
    if not (isinstance(location, str) and HUB_ID.fullmatch(location)):
        raise FileNotFoundError(f"{path} is neither a folder nor a hub id such as owner/name.")
    return Source(_download(location, [*files.NAMES, *_MARKS, *patterns], revision), location)


def _download(hub_id: str, patterns: Sequence[str], revision: str | None = None) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(hub_id, revision=revision, allow_patterns=list(patterns)))
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        reason = " ".join(str(error).split())
        raise OSError(f"{hub_id} is not a folder, and the hub did not give it: {reason}") from error
