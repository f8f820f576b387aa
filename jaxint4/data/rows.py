"""From the named fields of one row to a conversation or a text. Unused fields are reported."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from jaxint4.data import columns
from jaxint4.data.chat import messages as chats
from jaxint4.data.chat.messages import Conversation, Message, from_json, is_given
from jaxint4.data.columns import Columns, plain
from jaxint4.models.files import MOST_DEPTH, is_deeper

Fields = dict[str, Any]
_LEFT_OUT = ("Left out, since the answer is labelled false",)
# In a reasoning column, these are a setting such as `thinking: "on"`, and not reasoning text.
_THINKING_SETTINGS = ("on", "off", "true", "false", "none", "low", "medium", "high")


@dataclasses.dataclass(frozen=True)
class Row:
    """A conversation, or else plain text.

    Attributes:
        place: The file and line, for errors and warnings.
        answers: The indices of the messages to learn.
        is_pair: Whether it came as a prompt and a completion, and not as a conversation.
        notes: Warnings about how the row was read.
    """

    place: str
    conversation: Conversation = dataclasses.field(default_factory=Conversation)
    answers: tuple[int, ...] = ()
    text: str = ""
    notes: tuple[str, ...] = ()
    is_pair: bool = False

    @property
    def messages(self) -> tuple[Message, ...]:
        return self.conversation.messages

    def for_model(self, has_template: bool) -> "Row":
        """With no chat template, all that precedes the last answer becomes one prompt."""
        if has_template or not self.answers:
            return self
        *asked, answer = self.messages[: self.answers[-1] + 1]
        prompt = {"role": "user", "content": "\n".join(str(m["content"]) for m in asked)}
        return dataclasses.replace(
            self, conversation=self.conversation.with_messages([prompt, answer]), answers=(1,)
        )


@contextlib.contextmanager
def at_place(place: str) -> Iterator[None]:
    """Puts a row's file and line before the errors raised about it."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValueError(f"{place}: {error}") from error


def parse_row(record: Any, chosen: Columns, place: str) -> Row:
    with at_place(place):
        return _parse({"text": record} if isinstance(record, str) else record, chosen, place)


def _parse(record: Any, chosen: Columns, place: str) -> Row:
    """Each step takes the fields that it uses out of `fields`, so that the rest can be named."""
    if not isinstance(record, Mapping):
        raise ValueError(f"a row must be an object with named fields, not {type(record).__name__}.")
    if is_deeper(dict(record), MOST_DEPTH):
        raise ValueError(f"the row is nested more than {MOST_DEPTH} deep.")
    named = chats.by_plain_name(record)
    fields = {name: value for name, value in named.items() if is_given(value)}
    if (kind := _kind(named, fields, chosen)) is None:
        raise ValueError(columns.unknown_columns(record, chosen))
    if not chosen:
        _refuse_unusable(fields, kind)
    if kind == ("text",):
        text = chats.as_text(fields.pop("text", None), "text")
        if any(plain(fields.get(name)) == "false" for name in columns.LABELS):
            return Row(place, notes=_LEFT_OUT)
        return Row(place, text=text, notes=_unused(fields))

    asked, answered = _listed(fields, kind[0]) if len(kind) == 1 else _paired(fields, *kind)
    asked = _with_system(fields, [*_history(fields), *asked])
    messages = [*asked, *answered]
    # A conversation's first message has no prompt, and a pair learns only its completion.
    answers = _answers(messages, 1 if len(kind) == 1 else len(asked))
    thoughts = tuple(x for x in chats.REASONING if plain(fields.get(x)) not in _THINKING_SETTINGS)
    if reasoning := _one_of(fields, thoughts):
        messages[answers[-1]] = chats.with_reasoning(messages[answers[-1]], reasoning)
    variables = from_json(fields.pop("chat_template_kwargs", {}), "chat_template_kwargs")
    if documents := fields.pop("documents", None):
        variables = {**variables, "documents": from_json(documents, "documents")}
    conversation = chats.conversation(messages, _one_of(fields, columns.TOOLS), variables)
    if _is_rejected(fields):
        return Row(place, notes=_LEFT_OUT)
    notes = _unused(fields)
    if any(message["role"] != "assistant" for message in messages[answers[-1] + 1 :]):
        notes += ("The messages after the last answer are left out, since nothing follows them",)
    return Row(place, conversation, answers, notes=notes, is_pair=len(kind) > 1)


def _kind(named: Fields, given: Fields, chosen: Columns) -> Columns | None:
    """A table that mixes kinds of row leaves the columns of the other kinds empty."""
    kinds = columns.kinds_in(named, chosen)
    used = next((kind for kind in kinds if not given.keys().isdisjoint(kind)), None)
    return used or columns.columns_of(named, chosen)


