"""Where quantization hurts a model, and why."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxint4.core.arrays.quantized import is_quantized
from jaxint4.core.checks import check_count
from jaxint4.core.formats.format import INT4, Format
from jaxint4.core.progress import Progress, phases
from jaxint4.core.trees.adapters import without_lora
from jaxint4.core.trees.calls import as_arguments
from jaxint4.core.trees.leaves import named_leaves
from jaxint4.core.trees.quantizing import quantize
from jaxint4.models.decoder import Model
from jaxint4.reports.diagnosis import rounding
from jaxint4.reports.diagnosis.decoder import DecoderTrials
from jaxint4.reports.diagnosis.findings import Damage, Diagnosis, Sample
from jaxint4.reports.diagnosis.function import FunctionTrials
from jaxint4.reports.summary.budget import is_table


def diagnose(
    model: Any,
    reference: Any = None,
    tokens: Any = None,
    *,
    format: Format | None = None,
    measured: int | None = None,
    fn: Callable[..., Any] | None = None,
    args: Any = (),
    progress: Progress | None = None,
) -> Diagnosis:
    """Finds the layers whose rounding hurts most, and gathers what the plots show.

    Args:
        model: A language model or any tree. Its adapters are left out. A float one is rounded to
            nearest in `format`, by default INT4, and is then its own reference.
        reference: The float model that it was quantized from.
        tokens: For a language model: int[windows, time], or one sequence, from which up to 1,024
            tokens are sampled evenly. By default, text that the model generates.
        measured: How many layers to measure by swapping each in alone: a language model's 8
            worst estimates by default, and in any other tree the 128 worst weights.
        fn: For any other tree: the effect is measured on `fn(model, *args)`.
        progress: Called with the count of steps done so far, and their total.
    """
    if measured is not None:
        check_count(measured, "measured", least=0)
    is_model, args = isinstance(model, Model), as_arguments(args)
    if (fn or args) if is_model else (tokens is not None or (args and not fn)):
        raise ValueError("A language model takes tokens. Any other tree takes fn, with its args.")
    model = without_lora(model)
    if not any(is_quantized(x.value) and not is_table(x.names[0]) for x in named_leaves(model)):
        if reference is not None:
            raise ValueError("The model is not quantized, so it takes no reference.")
        model, reference = quantize(model, format or INT4, fn=fn, args=args), model
    elif format:
        raise ValueError("The model is quantized already, so it takes no format.")
    trials = (
        DecoderTrials(model, reference, tokens)
        if is_model
        else FunctionTrials(model, reference, fn, args)
    )
    estimating, measuring = phases(progress, is_model, 2)
    layers, samples = [], {}
    for name, fmt, ours, theirs, estimate, channels in trials.estimates(estimating):
        error = rounding.checked_error(name, ours, theirs)
        layers.append(Damage(name, error, estimate, None, channels))
        ours, theirs = (np.array(rounding.some_outputs(matrix)) for matrix in (ours, theirs))
        # With no original, the reference's own weight is the reconstruction.
        pair = (None, theirs) if reference is None else (theirs, ours)
        samples[name] = Sample(name, fmt, *pair)

    worst = _ranked(layers)[: trials.measured if measured is None else measured]
    found, fields = trials.measure([layer.name for layer in worst], measuring)
    ranked = _ranked(dataclasses.replace(x, measured=found.get(x.name)) for x in layers)
    originals = [x.original for x in samples.values() if x.original is not None]
    errors = rounding.group_errors(originals) if originals else ()
    metric: Any = trials.metric
    return Diagnosis(ranked, metric, bool(originals), samples[ranked[0].name], errors, **fields)


def _ranked(layers: Iterable[Damage]) -> tuple[Damage, ...]:
    """Worst first. Layers with only a weight error come after measured or estimated ones."""
    return tuple(
        sorted(layers, key=lambda x: (x.measured is None and x.estimate is None, -x.effect))
    )
