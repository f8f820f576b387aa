"""Telling the user that a slower path runs."""

import re
import warnings


class SlowPathWarning(UserWarning):
    """A product runs without its fused kernel. Filter this as "error" for a strict mode."""


_warned: set[str] = set()


def warn_once(reason: str) -> None:
    """Warns once for each reason. In strict mode it raises every time."""
    message = f"jaxint4 is using its slower XLA path: {reason}"
    if reason not in _warned or _is_error(message):
        warnings.warn(message, SlowPathWarning, stacklevel=1)
    _warned.add(reason)


def _is_error(message: str) -> bool:
    # The filters are only read. `catch_warnings` would make other libraries' warnings repeat.
    for action, text, category, module, _ in warnings.filters:
        is_ours = issubclass(SlowPathWarning, category) and re.match(module or "", __name__)
        if is_ours and re.match(text or "", message):
            return action == "error"
    return False
