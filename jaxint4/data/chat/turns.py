"""Where a template's answers begin and end, found by running it on small conversations."""

import contextlib
from collections.abc import Collection
from typing import NamedTuple

from jaxint4.data.chat.messages import Conversation, Message
from jaxint4.data.chat.repairs import mark
from jaxint4.data.chat.template import STAND_IN, ChatTemplate
from jaxint4.data.chat.think_tags import split_ending
from jaxint4.data.codec import Codec

_LAST, _NEXT = mark("last"), mark("next")


def turn_end(
    template: ChatTemplate, codec: Codec, stops: Collection[int | None], calls: bool
) -> int | None:
    """Returns the token that ends an answer, or an answer that calls a tool, if one does.

    It is one of `stops` if the template writes one. Otherwise it is the first added token after
    the answer, which for GLM is the one that opens the next turn.
    """

    def after(*messages: Message) -> list[int]:
        text = template.prompt(Conversation((STAND_IN, *messages)), False).text
        ids = codec.encode(text.rpartition(_LAST)[2].partition(_NEXT)[0])
        return [
            token for token in ids if token in codec.added and codec.added[token].content.strip()
        ]

    call = {"type": "function", "function": {"name": "f", "arguments": {"key": _LAST}}}
    answer: Message = {"role": "assistant", "content": _LAST}
    answer |= {"content": "", "tool_calls": [call]} if calls else {}
    try:
        own = after(answer)
    except ValueError:  # a template need not take calls, or a further turn
        return None
    later = list[int]()
    with contextlib.suppress(ValueError):
        later = after(answer, {"role": "tool" if calls else "user", "content": _NEXT})
    if calls:  # a call's closing tags do not end the turn if another call may follow
        found = [token for token in own if token in stops]
        found += own[-1:] if _takes_one_call(template, answer) else later[len(own) :]
    else:  # Phi-3 writes its end of text too, but only after the last turn
        found = [token for token in own if token in stops and token in later] + own + later
    return found[0] if found else None


def _takes_one_call(template: ChatTemplate, answer: Message) -> bool:
    twice = answer | {"tool_calls": answer["tool_calls"] * 2}
    try:
        template.prompt(Conversation((STAND_IN, twice)), False)
    except ValueError:
        return True
    return False


class Markers(NamedTuple):
    """The text that a template writes around messages, by which its output can be recognized.

    Attributes:
        openings: Before a first message, the user's and the system's.
        header: Before each answer.
        next_question: Between an answer and the user's next message.
    """

    openings: tuple[str, ...] = ()
    header: str = ""
    next_question: str = ""


def markers(template: ChatTemplate) -> Markers:
    def render(*messages: Message, is_prompt: bool = True) -> str:
        try:
            return template.render(Conversation(messages), is_prompt)
        except ValueError:
            return ""

    question, answer = STAND_IN["content"], {"role": "assistant", "content": _LAST}
    opening, _, after = split_ending(render(STAND_IN))[0].rpartition(question)
    with_system = render({"role": "system", "content": _LAST}, STAND_IN).rpartition(_LAST)[0]
    # Without what closes the question, since an answer may follow a tool's result instead.
    closing = render(STAND_IN, is_prompt=False).rpartition(question)[2]
    further = render(STAND_IN, answer, STAND_IN).rpartition(_LAST)[2].rpartition(question)[0]
    return Markers((opening, with_system), after.removeprefix(closing) or after, further)
