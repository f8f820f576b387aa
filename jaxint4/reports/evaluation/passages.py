"""The passages of a text on which a model does worst."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from jaxint4.data.tokenizer import Tokenizer
from jaxint4.reports.evaluation.scores import Guesses

LENGTH = 24  # tokens


@dataclasses.dataclass(frozen=True)
class Guess:
    """A model's likeliest token. Its text is None if the model has no tokenizer."""

    token: int
    text: str | None
    probability: float


@dataclasses.dataclass(frozen=True)
class Passage:
    """A run of tokens, with its mean scores and the token on which the model does worst.

    Attributes:
        start: The index of its first token, among all that were given or read.
        line: Where it starts, in a file of plain text.
        text: None if the model has no tokenizer.
        worst_at: The index in `text` of the worst token.
        guess: What the model predicts there.
    """

    start: int
    tokens: int
    line: int | None
    text: str | None
    worst_at: int | None
    perplexity: float
    guess: Guess
    kl: float | None = None
    reference_perplexity: float | None = None
    reference_guess: Guess | None = None

    @property
    def badness(self) -> float:
        """Total KL, or else total loss. A mean would overrate a very short passage."""
        return self.tokens * (float(np.log(self.perplexity)) if self.kl is None else self.kl)


def worst_passages(
    window: np.ndarray,
    found: Sequence[Guesses],
    count: int,
    tokenizer: Tokenizer | None,
    offset: int,
    line: int | None,
    added: int,
) -> list[Passage]:
    """Returns a window's worst passages, which do not overlap.

    Args:
        found: The model's guesses at all tokens but the first, then any reference's.
        offset: The index of the window's first token in the whole text, and `line` is its line.
        added: How many start tokens come before that one.
    """
    ours, *others = found
    badness = ours.kl if others else ours.loss
    length = min(LENGTH, len(badness))
    sums = np.convolve(badness.astype(np.float64), np.ones(length), "valid")
    if len(sums) > 1:
        sums[0] = 0  # a guess from a window's first token alone says little about the text

    def decode(tokens: Iterable[int]) -> str | None:
        return tokenizer.decode(tokens, skip_special_tokens=False) if tokenizer else None

    def guess(one: Guesses, at: int) -> Guess:
        token = int(one.choice[at])
        return Guess(token, decode([token]), float(one.confidence[at]))

    passages = list[Passage]()
    while len(passages) < count and sums[first := int(sums.argmax())] > 0:
        sums[max(0, first + 1 - length) : first + length] = 0
        span, tokens = slice(first, first + length), window[1 + first :][:length]
        peak = int(badness[span].argmax())
        perplexity, *theirs = (float(np.exp(np.mean(x.loss[span], dtype=float))) for x in found)
        before = decode(tokens[:peak])
        passage = Passage(
            start=offset + first + 1 - added,
            tokens=length,
            line=line and line + (decode(window[added : first + 1]) or "").count("\n"),
            text=decode(tokens),
            worst_at=None if before is None else len(before.rstrip("\ufffd")),
            perplexity=perplexity,
            guess=guess(ours, first + peak),
        )
        if others:
            passage = dataclasses.replace(
                passage,
                kl=float(ours.kl[span].mean()),
                reference_perplexity=theirs[0],
                reference_guess=guess(others[0], first + peak),
            )
        passages.append(passage)
    return passages
