"""The windows of a calibration: the model's own text, mixed with the user's."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxint4.calibration.text.sampled import write_text
from jaxint4.core.progress import Progress
from jaxint4.data.calibration import sample_tokens
from jaxint4.data.encoding import Example
from jaxint4.data.readers import is_readable, iter_rows
from jaxint4.data.tokenizer import Tokenizer
from jaxint4.models.decoder import Model

WINDOW = 512
HELD_OUT = 4  # windows of each source


class Corpus(NamedTuple):
    """Each is int32[windows, time].

    Attributes:
        fitting: What the calibration learns from. Any run of them holds both sources.
        own: The model's own text, held out.
        given: The user's, held out. There is none unless it fills two windows.
    """

    fitting: np.ndarray
    own: np.ndarray
    given: np.ndarray


def check_data(model: Model, data: Any) -> np.ndarray:
    """Returns the user's tokens as one sequence."""
    if data is None:
        return np.zeros(0, np.int32)
    if isinstance(data, str) and not os.path.exists(os.path.expanduser(data)):
        raise TypeError("data is a file, rows or token ids. To pass one text, put it in a list.")
    if is_readable(data):
        data = sample_tokens(iter_rows(data), Tokenizer(model.files))
    elif isinstance(data, Sequence) and data and isinstance(data[0], Example):
        data = np.concatenate([example.tokens for example in data])
    if (tokens := np.asarray(data)).dtype.kind in "OUS":
        raise TypeError("data is a file, rows, examples or token ids, as int[windows, time].")
    return np.asarray(model.check_tokens(tokens[None] if tokens.ndim == 1 else tokens)).ravel()


def gather(model: Model, given: np.ndarray, count: int, seed: int, progress: Progress) -> Corpus:
    """Returns `count` windows to fit to, of which the user's text makes up at most half."""
    random, length = np.random.default_rng(seed), min(WINDOW, model.config.context)
    start = Tokenizer(model.files).codec.start if model.files.has_tokenizer else []
    given, room = given[~np.isin(given, start)], length - len(start)
    whole, rest = np.split(given, [len(given) // room * room])
    theirs = random.permutation(whole.reshape(-1, room))
    held, theirs = np.split(theirs, [min(HELD_OUT, (len(theirs) + 6) // 8)])
    theirs = theirs[: count // 2]

    # Two samples to a window: a small model's text drifts as it grows, and more openings vary more.
    wanted = count - len(theirs) + HELD_OUT
    half = -(-room // 2) + len(start)
    samples = write_text(model, 2 * wanted, half, seed=seed, progress=progress)
    own = samples[:, len(start) :].reshape(wanted, -1)[:, :room]
    if not start:  # then any token may come first, where attention treats it as no other
        shifts = random.integers(1, 32, wanted) * (np.arange(wanted) % 4 > 0)
        own = np.array([np.roll(row, -shift) for row, shift in zip(own, shifts, strict=True)])
    own, held_own = np.split(own, [-HELD_OUT])
    if len(theirs) < count // 2:
        own[0, : len(rest)] = rest

    places = [(np.arange(len(part)) + 0.5) / max(len(part), 1) for part in (own, theirs)]
    fitting = np.concatenate([own, theirs])[np.argsort(np.concatenate(places), kind="stable")]
    return Corpus(*(_after(start, part) for part in (fitting, held_own, held)))


def _after(start: list[int], windows: np.ndarray) -> np.ndarray:
    return np.hstack([np.tile(start, (len(windows), 1)), windows]).astype(np.int32)
