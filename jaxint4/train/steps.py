"""One step of training: accumulating gradients over a window of batches, and the update."""

import dataclasses
import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxint4.train import on_mesh
from jaxint4.train.by_layer import jit_by_layer
from jaxint4.train.loss import weighted_mean
from jaxint4.train.objective import Carried, Objective, Score
from jaxint4.train.state import Record, State

_MAX_PROBE_UPDATES = 300


class Diverged(ValueError):
    """The loss or its gradient stopped being finite."""


class Gradients(NamedTuple):
    """The result of one step's batches. `total` is the weighted sum of their gradients."""

    total: Any
    weight: float
    carried: Carried
    record: Record


class Steps:
    """Advances a training state. Its methods raise `Diverged` on a NaN."""

    def __init__(
        self, objective: Objective, optimizer: optax.GradientTransformation, seed: int, mesh: Any
    ) -> None:
        self._objective, self._seed, self._mesh = objective, seed, mesh
        self._optimizer = optax.with_extra_args_support(optimizer)
        self._update = jit_by_layer(self._update_fn, donate=True)
        self._add, self._norm = jit_by_layer(_add, donate=True), jit_by_layer(optax.tree.norm)

    def first_state(self) -> State:
        # Copies, since steps overwrite them in place.
        trainable = on_mesh.replicate(jax.tree.map(jnp.copy, self._objective.start), self._mesh)
        opt_state = jax.tree.map(jnp.array, self._optimizer.init(trainable))
        return State(trainable, on_mesh.replicate(opt_state, self._mesh))

    def accumulate(self, state: State, window: tuple[Any, ...]) -> Gradients:
        total, scores, carried = None, [], state.carried
        for index, batch in enumerate(on_mesh.stack_rows(window, self._mesh), state.batches):
            key = jax.random.fold_in(jax.random.key(self._seed), index)
            score, gradient, carried = self._objective.gradient(
                state.trainable, carried, batch, key
            )
            total = gradient if total is None else self._add(total, gradient)
            scores.append(score)
        weight = sum(float(score.weight) for score in scores)
        record: Record = {"step": state.step + 1}
        if tokens := sum(map(_tokens, window)):
            record["tokens"] = tokens
        if weight:
            record["loss"] = weighted_mean(scores)
            record["gradient_norm"] = float(self._norm(total)) / weight
            _check_finite(state, record["loss"] + record["gradient_norm"])
            if not any("loss" in earlier for earlier in state.history):
                _check_first_step(scores, record["gradient_norm"])
        return Gradients(total, weight, carried, record)

    def apply(self, state: State, found: Gradients) -> State:
        """Returns the state after the update. The arrays of both arguments are donated."""
        trained = state.trainable, state.optimizer
        if found.weight:
            trained = self._run_update(found.total, trained, found.weight, found.record["loss"])
        changes = {"trainable": trained[0], "optimizer": trained[1], "carried": found.carried}
        return dataclasses.replace(state, step=state.step + 1, **changes)

    def scores(self, state: State, batches: Iterable[Any]) -> list[tuple[Any, Any]]:
        key = jax.random.key(self._seed)
        scores = [self._objective.score(state.trainable, state.carried, b, key) for b in batches]
        losses = [loss for loss, weight in scores if weight]
        _check_finite(state, sum(map(float, [self._norm(state.trainable), *losses])))
        return list(scores)

    def probe(self, step: int) -> list[float]:
        """Returns how far the optimizer moves dummy weights, at the start and around `step`.

        An Optax optimizer is a pair of closures, so two can be compared only by running them.
        """

        def filled(value: float) -> Any:
            return jax.tree.map(lambda x: jnp.full_like(x, value), like)

        def moved(weight: float, gradients: tuple[float, ...], count: int) -> float:
            def counted(leaf: Array) -> Array:
                is_count = leaf.ndim == 0 and leaf.dtype == jnp.int32
                return jnp.full_like(leaf, count) if is_count else leaf

            trained = filled(weight), jax.tree.map(counted, self.first_state().optimizer)
            for updates in range(1, _MAX_PROBE_UPDATES):
                gradient = gradients[min(updates, len(gradients)) - 1]
                trained = self._run_update(filled(gradient), trained, 1.0, 1.0)
                change = jax.tree.map(lambda x: x - weight, trained[0]) if weight else trained[0]
                size = float(self._norm(change)) / math.sqrt(optax.tree.size(like))
                # optax.MultiSteps moves nothing until it has gathered all its gradients.
                if updates >= len(gradients) and (size or not gradient):
                    break
            sign = float(jax.tree.leaves(change)[0].sum()) if not weight else 1.0
            return math.copysign(size, sign) * updates

        like, gradients = self.first_state().trainable, (1.0, -1e-2, 1e-4, 1e-6)
        # Weight decay shows without a gradient. The offset keeps its rounding error from counting.
        decay = 3e-4 + moved(1.0, (0.0, 0.0), step // 2)
        return [moved(0.0, gradients, 0), moved(0.0, gradients[:2], max(step - 2, 0)), decay]

    def _run_update(self, total: Any, trained: Any, weight: float, loss: float) -> Any:
        placed = on_mesh.shardings(trained)
        trained = self._update(total, *trained, weight, loss)
        return jax.block_until_ready(jax.device_put(trained, placed) if placed else trained)

    def _update_fn(
        self, total: Any, trainable: Any, opt_state: Any, weight: Array, loss: Array
    ) -> Any:
        gradient = jax.tree.map(lambda g: g / weight, total)
        updates, opt_state = self._optimizer.update(gradient, opt_state, trainable, value=loss)
        return optax.apply_updates(trainable, updates), opt_state


def _add(total: Any, more: Any) -> Any:
    return jax.tree.map(jnp.add, total, more)


def _check_finite(state: State, number: float) -> None:
    if not math.isfinite(number):
        raise Diverged(
            f"The loss or its gradient is NaN or infinite after step {state.step}, so training "
            "stopped. Lower the learning rate, or check the data."
        )


def _check_first_step(scores: list[Score], gradient_norm: float) -> None:
    """Catches mistakes in a loss function that would silently ruin the run."""
    for count in (float(score.weight) for score in scores):
        if count and count < 1:
            raise ValueError(
                f"The loss's second result is {count:g}, which is no count. It weights the batch, "
                "so it cannot be a metric such as accuracy. Return the mean alone."
            )
    if not gradient_norm:
        warnings.warn(
            "The first gradient is exactly zero, so the adapters may never train. The loss must "
            "run the model that it is given, and not one that it closes over.",
            stacklevel=6,
        )


def _tokens(batch: Any) -> int:
    """Counts a language model's tokens, without padding. Any other batch has 0."""
    if isinstance(batch, Mapping) and "tokens" in batch:
        return int(np.count_nonzero(batch.get("segments", 0)) or np.size(batch["tokens"]))
    is_tokens = np.ndim(batch) == 2 and batch.dtype.kind in "iu" if hasattr(batch, "dtype") else 0
    return batch.size if is_tokens else 0
