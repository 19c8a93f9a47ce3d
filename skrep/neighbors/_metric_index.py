"""Exact nearest neighbours by any distance that scikit-learn knows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.metrics.pairwise import PAIRWISE_BOOLEAN_FUNCTIONS, pairwise_distances

from .._core._moments import moments_of
from .._core._types import Array, Rows
from .._core.search._index import (
    MAX_CANDIDATES,
    NeighborIndex,
    Neighbors,
    OwnGroups,
    nearest_of_all,
    number_distinct_rows,
)


class MetricIndex(NeighborIndex):
    """Does what `NeighborIndex` does, with all distances from scikit-learn."""

    def __init__(self, X: Rows, metric: Any, *, standardize: bool = False) -> None:
        values = np.asarray(X, dtype=float)
        moments = moments_of([values], [])
        variances = self._set_scales(values, moments, False, standardize, "X")
        self.distance_shares = variances / (variances.sum() or 1)
        # The metric gets the columns in their own units, and the constant ones too.
        self.mean = self.mean * standardize
        self.scale = self.scale * self.unit if standardize else np.ones(X.shape[1])
        self.unit = 1.0
        self.constant = np.zeros(X.shape[1], dtype=bool)
        self.metric = metric
        self._set_points(number_distinct_rows(values))
        self.points = self._placed(values[self.rows[self.starts]])
        self._distances(self.points[:1])  # which refuses a metric that is unknown

    def _placed(self, rows: Rows) -> Array:
        placed = self._scaled(np.asarray(rows, dtype=float))
        if self.metric not in PAIRWISE_BOOLEAN_FUNCTIONS:
            return placed
        if ((placed != 0) & (placed != 1)).any():
            raise ValueError(
                f"metric={self.metric!r} compares sets, so X must hold only 0 and 1, "
                "and cannot be standardised. For counts, pass X > 0."
            )
        return placed.astype(bool)

    def _distances(self, placed: Array) -> Array:
        distances = pairwise_distances(placed, self.points, metric=self.metric)
        if not (np.isfinite(distances).all() and distances.min() >= 0):
            raise ValueError(
                f"metric={self.metric!r} is undefined or negative for some rows, as it "
                "may be for one that is constant or all zeros."
            )
        return distances

    def search(
        self, queries: Rows, k: int, groups: Array | None = None
    ) -> Iterator[Neighbors]:
        """Yield the neighbours of `queries`, block by block."""
        barring = None if groups is None else OwnGroups(self, groups)
        step = max(MAX_CANDIDATES // len(self.points), 1)
        for start in range(0, queries.shape[0], step):
            block = slice(start, min(start + step, queries.shape[0]))
            squared = np.square(self._distances(self._placed(queries[block])))
            yield nearest_of_all(squared, block, self.counts, barring, k)
