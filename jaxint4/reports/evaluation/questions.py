"""The prompts and right answers in rows of data, for `exact_match`."""

import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxint4.data.chat.messages import split_reasoning
from jaxint4.data.encoding import Encoder
from jaxint4.data.examples import Examples, encode_rows
from jaxint4.data.readers import iter_rows
from jaxint4.data.rows import Row, at_place
from jaxint4.data.tokenizer import Tokenizer
from jaxint4.generation.generate import Prompt, Verbatim, prompt_ids
from jaxint4.models.decoder import Model
from jaxint4.reports.evaluation.inputs import scored_rows


class Question(NamedTuple):
    place: str
    prompt: Prompt
    answer: str


def read_table(
    path: Path,
    tokenizer: Tokenizer,
    max_length: int,
    columns: tuple[str | None, str | None] = (None, None),
    max_rows: int | None = None,
    max_tokens: int | None = None,
) -> tuple[Examples, list[Question]]:
    """Reads a file's rows both as examples for `evaluate` and as questions for `exact_match`."""

    def rows() -> Iterator[Row]:
        return scored_rows(itertools.islice(iter_rows(path, *columns), max_rows), tokenizer)

    questions = _questions_in(rows(), tokenizer)
    return encode_rows(rows(), tokenizer, max_length, max_tokens), questions


def _questions_in(rows: Iterable[Row], tokenizer: Tokenizer) -> list[Question]:
    """Returns each row's last answer with the messages before it, unless it is a tool call."""
    encoder, questions = Encoder(tokenizer), []
    for row in rows:
        if not row.answers or "tool_calls" in (message := row.messages[row.answers[-1]]):
            continue
        prompt: Prompt = row.conversation.with_messages(row.messages[: row.answers[-1]])
        answer = split_reasoning(message)[1]
        with at_place(row.place):
            text = encoder.verbatim_prompt(row)
        if text is not None:
            prompt, answer = Verbatim(text), encoder.without_stops(answer)
        if not answer.strip():
            raise ValueError(f"{row.place}: the last answer has no text to match.")
        questions.append(Question(row.place, prompt, answer))
    return questions


def answerable(
    questions: Iterable[Question], models: Sequence[Model], tokenizer: Tokenizer
) -> list[Question]:
    """Leaves out, with a warning, the prompts that are too long for a model, as training does."""
    context = min(model.config.context for model in models)
    kept, too_long = list[Question](), list[Question]()
    for question in questions:
        with at_place(question.place):
            fits = len(prompt_ids(tokenizer, question.prompt)) <= context
        (kept if fits else too_long).append(question)
    if too_long:
        warnings.warn(
            f"Exact match leaves out {len(too_long):,} rows whose prompt is longer than the "
            f"context of {context:,} tokens, first at {too_long[0].place}.",
            stacklevel=2,
        )
    return kept
