"""A probe that is scored against control tasks."""

import warnings
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, MetaEstimatorMixin, is_classifier
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import Tags, get_tags
from sklearn.utils.validation import check_is_fitted, validate_data

from .._compat import Versioned
from .._display._results import Result
from .._evaluation._controls import (
    few_types_seen,
    shuffled_targets,
    target_distribution,
    type_key,
    type_targets,
)
from .._inputs._arrays import unchanged_on_error, unwrap
from .._inputs._labels import (
    check_groups,
    check_labels,
    check_quantities,
    check_weights,
    require_y,
)
from .._inputs._options import check_int, check_option, check_rng, draw_seed
from .._inputs._targets import check_classes
from .._math._types import Array, Seed
from ..exceptions import SkrepWarning
from ._any_probe import check_probe, fit_probe, seeded_clone, shares_one_system, widen
from ._ridge import RidgeProbe
from ._ridge_base import USE_A_CLASSIFIER, fit_together


@dataclass(frozen=True, repr=False)
class ControlTaskResult(Result):
    """The scores from `ControlTaskProbe.evaluate`: R², or accuracy for classes.

    Attributes
    ----------
    control : str
        The control that was used, "shuffle" or "type".
    task_score : float
        The score on the real targets.
    control_score : float
        The mean score on the control targets.
    chance : float
        0 for R²; for classes, the training majority's accuracy on the control labels.
    selectivity : float
        ``task_score - max(control_score, chance)``.
    ceiling : float
        What perfect memory would score on the control: ``s + (1 - s)·chance``, where
        s is the share of rows whose type was seen in training (0 for a shuffle).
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


class ControlTaskProbe(MetaEstimatorMixin, Versioned, BaseEstimator):
    """A probe whose score is its selectivity, ``task - max(control, chance)``.

    Clones of the probe learn control targets that mean nothing, and what they score is
    taken off. The floor at chance stops a search from favouring a probe so overfit
    that its control score is far below zero.

    Parameters
    ----------
    probe : regressor or classifier, default=None
        The probe; None is ``RidgeProbe()``. Its unset ``random_state`` is seeded.
    control : {"shuffle", "type"}, default="shuffle"
        "shuffle" permutes the targets, and shows only that the evaluation is sound.
        "type" gives each type, such as a word form, one random target in training and
        held-out rows alike (Hewitt and Liang, 2019), and so measures memorisation.
    n_controls : int, default=5
        The number of control tasks to average.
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
        random_state: Seed = None,
    ) -> None:
        self.probe = probe
        self.control = control
        self.n_controls = n_controls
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
            params["probe"] = RidgeProbe()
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
            Rows that belong together. If each group has one target, shuffles move
            whole groups. A probe that asks for groups gets them.

        Returns
        -------
        self
            The fitted probe.
        """
        with unchanged_on_error(self):
            require_y(self, y)
            probe = check_probe(self._template())
            self._control = check_option(self.control, "control", ("shuffle", "type"))
            n_controls = check_int(self.n_controls, "n_controls")
            self._seed = draw_seed(check_rng(self.random_state))
            X, y = unwrap(X), _check_target(probe, y)
            weights = check_weights(sample_weight, len(y))
            groups = check_groups(groups, len(y))
            if self._control == "type":
                types = _check_types(types, len(y))
                self._distribution = target_distribution(y, weights)
                seen = np.bincount(types[1], weights) > 0
                self._seen = {type_key(name) for name in types[0][seen].tolist()}
                ys = type_targets(self._distribution, types, n_controls, self._seed)
            else:
                ys = shuffled_targets(y, groups, n_controls, self._seed)

            probes = [seeded_clone(probe, self._seed) for _ in range(1 + n_controls)]
            if shares_one_system(probe):
                fit_together(probes, X, [y, *ys], weights, groups)
            else:
                for clone, target in zip(probes, [y, *ys], strict=True):
                    fit_probe(clone, widen(X), target, weights, groups)
            self.probe_, *self.controls_ = probes
            validate_data(self, X, skip_check_array=True)
            self.control_train_score_ = _mean_score(self.controls_, X, ys, weights)
            if is_classifier(probe):
                self.classes_ = self.probe_.classes_
                self._majorities = [_majority(target, weights) for target in ys]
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
        return _predict(self.probe_, X)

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
        y, n_controls = _check_target(self.probe_, y), len(self.controls_)
        weights = check_weights(sample_weight, len(y))
        task = _mean_score([self.probe_], X, [y], weights)
        seen = chance = 0.0
        if self._control == "type":
            names, codes = types = _check_types(types, len(y))
            ys = type_targets(self._distribution, types, n_controls, self._seed)
            known = np.array([type_key(name) in self._seen for name in names.tolist()])
            seen = float(np.average(known[codes], weights=weights))
            if caution := few_types_seen(seen):
                warnings.warn(caution, SkrepWarning, stacklevel=2)
        else:
            groups = check_groups(groups, len(y))
            ys = shuffled_targets(y, groups, n_controls, (self._seed, 1))
        if is_classifier(self.probe_):
            hits = np.stack(ys) == np.array(self._majorities)[:, None]
            chance = float(np.average(hits.mean(axis=0), weights=weights))
        control = _mean_score(self.controls_, X, ys, weights)
        return ControlTaskResult(
            control=self._control,
            task_score=task,
            control_score=control,
            chance=chance,
            selectivity=task - max(control, chance),
            ceiling=seen + (1 - seen) * chance,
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

    def _template(self) -> Any:
        return RidgeProbe() if self.probe is None else self.probe

    def __sklearn_tags__(self) -> Tags:
        tags, inner = super().__sklearn_tags__(), get_tags(self._template())
        tags.estimator_type = inner.estimator_type
        tags.input_tags, tags.target_tags = inner.input_tags, inner.target_tags
        tags.regressor_tags = inner.regressor_tags
        tags.classifier_tags = inner.classifier_tags
        if tags.classifier_tags is not None:
            tags.classifier_tags.multi_label = tags.target_tags.multi_output = False
        return tags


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


def _majority(y: Array, weights: Array | None) -> Any:
    classes, codes = np.unique(y, return_inverse=True)
    return classes[np.bincount(codes, weights).argmax()]


def _predict(probe: Any, X: Any) -> Array:
    return probe.predict(X if shares_one_system(probe) else widen(unwrap(X)))


def _mean_score(
    probes: list[Any], X: Any, ys: list[Array], weights: Array | None
) -> float:
    metric = accuracy_score if is_classifier(probes[0]) else r2_score
    scores = [
        metric(y, _predict(probe, X), sample_weight=weights)
        for probe, y in zip(probes, ys, strict=True)
    ]
    return float(np.mean(scores))
