"""What a monitor flags in one domain, at the threshold that another domain set."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.stats import betabinom, rankdata

from ..._core._types import Array
from ..metrics._threshold import ROUNDING
from ._evidence import Evidence, ratio_evidence


class Scored(NamedTuple):
    """A monitor's scores of some rows. Each probe that scores a row adds an entry."""

    rows: Array
    scores: Array
    units: Array  # the independent unit of each entry

    def take(self, entries: Array) -> "Scored":
        """Return some of the entries."""
        return Scored(*(column[entries] for column in self))

    @property
    def n_rows(self) -> int:
        """The number of distinct rows."""
        return len(np.unique(self.rows))

    def share_above(self, threshold: float) -> Evidence:
        """Return the share of the rows that a threshold flags."""
        is_flagged = self.scores > threshold
        share = ratio_evidence(is_flagged, np.ones(len(is_flagged)), self.units)
        sample = replace(
            share.sample,
            n_draws=share.sample.n_effective,
            lowest=0.0,
            highest=1.0,
            cost_of_a_miss=1.0,
            unit=1.0,
        )
        return replace(share, influence=np.nan_to_num(share.influence), sample=sample)

    def n_independent(self, threshold: float) -> float:
        """Return how many independent rows would tell as much of the flagged share.

        That is their number over Kish's design effect. A few alarms show little of it,
        so it is also measured on the ranks of the scores, and the larger one counts.
        """
        _, firsts, rows = np.unique(self.rows, return_index=True, return_inverse=True)
        units = np.unique(self.units[firsts], return_inverse=True)[1]
        if not units.any():
            return 1.0
        effect = 1.0
        for values in (self.scores > threshold, rankdata(self.scores)):
            gaps = np.bincount(rows, values) / np.bincount(rows)
            gaps -= gaps.mean()
            if units.max() + 1 < len(units) and gaps.any():
                of_units = np.square(np.bincount(units, gaps)).sum()
                of_units *= 1 + 1 / units.max()
                effect = max(effect, of_units / np.square(gaps).sum())
        return len(firsts) / effect


def pvalue_of_alarms(home: Scored, away: Scored, threshold: float, fpr: float) -> float:
    """Return how often negatives like those at home would raise so many alarms.

    The threshold is an order statistic of the negatives at home. So the number of new
    ones above it is beta-binomial, which holds the luck of both sides.
    """
    rank = max(int(fpr * ROUNDING * (home.n_rows + 1)), 1)
    weight = home.n_independent(threshold) / home.n_rows
    above = 1 + (rank - 1) * weight
    below = (home.n_rows + 1 - rank) * weight
    n_away = max(round(away.n_independent(threshold)), 1)
    n_alarms = int(np.mean(away.scores > threshold) * n_away * ROUNDING)
    return float(betabinom.sf(n_alarms - 1, n_away, above, below))
