"""Matrices of the similarities between all pairs of rows."""

import numpy as np
from scipy.spatial.distance import squareform
from scipy.stats import rankdata

from .._core._rows import unit_rows
from .._core._types import Array


def rbf_kernel(X: Array, bandwidth: float, name: str) -> Array:
    """Return the Gaussian kernel less 1, its width set by the median distance."""
    X = X / np.linalg.norm(X)
    squared = X @ X.T
    norms = squared.diagonal().copy()
    squared *= -2
    squared += norms
    squared += norms[:, None]
    median = np.median(squared)
    if median <= 1e-12 * np.median(norms):
        raise ValueError(
            f"Most pairs of rows of {name} are identical, so the median distance is 0 "
            "and sets no bandwidth. Drop the copies, or use linear_cka."
        )
    squared /= -2 * bandwidth**2 * median
    # Centring removes the 1, and without it a very wide kernel keeps its digits.
    return np.expm1(np.minimum(squared, 0, out=squared), out=squared)


def correlation_ranks(X: Array, name: str) -> Array:
    """Return the centred ranks of the Pearson correlations between pairs of rows."""
    X = np.subtract(X, X[:, :1], dtype=float)  # a constant row becomes exactly 0
    X = unit_rows(X - X.mean(axis=1, keepdims=True), name, "is constant")
    # Rounding keeps correlations that are equal in exact arithmetic tied.
    ranks = rankdata(squareform(X @ X.T, checks=False).round(12))
    return ranks - (len(ranks) + 1) / 2


def condense(matrix: Array) -> Array:
    """Return a symmetric matrix as a vector that has the same dot products.

    The entries above the diagonal come first, and then the diagonal.
    """
    above = squareform(matrix, checks=False)
    above *= np.sqrt(2)
    return np.concatenate([above, matrix.diagonal()])


def debias_kernel(kernel: Array) -> Array:
    """Drop in place the diagonal, and the offsets of rows and columns in the rest."""
    n = len(kernel)
    np.fill_diagonal(kernel, 0)
    sums = kernel.sum(axis=0)
    offsets = (sums - sums.sum() / (2 * n - 2)) / (n - 2)
    kernel -= offsets
    kernel -= offsets[:, None]
    np.fill_diagonal(kernel, 0)
    return kernel
