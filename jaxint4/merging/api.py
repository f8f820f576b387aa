"""Merging adapters into a quantized base without rounding the fine-tune away.

An update is mostly far below half a step of the grid, so the nearest codes are the old ones.
Instead the solver flips the few codes that together move each layer's outputs as its adapter did.
"""

import dataclasses
import sys
import warnings
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jaxint4.calibration.networks.decoder import Decoder
from jaxint4.checkpoints.checks import check_finite
from jaxint4.checkpoints.foreign.packed import rounds_activations
from jaxint4.core.arrays.lora import base_of, is_lora
from jaxint4.core.arrays.nearest import quantize_array
from jaxint4.core.arrays.quantized import is_quantized
from jaxint4.core.checks import check_count
from jaxint4.core.formats.format import Format
from jaxint4.core.progress import Progress
from jaxint4.core.trees.leaves import map_weights, named_leaves
from jaxint4.core.trees.quantizing import dequantize
from jaxint4.merging.decoder import MergeText
from jaxint4.merging.fitting import Job, fit
from jaxint4.merging.function import MergeBatches
from jaxint4.merging.report import MergeReport
from jaxint4.merging.weight import grids_of, inputs_by_path, merge_weight
from jaxint4.models.decoder import Model
from jaxint4.train.heap import kept_heap

METHODS = ("best", "nearest", "dense")
_STEPS = 16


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
            With `fn`, how many of the batches; by default all.
        steps: Steps of scale tuning; by default 16, and with `fn` none.
        seed: For the sampled text, and for which of the data is used.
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
    is_text = isinstance(model, Model) and fn is None
    if format and (method == "dense" or not is_text):
        raise ValueError("format is for a loaded model that stays quantized.")
    if method == "dense" and any(rounds_activations(leaf.value) for leaf in leaves):
        warnings.warn("Floats do not round their activations, as this model did.", stacklevel=2)
    job: Job | None = None
    if is_text:
        job = MergeText(model, data, held_out, windows, seed)
    elif fn is not None:
        job = MergeBatches(model, data, held_out, windows, seed, fn)
    formats, grids = _new_formats(model, format), grids_of(model) if method == "best" else {}

    if method == "dense":
        merged = dequantize(model)
    elif job and method == "best" and (grids or formats):
        with kept_heap():
            merged = fit(
                model, job, formats, _STEPS * is_text if steps is None else steps, progress
            )
    else:
        inputs = inputs_by_path(data, grids)
        merged = map_weights(lambda x, w: _rounded(x, w, formats.get(x), inputs.get(x)), model)
    if report and job and (found := job.report(merged)):
        report(found)
    return merged


def _new_formats(model: Model, fmt: Format | None) -> dict[str, Format]:
    if fmt is None:
        return {}
    kernels = {x.path: x.weight for x in Decoder(model).matrices()}
    quantized = [path for path, kernel in kernels.items() if is_quantized(base_of(kernel))]
    return dict.fromkeys(quantized or kernels, fmt)


def _rounded(path: str, weight: Any, fmt: Format | None, inputs: Any) -> Any:
    if fmt is None:
        return merge_weight(path, weight, inputs)
    rounded = quantize_array(dequantize(weight, jnp.float32), fmt, name=path)
    return dataclasses.replace(rounded, dtype=weight.dtype)
