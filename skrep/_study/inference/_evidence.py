"""Scores that keep what their intervals and paired differences are computed from.

The interval is a cluster-robust (sandwich) one. A unit's influence, as in the
infinitesimal jackknife, is how far the score would move if it counted a little more.
The variance is the sum of their squares, and Student's t has the degrees of freedom of
the effective number of units.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from ..._core._types import Array

# Two scores that differ by less than this share of their unit differ by rounding.
RESOLUTION = 1e-6

# Keeps the bound of a very uncertain score from overflowing.
MAX_LOG_FACTOR = 10


class Interval(NamedTuple):
    """An estimate between its lower and upper bounds."""

    value: float
    low: float
    high: float

    def columns(self, name: str) -> dict[str, float]:
        """Return the three numbers as cells of a table."""
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


NO_INTERVAL = Interval(np.nan, np.nan, np.nan)


class Spread(NamedTuple):
    """A standard deviation between twins, with its degrees of freedom."""

    deviation: float
    freedom: float


@dataclass(frozen=True)
class Sample:
    """The held-out rows behind a score. Scores on equal samples can be paired."""

    n_rows: int
    n_groups: int | None
    n_folds: int
    # The number of equal units that would carry the score as evenly as these do.
    n_effective: float
    # One over the most that a single draw of the target can move the score.
    n_draws: float
    # The ratio of the score's variance to the sum of the squared influences.
    variance_factor: float
    # These three are the metric's own.
    lowest: float
    highest: float
    cost_of_a_miss: float
    # A checksum of the true values, folds and groups.
    fingerprint: int
    # The size of the metric's scores.
    unit: float = 1.0
    # A jackknife sees no variance in a score that only jumps, such as the recall of
    # eight rows, so the binomial variance of `n_draws` sets a floor.
    is_by_parts: bool = False
    # The same checksum of only what the user declared; 0 if it is not known.
    declared_fingerprint: int = 0

    @property
    def resolution(self) -> float:
        """The least difference between two scores that is more than rounding."""
        return RESOLUTION * self.unit

    @property
    def doubling(self) -> int:
        """The part of `variance_factor` that allows for the luck of fitting."""
        return 2 if self.n_folds > 1 else 1

    @property
    def one_miss(self) -> float:
        """What one more draw that goes wrong would take from the score.

        A probe that never fails here, or two that never differ, may on new rows. The
        difference of two nearly perfect probes on 100 rows needs this.
        """
        return self.cost_of_a_miss / self.n_draws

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
    # How far small folds, or the correction for a choice, may have pulled the score
    # down. The upper bound allows for it, which R² on 40 rows needs.
    bias: float = 0.0
    # For each other factor that is sampled, such as training runs or subjects: the
    # variance that it adds, and its degrees of freedom.
    draws: tuple[tuple[float, int], ...] = ()
    # The most of the squared influences that can be due to the luck of fitting. Only
    # that part counts twice in a difference.
    fitting_share: float = 1.0

    def of_linear_probe(self, width: float, chance: float) -> "Evidence":
        """Return the evidence of a probe that fits one weight to each of some columns.

        Noise makes up about width / z² of those weights, where z is the score's lead
        over chance in standard errors. However clear that is, each weight also takes a
        degree of freedom from the units.
        """
        if self.score <= chance:
            return self
        noise = np.square(self.influence).sum() / (self.score - chance) ** 2
        share = width * (noise + 1 / self.sample.n_effective)
        return replace(self, fitting_share=min(float(share), 1.0))

    def interval(self, tail: float) -> Interval:
        """Return the score with bounds that keep to the metric's range.

        A score's variance shrinks towards the end of its range, so bounds that lie
        evenly around it would be too close on the side away from that end.
        """
        lowest = self.sample.lowest
        highest = self.sample.highest
        resolution = self.sample.resolution
        if len(self.influence) < 2:
            return Interval(self.score, lowest, highest)
        critical = self.sample.critical_value(tail)
        variance = self._variance(self.influence)
        if of_draws := sum(component for component, _ in self.draws):
            # Welch's degrees of freedom join the two sides. The rows keep their own, or
            # a few draws that agree by luck would seem to be as certain as they are.
            freedom = 1 / sum(
                (component / of_draws) ** 2 / count for component, count in self.draws
            )
            squared_margin = (
                critical**2 * variance + stdtrit(freedom, 1 - tail) ** 2 * of_draws
            )
            variance += of_draws
            critical = float(np.sqrt(squared_margin / variance))
        if np.isinf(highest):
            margin = critical * np.sqrt(variance + self.sample.one_miss**2)
            low = self.score - margin
            high = self.score + margin + self.bias
        elif np.isfinite(lowest):
            span = highest - lowest
            share = (self.score - lowest) / span
            if self.sample.is_by_parts:
                variance = max(
                    variance, span**2 * share * (1 - share) / self.sample.n_draws
                )
            bounds = _wilson(share, variance / span**2, self.sample.n_draws, critical)
            low = lowest + span * bounds[0]
            high = lowest + span * bounds[1] + self.bias
        else:
            # The shortfall from a perfect score is uncertain by a factor.
            shortfall = max(highest - self.score, resolution)
            factor = np.exp(
                min(critical * np.sqrt(variance) / shortfall, MAX_LOG_FACTOR)
            )
            low = self.score - np.hypot(
                shortfall * (factor - 1), critical * self.sample.one_miss
            )
            high = highest - (shortfall - self.bias) / factor
            if self.sample.is_by_parts:
                high = max(high, self.score + critical * self.sample.one_miss)
        low = max(min(low, self.score - resolution), lowest)
        high = min(max(high, self.score + resolution), highest)
        return Interval(self.score, float(low), float(high))

    def interval_over_training(self, refits: Sequence[float], tail: float) -> Interval:
        """Return `interval`, widened for the luck of the training rows.

        `refits` are the scores of probes that each lacked one part of those rows.
        """
        score, low, high = self.interval(tail)
        margin = np.inf
        if len(refits) > 1:
            jackknife_error = np.std(refits) * np.sqrt(len(refits) - 1)
            margin = stdtrit(len(refits) - 1, 1 - tail) * jackknife_error
        low = max(score - np.hypot(score - low, margin), self.sample.lowest)
        high = min(score + np.hypot(high - score, margin), self.sample.highest)
        return Interval(score, float(low), float(high))

    def lead_over(
        self, others: Sequence["Evidence"], tail: float, pooled: Spread | None = None
    ) -> Interval:
        """Return the paired difference from one score, or from the mean of twins.

        Several others are taken for draws of a random network, and the bounds then
        also allow for how far one more draw may lie from their mean. A test passes the
        `pooled` spread of the twins in all layers. Their spread then stands in for the
        doubling of the variance, since it holds the luck of fitting.
        """
        scores = np.array([other.score for other in others])
        mean = mean_evidence(others)
        influence = self.influence - mean.influence
        squares = np.square(influence).sum()
        of_fitting = min((self._fitting_error + mean._fitting_error) ** 2, squares)
        if pooled is not None and len(others) > 1:
            of_fitting = 0.0
        if squares and self.sample.doubling > 1:
            influence = influence * np.sqrt((1 + of_fitting / squares) / 2)
        margin = self._margin(influence, tail)
        above, below = _prediction_margins(scores, self.sample, tail, pooled)
        lead = float(self.score - scores.mean())
        span = self.sample.highest - self.sample.lowest
        low = max(lead - np.hypot(margin, above), -span)
        high = min(lead + np.hypot(margin, below), span)
        return Interval(lead, float(low), float(high))

    def loss_against(
        self, controls: Sequence["Evidence"], noise_share: float, tail: float
    ) -> Interval:
        """Return how far this score lies below the mean of some random controls.

        The bounds allow for the luck of the controls. They also allow for this score's
        own luck, in so far as its edit is itself random, which `noise_share` gives.
        That is the luck of fitting, so it stands in for the doubling of the variance.
        """
        mean = mean_evidence(controls)
        influence = mean.influence - self.influence
        if len(controls) > 1:
            influence = influence / np.sqrt(self.sample.doubling)
        margin = self._margin(influence, tail)
        if len(controls) > 1:
            spread = np.std([control.score for control in controls], ddof=1)
            spread *= np.sqrt(noise_share + 1 / len(controls))
            margin = np.hypot(margin, stdtrit(len(controls) - 1, 1 - tail) * spread)
        loss = mean.score - self.score
        span = self.sample.highest - self.sample.lowest
        low = max(loss - margin, -span)
        high = min(loss + margin, span)
        return Interval(loss, float(low), float(high))

    @property
    def _fitting_error(self) -> float:
        return float(np.sqrt(self.fitting_share * np.square(self.influence).sum()))

    def _variance(self, influence: Array) -> float:
        return self.sample.variance_factor * float(np.square(influence).sum())

    def _margin(self, influence: Array, tail: float) -> float:
        if len(influence) < 2:
            return np.inf
        error = np.sqrt(self._variance(influence) + self.sample.one_miss**2)
        return max(self.sample.critical_value(tail) * error, self.sample.resolution)


def jackknife_evidence(
    value: float,
    without_parts: Array,
    sizes: Array,
    limits: tuple[float, float],
    n_groups: int | None,
) -> Evidence:
    """Return the evidence for a value, given the value without each part in turn."""
    shares = sizes / sizes.sum()
    influence = (without_parts.mean() - without_parts) * np.sqrt(1 - 1 / len(sizes))
    sample = Sample(
        n_rows=int(sizes.sum()),
        n_groups=n_groups,
        n_folds=1,
        n_effective=float(1 / np.square(shares).sum()),
        n_draws=1 / RESOLUTION**2,  # no single draw is a hit or a miss
        variance_factor=1.0,
        lowest=limits[0],
        highest=limits[1],
        cost_of_a_miss=0.0,
        fingerprint=0,
        unit=1.0 if np.isfinite(limits).all() else float(abs(value)),
    )
    return Evidence(float(value), influence, sample)


def ratio_evidence(tops: Array, bottoms: Array, groups: Array | None) -> Evidence:
    """Return the evidence for a ratio of two sums over rows, such as a mean."""
    units = (
        np.arange(len(tops))
        if groups is None
        else np.unique(groups, return_inverse=True)[1]
    )
    top, bottom = np.bincount(units, tops), np.bincount(units, bottoms)
    with np.errstate(all="ignore"):
        value = top.sum() / bottom.sum()
        without_units = (top.sum() - top) / (bottom.sum() - bottom)
        n_groups = None if groups is None else len(top)
        return jackknife_evidence(
            value, without_units, np.bincount(units), (-np.inf, np.inf), n_groups
        )


def mean_evidence(parts: Sequence[Evidence]) -> Evidence:
    """Return the mean of several scores on one sample."""
    score = float(np.mean([part.score for part in parts]))
    influence = np.mean([part.influence for part in parts], axis=0)
    bias = float(np.mean([part.bias for part in parts]))
    share = max(part.fitting_share for part in parts)
    return Evidence(score, influence, parts[0].sample, bias, fitting_share=share)


def over_draws(*sides: Sequence[Evidence], overlap: float = 0.0) -> Evidence:
    """Return the mean score of some runs, episodes or subjects, on one sample of rows.

    Its interval allows for other draws as well as for other rows. Given two independent
    sides, it is the first mean less the second. Draws that are each made from a share
    `overlap` of one pool of rows have that much of their luck in common.
    """
    mean, *others = map(mean_evidence, sides)
    for other in others:
        mean = difference_of(mean, other)
    several = [side for side in sides if len(side) > 1]
    # The interaction of draws and rows is in the variance between the draws already.
    counted_twice = sum(
        np.var([draw.influence for draw in side], axis=0, ddof=1).sum() / len(side)
        for side in several
    )
    total = np.square(mean.influence).sum()
    kept = np.sqrt(max(1 - counted_twice / total, 0)) if total else 0
    influence = kept * mean.influence

    draws = []
    of_rows = np.sqrt(mean._variance(influence))
    for side in several:
        variance = float(np.var([draw.score for draw in side], ddof=1))
        # The pool's error goes with that of the scored rows, since they are the same
        # rows. So the two standard errors add: (a + b)² = a² + b·(b + 2a). Episodes of
        # five shots need that.
        of_pool = np.sqrt(overlap * variance)
        draws.append(
            (variance / len(side) + of_pool * (of_pool + 2 * of_rows), len(side) - 1)
        )
    return replace(mean, influence=influence, draws=tuple(draws))


def difference_of(first: Evidence, second: Evidence) -> Evidence:
    """Return one score less another of the same sample."""
    sample = replace(first.sample, lowest=-np.inf, highest=np.inf)
    return Evidence(
        first.score - second.score, first.influence - second.influence, sample
    )


def unpaired(*sides: Sequence[Evidence]) -> list[list[Evidence]]:
    """Put scores that have different folds or units on one sample.

    The errors of each side's scores are taken to be the same, and unrelated to the
    other side's. Both make the interval of a difference wider than it need be.
    """
    samples = [evidence.sample for side in sides for evidence in side]
    sample = replace(
        samples[0],
        n_folds=1,
        variance_factor=1.0,
        n_effective=min(each.n_effective for each in samples),
        n_draws=min(each.n_draws for each in samples),
    )
    return [
        [
            Evidence(each.score, unit * np.sqrt(each._variance(each.influence)), sample)
            for each in side
        ]
        for side, unit in zip(sides, np.eye(len(sides)), strict=True)
    ]


def pooled_spread(by_layer: Sequence[Sequence[Evidence]]) -> Spread:
    """Return the spread of the same twins' scores, pooled over some layers.

    Layers in which the same twins are lucky count for less than their number, as do
    those of unequal spread. That is the correction of Huynh and Feldt (1976).
    """
    scores = np.array([[twin.score for twin in twins] for twins in by_layer])
    values = _on_even_scale(scores, by_layer[0][0].sample)
    gaps = values - values.mean(axis=1, keepdims=True)
    products = gaps.T @ gaps
    n_layers, freedom = len(gaps), gaps.shape[1] - 1
    n_counted = 1.0
    if freedom > 1 and products.any():
        rank = products.trace() ** 2 / np.square(products).sum()
        n_counted = ((freedom + 1) * rank - 2) / max(freedom - rank, RESOLUTION)
    deviation = np.sqrt(products.trace() / (n_layers * freedom))
    return Spread(float(deviation), freedom * float(np.clip(n_counted, 1, n_layers)))


def _on_even_scale(scores: Array, sample: Sample) -> Array:
    """Return twins' scores on a scale on which their luck is about normal.

    Twins differ by a factor in their shortfall from a perfect score. Bounds that were
    even would often pass that perfect score, and then no layer could beat them.
    """
    if np.isinf(sample.highest):
        return scores
    return np.log(np.maximum(sample.highest - scores, sample.resolution))


def _prediction_margins(
    scores: Array, sample: Sample, tail: float, pooled: Spread | None
) -> tuple[float, float]:
    """Return how far above and below the mean of some twins one more may score.

    A `pooled` spread may lend its degrees of freedom, but never lowers the deviation.
    """
    if len(scores) < 2:
        return 0.0, 0.0
    values = _on_even_scale(scores, sample)
    deviation = values.std(ddof=1)
    margin = stdtrit(len(scores) - 1, 1 - tail) * deviation
    if pooled is not None:
        larger = max(deviation, pooled.deviation)
        margin = min(margin, stdtrit(pooled.freedom, 1 - tail) * larger)
    margin *= np.sqrt(1 + 1 / len(scores))
    if np.isinf(sample.highest):
        return margin, margin
    margin = min(margin, MAX_LOG_FACTOR)
    high, low = sample.highest - np.exp(values.mean() + np.array([-margin, margin]))
    return max(high - scores.mean(), 0), max(scores.mean() - max(low, sample.lowest), 0)


def _wilson(
    share: float, variance: float, n_draws: float, critical: float
) -> tuple[float, float]:
    """Return Wilson's bounds for as many coin flips as would have this variance.

    Half a draw is added to the spread and the variance. It counts only near 0 and 1,
    where the variance vanishes and the number of flips becomes `n_draws`.
    """
    spread = max(share * (1 - share), 0)
    n_flips = (spread + 0.5 / n_draws) / (variance + 0.5 / n_draws**2)
    shrinkage = critical**2 / n_flips
    middle = (share + shrinkage / 2) / (1 + shrinkage)
    margin = np.sqrt(shrinkage * spread + shrinkage**2 / 4) / (1 + shrinkage)
    return middle - margin, middle + margin


def tail_for(confidence: float, n_claims: float = 1) -> float:
    """Return the tail at which several one-sided claims all hold with `confidence`.

    This is Bonferroni's correction. It is never laxer than a two-sided interval.
    """
    return (1 - confidence) / max(n_claims, 2)


def selectivity(score: float, control_score: float, chance: float) -> float:
    """Return the score less the greater of its control's score and its chance level."""
    return float(score - np.maximum(control_score, chance))
