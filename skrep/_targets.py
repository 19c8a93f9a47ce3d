"""Read the ``y`` of a function into named quantities and classes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ._math._types import Array
from ._validation import as_array, check_labels, check_matrix, check_n_rows


@dataclass(frozen=True, eq=False)
class Target:
    """One named target: floats, or codes into `classes`."""

    name: str
    values: Array
    classes: Array | None

    @property
    def n_classes(self) -> int:
        """The number of classes, 0 for a quantity."""
        return 0 if self.classes is None else len(self.classes)

    @property
    def metric(self) -> str:
        """The name of the score that suits the target."""
        return "accuracy" if self.n_classes else "r2"

    def labels(self, values: Array) -> Array:
        """Turn values like this target's back into what the user gave."""
        return values if self.classes is None else self.classes[values]


def check_targets(y: Any) -> list[Target]:
    """Return the targets of `y`: floats are quantities, and all else is classes."""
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
    targets = [_check_target(str(name), column) for name, column in columns]
    for target in targets:
        check_n_rows(
            len(target.values), len(targets[0].values), f"Target {target.name!r}"
        )
    return targets


def _check_target(name: str, column: Any) -> Target:
    label, values = f"Target {name!r}", as_array(column)
    if values.ndim != 1:
        raise ValueError(
            f"{label} must have one value a row, got shape {values.shape}."
        )
    if values.dtype == object:
        values = as_array(values.tolist())
    if values.dtype.kind == "f" and str(getattr(column, "dtype", "")) != "category":
        target = Target(name, check_matrix(values, label)[:, 0].astype(float), None)
    elif values.dtype.kind in "cmM":
        raise TypeError(f"{label} must hold floats or labels, got {values.dtype}.")
    else:
        classes, codes = check_labels(values, label)
        target = Target(name, codes.astype(np.int32), classes)
    if (target.values == target.values[0]).all():
        raise ValueError(f"{label} has the same value in every row; expected variety.")
    return target
