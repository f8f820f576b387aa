"""Finds what a template drops from a conversation, and changes the input so that it is kept.

The template is run on an outline: the conversation with a unique mark in place of each piece of
text. A mark that is missing from the result is a piece that the model would never see.
"""

import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from jaxint4.data.chat.messages import Conversation, Message

Repair = Callable[[Conversation], Conversation]


def mark(*place: object) -> str:
    return f"jx{'x'.join(map(str, place))}xj"


def outline(conversation: Conversation) -> Conversation:
    """Conversations of the same shape have the same outline, so a result can be reused."""
    tools = (
        tool | {"function": tool["function"] | {"name": mark("tool", number)}}
        for number, tool in enumerate(conversation.tools)
    )
    messages = itertools.starmap(_outline_of, enumerate(conversation.messages))
    variables = dict(conversation.variables)
    if variables.get("documents"):
        variables["documents"] = [{"title": "", "text": mark("document")}]
    return Conversation(tuple(messages), tuple(tools), variables)


def missing(outlined: Conversation, text: str) -> Iterator[tuple[int | None, str]]:
    """Yields what the text lacks: the index of its message if it is in one, and its name."""
    if any(tool["function"]["name"] not in text for tool in outlined.tools):
        yield None, "the tools"
    if outlined.variables.get("documents") and mark("document") not in text:
        yield None, "the documents"
    for index, message in enumerate(outlined.messages):
        for number, call in enumerate(message.get("tool_calls", ())):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            if name not in text or not _shows(text, arguments):
                yield index, f"tool call {number + 1}" if number else "the tool call"
        if message["content"] and not _shows(text, message["content"]):
            yield index, "the text" if "tool_calls" in message else f"the {message['role']}'s text"


def _shows(text: str, value: Any) -> bool:
    """An object that comes out as Python prints it, with single quotes, does not count."""
    if isinstance(value, str):
        return value in text
    if isinstance(value, list):  # GLM's template would make each item a result of its own
        return re.search(rf'\[\s*"{value[0]}"\s*\]', text) is not None
    (inner,) = value.values()
    return inner in text and str(value) not in text


def _outline_of(index: int, message: Message) -> Message:
    def call_of(number: int, call: Message) -> Message:
        arguments = {"key": mark(index, number, "argument")}
        return without_id(call, "id") | {
            "function": {"name": mark(index, number, "name"), "arguments": arguments}
        }

    def without_id(fields: Message, name: str) -> Message:
        return fields | {name: "x" * len(str(fields[name]))} if name in fields else fields

    outlined, content, text = (
        dict(without_id(message, "tool_call_id")),
        message["content"],
        mark(index),
    )
    if isinstance(content, str):
        outlined["content"] = text if content.strip() else ""
    else:
        outlined["content"] = {"key": text} if isinstance(content, dict) else [text]
    if "reasoning_content" in message:
        outlined["reasoning_content"] = mark(index, "reasoning")
    if "tool_calls" in message:
        outlined["tool_calls"] = list(itertools.starmap(call_of, enumerate(message["tool_calls"])))
    return outlined


def _results_as_text(conversation: Conversation) -> Conversation:
    return conversation.with_messages(
        [m | {"content": _as_json(m["content"])} for m in conversation.messages]
    )


def _arguments_as_text(conversation: Conversation) -> Conversation:
    def change(call: Message) -> Message:
        function = call["function"]
        return call | {"function": function | {"arguments": _as_json(function["arguments"])}}

    return conversation.with_messages([_with_calls(m, change) for m in conversation.messages])


def _short_ids(conversation: Conversation) -> Conversation:
    """Mistral's templates need call ids of nine characters. Results with no id go in order."""
    waiting, count, messages = list[str](), itertools.count(), []

    def shortened(given: object) -> str:
        return str(given) if len(str(given)) == 9 else f"{zlib.crc32(str(given).encode()):09x}"

    def change(call: Message) -> Message:
        waiting.append(shortened(call.get("id", next(count))))
        return call | {"id": waiting[-1]}

    for message in conversation.messages:
        if message["role"] == "tool" and waiting:
            given = message.get("tool_call_id", waiting.pop(0))
            message = message | {"tool_call_id": shortened(given)}
        messages.append(_with_calls(message, change))
    return conversation.with_messages(messages)


def _system_in_user(conversation: Conversation) -> Conversation:
    systems = list(itertools.takewhile(lambda m: m["role"] == "system", conversation.messages))
    rest = list(conversation.messages[len(systems) :])
    at = next((at for at, message in enumerate(rest) if message["role"] == "user"), None)
    if not systems or at is None:
        return conversation
    joined = "\n\n".join(filter(None, (m["content"] for m in [*systems, rest[at]])))
    rest[at] = rest[at] | {"content": joined}
    return conversation.with_messages(rest)


def _with_calls(message: Message, change: Callable[[Message], Message]) -> Message:
    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(change, calls))} if calls else message


def _as_json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


# Each repair with its warning, or None if it changes only the notation.
REPAIRS: dict[Repair, str | None] = {
    _results_as_text: None,
    _arguments_as_text: None,
    _short_ids: None,
    _system_in_user: "The chat template has no place for the system message, so it is put at the "
    "start of the first user message",
}


def candidates(conversation: Conversation) -> Iterator[tuple[Repair, ...]]:
    """Yields the sets of repairs worth trying, smallest first."""
    useful = [repair for repair in REPAIRS if repair(conversation) != conversation]
    for size in range(len(useful) + 1):
        yield from itertools.combinations(useful, size)


def repaired(conversation: Conversation, repairs: tuple[Repair, ...]) -> Conversation:
    for repair in repairs:
        conversation = repair(conversation)
    return conversation
