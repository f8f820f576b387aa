"""`jaxint4 merge`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from jaxint4.checkpoints.card import Card
from jaxint4.checkpoints.files.source import locate
from jaxint4.checkpoints.folder import check_apart, check_destination
from jaxint4.checkpoints.foreign.formats import fixes_scales, format_for_merge
from jaxint4.checkpoints.loading import base_of_adapter, load_files
from jaxint4.checkpoints.native import store as native
from jaxint4.checkpoints.saving import check_layout, save
from jaxint4.cli import options
from jaxint4.cli.console import note, progress_bar, show, show_json
from jaxint4.cli.devices import MeshSizes, open_mesh
from jaxint4.core.checks import local_path
from jaxint4.core.trees.adapters import without_lora
from jaxint4.data.examples import read_examples
from jaxint4.data.tokenizer import Tokenizer
from jaxint4.models.decoder import Model


def merge(
    name: Annotated[str, Argument(metavar="ADAPTER", help="From `finetune`, or PEFT.")],
    out: Annotated[Path, Argument(metavar="OUT", help="The folder to write.")],
    data: Annotated[Path | None, Option(metavar="FILE", help="The training data.")] = None,
    prompt_column: options.PromptColumn = None,
    completion_column: options.CompletionColumn = None,
    max_length: options.MaxLength = None,
    base: Annotated[str | None, Option(metavar="MODEL", help="The base, if it has moved.")] = None,
    method: Annotated[
        Literal["best", "nearest"], Option(help="nearest rounds most of a fine-tune away.")
    ] = "best",
    layout: Annotated[str, Option(help="As in `quantize`; dense is a 16-bit merge.")] = "native",
    force: Annotated[bool, Option("--force", help="Replace a checkpoint in OUT.")] = False,
    mesh: MeshSizes = None,
    revision: Annotated[
        str | None, Option(help="ADAPTER's branch, tag or commit on the hub.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Merge an adapter into its base, in the base's format, and keep what it learned."""
    check_layout(layout)
    if layout == "peft":
        raise ValueError("The peft layout holds adapters, unmerged. Use `convert` for it.")
    if data is None and (prompt_column or completion_column):
        raise ValueError("Columns are those of --data, which is missing.")
    out, source = local_path(out), locate(name, [native.MANIFEST], revision)
    devices = open_mesh(mesh)
    origin = locate(base) if base else base_of_adapter(source) or source
    for given in (source, origin):
        check_apart(out, given.folder)
    check_destination(out, force)
    examples = None
    if data is not None:
        files = load_files(origin, source)
        columns, limit = (prompt_column, completion_column), options.length_limit(files, max_length)
        examples = read_examples(data, Tokenizer(files), *columns, max_length=limit)
    model = options.load_model(
        origin if base else source, adapter=source if base else None, mesh=devices
    )
    result = merge_into(out, model, examples, None, force, as_json, layout, method, str(origin))
    if as_json:
        show_json(result)


def merge_into(
    out: Path,
    model: Model,
    examples: Any,
    held_out: Any,
    force: bool,
    as_json: bool,
    layout: str = "native",
    method: str = "best",
    base: str | None = None,
) -> dict[str, Any]:
    """Merges and saves. Returns the figures, having shown them unless they are wanted as JSON."""
    from jaxint4.merging.api import merge_lora  # Optax is slow to import

    reports: list[Any] = []
    if fmt := format_for_merge(layout, without_lora(model)):
        note(f"For the {layout} layout, the merged model is {fmt}.")
    with progress_bar("Merging") as progress:
        merged = merge_lora(
            model,
            examples,
            method="dense" if layout == "dense" else method,
            format=fmt,
            steps=0 if not fmt and fixes_scales(layout, without_lora(model)) else None,
            held_out=held_out,
            report=reports.append,
            progress=progress,
        )
    losses = {name: getattr(reports[0], f"{name}_loss") for name in ("base", "adapter", "merged")}
    quality = {f"{name} loss on {reports[0].scored_on}": loss for name, loss in losses.items()}
    card = Card(base, "LoRA, merged" + f" by {method}" * (layout != "dense"), quality)
    with progress_bar(f"Saving {out}"):
        save(merged, out, layout, overwrite=force, card=card)
    if not as_json:
        show(f"Wrote {out} ({layout})\n{reports[0]}")
    figures = {name: value for name, value in vars(reports[0]).items() if value is not None}
    return {"out": str(out), "layout": layout, "gain_kept": reports[0].gain_kept} | figures
