"""Diagnosing a language model."""

import dataclasses
import itertools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxint4.calibration import passes
from jaxint4.calibration.text import write_text
from jaxint4.core.activations import with_activations
from jaxint4.core.array import is_quantized
from jaxint4.models.decoder import Model, weight_shapes
from jaxint4.reports import effects, rounding
from jaxint4.reports.effects import Site
from jaxint4.reports.evaluation import check_models
from jaxint4.reports.findings import Damage, Diagnosis, gathered, ranked, sample_of

WINDOW = 128
_FEWEST_WINDOWS, _MOST_WINDOWS = 2, 8
_WORK = 2**34  # parameters times windows: a large model reads less
_NARROWING = 2**-8  # the most that a cast to bfloat16 changes a number

_as_matrix = jax.jit(passes.as_matrix)


def of_model(
    model: Model,
    original: Model | None,
    tokens: Any,
    measured: int,
    progress: Callable[[int, int], None],
) -> Diagnosis:
    check_models(model, original)
    # Rounded inputs magnify any change before them, so a stand-in for the original rounds none.
    reference = original or with_activations(model, None)
    if (
        len({tuple(str(b.linear_shapes()) for b in m.config.blocks) for m in (model, reference)})
        > 1
    ):
        raise ValueError("The model and its reference have layers of different shapes.")
    depth = len(model.layers)
    kernels = {
        (index, name): kernel
        for index, name in itertools.product(range(depth), passes.LINEARS)
        if is_quantized(kernel := getattr(model.layers[index], name).kernel)
    }
    is_folded = original is not None and _norms_differ(model, original)

    def changed(site: Site, theirs: Any) -> Any:
        ours, name = kernels.get(site), passes.kernel_path(*site)
        if ours is None or original is None:
            return ours and rounding.simulated(name, ours)
        rounding.check_float(name, theirs)
        return rounding.unfolded(ours, _as_matrix(theirs)) if is_folded else ours

    if original is not None:
        _check_origin(model, original, next(iter(kernels)), changed)
    tokens, layers, samples = _windows(model, tokens), [], {}
    for site, theirs, ours, kl, channels in effects.estimate(reference, changed, tokens):
        name, pair = passes.kernel_path(*site), (_as_matrix(ours), _as_matrix(theirs))
        layers.append(Damage(name, rounding.checked_error(name, *pair), kl, None, channels))
        samples[name] = sample_of(name, kernels[site].format, *pair, original is not None)
        progress(depth - site[0], 3 * depth)

    sites = {passes.kernel_path(*site): site for site in kernels}
    worst = {x.name: sites[x.name] for x in ranked(layers)[:measured]}
    steps = itertools.count(depth + 2, 2)
    kls, *whole = effects.measure(
        model if original else reference,
        reference,
        changed,
        [*worst.values()],
        tokens,
        lambda: progress(next(steps), 3 * depth),
    )
    found = dict(zip(worst, kls, strict=True))
    layers = [dataclasses.replace(x, measured=found.get(x.name)) for x in layers]
    totals = dict(zip(("total", "top1_agreement"), whole, strict=True)) if original else {}
    return gathered(layers, "kl", samples, unfolded=is_folded, tokens=tokens.size, **totals)


def _norms_differ(model: Model, original: Model) -> bool:
    """Whether calibration changed more than the linear layers."""
    return any(
        rounding.relative_error(getattr(ours, name), getattr(theirs, name)) > _NARROWING
        for ours, theirs in zip(model.layers, original.layers, strict=True)
        for name in ours.config.norm_widths()
    )


def _check_origin(model: Model, original: Model, site: Site, changed: effects.Changed) -> None:
    """Looks at one layer and the embedding, before the long work."""
    theirs = getattr(original.layers[site[0]], site[1]).kernel
    pair = _as_matrix(changed(site, theirs)), _as_matrix(theirs)
    rounding.checked_error(passes.kernel_path(*site), *pair)
    tables = model.embed_tokens, original.embed_tokens
    if not any(map(is_quantized, tables)) and (gap := rounding.relative_error(*tables)) > 0.01:
        warnings.warn(
            f"The reference's embedding differs from the model's by {gap:.0%}, so it may be "
            "another version, and the figures would then count more than rounding.",
            stacklevel=4,
        )


def _windows(model: Model, tokens: Any) -> np.ndarray:
    parameters = sum(map(math.prod, weight_shapes(model.config).values()))
    count = int(np.clip(_WORK // parameters, _FEWEST_WINDOWS, _MOST_WINDOWS))
    length = min(WINDOW, model.config.context)
    if tokens is None:
        return write_text(model, count, length)
    if isinstance(tokens, str):
        raise TypeError("tokens are ids. Encode text with the tokenizer.")
    given = np.asarray(tokens)
    rows = np.asarray(model.check_tokens(given[None] if given.ndim == 1 else given))
    if rows.shape[1] < 2:
        raise ValueError("A diagnosis needs at least two tokens.")
    if given.ndim == 2:
        model.check_length(rows.shape[1], "A window")
        return rows
    length = min(length, given.size)
    count = min(count, given.size // length)
    starts = np.linspace(0, given.size - length, count).astype(int)
    windows = rows[0, starts[:, None] + np.arange(length)]
    if given[0] == model.files.json("config.json").get("bos_token_id"):
        windows[:, 0] = given[0]
    return windows
