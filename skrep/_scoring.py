"""What skrep's scorers share."""

from typing import Any

from sklearn.pipeline import Pipeline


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
