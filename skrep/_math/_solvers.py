"""Solve (A + αI)x = b, for a positive semi-definite A and one or many α."""

import numpy as np
from scipy import linalg
from scipy.linalg import lapack

from ._cpu._tridiagonal import PathSolver
from ._types import Array, Solution


def rank_tolerance(size: int) -> float:
    """Return the share of the top eigenvalue below which one is only rounding."""
    return max(size, 100) * float(np.finfo(float).eps)


class DirectSolver:
    """One factorisation for each α, accurate whatever the scales of the columns."""

    def __init__(self, matrix: Array, rhs: Array) -> None:
        self.matrix, self.rhs = matrix, rhs

    def solve(self, alpha: float) -> Solution:
        """Solve by Cholesky, or by the pseudo-inverse if A + αI is singular."""
        size = len(self.matrix)
        diagonal = self.matrix.diagonal() + alpha
        scale = 1 / np.sqrt(np.where(diagonal > 0, diagonal, 1))[:, None]
        factor, failed = lapack.dpotrf(
            self._balanced(scale, diagonal).T, lower=True, overwrite_a=True
        )
        if not failed:
            x = scale * lapack.dpotrs(factor, scale * self.rhs, lower=True)[0]
            inverse = lapack.dtrtri(factor, lower=True, overwrite_c=True)[0]
            spread = np.einsum("ij,ij->j", inverse, inverse)
            if spread.sum() * size * rank_tolerance(size) < 1:
                return Solution(x, size - alpha * (spread * scale[:, 0] ** 2).sum())

        values, vectors = linalg.eigh(self._balanced(scale, diagonal), driver="evd")
        kept = values > rank_tolerance(size) * values[-1]
        # With G = root·rootᵀ any generalised inverse and P the projection away from
        # the null space, the minimum-norm inverse is P·G·P.
        root = scale * vectors[:, kept] / np.sqrt(values[kept])
        null = np.linalg.qr(scale * vectors[:, ~kept]).Q
        root -= null @ (null.T @ root)
        return Solution(
            root @ (root.T @ self.rhs),
            kept.sum() - alpha * np.square(root).sum(),
            np.square(null.T @ self.rhs).sum(axis=0),
        )

    def _balanced(self, scale: Array, diagonal: Array) -> Array:
        balanced = self.matrix * scale
        balanced *= scale.T
        np.fill_diagonal(balanced, diagonal > 0)
        return balanced

    def restore(self, x: Array) -> Array:
        """Return solutions in the basis of A, which here they already are."""
        return x


def make_solver(matrix: Array, rhs: Array, alphas: Array) -> DirectSolver | PathSolver:
    """Return the cheapest solver that is accurate for all of `alphas`."""
    # The reduction errs by about 1e-16 of the trace, which α has to dwarf.
    if len(alphas) > 2 and len(matrix) > 2 and alphas.min() > 1e-11 * matrix.trace():
        solver = PathSolver(matrix, rhs)
        if solver.is_definite(alphas.min()):
            return solver
    return DirectSolver(matrix, rhs)
