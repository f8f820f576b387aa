"""Merging adapters into a quantized base without rounding the fine-tune away.

An update is mostly far below half a step of the grid, so the nearest codes are the old ones.
Instead the solver flips the few codes that together move each layer's outputs as its adapter did.
"""

import dataclasses
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxint4.calibration import passes, solver, sweep, tuning
from jaxint4.calibration.solver import Damping, Statistics
from jaxint4.calibration.text import Progress
from jaxint4.checkpoints.weights import check_finite
from jaxint4.core.adapters import without_lora
from jaxint4.core.array import QuantizedArray, is_quantized, matrix_order
from jaxint4.core.format import Format
from jaxint4.core.lora import LoraArray, base_of, is_lora
from jaxint4.core.nearest import quantize_array
from jaxint4.core.paths import list_names
from jaxint4.core.sharding import place, placed_mesh, replicated
from jaxint4.core.trees import dequantize, map_weights, named_leaves
from jaxint4.finetune import merge_text
from jaxint4.finetune.batches import pack_all
from jaxint4.finetune.heap import kept_heap
from jaxint4.finetune.loss import in_training_dtype, mean_loss
from jaxint4.models.decoder import Model
from jaxint4.models.sampling import check_count
from jaxint4.reports.evaluation import evaluate

METHODS = ("best", "nearest", "dense")
# Far less than calibration's: damping shrinks the update, and the base needs no help to stay put.
DAMPING = Damping(rounding=0.001, regression=0.01)
LEARNING_RATE = 5e-4
_STEPS, _CHECKED = 16, 2


@dataclasses.dataclass(frozen=True)
class MergeReport:
    """The loss of each model, on the text that `scored_on` names."""

    base_loss: float
    adapter_loss: float
    merged_loss: float
    scored_on: str

    @property
    def gain_kept(self) -> float | None:
        """The share of the adapter's gain over the base that is left, if it had a gain."""
        gain = self.base_loss - self.adapter_loss
        return (self.base_loss - self.merged_loss) / gain if gain > 1e-3 else None

    def __str__(self) -> str:
        kept = "" if self.gain_kept is None else f" ({self.gain_kept:.1%} of the gain kept)"
        return (
            f"Loss on {self.scored_on}: base {self.base_loss:.4f}, adapter "
            f"{self.adapter_loss:.4f}, merged {self.merged_loss:.4f}{kept}"
        )


def _print(report: MergeReport) -> None:
    print(report, file=sys.stderr)


