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
from jaxint4.train.loop import Loop
from jaxint4.train.loss import in_training_dtype
from jaxint4.train.objective import Objective
from jaxint4.train.run_folder import RunFolder
from jaxint4.train.signals import deferred_signals
from jaxint4.train.state import Record, State, checksum
from jaxint4.train.steps import Diverged, Steps


class Trainer:
    """Trains the adapters of any pytree, and leaves the rest as it is.

    Args:
        model: A loaded model, an NNX model, linen's variables or any tree, after `add_lora`.
        optimizer: Any Optax optimizer that needs no line search.
        loss: `loss(model, batch)` gives a mean, or a mean and the count that it is over, by which
            accumulated batches are weighted. After either it may return the variables that it
            changed, as linen's `apply` does with `mutable`; what it changes in an NNX model is
            kept as it is. A parameter `key` gets a fresh key each time, and a parameter `train`
            is False when scoring. By default, `next_token_loss`.
        checkpoint_dir: Gets checkpoints, metrics.jsonl and loss.png. A run found there is resumed,
            or refused if its base, optimizer, loss or batches differ.
        resume: With False, it is replaced instead, once the new run has a checkpoint.
        checkpoint_every: Steps between checkpoints. The end and Ctrl-C save too.
        accumulate: Batches in one step; by default 1, or what `Batches` asks for.
        remat: Recompute activations in the backward pass; by default, for large batches.
        dtype: A loaded model's activations while training; by default bfloat16.
        include: Globs for further arrays to train, as in `partition`.
        fuse: Run the loss through `fuse`, so that it sees weights as float arrays. With False,
            and for a loaded model, it sees `LoraArray`s and must use `matmul`.
        seed: For dropout.
        progress: Report on stderr; by default, if it is a terminal.
        settings: Numbers and text that a resumed run must repeat, such as a dataset's version.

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
            held_out: Batches to score at the start, at the end and every `evaluate_every` steps.
            on_checkpoint: Called with the model each time that a checkpoint has been written.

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
        now, stream = self._steps.first_state(), iter(batches)

        def on_save(state: State) -> None:
            if on_checkpoint:
                on_checkpoint(self._trained(state))

        folder = None
        if self._path:
            folder = RunFolder(self._path, self._identity(now, size), self._steps.probe, on_save)
        with contextlib.ExitStack() as stack:
            if folder:
                now = stack.enter_context(folder.opened(now, self._resume))
                self._catch_up(now, stream, size, steps, folder.is_probed)
            self.history, resumed_at = now.history, now.step
            left = None if steps is None else steps - now.step
            windows = itertools.islice(itertools.batched(stream, size), left)
            stack.enter_context(kept_heap())
            signals = stack.enter_context(deferred_signals())
            show = stack.enter_context(history.display(steps, self._progress))
            loop = Loop(self._steps, folder, self._every, held_out, evaluate_every, show, signals)
            try:
                now = loop.run(now, windows)
            except Diverged as error:
                if folder and folder.latest:
                    error.args = (f"{error} The last good checkpoint is {folder.latest}.",)
                raise
        if now.step == resumed_at:
            warnings.warn(
                f"The run in {self._path} had finished already, so nothing was trained: this is "
                "its result. To train anew, pass resume=False (--force) or use another folder.",
                stacklevel=2,
            )
        return self._trained(now)

    def _trained(self, now: State) -> Any:
        trained = self._objective.model(now.trainable, now.carried)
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

    def _catch_up(
        self, now: State, stream: Iterator[Any], size: int, steps: int | None, check_loss: bool
    ) -> None:
        """Reads the batches that a resumed run has had, and refuses a run that is not this one."""
        advice = "Resume it as it was started, or train in another folder."
        if steps is not None and steps < now.step:
            raise ValueError(
                f"The run in {self._path} is at step {now.step}, past {steps}. {advice}"
            )
        first = tuple(itertools.islice(stream, min(size, now.batches)))
        read = itertools.chain(first, itertools.islice(stream, now.batches - len(first)))
        if functools.reduce(lambda start, batch: checksum(batch, start), read, 0) != now.checksum:
            raise ValueError(f"The run in {self._path} read other batches. {advice}")
        if first and not check_loss:
            warnings.warn(
                f"The run in {self._path} is from jaxint4 0.2.0 or earlier, so its optimizer and "
                "loss cannot be compared with these. Check that they are the same.",
                stacklevel=3,
            )
        elif first and "loss" in (then := now.history[1]):
            again = self._steps.gather(self._steps.first_state(), first).record
            # With new adapters a preference loss is always ln 2, and only its gradient differs.
            for name in ("loss", "gradient_norm"):
                found = again.get(name, math.nan)
                if not math.isclose(found, then[name], rel_tol=0.05, abs_tol=1e-4):
                    raise ValueError(
                        f"The run in {self._path} had a different loss, or other adapters to "
                        f"start from: its first step's {name} was {then[name]:.4g}, and is now "
                        f"{found:.4g}. {advice}"
                    )
