"""How sure a study must be, and its p-values corrected for their number.

Random draws that all cells share are corrected by their maximum, as by Westfall and
Young. Bounds of intervals are corrected by Bonferroni's method, through `tail_for`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.stats import false_discovery_control

from ..._core._types import Array
from ..._inputs._options import check_option, check_real

# With the statistic itself that makes 2,000, so that the usual levels are exact.
N_DRAWS = 1999
MAX_DRAWS = 100_000

# The least p-value that is told from 0, where it comes from an interval.
LEAST_TAIL = 1e-12


class Standard(NamedTuple):
    """How sure a study must be, and of how many claims."""

    confidence: float
    correction: str = "fwer"  # or "fdr"
    n_claims: int = 1

    @property
    def level(self) -> float:
        """The rate of false findings that is allowed."""
        return 1 - self.confidence

    @property
    def plain_tail(self) -> float:
        """A score that is above chance at this tail needs no random draws."""
        return min(1 / (1 + self.n_draws), self.level) / self.n_claims

    @property
    def n_draws(self) -> int:
        """The number of random draws. Twenty or more should lie beyond the level."""
        return min(max(N_DRAWS, round(20 / self.level) - 1), MAX_DRAWS)

    @property
    def most_draws(self) -> int:
        """The draws for a cell that none reaches, if the correction needs more."""
        needed = 2 * self.n_claims / self.level if self.correction == "fdr" else 0
        return min(round(needed), MAX_DRAWS)

    def rejects(self, pvalues: Any) -> Any:
        """Tell which corrected p-values are findings."""
        return pvalues <= self.level * (1 + 1e-9)

    def rejects_among(self, pvalues: Sequence[float]) -> Array:
        """Tell which of a table's p-values are findings, once corrected."""
        if self.correction == "fdr":
            return self.rejects(false_discovery_control(pvalues))
        return self.rejects(np.array(pvalues) * len(pvalues))


def check_standard(confidence: Any, correction: Any = "fwer") -> Standard:
    """Validate a study's options. Its number of claims is filled in later."""
    confidence = check_real(confidence, "confidence", below=1)
    return Standard(confidence, check_option(correction, "correction", ("fwer", "fdr")))


def count_reaching(draws: Array, observed: float, tolerance: float = 1e-4) -> int:
    """Count the draws that are as high as a statistic, rounding aside."""
    return int(np.count_nonzero(draws >= observed - tolerance))


def share_reaching(draws: Array, observed: float, tolerance: float = 1e-4) -> float:
    """Return the p-value of a statistic, which counts as one more of its draws."""
    return (1 + count_reaching(draws, observed, tolerance)) / (1 + len(draws))


def least_tail(margin: Callable[..., float]) -> float:
    """Return the least tail at which a bound is clear by a positive margin, or 1."""
    if not margin(0.5) > 0:
        return 1.0
    if margin(LEAST_TAIL) > 0:
        return LEAST_TAIL
    ends = np.log([LEAST_TAIL, 0.5])
    return float(np.exp(brentq(lambda log: margin(np.exp(log)), *ends, xtol=1e-4)))


def corrected_pvalues(observed: Array, null: Array) -> Array:
    """Return how often the greatest standardised value of any cell reaches each one.

    `null` has the shape (n_permutations, n_cells). The observed values count as one
    more permutation, in the standardising too, which makes the test exact.
    """
    values = np.vstack([observed, null])
    gaps = values - values.mean(axis=0)
    spread = gaps.std(axis=0)
    varies = spread > 1e-12 * np.abs(values).max(axis=0)
    scores = np.divide(gaps, spread, out=np.full_like(gaps, -np.inf), where=varies)
    reached = scores.max(axis=1)[:, None] >= scores[0] - 1e-9
    return np.where(np.isnan(spread), np.nan, reached.mean(axis=0))
