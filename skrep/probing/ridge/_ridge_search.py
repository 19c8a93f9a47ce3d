"""Choose each target's alpha on held-out rows: one at a time, or by folds."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._core._columns import TargetColumns
from ..._core._statistics import LayerStatistics
from ..._core._types import Array
from .._linear_map import Penalty, is_wide
from ._held_out import Cells, HeldOut, is_gcv_safe
from ._ridge_solver import PAIRS, Dual, Primal, System

N_RIDGE_FOLDS = 5


class InnerFolds(NamedTuple):
    """The folds that choose alpha. A target uses as many of the first as it needs."""

    tests: Sequence[Array]
    n_used: Array  # (n_targets,)
    # The training rows of a user's folds, which are each standardised anew. The default
    # folds train on all other rows, under the standardisation of the whole set.
    trains: Sequence[Array] | None = None

    @property
    def sets(self) -> list[Array]:
        """The sets of rows whose moments are needed."""
        return [*self.tests, *(self.trains or ())]


class Search(NamedTuple):
    """A training set, and the parts of it that were held out in turn."""

    system: System
    parts: Sequence[HeldOut]
    n_used: Array  # for each target, how many of the first parts count

    def mean_errors(self) -> Array | None:
        """Return the held-out errors as (n_alphas, n_targets), if there are any."""
        if not self.parts:
            return None
        weights = [self.system.weights_of(part.rows).sum() for part in self.parts]
        is_used = np.arange(len(self.parts))[:, None] < self.n_used
        errors = np.where(is_used[:, None], [part.errors for part in self.parts], 0)
        return errors.sum(axis=0) / np.einsum("f,ft->t", weights, is_used)

    def has_output(self, target: int, codes: Array) -> Array:
        """Tell which rows have an output from a fit that knew their class."""
        has_output = np.zeros(len(codes), bool)
        for part in reversed(self.parts[: self.n_used[target]]):
            has_output[part.rows] = np.isin(codes[part.rows], codes[part.trained])
        return has_output

    def outputs(self, choices: Array, all_cells: Sequence[Cells]) -> Iterator[Array]:
        """Do what `HeldOut.outputs` does, by the first part that holds out each row."""
        part_of_row = np.empty(self.system.Y.shape[0], np.int32)
        for number, part in reversed(list(enumerate(self.parts))):
            part_of_row[part.rows] = number
        # Each part yields the outputs of just those cells in which it has rows.
        by_part = []
        for number, part in enumerate(self.parts):
            within = [Cells(r[part_of_row[r] == number], c) for r, c in all_cells]
            by_part.append(part.outputs(choices, [c for c in within if len(c.rows)]))
        for rows, columns in all_cells:
            shape = (len(rows), *choices[:, columns].shape)
            outputs = np.empty(shape, self.system.dtype)
            for number in np.unique(part_of_row[rows]):
                outputs[part_of_row[rows] == number] = next(by_part[number])
            yield outputs


class Searcher(NamedTuple):
    """What the training sets of one layer share."""

    layer: LayerStatistics
    Y: TargetColumns
    penalty: Penalty
    needs_outputs: bool
    smallest: Array  # of the training sets, which settles the precision for all

    def product_dtype(self, inner: InnerFolds) -> Any:
        """Return the precision of XᵀX."""
        X, weights = self.layer.X, self.layer.weights
        leaves_out_rows = self._is_search and not inner.tests
        # A leverage near 1 needs the small eigenvalues, which float32 products lose.
        if leaves_out_rows and not is_gcv_safe(X.shape[1], self.smallest, weights):
            return np.float64
        return self.penalty.dtype(X, self.smallest)

    @property
    def _is_search(self) -> bool:
        return self.needs_outputs or len(self.penalty.alphas) > 1

    def search(self, rows: Array, inner: InnerFolds) -> Search:
        """Hold out a training set's inner folds, or without any each of its rows."""
        factorise = partial(self._factorise, inner, is_wide(self.layer.X, rows))
        system = factorise(rows)

        def hold_out(fold: int) -> HeldOut:
            if inner.trains is None:
                return system.without(inner.tests[fold])
            origin = system.moments.means[0]
            return factorise(inner.trains[fold]).beside(inner.tests[fold], origin)

        if inner.tests:
            parts = _each_fold(hold_out, len(inner.tests), self.needs_outputs)
            return Search(system, parts, inner.n_used)
        if not self._is_search or len(system.rows) < 2:
            parts = []
        elif isinstance(system, Primal) and is_gcv_safe(
            system.n_live, rows, self.layer.weights
        ):
            parts = [system.generalised()]
        else:
            parts = [system.leave_one_out()]
        return Search(system, parts, np.ones(len(self.Y.widths), int))

    def _factorise(self, inner: InnerFolds, is_dual: bool, rows: Array) -> System:
        layer, Y, penalty = self.layer, self.Y, self.penalty
        moments = partial(layer.moments, rows, Y, extremes=penalty.is_robust)
        if is_dual:
            dtype = penalty.kernel_dtype(layer.X, rows)
            return Dual(layer, Y, rows, penalty, moments(dtype=dtype), dtype)
        products = moments(pairs=PAIRS, dtype=self.product_dtype(inner))
        dtype = penalty.dtype(layer.X, self.smallest)
        return Primal(layer, Y, rows, penalty, products, dtype)


def _each_fold(
    hold_out: Callable[[int], HeldOut], n_folds: int, needs_outputs: bool
) -> list[HeldOut]:
    """Hold out each fold. Only a few keep their factorisation for their outputs."""
    if needs_outputs and n_folds <= N_RIDGE_FOLDS:
        return [hold_out(fold) for fold in range(n_folds)]

    def refit(fold: int, choices: Array, cells: Sequence[Cells]) -> Iterator[Array]:
        return iter(list(hold_out(fold).outputs(choices, cells)))

    return [hold_out(i)._replace(outputs=partial(refit, i)) for i in range(n_folds)]
