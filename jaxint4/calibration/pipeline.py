"""`calibrate`: text, then sensitivity, then one block after another."""

import dataclasses
import hashlib
import math
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxint4.calibration import (
    awq,
    corpus,
    mixed,
    passes,
    sensitivity,
    smoothing,
    streaming,
    sweep,
    traced,
)
from jaxint4.calibration.corpus import Corpus
from jaxint4.calibration.journal import Journal
from jaxint4.calibration.memory import release_freed
from jaxint4.calibration.recipes import Recipe, check_options, recipe_for
from jaxint4.calibration.sensitivity import Sensitivity
from jaxint4.calibration.solver import check_finite
from jaxint4.calibration.text import Progress
from jaxint4.checkpoints.bases import fingerprint
from jaxint4.checkpoints.loading import choose_formats
from jaxint4.checkpoints.source import locate
from jaxint4.core.checks import Location, check_count, local_path
from jaxint4.core.format import INT4, Format
from jaxint4.core.paths import Patterns
from jaxint4.core.trees import named_leaves
from jaxint4.models.block import Block
from jaxint4.models.decoder import Model, build_model, weight_shapes
from jaxint4.models.files import RESCALED

_MOST_WEIGHTS_IN_8_BITS = 2_000_000_000
_STAGES_VERSION = 2  # raised when a change makes saved stages unfit to resume from


@dataclasses.dataclass(frozen=True)
class Calibration:
    """A finished run.

    Attributes:
        text: What it learned from, and what was held out.
        errors: By path, each layer's error on that text as a share of plain rounding's.
        notes: By path, any extra damping or fallback that a layer needed.
    """

    model: Model
    text: Corpus
    errors: dict[str, float]
    notes: dict[str, str]


def calibrate(
    model: Any,
    fmt: Format = INT4,
    data: Any = None,
    method: str = "best",
    *,
    fn: Callable[..., Any] | None = None,
    revision: str | None = None,
    **options: Any,
) -> Any:
    """Quantizes a float model's linear layers so that its predictions change least.

    Args:
        model: A loaded model; or a folder or hub id, which is then read one block at a time.
        fmt: Its `activations` and `rotation` give W4A8 and W4A4.
        data: The text that matters most: whatever `read_examples` takes or returns, or
            int[windows, time]. The model's own text is added to it.
        method: "best", "gptq" or "awq".
        fn: For any other model: run as `fn(model, *batch)` on each batch in `data`.
        revision: For a hub id: a branch, a tag or a commit.
        **options: `skip`, `bits`, `smooth`, `effort`, `seed`, `checkpoint_dir` and `progress`, as
            in `run`.
    """
    if fn is not None:
        return traced.calibrate_tree(model, fmt, data, method, fn=fn, **options)
    if revision is not None:
        model = streaming.open_model(locate(model, revision=revision))
    result = run(model, fmt, data, method, **options)
    for path, note in result.notes.items():
        warnings.warn(f"{path}: {note}.", stacklevel=2)
    return result.model


