"""What the ridge and logistic solvers share: the penalty, and the fitted map."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from .._core._device import as_type, to_host
from .._core._linalg import matmul, reciprocal
from .._core._moments import Moments
from .._core._rows import is_in_memory, map_rows, work_dtype
from .._core._sparse import SparseRows
from .._core._types import Array, Matrix, Rows

# Float32 products move the eigenvalues of a correlation matrix by up to about 1e-5.
MIN_SINGLE_PRECISION_ALPHA = 1e-4

# Below this many values, float32 saves too little time to be worth its rounding.
MIN_SINGLE_PRECISION_SIZE = 2**20

MANY_RESTING_UNITS = 10
# Columns of two values can lie exactly on a threshold, where rounding must not decide.
SLACK = 1 + 1e-4


@dataclass(frozen=True)
class Penalty:
    """The penalties to choose from, ascending, and the columns that they act on."""

    alphas: Array
    standardize: bool | str  # True, False or "robust"
    # The last columns may have a penalty of their own: alpha over the square of
    # `boost`.
    n_given: int = 0
    boost: float = 1.0
    # For GCV on a series: how many rows count as one.
    inflation: float = 1.0

    @property
    def is_robust(self) -> bool:
        """Whether `inverse_scale` needs moments that hold their extremes."""
        return self.standardize == "robust"

    def inverse_scale(self, moments: Moments) -> Array:
        """Return the factor on each column of the first view, and 0 for dead ones."""
        if self.is_robust:
            scale = robust_inverse_scale(moments)
        else:
            scale = moments.inverse_scale(0, standardize=bool(self.standardize))
        scale[len(scale) - self.n_given :] *= self.boost
        return scale

    def dtype(self, X: Rows, rows: Array | None = None) -> type[np.floating]:
        """Return the precision in which to multiply `rows`: that of X, where safe."""
        n_rows, width = X.shape
        n_fitted = n_rows if rows is None else len(rows)
        # Near n = d the residual is a small difference of large terms.
        is_tall = n_rows > 4 * width and n_fitted > 2 * width
        return work_dtype(X) if self._suits_float32 and is_tall else np.float64

    def kernel_dtype(self, X: Rows, rows: Array) -> type[np.floating]:
        """Return the precision in which to try the kernel of a wide X's `rows`."""
        is_large = len(rows) * X.shape[1] >= MIN_SINGLE_PRECISION_SIZE
        # A single alpha is solved by Cholesky, which is cheap in any precision.
        is_worth_it = is_large and len(self.alphas) > 2 and len(rows) > 2
        return work_dtype(X) if self._suits_float32 and is_worth_it else np.float64

    @property
    def _suits_float32(self) -> bool:
        is_even = self.standardize and not self.n_given
        return bool(is_even and self.alphas[0] >= MIN_SINGLE_PRECISION_ALPHA)


def robust_inverse_scale(moments: Moments) -> Array:
    """Standardise the first view, without blowing up units that are rarely active.

    The deviation of a column that a few rows carry says little about new rows, which
    may be far larger. Such a column's scale is raised towards that of the others.
    """
    inverse = moments.inverse_scale(0)
    is_live = inverse > 0
    lowest, highest = np.asarray(moments.extremes)
    # How far each column reaches on either side of its mean, in standard deviations.
    below = (moments.means[0] - lowest) * inverse
    above = (highest - moments.means[0]) * inverse
    peak = np.maximum(below, above)
    # One row holds over a tenth of the variance, and is no ordinary extreme.
    is_spiky = peak**2 > SLACK * max(moments.count / 10, 20)
    # Only a column of two values has this product at 1. If the rarer value occurs more
    # than once, it is a flag, and its size is known.
    has_two_values = below * above < SLACK
    is_spiky &= ~(has_two_values & (SLACK * peak**2 < moments.count / 1.5))
    if not is_spiky.any():
        return inverse
    deviation = reciprocal(inverse)
    is_ordinary = is_live & ~is_spiky
    typical = np.median(deviation[is_ordinary if is_ordinary.any() else is_live])
    # A unit that rests at one end in nearly all rows has not shown its size, and in a
    # layer of many such units nor have the other spiky ones. Any other column may be in
    # small units, so it is raised no further than to its own peak.
    is_resting = is_spiky & (SLACK * np.minimum(below, above) ** 2 < 0.05)
    if is_resting.sum() >= MANY_RESTING_UNITS:
        is_resting = is_spiky
        # So many columns show their units between them.
        typical = min(typical, (peak * deviation)[is_spiky].max())
    floor = np.where(is_resting, typical, np.minimum(typical, peak * deviation))
    return np.where(is_spiky, reciprocal(np.maximum(deviation, floor)), inverse)


@dataclass(frozen=True)
class LinearFit:
    """The map from a layer, in its own units, to the columns of one target."""

    coef: Array  # (d, n_columns)
    intercept: Array  # (n_columns,)
    alpha: float
    at_edge: bool  # a wider grid would probably score better
    dof: float = np.nan  # of a ridge fit
    error: float = np.nan  # by which alpha was chosen
    converged: bool = True
    moments: Moments | None = None  # what a later batch can be merged into


def is_wide(X: Rows, rows: Array | None) -> bool:
    """Tell whether to solve in the space of the rows, which are fewer than columns."""
    n_rows = X.shape[0] if rows is None else len(rows)
    return X.shape[1] > n_rows and is_in_memory(X)


def predict(X: Rows, coef: Array, intercept: Array) -> Array:
    """Return ``X @ coef + intercept`` in float64, without copying X."""
    if isinstance(X, SparseRows):
        return apply_map(X, coef, intercept)
    return map_rows(
        partial(apply_map, coef=coef, intercept=intercept), X, len(intercept)
    )


def apply_map(block: Matrix, coef: Array, intercept: Array) -> Array:
    """Return ``block @ coef + intercept`` in float64."""
    if isinstance(block, SparseRows):
        return block.matrix @ coef + intercept
    return to_host(matmul(as_type(block, float), coef)) + intercept


def is_improving_at_edge(errors: Array, best: int, margin: float) -> bool:
    """Tell whether the best of a grid is at its end, and `margin` below the next."""
    if len(errors) < 2 or 0 < best < len(errors) - 1:
        return False
    neighbour = errors[1] if best == 0 else errors[-2]
    return bool(errors[best] + margin < neighbour)
