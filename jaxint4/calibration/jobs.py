"""Where a calibration's data comes from: a language model's own text, or a user's batches."""

import math
import warnings
from typing import Any

import jax
import numpy as np

from jaxint4.calibration import sensitivity
from jaxint4.calibration.journal import Journal
from jaxint4.calibration.networks.base import Sensitivity
from jaxint4.calibration.networks.decoder import Decoder
from jaxint4.calibration.networks.function import Function, Programs, as_batches, check_one_device
from jaxint4.calibration.recipes import Recipe
from jaxint4.calibration.solver.gptq import all_finite, check_finite
from jaxint4.calibration.text import corpus
from jaxint4.calibration.text.corpus import Corpus
from jaxint4.checkpoints import streaming
from jaxint4.checkpoints.bases import fingerprint
from jaxint4.checkpoints.loading import choose_formats
from jaxint4.core.formats.format import Format
from jaxint4.core.paths import Patterns
from jaxint4.core.progress import Progress
from jaxint4.core.trees.leaves import map_weights, named_leaves
from jaxint4.core.trees.quantizing import quantize
from jaxint4.models.decoder import Model, weight_shapes
from jaxint4.models.names import path_in

_MOST_WEIGHTS_IN_8_BITS = 2_000_000_000


def layer_formats(model: Model, fmt: Format, skip: Patterns) -> dict[str, Format]:
    """Returns `fmt` for the path of each linear layer that is not skipped."""
    chosen = choose_formats(weight_shapes(model.config), fmt, skip, None)
    return {path: fmt for path in weight_shapes(model.config) if chosen.get(path)}


class CalibrationText:
    """The data of a language model, which it mostly writes itself.

    Attributes:
        sizes: By path, the count of inputs and of weights of each layer to quantize.
    """

    def __init__(self, model: Model, fmt: Format, data: Any, skip: Patterns) -> None:
        shapes = weight_shapes(model.config)
        self.sizes = {
            x: (shapes[x][-2], math.prod(shapes[x])) for x in layer_formats(model, fmt, skip)
        }
        self.network, self._model = Decoder(model), model
        self._given = corpus.check_data(model, data)
        self._rounded: Model | None = None

    def digest(self) -> object:
        """Also refuses weights that cannot be calibrated."""

        def checked(prefix: str, part: Any) -> str:
            for name, value in ((prefix + x.names[0], x.value) for x in named_leaves(part)):
                if isinstance(value, jax.Array):
                    check_finite(value, name)
                elif prefix:
                    raise ValueError(
                        f"{name} is quantized or adapted, and {streaming.ROUNDED_TWICE}"
                    )
            return fingerprint(part)

        head = checked("", self._model.with_blocks(()))
        blocks = [checked(path_in(at, ""), block) for at, block in enumerate(self._model.layers)]
        return head, blocks, self._model.files.contents, fingerprint(self._given)

    def gather(
        self, recipe: Recipe, seed: int, journal: Journal, progress: Progress
    ) -> tuple[Corpus, Any]:
        def write() -> tuple[np.ndarray, ...]:
            try:
                return (
                    *corpus.gather(self._stand_in(), self._given, recipe.solving, seed, progress),
                )
            except ValueError:
                self.network.check_activations()
                raise

        text = Corpus(*map(np.asarray, journal.cached("text", write)))
        return text, text.fitting

    def measure(
        self, batches: Any, seed: int, progress: Progress, bits: float | None
    ) -> dict[str, Any]:
        network = Decoder(self._stand_in()) if len(batches) else None
        self._rounded = None
        return _as_dicts(sensitivity.measure(network, batches, seed, progress) if network else {})

    def _stand_in(self) -> Model:
        """Writing and measuring need the whole model in memory, so a rounded copy stands in."""
        if self._rounded is None:
            weights = sum(map(math.prod, weight_shapes(self._model.config).values()))
            fmt = Format("int8") if weights <= _MOST_WEIGHTS_IN_8_BITS else Format(group_size=32)
            blocks = streaming.rounded(self._model, layer_formats(self._model, fmt, ())).layers
            self._rounded = self._model.with_blocks(tuple(blocks))
        return self._rounded


class CalibrationBatches:
    """The data of any other model, which the user gives."""

    def __init__(self, tree: Any, fmt: Format, data: Any, fn: Any, **choice: Any) -> None:
        self._batches = as_batches(data)
        check_one_device(tree, self._batches)
        nearest = quantize(tree, fmt, fn=fn, args=self._batches[0], **choice)
        students = {
            after.names[0]: after.value
            for before, after in zip(named_leaves(tree), named_leaves(nearest), strict=True)
            if type(before.value) is not type(after.value)
        }
        self.sizes = {path: (like.inputs, like.size) for path, like in students.items()}
        self.network = Function(tree, Programs(fn), students)

    def digest(self) -> object:
        """A function is known only by what it returns."""
        parts = self.network.tree, self._batches, self.network.outputs(self._batches[0])
        flags = [x for x in jax.tree.leaves(self._batches) if isinstance(x, int | float | str)]
        axes = [(x.stack_shape, x.in_axes) for x in self.network.students.values()]
        return (
            flags,
            axes,
            fingerprint(map_weights(lambda _, x: x if hasattr(x, "shape") else None, parts)),
        )

    def gather(self, *_: Any) -> Any:
        return None, self._batches

    def measure(
        self, batches: Any, seed: int, progress: Progress, bits: float | None
    ) -> dict[str, Any]:
        try:
            found = sensitivity.measure(self.network, batches, seed, progress) if batches else {}
            if not all_finite([0.0, found]):
                raise ValueError("its gradient is not finite")
            if found and not any(one.outputs.any() for one in found.values()):
                raise ValueError("its gradient is zero")
            return _as_dicts(found)
        except (ValueError, TypeError, NotImplementedError) as error:
            reason = f"fn cannot be differentiated ({str(error).partition('. ')[0][:200]})"
            if bits is not None:
                raise ValueError(f"bits needs gradients, but {reason}.") from error
            warnings.warn(f"{reason}, so the method is gptq.", stacklevel=4)
            return {}


def _as_dicts(found: dict[str, Sensitivity]) -> dict[str, Any]:
    return {name: one._asdict() for name, one in found.items()}
