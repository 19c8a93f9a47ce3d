"""A representation that is known only by the dissimilarities between its rows."""

from copy import copy
from typing import Any

import numpy as np
from scipy.sparse import issparse
from scipy.spatial.distance import squareform

from .._compat import Versioned
from .._core._memory import check_memory, float64_bytes
from .._core._rows import is_in_memory
from .._core._types import Array, Rows
from ._arrays import as_numbers, check_finite

# Entries that should be equal may differ by this share of the largest.
ROUNDING = 1e-5


class Dissimilarities(Versioned):
    """Marks a matrix as the dissimilarities between rows, and not as their features.

    `rsa`, `rbf_cka` and `mutual_knn` take it in place of a layer, by themselves or as
    the measure of a study. Shuffles then move its rows and columns together. Every
    other function refuses it.

    Parameters
    ----------
    D : array-like of shape (n_samples, n_samples) or (n_samples * (n_samples - 1) / 2,)
        A symmetric matrix with 0 or NaN on its diagonal, or its condensed form as
        ``scipy.spatial.distance.pdist`` gives it.

    Attributes
    ----------
    matrix : ndarray of shape (n_samples, n_samples)
        A copy in the square form.

    See Also
    --------
    compare_to_reference : Compares layers with several subjects' matrices.

    Examples
    --------
    >>> import numpy as np
    >>> from scipy.spatial.distance import pdist
    >>> from skrep import Dissimilarities, rsa
    >>> X = np.random.default_rng(0).normal(size=(20, 8))
    >>> round(rsa(X, Dissimilarities(pdist(X, "correlation"))), 6)
    1.0
    """

    matrix: Array
    ndim = 2

    def __init__(self, D: Any) -> None:
        if issparse(D):
            raise TypeError(
                "Dissimilarities must be dense, since an entry that a sparse matrix "
                "lacks may mean equal rows or distant ones. If it means 0, pass "
                "D.toarray()."
            )
        given = D.matrix if isinstance(D, Dissimilarities) else as_numbers(D)
        n_entries = given.size * (2 if given.ndim == 1 else 1)
        check_memory(
            float64_bytes(n_entries, n_copies=3), "Dissimilarities", "Use fewer rows"
        )
        matrix = np.array(given, dtype=float)
        if matrix.ndim == 1 and np.sqrt(1 + 8 * len(matrix)).is_integer():
            matrix = squareform(matrix, checks=False)
        if matrix.ndim != 2 or not 1 < len(matrix) == matrix.shape[1]:
            raise ValueError(
                "Dissimilarities takes a square matrix, or the n·(n − 1)/2 entries "
                f"above its diagonal; got the shape {matrix.shape}. For several "
                "subjects, make a list with one for each."
            )
        diagonal = np.nan_to_num(matrix.diagonal())
        np.fill_diagonal(matrix, 0)
        check_finite(matrix, name="Dissimilarities")
        tolerance = ROUNDING * np.abs(matrix).max()
        gaps = matrix - matrix.T
        np.abs(gaps, out=gaps)
        if gaps.max() > tolerance:
            i, j = np.unravel_index(gaps.argmax(), gaps.shape)
            raise ValueError(
                f"Dissimilarities must be symmetric, but entry ({i}, {j}) is "
                f"{matrix[i, j]:.4g} and entry ({j}, {i}) is {matrix[j, i]:.4g}. If "
                "both are estimates, pass (D + D.T) / 2."
            )
        del gaps
        # Distances that come from products keep only half of their digits near 0.
        if np.abs(diagonal).max() > np.sqrt(ROUNDING) * np.abs(matrix).max():
            raise ValueError(
                "Dissimilarities must have 0 on the diagonal. If these are "
                "similarities, such as correlations, pass 1 - D."
            )
        self.matrix = (matrix + matrix.T) / 2
        if hasattr(D, "iloc") and D.ndim == 2:
            self.index = D.index  # so that another order of the rows is noticed

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the square form."""
        return self.matrix.shape

    def __len__(self) -> int:
        return len(self.matrix)

    def __getitem__(self, rows: Any) -> "Dissimilarities":
        """Return the dissimilarities between some of the rows."""
        some = copy(self)
        some.matrix = self.matrix[rows][:, rows]
        return some

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        raise TypeError(
            "This is a Dissimilarities, but features are needed. The measures that "
            "take dissimilarities are rsa, rbf_cka and mutual_knn."
        )

    def __repr__(self) -> str:
        return f"Dissimilarities of {len(self):,} rows"


def looks_like_dissimilarities(layer: Rows) -> bool:
    """Tell whether a layer is square and symmetric, and is 0 only on its diagonal."""
    if not is_in_memory(layer) or not 3 < layer.shape[0] == layer.shape[1]:
        return False
    corner = np.asarray(layer[:100, :100], dtype=float)
    tolerance = np.sqrt(ROUNDING) * np.abs(corner).max()
    is_hollow = (
        np.abs(corner.diagonal()).max() < tolerance and (corner != 0).mean() > 0.5
    )
    return bool(is_hollow and np.abs(corner - corner.T).max() < tolerance)
