"""Score a monitor in one domain, at the threshold of the domain that trained it.

The probes are those of the training domain's folds, and the threshold comes from the
negatives that they held out. So negatives of the two domains are scored alike.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._study._predictions import Predictions
from ..._study.design._task import Task
from ..._study.inference._alarms import Scored, pvalue_of_alarms
from ..._study.inference._corrections import Standard
from ..._study.inference._evidence import Evidence, tail_for
from ..._study.inference._verdicts import Claim
from ..._study.metrics._class_metrics import RecallAtFPR, scores_of
from ..._study.metrics._metric import mean_of_defined
from ..._study.metrics._threshold import conformal_threshold
from ..sequences._sequence_probe import boundary_for


class Alarms(NamedTuple):
    """What one layer's monitor flags in the test domain."""

    recall: Evidence
    fpr: Evidence
    pvalue: float  # of so many false alarms, if the domains' negatives are alike


def is_monitor(task: Task) -> bool:
    """Tell whether a task is scored at a rate of false positives."""
    return isinstance(task.metric, RecallAtFPR)


def alarms_of(task: Task, at_home: Predictions, away: Predictions) -> Alarms:
    """Return a monitor's alarms, given its held-out outputs in the two domains."""
    metric = task.metric
    assert isinstance(metric, RecallAtFPR)

    def by_class(predictions: Predictions) -> tuple[Scored, Scored]:
        rows = np.concatenate([test for _, test in predictions.splits])
        outputs = np.concatenate(predictions.outputs(predictions.request(task)))
        scores = scores_of(metric.positive, outputs).astype(float)
        scored = Scored(rows, scores, predictions.plan.design.units[0][rows])
        is_positive = task.target.values[rows] == metric.positive
        return scored.take(~is_positive), scored.take(is_positive)

    of_home = by_class(at_home)[0]
    negatives, positives = by_class(away)
    threshold = conformal_threshold(of_home.scores, metric.fpr)
    if away.request(task).kind == "scores":
        threshold = boundary_for(threshold, 1)
    return Alarms(
        positives.share_above(threshold),
        negatives.share_above(threshold),
        pvalue_of_alarms(of_home, negatives, threshold, metric.fpr),
    )


def columns_of_rate(alarms: Alarms, standard: Standard) -> dict[str, Any]:
    """Return the cells that give the share of the negatives that are flagged."""
    rate = alarms.fpr.interval(tail_for(standard.confidence))
    return {**rate.columns("fpr"), "exceeds_rate": False}


def at_moved_threshold(
    row: dict[str, Any],
    claim: Claim,
    own: Alarms,
    *,
    baselines: Sequence[Alarms],
    twins: Sequence[Alarms],
    exceeds_rate: bool,
    confidence: float,
) -> dict[str, Any]:
    """Return a row between two domains, with the scores at the training threshold.

    Its findings were made at equal rates of false alarms, where a shift of all scores
    gains nothing. They stand only if these scores bear them out.
    """
    tail = tail_for(confidence)
    gain, twin_gain = claim._replace(
        evidence=own.recall,
        baselines=[baseline.recall for baseline in baselines],
        twins=[twin.recall for twin in twins],
    ).gains(tail)
    chance = max(row["chance"], own.fpr.score)  # flagging as many rows at random
    is_readable = bool(row["readable"] and own.recall.score > chance)
    may_lead = is_readable and not exceeds_rate
    verdict = row["verdict"]
    if verdict not in ("undecided", "reversed"):
        if exceeds_rate:
            verdict = "exceeds rate"
        elif own.recall.score <= chance:
            verdict = "at chance"
        elif verdict == "above baselines" and not gain.low > 0:
            verdict = "within baselines"
    return row | {
        **own.recall.interval(tail).columns("score"),
        "chance": chance,
        "random_score": mean_of_defined(twin.recall.score for twin in twins),
        **gain.columns("gain"),
        **twin_gain.columns("twin_gain"),
        "verdict": verdict,
        "readable": is_readable,
        "above_twins": bool(row["above_twins"] and may_lead and twin_gain.value > 0),
        "learned": bool(row["learned"] and may_lead and gain.value > 0),
        "exceeds_rate": exceeds_rate,
    }
