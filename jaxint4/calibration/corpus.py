"""The windows of a calibration: the model's own text, mixed with the user's."""

from typing import Any, NamedTuple

import numpy as np

from jaxint4.calibration.text import Progress, write_text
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
    if isinstance(data, str) or (tokens := np.asarray(data)).dtype.kind in "OUS":
        raise TypeError("data is token ids, int[windows, time]. Encode text with the tokenizer.")
    return np.asarray(model.check_tokens(tokens[None] if tokens.ndim == 1 else tokens)).ravel()


def gather(model: Model, given: np.ndarray, count: int, seed: int, progress: Progress) -> Corpus:
    """Returns `count` windows to fit to, of which the user's text makes up at most half."""
    random, length = np.random.default_rng(seed), min(WINDOW, model.config.context)
    has_tokenizer = model.files.text("tokenizer.json") is not None
    start = Tokenizer(model.files).encode("")[:1] if has_tokenizer else []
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
