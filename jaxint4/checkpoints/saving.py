"""`save`, for every layout."""

import warnings
from pathlib import Path
from typing import Any

import jax

from jaxint4.checkpoints import adapter, bases, dense
from jaxint4.checkpoints import card as cards
from jaxint4.checkpoints.card import Card
from jaxint4.checkpoints.checks import check_finite
from jaxint4.checkpoints.files.source import Source, locate
from jaxint4.checkpoints.folder import check_apart, check_destination, staged
from jaxint4.checkpoints.foreign import packed, peft
from jaxint4.checkpoints.loading import load_base
from jaxint4.checkpoints.native import store as native
from jaxint4.core.arrays.lora import is_lora
from jaxint4.core.checks import Location, local_path
from jaxint4.core.trees.adapters import without_lora
from jaxint4.core.trees.leaves import named_leaves
from jaxint4.models.decoder import Model
from jaxint4.models.families import parse_config

LAYOUTS = ("native", "dense", *packed.LAYOUTS, "peft")


def save(
    tree: Any,
    folder: Location,
    layout: str = "native",
    *,
    overwrite: bool = False,
    card: Card | None = None,
    base: Location | Source | None = None,
    revision: str | None = None,
) -> None:
    """Writes a model, with its tokenizer, or any pytree. A save that fails changes nothing.

    Args:
        tree: A model from `load`; for the native layout, any pytree.
        folder: A new or empty folder.
        layout: "native"; "dense" for float weights; "gptq", "awq", "compressed-tensors" or
            "bitsandbytes" for the same quantized weights, packed as that tool does; or "peft" for
            the adapters.
        overwrite: Allow a folder in use. A checkpoint in it is replaced; other files stay.
        card: The base, method and quality to put in the model card.
        base: For "peft": the folder or hub id where other tools find the base, which is read again
            as a check. Without it, the base is written too, in a subfolder.
        revision: The branch, tag or commit of that base on the hub.
    """
    check_layout(layout)
    if layout != "native" and jax.process_count() > 1:
        raise ValueError(
            f"Several processes cannot write the {layout!r} layout. Save as 'native', and convert "
            "that in one process."
        )
    if not isinstance(card, Card | None):
        raise TypeError(f"card must be a jaxint4.Card; got {card!r}.")
    if base is not None and layout != "peft":
        raise ValueError("base is for the peft layout. To name it in the model card, use card.")
    if revision is not None and base is None:
        raise ValueError("revision is that of base, which is missing.")
    if not isinstance(tree, Model) and (layout != "native" or card):
        raise TypeError(
            f"Only a loaded model has a card or the {layout} layout. Save it as 'native'."
        )
    if isinstance(tree, Model):
        if parse_config(tree.files.json("config.json")) != tree.config:
            raise ValueError("The model's config no longer matches the config.json in its files.")
        for leaf in named_leaves(tree):
            check_finite(leaf.names[0], leaf.value)
    folder = local_path(folder).absolute()
    with staged(folder, overwrite, isinstance(tree, Model)) as staging:
        if layout == "peft":
            notes = _write_peft(
                tree, staging, folder, None if base is None else locate(base, revision=revision)
            )
        else:
            notes = _write(tree, staging, layout)
        if (card or layout != "native") and jax.process_index() == 0:
            card = card or Card(None if base is None else str(base))
            cards.write(cards.render(card, tree, layout, notes), staging, folder)


def _write(tree: Any, folder: Path, layout: str) -> list[str]:
    """Returns notes for the model card."""
    if layout == "native":
        native.write(tree, folder)
        return []
    if layout == "dense":
        notes = ["The weights are written as floats"]
        if any(map(packed.rounds_activations, (leaf.value for leaf in named_leaves(tree)))):
            notes.append("Floats do not round their activations, as this model did")
            warnings.warn(f"{notes[-1]}.", stacklevel=3)
        dense.write(tree, folder)
        return notes
    export = packed.plan(tree, layout)
    for caution in export.cautions:
        warnings.warn(f"{caution}.", stacklevel=3)
    dense.write(tree, folder, export.settings, export.tensors)
    return export.cautions


def _write_peft(model: Model, staging: Path, folder: Path, base: Source | None) -> list[str]:
    """Writes the base too unless one is named: an adapter fits only its exact base weights."""
    peft.adapters_of(model)
    if base is None:
        bare = without_lora(model)
        # PEFT adapts a stack of experts only as floats.
        holders = [] if model.config.has_experts else list(packed.holders(bare))
        layout = "compressed-tensors" if "compressed-tensors" in holders else [*holders, "dense"][0]
        (staging / peft.BASE).mkdir()
        notes = _write(bare, staging / peft.BASE, layout)
        fmt = bases.kernel_format(model)
        peft.write(model, staging, bases.describe(model, Source(staging / peft.BASE), fmt, True))
        return [f"The base is in the subfolder {peft.BASE}, in the {layout} layout", *notes]
    check_apart(folder, base.folder)
    loaded = load_base(base, None, mesh=model.mesh)
    known = bases.describe(model, base, None, digest_files=not base.has(native.MANIFEST))
    # In a multimodal base, transformers gives the layers other names than the adapter has.
    if (
        base.has(native.MANIFEST)
        or base.is_multimodal
        or bases.fingerprint(loaded) != known.fingerprint
    ):
        raise ValueError(
            f"{base} does not give other tools this model's base. Leave base out, and it is "
            "written with the adapter."
        )
    peft.write(model, staging, known)
    known.remember(base, staging)
    return []


def save_adapter(
    model: Model,
    folder: Location,
    base: Location,
    *,
    revision: str | None = None,
    overwrite: bool = False,
) -> None:
    """Writes only a model's adapters. `load` opens the folder as base plus adapters.

    Args:
        base: The folder or hub id that the model was loaded from. It is read again, as a check.
        revision: The one that was loaded from the hub. The adapter records its commit.
    """
    if not isinstance(model, Model) or not any(is_lora(x.value) for x in named_leaves(model)):
        raise TypeError("save_adapter takes a loaded model with adapters. Otherwise, use save.")
    check_destination(folder := local_path(folder), overwrite)
    source = locate(base, revision=revision)
    loaded = load_base(source, bases.kernel_format(model), mesh=model.mesh)
    if bases.fingerprint(loaded) != bases.fingerprint(model):
        raise ValueError(f"{source} does not give this model's base. Save the base, and name that.")
    write_adapter(model, folder, adapter.record(model, source), source, overwrite)


def write_adapter(
    model: Model, folder: Path, base: bases.Base, source: Source, overwrite: bool
) -> None:
    """`save_adapter`, for a model that is known to have come from `load_base`."""
    check_apart(folder, source.folder)
    for leaf in named_leaves(model):
        check_finite(leaf.names[0], leaf.value)
    with staged(folder.absolute(), overwrite) as staging:
        adapter.write(model, staging, base)
    base.remember(source, folder)


def check_layout(layout: str) -> None:
    if layout not in LAYOUTS:
        raise ValueError(f"layout must be one of {', '.join(LAYOUTS)}; got {layout!r}.")
