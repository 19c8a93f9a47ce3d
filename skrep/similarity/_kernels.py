"""Matrices of the similarities between all pairs of rows."""

import numpy as np
from scipy.spatial.distance import squareform

from .._core._rows import unit_rows, work_dtype
from .._core._types import Array


def squared_distances(X: Array) -> Array:
    """Return the squared distances between centred rows, at a total variance of 1."""
    X = X / (np.linalg.norm(X) or 1)
    squared = X @ X.T
    norms = squared.diagonal().copy()
    squared *= -2
    squared += norms
    squared += norms[:, None]
    return squared


def rbf_kernel(squared: Array, bandwidth: float, name: str) -> Array:
    """Return the Gaussian kernel less 1, its width set by the median distance."""
    median = np.median(squared)
    if median <= 1e-12 * np.median(squared.mean(axis=0)):
        raise ValueError(
            f"Most pairs of rows of {name} are identical, so the median distance is 0 "
            "and sets no bandwidth. Drop the copies, or use linear_cka."
        )
    squared /= -2 * bandwidth**2 * median
    # Centring removes the 1, and without it a very wide kernel keeps its digits.
    return np.expm1(np.minimum(squared, 0, out=squared), out=squared)


def correlation_ranks(X: Array, name: str) -> Array:
    """Return the centred ranks of the Pearson correlations between pairs of rows."""
    precision = np.finfo(work_dtype(X)).eps
    peaks = np.abs(X).max(axis=1).astype(float)
    X = np.subtract(X, X[:, :1], dtype=float)  # a constant row becomes exactly 0
    X -= X.mean(axis=1, keepdims=True)
    unit = unit_rows(X, name, "is constant")
    # Correlations that are equal but for the rounding of the rows stay tied.
    rounding = max(4 * precision * (peaks / np.abs(X).max(axis=1)).max(), 1e-12)
    ranks = _ranks_with_near_ties(squareform(unit @ unit.T, checks=False), rounding)
    return ranks - (len(ranks) + 1) / 2


def _ranks_with_near_ties(values: Array, rounding: float) -> Array:
    """Rank values, and tie each narrow cluster that stands apart from all others."""
    order = np.argsort(values)
    ascending = values[order]
    steps = np.diff(ascending)
    starts = np.flatnonzero(np.append(True, steps > rounding))
    sizes = np.diff(starts, append=len(values))
    # Among many pairs, distinct values may also follow each other in small steps.
    is_narrow = ascending[starts + sizes - 1] - ascending[starts] <= 4 * rounding
    least_step = np.repeat(np.where(is_narrow, rounding, 1e-12), sizes)[1:]
    starts = np.flatnonzero(np.append(True, steps > least_step))
    sizes = np.diff(starts, append=len(values))
    ranks = np.empty(len(values))
    ranks[order] = np.repeat(starts + (sizes + 1) / 2, sizes)
    return ranks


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
