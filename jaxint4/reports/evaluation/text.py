"""Evaluations, for a terminal."""

from collections.abc import Mapping
from typing import Any

from jaxint4.reports.evaluation.answers import Accuracy, Answer
from jaxint4.reports.evaluation.api import Evaluation
from jaxint4.reports.evaluation.passages import Guess, Passage
from jaxint4.reports.text import printable, table

_SCORES = {
    "tokens": ("tokens", ","),
    "perplexity": ("perplexity", ".3f"),
    "reference_perplexity": ("reference's", ".3f"),
    "kl": ("KL", ".4f"),
    "top1_agreement": ("top-1 agreement", ".1%"),
}
_ACCURACY = {
    "prompts": ("prompts", ","),
    "exact_match": ("exact match", ".1%"),
    "reference_exact_match": ("reference's", ".1%"),
    "contains": ("contains it", ".1%"),
    "reference_contains": ("reference's", ".1%"),
    "same_answer": ("same answer", ".1%"),
}
_MARK = "[*]"
_LONGEST = 160  # characters of a prompt or an answer


def as_text(results: Mapping[str, tuple[Evaluation, Accuracy | None]], examples: int) -> str:
    """Takes each file's results. The examples come first, so that the tables stay in view."""
    parts = []
    for file, (scores, accuracy) in results.items():
        name = printable(file, one_line=True)
        if scores.worst:
            parts.append(f"Worst passages of {name}, with the worst place in each at {_MARK}")
            parts += map(_passage, scores.worst)
        if lost := [x for x in accuracy.answers if x.is_lost] if accuracy else []:
            parts.append(f"Answers in {name} where the reference does better: {len(lost):,}")
            parts += map(_answer, lost[:examples])
    parts.append(_table({file: scores for file, (scores, _) in results.items()}, _SCORES))
    if answered := {file: found for file, (_, found) in results.items() if found}:
        parts.append(_table(answered, _ACCURACY))
    return "\n\n".join(parts)


def _table(results: Mapping[str, Any], columns: Mapping[str, tuple[str, str]]) -> str:
    first = next(iter(results.values()))
    shown = {key: column for key, column in columns.items() if getattr(first, key) is not None}
    rows = [
        [file, *(format(getattr(found, key), style) for key, (_, style) in shown.items())]
        for file, found in results.items()
    ]
    return table([["file", *(heading for heading, _ in shown.values())], *rows])


def _passage(passage: Passage) -> str:
    text, at = passage.text or "", passage.worst_at
    where = f"line {passage.line:,}" if passage.line else f"token {passage.start:,}"
    figures, expected = f"perplexity {passage.perplexity:,.1f}", f"expects {_guess(passage.guess)}"
    if passage.reference_guess:
        figures = f"KL {passage.kl:.3f}, {figures} against {passage.reference_perplexity:,.1f}"
        expected += f", and the reference {_guess(passage.reference_guess)}"
    marked = printable(text[:at] + _MARK + text[at:], one_line=True)
    return f'  {where}: {figures}\n    "{marked}"\n    the model {expected}'


def _guess(guess: Guess) -> str:
    return f"{_quoted(guess.text or '')} ({guess.probability:.0%})"


def _answer(answer: Answer) -> str:
    prompt = answer.prompt if isinstance(answer.prompt, str) else str(answer.prompt[-1]["content"])
    said = {"right": answer.expected, "model": answer.given, "reference": answer.reference or ""}
    lines = [f"    {who:<10} {_quoted(text)}" for who, text in said.items()]
    return "\n".join([f"  {_quoted(prompt)}", *lines])


def _quoted(text: str) -> str:
    return f'"{printable(text[:_LONGEST], one_line=True)}"' + "..." * (len(text) > _LONGEST)
