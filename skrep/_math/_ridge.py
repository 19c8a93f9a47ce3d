"""Ridge regression along a path of penalties.

Each fit minimises  mean((y - Zw - b)²) + α‖w‖²,  where the mean is weighted and Z
holds the centred, and by default standardised, columns of X.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ._columns import TargetColumns
from ._cpu._blas import lower_gram, matmul, mirror
from ._linear import (
    LinearFit,
    Penalty,
    is_improving_at_edge,
    is_wide,
    standardised_columns,
)
from ._moments import Moments, moments_of, moments_of_sets
from ._rows import BLOCK_SIZE
from ._solvers import make_solver
from ._types import Array, Rows, Solution, Split

PAIRS = ((0, 0), (0, 1))  # XᵀX and XᵀY


# The gain in R² over the grid's last step that counts as "still improving".
EDGE_GAIN = 1e-3


def ridge_memory(n_rows: int, width: int, n_columns: int) -> float:
    """Estimate the bytes that a fit takes, cross-validated or not."""
    size = min(n_rows, width)
    n_square_matrices = 6
    n_column_copies = 6  # of the coefficients, or of a block of the targets
    column_length = max(width, min(n_rows, 2048))
    return 8.0 * (
        n_square_matrices * size**2 + n_column_copies * column_length * n_columns
    )


class _System:
    """A factorised training set. Subclasses work in feature or in sample space."""

    def __init__(self, moments: Moments, penalty: Penalty) -> None:
        self.moments, self.alphas = moments, penalty.alphas
        self.scale = penalty.inverse_scale(moments)
        self.variance = moments.squares[1] / moments.weight
        self.solver = make_solver(*self._equations(), self.alphas)

    def _equations(self) -> tuple[Array, Array]:
        raise NotImplementedError

    def _training_error(self, alpha: float, solution: Solution) -> Array:
        raise NotImplementedError

    def _coef(self, x: Array) -> Array:
        raise NotImplementedError

    def gcv_error(self) -> Array:
        """Return the generalised cross-validation error, (n_alphas, n_columns)."""
        errors = np.full((len(self.alphas), len(self.variance)), np.inf)
        for i, alpha in enumerate(self.alphas.tolist()):
            solution = self.solver.solve(alpha)
            free = 1 - (solution.dof + 1) / self.moments.count
            if free > 1e-10:
                errors[i] = self._training_error(alpha, solution) / free**2
        return errors

    def _path(self) -> Iterator[Array]:
        """Yield solutions side by side, for as many alphas as fill a block."""
        step = max(BLOCK_SIZE // self.solver.rhs.size, 1)
        for start in range(0, len(self.alphas), step):
            alphas = self.alphas[start : start + step]
            yield self.solver.restore(
                np.hstack([self.solver.solve(alpha).x for alpha in alphas])
            )

    def fit(
        self, targets: TargetColumns, errors: Array | None = None
    ) -> list[LinearFit]:
        """Solve each target at the alpha with the least error, by default GCV's."""
        if errors is None:
            several = len(self.alphas) > 1
            errors = self.gcv_error() if several else self.variance[None]
        errors = targets.pool(errors)
        best = len(errors) - 1 - errors[::-1].argmin(axis=0)  # ties: the simpler fit
        x, dof = np.empty_like(self.solver.rhs), np.empty(len(best))
        for i in np.unique(best):
            solution = self.solver.solve(float(self.alphas[i]))
            is_chosen = np.repeat(best == i, targets.widths)
            x[:, is_chosen] = solution.x[:, is_chosen]
            dof[best == i] = solution.dof
        coef = self._coef(self.solver.restore(x))
        x_mean, y_mean = self.moments.means
        intercept = y_mean - np.einsum("i,ij->j", x_mean, coef)

        variances = targets.pool(self.variance)
        kept = self.moments if self.moments.products else None
        fits = []
        for i, columns in enumerate(targets.slices):
            alpha = float(self.alphas[best[i]])
            luck = 2 * errors[best[i], i] / self.moments.count  # one column's worth
            margin = EDGE_GAIN * variances[i] + luck
            at_edge = alpha > 0 and is_improving_at_edge(errors[:, i], best[i], margin)
            fits.append(
                LinearFit(
                    coef[:, columns],
                    intercept[columns],
                    alpha,
                    at_edge,
                    float(dof[i]),
                    moments=kept,
                )
            )
        return fits


class Primal(_System):
    """The d × d normal equations, from moments alone."""

    def _equations(self) -> tuple[Array, Array]:
        factor = self.scale[:, None] / self.moments.weight
        matrix = self.moments.products[0, 0] * factor
        matrix *= self.scale
        return matrix, self.moments.products[0, 1] * factor

    def _training_error(self, alpha: float, solution: Solution) -> Array:
        x = solution.x
        explained = np.einsum("ij,ij->j", x, self.solver.rhs + alpha * x)
        return np.maximum(self.variance - explained, 0)

    def _coef(self, x: Array) -> Array:
        return x * self.scale[:, None]

    def held_out_error(self, held: Moments) -> Array:
        """Return the summed squared error on other rows, (n_alphas, n_columns)."""
        x_gap, y_gap = (held.means[i] - self.moments.means[i] for i in (0, 1))
        errors = []
        for x in self._path():
            coef = self._coef(x).T
            shape = (-1, len(y_gap), len(x_gap))
            pull = matmul(coef, held.products[0, 0]).reshape(shape)
            pull -= 2 * held.products[0, 1].T
            coef = coef.reshape(shape)
            bias = y_gap - np.einsum("akd,d->ak", coef, x_gap)
            errors.append(np.einsum("akd,akd->ak", pull, coef) + held.weight * bias**2)
        return np.vstack(errors) + held.squares[1]


