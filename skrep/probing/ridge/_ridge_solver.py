"""Ridge regression along a path of penalties.

Each fit minimises  mean((y - Zw - b)²) + α‖w‖²,  where the mean is weighted and Z
holds the centred, and by default standardised, columns of X.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._core._columns import TargetColumns
from ..._core._linalg import lower_gram, matmul, mirror
from ..._core._memory import float64_bytes
from ..._core._moments import Moments, moments_of, moments_of_sets, remove_moments
from ..._core._solvers import (
    MAX_SEARCH_CONDITION,
    NeedsDoublePrecision,
    Solver,
    make_solver,
    solutions_along,
)
from ..._core._types import Array, Rows, Solution, Split
from .._linear_map import (
    LinearFit,
    Penalty,
    is_improving_at_edge,
    is_wide,
    standardised_columns,
)

PAIRS = ((0, 0), (0, 1))  # XᵀX and XᵀY


# The gain in R² over the grid's last step that counts as "still improving".
EDGE_GAIN = 1e-3


def ridge_memory(n_rows: int, width: int, n_columns: int) -> float:
    """Estimate the bytes that a fit takes, cross-validated or not."""
    size = min(n_rows, width)
    n_square_matrices = 6
    n_column_copies = 6  # of the coefficients, or of a block of the targets
    column_length = max(width, min(n_rows, 2048))
    return float64_bytes(
        n_square_matrices * size**2 + n_column_copies * column_length * n_columns
    )


class _System:
    """A factorised training set. Subclasses work in feature or in sample space."""

    solver: Solver

    def __init__(self, moments: Moments, penalty: Penalty) -> None:
        self.moments = moments
        self.alphas = penalty.alphas
        self.scale = penalty.inverse_scale(moments)
        self.variance = moments.squares[1] / moments.weight

    def _solve(self, alpha: float) -> Solution:
        return self.solver.solve(alpha)

    def inner_error(self, train: Array, test: Array) -> Array:
        """Return the summed squared error on `test` of fits to the other rows, `train`.

        Those fits keep this training set's standardisation, so they reuse its products.
        """
        raise NotImplementedError

    def _training_error(self, alpha: float, solution: Solution) -> Array:
        raise NotImplementedError

    def _coef(self, x: Array) -> Array:
        raise NotImplementedError

    def gcv_error(self) -> Array:
        """Return the generalised cross-validation error, (n_alphas, n_columns)."""
        errors = np.full((len(self.alphas), len(self.variance)), np.inf)
        for i, alpha in enumerate(self.alphas.tolist()):
            solution = self._solve(alpha)
            free = 1 - (solution.dof + 1) / self.moments.count
            if free > 1e-10:
                errors[i] = self._training_error(alpha, solution) / free**2
        return errors

    def fit(
        self, targets: TargetColumns, errors: Array | None = None
    ) -> list[LinearFit]:
        """Solve each target at the alpha with the least error, by default GCV's."""
        if errors is None:
            several = len(self.alphas) > 1
            errors = self.gcv_error() if several else self.variance[None]
        errors = targets.pool(errors)
        best = len(errors) - 1 - errors[::-1].argmin(axis=0)  # ties: the simpler fit
        x = np.empty_like(self.solver.rhs)
        dof = np.empty(len(best))
        for i in np.unique(best):
            solution = self._solve(float(self.alphas[i]))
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
                    float(errors[best[i], i]),
                    moments=kept,
                )
            )
        return fits


