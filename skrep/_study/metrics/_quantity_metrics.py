"""Metrics for quantities."""

from collections.abc import Sequence

import numpy as np

from ..._core._types import Array
from ._metric import ExactMetric


class QuantityMetric(ExactMetric):
    """A metric that compares predictions with how the true values vary."""

    for_classes = False

    def chance(self, truths: Sequence[Array], weights: Sequence[Array]) -> float:
        return 0.0

    def _is_defined(self, truth: Array) -> bool:
        return bool(np.ptp(truth))


class R2(QuantityMetric):
    """One less the squared error, as a share of the variance within the fold."""

    name = "r2"
    title = "R²"
    lowest = -np.inf
    suffers_in_small_folds = True  # a fold's variance is often underestimated

    def measure(
        self, truth: Array, outputs: Array, weights: Array
    ) -> tuple[float, Array]:
        errors = weights * np.square(truth - outputs)
        spreads = weights * np.square(_centred(truth, weights))
        total = spreads.sum()
        if not total:  # a control may be constant in a fold
            return 0.0, np.zeros(len(truth))
        unexplained = errors.sum() / total
        return float(1 - unexplained), (unexplained * spreads - errors) / total


class PooledR2(R2):
    """R² of all held-out rows at once, which also credits what differs by fold."""

    name = "pooled_r2"
    title = "pooled R²"
    pools_folds = True


class Pearson(QuantityMetric):
    """The correlation of predictions with the true values; 0 if either is constant."""

    name = "pearson"
    title = "Pearson r"
    lowest = -1.0
    compares_rows = True

    def measure(
        self, truth: Array, outputs: Array, weights: Array
    ) -> tuple[float, Array]:
        a = np.sqrt(weights) * _centred(truth, weights)
        b = np.sqrt(weights) * _centred(outputs, weights)
        if not (a.any() and b.any()):
            return 0.0, np.zeros(len(truth))
        a /= np.sqrt(np.square(a).sum())
        b /= np.sqrt(np.square(b).sum())
        correlation = float(np.clip((a * b).sum(), -1, 1))
        return correlation, a * b - correlation * (a**2 + b**2) / 2


def _centred(values: Array, weights: Array) -> Array:
    """Subtract the weighted mean, so that constant values become exactly 0."""
    gaps = values - values[weights.argmax()]
    return gaps - (weights * gaps).sum() / weights.sum()
