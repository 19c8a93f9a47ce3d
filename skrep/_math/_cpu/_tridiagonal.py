"""Solve (A + αI)x = b for many α, from one reduction of A to tridiagonal form."""

import numpy as np
from scipy.linalg import lapack

from .._types import Array, Solution


class PathSolver:
    """One reduction A = QTQᵀ to tridiagonal form, after which each α costs O(d)."""

    def __init__(self, matrix: Array, rhs: Array) -> None:
        lwork = int(lapack.dsytrd_lwork(len(matrix), lower=True)[0])
        packed, self.diagonal, self.off_diagonal, self.tau, _ = lapack.dsytrd(
            matrix.T, lower=True, lwork=lwork
        )
        self.reflectors = np.asfortranarray(packed[1:, :-1])
        self.rhs = self._rotate(rhs, "T")

    def _rotate(self, x: Array, transpose: str) -> Array:
        rotated = np.array(x, order="F")
        lwork = 64 * (x.shape[1] + 65)
        rotated[1:] = lapack.dormqr(
            "L", transpose, self.reflectors, self.tau, x[1:], lwork
        )[0]
        return rotated

    def is_definite(self, alpha: float) -> bool:
        """Tell whether A + αI is positive definite as computed."""
        return not lapack.dpttrf(self.diagonal + alpha, self.off_diagonal)[2]

    def solve(self, alpha: float) -> Solution:
        """Solve (T + αI)x = Qᵀb."""
        shifted = self.diagonal + alpha
        down, multipliers, _ = lapack.dpttrf(shifted, self.off_diagonal)
        up = lapack.dpttrf(shifted[::-1], self.off_diagonal[::-1])[0][::-1]
        # The pivots from both ends give the diagonal of the inverse.
        trace = (1 / (down + up - shifted)).sum()
        x = lapack.dpttrs(down, multipliers, self.rhs)[0]
        return Solution(x, len(shifted) - alpha * trace)

    def restore(self, x: Array) -> Array:
        """Return solutions in the basis of A."""
        return self._rotate(x, "N")
