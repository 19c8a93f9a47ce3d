"""The owner of a layer's statistics, from which every stage of a study draws."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import replace
from operator import is_
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ._device import device_of
from ._memory import memory_limit
from ._moments import Moments, Pair, merge_moments, remove_moments, rough_moments
from ._rows import some_columns, work_dtype
from ._sequences import Sequences
from ._types import Array, Rows

T = TypeVar("T")

GRAM = (0, 0)  # XᵀX
CROSS = (0, 1)  # XᵀY

# Adding up one more cell costs about as much as multiplying this many rows.
ROWS_PER_CELL = 32
MAX_CELLS = 64

# XᵀX less some rows is accurate if each column keeps this share of its squares.
LEAST_SHARE_LEFT = 0.25


class Reading(NamedTuple):
    """What is asked of a pass over the rows."""

    others: Sequence[Rows]  # the views that follow the layer, such as its targets
    pairs: Sequence[Pair]
    dtype: Any
    has_extremes: bool = False

    def serves(self, asked: "Reading") -> bool:
        """Tell whether this pass gives all that another would."""
        return (
            len(asked.others) <= len(self.others)
            and all(map(is_, asked.others, self.others))
            and set(asked.pairs) <= set(self.pairs)
            and np.can_cast(asked.dtype, self.dtype)
            and asked.has_extremes <= self.has_extremes
        )


class LayerStatistics:
    """A layer, and the moments of any sets of its rows, for which XᵀX is found once.

    A stage first says which sets to `expect`. The rows are cut into the fewest cells of
    which each of those is a union, and one pass measures all cells. The moments of any
    set then come from adding cells, and from adding or subtracting the odd rows.
    """

    def __init__(self, X: Rows, weights: Array | None = None) -> None:
        self.X = X
        self.weights = weights
        self._cells: list[Array] = []
        self._cell_of_row = np.full(X.shape[0], -1, np.int8)  # -1 is in none
        self._reading: Reading | None = None
        self._by_cell: list[Moments] = []
        self._axes: tuple[Array, Any] | None = None

    def weighted(self, weights: Array | None) -> "LayerStatistics":
        """Return the statistics of the same layer under some weights of its rows."""
        return self if weights is self.weights else LayerStatistics(self.X, weights)

    def of_means(self) -> "LayerStatistics":
        """Return those of the means of a layer of sequences, and any other's own."""
        return LayerStatistics(self.X.means) if isinstance(self.X, Sequences) else self

    def of_columns(self, columns: slice) -> "LayerStatistics":
        """Return those of a range of the columns, with any XᵀX that is known."""
        part = copy(self)
        part.X = some_columns(self.X, columns)
        part._reading, part._by_cell, part._axes = None, [], None
        if self._reading is not None and GRAM in self._reading.pairs:
            part._reading = Reading((), [GRAM], self._reading.dtype)
            part._by_cell = [_in_columns(cell, columns) for cell in self._by_cell]
        return part

    def expect(
        self, *stages: Iterable[Array], dtype: Any = np.float64, reserved: float = 0.0
    ) -> None:
        """Cut cells for as many stages of sets as fit, unless some are measured.

        Their XᵀX is kept in `dtype`, beside `reserved` bytes for other work.
        """
        if self._reading is not None and GRAM in self._reading.pairs:
            return
        n_rows, width = self.X.shape
        limit = memory_limit(device_of(self.X))
        room = max(limit / 4, limit - reserved)
        fitting = room / (np.dtype(dtype).itemsize * min(n_rows, width) ** 2)
        most = max(min(n_rows / ROWS_PER_CELL, fitting, MAX_CELLS), 1)

        is_used = np.zeros(n_rows, bool)
        codes = np.zeros(n_rows, np.int16)
        for number, sets in enumerate(stages):
            finer: Array | None = codes
            for rows in sets:
                is_used[rows] |= number == 0
                finer = None if finer is None else _split_by(finer, rows, most + 1)
                if finer is None and number:
                    break
            if finer is None or np.count_nonzero(np.bincount(finer[is_used])) > most:
                break
            codes = finer
        present = np.flatnonzero(np.bincount(codes[is_used]))
        self._cells = [np.flatnonzero(is_used & (codes == code)) for code in present]
        self._cell_of_row = np.full(n_rows, -1, np.int8)
        for number, cell in enumerate(self._cells):
            self._cell_of_row[cell] = number
        self._reading, self._by_cell = None, []

    def moments(
        self,
        rows: Array,
        *others: Rows,
        pairs: Sequence[Pair] = (),
        dtype: Any = None,
        extremes: bool = False,
    ) -> Moments:
        """Do what `moments_of` does for the layer and some `others`, as its views.

        The products may be the owner's own, and must not be changed.
        """
        asked = Reading(others, pairs, dtype or work_dtype(self.X), extremes)
        repeats = np.bincount(rows, minlength=len(self._cell_of_row))
        sizes = np.array([len(cell) for cell in self._cells], int)
        counts = np.bincount(self._cell_of_row[repeats > 0] + 1, None, len(sizes) + 1)
        is_chosen = 2 * counts[1:] > sizes
        are_whole = (counts[1:] == sizes)[is_chosen].all()

        only_gram = Reading((), [GRAM], asked.dtype)
        would_lose_gram = self._has(only_gram) and not self._has(asked)
        if are_whole and not would_lose_gram:
            return self._of_cells(is_chosen, repeats, asked)
        if GRAM not in pairs or not is_chosen.any():
            return self._read(rows, asked)

        # Only XᵀX comes from the cells. Subtraction could not give extremes, nor tell
        # exactly that a column is constant.
        whole = self._of_cells(is_chosen, repeats, only_gram)
        own = self._read(rows, asked._replace(pairs=[p for p in pairs if p != GRAM]))
        is_live = own.inverse_scale(0) > 0
        if (own.squares[0] < LEAST_SHARE_LEFT * whole.squares[0])[is_live].any():
            return self._read(rows, asked)
        surplus = np.flatnonzero(self._rows_in(is_chosen) & (repeats == 0))
        if len(surplus):
            whole = remove_moments(whole, self._read(surplus, only_gram))
        return replace(own, products=own.products | whole.products)

    def axes_of(self, rows: Array, find: Callable[[], T]) -> T:
        """Return ``find()``, the axes of some rows. Those of the last rows are kept."""
        if self._axes is None or not np.array_equal(self._axes[0], rows):
            self._axes = None  # or two sets of axes are alive
            self._axes = rows, find()
        return self._axes[1]

    def _has(self, asked: Reading) -> bool:
        return self._reading is not None and self._reading.serves(asked)

    def _of_cells(self, is_chosen: Array, repeats: Array, asked: Reading) -> Moments:
        """Return the moments of some cells, and of any rows that these leave out."""
        parts = []
        if is_chosen.any():
            if not self._has(asked):
                self._by_cell = []  # or two sets of cells are alive
                self._by_cell = self._measure(self._cells, asked)
                self._reading = asked
            parts = [_only(self._by_cell[i], asked) for i in np.flatnonzero(is_chosen)]
        more = (repeats - self._rows_in(is_chosen)).clip(min=0)
        if more.any():
            parts += self._measure([np.repeat(np.arange(len(more)), more)], asked)
        return merge_moments(parts)

    def _rows_in(self, is_chosen: Array) -> Array:
        """Tell which rows are in some cells."""
        return np.append(is_chosen, False)[self._cell_of_row]

    def _read(self, rows: Array, asked: Reading) -> Moments:
        return merge_moments(self._measure([rows], asked))

    def _measure(self, sets: list[Array], asked: Reading) -> list[Moments]:
        # All rows are read by slices, which is faster than by their numbers.
        n_rows = self.X.shape[0]
        are_all = [len(rows) == n_rows and (np.diff(rows) > 0).all() for rows in sets]
        return rough_moments(
            [self.X, *asked.others],
            asked.pairs,
            [
                None if is_all else rows
                for rows, is_all in zip(sets, are_all, strict=True)
            ],
            weights=self.weights,
            dtype=asked.dtype,
            extremes=asked.has_extremes,
        )


def _only(moments: Moments, asked: Reading) -> Moments:
    """Return as much of some moments as is asked for."""
    n_views = 1 + len(asked.others)
    return replace(
        moments,
        means=moments.means[:n_views],
        squares=moments.squares[:n_views],
        products={pair: moments.products[pair] for pair in asked.pairs},
        extremes=moments.extremes if asked.has_extremes else None,
    )


def _in_columns(moments: Moments, columns: slice) -> Moments:
    """Return the moments of some columns of the first view."""
    return Moments(
        moments.count,
        moments.weight,
        (moments.means[0][columns],),
        (moments.squares[0][columns],),
        {GRAM: moments.products[GRAM][columns, columns]},
    )


def _split_by(codes: Array, rows: Array, most: float) -> Array | None:
    """Return cells that also tell `rows` from the others, or None of over `most`."""
    keys = 2 * codes
    keys[rows] += 1
    is_present = np.bincount(keys) > 0
    if is_present.sum() > most:
        return None
    return (is_present.cumsum() - 1).astype(codes.dtype)[keys]
