"""The look that the plots share. It is set on each figure, and never in Matplotlib's settings."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from jaxint4.reports.text import printable

INK, MUTED, FAINT, GREY = "#1c2430", "#5b6675", "#e4e8ee", "#aab3c0"
BLUE, ORANGE, TEAL, PURPLE, GOLD, PINK = (
    "#2f6fd0", "#e5702a", "#1a9e8c", "#8a5cc2", "#e3b23c", "#d45d8c",
)  # fmt: skip
SERIES = BLUE, ORANGE, TEAL, PURPLE, GOLD, PINK
WIDTH = 5.0  # inches: at a phone's width, its text is still legible
SMALL = 9.5
# For names from a user's model, in which $ and \ must not be read as markup.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
_LONGEST_NAME = 30


def new_figure(height: float) -> Figure:
    return Figure(figsize=(WIDTH, height), layout="constrained", facecolor="white")


def tidy(axes: Axes, x: str = "", y: str = "", grid: Any = "y") -> Axes:
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GREY)
    axes.tick_params(which="both", color=GREY, labelcolor=INK, labelsize=SMALL)
    axes.set_xlabel(x, color=MUTED, fontsize=10, **LITERAL)
    axes.set_ylabel(y, color=MUTED, fontsize=10, **LITERAL)
    if grid:
        axes.grid(axis=grid, color=FAINT, linewidth=0.8)
    axes.set_axisbelow(True)
    return axes


def bar_axes(figure: Figure, labels: list[str], x: str) -> Axes:
    """For horizontal bars, the first on top."""
    axes = tidy(figure.add_subplot(), x, grid="x")
    axes.set_yticks(range(len(labels)), labels, **LITERAL)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    return axes


def add_legend(figure: Figure, columns: int) -> None:
    spacing: dict[str, Any] = {"handlelength": 1.0, "handletextpad": 0.4, "columnspacing": 1.0}
    legend = figure.legend(
        loc="outside upper center", ncols=columns, frameon=False, fontsize=SMALL, **spacing
    )
    for text in legend.get_texts():
        text.set(color=INK, **LITERAL)


def add_note(
    axes: Axes, text: str, at: Any, offset: tuple[float, float] = (4, 0), **style: Any
) -> None:
    style = {"color": INK, "fontsize": SMALL, "va": "center", **LITERAL, **style}
    axes.annotate(text, at, xytext=offset, textcoords="offset points", **style)


def plain_log_ticks(axis: Any, decades: float, unit: str = "") -> None:
    """Labels a log axis with plain numbers, adding ticks at 2 and 5 if its range is short."""
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if decades < 2.2 else (1,)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}{unit}"))
    axis.set_minor_formatter(NullFormatter())


def short_name(name: str) -> str:
    name = printable(name, one_line=True).removeprefix("params/").removesuffix("/kernel")
    return name if len(name) <= _LONGEST_NAME else "…" + name[1 - _LONGEST_NAME :]


def expect[T](value: Any, kind: type[T], maker: str) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"This plot takes the result of {maker}, not a {type(value).__name__}.")
    return value
