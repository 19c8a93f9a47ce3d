"""Orthonormal bases of centred layers, and the correlations between two of them."""

import numpy as np

from ._solvers import rank_tolerance
from ._types import Array


def column_basis(X: Array, variance: float = 1.0) -> tuple[Array, Array]:
    """Return left singular vectors and values: the fewest that reach `variance`."""
    basis, values, _ = np.linalg.svd(X, full_matrices=False)
    shares = np.square(values / values[0])
    rank = np.count_nonzero(shares > rank_tolerance(len(values)))
    if variance < 1:
        rank = min(rank, np.searchsorted(shares.cumsum(), variance * shares.sum()) + 1)
    return basis[:, :rank], values[:rank]


def canonical(basis_a: Array, basis_b: Array) -> tuple[Array, Array]:
    """Return the canonical correlations, and the first side's unit-norm variates."""
    rotation, correlations, _ = np.linalg.svd(basis_a.T @ basis_b, full_matrices=False)
    return np.minimum(correlations, 1), basis_a @ rotation


def procrustes_angle(A: Array, B: Array) -> float:
    """Return the angle between two centred layers after the best rotation."""
    # A wide layer is replaced by a square one with the same Gram matrix.
    A, B = (np.linalg.qr(X.T).R.T if X.shape[1] > len(X) else X for X in (A, B))
    product = (A / np.linalg.norm(A)).T @ (B / np.linalg.norm(B))
    return float(np.arccos(np.minimum(np.linalg.norm(product, "nuc"), 1)))
