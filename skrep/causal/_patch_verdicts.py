"""Judge what a patch, or a set of patches, does to a model's output."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._core._types import Array
from .._study._study import Study
from .._study.design._design import Design
from .._study.inference._corrections import Standard
from .._study.inference._effects import (
    LEAST_RECOVERED,
    differs_from_zero,
    side_of_shares,
    units_needed,
)
from .._study.inference._evidence import (
    NO_INTERVAL,
    RESOLUTION,
    Evidence,
    Interval,
    ratio_evidence,
    tail_for,
)
from ..exceptions import Caution
from ._patches import UneditedPairs

# Steps of rounding rival the gap if they are over this share of it, as those of
# bfloat16 logits can. It only decides a caution.
MAX_SHARE_OF_A_STEP = 0.05

ONE_DIRECTION = (
    "Make every source differ from its input in the same direction, or let output take "
    "the pairs' numbers and give each pair its own sign."
)
UNPATCHED = {
    "recovered": np.nan,
    "random_recovered": np.nan,
    **NO_INTERVAL.columns("effect"),
    "used": False,
    "opposes": False,
    "undecided": True,
}


class Findings(NamedTuple):
    """What a map or some sets give to the report of one reading."""

    rows: list[dict[str, Any]]
    notes: list[str]
    cautions: Sequence[Caution] = ()
    # These two are about a screen.
    agreement: float | None = None
    n_missed: int | None = None


def check_rounding(survey: UneditedPairs) -> Iterator[Caution]:
    """Yield a caution if half precision is too coarse for the gap."""
    gap = abs(survey.gaps.mean())
    if survey.step > MAX_SHARE_OF_A_STEP * gap:
        yield Caution(
            "coarse_output",
            f"In half precision the output moves in steps of about {survey.step:.2g}, "
            f"and the gap is only {gap:.2g}. Small shares of it are rounding, and get "
            "no verdict. Run the model in float32.",
        )


def check_gap(
    survey: UneditedPairs, design: Design, confidence: float
) -> Iterator[Caution]:
    """Refuse pairs with nothing to recover, and yield a caution if that is in doubt."""
    gaps, outputs = survey.gaps, survey.outputs
    groups = design.clusters[0] if design.clusters else None
    if survey.has_sources and abs(gaps.mean()) <= RESOLUTION * np.abs(outputs).mean():
        raise ValueError(
            f"inputs and sources give the same mean output, {outputs.mean():.4g}, so "
            f"there is nothing to recover. {ONE_DIRECTION}"
        )
    yield from filter(
        None, [design.obstacle or _doubt_of_gap(gaps, groups, confidence)]
    )


def _doubt_of_gap(
    gaps: Array, units: Array | None, confidence: float
) -> Caution | None:
    """Return a caution unless some pairs' outputs clearly differ."""
    gap = ratio_evidence(gaps, np.ones(len(gaps)), units)
    if differs_from_zero(gap, Standard(confidence)):
        return None
    return Caution(
        "nothing_to_recover",
        f"The mean outputs of inputs and sources differ by {gaps.mean():.3g}, which is "
        "not clearly different from 0, so there may be nothing to recover and the "
        f"verdicts are undecided. {ONE_DIRECTION}",
    )


class Judge(NamedTuple):
    """What the changes of every cell are judged by.

    Changes have a row for each pair, and a column for the patch and for each control.
    """

    gaps: Array  # between each pair's source and input
    step: float  # of the output's rounding
    study: Study

    def _share(self, changes: Array) -> Evidence:
        """Return some changes as a share of the gap, in the pairs that have them."""
        rows = np.flatnonzero(~np.isnan(changes))
        return ratio_evidence(changes[rows], self.gaps[rows], self._units(rows))

    def _shares(self, changes: Array) -> list[Evidence]:
        """Return what a patch recovers, and then its effect if it has controls."""
        controls = changes[:, 1:][:, ~np.isnan(changes[:, 1:]).all(axis=0)]
        shares = [self._share(changes[:, 0])]
        if controls.size:
            shares.append(self._share(changes[:, 0] - controls.mean(axis=1)))
        return shares

    def _units(self, rows: Array) -> Array | None:
        clusters = self.study.design.clusters
        return clusters[0][rows] if clusters else None

    def _side(self, shares: Sequence[Evidence], rows: Array) -> int:
        # A step up or down in each pair, at random, leaves this much in their sum.
        rounding = self.step * np.sqrt(len(rows)) / abs(self.gaps[rows].sum())
        return side_of_shares(shares, rounding, self.study.standard)

    def _decided(self, side: int, rows: Array) -> dict[str, bool]:
        confidence = self.study.standard.confidence
        doubt = _doubt_of_gap(self.gaps[rows], self._units(rows), confidence)
        findings = {"used": side > 0, "opposes": side < 0}
        return self.study.decide(findings, doubt).columns()

    # The pairs of a late position may have no gap.
    @np.errstate(all="ignore")
    def recovers(self, changes: Array) -> bool:
        """Tell whether a cell could get a verdict, given its patch alone."""
        rows = np.flatnonzero(~np.isnan(changes[:, 0]))
        return bool(self._side([self._share(changes[:, 0])], rows))

    @np.errstate(all="ignore")
    def figures(self, changes: Array) -> dict[str, Any]:
        """Return the figures of one cell.

        Each pair has its own controls, so an interval over pairs holds their luck too.
        """
        rows = np.flatnonzero(~np.isnan(changes[:, 0]))
        recovered, *effects = shares = self._shares(changes)
        if not effects:
            return UNPATCHED | {"recovered": recovered.score}
        tail = tail_for(self.study.standard.confidence)
        return {
            "recovered": recovered.score,
            "random_recovered": recovered.score - effects[0].score,
            **effects[0].interval(tail).columns("effect"),
            **self._decided(self._side(shares, rows), rows),
        }

    @np.errstate(all="ignore")
    def pairs_needed(self, changes: Array) -> int | None:
        """Return how many pairs would give a verdict to a cell that lacks one."""
        n_units = units_needed(self._shares(changes), self.study.standard)
        sample = self._share(changes[:, 0]).sample
        return n_units and round(n_units * len(changes) / sample.n_effective)

    @np.errstate(all="ignore")
    def side_of_set(self, changes: Array, is_complement: bool) -> int:
        """Return 1 if a set does clearly more than the random ones, −1 if less, else 0.

        It must also lie beyond each of them, which makes a test by rank. A set whose
        complement is patched does more if less of the gap is recovered.
        """
        own, *others = (self._share(column).score for column in changes.T)
        shares = self._shares(changes)
        side = self._side(shares[is_complement:], np.arange(len(changes)))
        is_beyond_all = all(side * (own - other) > LEAST_RECOVERED for other in others)
        return side * is_beyond_all * (-1 if is_complement else 1)

    @np.errstate(all="ignore")
    def figures_of_set(self, changes: Array, is_complement: bool) -> dict[str, Any]:
        """Return the figures of one set. All pairs share its random sets."""
        recovered, *controls = map(self._share, changes.T)
        row = {"recovered": recovered.score, **NO_INTERVAL.columns("random_recovered")}
        if not controls:
            return row | UNPATCHED | row
        scores = [control.score for control in controls]
        spread = Interval(float(np.mean(scores)), min(scores), max(scores))
        tail = tail_for(self.study.standard.confidence)
        loss = recovered.loss_against(controls, 0, tail)
        side = self.side_of_set(changes, is_complement)
        return row | {
            **spread.columns("random_recovered"),
            **Interval(-loss.value, -loss.high, -loss.low).columns("effect"),
            **self._decided(side, np.arange(len(changes))),
        }
