"""Keep each row's held-out outputs, for `ProbeReport.predictions`."""

import numpy as np

from ..._core._types import Array
from ..._study._predictions import Predictions, Request
from ..._study.design._task import Task
from ..._study.metrics._outputs import METHODS


def outputs_by_row(predictions: Predictions, task: Task) -> dict[str, Array]:
    """Return a target's predictions and the outputs that were scored, by their method.

    A row that several folds hold out has the output of the first of them.
    """
    tests = np.concatenate([test for _, test in predictions.splits])
    rows, places = np.unique(tests, return_index=True)
    target = task.target
    found = {}
    for request in {Request(task.name, 0, "predictions"), predictions.request(task)}:
        values = np.concatenate(predictions.outputs(request))[places]
        if target.is_angle:
            values = np.arctan2(values[:, 1], values[:, 0])
        elif target.classes is not None and request.kind == "predictions":
            values = target.classes[values]
        elif request.kind == "scores" and values.shape[1] == 1:
            values = values[:, 0]
        found[METHODS[request.kind]] = _at_rows(values, rows, predictions.plan.n_rows)
    return found


def _at_rows(values: Array, rows: Array, n_rows: int) -> Array:
    """Spread values over all rows. The others get NaN, or None among labels."""
    if len(rows) == n_rows:
        return values
    blank = np.nan if values.dtype.kind == "f" else None
    spread = np.full((n_rows, *values.shape[1:]), blank)
    spread[rows] = values
    return spread
