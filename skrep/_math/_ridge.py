"""Ridge regression along a path of penalties.

Each fit minimises  mean((y - Zw - b)²) + α‖w‖²,  where the mean is weighted and Z
holds the centred, and by default standardised, columns of X.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ._columns import TargetColumns
from ._cpu._blas import lower_gram, matmul, mirror
from ._moments import Moments, moments_of, moments_of_sets
from ._rows import BLOCK_SIZE, map_rows, row_blocks, work_dtype
from ._solvers import make_solver
from ._types import Array, Rows, Solution, Split

PAIRS = ((0, 0), (0, 1))  # XᵀX and XᵀY

# Float32 products move the eigenvalues of a correlation matrix by up to about 1e-5.
MIN_SINGLE_PRECISION_ALPHA = 1e-4

# The gain in R² over the grid's last step that counts as "still improving".
EDGE_GAIN = 1e-3


@dataclass(frozen=True)
class Penalty:
    """The penalties to choose from, ascending, and the columns that they act on."""

    alphas: Array
    standardize: bool

    def dtype(self, X: Rows) -> type[np.floating]:
        """Return the precision to multiply in: that of X, where it is safe."""
        safe = self.standardize and self.alphas[0] >= MIN_SINGLE_PRECISION_ALPHA
        # Near n = d the residual is a small difference of large terms.
        return work_dtype(X) if safe and X.shape[0] > 4 * X.shape[1] else np.float64


@dataclass(frozen=True)
class RidgeFit:
    """A linear map in the input's units, and the penalty chosen for each target."""

    coef: Array  # (d, n_columns)
    intercept: Array  # (n_columns,)
    alpha: Array  # (n_targets,)
    dof: Array  # (n_targets,)
    at_edge: Array  # (n_targets,); a wider grid would probably score better
    moments: Moments | None  # what a later batch can be merged into


def ridge_memory(n_rows: int, width: int, n_columns: int) -> float:
    """Estimate the bytes that a fit takes, cross-validated or not."""
    size = min(n_rows, width)
    return 8.0 * (6 * size**2 + 6 * max(width, min(n_rows, 2048)) * n_columns)


def predict(X: Rows, coef: Array, intercept: Array) -> Array:
    """Return ``X @ coef + intercept`` in float64, without copying X."""

    def apply(block: Array) -> Array:
        return matmul(block.astype(float, copy=False), coef) + intercept

    return map_rows(apply, X, coef.shape[1])


class _System:
    """A factorised training set. Subclasses work in feature or in sample space."""

    def __init__(self, moments: Moments, penalty: Penalty) -> None:
        self.moments, self.alphas = moments, penalty.alphas
        self.scale = moments.inverse_scale(0, standardize=penalty.standardize)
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

    def fit(self, targets: TargetColumns, errors: Array | None = None) -> RidgeFit:
        """Solve each target at the alpha with the least error, by default GCV's."""
        if errors is None:
            several = len(self.alphas) > 1
            errors = self.gcv_error() if several else self.variance[None]
        errors = targets.pool(errors)
        best = len(errors) - 1 - errors[::-1].argmin(axis=0)  # ties: the simpler fit
        x, dof = np.empty_like(self.solver.rhs), np.empty(len(best))
        for i in np.unique(best):
            solution = self.solver.solve(float(self.alphas[i]))
            columns = np.repeat(best == i, targets.widths)
            x[:, columns], dof[best == i] = solution.x[:, columns], solution.dof
        coef = self._coef(self.solver.restore(x))
        x_mean, y_mean = self.moments.means
        intercept = y_mean - np.einsum("i,ij->j", x_mean, coef)

        at_edge = np.zeros(len(best), dtype=bool)
        if len(errors) > 1:
            margin = EDGE_GAIN * targets.pool(self.variance)
            for edge, inner in [(0, 1), (len(errors) - 1, -2)]:
                luck = 2 * errors[edge] / self.moments.count  # one column's worth
                improving = errors[edge] + margin + luck < errors[inner]
                at_edge |= (best == edge) & improving & (self.alphas[edge] > 0)
        kept = self.moments if self.moments.products else None
        return RidgeFit(coef, intercept, self.alphas[best], dof, at_edge, kept)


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
        moments = moments_of([X, Y], [], self.rows, weights=weights, dtype=np.float64)
        self.roots = np.sqrt(self.weights[self.rows] / moments.weight)[:, None]
        super().__init__(moments, penalty)

    def _column_blocks(self, rows: Array) -> Iterator[Array]:
        """Yield Z for `rows` in blocks of columns, the same blocks for any rows."""
        for block in row_blocks(*self.X.shape[::-1], at_least=1024):
            Z = self.X[rows, block] - self.moments.means[0][block]
            Z *= self.scale[block]
            yield Z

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


def is_wide(X: Rows, rows: Array | None) -> bool:
    n_rows = X.shape[0] if rows is None else len(rows)
    return X.shape[1] > n_rows and isinstance(X, np.ndarray)


def sets_to_read(rows: Array | None, splits: Sequence[Split]) -> list[Array | None]:
    """Return the sets of rows whose moments `fit_moments` takes, in its order."""
    return [rows, *(part for split in splits for part in split)]


def fit_moments(
    moments: Iterator[Moments], Y: TargetColumns, penalty: Penalty
) -> RidgeFit:
    """Fit to the first moments; any others are the folds that choose the alphas."""
    system, errors, held_weight = Primal(next(moments), penalty), [], 0.0
    for train, held in zip(moments, moments, strict=True):
        errors.append(Primal(train, penalty).held_out_error(held))
        held_weight += held.weight
    # Held-out errors are put on the scale of the variance, like those of GCV.
    return system.fit(Y, np.sum(errors, axis=0) / held_weight if errors else None)


def fit_ridge(
    X: Rows,
    Y: TargetColumns,
    penalty: Penalty,
    rows: Array | None = None,
    *,
    splits: Sequence[Split] = (),
    weights: Array | None = None,
) -> RidgeFit:
    """Fit on `rows`, choosing alphas by their error over `splits`, or else by GCV."""
    if not is_wide(X, rows):
        sets, dtype = sets_to_read(rows, splits), penalty.dtype(X)
        moments = moments_of_sets([X, Y], PAIRS, sets, weights=weights, dtype=dtype)
        return fit_moments(moments, Y, penalty)
    errors = [
        Dual(X, Y, train, weights, penalty).held_out_error(test)
        for train, test in splits
    ]
    held = sum(len(t) if weights is None else weights[t].sum() for _, t in splits)
    system = Dual(
        X, Y, np.arange(X.shape[0]) if rows is None else rows, weights, penalty
    )
    return system.fit(Y, np.sum(errors, axis=0) / held if splits else None)


def fit_ridge_to_sets(
    X: Rows, Y: TargetColumns, penalty: Penalty, sets: Sequence[Array]
) -> Iterator[RidgeFit]:
    """Yield a fit for each set of rows, with alphas by GCV, sharing one read of X."""
    tall = [rows for rows in sets if not is_wide(X, rows)]
    moments = moments_of_sets([X, Y], PAIRS, tall, dtype=penalty.dtype(X))
    for rows in sets:
        if is_wide(X, rows):
            yield Dual(X, Y, rows, None, penalty).fit(Y)
        else:
            yield Primal(next(moments), penalty).fit(Y)
