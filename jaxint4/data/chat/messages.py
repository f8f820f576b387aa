"""Converts conversations from OpenAI's, ShareGPT's and TRL's formats to the one for templates.

In that format a message has a `role` and a `content`, and may have `reasoning_content` and
`tool_calls`, whose arguments are objects. Its other fields reach the template as they are.
"""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from jaxint4.core.paths import list_names
from jaxint4.data.chat import think_tags
from jaxint4.data.columns import MEDIA, plain

Message = dict[str, Any]
Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]] | str

ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING = ("reasoning_content", "thinking", "reasoning")
_ALIASES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("function", "observation", "ipython"), "tool"),
    **dict.fromkeys(("function_response", "tool_response"), "tool"),
}
_CALLING_ROLES = ("function_call", "tool_call")  # whose content is the call, as JSON
_TEXT_PARTS, _REASONING_PARTS = ("text", "input_text", "output_text"), ("thinking", "reasoning")
# The fields with which other trainers mark an answer, and the value that means "learn it".
_LEARNS = dict.fromkeys(
    ("weight", "loss_weight", "loss_mask", "loss", "train", "training", "label"), True
) | {"masked": False}
_FLAGS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
_RESERVED = ("messages", "tools", "add_generation_prompt")


@dataclasses.dataclass(frozen=True)
class Conversation:
    """All that a chat template is given.

    Attributes:
        variables: The `chat_template_kwargs`.
    """

    messages: tuple[Message, ...] = ()
    tools: tuple[Message, ...] = ()
    variables: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def with_messages(self, messages: Sequence[Message]) -> "Conversation":
        return Conversation(tuple(messages), self.tools, self.variables)


def conversation(
    messages: Sequence[Message], tools: Tools | None, variables: Mapping[str, Any] | None
) -> Conversation:
    """Takes messages from `parse_messages`, and tools and variables as users give them."""
    variables = {} if variables is None else variables
    if not (isinstance(variables, Mapping) and all(isinstance(name, str) for name in variables)):
        raise TypeError('chat_template_kwargs must be like {"enable_thinking": false}.')
    if taken := [name for name in _RESERVED if name in variables]:
        raise ValueError(f"chat_template_kwargs cannot set {taken[0]!r}.")
    listed = from_json(tools, "tools") if is_given(tools) else []
    return Conversation(tuple(messages), tuple(map(_tool, _several(listed))), variables)


def parse_messages(value: Any, name: str = "messages") -> list[Message]:
    if not (isinstance(value, list | tuple) and value and all(map(_is_message, value))):
        raise TypeError(f'{name!r} must be a list like [{{"role": "user", "content": "Hi"}}].')
    messages: list[Message] = []
    for given in value:
        fields = {key: x for key, x in by_plain_name(given).items() if not _is_null(x)}
        role = str(fields.pop("role") if "role" in fields else fields.pop("from", None))
        # A template may know further roles, so their spelling is kept.
        role = plain(role) if plain(role) in (*ROLES, *_ALIASES, *_CALLING_ROLES) else role
        message = _message(role, fields)
        if role in _CALLING_ROLES and messages and messages[-1]["role"] == "assistant":
            calls = [*messages[-1].get("tool_calls", ()), *message["tool_calls"]]
            messages[-1] = message | messages[-1] | {"tool_calls": calls}  # they are one turn
        elif role != "system" or _has_content(given):
            messages.append(message)
    return messages or [{"role": "system", "content": ""}]


def with_reasoning(message: Message, reasoning: Any) -> Message:
    text = as_text(reasoning, "reasoning")
    earlier, content = split_reasoning(message)
    if earlier.strip() not in ("", text.strip()):
        raise ValueError("an answer has two different reasonings. Keep one of them.")
    return message | {"reasoning_content": text, "content": content}


def split_reasoning(message: Message) -> tuple[str, str]:
    """Returns an answer's reasoning, from its field or from between think tags, and the rest."""
    if "reasoning_content" in message or message["role"] != "assistant":
        return message.get("reasoning_content", ""), message["content"]
    reasoning, content = think_tags.split(message["content"])
    return reasoning or "", content


def says_something(message: Message) -> bool:
    return bool(message["content"].strip() or message.get("tool_calls"))


def is_learned(message: Message) -> bool:
    if message["role"] != "assistant":
        return False
    marks = {name: message[name] for name in _LEARNS if is_given(message.get(name))}
    if odd := [name for name, value in marks.items() if plain(value) not in _FLAGS]:
        raise ValueError(f"a message's {odd[0]!r} must be 0 or 1, not {marks[odd[0]]!r}.")
    return all(_FLAGS[plain(value)] == _LEARNS[name] for name, value in marks.items())


def by_plain_name(record: Mapping[Any, Any]) -> dict[str, Any]:
    fields = {plain(name): value for name, value in record.items()}
    if len(fields) < len(record):
        raise ValueError(
            f"some of these names differ only in case: {list_names(map(str, record))}."
        )
    return fields


