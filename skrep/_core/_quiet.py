"""Ignore the warnings of one thread for a while, or those that it has given before."""

import re
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

_is_quiet: ContextVar[bool] = ContextVar("is_quiet", default=False)
_seen: ContextVar[set[str] | None] = ContextVar("seen", default=None)


class _AllWhileQuiet(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return _is_quiet.get()


class _QuietWarning(Warning, metaclass=_AllWhileQuiet):
    """A category that holds every warning of a quiet thread, and none of any other."""


class _Repeated:
    """Stands in a filter for the regular expression of the messages that were seen."""

    pattern = "(?!)"  # what scikit-learn hands to its workers, which matches nothing

    def match(self, message: str) -> bool:
        """Tell whether a message has come before, apart from its numbers."""
        if (seen := _seen.get()) is None:
            return False
        words = re.sub(r"[\W\d]+", " ", message)
        is_repeated = words in seen
        seen.add(words)
        return is_repeated


def quietly() -> AbstractContextManager[None]:
    """Ignore this thread's warnings."""
    return _ignoring(None, _QuietWarning, _is_quiet, True)


def without_repeats(seen: set[str]) -> AbstractContextManager[None]:
    """Ignore this thread's warnings if they were `seen`, and note the others."""
    return _ignoring(_Repeated(), Warning, _seen, seen)


@contextmanager
def _ignoring(
    message: Any, category: type, switch: ContextVar[Any], value: Any
) -> Iterator[None]:
    """Add a filter that acts only in the thread which has set a switch.

    ``catch_warnings`` swaps the filters of the whole process. Two threads that overlap
    in it put back each other's, and may leave all warnings off for good.
    """
    entry = ("ignore", message, category, None, 0)
    filters: Any = warnings.filters
    filters.insert(0, entry)
    token = switch.set(value)
    try:
        yield
    finally:
        switch.reset(token)
        with suppress(ValueError):  # another thread may have reset the filters
            filters.remove(entry)