class Dual(_System):
    """The n × n kernel equations, for more columns than rows."""

    def __init__(
        self,
        X: Rows,
        Y: TargetColumns,
        rows: Array,
        weights: Array | None,
        penalty: Penalty,
    ) -> None:
        self.X, self.Y = X, Y
        self.weights = np.ones(X.shape[0]) if weights is None else weights
        self.rows = rows[self.weights[rows] > 0]
        moments = moments_of(
            [X, Y],
            [],
            self.rows,
            weights=weights,
            dtype=np.float64,
            extremes=penalty.is_robust,
        )
        self.roots = np.sqrt(self.weights[self.rows] / moments.weight)[:, None]
        super().__init__(moments, penalty)

    def _column_blocks(self, rows: Array) -> Iterator[Array]:
        return standardised_columns(self.X, rows, self.moments.means[0], self.scale)

    def _equations(self) -> tuple[Array, Array]:
        kernel = np.zeros((len(self.rows), len(self.rows)))
        for Z in self._column_blocks(self.rows):
            kernel += lower_gram(Z.T)
        kernel *= self.roots
        kernel *= self.roots.T
        centred = np.asarray(self.Y[self.rows]) - self.moments.means[1]
        return mirror(kernel), self.roots * centred

    def _training_error(self, alpha: float, solution: Solution) -> Array:
        return alpha**2 * np.square(solution.x).sum(axis=0) + solution.unreached

    def _coef(self, x: Array) -> Array:
        blocks = [matmul(Z.T, self.roots * x) for Z in self._column_blocks(self.rows)]
        return np.vstack(blocks) * self.scale[:, None]

    def held_out_error(self, rows: Array) -> Array:
        """Return the summed squared error on other rows, (n_alphas, n_columns)."""
        kernel = np.zeros((len(rows), len(self.rows)))
        for held, own in zip(
            self._column_blocks(rows), self._column_blocks(self.rows), strict=True
        ):
            kernel += matmul(held, own.T)
        truth = np.asarray(self.Y[rows]) - self.moments.means[1]
        errors = []
        for x in self._path():
            outputs = matmul(kernel, self.roots * x)
            gaps = outputs.reshape(len(rows), -1, truth.shape[1]) - truth[:, None]
            errors.append(np.einsum("n,nak,nak->ak", self.weights[rows], gaps, gaps))
        return np.vstack(errors)


class FoldMoments(NamedTuple):
    """The moments of a fold's training rows, and of its held-out rows."""

    train: Moments
    held: Moments


def read_moments(
    views: Sequence[Rows],
    rows: Array | None,
    splits: Sequence[Split],
    **options: Any,
) -> tuple[Moments, Iterator[FoldMoments]]:
    """Return the moments of (X, Y) for `rows`, and lazily for each of `splits`."""
    sets = [rows, *(part for split in splits for part in split)]
    moments = moments_of_sets(views, PAIRS, sets, **options)
    return next(moments), (FoldMoments(next(moments), next(moments)) for _ in splits)


def fit_moments(
    moments: Moments, folds: Iterable[FoldMoments], Y: TargetColumns, penalty: Penalty
) -> list[LinearFit]:
    """Fit to `moments`, choosing alphas by their error over `folds`, or else by GCV."""
    errors = []
    held_weight = 0.0
    for fold in folds:
        errors.append(Primal(fold.train, penalty).held_out_error(fold.held))
        held_weight += fold.held.weight
    # Held-out errors are put on the scale of the variance, like those of GCV.
    mean_error = np.sum(errors, axis=0) / held_weight if errors else None
    return Primal(moments, penalty).fit(Y, mean_error)


def fit_ridge(
    X: Rows,
    Y: TargetColumns,
    penalty: Penalty,
    rows: Array | None = None,
    *,
    splits: Sequence[Split] = (),
    weights: Array | None = None,
) -> list[LinearFit]:
    """Fit on `rows`, choosing alphas by their error over `splits`, or else by GCV."""
    if not is_wide(X, rows):
        moments, folds = read_moments(
            [X, Y],
            rows,
            splits,
            weights=weights,
            dtype=penalty.dtype(X, rows),
            extremes=penalty.is_robust,
        )
        return fit_moments(moments, folds, Y, penalty)
    errors = []
    held_weight = 0.0
    for train, test in splits:
        errors.append(Dual(X, Y, train, weights, penalty).held_out_error(test))
        held_weight += len(test) if weights is None else weights[test].sum()
    mean_error = np.sum(errors, axis=0) / held_weight if errors else None
    rows = np.arange(X.shape[0]) if rows is None else rows
    return Dual(X, Y, rows, weights, penalty).fit(Y, mean_error)


def fit_ridge_to_sets(
    X: Rows, Y: TargetColumns, penalty: Penalty, sets: Sequence[Array]
) -> Iterator[list[LinearFit]]:
    """Yield the fits for each set of rows, with alphas by GCV, from one read of X."""
    tall = [rows for rows in sets if not is_wide(X, rows)]
    dtype = penalty.dtype(X, min(sets, key=len))
    moments = moments_of_sets(
        [X, Y], PAIRS, tall, dtype=dtype, extremes=penalty.is_robust
    )
    for rows in sets:
        if is_wide(X, rows):
            yield Dual(X, Y, rows, None, penalty).fit(Y)
        else:
            yield Primal(next(moments), penalty).fit(Y)
