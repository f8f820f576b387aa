"""From one row to its tokens, with the ones to learn marked."""

import re
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxint4.data.chat import turns
from jaxint4.data.chat.messages import Conversation, Message
from jaxint4.data.chat.template import split_ending
from jaxint4.data.rows import Row
from jaxint4.data.tokenizer import Tokenizer

_NEED_A_TEMPLATE = {"tool_calls", "reasoning_content"}
_TEMPLATED = "The text is in the model's chat format already, so only its answers are learned"


class Example(NamedTuple):
    """Tokens, and whether each is a target. Examples of one `group` share their prompt."""

    tokens: np.ndarray
    mask: np.ndarray
    group: int = 0


class Turn(NamedTuple):
    """One answer and all that comes before it, as text for `Codec.encode`.

    Attributes:
        end: The token to add if the answer does not end with a stop token.
    """

    prompt: str
    answer: str
    end: int | None
    notes: tuple[str, ...] = ()


class Encoder:
    """Encodes rows for one tokenizer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._codec = tokenizer, tokenizer.codec
        self._stops, added = tokenizer.stop_ids, tokenizer.codec.added
        spellings = [re.escape(added[token].content) for token in self._stops if token in added]
        self._stop = re.compile("|".join(spellings) or "(?!)")
        self._eos = self._stops[0] if self._stops else None
        self._has_template = tokenizer.chat_template is not None
        self._start = self._opening = self._header = ""
        if self._has_template:
            self._opening, self._header = turns.edges(tokenizer.template())
            bos = tokenizer.special_tokens.get("bos_token", "")
            self._start = bos if self._opening.startswith(bos) else ""

    def examples(self, row: Row, limit: int) -> tuple[list[Example], tuple[str, ...]]:
        """Returns a row's examples, of which the last may run past the limit, and its notes."""
        try:
            if row.text and not self._is_templated(row.text):
                return list(self._windows(row.text, limit)), row.notes
            found, notes = list[Example](), dict.fromkeys(row.notes)
            for turn in self._turns(row):
                notes |= dict.fromkeys(turn.notes)
                if self._add(turn, found) >= limit:
                    break
            return found, tuple(notes)
        except (ValueError, TypeError) as error:
            raise ValueError(f"{row.place}: {error}") from error

    def verbatim_prompt(self, row: Row) -> str | None:
        """Returns a pair's prompt if it goes to the model as it is, and not through a template."""
        if [message["role"] for message in row.messages] != ["user", "assistant"]:
            return None
        prompt = row.messages[0]["content"]
        is_ready = self._is_templated(prompt) and split_ending(prompt)[0].endswith(self._header)
        return prompt if (row.is_pair and is_ready) or not self._has_template else None

    def without_stops(self, text: str) -> str:
        return self._stop.sub("", text)

    def _add(self, turn: Turn, found: list[Example]) -> int:
        """Extends the last example if the turn continues it. Returns the prompt's length."""
        prompt, answer = self._codec.encode_turn(turn.prompt, turn.answer)
        if not self._has_template:  # a template writes the start token itself
            prompt = self._codec.with_start(prompt)
        if not prompt:
            raise ValueError("the prompt has no tokens.")
        if not (answer and answer[-1] in self._stops):
            if turn.end is None:
                raise ValueError("the model's files name no eos_token, so no answer could end.")
            answer.append(turn.end)
        tokens = np.array(prompt + answer, np.int32)
        mask = np.arange(len(tokens)) >= len(prompt)
        group = found[0].group if found else zlib.crc32(np.array(prompt))
        # A template that rewrites earlier turns makes each answer an example of its own.
        if found and prompt[: len(found[-1].tokens)] == found[-1].tokens.tolist():
            earlier = found.pop().mask
            mask[: len(earlier)] = earlier
        found.append(Example(tokens, mask, group))
        return len(prompt)

    def _turns(self, row: Row) -> Iterator[Turn]:
        if row.text:
            yield from self._templated_turns(self._started(row.text))
        elif (prompt := self.verbatim_prompt(row)) is not None:
            yield self._verbatim_turn(prompt, row.conversation)
        elif row.answers and not self._has_template:
            raise ValueError(
                "the model has no chat template, so a row holds one prompt and one answer, with no "
                "system message. Use an instruct model."
            )
        else:
            for index in row.answers:
                yield self._turn(row.conversation.with_messages(row.messages[: index + 1]))

    def _turn(self, conversation: Conversation) -> Turn:
        *asked, message = conversation.messages
        template = self._tokenizer.template(bool(conversation.tools))
        prompt = template.prompt(conversation.with_messages(asked))
        answer = template.answer(conversation, prompt)
        if not template.shows(text := self._until_stop(answer.text), message):
            raise ValueError("generation would stop at a token in the middle of the answer.")
        end = self._end(message, bool(conversation.tools))
        return Turn(prompt.text, text, end, prompt.notes + answer.notes)

    def _verbatim_turn(self, prompt: str, conversation: Conversation) -> Turn:
        message = conversation.messages[1]
        if conversation.tools or conversation.variables or message.keys() & _NEED_A_TEMPLATE:
            cause = "the prompt is templated" if self._has_template else "the model has no template"
            raise ValueError(f"{cause}, so tools, calls and reasoning have no place in the row.")
        text = self._until_stop(message["content"])
        if self.without_stops(message["content"][len(text) :]).strip():
            raise ValueError("generation would stop at a token in the middle of the answer.")
        return Turn(self._started(prompt), text, self._end(message))

    def _templated_turns(self, text: str) -> Iterator[Turn]:
        for header in re.finditer(rf"{re.escape(self._header)}\n*", text):
            if answer := self._until_stop(text[header.end() :]).partition(self._header)[0]:
                yield Turn(text[: header.end()], answer, self._end({}), (_TEMPLATED,))

    def _windows(self, text: str, limit: int) -> Iterator[Example]:
        ids = self._tokenizer.encode_start(text)
        is_ended = self._eos is None or ids[-1] in self._stops
        tokens = np.array(ids if is_ended else [*ids, self._eos], np.int32)
        for start in range(0, len(tokens) - 1, limit - 1):  # a window's first is no target
            window = tokens[start : start + limit]
            yield Example(window, np.arange(len(window)) > 0, zlib.crc32(window))

    def _is_templated(self, text: str) -> bool:
        """Whether a text opens as the model's conversations do, and has an answer's header."""
        if not (self._header and self._header in text and self._codec.has_special(text)):
            return False
        opening, rest = (x.removeprefix(self._start).strip() for x in (self._opening, text))
        has_marker = self._codec.opens_with_special(text) and not self._stop.match(rest)
        return has_marker or bool(opening and rest.startswith(opening))

    def _started(self, text: str) -> str:
        return text if text.startswith(self._start) else self._start + text

    def _until_stop(self, text: str) -> str:
        return text[: stop.end()] if (stop := self._stop.search(text)) else text

    def _end(self, message: Message, has_tools: bool = False) -> int | None:
        if not self._has_template:
            return self._eos
        template = self._tokenizer.template(has_tools)
        end = self._tokenizer.turn_end(template, "tool_calls" in message)
        return end if end in self._stops else self._eos
