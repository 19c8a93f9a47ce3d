"""Orthonormal bases, and the angles between the spaces that they span."""

from collections.abc import Sequence

import numpy as np
from scipy import linalg

from ._linalg import lower_gram
from ._solvers import rank_tolerance
from ._types import Array

# The share of a class's sum of squares that its subspace holds, by default.
CLASS_SHARE = 0.95


def column_basis(X: Array, variance: float = 1.0) -> Array:
    """Return left singular vectors: the fewest that reach `variance`."""
    basis, values, _ = np.linalg.svd(X, full_matrices=False)
    shares = np.square(values / values[0])
    rank = np.count_nonzero(shares > rank_tolerance(len(values)))
    if variance < 1:
        rank = min(rank, np.searchsorted(shares.cumsum(), variance * shares.sum()) + 1)
    return basis[:, :rank]


def singular_values(matrix: Array) -> Array:
    """Return singular values, each to about 1e-8 of the largest, and mostly better."""
    tall = matrix if len(matrix) > matrix.shape[1] else matrix.T
    squares = linalg.eigvalsh(lower_gram(tall), driver="evd", overwrite_a=True)
    return np.sqrt(np.where(squares > 1e-15 * squares[-1], squares, 0))


def narrowed(X: Array) -> Array:
    """Return a layer with the same Gram matrix and no more columns than rows."""
    return np.linalg.qr(X.T).R.T if X.shape[1] > len(X) else X


def class_basis(factor: Array, k: int | None = None) -> Array:
    """Return k leading right singular vectors as rows, or those of CLASS_SHARE."""
    if not factor.any():
        return factor[:0]
    return column_basis(factor.T, CLASS_SHARE if k is None else 1).T[:k]


def smallest_angles(bases: Sequence[Array]) -> Array:
    """Return the least principal angle, in radians, between each two bases."""
    stack = np.zeros((len(bases), max(map(len, bases)), bases[0].shape[1]))
    for padded, basis in zip(stack, bases, strict=True):
        padded[: len(basis)] = basis
    angles = np.zeros((len(bases), len(bases)))
    for i in range(1, len(bases)):
        cosines = np.linalg.svdvals(stack[:i] @ bases[i].T)[:, 0]
        angles[i, :i] = angles[:i, i] = np.arccos(np.minimum(cosines, 1))
    return angles
