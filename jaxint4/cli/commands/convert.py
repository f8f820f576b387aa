"""`jaxint4 convert`."""

import dataclasses
from pathlib import Path
from typing import Annotated

from typer import Option

from jaxint4.checkpoints import card as cards
from jaxint4.checkpoints import converting
from jaxint4.checkpoints.files.source import locate
from jaxint4.checkpoints.loading import base_of_adapter, load_files
from jaxint4.checkpoints.native import store as native
from jaxint4.checkpoints.saving import check_layout, save
from jaxint4.cli import options
from jaxint4.cli.console import progress_bar, show, show_json
from jaxint4.core.checks import local_path
from jaxint4.data.tokenizer import Tokenizer
from jaxint4.reports.evaluation.api import evaluate
from jaxint4.reports.evaluation.inputs import opened

_TOKENS = 16384  # of the text that the model card's figures are measured on


def convert(
    name: options.ModelName,
    out: options.Out,
    layout: options.Layout,
    text: Annotated[
        Path | None, Option(metavar="FILE", help="Measure on this text, for the model card.")
    ] = None,
    reference: Annotated[str | None, Option(help="The float model, to measure against.")] = None,
    adapter: options.Adapter = None,
    dtype: Annotated[options.FloatType | None, Option(help="The float weights' type.")] = None,
    force: options.Force = False,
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
    options.check_out(out, force, source, base, locate(reference) if reference else None)
    if text:
        files = load_files(origin, adapter)
        passages = opened(text, Tokenizer(files), None, options.context_of(files), _TOKENS)

    model = options.load_model(origin, dtype, adapter=adapter)
    card = converting.card_of(source, base)
    if text:
        converting.check_holds(layout, model)
        original = options.load_model(reference) if reference else None
        with progress_bar(f"Scoring {text}") as progress:
            scores = evaluate(model, passages, original, max_tokens=_TOKENS, progress=progress)
        card = dataclasses.replace(card, quality={**card.quality, **scores.for_card(text.name)})
    named = converting.portable_base(source, base) if layout == "peft" and not dtype else None
    with progress_bar(f"Saving {out}"):
        save(model, out, layout, overwrite=force, card=card, base=named)
    if as_json:
        return show_json({"out": str(out), "layout": layout} | vars(card))
    show(f"Wrote {out} ({layout})")
