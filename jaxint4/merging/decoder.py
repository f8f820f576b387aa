"""A language model's data for a merge, and its scores."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxint4.calibration.networks import passes
from jaxint4.calibration.networks.decoder import Decoder, Streams
from jaxint4.calibration.sweep import Swept
from jaxint4.core.progress import Progress
from jaxint4.core.trees.adapters import without_lora
from jaxint4.core.trees.leaves import map_weights
from jaxint4.data.batches import pack_all
from jaxint4.merging import text
from jaxint4.merging.report import MergeReport
from jaxint4.merging.weight import merge_weight
from jaxint4.models.decoder import Model
from jaxint4.models.names import HEAD
from jaxint4.train.loss import in_training_dtype, mean_loss

_VALIDATION_WINDOWS = 2
_LEAST_CHANGE = 1e-6  # about twice the KL from the base, below which there is nothing to keep
_HARMLESS_NOISE = 0.02  # on the same scale: 1% of perplexity


class MergeText:
    """See `fitting.Job`, and `merge_lora` for the arguments."""

    def __init__(
        self, model: Model, data: Any, held_out: Any, windows: int | None, seed: int
    ) -> None:
        self._model, self._seed = model, seed
        self._examples, self._scored, self._scored_on = text.prepare(model, data, held_out, seed)
        # About five tokens for each input of the widest layer.
        self._windows = windows or int(np.clip(model.config.widest_input // 96, 8, 128))

    def batches(self, steps: int, progress: Progress) -> list[np.ndarray]:
        edges = np.cumsum([_VALIDATION_WINDOWS, self._windows, steps]).tolist()
        tokens, is_own = text.mix(self._model, self._examples, edges[2], self._seed, progress)
        unused = tokens[: edges[0]][is_own[: edges[0]]]
        self._scored = self._scored or text.as_examples(self._model, unused)
        return np.split(tokens, edges[:2])

    def network(self, tree: Model) -> Decoder:
        return Decoder(tree)

    def merged(self, swept: Swept) -> Model:
        """Also merges the adapters that the solver skips: on floats, the head and the embedding."""
        model = swept.network.tree
        inputs = {HEAD: model.final_norm(Streams(*swept.state).student)} if swept.state else {}
        return map_weights(lambda path, weight: merge_weight(path, weight, inputs.get(path)), model)

    def share_of_change(self, batches: np.ndarray) -> Callable[[Model], float]:
        """Measures how far a merge moves the logits in the direction that the adapters do."""

        def end(model: Model) -> tuple[Model, Array]:  # 16 bits would hide a small change
            return Decoder(model, jnp.float32).final_stream(batches)

        ends = end(without_lora(self._model)), end(self._model)

        def share_of(merged: Model) -> float:
            wanted, made, missed = map(float, _changes(*ends, end(merged)))
            is_sound = wanted > _LEAST_CHANGE and missed < max(wanted, _HARMLESS_NOISE)
            return made / wanted if is_sound else math.nan

        return share_of

    def report(self, merged: Model) -> MergeReport:
        model = self._model
        batches = pack_all(self._scored or text.as_examples(model, text.sample(model, 2, 0)))
        models = without_lora(model), model, merged
        base, adapter, after = (mean_loss(in_training_dtype(one), batches) for one in models)
        return MergeReport(base, adapter, after, self._scored_on)


@jax.jit
def _changes(*ends: tuple[Model, Array]) -> Array:
    """The adapters' symmetric KL from the base, the merge's part in it, and its own from them."""

    def some_rows(_: Array, base: Array, tuned: Array, merged: Array) -> Array:
        change, miss = (jax.nn.softmax(tuned) - jax.nn.softmax(other) for other in (base, merged))
        terms = change * (tuned - base), change * (merged - base), miss * (tuned - merged)
        return jnp.stack([term.sum(1).mean() for term in terms])

    return passes.map_logits(some_rows, ends).mean(0)
