"""The prompts and right answers in rows of data, for `exact_match`."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxint4.data.chat.messages import split_reasoning
from jaxint4.data.encoding import Encoder
from jaxint4.data.rows import Row
from jaxint4.data.tokenizer import Tokenizer
from jaxint4.generation.generate import Prompt, Verbatim, encode_prompt
from jaxint4.models.decoder import Model


class Question(NamedTuple):
    place: str
    prompt: Prompt
    answer: str


def questions_in(rows: Iterable[Row], tokenizer: Tokenizer) -> list[Question]:
    """Returns each row's last answer with all that leads to it, unless that answer is a call."""
    encoder, questions = Encoder(tokenizer), []
    for row in rows:
        if not row.answers or "tool_calls" in (message := row.messages[row.answers[-1]]):
            continue
        prompt: Prompt = row.conversation.with_messages(row.messages[: row.answers[-1]])
        answer = split_reasoning(message)[1]
        if (text := encoder.verbatim_prompt(row)) is not None:
            prompt, answer = Verbatim(text), encoder.without_stops(answer)
        if not answer.strip():
            raise ValueError(f"{row.place}: the last answer has no text to match.")
        questions.append(Question(row.place, prompt, answer))
    return questions


def check_prompts(
    questions: Iterable[Question], models: Sequence[Model], tokenizer: Tokenizer
) -> None:
    shortest = min(models, key=lambda model: model.config.context)
    for place, prompt, _ in questions:
        try:
            encode_prompt(shortest, tokenizer, prompt)
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from error
