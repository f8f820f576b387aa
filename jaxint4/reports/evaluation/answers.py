"""Exact-match accuracy: generating answers, and comparing them with the right ones."""

import dataclasses
import re
import unicodedata
from collections.abc import Sequence

from jaxint4.core.checks import check_count
from jaxint4.core.progress import Progress
from jaxint4.data.chat.messages import Conversation, Messages
from jaxint4.data.tokenizer import Tokenizer
from jaxint4.generation.generate import Prompt, encode_prompt, generate
from jaxint4.generation.prefill import Memory
from jaxint4.models.decoder import Model
from jaxint4.ops.attention.cache import CacheType
from jaxint4.reports.evaluation.api import check_models

_SPARE_TOKENS = 24  # past the longest right answer, for a model that answers in a sentence
_BATCH = 32


@dataclasses.dataclass(frozen=True)
class Answer:
    """One prompt's right answer, the model's, and the reference's if there is one."""

    prompt: str | Messages
    expected: str
    given: str
    reference: str | None = None

    @property
    def is_lost(self) -> bool:
        """Whether the reference did better."""
        return _grade(self.reference or "", self.expected) > _grade(self.given, self.expected)


@dataclasses.dataclass(frozen=True)
class Accuracy:
    """Fractions of the prompts. Case, spacing, enclosing quotes and a final period are ignored.

    Attributes:
        exact_match: The answer is the right one.
        contains: The answer contains the right one, as whole words.
        same_answer: Both models say the same. This and the next two need a reference.
    """

    prompts: int
    exact_match: float
    contains: float
    same_answer: float | None
    reference_exact_match: float | None
    reference_contains: float | None
    answers: tuple[Answer, ...] = dataclasses.field(repr=False)


def exact_match(
    model: Model,
    prompts: Sequence[Prompt],
    answers: Sequence[str],
    reference: Model | None = None,
    *,
    max_new_tokens: int | None = None,
    cache: CacheType | None = None,
    progress: Progress | None = None,
) -> Accuracy:
    """Has each model answer the prompts greedily, and compares that with the right answers.

    A model with no chat template writes on past its answer, so only as many of its lines count
    as the right answer has. Reasoning in <think> tags does not count.

    Args:
        prompts: As in `generate`. Both models read them through the first one's chat template.
        max_new_tokens: By default, 24 more than the longest right answer has.
        cache: The type of the model's KV cache, but not of the reference's.
        progress: Called with the count of prompts answered so far, and their total.
    """
    models, tokenizer = check_models(model, reference), Tokenizer(model.files)
    if isinstance(prompts, str) or isinstance(answers, str):
        raise TypeError("prompts and answers are lists, with one entry for each question.")
    prompts, answers = list(prompts), [str(answer) for answer in answers]
    if not prompts or len(prompts) != len(answers):
        raise ValueError(f"There are {len(prompts)} prompts and {len(answers)} answers.")
    if blank := [index for index, answer in enumerate(answers) if not answer.strip()]:
        raise ValueError(f"The answer at index {blank[0]} is empty.")
    if max_new_tokens is None:
        max_new_tokens = max(len(tokenizer.encode(answer)) for answer in answers) + _SPARE_TOKENS
    check_count(max_new_tokens, "max_new_tokens", least=1)
    shortest = min(models, key=lambda one: one.config.context)
    lengths = [len(encode_prompt(shortest, tokenizer, prompt)) for prompt in prompts]

    order, found = sorted(range(len(prompts)), key=lengths.__getitem__), dict[int, Answer]()
    memories = Memory(), Memory()  # so that a prefix which the prompts share is read only once
    for start in range(0, len(order), _BATCH):
        rows = order[start : start + _BATCH]
        asked = [prompts[row] for row in rows]
        replies = [
            generate(one, tokenizer, asked, max_new_tokens, cache=kind, memory=memory)
            for one, kind, memory in zip(models, (cache, None), memories, strict=False)
        ]
        for row, *texts in zip(rows, *replies, strict=True):
            lines = None if tokenizer.chat_template else len(_lines(answers[row]))
            given = ("\n".join(_lines(x.rpartition("</think>")[2])[:lines]) for x in texts)
            prompt = prompts[row]
            prompt = list(prompt.messages) if isinstance(prompt, Conversation) else prompt
            found[row] = Answer(prompt, answers[row], *given)
        if progress:
            progress(len(found), len(order))
    return _accuracy(tuple(found[row] for row in range(len(found))), reference is not None)


def _accuracy(answers: tuple[Answer, ...], has_reference: bool) -> Accuracy:
    def shares(texts: list[str]) -> tuple[float, float]:
        grades = [_grade(text, x.expected) for text, x in zip(texts, answers, strict=True)]
        return grades.count(2) / len(grades), sum(map(bool, grades)) / len(grades)

    ours = shares([x.given for x in answers])
    if not has_reference:
        return Accuracy(len(answers), *ours, None, None, None, answers)
    same = sum(_normalized(x.given) == _normalized(x.reference or "") for x in answers) / len(
        answers
    )
    return Accuracy(
        len(answers), *ours, same, *shares([x.reference or "" for x in answers]), answers
    )


def _grade(given: str, expected: str) -> int:
    """2 for a match, 1 if the right answer is in the given one, and else 0.

    Example:
        >>> [_grade(text, "5") for text in (" 5.", "It is 5, I think", "15", "-5", "5.2", "1,5")]
        [2, 1, 0, 0, 0, 0]
    """
    given, expected = _normalized(given), _normalized(expected)
    whole = rf"(?<![\w−-])(?<!\d[.,/:]){re.escape(expected)}(?!\w|[.,/:]\d)"  # noqa: RUF001
    # Chinese and Japanese put no spaces between words.
    is_unspaced = any(unicodedata.east_asian_width(character) == "W" for character in given)
    is_inside = re.search(whole, given, re.ASCII if is_unspaced else 0) is not None
    return 2 if given == expected else int(is_inside)


def _normalized(text: str) -> str:
    words = " ".join(unicodedata.normalize("NFC", text).casefold().split())
    return words.removesuffix(".").strip("\"'“”").removesuffix(".").removesuffix("。") or words


def _lines(text: str) -> list[str]:
    return [line for line in text.strip().splitlines() if line.strip()]
