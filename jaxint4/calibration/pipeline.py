"""`calibrate`: gather data, measure sensitivity, choose formats, and solve each layer in turn."""

import dataclasses
import functools
import hashlib
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from jaxint4.calibration import mixed
from jaxint4.calibration.jobs import CalibrationBatches, CalibrationText
from jaxint4.calibration.journal import Journal
from jaxint4.calibration.networks.base import Plan, Sensitivity
from jaxint4.calibration.recipes import check_options, recipe_for
from jaxint4.calibration.solver import smoothing
from jaxint4.calibration.sweep import sweep
from jaxint4.calibration.text.corpus import Corpus
from jaxint4.checkpoints import streaming
from jaxint4.checkpoints.files.source import locate
from jaxint4.core.checks import Location, check_count, local_path
from jaxint4.core.formats.format import INT4, Format
from jaxint4.core.paths import Patterns, list_names
from jaxint4.core.progress import Progress, phases
from jaxint4.core.trees.quantizing import Axes
from jaxint4.models.decoder import Model
from jaxint4.models.files import RESCALED

_JOURNAL_VERSION = 4  # raised when a change makes saved work unfit to resume from


@dataclasses.dataclass(frozen=True)
class Calibration:
    """A finished run.

    Attributes:
        text: What a language model learned from, and what was set aside for validation.
        errors: By name, each matrix's error on the data as a share of plain rounding's.
        notes: By name, any extra damping or fallback that a matrix needed.
    """

    model: Any
    text: Corpus | None
    errors: dict[str, float]
    notes: dict[str, str]


def calibrate(
    model: Any,
    fmt: Format = INT4,
    data: Any = None,
    method: str = "best",
    *,
    fn: Callable[..., Any] | None = None,
    skip: Patterns = (),
    include: Patterns = (),
    axes: Axes | Mapping[str, Axes] | None = None,
    bits: float | None = None,
    smooth: bool | None = None,
    effort: float = 1.0,
    seed: int = 0,
    checkpoint_dir: Location | None = None,
    revision: str | None = None,
    progress: Progress | None = None,
) -> Any:
    """Quantizes a float model's linear layers so that its outputs change least.

    Args:
        model: A loaded model; a folder or hub id, which is then read one block at a time; or, with
            `fn`, any tree.
        fmt: Its `activations` and `rotation` give W4A8 and W4A4.
        data: For a language model, text to add to what it writes itself: whatever `read_examples`
            takes or returns, or int[windows, time]. With `fn`, a list of batches.
        method: "gptq" rounds with error feedback. "best" also weighs each error by its effect on
            the outputs. "awq" scales inputs and clips.
        fn: Runs any other model as `fn(model, *batch)`.
        skip: Globs for layers to leave as they are.
        include, axes: With `fn`, as in `quantize`.
        bits: The mean bits per weight of the quantized layers. What `fmt` leaves of that goes to
            those that rounding damages most, as smaller groups, 8 bits or floats.
        smooth: Move range from large inputs into their weights. By default, for int4 activations.
        effort: Multiplies the amount of text, or with `fn` the passes over the batches.
        checkpoint_dir: Keeps finished work. A run with the same model, data and settings resumes
            from it, and any other replaces it.
        revision: For a hub id: a branch, a tag or a commit.
        progress: Called with the work done so far, and its total.
    """
    result = run(**locals())
    for note in dict.fromkeys(result.notes.values()):
        names = list_names(name for name, own in result.notes.items() if own == note)
        warnings.warn(f"{names}: {note}.", stacklevel=2)
    return result.model


def run(
    model: Any,
    fmt: Format = INT4,
    data: Any = None,
    method: str = "best",
    *,
    fn: Callable[..., Any] | None = None,
    skip: Patterns = (),
    include: Patterns = (),
    axes: Axes | Mapping[str, Axes] | None = None,
    bits: float | None = None,
    smooth: bool | None = None,
    effort: float = 1.0,
    seed: int = 0,
    checkpoint_dir: Location | None = None,
    revision: str | None = None,
    progress: Progress | None = None,
) -> Calibration:
    """As `calibrate`, but returns a record of the run too."""
    if not isinstance(fmt, Format):
        raise TypeError(f"The format must be a jaxint4.Format, such as jaxint4.INT4; got {fmt!r}.")
    check_count(seed, "seed", least=0)
    check_options(method, effort, smooth)
    if isinstance(model, str | os.PathLike):
        model = streaming.open_model(locate(model, revision=revision))
    elif revision is not None:
        raise ValueError("revision is for a hub id, but this model is loaded already.")
    job: CalibrationText | CalibrationBatches
    if fn is not None:
        job = CalibrationBatches(model, fmt, data, fn, skip=skip, include=include, axes=axes)
    elif not isinstance(model, Model) or include or axes is not None:
        raise TypeError(
            "Any tree but a language model needs fn= and data=, as do include and axes."
        )
    else:
        job = CalibrationText(model, fmt, data, skip)
    recipe = recipe_for(method, None if fn else model.config, effort, bits is not None)
    recipe = dataclasses.replace(recipe, smooth=smoothing.is_wanted(fmt, smooth))
    formats = dict.fromkeys(job.sizes, fmt)
    if bits is not None:
        mixed.check_budget(bits, fmt, job.sizes.values())
    digest = job.digest() if fn is None or checkpoint_dir else None
    settings = _JOURNAL_VERSION, formats, fmt.table, recipe, bits, seed, digest
    key = hashlib.sha256(repr(settings).encode()).hexdigest()[:32]
    journal = Journal(None if checkpoint_dir is None else local_path(checkpoint_dir), key)
    journal.open()

    # The costs are in forward passes.
    costs = 3 * recipe.solving * (fn is None), 5 * recipe.measuring
    solving_cost = (4 if recipe.feedback else 2) * recipe.solving + 100
    writing, measuring, solving = phases(progress, *costs, solving_cost)
    text, batches = job.gather(recipe, seed, journal, writing)
    measure = functools.partial(job.measure, batches[: recipe.measuring], seed, measuring, bits)
    known = {name: Sensitivity(**x) for name, x in journal.cached("sensitivity", measure).items()}
    if bits is not None:
        formats = mixed.choose_formats(job.network, formats, known, bits, recipe.between_outputs)
    if not recipe.between_outputs:
        known = {name: one._replace(outputs=None) for name, one in known.items()}  # type: ignore[arg-type]
    network, records, _ = sweep(
        job.network, batches, Plan(formats, recipe, known), solving, journal
    )
    student = network.tree
    if fn is None and (recipe.smooth or not recipe.feedback):
        student = dataclasses.replace(student, files=student.files.with_config(**{RESCALED: True}))
    errors = {name: error for name, (error, _) in records.items()}
    return Calibration(student, text, errors, {k: note for k, (_, note) in records.items() if note})
