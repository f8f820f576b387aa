"""Merging a loaded model's adapters, a block at a time."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxint4.calibration import passes, sweep, tuning
from jaxint4.calibration.text import Progress
from jaxint4.core.adapters import without_lora
from jaxint4.core.array import is_quantized
from jaxint4.core.format import Format
from jaxint4.core.lora import base_of, is_lora
from jaxint4.core.nearest import quantize_array
from jaxint4.core.trees import dequantize, map_weights, named_leaves
from jaxint4.data.batches import pack_all
from jaxint4.finetune import merge_text
from jaxint4.finetune.heap import kept_heap
from jaxint4.finetune.loss import in_training_dtype, mean_loss
from jaxint4.finetune.merge_aim import aimed
from jaxint4.finetune.merge_report import MergeReport
from jaxint4.finetune.merge_weight import DAMPING, grids_of, merge_weight
from jaxint4.models.decoder import Model
from jaxint4.reports.evaluation import evaluate

LEARNING_RATE = 5e-4
_STEPS, _CHECKED = 16, 2
_LEAST_CHANGE = 1e-6  # about twice the KL from the base, below which there is nothing to keep
_HARMLESS_NOISE = 0.02  # on the same scale: 1% of perplexity


def merge_model(
    model: Model,
    data: Any,
    method: str,
    fmt: Format | None,
    held_out: Any,
    windows: int | None,
    steps: int | None,
    seed: int,
    progress: Progress,
) -> tuple[Model, Callable[[], MergeReport]]:
    """Returns the merged model, and a function that scores it. See `merge_lora`."""
    examples, scored, scored_on = merge_text.prepare(model, data, held_out, seed)
    formats = _new_formats(model, fmt)
    if formats and method == "nearest":
        merged = map_weights(lambda name, w: _to_nearest(name, w, formats.get(name)), model)
    elif method != "best" or not (grids_of(model) or formats):
        merged = dequantize(model) if method == "dense" else map_weights(merge_weight, model)
    else:
        # About five tokens for each input of the widest layer.
        windows = windows or int(np.clip(model.config.blocks[0].intermediate // 96, 8, 128))
        steps = _STEPS if steps is None else steps
        with kept_heap():
            merged, own = _fit(model, formats, examples, windows, steps, seed, progress)
        scored = scored or merge_text.as_examples(model, own)
    return merged, lambda: _compare(model, merged, scored, scored_on)


def _new_formats(model: Model, fmt: Format | None) -> dict[str, Format]:
    kernels = {x.names[0]: x.value for x in named_leaves(model) if x.names[0].endswith("kernel")}
    quantized = [path for path, kernel in kernels.items() if is_quantized(base_of(kernel))]
    return dict.fromkeys(quantized or kernels, fmt) if fmt else {}


def _to_nearest(name: str, weight: Any, fmt: Format | None) -> Any:
    if fmt is None:
        return merge_weight(name, weight)
    rounded = quantize_array(dequantize(weight, jnp.float32), fmt, name=name)
    return dataclasses.replace(rounded, dtype=weight.dtype)


def _compare(model: Model, merged: Model, examples: Any, scored_on: str) -> MergeReport:
    """Scores a model's base, the model and its merge; on sampled text if there are no examples."""
    batches = pack_all(examples or merge_text.as_examples(model, merge_text.sample(model, 2, 0)))
    models = without_lora(model), model, merged
    base, adapter, after = (mean_loss(in_training_dtype(one), batches) for one in models)
    return MergeReport(base, adapter, after, scored_on)


def _fit(
    model: Model,
    formats: dict[str, Format],
    examples: Any,
    windows: int,
    steps: int,
    seed: int,
    progress: Progress,
) -> tuple[Model, np.ndarray]:
    """Returns the merged model, and sampled windows that it was not fitted to."""
    shares = 0.2, 0.4 if steps else 0.8, 0.4 if steps else 0

    def stage(index: int) -> Progress:
        return lambda done, total: progress(
            round(1000 * (sum(shares[:index]) + shares[index] * done / total)), 1000
        )

    tokens, own = merge_text.mix(model, examples, _CHECKED + windows + steps, seed, stage(0))
    checked, solving, rest = np.split(tokens, [_CHECKED, _CHECKED + windows])
    solve = functools.partial(_solve, formats=formats, tokens=solving, progress=stage(1))
    merged = solve(model) if formats else aimed(model, solve, _share_of_change(model, checked))
    if steps:
        tuned = tuning.tune(merged, model, rest, learning_rate=LEARNING_RATE, progress=stage(2))
        # Where the solver left next to nothing, Adam's steps only add noise.
        teacher = in_training_dtype(model)
        merged = min(
            (merged, tuned),
            key=lambda one: evaluate(in_training_dtype(one), checked, teacher).kl or 0,
        )
    return merged, checked[own[:_CHECKED]]


def _share_of_change(model: Model, tokens: np.ndarray) -> Callable[[Model], float]:
    """Measures how far a merge moves the logits the way that the adapters move the predictions."""

    def ending(one: Model) -> tuple[Model, Array]:  # in 16 bits, rounding would hide a small change
        streams = passes.final_states(one, tokens, jnp.float32)
        return passes.head_of(one), passes.rows(jnp.concatenate(streams))

    ends = ending(without_lora(model)), ending(model)

    def share_of(merged: Model) -> float:
        wanted, made, missed = map(float, _changes(*zip(*ends, ending(merged), strict=True)))
        is_sound = wanted > _LEAST_CHANGE and missed < max(wanted, _HARMLESS_NOISE)
        return made / wanted if is_sound else math.nan

    return share_of


@jax.jit
def _changes(heads: tuple[Model, ...], streams: tuple[Array, ...]) -> Array:
    """The adapters' symmetric KL from the base, the merge's part in it, and its own from them."""

    def some_rows(*rows: Array) -> Array:
        base, tuned, merged = map(passes.logits, heads, rows)
        change, miss = (jax.nn.softmax(tuned) - jax.nn.softmax(other) for other in (base, merged))
        terms = change * (tuned - base), change * (merged - base), miss * (tuned - merged)
        return jnp.stack([term.sum(1).mean() for term in terms])

    return passes.over_rows(some_rows, heads[0].config.vocab, *streams).mean(0)


def _solve(
    model: Model, formats: dict[str, Format], tokens: np.ndarray, progress: Progress
) -> Model:
    streams, blocks = sweep.first_streams(model, tokens), []
    for index, block in enumerate(model.layers):
        kernels = {passes.kernel_path(index, n): getattr(block, n).kernel for n in passes.LINEARS}
        grids = {p: w.base for p, w in kernels.items() if is_lora(w) and is_quantized(w.base)}
        if formats:  # new grids need calibration's own damping
            block, streams, _ = sweep.solve_block(block, index, streams, formats)
            typed = {
                name: dataclasses.replace(getattr(block, name).kernel, dtype=kernels[path].dtype)
                for name, path in passes.paths_in(index, formats).items()
            }
            block = passes.with_kernels(block, typed)
        else:
            block, streams, _ = sweep.solve_block(block, index, streams, grids, DAMPING)
        blocks.append(block)
        progress(index + 1, len(model.layers))
    # Left are dense bases, which need no solver, the head, and the embedding, which is a lookup.
    inputs = {"lm_head": model.final_norm(streams.student)}
    merged = dataclasses.replace(model, layers=tuple(blocks))
    return map_weights(lambda name, weight: merge_weight(name, weight, inputs.get(name)), merged)
