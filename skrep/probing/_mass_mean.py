"""The simplest probe: the difference of class means."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from .._compat import Versioned
from .._core._columns import pick_class
from .._core._linalg import matmul
from .._core._memory import check_memory, float64_bytes
from .._core._moments import centre, rough_moments
from .._core._rows import map_rows
from .._core._types import Array, Matrix
from .._inputs._arrays import (
    IN_BLOCKS,
    check_features,
    check_row_order,
    unchanged_on_error,
)
from .._inputs._labels import check_weights, require_y
from .._inputs._targets import check_classes, require_classes
from .._study.metrics._outputs import AccuracyMixin


class MassMeanProbe(AccuracyMixin, Versioned, BaseEstimator):
    """A classifier that predicts the class whose mean is nearest.

    It has no penalty and does not standardise. Its direction is where the classes lie,
    and not where they are best told apart, so it is the one to steer a model along.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels.
    means_ : ndarray of shape (n_classes, n_features)
        The mean of each class.
    direction_ : ndarray of shape (n_features,), or (n_classes, n_features)
        For two classes, the mean of ``classes_[1]`` less that of ``classes_[0]``, so
        adding it moves a row from the first class to the second. For more, each class's
        mean less the mean of them all, so ``direction_[b] - direction_[a]`` moves a row
        from class a to class b.
    n_features_in_ : int
        The number of columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if X had any.

    See Also
    --------
    intervene : Adds `direction_` to a layer while the model runs.

    Examples
    --------
    >>> from skrep import MassMeanProbe
    >>> probe = MassMeanProbe().fit([[0, 1], [2, 1], [5, 0], [7, 0]], list("aabb"))
    >>> probe.direction_, probe.predict([[4, 0]]).tolist()
    (array([ 5., -1.]), ['b'])
    """

    def fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Find the class means.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The representation.
        y : array-like of shape (n_samples,)
            The labels.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row. A class without weight is left out.

        Returns
        -------
        self
            The fitted probe.
        """
        with unchanged_on_error(self):
            require_y(self, y)
            check_row_order(X=X, y=y, sample_weight=sample_weight)
            layer = check_features(self, X, reset=True, keeps=IN_BLOCKS)
            n_rows, width = layer.shape
            classes, codes = check_classes(y, n_rows)
            weights = check_weights(sample_weight, n_rows)
            present = np.flatnonzero(np.bincount(codes, weights))
            require_classes(present)
            check_memory(
                float64_bytes(len(present) * width, n_copies=4),
                f"Finding the means of {len(present):,} classes",
                "Merge classes",
            )
            members = [np.flatnonzero(codes == code) for code in present]
            by_class = rough_moments([layer], [], members, weights=weights, dtype=float)
            self.classes_ = classes[present]
            self.means_ = np.array([moments.means[0] for moments in by_class])
            if len(present) == 2:
                self.direction_ = self.means_[1] - self.means_[0]
            else:
                self.direction_ = self.means_ - self.means_.mean(axis=0)
        return self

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
        scores = self._scores(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores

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
        codes = pick_class(self._scores(X), len(self.classes_))
        return self.classes_[codes]

    def _scores(self, X: ArrayLike) -> Array:
        check_is_fitted(self)
        layer = check_features(self, X, reset=False, keeps=IN_BLOCKS)
        middle = self.means_.mean(axis=0)
        directions = np.atleast_2d(self.direction_)
        offsets = np.zeros(1)
        if len(directions) > 1:
            offsets = np.square(directions).sum(axis=1) / 2

        def score_block(block: Matrix) -> Matrix:
            return matmul(centre(block, middle, float), directions.T)

        return map_rows(score_block, layer, len(directions)) - offsets

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
