"""Coding rates in bits, and the bound on their reduction."""

from typing import NamedTuple

import numpy as np
from scipy import linalg
from scipy.optimize import minimize_scalar

from .._core._linalg import lower_gram
from .._core._pca import principal_axes, smaller_gram
from .._core._types import Array, Rows

BITS = 1 / (2 * np.log(2))  # from a natural log-determinant to a rate

# A matrix with a trace in this range and the identity do not drown each other.
MODERATE = (1e-2, 1e7)


class Rates(NamedTuple):
    """The coding rate of all rows, and its mean over classes."""

    whole: float
    by_class: float


def class_rows(codes: Array) -> list[Array]:
    """Return the rows of each class, ascending."""
    return np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1])


def rate(
    Z: Rows, eps: float, rows: Array | None = None, weight: float | None = None
) -> float:
    """Return ½·log₂det(I + d/(n·eps²)·ZᵀZ), with `weight` in place of n if given."""
    n = Z.shape[0] if rows is None else len(rows)
    a = Z.shape[1] / (weight or n) / eps**2
    gram = smaller_gram(Z, rows)
    if MODERATE[0] < a * float(gram.trace()) < MODERATE[1]:
        return _rate_of_gram(gram, a)

    axes = principal_axes(Z, min(n, Z.shape[1]), rows)
    # The mean enters by the determinant lemma, so that it cannot drown the spread.
    along = np.einsum("i,ij->j", axes.mean, axes.directions)
    across = np.square(axes.mean - np.einsum("ij,j->i", axes.directions, along)).sum()
    if across <= 1e-28 * np.square(axes.mean).sum():  # it is only rounding
        across = 0.0
    of_mean = n * a * (across + (along**2 / (1 + a * axes.squares)).sum())
    return float(BITS * (np.log1p(a * axes.squares).sum() + np.log1p(of_mean)))


def rates(Z: Rows, codes: Array, eps: float, weights: Array | None = None) -> Rates:
    """Return R and R_c; a weight counts as that many copies of a row."""
    totals = np.bincount(codes, weights)
    if weights is not None:
        Z = Z * np.sqrt(weights)[:, None]
    classes = zip(class_rows(codes), totals, strict=True)
    summed = sum(total * rate(Z, eps, rows, total) for rows, total in classes if total)
    return Rates(rate(Z, eps, None, totals.sum()), float(summed / totals.sum()))


def reduction_bound(sizes: Array, d: int, eps: float) -> float:
    """Return an upper bound on ΔR for unit rows, from Rotfel'd's trace inequality.

    With a = d/eps² and shares p, every t ≥ 0 gives a bound. Let μ = ln(1+t) − t/(1+t),
    and g(u) = u/(1+t) up to t and ln(1+u) − μ beyond. Then 2·ln 2·ΔR is at most
    d·μ + Σ_j max_k k·[g(a·p_j/k) − p_j·ln(1 + a/k)], for real k in [1, min(n_j, d)].
    """
    distinct, repeats = np.unique(sizes, return_counts=True)
    a = d / eps**2
    p = distinct[:, None] / sizes.sum()

    def bound(log_t: float) -> float:
        t = np.exp(log_t)
        mu = np.log1p(t) - t / (1 + t)
        low = np.ones(len(p))
        high = np.minimum(distinct, d)
        for _ in range(3):  # the maximum over k, on ever finer grids
            k = np.geomspace(low, high, 257, axis=1)
            u = a * p / k
            g = np.where(u <= t, u / (1 + t), np.log1p(u) - mu)
            values = k * (g - p * np.log1p(a / k))
            near = np.clip(values.argmax(axis=1)[:, None] + [-1, 1], 0, 256)
            low, high = np.take_along_axis(k, near, axis=1).T
        return float(d * mu + repeats @ values.max(axis=1))

    limits = (np.log(a * p.min() / d) - 5, np.log(a))
    best = minimize_scalar(bound, bounds=limits, options={"xatol": 1e-9}).fun
    return max(float(BITS * min(best, bound(-np.inf))), 0.0)


def rate_of_unit_rows(Z: Array, eps: float) -> float:
    """Return what `rate` does, faster, for rows that are no longer than 1."""
    n_rows, width = Z.shape
    return _rate_of_gram(
        lower_gram(Z if n_rows > width else Z.T), width / n_rows / eps**2
    )


def _rate_of_gram(matrix: Array, scale: float) -> float:
    """Return ½·log₂det(I + scale·G), and overwrite the lower half of G."""
    matrix *= scale
    matrix[np.diag_indices_from(matrix)] += 1
    factor = linalg.cholesky(matrix, lower=True, overwrite_a=True, check_finite=False)
    return float(2 * BITS * np.log(factor.diagonal()).sum())
