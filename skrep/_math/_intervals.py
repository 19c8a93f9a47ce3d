"""Half-widths of confidence intervals for cross-validated scores."""

import numpy as np
from scipy import stats

from ._types import Array

# Scores are free of units, and two that differ by less than this differ by rounding.
RESOLUTION = 1e-6


def margin_over_units(influence: Array, confidence: float) -> Array:
    """Return the margin due to the sample, from influences of shape (k, n_units)."""
    n = influence.shape[1]
    if n < 2:
        return np.full(len(influence), np.inf)
    error = np.sqrt(np.square(influence).sum(axis=1) * n / (n - 1))
    return np.maximum(stats.t.ppf((1 + confidence) / 2, n - 1) * error, RESOLUTION)


def margin_over_twins(scores: Array, confidence: float) -> Array:
    """Return how far one more twin may lie from the mean of (n_twins, k) scores."""
    m = len(scores)
    if m < 2:
        return np.zeros(scores.shape[1])
    error = scores.std(axis=0, ddof=1) * np.sqrt(1 + 1 / m)
    return stats.t.ppf((1 + confidence) / 2, m - 1) * error
