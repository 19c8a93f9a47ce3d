"""Decide what a table of probe scores shows: readable, reversed and learned."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr
from scipy.stats import false_discovery_control

from ..._core._types import Array
from ...exceptions import Caution
from .._study import Decision, Study
from ..design._plan import Plan
from ..design._task import Task
from ._corrections import N_DRAWS, Standard, least_tail, share_reaching
from ._evidence import (
    NO_INTERVAL,
    Evidence,
    Interval,
    Sample,
    Spread,
    mean_evidence,
    pooled_spread,
    tail_for,
)
from ._linear_test import LinearTest, Outcome

# A reversed score must also lie a standard error below chance, which is this tail.
REVERSED_TAIL = 0.16
# Within one domain, a reversal is a fault of the folds, as when they split minimal
# pairs. It gets this share of the level, so that independent rows seldom show one.
REVERSED_SHARE = 0.2

# With few groups or runs, an interval both misses much and is too sure of its far tail.
# So an outside probe's gets only this share of the level, and the linear test the rest.
# That is a weighted Bonferroni correction. Both numbers are empirical, for 10 to 20
# groups that each have one value of the target.
FEW_GROUPS = 30
INTERVAL_SHARE = 0.2

LASTING_MEMORY = Caution(
    "lasting_memory",
    "The rows are alike over too long a stretch, or in more ways than one line of time "
    "can show, as the cells of a map are. Or nothing is left of a target beside a "
    "trend and any given columns. So some verdicts are undecided. Pass parts that are "
    "truly apart as groups=, or order=False if the order means nothing.",
)


class Claim(NamedTuple):
    """One score of a table, with all that it is judged by."""

    question: Any  # the claims of one network's layers about one target share it
    plan: Plan
    task: Task
    evidence: Evidence
    interval: Callable[[float], Interval]  # the score's bounds, for a tail
    # The result of the linear test. None if the interval had to do, or was enough.
    outcome: Outcome | None
    is_linear: bool  # whether the probe is
    baselines: Sequence[Evidence] = ()
    twins: Sequence[Evidence] = ()
    given: Sequence[Evidence] = ()  # the baselines to which the layer must add
    is_between: bool = False  # two domains
    obstacle: Caution | None = None  # in this layer alone

    def excess(self, tail: float) -> float:
        """Return the lower bound of what the layer adds to chance or to the given."""
        leads = [self.evidence.lead_over([other], tail).low for other in self.given]
        return min([self.interval(tail).low - self.task.chance, *leads])

    def gains(self, tail: float) -> tuple[Interval, Interval]:
        """Return the lead over the strongest baseline, and that over the twins."""
        twins = [self.twins] if self.twins else []
        return _gain(self, _rivals(self), tail), _gain(self, twins, tail)


class Verdict(NamedTuple):
    """What one score shows against its chance level and its baselines."""

    score: Interval
    gain: Interval
    twin_gain: Interval
    words: str  # not corrected
    pvalue: float  # NaN if the verdict is withheld
    decision: Decision

    def columns(self) -> dict[str, Any]:
        """Return the cells that say what may be claimed."""
        return {
            "verdict": self.words,
            "pvalue": self.pvalue,
            **self.decision.columns(),
            **self.twin_gain.columns("twin_gain"),
        }


def needs_test(
    study: Study,
    task: Task,
    interval: Callable[[float], Interval],
    *,
    has_given: bool = False,
) -> bool:
    """Tell whether a score leaves doubt. One that is plainly above chance leaves none.

    That shortcut is not taken from an interval that a series leaks into.
    """
    if study.decide({}, task.obstacle).is_undecided:
        return False
    if has_given or not study.plan.trusts_intervals:
        return True
    return interval(study.standard.plain_tail).low <= task.chance


def judge(
    study: Study,
    claims: Sequence[Claim],
    tests: Sequence[LinearTest],
    *,
    has_twins: bool = False,
) -> list[Verdict]:
    """Judge a whole table. `has_twins` tells that there are two or more true ones."""
    standard = study.standard
    pvalues = _corrected_pvalues(study, claims, tests)
    is_readable = standard.rejects(pvalues)
    above_twins = learned = np.zeros(len(claims), dtype=bool)
    if has_twins:
        above_twins, learned = is_readable & _are_ahead(claims, standard)
    lowest = np.min([test.lowest for test in tests], axis=0)

    verdicts = []
    tail = tail_for(standard.confidence)
    for i, claim in enumerate(claims):
        score = claim.interval(tail)
        gain, twin_gain = claim.gains(tail)
        is_reversed = not is_readable[i] and _is_reversed(claim, lowest, standard)
        findings = {
            "readable": is_readable[i],
            "reversed": is_reversed,
            "above_twins": above_twins[i] | learned[i],
            "learned": learned[i],
        }
        obstacles = [claim.obstacle, claim.task.obstacle]
        if not is_readable[i]:
            obstacles.append(claim.task.lack_of_power)
            if not is_reversed and _is_in_doubt(claim, tail):
                obstacles.append(LASTING_MEMORY)
        decision = study.decide(findings, *obstacles)

        if decision.is_undecided:
            words = "undecided"
        elif is_reversed:
            words = "reversed"
        elif score.low <= claim.task.chance and not is_readable[i]:
            words = "at chance"
        else:
            # The test knows more functions of the given columns than their probe does.
            is_ahead = gain.low > 0 and (is_readable[i] or not claim.given)
            words = _against_baselines(claim, is_ahead or learned[i], has_twins)
        pvalue = np.nan if decision.is_undecided else pvalues[i]
        verdicts.append(Verdict(score, gain, twin_gain, words, pvalue, decision))
    return verdicts


def judge_choices(
    study: Study,
    claims: Sequence[Claim],
    of_layers: Sequence[Verdict],
    *,
    has_twins: bool,
) -> list[Verdict]:
    """Judge the scores of choosing layers, given the chosen layers' own verdicts.

    Those are corrected for every layer, so that `readable` stands whichever is chosen.
    """
    is_readable = np.array([own.decision.findings["readable"] for own in of_layers])
    above_twins = learned = np.zeros(len(claims), dtype=bool)
    if has_twins:
        above_twins, learned = is_readable & _are_ahead(claims, study.standard)
    tail = tail_for(study.standard.confidence)
    verdicts = []
    for i, (claim, own) in enumerate(zip(claims, of_layers, strict=True)):
        gain, twin_gain = claim.gains(tail)
        ahead = {"above_twins": above_twins[i] | learned[i], "learned": learned[i]}
        decision = study.decide({**own.decision.findings, **ahead}, own.decision.reason)
        verdicts.append(
            own._replace(
                score=claim.interval(tail),
                gain=gain,
                twin_gain=twin_gain,
                decision=decision,
            )
        )
    return verdicts


def cautions_about(verdicts: Sequence[Verdict]) -> Iterator[Caution]:
    """Yield the reason for withheld verdicts that no other caution gives."""
    if any(verdict.decision.reason is LASTING_MEMORY for verdict in verdicts):
        yield LASTING_MEMORY


def _against_baselines(claim: Claim, is_ahead: bool, has_twins: bool) -> str:
    if not _rivals(claim):
        return "no baseline"
    if not is_ahead:
        return "within baselines"
    # A lead over a single twin may be the luck of that twin.
    n_distinct = len({(twin.score, twin.influence.tobytes()) for twin in claim.twins})
    return "undecided" if n_distinct == 1 and not has_twins else "above baselines"


def _is_in_doubt(claim: Claim, tail: float) -> bool:
    """Tell whether a series leaves it open what a score that is not readable means."""
    if claim.outcome is not None and claim.outcome.is_undecided:
        return True
    leaks = claim.plan.design.series is not None and not claim.plan.trusts_intervals
    return leaks and claim.excess(tail) > 0


def _corrected_pvalues(
    study: Study, claims: Sequence[Claim], tests: Sequence[LinearTest]
) -> Array:
    """Return how surely each layer carries its target, corrected for the table."""
    standard = study.standard
    highest = np.max([test.highest for test in tests], axis=0)
    alone, in_table = np.ones((2, len(claims)))
    for i, claim in enumerate(claims):
        if not study.decide({}, claim.obstacle, claim.task.obstacle).is_undecided:
            alone[i], in_table[i] = _pvalues(claim, highest, standard)
    if standard.correction == "fdr":
        return false_discovery_control(np.minimum(alone, 1))
    return np.minimum(in_table, 1)


def _pvalues(claim: Claim, highest: Array, standard: Standard) -> Array:
    """Return a claim's p-value alone, and in the table whose draws are `highest`."""
    outcome = claim.outcome
    if outcome is not None and outcome.is_undecided:
        return np.ones(2)

    # A direction may carry over while the probe fails, as it does after a shift.
    is_above = claim.evidence.score > claim.task.chance
    by_test = np.ones(2)
    if outcome is not None and (is_above or (claim.is_linear and not claim.is_between)):
        by_test = np.array(outcome.pvalues(highest, standard.n_claims))
    if claim.is_linear and outcome is not None:
        return by_test

    by_interval = np.ones(2)
    if claim.plan.trusts_intervals:
        by_interval = least_tail(claim.excess) * np.array(
            [1, max(standard.n_claims, 2)]
        )
    plain = standard.plain_tail * np.array([1, standard.n_claims])
    if claim.is_linear:
        return plain if by_interval[0] <= plain[0] * 1.001 else by_interval
    is_enough = claim.plan.trusts_intervals and not has_few_groups(claim.task.sample)
    if claim.plan.design.series is None and is_enough:
        return by_interval
    if outcome is None and not claim.given:
        by_test = plain
    return np.minimum(by_interval / INTERVAL_SHARE, by_test / (1 - INTERVAL_SHARE))


