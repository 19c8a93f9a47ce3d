"""Compare a pass that took shortcuts with plain passes of some of its rows."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from ..networks.running._batch import Batch
from ..networks.running._places import CallCounts
from ..networks.running._shortcuts import COUPLING_SLACK, are_close
from ..networks.sites._positions import ALL, Position
from ..networks.sites._reader import SiteValues

# For each layer, a function of its tensor of shape (row, position, unit).
Edits = Mapping[str, Callable[[Any], Any]]


class Pass(NamedTuple):
    """The work of one forward pass."""

    batch: Batch
    counts: CallCounts  # of the modules whose layers are counted from the last call
    edits: Edits = MappingProxyType({})
    positions: Collection[Position] = (ALL,)  # at which they are made
    visitor: Callable[[SiteValues], None] | None = None  # it is shown each layer

    def of_rows(self, rows: list[int]) -> "Pass":
        """Return a pass of some rows, with the edits that they get in this one."""
        origins = np.zeros(self.batch.n_rows, dtype=int)
        origins[rows] = np.arange(len(rows))

        def edit_in_batch(edit: Callable[[Any], Any], units: Any) -> Any:
            return edit(units[origins.tolist()])[rows]

        return self._replace(
            batch=self.batch.take(rows),
            edits={name: partial(edit_in_batch, e) for name, e in self.edits.items()},
            visitor=self.visitor and (lambda reading: None),
        )

    def keeping(self, layers: list[Any]) -> "Pass":
        """Return the pass, with a copy of each layer that it reads added to a list."""
        if (visitor := self.visitor) is None:
            return self

        def keep(reading: SiteValues) -> None:
            layers.append(reading.tensor.clone())
            visitor(reading)

        return self._replace(visitor=keep)


def row_axes(
    whole: Sequence[Any], n_rows: int, part: Sequence[Any], n_taken: int
) -> dict[int, int]:
    """Return the row axis of each tensor that has one in two passes, by its number."""
    axes = {}
    pairs = zip(whole, part, strict=True) if len(whole) == len(part) else ()
    for number, (of_whole, of_part) in enumerate(pairs):
        sizes = list(zip(of_whole.shape, of_part.shape, strict=False))
        if of_whole.is_floating_point() and (n_rows, n_taken) in sizes:
            axes[number] = sizes.index((n_rows, n_taken))
    return axes


def have_same_rows(
    whole: Sequence[Any],
    rows: Sequence[int],
    part: Sequence[Any],
    axes: Mapping[int, int],
) -> bool:
    """Tell whether the first rows of a plain pass are some rows of the whole batch."""
    return all(
        are_close(
            whole[number].movedim(axis, 0)[list(rows)],
            part[number].movedim(axis, 0)[: len(rows)],
            COUPLING_SLACK,
            by_row=True,
        )
        for number, axis in axes.items()
    )
