"""`calibrate`."""

import dataclasses
from typing import Any

import numpy as np

from jaxint4.calibration import passes, sensitivity, sweep, text, tuning
from jaxint4.calibration.recipes import RECIPES
from jaxint4.core.format import INT4, Format
from jaxint4.core.trees import quantize
from jaxint4.models.decoder import Model


def calibrate(model: Model, fmt: Format = INT4, data: Any = None, method: str = "best") -> Model:
    """Quantizes a float model's linear layers so that its predictions change least."""
    if method not in RECIPES:
        raise ValueError(f"method must be one of {', '.join(RECIPES)}; got {method!r}.")
    recipe, stand_in = RECIPES[method], quantize(model, Format("int8"))
    share = min(1.0, model.config.blocks[0].intermediate / 1536)
    solving, measuring, steps = (
        round(share * count) for count in (recipe.solving, recipe.sensitivity, recipe.tuning)
    )
    length = min(512, model.config.context) if data is None else np.shape(data)[1]
    tokens = text.write_text(stand_in, solving + steps, length)
    if data is not None:
        tokens[::2][: len(data)] = model.check_tokens(data)[: len(tokens[::2])]
    known = sensitivity.measure(stand_in, tokens[:measuring]) if measuring else None
    streams, blocks = sweep.first_streams(model, tokens[:solving]), []
    for index, block in enumerate(model.layers):
        grids = {passes.kernel_path(index, name): fmt for name in passes.LINEARS}
        block, streams, _ = sweep.solve_block(block, index, streams, grids, recipe.damping, known)
        blocks.append(block)
    student = dataclasses.replace(model, layers=tuple(blocks))
    return tuning.tune(student, model, tokens[solving:]) if steps else student
