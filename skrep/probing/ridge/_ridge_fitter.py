"""Solve ridge probes: all targets as right-hand sides of one system."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..._core._columns import TargetColumns
from ..._core._types import Array, Rows, Split
from ..._study._design import Design
from ..._study._folds import inner_splits
from ..._study.metrics._metric import Metric
from .._linear_fitter import LinearFitter, Training
from .._linear_map import LinearFit
from ._ridge_solver import fit_ridge_on_folds, fit_ridge_to_sets, ridge_memory

N_RIDGE_FOLDS = 5

# Once the folds so far hold out this many groups, more would hardly change the choice.
ENOUGH_HELD_OUT_GROUPS = 300


class RidgeFitter(LinearFitter):
    """The fitter of the four ridge probes."""

    offers = ("predictions", "scores")

    @classmethod
    def can_serve(cls, metric: Metric) -> bool:
        """Tell whether a ridge probe gives an output that the metric can score."""
        return any(kind in cls.offers for kind in metric.needs)

    def solve_memory(self, n_rows: int, width: int, Y: TargetColumns) -> float:
        """Estimate the bytes that `solve` takes."""
        return ridge_memory(n_rows, width, Y.shape[1])

    def default_splits(self, n_rows: int, groups: Array | None) -> list[Split]:
        """Return no folds, which means GCV, unless groups have to stay whole."""
        if groups is None:
            return []
        splits = inner_splits(n_rows, groups, N_RIDGE_FOLDS)
        n_held = np.cumsum([len(np.unique(groups[test])) for _, test in splits])
        return splits[: n_held.searchsorted(ENOUGH_HELD_OUT_GROUPS) + 1]

    def can_share(self, Y: TargetColumns) -> bool:
        """Tell whether several targets can be solved together."""
        return self.class_weight is None and super().can_share(Y)

    def inner_rows(self, Y: TargetColumns, training: Training) -> list[Split]:
        """Return the folds that choose alpha, as rows of the layer."""
        rows = training.rows
        return [(rows[a], rows[b]) for a, b in self.inner_splits(Y, training)]

    def solve_together(
        self, X: Rows, Y: TargetColumns, classes: Sequence[Any], training: Training
    ) -> list[LinearFit]:
        """Do what `solve` does, for targets that can share all the work."""
        rows = training.rows
        weights = training.weights
        if self.class_weight is not None:
            codes = Y.parts[0][:, 0]
            weights = np.ones(len(codes)) if weights is None else weights
            totals = np.bincount(codes[rows], weights[rows], Y.n_classes[0])
            weights = weights * self.class_factors(classes[0], totals)[codes]
        splits = self.inner_rows(Y, training)
        # All rows are read by slices, which is faster than by their numbers.
        is_all = len(rows) == X.shape[0] and (rows == np.arange(len(rows))).all()
        own = None if is_all else rows
        if self.cv is not None:
            return fit_ridge_on_folds(X, Y, self.penalty, own, splits, weights)
        return next(fit_ridge_to_sets(X, Y, self.penalty, [own], [splits], weights))

    def solve_folds(
        self, design: Design, layer: Rows, trains: Sequence[Array]
    ) -> Iterator[list[LinearFit]]:
        """Yield each training set's fits, if possible from one read of the layer."""
        Y = design.columns
        if self.cv is not None or not self.can_share(Y):
            return super().solve_folds(design, layer, trains)
        splits = [
            self.inner_rows(Y, Training(train, design.groups)) for train in trains
        ]
        return fit_ridge_to_sets(layer, Y, self.penalty, trains, splits)
