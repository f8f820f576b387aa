"""One step of training: the gradient over a window of batches, and the optimizer's update."""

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
from jaxint4.train.by_layer import in_pieces
from jaxint4.train.loss import weighted_mean
from jaxint4.train.objective import Carried, Objective, Score
from jaxint4.train.state import Record, State

_MOST_PROBED = 300  # updates


class Diverged(ValueError):
    """The loss or its gradient stopped being finite."""


class Gathered(NamedTuple):
    """What a window of batches gave. `total` is the sum of their gradients times their weights."""

    total: Any
    weight: float
    carried: Carried
    record: Record


class Steps:
    """Takes a state forward. Each of its methods raises `Diverged` on a NaN."""

    def __init__(
        self, objective: Objective, optimizer: optax.GradientTransformation, seed: int, mesh: Any
    ) -> None:
        self._objective, self._seed, self._mesh = objective, seed, mesh
        self._optimizer = optax.with_extra_args_support(optimizer)
        self._update = in_pieces(self._updated, donate=True)
        self._add, self._norm = in_pieces(_add, donate=True), in_pieces(optax.tree.norm)

    def first_state(self) -> State:
        # Copies, since steps overwrite them in place.
        trainable = on_mesh.on_mesh(jax.tree.map(jnp.copy, self._objective.start), self._mesh)
        held = jax.tree.map(jnp.array, self._optimizer.init(trainable))
        return State(trainable, on_mesh.on_mesh(held, self._mesh))

    def gather(self, now: State, window: tuple[Any, ...]) -> Gathered:
        total, scores, carried = None, [], now.carried
        for index, batch in enumerate(on_mesh.side_by_side(window, self._mesh), now.batches):
            key = jax.random.fold_in(jax.random.key(self._seed), index)
            score, gradient, carried = self._objective.gradient(now.trainable, carried, batch, key)
            total = gradient if total is None else self._add(total, gradient)
            scores.append(score)
        weight = sum(float(score.weight) for score in scores)
        record: Record = {"step": now.step + 1}
        if tokens := sum(map(_tokens, window)):
            record["tokens"] = tokens
        if weight:
            record["loss"] = weighted_mean(scores)
            record["gradient_norm"] = float(self._norm(total)) / weight
            _check_finite(now, record["loss"] + record["gradient_norm"])
            if not any("loss" in earlier for earlier in now.history):
                _check_first_step(scores, record["gradient_norm"])
        return Gathered(total, weight, carried, record)

    def apply(self, now: State, found: Gathered) -> State:
        """Returns the state one step on. The arrays of `now` and `found` are used up."""
        trained = now.trainable, now.optimizer
        if found.weight:
            trained = self._stepped(found.total, trained, found.weight, found.record["loss"])
        changes = {"trainable": trained[0], "optimizer": trained[1], "carried": found.carried}
        return dataclasses.replace(now, step=now.step + 1, **changes)

    def scores(self, now: State, batches: Iterable[Any]) -> list[tuple[Any, Any]]:
        key = jax.random.key(self._seed)
        scores = [self._objective.score(now.trainable, now.carried, b, key) for b in batches]
        losses = [loss for loss, weight in scores if weight]
        _check_finite(now, sum(map(float, [self._norm(now.trainable), *losses])))
        return list(scores)

    def probe(self, step: int) -> list[float]:
        """Returns how far the optimizer moves made-up weights, at the start and around `step`.

        An Optax optimizer is a pair of closures, so only what it does can tell it from another.
        """

        def filled(value: float) -> Any:
            return jax.tree.map(lambda x: jnp.full_like(x, value), like)

        def moved(weight: float, gradients: tuple[float, ...], count: int) -> float:
            def counted(leaf: Array) -> Array:
                is_count = leaf.ndim == 0 and leaf.dtype == jnp.int32
                return jnp.full_like(leaf, count) if is_count else leaf

            trained = filled(weight), jax.tree.map(counted, self.first_state().optimizer)
            for updates in range(1, _MOST_PROBED):
                gradient = gradients[min(updates, len(gradients)) - 1]
                trained = self._stepped(filled(gradient), trained, 1.0, 1.0)
                change = self._add(trained[0], filled(-weight)) if weight else trained[0]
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

    def _stepped(self, total: Any, trained: Any, weight: float, loss: float) -> Any:
        placed = on_mesh.shardings(trained)
        trained = self._update(total, *trained, weight, loss)
        return jax.block_until_ready(jax.device_put(trained, placed) if placed else trained)

    def _updated(self, total: Any, trainable: Any, held: Any, weight: Array, loss: Array) -> Any:
        gradient = jax.tree.map(lambda g: g / weight, total)
        updates, held = self._optimizer.update(gradient, held, trainable, value=loss)
        return optax.apply_updates(trainable, updates), held


def _add(total: Any, more: Any) -> Any:
    return jax.tree.map(jnp.add, total, more)


def _check_finite(now: State, number: float) -> None:
    if not math.isfinite(number):
        raise Diverged(
            f"The loss or its gradient is NaN or infinite after step {now.step}, so training "
            "stopped. Lower the learning rate, or check the data."
        )


def _check_first_step(scores: list[Score], gradient_norm: float) -> None:
    """Looks for the mistakes in a loss that would otherwise spoil a whole run unseen."""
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
    """What a language model's batch holds, padding aside; 0 for a batch of another kind."""
    if isinstance(batch, Mapping) and "tokens" in batch:
        return int(np.count_nonzero(batch.get("segments", 0)) or np.size(batch["tokens"]))
    is_tokens = np.ndim(batch) == 2 and batch.dtype.kind in "iu" if hasattr(batch, "dtype") else 0
    return batch.size if is_tokens else 0
