"""Compiles on every core at once, and then times one thing at a time on a quiet GPU."""

import itertools
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from benchmarks.accelerator.products import Measure

_PATIENCE_SECONDS = 240  # a kernel that hangs cannot be interrupted, so its process is ended


def measure_all(
    prepare: Callable[[Any], Measure], jobs: Sequence[Any]
) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yields each job with what `prepare(job)()` returned. Neighbouring jobs share a process."""
    context = multiprocessing.get_context("spawn")
    cores = min(16, len(os.sched_getaffinity(0)))
    shares = list(itertools.batched(jobs, -(-len(jobs) // cores)))
    shared = context.Barrier(len(shares)), context.Lock(), context.Queue()
    processes = [context.Process(target=_work, args=(prepare, own, *shared)) for own in shares]
    for process in processes:
        process.start()
    try:
        for _ in jobs:
            yield shared[-1].get(timeout=_PATIENCE_SECONDS)
    finally:
        for process in processes:
            process.kill()
            process.join()


def _work(prepare: Callable[[Any], Measure], jobs: Any, compiled: Any, gpu: Any, out: Any) -> None:
    ready = []
    for job in jobs:
        try:
            ready.append((job, prepare(job)))
        except Exception as error:  # one refused tiling must not end the run
            out.put((job, {"failed": f"{type(error).__name__}: {error}"[:300]}))
    compiled.wait()
    with gpu:
        for job, measure in ready:
            out.put((job, measure()))
