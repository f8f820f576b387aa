"""From one row to its tokens, with the ones to learn marked."""

import re
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxint4.data.chat import turns
from jaxint4.data.chat.messages import Conversation, Message
from jaxint4.data.rows import Row, at_place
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
        markers = turns.markers(tokenizer.template()) if self._has_template else turns.Markers()
        bos, self._header = tokenizer.special_tokens.get("bos_token", ""), markers.header
        self._start = bos if any(x.startswith(bos) for x in markers.openings) else ""
        self._openings = tuple(filter(None, map(self._bare, markers.openings)))
        words = map(re.escape, markers.next_question.split())
        self._next_question = re.compile(r"\s*".join(words) or "(?!)")

    def examples(self, row: Row, limit: int) -> tuple[list[Example], tuple[str, ...]]:
        """Returns a row's examples, of which the last may run past the limit, and its notes."""
        with at_place(row.place):
            if row.text and not self._is_templated(row.text):
                return list(self._windows(row.text, limit)), row.notes
            found, notes = list[Example](), dict.fromkeys(row.notes)
            for turn in self._turns(row):
                notes |= dict.fromkeys(turn.notes)
                if self._add(turn, found) >= limit:
                    break
            return found, tuple(notes)

    def verbatim_prompt(self, row: Row) -> str | None:
        """Returns the row's prompt if it bypasses the chat template, and otherwise None."""
        if [message["role"] for message in row.messages] != ["user", "assistant"]:
            return None
        prompt, completion = (message["content"] for message in row.messages)
        if not self._has_template:
            return prompt
        if not (row.is_pair and self._opens_as_chat(prompt)):
            return None
        _, header, begun = prompt.rpartition(self._header)
        if header and not self._stop.search(begun):
            return prompt
        if self._stop.search(prompt) or self._header in completion:
            raise ValueError(
                "the prompt is in the model's chat format, but no answer is open at its end. End "
                f"it with {self._header!r}, or give the plain question."
            )
        return None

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
        end = 0
        for header in re.finditer(rf"{re.escape(self._header)}\n*", text):
            if header.start() < end:  # gpt-oss repeats the header between reasoning and answer
                continue
            answer = self._until_stop(text[header.end() :])
            # gpt-oss ends an earlier answer with a token that does not stop generation.
            if question := self._next_question.search(answer):
                answer = answer[: question.start()]
            if self.without_stops(answer).strip():
                end = header.end() + len(answer)
                yield Turn(text[: header.end()], answer, self._end({}), (_TEMPLATED,))
        if not end:
            raise ValueError("the text is in the model's chat format, but holds no answer.")

    def _windows(self, text: str, limit: int) -> Iterator[Example]:
        ids = self._tokenizer.encode_start(text)
        is_ended = self._eos is None or ids[-1] in self._stops
        tokens = np.array(ids if is_ended else [*ids, self._eos], np.int32)
        for start in range(0, len(tokens) - 1, limit - 1):  # overlap: a first token is no target
            window = tokens[start : start + limit]
            yield Example(window, np.arange(len(window)) > 0, zlib.crc32(window))

    def _is_templated(self, text: str) -> bool:
        return self._header in text and self._opens_as_chat(text)

    def _opens_as_chat(self, text: str) -> bool:
        rest = self._bare(text)
        has_marker = self._codec.opens_with_special(text.lstrip()) and not self._stop.match(rest)
        return bool(self._header) and (has_marker or rest.startswith(self._openings))

    def _bare(self, text: str) -> str:
        return text.lstrip().removeprefix(self._start).strip()

    def _started(self, text: str) -> str:
        text = text.lstrip("\n") if self._has_template else text
        return text if text.startswith(self._start) else self._start + text

    def _until_stop(self, text: str) -> str:
        return text[: stop.end()] if (stop := self._stop.search(text)) else text

    def _end(self, message: Message, has_tools: bool = False) -> int | None:
        if not self._has_template:
            return self._eos
        template = self._tokenizer.template(has_tools)
        end = self._tokenizer.turn_end(template, "tool_calls" in message)
        return end if end in self._stops else self._eos
