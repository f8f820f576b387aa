"""Text to tokens and back, with the model's chat template."""

import functools
import json
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import tokenizers

from jaxint4.models.files import Files

Messages = Sequence[Mapping[str, Any]]
MOST_TOKENS = 10_000_000


class Tokenizer:
    """A Hugging Face `tokenizer.json`, with the settings from the files beside it."""

    def __init__(self, files: Files) -> None:
        text = files.text("tokenizer.json")
        if text is None:
            raise FileNotFoundError("There is no tokenizer.json beside the model.")
        try:
            loaded = tokenizers.Tokenizer.from_str(text)
            loaded.padding = loaded.truncation = None
            _check_ids(text)
            self._codec = loaded.compile()
        except ValueError as error:
            raise ValueError(f"tokenizer.json cannot be read: {error}") from error

        settings = files.json("special_tokens_map.json") | files.json("tokenizer_config.json")
        self.special_tokens: dict[str, str] = {
            name: _spelling(name, token)
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self.chat_template = files.text("chat_template.jinja") or _default_template(settings)

    @property
    def eos_id(self) -> int | None:
        token = self.special_tokens.get("eos_token")
        return None if token is None else self._codec.token_to_id(token)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Returns the ids of the text, after the model's start token if it takes one."""
        _check_text(text)
        return list(self._codec.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        return self._codec.decode([int(token) for token in ids], skip_special_tokens)

    def decode_stream(self, ids: Iterable[int], context: Sequence[int] = ()) -> Iterator[str]:
        """Yields the text that `ids` add to `context`, never splitting a character."""
        # The context decides whether the first word keeps its space.
        seen, held = list(context), 0
        stream = self._codec.decode_stream(seen, skip_special_tokens=True)
        for token in ids:
            seen.append(token)
            held += 1
            if text := stream.step(token):
                held = 0
                yield text
        if held and (rest := self.decode(seen[-held:])):
            yield rest

    def encode_chat(self, messages: Messages, *, add_generation_prompt: bool = True) -> list[int]:
        """Returns the ids of a conversation, laid out by the chat template.

        A special token spelled out in a message stays text, so a message cannot end its own turn.
        """
        if self.chat_template is None:
            raise ValueError("This model has no chat template, so it takes text, not messages.")
        if not all(isinstance(m, Mapping) and {"role", "content"} <= m.keys() for m in messages):
            raise TypeError('Each message must be like {"role": "user", "content": "Hello"}.')
        from jaxint4.data.template import render  # Jinja is slow to import

        mark, quoted = uuid.uuid4().hex, list[str]()

        def quote(match: re.Match[str]) -> str:
            quoted.append(match[0])
            return f"{mark}{len(quoted) - 1}{mark}"

        def protect(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {key: protect(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return [protect(item) for item in value]
            return self._special.sub(quote, value) if isinstance(value, str) else value

        text = render(
            self.chat_template,
            **self.special_tokens,
            messages=protect(list(messages)),
            add_generation_prompt=add_generation_prompt,
        )
        _check_text(text)
        if not quoted:  # the template writes the start token itself
            return self.encode(text, add_special_tokens=False)
        ids: list[int] = []
        for index, piece in enumerate(self._special.split(text)):
            plain = re.sub(f"{mark}([0-9]+){mark}", lambda match: quoted[int(match[1])], piece)
            encoded = self._codec.encode(
                plain, add_special_tokens=False, encode_special_tokens=index % 2 == 0
            )
            ids += encoded.ids
        return ids

    @functools.cached_property
    def _special(self) -> re.Pattern[str]:
        """Matches the spelling of a special token, longest first."""
        spellings = [token.content for token in self._codec.added_tokens.values() if token.special]
        return re.compile(
            f"({'|'.join(map(re.escape, sorted(spellings, key=len)[::-1])) or '(?!)'})"
        )


def _check_ids(text: str) -> None:
    """The library fills a table as long as the largest id, which could take all the memory."""
    if not re.search(rf":\s*[0-9]{{{len(str(MOST_TOKENS))}}}", text):  # far faster than parsing
        return
    described = json.loads(text)
    vocab = described["model"]["vocab"]  # a list has no ids of its own
    ids = [token["id"] for token in described.get("added_tokens") or ()]
    ids += vocab.values() if isinstance(vocab, dict) else []
    if (largest := max(ids, default=0)) >= MOST_TOKENS:
        raise ValueError(f"it has the id {largest:,}, and the limit is {MOST_TOKENS:,} tokens.")


def _spelling(name: str, token: str | dict[str, Any]) -> str:
    text = token.get("content") if isinstance(token, dict) else token
    if not isinstance(text, str) or re.search("[\ud800-\udfff]", text):
        raise ValueError(f"tokenizer_config.json needs the content of {name} to be text.")
    return text


def _default_template(settings: dict[str, Any]) -> str | None:
    match settings.get("chat_template"):
        case (str() | None) as template:
            return template
        case list(entries) if all(
            isinstance(entry, dict) and isinstance(entry.get("template"), str) for entry in entries
        ):
            return next((e["template"] for e in entries if e.get("name") == "default"), None)
    raise ValueError(
        "tokenizer_config.json needs chat_template to be text, or a list of named templates."
    )


def _check_text(text: str) -> None:
    if not isinstance(text, str):
        raise TypeError(f"The tokenizer takes one string, not a {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"The text is not valid UTF-8 at character {error.start}.") from error
