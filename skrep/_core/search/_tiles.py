"""Lower bounds on the distances from a block of queries to all points, tile by tile.

A bound is ‖x‖² − 2·q·x with the rounding error taken off. Only the minimum of each run
of points is looked at, unless the run may hold a neighbour.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from .._device import beside, device_of, is_accelerator, namespace, to_host
from .._linalg import blas_matmul_into, matmul
from .._types import Array, Matrix
from ._pruning import Pruner

T = TypeVar("T")

POINT_BLOCK = 2048
ACCELERATOR_POINT_BLOCK = 2**14
RUN_LENGTH = 64  # a power of 2
FAR_AWAY = 1e30
MAX_BOUNDS_READ = 2**25
N_RESTING_BLOCKS = 4

# A strip that keeps no tiles covers this many points.
LONG_STRIP = 2**16

# The table of all minima between points takes 256 MB at this many.
MAX_MIRRORED_POINTS = 2**16


class Strip(NamedTuple):
    """The bounds from some queries to consecutive runs of points."""

    minima: Matrix  # (n_runs, n_queries)
    # Maps ascending runs, and a query for each, to bounds of shape (n, run_length).
    read: Callable[[Matrix, Matrix], Matrix]
    first_point: int
    run_length: int
    # Whether the minima are near the distances to points that are not barred.
    is_tight: bool

    def within(self, limit: Matrix) -> tuple[Array, Array, Array] | None:
        """Return the queries, points and bounds of the pairs up to a query's limit.

        Returns None if the limits rule out too little.
        """
        runs, askers = _places_of(self.minima <= limit)
        run_length = self.run_length
        if len(runs) * run_length > MAX_BOUNDS_READ:
            return None
        values = self.read(runs, askers)
        hits, places = _places_of(values <= limit[askers, None])
        points = self.first_point + runs[hits] * run_length + places
        return to_host(askers[hits]), to_host(points), to_host(values[hits, places])

    def most_promising(self, count: int) -> tuple[Array, Array, Array]:
        """Return each query's best point in its best runs, and which are not barred."""
        count = min(count, len(self.minima))
        by_query = np.ascontiguousarray(self.minima.T)
        runs = by_query.argpartition(count - 1, axis=1)[:, :count].ravel()
        askers = np.arange(len(runs)) // count
        order = runs.argsort()
        values = self.read(runs[order], askers[order])[order.argsort()]
        points = self.first_point + runs * self.run_length + values.argmin(axis=1)
        return askers, points, np.isfinite(values.min(axis=1))


def _places_of(is_true: Matrix) -> tuple[Matrix, Matrix]:
    """Return the rows and columns of the true entries. A flat search is faster."""
    (places,) = namespace(is_true).nonzero(is_true.reshape(-1))
    return places // is_true.shape[1], places % is_true.shape[1]


