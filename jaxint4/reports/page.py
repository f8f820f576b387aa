"""The report: one self-contained HTML file."""

import base64
import io
import os
import statistics
import uuid
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from jaxint4.core.checks import Location, local_path
from jaxint4.core.formats.format import INT4, Format
from jaxint4.core.progress import Progress
from jaxint4.ops.attention.cache import CacheType
from jaxint4.reports import plots
from jaxint4.reports.diagnosis.api import diagnose
from jaxint4.reports.diagnosis.findings import Diagnosis
from jaxint4.reports.plots.layers import has_depth
from jaxint4.reports.plots.style import short_name
from jaxint4.reports.summary.api import Summary, summary
from jaxint4.reports.summary.bits import Bits
from jaxint4.reports.summary.platforms import Platform
from jaxint4.reports.summary.text import budget_rows, layer_rows, reasons_of
from jaxint4.reports.text import printable, size

_SUFFIXES = (".html", ".htm")


def report(
    model: Any,
    path: Location,
    reference: Any = None,
    tokens: Any = None,
    *,
    title: str | None = None,
    overwrite: bool = False,
    format: Format | None = None,
    fn: Callable[..., Any] | None = None,
    args: Any = (),
    context: int | None = None,
    batch: int = 1,
    cache: CacheType | None = None,
    rank: int | None = None,
    optimizer: Any = None,
    platform: Platform | None = None,
    progress: Progress | None = None,
) -> None:
    """Writes the plots of `summary` and `diagnose` as an HTML page. It includes none of the text.

    Args:
        model: As in `diagnose`. A folder, a config.json or a hub id gives the sizes alone.
        path: Ends in .html.
        reference, tokens, format, fn, args, progress: As in `diagnose`.
        context, batch, cache, rank, optimizer, platform: As in `summary`.
    """
    path = check_path(path, overwrite)
    is_named = isinstance(model, str | os.PathLike)
    if is_named and (reference is not None or tokens is not None):
        raise ValueError("A reference and tokens need the model's weights: load it first.")
    budget = {"context": context, "batch": batch, "cache": cache, "rank": rank}
    sizes, is_preview = previewed(
        model, format, fn=fn, args=args, optimizer=optimizer, platform=platform, **budget
    )
    found = None
    if not is_named:
        found = diagnose(
            model, reference, tokens, format=format, fn=fn, args=args, progress=progress
        )
    title = title or (public_name(model) if is_named else "Quantization report")
    text = render(title, sizes, found, is_preview, has_own_text=tokens is None)
    write(text, path, overwrite)


def previewed(model: Any, format: Format | None = None, **options: Any) -> tuple[Summary, bool]:
    """Returns the model's summary, and whether it is float and so is shown as if quantized."""
    plain = {key: value for key, value in options.items() if key not in ("skip", "fn", "args")}
    is_float = not any(x.split.scales for x in summary(model, **plain).layers if x.inputs)
    return summary(model, format=format or (INT4 if is_float else None), **options), is_float


def public_name(location: Location) -> str:
    """A hub id, or a folder's own name: the page is for sharing, and a path is private."""
    path = Path(location).expanduser()
    if not path.exists():
        return str(location)
    return (path.parent if path.name == "config.json" else path).resolve().name


def check_path(path: Location, overwrite: bool) -> Path:
    path = local_path(path)
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"The report is a web page, so its name must end in .html; got {path}.")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder.")
    if os.path.lexists(path) and not overwrite:
        raise FileExistsError(f"{path} exists. Replace it with overwrite=True (--force).")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} to hold the report.")
    if not os.access(path.parent, os.W_OK | os.X_OK):
        raise PermissionError(f"{path.parent} is not writable.")
    return path


def write(text: str, path: Path, overwrite: bool) -> None:
    staged = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with staged.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if not overwrite:
            path.touch(exist_ok=False)  # one may have appeared during the work
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


def render(
    title: str, sizes: Summary, found: Diagnosis | None, is_preview: bool, has_own_text: bool
) -> str:
    import jinja2

    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters |= {"size": size, "short": short_name, "fmt": format, "image": _image}
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        title=title,
        sizes=sizes,
        found=found,
        is_preview=is_preview,
        has_own_text=has_own_text,
        plots=plots,
        layers=layer_rows(sizes.layers),
        reasons=reasons_of(sizes.layers),
        memory=budget_rows(sizes.budget),
        **_of_sizes(sizes),
        **(_of_findings(found) if found else {}),
    )


def _of_sizes(sizes: Summary) -> dict[str, Any]:
    linear = [x for x in sizes.layers if x.inputs]
    formats = [x.format for x in linear]
    split = np.average([x.split for x in linear], 0, [x.size for x in linear])
    return {
        "format": statistics.mode(formats),
        "is_mixed": len(set(formats)) > 1,
        "split": Bits(*split),
        "shrink": 2 * sizes.parameters / sizes.nbytes,
    }


def _of_findings(found: Diagnosis) -> dict[str, Any]:
    ratios = [x.estimate / x.measured for x in found.layers if x.estimate and x.measured]
    effects = [x.effect for x in found.layers]
    count = max(1, len(effects) // 10)
    return {
        "has_depth": has_depth(found),
        "ratios": ratios,
        "effect_sum": sum(effects),
        "worst_count": count,
        "worst_share": sum(effects[:count]) / (sum(effects) or 1),
        "outlier": max(found.layers, key=lambda x: x.outlier_ratio),
        "int4_errors": [x for x in found.group_errors if x.format.has_zero_points],
    }


def _image(figure: Any) -> str:
    """Returns a data URL. Unlike inline SVG, an <img> cannot run scripts or clash with ids."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", dpi=200, metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
