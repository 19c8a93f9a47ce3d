"""Logistic probes."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from ..._core._columns import TargetColumns
from ..._core._memory import float64_bytes, memory_limit
from ..._core._statistics import LayerStatistics
from ..._core._types import Array, Split
from ..._inputs._targets import Target, require_classes
from ..._study.design._folds import inner_splits
from ..._study.design._plan import Plan
from ..._study.metrics._outputs import OutputKind
from .._linear_fitter import LinearFitter, Training, classes_of_columns
from .._linear_map import LinearFit
from .._linear_probe import DEFAULT_ALPHAS, AlphaSearch, LinearClassifier, check_penalty
from ._logistic_basis import SetsDiffer
from ._logistic_solver import fit_logistic, logistic_memory, probabilities_of

N_LOGISTIC_FOLDS = 3
MAX_JOINT_FOLDS = 50


class LogisticFitter(LinearFitter):
    """The fitter of the two logistic probes."""

    offers: Collection[OutputKind] = ("predictions", "scores", "probabilities")

    def solve_memory(self, n_rows: int, width: int, Y: TargetColumns) -> float:
        """Estimate the bytes that `solve` takes."""
        return logistic_memory(n_rows, width, _n_outputs(Y), N_LOGISTIC_FOLDS)

    def default_splits(self, n_rows: int, groups: Array | None) -> list[Split]:
        """Return folds that do not depend on the labels, so all targets share them."""
        return inner_splits(n_rows, groups, N_LOGISTIC_FOLDS)

    def solve_together(
        self,
        layer: LayerStatistics,
        Y: TargetColumns,
        classes: Sequence[Any],
        training: Training,
    ) -> list[LinearFit]:
        """Do what `solve` does, for targets that can share all the work."""
        (fits,) = fit_logistic(
            layer,
            Y,
            self.penalty,
            [training.rows],
            splits=self.inner_splits(Y, training),
            class_factors=partial(self._factors, classes),
        )
        return fits

    def solve_folds(
        self, plan: Plan, layer: LayerStatistics, trains: Sequence[Array]
    ) -> Iterator[list[LinearFit]]:
        """Yield each training set's fits; at one alpha, they step together."""
        Y = plan.columns
        n_outputs = len(trains) * _n_outputs(Y)
        n_rows, width = layer.X.shape
        needed = logistic_memory(n_rows, width, n_outputs, 0)
        needed += float64_bytes(len(trains) * n_rows, n_copies=2)  # the rows' weights
        is_small = len(trains) <= MAX_JOINT_FOLDS and needed < memory_limit()
        if self.is_search or not is_small:
            return super().solve_folds(plan, layer, trains)
        reads_probabilities = any(
            task.metric._choose_output(self.offers, "the probe") == "probabilities"
            for task in plan.tasks
        )
        layer.expect(trains, reserved=needed)
        try:
            all_fits = fit_logistic(
                layer,
                Y,
                self.penalty,
                trains,
                class_factors=partial(self._factors, classes_of_columns(plan)),
                is_rough=not reads_probabilities,
            )
        except SetsDiffer:
            return super().solve_folds(plan, layer, trains)
        return iter(all_fits)

    def _factors(self, classes: Sequence[Any], column: int, totals: Array) -> Array:
        return self.class_factors(classes[column], totals)


def _n_outputs(Y: TargetColumns) -> int:
    return int(np.maximum(Y.widths, 2).sum())


class BaseLogisticProbe(LinearClassifier):
    """A linear probe whose scores are logits."""

    def _fitter(self) -> LogisticFitter:
        return LogisticFitter(self, check_penalty(self, allow_zero=False))

    def _encode(self, y: ArrayLike) -> list[Target]:
        targets = super()._encode(y)
        require_classes(np.asarray(targets[0].classes))
        return targets

    def predict_proba(self, X: ArrayLike) -> Array:
        """Return the probability of each class.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The representation.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The probabilities, in the order of `classes_`.
        """
        return probabilities_of(self._outputs(X))


