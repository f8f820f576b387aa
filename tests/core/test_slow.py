"""The warning about a slower path."""

import warnings

import pytest

from jaxint4.core import slow


def test_a_repeat_is_silent_and_does_not_make_other_warnings_repeat(monkeypatch):
    monkeypatch.setattr(slow, "_warned", set())
    with warnings.catch_warnings(record=True, action="default") as seen:
        for _ in range(3):
            warnings.warn("from elsewhere", stacklevel=1)
            slow.warn_once("a reason")
    assert [one.category for one in seen] == [UserWarning, slow.SlowPathWarning]


def test_a_repeat_raises_only_if_its_own_filter_says_so(monkeypatch):
    monkeypatch.setattr(slow, "_warned", {"strict", "lenient"})
    with warnings.catch_warnings(record=True, action="always") as seen:
        warnings.filterwarnings("error", ".*strict", slow.SlowPathWarning)
        slow.warn_once("lenient")
        with pytest.raises(slow.SlowPathWarning):
            slow.warn_once("strict")
    assert not seen
