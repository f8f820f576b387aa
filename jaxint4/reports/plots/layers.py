"""Plots that compare layers."""

from collections.abc import Callable

import numpy as np
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from jaxint4.core.paths import list_names
from jaxint4.models.names import LINEARS
from jaxint4.reports.diagnosis.findings import Damage, Diagnosis
from jaxint4.reports.plots import style
from jaxint4.reports.summary.text import place_of

_METRICS = {
    "kl": "KL from rounding that layer alone, in nats",
    "output": "error in the result from that layer alone",
    "weights": "relative error in the weights",
}
_WARM = ["#fdf8ee", "#f9dc9a", "#f0954a", "#cf3f45", "#5c1648"]
_COOL = ["#f3f8fc", "#b5d8ea", "#4fa3cf", "#2f5fc0", "#221a5e"]
_MOST_KINDS = 12


def damage(diagnosis: Diagnosis, count: int = 8) -> Figure:
    """The layers that hurt most. For a language model, estimates are shown too."""
    worst = style.expect(diagnosis, Diagnosis, "diagnose").layers[:count]
    if not worst or count < 1:
        raise ValueError(f"count must be at least 1, got {count}.")
    worst = tuple(x for x in worst if _is_ranked(x, diagnosis)) or worst
    figure = style.new_figure(1.1 + 0.27 * len(worst))
    axes = style.bar_axes(figure, [style.short_name(x.name) for x in worst], "")
    figure.supxlabel(_METRICS[diagnosis.metric], color=style.MUTED, fontsize=10)
    kinds = {
        "measured": ([x.measured for x in worst], _WARM[3]),
        "estimated": ([None if x.measured is not None else x.effect for x in worst], _WARM[2]),
    }
    for label, (values, color) in kinds.items():
        if bars := {row: value for row, value in enumerate(values) if value is not None}:
            axes.barh([*bars], [*bars.values()], 0.68, color=color, label=label)
    checked = {row: x.estimate for row, x in enumerate(worst) if x.estimate and x.measured}
    if checked:
        dots = {"color": style.INK, "markersize": 5, "markeredgecolor": "white"}
        axes.plot([*checked.values()], [*checked], "D", label="its estimate", **dots)  # type: ignore[arg-type]
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5]))
    if diagnosis.metric == "kl":
        axes.xaxis.set_major_formatter("{x:g}")
        style.add_legend(figure, 3)
    else:
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    return figure


def damage_map(diagnosis: Diagnosis) -> Figure:
    """Every layer's effect, by its depth and its kind."""
    metric = style.expect(diagnosis, Diagnosis, "diagnose").metric
    layers = [x for x in diagnosis.layers if _is_ranked(x, diagnosis)]
    return _map(layers, lambda x: x.effect, _METRICS[metric], _WARM)


def outlier_layers(diagnosis: Diagnosis) -> Figure:
    """How far each layer's largest input channel stands above its median one."""
    layers = list(style.expect(diagnosis, Diagnosis, "diagnose").layers)
    return _map(
        layers, lambda x: x.outlier_ratio, "largest input channel over the median", _COOL, "x"
    )


