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


@dataclasses.dataclass(frozen=True)
class Files:
    """Configuration and tokenizer files, held in memory so that a save needs only the model."""

    contents: tuple[tuple[str, bytes], ...] = dataclasses.field(default=(), repr=False)

    def text(self, name: str) -> str | None:
        data = dict(self.contents).get(name)
        return None if data is None else data.decode("utf-8-sig")

    def json(self, name: str) -> dict[str, Any]:
        """Returns the file's object, or an empty one if there is no such file."""
        return parse_json(dict(self.contents).get(name, b"{}"), name)

    def with_json(self, name: str, value: dict[str, Any]) -> "Files":
        data = (json.dumps(value, indent=2) + "\n").encode()
        return Files(tuple((dict(self.contents) | {name: data}).items()))

    def write(self, folder: Path) -> None:
        for name, data in self.contents:
            (folder / name).write_bytes(data)


def parse_json(data: bytes, name: object) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except ValueError as error:
        raise ValueError(f"{name} is truncated or is not JSON: {error}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{name} must hold a JSON object, not a {type(value).__name__}.")
    return value
