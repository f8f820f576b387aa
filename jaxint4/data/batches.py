"""Packing examples into rows. Few lengths are used, since each one is compiled separately."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from jaxint4.core.checks import check_count
from jaxint4.core.platform import default_platform
from jaxint4.data.encoding import Example

Batch = dict[str, np.ndarray]

_ROWS_BALANCED = 64
_GROWTH = 1.25


class Batches:
    """Shuffled, packed examples for `Trainer.fit`. Each pass over it gives the same batches.

    Rows are balanced to nearly equal lengths, which leaves a few percent of padding.

    Args:
        batch_size: The examples in one step of the optimizer.
        steps: By default, enough to read each example `epochs` times.
        row_tokens: About the most tokens to run at once; a larger step accumulates gradients.

    Attributes:
        accumulate: The rows in one step.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        batch_size: int = 8,
        *,
        steps: int | None = None,
        epochs: int = 1,
        seed: int = 0,
        row_tokens: int | None = None,
    ) -> None:
        check_count(batch_size, "batch_size", least=1)
        check_count(epochs, "epochs", least=1)
        check_count(1 if steps is None else steps, "steps", least=1)
        check_count(seed, "seed", least=0)
        if not len(examples):
            raise ValueError("There are no examples to make batches of.")
        self._examples, self._seed = examples, seed
        self._count = len(examples) * epochs if steps is None else steps * batch_size
        mean = np.mean([len(example.tokens) for example in examples])
        most = (row_tokens or default_row_tokens()) / mean
        self._per_row = max(
            n for n in range(1, batch_size + 1) if batch_size % n == 0 and n <= max(most, 1)
        )
        self._whole_epochs = steps is None
        self._usual = 1.02 * mean * self._per_row
        self.accumulate = batch_size // self._per_row
        self.steps = -(-self._count // batch_size)

    def __len__(self) -> int:
        return -(-self._count // self._per_row)

    def __iter__(self) -> Iterator[Batch]:
        for row in self.rows():
            total = sum(len(example.tokens) for example in row)
            sizes = (_round_up(self._usual * _GROWTH**power) for power in itertools.count())
            yield pack(row, next(size for size in sizes if size >= total))

    def rows(self) -> Iterator[list[Example]]:
        """Yields the examples of each row. More steps never change the earlier rows."""
        return itertools.islice(self._shuffled_rows(), len(self))

    def _shuffled_rows(self) -> Iterator[list[Example]]:
        rng, count = np.random.default_rng(self._seed), len(self._examples)
        epochs = (rng.permutation(count).tolist() for _ in itertools.count())
        stop = self._count if self._whole_epochs else None
        order = itertools.islice(itertools.chain.from_iterable(epochs), stop)
        size = self._per_row * max(1, min(_ROWS_BALANCED, count // self._per_row))
        for window in itertools.batched((self._examples[i] for i in order), size):
            whole = len(window) - len(window) % self._per_row
            rows = _balance(window[:whole], whole // self._per_row)
            yield from (rows[i] for i in rng.permutation(len(rows)))
            if window[whole:]:
                yield list(window[whole:])


def default_row_tokens() -> int:
    """A CPU is fastest while a row's activations stay in cache, and a GPU needs more work."""
    return 1024 if default_platform() == "cpu" else 4096


def pack(examples: Sequence[Example], length: int) -> Batch:
    """Lays examples end to end in one row. Each has its own segment and its own positions."""
    sizes = [len(example.tokens) for example in examples]
    spare = length - sum(sizes)
    fields = {
        "tokens": [*(example.tokens for example in examples), np.zeros(spare, np.int32)],
        "mask": [*(example.mask for example in examples), np.zeros(spare, bool)],
        "positions": [
            *(np.arange(size, dtype=np.int32) for size in sizes),
            np.zeros(spare, np.int32),
        ],
        # Segment 0 marks padding. A token id could not, since it may be the EOS token's too.
        "segments": [np.repeat(np.int32([*range(1, len(sizes) + 1), 0]), [*sizes, spare])],
    }
    return {name: np.concatenate(parts)[None] for name, parts in fields.items()}


def pack_all(examples: Sequence[Example], length: int | None = None) -> list[Batch]:
    """Packs each example once, into rows of one length: for scoring, where order is irrelevant."""
    sizes = [len(example.tokens) for example in examples]
    length = _round_up(max(*sizes, min(length or default_row_tokens(), sum(sizes))))
    rows, room = list[list[Example]](), np.full(len(examples), length)
    for index in np.argsort(sizes, kind="stable")[::-1].tolist():
        row = int(np.argmax(room[: len(rows) + 1] >= sizes[index]))
        rows += [[]] if row == len(rows) else []
        rows[row].append(examples[index])
        room[row] -= sizes[index]
    return [pack(row, length) for row in rows]


def _balance(examples: Sequence[Example], count: int) -> list[list[Example]]:
    """Each round gives the longest examples left to the shortest rows."""
    rows: list[list[Example]] = [[] for _ in range(count)]
    ordered = sorted(examples, key=lambda example: -len(example.tokens))
    for longest in itertools.batched(ordered, max(count, 1)):
        rows.sort(key=lambda row: sum(len(example.tokens) for example in row))
        for row, example in zip(rows, longest, strict=True):
            row.append(example)
    return rows


def _round_up(length: float) -> int:
    return 32 * math.ceil(length / 32)
