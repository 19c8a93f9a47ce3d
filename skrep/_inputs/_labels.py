"""Validate what users give for each row: labels, groups, quantities and weights."""

from typing import Any

import numpy as np

from .._math._types import Array
from ._arrays import check_matrix, check_n_rows, unwrap


def as_array(values: Any) -> Array:
    """Convert labels or targets to NumPy, without turning a stray NaN into text."""
    array = np.asarray(values := unwrap(values))
    is_list = isinstance(values, list | tuple)
    if is_list and array.dtype.kind == "U" and array.ndim == 1:
        objects = np.array(values, dtype=object)
        return array if all(isinstance(v, str) for v in objects) else objects
    return array


def check_labels(
    values: Any, name: str, n_rows: int | None = None
) -> tuple[Array, Array]:
    """Return the sorted distinct labels, and each row's index into them."""
    array = as_array(values)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1 or not len(array):
        raise ValueError(
            f"{name} must hold one label for each row, got shape {array.shape}."
        )
    check_n_rows(len(array), n_rows, name)
    try:
        labels, codes = np.unique(array, return_inverse=True)
        missing = labels[0] is None or (labels != labels).any()
    except TypeError:
        raise ValueError(
            f"{name} has missing values or mixes types; expected all strings or all "
            "numbers."
        ) from None
    if missing or (labels.dtype.kind == "f" and np.isinf(labels).any()):
        raise ValueError(f"{name} contains NaN or infinity; expected a label a row.")
    return labels, codes


def check_groups(groups: Any, n_rows: int) -> Array | None:
    """Return group codes from 0, or None without groups."""
    return None if groups is None else check_labels(groups, "groups", n_rows)[1]


def check_quantities(y: Any, n_rows: int | None, way_out: str) -> Array:
    """Return numeric targets in float64, of shape (n,) or (n, k) as given."""
    y = as_array(y)
    kind = y.dtype.kind
    if kind in "SUT" or (kind == "O" and any(isinstance(v, str) for v in y.flat)):
        raise ValueError(f"y holds strings, which are not quantities. {way_out}")
    if y.ndim not in (1, 2):
        raise ValueError(f"y must be 1-D or 2-D, got shape {y.shape}.")
    return check_matrix(y, "y", n_rows=n_rows).astype(float).reshape(y.shape)


def require_y(estimator: Any, y: Any) -> None:
    """Raise scikit-learn's usual error for a missing y."""
    if y is None:
        raise ValueError(
            f"{type(estimator).__name__} requires y to be passed, but the target y is "
            "None."
        )


def check_weights(sample_weight: Any, n_rows: int) -> Array | None:
    """Return non-negative float64 weights of shape (n,), or None."""
    if sample_weight is None:
        return None
    weights = np.asarray(unwrap(sample_weight))
    if weights.ndim == 0:
        weights = np.full(n_rows, weights)
    if weights.ndim != 1:
        raise ValueError(f"sample_weight must be 1-D, got shape {weights.shape}.")
    weights = check_matrix(weights, "sample_weight", n_rows=n_rows)[:, 0].astype(float)
    if weights.min() < 0 or not weights.any():
        raise ValueError("sample_weight must be non-negative and not all zero.")
    return weights


def groups_of(groups: Array | None, rows: Array | slice) -> Array | None:
    """Return the groups of some rows, counted from 0 again."""
    return None if groups is None else np.unique(groups[rows], return_inverse=True)[1]
