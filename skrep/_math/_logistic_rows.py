"""A logistic probe's training rows, in a basis in which their covariance is diagonal.

Large layers stay where they are, and each step of the solver reads them in blocks.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from ._cpu._blas import lower_gram, matmul, mirror
from ._hsic import reciprocal
from ._linear import Penalty, is_wide, standardised_columns
from ._moments import centre, moments_of
from ._pca import leading_eigen
from ._rows import derive, is_worth_keeping, reduce_rows, row_blocks
from ._types import Array, Rows

# Below this many values, float32 saves too little time to be worth its rounding.
MIN_SINGLE_PRECISION_SIZE = 2**20


class Labels(NamedTuple):
    """One column of class codes, and how its classes enter a fit."""

    column: int
    # (n_classes,): each class's place among those that are fitted, or -1.
    places: Array
    # (n_classes,): the factor on each class's rows; 0 for a class that is not fitted.
    factors: Array


class LossSums(NamedTuple):
    """Weighted sums over rows, for several fits with their classes side by side."""

    loss: Array  # (n_fits,)
    by_feature: Array  # (n_outputs, n_features): the gradient by the weights
    by_intercept: Array  # (n_outputs,)
    curvature: Array  # (n_outputs,): p(1 − p), the diagonal of the classes' Hessian


@dataclass(frozen=True, eq=False)
class TrainingRows:
    """Features, class codes and weights, of which `rows` count; None is all."""

    features: Rows
    codes: Array  # (n, n_columns)
    weights: Array  # (n,)
    rows: Array | None

    def select(self, positions: Array) -> "TrainingRows":
        """Return the rows at some positions among those that count."""
        rows = positions if self.rows is None else self.rows[positions]
        if not isinstance(self.features, np.ndarray):
            return replace(self, rows=rows)
        return TrainingRows(
            self.features[rows], self.codes[rows], self.weights[rows], None
        )

    def class_totals(self, column: int, n_classes: int) -> Array:
        """Return the total weight of each class."""
        rows = slice(None) if self.rows is None else self.rows
        return np.bincount(self.codes[rows, column], self.weights[rows], n_classes)

    def sums(self, labels: Sequence[Labels], coef: Array, intercept: Array) -> LossSums:
        """Return the loss of several fits and its derivatives, from one pass."""
        job = partial(
            _loss_sums,
            labels=labels,
            coef=coef.astype(self.features.dtype),
            intercept=intercept.astype(self.features.dtype),
        )
        views = [self.features, self.codes, self.weights]
        return reduce_rows(views, [(job, self.rows)], _add_sums)[0]


class Basis:
    """The principal axes of a standardised training set, and its rows along them."""

    def __init__(
        self,
        X: Rows,
        codes: Array,
        penalty: Penalty,
        rows: Array,
        weights: Array | None,
    ) -> None:
        self.X = X
        self.rows = rows
        self.is_wide = is_wide(X, rows)
        is_large = len(rows) * X.shape[1] >= MIN_SINGLE_PRECISION_SIZE
        dtype = penalty.dtype(X, rows) if is_large else np.float64
        moments = moments_of(
            [X],
            [] if self.is_wide else [(0, 0)],
            rows,
            weights=weights,
            dtype=dtype,
            extremes=penalty.is_robust,
        )
        self.mean = moments.means[0]
        self.inverse_scale = penalty.inverse_scale(moments)
        weights = np.ones(X.shape[0]) if weights is None else weights
        # Weights of about 1 keep float32 sums in range.
        weights = weights / weights[rows].mean()

        if self.is_wide:
            features = self._diagonalise_kernel(weights[rows])
            self.training = TrainingRows(features, codes[rows], weights[rows], None)
            return
        covariance = moments.products[0, 0] * self.inverse_scale / moments.weight
        covariance *= self.inverse_scale[:, None]
        variances, self.axes = linalg.eigh(covariance, driver="evd")
        self.variances = np.maximum(variances, 0)
        standardise = partial(
            _standardise, mean=self.mean, scale=self.inverse_scale, dtype=dtype
        )
        if isinstance(X, np.ndarray) and is_worth_keeping(len(rows), X.shape[1]):
            features = derive(standardise, [X[rows]], X.shape[1], dtype)
            self.training = TrainingRows(features, codes[rows], weights[rows], None)
        else:
            features = derive(standardise, [X], X.shape[1], dtype)
            self.training = TrainingRows(features, codes, weights, rows)

    def _column_blocks(self) -> Iterator[Array]:
        return standardised_columns(self.X, self.rows, self.mean, self.inverse_scale)

    def _diagonalise_kernel(self, weights: Array) -> Array:
        """Return the coordinates of the rows, which span fewer axes than X has."""
        kernel = np.zeros((len(self.rows), len(self.rows)))
        for Z in self._column_blocks():
            kernel += lower_gram(Z.T)
        roots = np.sqrt(weights / weights.sum())[:, None]
        variances, vectors = leading_eigen(kernel * roots * roots.T, len(kernel))
        rank = max(np.count_nonzero(variances), 1)
        self.variances = variances[:rank]
        # Each axis is this mixture of the standardised rows.
        self.axes = roots * vectors[:, :rank] * np.sqrt(reciprocal(self.variances))
        return matmul(mirror(kernel), self.axes)

    def to_features(self, coef: Array) -> Array:
        """Turn weights along the axes into weights on the training features."""
        return coef if self.is_wide else matmul(coef, self.axes.T)

    def to_axes(self, gradient: Array) -> Array:
        """Turn a gradient by the features' weights into one along the axes."""
        return gradient if self.is_wide else matmul(gradient, self.axes)

    def to_input_units(self, coef: Array) -> Array:
        """Turn weights along the axes into weights on X, of shape (d, n_outputs)."""
        mixed = matmul(self.axes, coef.T)
        if self.is_wide:
            mixed = np.vstack([matmul(Z.T, mixed) for Z in self._column_blocks()])
        return mixed * self.inverse_scale[:, None]


