"""Metrics for classes. True values and predictions are class codes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy.special import xlogy

from ..._core._linalg import reciprocal
from ..._core._types import Array
from ..._inputs._options import check_real
from ...exceptions import Caution
from ._metric import ExactMetric, Metric, mean_of_rows
from ._outputs import OutputKind
from ._threshold import ROUNDING


class ClassMetric(ExactMetric):
    """A metric for classes."""

    def class_totals(self, codes: Array, weights: Array) -> Array:
        """Return the total weight of each class."""
        return np.bincount(codes, weights, self.n_classes)

    def class_shares(self, truths: Sequence[Array], weights: Sequence[Array]) -> Array:
        """Return each class's share of a fold, averaged over the folds."""
        shares = np.zeros(self.n_classes)
        for truth, weight in zip(truths, weights, strict=True):
            shares += self.class_totals(truth, weight) / weight.sum()
        return shares / len(truths)


class Accuracy(ClassMetric):
    """The share of rows that are predicted rightly."""

    name = "accuracy"
    title = "accuracy"

    def measure(
        self, truth: Array, outputs: Array, weights: Array
    ) -> tuple[float, Array]:
        return mean_of_rows(outputs == truth, weights)

    def chance(self, truths: Sequence[Array], weights: Sequence[Array]) -> float:
        # The largest class may have another share of the rows than of the mean fold.
        by_fold = self.class_shares(truths, weights)
        by_row = self.class_shares([np.concatenate(truths)], [np.concatenate(weights)])
        return float(max(by_fold.max(), by_row.max()))


class NegLogLoss(ClassMetric):
    """The mean logarithm of the probability that is given to the true class."""

    name = "neg_log_loss"
    title = "negative log-loss"
    lowest = -np.inf
    highest = 0.0
    needs = ("probabilities",)

    @property
    def cost_of_a_miss(self) -> float:
        return float(np.log(10))  # the true class is given one chance in ten

    def measure(
        self, truth: Array, outputs: Array, weights: Array
    ) -> tuple[float, Array]:
        # scikit-learn clips in the same way, so that one row cannot cost infinity.
        tiny = np.finfo(outputs.dtype).eps
        given = outputs[np.arange(len(truth)), truth].astype(float)
        return mean_of_rows(np.log(np.clip(given, tiny, 1 - tiny)), weights)

    def chance(self, truths: Sequence[Array], weights: Sequence[Array]) -> float:
        shares = self.class_shares(truths, weights)
        return float(xlogy(shares, shares).sum())


class MacroAverage(ClassMetric):
    """A mean over classes of how well each is predicted."""

    def chance(self, truths: Sequence[Array], weights: Sequence[Array]) -> float:
        # Always naming one class earns 1 / K in each fold of K classes that has it.
        earned = np.zeros(self.n_classes)
        for truth, weight in zip(truths, weights, strict=True):
            is_present = self.class_totals(truth, weight) > 0
            earned[is_present] += 1 / is_present.sum()
        return float(earned.max() / len(truths))

    def _shares(self, truth: Array) -> Array:
        counts = np.bincount(truth)
        return 1 / (np.count_nonzero(counts) * counts[truth])


class BalancedAccuracy(MacroAverage):
    """The mean recall of the classes that occur."""

    name = "balanced_accuracy"
    title = "balanced accuracy"

    def measure(
        self, truth: Array, outputs: Array, weights: Array
    ) -> tuple[float, Array]:
        hits = outputs == truth
        totals = self.class_totals(truth, weights)
        inverse = reciprocal(totals)
        recall = self.class_totals(truth, weights * hits) * inverse
        n_present = np.count_nonzero(totals)
        influence = weights * (hits - recall[truth]) * inverse[truth]
        return float(recall.sum() / n_present), influence / n_present


class MacroF1(MacroAverage):
    """The mean F1 of the classes that occur or are predicted."""

    name = "f1_macro"
    title = "macro F1"

    def measure(
        self, truth: Array, outputs: Array, weights: Array
    ) -> tuple[float, Array]:
        hits = outputs == truth
        size = self.n_classes + 1  # a network may predict a class that no row has
        totals = np.bincount(truth, weights, size) + np.bincount(outputs, weights, size)
        inverse = reciprocal(totals)
        f1 = 2 * np.bincount(truth, weights * hits, size) * inverse
        n_present = np.count_nonzero(totals)
        as_true_class = (hits - f1[truth]) * inverse[truth]
        as_predicted_class = (hits - f1[outputs]) * inverse[outputs]
        influence = weights * (as_true_class + as_predicted_class)
        return float(f1.sum() / n_present), influence / n_present


