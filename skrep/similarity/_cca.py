"""Measures that first align two layers by a linear map."""

import warnings
from typing import Any

import numpy as np

from .._inputs._arrays import check_pair
from .._inputs._options import check_real
from .._math._moments import centred_copy
from .._math._subspaces import canonical, column_basis, procrustes_angle
from .._math._types import Array
from ..exceptions import SkrepWarning


def _cost(n: int, d: int) -> float:
    return 56.0 * n * d  # centred copies, their bases and the SVD's workspace


def lack_variance(A: Array, B: Array) -> bool:
    """Warn and return True if a centred layer has no column left."""
    empty = [name for name, X in [("A", A), ("B", B)] if not X.size]
    for name in empty:
        warnings.warn(
            f"The similarity is undefined (NaN): {name} has no variance.",
            SkrepWarning,
            stacklevel=3,
        )
    return bool(empty)


def _correlate(
    A: Array, B: Array, variance: float, way_out: str
) -> tuple[Array, Array]:
    bases, n = [column_basis(X, variance) for X in (A, B)], len(A)
    ranks = [basis.shape[1] for basis in bases]
    if max(ranks) >= n - 1:
        raise ValueError(
            f"{'AB'[np.argmax(ranks)]} has rank {max(ranks)} on {n} rows, so it can "
            "reproduce any layer and every canonical correlation is 1. Use more rows, "
            f"linear_cka, or {way_out}."
        )
    if (forced := sum(ranks) - (n - 1)) > 0:
        warnings.warn(
            f"With ranks {ranks[0]} and {ranks[1]} on {n} rows, {forced} canonical "
            f"correlations are 1 whatever the data. Use more rows, or {way_out}.",
            SkrepWarning,
            stacklevel=3,
        )
    return canonical(*bases)


def mean_cca(A: Any, B: Any) -> float:
    """Return the mean of the min(rank A, rank B) canonical correlations.

    Parameters
    ----------
    A, B : array-like of shape (n_samples, ...)
        Two representations of the same rows, each of rank below n_samples − 1.

    Returns
    -------
    float
        1 if either is a linear map of the other.

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import mean_cca
    >>> rng = np.random.default_rng(0)
    >>> A = rng.normal(size=(100, 5))
    >>> round(mean_cca(A, A @ rng.normal(size=(5, 5))), 6)
    1.0
    """
    A, B = (centred_copy(X, standardize=True) for X in check_pair(A, B, cost=_cost))
    if lack_variance(A, B):
        return np.nan
    return float(_correlate(A, B, 1, "svcca")[0].mean())


def svcca(A: Any, B: Any, *, variance: float = 0.99) -> float:
    """Return `mean_cca` of the two layers' leading principal components.

    Parameters
    ----------
    A, B : array-like of shape (n_samples, ...)
        Two representations of the same rows.
    variance : float, default=0.99
        Each side keeps the fewest components that reach this share of its variance.

    Returns
    -------
    float
        1 if one side's components span the other's.

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import svcca
    >>> rng = np.random.default_rng(0)
    >>> A, noise = rng.normal(size=(2, 100, 5))
    >>> round(svcca(np.hstack([A, noise / 100]), A), 3)
    1.0
    """
    if check_real(variance, "variance") > 1:
        raise ValueError(f"variance must be a share in (0, 1], got {variance!r}.")
    A, B = map(centred_copy, check_pair(A, B, cost=_cost))
    if lack_variance(A, B):
        return np.nan
    return float(_correlate(A, B, variance, "svcca with a lower variance")[0].mean())


def pwcca(A: Any, B: Any) -> float:
    """Return the canonical correlations' mean, weighted by their part in A.

    The weight of a correlation is the sum of the absolute dot products of A's
    unit-norm variate with A's centred columns, so the order of A and B matters.

    Parameters
    ----------
    A, B : array-like of shape (n_samples, ...)
        Two representations of the same rows, each of rank below n_samples − 1.

    Returns
    -------
    float
        1 if either is a linear map of the other.

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import mean_cca, pwcca
    >>> shared, a, b = np.random.default_rng(0).normal(size=(3, 500, 1))
    >>> A, B = np.hstack([10 * shared, a]), np.hstack([shared, b])
    >>> round(mean_cca(A, B), 1), round(pwcca(A, B), 1)
    (0.5, 0.9)
    """
    raw = check_pair(A, B, cost=_cost)
    A, B = (centred_copy(X, standardize=True) for X in raw)
    if lack_variance(A, B):
        return np.nan
    correlations, variates = _correlate(A, B, 1, "svcca")
    weights = np.abs(variates.T @ centred_copy(raw[0])).sum(axis=1)
    return float(np.average(correlations, weights=weights))


def procrustes_distance(A: Any, B: Any) -> float:
    """Return the angle between two centred layers after the best rotation.

    It is ``arccos(‖AᵀB‖_* / (‖A‖·‖B‖))``, with the nuclear norm above and Frobenius
    norms below, and it obeys the triangle inequality.

    Parameters
    ----------
    A, B : array-like of shape (n_samples, ...)
        Two representations of the same rows, of any widths.

    Returns
    -------
    float
        Radians: 0 for the same shape, and at most π/2.

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import procrustes_distance
    >>> A = np.random.default_rng(0).normal(size=(100, 5))
    >>> round(procrustes_distance(A, 3 * A[:, ::-1]), 6)
    0.0
    """
    A, B = map(centred_copy, check_pair(A, B, cost=_cost))
    return np.nan if lack_variance(A, B) else procrustes_angle(A, B)