def _standardise(block: Array, mean: Array, scale: Array, dtype: Any) -> Array:
    centred = centre(block, mean, dtype)
    centred *= scale.astype(dtype)
    return centred


def _loss_sums(
    features: Rows,
    codes: Array,
    weights: Array,
    *,
    rows: Array | None,
    labels: Sequence[Labels],
    coef: Array,
    intercept: Array,
) -> LossSums:
    total = LossSums(
        np.zeros(len(labels)), np.zeros(coef.shape), *np.zeros((2, len(coef)))
    )
    for block in row_blocks(len(codes), sum(coef.shape), rows):
        Z = np.asarray(features[block])
        # A row for each class of each fit. They turn into the residuals in place.
        outputs = np.ascontiguousarray(matmul(coef, Z.T))
        outputs += intercept[:, None]
        own = slice(0)
        for i, (column, places, factors) in enumerate(labels):
            own = slice(own.stop, own.stop + places.max() + 1)
            truth = codes[block, column]
            row_weights = (weights[block] * factors[truth]).astype(Z.dtype)
            loss, curvature = _to_residuals(outputs[own], places[truth], row_weights)
            total.loss[i] += loss
            total.curvature[own] += curvature
        total.by_feature[:] += matmul(Z.T, outputs.T).T
        total.by_intercept[:] += outputs.sum(axis=1, dtype=float)
    return total


def _to_residuals(logits: Array, truth: Array, weights: Array) -> tuple[float, Array]:
    """Overwrite logits with weighted residuals, and return the loss and curvature."""
    at_truth = (truth, np.arange(len(truth)))
    logits -= logits.max(axis=0)
    true_logits = logits[at_truth]
    # A lower logit would give a subnormal number, and those are slow to multiply.
    probabilities = np.exp(np.maximum(logits, -50, out=logits), out=logits)
    totals = probabilities.sum(axis=0)
    loss = (weights * (np.log(totals) - true_logits)).sum(dtype=float)
    probabilities /= totals
    curvature = np.einsum("kn,kn,n->k", probabilities, 1 - probabilities, weights)
    probabilities[at_truth] -= 1
    probabilities *= weights
    return float(loss), curvature


def _add_sums(parts: Sequence[LossSums]) -> LossSums:
    return LossSums(*(np.sum(field, axis=0) for field in zip(*parts, strict=True)))