@dataclass(frozen=True, eq=False)
class Tiles:
    """The plain way to bound distances. `read` gives the operand of some points."""

    read: Callable[[slice], Any]
    n_points: int
    dtype: type[np.floating]
    pruner: Pruner | None = None

    def strips(
        self, block: slice, right: Array, barred: sparse.coo_array | None, k: int
    ) -> Iterator[Strip]:
        """Yield the bounds for a block of queries, infinite for barred pairs."""
        run_length = int(
            np.clip(min(self.n_points, POINT_BLOCK) // (4 * k), 1, RUN_LENGTH)
        )
        is_large = is_accelerator(device_of(right))
        step = ACCELERATOR_POINT_BLOCK if is_large else POINT_BLOCK
        step -= step % run_length
        for start in range(0, self.n_points, step):
            left = self.read(slice(start, start + step))
            runs = _tile(left, right, start, barred, run_length)
            minima = namespace(runs).min(runs, axis=1)
            yield Strip(
                minima, partial(_look_up, runs), start, run_length, is_tight=True
            )


@dataclass(frozen=True, eq=False)
class SparingTiles(Tiles):
    """Keeps only the minima, and multiplies the few runs that matter a second time.

    That allows two savings. The points may be pruned. And if the queries are points
    themselves, `table` holds the minima of all of them, from half of the tiles.
    """

    table: Array | None = None  # (n_runs, n_points)
    point_of_query: Array | None = None

    def strips(
        self, block: slice, right: Array, barred: sparse.coo_array | None, k: int
    ) -> Iterator[Strip]:
        """Yield the bounds for a block of queries, infinite for barred pairs."""
        for first in range(0, self.n_points, LONG_STRIP):
            if self.table is not None and self.point_of_query is not None:
                minima = self.table.take(self.point_of_query[block], axis=1)
            else:
                starts = range(
                    first, min(first + LONG_STRIP, self.n_points), POINT_BLOCK
                )
                minima = np.vstack(
                    [self._minima(block_start, right, barred) for block_start in starts]
                )
            read = partial(self._multiply_runs, first, right, barred)
            yield Strip(minima, read, first, RUN_LENGTH, is_tight=False)

    def _minima(
        self, start: int, right: Array, barred: sparse.coo_array | None
    ) -> Array:
        left = self.read(slice(start, start + POINT_BLOCK))
        return _tile(left, right, start, barred, RUN_LENGTH).min(axis=1)

    def _multiply_runs(
        self,
        first: int,
        right: Array,
        barred: sparse.coo_array | None,
        runs: Array,
        askers: Array,
    ) -> Array:
        values = np.full((len(runs), RUN_LENGTH), np.inf, self.dtype)
        edges = np.flatnonzero(np.diff(runs, prepend=-1, append=-1)).tolist()
        for low, high in pairwise(edges):
            start = first + int(runs[low]) * RUN_LENGTH
            left = self.read(slice(start, start + RUN_LENGTH))
            values[low:high, : len(left)] = matmul(right[askers[low:high]], left.T)
        if barred is not None and len(runs):
            keys = runs * len(right) + askers
            order = keys.argsort()
            barred_runs, places = np.divmod(barred.col.astype(int) - first, RUN_LENGTH)
            wanted = barred_runs * len(right) + barred.row
            found = order[
                keys.searchsorted(wanted, sorter=order).clip(max=len(keys) - 1)
            ]
            is_read = keys[found] == wanted
            values[found[is_read], places[is_read]] = np.inf
        return values


class Strategies:
    """The ways that a search may go: fast ones that may fail, and a safe one."""

    def __init__(self, fast: list[Tiles | KDTree], safe: Tiles) -> None:
        self.fast = fast
        self.safe = safe
        self.has_failed = False
        # Ways that have failed are not tried again before this query.
        self._rests_until: dict[Tiles | KDTree, int] = {}

    def first_success(
        self,
        attempt: Callable[[Tiles | KDTree], T | None],
        block: slice,
        block_size: int,
    ) -> T | None:
        """Try each way on a block of queries, and return the first result."""
        rested = [w for w in self.fast if self._rests_until.get(w, 0) <= block.start]
        for way in [*rested, self.safe]:
            if (found := attempt(way)) is not None:
                return found
            self.has_failed = True
            self._rests_until[way] = block.stop + N_RESTING_BLOCKS * block_size
        return None


def mirrored_minima(operand: Array, teams: Array) -> Array:
    """Return each run's least bound for each point as a query, from half of the tiles.

    Points that have the same number in `teams` are barred from each other, unless it is
    negative.
    """
    n_points, width = operand.shape
    n_runs = -(-n_points // RUN_LENGTH)
    # With both squared lengths in the product, a tile serves in both directions. Rows
    # that only fill up the last run are infinitely far away.
    lefts = np.zeros((n_runs * RUN_LENGTH, width + 1), operand.dtype)
    lefts[:n_points, :width] = operand
    lefts[n_points:, -2] = FAR_AWAY
    lefts[:, -1] = 1
    lengths = lefts[:, -2]
    (in_teams,) = np.nonzero(teams >= 0)
    shape = (len(lefts), max(teams.max(), 0) + 1)
    members = sparse.csr_array(
        (np.ones(len(in_teams)), (in_teams, teams[in_teams])), shape
    )

    table = np.empty((n_runs, len(lefts)), operand.dtype)
    buffer = np.empty(POINT_BLOCK**2, operand.dtype)
    for start in range(0, len(lefts), POINT_BLOCK):
        # The columns take the runs' first points, then their second, and so on. Minima
        # across a tile are then as fast as minima down it.
        points = np.arange(start, min(start + POINT_BLOCK, len(lefts)))
        columns = points.reshape(-1, RUN_LENGTH).T.ravel()
        right = lefts[columns]
        right[:, :-2] *= -2
        right[:, -2:] = right[:, [-1, -2]]
        tile_members = members[columns].T.tocsr()
        for first in range(0, start + 1, POINT_BLOCK):
            rows = slice(first, min(first + POINT_BLOCK, len(lefts)))
            tile = buffer[: (rows.stop - first) * len(points)].reshape(-1, len(points))
            blas_matmul_into(lefts[rows], right.T, tile)
            tile[(members[rows] @ tile_members).nonzero()] = np.inf
            down = tile.reshape(-1, RUN_LENGTH, len(points)).min(axis=1)
            table[first // RUN_LENGTH : rows.stop // RUN_LENGTH, columns] = (
                down - lengths[columns]
            )
            while tile.shape[1] > len(points) // RUN_LENGTH:
                tile = np.minimum(*np.hsplit(tile, 2))
            table[points[::RUN_LENGTH] // RUN_LENGTH, rows] = tile.T - lengths[rows]
    return table


def _tile(
    left: Any, right: Any, start: int, barred: sparse.coo_array | None, run_length: int
) -> Any:
    """Return the bounds for the points from `start` on, as (run, point, query)."""
    n_points = len(left)
    if n_points % run_length:  # filled up with the last point, and then barred
        rows = np.arange(n_points + -n_points % run_length).clip(max=n_points - 1)
        left = left[beside(rows, left)]
    tile = matmul(left, right.T)
    tile[n_points:] = np.inf
    if barred is not None:
        is_inside = (barred.col >= start) & (barred.col < start + n_points)
        rows = beside(barred.col[is_inside] - start, tile)
        tile[rows, beside(barred.row[is_inside], tile)] = np.inf
    return tile.reshape(-1, run_length, len(right))


def _look_up(tile: Matrix, runs: Matrix, askers: Matrix) -> Matrix:
    return tile[runs, :, askers]
