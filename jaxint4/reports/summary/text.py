"""A summary's rows, for a terminal and for a page."""

import dataclasses
import itertools
import re
from collections.abc import Iterable
from typing import NamedTuple

from jaxint4.reports.summary.budget import Budget
from jaxint4.reports.summary.layer import Layer
from jaxint4.reports.text import printable, size, table

_MOST_ROWS = 40  # in a longer table, identical layers share a row


class Place(NamedTuple):
    """A name split at its first number, which is usually the block's index."""

    before: str
    number: int | None
    after: str


def place_of(name: str) -> Place:
    found = re.fullmatch(r"(\D*)([0-9]{1,9})(.*)", name, re.DOTALL)
    return Place(found[1], int(found[2]), found[3]) if found else Place(name, None, "")


def layer_rows(layers: tuple[Layer, ...], every_layer: bool = False) -> list[tuple[Layer, int]]:
    """Groups layers that differ only in their index. Returns a row and a count for each group."""
    if every_layer or len(layers) <= _MOST_ROWS:
        return [(layer, 1) for layer in layers]
    alike: dict[tuple[Place, Layer], list[Layer]] = {}
    for layer in layers:
        key = place_of(layer.name)._replace(number=None), dataclasses.replace(layer, name="")
        alike.setdefault(key, []).append(layer)
    rows = []
    for (place, like), some in alike.items():
        numbers = _ranges(place_of(layer.name).number or 0 for layer in some)
        name = f"{place.before}{numbers}{place.after}" if some[1:] else some[0].name
        rows.append((dataclasses.replace(like, name=name), len(some)))
    return rows


def budget_rows(budget: Budget) -> list[tuple[str, int, str]]:
    """Returns each part's name, its bytes, and a remark. The totals' names start with "total"."""
    rows = [("weights", budget.weights, ""), ("embeddings", budget.embeddings, "")]
    rows.append(("adapters", budget.adapters, ""))
    if (cache := budget.cache) and cache.context and cache.nbytes:
        others = [
            f"{size(sizes[cache.context])} in {kind}"
            for kind, sizes in cache.by_type.items()
            if kind != cache.dtype
        ]
        held = f"{cache.batch:,} x {cache.context:,} tokens in {cache.dtype}"
        rows.append(("KV cache", cache.nbytes, "; ".join([held, *others])))
    rows += [
        ("total to run", budget.inference, "activations aside"),
        ("gradients", budget.gradients, ""),
        ("optimizer state", budget.optimizer, ""),
        ("total to fine-tune", budget.training or 0, "no cache; activations aside"),
    ]
    return [row for row in rows if row[1]]


def reasons_of(layers: tuple[Layer, ...]) -> list[str]:
    """Each reason once, so that a table can cite it by number."""
    return [*dict.fromkeys(layer.reason for layer in layers if layer.reason)]


def layers_text(layers: tuple[Layer, ...], slow_paths: tuple[str, ...], every_layer: bool) -> str:
    rows = layer_rows(layers, every_layer)
    reasons = reasons_of(layers)
    cells = [
        (
            x.name,
            "x".join(map(str, x.shape)),
            x.format,
            f"{x.bits:.2f}",
            size(x.nbytes) if count == 1 else f"{count} x {size(x.nbytes)}",
            f"{x.kernel} [{reasons.index(x.reason) + 1}]" if x.reason else x.kernel,
        )
        for x, count in rows
    ]
    notes = [
        f"[{number}] {'Slow path: ' * (reason in slow_paths)}{printable(reason)}"
        for number, reason in enumerate(reasons, 1)
    ]
    listed = table([("layer", "shape", "format", "bits", "bytes", "kernel"), *cells])
    return "\n".join([listed, "", *notes] if notes else [listed])


def budget_text(budget: Budget, platform: str) -> str:
    rows = [(name, size(nbytes), remark) for name, nbytes, remark in budget_rows(budget)]
    return table([(f"memory on a {platform.upper()}", "bytes", ""), *rows])


def _ranges(numbers: Iterable[int]) -> str:
    """Abbreviates consecutive numbers as ranges.

    Example:
        >>> _ranges([5, 0, 1, 2])
        '0-2,5'
    """
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
