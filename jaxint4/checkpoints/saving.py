"""`save`, for every layout."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from jaxint4.checkpoints import adapter, dense, native
from jaxint4.checkpoints.folder import check_apart, check_destination, staged
from jaxint4.checkpoints.loading import load_base
from jaxint4.checkpoints.source import Location, Source
from jaxint4.checkpoints.weights import check_finite
from jaxint4.core.lora import is_lora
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
    if layout != "native" and jax.process_count() > 1:
        raise ValueError(
            f"Several processes cannot write the {layout!r} layout. Save as 'native', and convert "
            "that in one process."
        )
    if isinstance(tree, Model):
        if parse_config(tree.files.json("config.json")) != tree.config:
            raise ValueError("The model's config no longer matches the config.json in its files.")
        for leaf in named_leaves(tree):
            check_finite(leaf.names[0], leaf.value)
    with staged(Path(folder).expanduser().absolute(), overwrite) as staging:
        WRITERS[layout](tree, staging)


def save_adapter(
    model: Model, folder: Location, base: Location, *, overwrite: bool = False
) -> None:
    """Writes only a model's adapters. `load` opens the folder as base plus adapters.

    Args:
        base: The folder or hub id that the model was loaded from. It is read again, as a check.
    """
    if not isinstance(model, Model) or not any(is_lora(x.value) for x in named_leaves(model)):
        raise TypeError("save_adapter takes a loaded model with adapters. Otherwise, use save.")
    check_destination(Path(folder).expanduser(), overwrite)
    loaded, source = load_base(base, adapter.kernel_format(model), mesh=model.mesh)
    if adapter.fingerprint(loaded) != adapter.fingerprint(model):
        raise ValueError(f"{source} does not give this model's base. Save the base, and name that.")
    write_adapter(model, Path(folder).expanduser(), source, overwrite)


def write_adapter(model: Model, folder: Path, base: Source, overwrite: bool) -> None:
    """`save_adapter`, for a model that is known to have come from `load_base`."""
    check_apart(folder, base.folder)
    for leaf in named_leaves(model):
        check_finite(leaf.names[0], leaf.value)
    with staged(folder.absolute(), overwrite) as staging:
        adapter.write(model, staging, base)


def check_layout(layout: str) -> None:
    if layout not in WRITERS:
        raise ValueError(f"layout must be one of {', '.join(WRITERS)}; got {layout!r}.")
