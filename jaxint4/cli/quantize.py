"""`jaxint4 quantize`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from jaxint4.checkpoints.folder import check_apart, check_destination
from jaxint4.checkpoints.saving import LAYOUTS, check_layout, save
from jaxint4.checkpoints.source import locate
from jaxint4.cli import options
from jaxint4.cli.console import progress_bar, show, show_json
from jaxint4.core.format import DoubleQuant, Format, Grid
from jaxint4.reports.summary import summary

_HEAD = Format("int8", 64, symmetric=True)


def quantize(
    name: options.ModelName,
    out: Annotated[Path, Argument(metavar="OUT", help="The folder to write.")],
    method: Annotated[Literal["nearest"], Option(help="How codes are chosen.")] = "nearest",
    grid: Annotated[Grid, Option(help="The levels that a weight can take.")] = "int4",
    group_size: Annotated[int, Option(help="Inputs that share a scale; -1 for all.")] = 64,
    symmetric: Annotated[bool, Option("--symmetric", help="No zero points.")] = False,
    double_quant: Annotated[DoubleQuant | None, Option(help="Store scales in 8 bits.")] = None,
    skip: Annotated[list[str] | None, Option(metavar="GLOB", help="Leave these float.")] = None,
    int8_head: Annotated[
        bool, Option("--int8-head", help="Store the embedding and output head in 8 bits.")
    ] = False,
    layout: Annotated[str, Option(help=f"One of {', '.join(LAYOUTS)}.")] = "native",
    force: Annotated[bool, Option("--force", help="Replace a checkpoint in OUT.")] = False,
    as_json: options.Json = False,
) -> None:
    """Quantize a float model, and save it with its tokenizer."""
    fmt = Format(grid, None if group_size == -1 else group_size, symmetric, double_quant)
    check_layout(layout)
    out = out.expanduser()
    check_apart(out, locate(name).folder)
    check_destination(out, force)
    head = _HEAD if int8_head else None
    model = options.load_model(name, format=fmt, skip=skip or (), head_format=head)
    with progress_bar(f"Saving {out}"):
        save(model, out, layout, overwrite=force)

    sizes = summary(model)
    if as_json:
        totals = {key: getattr(sizes, key) for key in ("parameters", "nbytes", "bits_per_weight")}
        made = {"out": str(out), "layout": layout, "method": method, "format": vars(fmt)}
        return show_json(made | totals)
    show(f"Wrote {out} ({layout}; {fmt})\n{sizes.totals}")
