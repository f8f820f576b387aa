"""Merging the adapters of any tree, by a function that runs it or by each weight's inputs."""

import inspect
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint4.calibration.text import Progress
from jaxint4.calibration.traced import as_batches, solve_tree
from jaxint4.core.adapters import without_lora
from jaxint4.core.calls import check_call
from jaxint4.core.paths import list_names
from jaxint4.core.trees import dequantize, is_float, map_weights, named_leaves
from jaxint4.finetune.merge_aim import aimed
from jaxint4.finetune.merge_report import MergeReport
from jaxint4.finetune.merge_weight import DAMPING, grids_of, merge_weight
from jaxint4.finetune.objective import options_for, set_to_evaluate
from jaxint4.ops.fuse import fuse

_ONE_IN, _MOST_SCORED = 8, 16  # batches are set aside for the report


def merge_tree(
    tree: Any,
    data: Any,
    method: str,
    fn: Callable[..., Any] | None,
    held_out: Any,
    progress: Progress,
) -> tuple[Any, Callable[[], MergeReport] | None]:
    """Returns the merged tree, and a function that scores it if it can. See `merge_lora`."""
    grids = grids_of(tree) if method == "best" else {}
    if fn is None:
        inputs = _inputs_by_path(data, grids)
        return _merged(tree, method, lambda name, w: merge_weight(name, w, inputs.get(name))), None

    fitted, scored, scored_on = _divided(data, held_out, is_needed=bool(grids))
    check_call(fn, tree, ())
    fn = _as_in_training(fn)
    run, unseen = fuse(fn), list[str]()

    def solve(teacher: Any) -> Any:
        found = solve_tree(_at_rest(teacher), grids, fn, fitted, damping=DAMPING, progress=progress)
        unseen[:] = [name for name, note in found.notes.items() if "no batch" in note]
        solved = {x.names[0]: x.value for x in named_leaves(found.tree) if x.names[0] in grids}
        return map_weights(lambda name, w: solved.get(name) or merge_weight(name, w), tree)

    def share_of(merged: Any) -> float:
        found = _compare(run, tree, merged, fitted[:_MOST_SCORED], "")
        is_worse = found.merged_loss > found.base_loss
        return math.nan if is_worse or found.gain_kept is None else found.gain_kept

    merged = aimed(tree, solve, share_of) if grids else _merged(tree, method, merge_weight)
    if unseen:
        warnings.warn(
            f"No batch multiplies by {list_names(unseen)}, so rounding to nearest may have erased "
            "what was learned there.",
            stacklevel=3,
        )
    return merged, (lambda: _compare(run, tree, merged, scored, scored_on)) if scored else None


def _as_in_training(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A function of the tree and one batch is called as `Trainer` calls it for a score."""
    options = options_for(fn, jax.random.key(0), train=False)
    others = [p for p in inspect.signature(fn).parameters.values() if p.name not in options]
    kinds = [p.kind for p in others if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
    if len(kinds) != 2 or inspect.Parameter.VAR_POSITIONAL in kinds:
        return fn
    return lambda tree, *batch: fn(tree, batch[0] if len(batch) == 1 else batch, **options)


def _merged(tree: Any, method: str, merge: Callable[[str, Any], Any]) -> Any:
    return dequantize(tree) if method == "dense" else map_weights(merge, tree)


def _at_rest(tree: Any) -> Any:
    """A copy that draws no dropout and changes no statistics, if it is an NNX model."""
    set_to_evaluate(tree := map_weights(lambda _, value: value, tree))
    return tree


def _divided(data: Any, held_out: Any, is_needed: bool) -> tuple[list[Any], list[Any], str]:
    """Returns batches to fit to, batches to score, and words for the latter."""
    batches = as_batches(data) if is_needed or data is not None else []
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


def _inputs_by_path(data: Any, grids: Mapping[str, Any]) -> dict[str, Any]:
    if not grids:
        return {}
    if data is not None and not isinstance(data, Mapping) and len(grids) == 1:
        data = dict.fromkeys(grids, data)
    if not isinstance(data, Mapping) or grids.keys() - data.keys():
        raise ValueError(
            "This tree is not a loaded model, so it has no activations to go by. Pass fn, which "
            "runs it, with batches as data; or as data a dict with the inputs of each of: "
            f"{list_names(map(repr, grids))}. Or pass method='nearest', which rounds most of a "
            "fine-tune away."
        )
    return {name: jnp.asarray(data[name]) for name in grids}
