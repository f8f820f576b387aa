"""Merging adapters into a quantized base without rounding the fine-tune away.

An update is mostly far below half a step of the grid, so the nearest codes are the old ones.
Instead the solver flips the few codes that together move each layer's outputs as its adapter did.
"""

import sys
import warnings
from collections.abc import Callable
from typing import Any

from jaxint4.calibration.text import Progress
from jaxint4.checkpoints.checks import check_finite
from jaxint4.checkpoints.foreign.packed import rounds_activations
from jaxint4.core.checks import check_count
from jaxint4.core.format import Format
from jaxint4.core.lora import is_lora
from jaxint4.core.trees import named_leaves
from jaxint4.finetune.merge_model import merge_model
from jaxint4.finetune.merge_report import MergeReport
from jaxint4.finetune.merge_tree import merge_tree
from jaxint4.models.decoder import Model

METHODS = ("best", "nearest", "dense")


def _print(report: MergeReport) -> None:
    print(report, file=sys.stderr)


def merge_lora(
    model: Any,
    data: Any = None,
    *,
    fn: Callable[..., Any] | None = None,
    method: str = "best",
    format: Format | None = None,
    held_out: Any = None,
    windows: int | None = None,
    steps: int | None = None,
    seed: int = 0,
    report: Callable[[MergeReport], None] | None = _print,
    progress: Progress | None = None,
) -> Any:
    """Returns the model with no adapters, each weight in its base's format and size.

    It learns from the adapted model's outputs on `data`, which for a loaded model is mixed with
    text that it samples.

    Args:
        model: A loaded model, any other tree, or one `LoraArray`.
        data: For a model, text like the training data: examples, batches, int[windows, time] or a
            file. With `fn`, a list of batches. Else a dict of each adapted weight's inputs.
        fn: Runs any other tree as `fn(tree, *batch)`, in linen, NNX or plain JAX. A batch is a
            tuple of its other arguments, or the only one. It returns outputs, or better a loss,
            which may be the one that `Trainer` was given.
        method: "nearest" adds and rounds, which needs no data and erases most of a fine-tune.
            "dense" is a 16-bit merge: it adds, and leaves float weights.
        format: Another format for a model's quantized layers, or for all of a float model's.
        held_out: Data to report the losses on; by default, a part of `data` that is set aside.
        windows: How many windows of 512 tokens the solver sees; by default 8 to 128, by width.
        steps: Steps of scale tuning; by default 16.
        report: Given the `MergeReport`, if there is one; by default it is printed to stderr.
        progress: Called with the work done so far, and its total.
    """
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}; got {method!r}.")
    check_count(1 if windows is None else windows, "windows", least=1)
    check_count(steps or 0, "steps", least=0)
    leaves = named_leaves(model)
    adapted: dict[str, Any] = {x.names[0]: x.value for x in leaves if is_lora(x.value)}
    if not adapted:
        raise ValueError("There is nothing to merge: the model has no adapters.")
    for name, weight in adapted.items():
        check_finite(name or "The weight", weight)
    progress = progress or (lambda *_: None)
    if format and (method == "dense" or fn or not isinstance(model, Model)):
        raise ValueError("format is for a loaded model that stays quantized.")
    if method == "dense" and any(rounds_activations(leaf.value) for leaf in leaves):
        warnings.warn("Floats do not round their activations, as this model did.", stacklevel=2)
    compare: Callable[[], MergeReport] | None
    if isinstance(model, Model) and fn is None:
        options = format, held_out, windows, steps, seed, progress
        merged, compare = merge_model(model, data, method, *options)
    else:
        merged, compare = merge_tree(model, data, method, fn, held_out, progress)
    if report and compare:
        report(compare())
    return merged
