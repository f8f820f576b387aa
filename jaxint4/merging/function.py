"""Any other tree's data for a merge, and its scores, given a function that runs it."""

import inspect
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxint4.calibration.networks.function import (
    UNSEEN,
    Function,
    Programs,
    as_batches,
    check_one_device,
)
from jaxint4.calibration.sweep import Swept
from jaxint4.core.arrays.lora import base_of
from jaxint4.core.paths import list_names
from jaxint4.core.progress import Progress
from jaxint4.core.trees.adapters import without_lora
from jaxint4.core.trees.calls import check_call
from jaxint4.core.trees.leaves import is_float, map_weights, named_leaves
from jaxint4.merging.report import MergeReport
from jaxint4.merging.weight import grids_of, merge_weight
from jaxint4.ops.fuse import fuse
from jaxint4.train.objective import options_for, set_to_evaluate

_ONE_IN, _MOST_SCORED = 8, 16  # batches are set aside for the report


class MergeBatches:
    """See `fitting.Job`, and `merge_lora` for the arguments."""

    def __init__(
        self, tree: Any, data: Any, held_out: Any, windows: int | None, seed: int, fn: Any
    ) -> None:
        check_call(fn, tree, ())
        self._tree, self._fn = tree, _as_in_training(fn)
        self._programs, self._run = Programs(self._fn), fuse(self._fn)
        self._fitted, self._scored, self._scored_on = _divided(data, held_out)
        self._has_warned = False
        self._windows, self._random = windows, np.random.default_rng(seed)

    def batches(self, steps: int, progress: Progress) -> tuple[Any, ...]:
        if not (fitted := self._fitted):
            raise TypeError("With fn=, a merge needs data: a list of batches.")
        check_one_device(self._tree, fitted)
        if steps and self.network(self._tree).outputs(fitted[0])[0].ndim == 0:
            raise ValueError("steps tunes towards fn's outputs, so fn must not be a loss.")
        drawn = [fitted[at] for at in self._random.permutation(len(fitted))]
        solved_on = drawn[: self._windows] if self._windows else fitted
        return fitted[:_MOST_SCORED], solved_on, [drawn[-at % len(drawn)] for at in range(steps)]

    def network(self, tree: Any) -> Function:
        weights = {leaf.names[0]: leaf.value for leaf in named_leaves(tree)}
        students = {path: base_of(weights[path]) for path in grids_of(self._tree)}
        return Function(_at_rest(tree), self._programs, students)

    def merged(self, swept: Swept) -> Any:
        unseen = [name for name, (_, note) in swept.records.items() if note == UNSEEN]
        if unseen and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"No batch multiplies by {list_names(unseen)}, so rounding to nearest may have "
                "erased what was learned there.",
                stacklevel=6,
            )
        solved = swept.network.students
        return map_weights(lambda path, w: solved.get(path) or merge_weight(path, w), self._tree)

    def share_of_change(self, batches: Any) -> Callable[[Any], float]:
        def share_of(merged: Any) -> float:
            found = _compare(self._run, self._tree, merged, batches, "")
            is_worse = found.merged_loss > found.base_loss
            return math.nan if is_worse or found.gain_kept is None else found.gain_kept

        return share_of

    def report(self, merged: Any) -> MergeReport | None:
        if not self._scored:
            return None
        return _compare(self._run, self._tree, merged, self._scored, self._scored_on)


def _as_in_training(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A function of the tree and one batch is called as `Trainer` calls it for a score."""
    options = options_for(fn, jax.random.key(0), train=False)
    others = [p for p in inspect.signature(fn).parameters.values() if p.name not in options]
    kinds = [p.kind for p in others if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
    if len(kinds) != 2 or inspect.Parameter.VAR_POSITIONAL in kinds:
        return fn
    return lambda tree, *batch: fn(tree, batch[0] if len(batch) == 1 else batch, **options)


def _at_rest(tree: Any) -> Any:
    """A copy that draws no dropout and changes no statistics, if it is an NNX model."""
    set_to_evaluate(tree := map_weights(lambda _, value: value, tree))
    return tree


def _divided(data: Any, held_out: Any) -> tuple[list[Any], list[Any], str]:
    """Returns batches to fit to, batches to score, and words for the latter."""
    batches = as_batches(data) if data is not None else []
    if held_out is not None:
        return batches, as_batches(held_out), "the held-out data"
    if not (count := min(len(batches) // _ONE_IN, _MOST_SCORED)):
        return batches, batches, "the data"
    return batches[:-count], batches[-count:], "data that the merge did not use"


def _compare(run: Any, tree: Any, merged: Any, batches: list[Any], scored_on: str) -> MergeReport:
    """Scores by the function if it is a loss, and else by how its outputs move."""
    trees = [_at_rest(one) for one in (without_lora(tree), tree, merged)]
    losses, sums = [], np.zeros(3)
    for batch in batches:
        results = [run(one, *batch) for one in trees]
        firsts = [result[0] if isinstance(result, tuple) else result for result in results]
        if getattr(firsts[0], "shape", None) == ():
            losses.append(np.array(firsts, np.float64))
            continue
        for outputs in zip(*map(jax.tree.leaves, results), strict=True):
            if is_float(outputs[0]):
                base, *others = np.array(outputs, np.float64)[:, np.isfinite(outputs[1])]
                wanted, made = (one - base for one in others)
                sums += wanted @ wanted, (made - wanted) @ (made - wanted), made @ wanted
    if losses:
        base, adapter, after = np.mean(losses, 0).tolist()
        return MergeReport(base, adapter, after, scored_on)
    change, distance, share = (sums / (sums[0] or 1)).tolist()
    return MergeReport(change, 0.0, distance, scored_on, share if change else None)
