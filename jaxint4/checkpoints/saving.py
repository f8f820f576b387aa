"""`save`, for every layout."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxint4.checkpoints import dense, native
from jaxint4.checkpoints.folder import staged
from jaxint4.checkpoints.source import Location
from jaxint4.checkpoints.weights import check_finite
from jaxint4.core.trees import named_leaves
from jaxint4.models.decoder import Model
from jaxint4.models.families import parse_config

WRITERS: dict[str, Callable[[Any, Path], None]] = {"native": native.write, "dense": dense.write}


def save(tree: Any, folder: Location, layout: str = "native", *, overwrite: bool = False) -> None:
    """Writes a model, with its tokenizer, or any pytree. A save that fails changes nothing.

    Args:
        tree: A model from `load`; for the native layout, any pytree.
        folder: A new or empty folder.
        layout: "native", or "dense" for float weights that transformers loads.
        overwrite: Allow a folder in use. A checkpoint in it is replaced; other files stay.
    """
    check_layout(layout)
    if isinstance(tree, Model):
        if parse_config(tree.files.json("config.json")) != tree.config:
            raise ValueError("The model's config no longer matches the config.json in its files.")
        for leaf in named_leaves(tree):
            check_finite(leaf.names[0], leaf.value)
    with staged(Path(folder).expanduser().absolute(), overwrite) as staging:
        WRITERS[layout](tree, staging)


def check_layout(layout: str) -> None:
    if layout not in WRITERS:
        raise ValueError(f"layout must be one of {', '.join(WRITERS)}; got {layout!r}.")
