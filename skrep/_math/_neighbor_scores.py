"""What neighbours say about targets, and about each other."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import numpy as np
from scipy import sparse

from ._cpu._neighbors import MAX_CANDIDATES, NeighborIndex, Neighbors
from ._types import Array


class CellLosses:
    """Sums of |y − y_j|, or of mismatches, over all the rows j of a cell.

    Sorted values and running sums answer in O(log n), however large the cell is.
    """

    def __init__(self, cells: Array, y: Array, is_class: bool) -> None:
        self.is_class = is_class
        self.levels, ranks = np.unique(y, return_inverse=True)
        self.cells, cells = np.unique(cells, return_inverse=True)
        self.base = len(self.levels) + 1
        self.keys = np.sort(cells * self.base + ranks)
        self.starts = np.searchsorted(
            self.keys, np.arange(len(self.cells) + 1) * self.base
        )
        if not is_class:
            values = self.levels[self.keys % self.base]
            self.least = values[self.starts[:-1]]
            self.running = np.cumsum(
                np.append(0, values - self.least[self.keys // self.base])
            )

    def total(self, cells: Array, y: Array) -> Array:
        """Return the summed loss of each y against its cell; 0 for an empty cell."""
        cell = np.minimum(np.searchsorted(self.cells, cells), len(self.cells) - 1)
        start, stop = self.starts[cell], self.starts[cell + 1]

        def place(side: Literal["left", "right"]) -> Array:
            return self.keys.searchsorted(
                cell * self.base + self.levels.searchsorted(y, side)
            )

        split = place("left")
        if self.is_class:
            sums = stop - start - (place("right") - split)
        else:
            below = self.running[split] - self.running[start]
            above = self.running[stop] - self.running[split]
            sums = (y - self.least[cell]) * (2 * split - start - stop) - below + above
        return sums * (self.cells[cell] == cells)


def neighbor_errors(
    index: NeighborIndex,
    found: Iterable[Neighbors],
    known: Sequence[Array],
    truth: Sequence[Array],
    is_class: Sequence[bool],
    groups: Array | None = None,
) -> Array:
    """Return each query's mean loss against its neighbours, (n_queries, n_targets)."""
    points, n = index.point_of_row, len(index.points)
    kinds = list(zip(known, is_class, strict=True))
    by_point = [CellLosses(points, *kind) for kind in kinds]
    by_group = (
        [] if groups is None else [CellLosses(groups * n + points, *k) for k in kinds]
    )
    errors = np.empty((len(truth[0]), len(truth)))
    for part in found:
        query = part.block.start + part.query
        for i, y in enumerate(truth):
            losses = by_point[i].total(part.point, y[query])
            if groups is not None:
                losses -= by_group[i].total(groups[query] * n + part.point, y[query])
            errors[part.block, i] = np.bincount(part.query, part.share * losses)
    return np.maximum(errors, 0)


def chance_errors(
    known: Sequence[Array],
    truth: Sequence[Array],
    is_class: Sequence[bool],
    groups: Array | None = None,
) -> Array:
    """Return each query's mean loss against all rows outside its group."""
    errors = []
    for old, new, kind in zip(known, truth, is_class, strict=True):
        everyone = CellLosses(np.zeros(len(old), int), old, kind)
        losses, count = everyone.total(np.zeros(len(new), int), new), np.array(len(old))
        if groups is not None:
            losses -= CellLosses(groups, old, kind).total(groups, new)
            count = count - np.bincount(groups)[groups]
        errors.append(losses / count)
    return np.column_stack(errors)


def as_matrix(found: Neighbors, n_points: int) -> sparse.csr_array:
    """Return the shares of a block as a matrix of shape (n_queries, n_points)."""
    shape = (found.block.stop - found.block.start, n_points)
    return sparse.csr_array((found.share, (found.query, found.point)), shape=shape)


def own_neighbors(index: NeighborIndex, k: int) -> Iterator[sparse.csr_array]:
    """Yield, for each of the index's rows in turn, the shares of the other rows."""
    rows = np.arange(len(index.rows))
    for found in index.search(index.points[index.point_of_row], k, rows):
        yield as_matrix(found, len(index.points))


def shared_neighbors(a: NeighborIndex, b: NeighborIndex, k: int) -> tuple[float, float]:
    """Return the mean overlap of each row's k neighbours in two spaces.

    Ties are broken alike in both for the first value, and independently for the second.
    """
    # Rows that are copies of each other in both spaces make one cell, and fare alike.
    joint = a.point_of_row * len(b.points) + b.point_of_row
    _, firsts, sizes = np.unique(joint, return_index=True, return_counts=True)
    shares, members = [], []
    for index in (a, b):
        shares.append(
            sparse.vstack(list(own_neighbors(index, k)), format="csr")[firsts]
        )
        places = (index.point_of_row[firsts], np.arange(len(firsts)))
        members.append(sparse.csr_array((np.ones(len(firsts)), places)))
    totals, step = np.zeros(2), max(4 * MAX_CANDIDATES // len(firsts), 1)
    for start in range(0, len(firsts), step):
        left, right = (
            s[start : start + step] @ m for s, m in zip(shares, members, strict=True)
        )
        for i, both in enumerate([left.minimum(right), k * left.multiply(right)]):
            totals[i] += sizes[start : start + step] @ (
                both @ sizes - both.diagonal(start)
            )
    alike, apart = (totals / len(joint)).round(12).tolist()
    return alike, apart