class LogisticProbe(BaseLogisticProbe):
    """A linear probe that gives probabilities, with a penalty per sample.

    It minimises ``mean log-loss + alpha·‖W‖²/2`` on standardised columns. That is
    ``StandardScaler`` and ``LogisticRegression(C=1 / (alpha * n_samples))``, run to
    convergence.

    Parameters
    ----------
    alpha : float, default=1e-2
        The penalty, which must be positive.
    standardize : bool or "robust", default=True
        Whether to penalise the weights of columns scaled to unit variance. "robust"
        does so without blowing up units that are rarely active.
    class_weight : dict or "balanced", default=None
        A factor on the weight of each class's rows in the mean log-loss. "balanced"
        gives every class the same total. The standardisation ignores these factors.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels.
    coef_ : ndarray of shape (n_classes, n_features), or (1, n_features) for two
        The weights, in the units of X. A constant column gets 0.
    intercept_ : ndarray of shape (n_classes,), or (1,) for two
        The offsets.
    n_features_in_ : int
        The number of columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if X had any.

    See Also
    --------
    LogisticProbeCV : The same, with alpha chosen by cross-validation.
    RidgeProbeClassifier : A faster probe, which gives no probabilities.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from skrep import LogisticProbe
    >>> X, y = load_digits(return_X_y=True)
    >>> probe = LogisticProbe().fit(X[::2], y[::2])
    >>> round(probe.score(X[1::2], y[1::2]), 2), probe.predict_proba(X[:3]).shape
    (0.95, (3, 10))
    """

    def __init__(
        self,
        alpha: float = 1e-2,
        *,
        standardize: bool | str = True,
        class_weight: Mapping[Any, float] | str | None = None,
    ) -> None:
        self.alpha = alpha
        self.standardize = standardize
        self.class_weight = class_weight

    def fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Fit the probe.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The representation.
        y : array-like of shape (n_samples,)
            The labels.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row. Only their ratios matter.

        Returns
        -------
        self
            The fitted probe.
        """
        self._fitter().fit_probes([self], X, [y], sample_weight, None)
        return self


class LogisticProbeCV(AlphaSearch, BaseLogisticProbe):
    """`LogisticProbe` with the alpha that has the least held-out log-loss.

    The search runs from the largest alpha down, and stops once the loss is 1.1 times
    its least. It warns when the choice is at the edge of the grid and the loss is still
    falling there.

    Parameters
    ----------
    alphas : array-like of shape (n_alphas,), default=1e-4 to 1e4 in half decades
        The penalties per sample to choose from, which must be positive.
    standardize : bool or "robust", default=True
        As in `LogisticProbe`. The folds share the standardisation of all rows.
    class_weight : dict or "balanced", default=None
        A factor on the weight of each class's rows, in the held-out loss too.
    cv : int, splitter or iterable of splits, default=None
        None is three shuffled folds, or with `groups` three that keep each group whole.
        An int means that many stratified folds.

    Attributes
    ----------
    alpha_ : float
        The penalty chosen.
    classes_ : ndarray of shape (n_classes,)
        The labels.
    coef_ : ndarray of shape (n_classes, n_features), or (1, n_features) for two
        The weights, in the units of X.
    intercept_ : ndarray of shape (n_classes,), or (1,) for two
        The offsets.
    n_features_in_ : int
        The number of columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if X had any.

    See Also
    --------
    LogisticProbe : The same, with a fixed alpha.

    Examples
    --------
    Noise gets a heavy penalty, so its probabilities stay near the classes' shares:

    >>> import numpy as np
    >>> from skrep import LogisticProbeCV
    >>> X = np.random.default_rng(0).normal(size=(400, 50))
    >>> probe = LogisticProbeCV().fit(X, np.arange(400) % 2)
    >>> probe.predict_proba(X[:1]).round(1)
    array([[0.5, 0.5]])
    """

    def __init__(
        self,
        alphas: ArrayLike = DEFAULT_ALPHAS,
        *,
        standardize: bool | str = True,
        class_weight: Mapping[Any, float] | str | None = None,
        cv: Any = None,
    ) -> None:
        self.alphas = alphas
        self.standardize = standardize
        self.class_weight = class_weight
        self.cv = cv

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Choose the penalty and fit on all rows.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The representation.
        y : array-like of shape (n_samples,)
            The labels.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row. Only their ratios matter.
        groups : array-like of shape (n_samples,), default=None
            Rows that belong together, and stay together while alpha is chosen.

        Returns
        -------
        self
            The fitted probe.
        """
        self._fitter().fit_probes([self], X, [y], sample_weight, groups)
        return self
