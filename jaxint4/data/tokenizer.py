"""Text and conversations to tokens, and back."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jaxint4.data import vocabulary
from jaxint4.data.chat import turns
from jaxint4.data.chat.messages import Conversation, Messages, Tools, conversation, parse_messages
from jaxint4.data.chat.template import ChatTemplate
from jaxint4.data.codec import Codec
from jaxint4.models.files import Files


class Tokenizer:
    """A Hugging Face `tokenizer.json`, with the settings from the files beside it.

    Attributes:
        chat_template: The Jinja source of the default template, if there is one.
        special_tokens: By names such as `eos_token`, how each is spelled.
    """

    def __init__(self, files: Files) -> None:
        self.codec = Codec(files)
        self.special_tokens = vocabulary.special_tokens(files)
        self._sources = vocabulary.chat_templates(files)
        self.chat_template = self._sources.get("default")
        self._listed_stops = listed_stop_ids(files)
        self._templates: dict[str, ChatTemplate] = {}
        self._turn_ends: dict[tuple[ChatTemplate, bool], int | None] = {}

    @property
    def eos_id(self) -> int | None:
        token = self.special_tokens.get("eos_token")
        return None if token is None else self.codec.token_id(token)

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end an answer: those that the files name, and the chat template's."""
        ends = [
            self.turn_end(self.template(calls), calls)
            for calls in (False, True)
            if self.chat_template is not None
        ]
        return list(dict.fromkeys(self._declared_stops() + [x for x in ends if x is not None]))

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Returns the ids of the text, after the model's start token if it takes one."""
        return self.codec.encode(text, add_special_tokens)

    def encode_start(self, text: str) -> list[int]:
        """Returns the ids of a text that will be continued: one start token, and no end token."""
        return self.codec.with_start(self.codec.encode(text))

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        return self.codec.decode([int(token) for token in ids], skip_special_tokens)

    def decode_stream(self, ids: Iterable[int], context: Sequence[int] = ()) -> Iterator[str]:
        """Yields the text that `ids` add to `context`, never splitting a character."""
        # The context decides whether the first word keeps its space.
        step, held = self.codec.stream(list(context)), list[int]()
        for token in ids:
            held.append(token)
            if text := step(token):
                held.clear()
                yield text
        if rest := self.decode(held):
            yield rest

    def encode_chat(
        self,
        messages: Messages,
        *,
        add_generation_prompt: bool = True,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """Returns the ids of a conversation, laid out by the chat template.

        A special token spelled out in a message stays text, so a message cannot end its own turn.

        Args:
            tools: JSON schemas of functions, in OpenAI's format.
            chat_template_kwargs: Variables for the template, such as `{"enable_thinking": False}`.

        Raises:
            ValueError: The template would leave out a message, a call or the tools.
        """
        given = conversation(parse_messages(messages), tools, chat_template_kwargs)
        return self.encode_conversation(given, add_generation_prompt)

    def encode_conversation(self, given: Conversation, is_prompt: bool = True) -> list[int]:
        rendered = self.template(bool(given.tools)).prompt(given, is_prompt)
        for note in rendered.notes:
            warnings.warn(f"{note}.", stacklevel=3)
        return self.codec.encode(rendered.text)  # the template writes the start token itself

    def template(self, has_tools: bool = False) -> ChatTemplate:
        """A model may have a second template, for conversations with tools."""
        if (source := (has_tools and self._sources.get("tool_use")) or self.chat_template) is None:
            raise ValueError("This model has no chat template, so it takes text, not messages.")
        if source not in self._templates:
            self._templates[source] = ChatTemplate(source, self.special_tokens, self.codec.quote)
        return self._templates[source]

    def turn_end(self, template: ChatTemplate, calls: bool) -> int | None:
        """The token with which the template ends an answer, or one that calls a tool."""
        if (template, calls) not in self._turn_ends:
            stops = [*self._declared_stops(), self.turn_end(template, False) if calls else None]
            self._turn_ends[template, calls] = turns.turn_end(template, self.codec, stops, calls)
        return self._turn_ends[template, calls]

    def _declared_stops(self) -> list[int]:
        return [token for token in (self.eos_id, *self._listed_stops) if token is not None]


def listed_stop_ids(files: Files) -> list[int]:
    """The `eos_token_id` of generation_config.json, or else of config.json."""
    for name in ("generation_config.json", "config.json"):
        if (ids := files.json(name).get("eos_token_id")) is not None:
            ids = ids if isinstance(ids, list) else [ids]
            if not all(type(token) is int and token >= 0 for token in ids):
                raise ValueError(f"{name} needs eos_token_id to be token ids, got {ids!r}.")
            return ids
    return []


def with_stop_ids(files: Files) -> Files:
    """Adds the end of a turn to generation_config.json, where other tools look for it."""
    if "tokenizer.json" not in files.names:
        return files
    listed, tokenizer = listed_stop_ids(files), Tokenizer(files)
    if tokenizer.chat_template is None or set(tokenizer.stop_ids) <= set(listed):
        return files
    ids = list(dict.fromkeys(listed + tokenizer.stop_ids))
    name = "generation_config.json"
    return files.with_json(name, files.json(name) | {"eos_token_id": ids})