def run(
    model: Model | Location,
    fmt: Format = INT4,
    data: Any = None,
    method: str = "best",
    *,
    skip: Patterns = (),
    bits: float | None = None,
    smooth: bool | None = None,
    effort: float = 1.0,
    seed: int = 0,
    checkpoint_dir: Location | None = None,
    progress: Progress | None = None,
) -> Calibration:
    """As `calibrate`, with a record of the run.

    Args:
        skip: Globs for layers to leave as they are.
        bits: The mean bits per weight of the other layers. What `fmt` leaves of that goes to
            those that rounding damages most, as smaller groups, 8 bits or floats.
        smooth: Move range from large inputs into their weights. By default, for int4 activations.
        effort: Multiplies the amount of text.
        checkpoint_dir: Keeps finished stages. A run with the same model, data and settings
            resumes from them, and any other replaces them.
        progress: Called with the work done so far, and its total.
    """
    if not isinstance(fmt, Format):
        raise TypeError(f"The format must be a jaxint4.Format, such as jaxint4.INT4; got {fmt!r}.")
    check_count(seed, "seed", least=0)
    check_options(method, effort, smooth)
    model = streaming.open_model(model) if isinstance(model, str | os.PathLike) else model
    if not isinstance(model, Model):
        raise TypeError("calibrate takes a language model. For any other tree, pass fn= and data=.")
    recipe = recipe_for(method, model.config, effort, bits is not None)
    recipe = dataclasses.replace(recipe, smooth=smoothing.is_wanted(fmt, smooth))
    formats = layer_formats(model, fmt, skip)
    given = corpus.check_data(model, data)
    if bits is not None:
        mixed.check_budget(bits, model, formats)
    key = _checked_digest(model, given, (formats, fmt.table, recipe, bits, seed))
    journal = Journal(None if checkpoint_dir is None else local_path(checkpoint_dir), key)
    journal.open()

    meter = _Meter(recipe, progress)
    text, known = _prepare(model, given, recipe, seed, journal, meter)
    if bits is not None:
        formats = mixed.choose_formats(model, formats, known, bits, recipe.between_outputs)
    if not recipe.between_outputs:
        known = {path: one._replace(outputs=None) for path, one in known.items()}  # type: ignore[arg-type]
    student, records = _solve(
        model, text.fitting, formats, recipe, known, journal, meter.of("solving")
    )
    if recipe.smooth or not recipe.feedback:
        student = dataclasses.replace(student, files=student.files.with_config(**{RESCALED: True}))
    errors = {path: error for path, (error, _) in records.items()}
    notes = {path: note for path, (_, note) in records.items() if note}
    return Calibration(student, text, errors, notes)


def layer_formats(model: Model, fmt: Format, skip: Patterns) -> dict[str, Format]:
    """Returns `fmt` for the path of each linear layer that is not skipped."""
    chosen = choose_formats(weight_shapes(model.config), fmt, skip, None)
    return {path: fmt for path in weight_shapes(model.config) if chosen.get(path)}


class _Meter:
    """One measure of progress for all stages, each weighted by its cost in forward passes."""

    def __init__(self, recipe: Recipe, progress: Progress | None) -> None:
        self._progress = progress
        self._costs = {
            "writing": 3 * recipe.solving,
            "measuring": 5 * recipe.measuring,
            "solving": (4 if recipe.feedback else 2) * recipe.solving + 100,
        }

    def of(self, stage: str) -> Progress:
        costs, place = list(self._costs.values()), list(self._costs).index(stage)

        def report(done: int, total: int) -> None:
            if self._progress:
                share = (sum(costs[:place]) + costs[place] * done / total) / sum(costs)
                self._progress(round(1000 * share), 1000)

        return report


def _checked_digest(model: Model, given: np.ndarray, settings: object) -> str:
    """Refuses weights that cannot be calibrated, and digests all that the result depends on."""
    digest = hashlib.sha256(repr((_STAGES_VERSION, settings, model.files.contents)).encode())
    digest.update(given.tobytes())

    def add(prefix: str, part: Any) -> None:
        for leaf in named_leaves(part):
            name = prefix + leaf.names[0]
            if isinstance(leaf.value, jax.Array):
                check_finite(leaf.value, name)
            elif prefix:
                raise ValueError(f"{name} is quantized or adapted, and {streaming.ROUNDED_TWICE}")
        digest.update(fingerprint(part).encode())

    add("", passes.head_of(model))
    for index, block in enumerate(model.layers):
        add(f"layers/{index}/", block)
    return digest.hexdigest()[:32]