def outliers(diagnosis: Diagnosis, layer: str | None = None) -> Figure:
    """The size of each input channel in one layer; by default, the one with the worst outlier."""
    layers = {x.name: x for x in style.expect(diagnosis, Diagnosis, "diagnose").layers}
    if layer is not None and layer not in layers:
        raise ValueError(f"There is no layer {layer!r}. The names are: {list_names(layers)}.")
    chosen = layers[layer] if layer else max(layers.values(), key=lambda x: x.outlier_ratio)
    sizes, figure = np.maximum(chosen.channels / chosen.usual_channel, 0.01), style.new_figure(3.2)
    what = "activations" if diagnosis.metric == "kl" else "weights"
    x_label = f"input channel of {style.short_name(chosen.name)}"
    axes = style.tidy(figure.add_subplot(), x_label, f"size of its {what}, over the median")
    dot = 2.5 if len(sizes) > 256 else 6
    axes.plot(sizes, ".", color=style.GREY, markersize=dot, rasterized=len(sizes) > 2048)
    top = [channel for channel in np.argsort(-sizes)[:24] if sizes[channel] > 4]
    axes.vlines(top, 1, sizes[top], color=style.BLUE, linewidth=0.9)
    axes.plot(top, sizes[top], "o", color=style.BLUE, markersize=4)
    for channel in top[:3]:
        side = 1 if channel < 0.85 * len(sizes) else -1
        at, align = (channel, sizes[channel]), "left" if side > 0 else "right"
        style.add_note(axes, str(channel), at, (5 * side, 0), ha=align, color=style.BLUE)
    low, high = np.clip(sizes.min() / 1.2, 0.1, 0.5), max(sizes.max() * 1.5, 5)
    axes.set(yscale="log", ylim=(low, high), xlim=(-0.02 * len(sizes), 1.02 * len(sizes)))
    style.plain_log_ticks(axes.yaxis, np.log10(high / low), "x")
    return figure


def has_depth(diagnosis: Diagnosis) -> bool:
    """Whether the layers' names are numbered, so that they make a map."""
    layers = [x for x in diagnosis.layers if _is_ranked(x, diagnosis)]
    return len({place_of(x.name).number for x in layers} - {None}) > 1


def _is_ranked(layer: Damage, diagnosis: Diagnosis) -> bool:
    return diagnosis.metric != "output" or layer.measured is not None


def _map(
    layers: list[Damage],
    value: Callable[[Damage], float],
    label: str,
    colors: list[str],
    unit: str = "",
) -> Figure:
    places = [(place_of(x.name), value(x)) for x in layers]
    cells = {((p.before, p.after), p.number): found for p, found in places if p.number is not None}
    if not cells:
        raise ValueError("A map needs layers whose names are numbered, such as layers/3/up.")
    order = {f"/{name}/kernel": (rank, "") for rank, name in enumerate(LINEARS)}
    kinds = [*dict.fromkeys(kind for kind, _ in cells)][:_MOST_KINDS]
    kinds.sort(key=lambda kind: order.get(kind[1], (len(order), "".join(kind))))
    depths = sorted({depth for _, depth in cells})
    grid = np.array([[cells.get((kind, depth), np.nan) for depth in depths] for kind in kinds])

    high = max(float(np.nanmax(grid)), 1e-12)
    low = float(np.clip(np.nanpercentile(grid, 2), high / 1000, high / 2))
    figure = style.new_figure(1.35 + 0.27 * len(kinds))
    has_one_stem = len({before for before, _ in kinds}) == 1
    names = [
        after.lstrip("/") if has_one_stem and after != "/kernel" else f"{before}*{after}"
        for before, after in kinds
    ]
    axes = style.bar_axes(figure, list(map(style.short_name, names)), "depth")
    mesh = axes.pcolormesh(
        np.arange(len(depths) + 1) - 0.5,
        np.arange(len(kinds) + 1) - 0.5,
        np.maximum(grid, low),
        cmap=LinearSegmentedColormap.from_list("", colors).with_extremes(bad=style.FAINT),
        norm=LogNorm(low, high),
        edgecolors="white",
        linewidth=0.6 if len(depths) <= 48 else 0.2,
    )
    ticks = range(
        0, len(depths), next(n for n in (1, 2, 5, 10, 20, len(depths)) if len(depths) <= 9 * n)
    )
    axes.set_xticks(ticks, [str(depths[tick]) for tick in ticks])
    axes.grid(False)
    axes.spines["bottom"].set_visible(False)
    scale = figure.colorbar(mesh, location="top", aspect=36, pad=0.03)
    scale.outline.set_visible(False)  # type: ignore[operator]
    scale.set_label(label, color=style.MUTED, fontsize=10)
    scale.ax.tick_params(
        which="both", color=style.GREY, labelcolor=style.INK, labelsize=style.SMALL
    )
    style.plain_log_ticks(scale.ax.xaxis, np.log10(high / low), unit)
    return figure
