"""`jaxint4 merge`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from jaxint4.checkpoints.files.source import locate
from jaxint4.checkpoints.loading import base_of_adapter, load_files
from jaxint4.checkpoints.native import store as native
from jaxint4.checkpoints.saving import check_layout, save
from jaxint4.cli import options
from jaxint4.cli.console import note, progress_bar, show, show_json
from jaxint4.cli.devices import open_mesh
from jaxint4.core.checks import local_path
from jaxint4.data.encoding import Example
from jaxint4.data.examples import read_examples
from jaxint4.data.tokenizer import Tokenizer
from jaxint4.models.decoder import Model


def merge(
    name: Annotated[str, Argument(metavar="ADAPTER", help="From `finetune`, or PEFT.")],
    out: options.Out,
    *,
    data: Annotated[Path | None, Option(metavar="FILE", help="The training data.")] = None,
    columns: options.Columns,
    max_length: options.MaxLength = None,
    base: Annotated[str | None, Option(metavar="MODEL", help="The base, if it has moved.")] = None,
    method: Annotated[
        Literal["best", "nearest"], Option(help="nearest rounds most of a fine-tune away.")
    ] = "best",
    layout: Annotated[str, Option(help="As in `quantize`; dense is a 16-bit merge.")] = "native",
    force: options.Force = False,
    mesh: options.Mesh = None,
    revision: Annotated[
        str | None, Option(help="ADAPTER's branch, tag or commit on the hub.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Merge an adapter into its base, in the base's format, and keep what it learned."""
    check_layout(layout)
    if layout == "peft":
        raise ValueError("The peft layout holds adapters, unmerged. Use `convert` for it.")
    if data is None and any(columns):
        raise ValueError("Columns are those of --data, which is missing.")
    out, source = local_path(out), locate(name, [native.MANIFEST], revision)
    devices = open_mesh(mesh)
    origin = locate(base) if base else base_of_adapter(source) or source
    options.check_out(out, force, source, origin)
    examples = None
    if data is not None:
        files = load_files(origin, source)
        limit = options.length_limit(files, max_length)
        examples = read_examples(data, Tokenizer(files), *columns, max_length=limit)
    location, adapter = (origin, source) if base else (source, None)
    model = options.load_model(location, adapter=adapter, mesh=devices)
    result = merge_into(out, model, str(origin), examples, None, force, as_json, layout, method)
    if as_json:
        show_json(result)


def merge_into(
    out: Path,
    model: Model,
    base: str,
    examples: Sequence[Example] | None,
    held_out: Sequence[Example] | None,
    force: bool,
    as_json: bool,
    layout: str = "native",
    method: str = "best",
) -> dict[str, Any]:
    """Merges, saves and returns the figures. Unless `as_json`, it prints them too."""
    from jaxint4.merging.layouts import LayoutMerge  # Optax is slow to import

    job = LayoutMerge(model, layout, method)
    if job.format:
        note(f"For the {layout} layout, the merged model is {job.format}.")
    with progress_bar("Merging") as progress:
        merged, report = job.run(examples, held_out, progress)
    with progress_bar(f"Saving {out}"):
        save(merged, out, layout, overwrite=force, card=job.card(base, report))
    if not as_json:
        show(f"Wrote {out} ({layout})\n{report}")
    figures = {name: value for name, value in vars(report).items() if value is not None}
    return {"out": str(out), "layout": layout, "gain_kept": report.gain_kept} | figures
