"""What one row of training data may hold."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from jaxint4.core.paths import list_names
from jaxint4.models.files import MOST_DEPTH

Message = dict[str, Any]
Columns = tuple[str, ...]

# The first of these that a row has says what it is.
KINDS: tuple[Columns, ...] = (
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
    ("input", "output"),
    ("text",),
    ("prompt", "answer"),
    ("question", "response"),
)
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclasses.dataclass(frozen=True)
class Row:
    """A conversation, or else plain text.

    Attributes:
        place: The file and line, for messages.
        context: How many of the first messages are never learned, whatever their role.
    """

    place: str
    messages: tuple[Message, ...] = ()
    text: str = ""
    context: int = 0


def plain(name: object) -> str:
    """A column's name, whatever its case and the spaces around it."""
    return str(name).strip().casefold()


def columns_of(names: Iterable[object], chosen: Columns) -> Columns | None:
    """Returns the columns to read, if the names hold the chosen ones or a known kind."""
    present = set(map(plain, names))
    return next((kind for kind in ([chosen] if chosen else KINDS) if present >= set(kind)), None)


def unknown_columns(names: Iterable[object], chosen: Columns) -> str:
    found = list_names(repr(str(name)[:40]) for name in names)
    if chosen:
        return f"the columns {' and '.join(map(repr, chosen))} are wanted, but there are: {found}."
    return (
        f"the columns are {found}. Name the two to use with --prompt-column and "
        "--completion-column, or call them messages, prompt and completion, instruction and "
        "output, or text."
    )


def parse_row(record: Any, chosen: Columns, place: str) -> Row:
    try:
        return _parse({"text": record} if isinstance(record, str) else record, chosen, place)
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def _parse(record: Any, chosen: Columns, place: str) -> Row:
    if not isinstance(record, Mapping):
        raise ValueError(f"a row must be an object with named fields, not {type(record).__name__}.")
    _check_depth(record)
    if (kind := columns_of(record, chosen)) is None:
        raise ValueError(unknown_columns(record, chosen))
    fields = _by_plain_name(record)
    if not chosen and kind == ("text",):
        return Row(place, text=_text(fields["text"], "text"))
    if len(kind) == 1:
        return _conversation(place, _messages(fields[kind[0]], kind[0]))

    prompt, completion = fields[kind[0]], fields[kind[1]]
    asked, answered = _turns(prompt, "user", kind[0]), _turns(completion, "assistant", kind[1])
    if not chosen and isinstance(prompt, str):
        for name in ("input", "context") if kind[0] != "input" else ():
            if _is_given(fields.get(name)):
                asked[0]["content"] += "\n\n" + _text(fields[name], name)
        history = fields.get("history") or []
        if not (isinstance(history, list) and all(map(_is_pair, history))):
            raise ValueError("'history' must be a list of [prompt, answer] pairs.")
        earlier = (zip(pair, ("user", "assistant"), strict=True) for pair in history)
        asked[:0] = [
            m for pair in earlier for said, by in pair for m in _turns(said, by, "history")
        ]
        if _is_given(fields.get("system")):
            asked[:0] = _turns(fields["system"], "system", "system")
    return _conversation(place, asked + answered, context=len(asked))


def _check_depth(record: Mapping[Any, Any]) -> None:
    level: list[Any] = [record]
    for _ in range(MOST_DEPTH):
        children = (part.values() if isinstance(part, Mapping) else part for part in level)
        if not (level := [x for some in children for x in some if isinstance(x, dict | list)]):
            return
    raise ValueError(f"the row is nested more than {MOST_DEPTH} deep.")


def _by_plain_name(record: Mapping[Any, Any]) -> dict[str, Any]:
    fields = {plain(name): value for name, value in record.items()}
    if len(fields) < len(record):
        raise ValueError(
            f"some of these names differ only in case: {list_names(map(str, record))}."
        )
    return fields


def _conversation(place: str, messages: list[Message], context: int = 0) -> Row:
    if messages[0]["role"] == "assistant":
        context = max(context, 1)  # a greeting, which no prompt leads to
    if not any(message["role"] == "assistant" for message in messages[context:]):
        raise ValueError("no assistant's message follows a prompt, so there is nothing to learn.")
    return Row(place, tuple(messages), context=context)


def _turns(value: Any, role: str, name: str) -> list[Message]:
    if isinstance(value, list):
        return _messages(value, name)
    return [{"role": role, "content": _text(value, name)}]


def _messages(value: Any, name: str) -> list[Message]:
    if not (isinstance(value, list) and value and all(isinstance(m, Mapping) for m in value)):
        raise ValueError(f'{name!r} must be a list like [{{"role": "user", "content": "Hi"}}].')
    return [_message(_by_plain_name(message)) for message in value]


def _message(fields: dict[str, Any]) -> Message:
    role = plain(fields.get("role", fields.get("from")))
    if (role := _ROLES.get(role, role)) not in _KNOWN_ROLES:
        raise ValueError(f"a message's role is {role!r}; it must be one of {_KNOWN_ROLES}.")
    content = fields.get("content", fields.get("value"))
    if isinstance(content, list) and all(isinstance(p, Mapping) and "text" in p for p in content):
        content = "".join(str(part["text"]) for part in content)
    if not _is_given(content) and (role == "system" or fields.get("tool_calls")):
        return fields | {"role": role, "content": ""}
    return fields | {"role": role, "content": _text(content, "content")}


def _text(value: Any, name: str) -> str:
    if not _is_given(value):
        raise ValueError(f"{name!r} is empty.")
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(f"{name!r} must be text, not {type(value).__name__}.")
    return str(value)


def _is_given(value: Any) -> bool:
    # pandas writes an empty cell as NaN, which differs from itself.
    return value is not None and value == value and bool(str(value).strip())


def _is_pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2
