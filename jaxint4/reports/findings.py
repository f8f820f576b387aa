"""What a diagnosis holds."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxint4.core.format import Format
from jaxint4.reports import rounding
from jaxint4.reports.rounding import GroupError


@dataclasses.dataclass(frozen=True)
class Damage:
    """What rounding one layer does, while all the others stay float.

    Attributes:
        weight_error: The root mean square of the error, over that of the weight.
        estimate: A language model's KL, to second order.
        measured: That KL, or for a function its result's relative error, from really running it.
        channels: The root mean square of each input channel: of the activations in a language
            model, and otherwise of the weights.
    """

    name: str
    weight_error: float
    estimate: float | None
    measured: float | None
    channels: np.ndarray = dataclasses.field(repr=False, compare=False)

    @property
    def effect(self) -> float:
        """The best figure that there is."""
        return next(x for x in (self.measured, self.estimate, self.weight_error) if x is not None)

    @property
    def usual_channel(self) -> float:
        """The median of the channels that are in use."""
        used = self.channels[self.channels > 0]
        return float(np.median(used)) if used.size else 1.0

    @property
    def outlier_ratio(self) -> float:
        return float(self.channels.max()) / self.usual_channel


class Sample(NamedTuple):
    """A few output channels of one layer, [inputs, outputs]. The original may be unknown."""

    name: str
    format: Format
    original: np.ndarray | None
    reconstructed: np.ndarray


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    """What `diagnose` finds.

    Attributes:
        layers: The quantized ones, worst first.
        metric: What they are ranked by: "kl", the "output" of a function, or their "weights".
        has_original: Without it, noise as large as each grid's steps stood for the errors.
        unfolded: Scales that calibration moved between layers were fitted and undone first.
        total: The metric for the whole model, measured, which needs the original.
        tokens: How many a language model was run on.
        sample: Of the worst layer.
    """

    layers: tuple[Damage, ...] = dataclasses.field(repr=False)
    metric: Literal["kl", "output", "weights"]
    has_original: bool
    sample: Sample = dataclasses.field(repr=False)
    group_errors: tuple[GroupError, ...] = dataclasses.field(repr=False)
    unfolded: bool = False
    total: float | None = None
    top1_agreement: float | None = None
    tokens: int | None = None


def sample_of(name: str, fmt: Format, changed: Any, original: Any, has_original: bool) -> Sample:
    """Without a true original, the one in its place is the reconstruction."""
    ours, theirs = (np.array(rounding.some_outputs(matrix)) for matrix in (changed, original))
    return Sample(name, fmt, theirs, ours) if has_original else Sample(name, fmt, None, theirs)


def ranked(layers: Iterable[Damage]) -> tuple[Damage, ...]:
    """Worst first. A layer known only by its weights' error comes after those known better."""
    return tuple(
        sorted(layers, key=lambda x: (x.measured is None and x.estimate is None, -x.effect))
    )


def gathered(
    layers: Iterable[Damage], metric: Any, samples: Mapping[str, Sample], **fields: Any
) -> Diagnosis:
    layers = ranked(layers)
    originals = [sample.original for sample in samples.values() if sample.original is not None]
    errors = rounding.group_errors(originals) if originals else ()
    return Diagnosis(layers, metric, bool(originals), samples[layers[0].name], errors, **fields)
