"""Ignore the warnings of one thread for a while."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

_is_quiet: ContextVar[bool] = ContextVar("is_quiet", default=False)


class _AllWhileQuiet(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return _is_quiet.get()


class _QuietWarning(Warning, metaclass=_AllWhileQuiet):
    """A category that holds every warning of a quiet thread, and none of any other."""


@contextmanager
def quietly() -> Iterator[None]:
    """Ignore this thread's warnings.

    ``catch_warnings`` swaps the filters of the whole process. Two threads that overlap
    in it put back each other's, and may leave all warnings off for good.
    """
    entry = ("ignore", None, _QuietWarning, None, 0)
    filters: Any = warnings.filters
    filters.insert(0, entry)
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)
        with suppress(ValueError):  # another thread may have reset the filters
            filters.remove(entry)
