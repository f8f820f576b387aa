"""What each method does, and on how much text."""

import dataclasses
from typing import Literal

from jaxint4.calibration.solver import DAMPING, Damping

Method = Literal["best", "gptq", "awq"]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Counts are of windows, for a model of full size.

    Attributes:
        solving: Windows that the layers are solved on.
        sensitivity: Windows, among those, that the gradients are measured on.
        tuning: Further windows, one for each step of tuning.
        feedback: Round with error feedback; otherwise scale channels and clip.
    """

    solving: int
    sensitivity: int = 0
    tuning: int = 0
    feedback: bool = True
    damping: Damping = DAMPING


RECIPES: dict[str, Recipe] = {
    "best": Recipe(solving=128, sensitivity=32, tuning=32),
    "gptq": Recipe(solving=48),
}
