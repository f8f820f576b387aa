"""Holding back Ctrl-C and SIGTERM until a checkpoint is written."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Notes the first Ctrl-C or SIGTERM in the list given, and delivers it on leaving."""
    received: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    before = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM) if is_main}
    before = {n: handler for n, handler in before.items() if handler not in (None, signal.SIG_IGN)}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def note(number: int, _: Any) -> None:
        received.append(number)
        restore()  # a second one stops at once

    for number in before:
        signal.signal(number, note)
    try:
        yield received
    finally:
        restore()
        if received:
            signal.raise_signal(received[0])
