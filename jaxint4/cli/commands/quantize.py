"""`jaxint4 quantize`."""

import dataclasses
import hashlib
import os
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from typer import Argument, Option

from jaxint4.checkpoints import streaming
from jaxint4.checkpoints.card import SMOOTHED, Card
from jaxint4.checkpoints.files.source import Source, locate
from jaxint4.checkpoints.folder import check_apart, check_destination, check_writable
from jaxint4.checkpoints.foreign import packed
from jaxint4.checkpoints.foreign.formats import format_for
from jaxint4.checkpoints.loading import choose_formats, load_tokenizer
from jaxint4.checkpoints.saving import LAYOUTS, check_layout, save
from jaxint4.cli import formats, options
from jaxint4.cli.console import note, progress_bar, show, show_json
from jaxint4.cli.devices import MeshSizes, open_mesh
from jaxint4.core.arrays.nearest import quantize_array
from jaxint4.core.checks import local_path
from jaxint4.core.formats.format import Format
from jaxint4.core.user_folders import user_folder
from jaxint4.data.calibration import sample_tokens
from jaxint4.data.readers import iter_rows
from jaxint4.models.decoder import Model, weight_shapes
from jaxint4.models.families import parse_config
from jaxint4.models.names import TABLES
from jaxint4.reports.summary.api import summary
from jaxint4.reports.text import table


def quantize(
    name: options.ModelName,
    out: Annotated[Path, Argument(metavar="OUT", help="The folder to write.")],
    method: Annotated[
        Literal["best", "gptq", "awq", "nearest"], Option(help="How codes are chosen.")
    ] = "best",
    data: Annotated[
        Path | None, Option(metavar="FILE", help="Text or rows to mix with the model's own.")
    ] = None,
    prompt_column: options.PromptColumn = None,
    completion_column: options.CompletionColumn = None,
    grid: formats.Grid = None,
    group_size: formats.GroupSize = None,
    symmetric: formats.Symmetric = False,
    double_quant: formats.DoubleQuant = None,
    activations: formats.Activations = None,
    rotate: formats.Rotate = False,
    smooth: Annotated[
        bool | None, Option(help="Move range from inputs to weights; on for int4 activations.")
    ] = None,
    bits: Annotated[
        float | None,
        Option(help="Mean bits per linear weight; the extra goes where it helps most."),
    ] = None,
    skip: formats.Skip = None,
    int8_head: formats.Int8Head = False,
    effort: Annotated[float, Option(help="Multiplies the amount of calibration text.")] = 1.0,
    seed: options.Seed = 0,
    layout: Annotated[str, Option(help=f"One of {', '.join(LAYOUTS)}.")] = "native",
    force: Annotated[bool, Option("--force", help="Replace a checkpoint in OUT.")] = False,
    mesh: MeshSizes = None,
    revision: options.Revision = None,
    as_json: options.Json = False,
) -> None:
    """Quantize a float model, and save it with its tokenizer. An interrupted run resumes."""
    fmt = formats.chosen_format(grid, group_size, symmetric, double_quant, activations, rotate)
    check_layout(layout)
    if layout == "peft":
        raise ValueError("The peft layout holds adapters, and a quantized model has none.")
    if method == "nearest" and (data or bits is not None or effort != 1 or smooth):
        raise ValueError(
            "--method nearest reads no text, so it takes no --data, --bits, --effort or --smooth."
        )
    if mesh is not None and method != "nearest":
        raise ValueError("--mesh goes with --method nearest. The others take one block at a time.")
    if data is None and (prompt_column or completion_column):
        raise ValueError("--prompt-column and --completion-column need --data.")
    if bits is not None and layout in packed.LAYOUTS:
        raise ValueError(
            f"--bits mixes formats, which the {layout} layout may not hold. Write the native "
            "layout, then try jaxint4 convert."
        )
    if int8_head and layout in packed.LAYOUTS:
        raise ValueError(f"The {layout} layout needs a float embedding and head: no --int8-head.")
    if (activations and layout != "native") or (rotate and layout in packed.LAYOUTS):
        option = "--activations" if activations else "--rotate"
        raise ValueError(f"The {layout} layout cannot hold {option}. Write the native layout.")
    out, source = local_path(out), locate(name, revision=revision)
    check_apart(out, source.folder)
    check_destination(out, force)
    if layout in packed.LAYOUTS and (described := source.files().json("config.json")):
        given = {
            "grid": grid,
            "group_size": group_size,
            "symmetric": symmetric,
            "double_quant": double_quant,
        }
        chosen = [field for field, value in given.items() if value]
        fmt = format_for(layout, parse_config(described), fmt, skip=skip or (), insist=chosen)

    head, globs = formats.INT8_HEAD if int8_head else None, skip or []
    kl: dict[str, dict[str, float]] = {}
    if method == "nearest":
        devices = open_mesh(mesh)
        model = options.load_model(source, format=fmt, mesh=devices, skip=globs, head_format=head)
    else:
        settings: dict[str, Any] = {"bits": bits, "smooth": smooth, "effort": effort, "seed": seed}
        rows = data and iter_rows(data, prompt_column, completion_column)
        tokens = sample_tokens(rows, load_tokenizer(source)) if rows else None
        settings["checkpoint_dir"] = stages = _stages(out)
        model, kl = _calibrate(source, fmt, head, globs, tokens, method, layout, settings)
    quality = {f"KL on {text}, held out": figures[method] for text, figures in kl.items()}
    is_smoothed = method in ("best", "gptq") and _smooths(fmt, smooth)
    card = Card(name, method + SMOOTHED * is_smoothed, quality)
    with progress_bar(f"Saving {out}"):
        save(model, out, layout, overwrite=force, card=card)
    if kl and stages:
        from jaxint4.calibration.journal import clear

        clear(stages)
    made = {"out": str(out), "layout": layout, "method": method}
    _report(model, fmt, made, kl, as_json)


