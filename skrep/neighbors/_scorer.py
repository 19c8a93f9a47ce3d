"""Neighbour error as an estimator and as a scorer."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import ClassifierTags, RegressorTags, Tags
from sklearn.utils.validation import check_is_fitted

from .._compat import Versioned
from .._core._sparse import SparseRows
from .._core._types import Array
from .._core.search._index import index_memory
from .._core.search._neighbor_scores import as_matrix, chance_errors, neighbor_errors
from .._core.search._sparse_index import SparseIndex, sparse_index_memory
from .._inputs._arrays import (
    IN_MEMORY,
    check_features,
    check_matrix,
    check_row_order,
    unchanged_on_error,
)
from .._inputs._labels import as_array, check_groups, check_weights, require_y
from .._inputs._options import check_flag, check_int, check_option
from .._inputs._targets import TASKS, Target, check_classes, check_targets
from .._study.metrics._outputs import represent
from ._error import NNErrorResult, build_index, compared_values, leave_one_out


class NNErrorScorer(Versioned, BaseEstimator):
    """How far a row's target is from those of its nearest training rows.

    The search is exact, and rows that tie for the last place share it equally. As
    ``scoring=NNErrorScorer()`` it gives the leave-one-out score within each held-out
    fold, in the space that the estimator transforms to. With metadata routing on it
    gets ``groups``, and no row then has a neighbour from its own group.

    Parameters
    ----------
    n_neighbors : int, default=1
        The number of neighbours whose errors are averaged.
    task : {"regression", "classification", "angle"}, default="regression"
        Whether the error is ``|y − neighbour's y|``, a mismatch, or radians the shorter
        way round. Classification takes one target, and makes scikit-learn stratify.
    metric : str or callable, default="euclidean"
        The distance, as in `nn_error`.
    standardize : bool, default=False
        Whether to centre the columns and scale them to unit variance first.
    relative : bool, default=False
        Whether `score` is ``1 − error / chance_error`` instead of ``−error``.

    Attributes
    ----------
    distance_shares_ : ndarray of shape (n_features,)
        Each column's share of the squared distance between training rows. `fit`
        warns if one of eight or more holds over half.
    classes_ : ndarray of shape (n_classes,)
        The labels, for classification.
    n_features_in_ : int
        The number of columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if X had any.

    See Also
    --------
    nn_error : The leave-one-out error, as a function.

    Examples
    --------
    >>> from skrep import NNErrorScorer
    >>> from skrep.datasets import make_damped_oscillations
    >>> X, y = make_damped_oscillations(random_state=0)
    >>> result = NNErrorScorer().fit(X[:1500], y[:1500]).evaluate(X[1500:], y[1500:])
    >>> result.error.round(2), result.chance_error.round(2)
    (array([0.54, 0.35]), array([10.61,  1.15]))
    """

    # Requested by default, so that switching metadata routing on is enough.
    __metadata_request__score = {"groups": True}  # noqa: RUF012

    def __init__(
        self,
        n_neighbors: int = 1,
        *,
        task: str = "regression",
        metric: str | Callable[..., float] = "euclidean",
        standardize: bool = False,
        relative: bool = False,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.task = task
        self.metric = metric
        self.standardize = standardize
        self.relative = relative

    def _check_y(self, y: Any, n_rows: int) -> list[Target]:
        require_y(self, y)
        if check_option(self.task, "task", TASKS) != "classification":
            return check_targets(
                y, n_rows, task=self.task, must_vary=False, allows_columns=True
            )
        classes, codes = check_classes(y, n_rows)
        return [Target("y", codes, classes)]

    def _queries(self, X: Any, n_neighbors: int) -> Any:
        check_is_fitted(self)
        X = check_features(self, X, reset=False, keeps=IN_MEMORY)
        if check_int(n_neighbors, "n_neighbors") > (n := len(self._index.rows)):
            raise ValueError(f"n_neighbors={n_neighbors}, but fit saw n_samples={n}.")
        return (
            np.asarray(X)
            if isinstance(self._index, SparseIndex) != isinstance(X, SparseRows)
            else X
        )

    def fit(self, X: Any, y: Any) -> Self:
        """Store the training rows.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The representation.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The targets.

        Returns
        -------
        self
            The fitted scorer.
        """
        with unchanged_on_error(self):
            check_int(self.n_neighbors, "n_neighbors")
            check_row_order(X=X, y=y)
            X = check_features(
                self,
                X,
                reset=True,
                cost=index_memory,
                keeps=IN_MEMORY,
                sparse_cost=sparse_index_memory,
            )
            targets = self._check_y(y, len(X))
            columns = getattr(self, "feature_names_in_", None)
            self._index = build_index(X, self.metric, self.standardize, columns)
            self._known = [compared_values(target) for target in targets]
            self._flat = as_array(y).ndim == 1
            self.distance_shares_ = self._index.distance_shares
            if targets[0].classes is not None:
                self.classes_ = targets[0].classes
        return self

    def kneighbors(self, X: Any, n_neighbors: int | None = None) -> tuple[Array, Array]:
        """Find the nearest training rows. Here a tie goes to the earlier row.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            The queries.
        n_neighbors : int, default=None
            How many to find; None means the estimator's own number.

        Returns
        -------
        distances : ndarray of shape (n_queries, n_neighbors)
            Ascending. For "cosine" they are 1 less the cosine.
        indices : ndarray of shape (n_queries, n_neighbors)
            The positions of the training rows.
        """
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        X = self._queries(X, k)
        return self._index.kneighbors(X, k)

    def predict(self, X: Any) -> Array:
        """Return the neighbours' mean target, or their most common class.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            The queries.

        Returns
        -------
        ndarray of shape (n_queries,) or (n_queries, n_targets)
            The predictions. A tied vote goes to the first of `classes_`. A mean angle
            is from −π to π.
        """
        X = self._queries(X, self.n_neighbors)
        points = self._index.point_of_row
        n = len(self._index.points)
        shares = (as_matrix(f, n) for f in self._index.search(X, self.n_neighbors))
        if self.task == "classification":
            votes = sparse.csr_array((np.ones(len(points)), (points, self._known[0])))
            won = [(s @ votes).toarray().round(12).argmax(axis=1) for s in shares]
            return self.classes_[np.concatenate(won)]
        known = np.column_stack(self._known)
        if self.task == "angle":
            known = np.exp(1j * known)
        sums = (
            sparse.csr_array((np.ones(len(points)), (points, range(len(points)))))
            @ known
        )
        means = np.vstack([s @ sums for s in shares])
        if self.task == "angle":
            means = np.angle(means)
        return means[:, 0] if self._flat else means

    def evaluate(self, X: Any, y: Any, sample_weight: Any = None) -> NNErrorResult:
        """Return the error of each target, and that of a random training row.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            The queries.
        y : array-like of shape (n_queries,) or (n_queries, n_targets)
            Their true targets.
        sample_weight : array-like of shape (n_queries,), default=None
            The weight of each query.

        Returns
        -------
        NNErrorResult
            The error and its chance level for each target.
        """
        X = self._queries(X, self.n_neighbors)
        targets = self._check_y(y, len(X))
        weights = check_weights(sample_weight, len(X))
        if len(targets) != len(self._known):
            raise ValueError(
                f"y has {len(targets)} targets; fit saw {len(self._known)}."
            )
        for target, known in zip(targets, self._known, strict=True):
            if (shape := compared_values(target).shape[1:]) != known.shape[1:]:
                raise ValueError(
                    f"Target {target.name!r} has {np.prod(shape, dtype=int)} columns; "
                    f"fit saw {known[0].size}."
                )
        truth = [
            t.codes_in(self.classes_) if t.n_classes else compared_values(t)
            for t in targets
        ]
        columns = self._known, truth, [target.task for target in targets]
        found = self._index.search(X, self.n_neighbors)
        return NNErrorResult(
            np.average(neighbor_errors(self._index, found, *columns), 0, weights),
            np.average(chance_errors(*columns), 0, weights),
            [target.name for target in targets],
        )

    def score(
        self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None
    ) -> float:
        """Return ``−error``, or ``1 − error / chance_error`` if `relative`.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            The queries.
        y : array-like of shape (n_queries,) or (n_queries, n_targets)
            Their true targets.
        sample_weight : array-like of shape (n_queries,), default=None
            The weight of each query.
        groups : array-like of shape (n_queries,), default=None
            Routed here for the use as ``scoring=``. Queries are compared only with
            training rows, so keep groups apart with the folds.

        Returns
        -------
        float
            The mean over targets; higher is better.
        """
        return self._summarise(self.evaluate(X, y, sample_weight))

    def __call__(
        self,
        estimator: Any,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
    ) -> float:
        """Return the leave-one-out score of these rows, as `estimator` maps them."""
        Z = check_matrix(
            represent(estimator, X),
            "The transformed X",
            cost=index_memory,
            keeps=IN_MEMORY,
            sparse_cost=sparse_index_memory,
        )
        targets = self._check_y(y, len(Z))
        weights = check_weights(sample_weight, len(Z))
        index = build_index(Z, self.metric, self.standardize)
        result = leave_one_out(
            index,
            Z,
            targets,
            self.n_neighbors,
            check_groups(groups, len(Z), for_estimator=True),
            weights,
        )
        return self._summarise(result)

    def _summarise(self, result: NNErrorResult) -> float:
        if not check_flag(self.relative, "relative"):
            return float(0 - result.error.mean())
        if not result.chance_error.all():
            raise ValueError(
                "A target is constant, so its relative error is undefined."
            )
        return float(1 - (result.error / result.chance_error).mean())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.target_tags.required = True
        if self.task == "classification":
            tags.estimator_type = "classifier"
            tags.classifier_tags = ClassifierTags()
        else:  # the score is not R², and is at most 0
            tags.estimator_type = "regressor"
            tags.regressor_tags = RegressorTags(poor_score=True)
            tags.target_tags.multi_output = True
        return tags
