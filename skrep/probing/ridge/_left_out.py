"""A ridge classifier of some rows, with each row's outputs from the fit without it."""

from typing import NamedTuple

import numpy as np

from ..._core._columns import TargetColumns
from ..._core._statistics import LayerStatistics
from ..._core._types import Array
from .._linear_map import Penalty
from ._held_out import Cells
from ._ridge_search import InnerFolds, Searcher


class LeftOut(NamedTuple):
    """Outputs have a column for each class, for targets of ±1 less their means."""

    outputs: Array  # (n_rows, n_classes)
    coef: Array  # (n_columns, n_classes); of the fit to all rows
    intercept: Array
    alpha: float


def leave_each_row_out(X: Array, codes: Array, alphas: Array) -> LeftOut:
    """Fit the columns as they are, at the alpha that does best on left-out rows."""
    rows = np.arange(len(X))
    Y = TargetColumns((codes[:, None],), (int(codes.max()) + 1,))
    penalty = Penalty(alphas, standardize=False)
    searcher = Searcher(LayerStatistics(X), Y, penalty, True, rows)
    search = searcher.search(rows, InnerFolds([], np.zeros(1, int)))
    errors = search.mean_errors()
    assert errors is not None
    best = errors.argmin(axis=0)
    (fit,) = search.system.fit(errors, best)
    choices = np.full((1, Y.shape[1]), best[0])
    (outputs,) = search.outputs(choices, [Cells(rows, slice(0, Y.shape[1]))])
    intercept = fit.intercept - search.system.moments.means[1]
    return LeftOut(
        _with_both_classes(outputs[:, 0]),
        _with_both_classes(fit.coef),
        _with_both_classes(intercept),
        fit.alpha,
    )


def _with_both_classes(values: Array) -> Array:
    """Give each of two classes a column, in place of the one that they share."""
    if values.shape[-1] > 1:
        return values
    return np.concatenate([-values, values], axis=-1)
