"""Finding a checkpoint: a folder, or a repository on the Hugging Face hub."""

import dataclasses
import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxint4.checkpoints.files import swap
from jaxint4.core.checks import Location, local_path
from jaxint4.models import files
from jaxint4.models.families import text_settings
from jaxint4.models.files import Files, parse_json

# Small files that hold other tools' settings.
_OTHER_CONFIGS = "adapter_config.json", "quant*_config.json"
MOST_SETTINGS_BYTES, MOST_LARGE_BYTES = 16 << 20, 128 << 20
_LARGE_FILES = "tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json", ".index.json"
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclasses.dataclass(frozen=True)
class Source:
    """A checkpoint's folder. For a hub repository it is in the cache, and fills on demand."""

    folder: Path
    hub_id: str | None = None

    def __str__(self) -> str:
        return self.hub_id or str(self.folder)

    @property
    def name(self) -> str:
        """What to call it in files that are shared: the hub id, or the folder's own name."""
        return self.hub_id or Path(os.path.abspath(self.folder)).name

    @property
    def revision(self) -> str | None:
        """The commit on the hub, which is what the cache names the folder after."""
        return self.folder.name if self.hub_id else None

    def fetch(self, patterns: Sequence[str]) -> None:
        """Downloads these files too, from the same revision."""
        if self.hub_id and patterns:
            _download(self.hub_id, patterns, self.revision)

    def has(self, name: str) -> bool:
        """Also true for a broken link, so that it fails when read and is not silently ignored."""
        return os.path.lexists(self.folder / name)

    def read(self, name: str, limit: int | None = None) -> bytes:
        path = self.folder / name
        limit = limit or (MOST_LARGE_BYTES if name.endswith(_LARGE_FILES) else MOST_SETTINGS_BYTES)
        if not path.is_file():  # a pipe or a device would never end
            raise FileNotFoundError(f"{path} is missing, or is not a regular file.")
        if (size := path.stat().st_size) > limit:
            raise ValueError(f"{path} has {size:,} bytes; the limit is {limit >> 20} MiB.")
        return path.read_bytes()

    def json(self, name: str) -> dict[str, Any]:
        """Returns the file's object, or an empty one if there is no such file."""
        return parse_json(self.read(name), self.folder / name) if self.has(name) else {}

    def files(self) -> Files:
        found = (
            path.relative_to(self.folder).as_posix()
            for path in matching(self.folder, files.PATTERNS)
        )
        own = Files(tuple((name, self.read(name)) for name in found))
        if not self.is_multimodal:
            return own
        return own.with_json("config.json", text_settings(own.json("config.json")))

    @property
    def is_multimodal(self) -> bool:
        """Whether it has towers beside the text model. `files` describes the text model alone."""
        return text_settings(settings := self.json("config.json")) is not settings


def matching(folder: Path, patterns: Sequence[str]) -> list[Path]:
    """The entries that match, broken links included."""
    found = (name for pattern in patterns for name in sorted(glob.glob(pattern, root_dir=folder)))
    return [folder / name for name in found]


def locate(
    location: Location | Source,
    patterns: Sequence[str] = (),
    revision: str | None = None,
    *,
    tokenizer: bool = True,
) -> Source:
    """Finds a checkpoint. From the hub, it downloads the config, the tokenizer and `patterns`."""
    if isinstance(location, Source):
        location.fetch(patterns)
        return location
    if not isinstance(location, str | os.PathLike) or location == "":
        raise TypeError(f"A checkpoint is named by a folder or a hub id; got {location!r}.")
    path = local_path(location)
    if path.is_dir():
        if revision is not None:
            raise ValueError(f"{path} is a folder, and only a model on the hub has a revision.")
        swap.recover(path)
        return Source(path.absolute())
    if path.exists():
        raise NotADirectoryError(f"{path} is a file. Give the folder that holds the checkpoint.")
    if not (isinstance(location, str) and HUB_ID.fullmatch(location)):
        raise FileNotFoundError(f"{path} is neither a folder nor a hub id such as owner/name.")
    names = files.PATTERNS if tokenizer else ["config.json"]
    return Source(_download(location, [*names, *_OTHER_CONFIGS, *patterns], revision), location)


def _download(hub_id: str, patterns: Sequence[str], revision: str | None = None) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(hub_id, revision=revision, allow_patterns=list(patterns)))
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        reason = " ".join(str(error).split())
        raise OSError(f"{hub_id} is not a folder, and the hub did not give it: {reason}") from error
