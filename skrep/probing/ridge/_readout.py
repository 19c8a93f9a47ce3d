"""Turn a ridge's outputs for classes into logits, by a small logistic model.

The largest output cannot be that of a class which lies between two others, and outputs
are no probabilities. So a multinomial model is fitted to the outputs that rows got
while they were held out. Its logits are a multiple of the outputs, as in prevalidated
ridge (Dempster, Webb and Schmidt, 2024), plus a penalised mixture of them.

Outputs here estimate each class's probability, less its share.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from ..._core._linalg import blas_lower_gram, blas_matmul, reciprocal
from ..._core._types import Array
from ._multinomial import fit_multinomial

# A readout learns from about this many rows, and from more if some classes are rare.
ROWS_FOR_EACH_CLASS = 1024
MAX_ROWS = 8192
# Outputs are mixed only if they lead chance by this many standard errors. A mixture has
# many weights, and would make much of a ridge's luck.
CLEAR_LEAD = 3.0
# Only this many leading axes of the outputs are mixed. Masking shows in the first few.
MAX_MIXED_AXES = 64
# An axis with less than this share of the first one's variance is rounding.
LEAST_VARIANCE = 1e-6

# An axis is left out if its correlation with the classes is below this.
LEAST_CORRELATION = -0.3

# The slope for outputs that tell nothing. It keeps their order.
LEAST_SLOPE = 1e-3
# The logit of a class without training rows. Its probability is exactly 0.
NEVER = -1000.0


class Readout(NamedTuple):
    """The logits are ``outputs @ matrix + intercept``."""

    matrix: Array  # (n_classes, n_classes)
    intercept: Array  # (n_classes,)


class Axes(NamedTuple):
    """Principal axes of some outputs, of which the main ones come first."""

    vectors: Array  # (n_classes, n_axes)
    squares: Array  # the outputs' weighted sum of squares along each
    truth: Array  # (n_rows, n_axes): each row's class along them, centred


def sample_of_classes(codes: Array) -> Array:
    """Return the places of some rows, in which no class is short of rows.

    A class gets its share of the sample, or an equal part if that is more.
    """
    counts = np.bincount(codes)
    n_classes = int(np.count_nonzero(counts))
    n_rows = min(ROWS_FOR_EACH_CLASS * n_classes, MAX_ROWS)
    if len(codes) <= n_rows:
        return np.arange(len(codes))
    shares = np.maximum(counts / len(codes), 1 / n_classes)
    shuffled = np.random.default_rng(0).permutation(len(codes))
    by_class = shuffled[np.argsort(codes[shuffled], kind="stable")]
    rank_in_class = np.arange(len(codes)) - np.repeat(counts.cumsum() - counts, counts)
    return np.sort(by_class[rank_in_class < np.repeat(n_rows * shares, counts)])


def fit_readout(
    outputs: Array,
    codes: Array,
    weights: Array,
    shares: Array,
    width: int,
    device: Any = None,
) -> tuple[int, Readout]:
    """Choose among the held-out outputs of some alphas, and fit a readout to them.

    `outputs` have the shape (n_rows, n_alphas, n_classes), and the first alpha is the
    ridge's own choice. A weight of 1 stands for one independent row. `shares` are those
    of the classes among all training rows, and are positive. A class that is not among
    these rows keeps its share as its intercept. `width` is the number of the layer's
    live columns, and so the most axes that one fit's outputs can have. `device` is
    where the layer lies.
    """
    matrix = LEAST_SLOPE * np.eye(len(shares))
    intercept = np.log(shares)
    seen, places = np.unique(codes, return_inverse=True)
    # Held-out rows tell nothing of one class alone, or of classes of one row each. The
    # outputs are then taken at their word, with the slope that they have near 0.
    if not 1 < len(seen) < len(codes):
        slope = float((len(shares) - 1) * reciprocal(1 - np.square(shares).sum()))
        return 0, Readout(slope * np.eye(len(shares)), intercept)
    lead = _lead_over_chance(outputs[:, 0], codes, weights)
    if lead <= 0:
        return 0, Readout(matrix, intercept)

    # Two classes have one axis, so a mixture would only repeat the slope.
    if len(seen) == 2 or lead < CLEAR_LEAD:
        best = 0
        no_axes = np.empty((len(codes), 0), outputs.dtype)
        slope, by_class = fit_multinomial(
            outputs[:, 0, seen], no_axes, places, weights, device
        )
        np.fill_diagonal(matrix, max(slope, LEAST_SLOPE))
    else:
        best = _best_alpha(outputs, codes, weights)
        axes = _unreversed_axes(outputs[:, best], codes, weights)[:, :width]
        along_axes = blas_matmul(outputs[:, best], axes)
        projected = blas_matmul(along_axes, axes[seen].T)
        mixed = along_axes[:, :MAX_MIXED_AXES]
        slope, by_class = fit_multinomial(projected, mixed, places, weights, device)
        from_axes = slope * axes.T.astype(float)
        from_axes[:MAX_MIXED_AXES, seen] += by_class[:, :-1].T
        matrix += blas_matmul(axes.astype(float), from_axes)
    shifts = by_class[:, -1] - intercept[seen]
    intercept[seen] += shifts - shifts.mean()
    return best, Readout(matrix, intercept)


def _lead_over_chance(outputs: Array, codes: Array, weights: Array) -> float:
    """Return how far the outputs favour each row's own class, in standard errors."""
    shares = np.bincount(codes, weights, outputs.shape[1]) / weights.sum()
    gaps = outputs - np.einsum("nk,k->n", outputs, shares)[:, None]
    gaps -= np.einsum("n,nk->k", weights / weights.sum(), gaps)
    lead = (weights * gaps[np.arange(len(codes)), codes]).sum()
    # Each row both trains and is held out, which doubles the variance.
    variance = 2 * (shares * np.einsum("n,nk->k", weights, gaps * gaps)).sum()
    return float(lead * reciprocal(np.sqrt(variance)))


