"""The `tokenizers` library, set up from a model's files as transformers sets it up.

Version 0.23 is the one that transformers needs. Version 1 has another interface, and encodes many
times as fast. This module hides the difference.
"""

import functools
import re
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import tokenizers

from jaxint4.data import vocabulary
from jaxint4.models.files import Files

_IS_COMPILED = hasattr(tokenizers.Tokenizer, "compile")
_MARK = uuid.uuid4().hex  # random, so that no text contains it
_QUOTED = re.compile(f"{_MARK}([0-9]+){_MARK}")


class Codec:
    """Text to ids and back.

    Attributes:
        added: By id, the tokens that are matched whole in text.
        start: The ids that the tokenizer puts before any text.
    """

    def __init__(self, files: Files) -> None:
        self._files, self._main = files, _Backend(vocabulary.load(files))
        library = self._main.tokenizer
        self.added = library.added_tokens if _IS_COMPILED else library.get_added_tokens_decoder()
        self._special = {token.content: at for at, token in self.added.items() if token.special}
        longest_first = sorted(self._special, key=len, reverse=True)
        self._spelling = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._last_head: tuple[str, list[int]] = "", []
        marked, bare = self._main.encode("a", True), self._main.encode("a", False)
        self.start = marked[: marked.index(bare[0])] if bare else marked[:1]

    def token_id(self, token: str) -> int | None:
        return self._main.tokenizer.token_to_id(token)

    def with_start(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self.start)] == self.start else self.start + ids

    def quote(self, text: str) -> str:
        """Escapes any special tokens in a text, so that `encode` treats them as plain text."""
        return self._spelling.sub(lambda x: f"{_MARK}{self._special[x[0]]}{_MARK}", text)

    def opens_with_special(self, text: str) -> bool:
        return self._spelling.match(text) is not None

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        if not isinstance(text, str):
            raise TypeError(f"The tokenizer takes one string, not a {type(text).__name__}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"The text is not valid UTF-8 at character {error.start}.") from error
        if _MARK not in text:
            return self._main.encode(text, add_special_tokens)
        backend, real_ids = self._with_aliases
        text = self._spelling.sub(lambda x: _alias(self._special[x[0]]), text)
        text = _QUOTED.sub(lambda x: self.added[int(x[1])].content, text)
        return [real_ids.get(token, token) for token in backend.encode(text, add_special_tokens)]

    def encode_turn(self, prompt: str, answer: str) -> tuple[list[int], list[int]]:
        """Returns the prompt's ids, as it is encoded alone, and the answer's ids after it."""
        # Each side of a special token is encoded separately, so earlier turns' ids can be reused.
        known, ids = self._last_head
        if (
            not prompt.startswith(known)
            or self._last_border(prompt, len(known), len(known) + 1) is None
        ):
            known, ids = "", []
        cut = self._last_border(prompt, len(known), len(prompt)) or 0
        self._last_head = _, head = prompt[:cut], ids + self.encode(prompt[len(known) : cut])
        tail = self.encode(prompt[cut:])
        whole = self.encode(prompt[cut:] + answer)
        if whole[: len(tail)] == tail:
            return head + tail, whole[len(tail) :]
        # One token spans the border. Alone, the answer may gain a space, so a stand-in precedes it.
        wanted = self.decode(whole, False)
        for stand_in in ("", "\n", "\x01", "0"):
            rest = self.encode(stand_in + answer)[len(self.encode(stand_in)) :]
            if self.decode(tail + rest, False) == wanted:
                return head + tail, rest
        raise ValueError("the tokenizer cannot split the answer from its prompt.")

    def _last_border(self, text: str, start: int, end: int) -> int | None:
        """The start of the last special token in this range that is a safe place to split."""
        border = None
        for found in self._spelling.finditer(text, start):
            if found.start() >= end:
                break
            token = self.added[self._special[found[0]]]
            if not (token.lstrip or token.normalized or token.single_word):
                border = found.start()
        return border

    def decode(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        return self._main.tokenizer.decode(ids, skip_special_tokens)

    def stream(self, context: Sequence[int]) -> Callable[[int], str | None]:
        """Returns a function that takes one id at a time, and gives text in whole characters."""
        if _IS_COMPILED:
            return self._main.tokenizer.decode_stream(context, skip_special_tokens=True).step
        decoders: Any = tokenizers.decoders
        stream = decoders.DecodeStream(context, skip_special_tokens=True)
        return functools.partial(stream.step, self._main.tokenizer)

    @functools.cached_property
    def _with_aliases(self) -> tuple["_Backend", dict[int, int]]:
        """A copy that reads special tokens as text and knows each by an alias, with their ids.

        Cutting the text at special tokens instead would change the spaces around them.
        """
        described = vocabulary.load(self._files)
        aliases = {
            at: tokenizers.AddedToken(
                _alias(at), lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
            )
            for at, token in self.added.items()
            if token.special
        }
        described.add_tokens(list(aliases.values()))
        backend = _Backend(described, special_is_text=True)
        return backend, {backend.tokenizer.token_to_id(_alias(at)): at for at in aliases}


class _Backend:
    def __init__(self, described: Any, special_is_text: bool = False) -> None:
        self._special_is_text = special_is_text
        if _IS_COMPILED:
            described.padding = described.truncation = None
            with vocabulary.explained():
                self.tokenizer = described.compile()
        else:
            described.no_padding()
            described.no_truncation()
            described.encode_special_tokens = special_is_text
            self.tokenizer = described

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if not _IS_COMPILED:
            return self.tokenizer.encode(text, add_special_tokens=add_special_tokens).ids
        return self.tokenizer.encode(
            text, add_special_tokens=add_special_tokens, encode_special_tokens=self._special_is_text
        ).ids


def _alias(token: int) -> str:
    return f"<{_MARK[::-1]}:{token}>"