def has_few_groups(sample: Sample) -> bool:
    """Tell whether the linear test must help out the interval of an outside probe."""
    return sample.n_groups is not None and sample.n_effective <= FEW_GROUPS + 1e-6


def _is_reversed(claim: Claim, lowest: Array, standard: Standard) -> bool:
    """Tell whether predictions go against the target by more than luck would.

    Between two domains, this is the mirror image of being readable.
    """
    outcome = claim.outcome
    chance = claim.task.chance
    if outcome is None or outcome.is_undecided or claim.given:
        return False
    pvalue = share_reaching(-lowest, -outcome.lowest)
    if not claim.is_between:
        is_below = claim.interval(REVERSED_TAIL).high < chance
        return is_below and pvalue <= REVERSED_SHARE * standard.level
    # A score with no floor, such as R², is also far below chance after a mere shift.
    is_plain = (
        claim.plan.trusts_intervals
        and np.isfinite(claim.evidence.sample.lowest)
        and claim.interval(standard.plain_tail).high < chance
    )
    return is_plain or (
        claim.evidence.score < chance and bool(standard.rejects(pvalue))
    )


def _rivals(claim: Claim) -> list[Sequence[Evidence]]:
    """Return each baseline as one score, or as those of all the twins."""
    shared: list[Sequence[Evidence]] = [[baseline] for baseline in claim.baselines]
    return [*shared, claim.twins] if claim.twins else shared


