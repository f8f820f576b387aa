"""The text that a merge goes by: the user's, and what the tuned model writes."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxint4.calibration.text.sampled import write_text
from jaxint4.core.progress import Progress
from jaxint4.data.encoding import Example
from jaxint4.data.examples import MAX_LENGTH, read_examples, split
from jaxint4.data.readers import is_readable
from jaxint4.data.tokenizer import Tokenizer
from jaxint4.models.decoder import Model
from jaxint4.train.loss import check_batch

_WINDOW, _SAMPLES_IN_WINDOW = 512, 4  # short samples are quicker to write, and more varied
_SCORED_TOKENS = 8192


def prepare(
    model: Model, data: Any, held_out: Any, seed: int
) -> tuple[list[Example], list[Example], str]:
    """Returns examples to fit to, examples to score, and words for the latter."""
    examples = as_examples(model, data)
    if held_out is not None:
        return examples, as_examples(model, held_out), "the held-out data"
    if not examples:
        return [], [], "text that the tuned model wrote"
    mean = np.mean([len(example.tokens) for example in examples])
    fitted, scored = split(examples, min(len(examples) // 8, int(_SCORED_TOKENS / mean) + 1), seed)
    if not scored:
        return examples, examples[: int(_SCORED_TOKENS / mean) + 1], "the data"
    return fitted, scored, "data that the merge did not use"


def as_examples(model: Model, data: Any) -> list[Example]:
    """Takes a file, rows, examples, batches, or token ids with up to three axes."""
    if data is None:
        return []
    data = list(data) if isinstance(data, Iterator) else data
    if is_readable(data):
        limit = min(MAX_LENGTH, model.config.context)
        return list(read_examples(data, Tokenizer(model.files), max_length=limit))
    is_batch = isinstance(data, Mapping) or (hasattr(data, "ndim") and data.ndim < 3)
    if not (data := [data] if is_batch else list(data)):
        raise ValueError("The data is empty. To merge without any, pass None.")
    if all(isinstance(item, Example) for item in data):
        model.check_tokens(np.concatenate([example.tokens for example in data])[None])
        return data
    batches = [data] if np.isscalar(data[0]) else data
    if not (rows := [row for batch in batches for row in _unpack(model, batch)]):
        raise ValueError("The data has no sequence of two tokens or more.")
    return [Example(*row, group) for group, row in enumerate(rows)]


def mix(
    model: Model, examples: list[Example], count: int, seed: int, progress: Progress
) -> tuple[np.ndarray, np.ndarray]:
    """Returns int32[count, time], and which windows are sampled.

    Every other one is the user's text, which repeats only if there is too little.
    """
    is_own = np.arange(count) % 2 == 0 if examples else np.ones(count, bool)
    own = sample(model, int(is_own.sum()), seed, progress)
    tokens = np.empty((count, own.shape[1]), np.int32)
    tokens[is_own] = own
    if examples:
        rng, wanted = np.random.default_rng(seed), tokens[~is_own]
        passes = -(-wanted.size // sum(len(example.tokens) for example in examples))
        order = [i for _ in range(passes) for i in rng.permutation(len(examples)).tolist()]
        stream = np.concatenate([examples[i].tokens for i in order[: wanted.size]])
        tokens[~is_own] = stream[: wanted.size].reshape(wanted.shape)
    return tokens, is_own


def sample(model: Model, count: int, seed: int, progress: Progress | None = None) -> np.ndarray:
    length = max(min(_WINDOW, model.config.context) // _SAMPLES_IN_WINDOW, 2)
    samples = write_text(model, count * _SAMPLES_IN_WINDOW, length, seed=seed, progress=progress)
    return samples.reshape(count, -1)


def _unpack(model: Model, batch: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the tokens and mask of each sequence in a batch, without its padding."""
    given = batch if isinstance(batch, Mapping) else {"tokens": batch}
    given = {name: np.atleast_2d(value) for name, value in given.items()}
    time = given["tokens"].shape[1] if "tokens" in given else 0
    # A long sequence is cut here, not refused.
    pieces = {
        "segments": np.zeros_like(given.get("tokens")) + np.arange(time) // model.config.context
    }
    fields = {name: np.asarray(a) for name, a in check_batch(model, pieces | given).items()}
    masks = fields.get("mask", np.ones(fields["tokens"].shape)) != 0
    for tokens, mask, segments in zip(fields["tokens"], masks, fields["segments"], strict=True):
        edges = np.flatnonzero(np.diff(segments)) + 1
        for ids, learned in zip(np.split(tokens, edges), np.split(mask, edges), strict=True):
            if learned[1:].any():
                end = np.flatnonzero(learned)[-1] + 1
                yield ids[:end], learned[:end]
