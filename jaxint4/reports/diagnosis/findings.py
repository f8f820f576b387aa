"""What a diagnosis holds."""

import dataclasses
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxint4.core.formats.format import Format
from jaxint4.reports.diagnosis.rounding import GroupError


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
        """The measured effect if there is one, else the estimate, else the weight error."""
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
        layers: The quantized layers, worst first.
        metric: What they are ranked by: "kl", the "output" of a function, or their "weights".
        has_original: Whether the float model was given. If not, rounding errors were simulated.
        unfolded: Scales that calibration moved between layers were fitted and undone first.
        total: The metric for the whole model, measured, which needs the original.
        tokens: How many tokens a language model was run on.
        sample: Some weights of the worst layer.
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


class Estimate(NamedTuple):
    """A first look at one layer: its rounded and its float matrix, and the fields of `Damage`."""

    name: str
    format: Format
    changed: Any
    original: Any
    estimate: float | None
    channels: np.ndarray
