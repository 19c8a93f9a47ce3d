"""The subspace that each class spans."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from .._compat import Versioned
from .._core._columns import slices_of
from .._core._linalg import matmul
from .._core._memory import check_memory, float64_bytes
from .._core._pca import axes_memory
from .._core._rows import map_rows
from .._core._subspaces import class_basis, smallest_angles
from .._core._types import Array, Rows
from .._inputs._arrays import check_features, unchanged_on_error
from .._inputs._labels import require_y
from .._inputs._options import check_int
from .._inputs._targets import check_classes
from .._study.metrics._outputs import AccuracyMixin
from ._coding import class_rows
from ._rates import check_labelled


def _bases(Z: Rows, codes: Array, n_components: int | None) -> list[Array]:
    k = None if n_components is None else check_int(n_components, "n_components")
    return [class_basis(Z, rows, k) for rows in class_rows(codes)]


def subspace_angles(Z: Any, y: Any, *, n_components: int | None = None) -> Array:
    """Return the smallest angle between the subspaces of each two classes, in degrees.

    Subspaces pass through the origin. Two whose dimensions add up to more than the
    columns of Z always meet, at 0°.

    Parameters
    ----------
    Z : array-like of shape (n_samples, ...)
        The representation.
    y : array-like of shape (n_samples,)
        The class of each row.
    n_components : int, default=None
        The dimension of each subspace. None takes the fewest directions that hold 95%
        of a class's sum of squares.

    Returns
    -------
    ndarray of shape (n_classes, n_classes)
        From 0 to 90, with the classes in sorted order.

    See Also
    --------
    NearestSubspaceClassifier : Classifies rows by such subspaces.

    Examples
    --------
    >>> from skrep import subspace_angles
    >>> subspace_angles([[1, 0], [-2, 0], [1, 1]], ["a", "a", "b"]).round(3)
    array([[ 0., 45.],
           [45.,  0.]])
    """
    Z, classes, codes = check_labelled(Z, y)
    check_memory(
        float64_bytes(len(classes) ** 2, n_copies=2),
        f"Comparing {len(classes):,} classes",
    )
    bases = _bases(Z, codes, n_components)
    for label, basis in zip(classes.tolist(), bases, strict=True):
        if not basis.size:
            raise ValueError(f"Class {label!r} is all zeros, so it spans no subspace.")
    return np.degrees(smallest_angles(bases))


class NearestSubspaceClassifier(AccuracyMixin, Versioned, BaseEstimator):
    """Give a row the class whose subspace, through the origin, lies nearest to it.

    It suits the output of `MCR2Embedding`, where a class's mean may well be 0.

    Parameters
    ----------
    n_components : int, default=None
        The dimension of each subspace, below the number of columns. None takes the
        fewest directions that hold 95% of a class's sum of squares, short of them all.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels.
    components_ : list of ndarray of shape (n_components_j, n_features)
        An orthonormal basis for each class, of no more rows than the class's rank.
    n_features_in_ : int
        The number of columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if X had any.

    See Also
    --------
    subspace_angles : How far apart the classes' subspaces are.

    References
    ----------
    Yu, Chan, You, Song and Ma (2020). Learning Diverse and Discriminative
    Representations via the Principle of Maximal Coding Rate Reduction. NeurIPS.

    Examples
    --------
    >>> from skrep import NearestSubspaceClassifier
    >>> lines = NearestSubspaceClassifier().fit([[1, 0], [0, 1]], ["across", "up"])
    >>> lines.predict([[-9, 1]]).tolist()
    ['across']
    """

    def __init__(self, n_components: int | None = None) -> None:
        self.n_components = n_components

    def fit(self, X: Any, y: Any) -> Self:
        """Find each class's subspace.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The representation.
        y : array-like of shape (n_samples,)
            The labels.

        Returns
        -------
        self
            The fitted classifier.
        """
        with unchanged_on_error(self):
            require_y(self, y)
            X = check_features(self, X, reset=True, cost=axes_memory)
            self.classes_, codes = check_classes(y, len(X))
            bases = _bases(X, codes, self.n_components)
            d = X.shape[1]
            if d <= (self.n_components or 1):
                raise ValueError(
                    f"n_components must be below n_features={d}, or every subspace is "
                    "the whole space."
                )
            # Classes that each fill all the space that the rows span would all tie.
            longest = max(map(len, bases))
            rank = len(class_basis(X, np.arange(len(X)), longest + 1))
            self.components_ = [basis[: max(rank - 1, 1)] for basis in bases]
        return self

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
        check_is_fitted(self)

        all_axes = np.vstack(self.components_)
        of_classes = slices_of(map(len, self.components_))

        def nearest(block: Array) -> Array:
            squares = np.square(matmul(block.astype(float), all_axes.T))
            held = [squares[:, columns].sum(axis=1) for columns in of_classes]
            return np.argmax(held, axis=0)[:, None]

        codes = map_rows(nearest, check_features(self, X, reset=False), 1)
        return self.classes_[codes[:, 0].astype(int)]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.poor_score = True  # blobs may lie on one line through 0
        return tags
