"""What the ridge probes for quantities share, and those for classes."""

from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags

from .._inputs._labels import (
    check_quantities,
    check_weights,
)
from .._inputs._targets import Target
from .._math._linear import LinearFit
from .._math._types import Array
from ._linear import LinearClassifier, LinearProbe, check_penalty, one_or_each
from ._ridge_fitter import RidgeFitter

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
        self._moments = fits[0].moments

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