def _gain(claim: Claim, rivals: Sequence[Sequence[Evidence]], tail: float) -> Interval:
    """Return the least of the leads; each bound is the least of their bounds."""
    if not rivals:
        return NO_INTERVAL
    sample = claim.evidence.sample
    leads = []
    for rival in rivals:
        lead = claim.evidence.lead_over(rival, tail)
        # No layer can lead by more than a perfect one would.
        theirs = claim.evidence.score - lead.value
        leads.append(np.clip(lead, sample.lowest - theirs, sample.highest - theirs))
    return Interval(*np.min(leads, axis=0).tolist())


def _are_ahead(claims: Sequence[Claim], standard: Standard) -> Array:
    """Tell which scores beat their twins, and which beat all rivals, as (2, n_claims).

    Beating all rivals is a single claim.
    """
    by_question = defaultdict(list)
    for claim in claims:
        by_question[claim.question].append(claim)
    spreads = {
        question: pooled_spread([layer.twins for layer in layers])
        for question, layers in by_question.items()
    }
    over_twins, over_all = [], []
    for claim in claims:
        lead_over = partial(_least_lead, claim, spreads[claim.question])
        over_twins.append(partial(lead_over, [claim.twins]))
        over_all.append(partial(lead_over, _rivals(claim)))
    if standard.correction == "fdr":
        pvalues = [list(map(least_tail, leads)) for leads in (over_twins, over_all)]
        return false_discovery_control(pvalues, axis=1) <= standard.level
    n_tests = sum(
        _effective_number_of_tests(layers, standard) for layers in by_question.values()
    )
    tail = tail_for(standard.confidence, n_tests)
    bounds = [[lead(tail) for lead in leads] for leads in (over_twins, over_all)]
    return np.array(bounds) > 0


