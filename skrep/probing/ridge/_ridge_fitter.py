"""Solve ridge probes: all targets as right-hand sides of one system."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..._core._columns import TargetColumns
from ..._core._memory import float64_bytes
from ..._core._statistics import LayerStatistics
from ..._core._types import Array, Split
from ..._study.design._folds import inner_splits
from ..._study.design._plan import Plan
from ..._study.metrics._outputs import METHODS
from .._linear_fitter import LinearFitter, Training
from .._linear_map import LinearFit, Penalty
from .._linear_probe import DEFAULT_ALPHAS, LinearProbe
from ._effective_rows import folds_for_alpha, folds_for_readouts, worths_of_a_row
from ._readout import MAX_ROWS
from ._ridge_search import N_RIDGE_FOLDS, InnerFolds, Searcher
from ._ridge_solver import ridge_memory
from ._with_readout import COLUMNS_AT_ONCE, STEPS_DOWN, fit_with_readouts

# The default grid goes on by these factors, at most twice. Below 1e-12 of a column's
# variance, a penalty is lost in the rounding of the products.
GRID_STEPS = 10 ** (np.arange(1, 9) / 2)
MAX_EXTENSIONS = 2


class RidgeFitter(LinearFitter):
    """The fitter of the four ridge probes."""

    def __init__(
        self, probe: LinearProbe, penalty: Penalty, *, has_readout: bool = False
    ) -> None:
        super().__init__(probe, penalty)
        self.has_readout = has_readout  # for the targets that have classes
        self.offers = tuple(METHODS) if has_readout else ("predictions", "scores")

    def with_inflation(self, inflation: float) -> "RidgeFitter":
        """Return the fitter whose GCV counts this many rows as one."""
        penalty = replace(self.penalty, inflation=inflation)
        return RidgeFitter(self.probe, penalty, has_readout=self.has_readout)

    def solve_memory(self, n_rows: int, width: int, Y: TargetColumns) -> float:
        """Estimate the bytes that `solve` takes."""
        needed = ridge_memory(n_rows, width, Y.shape[1])
        if self.has_readout:
            inner_fits = N_RIDGE_FOLDS * min(n_rows, width) ** 2
            n_columns = min(Y.shape[1], COLUMNS_AT_ONCE + Y.widths.max())
            outputs = min(n_rows, 2 * MAX_ROWS) * len(STEPS_DOWN) * n_columns
            needed += float64_bytes(inner_fits) + float64_bytes(outputs, n_copies=4)
        return needed

    def default_splits(self, n_rows: int, groups: Array | None) -> list[Split]:
        """Return no folds, which leaves out single rows, unless there are groups."""
        return [] if groups is None else inner_splits(n_rows, groups, N_RIDGE_FOLDS)

    def can_share(self, Y: TargetColumns) -> bool:
        """Tell whether several targets can be solved together."""
        return self.class_weight is None and super().can_share(Y)

    def inner_folds(self, Y: TargetColumns, training: Training) -> InnerFolds:
        """Return the folds that choose alpha, as rows of the layer."""
        rows = training.rows
        splits = [(rows[a], rows[b]) for a, b in self.inner_splits(Y, training)]
        n_used = np.full(len(Y.widths), len(splits))
        if splits and self.cv is None:
            n_used = folds_for_alpha(Y, splits, training)
            if self.has_readout:
                n_used = np.maximum(n_used, folds_for_readouts(Y, splits))
            n_used = n_used.clip(max=len(splits))
        used = splits[: n_used.max()]
        trains = None if self.cv is None else [train for train, _ in used]
        return InnerFolds([test for _, test in used], n_used, trains)

    def solve_together(
        self,
        layer: LayerStatistics,
        Y: TargetColumns,
        classes: Sequence[Any],
        training: Training,
    ) -> list[LinearFit]:
        """Do what `solve` does, for targets that can share all the work."""
        if self.class_weight is not None:
            codes = Y.parts[0][:, 0]
            rows = training.rows
            weights = training.weights_of(np.arange(len(codes)))
            totals = np.bincount(codes[rows], weights[rows], Y.n_classes[0])
            layer = layer.weighted(
                weights * self.class_factors(classes[0], totals)[codes]
            )
        return next(self._solve_sets(layer, Y, [training]))

    def solve_folds(
        self, plan: Plan, layer: LayerStatistics, trains: Sequence[Array]
    ) -> Iterator[list[LinearFit]]:
        """Yield the fits of each training set."""
        if not self.can_share(plan.columns):
            return super().solve_folds(plan, layer, trains)
        trainings = [Training(rows, plan.groups) for rows in trains]
        return self._solve_sets(layer, plan.columns, trainings)

    def _solve_sets(
        self, layer: LayerStatistics, Y: TargetColumns, trainings: Sequence[Training]
    ) -> Iterator[list[LinearFit]]:
        """Fit under the layer's weights: those of a training, times any of classes."""
        all_inner = [
            self.inner_folds(Y, training._replace(weights=layer.weights))
            for training in trainings
        ]
        trains = [training.rows for training in trainings]
        searcher = Searcher(
            layer, Y, self.penalty, self.has_readout, min(trains, key=len)
        )
        inner_sets = (rows for inner in all_inner for rows in inner.sets)
        dtype = searcher.product_dtype(all_inner[0])
        self.expect(layer, Y, trains, inner_sets, dtype=dtype)
        for training, inner in zip(trainings, all_inner, strict=True):
            solve = partial(self._solve_set, searcher, training, inner)
            yield self._beyond_the_grid(solve(self.penalty), solve)

    def _solve_set(
        self,
        searcher: Searcher,
        training: Training,
        inner: InnerFolds,
        penalty: Penalty,
    ) -> list[LinearFit]:
        """Solve each target at its alpha, and add any readouts."""
        search = searcher._replace(penalty=penalty).search(training.rows, inner)
        if not (self.has_readout and any(searcher.Y.n_classes)):
            return search.system.fit(search.mean_errors())
        worths = worths_of_a_row(searcher.Y, training) / penalty.inflation
        return fit_with_readouts(search, training.rows, worths)

    def _beyond_the_grid(
        self, fits: list[LinearFit], solve: Callable[[Penalty], list[LinearFit]]
    ) -> list[LinearFit]:
        """Lengthen the default grid for the targets that still gain at its end."""
        alphas = self.penalty.alphas
        is_default = np.array_equal(alphas, DEFAULT_ALPHAS)
        for _ in range(MAX_EXTENSIONS if is_default else 0):
            ends = {fit.alpha for fit in fits if fit.at_edge}
            if not ends:
                break
            lower = alphas[0] / GRID_STEPS[::-1] if min(ends) < 1 else []
            higher = alphas[-1] * GRID_STEPS if max(ends) > 1 else []
            alphas = np.concatenate([lower, alphas, higher])
            wider = solve(replace(self.penalty, alphas=alphas))
            fits = [
                new if old.at_edge else old
                for old, new in zip(fits, wider, strict=True)
            ]
        return fits
