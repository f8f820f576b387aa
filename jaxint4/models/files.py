"""The small files that travel with a model's weights."""

import dataclasses
import json
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

TEMPLATES = "additional_chat_templates"
CHAT_TEMPLATES = ("chat_template.jinja", "chat_template.json", f"{TEMPLATES}/*.jinja")
# Only some models have these. Most are for other tools: llama.cpp needs tokenizer.model.
OPTIONAL = (
    *("tokenizer.model", "tokenizer.model.v[0-9]", "tekken.json", "vocab.json", "merges.txt"),
    *("added_tokens.json", *CHAT_TEMPLATES[1:]),
)
TOKENIZER = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", CHAT_TEMPLATES[0]),
    *OPTIONAL,
)
PATTERNS = ("config.json", "generation_config.json", *TOKENIZER)
# In config.json: awq or smoothing has moved factors between the weights of neighbouring layers.
RESCALED = "jaxint4_rescaled"
MOST_DEPTH = 100


@dataclasses.dataclass(frozen=True)
class Files:
    """Configuration and tokenizer files, held in memory so that a save needs only the model."""

    contents: tuple[tuple[str, bytes], ...] = dataclasses.field(default=(), repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "contents", tuple(sorted(self.contents)))

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.contents]

    @property
    def has_tokenizer(self) -> bool:
        return "tokenizer.json" in self.names

    def text(self, name: str) -> str | None:
        data = dict(self.contents).get(name)
        try:
            return None if data is None else data.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise ValueError(f"{name} is not UTF-8 text: {error}") from error

    def json(self, name: str) -> dict[str, Any]:
        """Returns the file's object, or an empty one if there is no such file."""
        return parse_json(dict(self.contents).get(name, b"{}"), name)

    def with_json(self, name: str, value: dict[str, Any]) -> "Files":
        data = (json.dumps(value, indent=2) + "\n").encode()
        return Files(tuple((dict(self.contents) | {name: data}).items()))

    def with_config(self, **changes: Any) -> "Files":
        return self.with_json("config.json", self.json("config.json") | changes)

    def without(self, *patterns: str) -> "Files":
        kept = (x for x in self.contents if not any(fnmatchcase(x[0], p) for p in patterns))
        return Files(tuple(kept))

    def under(self, adapter: "Files") -> "Files":
        """Returns a base's files with an adapter's own tokenizer, template and stop tokens."""
        base, own = self, adapter.without("config.json")
        if own.has_tokenizer and "tokenizer_config.json" in own.names:
            base = base.without("special_tokens_map.json", "added_tokens.json")
        settings = own.json("tokenizer_config.json")
        if settings.get("chat_template") or "chat_template.jinja" in own.names:
            base = base.without(*CHAT_TEMPLATES)
        elif settings and (template := base.json("tokenizer_config.json").get("chat_template")):
            own = own.with_json("tokenizer_config.json", settings | {"chat_template": template})
        return Files(tuple((dict(base.contents) | dict(own.contents)).items()))

    def write(self, folder: Path) -> None:
        """Leaves out the local paths that some versions of transformers put in their settings."""
        files = self
        for name in ("config.json", "tokenizer_config.json"):
            settings = self.json(name)
            kept = {key: x for key, x in settings.items() if not _is_local_path(key, x)}
            files = files if len(kept) == len(settings) else files.with_json(name, kept)
        for name, data in files.contents:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(data)


def _is_local_path(key: str, value: Any) -> bool:
    is_place = key.endswith(("name_or_path", "_file", "cache_dir")) and isinstance(value, str)
    return is_place and re.match(r"[/\\~.]|\w:[/\\]", value) is not None


def parse_json(data: bytes, name: object, depth: int = MOST_DEPTH) -> dict[str, Any]:
    too_deep = ValueError(f"{name} is nested more than {depth} deep.")
    try:
        value = json.loads(data)
    except ValueError as error:
        raise ValueError(f"{name} is truncated or is not JSON: {error}") from error
    except RecursionError:
        raise too_deep from None
    if not isinstance(value, dict):
        raise ValueError(f"{name} must hold a JSON object, not a {type(value).__name__}.")
    if is_deeper(value, depth):
        raise too_deep
    return value


def is_deeper(value: dict[Any, Any], depth: int) -> bool:
    """Whether lists and objects are nested more than `depth` deep."""
    level: list[Any] = [value]
    for _ in range(depth):
        children = (part.values() if isinstance(part, dict) else part for part in level)
        if not (level := [x for some in children for x in some if isinstance(x, dict | list)]):
            return False
    return True
