"""Reporting how far a long job has come."""

from collections.abc import Callable

# Called with the work done so far, and its total.
Progress = Callable[[int, int], None]


def phases(progress: Progress | None, *costs: float) -> list[Progress]:
    """Splits one measure of progress among the phases of a job, in proportion to their costs."""

    def phase(index: int) -> Progress:
        def report(done: int, total: int) -> None:
            if progress:
                share = (sum(costs[:index]) + costs[index] * done / total) / sum(costs)
                progress(round(1000 * share), 1000)

        return report

    return list(map(phase, range(len(costs))))
