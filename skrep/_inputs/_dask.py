"""Rows that stay on a Dask cluster: functions go to chunks, and summaries return.

A ridge study reads the rows twice: once for the moments, and once to score held-out
rows. Readouts, and leaving out rows or groups, add passes in each fold.

For 100 million rows of 4,096 columns, each chunk sends 134 MB of moments for each
fold, and the client holds about 14 GB of targets, controls and folds.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from .._core._rows import Derived, RemoteRows
from .._core._types import Array, Rows
from .._optional import require

# The number of summaries that one task merges.
FAN_IN = 4


@dataclass(frozen=True, eq=False)
class DaskRows(RemoteRows):
    """A 2-D Dask array in chunks of whole rows."""

    array: Any

    @property
    def shape(self) -> tuple[int, int]:
        """The number of rows and of columns."""
        return self.array.shape

    @property
    def dtype(self) -> np.dtype:
        """The type of the values."""
        return self.array.dtype

    def __getitem__(self, rows: Any) -> "DaskRows":
        return DaskRows(self.array[rows])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.array.compute(), dtype)

    def _chunks_of(self, view: Rows | None) -> list[Any]:
        """Cut a view of the same rows where this array is cut."""
        sizes = self.array.chunks[0]
        if isinstance(view, DaskRows):
            return list(view.array.rechunk((sizes, -1)).to_delayed().ravel())
        delayed = require("dask", "dask").delayed
        return [
            view if view is None else delayed(view[start:stop], traverse=False)
            for start, stop in pairwise(np.cumsum([0, *sizes]))
        ]

    def reduce_chunks(
        self,
        views: Sequence[Rows | None],
        jobs_within: Callable[[int, int], Iterable[tuple[int, Callable[..., Any]]]],
        merge: Callable[[Sequence[Any]], Any],
    ) -> list[Any]:
        """Run each job on the chunks that hold its rows, and merge in a tree."""
        dask = require("dask", "dask")
        bounds = pairwise(np.cumsum([0, *self.array.chunks[0]]))
        parts = defaultdict(list)
        for span, *chunks in zip(bounds, *map(self._chunks_of, views), strict=True):
            for i, job in jobs_within(*span):
                parts[i].append(dask.delayed(job)(*chunks))
        roots = []
        for _, level in sorted(parts.items()):
            while len(level) > 1:
                starts = range(0, len(level), FAN_IN)
                level = [dask.delayed(merge)(level[i : i + FAN_IN]) for i in starts]
            roots.append(level[0])
        return list(dask.compute(*roots))

    def derive(self, rows: Derived) -> "DaskRows":
        """Return derived rows as a new array on the cluster."""
        dask, da = require("dask", "dask"), require("dask.array", "dask")
        recipe = dask.delayed(replace(rows, sources=()), traverse=False)
        pieces = zip(
            self.array.chunks[0], *map(self._chunks_of, rows.sources), strict=True
        )
        blocks = [
            da.from_delayed(
                dask.delayed(_evaluate)(recipe, *chunks), (n, rows.width), rows.dtype
            )
            for n, *chunks in pieces
        ]
        return DaskRows(da.concatenate(blocks))

    def sliding(
        self, function: Callable[[Array], Array], rows: Array, reach: int, dtype: Any
    ) -> "DaskRows":
        """Return what `function` makes of `rows`, when each needs `reach` before it."""
        dask, da = require("dask", "dask"), require("dask.array", "dask")
        step = max(*self.array.chunks[0], reach)
        windows = (
            self.array[rows[start : start + step + reach]]
            for start in range(0, len(rows) - reach, step)
        )
        blocks = [
            da.from_delayed(
                dask.delayed(function)(window),
                (len(window) - reach, self.shape[1]),
                dtype,
            )
            for window in windows
        ]
        return DaskRows(da.concatenate(blocks))


def _evaluate(recipe: Derived, *chunks: Rows) -> Array:
    return np.asarray(replace(recipe, sources=chunks))


def checked_rows(array: Any, check: Callable[[Array, int], Array]) -> DaskRows:
    """Flatten a Dask array; workers call ``check(chunk, first_row)`` as they read."""
    if not hasattr(array, "reshape"):
        raise TypeError(
            "skrep cannot read the arrays of Dask's experimental query planning. Set "
            "'array.query-planning' to False before dask.array is imported."
        )
    sizes = tuple(size for size in array.chunks[0] if size)
    flat = array.rechunk((sizes, *array.shape[1:])).reshape(array.shape[0], -1)
    flat = flat.rechunk((sizes, -1))
    starts = np.cumsum([0, *sizes])

    def checked(chunk: Array, block_id: tuple[int, int]) -> Array:
        return check(chunk, starts[block_id[0]])

    return DaskRows(flat.map_blocks(checked, meta=np.empty((0, 0), flat.dtype)))
