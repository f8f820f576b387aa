"""Names for the leaves of a tree, and the globs that select them."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

import jax

Patterns = str | Iterable[str]

_NAMES_SHOWN = 24


def path_name(path: jax.tree_util.KeyPath) -> str:
    """Joins a key path with "/", as in "layers/0/up/kernel"."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def matches(name: str, pattern: str) -> bool:
    """Whether the glob matches the whole path, or any consecutive components of it.

    Example:
        >>> [matches("layers/10/up/kernel", p) for p in ("up", "*/up/*", "layers/1", "layers/1*")]
        [True, True, False, True]
    """
    return any(
        fnmatchcase(text, glob)
        for text in (name, f"/{name}", f"/{name}/")
        for glob in (pattern, f"*/{pattern.strip('/')}/*")
    )


def as_patterns(patterns: Patterns, option: str) -> tuple[str, ...]:
    """One glob or several, as a tuple."""
    several = isinstance(patterns, Iterable) and not isinstance(patterns, str)
    globs = tuple(patterns) if several else (patterns,)
    if not all(isinstance(glob, str) for glob in globs):
        raise TypeError(f"{option} takes globs such as '*/head/*', got {patterns!r}.")
    return globs  # type: ignore[return-value]


def select(names: Collection[str], patterns: Patterns, option: str = "skip") -> set[str]:
    """Returns the names that any pattern matches. A pattern that matches none is an error."""
    selected: set[str] = set()
    for pattern in as_patterns(patterns, option):
        found = {name for name in names if matches(name, pattern)}
        if not found:
            raise ValueError(
                f"The {option} pattern {pattern!r} matches nothing. "
                f"The names are: {list_names(names)}."
            )
        selected |= found
    return selected


def list_names(names: Iterable[str]) -> str:
    """Lists names for a message. A long list keeps the first of each numbered series."""
    names = list(names)
    if len(names) <= _NAMES_SHOWN:
        return ", ".join(names) or "(none)"
    series: dict[str, str] = {}
    for name in names:
        series.setdefault("".join(c for c in name if not c.isdigit()), name)
    shown = list(series.values())[: 2 * _NAMES_SHOWN]
    return ", ".join(shown) + (f" and {n} more" if (n := len(names) - len(shown)) else "")
