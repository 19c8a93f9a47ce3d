"""Score the choice of the best of several layers, on units that had no say in it.

This is the correction of Tsamardinos, Greasidou and Borboudakis (2018), which needs no
new fit. One random half of the units chooses a layer by its held-out predictions, and
the other half scores it. A half's score is the whole score plus or minus the units'
influences, so one product serves any metric and design.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..._core._types import Array
from ._evidence import Evidence

# The units are halved this many times, and each half takes its turn at choosing.
N_HALVINGS = 500
# No layer gets more than this many times the luck of the chosen one. A poor layer with
# a few wild predictions would otherwise win in the halves that lack them.
MAX_LUCK = 2


class Choice(NamedTuple):
    """The layer that scores highest, and what choosing it is worth."""

    place: int  # among the layers
    evidence: Evidence


def choose(layers: Sequence[Evidence], preferred: Sequence[bool] = ()) -> Choice:
    """Choose among some layers' scores. A tie goes to one that is `preferred`.

    The evidence has the chosen layer's influences. Its upper bound still reaches that
    layer's own, since all units choose better than half of them do.
    """
    scores = np.array([layer.score for layer in layers])
    tied = np.flatnonzero(scores == scores.max()).tolist()
    place = max(tied, key=lambda i: bool(preferred) and preferred[i])
    top = layers[place]
    if len(layers) == 1:
        return Choice(place, top)

    luck = _luck_of_halves(layers, top)
    chosen = (scores + luck).argmax(axis=1)
    of_other_halves = scores[chosen] - luck[np.arange(len(luck)), chosen]
    # The variances are the worst case, and choosing does no worse than drawing lots.
    score = np.clip(of_other_halves.mean(), scores.mean(), top.score)
    if (chosen == place).all() or top.score - score < top.sample.resolution:
        return Choice(place, top)
    bias = top.bias + top.score - score
    return Choice(place, replace(top, score=float(score), bias=float(bias)))


def _luck_of_halves(layers: Sequence[Evidence], top: Evidence) -> Array:
    """Return how far each half's scores lie above the whole's, as (n_halves, n_layers).

    The other half's lie just as far below.
    """
    influences = np.array([layer.influence for layer in layers])
    errors = np.linalg.norm(influences, axis=1)
    limit = MAX_LUCK * np.linalg.norm(top.influence)
    is_wilder = errors > limit
    influences[is_wilder] *= limit / errors[is_wilder, None]
    luck = _signs(len(top.influence)) @ influences.T
    luck *= np.sqrt(_variance_ratios(layers))
    return np.vstack([luck, -luck])


def _variance_ratios(layers: Sequence[Evidence]) -> Array:
    """Return each score's variance over that which its influences show.

    With several folds, the half that chooses has also trained the probes that score
    the other half. The luck of fitting therefore counts twice, as in the intervals.
    Only at that full variance are the two halves independent (Rasines and Young, 2023).
    """
    sample = layers[0].sample
    shares = np.array([layer.fitting_share for layer in layers])
    doubling = 1 + (sample.doubling - 1) * shares
    return doubling * sample.variance_factor / sample.doubling


@lru_cache(maxsize=1)
def _signs(n_units: int) -> Array:
    """Return 1 for the units of one half and −1 for the other's, for each halving."""
    coins = np.random.default_rng(0).integers(2, size=(N_HALVINGS, n_units), dtype=bool)
    return np.where(coins, 1.0, -1.0)
