"""Plots of a summary."""

import collections
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxint4.core.formats.format import INT4, NF4, Format
from jaxint4.reports.plots import style
from jaxint4.reports.summary.api import Summary
from jaxint4.reports.summary.bits import format_bits
from jaxint4.reports.summary.layer import Layer
from jaxint4.reports.text import size

_PRECISIONS: dict[str, int | Format] = {
    "32-bit": 32,
    "16-bit": 16,
    "INT8": Format("int8"),
    "INT4": INT4,
    "NF4": NF4,
}
_FORMATS = {
    "INT4, group 32": Format(group_size=32),
    "INT4, group 64": INT4,
    "INT4, group 128": Format(group_size=128),
    "NF4, group 64": Format("nf4"),
    "NF4, 8-bit scales": NF4,
}
_PARTS = {
    "codes": style.GREY,
    "scales": style.BLUE,
    "zero points": style.TEAL,
    "meta-scales": style.ORANGE,
    "per input": style.PINK,
    "adapters": style.PURPLE,
    "padding": style.GOLD,
}


def memory(summary: Summary) -> Figure:
    """The model's memory beside what it would be with its linear layers at other precisions."""
    linear, budget = _linear(summary), summary.budget
    own = sum(x.nbytes - x.split.adapter * x.size / 8 for x in linear)

    def bytes_in(kind: int | Format) -> float:
        if isinstance(kind, int):
            return kind * sum(x.size for x in linear) / 8
        return sum(x.size * kind.bits_per_weight(x.inputs or 1) for x in linear) / 8

    sizes = {name: bytes_in(kind) for name, kind in _PRECISIONS.items()} | {"this model": own}
    parts: dict[str, tuple[Any, str]] = {
        "linear layers": (np.array([*sizes.values()]), style.BLUE),
        "embeddings": (budget.embeddings, style.TEAL),
        "other weights": (budget.weights - own, style.GREY),
        "adapters": (budget.adapters, style.PURPLE),
        "KV cache": (summary.cache_bytes or 0, style.ORANGE),
    }
    unit, unit_name = _unit(sizes["32-bit"])
    figure = style.new_figure(3.2)
    axes, ends = style.bar_axes(figure, [*sizes], unit_name), np.zeros(len(sizes))
    for name, (nbytes, color) in parts.items():
        is_visible = np.max(nbytes) > 0.003 * sizes["32-bit"]
        label = name if is_visible else None
        axes.barh(range(len(sizes)), nbytes / unit, 0.68, ends / unit, color=color, label=label)
        ends = ends + nbytes
    _finish_bars(axes, ends / unit, list(map(size, ends)))
    style.add_legend(figure, 4)
    return figure


def bits(summary: Summary) -> Figure:
    """Bits per linear weight by what they hold, in common formats and in the model's own."""
    linear = _linear(summary)
    by_inputs = collections.Counter[int]()
    for layer in linear:
        by_inputs[layer.inputs or 1] += layer.size
    rows = {
        name: np.average([format_bits(fmt, n) for n in by_inputs], 0, [*by_inputs.values()])
        for name, fmt in _FORMATS.items()
    }
    rows["this model"] = np.average([x.split for x in linear], 0, [x.size for x in linear])
    table, figure = np.array([*rows.values()]), style.new_figure(3.2)
    # The first four bits are codes in every format, and would leave the rest too thin to see.
    start = 3.8 if table[:, 0].min() >= 4 and table.sum(1).max() < 6 else 0
    axes = style.bar_axes(figure, [*rows], "bits per weight" + f", from {start}" * bool(start))
    ends = np.zeros(len(rows))
    for (name, color), widths in zip(_PARTS.items(), table.T, strict=True):
        if widths.max() > 5e-4:
            axes.barh(range(len(rows)), widths, 0.68, ends, color=color, label=name)
        ends = ends + widths
    _finish_bars(axes, ends, [f"{end:.3f}" for end in ends], start=start)
    style.add_legend(figure, 5 if len(axes.containers) <= 5 else 4)
    return figure


def context(summary: Summary) -> Figure:
    """The memory to run a language model, against the context, for each type of KV cache."""
    if (cache := style.expect(summary, Summary, "summary").budget.cache) is None:
        raise ValueError("Only a language model has a KV cache to plot.")
    unit, unit_name = _unit(summary.nbytes + max(cache.by_type[cache.dtype].values()))
    figure = style.new_figure(3.2)
    each = f" in each of {cache.batch:,} sequences" * (cache.batch > 1)
    axes = style.tidy(
        figure.add_subplot(), f"tokens of context{each}", f"{unit_name}, with the weights"
    )
    for (kind, sizes), color in zip(cache.by_type.items(), style.SERIES, strict=False):
        totals = (summary.nbytes + np.array([*sizes.values()], float)) / unit
        axes.plot([*sizes], totals, "o-", color=color, markersize=4, label=f"{kind} cache")
    axes.axhline(summary.nbytes / unit, color=style.MUTED, linestyle=":", linewidth=1)
    axes.set_xscale("log", base=2)
    ticks = [n for n in sizes if n & (n - 1) == 0] or [*sizes]
    ticks = ticks[:: -(-len(ticks) // 9)]
    axes.set_xticks(ticks, [f"{n // 1024}k" if n % 1024 == 0 else str(n) for n in ticks])
    axes.minorticks_off()
    axes.set_ylim(bottom=0)
    style.add_legend(figure, 3)
    return figure


def _linear(summary: Summary) -> list[Layer]:
    if not (linear := [x for x in style.expect(summary, Summary, "summary").layers if x.inputs]):
        raise ValueError("There is nothing to plot: no weight is quantized or named 'kernel'.")
    return linear


def _unit(nbytes: float) -> tuple[float, str]:
    return next((x for x in ((1e9, "GB"), (1e6, "MB")) if nbytes >= x[0]), (1e3, "kB"))


def _finish_bars(axes: Axes, ends: np.ndarray, labels: list[str], start: float = 0) -> None:
    """Writes each bar's total, and the last row in bold."""
    for row, (end, label) in enumerate(zip(ends, labels, strict=True)):
        style.add_note(axes, label, (end, row), weight="bold" if row == len(ends) - 1 else "normal")
    axes.get_yticklabels()[-1].set_fontweight("bold")
    axes.set_xlim(start, start + 1.25 * (ends.max() - start))
