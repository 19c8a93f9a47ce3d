"""Orthonormal bases, and the angles between the spaces that they span."""

from collections.abc import Sequence

import numpy as np
from scipy import linalg

from ._linalg import lower_gram, matmul
from ._pca import gram_factor, leading_eigen, smaller_gram
from ._solvers import rank_tolerance
from ._types import Array, Rows

# The share of a class's sum of squares that its subspace holds, by default.
CLASS_SHARE = 0.95

# An eigenvector of XᵀX with this share of the top eigenvalue is right to about 1e-9.
LEAST_CLEAR_SHARE = 1e-7


def _n_leading(squares: Array, total: float, variance: float) -> int:
    """Count the fewest of some descending squares that reach `variance` of a total."""
    rank = np.count_nonzero(squares > rank_tolerance(len(squares)) * squares[0])
    if variance < 1:
        rank = min(rank, squares.cumsum().searchsorted(variance * total) + 1)
    return int(rank)


def _clear_eigenpairs(
    gram: Array, variance: float, k: int | None = None
) -> tuple[Array, Array] | None:
    """Return the leading eigenpairs, or None if squaring has cost some their digits."""
    total = float(gram.trace())
    if not 1e-200 < total < 1e200:
        return None
    squares, vectors = leading_eigen(gram, min(k or len(gram), len(gram)))
    rank = _n_leading(squares, total, variance)
    if squares[rank - 1] < LEAST_CLEAR_SHARE * squares[0]:
        return None
    return squares[:rank], vectors[:, :rank]


def _singular_basis(X: Array, variance: float) -> Array:
    basis, values, _ = linalg.svd(X, full_matrices=False)
    shares = np.square(values / values[0])
    return basis[:, : _n_leading(shares, shares.sum(), variance)]


def column_basis(X: Array, variance: float = 1.0) -> Array:
    """Return left singular vectors: the fewest that reach `variance`."""
    if (found := _clear_eigenpairs(smaller_gram(X), variance)) is None:
        return _singular_basis(X, variance)
    squares, vectors = found
    return matmul(X, vectors / np.sqrt(squares)) if len(X) >= X.shape[1] else vectors


def singular_values(matrix: Array) -> Array:
    """Return singular values, each to about 1e-8 of the largest, and mostly better."""
    tall = matrix if len(matrix) > matrix.shape[1] else matrix.T
    squares = linalg.eigvalsh(lower_gram(tall), driver="evd", overwrite_a=True)
    return np.sqrt(np.where(squares > 1e-15 * squares[-1], squares, 0))


def narrowed(X: Array) -> Array:
    """Return a layer with the same Gram matrix and no more columns than rows."""
    return np.linalg.qr(X.T).R.T if X.shape[1] > len(X) else X


def class_basis(Z: Rows, rows: Array, k: int | None = None) -> Array:
    """Return k leading right singular vectors of some rows, or those of CLASS_SHARE."""
    variance = CLASS_SHARE if k is None else 1.0
    if (found := _clear_eigenpairs(smaller_gram(Z, rows), variance, k)) is not None:
        squares, vectors = found
        if len(rows) >= Z.shape[1]:
            return vectors.T
        return matmul((vectors / np.sqrt(squares)).T, np.asarray(Z[rows], float))

    factor = gram_factor(Z, rows)
    return _singular_basis(factor.T, variance).T[:k] if factor.any() else factor[:0]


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
