"""What the four ridge probes share: validation, one solve, and the stored map."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags, compute_sample_weight
from sklearn.utils.validation import check_is_fitted, validate_data

from .._compat import Versioned
from .._evaluation._folds import inner_splits, make_splits
from .._evaluation._scorers import AccuracyMixin
from .._inputs._arrays import check_features, check_n_rows, unchanged_on_error, unwrap
from .._inputs._labels import (
    as_array,
    check_groups,
    check_quantities,
    check_weights,
    require_y,
)
from .._inputs._options import check_flag, check_real
from .._inputs._targets import check_classes
from .._math._columns import TargetColumns, pick_class
from .._math._ridge import Penalty, RidgeFit, fit_ridge, predict, ridge_memory
from .._math._types import Array, Split
from ..exceptions import SkrepWarning

USE_A_CLASSIFIER = "For class labels, use a classifier such as RidgeProbeClassifier."


class BaseRidgeProbe(Versioned, BaseEstimator):
    """A linear probe. Subclasses say how y becomes columns and how alpha is set."""

    def _penalty(self) -> Penalty:
        alphas = np.array([check_real(self.alpha, "alpha", allow_zero=True)])
        return Penalty(alphas, check_flag(self.standardize, "standardize"))

    def _splits(self, Y: TargetColumns, groups: Array | None) -> list[Split]:
        return []

    def _encode(self, y: Any) -> TargetColumns:
        raise NotImplementedError

    def _weights(self, Y: TargetColumns, sample_weight: Any) -> Array | None:
        return check_weights(sample_weight, Y.shape[0])

    def _store(self, fit: RidgeFit, flat: bool) -> None:
        raise NotImplementedError

    def _outputs(self, X: Any) -> Array:
        check_is_fitted(self)
        X = check_features(self, X, reset=False, streams=True)
        return predict(X, np.atleast_2d(self.coef_).T, self.intercept_)


class AlphaSearch(BaseRidgeProbe):
    """A probe that chooses its alpha from a grid."""

    # With metadata routing on, the outer folds' groups also shape the inner folds.
    __metadata_request__fit = {"groups": True}  # noqa: RUF012

    def _penalty(self) -> Penalty:
        alphas = np.atleast_1d(unwrap(self.alphas))
        if alphas.ndim != 1 or not len(alphas):
            raise ValueError(
                f"alphas must list at least one number, got {self.alphas}."
            )
        grid = [
            check_real(a, "Each of alphas", allow_zero=True) for a in alphas.tolist()
        ]
        return Penalty(np.unique(grid), check_flag(self.standardize, "standardize"))

    def _splits(self, Y: TargetColumns, groups: Array | None) -> list[Split]:
        if self.cv is not None:
            y, stratify = Y.parts[0][:, 0], Y.n_classes[0] > 0
            return make_splits(self.cv, y, groups, stratify=stratify)
        return [] if groups is None else inner_splits(groups, np.arange(len(groups)))

    def _store(self, fit: RidgeFit, flat: bool) -> None:
        super()._store(replace(fit, moments=None), flat)
        single = np.ndim(self.degrees_of_freedom_) == 0
        self.alpha_ = float(fit.alpha[0]) if single else fit.alpha


class RidgeRegressor(RegressorMixin, BaseRidgeProbe):
    """A ridge probe for quantities."""

    def _encode(self, y: Any) -> TargetColumns:
        y = check_quantities(y, None, USE_A_CLASSIFIER)
        return TargetColumns((y.reshape(len(y), -1),), (0,))

    def _store(self, fit: RidgeFit, flat: bool) -> None:
        self.coef_ = fit.coef[:, 0] if flat else fit.coef.T
        self.intercept_ = float(fit.intercept[0]) if flat else fit.intercept
        self.degrees_of_freedom_ = float(fit.dof[0]) if flat else fit.dof
        self._moments = fit.moments

    def predict(self, X: Any) -> Array:
        """Predict the targets.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The representation.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_targets)
            The predictions, in float64.
        """
        outputs = self._outputs(X)
        return outputs[:, 0] if self.coef_.ndim == 1 else outputs

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R², averaged over the targets.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The representation.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The true targets.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row.

        Returns
        -------
        float
            1 is perfect, and 0 is what predicting the mean of `y` gives.
        """
        predicted = self.predict(X)
        y = check_quantities(y, len(predicted), USE_A_CLASSIFIER)
        weights = check_weights(sample_weight, len(y))
        return float(r2_score(y, predicted, sample_weight=weights))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class RidgeClassifier(AccuracyMixin, BaseRidgeProbe):
    """A ridge probe for classes, which regresses on targets of ±1."""

    def _encode(self, y: Any) -> TargetColumns:
        self.classes_, codes = check_classes(y)
        return TargetColumns((codes[:, None],), (len(self.classes_),))

    def _weights(self, Y: TargetColumns, sample_weight: Any) -> Array | None:
        weights = super()._weights(Y, sample_weight)
        if self.class_weight is None:
            return weights
        codes = Y.parts[0][:, 0]
        weights = np.ones(len(codes)) if weights is None else weights
        if isinstance(self.class_weight, Mapping):
            factors = compute_sample_weight(self.class_weight, self.classes_)
        elif isinstance(self.class_weight, str) and self.class_weight == "balanced":
            totals = np.bincount(codes, weights)
            factors = 1 / np.where(totals > 0, totals, 1)
        else:
            raise ValueError(
                "class_weight must be None, 'balanced' or a dict, got "
                f"{self.class_weight!r}."
            )
        return check_weights(weights * factors[codes], len(codes))

    def _store(self, fit: RidgeFit, flat: bool) -> None:
        self.coef_, self.intercept_ = fit.coef.T, fit.intercept
        self.degrees_of_freedom_ = float(fit.dof[0])

    def decision_function(self, X: Any) -> Array:
        """Return the predicted ±1 target of each class.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The representation.

        Returns
        -------
        ndarray of shape (n_samples, n_classes), or (n_samples,) for two classes
            With two classes, a positive value stands for ``classes_[1]``.
        """
        outputs = self._outputs(X)
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs

    def predict(self, X: Any) -> Array:
        """Predict the class of each row.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The representation.

        Returns
        -------
        ndarray of shape (n_samples,)
            Labels from `classes_`.
        """
        codes = pick_class(self._outputs(X), len(self.classes_))
        return self.classes_[codes]


