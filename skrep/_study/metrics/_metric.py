"""What a metric is, and what skrep works out for one that only gives a score."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from copy import copy
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.utils.metadata_routing import MetadataRequest

from ..._core._types import Array
from ..._inputs._labels import check_weights
from ..._inputs._targets import Target, check_targets, union_of_classes
from ...exceptions import Caution
from ._outputs import METHODS, OutputKind, offered_outputs, outputs_of

# The delete-a-group jackknife (Kott, 2001) leaves out each of at most this many parts
# of the rows in turn. Each part costs one more score of every fold.
N_PARTS = 20

# The chance level of a quantity tries this many constants. That of classes also tries
# this many rounds of random guesses.
N_GUESSES = 21


class Metric:
    """A way to score held-out rows of one target, in which higher is better.

    Subclass it, write `score`, and pass an instance as ``scoring=``. skrep then finds
    its chance level, and its interval from a jackknife. An instance is also a
    scikit-learn scorer. For a function of labels and predictions, scikit-learn's
    ``make_scorer`` does as well.

    Attributes
    ----------
    name : str
        What tables call it.
    for_classes : bool
        Whether it scores classes, and not a quantity.
    needs : tuple of {"predictions", "scores", "probabilities"}
        The kinds of output that it can score, with the preferred kind first.
    lowest : float
        The worst possible score; by default minus infinity.
    highest : float
        The best possible score; by default infinity. No bound passes these two.
    classes : ndarray of shape (n_classes,) or None
        The target's labels. skrep sets them on the copy that it uses.

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import Metric, probe_layers
    >>> class NegMeanError(Metric):
    ...     name, for_classes, highest = "neg_mean_error", False, 0.0
    ...     def score(self, truth, outputs, weights):
    ...         return -np.average(np.abs(truth - outputs), weights=weights)
    >>> y, noise = np.random.default_rng(0).normal(size=(2, 500))
    >>> report = probe_layers(y + noise, y, scoring=NegMeanError(), random_state=0)
    >>> report.table["score"].round(1), report.chance.round(1)
    (array([-0.5]), array([-0.8]))
    """

    name = "score"
    for_classes = True
    needs: tuple[OutputKind, ...] = ("predictions",)
    lowest = -np.inf
    highest = np.inf
    classes: Any = None

    n_classes = 0
    is_of_known_kind = True  # False if trials could not settle `for_classes`
    # The size of its scores: how far a perfect one lies above chance.
    unit = 1.0
    has_exact_influences = False
    compares_rows = True  # with others of their fold, and is no mean over rows
    pools_folds = False  # one score of all folds' rows, and not their mean
    # Whether small folds pull the mean of their scores below the score on fresh rows.
    suffers_in_small_folds = False
    _weight_request: bool | str | None = None

    def score(self, truth: Array, outputs: Array, weights: Array) -> float:
        """Return the score of some rows.

        Parameters
        ----------
        truth : ndarray of shape (n_samples,)
            The quantity, or each row's index into `classes`. A quantity of several
            columns has the shape (n_samples, n_columns).
        outputs : ndarray of shape (n_samples,) or (n_samples, n_columns)
            Predictions are like `truth`. Probabilities have a column for each class. So
            have scores, except that two classes share one, which is high for the
            second.
        weights : ndarray of shape (n_samples,)
            The weight of each row.

        Returns
        -------
        float
            The score, or NaN if these rows have none.
        """
        raise NotImplementedError(f"{type(self).__name__} must define score.")

    def chance(self, truths: Sequence[Array], weights: Sequence[Array]) -> float:
        """Return the best mean score on some folds of a guess that sees no layer.

        That is the best constant guess, unless random guesses clearly do better, as
        they do for a mean of F1 over classes. Override it if a formula is known.

        Parameters
        ----------
        truths, weights : list of ndarray of shape (n_samples_of_fold,)
            Each fold's arguments of `score`.

        Returns
        -------
        float
            The chance level.
        """

        def mean_score(guess: Callable[[Array], Array]) -> float:
            folds = zip(truths, weights, strict=True)
            return float(
                np.mean(
                    [
                        self._try(fold_truth, guess(fold_truth), w)
                        for fold_truth, w in folds
                    ]
                )
            )

        constants = self._constant_guesses(np.concatenate(truths))
        scores = [mean_score(partial(_repeat, constant)) for constant in constants]
        best = float(np.fmax.reduce(scores))
        if not self.n_classes:
            return best
        rng = np.random.default_rng(0)
        for guess in self._random_guesses(rng):
            scores = [mean_score(guess) for _ in range(N_GUESSES)]
            if np.mean(scores) - 3 * np.std(scores) / np.sqrt(N_GUESSES) > best:
                best = float(np.mean(scores))
        return best

    def __call__(
        self, estimator: Any, X: Any, y: Any, sample_weight: Any = None
    ) -> float:
        """Return the score of a fitted estimator, as a scikit-learn scorer does."""
        kind = "classification" if self.for_classes else "regression"
        (target,) = check_targets(y, task=kind, must_vary=False)
        if target.classes is not None:
            classes = union_of_classes(estimator.classes_, target.classes)
            target = Target(target.name, target.codes_in(classes), classes)
        metric = self._for_target(target)
        output = metric._choose_output(offered_outputs(estimator), "the estimator")
        outputs = outputs_of(estimator, X, output, target.classes)
        weights = check_weights(sample_weight, len(outputs))
        weights = np.ones(len(outputs)) if weights is None else weights
        return metric.score(target.values, outputs, weights)

    def set_score_request(self, *, sample_weight: bool | str | None) -> Self:
        """Say whether metadata routing is to pass weights, as for any scorer.

        Parameters
        ----------
        sample_weight : bool, str or None
            True to get them, False not to, or the name under which they are passed.
            With None, as at first, weights that reach this scorer are an error.

        Returns
        -------
        self
            This metric.
        """
        self._weight_request = sample_weight
        return self

    def get_metadata_routing(self) -> MetadataRequest:
        """Return the metadata that this scorer asks for."""
        request = MetadataRequest(owner=repr(self))
        request.score.add_request(param="sample_weight", alias=self._weight_request)
        return request

    def __repr__(self) -> str:
        return self.name

    @property
    def title(self) -> str:
        """What plots and sentences call it."""
        return self.name

    @property
    def cost_of_a_miss(self) -> float:
        """What a row that goes wrong takes from its own score; 0 if that is unbounded.

        Intervals allow for one such row, since a sample may happen to have none.
        """
        span = self.highest - self.lowest
        if np.isfinite(span):
            return span
        return 2 * self.unit if self.n_classes else 0.0

    def _for_target(self, target: Target) -> Self:
        """Return a copy that knows a target's classes, and the size of its scores."""
        metric = copy(self)
        metric.classes = target.classes
        metric.n_classes = target.n_classes
        metric._study_values(target.values[target.known_rows])
        return metric

    def _study_values(self, truth: Array) -> None:
        """Learn what the metric needs to know of a target's values."""
        weights = np.ones(len(truth))
        perfect = self._try(truth, self._as_outputs(truth), weights)
        guesses = (_repeat(guess, truth) for guess in self._constant_guesses(truth))
        guessed = np.fmax.reduce(
            [self._try(truth, guessed_outputs, weights) for guessed_outputs in guesses]
        )
        if perfect < guessed:
            raise ValueError(
                f"scoring={self.name!r} is higher for a constant guess than for "
                "perfect predictions. Higher must be better: negate it, or pass "
                "greater_is_better=False to make_scorer."
            )
        if perfect > guessed:
            self.unit = float(perfect - guessed)

    def _try(self, truth: Array, outputs: Array, weights: Array) -> float:
        """Return the score of guesses or of a few rows, or NaN if they have none."""
        try:
            with np.errstate(all="ignore"):
                return float(self.score(truth, outputs, weights))
        except (ValueError, ZeroDivisionError):
            return np.nan

    def _score_if_defined(self, truth: Array, outputs: Array, classes: int) -> float:
        """Return a score, or NaN if the rows lack variety. Other errors are the user's.

        Rows lack variety if they have fewer than `classes` classes, or one value.
        """
        weights = np.ones(len(truth))
        n_values = len(np.unique(truth, axis=0 if truth.ndim > 1 else None))
        if n_values < max(classes, 2):
            return self._try(truth, outputs, weights)
        with np.errstate(all="ignore"):
            return float(self.score(truth, outputs, weights))

    def _as_outputs(self, values: Array) -> Array:
        """Return the outputs of a model that is sure of these predictions."""
        if self.needs[0] == "predictions":
            return values
        is_predicted = values[:, None] == np.arange(self.n_classes)
        return self._from_shares(is_predicted.astype(float))

    def _from_shares(self, shares: Array) -> Array:
        """Return the outputs that stand for a probability for each class."""
        is_one_score = self.needs[0] == "scores" and self.n_classes == 2
        return np.diff(shares) if is_one_score else shares

    def _constant_guesses(self, truth: Array) -> Sequence[Any] | Array:
        if not self.n_classes:
            levels = np.linspace(0, 1, N_GUESSES)
            return [truth.mean(axis=0), *np.quantile(truth, levels, axis=0)]
        counts = np.bincount(truth, minlength=self.n_classes)
        if self.needs[0] == "predictions":
            return np.argsort(-counts, kind="stable")[:N_GUESSES]
        return [self._from_shares(counts / len(truth))]

    def _random_guesses(
        self, rng: np.random.Generator
    ) -> list[Callable[[Array], Array]]:
        """Return functions that guess a fold's classes without knowing its rows."""

        def in_proportion(truth: Array) -> Array:
            return rng.permutation(truth)

        def evenly(truth: Array) -> Array:
            return rng.integers(self.n_classes, size=len(truth))

        def in_any_order(truth: Array) -> Array:
            return self._from_shares(rng.dirichlet(np.ones(self.n_classes), len(truth)))

        if self.needs[0] == "predictions":
            return [in_proportion, evenly]
        return [in_any_order]

    def _influences(
        self, truth: Array, outputs: Array, units: Array
    ) -> tuple[float, Array]:
        """Return a fold's score, and each row's influence on it.

        The influences of a unit's rows add up to how far that unit moves the score.
        """
        weights = np.ones(len(truth))
        score = float(self.score(truth, outputs, weights))
        influence = np.zeros(len(truth))
        n_classes = len(np.unique(truth)) if self.n_classes else 0
        for unit in np.unique(units):
            is_kept = units != unit
            if is_kept.any():
                without = self._score_if_defined(
                    truth[is_kept], outputs[is_kept], n_classes
                )
                moved = np.nan_to_num(score - without) * is_kept.mean()
                influence[~is_kept] = moved / np.count_nonzero(~is_kept)
        # Any smaller set of rows may score lower, as when it allows fewer false alarms.
        # That is no unit's doing.
        return score, influence - influence.mean()

    def _is_defined(self, truth: Array) -> bool:
        """Tell whether a fold with these true values has a score."""
        perfect = self._score_if_defined(truth, self._as_outputs(truth), self.n_classes)
        return bool(np.isfinite(perfect))

    def _shares(self, truth: Array) -> Array:
        """Return the share of a fold's score that rests on each of its rows."""
        if self.n_classes == 2 and self.compares_rows:  # the rarer class may carry it
            counts = np.bincount(truth)
            return 1 / (np.count_nonzero(counts) * counts[truth])
        return np.full(len(truth), 1 / len(truth))

    def _cautions(self, target: str, truths: Sequence[Array]) -> Iterator[Caution]:
        """Yield what limits this metric on folds with these true values."""
        yield from ()

    def _choose_output(self, offered: Collection[str], source: str) -> OutputKind:
        """Return the kind of output to ask `source` for."""
        for kind in self.needs:
            if kind in offered:
                return kind
        methods = " or ".join(METHODS[kind] for kind in self.needs)
        raise TypeError(
            f"scoring={self.name!r} needs {methods} with a column for each class, "
            f"which {source} lacks. Use one that has it, such as LogisticProbe."
        )


