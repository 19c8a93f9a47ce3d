"""Exact nearest neighbours.

Copies of a row are stored as one point. Tiles of float32 products give a lower bound
on every distance, with the rounding error taken off; the few points that the bounds
cannot rule out are then measured in float64. In a few columns, a k-d tree finds those
points faster.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from .._device import (
    as_type,
    beside,
    device_of,
    is_accelerator,
    is_tensor,
    namespace,
    to_host,
    zeros,
)
from .._linalg import matmul, sums_of_squares
from .._memory import float64_bytes
from .._moments import Moments, moments_of
from .._rows import (
    blocks_of,
    cached_blocks,
    map_rows,
    read,
    row_blocks,
    unit_rows,
)
from .._types import Array, Matrix, Rows
from ._pruning import Pruner, products_of_pairs
from ._tiles import (
    MAX_MIRRORED_POINTS,
    POINT_BLOCK,
    SparingTiles,
    Strategies,
    Tiles,
    mirrored_minima,
)
from ._tree import pairs_in_tree, suits_a_tree

QUERY_BLOCK = 1024
# For a GPU, a tree, and tiles that multiply each run once for each block.
LARGE_QUERY_BLOCK = 4096
FIRST_BLOCK = 256  # it shows what the others can be spared

# A search can spare work on points of this many columns, for this many neighbours.
MIN_SPARING_WIDTH = 192
MAX_SPARING_NEIGHBORS = 16
MAX_CANDIDATES = 2**21  # for one block of queries

CROWD = 4096  # this many close calls around one point are settled together

# Squared distances that differ by less than this share are tied.
TIE = 1e-10

# Measuring one pair costs what float64 adds to the tiles of this many points: for
# distances, and for cosines.
POINTS_PER_MEASURING = {False: 200, True: 1000}


class Neighbors(NamedTuple):
    """The nearest points to a block of queries, sorted by query and distance."""

    block: slice
    query: Array  # counted from the start of the block
    point: Array
    squared: Array  # the squared distance; equal for all that tie for the last place
    share: Array  # the weight of each of the point's rows; a query's add up to 1


def index_memory(n_rows: int, width: int) -> float:
    """Estimate the bytes that an index takes."""
    return float64_bytes(n_rows * width, n_copies=3)


def expand_ranges(starts: Array, lengths: Array) -> tuple[Array, Array]:
    """Return the range that each position belongs to, and the positions themselves."""
    owner = np.repeat(np.arange(len(starts)), lengths)
    return owner, np.arange(len(owner)) + (starts - lengths.cumsum() + lengths)[owner]


def rank_within(owner: Array) -> Array:
    """Return the place of each entry in its run of a sorted array."""
    return np.arange(len(owner)) - np.searchsorted(owner, owner)


class NeighborIndex:
    """Rows to search, by Euclidean distance or by cosine."""

    def __init__(
        self,
        X: Rows,
        *,
        cosine: bool = False,
        standardize: bool = False,
        name: str = "X",
    ) -> None:
        moments = moments_of([X], [], dtype=float if standardize else None)
        variances = self._set_scales(X, moments, cosine, standardize, name)
        values = _values_of(X)
        if cosine:
            self._check_directions(values)
        self._set_points(number_distinct_rows(values))
        self.points = values[self.rows[self.starts]]

        self.centre = np.zeros(X.shape[1])
        if cosine:
            blocks = [values[block] for block in blocks_of(X)]
            sums = sum(self._embed(block).sum(0) for block in blocks)
            self.centre = to_host(sums) / len(values)
            variances = to_host(sum(sums_of_squares(self._embed(b), 0) for b in blocks))
        self.distance_shares = variances / (variances.sum() or 1)
        self.single = self._operand(self.points, np.float32)

    def __getstate__(self) -> dict[str, Any]:
        """Return the attributes as arrays, so that no device is needed to load them."""
        return {name: to_host(value) for name, value in vars(self).items()}

    def _set_points(self, point_of_row: Array) -> None:
        """Note which rows each distinct point stands for."""
        self.point_of_row = point_of_row
        self.rows = np.argsort(point_of_row, kind="stable")  # point by point
        self.counts = np.bincount(point_of_row)
        self.starts = self.counts.cumsum() - self.counts

    def _set_scales(
        self, X: Rows, moments: Moments, cosine: bool, standardize: bool, name: str
    ) -> Array:
        """Settle how rows are centred and scaled, and return the columns' variances."""
        self.cosine = cosine
        self.name = name
        self.mean = (
            moments.means[0] if standardize or not cosine else np.zeros(X.shape[1])
        )
        self.scale = moments.inverse_scale(0, standardize=standardize)
        if cosine and not standardize:
            self.scale = np.ones(X.shape[1])
        variances = moments.squares[0] * self.scale**2 / X.shape[0]
        # Constant columns add the same to all of a query's distances, so come last.
        self.constant = (self.scale == 0) & (not standardize)
        # Distances are found in this unit, so that float32 can hold their squares.
        self.unit = 1.0 if cosine else float(np.sqrt(variances.sum())) or 1.0
        self.scale = self.scale / self.unit
        return variances

    def _check_directions(self, X: Matrix) -> None:
        problem = "equals the mean" if self.mean.any() else "is all zeros"
        for block in blocks_of(X):
            unit_rows(self._scaled(X[block]), self.name, problem, block.start)

    def _scaled(self, rows: Matrix) -> Matrix:
        placed = rows - beside(self.mean, rows)
        placed *= beside(self.scale, rows)
        return placed

    def _embed(self, rows: Matrix) -> Matrix:
        if not self.cosine:
            return self._scaled(rows)
        return unit_rows(self._scaled(rows), self.name) - beside(self.centre, rows)

    def _rounding(self, dtype: type[np.floating]) -> float:
        """Return γ: a squared distance from products errs by at most γ(‖q‖² + ‖x‖²)."""
        return (len(self.scale) + 8) * float(np.finfo(dtype).eps)

    def _operand(self, points: Matrix, dtype: type[np.floating]) -> Matrix:
        """Return each point x with a last column of (1 − γ)‖x‖²."""
        operand = zeros((len(points), points.shape[1] + 1), dtype, device_of(points))
        for block in cached_blocks(points):
            operand[block, :-1] = placed = self._embed(points[block])
            operand[block, -1] = sums_of_squares(placed, 1) * (
                1 - self._rounding(dtype)
            )
        return operand

    def _gaps(self, a: Matrix, b: Matrix) -> Matrix:
        if self.cosine:
            return self._embed(a) - self._embed(b)
        return (as_type(a, float) - b) * beside(self.scale, a)

    def _settle(
        self, queries: Matrix, query: Array, point: Array, squared: Array, error: Array
    ) -> None:
        """Measure again, in place, the squared distances whose error could matter."""
        unsure = np.flatnonzero(error > TIE / 4 * squared)
        # Near-copies of a row are all close calls with each other. Products about one
        # of them are accurate enough, and far cheaper than measuring every pair.
        anchors = np.full(len(queries), len(self.points))
        np.minimum.at(anchors, query[unsure], point[unsure])
        anchors = anchors[query[unsure]]
        left = np.ones(len(unsure), dtype=bool)
        for anchor in np.flatnonzero(np.bincount(anchors) > CROWD):
            pairs = unsure[crowd := anchors == anchor]
            (a, i), (b, j) = (_distinct(side[pairs]) for side in (query, point))
            a, b = (
                self._gaps(rows, self.points[anchor : anchor + 1])
                for rows in (queries[a], self.points[b])
            )
            norms = to_host(sums_of_squares(a, 1)[i] + sums_of_squares(b, 1)[j])
            squared[pairs] = norms - 2 * to_host(matmul(a, b.T)[i, j])
            left[crowd] = self._rounding(np.float64) * norms > TIE / 4 * squared[pairs]
        for block in cached_blocks(queries, unsure[left]):
            gaps = self._gaps(queries[query[block]], self.points[point[block]])
            squared[block] = to_host(sums_of_squares(gaps, 1))

    def _candidates(
        self,
        queries: Matrix,
        block: slice,
        k: int,
        barred: sparse.coo_array | None,
        way: Tiles | KDTree,
    ) -> tuple[Array, Array, Array] | None:
        """Return pairs that include all the nearest, or None if they are too many."""
        placed = self._embed(queries)
        if isinstance(way, Tiles):
            found = self._pairs_in_tiles(placed, block, k, barred, way)
        else:
            found = pairs_in_tree(way, placed, k, barred, TIE)
        if found is None:
            return None
        query, point, squared, error = found
        self._settle(queries, query, point, squared, error)
        return _nearest_first(query, point, squared, k, self._floor)

    def _pairs_in_tiles(
        self,
        placed: Matrix,
        block: slice,
        k: int,
        barred: sparse.coo_array | None,
        tiles: Tiles,
    ) -> tuple[Array, Array, Array, Array] | None:
        """Return the queries, points, squared distances and errors of some pairs."""
        xp = namespace(placed)
        dtype = tiles.dtype
        pruner = tiles.pruner
        gamma = self._rounding(dtype)
        norms = sums_of_squares(placed, 1)
        n_queries, n_points = len(placed), len(self.points)
        if dtype == np.float32 and (gamma > 0.01 or norms.max() > 1e30):
            return None
        most = MAX_CANDIDATES if n_queries > 1 else np.inf
        if dtype == np.float32 and pruner is None:
            # Past this many, tiles in float64 are faster than measuring each pair.
            most = min(most, n_queries * (4 * k + 64 + n_points // 64))
        right = _as_right_factor(placed, dtype)
        short = (
            right if pruner is None else _as_right_factor(pruner.shorten(placed), dtype)
        )

        # Bounds leave out the query's own squared length.
        best = zeros((n_queries, k), dtype, device_of(placed)) + np.inf
        query, point = np.zeros((2, 0), np.intp)
        bound = np.zeros(0, dtype)
        for strip in tiles.strips(block, short, barred, k):
            upper = strip.minima.T
            if not strip.is_tight:
                askers, points, is_real = strip.most_promising(k + 2)
                upper = products_of_pairs(self.single, right, points * is_real, askers)
                upper = np.where(is_real, upper, np.inf).reshape(n_queries, -1)
            best = xp.sort(xp.concat([best, upper], axis=1), axis=1, stable=False)[
                :, :k
            ]
            # k points are no farther than this, since ‖x‖² ≤ 2‖q‖² + 2‖q − x‖².
            reach = (best[:, -1] + norms * (1 + 5 * gamma)) / (1 - 4 * gamma)
            reach = reach * (1 + 2 * TIE) + self._floor
            limit = (reach - norms * (1 - gamma)).clip(max=float(np.finfo(dtype).max))

            near = strip.within(limit)
            if near is None or len(near[0]) > most:
                return None
            askers, points, bounds = near
            if pruner is not None:
                bounds = products_of_pairs(self.single, right, points, askers)
            query = np.concatenate([query, askers])
            point = np.concatenate([point, points])
            bound = np.concatenate([bound, bounds])
            is_kept = bound <= to_host(limit)[query]
            query, point, bound = query[is_kept], point[is_kept], bound[is_kept]
            if len(query) > most:
                return None
        of_queries = to_host(norms)[query]
        squared = bound + of_queries
        return query, point, squared, gamma * (6 * of_queries + 4 * squared)

    @property
    def _floor(self) -> float:
        """The squared distance that rounding puts between two parallel unit rows."""
        return 1e-28 if self.cosine else 0.0

    def search(
        self, queries: Any, k: int, groups: Array | None = None
    ) -> Iterator[Neighbors]:
        """Yield the neighbours of `queries`, block by block.

        With `groups`, the queries are the index's own rows, and none gets a neighbour
        from its own group.
        """
        queries = beside(_values_of(queries), self.points)
        if self.cosine:
            self._check_directions(queries)
        barring = None if groups is None else OwnGroups(self, groups)
        strategies = self._strategies(k)
        has_tree = not is_tensor(queries) and suits_a_tree(
            self.points.shape, len(queries), k
        )
        if has_tree:
            points = self._embed(self.points)
            strategies.fast.insert(0, KDTree(points, balanced_tree=False))
        is_large = has_tree or is_accelerator(device_of(queries))
        most = LARGE_QUERY_BLOCK if is_large else QUERY_BLOCK
        largest_size = int(np.clip(MAX_CANDIDATES // (4 * k), 1, most))
        size = min(largest_size, FIRST_BLOCK)
        start = 0
        while start < len(queries):
            block = slice(start, min(start + size, len(queries)))
            if barring is not None and size > 1 and barring.are_too_many(block, size):
                size //= 2
                continue
            barred = None if barring is None else barring.barred_points(block)
            attempt = partial(self._candidates, queries[block], block, k, barred)
            found = strategies.first_success(attempt, block, size)
            if found is None:
                size = max(size // 4, 1)
                continue

            query, point, squared = found
            counts = self.counts[point]
            if barring is not None:
                counts = counts - barring.n_barred_rows(block.start + query, point)
            nearest = share_places(block, query, point, squared, counts, k, self._floor)
            if start == 0 and not strategies.has_failed and not is_tensor(queries):
                sparing = self._sparing_tiles(queries, k, groups, nearest)
                if sparing is not None:
                    strategies.fast.insert(0, sparing)
                    largest_size = LARGE_QUERY_BLOCK
            yield nearest
            start = block.stop
            size = min(4 * size, largest_size)

    def _strategies(self, k: int) -> Strategies:
        """Return the tiles in which to look for k neighbours."""
        n_points = len(self.points)
        single = Tiles(self.single.__getitem__, n_points, np.float32)
        # Each neighbour from float32 tiles is measured again, which few points do not
        # repay.
        if n_points > min(k * POINTS_PER_MEASURING[self.cosine], POINT_BLOCK):
            return Strategies(
                [single], Tiles(self._double_operand, n_points, np.float64)
            )
        double = self._double_operand(slice(None))
        return Strategies([], Tiles(double.__getitem__, n_points, np.float64))

    def _double_operand(self, points: slice) -> Matrix:
        return self._operand(self.points[points], np.float64)

    def _sparing_tiles(
        self, queries: Array, k: int, groups: Array | None, first: Neighbors
    ) -> Tiles | None:
        """Return a faster way to search, if the first neighbours show one."""
        n_points, width = self.points.shape
        is_large = min(n_points, len(queries)) > 3 * POINT_BLOCK
        if width < MIN_SPARING_WIDTH or k > MAX_SPARING_NEIGHBORS or not is_large:
            return None
        reach = np.zeros(first.block.stop)
        np.maximum.at(reach, first.query, first.squared)
        is_mirrored = groups is not None and n_points <= MAX_MIRRORED_POINTS
        placed = self._embed(queries[first.block])
        n_tiled = n_points // 2 if is_mirrored else len(queries)
        pruner = Pruner.if_faster(self.single, placed, reach, len(queries), n_tiled)
        operand = self.single if pruner is None else pruner.operand
        tiles = SparingTiles(operand.__getitem__, n_points, np.float32, pruner)
        if groups is None or not is_mirrored:
            return None if pruner is None else tiles
        # A point that has rows in several groups is barred for none of them.
        by_point = groups[self.rows]
        least = np.minimum.reduceat(by_point, self.starts)
        is_mixed = least < np.maximum.reduceat(by_point, self.starts)
        table = mirrored_minima(operand, np.where(is_mixed, -1, least))
        return replace(tiles, table=table, point_of_query=self.point_of_row)

    def kneighbors(self, queries: Any, k: int) -> tuple[Array, Array]:
        """Return distances and rows, of shape (n, k); ties go to the earlier row."""
        squared = np.empty((len(queries), k))
        rows = np.empty((len(queries), k), np.intp)
        for found in self.search(queries, k):
            lengths = np.minimum(self.counts[found.point], k)
            pair, places = expand_ranges(self.starts[found.point], lengths)
            order = np.lexsort(
                (self.rows[places], found.squared[pair], found.query[pair])
            )
            order = order[rank_within(found.query[pair]) < k]
            squared[found.block] = found.squared[pair[order]].reshape(-1, k)
            rows[found.block] = self.rows[places[order]].reshape(-1, k)
        if self.cosine:
            return squared / 2, rows
        apart = map_rows(self._along_constant_columns, queries, 1)
        return np.hypot(np.sqrt(squared) * self.unit, apart), rows

    def _along_constant_columns(self, block: Array) -> Array:
        gaps = to_host(block[:, self.constant]) - self.mean[self.constant]
        return np.linalg.norm(gaps, axis=1, keepdims=True)


class OwnGroups:
    """Which of an index's rows are in the same group as each of them."""

    def __init__(self, index: NeighborIndex, groups: Array) -> None:
        self.groups = groups
        # Both have the shape (n_groups, n_points).
        ones = np.ones(len(groups))
        self.n_rows = sparse.csr_array((ones, (groups, index.point_of_row)))
        self.has_all_rows = self.n_rows.copy()
        self.has_all_rows.data = self.n_rows.data == index.counts[self.n_rows.indices]
        self.has_all_rows.eliminate_zeros()

    def are_too_many(self, block: slice, n_queries: int) -> bool:
        """Tell whether a block's barred pairs might take too much memory."""
        most = np.diff(self.has_all_rows.indptr)[self.groups[block]].max()
        return most * n_queries > 4 * MAX_CANDIDATES

    def barred_points(self, block: slice) -> sparse.coo_array:
        """Return, for each query, the points that have no row outside its group."""
        return self.has_all_rows[self.groups[block]].tocoo()

    def n_barred_rows(self, query: Array, point: Array) -> Array:
        """Return how many of each point's rows are in its query's group."""
        return self.n_rows[self.groups[query], point]


def _values_of(X: Any) -> Matrix:
    """Return rows as a tensor or an array, in which half precision stays so."""
    return X if isinstance(X, np.ndarray) else read(X)


def number_distinct_rows(X: Matrix) -> Array:
    """Return a number for each row, from 0 on, which its copies share."""
    if is_tensor(X):
        return to_host(X.unique(dim=0, return_inverse=True)[1])
    X = np.ascontiguousarray(X)
    as_bytes = X.view(np.dtype((np.void, X.itemsize * X.shape[1])))[:, 0]
    rows = np.argsort(as_bytes, kind="stable")
    is_new = np.zeros(len(X), dtype=bool)
    for block in row_blocks(len(X) - 1, X.shape[1]):
        is_new[1:][block] = (X[rows[1:][block]] != X[rows[block]]).any(axis=1)
    numbers = np.empty(len(X), dtype=np.intp)
    numbers[rows] = is_new.cumsum()
    return numbers


def _as_right_factor(placed: Matrix, dtype: type[np.floating]) -> Matrix:
    """Return rows whose products with an operand are ‖x‖² − 2·q·x."""
    factor = zeros((len(placed), placed.shape[1] + 1), dtype, device_of(placed))
    factor[:, :-1] = -2 * placed
    factor[:, -1] = 1
    return factor


def _distinct(indices: Array) -> tuple[Array, Array]:
    """Return the distinct indices and each one's place among them, without sorting."""
    present = np.bincount(indices) > 0
    return np.flatnonzero(present), (present.cumsum() - 1)[indices]


def _nearest_first(
    query: Array, point: Array, squared: Array, k: int, floor: float
) -> tuple[Array, Array, Array]:
    """Sort pairs by query and distance, after dropping most that are too far."""
    # Each of k sets of points has a nearest, so k points lie within the farthest of
    # those.
    nearest = np.full(k * (query.max() + 1), np.inf)
    np.minimum.at(nearest, query * k + point % k, squared)
    reach = nearest.reshape(-1, k).max(axis=1) * (1 + 2 * TIE) + floor
    kept = np.flatnonzero(squared <= reach[query])
    kept = kept[np.lexsort((squared[kept], query[kept]))]
    return query[kept], point[kept], squared[kept]


def nearest_of_all(
    squared: Array, block: slice, counts: Array, barring: OwnGroups | None, k: int
) -> Neighbors:
    """Return a block's neighbours, given its squared distances to every point."""
    if barring is not None:
        squared[barring.barred_points(block).nonzero()] = np.inf
    # Each point stands for at least one row, so the nearest k points suffice.
    last = min(k, len(counts)) - 1
    reach = np.partition(squared, last, axis=1)[:, [last]] * (1 + 2 * TIE)
    query, point = np.nonzero((squared <= reach) & np.isfinite(squared))
    order = np.lexsort((squared[query, point], query))
    query, point = query[order], point[order]
    counts = counts[point]
    if barring is not None:
        counts = counts - barring.n_barred_rows(block.start + query, point)
    return share_places(block, query, point, squared[query, point], counts, k, 0)


def share_places(
    block: slice,
    query: Array,
    point: Array,
    squared: Array,
    counts: Array,
    k: int,
    floor: float,
) -> Neighbors:
    """Keep each query's k nearest rows, with all that tie for the last place."""
    before = counts.cumsum() - counts
    before -= before[np.searchsorted(query, query)]
    last = squared[(before < k) & (before + counts >= k)][query]
    tied = np.abs(squared - last) <= TIE * last + floor
    closer = ~tied & (squared < last)
    places_left = k - np.bincount(query, counts * closer)
    share = (
        np.where(tied, (places_left / np.bincount(query, counts * tied))[query], 1) / k
    )
    kept = tied | closer
    squared = np.where(tied, last, squared)
    return Neighbors(block, query[kept], point[kept], squared[kept], share[kept])
