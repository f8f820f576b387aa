"""Reading the files of prompts and answers that `evaluate` takes."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from jaxint4.data.readers import ROW_SUFFIXES, iter_rows
from jaxint4.data.rows import Row, columns_of
from jaxint4.data.tokenizer import Tokenizer
from jaxint4.data.windows import Reread, Text
from jaxint4.generation.generate import Prompt, encode_prompt
from jaxint4.models.decoder import Model


class Question(NamedTuple):
    place: str
    prompt: Prompt
    answer: str


def holds_rows(path: Path, has_columns: bool) -> bool:
    """By its name; or by its header, for a table that a spreadsheet saved as text."""
    if path.suffix.lower() != ".txt" or not path.is_file():
        return path.suffix.lower() in ROW_SUFFIXES
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        cells = file.readline(4096).split("\t")
    return len(cells) > 1 and (has_columns or columns_of(cells, ()) is not None)


def read_table(
    path: Path, columns: tuple[str | None, str | None], most: int | None, tokenizer: Tokenizer
) -> tuple[Text, list[Question]]:
    """Returns the rows' words as one text, whatever the file's syntax, and their questions."""

    def rows() -> Iterator[Row]:
        try:
            yield from itertools.islice(iter_rows(path, *columns), most)
        except ValueError as error:
            raise ValueError(f"{error} Or score the file as it stands, with --as-text.") from error

    size, questions = 0, []
    for row in rows():
        size += len(_words(row))
        questions += [_question(row, tokenizer)] if row.messages else []
    return Text(Reread(lambda: map(_words, rows())), size), questions


def _words(row: Row) -> str:
    return (row.text or "\n".join(message["content"] for message in row.messages)) + "\n\n"


def _question(row: Row, tokenizer: Tokenizer) -> Question:
    """A conversation's last answer, and all that leads to it."""
    last = max(at for at, message in enumerate(row.messages) if message["role"] == "assistant")
    asked, answer = list(row.messages[:last]), row.messages[last]["content"]
    if not answer.strip():
        raise ValueError(f"{row.place}: the last answer has no text to match.")
    has_template = tokenizer.chat_template is not None
    return Question(
        row.place, asked if has_template else "\n".join(m["content"] for m in asked), answer
    )


def check_prompts(questions: Iterable[Question], models: list[Model], tokenizer: Tokenizer) -> None:
    for (place, prompt, _), model in itertools.product(questions, models):
        try:
            encode_prompt(model, tokenizer, prompt)
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from error
