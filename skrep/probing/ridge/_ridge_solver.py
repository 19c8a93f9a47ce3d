"""Ridge regression along a path of penalties.

Each fit minimises  mean((y - Zw - b)²) + α‖w‖²,  where the mean is weighted and Z
holds the centred, and by default standardised, columns of X.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from ..._core._columns import TargetColumns
from ..._core._device import as_type, beside, dtype_of, namespace, to_host
from ..._core._linalg import add_outer, dot_rows, matmul, mirror, rescaled
from ..._core._memory import float64_bytes
from ..._core._moments import Moments, remove_moments, standardise
from ..._core._rows import ascending, reduce_rows
from ..._core._solvers import (
    MAX_SEARCH_CONDITION,
    EigenSolver,
    NeedsDoublePrecision,
    Solver,
    batches_of_alphas,
    make_solver,
    rank_tolerance,
    solutions_along,
    solutions_at,
)
from ..._core._statistics import CROSS, GRAM, LayerStatistics
from ..._core._types import Array, Matrix
from ..._core._wide import Standardised
from .._linear_map import LinearFit, Penalty, is_improving_at_edge, predict
from ._held_out import (
    LEAST_FREEDOM,
    Cells,
    HeldOut,
    join_left_out,
    leave_one_out_errors,
    leave_one_out_outputs,
    outputs_of_rows,
    squared_errors,
    times_each,
)

PAIRS = (GRAM, CROSS)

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


def least_errors(errors: Array) -> Array:
    """Return the number of each target's best alpha. Ties go to the simpler fit."""
    return len(errors) - 1 - errors[::-1].argmin(axis=0)


class System:
    """A factorised training set. Subclasses work in feature or in sample space."""

    solver: Solver
    dtype: Any  # in which rows are multiplied

    def __init__(
        self,
        layer: LayerStatistics,
        Y: TargetColumns,
        rows: Array,
        penalty: Penalty,
        moments: Moments,
    ) -> None:
        self.layer = layer
        self.X = layer.X
        self.Y = Y
        self.weights = layer.weights
        self.rows = self._with_weight(rows)
        self.penalty = penalty
        self.alphas = penalty.alphas
        self.moments = moments
        self.scale = penalty.inverse_scale(moments)
        self.n_live = int(np.count_nonzero(self.scale))  # of its columns
        self.variance = moments.squares[1] / moments.weight

    def _with_weight(self, rows: Array) -> Array:
        """Return those of `rows` that count, ascending."""
        return ascending(rows if self.weights is None else rows[self.weights[rows] > 0])

    def weights_of(self, rows: Array) -> Array:
        """Return the weights of some rows."""
        return np.ones(len(rows)) if self.weights is None else self.weights[rows]

    def _shares_of(self, rows: Array) -> Array:
        return self.weights_of(rows) / self.moments.weight

    def _centred_targets(self, rows: Array) -> Array:
        return np.asarray(self.Y[rows]) - self.moments.means[1]

    def leave_one_out(self) -> HeldOut:
        """Hold out each training row by itself, under this set's standardisation."""
        raise NotImplementedError

    def beside(self, test: Array, origin: Array) -> HeldOut:
        """Hold out rows that are not among the training rows.

        Their outputs are 0 at `origin`.
        """
        raise NotImplementedError

    def _others_than(self, test: Array) -> Array:
        return self.rows[np.isin(self.rows, test, invert=True, kind="table")]

    def without(self, test: Array) -> HeldOut:
        """Hold out some of the training rows from fits to the others.

        Those fits keep this training set's standardisation, so they reuse its products.
        """
        raise NotImplementedError

    def _coef_and_dof(self, alphas: Array) -> tuple[Array, Array]:
        """Solve each column at its own alpha, in the units of X."""
        raise NotImplementedError

    def fit(
        self, errors: Array | None = None, chosen: Array | None = None
    ) -> list[LinearFit]:
        """Solve each target at its `chosen` alpha, by default that of the least error.

        The mean errors have the shape (n_alphas, n_targets). One alpha needs none.
        """
        variances = self.Y.pool(self.variance)
        errors = variances[None] if errors is None else errors
        best = least_errors(errors)
        alphas = self.alphas[best if chosen is None else chosen]
        coef, dof = self._coef_and_dof(np.repeat(alphas, self.Y.widths))
        x_mean, y_mean = self.moments.means
        intercept = y_mean - np.einsum("i,ij->j", x_mean, coef)

        kept = self.moments if self.moments.products else None
        fits = []
        for i, columns in enumerate(self.Y.slices):
            luck = 2 * errors[best[i], i] / self.moments.count  # one column's worth
            margin = EDGE_GAIN * variances[i] + luck
            is_improving = is_improving_at_edge(errors[:, i], best[i], margin)
            fits.append(
                LinearFit(
                    coef[:, columns],
                    intercept[columns],
                    float(alphas[i]),
                    bool(alphas[i] > 0 and is_improving),
                    float(dof[columns.start]),
                    float(errors[best[i], i]),
                    moments=kept,
                )
            )
        return fits


