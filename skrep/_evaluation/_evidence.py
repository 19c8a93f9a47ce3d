"""Scores that keep what their intervals and paired differences are computed from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from .._math._types import Array

# Scores are free of units, and two that differ by less than this differ by rounding.
RESOLUTION = 1e-6


class Interval(NamedTuple):
    """An estimate between its lower and upper bounds."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Sample:
    """The held-out rows behind a score. Scores on equal samples can be paired."""

    n_rows: int
    n_groups: int | None
    # The number of equal units that would carry the score as evenly as these do.
    n_effective: float
    # One over the most that a single draw of the target can move the score.
    n_draws: float
    # The ratio of the score's variance to the sum of the squared influences.
    variance_factor: float
    # The range of the metric.
    lowest: float
    highest: float
    # A checksum of the true values, folds and groups.
    fingerprint: int

    def critical_value(self, tail: float) -> float:
        """Return how many standard errors an error passes with probability `tail`."""
        return float(stdtrit(max(self.n_effective - 1, 1), 1 - tail))


@dataclass(frozen=True, eq=False)
class Evidence:
    """A cross-validated score, with each independent unit's influence on it.

    Every method takes `tail`, the probability that one given bound is wrong.
    """

    score: float
    influence: Array  # (n_units,)
    sample: Sample

    def interval(self, tail: float) -> Interval:
        """Return the score with its bounds."""
        margin = self._margin(self.influence, tail)
        high = min(self.score + margin, self.sample.highest)
        return Interval(self.score, self.score - margin, high)

    def lead_over(self, others: Sequence["Evidence"], tail: float) -> Interval:
        """Return the paired difference from one score, or from the mean of twins.

        Several others are taken for draws of a random network, and the bounds then
        also allow for how far one more draw may lie from their mean.
        """
        scores = np.array([other.score for other in others])
        influence = sum(other.influence for other in others) / len(others)
        margin = self._margin(self.influence - influence, tail)
        if len(others) > 1:
            spread = scores.std(ddof=1) * np.sqrt(1 + 1 / len(others))
            margin = np.hypot(margin, stdtrit(len(others) - 1, 1 - tail) * spread)
        lead = float(self.score - scores.mean())
        return Interval(lead, lead - margin, lead + margin)

    def _margin(self, influence: Array, tail: float) -> float:
        if len(influence) < 2:
            return np.inf
        error = np.sqrt(np.square(influence).sum())
        return max(self.sample.critical_value(tail) * error, RESOLUTION)


def tail_for(confidence: float, n_claims: int = 1) -> float:
    """Return the tail at which several one-sided claims all hold with `confidence`.

    This is Bonferroni's correction. It is never laxer than a two-sided interval.
    """
    return (1 - confidence) / max(n_claims, 2)


def selectivity(score: float, control_score: float, chance: float) -> float:
    """Return the score less the greater of its control's score and its chance level."""
    return float(score - np.maximum(control_score, chance))
