"""What ridge fits give on rows that they did not learn from.

Leaving a row out of a least-squares fit divides its residual by 1 less its leverage,
which is called its freedom here. So one fit gives the errors of all those refits.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..._core._columns import TargetColumns
from ..._core._device import as_type, beside, dtype_of, to_host
from ..._core._linalg import matmul
from ..._core._rows import MAX_BLOCK_ROWS, blocks_of, row_blocks
from ..._core._solvers import Solver, solutions_along
from ..._core._types import Array, Matrix, Rows

# Generalised cross-validation gives all rows the mean leverage, and chooses an alpha
# near 0 if some have far more. An embedding layer needs this many rows for each column,
# since its common words repeat and its rare ones stand alone. For the length of words
# in MiniLM's, it costs 0.49 of R² at 3 rows a column, 0.11 at 5 and 0.01 at 10.
MIN_ROWS_FOR_GCV = 15

# A row with less freedom is fitted exactly, up to rounding, whatever its target.
LEAST_FREEDOM = 1e-10


class Cells(NamedTuple):
    """Some rows, ascending and distinct, in some of the targets' columns."""

    rows: Array
    columns: slice


class HeldOut(NamedTuple):
    """Some rows, and what the fits without them give on them at each alpha."""

    rows: Array
    trained: Array  # the rows of those fits
    errors: Array  # (n_alphas, n_targets): weighted sums of squares
    # Takes the numbers of some alphas for each column, as (n_choices, n_columns), and
    # several `Cells`. Yields the outputs of each as (n_rows, n_choices, n_columns).
    # They lack the intercept, and are 0 at the mean training row.
    outputs: Callable[[Array, Sequence[Cells]], Iterator[Array]]


def is_gcv_safe(width: int, rows: Array, weights: Array | None = None) -> bool:
    """Tell whether there are rows enough, if all weighed as much as the heaviest."""
    n_rows = len(rows) if weights is None else weights[rows].sum() / weights[rows].max()
    return bool(n_rows >= MIN_ROWS_FOR_GCV * width)


def times_each(rows: Matrix, x: Matrix) -> Array:
    """Multiply rows by solutions of the shape (size, n_choices, n_columns)."""
    product = matmul(rows, x.reshape(len(x), -1))
    return to_host(product).reshape(len(rows), *x.shape[1:])


def outputs_of_rows(
    X: Rows, *, rows: Array, standardiser: Callable[[Rows], Matrix], x: Matrix
) -> Array:
    """Return `times_each` for some rows of X, once they are standardised."""
    return np.vstack([times_each(standardiser(X[b]), x) for b in blocks_of(X, rows)])


def squared_errors(
    rows: Matrix, truth: Matrix, weights: Array, solver: Solver, alphas: Array
) -> Array:
    """Return the weighted errors of some rows' fits, as (n_alphas, n_columns).

    `weights` has a column for each alpha.
    """
    dtype = dtype_of(rows)
    truth = beside(as_type(truth, dtype), rows)
    by_alpha = beside(np.ascontiguousarray(weights.T[:, None], float), rows)
    errors = []
    for some, x in solutions_along(solver, alphas):
        gaps = matmul(rows, as_type(x, dtype)).reshape(len(rows), -1, truth.shape[1])
        gaps -= truth[:, None]
        gaps *= gaps
        errors.append(to_host(matmul(by_alpha[some], gaps.swapaxes(0, 1)))[:, 0])
    return np.vstack(errors)


def leave_one_out_errors(
    X: Rows,
    Y: TargetColumns,
    shares: Array,
    *,
    rows: Array,
    standardiser: Callable[[Rows], Matrix],
    target_means: Array,
    solver: Solver,
    alphas: Array,
) -> tuple[Array, Array]:
    """Leave out each of some training rows, given the solver of the normal equations.

    `shares` are the rows' parts of the training weight. Returns what these rows add to
    the mean error, as (n_alphas, n_columns), and their freedom, as (n_rows, n_alphas).
    An alpha that fits some row exactly has an infinite error.
    """
    parts = []
    for block in row_blocks(X.shape[0], X.shape[1], rows, at_least=MAX_BLOCK_ROWS):
        Z = standardiser(X[block])
        truth = np.asarray(Y[block]) - target_means
        with_intercept = 1 + solver.inverse_diagonal(alphas, Z).T
        freedom = 1 - shares[block, None] * with_intercept
        factors = shares[block, None] / np.square(freedom.clip(LEAST_FREEDOM))
        errors = squared_errors(Z, truth, factors, solver, alphas)
        errors[(freedom <= LEAST_FREEDOM).any(axis=0)] = np.inf
        parts.append((errors, freedom))
    return join_left_out(parts)


def join_left_out(parts: Sequence[tuple[Array, Array]]) -> tuple[Array, Array]:
    """Join what `leave_one_out_errors` gives for one block of rows after another."""
    errors, freedoms = zip(*parts, strict=True)
    return np.sum(errors, axis=0), np.vstack(freedoms)


def leave_one_out_outputs(truth: Array, residuals: Array, shares: Array) -> Array:
    """Return each row's output from the fit without it, less that fit's mean target.

    That mean goes down when the row's own target goes up. Left in, it would tell the
    target even where the layer is noise. `truth` is centred, `residuals` are those of
    the fits without each row, and `shares` are the rows' parts of the total weight.
    """
    of_others = np.maximum(1 - shares, LEAST_FREEDOM).astype(truth.dtype)
    return truth / of_others[:, None, None] - residuals
