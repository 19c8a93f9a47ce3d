"""What the ridge and logistic probes share: validation, options and the stored map."""

from collections.abc import Sequence
from dataclasses import replace
from inspect import getattr_static
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from .._compat import CLASSES, Versioned
from .._core._columns import pick_class
from .._core._types import Array
from .._inputs._arrays import IN_BLOCKS, check_features, unwrap
from .._inputs._options import check_option, check_real
from .._inputs._targets import Target, check_classes
from .._study.metrics._outputs import AccuracyMixin
from ._fitter import EstimatorFitter, ProbeFitter
from ._linear_map import LinearFit, Penalty, predict

DEFAULT_ALPHAS = tuple(10 ** (power / 2) for power in range(-8, 9))

# A subclass that replaces one of these no longer does what the fast fitters do.
DEFINING_METHODS = ("fit", "predict", "decision_function", "predict_proba")


class LinearProbe(Versioned, BaseEstimator):
    """A linear probe. Subclasses say how y becomes columns and how they are solved."""

    @property
    def _offers_fitter(self) -> bool:
        """Whether `_fitter` does what `fit` would, which a subclass may change."""
        actual = type(self)
        public = next(cls for cls in actual.__mro__ if cls in CLASSES.values())
        return all(
            getattr_static(actual, name, None) is getattr_static(public, name, None)
            for name in DEFINING_METHODS
        )

    def _fitter(self) -> ProbeFitter:
        """Return what fits this probe, with its options checked."""
        raise NotImplementedError

    def _encode(self, y: ArrayLike) -> list[Target]:
        """Return the targets in y."""
        raise NotImplementedError

    def _store(self, targets: list[Target], fits: list[LinearFit], flat: bool) -> None:
        """Keep the fit of each target; `flat` tells that y was 1-D."""
        raise NotImplementedError

    def _outputs(self, X: ArrayLike) -> Array:
        check_is_fitted(self)
        rows = check_features(self, X, reset=False, keeps=IN_BLOCKS)
        return predict(rows, np.atleast_2d(self.coef_).T, np.ravel(self.intercept_))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


class LinearClassifier(AccuracyMixin, LinearProbe):
    """A linear probe for classes."""

    def _encode(self, y: ArrayLike) -> list[Target]:
        classes, codes = check_classes(y)
        return [Target("y", codes, classes)]

    def _store(self, targets: list[Target], fits: list[LinearFit], flat: bool) -> None:
        self.classes_ = np.asarray(targets[0].classes)
        self.coef_ = fits[0].coef.T
        self.intercept_ = fits[0].intercept

    def decision_function(self, X: ArrayLike) -> Array:
        """Return the score of each class.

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

    def predict(self, X: ArrayLike) -> Array:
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


class AlphaSearch(LinearProbe):
    """A probe that chooses its alpha from a grid."""

    # With metadata routing on, the outer folds' groups also shape the inner folds.
    __metadata_request__fit = {"groups": True}  # noqa: RUF012

    def _store(self, targets: list[Target], fits: list[LinearFit], flat: bool) -> None:
        # No later batch can be added to a search, so its moments are not kept.
        super()._store(targets, [replace(fit, moments=None) for fit in fits], flat)
        self.alpha_ = one_or_each([fit.alpha for fit in fits], flat)


def one_or_each(values: Sequence[Any], flat: bool) -> Any:
    """Return the only value if y was 1-D, and else an array of them all."""
    return values[0] if flat else np.array(values)


def check_penalty(probe: LinearProbe, *, allow_zero: bool) -> Penalty:
    """Return the penalty that a probe's options describe."""
    standardize = check_option(
        probe.standardize, "standardize", (True, False, "robust")
    )
    if not isinstance(probe, AlphaSearch):
        alpha = check_real(probe.alpha, "alpha", allow_zero=allow_zero)
        return Penalty(np.array([alpha]), standardize)
    alphas = np.atleast_1d(unwrap(probe.alphas))
    if alphas.ndim != 1 or not len(alphas):
        raise ValueError(f"alphas must list at least one number, got {probe.alphas}.")
    grid = [
        check_real(alpha, "Each of alphas", allow_zero=allow_zero)
        for alpha in alphas.tolist()
    ]
    return Penalty(np.unique(grid), standardize)


def fitter_for(probe: Any, seed: int) -> ProbeFitter:
    """Return the fastest way to get what fitting clones of `probe` would give."""
    return probe._fitter() if is_built_in(probe) else EstimatorFitter(probe, seed)


def is_built_in(probe: Any) -> bool:
    """Tell whether a probe fits and predicts as one of skrep's linear probes does."""
    return isinstance(probe, LinearProbe) and probe._offers_fitter
