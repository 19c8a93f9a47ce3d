"""The training sets of logistic fits, and the principal axes of their rows.

Sets that overlap, as those of K folds do, share one copy of the rows and one set of
axes. Each keeps its own standardisation, which is folded into the weights.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ..._core._device import beside, namespace, to_host
from ..._core._linalg import (
    dot_rows,
    eigh,
    matmul,
    mirror,
    reciprocal,
    rescaled,
)
from ..._core._moments import Moments, standardise
from ..._core._rows import derive, is_in_memory, is_worth_keeping, rows_of_matrix
from ..._core._solvers import rank_tolerance
from ..._core._statistics import GRAM, LayerStatistics
from ..._core._types import Array, Matrix
from ..._core._wide import Standardised
from .._linear_map import (
    MIN_SINGLE_PRECISION_SIZE,
    Penalty,
    is_wide,
)
from ._logistic_rows import Labels, Loss, LossSums, TrainingRows

# A row outside a set may stretch a column. Past this factor, precision would be lost.
MAX_STRETCH = 30


class SetsDiffer(Exception):
    """Some training sets are too unlike each other to share their rows."""


class Basis:
    """The principal axes of standardised training rows, and those rows."""

    def __init__(
        self,
        layer: LayerStatistics,
        codes: Array,
        penalty: Penalty,
        sets: Sequence[Array],
    ) -> None:
        self.X = X = layer.X
        smallest = min(sets, key=len)
        self.is_wide = is_wide(X, smallest)
        is_large = len(smallest) * X.shape[1] >= MIN_SINGLE_PRECISION_SIZE
        dtype = penalty.dtype(X, smallest) if is_large else np.float64
        moments = partial(layer.moments, dtype=dtype, extremes=penalty.is_robust)
        # A single set keeps its order, since its inner folds are positions in it.
        self.rows = sets[0] if len(sets) == 1 else np.unique(np.concatenate(sets))
        if len(sets) > 1 and (self.is_wide or 2 * len(smallest) < len(self.rows)):
            raise SetsDiffer
        shared = moments(self.rows, pairs=[] if self.is_wide else [GRAM])
        set_moments = [shared] if len(sets) == 1 else list(map(moments, sets))
        self.mean = shared.means[0]
        self.inverse_scale = penalty.inverse_scale(shared)
        self.means = np.array([of_set.means[0] for of_set in set_moments])
        self.inverse_scales = np.array(
            [penalty.inverse_scale(of_set) for of_set in set_moments]
        )
        # A set's standardised rows are (the shared ones − shifts) × stretches.
        self.shifts = (self.means - self.mean) * self.inverse_scale
        self.stretches = self.inverse_scales * reciprocal(self.inverse_scale)
        if self.stretches.max() > MAX_STRETCH:
            raise SetsDiffer

        by_set = self._weights_by_set(sets, layer.weights)
        if self.is_wide:
            features = self._diagonalise_kernel(by_set[self.rows, 0])
        else:
            self._diagonalise_covariance(shared)
            scale = partial(
                standardise, mean=self.mean, scale=self.inverse_scale, dtype=dtype
            )
            is_small = is_worth_keeping(len(self.rows), X.shape[1])
            if not (is_small and is_in_memory(X)):
                lazy = derive(scale, [X], X.shape[1], dtype)
                self.training = TrainingRows(lazy, codes, by_set, self.rows)
                return
            features = scale(X[self.rows])
        self.training = TrainingRows(
            rows_of_matrix(features), codes[self.rows], by_set[self.rows], None
        )

    def _weights_by_set(self, sets: Sequence[Array], weights: Array | None) -> Array:
        """Return the weight of each of X's rows in each set, as (n_rows, n_sets)."""
        n_rows = self.X.shape[0]
        by_set = np.ones((n_rows, 1))
        if len(sets) > 1:
            by_set = np.column_stack([np.bincount(s, minlength=n_rows) for s in sets])
        if weights is None:
            return by_set
        # Weights of about 1 keep float32 sums in range.
        return by_set * (weights / weights[self.rows].mean())[:, None]

    def _diagonalise_covariance(self, moments: Moments) -> None:
        scale = self.inverse_scale
        variances, self.axes = eigh(
            rescaled(moments.products[GRAM], scale / moments.weight, scale)
        )
        self.variances = np.maximum(to_host(variances), 0)

    @property
    def _standardised(self) -> Standardised:
        return Standardised(self.X, self.rows, self.mean, self.inverse_scale)

    def _diagonalise_kernel(self, weights: Array) -> Matrix:
        """Return the coordinates of the rows, which span fewer axes than X has."""
        kernel = self._standardised.lower_gram()
        roots = np.sqrt(weights / weights.sum())
        values, vectors = eigh(rescaled(kernel, roots, roots), overwrite=True)
        variances = to_host(values)
        variances = variances * (variances > rank_tolerance(len(roots)) * variances[-1])
        rank = max(int(np.count_nonzero(variances)), 1)
        self.variances = variances[-rank:]
        # Each axis is this mixture of the standardised rows.
        self.axes = rescaled(
            vectors[:, -rank:], roots, np.sqrt(reciprocal(self.variances))
        )
        return matmul(mirror(kernel), self.axes)

    def loss_of(self, training: TrainingRows, labels: Sequence[Labels]) -> Loss:
        """Return the loss of some fits, as a function of their weights on the axes.

        Parameters go to the rows' device in one copy, and sums come back in one.
        """
        of_features = training.loss_of(labels)
        n_outputs = [of_fit.places.max() for of_fit in labels]
        sets = np.repeat([of_fit.training_set for of_fit in labels], n_outputs)
        is_turned = not self.is_wide and len(sets) > 0
        xp = namespace(self.axes)
        if is_turned:
            stretches = beside(self.stretches[sets], self.axes)
            shifts = beside(self.shifts[sets], self.axes)

        def sums(params: Array) -> LossSums:
            moved = beside(params, self.axes)
            if is_turned:
                coef = matmul(moved[:, :-1], self.axes.T) * stretches
                intercept = moved[:, -1] - dot_rows(coef, shifts)
                moved = xp.concat([coef, intercept[:, None]], axis=1)
            found = of_features(moved)
            if is_turned:
                centred = found.gradient[:, :-1] - found.gradient[:, -1:] * shifts
                found.gradient[:, :-1] = matmul(centred * stretches, self.axes)
            return found.in_host()

        return sums

    def to_input_units(self, params: Array, training_set: int) -> tuple[Array, Array]:
        """Turn parameters into weights on X, as (d, n_outputs), and intercepts."""
        mixed = matmul(self.axes, params[:, :-1].T)
        mixed = self._standardised.mixed(mixed) if self.is_wide else to_host(mixed)
        coef = mixed * self.inverse_scales[training_set][:, None]
        at_mean = np.einsum("i,ij->j", self.means[training_set], coef)
        return coef, params[:, -1] - at_mean
