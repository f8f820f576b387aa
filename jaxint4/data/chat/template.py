"""A chat template whose output is checked, so that no part of a message is silently dropped."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxint4.data.chat import repairs, think_tags
from jaxint4.data.chat.messages import Conversation, Message, split_reasoning
from jaxint4.data.chat.repairs import Repair
from jaxint4.data.chat.think_tags import CLOSE, OPEN, split_ending

STAND_IN: Message = {"role": "user", "content": repairs.mark("question")}
_MOST_OUTLINES = 4096
_REASONING_FIELDS = {"reasoning_content", "thinking"}  # as templates read them
_ADVICE = "Use a model whose template does, or put another chat_template.jinja in its folder."


class Rendered(NamedTuple):
    """Text in which the special tokens that messages spell out are quoted; see `Codec.quote`.

    Attributes:
        notes: Warnings about how it was rendered.
    """

    text: str
    notes: tuple[str, ...] = ()
    repairs: tuple[Repair, ...] = ()


class ChatTemplate:
    """One Jinja template.

    Args:
        special_tokens: The variables that every template is given, such as `bos_token`.
        quote: Keeps the special tokens in a string from being read as tokens.
    """

    def __init__(
        self, source: str, special_tokens: Mapping[str, str], quote: Callable[[str], str]
    ) -> None:
        self._source, self._special_tokens, self._quote = source, special_tokens, quote
        self._known_repairs: dict[str, tuple[Repair, ...]] = {}

    def render(self, conversation: Conversation, is_prompt: bool) -> str:
        """Runs the template as transformers does, with no checks."""
        from jaxint4.data.chat import jinja  # which is slow to import

        variables = {"documents": None, **self._special_tokens, **conversation.variables}
        variables |= {
            "documents": self._quoted(variables["documents"]),
            "tools": self._quoted(conversation.tools) or None,
            "messages": list(map(self._message, conversation.messages)),
            "add_generation_prompt": is_prompt,
        }
        return jinja.render(self._source, variables)

    def prompt(self, conversation: Conversation, is_prompt: bool = True) -> Rendered:
        """Returns what the model reads, in training and in generation alike."""
        conversation = self._adapted(conversation)
        needed = self._repairs_for(conversation, is_prompt)
        notes = [note for repair in needed if (note := repairs.REPAIRS[repair])]
        notes += [
            f"The chat template never reads {name!r} from chat_template_kwargs"
            for name in conversation.variables
            if name not in self._words
        ]
        text = self.render(repairs.repaired(conversation, needed), is_prompt)
        return Rendered(text, tuple(notes), needed)

    def answer(self, conversation: Conversation, prompt: Rendered) -> Rendered:
        """Returns what the model should write after the prompt: the conversation's last message."""
        conversation = self._adapted(conversation)
        message = conversation.messages[-1]
        reasoning, content = split_reasoning(message)
        if CLOSE in content and CLOSE in self._source:
            raise ValueError(
                f"the answer has {CLOSE} in its midst, which this model takes for the end of its "
                "reasoning. Put the reasoning first, or remove the tag."
            )
        text, (_, ending) = self._written(conversation, prompt), split_ending(prompt.text)
        is_closed = CLOSE in ending
        is_open = OPEN in ending and not is_closed
        if is_closed and reasoning.strip():
            raise ValueError(
                "the answer has reasoning, but the prompt turns thinking off. Give the row "
                'chat_template_kwargs that turn it on, such as {"enable_thinking": true}.'
            )
        # What the prompt has written already, the answer does not repeat.
        if text.startswith(ending):
            text = text.removeprefix(ending)
        else:
            text = think_tags.without_leading(text, *(x for x in (OPEN, CLOSE) if x in ending))

        if reasoning.strip() and not self.shows(text, message):
            note = "The chat template leaves reasoning out, so it is put in <think> tags"
        elif is_open and CLOSE not in text:
            note = "The prompt opens <think> and the answer has no reasoning, so it is closed empty"
        else:
            return Rendered(text)
        block = "" if is_open else f"{OPEN}\n"
        block += self._quote(reasoning).strip("\n") + f"\n{CLOSE}\n\n"
        return Rendered(block + think_tags.without_leading(text, OPEN, CLOSE), (note,))

    def shows(self, text: str, message: Message, with_reasoning: bool = True) -> bool:
        """Whether the text holds all of an answer, apart from spacing and JSON's escapes."""
        reasoning, content = split_reasoning(self._message(message))
        names = [call["function"]["name"] for call in message.get("tool_calls", ())]
        rest = _without_spaces(text)
        for piece in [*names, content, reasoning if with_reasoning else ""]:
            if (found := _without_spaces(piece)) not in rest:
                found = _without_spaces(json.dumps(piece.strip(), ensure_ascii=False)[1:-1])
                if found not in rest:
                    return False
            before, _, after = rest.rpartition(found) if found else (rest, "", "")
            rest = before + after
        return True

    def _written(self, conversation: Conversation, prompt: Rendered) -> str:
        """The last message as the template writes it, from the prompt's `split_ending` on.

        Some templates change earlier messages once an answer follows them, as Mistral's drops the
        system message. The answer is then taken from a conversation of one question.
        """
        message = conversation.messages[-1]
        alone = conversation.with_messages([STAND_IN, message])
        needed = self._repairs_for(alone, False, first=len(conversation.messages) - 1)
        whole = repairs.repaired(conversation, prompt.repairs + needed)
        for given in (whole, repairs.repaired(alone, needed)):
            asked = prompt.text
            if given is not whole:
                asked = self.render(given.with_messages([STAND_IN]), True)
            stem, text = split_ending(asked)[0], self.render(given, False)
            if text.startswith(stem) and self.shows(text[len(stem) :], message, False):
                return text[len(stem) :]
        if text.startswith(stem):
            raise ValueError("the chat template leaves out a part of the answer's text.")
        raise ValueError(
            "the chat template does not write an answer after its own generation prompt, so "
            "training would not match generation."
        )

    def _repairs_for(
        self, conversation: Conversation, is_prompt: bool, first: int = 1
    ) -> tuple[Repair, ...]:
        """Returns the fewest repairs with which the template shows everything, or raises.

        Args:
            first: The number of the first message, for the error.
        """
        outlined = repairs.outline(conversation)
        if (key := repr((outlined, is_prompt))) not in self._known_repairs:
            if len(self._known_repairs) >= _MOST_OUTLINES:
                self._known_repairs.clear()
            errors = []
            for tried in repairs.candidates(outlined):
                try:
                    self._check(outlined, tried, is_prompt, first)
                except ValueError as error:
                    errors.append(error)
                else:
                    self._known_repairs[key] = tried
                    return tried
            raise errors[-1]  # the error that remains with every repair
        return self._known_repairs.get(key) or ()

    def _check(
        self, outlined: Conversation, tried: tuple[Repair, ...], is_prompt: bool, first: int
    ) -> None:
        text = self.render(repairs.repaired(outlined, tried), is_prompt)
        for index, what in repairs.missing(outlined, text):
            if index is None:
                raise ValueError(f"the chat template does not show {what}. {_ADVICE}")
            # gpt-oss takes the text beside a call as reasoning, which later turns do not see.
            if what == "the text" and index + 1 < len(outlined.messages):
                then = repairs.repaired(
                    outlined.with_messages(outlined.messages[: index + 1]), tried
                )
                if repairs.mark(index) in self.render(then, False):
                    continue
            raise ValueError(
                f"the chat template does not show {what} in message {first + index}. {_ADVICE}"
            )

    @functools.cached_property
    def _words(self) -> set[str]:
        return set(re.findall(r"\w+", self._source))

    def _adapted(self, conversation: Conversation) -> Conversation:
        """Renames a role that the template does not know, and moves reasoning to its field."""
        has_field = not self._words.isdisjoint(_REASONING_FIELDS)

        def translated(message: Message) -> Message:
            if message["role"] == "developer" and "developer" not in self._words:
                return message | {"role": "system"}
            reasoning, content = split_reasoning(message)
            if has_field and content != message["content"]:
                field = {"reasoning_content": reasoning} if reasoning else {}
                return message | field | {"content": content}
            return message

        return conversation.with_messages(list(map(translated, conversation.messages)))

    def _message(self, message: Message) -> Message:
        quoted = self._quoted(message)
        if split_reasoning(message)[1] != message["content"]:
            # These tags may be special tokens, but in an answer the template has to read them.
            parts = re.split(f"({OPEN}|{CLOSE})", message["content"])
            quoted["content"] = "".join(x if i % 2 else self._quote(x) for i, x in enumerate(parts))
        if "reasoning_content" in quoted:
            quoted["thinking"] = quoted["reasoning_content"]  # gpt-oss's name for it
        return quoted

    def _quoted(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._quote(value)
        if isinstance(value, list | tuple):
            return list(map(self._quoted, value))
        if isinstance(value, Mapping):
            return {self._quoted(key): self._quoted(item) for key, item in value.items()}
        return value


def _without_spaces(text: str) -> str:
    return "".join(text.split())
