"""`jaxint4 summary`."""

import dataclasses
from typing import Annotated

from typer import Option

from jaxint4.checkpoints.loading import load
from jaxint4.cli import options
from jaxint4.cli.console import progress_bar, show, show_json
from jaxint4.reports.summary import summary as summarize


def summary(
    name: options.ModelName,
    context: Annotated[int | None, Option(help="Count the cache for this many tokens.")] = None,
    batch: Annotated[int, Option(help="The sequences that the cache holds.")] = 1,
    dtype: options.Dtype = None,
    as_json: options.Json = False,
) -> None:
    """Show each layer's format, bits, bytes and kernel."""
    if batch != 1 and context is None:
        raise ValueError("--batch sizes the cache, so it needs --context.")
    with progress_bar(f"Loading {name}") as progress:
        result = summarize(load(name, dtype, progress=progress), context=context, batch=batch)
    if as_json:
        return show_json(dataclasses.asdict(result))
    show(str(result))
