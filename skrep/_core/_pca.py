"""Principal directions, and what is left of rows when directions are removed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg

from ._columns import TargetColumns
from ._device import beside, to_host
from ._linalg import eigh, lower_gram, matmul, rescaled
from ._memory import float64_bytes
from ._moments import Moments, centre, moments_of
from ._rows import blocks_of, derive, is_in_memory
from ._solvers import DirectSolver, rank_tolerance
from ._sparse import SparseRows
from ._types import Array, Matrix, Rows
from ._wide import Standardised


class Axes(NamedTuple):
    """The leading principal directions of some rows."""

    mean: Array  # (d,)
    directions: Array  # (d, k); orthonormal, and 0 past the rank
    squares: Array  # (k,); the sum of squares along each, descending
    total: float  # the sum of squares along all directions

    def leading(self, k: int) -> "Axes":
        """Return the first k of these axes."""
        return self._replace(
            directions=self.directions[:, :k], squares=self.squares[:k]
        )

    def project(self, block: Matrix) -> Matrix:
        """Return the coordinates of rows along the directions."""
        return matmul(centre(block, self.mean, float), self.directions)

    def remove(self, block: Matrix) -> Matrix:
        """Return centred rows less their parts along the directions."""
        along = matmul(self.project(block), self.directions.T)
        return centre(block, self.mean, float) - along


def leading_eigen(lower: Matrix, k: int) -> tuple[Array, Array]:
    """Return k eigenpairs of a PSD matrix, descending, and zeros past its rank."""
    size = len(lower)
    values, vectors = eigh(lower, k)
    values, vectors = to_host(values[-k:])[::-1], to_host(vectors[:, -k:])[:, ::-1]
    kept = values > rank_tolerance(size) * values[0]
    spare = (0, k - len(values))
    return np.pad(values * kept, spare), np.pad(vectors * kept, [(0, 0), spare])


def smaller_gram(X: Rows, rows: Array | None = None) -> Array:
    """Return the lower half of XᵀX, or of XXᵀ if that is smaller; X is not centred."""
    n_rows, width = X.shape[0] if rows is None else len(rows), X.shape[1]
    if n_rows < width:
        return lower_gram(np.asarray(X if rows is None else X[rows], float).T)
    gram = np.zeros((width, width))
    for block in blocks_of(X, rows):
        lower_gram(np.asarray(X[block], float), add_to=gram)
    return gram


def _is_graded(squares: Array) -> bool:
    """Tell whether some columns are so small that squaring the rest drowns them."""
    return bool(squares.any() and squares[squares > 0].min() < 1e-9 * squares.max())


def _axes_of_factor(factor: Array, k: int) -> tuple[Array, Array]:
    """Return `leading_eigen` of FᵀF, over twice the range of sizes."""
    _, values, vectors = linalg.svd(factor, full_matrices=False)
    kept = values[:k] > rank_tolerance(1) * values[0]
    spare = (0, k - len(kept))
    squares = np.pad(values[:k] ** 2 * kept, spare)
    return squares, np.pad(vectors[:k].T * kept, [(0, 0), spare])


def axes_of_moments(moments: Moments, view: int, k: int) -> Axes:
    """Return the k leading axes of a view, from its product with itself."""
    product = moments.products[view, view]
    column_squares = moments.squares[view]
    if _is_graded(column_squares):
        scale = moments.inverse_scale(view)
        values, vectors = leading_eigen(
            rescaled(product, scale, scale), len(column_squares)
        )
        factor = (vectors * np.sqrt(values)).T * np.sqrt(
            column_squares / moments.weight
        )
        squares, directions = _axes_of_factor(factor, k)
    else:
        squares, directions = leading_eigen(product, k)
    return Axes(moments.means[view], directions, squares, column_squares.sum())


def principal_axes(X: Rows, k: int, rows: Array | None = None) -> Axes:
    """Return the k leading axes, from the smaller of XᵀX and XXᵀ, in float64."""
    n_rows = X.shape[0] if rows is None else len(rows)
    if n_rows >= X.shape[1] or not is_in_memory(X):
        return axes_of_moments(moments_of([X], [(0, 0)], rows, dtype=float), 0, k)
    moments = moments_of([X], [], rows, dtype=float)
    mean = moments.means[0]
    chosen = slice(None) if rows is None else rows
    column_squares = moments.squares[0]
    if _is_graded(column_squares) and not isinstance(X, SparseRows):
        squares, directions = _axes_of_factor(np.asarray(X[chosen]) - mean, k)
        return Axes(mean, directions, squares, column_squares.sum())
    centred = Standardised(X, chosen, mean, np.ones(X.shape[1]))
    squares, left = leading_eigen(centred.lower_gram(), k)
    left /= np.sqrt(np.where(squares > 0, squares, 1))
    return Axes(mean, centred.mixed(left), squares, column_squares.sum())


def gram_factor(Z: Rows, rows: Array | None = None) -> Array:
    """Return F with FᵀF = ZᵀZ. Its last row is √n times the mean, the rest centred."""
    n = Z.shape[0] if rows is None else len(rows)
    axes = principal_axes(Z, min(n, Z.shape[1]), rows)
    spread = axes.directions * np.sqrt(axes.squares)
    return np.vstack([spread.T, np.sqrt(n) * axes.mean])


def regress_out(X: Rows, confounds: TargetColumns) -> Rows:
    """Return the residuals of X after least squares on `confounds`."""
    moments = moments_of([X, confounds], [(1, 1), (1, 0)], dtype=float).in_host()
    scale = moments.inverse_scale(1)[:, None]
    solver = DirectSolver(
        moments.products[1, 1] * scale * scale.T, moments.products[1, 0] * scale
    )
    coef = solver.solve_at(0)[0] * scale
    means = moments.means

    def residual(block: Matrix, known: Array) -> Matrix:
        fitted = matmul(beside(known - means[1], block), coef)
        return centre(block, means[0], float) - fitted

    return derive(residual, [X, confounds], X.shape[1], float)


def drop_leading(X: Rows, k: int) -> Rows:
    """Return X centred and without its k leading principal directions."""
    return derive(principal_axes(X, min(k, *X.shape)).remove, [X], X.shape[1], float)


def total_squares(views: Sequence[Rows]) -> Array:
    """Return each view's sum of squares about its mean."""
    return np.array([squares.sum() for squares in moments_of(views, []).squares])


def axes_memory(n_rows: int, width: int) -> float:
    """Estimate the bytes that it takes to find principal axes, or to remove them."""
    return float64_bytes(min(n_rows, width) * width, n_copies=6)
