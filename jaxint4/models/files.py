"""The small files that travel with a model's weights."""

import dataclasses
import json
from pathlib import Path
from typing import Any

NAMES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
MOST_DEPTH = 100


@dataclasses.dataclass(frozen=True)
class Files:
    """Configuration and tokenizer files, held in memory so that a save needs only the model."""

    contents: tuple[tuple[str, bytes], ...] = dataclasses.field(default=(), repr=False)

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

    def write(self, folder: Path) -> None:
        for name, data in self.contents:
            (folder / name).write_bytes(data)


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
    level: list[Any] = [value]
    for _ in range(depth):
        children = (part.values() if isinstance(part, dict) else part for part in level)
        level = [child for some in children for child in some if isinstance(child, dict | list)]
    if level:
        raise too_deep
    return value