class ExactMetric(Metric):
    """A metric that is free of units, and whose influences have a formula."""

    lowest = 0.0
    highest = 1.0
    has_exact_influences = True
    compares_rows = False

    def measure(
        self, truth: Array, outputs: Array, weights: Array
    ) -> tuple[float, Array]:
        """Return the score, and each row's influence on it.

        A row's influence is its weight times the derivative of the score by that
        weight. Influences add up to 0, and their squares to the score's variance.
        """
        raise NotImplementedError

    def score(self, truth: Array, outputs: Array, weights: Array) -> float:
        return self.measure(truth, outputs, weights)[0]

    def _influences(
        self, truth: Array, outputs: Array, units: Array
    ) -> tuple[float, Array]:
        return self.measure(truth, outputs, np.ones(len(truth)))

    def _study_values(self, truth: Array) -> None:
        pass

    def _is_defined(self, truth: Array) -> bool:
        return True


def _repeat(guess: Any, truth: Array) -> Array:
    """Return the same output for each row."""
    return np.broadcast_to(guess, (len(truth), *np.shape(guess)))


def mean_of_rows(values: Array, weights: Array) -> tuple[float, Array]:
    """Return what `ExactMetric.measure` does, for a score that is a mean over rows."""
    total = weights.sum()
    mean = float((weights * values).sum() / total)
    return mean, weights * (values - mean) / total


def mean_of_defined(scores: Iterable[float]) -> float:
    """Average scores, less those of controls that have only one class in a fold."""
    defined = [score for score in scores if not np.isnan(score)]
    return float(np.mean(defined)) if defined else np.nan
