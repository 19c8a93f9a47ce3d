"""Progress bars."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from .._optional import require

T = TypeVar("T")


def progress(
    steps: Iterable[T], verbose: bool, label: str, total: int | None = None
) -> Iterable[T]:
    """Return `steps`, behind a progress bar if `verbose`."""
    if not verbose:
        return steps
    return require("tqdm.auto", "progress").tqdm(steps, desc=label, total=total)


@contextmanager
def counting(
    verbose: bool, label: str, total: int | None
) -> Iterator[Callable[..., Any]]:
    """Give a function to call after each step, which moves a bar if `verbose`."""
    if not verbose:
        yield lambda n_steps=1: None
        return
    with require("tqdm.auto", "progress").tqdm(desc=label, total=total) as bar:
        yield bar.update
