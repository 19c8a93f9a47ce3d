"""Get the outputs that metrics need from a scikit-learn estimator."""

from typing import Any, Literal, TypeAlias

import numpy as np

from .._math._types import Array

# "predictions" are values or class codes, of shape (n,). "probabilities" have shape
# (n, n_classes). So have "scores", except that two classes share one column, in which
# a high value stands for the second.
OutputKind: TypeAlias = Literal["predictions", "scores", "probabilities"]


# The method of a scikit-learn estimator that gives each kind of output.
METHODS: dict[OutputKind, str] = {
    "predictions": "predict",
    "scores": "decision_function",
    "probabilities": "predict_proba",
}


def offered_outputs(estimator: Any) -> list[OutputKind]:
    """Return the kinds of output that an estimator has methods for."""
    offered = [kind for kind, method in METHODS.items() if hasattr(estimator, method)]
    params = estimator.get_params() if hasattr(estimator, "get_params") else {}
    # A one-against-one decision function has a column for each pair of classes.
    is_pairwise = any(
        name.endswith("decision_function_shape") and value == "ovo"
        for name, value in params.items()
    )
    return [kind for kind in offered if not (is_pairwise and kind == "scores")]


def outputs_of(
    estimator: Any, X: Any, kind: OutputKind, classes: Array | None
) -> Array:
    """Return one kind of output, with codes and columns that follow `classes`.

    The sorted `classes` must include the estimator's own, and may have more.
    """
    outputs = np.asarray(getattr(estimator, METHODS[kind])(X))
    if classes is None:
        return outputs.astype(float, copy=False)
    if kind == "predictions":
        return classes.searchsorted(outputs.ravel())
    codes = classes.searchsorted(estimator.classes_)
    return align_columns(outputs.reshape(len(outputs), -1), kind, codes, len(classes))


def align_columns(
    outputs: Array, kind: OutputKind, codes: Array, n_classes: int
) -> Array:
    """Spread scores or probabilities for the classes `codes` over all the classes."""
    if kind == "scores" and outputs.shape[1] == 1 and len(codes) == 2:
        if n_classes == 2:
            return outputs
        outputs = np.hstack([-outputs, outputs])
    if outputs.shape[1] != len(codes):
        raise ValueError(
            f"Got {outputs.shape[1]} columns of {kind} for {len(codes)} classes; "
            "expected one for each class."
        )
    never_seen = -np.inf if kind == "scores" else 0.0
    dtype = np.promote_types(outputs.dtype, np.float32)
    aligned = np.full((len(outputs), n_classes), never_seen, dtype)
    aligned[:, codes] = outputs
    return aligned


def labels_for_estimators(classes: Array | None) -> Array | None:
    """Return the user's labels, unless scikit-learn would take them for a quantity."""
    if classes is not None and classes.dtype.kind == "f" and (classes % 1).any():
        return np.arange(len(classes))
    return classes
