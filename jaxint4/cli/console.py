"""Results go to stdout; notes and progress go to stderr."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterator
from typing import Any

from jaxint4.reports.text import printable


def show(text: str, end: str = "\n") -> None:
    print(printable(text), end=end, flush=True)


def show_json(value: Any) -> None:
    print(json.dumps(value), flush=True)


def note(text: str, end: str = "\n") -> None:
    print(printable(text), end=end, file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a function of (done, total). Away from a terminal, the label alone is written."""
    if not sys.stderr.isatty():
        note(label)
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(printable(label)), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
