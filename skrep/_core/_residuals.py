"""What is left of some columns after a least-squares regression on others."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ._device import as_type, beside, to_host
from ._linalg import eigh, matmul, rescaled
from ._moments import Moments, Pair, centre, moments_of
from ._rows import derive, work_dtype
from ._types import Array, Matrix, Rows

# A direction of the standardised regressors with less variance than this is rounding.
LEAST_VARIANCE = 1e-9


class Regressors(NamedTuple):
    """Columns to regress on, with the map that whitens them in the fitted rows."""

    columns: Rows
    rows: Array | None
    mean: Array
    whitening: Array  # (n_columns, rank)

    @classmethod
    def of(cls, columns: Rows, rows: Array | None = None) -> "Regressors":
        """Return the regressors for a fit to some rows, or to all."""
        moments = moments_of([columns], [(0, 0)], rows, dtype=float).in_host()
        return cls(columns, rows, moments.means[0], whitening_of(moments, 0))

    def regress(self, X: Rows, dtype: Any = float) -> "Regression":
        """Return the regression of X on these columns."""
        moments = moments_of([X, self.columns], [(1, 0)], self.rows, dtype=dtype)
        slopes = self.whitening.T @ to_host(moments.products[1, 0]) / moments.weight
        # Standardising would blow up the rounding in a column that is all explained.
        explained = moments.weight * np.square(slopes).sum(axis=0)
        is_left = explained < (1 - 1e-6) * moments.squares[0]
        return Regression(self.mean, self.whitening, moments.means[0], slopes, is_left)

    def residuals(self, X: Rows) -> Rows:
        """Return X, centred and less its regression on these columns."""
        # Whitening several columns may magnify the rounding of single precision.
        is_exact = self.columns.shape[1] > 1 or X.shape[1] == 1
        return self.regress(X, float if is_exact else None).residuals(X, self.columns)


class Regression(NamedTuple):
    """The least-squares map from some regressors to a layer. It holds no rows."""

    origin: Array  # the mean of the regressors
    whitening: Array
    mean: Array  # of the layer
    slopes: Array  # (rank, d), on the whitened regressors
    is_left: Array  # which of the layer's columns have a residual

    def residuals(self, X: Rows, regressors: Rows) -> Rows:
        """Return what is left of each row."""
        return derive(self._of_block, [X, regressors], X.shape[1], work_dtype(X))

    def _of_block(self, block: Matrix, regressors: Matrix) -> Matrix:
        dtype = work_dtype(block)
        gaps = centre(block, self.mean, dtype)
        if self.slopes.size:
            whitened = matmul(centre(regressors, self.origin, float), self.whitening)
            whitened = beside(as_type(whitened, dtype), gaps)
            gaps -= matmul(whitened, self.slopes.astype(dtype))
        gaps *= beside(self.is_left, gaps)
        return gaps

    def moments_left(self, moments: Moments) -> Moments:
        """Turn the layer's moments in the fitted rows into those of its residuals."""
        product = moments.products[0, 0]
        if self.slopes.size:
            slopes = beside(self.slopes, product)
            product = product - moments.weight * matmul(slopes.T, slopes)
        product = rescaled(product, self.is_left, self.is_left)
        squares = to_host(product.diagonal()).clip(min=0)
        return replace(
            moments,
            means=(0 * self.mean,),
            squares=(squares,),
            products={(0, 0): product},
        )


def whitening_of(moments: Moments, view: int) -> Array:
    """Return the map after which a view's columns are uncorrelated, of variance 1."""
    scale = moments.inverse_scale(view)[:, None]
    values, vectors = eigh(
        moments.products[view, view] * scale * scale.T / moments.weight
    )
    is_kept = values > LEAST_VARIANCE
    return scale * vectors[:, is_kept] / np.sqrt(values[is_kept])


def without_view(moments: Moments, view: int, pairs: Sequence[Pair]) -> Moments:
    """Return the moments in which some products are of residuals on one view.

    The products of that view with each other one must be there, with it first.
    """
    whitening = whitening_of(moments, view) / np.sqrt(moments.weight)
    products = dict(moments.products)
    for i, j in pairs:
        first, second = (whitening.T @ moments.products[view, k] for k in (i, j))
        products[i, j] = moments.products[i, j] - matmul(first.T, second)
    return replace(moments, products=products)
