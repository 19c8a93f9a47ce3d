"""Handle a probe that may be any scikit-learn regressor or classifier."""

from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.utils.metadata_routing import get_routing_for_object

from .._math._types import Array
from ._ridge import RidgeProbe, RidgeProbeClassifier
from ._ridge_cv import RidgeProbeClassifierCV, RidgeProbeCV

RIDGE_PROBES = (RidgeProbe, RidgeProbeClassifier, RidgeProbeCV, RidgeProbeClassifierCV)


def check_probe(probe: Any) -> Any:
    """Return `probe` if it is a regressor or a classifier."""
    is_estimator = hasattr(probe, "__sklearn_tags__") and not isinstance(probe, type)
    if not (is_estimator and (is_regressor(probe) or is_classifier(probe))):
        raise TypeError(
            f"probe must be a scikit-learn regressor or classifier, got {probe!r}."
        )
    return probe


def shares_one_system(probe: Any) -> bool:
    """Tell whether the probe's fits to several targets can share a factorisation."""
    # Class weights depend on the target, and a subclass may fit in its own way.
    return type(probe) in RIDGE_PROBES and getattr(probe, "class_weight", None) is None


def seeded_clone(probe: Any, seed: int) -> Any:
    """Clone `probe`, giving `seed` to every ``random_state`` that was left unset."""
    unset = [
        name
        for name, value in probe.get_params().items()
        if name.rpartition("__")[2] == "random_state" and value is None
    ]
    return clone(probe).set_params(**dict.fromkeys(unset, seed))


def fit_probe(
    probe: Any, X: Any, y: Array, weights: Array | None, groups: Array | None
) -> Any:
    """Fit `probe`, with `groups` if it or a part of it asks for them."""
    params = {} if weights is None else {"sample_weight": weights}
    if groups is None or not _asks_for_groups(probe):
        return probe.fit(X, y, **params)
    with config_context(enable_metadata_routing=True):
        return probe.fit(X, y, groups=groups, **params)


def _asks_for_groups(probe: Any) -> bool:
    try:
        return bool(get_routing_for_object(probe).consumes("fit", ["groups"]))
    except NotImplementedError:  # how AdaBoost says that it routes nothing
        return False


def widen(X: Any) -> Any:
    """Turn float16, whose sums overflow, into float32 for other estimators."""
    half = isinstance(X, np.ndarray) and X.dtype == np.float16
    return X.astype(np.float32) if half else X
