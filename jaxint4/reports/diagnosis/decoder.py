"""Diagnosing a language model, by the KL divergence of its predictions."""

import functools
import math
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxint4.calibration.networks import base
from jaxint4.calibration.networks.decoder import Decoder
from jaxint4.calibration.text.sampled import write_text
from jaxint4.core.arrays.quantized import is_quantized
from jaxint4.core.progress import Progress
from jaxint4.core.trees.activations import with_activations
from jaxint4.models.decoder import Model, weight_shapes
from jaxint4.reports.diagnosis import effects, rounding
from jaxint4.reports.diagnosis.findings import Estimate
from jaxint4.reports.evaluation.api import check_models

WINDOW = 128
_FEWEST_WINDOWS, _MOST_WINDOWS = 2, 8
_WORK = 2**34  # parameters times windows: a large model reads less
_BFLOAT16_ERROR = 2**-8  # the largest relative error of a cast to bfloat16


class DecoderTrials:
    """Tries each rounded layer alone in the float model."""

    metric, measured = "kl", 8

    def __init__(self, model: Model, original: Model | None, tokens: Any) -> None:
        check_models(model, original)
        # Quantized activations magnify earlier errors, so a substitute reference turns them off.
        self._reference = original or with_activations(model, None)
        self._model, self._original = model, original
        if len({str(one.config.sites) for one in (model, self._reference)}) > 1:
            raise ValueError("The model and its reference have layers of different shapes.")
        self._kernels = {
            x.path: x.weight for x in Decoder(model).matrices() if is_quantized(x.weight)
        }
        self._is_folded = original is not None and _norms_differ(model, original)
        if original is not None:
            self._check_origin(original)
        self._tokens = _windows(model, tokens)

    def estimates(self, progress: Progress) -> Iterator[Estimate]:
        """Estimates every layer's KL, from one backward pass."""
        network, key, done = Decoder(self._reference), jax.random.key(0), 0
        passes = network.backward(self._tokens, key, effects.input_and_gradient, first_counts=False)
        for path, found in passes:
            if path in self._kernels:
                ours = self._changed(path, theirs := network.kernel(path))
                kl, channels = effects.estimate(*found, theirs, ours, self._tokens.shape)
                pair, fmt = (_as_matrix(ours), _as_matrix(theirs)), self._kernels[path].format
                yield Estimate(path, fmt, *pair, float(kl), np.asarray(channels))
                progress(done := done + 1, len(self._kernels))

    def measure(self, paths: list[str], progress: Progress) -> tuple[dict[str, float], Any]:
        changes = {path: functools.partial(self._changed, path) for path in paths}
        model = self._model if self._original else self._reference
        kls, total, agreement = effects.measure(
            model, self._reference, changes, self._tokens, progress
        )
        fields = {"total": total, "top1_agreement": agreement} if self._original else {}
        return kls, fields | {"unfolded": self._is_folded, "tokens": self._tokens.size}

    def _changed(self, path: str, theirs: Any) -> Any:
        """Given the reference's kernel, returns the one to try in its place."""
        ours = self._kernels[path]
        if self._original is None:
            return rounding.simulated(path, ours)
        rounding.check_float(path, theirs)
        is_folded = self._is_folded and not ours.stack_shape
        return rounding.unfolded(ours, _as_matrix(theirs)) if is_folded else ours

    def _check_origin(self, original: Model) -> None:
        """Checks early, on one layer and the embedding, that the model came from this original."""
        theirs = Decoder(original).kernel(path := next(iter(self._kernels)))
        rounding.checked_error(path, _as_matrix(self._changed(path, theirs)), _as_matrix(theirs))
        tables = self._model.embed_tokens, original.embed_tokens
        if not any(map(is_quantized, tables)) and (gap := rounding.relative_error(*tables)) > 0.01:
            warnings.warn(
                f"The reference's embedding differs from the model's by {gap:.0%}, so it may be "
                "another version, and the figures would then count more than rounding.",
                stacklevel=4,
            )


@jax.jit
def _as_matrix(weight: Any) -> jax.Array:
    """Experts stand side by side, as more outputs."""
    return base.as_matrix(weight).swapaxes(0, -2).reshape(weight.shape[-2], -1)


def _norms_differ(model: Model, original: Model) -> bool:
    """Whether calibration changed more than the linear layers."""
    theirs = Decoder(original).norms()
    return any(
        rounding.relative_error(weight, theirs[path][0]) > _BFLOAT16_ERROR
        for path, (weight, _) in Decoder(model).norms().items()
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
