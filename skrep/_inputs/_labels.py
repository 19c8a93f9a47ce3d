"""Validate what users give for each row: labels, groups, quantities and weights."""

from collections.abc import Mapping, Set
from typing import Any

import numpy as np
from scipy.sparse import issparse

from .._core._types import Array
from ._arrays import check_matrix, check_n_rows, is_dask, is_tensor, unwrap

SEVERAL_LABELS = (
    "For several labels a row, pass one True-or-False target for each label, as a dict "
    "or as the output of scikit-learn's MultiLabelBinarizer."
)


def as_array(values: Any) -> Array:
    """Convert labels or targets to NumPy, without turning a stray NaN into text."""
    if issparse(values):
        raise TypeError(
            "Targets and labels must be dense, got a sparse matrix. Call .toarray() on "
            "it; each column is then one target."
        )
    values = unwrap(values.compute() if is_dask(values) else values)
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(
            f"The rows of the targets or labels differ in length. {SEVERAL_LABELS}"
        ) from error
    is_list = isinstance(values, list | tuple)
    if is_list and array.dtype.kind == "U" and array.ndim == 1:
        objects = np.array(values, dtype=object)
        return array if all(isinstance(v, str) for v in objects) else objects
    return array


def refuse_several_labels(
    values: Array, name: str, kinds: tuple[type, ...] = (Set, list, tuple, np.ndarray)
) -> None:
    """Raise an error if any row holds a collection of one of these kinds."""
    if values.dtype == object:
        for kind in set(map(type, values)):
            if issubclass(kind, kinds):
                raise ValueError(
                    f"{name} has a {kind.__name__} in a row. {SEVERAL_LABELS}"
                )


def is_categorical(column: Any) -> bool:
    """Tell whether a column is a pandas categorical, whatever its values are."""
    return str(getattr(column, "dtype", "")) == "category"


def holds_labels(data: Any) -> bool:
    """Tell a column of strings or categories from an array of numbers."""
    if is_categorical(data):
        return True
    if is_dask(data) or is_tensor(data) or issparse(data):
        return False
    values = as_array(data)
    if values.dtype == object:
        return any(isinstance(value, str) for value in values.flat)
    return values.dtype.kind in "SUT"


def without_missing(column: Any) -> tuple[Any, Array | None]:
    """Return a column less its None, NaN, NA and masked entries, and which are left."""
    if hasattr(column, "to_list") or np.ma.isMaskedArray(column):
        # As objects, integers stay integers beside a missing value.
        column = column.to_list() if hasattr(column, "to_list") else column.tolist()
    is_list = isinstance(column, list | tuple)
    values = np.fromiter(unwrap(column), object) if is_list else as_array(column)
    if values.ndim != 1 or values.dtype.kind not in "fO":
        return values, None
    if values.dtype == object:
        values = np.fromiter(map(_as_scalar, values), object)
        is_known = np.array([not is_missing(value) for value in values], dtype=bool)
    else:
        is_known = ~np.isnan(values)
    return values[is_known], None if is_known.all() else is_known


def _as_scalar(value: Any) -> Any:
    return value.item() if getattr(value, "shape", None) == () else value


def is_missing(value: Any) -> bool:
    """Tell whether a value is None, NaN, or one of pandas' markers."""
    if isinstance(value, float):
        return bool(np.isnan(value))
    return value is None or type(value).__name__ in ("NAType", "NaTType")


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
    # Tuples sort, so they can name groups. Sets do not, and would be split at random.
    refuse_several_labels(array, name, kinds=(Set,))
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


def check_factors(groups: Any, n_rows: int) -> dict[str, Array]:
    """Return the codes of each factor of `groups`, less those nested in another."""
    if groups is None:
        return {}
    if isinstance(groups, Mapping):
        columns = dict(groups)
    elif hasattr(groups, "columns"):
        columns = {name: groups[name] for name in groups.columns}
    else:
        return {"groups": check_labels(groups, "groups", n_rows)[1]}
    if not columns:
        raise ValueError("groups is empty; expected at least one factor.")
    factors: dict[str, Array] = {}
    for name, column in columns.items():
        factors[str(name)] = check_labels(column, f"groups[{name!r}]", n_rows)[1]
    for name, codes in list(factors.items()):
        others = (own for key, own in factors.items() if key != name)
        if any(group_leaders(own, codes) is not None for own in others):
            del factors[name]
    return factors


def check_groups(groups: Any, n_rows: int) -> Array | None:
    """Return group codes from 0, or None without groups. Refuse crossed factors."""
    factors = check_factors(groups, n_rows)
    if len(factors) > 1:
        raise ValueError(
            f"groups has the crossed factors {list(factors)}, and this takes only one, "
            "or nested ones. Pass one of them; probe_layers takes them all."
        )
    return next(iter(factors.values()), None)


def group_leaders(y: Array, groups: Array) -> Array | None:
    """Return one row of each group if y is constant within every group, else None."""
    leaders = np.unique(groups, return_index=True)[1]
    return leaders if np.array_equal(y[leaders][groups], y) else None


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