def _refuse_unusable(fields: Fields, kind: Columns) -> None:
    reasons = columns.UNUSABLE
    if kind == ("text",):
        parts = columns.ANSWERS + columns.SYSTEM + columns.TOOLS
        reasons = reasons | dict.fromkeys(parts, "'text' is learned alone, and is no prompt")
    elif len(kind) == 2:
        # A second prompt column is harmless only if one of the two holds the other.
        used = str(fields.get(kind[0], ""))
        reasons = reasons | {
            name: f"{kind[0]!r} is the prompt, and says something else"
            for name in {*columns.PROMPTS} - {*columns.ADDED_TO_PROMPT}
            if (other := str(fields.get(name, ""))) not in used and used not in other
        }
    if str(fields.get("weight")) in ("1", "1.0"):
        del fields["weight"]
    if odd := [name for name in fields if name in reasons]:
        raise ValueError(
            f"the column {odd[0]!r} cannot be used: {reasons[odd[0]]}. Remove it, or name the two "
            "columns to use with --prompt-column and --completion-column."
        )


def _listed(fields: Fields, name: str) -> tuple[list[Message], list[Message]]:
    """A conversation's last answer may have a column of its own."""
    messages = chats.parse_messages(from_json(fields.pop(name, None), name), name)
    answer = _one_of(fields, columns.ANSWERS) if messages[-1]["role"] != "assistant" else None
    return messages, [] if answer is None else _turns(answer, "assistant", "completion")


def _paired(fields: Fields, prompt: str, completion: str) -> tuple[list[Message], list[Message]]:
    asked = _turns(fields.pop(prompt, None), "user", prompt)
    answered = _turns(fields.pop(completion, None), "assistant", completion)
    if answered[: len(asked)] == asked:  # as in the `chosen` column of preference data
        answered = answered[len(asked) :]
    for name in filter(fields.__contains__, columns.ADDED_TO_PROMPT):
        if len(asked) > 1:
            raise ValueError(f"{name!r} cannot be added to a list of messages. Put it in one.")
        asked[0]["content"] += "\n\n" + chats.as_text(fields.pop(name), name)
    return asked, answered


def _history(fields: Fields) -> list[Message]:
    history = from_json(fields.pop("history", []), "history")
    if isinstance(history, list) and history and isinstance(history[0], Mapping):
        return chats.parse_messages(history, "history")
    if not isinstance(history, list) or not all(map(_is_pair, history)):
        raise ValueError("'history' must be a list of messages, or of [prompt, answer] pairs.")
    turns = (zip(pair, ("user", "assistant"), strict=True) for pair in history)
    return [m for pair in turns for said, role in pair for m in _turns(said, role, "history")]


def _with_system(fields: Fields, messages: list[Message]) -> list[Message]:
    if (system := _one_of(fields, columns.SYSTEM)) is None:
        return messages
    opening = _turns(system, "system", "system")
    if messages[0]["role"] not in ("system", "developer"):
        return opening + messages
    if messages[0]["content"] not in ("", opening[0]["content"]):
        raise ValueError("the system column and the system message differ. Keep one of them.")
    return opening + messages[1:]


def _answers(messages: list[Message], start: int) -> tuple[int, ...]:
    if odd := [m["role"] for m in messages if m["role"] not in chats.ROLES]:
        raise ValueError(f"a message's role is {odd[0]!r}; it must be one of {chats.ROLES}.")
    for number, message in enumerate(messages, 1):
        if message["role"] in ("user", "assistant") and not chats.says_something(message):
            raise ValueError(f"message {number}, the {message['role']}'s, is empty.")
    answers = tuple(at for at in range(start, len(messages)) if chats.is_learned(messages[at]))
    if not answers:
        raise ValueError("no assistant's message follows a prompt, so there is nothing to learn.")
    return answers


def _is_rejected(fields: Fields) -> bool:
    """Unpaired preference data labels each answer true or false. Other labels are categories."""
    for name in filter(fields.__contains__, columns.LABELS):
        if (label := plain(fields[name])) in ("0", "0.0", "-1"):
            raise ValueError(
                f"{name!r} is {label}, which may mark a bad answer or be a category. Write it as "
                "true or false, or remove the column."
            )
        if label in ("true", "false"):
            del fields[name]
            return label == "false"
    return False


def _unused(fields: Fields) -> tuple[str, ...]:
    names = [name for name, value in fields.items() if not columns.is_bookkeeping(name, value)]
    return tuple(f"The column {name[:40]!r} is not used" for name in names)


def _one_of(fields: Fields, names: Columns) -> Any:
    """Pops a field that may have any of several names."""
    found = {name: fields.pop(name) for name in names if name in fields}
    if len(found) > 1 and len(set(map(repr, found.values()))) > 1:
        raise ValueError(f"{' and '.join(map(repr, found))} differ. Keep one of them.")
    return next(iter(found.values()), None)


def _turns(value: Any, role: str, name: str) -> list[Message]:
    """Takes text, one message or several."""
    if isinstance(value, Mapping) and "role" in value:
        value = [value]
    if isinstance(value, list | tuple):
        return chats.parse_messages(value, name)
    return [{"role": role, "content": chats.as_text(value, name)}]


def _is_pair(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2