def _least_lead(
    claim: Claim, pooled: Spread, rivals: Sequence[Sequence[Evidence]], tail: float
) -> float:
    """Return the lowest bound of a score's leads over some rivals."""
    return min(claim.evidence.lead_over(rival, tail, pooled).low for rival in rivals)


def _effective_number_of_tests(layers: Sequence[Claim], standard: Standard) -> float:
    """Return how many independent leads over twins would give as many false ones.

    Similar layers err on the same rows, so they count for less than their number. That
    is found from the greatest of random normal leads that covary as theirs do.
    """
    if len(layers) == 1:
        return 1.0
    of_twins = np.array([mean_evidence(layer.twins).influence for layer in layers])
    leads = np.array([layer.evidence.influence for layer in layers]) - of_twins
    errors = np.linalg.norm(leads, axis=1, keepdims=True)
    errors[errors == 0] = 1
    leads /= errors
    layer_variance = _layer_variance_component(layers, of_twins, errors)
    correlation = (leads @ leads.T + layer_variance * np.eye(len(layers))) / (
        1 + layer_variance
    )

    values, vectors = np.linalg.eigh(correlation)
    root = vectors * np.sqrt(np.maximum(values, 0))
    normal = np.random.default_rng(0).standard_normal((len(layers), 10 * N_DRAWS))
    critical = np.quantile((root @ normal).max(axis=0), standard.confidence)
    return float(np.clip(standard.level / ndtr(-critical), 1, len(layers)))


def _layer_variance_component(
    layers: Sequence[Claim], of_twins: Array, errors: Array
) -> float:
    """Return the variance that luck adds to each layer's lead alone, over the rows'.

    A twin may be lucky in one layer and not in the next, by more than the rows explain.
    Without this variance component, alike layers would count as too few tests.
    Each layer has a row in `of_twins`, which is the twins' mean influence, and one in
    `errors`, which is the length of its lead's influence.
    """
    scores = np.array([[twin.score for twin in layer.twins] for layer in layers])
    n_twins = scores.shape[1]
    luck = (scores - scores.mean(axis=1, keepdims=True)) / errors
    sample = layers[0].evidence.sample
    seen = luck.var(axis=0, ddof=1).sum() * sample.doubling / sample.variance_factor
    explained = 0.0
    for i in range(n_twins):
        influences = np.array([layer.twins[i].influence for layer in layers])
        explained += ((influences - of_twins) / errors).var(axis=0, ddof=1).sum()
    of_one_twin = max(seen - explained, 0) / (n_twins - 1)
    return of_one_twin * (1 + 1 / n_twins)
