"""Ridge probes, for quantities and for classes."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags

from ..._core._moments import Moments, merge_moments, moments_of
from ..._core._statistics import LayerStatistics
from ..._core._types import Array
from ..._inputs._arrays import (
    IN_BLOCKS,
    check_features,
    check_n_rows,
    unchanged_on_error,
)
from ..._inputs._labels import as_array, check_quantities, check_weights, require_y
from ..._inputs._targets import Target, as_columns
from .._linear_map import LinearFit
from .._linear_probe import LinearClassifier, LinearProbe, check_penalty, one_or_each
from ._ridge_fitter import RidgeFitter
from ._ridge_solver import PAIRS, Primal, ridge_memory

USE_A_CLASSIFIER = "For class labels, use a classifier such as RidgeProbeClassifier."


class BaseRidgeProbe(LinearProbe):
    """A linear probe that is fitted by penalised least squares."""

    def _fitter(self) -> RidgeFitter:
        return RidgeFitter(self, check_penalty(self, allow_zero=True))


class RidgeRegressor(RegressorMixin, BaseRidgeProbe):
    """A ridge probe for quantities."""

    def _encode(self, y: ArrayLike) -> list[Target]:
        values = check_quantities(y, None, USE_A_CLASSIFIER)
        columns = values.reshape(len(values), -1).T
        return [Target(str(i), column, None) for i, column in enumerate(columns)]

    def _store(self, targets: list[Target], fits: list[LinearFit], flat: bool) -> None:
        self.coef_ = one_or_each([fit.coef[:, 0] for fit in fits], flat)
        self.intercept_ = one_or_each([float(fit.intercept[0]) for fit in fits], flat)
        self.degrees_of_freedom_ = one_or_each([fit.dof for fit in fits], flat)
        self._moments = fits[0].moments and fits[0].moments.in_host()

    def predict(self, X: ArrayLike) -> Array:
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

    def score(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> float:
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


class RidgeClassifier(LinearClassifier, BaseRidgeProbe):
    """A ridge probe for classes, which regresses on targets of ±1."""

    def _store(self, targets: list[Target], fits: list[LinearFit], flat: bool) -> None:
        super()._store(targets, fits, flat)
        self.degrees_of_freedom_ = fits[0].dof


class RidgeProbe(RidgeRegressor):
    """A linear probe for quantities, with a penalty per sample.

    It minimises ``mean((y - Zw - b)²) + alpha·‖w‖²``, where Z is X standardised. That
    is ``StandardScaler`` and ``Ridge(alpha * n_samples)``, so one alpha means the same
    at any number of rows.

    Parameters
    ----------
    alpha : float, default=1e-2
        The penalty. 0 gives minimum-norm least squares.
    standardize : bool or "robust", default=True
        Whether to penalise the weights of columns scaled to unit variance. "robust"
        does so without blowing up units that are rarely active.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,) or (n_targets, n_features)
        The weights, in the units of X. A constant column gets 0.
    intercept_ : float or ndarray of shape (n_targets,)
        The offset, in the units of y.
    degrees_of_freedom_ : float or ndarray of shape (n_targets,)
        The capacity: Σ λ/(λ + alpha) over the eigenvalues of the covariance of Z.
    n_features_in_ : int
        The number of columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if X had any.

    See Also
    --------
    RidgeProbeCV : Chooses alpha by itself.
    RidgeProbeClassifier : The same for classes.

    Examples
    --------
    >>> from skrep import RandomReLUFeatures, RidgeProbe
    >>> from skrep.datasets import make_damped_oscillations
    >>> X, y = make_damped_oscillations(random_state=0)
    >>> H = RandomReLUFeatures(random_state=1).fit_transform(X)
    >>> round(RidgeProbe().fit(H[:1500], y[:1500]).score(H[1500:], y[1500:]), 1)
    0.9
    """

    def __init__(self, alpha: float = 1e-2, *, standardize: bool | str = True) -> None:
        self.alpha = alpha
        self.standardize = standardize

    def fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Fit the probe.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The representation.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The targets.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row. Only their ratios matter.

        Returns
        -------
        self
            The fitted probe.
        """
        self._fitter().fit_probes([self], X, [y], sample_weight, None)
        return self

    def partial_fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Add a batch; the result is that of `fit` on all the rows so far.

        Every call solves the d × d system again, so large batches are faster. A batch
        that fails leaves the probe as it was.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            More rows of the representation.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            Their targets.
        sample_weight : array-like of shape (n_samples,), default=None
            Their weights, on the scale of the earlier batches.

        Returns
        -------
        self
            The updated probe.
        """
        with unchanged_on_error(self):
            require_y(self, y)
            is_first = not hasattr(self, "coef_")
            penalty = check_penalty(self, allow_zero=True)
            targets = self._encode(y)
            Y = as_columns(targets)
            rows = check_features(
                self,
                X,
                reset=is_first,
                cost=lambda n, d: ridge_memory(d, d, len(targets)),
                keeps=IN_BLOCKS,
            )
            check_n_rows(Y.shape[0], rows.shape[0], "y")
            weights = check_weights(sample_weight, rows.shape[0])
            moments = moments_of(
                [rows, Y],
                PAIRS,
                weights=weights,
                dtype=penalty.dtype(rows),
                extremes=penalty.is_robust,
            )
            if not is_first:
                moments = merge_moments([self._earlier_moments(len(targets)), moments])
            flat = (as_array(y) if is_first else self.coef_).ndim == 1
            statistics = LayerStatistics(rows, weights)
            system = Primal(statistics, Y, np.arange(Y.shape[0]), penalty, moments)
            self._store(targets, system.fit(), flat)
        return self

    def _earlier_moments(self, n_targets: int) -> Moments:
        """Return the moments so far, if a batch of `n_targets` can be added to them."""
        if self._moments is None:
            raise ValueError(
                "partial_fit cannot continue a fit that kept no moments, as one on "
                "more columns than rows does. Use partial_fit for every batch."
            )
        if n_targets != (expected := len(self._moments.means[1])):
            raise ValueError(
                f"y has {n_targets} targets; earlier batches had {expected}."
            )
        if self.standardize == "robust" and self._moments.extremes is None:
            raise ValueError(
                "standardize='robust' must be set from the first batch on."
            )
        return self._moments


class RidgeProbeClassifier(RidgeClassifier):
    """A linear probe for classes: `RidgeProbe` on a target of ±1 for each class.

    Parameters
    ----------
    alpha : float, default=1e-2
        The penalty per sample. 0 gives minimum-norm least squares.
    standardize : bool or "robust", default=True
        Whether to penalise the weights of columns scaled to unit variance. "robust"
        does so without blowing up units that are rarely active.
    class_weight : dict or "balanced", default=None
        A factor on the weight of each class's rows. "balanced" gives every class the
        same total. The weights count in the standardisation too.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels.
    coef_ : ndarray of shape (n_classes, n_features), or (1, n_features) for two
        The weights, in the units of X.
    intercept_ : ndarray of shape (n_classes,), or (1,) for two
        The offsets.
    degrees_of_freedom_ : float
        The capacity of the map to each class, as in `RidgeProbe`.
    n_features_in_ : int
        The number of columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if X had any.

    See Also
    --------
    RidgeProbeClassifierCV : Chooses alpha by itself.
    LogisticProbe : A slower probe that gives probabilities.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from skrep import RidgeProbeClassifier
    >>> X, y = load_digits(return_X_y=True)
    >>> round(RidgeProbeClassifier().fit(X[::2], y[::2]).score(X[1::2], y[1::2]), 2)
    0.92
    """

    def __init__(
        self,
        alpha: float = 1e-2,
        *,
        standardize: bool | str = True,
        class_weight: Any = None,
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
