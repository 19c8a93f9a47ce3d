"""Check a faster way to do a job against the plain way, on the real work.

Batching, replay, ``logits_to_keep`` and resuming are such shortcuts. Each is checked at
its 1st, 4th and 16th use and so on. The check takes rows from the start, the middle and
the end of a full batch.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, Generic, TypeVar

T = TypeVar("T")
Way = TypeVar("Way")

# Batches of other sizes take other kernels, whose rounding a deep network amplifies.
# Rows that really depend on each other differ by far more than this many tolerances.
COUPLING_SLACK = 10


class ShortcutFailed(Exception):
    """A shortcut does not give what the plain way does."""


class StartOver(Exception):
    """A shortcut has failed, so what it gave earlier cannot be trusted."""


def attempts() -> Iterator[AbstractContextManager[None]]:
    """Yield contexts in which to do a whole job, until one has not to start over."""
    is_done = False

    @contextmanager
    def attempt() -> Iterator[None]:
        nonlocal is_done
        with suppress(StartOver):
            yield
            is_done = True

    while not is_done:
        yield attempt()


class Shortcuts(Generic[Way]):
    """The ways to do a job that have not failed, from the fastest to the plain one."""

    def __init__(self, ways: Iterable[Way]) -> None:
        self._ways = list(ways)
        self._n_uses = 0
        self._checked_kinds: set[Hashable] = set()

    @property
    def way(self) -> Way:
        """The fastest way that is left."""
        return self._ways[0]

    @property
    def is_plain(self) -> bool:
        """Whether only the plain way is left, which needs no check."""
        return len(self._ways) == 1

    def take(self, run: Callable[[bool], T], kinds: Iterable[Hashable] = ()) -> T:
        """Return ``run(is_checked)``, by the fastest way in which that does not fail.

        Work of a new kind is always checked, such as rows with far more padding.
        """
        kinds = set(kinds)
        while not self.is_plain:
            use = self._n_uses + 1
            is_due = use.bit_count() == 1 and use.bit_length() % 2 == 1  # a power of 4
            try:
                result = run(is_due or not kinds <= self._checked_kinds)
            except ShortcutFailed:
                self.give_up()
            else:
                self._n_uses += 1
                self._checked_kinds |= kinds
                return result
        return run(False)

    def give_up(self) -> None:
        """Go on by the next way. If this one has given results, start over."""
        was_used = self._n_uses > 0
        del self._ways[0]
        self._n_uses = 0
        self._checked_kinds = set()
        if was_used:
            raise StartOver


def spots(n_rows: int) -> list[int]:
    """Return the first, the middle and the last of some rows."""
    return sorted({0, n_rows // 2, n_rows - 1})


def are_close(
    found: Any, expected: Any, slack: float = 1, *, by_row: bool = False
) -> bool:
    """Tell whether two tensors differ by no more than their precision explains.

    With `by_row`, that must hold for each row of two matrices.
    """
    import torch

    if found.shape != expected.shape:
        return False
    if not expected.is_floating_point() or not expected.numel():
        return bool((found == expected).all())
    eps = torch.finfo(expected.dtype).eps
    if expected.dtype == torch.float32 and expected.is_cuda:
        eps = torch.finfo(torch.float16).eps  # convolutions there default to TF32
    # Half precision has too few digits to spare many of them.
    tolerance = min(200 * eps * slack, max(4 * eps, 2e-3 * slack), 0.05)
    found, expected = (
        tensor.cpu()
        .double()
        .nan_to_num(0, 0, 0)
        .reshape(len(tensor) if by_row else 1, -1)
        for tensor in (found, expected)
    )
    sizes = expected.norm(dim=1)
    # A row near 0 keeps the rounding of the larger values that it was made from.
    sizes = sizes.clamp(min=sizes.mean() / 4)
    return bool(((found - expected).norm(dim=1) <= tolerance * sizes).all())
