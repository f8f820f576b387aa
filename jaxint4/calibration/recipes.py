"""What each method does, and on how much text."""

import dataclasses
import math

from jaxint4.calibration.solver.gptq import DAMPING, Damping
from jaxint4.models.config import Config

_FULL_WIDTH = 1536  # a narrower model has fewer directions to measure, and needs less text


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Counts are of batches: for a language model, windows of text.

    Attributes:
        solving: Those that the layers are solved on.
        measuring: Those, among them, that each layer's sensitivity is measured on.
        sweeps: For a function, the rounds that each make up for the errors of those before.
        feedback: Round with error feedback; otherwise scale channels and clip.
        between_outputs: Feed errors forward between a layer's outputs too.
        smooth: Move range from large inputs into their weights first.
    """

    solving: int = 0
    measuring: int = 0
    sweeps: int = 6
    feedback: bool = True
    between_outputs: bool = False
    smooth: bool = False
    damping: Damping = DAMPING


RECIPES = {
    "best": Recipe(solving=128, measuring=32, between_outputs=True),
    "gptq": Recipe(solving=40, measuring=4),
    "awq": Recipe(solving=24, measuring=0, sweeps=0, feedback=False),
}
_MEASURING_FOR_BITS = 16


def check_options(method: str, effort: float, smooth: bool | None) -> None:
    if method not in RECIPES:
        raise ValueError(f"method must be one of {', '.join(RECIPES)}; got {method!r}.")
    if not 0 < effort <= 16:
        raise ValueError(f"effort must be above 0 and at most 16, got {effort}.")
    if smooth is not None and not isinstance(smooth, bool):
        raise TypeError(f"smooth must be True, False or None, got {smooth!r}.")
    if smooth is False and not RECIPES[method].feedback:
        raise ValueError("awq is smoothing, so it cannot be turned off. Use another method.")


def recipe_for(method: str, config: Config | None, effort: float, is_mixed: bool) -> Recipe:
    """Returns the method's recipe, with as much data as suits the model and the effort."""
    recipe = RECIPES[method]
    share = effort * (min(1.0, config.widest_input / _FULL_WIDTH) if config else 1)
    # Without feedback between outputs, only a language model's first token needs measuring.
    measuring = max(
        recipe.measuring if config or recipe.between_outputs else 0, _MEASURING_FOR_BITS * is_mixed
    )
    return dataclasses.replace(
        recipe,
        solving=max(2, math.ceil(share * recipe.solving)),
        measuring=math.ceil(share * measuring),
        sweeps=math.ceil(effort * recipe.sweeps),
    )