def _best_alpha(outputs: Array, codes: Array, weights: Array) -> int:
    """Return the alpha whose outputs suit a readout best.

    The plain squared error also counts the directions in which nothing can be read,
    and so shrinks the others too much. A readout can rescale each direction. So the
    best outputs explain most of the classes along the first alpha's axes, of which each
    counts by its variance.
    """
    axes = _principal_axes(outputs[:, 0], codes, weights)
    gains = []
    for of_alpha in outputs.swapaxes(0, 1):
        along_axes = blas_matmul(of_alpha, axes.vectors)
        covariances = _sums_of_products(along_axes, axes.truth, weights).clip(min=0)
        squares = _sums_of_products(along_axes, along_axes, weights)
        gains.append((axes.squares * covariances**2 * reciprocal(squares)).sum())
    return int(np.argmax(gains))


def _unreversed_axes(outputs: Array, codes: Array, weights: Array) -> Array:
    """Return the principal axes, less those that clearly go against the classes.

    Leaving a row out pushes its outputs away from its own class. Along an axis that
    holds little else, a readout would learn that. The best axis is always kept.
    """
    axes = _principal_axes(outputs, codes, weights)
    along_axes = blas_matmul(outputs, axes.vectors)
    covariances = _sums_of_products(along_axes, axes.truth, weights)
    of_truth = _sums_of_products(axes.truth, axes.truth, weights)
    correlations = covariances * reciprocal(np.sqrt(axes.squares * of_truth))
    return axes.vectors[:, correlations >= min(LEAST_CORRELATION, correlations.max())]


def _principal_axes(outputs: Array, codes: Array, weights: Array) -> Axes:
    roots = np.sqrt(weights, dtype=outputs.dtype)[:, None]
    squares, vectors = linalg.eigh(blas_lower_gram(roots * outputs), driver="evd")
    # A row's outputs add up to 0, so there is one axis less than there are classes.
    n_axes = np.count_nonzero(squares[1:] >= LEAST_VARIANCE * squares[-1])
    vectors = np.ascontiguousarray(vectors[:, ::-1][:, :n_axes])
    shares = np.bincount(codes, weights, len(vectors)) / weights.sum()
    centred = vectors - np.einsum("k,ka->a", shares.astype(vectors.dtype), vectors)
    return Axes(vectors, squares[::-1][:n_axes].astype(float), centred[codes])


def _sums_of_products(first: Array, second: Array, weights: Array) -> Array:
    return np.einsum("n,na->a", weights, first * second)
