"""The verdicts that rest on intervals: which is best, what differs, and what is used.

Each is corrected for its table, by Bonferroni's method unless a study asks for another.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from scipy.special import ndtri, stdtrit
from scipy.stats import false_discovery_control

from ._corrections import Standard, least_tail
from ._evidence import (
    Evidence,
    Interval,
    difference_of,
    mean_evidence,
    over_draws,
    tail_for,
)

# A smaller share of the gap between inputs and sources than this may be rounding.
LEAST_RECOVERED = 1e-4


def _tail(standard: Standard, n_sides: int = 1) -> float:
    return tail_for(standard.confidence, n_sides * standard.n_claims)


def is_above(evidence: Evidence, level: float, standard: Standard) -> bool:
    """Tell whether a value is clearly above a level, such as chance."""
    return evidence.interval(_tail(standard)).low > level


def is_ahead(first: Evidence, second: Evidence, standard: Standard) -> bool:
    """Tell whether one score is clearly above another of the same rows."""
    return first.lead_over([second], _tail(standard)).low > 0


def differs_from_zero(evidence: Evidence, standard: Standard) -> bool:
    """Tell whether a value is clearly above 0, or clearly below."""
    _, low, high = evidence.interval(_tail(standard, n_sides=2))
    return low > 0 or high < 0


def side_of(difference: Interval, chance: float) -> int:
    """Return 1 or -1 if a difference lies beyond both 0 and chance, and else 0."""
    if difference.low > 0 and difference.low > chance:
        return 1
    return -1 if difference.high < 0 and difference.high < chance else 0


def are_positive(
    bounds: Sequence[Callable[[float], float]], standard: Standard
) -> list[bool]:
    """Tell which lower bounds, as functions of their tail, are above 0 once corrected.

    They are some or all of the standard's claims.
    """
    if standard.correction != "fdr":
        return [bound(_tail(standard)) > 0 for bound in bounds]
    pvalues = np.ones(max(standard.n_claims, len(bounds), 2))
    pvalues[: len(bounds)] = list(map(least_tail, bounds))
    return standard.rejects(false_discovery_control(pvalues))[: len(bounds)].tolist()


def ties_with_best(
    by_layer: Sequence[Sequence[Evidence]],
    confidence: float,
    *,
    correction: str = "fwer",
    sign: int = 1,
    overlap: float = 0.0,
    chance: float = -np.inf,
) -> list[bool]:
    """Tell which layers the best one does not clearly beat.

    Each layer has one score, or one for each of the same episodes or subjects. Any
    rival might have come out on top by luck, so the test is corrected for them all. A
    `sign` of -1 makes the lowest score the best. A score below `chance` is never among
    them, although a few wild predictions make it too uncertain to be beaten.
    """
    top = max(by_layer, key=lambda draws: sign * mean_evidence(draws).score)
    leads = [
        over_draws(list(map(difference_of, top, draws)), overlap=overlap)
        for draws in by_layer
    ]
    standard = Standard(confidence, correction, len(by_layer) - 1)
    are_beaten = are_positive([partial(_clearance, lead) for lead in leads], standard)
    means = map(mean_evidence, by_layer)
    return [
        not is_beaten and mean.score >= chance - mean.sample.resolution
        for is_beaten, mean in zip(are_beaten, means, strict=True)
    ]


def _clearance(evidence: Evidence, tail: float) -> float:
    """Return how far an interval is from 0, or how far it reaches past it, negated."""
    _, low, high = evidence.interval(tail)
    return max(low, -high)


def edit_does_harm(
    edited: Evidence,
    controls: Sequence[Evidence],
    noise_share: float,
    standard: Standard,
) -> bool:
    """Tell whether an edit lowers a model's score clearly more than random ones do."""
    return edited.loss_against(controls, noise_share, _tail(standard, 2)).low > 0


def edit_does_good(
    edited: Evidence,
    unedited: Evidence,
    controls: Sequence[Evidence],
    noise_share: float,
    standard: Standard,
) -> bool:
    """Tell whether an edit clearly raises a model's score, beyond random ones."""
    tail = _tail(standard, n_sides=2)
    is_beyond_controls = edited.loss_against(controls, noise_share, tail).high < 0
    return is_beyond_controls and edited.lead_over([unedited], tail).low > 0


def side_of_shares(
    shares: Sequence[Evidence], rounding: float, standard: Standard
) -> int:
    """Return 1 or -1 if some shares of a gap all lie clearly on that side of 0, else 0.

    `rounding` is the standard error that the model's own precision gives them. A few
    pairs that all move by one step of it would show no spread.
    """
    tail = _tail(standard, n_sides=2)
    values, lows, highs = np.transpose([share.interval(tail) for share in shares])
    if not (np.abs(values) > -ndtri(tail) * rounding).all():
        return 0
    return int((lows > LEAST_RECOVERED).all()) - int((highs < -LEAST_RECOVERED).all())


def units_needed(shares: Sequence[Evidence], standard: Standard) -> int | None:
    """Return how many units would give `side_of_shares` a power of 80%.

    It is None unless the shares are clear of 0 before the correction.
    """
    alone = Standard(standard.confidence)
    if not side_of_shares(shares, 0.0, alone):
        return None
    n_units = shares[0].sample.n_effective
    error = max(np.linalg.norm(each.influence) / abs(each.score) for each in shares)
    counts = np.arange(int(n_units) + 1, 100 * n_units)
    margins = ndtri(0.8) - stdtrit(counts - 1, _tail(standard, n_sides=2))
    is_enough = margins * error * np.sqrt(n_units / counts) < 1
    return int(counts[is_enough.argmax()]) if is_enough.any() else None


def effect_of_direction(
    change: Evidence, controls: Sequence[Evidence], tail: float
) -> Interval:
    """Return how far a direction moves an output beyond random directions.

    It is taken to be as random as they are, until it shows otherwise.
    """
    loss = change.loss_against(controls, noise_share=1, tail=tail)
    return Interval(-loss.value, -loss.high, -loss.low)


def direction_steers(
    change: Evidence, controls: Sequence[Evidence], standard: Standard
) -> bool:
    """Tell whether a change lies beyond both 0 and random directions, on one side."""
    tail = _tail(standard, n_sides=2)
    _, lows, highs = np.transpose(
        [change.interval(tail), effect_of_direction(change, controls, tail)]
    )
    return bool((lows > 0).all() or (highs < 0).all())