class Primal(_System):
    """The d × d normal equations, from moments alone.

    `inner_error` needs `read`, which returns the moments of some of the rows. Its fits
    only choose alpha, and are made in `search_dtype`.
    """

    def __init__(
        self,
        moments: Moments,
        penalty: Penalty,
        read: Any = None,
        search_dtype: Any = np.float64,
    ) -> None:
        super().__init__(moments, penalty)
        self.read = read
        self.search_dtype = search_dtype
        self.solver = make_solver(*self._equations(moments), self.alphas)

    def _equations(self, moments: Moments) -> tuple[Array, Array]:
        factor = self.scale[:, None] / moments.weight
        matrix = moments.products[0, 0] * factor
        matrix *= self.scale
        return matrix, moments.products[0, 1] * factor

    def _training_error(self, alpha: float, solution: Solution) -> Array:
        x = solution.x
        explained = np.einsum("ij,ij->j", x, self.solver.rhs + alpha * x)
        return np.maximum(self.variance - explained, 0)

    def _coef(self, x: Array) -> Array:
        return x * self.scale[:, None]

    def held_out_error(self, held: Moments) -> Array:
        """Return the summed squared error on other rows, (n_alphas, n_columns)."""
        return self._error(self.solver, self.moments, held)

    def inner_error(self, train: Array, test: Array) -> Array:
        """Return the summed squared error on `test` of fits to the other rows."""
        return self.error_without(self.read(test))

    def error_without(self, held: Moments) -> Array:
        """Do what `inner_error` does, given the moments of the held-out rows."""
        if held.count in (0, self.moments.count):
            return np.zeros((len(self.alphas), len(self.variance)))
        rest = remove_moments(self.moments, held)
        matrix, rhs = self._equations(rest)
        return self._error(
            _search_solver(matrix, rhs, self.alphas, self.search_dtype), rest, held
        )

    def _error(self, solver: Solver, fitted: Moments, held: Moments) -> Array:
        """Return the errors, with all terms in the standardised units of the solver."""
        x_gap = (held.means[0] - fitted.means[0]) * self.scale
        y_gap = held.means[1] - fitted.means[1]
        scatter = held.products[0, 0] * self.scale * self.scale[:, None]
        cross = held.products[0, 1].T * self.scale
        errors = []
        for x in solutions_along(solver, self.alphas):
            coef = x.T.reshape(-1, *cross.shape)
            pull = matmul(x.T, scatter.astype(x.dtype, copy=False)).reshape(coef.shape)
            bias = y_gap - np.einsum("akd,d->ak", coef, x_gap)
            spread = np.einsum("akd,akd->ak", pull - 2 * cross, coef)
            errors.append(spread + held.weight * bias**2)
        return np.vstack(errors) + held.squares[1]


def _fits_float32(sizes: Array) -> bool:
    """Tell whether float32 can hold products of numbers of these sizes."""
    return bool(((sizes == 0) | ((sizes > 1e-12) & (sizes < 1e12))).all())


def _search_solver(matrix: Array, rhs: Array, alphas: Array, dtype: Any) -> Solver:
    """Return a solver that is good enough to choose alpha, in `dtype` if it may be."""
    is_in_range = _fits_float32(np.abs(rhs).max(axis=0))
    if dtype == np.float32 and len(matrix) > 2 and is_in_range:
        with suppress(NeedsDoublePrecision):
            return make_solver(
                matrix.astype(dtype, copy=False), rhs, alphas, MAX_SEARCH_CONDITION
            )
    return make_solver(matrix.astype(float, copy=False), rhs, alphas)


