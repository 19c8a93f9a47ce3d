"""Least-squares concept erasure, from moments.

With W whitening X, and P projecting onto the columns of W·Cov(X, Z), the map is
x − W⁺PW(x − μ). Writing C for Cov(X, Z) and Σ for Cov(X), W⁺PW = C(CᵀΣ⁺C)⁺CᵀΣ⁺, which
takes one solve and no square root.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import linalg

from .._core._linalg import matmul, reciprocal
from .._core._memory import float64_bytes
from .._core._moments import Moments, centre
from .._core._pca import leading_eigen
from .._core._solvers import DirectSolver, rank_tolerance
from .._core._types import Array

# The products of the views (X, Z) that an erasure needs.
ERASURE_PAIRS = ((0, 0), (0, 1), (1, 1))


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

    def along(self, directions: Array) -> "Erasure":
        """Return the edit that moves rows by the same amounts in other directions."""
        return self._replace(directions=directions, emptied=np.zeros_like(self.emptied))


def erasure_memory(width: int, n_columns: int) -> float:
    """Estimate the bytes that an erasure takes."""
    return float64_bytes((width + n_columns) ** 2, n_copies=7)


def fit_erasure(moments: Moments, shrinkage: float | str = 0.0) -> Erasure:
    """Return the erasure of the second view from the first, strongest direction first.

    Shrinkage pulls Σ towards its diagonal. Whatever it is, the covariance with the
    concept is 0 afterwards on the rows of `moments`.
    """
    live = moments.inverse_scale(0, standardize=False)[:, None]
    cross = matmul(moments.products[0, 1], concept_whitening(moments)) * live
    share = shrinkage_of(moments, shrinkage)
    scatter = moments.products[0, 0] * ((1 - share) * live) * live.T
    np.fill_diagonal(scatter, moments.products[0, 0].diagonal() * live[:, 0])
    solved = DirectSolver(scatter, cross).solve_at(0)[0]

    # Without shrinkage, these are the squared canonical correlations of X and Z.
    values, vectors = linalg.eigh(matmul(cross.T, solved))
    kept = np.flatnonzero(values > rank_tolerance(len(values)))[::-1]
    basis = (vectors[:, kept] / np.sqrt(values[kept])).T
    root = np.sqrt(moments.weight)  # so that readouts have unit variance
    readouts = basis @ solved.T * root
    directions = basis @ cross.T / root
    removed = moments.weight * np.square(directions).sum(axis=0)
    emptied = (removed > (1 - 1e-10) * moments.squares[0]) & (live[:, 0] > 0)
    return Erasure(moments.means[0], readouts, directions, emptied)


def concept_whitening(moments: Moments) -> Array:
    """Return the map after which the second view has no units or dependent columns."""
    scale = moments.inverse_scale(1)[:, None]
    values, vectors = leading_eigen(
        moments.products[1, 1] * scale * scale.T, len(scale)
    )
    return scale * vectors * np.sqrt(reciprocal(values))


def shrinkage_of(moments: Moments, shrinkage: float | str) -> float:
    """Return a number as it is, and for "auto" the oracle approximating shrinkage.

    That is what scikit-learn's ``oas`` gives for the standardised columns.
    """
    if not isinstance(shrinkage, str):
        return shrinkage
    scale = moments.inverse_scale(0)
    width = np.count_nonzero(scale)
    correlations = moments.products[0, 0] * (scale[:, None] / moments.weight) * scale
    squares = np.square(correlations).sum()
    spread = (moments.count + 1) * (squares - width)
    return float(min((squares + width**2) / spread, 1)) if spread > 0 else 1.0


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
