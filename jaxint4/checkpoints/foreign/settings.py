"""Reading another tool's settings so that none that changes the output goes unseen."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any

_PATTERN_SECONDS = 1.0
_MOST_REPEATS = 10_000  # compiling writes each counted repeat out, and has no time limit


@dataclasses.dataclass(frozen=True)
class Settings:
    """A JSON object, and what to call it in an error. A null counts as absent."""

    values: dict[str, Any]
    name: str = "quantization_config"

    def __post_init__(self) -> None:
        if not isinstance(self.values, dict):
            raise ValueError(f"{self.name} must be an object, got {self.values!r}.")

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def choice(self, key: str, allowed: Sequence[Any], default: Any = None) -> Any:
        value = self.get(key, default)
        value = value.lower() if isinstance(value, str) else value
        if value not in allowed:
            raise ValueError(
                f"{self.name} has {key}={value!r}, which is not supported. "
                f"It must be {' or '.join(map(repr, allowed))}."
            )
        return value

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.choice(key, (True, False), default))

    def count(self, key: str, default: int | None = None) -> int:
        if type(value := self.get(key, default)) is not int or value < 1:
            raise ValueError(f"{self.name} needs {key} to be a positive integer, got {value!r}.")
        return value

    def group_size(self, default: int | None = None) -> int | None:
        """Returns None for one scale per channel, which these tools write as -1."""
        size = self.get("group_size", default)
        return None if size == -1 else self.count("group_size", default)

    def names(self, key: str) -> list[str]:
        value = self.get(key, [])
        if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
            raise ValueError(f"{self.name} needs {key} to be a list of names, got {value!r}.")
        return value

    def part(self, key: str) -> "Settings":
        return Settings(self.get(key, {}), f"{self.name}.{key}")

    def refuse_others(self, known: Collection[str]) -> None:
        """Any other key must be off or empty. `known` are read, or never change the output."""
        if unknown := [key for key, value in self.values.items() if value and key not in known]:
            value = repr(self.values[unknown[0]])[:200]
            raise ValueError(f"{self.name} sets {unknown[0]}={value}, which is not supported.")


def starts(pattern: str, module: str) -> bool:
    """Whether a checkpoint's regular expression matches the start of a module's name."""
    import regex

    if math.prod(max(1, int(n)) for n in regex.findall(r"\{(\d+)", pattern)) > _MOST_REPEATS:
        raise ValueError(f"The pattern {pattern[:200]!r} has over {_MOST_REPEATS} repeats.")
    try:
        return regex.match(pattern, module, timeout=_PATTERN_SECONDS) is not None
    except (regex.error, TimeoutError) as error:
        raise ValueError(f"The pattern {pattern[:200]!r} cannot be used: {error}.") from error


def is_left_out(module: str, patterns: Sequence[str], is_packed: bool) -> bool:
    """Whether a list of modules to leave float covers this one.

    Transformers 4 matched any part of a name and 5 matches either end. Where they differ, the
    files show which one wrote them.
    """
    return any(
        module.endswith(pattern)
        or starts(rf"(?:{pattern})(?:(?<=\.)|(?=\.|$))", module)
        or (pattern in module and not is_packed)
        for pattern in patterns
    )