class Dual(_System):
    """The n × n kernel equations, for more columns than rows."""

    def __init__(
        self,
        X: Rows,
        Y: TargetColumns,
        rows: Array,
        weights: Array | None,
        penalty: Penalty,
        moments: Moments | None = None,
    ) -> None:
        self.X = X
        self.Y = Y
        self.weights = np.ones(X.shape[0]) if weights is None else weights
        self.rows = np.sort(rows[self.weights[rows] > 0])
        self.dtype = penalty.kernel_dtype(X, self.rows)
        if moments is None:
            options: dict[str, Any] = {
                "dtype": self.dtype,
                "extremes": penalty.is_robust,
            }
            moments = moments_of([X, Y], [], self.rows, weights=weights, **options)
        super().__init__(moments, penalty)
        self.roots = np.sqrt(self.weights[self.rows] / moments.weight)[:, None]
        if not _fits_float32(np.concatenate([self.scale, np.sqrt(self.variance)])):
            self.dtype = np.float64
        try:
            self._factorise()
        except NeedsDoublePrecision:
            self.dtype = np.float64
            self._factorise()

    def _factorise(self) -> None:
        size = len(self.rows)
        self.kernel = np.zeros((size, size), self.dtype)
        for Z in self._column_blocks(self.rows):
            lower_gram(Z.T, add_to=self.kernel)
        mirror(self.kernel)
        matrix, rhs, self.lift = self._equations(self.kernel, self.rows)
        self.solver = make_solver(matrix, rhs, self.alphas)

    def _equations(self, kernel: Array, rows: Array) -> tuple[Array, Array, float]:
        """Return a centred kernel's equations, and what a 0 eigenvalue is lifted to.

        Centring makes the kernel singular along a direction that the targets lack. A
        mean eigenvalue there changes no solution, and lets float32 be used.
        """
        shares = self.weights[rows] / self.weights[rows].sum()
        lift = float(shares @ kernel.diagonal() / len(rows))
        roots = np.sqrt(shares)
        matrix = kernel + kernel.dtype.type(lift)
        matrix *= roots.astype(kernel.dtype)
        matrix *= roots.astype(kernel.dtype)[:, None]
        targets = np.asarray(self.Y[rows]) - self.moments.means[1]
        targets -= np.einsum("n,nk->k", shares, targets)
        return matrix, roots[:, None] * targets, lift

    def _solve(self, alpha: float) -> Solution:
        solution = self.solver.solve(alpha)
        of_lift = self.lift / (self.lift + alpha) if self.lift else 0
        return solution._replace(dof=solution.dof - of_lift)

    def _column_blocks(self, rows: Array) -> Iterator[Array]:
        mean = self.moments.means[0]
        return standardised_columns(self.X, rows, mean, self.scale, self.dtype)

    def _training_error(self, alpha: float, solution: Solution) -> Array:
        return alpha**2 * np.square(solution.x).sum(axis=0) + solution.unreached

    def _coef(self, x: Array) -> Array:
        mixture = (self.roots * x).astype(self.dtype)
        blocks = [matmul(Z.T, mixture) for Z in self._column_blocks(self.rows)]
        return np.vstack(blocks) * self.scale[:, None]

    def held_out_error(self, rows: Array) -> Array:
        """Return the summed squared error on other rows, (n_alphas, n_columns)."""
        cross = np.zeros((len(rows), len(self.rows)))
        for held, own in zip(
            self._column_blocks(rows), self._column_blocks(self.rows), strict=True
        ):
            cross += matmul(held, own.T)
        return self._error(self.solver, cross, self.rows, rows)

    def inner_error(self, train: Array, test: Array) -> Array:
        """Return the summed squared error on `test` of fits to the other rows."""
        train, test = (rows[self.weights[rows] > 0] for rows in (train, test))
        if not (len(train) and len(test)):
            return np.zeros((len(self.alphas), len(self.variance)))
        places = self.rows.searchsorted(np.concatenate([train, test]))
        both = self.kernel[places].take(places[: len(train)], axis=1)
        # The kernel is centred again, on the mean of `train`.
        shares = (self.weights[train] / self.weights[train].sum()).astype(self.dtype)
        both -= matmul(shares[None], both[: len(train)])
        both -= matmul(both, shares[:, None])
        matrix, rhs, _ = self._equations(both[: len(train)], train)
        solver = _search_solver(matrix, rhs, self.alphas, self.dtype)
        return self._error(solver, both[len(train) :], train, test)

    def _error(self, solver: Solver, cross: Array, train: Array, test: Array) -> Array:
        shares = self.weights[train] / self.weights[train].sum()
        mean = np.einsum(
            "n,nk->k", shares, np.asarray(self.Y[train]) - self.moments.means[1]
        )
        truth = np.asarray(self.Y[test]) - self.moments.means[1] - mean
        errors = []
        for x in solutions_along(solver, self.alphas):
            outputs = matmul(cross, np.sqrt(shares)[:, None] * x)
            gaps = outputs.reshape(len(test), -1, truth.shape[1]) - truth[:, None]
            errors.append(np.einsum("n,nak,nak->ak", self.weights[test], gaps, gaps))
        return np.vstack(errors)