class Matthews(Metric):
    """The correlation of the predicted classes with the true ones.

    It is scikit-learn's scorer of that name, whose checks take 20 times as long.
    """

    name = "matthews_corrcoef"
    highest = 1.0

    def score(self, truth: Array, outputs: Array, weights: Array) -> float:
        size = self.n_classes + 1  # a network may predict a class that no row has
        true = np.bincount(truth, weights, size)
        predicted = np.bincount(outputs, weights, size)
        total = true.sum()
        covariance = weights[outputs == truth].sum() * total - true @ predicted
        variances = (total**2 - true @ true) * (total**2 - predicted @ predicted)
        return float(covariance / np.sqrt(variances)) if variances > 0 else 0.0

    def _study_values(self, truth: Array) -> None:
        if self.n_classes == 2:
            self.lowest = -1.0

    def _is_defined(self, truth: Array) -> bool:
        return bool(np.ptp(truth))


class RankingMetric(ClassMetric):
    """How well a class's rows are ranked above the rest, averaged over classes."""

    needs: tuple[OutputKind, ...] = ("scores", "probabilities")
    compares_rows = True

    def _study_values(self, truth: Array) -> None:
        # Of two classes, the label 1 is positive, as in scikit-learn. Without such a
        # label the rarer class is.
        labels = self.classes.tolist()
        counts = np.bincount(truth, minlength=2)
        rarer = 0 if counts[0] < counts[1] else 1
        self.positive = labels.index(1) if 1 in labels else rarer

    def measure_ranks(
        self, is_positive: Array, ranks: Array, weights: Array
    ) -> tuple[float, Array]:
        """Measure one class against the rest. Ranks rise from 0, and ties share one."""
        raise NotImplementedError

    def ranked_classes(self, truth: Array, weights: Array) -> Array:
        """Return the classes that the mean is over."""
        if self.n_classes > 2:
            return np.flatnonzero(self.class_totals(truth, weights))
        return np.array([self.positive])

    def measure(
        self, truth: Array, outputs: Array, weights: Array
    ) -> tuple[float, Array]:
        if np.count_nonzero(self.class_totals(truth, weights)) < 2:
            return np.nan, np.zeros(len(truth))
        classes = self.ranked_classes(truth, weights)
        total_score = 0.0
        total_influence = np.zeros(len(truth))
        for code in classes:
            ranks = np.unique(scores_of(code, outputs), return_inverse=True)[1]
            score, influence = self.measure_ranks(truth == code, ranks, weights)
            total_score += score
            total_influence += influence
        return total_score / len(classes), total_influence / len(classes)

    def _is_defined(self, truth: Array) -> bool:
        return bool(np.ptp(truth))

    def _shares(self, truth: Array) -> Array:
        counts = np.bincount(truth)
        if self.n_classes > 2:
            return 1 / (np.count_nonzero(counts) * counts[truth])
        # The score is a mean over pairs, and is as uncertain as the rarer class is few.
        shares = 1 / counts[truth] ** 2.0
        return shares / shares.sum()


class RocAuc(RankingMetric):
    """The probability that a row of a class is ranked above a row of the rest."""

    name = "roc_auc"
    title = "ROC AUC"

    def _study_values(self, truth: Array) -> None:
        super()._study_values(truth)
        if self.n_classes > 2:  # as scikit-learn's "roc_auc_ovr"
            self.needs = ("probabilities", "scores")

    def measure_ranks(
        self, is_positive: Array, ranks: Array, weights: Array
    ) -> tuple[float, Array]:
        positives = np.bincount(ranks, weights * is_positive)
        negatives = np.bincount(ranks, weights * ~is_positive)
        # A tie counts as half a win.
        negatives_below = (negatives.cumsum() - negatives / 2) / negatives.sum()
        positives_above = 1 - (positives.cumsum() - positives / 2) / positives.sum()
        auc = float((positives * negatives_below).sum() / positives.sum())
        if_positive = (negatives_below - auc) / positives.sum()
        if_negative = (positives_above - auc) / negatives.sum()
        slopes = np.where(is_positive, if_positive[ranks], if_negative[ranks])
        return auc, weights * slopes

    def chance(self, truths: Sequence[Array], weights: Sequence[Array]) -> float:
        return 0.5


