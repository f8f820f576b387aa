"""Showing a run's progress: a bar, a metrics file and a plot."""

import contextlib
import json
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from jaxint4.core.processes import is_leader
from jaxint4.train.state import Record

METRICS, PLOT = "metrics.jsonl", "loss.png"
_SECONDS_BETWEEN_LINES = 10


def describe(record: Record) -> str:
    """Returns a step's figures as one line.

    Example:
        >>> describe({"step": 3, "loss": 1.23456, "tokens_per_second": 1234.5})
        'loss 1.235, 1,234 tokens/s'
    """
    forms = {
        "loss": "loss {:.3f}",
        "held_out_loss": "held-out loss {:.3f}",
        "tokens_per_second": "{:,.0f} tokens/s",
    }
    if "tokens_per_second" not in record:
        forms["seconds"] = "{:.3g} s a step"
    return ", ".join(form.format(record[name]) for name, form in forms.items() if name in record)


@contextlib.contextmanager
def display(total: int | None, enabled: bool | None) -> Iterator[Callable[[Record], None]]:
    """Yields a callback for records. It draws a bar on a terminal, or prints lines if enabled."""
    if enabled is not False and sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
            task = bar.add_task("Training", total=total)
            yield lambda record: bar.update(
                task, completed=record["step"], description=describe(record) or "Training"
            )
        return
    last = -math.inf

    def line(record: Record) -> None:
        nonlocal last
        is_due = time.monotonic() - last > _SECONDS_BETWEEN_LINES or record["step"] == total
        if enabled and describe(record) and (is_due or "held_out_loss" in record):
            print(f"Step {record['step']}/{total or '?'}: {describe(record)}", file=sys.stderr)
            last = time.monotonic()

    yield line


def write_metrics(folder: Path, records: Sequence[Record], *, append: bool = False) -> None:
    if not is_leader():
        return
    text = "".join(json.dumps(record) + "\n" for record in records if len(record) > 1)
    if append:
        with (folder / METRICS).open("a") as file:
            file.write(text)
    else:
        _write_atomically(folder / METRICS, lambda path: path.write_text(text))


def write_plot(folder: Path, records: Sequence[Record]) -> None:
    if not is_leader():
        return
    from matplotlib.figure import Figure  # not pyplot, which keeps global state

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, label, style in (("loss", "training", "-"), ("held_out_loss", "held-out", "o-")):
        if points := [(record["step"], record[name]) for record in records if name in record]:
            axes.plot(*zip(*points, strict=True), style, label=label)
            axes.legend()
    axes.set(xlabel="step", ylabel="loss")
    axes.grid(alpha=0.3)
    _write_atomically(folder / PLOT, lambda path: figure.savefig(path, format="png"))


def _write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    new = path.with_name(f".{path.name}.new")
    write(new)
    new.replace(path)
