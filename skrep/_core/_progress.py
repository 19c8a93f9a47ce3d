"""Progress bars: one over a job's main steps, and others within a slow step."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from .._optional import require

T = TypeVar("T")

# A bar within a step appears once its work has taken this many seconds.
INNER_DELAY = 1.0

_is_watched: ContextVar[bool] = ContextVar("is_watched", default=False)


def _bar(*steps: Iterable[Any], **options: Any) -> Any:
    return require("tqdm.auto", "progress").tqdm(*steps, **options)


def progress(
    steps: Iterable[T], verbose: bool, label: str, total: int | None = None
) -> Iterable[T]:
    """Return `steps`, behind a progress bar if `verbose`."""
    return _bar(steps, desc=label, total=total) if verbose else steps


@contextmanager
def watched(verbose: bool) -> Iterator[None]:
    """Let `inner_progress` show its bars within a block, if `verbose`."""
    token = _is_watched.set(verbose or _is_watched.get())
    try:
        yield
    finally:
        _is_watched.reset(token)


def inner_progress(
    steps: Iterable[T], label: str, total: int | None = None
) -> Iterable[T]:
    """Return `steps`, behind a passing bar if they are `watched` and slow."""
    if not _is_watched.get():
        return steps
    return _bar(steps, desc=label, total=total, leave=False, delay=INNER_DELAY)


@contextmanager
def counting(
    verbose: bool, label: str, total: int | None
) -> Iterator[Callable[..., Any]]:
    """Give a function to call after each step, which moves a bar if `verbose`."""
    if not verbose:
        yield lambda n_steps=1: None
        return
    with _bar(desc=label, total=total) as bar:
        yield bar.update