def from_json(value: Any, name: str) -> Any:
    """A table's cell, and a call in OpenAI's format, hold lists and objects as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name!r} is text, but not JSON: {error}.") from None


def as_text(value: Any, name: str) -> str:
    if not is_given(value):
        raise ValueError(f"{name!r} is empty.")
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(f"{name!r} must be text, not {type(value).__name__}.")
    return str(value)


def is_given(value: Any) -> bool:
    if isinstance(value, str):
        return bool(value) and not value.isspace()
    return not _is_null(value) and not (isinstance(value, list | tuple | dict) and not value)


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and value != value)  # pandas writes NaN


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and any(plain(key) in ("role", "from") for key in value)


def _has_content(given: Mapping[str, Any]) -> bool:
    return any(plain(key) in ("content", "value") and not _is_null(x) for key, x in given.items())


def _message(role: str, fields: dict[str, Any]) -> Message:
    names = [name for name in ("content", "value", "text", "refusal") if name in fields]
    content = next((fields[name] for name in names if is_given(fields[name])), None)
    content = fields[names[0]] if names and content is None else content
    calls = [fields.pop(name) for name in ("tool_calls", "function_call") if name in fields]
    thoughts = [fields.pop(name) for name in REASONING if name in fields]
    if odd := [name for name in MEDIA if is_given(fields.get(name))]:
        raise ValueError(f"a message has {odd[0]!r}, and only text is supported.")
    if role in _CALLING_ROLES:
        thought, call = think_tags.split(content) if isinstance(content, str) else (None, content)
        role, calls, content, thoughts = "assistant", [call], None, [*thoughts, thought]

    message = {name: value for name, value in fields.items() if name not in names}
    message["role"] = role = _ALIASES.get(role, role)
    message["content"] = _content(content, role, thoughts)
    for thought in filter(is_given, thoughts):
        message = with_reasoning(message, thought)
    if found := [
        x for some in filter(is_given, calls) for x in _several(from_json(some, "a call"))
    ]:
        message["tool_calls"] = list(map(_call, found))
    if role != "assistant" and message.keys() & {"tool_calls", "reasoning_content"}:
        raise ValueError(f"only an assistant's message has calls or reasoning, not a {role}'s.")
    return message


def _content(content: Any, role: str, thoughts: list[Any]) -> Any:
    """Returns text, or a tool's result as the object that it is. Reasoning goes to `thoughts`."""
    is_list = isinstance(content, list | tuple)
    if role == "tool" and not isinstance(content, str | None):
        has_parts = is_list and all(
            isinstance(part, Mapping) and part.get("type") in _TEXT_PARTS for part in content
        )
        if not (has_parts and content):
            return content if isinstance(content, list | dict) else json.dumps(content)
    if not is_list:
        return content or "" if isinstance(content, str | None) else as_text(content, "content")
    texts = []
    for part in ({"text": x} if isinstance(x, str) else x for x in content):
        kind = (part.get("type") or "text") if isinstance(part, Mapping) else type(part).__name__
        if kind in _REASONING_PARTS:
            thoughts.append(part.get(kind) or part.get("text"))
        elif kind in _TEXT_PARTS and isinstance(part.get("text"), str):
            texts.append(part["text"])
        else:
            raise ValueError(f"a message has a part of the type {kind!r} that holds no text.")
    return "".join(texts)


def _call(call: Any) -> Message:
    outer, function = _function(call, "A tool call")
    given = (
        function.pop("parameters", None) if "arguments" not in function else function["arguments"]
    )
    arguments = from_json(given, "arguments") if is_given(given) else {}
    if not isinstance(arguments, Mapping):
        raise ValueError(f"the arguments of {function['name']} must be a JSON object.")
    if "id" in function:
        outer["id"] = function.pop("id")
    return outer | {"function": function | {"arguments": arguments}}


def _tool(tool: Any) -> Message:
    outer, function = _function(from_json(tool, "tools"), "A tool")
    if "parameters" in function:
        function["parameters"] = from_json(function["parameters"], "parameters")
    return outer | {"function": function}


def _function(value: Any, what: str) -> tuple[Message, Message]:
    """Returns OpenAI's wrapper of a tool or a call, which may be left out, and what it wraps."""
    fields = dict(value) if isinstance(value, Mapping) else {}
    if not isinstance(fields.get("function"), Mapping):
        fields = {"type": fields.pop("type", "function"), "function": fields}
    function = {key: x for key, x in fields["function"].items() if x is not None}
    if not (isinstance(function.get("name"), str) and function["name"]):
        raise TypeError(f'{what} must be a JSON object with a "name", as in OpenAI\'s format.')
    return {"type": "function"} | {k: x for k, x in fields.items() if x is not None}, function


def _several(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]
