"""Results go to stdout; notes and progress go to stderr."""

import contextlib
import json
import sys
import time
from collections.abc import Iterator
from typing import Any

from jaxint4.core.progress import Progress
from jaxint4.reports.text import printable


def show(text: str, end: str = "\n") -> None:
    print(printable(text), end=end, flush=True)


def show_json(value: Any) -> None:
    """JSON has no NaN or infinity, so those become null."""
    print(json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None)), flush=True)


def note(text: str, end: str = "\n") -> None:
    print(printable(text), end=end, file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Progress]:
    """Yields a callback for (done, total). If stderr is not a terminal, it logs once a minute."""
    if not sys.stderr.isatty():
        note(label)
        yield _logger(label)
        return
    from rich import console, markup, progress

    # Speed is averaged over an hour, since one step of a large model can take minutes.
    with progress.Progress(
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        speed_estimate_period=3600,
    ) as bar:
        task = bar.add_task(markup.escape(printable(label)), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _logger(label: str) -> Progress:
    first: list[float] = []  # the time and count of the first call, as a resumed run starts late
    written = time.monotonic()

    def log(done: int, total: int) -> None:
        nonlocal written
        now = time.monotonic()
        first[:] = first or [now, done]
        if now - written >= 60 and done > first[1]:
            minutes, written = (now - first[0]) * (total - done) / (done - first[1]) / 60, now
            note(f"{label}: {done / total:.0%}, about {minutes:.0f} min left")

    return log