class AveragePrecision(RankingMetric):
    """The mean, over a class's rows, of the precision down to each."""

    name = "average_precision"
    title = "average precision"

    def measure_ranks(
        self, is_positive: Array, ranks: Array, weights: Array
    ) -> tuple[float, Array]:
        positives = np.bincount(ranks, weights * is_positive)
        inverse_retrieved = reciprocal(_sum_from_top(np.bincount(ranks, weights)))
        precision = _sum_from_top(positives) * inverse_retrieved
        average = float((positives * precision).sum() / positives.sum())
        # A row changes the precision at every positive that is ranked at or below it.
        reach = positives * inverse_retrieved
        if_negative = -(reach * precision).cumsum()
        if_positive = if_negative + reach.cumsum() + precision - average
        slopes = np.where(is_positive, if_positive[ranks], if_negative[ranks])
        return average, weights * slopes / positives.sum()

    def chance(self, truths: Sequence[Array], weights: Sequence[Array]) -> float:
        """Return the mean over all orders, which is above the class's share."""
        levels = []
        for truth, weight in zip(truths, weights, strict=True):
            n_rows = np.count_nonzero(weight)
            shares = self.class_shares([truth], [weight])
            share = shares[self.ranked_classes(truth, weight)].mean()
            harmonic = (1 / np.arange(1, n_rows + 1)).sum()
            levels.append(share + (1 - share) * (harmonic - 1) / max(n_rows - 1, 1))
        return float(np.mean(levels))


class RecallAtFPR(Metric):
    """The metric of `recall_at_fpr`."""

    needs = ("scores", "probabilities")
    lowest = 0.0
    highest = 1.0

    def __init__(self, fpr: float, pos_label: Any) -> None:
        self.name = f"recall at {100 * fpr:g}% FPR"
        self.fpr = fpr
        self.pos_label = pos_label

    def _study_values(self, truth: Array) -> None:
        labels = self.classes.tolist()
        if len(labels) != 2 or self.pos_label not in labels:
            raise ValueError(
                "recall_at_fpr needs two classes, of which one is "
                f"pos_label={self.pos_label!r}; got {labels[:5]}. Pass the class to be "
                "found as pos_label=."
            )
        self.positive = labels.index(self.pos_label)

    def score(self, truth: Array, outputs: Array, weights: Array) -> float:
        if not np.ptp(truth):
            return np.nan
        ranks = np.unique(scores_of(self.positive, outputs), return_inverse=True)[1]
        is_positive = truth == self.positive
        found = _sum_from_top(np.bincount(ranks, weights * is_positive))
        false = _sum_from_top(np.bincount(ranks, weights * ~is_positive))
        is_allowed = false <= self._allowed(false[0])
        return float(found[is_allowed].max(initial=0) / found[0])

    def chance(self, truths: Sequence[Array], weights: Sequence[Array]) -> float:
        """Return how often a random row passes the first negative that must not."""
        n_negatives = self._count_negatives(truths)
        n_allowed = np.floor(self._allowed(n_negatives))
        return float(np.mean((n_allowed + 1) / (n_negatives + 1)))

    def _allowed(self, negatives: Any) -> Any:
        return negatives * self.fpr * ROUNDING

    def _count_negatives(self, truths: Sequence[Array]) -> Array:
        return np.array([np.count_nonzero(truth != self.positive) for truth in truths])

    def _shares(self, truth: Array) -> Array:
        # The positive rows carry the score. The others only set the threshold.
        shares = (truth == self.positive) + 1e-9
        return shares / shares.sum()

    def _cautions(self, target: str, truths: Sequence[Array]) -> Iterator[Caution]:
        fewest = self._count_negatives(truths).min()
        if self._allowed(fewest) < 1:
            yield Caution(
                "few_negatives",
                f"Target {target!r} has a held-out fold with only {fewest} negative "
                f"rows, which cannot show a false positive rate of {self.fpr:g}. The "
                f"recall is for a rate of about {1 / (fewest + 1):.2g}. Use more rows, "
                "fewer folds or a higher rate.",
            )


def recall_at_fpr(fpr: float, *, pos_label: Any = 1) -> Metric:
    """Return the metric of a monitor: its recall at a given rate of false positives.

    In each held-out fold, the threshold is the lowest that flags at most `fpr` of the
    negative rows. The chance level is a little above `fpr`.

    Parameters
    ----------
    fpr : float
        The share of negative rows that may be flagged, between 0 and 1.
    pos_label : label, default=1
        The class to be found, of the target's two. True counts as 1.

    Returns
    -------
    Metric
        For ``scoring=``, in skrep and in scikit-learn.

    See Also
    --------
    probe_layers : Gives it with its chance level, interval and twins.

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import probe_layers, recall_at_fpr
    >>> y = np.arange(5000) % 10 == 0
    >>> layer = np.random.default_rng(0).normal(size=5000) + 3 * y
    >>> report = probe_layers(layer, y, scoring=recall_at_fpr(0.01), random_state=0)
    >>> report.table["score"].round(1), report.chance.round(2)
    (array([0.8]), array([0.01]))
    """
    return RecallAtFPR(check_real(fpr, "fpr", below=1), pos_label)


def scores_of(code: int, outputs: Array) -> Array:
    """Return values that rise with the evidence for one class."""
    if outputs.shape[1] > 1:
        return outputs[:, code]
    return outputs[:, 0] if code == 1 else -outputs[:, 0]


def _sum_from_top(values: Array) -> Array:
    return values[::-1].cumsum()[::-1]
