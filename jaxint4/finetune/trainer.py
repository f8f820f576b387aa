"""The training loop."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import DTypeLike

from jaxint4.checkpoints.adapter import fingerprint
from jaxint4.checkpoints.folder import check_destination
from jaxint4.core.adapters import combine, partition, with_dropout
from jaxint4.core.lora import is_lora
from jaxint4.core.paths import Patterns
from jaxint4.core.processes import in_any
from jaxint4.finetune import history, spread, state
from jaxint4.finetune.heap import kept_heap
from jaxint4.finetune.loss import in_training_dtype, next_token_loss, weighted_mean
from jaxint4.finetune.state import Record, State
from jaxint4.models.decoder import Model
from jaxint4.models.sampling import check_count

CHECKPOINTS = "checkpoints"


class Diverged(ValueError):
    """The loss or its gradient stopped being finite."""


class Trainer:
    """Trains the adapters of any pytree, and leaves the rest as it is.

    Args:
        model: A tree with adapters, from `add_lora`.
        optimizer: Any Optax optimizer.
        loss: `loss(model, batch)` gives a mean, or a mean and the count that it is over, by which
            accumulated batches are weighted. One with a parameter `key` gets a fresh key each time.
            By default, `next_token_loss`.
        checkpoint_dir: Gets checkpoints, metrics.jsonl and loss.png. A run found there is resumed.
        resume: With False, a run found there is deleted instead.
        checkpoint_every: Steps between checkpoints. The end and Ctrl-C save too.
        accumulate: Batches in one step; by default 1, or what `Batches` asks for.
        remat: Recompute activations in the backward pass; by default, for large batches.
        dtype: A loaded model's activations while training; by default bfloat16.
        include: Globs for further arrays to train, as in `partition`.
        seed: For dropout.
        progress: Report on stderr; by default, if it is a terminal.
        settings: Numbers and text that a resumed run must repeat, such as the learning rate.

    Attributes:
        history: After `fit`, the records of metrics.jsonl.
    """

    def __init__(
        self,
        model: Any,
        optimizer: optax.GradientTransformation,
        loss: Callable[..., Any] | None = None,
        *,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        resume: bool = True,
        checkpoint_every: int = 50,
        accumulate: int | None = None,
        remat: bool | None = None,
        dtype: DTypeLike | None = None,
        include: Patterns = (),
        seed: int = 0,
        progress: bool | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        if not hasattr(optimizer, "update"):
            raise TypeError("optimizer must be an Optax optimizer, such as optax.adamw(2e-4).")
        check_count(checkpoint_every, "checkpoint_every", least=1)
        check_count(1 if accumulate is None else accumulate, "accumulate", least=1)
        self._model, self._include = model, include
        if isinstance(model, Model):
            model = in_training_dtype(model)
            model = model if dtype is None else dataclasses.replace(model, dtype=np.dtype(dtype))
        elif loss is None or dtype is not None:
            raise TypeError("A tree that is not a loaded model needs a loss, and takes no dtype.")
        self._start, self._frozen = partition(model, include)
        self._optimizer = optax.with_extra_args_support(optimizer)
        self._mesh, placed = spread.mesh_of(model), None
        if self._mesh:
            self._start = spread.on_mesh(self._start, self._mesh)
            placed = spread.shardings(self._first_state())
        update = functools.partial(_update, self._optimizer)
        self._update = jax.jit(update, donate_argnums=(0, 1), out_shardings=placed)
        self._score, self._gradient = _functions(loss, remat, _has_dropout(model))
        self._folder = None if checkpoint_dir is None else Path(checkpoint_dir).expanduser()
        self._every, self._accumulate, self._progress = checkpoint_every, accumulate, progress
        self._seed, self._settings, self._resume = seed, dict(settings or {}), resume
        self.history: list[Record] = []

    def fit(
        self,
        batches: Iterable[Any],
        *,
        steps: int | None = None,
        held_out: Iterable[Any] | None = None,
        evaluate_every: int | None = None,
    ) -> Any:
        """Returns the trained model.

        Args:
            batches: What the loss takes. To resume, pass the same ones again, from the first.
            steps: Stop at this step, if the batches last that long.
            held_out: Batches to score at the start, at the end and every `evaluate_every` steps.

        Raises:
            Diverged: A ValueError. The last good checkpoint stays.
        """
        for name, count in {"steps": steps, "evaluate_every": evaluate_every}.items():
            check_count(1 if count is None else count, name, least=1)
        if isinstance(batches, Mapping | str) or isinstance(held_out, Mapping | str):
            raise TypeError("fit takes several batches. To pass one, put it in a list.")
        size = self._accumulate or getattr(batches, "accumulate", 1)
        if isinstance(batches, Sized):
            steps = min(steps or math.inf, -(-len(batches) // size))  # type: ignore[assignment]
        held_out = None if held_out is None else list(held_out)
        now = State(*self._first_state())
        stream = iter(batches)
        with self._opened(now, size) as (now, save), kept_heap():
            skipped = itertools.islice(stream, now.batches)
            if functools.reduce(lambda c, b: state.checksum(b, c), skipped, 0) != now.checksum:
                raise ValueError(
                    f"The run in {self._folder} read other batches. Resume it with the same data "
                    "in the same order, or train in another folder."
                )
            left = None if steps is None else max(steps - now.step, 0)
            windows = itertools.islice(itertools.batched(stream, size), left)
            with _deferred_signals() as signals, history.display(steps, self._progress) as show:
                now = self._run(now, windows, held_out, evaluate_every, save, show, signals)
        trained = combine(now.trainable, self._frozen)
        if isinstance(trained, Model):
            return dataclasses.replace(trained, dtype=self._model.dtype)
        return trained

    def _first_state(self) -> tuple[Any, Any]:
        trainable = jax.tree.map(jnp.copy, self._start)  # steps overwrite it in place
        held = jax.tree.map(jnp.array, self._optimizer.init(trainable))
        return trainable, spread.on_mesh(held, self._mesh)

    def _run(
        self,
        now: State,
        windows: Iterator[tuple[Any, ...]],
        held_out: list[Any] | None,
        evaluate_every: int | None,
        save: Callable[[State], None],
        show: Callable[[Record], None],
        signals: list[int],
    ) -> State:
        """A state is saved only once a loss has shown it sound, so before its own update."""
        self.history, window = now.history, ()

        def score_held_out() -> None:
            if held_out is not None and "held_out_loss" not in now.history[-1]:
                scores = self._checked_scores(now, held_out)
                now.history[-1]["held_out_loss"] = weighted_mean(scores)
                show(now.history[-1])
                if self._folder:
                    history.write_metrics(self._folder, now.history)

        def check_and_save() -> None:
            if window:
                self._checked_scores(now, window)
                save(now)

        while True:
            try:
                following = next(windows, None)
            except BaseException:  # the data's failure need not cost the steps taken
                check_and_save()
                raise
            if following is None:
                break
            window = following
            if now.step == 0 or (evaluate_every and now.step % evaluate_every == 0):
                score_held_out()
            started = time.perf_counter()
            gradient, weight, record = self._accumulated(now, window)
            seconds = time.perf_counter() - started
            stopping = in_any(bool(signals))
            if stopping or (now.step and now.step % self._every == 0):
                save(now)
            if stopping:
                raise KeyboardInterrupt
            started = time.perf_counter()
            now = self._stepped(now, window, gradient, weight, record)
            del gradient
            seconds += time.perf_counter() - started
            now.history.append(record | {"tokens_per_second": record["tokens"] / seconds})
            show(now.history[-1])
            if self._folder:
                history.write_metrics(self._folder, now.history[-1:], append=True)

        if not any("loss" in record for record in now.history):
            raise ValueError("There was nothing to train on: no batch holds a target.")
        check_and_save()
        score_held_out()
        return now

    def _accumulated(self, now: State, window: tuple[Any, ...]) -> tuple[Any, float, Record]:
        """Returns the sum of the batches' gradients times their weights, and the weights' sum."""
        total, scores, window = None, [], spread.side_by_side(window, self._mesh)
        for index, batch in enumerate(window, now.batches):
            key = jax.random.fold_in(jax.random.key(self._seed), index)
            (_, score), gradient = self._gradient(now.trainable, self._frozen, batch, key)
            total = gradient if total is None else _add(total, gradient)
            scores.append(score)
        weight = sum(float(weight) for _, weight in scores)
        record: Record = {"step": now.step + 1, "tokens": sum(map(_tokens, window, scores))}
        if weight:
            record |= {"loss": weighted_mean(scores), "gradient_norm": float(_norm(total)) / weight}
            self._check_finite(now, record["loss"] + record["gradient_norm"])
        return total, weight, record

    def _stepped(
        self, now: State, window: tuple[Any, ...], gradient: Any, weight: float, record: Record
    ) -> State:
        trained = now.trainable, now.optimizer
        if weight:
            trained = jax.block_until_ready(
                self._update(*trained, gradient, weight, record["loss"])
            )
        checksum = state.checksum(window, now.checksum) if self._folder else 0
        return State(*trained, now.step + 1, now.batches + len(window), checksum, now.history)

    def _checked_scores(self, now: State, batches: Iterable[Any]) -> list[tuple[Any, Any]]:
        key = jax.random.key(self._seed)
        scores = [self._score(now.trainable, self._frozen, batch, key) for batch in batches]
        losses = [loss for loss, weight in scores if weight]
        self._check_finite(now, sum(map(float, [_norm(now.trainable), *losses])))
        return scores

    def _check_finite(self, now: State, number: float) -> None:
        if not math.isfinite(number):
            saved = state.checkpoints(self._folder / CHECKPOINTS) if self._folder else []
            raise Diverged(
                f"The loss or its gradient is NaN or infinite after step {now.step}, so training "
                "stopped. Lower the learning rate, or check the data."
                + (f" The last good checkpoint is {saved[-1]}." if saved else "")
            )

    @contextlib.contextmanager
    def _opened(self, start: State, size: int) -> Iterator[tuple[State, Callable[[State], None]]]:
        """Gives the state to go on from and a function that saves one, with the folder locked."""
        if (folder := self._folder) is None:
            yield start, lambda _: None
            return
        import filelock

        saved = folder / CHECKPOINTS
        check_destination(saved, overwrite=True)
        saved.mkdir(parents=True, exist_ok=True)
        shapes = [(x.shape, x.dtype) for x in jax.tree.leaves((start.trainable, start.optimizer))]
        adapters = [w for w in jax.tree.leaves(self._model, is_lora) if is_lora(w)]
        identity = self._settings | {
            "base": fingerprint(self._model),
            "adapter or optimizer": state.checksum(
                repr([shapes, [(w.scale, w.dropout) for w in adapters]])
            ),
            "accumulation": size,
            "seed": self._seed,
        }
        try:
            lock = filelock.FileLock(saved / f".lock{jax.process_index() or ''}")
            held = lock.acquire(blocking=False)
        except filelock.Timeout:
            raise FileExistsError(f"Another run is training in {folder}.") from None
        with held:
            if not self._resume:
                state.remove(state.checkpoints(saved))
            now = state.read(start, saved, identity)
            history.write_metrics(folder, now.history)
            try:
                yield now, functools.partial(state.write, folder=saved, identity=identity)
            finally:
                history.write_plot(folder, now.history)


def _functions(loss: Callable[..., Any] | None, remat: bool | None, dropout: bool) -> Any:
    """Returns functions of (trainable, frozen, batch, key): the score and its weighted gradient."""
    chosen: Any = loss or functools.partial(next_token_loss, remat=remat)
    takes_key = "key" in inspect.signature(chosen).parameters

    def score(trainable: Any, frozen: Any, batch: Any, key: Array, dropout: bool = False) -> Any:
        model = combine(trainable, frozen)
        model = with_dropout(model, jax.random.fold_in(key, 1)) if dropout else model
        result = chosen(model, batch, **({"key": key} if takes_key else {}))
        pair = result if isinstance(result, tuple) else (result, 1)
        if len(pair) != 2 or not all(hasattr(x, "real") and jnp.ndim(x) == 0 for x in pair):
            raise TypeError("The loss must return one number, or a mean and its count.")
        return pair

    def weighted(trainable: Any, frozen: Any, batch: Any, key: Array) -> tuple[Array, Any]:
        mean, weight = score(trainable, frozen, batch, key, dropout)
        return mean * jax.lax.stop_gradient(weight), (mean, weight)

    if loss is None:  # it compiles a block at a time, far sooner than the whole model would
        return score, jax.value_and_grad(weighted, has_aux=True)

    def gradient(*arguments: Any) -> Any:
        forward = jax.checkpoint(weighted) if remat else weighted
        (total, pair), found = jax.value_and_grad(forward, has_aux=True)(*arguments)
        # A mean over nothing is NaN, and so is its gradient.
        return (total, pair), jax.tree.map(lambda g: jnp.where(pair[1] > 0, g, 0), found)

    return jax.jit(score), jax.jit(gradient)


def _update(
    optimizer: Any, trainable: Any, held: Any, total: Any, weight: Array, loss: Array
) -> Any:
    gradient = jax.tree.map(lambda g: g / weight, total)
    updates, held = optimizer.update(gradient, held, trainable, value=loss)
    return optax.apply_updates(trainable, updates), held


@functools.partial(jax.jit, donate_argnums=0)
def _add(total: Any, more: Any) -> Any:
    return jax.tree.map(jnp.add, total, more)


_norm = jax.jit(optax.tree.norm)


def _has_dropout(model: Any) -> bool:
    return any(is_lora(w) and w.dropout for w in jax.tree.leaves(model, is_lora))


def _tokens(batch: Any, score: tuple[Any, Any]) -> int:
    """What a batch holds, padding aside; or for one of the user's own kind, its weight."""
    if isinstance(batch, Mapping) and "tokens" in batch:
        segments = np.asarray(batch.get("segments", 0))
        return int(np.count_nonzero(segments) or np.size(batch["tokens"]))
    return int(score[1])


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Notes the first Ctrl-C or SIGTERM in the list given, and delivers it on leaving."""
    received: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    before = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM) if is_main}
    before = {n: handler for n, handler in before.items() if handler not in (None, signal.SIG_IGN)}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def note(number: int, _: Any) -> None:
        received.append(number)
        restore()  # a second one stops at once

    for number in before:
        signal.signal(number, note)
    try:
        yield received
    finally:
        restore()
        if received:
            signal.raise_signal(received[0])
