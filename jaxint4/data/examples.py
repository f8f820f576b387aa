"""Training examples from any data, and their split into training and validation sets."""

import dataclasses
import warnings
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from jaxint4.core.checks import check_count
from jaxint4.data.encoding import Encoder, Example
from jaxint4.data.readers import Data, iter_rows
from jaxint4.data.rows import Row
from jaxint4.data.tokenizer import Tokenizer

MAX_LENGTH = 1024
_MOST_NOTES = 20


@dataclasses.dataclass(frozen=True, repr=False)
class Examples(Sequence[Example]):
    """A list of examples.

    Attributes:
        cut: How many rows lost the end of an answer to the length limit.
        dropped: How many rows had a prompt that filled the limit by itself.
        places: The file and line that each example came from.
    """

    items: tuple[Example, ...]
    cut: int = 0
    dropped: int = 0
    places: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN204
        return self.items[index]

    def __repr__(self) -> str:
        return f"Examples({len(self)}, cut={self.cut}, dropped={self.dropped})"


def read_examples(
    data: Data,
    tokenizer: Tokenizer,
    prompt_column: str | None = None,
    completion_column: str | None = None,
    *,
    max_length: int = MAX_LENGTH,
) -> Examples:
    """Reads and tokenizes training data. Only completions, assistants' turns and text are learned.

    Prompts are tokenized as `generate` does it. Long plain text is split, and none of it is lost.
    Whatever is repaired or left out gives a warning, and a row that cannot be used is an error.

    Args:
        data: A .jsonl, .json, .csv, .tsv, .parquet or .txt file; a DataFrame or a Hugging Face
            dataset; or a list of dicts or texts.
        max_length: The most tokens in one example.
    """
    check_count(max_length, "max_length", least=2)
    # A bad row shows in this first pass, which is far quicker than tokenizing.
    data = list(data) if isinstance(data, Iterator) else data
    for _ in iter_rows(data, prompt_column, completion_column):
        pass
    return encode_rows(iter_rows(data, prompt_column, completion_column), tokenizer, max_length)


def encode_rows(
    rows: Iterable[Row], tokenizer: Tokenizer, max_length: int, most: int | None = None
) -> Examples:
    """As `read_examples`. With `most`, it stops once it has that many tokens."""
    encoder, notes = Encoder(tokenizer), dict[str, tuple[str, int]]()
    items, places, count, cut, dropped, size = list[Example](), list[str](), 0, 0, 0, 0
    for row in rows:
        whole, row_notes = encoder.examples(row, max_length)
        kept = [
            Example(tokens[:max_length].copy(), mask[:max_length].copy(), group)
            for tokens, mask, group in whole
            if mask[1:max_length].any()
        ]
        count += 1
        dropped += bool(whole) and not kept
        cut += bool(kept) and any(len(example.tokens) > max_length for example in whole)
        items += kept
        places += [row.place] * len(kept)
        for note in row_notes:
            first, times = notes.get(note, (row.place, 0))
            notes[note] = first, times + 1
        size += sum(len(example.tokens) for example in kept)
        if most and size >= most:
            break
    for note, (first, times) in list(notes.items())[:_MOST_NOTES]:
        warnings.warn(f"{note}: {times:,} of {count:,} rows, first at {first}.", stacklevel=3)
    if len(notes) > _MOST_NOTES:
        warnings.warn(f"There are {len(notes) - _MOST_NOTES} more such warnings.", stacklevel=3)
    if not items and not dropped:
        raise ValueError(f"None of the {count} rows has an answer to learn.")
    if not items:
        raise ValueError(
            f"All {count} examples were dropped: no answer starts within the length limit of "
            f"{max_length} tokens. Raise it with max_length (--max-length)."
        )
    if cut or dropped:
        message = f"Of {count} examples, {cut} were cut and {dropped} dropped"
        warnings.warn(f"{message} at the limit of {max_length} tokens.", stacklevel=3)
    return Examples(tuple(items), cut, dropped, tuple(places))


def split(
    examples: Sequence[Example], count: int, seed: int = 0
) -> tuple[list[Example], list[Example]]:
    """Returns examples to train on, and at most `count` for validation. No prompt is in both."""
    groups: dict[int, list[Example]] = {}
    for example in examples:
        groups.setdefault(example.group, []).append(example)
    keys, held, held_keys = list(groups), list[Example](), set()
    for index in np.random.default_rng(seed).permutation(len(keys))[1:]:
        if len(held) + len(groups[keys[index]]) <= count:
            held += groups[keys[index]]
            held_keys.add(keys[index])
    return [example for example in examples if example.group not in held_keys], held