class FoldMoments(NamedTuple):
    """The moments of a fold's training rows, and of its held-out rows."""

    # None if they are all the other rows, and keep the standardisation of all rows.
    train: Moments | None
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
    system = Primal(moments, penalty)
    errors = []
    held_weight = 0.0
    for fold in folds:
        if fold.train is None:
            errors.append(system.error_without(fold.held))
        else:
            errors.append(Primal(fold.train, penalty).held_out_error(fold.held))
        held_weight += fold.held.weight
    # Held-out errors are put on the scale of the variance, like those of GCV.
    mean_error = np.sum(errors, axis=0) / held_weight if errors else None
    return system.fit(Y, mean_error)


def fit_ridge_on_folds(
    X: Rows,
    Y: TargetColumns,
    penalty: Penalty,
    rows: Array | None,
    splits: Sequence[Split],
    weights: Array | None,
) -> list[LinearFit]:
    """Fit on `rows`, choosing alphas over folds that are each standardised anew."""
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
    errors = [Dual(X, Y, a, weights, penalty).held_out_error(b) for a, b in splits]
    rows = np.arange(X.shape[0]) if rows is None else rows
    return Dual(X, Y, rows, weights, penalty).fit(
        Y, _mean_error(errors, splits, weights)
    )


def fit_ridge_to_sets(
    X: Rows,
    Y: TargetColumns,
    penalty: Penalty,
    sets: Sequence[Array | None],
    inner_splits: Sequence[Sequence[Split]],
    weights: Array | None = None,
) -> Iterator[list[LinearFit]]:
    """Yield the fits for each set of rows, whose moments come from one read of X.

    Alphas are chosen on a set's `inner_splits`, each of which must cut the set in two,
    or by GCV if it has none. None stands for all rows.
    """
    all_rows = [np.arange(X.shape[0]) if rows is None else rows for rows in sets]
    smallest = min(all_rows, key=len)
    options: dict[str, Any] = {"weights": weights, "extremes": penalty.is_robust}
    tall = [rows for rows in sets if not is_wide(X, rows)]
    wide = [rows for rows in sets if is_wide(X, rows)]
    dtype = penalty.dtype(X, smallest)
    of_tall = moments_of_sets([X, Y], PAIRS, tall, dtype=dtype, **options)
    of_wide = moments_of_sets(
        [X, Y], [], wide, dtype=penalty.kernel_dtype(X, smallest), **options
    )
    read = partial(moments_of, [X, Y], PAIRS, weights=weights, dtype=dtype)
    for rows, splits in zip(all_rows, inner_splits, strict=True):
        system: _System
        if is_wide(X, rows):
            system = Dual(X, Y, rows, weights, penalty, next(of_wide))
        else:
            system = Primal(next(of_tall), penalty, read, dtype)
        errors = [system.inner_error(train, test) for train, test in splits]
        yield system.fit(Y, _mean_error(errors, splits, weights))
        del system  # or two are alive while the next is made


def _mean_error(
    errors: Sequence[Array], splits: Sequence[Split], weights: Array | None
) -> Array | None:
    """Put summed errors on the scale of the variance, like those of GCV."""
    tests = [test for _, test in splits]
    total = sum(len(test) if weights is None else weights[test].sum() for test in tests)
    return np.sum(errors, axis=0) / total if total else None
