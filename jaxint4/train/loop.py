"""The training loop: when to step, evaluate, save and stop."""

import contextlib
import dataclasses
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from jaxint4.core.processes import in_any
from jaxint4.train.loss import weighted_mean
from jaxint4.train.run_folder import RunFolder
from jaxint4.train.state import Record, State, checksum
from jaxint4.train.steps import Steps


@dataclasses.dataclass(frozen=True)
class Loop:
    """Saves a state only after its loss has proved finite, which is just before its update."""

    steps: Steps
    folder: RunFolder | None
    checkpoint_every: int
    held_out: list[Any] | None
    evaluate_every: int | None
    show: Callable[[Record], None]
    signals: list[int]

    def run(self, state: State, windows: Iterator[tuple[Any, ...]]) -> State:
        window: tuple[Any, ...] = ()
        while True:
            try:
                next_window = next(windows, None)
            except BaseException:  # keep the steps taken so far if reading the data fails
                self._check_and_save(state, window)
                raise
            if next_window is None:
                break
            if state.step == 0 or (self.evaluate_every and state.step % self.evaluate_every == 0):
                self._validate(state)
            state = self._step(state, window := next_window)

        if not any("loss" in record for record in state.history):
            raise ValueError("There was nothing to train on: no batch holds a target.")
        self._check_and_save(state, window)
        self._validate(state)
        return state

    def _step(self, state: State, window: tuple[Any, ...]) -> State:
        started = time.perf_counter()
        gradients = self.steps.accumulate(state, window)
        seconds, stopping = time.perf_counter() - started, in_any(bool(self.signals))
        if self.folder and (stopping or (state.step and state.step % self.checkpoint_every == 0)):
            self.folder.save(state)
        if stopping:
            raise KeyboardInterrupt
        started = time.perf_counter()
        state = self.steps.apply(state, gradients)
        record = gradients.record | {"seconds": seconds + time.perf_counter() - started}
        if "tokens" in record:
            record["tokens_per_second"] = record["tokens"] / record["seconds"]
        state.history.append(record)
        self.show(record)
        if self.folder:
            self.folder.write_metrics([record], append=True)
        read = checksum(window, state.checksum) if self.folder else 0
        return dataclasses.replace(state, batches=state.batches + len(window), checksum=read)

    def _validate(self, state: State) -> None:
        if self.held_out is not None and "held_out_loss" not in state.history[-1]:
            scores = self.steps.scores(state, self.held_out)
            state.history[-1]["held_out_loss"] = weighted_mean(scores)
            self.show(state.history[-1])
            if self.folder:
                self.folder.write_metrics(state.history)

    def _check_and_save(self, state: State, window: tuple[Any, ...]) -> None:
        if window:
            self.steps.scores(state, window)
            if self.folder:
                self.folder.save(state)


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Holds back the first Ctrl-C or SIGTERM until exit, so that a checkpoint can be written.

    Yields a list that gets the signal's number.
    """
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
