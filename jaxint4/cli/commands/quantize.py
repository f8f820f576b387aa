"""`jaxint4 quantize`."""

import dataclasses
import hashlib
import os
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from typer import Option

from jaxint4.checkpoints.card import SMOOTHED, Card
from jaxint4.checkpoints.files.source import locate
from jaxint4.checkpoints.folder import check_writable
from jaxint4.checkpoints.foreign import packed
from jaxint4.checkpoints.foreign.formats import format_for
from jaxint4.checkpoints.loading import load_tokenizer
from jaxint4.checkpoints.saving import check_layout, save
from jaxint4.cli import options
from jaxint4.cli.console import note, progress_bar, show, show_json
from jaxint4.cli.devices import open_mesh
from jaxint4.cli.formats import FormatOptions
from jaxint4.core.checks import local_path
from jaxint4.core.formats.format import Format
from jaxint4.core.user_folders import user_folder
from jaxint4.data.calibration import sample_tokens
from jaxint4.data.readers import iter_rows
from jaxint4.models.decoder import Model
from jaxint4.models.families import parse_config
from jaxint4.models.names import TABLES
from jaxint4.reports.summary.api import summary
from jaxint4.reports.text import table


def quantize(
    name: options.ModelName,
    out: options.Out,
    *,
    method: Annotated[
        Literal["best", "gptq", "awq", "nearest"], Option(help="How codes are chosen.")
    ] = "best",
    data: Annotated[
        Path | None, Option(metavar="FILE", help="Text or rows to mix with the model's own.")
    ] = None,
    columns: options.Columns,
    flags: FormatOptions,
    smooth: Annotated[
        bool | None, Option(help="Apply SmoothQuant. By default, for int4 activations.")
    ] = None,
    bits: Annotated[
        float | None,
        Option(help="Mean bits per linear weight; the extra goes where it helps most."),
    ] = None,
    effort: Annotated[float, Option(help="Multiplies the amount of calibration text.")] = 1.0,
    seed: options.Seed = 0,
    layout: options.Layout = "native",
    force: options.Force = False,
    mesh: options.Mesh = None,
    revision: options.Revision = None,
    as_json: options.Json = False,
) -> None:
    """Quantize a float model, and save it with its tokenizer. An interrupted run resumes."""
    fmt, head, skip = flags.format, flags.head_format, flags.skip or []
    check_layout(layout)
    if layout == "peft":
        raise ValueError("The peft layout holds adapters, and a quantized model has none.")
    if method == "nearest" and (data or bits is not None or effort != 1 or smooth):
        raise ValueError(
            "--method nearest reads no text, so it takes no --data, --bits, --effort or --smooth."
        )
    if mesh is not None and method != "nearest":
        raise ValueError("--mesh goes with --method nearest. The others take one block at a time.")
    if data is None and any(columns):
        raise ValueError("--prompt-column and --completion-column need --data.")
    if bits is not None and layout in packed.LAYOUTS:
        raise ValueError(
            f"--bits mixes formats, which the {layout} layout may not hold. Write the native "
            "layout, then try jaxint4 convert."
        )
    if head and layout in packed.LAYOUTS:
        raise ValueError(f"The {layout} layout needs a float embedding and head: no --int8-head.")
    if (fmt.activations and layout != "native") or (fmt.rotation and layout in packed.LAYOUTS):
        option = "--activations" if fmt.activations else "--rotate"
        raise ValueError(f"The {layout} layout cannot hold {option}. Write the native layout.")
    out, source = local_path(out), locate(name, revision=revision)
    options.check_out(out, force, source)
    if layout in packed.LAYOUTS and (described := source.files().json("config.json")):
        fields = "grid", "group_size", "symmetric", "double_quant"
        given = [field for field in fields if getattr(flags, field)]
        fmt = format_for(layout, parse_config(described), fmt, skip=skip, insist=given)

    kl: dict[str, dict[str, float]] = {}
    is_smoothed, resume_folder = False, None
    if method == "nearest":
        devices = open_mesh(mesh)
        model = options.load_model(source, format=fmt, mesh=devices, skip=skip, head_format=head)
    else:
        from jaxint4.calibration import journal, pipeline  # here, so that commands start quickly
        from jaxint4.calibration.baseline import Baseline
        from jaxint4.calibration.solver import smoothing

        rows = data and iter_rows(data, *columns)
        tokens = sample_tokens(rows, load_tokenizer(source)) if rows else None
        resume_folder = _resume_folder(out)
        baseline = Baseline(source, fmt, skip, head, layout)
        settings: dict[str, Any] = {"bits": bits, "smooth": smooth, "effort": effort, "seed": seed}
        settings |= {"method": method, "skip": skip, "checkpoint_dir": resume_folder}
        with progress_bar(f"Calibrating {source}") as progress:
            result = pipeline.run(baseline.original, fmt, tokens, progress=progress, **settings)
        for path, text in result.notes.items():
            note(f"{path}: {text}.")
        model = dataclasses.replace(result.model, **baseline.tables)
        with progress_bar("Comparing with plain rounding"):
            kl = baseline.compare({method: model}, result.text) if result.text else {}
        is_smoothed = method != "awq" and smoothing.is_wanted(fmt, smooth)
    quality = {f"KL on {text}, held out": figures[method] for text, figures in kl.items()}
    card = Card(name, method + SMOOTHED * is_smoothed, quality)
    with progress_bar(f"Saving {out}"):
        save(model, out, layout, overwrite=force, card=card)
    if resume_folder:
        journal.clear(resume_folder)
    _report(model, fmt, {"out": str(out), "layout": layout, "method": method}, kl, as_json)


def _resume_folder(out: Path) -> Path | None:
    """Where progress is saved. It includes the user's text, so it stays out of OUT."""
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
