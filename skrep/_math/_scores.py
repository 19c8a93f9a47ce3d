"""Cross-validated R² and accuracy, with what is needed for their standard errors.

Both are 1 − Σ loss / Σ base within a fold: squared errors over squared deviations, or
mistakes over rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ._columns import TargetColumns
from ._types import Array, Split


class Tally(NamedTuple):
    """The losses of some held-out rows."""

    total: Array  # (n_targets, 1 + n_controls)
    by_unit: Array  # (n_targets, n_units), for the real targets


@dataclass(frozen=True, eq=False)
class Scores:
    """The result of cross-validating one layer."""

    task: Array  # (n_targets,)
    control: Array  # (n_targets,); NaN without controls
    # (n_targets, n_units): each held-out unit's first-order effect on the score. The
    # rows sum to 0, and their sums of squares estimate the variance of the score.
    influence: Array
    at_edge: Array  # (n_targets,); the best alpha probably lies outside the grid


def tally(
    truth: TargetColumns, guesses: Sequence[Array], units: Array, n_units: int
) -> Tally:
    """Add up the losses of predictions shaped like the parts of `truth`."""
    losses = [
        guess != part if k else np.square(guess - part)
        for part, k, guess in zip(truth.parts, truth.n_classes, guesses, strict=True)
    ]
    return Tally(
        np.array([loss.sum(axis=0) for loss in losses], dtype=float),
        np.array([np.bincount(units, loss[:, 0], n_units) for loss in losses]),
    )


def add_tallies(tallies: Sequence[Tally]) -> Tally:
    """Return the tally of all the rows of `tallies`."""
    return Tally(*(np.sum(field, axis=0) for field in zip(*tallies, strict=True)))


def summarise(
    Y: TargetColumns,
    splits: Sequence[Split],
    units: Array,
    tallies: Sequence[Tally],
    at_edge: Array,
) -> Scores:
    """Average the folds' scores, and find each unit's influence on the average."""
    n_units = tallies[0].by_unit.shape[1]
    scores, shares = [], np.zeros(n_units)
    influence = np.zeros_like(tallies[0].by_unit)
    for (_, test), loss in zip(splits, tallies, strict=True):
        truth = Y[test]
        # The base is the loss of predicting the mean, or of never being right.
        naive = [
            np.full(1, -1) if k else part[0] + (part - part[0]).mean(axis=0)
            for part, k in zip(truth.parts, truth.n_classes, strict=True)
        ]
        base = tally(truth, naive, units[test], n_units)
        # A control that is constant in a fold scores 0, as in scikit-learn.
        ratio = np.divide(
            loss.total, base.total, out=np.ones_like(loss.total), where=base.total > 0
        )
        scores.append(1 - ratio)
        share = np.bincount(units[test], minlength=n_units) / len(test)
        influence += (ratio[:, :1] * base.by_unit - loss.by_unit) / base.total[:, :1]
        # The folds' differences count too: with one group a fold they are all there is.
        influence += scores[-1][:, :1] * share
        shares += share
    mean = np.mean(scores, axis=0)
    influence = (influence - mean[:, :1] * shares)[:, shares > 0] / len(splits)
    controls = mean[:, 1:] if mean.shape[1] > 1 else np.full_like(mean, np.nan)
    return Scores(mean[:, 0], controls.mean(axis=1), influence, at_edge)
