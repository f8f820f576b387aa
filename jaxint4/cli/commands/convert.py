"""`jaxint4 convert`."""

import dataclasses
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jaxint4.checkpoints import adapter as adapters
from jaxint4.checkpoints import card as cards
from jaxint4.checkpoints.card import Card
from jaxint4.checkpoints.files.source import Source, locate
from jaxint4.checkpoints.folder import check_apart, check_destination
from jaxint4.checkpoints.foreign import packed, peft
from jaxint4.checkpoints.loading import base_of_adapter, load_files
from jaxint4.checkpoints.native import store as native
from jaxint4.checkpoints.saving import LAYOUTS, check_layout, save
from jaxint4.cli import options
from jaxint4.cli.console import progress_bar, show, show_json
from jaxint4.core.checks import local_path
from jaxint4.data.tokenizer import Tokenizer
from jaxint4.reports.evaluation.api import evaluate
from jaxint4.reports.evaluation.inputs import opened

_TOKENS = 16384  # of the text that the model card's figures are measured on


def convert(
    name: options.ModelName,
    out: Annotated[Path, Argument(metavar="OUT", help="The folder to write.")],
    layout: Annotated[str, Option(help=f"One of {', '.join(LAYOUTS)}.")],
    text: Annotated[
        Path | None, Option(metavar="FILE", help="Measure on this text, for the model card.")
    ] = None,
    reference: Annotated[str | None, Option(help="The float model, to measure against.")] = None,
    adapter: options.Adapter = None,
    dtype: Annotated[options.FloatType | None, Option(help="The float weights' type.")] = None,
    force: Annotated[bool, Option("--force", help="Replace a checkpoint in OUT.")] = False,
    revision: options.Revision = None,
    as_json: options.Json = False,
) -> None:
    """Write the same weights in another layout. Nothing is quantized again."""
    check_layout(layout)
    if reference and not text:
        raise ValueError("--reference is compared on a text, so it needs --text.")
    out, wanted = local_path(out), [native.MANIFEST, *cards.NAMES]
    origin = locate(name, wanted, revision)
    source = locate(adapter, wanted) if adapter else origin
    base = origin if adapter else base_of_adapter(source)
    for given in filter(None, (source, base, locate(reference) if reference else None)):
        check_apart(out, given.folder)
    check_destination(out, force)
    if text:
        files = load_files(origin, adapter)
        passages = opened(text, Tokenizer(files), None, options.context_of(files), _TOKENS)

    model = options.load_model(origin, dtype, adapter=adapter)
    card = cards.read(source.folder) or Card(str(base or source), _method(source, base))
    if text:
        if layout in packed.LAYOUTS:  # a layout that cannot hold the model refuses before scoring
            packed.plan(model, layout)
        elif layout == "peft":
            peft.adapters_of(model)
        original = options.load_model(reference) if reference else None
        with progress_bar(f"Scoring {text}") as progress:
            scores = evaluate(model, passages, original, max_tokens=_TOKENS, progress=progress)
        where = f"on {scores.tokens} tokens of {text.name}"
        found = {f"{key} {where}": x for key, x in vars(scores).items() if key != "tokens"}
        measured = {key: value for key, value in found.items() if isinstance(value, float)}
        card = dataclasses.replace(card, quality={**card.quality, **measured})
    named = base if layout == "peft" and not dtype and _others_load(source, base) else None
    with progress_bar(f"Saving {out}"):
        save(model, out, layout, overwrite=force, card=card, base=named)
    if as_json:
        return show_json({"out": str(out), "layout": layout} | vars(card))
    show(f"Wrote {out} ({layout})")


def _method(source: Source, base: Source | None) -> str | None:
    if base:
        return "LoRA"
    settings = packed.read_settings(source)
    return f"as in the base, a {settings.get('quant_method')} checkpoint" if settings else None


def _others_load(source: Source, base: Source | None) -> bool:
    """Whether transformers would get from the base the weights that the adapter sits on."""
    if base is None or locate(base, [native.MANIFEST]).has(native.MANIFEST):
        return False
    known = (
        adapters.read(source).base if adapters.is_adapter(source) else peft.recorded_base(source)
    )
    return not (known and known.format) and source.folder not in (base.folder, base.folder.parent)
