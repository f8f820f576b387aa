"""Telling the user that a slower path runs."""

import warnings


class SlowPathWarning(UserWarning):
    """A product runs without its fused kernel. Filter this as "error" for a strict mode."""


_warned: set[str] = set()


def warn_once(reason: str) -> None:
    # A repeat is recorded rather than shown, so that the strict mode still raises.
    with warnings.catch_warnings(record=reason in _warned):
        warnings.warn(f"jaxint4 is using its slower XLA path: {reason}", SlowPathWarning, 2)
    _warned.add(reason)
