"""From rows to tokens, with the ones to learn marked."""

import dataclasses
import warnings
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxint4.core.checks import check_count
from jaxint4.data.readers import Data, iter_rows
from jaxint4.data.rows import Row
from jaxint4.data.tokenizer import Tokenizer

MAX_LENGTH = 1024


class Example(NamedTuple):
    """Tokens, and whether each is a target. Examples of one `group` share their prompt."""

    tokens: np.ndarray
    mask: np.ndarray
    group: int = 0


@dataclasses.dataclass(frozen=True, repr=False)
class Examples(Sequence[Example]):
    """A list of examples.

    Attributes:
        cut: The rows that lost the end of an answer to the length limit.
        dropped: The rows whose prompt alone filled it.
    """

    items: tuple[Example, ...]
    cut: int = 0
    dropped: int = 0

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

    Args:
        data: A .jsonl, .json, .csv, .tsv or .txt file, or a list of dicts or texts.
        max_length: The most tokens in one example. Rows cut or dropped for it give a warning.
    """
    check_count(max_length, "max_length", least=2)
    items, cut, dropped = list[Example](), 0, 0
    data = list(data) if isinstance(data, Iterator) else data
    # A bad row shows in this first pass, which is far quicker than tokenizing.
    count = sum(1 for _ in iter_rows(data, prompt_column, completion_column))
    for row in iter_rows(data, prompt_column, completion_column):
        try:
            whole = list(_encode(row, tokenizer, max_length))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{row.place}: {error}") from error
        kept = [
            Example(tokens[:max_length], mask[:max_length], group)
            for tokens, mask, group in whole
            if mask[1:max_length].any()
        ]
        dropped += not kept
        cut += bool(kept) and any(len(example.tokens) > max_length for example in whole)
        items += kept
    if not items:
        raise ValueError(
            f"All {count} examples were dropped: no answer starts within the length limit of "
            f"{max_length} tokens. Raise it with max_length (--max-length)."
        )
    if cut or dropped:
        message = f"Of {count} examples, {cut} were cut and {dropped} dropped"
        warnings.warn(f"{message} at the limit of {max_length} tokens.", stacklevel=2)
    return Examples(tuple(items), cut, dropped)


def split(
    examples: Sequence[Example], count: int, seed: int = 0
) -> tuple[list[Example], list[Example]]:
    """Returns examples to train on, and at most `count` to hold out. No prompt is in both."""
    groups: dict[int, list[Example]] = {}
    for example in examples:
        groups.setdefault(example.group, []).append(example)
    keys, held, held_keys = list(groups), list[Example](), set()
    for index in np.random.default_rng(seed).permutation(len(keys))[1:]:
        if len(held) + len(groups[keys[index]]) <= count:
            held += groups[keys[index]]
            held_keys.add(keys[index])
    return [example for example in examples if example.group not in held_keys], held


def _encode(row: Row, tokenizer: Tokenizer, limit: int) -> Iterator[Example]:
    end = [] if tokenizer.eos_id is None else [tokenizer.eos_id]
    if not row.messages:
        tokens = np.array(_ended(tokenizer.encode(row.text), end), np.int32)
        for start in range(0, len(tokens) - 1, limit - 1):  # a window's first is no target
            window = tokens[start : start + limit]
            yield Example(window, np.arange(len(window)) > 0, zlib.crc32(window))
        return

    ids, mask, group = list[int](), list[bool](), None
    for prompt, answer in _turns(row, tokenizer, end):
        group = zlib.crc32(np.array(prompt)) if group is None else group
        if prompt[: len(ids)] != ids:  # the template rewrites earlier turns, so each stands alone
            yield Example(np.array(ids, np.int32), np.array(mask), group)
            mask = []
        ids, mask = (
            prompt + answer,
            mask + [False] * (len(prompt) - len(mask)) + [True] * len(answer),
        )
        if len(ids) > limit:
            break
    yield Example(np.array(ids, np.int32), np.array(mask), group or 0)


def _turns(row: Row, tokenizer: Tokenizer, end: list[int]) -> Iterator[tuple[list[int], list[int]]]:
    """Yields all that comes before each answer, and the answer."""
    messages = row.messages
    if tokenizer.chat_template is None:
        if [message["role"] for message in messages] != ["user", "assistant"]:
            raise ValueError(
                "the model has no chat template, so a row holds one prompt and one answer, with no "
                "system message. Use an instruct model."
            )
        answer = tokenizer.encode(messages[1]["content"], add_special_tokens=False)
        yield tokenizer.encode(messages[0]["content"]), _ended(answer, end)
        return
    for index in range(row.context, len(messages)):
        # OpenAI's format marks a turn that is not to be learned with a weight of 0.
        if messages[index]["role"] == "assistant" and messages[index].get("weight") not in (0, "0"):
            whole = tokenizer.encode_chat(messages[: index + 1], add_generation_prompt=False)
            prompt, answer = _divide(tokenizer.encode_chat(messages[:index]), whole, tokenizer)
            if end and end[0] in answer:  # generation stops there
                answer = answer[: len(answer) - answer[::-1].index(end[0])]
            yield prompt, answer


def _divide(
    prompt: list[int], whole: list[int], tokenizer: Tokenizer
) -> tuple[list[int], list[int]]:
    """Cuts a conversation where its prompt ends, even if one token spans that place."""
    pairs = enumerate(zip(prompt, whole, strict=False))
    shared = next((i for i, (ours, theirs) in pairs if ours != theirs), len(prompt))
    if shared == len(prompt):
        return prompt, whole[shared:]

    def text(ids: list[int]) -> str:
        return tokenizer.decode(ids, skip_special_tokens=False)

    asked = text(prompt)
    for stop in range(shared + 1, min(len(prompt) + 4, len(whole)) + 1):
        if (spanned := text(whole[:stop])).startswith(asked):
            rest = tokenizer.encode(spanned[len(asked) :], add_special_tokens=False)
            if text(prompt + rest) == spanned:
                return prompt, rest + whole[stop:]
    return whole[:shared], whole[shared:]


def _ended(ids: list[int], end: list[int]) -> list[int]:
    return ids if ids[-1:] == end else ids + end
