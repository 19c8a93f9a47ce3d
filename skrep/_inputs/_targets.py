"""Read the ``y`` of a function into named quantities and classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.utils import column_or_1d
from sklearn.utils.multiclass import check_classification_targets, unique_labels

from .._math._columns import TargetColumns
from .._math._types import Array
from ._arrays import check_matrix, check_n_rows
from ._labels import as_array, check_labels


@dataclass(frozen=True, eq=False)
class Target:
    """One named target: floats, or codes into `classes`."""

    name: str
    values: Array
    classes: Array | None
    # Which rows have a value; None if all do. The others hold a value of no meaning.
    is_known: Array | None = None

    @property
    def n_classes(self) -> int:
        """The number of classes, 0 for a quantity."""
        return 0 if self.classes is None else len(self.classes)

    @property
    def known_rows(self) -> Array | slice:
        """What selects the rows that have a value."""
        return slice(None) if self.is_known is None else self.is_known

    def labels(self, values: Array) -> Array:
        """Turn values like this target's back into what the user gave."""
        return values if self.classes is None else self.classes[values]

    def take(self, rows: Array) -> "Target":
        """Return the target for some of the rows."""
        is_known = None if self.is_known is None else self.is_known[rows]
        return Target(self.name, self.values[rows], self.classes, is_known)

    def codes_in(self, classes: Array) -> Array:
        """Return each row's index into other classes, and -1 if it is none of them."""
        own = np.asarray(self.classes)
        union_of_classes(own, classes)  # refuses mixed types
        places = np.minimum(np.searchsorted(classes, own), len(classes) - 1)
        return np.where(classes[places] == own, places, -1)[self.values]


def union_of_classes(first: Array, second: Array) -> Array:
    """Return the sorted labels of both, refusing a mix of strings and numbers."""
    # Each class twice: one row a class would be taken for a regression target.
    return unique_labels(np.repeat(first, 2), np.repeat(second, 2))


def check_classes(y: Any, n_rows: int | None = None) -> tuple[Array, Array]:
    """Return a classifier's classes and codes, refusing continuous targets."""
    classes, codes = check_labels(column_or_1d(as_array(y), warn=True), "y", n_rows)
    if classes.dtype == object:
        classes = as_array(classes.tolist())
    # Each class twice: one row a class would be taken for a regression target.
    check_classification_targets(np.repeat(classes, 2))
    return classes, codes


def require_classes(classes: Array) -> None:
    """Raise an error unless there are classes to tell apart."""
    if len(classes) < 2:
        raise ValueError("y has only one class; expected at least 2.")


def check_targets(
    y: Any,
    n_rows: int | None = None,
    *,
    task: str | None = None,
    role: str = "Target",
    must_vary: bool = True,
) -> list[Target]:
    """Return the targets of `y`.

    Without a `task`, floats are quantities and all else is classes. Errors call each
    column by its `role`.
    """
    if isinstance(y, Mapping):
        columns = list(y.items())
    elif hasattr(y, "columns"):
        columns = [(name, y[name]) for name in y.columns]
    elif (array := as_array(y)).ndim == 2:
        columns = list(enumerate(array.T))
    else:
        name = getattr(y, "name", None)
        columns = [("y" if name in (None, "") else name, y)]
    names = [str(name) for name, _ in columns]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"y must hold targets with distinct names, got {names}.")
    targets = []
    for name, (_, column) in zip(names, columns, strict=True):
        label = f"{role} {name!r}"
        values, classes = _check_column(column, label, task)
        check_n_rows(len(values), n_rows := n_rows or len(values), label)
        if must_vary and (values == values[0]).all():
            raise ValueError(
                f"{label} has the same value in every row; expected variety."
            )
        targets.append(Target(name, values, classes))
    return targets


def as_columns(targets: Sequence[Target]) -> TargetColumns:
    """Return targets as the columns of a linear model."""
    if not any(target.n_classes for target in targets):  # there may be thousands
        return TargetColumns((np.column_stack([t.values for t in targets]),), (0,))
    parts = tuple(target.values[:, None] for target in targets)
    return TargetColumns(parts, tuple(target.n_classes for target in targets))


def _check_column(
    column: Any, label: str, task: str | None
) -> tuple[Array, Array | None]:
    values = as_array(column)
    if values.ndim != 1:
        raise ValueError(
            f"{label} must have one value a row, got shape {values.shape}."
        )
    if values.dtype == object:
        values = as_array(values.tolist())
    if values.dtype.kind in "cmM":
        raise TypeError(f"{label} must hold floats or labels, got {values.dtype}.")
    if task == "regression" and values.dtype.kind in "SUT":
        raise ValueError(
            f"{label} holds strings. For classes, pass task='classification'."
        )
    is_float = (
        values.dtype.kind == "f" and str(getattr(column, "dtype", "")) != "category"
    )
    if task == "regression" or (task is None and is_float):
        return check_matrix(values, label)[:, 0].astype(float), None
    classes, codes = check_labels(values, label)
    return codes.astype(np.int32), classes
