"""Decide what a table of scores shows, with and without a correction for its size."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ._evidence import Evidence, Interval, tail_for

NO_INTERVAL = Interval(np.nan, np.nan, np.nan)


class Verdict(NamedTuple):
    """What one score shows against its chance level and its baselines."""

    score: Interval
    gain: Interval
    words: str  # not corrected
    is_readable: bool
    beats_baselines: bool


def judge(
    evidence: Evidence,
    chance: float,
    baselines: Sequence[Sequence[Evidence]],
    *,
    confidence: float,
    n_claims: int,
    interval: Callable[[float], Interval] | None = None,
) -> Verdict:
    """Judge one of `n_claims` scores. Each baseline is one score, or several twins'.

    `interval` gives the score's bounds for a tail, in place of the evidence's own.
    """
    interval = interval or evidence.interval
    plain = tail_for(confidence)
    score = interval(plain)
    gain = _gain(evidence, baselines, plain)
    if score.low <= chance:
        words = "at chance"
    elif not baselines:
        words = "no baseline"
    elif gain.low > 0:
        words = "above baselines"
    else:
        words = "within baselines"

    corrected = tail_for(confidence, n_claims)
    is_readable = interval(corrected).low > chance
    # Beating every baseline is a single claim, however many of them there are.
    beats_baselines = is_readable and _gain(evidence, baselines, corrected).low > 0
    return Verdict(score, gain, words, bool(is_readable), bool(beats_baselines))


def _gain(
    evidence: Evidence, baselines: Sequence[Sequence[Evidence]], tail: float
) -> Interval:
    """Return the least of the leads; each bound is the least of their bounds."""
    if not baselines:
        return NO_INTERVAL
    leads = [evidence.lead_over(baseline, tail) for baseline in baselines]
    return Interval(*np.min(leads, axis=0).tolist())


def ties_with_best(all_evidence: Sequence[Evidence], confidence: float) -> list[bool]:
    """Tell which scores the highest one does not clearly beat.

    Any rival might have come out on top by luck, so the test is corrected for them all.
    """
    top = max(all_evidence, key=lambda evidence: evidence.score)
    tail = tail_for(confidence, len(all_evidence) - 1)
    return [top.lead_over([evidence], tail).low <= 0 for evidence in all_evidence]
