"""Progress bars."""

from collections.abc import Iterable
from typing import TypeVar

from .._optional import require

T = TypeVar("T")


def progress(
    steps: Iterable[T], verbose: bool, label: str, total: int | None = None
) -> Iterable[T]:
    """Return `steps`, behind a progress bar if `verbose`."""
    if not verbose:
        return steps
    return require("tqdm.auto", "progress").tqdm(steps, desc=label, total=total)
