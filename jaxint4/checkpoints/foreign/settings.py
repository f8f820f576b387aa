"""Reading another tool's settings strictly, so that none is silently ignored."""

import dataclasses
import functools
import math
import re
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

MOST_NAMES = 16_384
MOST_PATTERN_SECONDS = 5.0
# Compiling a pattern unrolls each counted repeat, and has no time limit.
MOST_PATTERN_LENGTH, MOST_REPEATS = 4096, 1000
_PLAIN = re.compile(r"[\w.]*")


@dataclasses.dataclass(frozen=True)
class Settings:
    """A JSON object, and what to call it in an error. A null counts as absent.

    Attributes:
        seconds: The time left for matching regular expressions, shared with nested objects.
    """

    values: dict[str, Any]
    name: str = "quantization_config"
    seconds: list[float] = dataclasses.field(default_factory=lambda: [MOST_PATTERN_SECONDS])

    def __post_init__(self) -> None:
        if not isinstance(self.values, dict):
            raise ValueError(f"{self.name} must be an object, got {self.values!r}.")
        if len(self.values) > MOST_NAMES:
            raise ValueError(f"{self.name} has over {MOST_NAMES} entries.")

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
        return allowed[allowed.index(value)]  # so 4.0 gives 4

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.choice(key, (True, False), default))

    def count(self, key: str, default: int | None = None) -> int:
        if type(value := self.get(key, default)) is not int or value < 1:
            raise ValueError(f"{self.name} needs {key} to be a positive integer, got {value!r}.")
        return value

    def number(self, key: str, default: float) -> float:
        """Refuses a null, since no later check on the tensors could catch a wrong default."""
        value = self.values.get(key, default)
        if type(value) not in (int, float) or not abs(value) < 1e30:
            raise ValueError(f"{self.name} needs {key} to be a number, got {value!r}.")
        return float(value)

    def group_size(self, default: int | None = None) -> int | None:
        """Returns None for one scale per channel, which these tools write as -1."""
        size = self.get("group_size", default)
        return None if size == -1 else self.count("group_size", default)

    def names(self, key: str) -> list[str]:
        value = self.get(key, [])
        if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
            raise ValueError(f"{self.name} needs {key} to be a list of names, got {value!r}.")
        if len(value) > MOST_NAMES:
            raise ValueError(f"{self.name} lists over {MOST_NAMES} names in {key}.")
        return value

    def part(self, key: str) -> "Settings":
        return Settings(self.get(key, {}), f"{self.name}.{key}", self.seconds)

    def refuse_others(self, known: Collection[str]) -> None:
        """Refuses any key outside `known` unless its value is false or empty."""
        if unknown := [key for key, value in self.values.items() if value and key not in known]:
            value = repr(self.values[unknown[0]])[:200]
            raise ValueError(f"{self.name} sets {unknown[0]}={value}, which is not supported.")

    def matches(self, pattern: str, module: str) -> bool:
        """Whether one of the checkpoint's regular expressions matches the start of a name."""
        started = time.process_time()
        try:
            if self.seconds[0] <= 0:
                raise TimeoutError
            return _compiled(pattern).match(module, timeout=self.seconds[0]) is not None
        except TimeoutError:
            raise ValueError(
                f"The patterns of {self.name} timed out at {pattern[:200]!r}: together they may "
                f"take {MOST_PATTERN_SECONDS:g} seconds."
            ) from None
        finally:
            self.seconds[0] -= time.process_time() - started

    def skip_list(self, key: str) -> Callable[[str, bool], bool]:
        """Returns `is_skipped(module, is_packed)` for a list of modules to leave unquantized.

        Transformers 4 matched any part of a name and 5 matches either end. Where they differ, the
        files show which one wrote them.
        """
        names = tuple(self.names(key))
        patterns = [name for name in names if not _PLAIN.fullmatch(name)]
        parents = tuple(f"{name.removesuffix('.')}." for name in names)
        return lambda module, is_packed: (
            module.endswith(names)
            or module.startswith(parents)
            or any(self.matches(rf"(?:{x})(?:(?<=\.)|(?=\.|$))", module) for x in patterns)
            or (not is_packed and any(name in module for name in names))
        )


@functools.lru_cache(MOST_NAMES)
def _compiled(pattern: str) -> Any:
    import regex

    if len(pattern) > MOST_PATTERN_LENGTH:
        raise ValueError(
            f"The pattern {pattern[:200]!r} has over {MOST_PATTERN_LENGTH} characters."
        )
    if math.prod(max(1, int(n)) for n in re.findall(r"\{\s*(\d+)", pattern)) > MOST_REPEATS:
        raise ValueError(f"The pattern {pattern[:200]!r} has over {MOST_REPEATS} repeats.")
    try:
        re.compile(pattern)  # checks the syntax; `regex` accepts more, but has a time limit
        return regex.compile(pattern, cache_pattern=False)
    except (re.error, regex.error, RecursionError, OverflowError) as error:
        raise ValueError(f"The pattern {pattern[:200]!r} cannot be used: {error}.") from error