class Primal(System):
    """The d × d normal equations, from moments.

    Rows that are held out are multiplied in `dtype`, and so are the fits without them.
    """

    def __init__(
        self,
        layer: LayerStatistics,
        Y: TargetColumns,
        rows: Array,
        penalty: Penalty,
        moments: Moments,
        dtype: Any = np.float64,
    ) -> None:
        super().__init__(layer, Y, rows, penalty, moments)
        self.dtype = dtype
        self.solver = make_solver(*self._equations(moments), self.alphas)

    def _equations(self, moments: Moments) -> tuple[Matrix, Matrix]:
        factor = self.scale / moments.weight
        matrix = rescaled(moments.products[GRAM], factor, self.scale)
        return matrix, rescaled(moments.products[CROSS], factor)

    def _coef_and_dof(self, alphas: Array) -> tuple[Array, Array]:
        x, dof = solutions_at(self.solver, alphas[None])
        return to_host(x[:, 0]) * self.scale[:, None], dof[0]

    def _standardiser(self, mean: Array) -> Any:
        return partial(standardise, mean=mean, scale=self.scale, dtype=self.dtype)

    def generalised(self) -> HeldOut:
        """Do what `leave_one_out` does, if rows of equal weight have equal leverage.

        This is generalised cross-validation. Its errors need no pass over the rows.
        """
        inflation = self.penalty.inflation
        usual_share = inflation / self.moments.count
        if self.weights is not None:
            usual_share = inflation * np.square(self._shares_of(self.rows)).sum()
        explained = np.empty((len(self.alphas), len(self.variance)))
        n_parameters = np.empty(len(self.alphas))
        for some in batches_of_alphas(self.solver, self.alphas):
            alphas = self.alphas[some, None]
            x, dof = self.solver.solve(alphas)
            explained[some] = to_host(dot_rows(x, self.solver.rhs.T))
            explained[some] += alphas * to_host(dot_rows(x, x))
            n_parameters[some] = dof[:, 0] + 1
        freedom = 1 - usual_share * n_parameters
        errors = np.maximum(self.variance - explained, 0)
        errors /= np.square(freedom.clip(LEAST_FREEDOM))[:, None]
        errors[freedom <= LEAST_FREEDOM] = np.inf

        def freedom_of(rows: Array) -> Array:
            return 1 - np.outer(inflation * self._shares_of(rows), n_parameters)

        return self._each_row_held_out(errors, freedom_of)

    def leave_one_out(self) -> HeldOut:
        """Hold out each training row by itself, under this set's standardisation."""
        job = partial(
            leave_one_out_errors,
            standardiser=self._standardiser(self.moments.means[0]),
            target_means=self.moments.means[1],
            solver=self.solver,
            alphas=self.alphas,
        )
        views = [self.X, self.Y, self._shares_of(np.arange(self.Y.shape[0]))]
        ((errors, freedom),) = reduce_rows(views, [(job, self.rows)], join_left_out)
        return self._each_row_held_out(
            errors, lambda rows: freedom[self.rows.searchsorted(rows)]
        )

    def _each_row_held_out(
        self, mean_errors: Array, freedom_of: Callable[[Array], Array]
    ) -> HeldOut:
        """Hold out all rows, given a function for some rows' freedom at each alpha."""

        def outputs(choices: Array, all_cells: Sequence[Cells]) -> Iterator[Array]:
            mean = self.moments.means[0]
            all_fitted = self._outputs(self.solver, mean, choices, all_cells)
            for (rows, columns), fitted in zip(all_cells, all_fitted, strict=True):
                truth = self._centred_targets(rows)[:, None, columns].astype(self.dtype)
                freedom = freedom_of(rows).astype(self.dtype)
                freedom = freedom.take(choices[:, columns], axis=1)
                # A row that is fitted exactly has lost its residual to rounding.
                residuals = np.broadcast_to(truth, fitted.shape).copy()
                has_freedom = freedom > LEAST_FREEDOM
                np.divide(truth - fitted, freedom, out=residuals, where=has_freedom)
                shares = self.penalty.inflation * self._shares_of(rows)
                yield leave_one_out_outputs(truth, residuals, shares)

        errors = self.moments.weight * self.Y.pool(mean_errors)
        return HeldOut(self.rows, self.rows, errors, outputs)

    def _moments_of(self, test: Array) -> Moments:
        return self.layer.moments(test, self.Y, pairs=PAIRS, dtype=self.dtype)

    def beside(self, test: Array, origin: Array) -> HeldOut:
        """Hold out rows that are not among the training rows."""
        errors = self._error(self.solver, self.moments, self._moments_of(test))
        outputs = partial(self._outputs, self.solver, origin)
        return HeldOut(self._with_weight(test), self.rows, errors, outputs)

    def without(self, test: Array) -> HeldOut:
        """Hold out some of the training rows from fits to the others."""
        held = self._moments_of(test)
        rest = remove_moments(self.moments, held)
        solver = _search_solver(
            *self._equations(rest),
            self.alphas,
            self.dtype,
            prefers_eigenvectors=self._has_many_classes,
        )
        return HeldOut(
            self._with_weight(test),
            self._others_than(test),
            self._error(solver, rest, held),
            partial(self._outputs, solver, self.moments.means[0]),
        )

    def _outputs(
        self, solver: Solver, origin: Array, choices: Array, all_cells: Sequence[Cells]
    ) -> Iterator[Array]:
        x = as_type(solutions_at(solver, self.alphas[choices])[0], self.dtype)
        for rows, columns in all_cells:
            job = partial(
                outputs_of_rows,
                standardiser=self._standardiser(origin),
                x=x[:, :, columns],
            )
            yield reduce_rows([self.X], [(job, rows)], np.vstack)[0]

    @property
    def _has_many_classes(self) -> bool:
        """Whether `_errors_by_target` saves more time than eigenvectors cost."""
        widths = self.Y.widths
        return widths.mean() > 4 and 16 * widths.sum() > len(self.scale)

    def _error(self, solver: Solver, fitted: Moments, held: Moments) -> Array:
        # The held-out products, about the fitted means and in the units of the solver.
        x_gap = (held.means[0] - fitted.means[0]) * self.scale
        y_gap = held.means[1] - fitted.means[1]
        scatter = rescaled(held.products[GRAM], self.scale, self.scale)
        add_outer(scatter, held.weight * x_gap, x_gap)
        cross = rescaled(held.products[CROSS], self.scale)
        add_outer(cross, held.weight * x_gap, y_gap)
        of_the_mean = self.Y.pool(held.squares[1] + held.weight * y_gap**2)
        if isinstance(solver, EigenSolver) and self._has_many_classes:
            return of_the_mean + self._errors_by_target(solver, scatter, cross)
        return of_the_mean + self._errors_by_column(solver, scatter, cross)

    def _errors_by_column(
        self, solver: Solver, scatter: Matrix, cross: Matrix
    ) -> Array:
        """Return xᵀ·scatter·x − 2xᵀ·cross, for the solution x of each alpha."""
        errors = []
        for _, x in solutions_along(solver, self.alphas):
            coef = x.T.reshape(-1, *cross.T.shape)
            scattered = matmul(x.T, as_type(scatter, dtype_of(x))).reshape(coef.shape)
            errors.append(to_host(dot_rows(scattered - 2 * cross.T, coef)))
        return self.Y.pool(np.vstack(errors))

    def _errors_by_target(
        self, solver: EigenSolver, scatter: Matrix, cross: Matrix
    ) -> Array:
        """Do the same with no solution formed.

        Along the eigenvectors, alpha only rescales the rows of the right-hand side. So
        a target's columns can be summed once, before any alpha is tried.
        """
        vectors = solver.vectors
        scatter = matmul(
            vectors.T, matmul(as_type(scatter, dtype_of(vectors)), vectors)
        )
        factors = beside(1 / (solver.values + self.alphas[:, None]), scatter)
        overlaps = matmul(factors, solver.rhs * matmul(vectors.T, cross))
        errors = -2 * self.Y.pool(to_host(overlaps))
        for i, columns in enumerate(self.Y.slices):
            products = matmul(solver.rhs[:, columns], solver.rhs[:, columns].T)
            products *= scatter
            errors[:, i] += to_host(dot_rows(matmul(factors, products), factors))
        return errors


