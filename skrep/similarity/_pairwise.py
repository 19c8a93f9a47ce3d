"""Measures that compare how two layers relate their rows to each other."""

import warnings
from typing import Any

import numpy as np

from .._inputs._arrays import check_pair
from .._inputs._options import check_flag, check_int, check_real
from .._math._cpu._neighbors import NeighborIndex, index_memory
from .._math._hsic import double_centre, min_rows, sums_of_kernels
from .._math._kernels import correlation_ranks, rbf_kernel
from .._math._moments import centred_copy
from .._math._neighbor_scores import shared_neighbors
from ..exceptions import SkrepWarning
from ._cca import lack_variance
from ._cka import defined_cka


def _cost(n: int, d: int) -> float:
    return 32.0 * n * (n + d)


def rbf_cka(A: Any, B: Any, *, bandwidth: float = 1.0, debiased: bool = False) -> float:
    """Return the CKA of the kernels ``exp(-d² / (2·bandwidth²·m))``.

    For each side, m is the median of all n × n squared distances d².

    Parameters
    ----------
    A, B : array-like of shape (n_samples, ...)
        Two representations of the same rows.
    bandwidth : float, default=1.0
        The kernel's width in median distances. Wide kernels approach linear CKA, and
        narrow ones push the biased value to 1 for any data.
    debiased : bool, default=False
        Whether to use the unbiased estimate of HSIC.

    Returns
    -------
    float
        1 for layers that differ by a rotation and a scale.

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import linear_cka, rbf_cka
    >>> x = np.linspace(-1, 1, 101)
    >>> round(linear_cka(x, x**2), 6), rbf_cka(x, x**2, bandwidth=0.5) > 0.3
    (0.0, True)
    """
    bandwidth = check_real(bandwidth, "bandwidth")
    debiased = check_flag(debiased, "debiased")
    A, B = map(centred_copy, check_pair(A, B, min_rows=min_rows(debiased), cost=_cost))
    if lack_variance(A, B):
        return np.nan
    kernels = np.empty((2, len(A), len(A)))
    for i, X in enumerate((A, B)):
        kernels[i] = double_centre(rbf_kernel(X, bandwidth, "AB"[i]))
    return float(defined_cka(sums_of_kernels(kernels), debiased, ["A", "B"])[0, 1])


def rsa(A: Any, B: Any) -> float:
    """Return the Spearman correlation of two layers' dissimilarities between rows.

    The dissimilarity of two rows is 1 less their Pearson correlation. Columns are not
    centred, so a column's offset counts, that of a dead unit too.

    Parameters
    ----------
    A, B : array-like of shape (n_samples, ...)
        Two representations of the same rows. No row may be constant.

    Returns
    -------
    float
        From −1 to 1, and 0 on average for unrelated layers.

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import rsa
    >>> A = np.random.default_rng(0).normal(size=(30, 8))
    >>> round(rsa(A, 2 * A + 5), 6)
    1.0
    """
    A, B = check_pair(A, B, min_rows=3, cost=_cost)
    a, b = correlation_ranks(A, "A"), correlation_ranks(B, "B")
    if not (a.any() and b.any()):
        warnings.warn(
            f"RSA is undefined (NaN): all rows of {'B' if a.any() else 'A'} are "
            "equally dissimilar.",
            SkrepWarning,
            stacklevel=2,
        )
        return np.nan
    return float(a @ b / np.sqrt((a @ a) * (b @ b)))


def mutual_knn(A: Any, B: Any, *, n_neighbors: int = 10) -> float:
    """Return the mean share of a row's nearest neighbours that two layers agree on.

    Neighbours are by cosine, with no centring, and a row is not its own. Rows that tie
    for the last places share them equally.

    Parameters
    ----------
    A, B : array-like of shape (n_samples, ...)
        Two representations of the same rows. No row may be all zeros.
    n_neighbors : int, default=10
        The size of each neighbourhood.

    Returns
    -------
    float
        From 0 to 1. Without ties, chance is ``n_neighbors / (n_samples - 1)``.

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import mutual_knn
    >>> A, B = np.random.default_rng(0).normal(size=(2, 101, 8))
    >>> mutual_knn(A, 2 * A), round(mutual_knn(A, B), 1)
    (1.0, 0.1)
    """
    k = check_int(n_neighbors, "n_neighbors")
    A, B = check_pair(A, B, min_rows=k + 1, cost=index_memory)
    a, b = (NeighborIndex(X, cosine=True, name=n) for X, n in [(A, "A"), (B, "B")])
    if lack_variance(a.points[1:], b.points[1:]):
        return np.nan
    overlap, by_luck = shared_neighbors(a, b, k)
    if overlap > by_luck + 0.1:
        warnings.warn(
            f"Much of this overlap of {overlap:.2f} is rows that tie in both layers; "
            f"with ties broken at random it is {by_luck:.2f}. Drop copies of rows, or "
            "raise n_neighbors.",
            SkrepWarning,
            stacklevel=2,
        )
    return overlap
