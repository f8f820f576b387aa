"""Turns timings into Markdown tables."""

import collections
from collections.abc import Iterator
from typing import Any

from benchmarks.accelerator.cases import ROWS

_DENSE = ("cublas", "xla bfloat16")


def tables(results: list[dict[str, Any]]) -> Iterator[str]:
    """Each cell: microseconds, then our speed over the faster dense product and the best peer."""
    times: dict[Any, dict[str, float]] = collections.defaultdict(dict)
    for row in results:
        if "us" in row:
            fmt = None if row["by"] in _DENSE else row["format"]
            found = times[row["shape"], fmt, row["rows"], row["transposed"]]
            found[row["by"]] = min(row["us"], found.get(row["by"], row["us"]))

    def cell(shape: str, fmt: str, rows: tuple[int, bool]) -> str:
        peers = dict(times[shape, fmt, *rows])
        if (ours := peers.pop("jaxint4", None)) is None:
            return "failed"
        rivals = times[shape, None, *rows], peers
        ratios = [f"{min(rival.values()) / ours:.2f}" if rival else "none" for rival in rivals]
        return f"{ours:.{int(ours < 100)}f} ({', '.join(ratios)})"

    for fmt in dict.fromkeys(row["format"] for row in results):
        yield f"\n| {fmt} | " + " | ".join(f"{m}{' transposed' * t}" for m, t in ROWS) + " |"
        yield "|---" * (len(ROWS) + 1) + "|"
        for shape in dict.fromkeys(row["shape"] for row in results):
            yield f"| {shape} | " + " | ".join(cell(shape, fmt, rows) for rows in ROWS) + " |"