def _prepare(
    model: Model, given: np.ndarray, recipe: Recipe, seed: int, journal: Journal, meter: _Meter
) -> tuple[Corpus, dict[str, Sensitivity]]:
    """Writes the text and measures sensitivity. Both need the whole model, so a copy stands in."""
    text, known = journal.read("text"), journal.read("sensitivity")
    if text is None or (known is None and recipe.measuring):
        stand_in = _stand_in(model)
    if text is None:
        try:
            text = corpus.gather(
                stand_in, given, recipe.solving, seed, meter.of("writing")
            )._asdict()
        except ValueError:
            _name_overflow(model)
            raise
        journal.write("text", text)
    text = Corpus(**{name: np.asarray(windows) for name, windows in text.items()})
    if known is None and recipe.measuring:
        windows = text.fitting[: recipe.measuring]
        measured = sensitivity.measure(stand_in, windows, meter.of("measuring"))
        known = {path: one._asdict() for path, one in measured.items()}
        journal.write("sensitivity", known)
    return text, {path: Sensitivity(**one) for path, one in (known or {}).items()}


def _stand_in(model: Model) -> Model:
    weights = sum(map(math.prod, weight_shapes(model.config).values()))
    fmt = Format("int8") if weights <= _MOST_WEIGHTS_IN_8_BITS else Format(group_size=32)
    blocks = streaming.rounded(model, layer_formats(model, fmt, ())).layers
    return streaming.with_blocks(model, tuple(blocks))


def _name_overflow(model: Model) -> None:
    """Raises at the first layer whose input is not finite, if a few tokens show one."""
    x = passes.embed(model, np.arange(min(64, model.config.vocab, model.config.context))[None])
    for index, block in enumerate(model.layers):
        x, inputs = passes.trace(block, x)
        for name in passes.LINEARS:
            check_finite(inputs[name], passes.kernel_path(index, name))
        check_finite(x, passes.kernel_path(index, passes.LINEARS[-1]))


def _solve(
    model: Model,
    tokens: np.ndarray,
    formats: Mapping[str, Format],
    recipe: Recipe,
    known: dict[str, Sensitivity],
    journal: Journal,
    progress: Progress,
) -> tuple[Model, dict[str, tuple[float, str | None]]]:
    """Returns the quantized model, and each layer's error and note."""
    finished, streams = _resume(journal) or ([], sweep.first_streams(model, tokens))
    for index in range(len(finished), len(model.layers)):
        release_freed()
        block: Block = model.layers[index]
        if recipe.feedback:
            own = {path: known.pop(path) for path in passes.paths_in(index, known).values()}
            if recipe.smooth:
                block, own = _smoothed(block, index, streams, formats, own)
            solved = sweep.solve_block(block, index, streams, formats, recipe.damping, own)
        else:
            solved = awq.solve_block(block, index, streams, formats)
        block, streams, solutions = solved
        weights = {f"layers/{index}/{x.names[0]}": x.value for x in named_leaves(block)}
        records = {path: (one.error, one.note) for path, one in solutions.items()}
        finished.append({"weights": weights, "records": records})
        journal.write(f"block-{index}", finished[-1])
        journal.write("streams", {"blocks": index + 1, **streams._asdict()})
        progress(index + 1, len(model.layers))

    weights = {path: value for one in finished for path, value in one["weights"].items()}
    blocks = build_model(model.config, lambda path, _: weights.get(path), model.dtype).layers
    records = {path: record for one in finished for path, record in one["records"].items()}
    return streaming.with_blocks(model, blocks), records


def _smoothed(
    block: Block,
    index: int,
    streams: sweep.Streams,
    formats: Mapping[str, Format],
    known: dict[str, Sensitivity],
) -> tuple[Block, dict[str, Sensitivity]]:
    block, factors = smoothing.smooth_block(block, streams.teacher, passes.paths_in(index, formats))
    values = passes.kernel_path(index, "v_proj")
    if values not in known or known[values].outputs is None:
        return block, known
    return block, known | {values: known[values].with_outputs_divided(factors)}


def _resume(journal: Journal) -> tuple[list[Any], sweep.Streams] | None:
    if (state := journal.read("streams")) is None:
        return None
    finished = [journal.read(f"block-{index}") for index in range(state.pop("blocks"))]
    return None if None in finished else (finished, sweep.Streams(**state))
