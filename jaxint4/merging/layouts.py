"""Merging adapters so that the result can be saved in a given layout."""

from typing import Any

from jaxint4.checkpoints.card import Card
from jaxint4.checkpoints.foreign.formats import fixes_scales, format_for_merge
from jaxint4.core.progress import Progress
from jaxint4.core.trees.adapters import without_lora
from jaxint4.merging.api import merge_lora
from jaxint4.merging.report import MergeReport
from jaxint4.models.decoder import Model


class LayoutMerge:
    """The arguments are those of `merge_lora` and `save`.

    Attributes:
        format: The merged model's format, or None if the layout takes the base's.
    """

    def __init__(self, model: Model, layout: str = "native", method: str = "best") -> None:
        self._model, self._method = model, "dense" if layout == "dense" else method
        self.format = format_for_merge(layout, without_lora(model))
        self._steps = 0 if not self.format and fixes_scales(layout, without_lora(model)) else None

    def run(
        self, data: Any = None, held_out: Any = None, progress: Progress | None = None
    ) -> tuple[Model, MergeReport]:
        reports: list[MergeReport] = []
        merged = merge_lora(
            self._model,
            data,
            method=self._method,
            format=self.format,
            steps=self._steps,
            held_out=held_out,
            report=reports.append,
            progress=progress,
        )
        return merged, reports[0]

    def card(self, base: str, report: MergeReport) -> Card:
        losses = {name: getattr(report, f"{name}_loss") for name in ("base", "adapter", "merged")}
        quality = {f"{name} loss on {report.scored_on}": loss for name, loss in losses.items()}
        method = "LoRA, merged" + f" by {self._method}" * (self._method != "dense")
        return Card(base, method, quality)