def _smooths(fmt: Format, asked: bool | None) -> bool:
    from jaxint4.calibration.solver.smoothing import is_wanted  # which other commands skip

    return is_wanted(fmt, asked)


def _calibrate(
    name: Source,
    fmt: Format,
    head: Format | None,
    skip: list[str],
    tokens: np.ndarray | None,
    method: str,
    layout: str,
    settings: dict[str, Any],
) -> tuple[Model, dict[str, dict[str, float]]]:
    """Returns the model, and for each source of held-out text its KL and plain rounding's."""

    from jaxint4.calibration import jobs, pipeline  # which other commands skip
    from jaxint4.calibration.networks.decoder import Decoder

    original = streaming.open_model(name)
    if not isinstance(original, Model):
        raise ValueError(f"{name} holds a plain tree, not a language model.")
    chosen = choose_formats(weight_shapes(original.config), fmt, skip, head)
    tables: dict[str, Any] = {
        path: quantize_array(weight, head, axes=1, name=path)
        for path in TABLES
        if head and chosen.get(path) and (weight := getattr(original, path)) is not None
    }
    unrotated = dataclasses.replace(fmt, rotation=None)  # rotation can make plain rounding worse
    nearest = streaming.rounded(original, jobs.layer_formats(original, unrotated, skip))
    nearest = dataclasses.replace(nearest, **tables)
    if layout in packed.LAYOUTS:  # a layout that cannot hold the format refuses now
        packed.plan(nearest.with_blocks(tuple(nearest.layers)), layout)

    with progress_bar(f"Calibrating {name}") as progress:
        result = pipeline.run(
            original, fmt, tokens, method, skip=skip, progress=progress, **settings
        )
    for path, text in result.notes.items():
        note(f"{path}: {text}.")
    model = dataclasses.replace(result.model, **tables)
    held_out = dict(
        zip(("the model's own text", "your text"), (result.text or ())[1:], strict=True)
    )
    teacher, students = Decoder(original, original.dtype), {method: model, "nearest": nearest}
    with progress_bar("Comparing with plain rounding"):
        return model, {
            source: {
                k: Decoder(x, original.dtype).distance(teacher, windows)
                for k, x in students.items()
            }
            for source, windows in held_out.items()
            if len(windows)
        }


def _stages(out: Path) -> Path | None:
    """Where an unfinished run waits. Not in OUT, since it holds the user's text."""
    try:
        folder = user_folder("cache") / "unfinished"
        check_writable(folder)
    except OSError as error:
        note(f"If this run is interrupted it cannot resume: {error} Set XDG_CACHE_HOME for that.")
        return None
    return folder / hashlib.sha256(os.fsencode(out.resolve())).hexdigest()[:16]


def _report(
    model: Model, fmt: Format, made: dict[str, str], kl: dict[str, dict[str, float]], as_json: bool
) -> None:
    sizes = summary(model)
    linear = [x for x in sizes.layers if x.name not in TABLES]
    bits = float(np.average([x.bits for x in linear], weights=[np.prod(x.shape) for x in linear]))
    if as_json:
        totals = {key: getattr(sizes, key) for key in ("parameters", "nbytes", "bits_per_weight")}
        return show_json(made | {"format": vars(fmt)} | totals | {"linear_bits": bits, "kl": kl})
    show(f"Wrote {made['out']} ({made['layout']}; {fmt})")
    show(f"{sizes.totals}, {bits:.2f} in the linear layers")
    if kl:
        rows = [[source, *(f"{value:.4f}" for value in row.values())] for source, row in kl.items()]
        show(table([["KL from the float model, held out", made["method"], "nearest"], *rows]))
