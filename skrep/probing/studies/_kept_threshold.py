"""Give a kept probe the threshold at which it was scored."""

from typing import Any

import numpy as np
from scipy.stats import iqr
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier

from ..._core._types import Array
from ..._study._predictions import Predictions
from ..._study.design._task import Task
from ..._study.metrics._class_metrics import RecallAtFPR, scores_of
from ..._study.metrics._outputs import METHODS, OutputKind
from ..._study.metrics._threshold import conformal_threshold
from .._linear_probe import is_built_in
from ..sequences._sequence_probe import SequenceProbe, boundary_for


def with_scored_threshold(probe: Any, task: Task, predictions: Predictions) -> Any:
    """Return a probe that predicts at its metric's rate of false positives, if any.

    The threshold comes from the scores of the negatives while they were held out.
    """
    metric = task.metric
    if not isinstance(metric, RecallAtFPR):
        return probe
    request = predictions.request(task)
    rows = np.concatenate([test for _, test in predictions.splits])
    scores = scores_of(metric.positive, np.concatenate(predictions.outputs(request)))
    negatives = scores[task.target.values[rows] != metric.positive].astype(float)
    threshold = conformal_threshold(negatives, metric.fpr)
    sign = 1 if metric.positive else -1
    if request.kind == "scores" and isinstance(probe, SequenceProbe):
        probe.set_params(fpr=metric.fpr, pos_label=metric.pos_label)
        probe.threshold_ = boundary_for(threshold, sign)
    elif request.kind == "scores" and is_built_in(probe):
        probe.intercept_ = probe.intercept_ - boundary_for(threshold, sign)
    else:
        # Its estimator is fitted already, so it needs no fit of its own.
        probe = FixedThresholdClassifier(
            FrozenEstimator(probe),
            threshold=_just_above(threshold, scores, request.kind),
            pos_label=probe.classes_[metric.positive],
            response_method=METHODS[request.kind],
        )
    return probe


def _just_above(threshold: float, scores: Array, kind: OutputKind) -> float:
    """Return the least output that is above a threshold by more than rounding.

    Probabilities crowd near 0 and 1, and an outside probe's scores have any scale.
    """
    if kind == "probabilities":
        size = threshold * (1 - threshold)
    else:
        size = abs(threshold) + float(iqr(scores))
    next_up = np.nextafter(scores.dtype.type(threshold), np.inf)
    return max(threshold + 1e-6 * size, float(next_up))