def fit_together(
    probes: Sequence[BaseRidgeProbe],
    X: Any,
    ys: Sequence[Any],
    sample_weight: Any = None,
    groups: Any = None,
) -> None:
    """Fit equal probes to several targets as right-hand sides of one system.

    The first probe's target decides the folds and the class weights.
    """
    first = probes[0]
    with unchanged_on_error(first):
        require_y(first, ys[0])
        penalty = first._penalty()
        encoded = [probe._encode(y) for probe, y in zip(probes, ys, strict=True)]
        Y = TargetColumns(
            tuple(own.parts[0] for own in encoded),
            tuple(own.n_classes[0] for own in encoded),
        )
        rows = check_features(
            first,
            X,
            reset=True,
            cost=lambda n, d: ridge_memory(n, d, Y.shape[1]),
            streams=True,
        )
        check_n_rows(Y.shape[0], rows.shape[0], "y")
        weights = first._weights(encoded[0], sample_weight)
        splits = first._splits(encoded[0], check_groups(groups, rows.shape[0]))
        fit = fit_ridge(rows, Y, penalty, splits=splits, weights=weights)

        columns = targets = slice(0)
        for probe, y, own in zip(probes, ys, encoded, strict=True):
            columns = slice(columns.stop, columns.stop + own.shape[1])
            targets = slice(targets.stop, targets.stop + len(own.widths))
            part = RidgeFit(
                fit.coef[:, columns],
                fit.intercept[columns],
                fit.alpha[targets],
                fit.dof[targets],
                fit.at_edge[targets],
                fit.moments if len(probes) == 1 else None,
            )
            validate_data(probe, X, skip_check_array=True)
            probe._store(part, flat=as_array(y).ndim == 1)
            if probe is first and part.at_edge.any():
                warnings.warn(
                    f"The chosen alpha, {part.alpha[part.at_edge][0]:g}, is at the "
                    "edge of alphas and the score is still improving there; widen the "
                    "grid.",
                    SkrepWarning,
                    stacklevel=3,
                )
