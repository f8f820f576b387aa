"""Rounding to nearest, as the baseline that a calibrated model is compared with."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxint4.calibration.jobs import layer_formats
from jaxint4.calibration.networks.decoder import Decoder
from jaxint4.calibration.text.corpus import Corpus
from jaxint4.checkpoints import streaming
from jaxint4.checkpoints.converting import check_holds
from jaxint4.checkpoints.files.source import Source
from jaxint4.checkpoints.loading import choose_formats
from jaxint4.core.arrays.nearest import quantize_array
from jaxint4.core.formats.format import Format
from jaxint4.core.paths import Patterns
from jaxint4.models.decoder import Model, weight_shapes
from jaxint4.models.names import TABLES


class Baseline:
    """A float checkpoint rounded to nearest. Raises if `layout` cannot hold the result.

    Attributes:
        original: The float model, which reads each block from disk when it is needed.
        tables: The embedding and output head, if `head_format` quantizes them.
    """

    def __init__(
        self, source: Source, fmt: Format, skip: Patterns, head_format: Format | None, layout: str
    ) -> None:
        if not isinstance(original := streaming.open_model(source), Model):
            raise ValueError(f"{source} holds a plain tree, not a language model.")
        chosen = choose_formats(weight_shapes(original.config), fmt, skip, head_format)
        self.tables: dict[str, Any] = {
            path: quantize_array(table, head_format, axes=1, name=path)
            for path in TABLES
            if head_format and chosen.get(path) and (table := getattr(original, path)) is not None
        }
        unrotated = dataclasses.replace(fmt, rotation=None)  # rotation can make nearest worse
        rounded = streaming.rounded(original, layer_formats(original, unrotated, skip))
        self.model, self.original = dataclasses.replace(rounded, **self.tables), original
        check_holds(layout, self.model)

    def compare(self, models: Mapping[str, Model], text: Corpus) -> dict[str, dict[str, float]]:
        """For each source of validation text: each model's KL, and the baseline's as "nearest"."""
        dtype = self.original.dtype
        teacher, students = Decoder(self.original, dtype), {**models, "nearest": self.model}
        return {
            source: {k: Decoder(x, dtype).distance(teacher, windows) for k, x in students.items()}
            for source, windows in (("the model's own text", text.own), ("your text", text.given))
            if len(windows)
        }
