"""The training loop: when to step, score, save and stop."""

import dataclasses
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
    """A state is saved only once a loss has shown it sound, so just before its own update."""

    steps: Steps
    folder: RunFolder | None
    checkpoint_every: int
    held_out: list[Any] | None
    evaluate_every: int | None
    show: Callable[[Record], None]
    signals: list[int]

    def run(self, now: State, windows: Iterator[tuple[Any, ...]]) -> State:
        window: tuple[Any, ...] = ()
        while True:
            try:
                following = next(windows, None)
            except BaseException:  # the data's failure need not cost the steps taken
                self._check_and_save(now, window)
                raise
            if following is None:
                break
            if now.step == 0 or (self.evaluate_every and now.step % self.evaluate_every == 0):
                self._score_held_out(now)
            now = self._step(now, window := following)

        if not any("loss" in record for record in now.history):
            raise ValueError("There was nothing to train on: no batch holds a target.")
        self._check_and_save(now, window)
        self._score_held_out(now)
        return now

    def _step(self, now: State, window: tuple[Any, ...]) -> State:
        started = time.perf_counter()
        found = self.steps.gather(now, window)
        seconds, stopping = time.perf_counter() - started, in_any(bool(self.signals))
        if self.folder and (stopping or (now.step and now.step % self.checkpoint_every == 0)):
            self.folder.save(now)
        if stopping:
            raise KeyboardInterrupt
        started = time.perf_counter()
        now = self.steps.apply(now, found)
        record = found.record | {"seconds": seconds + time.perf_counter() - started}
        if "tokens" in record:
            record["tokens_per_second"] = record["tokens"] / record["seconds"]
        now.history.append(record)
        self.show(record)
        if self.folder:
            self.folder.write_metrics([record], append=True)
        read = checksum(window, now.checksum) if self.folder else 0
        return dataclasses.replace(now, batches=now.batches + len(window), checksum=read)

    def _score_held_out(self, now: State) -> None:
        if self.held_out is not None and "held_out_loss" not in now.history[-1]:
            now.history[-1]["held_out_loss"] = weighted_mean(self.steps.scores(now, self.held_out))
            self.show(now.history[-1])
            if self.folder:
                self.folder.write_metrics(now.history)

    def _check_and_save(self, now: State, window: tuple[Any, ...]) -> None:
        if window:
            self.steps.scores(now, window)
            if self.folder:
                self.folder.save(now)
