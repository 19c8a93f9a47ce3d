"""What a metric has to say about itself, and how one is found by name."""

from collections.abc import Collection, Iterable, Sequence
from typing import ClassVar, Literal, TypeAlias

import numpy as np

from .._inputs._options import check_option
from .._inputs._targets import Target
from .._math._types import Array

# "predictions" are values or class codes, of shape (n,). "probabilities" have shape
# (n, n_classes). So have "scores", except that two classes share one column, in which
# a high value stands for the second.
OutputKind: TypeAlias = Literal["predictions", "scores", "probabilities"]

METRICS: dict[str, type["Metric"]] = {}


class Metric:
    """A way to score held-out rows of one target, in which higher is better.

    A subclass that sets `name` becomes an option of ``scoring=``.
    """

    name: ClassVar[str]
    title: ClassVar[str]  # what tables and plots call it
    for_classes: ClassVar[bool]
    lowest: ClassVar[float] = 0.0  # may be minus infinity
    highest: ClassVar[float] = 1.0
    pools_folds: ClassVar[bool] = False  # one score of all folds' rows, not their mean
    # Whether small folds pull the mean of their scores below the score on fresh rows.
    suffers_in_small_folds: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            METRICS[cls.name] = cls

    def __init__(self, target: Target) -> None:
        self.classes = target.classes
        self.n_classes = target.n_classes

    @property
    def needs(self) -> tuple[OutputKind, ...]:
        """The kinds of output that it can score, with the preferred kind first."""
        return ("predictions",)

    def measure(
        self, truth: Array, outputs: Array, weights: Array
    ) -> tuple[float, Array]:
        """Return the score, and each row's influence on it.

        A row's influence is its weight times the derivative of the score by that
        weight. Influences add up to 0, and their squares to the score's variance.
        """
        raise NotImplementedError

    def chance(self, truths: Sequence[Array], weights: Sequence[Array]) -> float:
        """Return the best mean score on these folds of a guess that sees no layer."""
        raise NotImplementedError

    def is_defined(self, truth: Array) -> bool:
        """Tell whether a fold with these true values has a score."""
        return True

    def shares(self, truth: Array) -> Array:
        """Return the share of a fold's score that rests on each of its rows."""
        return np.full(len(truth), 1 / len(truth))

    @property
    def cost_of_a_miss(self) -> float:
        """What a row that goes wrong takes from its own score; 0 if that is unbounded.

        Intervals allow for one such row, since a sample may happen to have none.
        """
        span = self.highest - self.lowest
        return span if np.isfinite(span) else 0.0

    def choose_output(self, offered: Collection[str], source: str) -> OutputKind:
        """Return the kind of output to ask `source` for."""
        for kind in self.needs:
            if kind in offered:
                return kind
        methods = " or ".join(METHODS[kind] for kind in self.needs)
        raise TypeError(
            f"scoring={self.name!r} needs {methods} with a column for each class, "
            f"which {source} lacks. Use one that has it, such as LogisticProbe."
        )


# The method of a scikit-learn estimator that gives each kind of output.
METHODS: dict[OutputKind, str] = {
    "predictions": "predict",
    "scores": "decision_function",
    "probabilities": "predict_proba",
}


def mean_of_rows(values: Array, weights: Array) -> tuple[float, Array]:
    """Return what `Metric.measure` does, for a score that is a mean over rows."""
    total = weights.sum()
    mean = float((weights * values).sum() / total)
    return mean, weights * (values - mean) / total


def find_metric(name: str) -> type[Metric]:
    """Return the class of the metric that a user names."""
    return METRICS[check_option(name, "scoring", METRICS)]


def metric_for(target: Target, name: str | None) -> Metric:
    """Return the named metric for a target; the default is accuracy or R²."""
    has_classes = target.classes is not None
    if name is None:
        name = "accuracy" if has_classes else "r2"
    metric = find_metric(name)
    if metric.for_classes != has_classes:
        needed = "classes" if metric.for_classes else "quantities"
        held = "classes" if has_classes else "a quantity"
        raise ValueError(
            f"scoring={name!r} is for {needed}, but target {target.name!r} is read as "
            f"{held}. Choose another metric for it, or say what it is with task=."
        )
    return metric(target)


def metric_titles() -> dict[str, str]:
    """Return what tables and plots call each metric."""
    return {name: metric.title for name, metric in METRICS.items()}


def mean_of_defined(scores: Iterable[float]) -> float:
    """Average scores, less those of controls that have only one class in a fold."""
    defined = [score for score in scores if not np.isnan(score)]
    return float(np.mean(defined)) if defined else np.nan
