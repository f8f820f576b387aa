"""What the names of columns mean."""

import re
from collections.abc import Iterable, Iterator

from jaxint4.core.paths import list_names

Columns = tuple[str, ...]

CONVERSATIONS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "instruction", "question", "input")
ANSWERS = ("completion", "output", "response", "answer")
_USUAL_PAIRS = [
    *(("prompt", answer) for answer in ("completion", "response")),
    *(("instruction", answer) for answer in ("output", "response")),
    ("question", "answer"),
    ("input", "output"),
]
# A row is of the first kind whose columns it has.
KINDS: tuple[Columns, ...] = (
    *((name,) for name in CONVERSATIONS),
    *dict.fromkeys(_USUAL_PAIRS + [(prompt, answer) for prompt in PROMPTS for answer in ANSWERS]),
    ("text",),
)
SYSTEM = ("system", "system_prompt", "system_message")
TOOLS = ("tools", "functions")
ADDED_TO_PROMPT = ("input", "context", "passage")
LABELS = ("label", "kto_tag")
MEDIA = ("image", "images", "audio", "audios", "video", "videos")

# Columns that we cannot use, and whose loss would change a row's meaning, each with the reason.
_PAIRS = "this is preference data, and only one answer can be learned"
_CHOICES = "they must be written into the prompt"
_MASKS = 'to leave an answer unlearned, give its message "weight": 0'
UNUSABLE = {
    **dict.fromkeys(MEDIA, "only text is supported"),
    **dict.fromkeys(("chosen", "rejected", "rejected_response"), _PAIRS),
    **dict.fromkeys(("choices", "options"), _CHOICES),
    **dict.fromkeys(("weight", "loss_mask", "completion_mask", "assistant_masks"), _MASKS),
}
_BOOKKEEPING = re.compile(
    r"(.*[_ ])?(id|idx|uuid|index|index_level_\d__|source|category|split|dataset|licen[cs]e|url"
    r"|meta|metadata|tags|date|timestamp|created_at|parallel_tool_calls)"
)


def plain(name: object) -> str:
    """Normalizes a name: lower case, with no spaces around it."""
    return str(name).strip().casefold()


def chosen_columns(prompt: str | None, completion: str | None) -> Columns:
    if (prompt is None) != (completion is None):
        raise ValueError("Name both the prompt column and the completion column, or neither.")
    if prompt is not None and plain(prompt) == plain(completion):
        raise ValueError("The prompt column and the completion column must differ.")
    return () if prompt is None else (plain(prompt), plain(completion))


def kinds_in(names: Iterable[str], chosen: Columns) -> Iterator[Columns]:
    """Yields the sets of columns that these plain names offer: the chosen ones, or known kinds."""
    return filter(set(names).issuperset, [chosen] if chosen else KINDS)


def columns_of(names: Iterable[str], chosen: Columns) -> Columns | None:
    return next(kinds_in(names, chosen), None)


def is_bookkeeping(name: str, value: object) -> bool:
    """Whether a field is only metadata, such as an id or a score, and so needs no warning."""
    if name in ANSWERS or (name == "source" and len(str(value).split(maxsplit=2)) > 2):
        return False  # a `source` may also be the text to translate
    is_number = re.fullmatch(r"\s*[-+]?[\d.]+\s*", str(value)[:40]) is not None
    return is_number or _BOOKKEEPING.fullmatch(name) is not None


def unknown_columns(names: Iterable[object], chosen: Columns) -> str:
    found = list_names(repr(str(name)[:40]) for name in names)
    if chosen:
        return f"the columns {' and '.join(map(repr, chosen))} are wanted, but there are: {found}."
    return (
        f"the columns are {found}. Name the two to use with --prompt-column and "
        "--completion-column, or call them messages, prompt and completion, instruction and "
        "output, or text."
    )
