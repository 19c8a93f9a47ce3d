"""Score a target by another metric, where the default may hide what a layer holds."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
from scipy.stats import f_oneway

from ..._study._design import Design, Task, tests_to_score
from ..._study._evidence import Evidence
from ..._study.metrics._scoring import metric_for
from ..._study.reports._tables import listing
from ...exceptions import Caution

# Classes are unequal if the largest has this many times an even share of the rows.
MIN_IMBALANCE = 1.25
MIN_AUC = 0.6
# An accuracy that is above chance at this tail is so in a table of any size.
PLAIN_TAIL = 1e-8
# ROC AUC keeps a score for each class of each row.
MAX_CLASS_SCORES = 2**25

# Folds differ if the whole variance is this many times that within a fold.
MIN_VARIANCE_RATIO = 1.25
MIN_POOLED_LEAD = 0.1
MIN_POOLED = 0.2
# Without groups, folds differ because the rows are ordered. Unrelated series that
# drift then reach a fair pooled R², and no interval over rows can show that.
MIN_POOLED_WITHOUT_GROUPS = 0.5


class SecondOpinion(NamedTuple):
    """The best that another metric finds for a target."""

    layer: str
    metric: str
    score: float
    chance: float
    is_readable: bool
    caution: Caution


def second_task(design: Design, task: Task, offered: Collection[str]) -> Task | None:
    """Return the task under a metric that suits it better, if there is one."""
    if task.metric.name == "r2" and _folds_differ(task):
        metric = metric_for(task.target, "pooled_r2")
    elif task.metric.name == "accuracy" and _is_imbalanced(task):
        metric = metric_for(task.target, "roc_auc")
    else:
        return None
    truths = (task.target.values[test] for test in tests_to_score(metric, task.splits))
    if set(metric.needs) & set(offered) and any(map(metric._is_defined, truths)):
        return design.plan_task(task.target, metric, task.splits, [])
    return None


def needs_second_opinion(task: Task, evidence: Evidence) -> bool:
    """Tell whether the default score may mislead. R² does so even far above chance."""
    is_plain = evidence.interval(PLAIN_TAIL).low > task.chance
    return not (task.metric.for_classes and is_plain)


def weigh(
    task: Task,
    first: Mapping[str, Evidence],
    second: Mapping[str, Evidence],
    tail: float,
) -> SecondOpinion | None:
    """Return the second task's finding if it differs. The mappings are by layer."""
    readable = [
        name for name in second if second[name].interval(tail).low > task.chance
    ]
    if task.metric.for_classes:
        differing = [name for name in readable if second[name].score > MIN_AUC]
    else:
        floor = max(task.chance, MIN_POOLED)
        if task.sample.n_groups is None:
            floor = max(floor, MIN_POOLED_WITHOUT_GROUPS)
            readable = []
        differing = [
            name
            for name, evidence in second.items()
            if evidence.score > max(first[name].score + MIN_POOLED_LEAD, floor)
        ]
    if not differing:
        return None
    layer = max(differing, key=lambda name: second[name].score)
    score = second[layer].score
    if task.metric.for_classes:
        caution = Caution(
            "imbalance",
            f"Target {task.name!r} has imbalanced classes, so accuracy hides what can "
            f"be read from {listing(differing)}. In “{layer}” the ROC AUC is "
            f"{score:.2f}, where chance is 0.50. Pass scoring='roc_auc' or "
            "'average_precision'.",
        )
    else:
        caution = Caution(
            "pooled_r2",
            f"Target {task.name!r} varies more between folds than R² within each fold "
            f"gives credit for: in layer “{layer}” that is {first[layer].score:.2f}, "
            f"and R² over all held-out rows is {score:.2f}. Pass scoring='pooled_r2', "
            "with groups= for the rows that belong together.",
        )
    name = task.metric.name
    return SecondOpinion(layer, name, score, task.chance, layer in readable, caution)


def _is_imbalanced(task: Task) -> bool:
    n_classes = task.target.n_classes
    fits = n_classes * task.sample.n_rows <= MAX_CLASS_SCORES
    return fits and task.chance * n_classes > MIN_IMBALANCE


def _folds_differ(task: Task) -> bool:
    """Tell whether the folds' means of a quantity differ by much, and not by luck."""
    truths = [task.target.values[test] for _, test in task.splits]
    everything = np.concatenate(truths)
    ratio = np.mean([everything.var() / truth.var() for truth in truths])
    if ratio < MIN_VARIANCE_RATIO:
        return False
    return bool(f_oneway(*truths).pvalue < 1e-3)