def merge_lora(
    model: Any,
    data: Any = None,
    *,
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

    It learns from the adapted model's outputs alone, on `data` mixed with text that it samples.

    Args:
        model: A loaded model, any other tree, or one `LoraArray`.
        data: For a model, text like the training data: examples, batches, int[windows, time] or a
            file. For another tree, each adapted weight's inputs [..., in], in a dict by path.
        method: "nearest" adds and rounds, which needs no data and erases most of a fine-tune.
            "dense" is a 16-bit merge: it adds, and leaves float weights.
        format: Another format for a model's quantized layers, or for all of a float model's.
        held_out: Text to report the losses on; by default, a part of `data` that is set aside.
        windows: How many windows of 512 tokens the solver sees; by default 8 to 128, by width.
        steps: Steps of scale tuning; by default 16.
        report: Given a model's `MergeReport`; by default it is printed to stderr.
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
    rounded = {name: weight for name, weight in adapted.items() if is_quantized(weight.base)}
    if format and (method == "dense" or not isinstance(model, Model)):
        raise ValueError("format is for a loaded model that stays quantized.")
    if not isinstance(model, Model):
        if method == "dense":
            return dequantize(model)
        inputs = {} if method == "nearest" else _inputs_by_path(data, rounded)
        return map_weights(
            lambda name, weight: _merge_weight(name, weight, inputs.get(name)), model
        )

    examples, scored, scored_on = merge_text.prepare(model, data, held_out, seed)
    formats = _new_formats(model, format)
    if formats and method == "nearest":
        merged = map_weights(lambda name, w: _to_nearest(name, w, formats.get(name)), model)
    elif method != "best" or not (rounded or formats):
        merged = dequantize(model) if method == "dense" else map_weights(_merge_weight, model)
    else:
        # About five tokens for each input of the widest layer.
        windows = windows or int(np.clip(model.config.blocks[0].intermediate // 96, 8, 128))
        steps = _STEPS if steps is None else steps
        with kept_heap():
            merged, own = _fit(
                model, formats, examples, windows, steps, seed, progress or (lambda *_: None)
            )
        scored = scored or merge_text.as_examples(model, own)
    if report:
        report(_compare(model, merged, scored, scored_on))
    return merged


def _new_formats(model: Model, fmt: Format | None) -> dict[str, Format]:
    kernels = {x.names[0]: x.value for x in named_leaves(model) if x.names[0].endswith("kernel")}
    quantized = [path for path, kernel in kernels.items() if is_quantized(base_of(kernel))]
    return dict.fromkeys(quantized or kernels, fmt) if fmt else {}


def _to_nearest(name: str, weight: Any, fmt: Format | None) -> Any:
    if fmt is None:
        return _merge_weight(name, weight)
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
    merged = _solve(model, formats, solving, stage(1))
    if steps:
        tuned = tuning.tune(merged, model, rest, learning_rate=LEARNING_RATE, progress=stage(2))
        # Where the solver left next to nothing, Adam's steps only add noise.
        teacher = in_training_dtype(model)
        merged = min(
            (merged, tuned),
            key=lambda one: evaluate(in_training_dtype(one), checked, teacher).kl or 0,
        )
    return merged, checked[own[:_CHECKED]]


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
    return map_weights(lambda name, weight: _merge_weight(name, weight, inputs.get(name)), merged)


def _inputs_by_path(data: Any, weights: dict[str, LoraArray]) -> dict[str, Array]:
    if not weights:
        return {}
    if data is not None and not isinstance(data, Mapping) and len(weights) == 1:
        data = dict.fromkeys(weights, data)
    if not isinstance(data, Mapping) or weights.keys() - data.keys():
        raise ValueError(
            "This tree is not a loaded model, so it has no activations to go by. Pass data, a dict "
            f"with the inputs of each of: {list_names(map(repr, weights))}. Or pass "
            "method='nearest', which rounds most of a fine-tune away."
        )
    return {name: jnp.asarray(data[name]) for name in weights}


def _merge_weight(name: str, weight: Any, inputs: Array | None = None) -> Any:
    if not is_lora(weight):
        return weight
    if not isinstance(base := weight.base, QuantizedArray):
        return weight.dequantize()
    merged = _round(name or "The weight", weight.dequantize(jnp.float32), base, replicated(inputs))
    if mesh := placed_mesh(base):
        words = place(merged.words, mesh, base.words.sharding.spec)  # type: ignore[attr-defined]
        return dataclasses.replace(base, words=words)
    return merged


def _round(name: str, target: Array, base: QuantizedArray, inputs: Array | None) -> QuantizedArray:
    """Returns `base` with the codes that best give the target, on the inputs if there are any."""
    stack = base.stack_shape[:1]
    if inputs is not None and (
        inputs.shape[-1:] != (base.inputs,) or inputs.shape[: len(stack)] != stack
    ):
        wanted = ", ".join(map(str, (*base.stack_shape, "...", base.inputs)))
        raise ValueError(f"The inputs of {name} must be [{wanted}]; got {inputs.shape}.")
    if stack:
        slices = (jax.tree.map(lambda a, i=i: a[i], (target, base, inputs)) for i in range(*stack))
        return jax.tree.map(lambda *a: jnp.stack(a), *(_round(name, *one) for one in slices))
    grid = dataclasses.replace(base, weight_shape=(base.inputs, base.outputs), in_axes=(0,))
    matrix = target.transpose(matrix_order(target.ndim, base.in_axes)).reshape(grid.shape)
    if inputs is None:
        solved = solver.nearest_on(matrix, grid)
    else:
        rows = passes.rows(inputs).astype(jnp.float32)
        seen = Statistics(jnp.matmul(rows.T, rows, precision="highest"))
        solved = solver.solve(matrix, seen, grid, DAMPING, name).weight
    return dataclasses.replace(base, words=solved.words)