def _fits_float32(sizes: Array) -> bool:
    """Tell whether float32 can hold products of numbers of these sizes."""
    return bool(((sizes == 0) | ((sizes > 1e-12) & (sizes < 1e12))).all())


def _search_solver(
    matrix: Matrix, rhs: Matrix, alphas: Array, dtype: Any, **options: bool
) -> Solver:
    """Return a solver that is good enough to choose alpha, in `dtype` if it may be."""
    is_in_range = _fits_float32(to_host(namespace(rhs).max(abs(rhs), axis=0)))
    if dtype == np.float32 and len(matrix) > 2 and is_in_range:
        with suppress(NeedsDoublePrecision):
            single = as_type(matrix, dtype)
            return make_solver(single, rhs, alphas, MAX_SEARCH_CONDITION, **options)
    return make_solver(as_type(matrix, float), rhs, alphas, **options)


class Dual(System):
    """The n × n kernel equations, for more columns than rows."""

    def __init__(
        self,
        layer: LayerStatistics,
        Y: TargetColumns,
        rows: Array,
        penalty: Penalty,
        moments: Moments,
        dtype: Any,
    ) -> None:
        self.dtype = dtype
        super().__init__(layer, Y, rows, penalty, moments)
        self.roots = np.sqrt(self._shares_of(self.rows))[:, None]
        if not _fits_float32(np.concatenate([self.scale, np.sqrt(self.variance)])):
            self.dtype = np.float64
        try:
            self._factorise()
        except NeedsDoublePrecision:
            self.dtype = np.float64
            self._factorise()

    def _factorise(self) -> None:
        self.kernel = mirror(self._standardised(self.rows).lower_gram())
        matrix, rhs, self.lift = self._equations(self.kernel, self.rows)
        self.solver = make_solver(matrix, rhs, self.alphas)

    def _equations(self, kernel: Matrix, rows: Array) -> tuple[Matrix, Array, float]:
        """Return a centred kernel's equations, and what a 0 eigenvalue is lifted to.

        Centring makes the kernel singular along a direction that the targets lack. A
        mean eigenvalue there changes no solution, and lets float32 be used.
        """
        shares = self._shares_among(rows)
        lift = float(shares @ to_host(kernel.diagonal()) / len(rows))
        roots = np.sqrt(shares)
        factors = beside(roots.astype(dtype_of(kernel)), kernel)
        matrix = kernel + lift
        matrix *= factors
        matrix *= factors[:, None]
        targets = self._centred_targets(rows)
        targets -= np.einsum("n,nk->k", shares, targets)
        return matrix, roots[:, None] * targets, lift

    def _shares_among(self, rows: Array) -> Array:
        weights = self.weights_of(rows)
        return weights / weights.sum()

    def _standardised(self, rows: Array) -> Standardised:
        mean = self.moments.means[0]
        return Standardised(self.X, rows, mean, self.scale, self.dtype)

    def _coef_and_dof(self, alphas: Array) -> tuple[Array, Array]:
        x, dof = solutions_at(self.solver, alphas[None])
        mixed = self._standardised(self.rows).mixed(rescaled(x[:, 0], self.roots[:, 0]))
        dof_of_lift = self.lift / (self.lift + alphas) if self.lift else 0
        return mixed * self.scale[:, None], dof[0] - dof_of_lift

    def leave_one_out(self) -> HeldOut:
        """Hold out each training row by itself, under this set's standardisation.

        A row's residual is α·x/√share, and 1 less its leverage is α times its entry of
        the inverse's diagonal. Alpha cancels, so that an exact fit does no harm.
        """
        # A kernel with copies has no inverse at alpha 0, but the errors have a limit.
        trace = self.lift * (len(self.rows) + 1) or 1.0
        least = 2 * rank_tolerance(len(self.rows)) * trace
        alphas = np.maximum(self.alphas, least)
        of_lift = self.roots**2 / (self.lift + alphas)
        diagonal = self.solver.inverse_diagonal(alphas).T - of_lift
        diagonal = diagonal.clip(np.finfo(float).eps * of_lift)
        errors = np.empty((len(alphas), self.Y.shape[1]))
        for some, x in solutions_along(self.solver, alphas):
            gaps = x.T.reshape(-1, errors.shape[1], len(x))
            gaps = gaps / beside(diagonal.T[some, None], x)
            errors[some] = self.moments.weight * to_host(dot_rows(gaps, gaps))

        def outputs(choices: Array, all_cells: Sequence[Cells]) -> Iterator[Array]:
            x = to_host(solutions_at(self.solver, alphas[choices])[0])
            for rows, columns in all_cells:
                places = self.rows.searchsorted(rows)
                truth = self._centred_targets(rows)[:, None, columns]
                residuals = x[:, :, columns][places] / self.roots[places, None]
                residuals /= diagonal[places][:, choices[:, columns]]
                yield leave_one_out_outputs(truth, residuals, self._shares_of(rows))

        return HeldOut(self.rows, self.rows, self.Y.pool(errors), outputs)

    def beside(self, test: Array, origin: Array) -> HeldOut:
        """Hold out rows that are not among the training rows."""
        test = self._with_weight(test)
        cross = self._standardised(test).products_with(self._standardised(self.rows))
        direction = (self.moments.means[0] - origin) * self.scale**2
        of_mean = predict(self.X[self.rows], direction[:, None], np.zeros(1)).T
        return self._held_out(self.solver, cross, of_mean, self.rows, test)

    def without(self, test: Array) -> HeldOut:
        """Hold out some of the training rows from fits to the others."""
        train, test = self._others_than(test), self._with_weight(test)
        places = beside(self.rows.searchsorted(np.append(train, test)), self.kernel)
        both = namespace(places).take(self.kernel[places], places[: len(train)], axis=1)
        # The kernel is centred again, on the mean of `train`.
        shares = self._shares_among(train).astype(self.dtype)
        of_mean = matmul(shares[None], both[: len(train)])
        both -= of_mean
        both -= matmul(both, shares[:, None])
        matrix, rhs, _ = self._equations(both[: len(train)], train)
        solver = _search_solver(matrix, rhs, self.alphas, self.dtype)
        return self._held_out(solver, both[len(train) :], to_host(of_mean), train, test)

    def _held_out(
        self, solver: Solver, cross: Matrix, of_mean: Array, train: Array, test: Array
    ) -> HeldOut:
        """Hold out `test`, given its products with `train`, about the mean of `train`.

        `of_mean` holds the products of that mean, taken about the outputs' origin.
        """
        shares = self._shares_among(train)
        cross = cross * beside(np.sqrt(shares), cross)
        of_mean = (of_mean - np.average(of_mean[0], weights=shares)) * np.sqrt(shares)
        mean = np.einsum("n,nk->k", shares, self._centred_targets(train))
        truth = self._centred_targets(test) - mean
        weights = np.tile(self.weights_of(test)[:, None], len(self.alphas))
        errors = squared_errors(cross, truth, weights, solver, self.alphas)

        def outputs(choices: Array, all_cells: Sequence[Cells]) -> Iterator[Array]:
            x = solutions_at(solver, self.alphas[choices])[0]
            for rows, columns in all_cells:
                products = cross[test.searchsorted(rows)] + beside(of_mean, cross)
                yield times_each(products, x[:, :, columns])

        return HeldOut(test, train, self.Y.pool(errors), outputs)
