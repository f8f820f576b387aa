"""Checks on arguments that every package shares."""

import numbers
import os
import re
from pathlib import Path

Location = str | os.PathLike[str]

# One slash is enough, since pathlib turns gs://bucket into gs:/bucket. One letter is a drive.
_URL = re.compile(r"([a-z][a-z0-9+.-]+):[/\\]", re.IGNORECASE)


def check_count(value: object, name: str, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}.")


def local_path(location: Location) -> Path:
    """Returns the path with `~` expanded. A URL is refused, or it would become a local folder."""
    if url := _URL.match(os.fspath(location)):
        raise ValueError(
            f"{url[1]}:// is a URL, and jaxint4 reads and writes only local paths. Use a local "
            "folder and copy it, or mount the bucket."
        )
    return Path(location).expanduser()
