"""What skrep's scorers share."""

from typing import Any

from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.pipeline import Pipeline

from .._inputs._labels import check_weights
from .._inputs._targets import check_classes


def last_step(estimator: Any, X: Any) -> tuple[Any, Any]:
    """Return the estimator that ends any Pipelines, and X as it reaches that one."""
    while isinstance(estimator, Pipeline):
        X = estimator[:-1].transform(X) if len(estimator) > 1 else X
        estimator = estimator[-1]
    return estimator, X


def represent(estimator: Any, X: Any) -> Any:
    """Return a transformer's output, or what a Pipeline hands to its predictor."""
    last, X = last_step(estimator, X)
    if hasattr(last, "transform"):
        return last.transform(X)
    if last is estimator:
        raise TypeError(
            "This scorer measures a representation, so it needs a transformer or a "
            f"Pipeline, got {type(estimator).__name__}."
        )
    return X


class AccuracyMixin(ClassifierMixin):
    """A classifier whose score takes labels in every form that its fit does."""

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The representation.
        y : array-like of shape (n_samples,)
            The true labels.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row.

        Returns
        -------
        float
            The weighted share of rows predicted correctly.
        """
        predicted = self.predict(X)
        classes, codes = check_classes(y, len(predicted))
        weights = check_weights(sample_weight, len(codes))
        return float(accuracy_score(classes[codes], predicted, sample_weight=weights))
