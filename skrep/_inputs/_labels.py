"""Validate what users give for each row: labels, groups, quantities and weights."""

from collections.abc import Mapping, Sequence, Set
from typing import Any
from unicodedata import normalize

import numpy as np
from scipy.sparse import issparse

from .._core._device import is_tensor
from .._core._types import Array
from ._arrays import check_matrix, check_n_rows, is_dask, unwrap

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
    if hasattr(column, "to_pylist"):  # pyarrow's name for it
        column = column.to_pylist()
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


def columns_of_table(table: Any) -> list[tuple[Any, Any]]:
    """Return the names and columns of a DataFrame, or of a pyarrow table."""
    names = table.column_names if hasattr(table, "num_columns") else table.columns
    return [(name, table[name]) for name in names]


def factor_columns(groups: Any) -> dict[str, Any]:
    """Return each factor of `groups` under its name."""
    if groups is None:
        return {}
    if isinstance(groups, Mapping):
        columns = {str(name): column for name, column in groups.items()}
    elif hasattr(groups, "columns"):
        columns = {str(name): column for name, column in columns_of_table(groups)}
    else:
        return {"groups": groups}
    if not columns:
        raise ValueError("groups is empty; expected at least one factor.")
    return columns


def check_factors(
    groups: Any, n_rows: int, *, for_estimator: bool = False
) -> dict[str, tuple[Array, Array]]:
    """Return the labels and codes of each factor, less those nested in another.

    An estimator takes labels as they are spelt, as scikit-learn does.
    """
    factors = {}
    for name, column in factor_columns(groups).items():
        label = name if name == "groups" else f"groups[{name!r}]"
        factors[name] = check_labels(column, label, n_rows)
        if not (for_estimator or is_categorical(column)):
            factors[name] = in_one_unicode_form(*factors[name])
            _refuse_blank(*factors[name], label)
            way_out = "If they differ, pass integer codes or a categorical."
            refuse_spellings(factors[name][0], label, way_out)
    for name, (_, codes) in list(factors.items()):
        others = (other for key, (_, other) in factors.items() if key != name)
        if any(group_leaders(other, codes) is not None for other in others):
            del factors[name]
    return factors


def in_one_unicode_form(labels: Array, codes: Array) -> tuple[Array, Array]:
    """Join the labels that are the same text, with accents encoded in two ways."""
    if labels.dtype.kind not in "OUT" or not isinstance(labels[0], str):
        return labels, codes
    composed = np.array([normalize("NFC", label) for label in labels], labels.dtype)
    joined, places = np.unique(composed, return_inverse=True)
    return (labels, codes) if len(joined) == len(labels) else (joined, places[codes])


def _refuse_blank(labels: Array, codes: Array, name: str) -> None:
    """Refuse a blank id, which a file may hold for each row whose group is unknown."""
    if isinstance(labels[0], str) and not labels[0].strip():
        raise ValueError(
            f"{name} is blank in row {codes.argmin()}, which may stand for no group. "
            "Give each such row its group, or an id of its own. If the blank is one "
            "group, pass a categorical."
        )


def refuse_crossed(names: Sequence[str]) -> None:
    """Raise an error if a function that takes one factor of groups has got more."""
    if len(names) > 1:
        raise ValueError(
            f"groups has the crossed factors {list(names)}, and this takes only one, "
            "or nested ones. Pass one of them; probe_layers takes them all."
        )


def refuse_spellings(labels: Array, name: str, way_out: str) -> None:
    """Raise an error if two labels differ only in their case or in outer spaces."""
    spellings: dict[str, str] = {}
    for label in labels.tolist() if labels.dtype.kind in "OUT" else ():
        if isinstance(label, str):
            first = spellings.setdefault(label.strip().casefold(), label)
            if first != label:
                raise ValueError(
                    f"{name} has the spellings {first!r} and {label!r}, which may or "
                    f"may not be one label. Give them one spelling. {way_out}"
                )


def check_groups(
    groups: Any, n_rows: int, *, for_estimator: bool = False
) -> Array | None:
    """Return group codes from 0, or None without groups. Refuse crossed factors."""
    factors = check_factors(groups, n_rows, for_estimator=for_estimator)
    refuse_crossed(list(factors))
    return next((codes for _, codes in factors.values()), None)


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
