"""Exact nearest neighbours.

Copies of a row are stored as one point. Tiles of float32 products give a lower bound
on every distance, with the rounding error taken off; the few points that the bounds
cannot rule out are then measured in float64.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from .._kernels import unit_rows
from .._moments import moments_of
from .._rows import row_blocks
from .._types import Array
from ._blas import matmul

QUERY_BLOCK = 1024
POINT_BLOCK = 2048
MAX_CANDIDATES = 2**21  # for one block of queries

CROWD = 4096  # this many close calls around one point are settled together

# Squared distances that differ by less than this share are tied.
TIE = 1e-10


class Neighbors(NamedTuple):
    """The nearest points to a block of queries, sorted by query and distance."""

    block: slice
    query: Array  # counted from the start of the block
    point: Array
    squared: Array  # the squared distance; equal for all that tie for the last place
    share: Array  # the weight of each of the point's rows; a query's add up to 1


def index_memory(n_rows: int, width: int) -> float:
    """Estimate the bytes that an index takes."""
    return 24.0 * n_rows * width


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
        X: Array,
        *,
        cosine: bool = False,
        standardize: bool = False,
        name: str = "X",
    ) -> None:
        moments = moments_of([X], [], dtype=float if standardize else None)
        self.cosine, self.name = cosine, name
        self.mean = (
            moments.means[0] if standardize or not cosine else np.zeros(X.shape[1])
        )
        self.scale = moments.inverse_scale(0, standardize=standardize)
        if cosine and not standardize:
            self.scale = np.ones(X.shape[1])
        variances = moments.squares[0] * self.scale**2 / len(X)
        # Constant columns add the same to all of a query's distances, so come last.
        self.constant = (self.scale == 0) & (not standardize)
        # Distances are found in this unit, so that float32 can hold their squares.
        self.unit = 1.0 if cosine else float(np.sqrt(variances.sum())) or 1.0
        self.scale = self.scale / self.unit
        if cosine:
            self._check_directions(X)

        X = np.ascontiguousarray(X)
        as_bytes = X.view(np.dtype((np.void, X.itemsize * X.shape[1])))[:, 0]
        self.rows = np.argsort(as_bytes, kind="stable")  # point by point
        new = np.ones(len(X), dtype=bool)
        for block in row_blocks(len(X) - 1, X.shape[1]):
            new[1:][block] = (X[self.rows[1:][block]] != X[self.rows[block]]).any(
                axis=1
            )
        self.starts = np.flatnonzero(new)
        self.counts = np.diff(self.starts, append=len(X))
        self.points = X[self.rows[self.starts]]
        self.point_of_row = np.empty(len(X), dtype=np.intp)
        self.point_of_row[self.rows] = new.cumsum() - 1

        self.centre = np.zeros(X.shape[1])
        if cosine:
            blocks = [X[block] for block in row_blocks(*X.shape)]
            self.centre = np.sum([self._embed(b).sum(0) for b in blocks], 0) / len(X)
            variances = sum(np.square(self._embed(b)).sum(axis=0) for b in blocks)
        self.distance_shares = variances / (variances.sum() or 1)
        self.single = self._operand(self.points, np.float32)

    def _check_directions(self, X: Array) -> None:
        problem = "equals the mean" if self.mean.any() else "is all zeros"
        for block in row_blocks(*X.shape):
            unit_rows(
                (X[block] - self.mean) * self.scale, self.name, problem, block.start
            )

    def _embed(self, rows: Array) -> Array:
        placed = rows - self.mean
        placed *= self.scale
        return unit_rows(placed, self.name) - self.centre if self.cosine else placed

    def _rounding(self, dtype: type[np.floating]) -> float:
        """Return γ: a squared distance from products errs by at most γ(‖q‖² + ‖x‖²)."""
        return (len(self.scale) + 8) * float(np.finfo(dtype).eps)

    def _operand(self, points: Array, dtype: type[np.floating]) -> Array:
        """Return each point x with a last column of (1 − γ)‖x‖²."""
        operand = np.empty((len(points), points.shape[1] + 1), dtype)
        for block in row_blocks(len(points), 32 * points.shape[1]):
            operand[block, :-1] = placed = self._embed(points[block])
            norms = np.einsum("ij,ij->i", placed, placed)
            operand[block, -1] = norms * (1 - self._rounding(dtype))
        return operand

    def _gaps(self, a: Array, b: Array) -> Array:
        if self.cosine:
            return self._embed(a) - self._embed(b)
        return np.subtract(a, b, dtype=float) * self.scale

    def _settle(
        self, queries: Array, query: Array, point: Array, squared: Array, error: Array
    ) -> None:
        """Measure again, in place, the squared distances whose error could matter."""
        unsure = np.flatnonzero(error > TIE / 4 * squared)
        # Near-copies of a row are all close calls with each other. Products about one
        # of them are accurate enough, and far cheaper than measuring every pair.
        anchors = np.full(len(queries), len(self.points))
        np.minimum.at(anchors, query[unsure], point[unsure])
        anchors, left = anchors[query[unsure]], np.ones(len(unsure), dtype=bool)
        for anchor in np.flatnonzero(np.bincount(anchors) > CROWD):
            pairs = unsure[crowd := anchors == anchor]
            (a, i), (b, j) = (_distinct(own[pairs]) for own in (query, point))
            a, b = (
                self._gaps(rows, self.points[[anchor]])
                for rows in (queries[a], self.points[b])
            )
            norms = np.square(a).sum(axis=1)[i] + np.square(b).sum(axis=1)[j]
            squared[pairs] = norms - 2 * matmul(a, b.T)[i, j]
            left[crowd] = self._rounding(np.float64) * norms > TIE / 4 * squared[pairs]
        for block in row_blocks(len(query), 32 * queries.shape[1], unsure[left]):
            gaps = self._gaps(queries[query[block]], self.points[point[block]])
            squared[block] = np.einsum("ij,ij->i", gaps, gaps)

    def _candidates(
        self,
        queries: Array,
        k: int,
        barred: sparse.coo_array | None,
        dtype: type[np.floating],
    ) -> tuple[Array, Array, Array] | None:
        """Return pairs that include all the nearest, or None if they are too many."""
        placed, gamma = self._embed(queries), self._rounding(dtype)
        norms = np.einsum("ij,ij->i", placed, placed)
        single, m = dtype == np.float32, len(queries)
        if single and (gamma > 0.01 or norms.max() > 1e30):
            return None
        right = np.vstack([-2 * placed.T, np.ones(m)], dtype=dtype)
        length = int(np.clip(min(len(self.points), POINT_BLOCK) // (4 * k), 1, 64))
        # Past this many, multiplying in float64 beats measuring each pair.
        most = m * (4 * k + 64 + len(self.points) // 64) if single else np.inf
        most = min(most, MAX_CANDIDATES if m > 1 else np.inf)
        best = np.full((m, k), np.inf, dtype)
        query, point, bound = (
            np.zeros(0, np.intp),
            np.zeros(0, np.intp),
            np.zeros(0, dtype),
        )
        for start in range(0, len(self.points), POINT_BLOCK):
            block = slice(start, start + POINT_BLOCK)
            left = (
                self.single[block]
                if single
                else self._operand(self.points[block], dtype)
            )
            n = len(left)
            if n % length:
                left = np.pad(left, [(0, -n % length), (0, 0)])
            tile = matmul(left, right)
            tile[n:] = np.inf
            if barred is not None:
                inside = (barred.col >= start) & (barred.col < start + n)
                tile[barred.col[inside] - start, barred.row[inside]] = np.inf
            runs = tile.reshape(-1, length, m)
            minima = runs.min(axis=1)
            best = np.sort(np.hstack([best, minima.T]), axis=1)[:, :k]
            # k points are no farther than this, since ‖x‖² ≤ 2‖q‖² + 2‖q − x‖².
            reach = (
                (best[:, -1] + norms * (1 + 5 * gamma))
                / (1 - 4 * gamma)
                * (1 + 2 * TIE)
            )
            limit = np.minimum(
                reach + self._floor - norms * (1 - gamma), np.finfo(dtype).max
            )
            run, asker = np.nonzero(minima <= limit)
            values = runs[run, :, asker]
            hit, place = np.nonzero(values <= limit[asker, None])
            kept = bound <= limit[query]
            query = np.concatenate([query[kept], asker[hit]])
            point = np.concatenate([point[kept], start + run[hit] * length + place])
            bound = np.concatenate([bound[kept], values[hit, place]])
            if len(query) > most:
                return None
        squared = bound + norms[query]
        error = gamma * (6 * norms[query] + 4 * squared)
        self._settle(queries, query, point, squared, error)
        return _nearest_first(query, point, squared, k, self._floor)

    @property
    def _floor(self) -> float:
        """The squared distance that rounding puts between two parallel unit rows."""
        return 1e-28 if self.cosine else 0.0

    def search(
        self, queries: Array, k: int, groups: Array | None = None
    ) -> Iterator[Neighbors]:
        """Yield the neighbours of `queries`, block by block.

        With `groups`, the queries are the index's own rows, and none gets a neighbour
        from its own group.
        """
        if self.cosine:
            self._check_directions(queries)
        own = whole = None
        if groups is not None:
            own = sparse.csr_array((np.ones(len(groups)), (groups, self.point_of_row)))
            whole = own.copy()  # the points with no row outside the group
            whole.data = whole.data == self.counts[whole.indices]
            whole.eliminate_zeros()
        most = int(np.clip(MAX_CANDIDATES // (4 * k), 1, QUERY_BLOCK))
        start, size = 0, most
        while start < len(queries):
            block = slice(start, min(start + size, len(queries)))
            barred = None
            if groups is not None and whole is not None:
                heaviest = np.diff(whole.indptr)[groups[block]].max()
                if size > 1 and heaviest * size > 4 * MAX_CANDIDATES:
                    size //= 2
                    continue
                barred = whole[groups[block]].tocoo()
            found = self._candidates(queries[block], k, barred, np.float32)
            found = found or self._candidates(queries[block], k, barred, np.float64)
            if found is None:
                size = max(size // 4, 1)
                continue
            query, point, squared = found
            counts = self.counts[point]
            if groups is not None and own is not None:
                counts = counts - own[groups[block][query], point]
            yield _share_places(block, query, point, squared, counts, k, self._floor)
            start, size = block.stop, min(2 * size, most)

    def kneighbors(self, queries: Array, k: int) -> tuple[Array, Array]:
        """Return distances and rows, of shape (n, k); ties go to the earlier row."""
        squared, rows = (
            np.empty((len(queries), k)),
            np.empty((len(queries), k), np.intp),
        )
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
        apart = np.linalg.norm(
            queries[:, self.constant] - self.mean[self.constant], axis=1
        )
        return np.hypot(np.sqrt(squared) * self.unit, apart[:, None]), rows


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


def _share_places(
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
