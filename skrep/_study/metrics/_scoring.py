"""Turn a ``scoring`` argument into a metric: a name, a scorer or a `Metric`."""

import re
from collections.abc import Callable, Collection
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.metrics import get_scorer, get_scorer_names

from ..._core._quiet import quietly
from ..._core._types import Array
from ..._inputs._targets import Target
from ..inference._evidence import RESOLUTION
from ._class_metrics import (
    Accuracy,
    AveragePrecision,
    BalancedAccuracy,
    MacroF1,
    Matthews,
    NegLogLoss,
    RocAuc,
)
from ._metric import Metric
from ._outputs import METHODS, OutputKind, labels_for_estimators
from ._quantity_metrics import R2, Pearson, PooledR2, QuantityMetric

METRICS = {
    metric.name: metric
    for metric in (
        Accuracy(),
        BalancedAccuracy(),
        MacroF1(),
        RocAuc(),
        AveragePrecision(),
        NegLogLoss(),
        R2(),
        PooledR2(),
        Pearson(),
    )
}


def find_metric(scoring: Any) -> Metric:
    """Return the metric that a user asks for, not yet tied to a target."""
    if isinstance(scoring, Metric):
        return scoring
    if callable(scoring) and not isinstance(scoring, type):
        return ScorerMetric(scoring, _name_of(scoring))
    if isinstance(scoring, str) and scoring in METRICS:
        return METRICS[scoring]
    if scoring == Matthews.name:
        return Matthews()
    if isinstance(scoring, str) and scoring in get_scorer_names():
        return ScorerMetric(get_scorer(scoring), scoring)
    raise ValueError(
        f"scoring must be one of {', '.join(map(repr, METRICS))}, a scikit-learn "
        f"scorer or its name, or an instance of Metric; got {scoring!r}."
    )


def metric_for(target: Target, scoring: Any, *, is_stated: bool = False) -> Metric:
    """Return the metric for a target; the default is accuracy or R².

    With `is_stated`, the user has said what kind the target is. Any scorer may then try
    it, as a mean error does for ordered classes.
    """
    has_classes = target.classes is not None
    if scoring is None:
        scoring = "accuracy" if has_classes else "r2"
    metric = find_metric(scoring)
    if target.is_angle and not isinstance(metric, QuantityMetric):
        raise ValueError(
            f"Target {target.name!r} is an angle, so scoring must be 'r2', "
            f"'pooled_r2' or 'pearson'; got {metric.name!r}."
        )
    may_try = isinstance(metric, ScorerMetric) and (
        is_stated or not metric.is_of_known_kind
    )
    if metric.for_classes != has_classes and not may_try:
        needed = "classes" if metric.for_classes else "quantities"
        held = "classes" if has_classes else "a quantity"
        raise ValueError(
            f"scoring={metric.name!r} is for {needed}, but target {target.name!r} is "
            f"read as {held}. Choose another metric for it, or say what it is with "
            "task=."
        )
    return metric._for_target(target)


def metric_title(name: str) -> str:
    """Return what tables and plots call the metric that a report names."""
    return METRICS[name].title if name in METRICS else str(name)


