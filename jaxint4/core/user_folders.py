"""Where jaxint4 keeps files for a user, by the XDG convention."""

import os
from pathlib import Path
from typing import Literal

_DEFAULTS = {"cache": "~/.cache", "state": "~/.local/state"}


def user_folder(kind: Literal["cache", "state"]) -> Path:
    """Returns jaxint4's folder of that kind, which may not exist. Raises if there is no home."""
    root = os.path.expanduser(os.environ.get(f"XDG_{kind.upper()}_HOME") or _DEFAULTS[kind])
    if root.startswith("~"):
        raise FileNotFoundError("This user has no home folder.")
    return Path(root) / "jaxint4"
