"""Least-squares concept erasure, from moments.

With W whitening X, and P projecting onto the columns of W·Cov(X, Z), the map is
x − W⁺PW(x − μ). Writing C for Cov(X, Z) and Σ for Cov(X), W⁺PW = C(CᵀΣ⁺C)⁺CᵀΣ⁺, which
takes one solve and no square root.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import linalg

from ._cpu._blas import matmul
from ._hsic import reciprocal
from ._moments import Moments, Pair, centre
from ._pca import leading_eigen
from ._solvers import DirectSolver, rank_tolerance
from ._types import Array


class Erasure(NamedTuple):
    """The map ``x − ((x − mean) @ readouts.T) @ directions``."""

    mean: Array  # (d,)
    readouts: Array  # (rank, d)
    directions: Array  # (rank, d)
    emptied: Array  # (d,); True for a column that was nothing but the concept

    def apply(self, block: Array) -> Array:
        """Return erased rows in float64."""
        if not len(self.directions):
            return block.astype(float)
        amounts = matmul(centre(block, self.mean, float), self.readouts.T)
        erased = block - matmul(amounts, self.directions)
        # Standardising would blow the rounding in such a column back up to a signal.
        erased[:, self.emptied] = self.mean[self.emptied]
        return erased

    def leading(self, rank: int) -> "Erasure":
        """Return the erasure of the first `rank` directions alone."""
        if rank >= len(self.directions):
            return self
        none = np.zeros_like(self.emptied)
        return Erasure(self.mean, self.readouts[:rank], self.directions[:rank], none)


def erasure_pairs(n_concepts: int) -> list[Pair]:
    """Return the products that `erasures` needs, of the views (X, Z_1, Z_2, ...)."""
    concepts = range(1, n_concepts + 1)
    return [(0, 0), *((i, j) for j in concepts for i in (0, j))]


def erasure_memory(width: int, n_columns: int) -> float:
    """Estimate the bytes that an erasure takes."""
    return 56.0 * (width + n_columns) ** 2


def erasures(moments: Moments) -> list[Erasure]:
    """Return the erasure of each view after the first, strongest direction first."""
    live = moments.inverse_scale(0, standardize=False)[:, None]
    crosses = []
    for j in range(1, len(moments.means)):
        # A whitened concept has no units and no dependent columns.
        scale = moments.inverse_scale(j)[:, None]
        values, vectors = leading_eigen(
            moments.products[j, j] * scale * scale.T, len(scale)
        )
        whitening = scale * vectors * np.sqrt(reciprocal(values))
        crosses.append(matmul(moments.products[0, j], whitening) * live)
    solver = DirectSolver(moments.products[0, 0] * live * live.T, np.hstack(crosses))
    edges = np.cumsum([cross.shape[1] for cross in crosses])[:-1]
    found = []
    for cross, solved in zip(crosses, np.hsplit(solver.solve(0).x, edges), strict=True):
        # These eigenvalues are the squared canonical correlations of X and the concept.
        values, vectors = linalg.eigh(matmul(cross.T, solved))
        kept = np.flatnonzero(values > rank_tolerance(len(values)))[::-1]
        basis = (vectors[:, kept] / np.sqrt(values[kept])).T
        root = np.sqrt(moments.weight)  # so that readouts have unit variance
        readouts, directions = basis @ solved.T * root, basis @ cross.T / root
        removed = moments.weight * np.square(directions).sum(axis=0)
        emptied = removed > (1 - 1e-10) * moments.squares[0]
        found.append(
            Erasure(moments.means[0], readouts, directions, emptied & (live[:, 0] > 0))
        )
    return found


def widen_concept(moments: Moments, places: Array, width: int) -> Moments:
    """Move the concept's columns to `places` among `width`; the rest were always −1."""
    spread = np.eye(width)[places]
    return replace(
        moments,
        means=(moments.means[0], moments.means[1] @ spread - ~spread.any(axis=0)),
        squares=(moments.squares[0], moments.squares[1] @ spread),
        products={
            (0, 0): moments.products[0, 0],
            (0, 1): matmul(moments.products[0, 1], spread),
            (1, 1): spread.T @ moments.products[1, 1] @ spread,
        },
    )
