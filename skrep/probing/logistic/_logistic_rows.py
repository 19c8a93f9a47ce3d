"""Sum the log-loss of many logistic fits, and its derivatives, in one pass over rows.

Large layers stay where they are, and each step of the solver reads them in blocks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..._core._columns import slices_of
from ..._core._device import (
    as_type,
    beside,
    device_of,
    dtype_of,
    is_accelerator,
    is_tensor,
    namespace,
    to_device,
    to_host,
    zeros,
)
from ..._core._linalg import dot_rows, matmul
from ..._core._rows import blocks_of, is_in_memory, read, reduce_rows
from ..._core._types import Array, Matrix, Rows

# On the CPU, fits with this many classes in all are evaluated at a time, in the cache.
CLASSES_AT_A_TIME = 64

# For up to this many outputs, BLAS is faster with the rows as the left factor.
FEW_OUTPUTS = 64


class Labels(NamedTuple):
    """One column of class codes on one training set, and how its classes count."""

    column: int
    training_set: int
    # (n_classes,): each class's place among those that are fitted, or -1.
    places: Array
    # (n_classes,): the factor on each class's rows; 0 for a class that is not fitted.
    factors: Array


class LossSums(NamedTuple):
    """Weighted sums over rows, for several fits with their classes side by side.

    A fit's first class has no output. Its logit is 0, and the others' are relative.
    """

    loss: Matrix  # (n_fits,)
    gradient: Matrix  # (n_outputs, n_features + 1): by the weights and the intercept
    curvature: Matrix  # (n_outputs + n_fits,): p(1 − p), for the first classes too

    def in_host(self) -> "LossSums":
        """Return the sums as arrays, which come from a device in one copy."""
        if not is_tensor(self.loss):
            return self
        flat = to_host(namespace(self.loss).concat(self, axis=None))
        places = slices_of(prod(sums.shape) for sums in self)
        pairs = zip(places, self, strict=True)
        return LossSums(*(flat[place].reshape(sums.shape) for place, sums in pairs))


# Maps each output's weights and intercept, as one row, to the sums.
Loss = Callable[[Matrix], LossSums]


@dataclass(frozen=True, eq=False)
class TrainingRows:
    """Features, class codes and weights, of which `rows` count; None is all."""

    features: Rows
    codes: Array  # (n, n_columns)
    weights: Array  # (n, n_sets); 0 for a row that is not in a training set
    rows: Array | None

    def select(self, positions: Array) -> "TrainingRows":
        """Return the rows at some positions among those that count."""
        rows = positions if self.rows is None else self.rows[positions]
        if not is_in_memory(self.features):
            return replace(self, rows=rows)
        features = self.features[rows]
        return TrainingRows(features, self.codes[rows], self.weights[rows], None)

    def class_totals(self, column: int, training_set: int, n_classes: int) -> Array:
        """Return the total weight of each class."""
        rows = slice(None) if self.rows is None else self.rows
        return np.bincount(
            self.codes[rows, column], self.weights[rows, training_set], n_classes
        )

    def loss_of(self, labels: Sequence[Labels]) -> Loss:
        """Return the function that gives the loss of some fits, in one pass.

        If the features are on the device, the labels move there once, for all calls.
        """
        dtype = self.features.dtype
        device = device_of(self.features)
        views = [self.features, self.codes, self.weights]
        if self.rows is None:
            views[1] = to_device(self.codes, device)
            views[2] = to_device(self.weights.astype(dtype), device)
        by_size = _fits_by_size(labels, at_once=is_accelerator(device))
        by_size = [alike.moved(device, dtype) for alike in by_size]

        def sums(params: Matrix) -> LossSums:
            job = partial(_loss_sums, by_size=by_size, params=as_type(params, dtype))
            return reduce_rows(views, [(job, self.rows)], _add_sums)[0]

        return sums


class _Alike(NamedTuple):
    """Fits that have equally many classes, and so are evaluated as one array."""

    fits: Array
    outputs: Array  # (n_fits, n_classes - 1): their rows among all outputs
    classes: Array  # (n_fits, n_classes): their entries among all curvatures
    columns: Array
    training_sets: Array
    starts: Array  # (n_fits, 1): where each fit's classes begin in the next two
    places: Array
    factors: Array

    def moved(self, device: Any, dtype: Any) -> "_Alike":
        """Return the same on a device, with its factors in `dtype`."""
        arrays = self._replace(factors=self.factors.astype(dtype))
        return _Alike(*(to_device(array, device) for array in arrays))


def _fits_by_size(labels: Sequence[Labels], *, at_once: bool) -> list[_Alike]:
    sizes = np.array([of_fit.places.max() + 1 for of_fit in labels])
    max_classes = sizes.sum() if at_once else CLASSES_AT_A_TIME
    first_classes = sizes.cumsum() - sizes
    found = []
    batches = []
    for size in np.unique(sizes):
        fits = np.flatnonzero(sizes == size)
        step = max(max_classes // size, 1)
        batches += [fits[start : start + step] for start in range(0, len(fits), step)]
    for fits in batches:
        size = sizes[fits[0]]
        their_labels = [labels[i] for i in fits.tolist()]
        lengths = np.array([len(fit.places) for fit in their_labels])
        found.append(
            _Alike(
                fits,
                (first_classes[fits] - fits)[:, None] + np.arange(size - 1),
                first_classes[fits, None] + np.arange(size),
                np.array([fit.column for fit in their_labels]),
                np.array([fit.training_set for fit in their_labels]),
                (lengths.cumsum() - lengths)[:, None],
                np.maximum(np.concatenate([fit.places for fit in their_labels]), 0),
                np.concatenate([fit.factors for fit in their_labels]),
            )
        )
    return found


def _loss_sums(
    features: Rows,
    codes: Any,
    weights: Any,
    *,
    rows: Array | None,
    by_size: Sequence[_Alike],
    params: Matrix,
) -> LossSums:
    """Return the sums for some rows. Each row of `params` ends in its intercept."""
    dtype = dtype_of(params)
    n_outputs = len(params)
    n_fits = sum(len(alike.fits) for alike in by_size)
    coef, intercept = params[:, :-1], params[:, -1:]
    shapes = [n_fits, params.shape, n_outputs + n_fits]
    total = LossSums(*(zeros(shape, device=device_of(params)) for shape in shapes))
    for block in blocks_of(features, rows, sum(coef.shape)):
        Z = read(features[block])
        block_codes = beside(codes[block], Z).T
        block_weights = beside(as_type(weights[block], dtype), Z).T
        # A row for each output of each fit. They turn into the residuals in place.
        outputs = _logits(coef, Z)
        outputs += intercept
        for alike in by_size:
            classes = block_codes[alike.columns] + alike.starts
            row_weights = block_weights[alike.training_sets] * alike.factors[classes]
            loss, curvature, outputs[alike.outputs] = _residuals(
                outputs[alike.outputs],
                alike.places[classes],
                row_weights,
            )
            total.loss[alike.fits] += loss
            total.curvature[alike.classes] += curvature
        if n_outputs:
            total.gradient[:, :-1] += matmul(Z.T, outputs.T).T
            total.gradient[:, -1] += outputs.sum(1)
    return total


def _logits(coef: Any, Z: Any) -> Any:
    if not len(coef):  # every fit has a single class
        return Z.T[:0]
    if len(coef) > FEW_OUTPUTS or is_tensor(Z):
        return matmul(coef, Z.T)
    return np.ascontiguousarray(matmul(Z, coef.T).T)


def _residuals(outputs: Any, truth: Any, weights: Any) -> tuple[Any, Any, Any]:
    """Return each fit's loss and curvature, and the weighted residuals of its outputs.

    `outputs` has the shape (n_fits, n_classes - 1, n_rows), and the others lack its
    middle axis.
    """
    xp = namespace(outputs)
    if outputs.shape[1] == 1:
        return _binary_residuals(outputs[:, 0], truth, weights)
    logits = xp.concat([xp.zeros_like(weights)[:, None], outputs], axis=1)
    n_fits, n_classes, n_rows = logits.shape
    logits -= xp.max(logits, axis=1, keepdims=True)
    count = partial(xp.arange, device=truth.device)
    at_truth = (count(n_fits)[:, None] * n_classes + truth) * n_rows + count(n_rows)
    true_logits = logits.reshape(-1)[at_truth]
    # A lower logit would give a subnormal number, and those are slow to multiply.
    probabilities = xp.exp(logits.clip(min=-50), out=logits)
    totals = probabilities.sum(1)
    loss = (weights * (xp.log(totals) - true_logits)).sum(1)
    probabilities /= totals[:, None]
    residuals = probabilities * weights[:, None]
    curvature = dot_rows(residuals, 1 - probabilities)
    residuals.reshape(-1)[at_truth] -= weights
    return loss, curvature, residuals[:, 1:]


def _binary_residuals(logits: Any, truth: Any, weights: Any) -> tuple[Any, Any, Any]:
    """Do what `_residuals` does for two classes, in half of the operations."""
    xp = namespace(logits)
    signs = 1 - 2 * as_type(truth, dtype_of(logits))
    wrongness = logits * signs  # the logit of the wrong class
    smaller = xp.exp((-xp.abs(logits)).clip(min=-50))
    loss = dot_rows(weights, xp.log1p(smaller) + wrongness.clip(min=0))
    larger = 1 / (1 + smaller)
    smaller *= larger
    curvature = dot_rows(weights, smaller * larger)
    residuals = xp.where(wrongness > 0, larger, smaller) * (signs * weights)
    return loss, curvature[:, None], residuals[:, None]


def _add_sums(parts: Sequence[LossSums]) -> LossSums:
    return LossSums(*map(sum, zip(*parts, strict=True)))
