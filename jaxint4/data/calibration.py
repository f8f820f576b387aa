"""The user's data as one sequence of tokens, for calibration or diagnosis."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from jaxint4.core.checks import local_path
from jaxint4.data.examples import encode_rows
from jaxint4.data.readers import holds_rows, iter_rows
from jaxint4.data.rows import Row
from jaxint4.data.tokenizer import Tokenizer
from jaxint4.data.windows import encode_pieces, open_text

_MOST_CHARACTERS = 4 << 20  # about a million tokens, which is more than any effort uses
_PASSAGE = 1 << 16
_MOST_TEXT_TOKENS = 1 << 18


def sample_tokens(rows: Iterable[Row], tokenizer: Tokenizer) -> np.ndarray:
    """Returns the rows' tokens, as training sees them. Large data is sampled at random."""
    passages, chosen, size = list(_passages(rows, tokenizer)), [], 0
    for index in np.random.default_rng(0).permutation(len(passages)):
        chosen.append(index)
        row = passages[index]
        size += len(row.text) + sum(len(str(message)) for message in row.messages)
        if size >= _MOST_CHARACTERS:
            break
    examples = encode_rows((passages[i] for i in sorted(chosen)), tokenizer, _MOST_CHARACTERS)
    return np.concatenate([example.tokens for example in examples])


def file_tokens(path: Path, tokenizer: Tokenizer) -> list[int]:
    """Returns a sample of a file's rows, or else the start of its text."""
    if holds_rows(local_path(path)):
        return sample_tokens(iter_rows(path), tokenizer).tolist()
    parts = encode_pieces(tokenizer, open_text(path).read())
    ids = itertools.chain(tokenizer.codec.start, itertools.chain.from_iterable(parts))
    return list(itertools.islice(ids, _MOST_TEXT_TOKENS))


def _passages(rows: Iterable[Row], tokenizer: Tokenizer) -> Iterator[Row]:
    for row in rows:
        if len(row.text) > _PASSAGE:
            starts = range(0, len(row.text), _PASSAGE)
            yield from (Row(row.place, text=row.text[at : at + _PASSAGE]) for at in starts)
        else:
            # The last answer's prompt holds the earlier answers.
            last = dataclasses.replace(row, answers=row.answers[-1:])
            yield last.for_model(tokenizer.chat_template is not None)
