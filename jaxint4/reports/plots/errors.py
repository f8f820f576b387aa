"""Plots of the error in the weights."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from jaxint4.reports.diagnosis.findings import Diagnosis
from jaxint4.reports.diagnosis.rounding import GRIDS
from jaxint4.reports.plots import style

_MOST_SHOWN = 64  # weights of one channel


def group_sizes(diagnosis: Diagnosis) -> Figure:
    """The error from rounding to nearest, against the group size, and against what that costs."""
    if not (errors := style.expect(diagnosis, Diagnosis, "diagnose").group_errors):
        raise ValueError("This plot needs the float weights, with at least 16 inputs a layer.")
    figure = style.new_figure(5.0)
    by_size, by_bits = figure.subplots(2)
    for grid, color in zip(GRIDS, style.SERIES, strict=False):
        own = [
            x for x in errors if (x.format.grid, x.format.symmetric) == (grid.grid, grid.symmetric)
        ]
        sizes, found = [x.format.group_size or 0 for x in own], [x.error for x in own]
        label = grid.grid.upper() + " symmetric" * grid.symmetric
        by_size.plot(sizes, found, "o-", color=color, markersize=4, label=label)
        by_bits.plot([x.bits for x in own], found, "o-", color=color, markersize=4)
    by_size.set_xscale("log", base=2)
    by_size.set_xticks(sizes, list(map(str, sizes)))
    by_size.minorticks_off()
    for axes, label in ((by_size, "weights in a group"), (by_bits, "bits per weight")):
        style.tidy(axes, label, "relative error")
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5]))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    style.add_legend(figure, 4)
    return figure


def weights(diagnosis: Diagnosis) -> Figure:
    """Original and reconstructed weights of the worst layer: one group, then their spread."""
    name, fmt, original, reconstructed = style.expect(diagnosis, Diagnosis, "diagnose").sample
    figure = style.new_figure(5.0)
    run, spread = figure.subplots(2)
    shown = (
        slice(min(fmt.group_length(len(reconstructed)), _MOST_SHOWN)),
        reconstructed.shape[1] // 2,
    )
    ours = reconstructed[shown]
    inputs = np.arange(len(ours))
    if len(levels := np.unique(ours)) <= 16:  # else the grid lies in another basis, or is finer
        run.hlines(levels, -1, len(ours), color=style.FAINT, linewidth=0.9, zorder=0)
    limit = float(np.abs(reconstructed).max()) or 1.0
    bins = np.linspace(-limit, limit, 82)
    if original is not None:
        run.vlines(inputs, original[shown], ours, color=style.GREY, linewidth=1)
        run.plot(inputs, original[shown], "o", color=style.BLUE, markersize=3.6, label="original")
        spread.stairs(*np.histogram(original, bins), fill=True, color=style.BLUE, alpha=0.35)
    run.plot(inputs, ours, "_", color=style.ORANGE, markersize=6, mew=1.8, label="reconstructed")
    spread.stairs(*np.histogram(reconstructed, bins), color=style.ORANGE, linewidth=1.3)
    spread.set_yscale("log")
    style.plain_log_ticks(spread.yaxis, 3)
    style.tidy(run, "the inputs of one group", "weight", grid=None).set_xlim(-1, len(ours))
    style.tidy(spread, f"{reconstructed.size:,} weights of {style.short_name(name)}", "count")
    style.add_legend(figure, 2)
    return figure
