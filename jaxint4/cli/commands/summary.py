"""`jaxint4 summary`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from jaxint4.checkpoints.adapter import is_rounded
from jaxint4.checkpoints.files.source import Source, locate
from jaxint4.checkpoints.loading import base_of_adapter, load, load_tokenizer
from jaxint4.checkpoints.native import store as native
from jaxint4.cli import options
from jaxint4.cli.console import note, progress_bar, show, show_json
from jaxint4.cli.formats import FormatOptions
from jaxint4.core.formats.format import INT4
from jaxint4.data.calibration import file_tokens
from jaxint4.reports.diagnosis.findings import Diagnosis
from jaxint4.reports.summary.api import Summary
from jaxint4.reports.summary.api import summary as summarize
from jaxint4.reports.summary.outline import has_weights, read_outline
from jaxint4.reports.summary.platforms import Platform

_MOST_FETCHED = 3 * 10**9  # the most parameters that a report downloads without --weights


def summary(
    name: Annotated[str, Argument(metavar="MODEL", help="A folder, a config.json or a hub id.")],
    *,
    context: Annotated[int | None, Option(help="Count the cache for this many tokens.")] = None,
    batch: Annotated[int, Option(help="The sequences that run together.")] = 1,
    cache: options.Cache = None,
    rank: Annotated[int | None, Option(min=1, help="Count fine-tuning at this rank.")] = None,
    platform: Annotated[Platform | None, Option(help="By default, this machine's.")] = None,
    dtype: options.Dtype = None,
    flags: FormatOptions,
    every_layer: Annotated[bool, Option("--every-layer", help="One row per layer.")] = False,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Write plots too.")] = None,
    reference: Annotated[str | None, Option(help="For the report: the float model.")] = None,
    text: Annotated[
        Path | None, Option(metavar="FILE", help="For the report: text to measure on.")
    ] = None,
    weights: Annotated[
        bool | None,
        Option(help="For the report: read weights. By default, unless it is a large download."),
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace the report.")] = False,
    revision: options.Revision = None,
    as_json: options.Json = False,
) -> None:
    """Show each layer's format, bits, bytes and kernel, and the memory budget.

    A format's options describe a float model as if it were quantized. Only --report reads weights.
    """
    if not report and (reference or text or weights is not None or force):
        raise ValueError("--reference, --text, --weights and --force go with --report.")
    is_chosen = flags._replace(int8_head=False) != FormatOptions()
    rounding: dict[str, Any] = {
        "format": flags.format if is_chosen else None,
        "skip": flags.skip or (),
        "head_format": flags.head_format,
        "dtype": dtype,
    }
    asked: dict[str, Any] = {"context": context, "batch": batch, "cache": cache, "rank": rank}
    outline = read_outline(name, revision)
    result = summarize(outline, platform=platform, **rounding, **asked)
    extra: dict[str, Any] = {}
    if report:
        from jaxint4.reports import page  # Matplotlib is slow to import

        report = page.check_path(report, force)
        if text and report.exists() and report.samefile(text.expanduser()):
            raise FileExistsError(f"{report} is the input, which is never replaced.")
        sizes, is_float = page.previewed(outline, platform=platform, **rounding, **asked)
        if is_float and reference:
            raise ValueError(f"{name} is not quantized, so it takes no --reference.")
        found = None
        if _reads_weights(name, revision, sizes, weights, bool(reference or text)):
            rounding["format"] = rounding["format"] or (INT4 if is_float else None)
            # A diagnosis ignores adapters, so it quantizes their float base alone.
            source = locate(name, revision=revision)
            rounded = (base_of_adapter(source) or source) if is_float else source
            found = _diagnose(rounded, rounded if is_float else reference, text, rounding)
        title = page.public_name(name)
        page.write(page.render(title, sizes, found, is_float, text is None), report, force)
        note(f"Wrote {report}")
        extra = {"report": str(report), "diagnosis": found and _as_json(found)}
    if not as_json:
        return show(result.text(every_layer))
    layers = [vars(x) | {"split": x.split._asdict()} for x in result.layers]
    extra["attention"] = [vars(choice) for choice in result.attention]
    show_json(
        vars(result) | {"layers": layers, "budget": dataclasses.asdict(result.budget)} | extra
    )


def _reads_weights(
    name: str, revision: str | None, sizes: Summary, wanted: bool | None, is_needed: bool
) -> bool:
    if wanted is False and is_needed:
        raise ValueError("--reference and --text need the weights: no --no-weights.")
    if wanted is not None or is_needed:
        return is_needed or bool(wanted)
    if Path(name).expanduser().is_file():
        return False
    source = locate(name, revision=revision, tokenizer=False)
    if has_weights(source) or not source.hub_id:
        return has_weights(source)
    if sizes.parameters > _MOST_FETCHED:
        note("The report shows sizes alone. --weights downloads the model, and adds its errors.")
    return sizes.parameters <= _MOST_FETCHED


def _diagnose(
    name: Source, original: str | Source | None, text: Path | None, rounding: dict[str, Any]
) -> Diagnosis:
    from jaxint4.checkpoints.streaming import open_model
    from jaxint4.reports.diagnosis.api import diagnose

    if original and is_rounded(locate(original, [native.MANIFEST])):
        raise ValueError(f"--reference is the float original, but {original} is quantized.")
    tokens = file_tokens(text, load_tokenizer(name)) if text else None
    reference = open_model(original) if original else None  # its blocks stay on disk until needed
    with progress_bar(f"Loading {name}") as progress:
        model = load(name, **rounding, progress=progress)
    with progress_bar("Measuring each layer's effect") as progress:
        return diagnose(model, reference, tokens, progress=progress)


def _as_json(found: Diagnosis) -> dict[str, Any]:
    names = "name", "measured", "estimate", "weight_error", "outlier_ratio"
    fields = {key: value for key, value in vars(found).items() if key != "sample"}
    return fields | {
        "layers": [{name: getattr(x, name) for name in names} for x in found.layers],
        "group_errors": [x._asdict() | {"format": str(x.format)} for x in found.group_errors],
    }
