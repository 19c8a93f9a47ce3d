"""A probe that is scored against control tasks."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, MetaEstimatorMixin, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags, get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

from .._compat import Versioned
from .._core._types import Array, Seed
from .._inputs._arrays import (
    check_row_order,
    holds_sequences,
    unchanged_on_error,
    unwrap,
)
from .._inputs._doubts import look_like_classes
from .._inputs._labels import (
    as_array,
    check_groups,
    check_labels,
    check_quantities,
    check_weights,
    group_leaders,
    require_y,
)
from .._inputs._options import check_int, check_option, check_rng, draw_seed
from .._inputs._targets import check_classes, union_of_classes
from .._results._report import SingleNumbers
from .._study.design._controls import (
    few_types_seen,
    shuffled_targets,
    target_distribution,
    type_key,
    type_targets,
)
from .._study.inference._evidence import selectivity
from .._study.metrics._scoring import find_metric
from ..exceptions import Caution, warn_of
from ._fitted_scores import (
    columns_of_y,
    features_for,
    mean_chance,
    mean_score,
    metric_of_probe,
)
from ._fitter import check_probe
from ._linear_probe import fitter_for
from .logistic._logistic import LogisticProbe
from .ridge._ridge import USE_A_CLASSIFIER, RidgeProbe, RidgeProbeClassifier
from .sequences._sequence_probe import takes_sequences

CODES_AS_QUANTITY = Caution(
    "codes_as_quantity",
    "y looks like the codes of classes, but the default probe is a regressor, so the "
    "scores are the R² of those codes. For classes, pass "
    "probe=RidgeProbeClassifier(). For a quantity, pass scoring='r2'.",
)


def _probe_has(method: str) -> Callable[["ControlTaskProbe"], bool]:
    return lambda self: hasattr(getattr(self, "probe_", self._template()), method)


@dataclass(frozen=True, repr=False)
class ControlTaskResult(SingleNumbers):
    """The scores from `ControlTaskProbe.evaluate`, in the metric of its `scoring`.

    Attributes
    ----------
    control : str
        The control that was used, "shuffle" or "type".
    task_score : float
        The score on the real targets.
    control_score : float
        The mean score on the control targets.
    chance : float
        The best score on the real targets of a guess that does not see the layer.
    selectivity : float
        ``task_score - max(control_score, chance)``.
    ceiling : float
        About what perfect memory would score on the control: a perfect score on the
        rows whose type was seen in training, and the control's chance on the rest.
    control_train_score : float
        The mean control score on the training rows: how much the probe memorises.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from skrep import ControlTaskProbe
    >>> X, y = load_diabetes(return_X_y=True)
    >>> probe = ControlTaskProbe(random_state=0).fit(X[:300], y[:300])
    >>> result = probe.evaluate(X[300:], y[300:])
    >>> result.control, result.chance, round(result.selectivity, 1)
    ('shuffle', 0.0, 0.5)
    """

    control: str
    task_score: float
    control_score: float
    chance: float
    selectivity: float
    ceiling: float
    control_train_score: float

    cautions = ()


class ControlTaskProbe(MetaEstimatorMixin, Versioned, BaseEstimator):
    """A probe whose score is its selectivity, ``task - max(control, chance)``.

    Clones of the probe learn control targets that mean nothing, and what they score is
    taken off. The floor at chance stops a search from favouring a probe so overfit
    that its control score is far below zero.

    Parameters
    ----------
    probe : regressor or classifier, default=None
        The probe. Its unset ``random_state`` is seeded. None is `RidgeProbe`, or if
        `scoring` calls for it `RidgeProbeClassifier` or `LogisticProbe`, each with
        ``standardize="robust"``.
    control : {"shuffle", "type"}, default="shuffle"
        "shuffle" permutes the targets, and shows only that the evaluation is sound.
        "type" gives each type, such as a word form, one random target in training and
        held-out rows alike (Hewitt and Liang, 2019), and so measures memorisation.
    n_controls : int, default=5
        The number of control tasks to average.
    scoring : str, scorer or Metric, default=None
        The metric, as `probe_layers` takes it. None is accuracy for a
        classifier and R² for a regressor.
    random_state : int, Generator or RandomState, default=None
        The source of the control targets and of the probe's seed.

    Attributes
    ----------
    probe_ : estimator
        The probe fitted to the real targets.
    controls_ : list of estimator
        The probes fitted to the control targets.
    control_train_score_ : float
        Their mean score on the training rows.
    classes_ : ndarray of shape (n_classes,)
        The labels, if the probe is a classifier.
    n_features_in_ : int
        The number of columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if X had any.

    See Also
    --------
    selectivity_scorer : Reports the task, the control and their difference.
    probe_layers : Controls and baselines for every layer at once.

    References
    ----------
    Hewitt and Liang (2019). Designing and Interpreting Probes with Control Tasks.
    EMNLP-IJCNLP.

    Examples
    --------
    A layer that only tells words apart predicts their tags, with no selectivity:

    >>> import numpy as np
    >>> from skrep import ControlTaskProbe, RidgeProbeClassifier
    >>> words = np.random.default_rng(0).integers(30, size=600)
    >>> X, tags = np.eye(30)[words], words % 3
    >>> probe = ControlTaskProbe(RidgeProbeClassifier(), control="type", random_state=0)
    >>> probe = probe.fit(X[:400], tags[:400], types=words[:400])
    >>> result = probe.evaluate(X[400:], tags[400:], types=words[400:])
    >>> result.task_score, result.selectivity
    (1.0, 0.0)
    """

    # Requested by default, so that switching metadata routing on is enough.
    __metadata_request__fit = {"types": True, "groups": True}  # noqa: RUF012
    __metadata_request__score = {"types": True, "groups": True}  # noqa: RUF012

    def __init__(
        self,
        probe: Any = None,
        *,
        control: str = "shuffle",
        n_controls: int = 5,
        scoring: Any = None,
        random_state: Seed = None,
    ) -> None:
        self.probe = probe
        self.control = control
        self.n_controls = n_controls
        self.scoring = scoring
        self.random_state = random_state

    def set_params(self, **params: Any) -> Self:
        """Set parameters; ``probe__alpha`` also works while the probe is None.

        Parameters
        ----------
        **params : dict
            The new values.

        Returns
        -------
        self
            This estimator.
        """
        nested = any(name.startswith("probe__") for name in params)
        if nested and params.get("probe", self.probe) is None:
            params["probe"] = _default_probe(params.get("scoring", self.scoring))
        return super().set_params(**params)

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        types: Any = None,
        groups: Any = None,
    ) -> Self:
        """Fit the probe to the targets, and a clone to each control task.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The representation.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The targets.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row.
        types : array-like of shape (n_samples,), default=None
            The type of each row; needed for the type control.
        groups : array-like of shape (n_samples,), default=None
            Rows that belong together. A shuffle gives each group the targets of another
            one, in a random order. A probe that asks for groups gets them.

        Returns
        -------
        self
            The fitted probe.
        """
        is_kind_unstated = self.probe is None and self.scoring is None
        with unchanged_on_error(self):
            require_y(self, y)
            probe = check_probe(self._template())
            self._control = check_option(self.control, "control", ("shuffle", "type"))
            n_controls = check_int(self.n_controls, "n_controls")
            self._seed = draw_seed(check_rng(self.random_state))
            self._has_outdated_controls = False
            check_row_order(X=X, y=y, types=types, groups=groups)
            X = unwrap(X)
            labels = as_array(y)
            y = _check_target(probe, y)
            weights = check_weights(sample_weight, len(y))
            groups = check_groups(groups, len(y), for_estimator=True)
            if self._control == "type":
                types = _check_types(types, len(y))
                self._distribution = target_distribution(y, weights)
                seen = np.bincount(types[1], weights) > 0
                self._seen = {type_key(name) for name in types[0][seen].tolist()}
                ys = type_targets(self._distribution, types, n_controls, self._seed)
            else:
                ys = shuffled_targets(
                    y, groups, n_controls, self._seed, has_classes=is_classifier(probe)
                )

            classes = np.unique(y) if is_classifier(probe) else None
            metric = metric_of_probe(probe, self.scoring, y, classes)
            fitter = fitter_for(probe, self._seed)
            self.probe_, *self.controls_ = fitter.fit_clones(
                X, [y, *ys], weights, groups
            )
            has_sequences = takes_sequences(probe) and holds_sequences(X)
            first = next(iter(X)) if has_sequences else X  # its columns are the units
            validate_data(self, first, skip_check_array=True)
            weights = np.ones(len(y)) if weights is None else weights
            self.control_train_score_ = mean_score(
                metric, self.controls_, X, ys, weights
            )
            if is_classifier(probe):
                self.classes_ = self.probe_.classes_
        if is_kind_unstated and look_like_classes(labels):
            warn_of([CODES_AS_QUANTITY])
        return self

    def predict(self, X: Any) -> Array:
        """Predict the real targets.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The representation.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_targets)
            The predictions of `probe_`.
        """
        check_is_fitted(self)
        return self.probe_.predict(features_for(self.probe_, X))

    @available_if(_probe_has("decision_function"))
    def decision_function(self, X: Any) -> Array:
        """Return the score of each real class, if the probe has this method.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The representation.

        Returns
        -------
        ndarray of shape (n_samples, n_classes), or (n_samples,) for two classes
            The scores of `probe_`.
        """
        check_is_fitted(self)
        return self.probe_.decision_function(features_for(self.probe_, X))

    @available_if(_probe_has("predict_proba"))
    def predict_proba(self, X: Any) -> Array:
        """Return the probability of each real class, if the probe has this method.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The representation.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The probabilities of `probe_`.
        """
        check_is_fitted(self)
        return self.probe_.predict_proba(features_for(self.probe_, X))

    def evaluate(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        types: Any = None,
        groups: Any = None,
    ) -> ControlTaskResult:
        """Score the task and its controls on held-out rows.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The representation.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The true targets.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row.
        types : array-like of shape (n_samples,), default=None
            The type of each row; needed for the type control.
        groups : array-like of shape (n_samples,), default=None
            Rows that belong together, as in `fit`.

        Returns
        -------
        ControlTaskResult
            The selectivity and its parts.
        """
        check_is_fitted(self)
        y = _check_target(self.probe_, y)
        weights = check_weights(sample_weight, len(y))
        weights = np.ones(len(y)) if weights is None else weights
        classes = None
        if is_classifier(self.probe_):
            classes = union_of_classes(self.classes_, np.unique(y))
        metric = metric_of_probe(self.probe_, self.scoring, y, classes)
        task_score = mean_score(metric, [self.probe_], X, [y], weights)
        if not any(map(metric._is_defined, columns_of_y(y, metric))):
            task_score = np.nan
            warn_of(
                [
                    Caution(
                        "constant_rows",
                        f"y is constant in these rows, so {metric.title} is undefined.",
                    )
                ]
            )

        n_controls = len(self.controls_)
        seen = 0.0
        if self._control == "type":
            names, codes = _check_types(types, len(y))
            ys = type_targets(
                self._distribution, (names, codes), n_controls, self._seed
            )
            known = np.array([type_key(name) in self._seen for name in names.tolist()])
            seen = float(np.average(known[codes], weights=weights))
            warn_of(few_types_seen(seen))
        else:
            groups = check_groups(groups, len(y), for_estimator=True)
            ys = self._held_out_shuffles(y, groups)
        control_score = mean_score(metric, self.controls_, X, ys, weights)
        chance = mean_chance(metric, [y], weights)
        control_chance = mean_chance(metric, ys, weights)
        perfect = (
            metric.highest if np.isfinite(metric.highest) else chance + metric.unit
        )
        return ControlTaskResult(
            control=self._control,
            task_score=task_score,
            control_score=control_score,
            chance=chance,
            selectivity=selectivity(task_score, control_score, chance),
            ceiling=seen * perfect + (1 - seen) * control_chance,
            control_train_score=self.control_train_score_,
        )

    def score(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        types: Any = None,
        groups: Any = None,
    ) -> float:
        """Return the selectivity on held-out rows.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The representation.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The true targets.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row.
        types : array-like of shape (n_samples,), default=None
            The type of each row; needed for the type control.
        groups : array-like of shape (n_samples,), default=None
            Rows that belong together, as in `fit`.

        Returns
        -------
        float
            The task's score less the larger of the control's score and chance.
        """
        result = self.evaluate(X, y, sample_weight, types=types, groups=groups)
        return result.selectivity

    def _held_out_shuffles(self, y: Array, groups: Array | None) -> list[Array]:
        rng = np.random.default_rng((self._seed, 1))
        is_varied = groups is not None and group_leaders(y, groups) is None
        if is_varied and self._has_outdated_controls:
            raise NotFittedError(
                "This probe was stored by a release whose control kept a part of any "
                "target that varies within groups. Fit it again to get a selectivity "
                "with such groups."
            )
        return shuffled_targets(
            y, groups, len(self.controls_), rng, has_classes=is_classifier(self.probe_)
        )

    def _template(self) -> Any:
        return _default_probe(self.scoring) if self.probe is None else self.probe

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        inner = get_tags(self._template())
        tags.estimator_type = inner.estimator_type
        tags.input_tags = inner.input_tags
        tags.target_tags = inner.target_tags
        tags.regressor_tags = inner.regressor_tags
        tags.classifier_tags = inner.classifier_tags
        if tags.classifier_tags is not None:
            tags.classifier_tags.multi_label = tags.target_tags.multi_output = False
        return tags


def _default_probe(scoring: Any) -> Any:
    """Return the linear probe with a fixed alpha that suits a metric."""
    metric = None
    if scoring is not None:
        with suppress(TypeError, ValueError):  # a wrong one is refused by fit
            metric = find_metric(scoring)
    if metric is None or not metric.for_classes:
        return RidgeProbe(standardize="robust")
    if metric.needs == ("probabilities",):
        return LogisticProbe(standardize="robust")
    return RidgeProbeClassifier(standardize="robust")


def _check_target(probe: Any, y: Any) -> Array:
    if not is_classifier(probe):
        return check_quantities(y, None, USE_A_CLASSIFIER)
    classes, codes = check_classes(y)
    return classes[codes]


def _check_types(types: Any, n_rows: int) -> tuple[Array, Array]:
    if types is None:
        raise ValueError(
            "control='type' needs types, in both fit and score. Inside a Pipeline or a "
            "search, call sklearn.set_config(enable_metadata_routing=True) and pass "
            "types=... to the outer fit (params={'types': ...} to cross_val_score)."
        )
    return check_labels(types, "types", n_rows)