class ScorerMetric(Metric):
    """A scikit-learn scorer. What it needs and its range are found by trying it."""

    def __init__(self, scorer: Callable[..., float], name: str) -> None:
        self.scorer = scorer
        self.name = name
        self.needs = self._find_needs()
        # A scorer for quantities takes fractions, and cannot take words.
        fractions = np.linspace(0.1, 0.9, 6)
        takes_fractions = self._takes(fractions)
        takes_words = self._takes(np.array(list("abcabc")))
        self.for_classes = takes_words or not takes_fractions
        # One that fails on every trial is left to show its own error on the real rows.
        takes_codes = self._takes(np.arange(6) % 2) or self._takes(np.arange(6) % 3)
        self.is_of_known_kind = (
            takes_fractions
            or takes_words
            or takes_codes
            or "predictions" not in self.needs
        )

    def score(self, truth: Array, outputs: Array, weights: Array) -> float:
        labels = labels_for_estimators(self.classes)
        if labels is None:
            return self._call(Replay(outputs, self.needs[:1], None), truth, weights)
        if outputs.ndim == 1:
            outputs = _with_another_label(labels)[outputs]
        elif outputs.shape[1] == 1:
            outputs = outputs[:, 0]
        return self._call(Replay(outputs, self.needs, labels), labels[truth], weights)

    def _is_defined(self, truth: Array) -> bool:
        """Notice also the 0 that scikit-learn gives to a fold that lacks a class."""
        perfect = self._score_if_defined(truth, self._as_outputs(truth), self.n_classes)
        return bool(np.isfinite(perfect)) and not (self.highest == 1 and perfect == 0)

    def _call(self, model: "Replay", y: Array, weights: Array | None = None) -> float:
        options = {}
        if weights is not None and np.ptp(weights):
            options["sample_weight"] = weights
        # Guesses and parts of folds lack classes, of which scikit-learn would warn.
        with quietly():
            return float(self.scorer(model, None, y, **options))

    def _takes(self, values: Array) -> bool:
        try:
            self._call(Replay(values[::-1], ["predictions"], None), values)
        except Exception:  # a trial on made-up values may fail in any way
            return False
        return True

    def _find_needs(self) -> tuple[OutputKind, ...]:
        """Offer every kind of output, and take away each that the scorer asks for."""
        codes = np.arange(3)
        needs: list[OutputKind] = []
        reason = "it asks for none"
        # scikit-learn 1.8 wants a scorer's pos_label among the classes, unless those
        # are 2-D.
        for labels, _ in product([codes, np.eye(3, dtype=int)], METHODS):
            model = Replay(
                None, [kind for kind in METHODS if kind not in needs], labels
            )
            try:
                self._call(model, codes)
            except Exception as error:  # it got no outputs, so it fails in some way
                reason = repr(error)
            needs += model.asked[:1]
        if not needs:
            raise TypeError(
                f"scoring={self.name!r} must be a scorer(estimator, X, y) that uses "
                "only the estimator's predict, decision_function or predict_proba. "
                "Wrap a function of y and predictions in make_scorer. Trying it gave: "
                f"{reason}"
            )
        return tuple(needs)

    def _study_values(self, truth: Array) -> None:
        self.for_classes = self.classes is not None
        weights = np.ones(len(truth))
        perfect = self.score(truth, self._as_outputs(truth), weights)
        super()._study_values(truth)
        # Errors are 0 at best and shares are 1. Any other best depends on the rows. A
        # ratio that perfect predictions leave undefined is higher after a few errors.
        blurred = truth.copy()
        blurred[::7] = np.roll(truth, 1, axis=0)[::7]
        is_best = not self._try(truth, self._as_outputs(blurred), weights) > perfect
        if is_best and (
            abs(perfect) < RESOLUTION * self.unit or abs(perfect - 1) < 1e-12
        ):
            self.highest = float(round(perfect))
        if self.n_classes and self.highest == 1:
            all_wrong = self._as_outputs((truth + 1) % self.n_classes)
            if (worst := self._try(truth, all_wrong, weights)) in (0, -1):
                self.lowest = worst


class Replay(BaseEstimator):
    """A stand-in for a fitted probe, which gives a scorer outputs that were kept."""

    def __init__(
        self, outputs: Array | None, kinds: Collection[str], labels: Array | None
    ) -> None:
        self.outputs = outputs
        self.labels = self.classes_ = labels
        self.kinds = kinds
        self.asked: list[OutputKind] = []
        for kind, method in METHODS.items():
            if kind in kinds:
                answer: Any = partial(self._answer, kind)
                answer.__name__ = method  # scikit-learn shapes the outputs by it
                setattr(self, method, answer)

    def _answer(self, kind: OutputKind, X: Any) -> Array | None:
        self.asked.append(kind)
        return self.outputs

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.estimator_type = "regressor" if self.labels is None else "classifier"
        return tags


def _with_another_label(labels: Array) -> Array:
    """Add a label for what a network predicts if it is none of the target's classes."""
    if labels.dtype.kind == "b":
        return labels
    return np.append(labels, "other" if isinstance(labels[0], str) else labels[-1] + 1)


def _name_of(scorer: Any) -> str:
    """Return a scorer's function and options, as ``f1_score, average=macro``."""
    name = getattr(scorer, "__name__", repr(scorer))
    if name.startswith("make_scorer("):
        name = name.removeprefix("make_scorer(").removesuffix(")")
    return re.sub(r", response_method=(\(.*?\)|'\w+')", "", name)
