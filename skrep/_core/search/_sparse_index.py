"""Exact nearest neighbours among the rows of a sparse matrix."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from .._linalg import reciprocal
from .._memory import float64_bytes
from .._moments import moments_of
from .._sparse import SparseRows
from .._types import Array, Rows
from .._wide import Standardised
from ._index import (
    MAX_CANDIDATES,
    NeighborIndex,
    Neighbors,
    OwnGroups,
    nearest_of_all,
)

# A squared distance under this share of the rows' squared lengths is rounding.
ROUNDING = 1e-13


def sparse_index_memory(n_rows: int, width: int) -> float:
    """Estimate the bytes that a search takes, beside copies of the sparse matrix."""
    return float64_bytes(max(MAX_CANDIDATES, n_rows, width), n_copies=6)


class SparseIndex(NeighborIndex):
    """Does what `NeighborIndex` does, with all distances from float64 products."""

    def __init__(
        self,
        X: SparseRows,
        *,
        cosine: bool = False,
        standardize: bool = False,
        name: str = "X",
    ) -> None:
        variances = self._set_scales(X, moments_of([X], []), cosine, standardize, name)
        matrix = X.matrix.sorted_indices()
        places: dict[bytes, int] = {}
        keys = (
            matrix.indices[start:stop].tobytes() + matrix.data[start:stop].tobytes()
            for start, stop in pairwise(matrix.indptr)
        )
        self._set_points(np.array([places.setdefault(k, len(places)) for k in keys]))
        self.matrix = matrix[self.rows[self.starts]]
        if cosine:
            variances = self._variances_of_unit_rows(X)
        self.distance_shares = variances / (variances.sum() or 1)

    @property
    def points(self) -> SparseRows:
        """The distinct rows."""
        return SparseRows(self.matrix)

    def _placed(self, X: Rows) -> Standardised:
        return Standardised(SparseRows.of(X), slice(None), self.mean, self.scale)

    def _squared_norms(self, X: Rows, first_row: int = 0) -> Array:
        norms = self._placed(X).squared_norms()
        is_zero = norms <= ROUNDING * np.square(self.mean * self.scale).sum()
        if self.cosine and is_zero.any():
            problem = "equals the mean" if self.mean.any() else "is all zeros"
            raise ValueError(
                f"Row {first_row + is_zero.argmax()} of {self.name} {problem}, so it "
                "has no direction to compare."
            )
        return norms

    def _variances_of_unit_rows(self, X: SparseRows) -> Array:
        weights = reciprocal(self._squared_norms(X))
        mean, squares = X.column_moments(weights)
        squares += weights.sum() * (mean - self.mean) ** 2
        middle = self._placed(X).mixed(np.sqrt(weights)[:, None])[:, 0] / len(X)
        return np.maximum(squares * self.scale**2 / len(X) - middle**2, 0)

    def search(
        self, queries: Rows, k: int, groups: Array | None = None
    ) -> Iterator[Neighbors]:
        """Yield the neighbours of `queries`, block by block."""
        barring = None if groups is None else OwnGroups(self, groups)
        points = self._placed(self.points)
        of_points = self._squared_norms(self.points)
        step = max(MAX_CANDIDATES // len(of_points), 1)
        for start in range(0, queries.shape[0], step):
            block = slice(start, min(start + step, queries.shape[0]))
            asked = SparseRows.of(queries[block])
            norms = self._squared_norms(asked, start)[:, None]
            products = self._placed(asked).products_with(points)
            sizes = norms + of_points
            if self.cosine:  # as between rows of length 1
                products /= np.sqrt(norms * of_points)
                sizes[:] = 2
            squared = sizes - 2 * products
            squared[squared < ROUNDING * sizes] = 0
            yield nearest_of_all(squared, block, self.counts, barring, k)
