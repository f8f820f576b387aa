"""`Trainer`, which sets up a run."""

import contextlib
import dataclasses
import functools
import itertools
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import jax
import numpy as np
import optax
from jax.typing import DTypeLike

from jaxint4.checkpoints.bases import fingerprint
from jaxint4.core.arrays.lora import is_lora
from jaxint4.core.checks import check_count, local_path
from jaxint4.core.paths import Patterns
from jaxint4.data.tokenizer import with_stop_ids
from jaxint4.models.decoder import Model
from jaxint4.train import history, on_mesh
from jaxint4.train.heap import kept_heap
from jaxint4.train.loop import Loop, deferred_signals
from jaxint4.train.loss import in_training_dtype
from jaxint4.train.objective import Objective
from jaxint4.train.run_folder import RESUME_ADVICE, RunFolder
from jaxint4.train.state import Record, State, checksum
from jaxint4.train.steps import Diverged, Steps


class Trainer:
    """Trains the adapters of any pytree, and leaves the rest as it is.

    Args:
        model: A loaded model, an NNX model, linen's variables or any tree, after `add_lora`.
        optimizer: Any Optax optimizer that needs no line search.
        loss: `loss(model, batch)` returns the mean loss, or `(mean, count)`, where the count
            weights accumulated batches. It may also return, last, the variables that it changed,
            as linen's `apply` does with `mutable`; changes to an NNX model are kept without that.
            If it has a parameter `key`, that gets a fresh random key for each batch, and a
            parameter `train` is False during validation. By default, `next_token_loss`.
        checkpoint_dir: Where checkpoints, metrics.jsonl and loss.png go. A run found there is
            resumed, or refused if its base, optimizer, loss or batches differ.
        resume: With False, that run is replaced instead, once the new run has a checkpoint.
        checkpoint_every: Steps between checkpoints. The end and Ctrl-C save too.
        accumulate: Batches to accumulate gradients over; by default 1, or what `Batches` asks for.
        remat: Recompute activations in the backward pass; by default, for large batches.
        dtype: A loaded model's activations while training; by default bfloat16.
        include: Globs for further arrays to train, as in `partition`.
        fuse: Run the loss through `fuse`, so that it sees weights as float arrays. With False,
            and for a loaded model, it sees `LoraArray`s and must use `matmul`.
        seed: For dropout.
        progress: Report on stderr; by default, if it is a terminal.
        settings: Numbers and text that must match when resuming, such as a dataset's version.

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
        fuse: bool = True,
        seed: int = 0,
        progress: bool | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise TypeError("optimizer must be an Optax optimizer, such as optax.adamw(2e-4).")
        check_count(checkpoint_every, "checkpoint_every", least=1)
        check_count(1 if accumulate is None else accumulate, "accumulate", least=1)
        self._model = model
        if isinstance(model, Model):
            self._model = dataclasses.replace(model, files=with_stop_ids(model.files))
            model, fuse = in_training_dtype(model), False
            model = model if dtype is None else dataclasses.replace(model, dtype=np.dtype(dtype))
        elif loss is None or dtype is not None:
            raise TypeError("A tree that is not a loaded model needs a loss, and takes no dtype.")
        self._objective = Objective(model, loss, include, remat, fuse)
        self._steps = Steps(self._objective, optimizer, seed, on_mesh.mesh_of(model))
        self._path = None if checkpoint_dir is None else local_path(checkpoint_dir)
        self._every, self._accumulate, self._progress = checkpoint_every, accumulate, progress
        self._settings, self._resume = dict(settings or {}) | {"seed": seed}, resume
        self.history: list[Record] = []

    def fit(
        self,
        batches: Iterable[Any],
        *,
        steps: int | None = None,
        held_out: Iterable[Any] | None = None,
        evaluate_every: int | None = None,
        on_checkpoint: Callable[[Any], None] | None = None,
    ) -> Any:
        """Returns the trained model.

        Args:
            batches: What the loss takes. To resume, pass the same ones again, from the first.
            steps: Stop at this step, if the batches last that long.
            held_out: Validation batches, scored at the start, at the end and every
                `evaluate_every` steps.
            on_checkpoint: Called with the model each time that a checkpoint has been written.

        Raises:
            Diverged: The loss became NaN or infinite. The last good checkpoint is kept.
        """
        for name, count in {"steps": steps, "evaluate_every": evaluate_every}.items():
            check_count(1 if count is None else count, name, least=1)
        if isinstance(batches, Mapping | str) or isinstance(held_out, Mapping | str):
            raise TypeError("fit takes several batches. To pass one, put it in a list.")
        size = self._accumulate or getattr(batches, "accumulate", 1)
        if isinstance(batches, Sized):
            steps = min(steps or math.inf, -(-len(batches) // size))  # type: ignore[assignment]
        held_out = None if held_out is None else list(held_out)
        state, stream = self._steps.first_state(), iter(batches)

        def on_save(state: State) -> None:
            if on_checkpoint:
                on_checkpoint(self._trained(state))

        folder = None
        if self._path:
            folder = RunFolder(self._path, self._identity(state, size), self._steps.probe, on_save)
        with contextlib.ExitStack() as stack:
            if folder:
                state = stack.enter_context(folder.opened(state, self._resume))
                self._skip_seen_batches(state, stream, size, steps, folder.has_probe)
            self.history, resumed_at = state.history, state.step
            left = None if steps is None else steps - state.step
            windows = itertools.islice(itertools.batched(stream, size), left)
            stack.enter_context(kept_heap())
            signals = stack.enter_context(deferred_signals())
            show = stack.enter_context(history.display(steps, self._progress))
            loop = Loop(self._steps, folder, self._every, held_out, evaluate_every, show, signals)
            try:
                state = loop.run(state, windows)
            except Diverged as error:
                if folder and folder.latest:
                    error.args = (f"{error} The last good checkpoint is {folder.latest}.",)
                raise
        if state.step == resumed_at:
            warnings.warn(
                f"The run in {self._path} had finished already, so nothing was trained: this is "
                "its result. To start again, pass resume=False (--force) or use another folder.",
                stacklevel=2,
            )
        return self._trained(state)

    def _trained(self, state: State) -> Any:
        trained = self._objective.model(state.trainable, state.carried)
        if isinstance(trained, Model):
            return dataclasses.replace(trained, dtype=self._model.dtype, files=self._model.files)
        return trained

    def _identity(self, start: State, size: int) -> dict[str, Any]:
        shapes = [(x.shape, x.dtype) for x in jax.tree.leaves((start.trainable, start.optimizer))]
        adapters = [
            (w.scale, w.dropout) for w in jax.tree.leaves(self._model, is_lora) if is_lora(w)
        ]
        return self._settings | {
            "base": fingerprint(jax.tree.map(lambda x: None if callable(x) else x, self._model)),
            "adapter or optimizer": checksum(repr([shapes, adapters])),
            "accumulation": size,
        }

    def _skip_seen_batches(
        self, state: State, stream: Iterator[Any], size: int, steps: int | None, check_loss: bool
    ) -> None:
        """Skips the batches that a resumed run has seen, and checks that data and loss match."""
        if steps is not None and steps < state.step:
            raise ValueError(
                f"The run in {self._path} is at step {state.step}, past {steps}. {RESUME_ADVICE}"
            )
        first = tuple(itertools.islice(stream, min(size, state.batches)))
        read = itertools.chain(first, itertools.islice(stream, state.batches - len(first)))
        if functools.reduce(lambda start, batch: checksum(batch, start), read, 0) != state.checksum:
            raise ValueError(f"The run in {self._path} read other batches. {RESUME_ADVICE}")
        if first and not check_loss:
            warnings.warn(
                f"The run in {self._path} is from jaxint4 0.2.0 or earlier, so its optimizer and "
                "loss cannot be compared with these. Check that they are the same.",
                stacklevel=3,
            )
        elif first and "loss" in (then := state.history[1]):
            again = self._steps.accumulate(self._steps.first_state(), first).record
            # With new adapters a preference loss is always ln 2, and only its gradient differs.
            for name in ("loss", "gradient_norm"):
                found = again.get(name, math.nan)
                if not math.isclose(found, then[name], rel_tol=0.05, abs_tol=1e-4):
                    raise ValueError(
                        f"The run in {self._path} had a different loss, or other adapters to "
                        f"start from: its first step's {name} was {then[name]:.4g}, and is now "
                        f"{found:.4g}. {RESUME_ADVICE}"
                    )
