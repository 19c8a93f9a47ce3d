"""Fit the multinomial model of a readout, and choose its penalty by the evidence.

The logits are ``slope * outputs + along_axes @ mixture + intercept``. Penalties are the
precisions of normal priors, beside a log-loss that is summed over rows.

Parameters are one vector: the slope less 1, and then each class's mixture and
intercept. So outputs that are too small to be judged keep their order.
"""

from collections.abc import Callable
from copy import copy
from functools import cache, partial
from typing import Any, Self

import numpy as np
from scipy.linalg import block_diag, cho_factor, cho_solve

from ..._core._device import as_type, beside, dtype_of, namespace, to_device, to_host
from ..._core._linalg import dot_rows, lower_gram, matmul
from ..._core._rows import row_blocks
from ..._core._types import Array, Matrix
from ..logistic._lbfgs import Descent, Evaluation

SLOPE_PENALTY = 1e-3
# A slope alone expects logits of this size, so that lucky rows do not make it sure.
USUAL_LOGIT = 1.5
# The mixture's penalty starts here. It is settled once an update changes it by less
# than `SETTLED` times.
FIRST_PENALTY = 0.1
LEAST_PENALTY = 1e-8
SETTLED = 2.0
MAX_ROUNDS = 10

# The share of the loss that may be left ungained: in a round, and at the end.
ROUGH_TOLERANCE = 3e-3
TOLERANCE = 1e-4

# L-BFGS is quickest on most layers, and crawls on sharply ordered classes. After this
# many steps Newton's method takes over, if the Hessian is small enough.
MAX_QUICK_STEPS = 45
MAX_NEWTON_SIZE = 1024

# With fewer outputs, the host has finished a step before a device has been asked.
MIN_MOVED_OUTPUTS = 2**16


class LogLoss:
    """The summed log-loss of some rows. Its arrays have a column for each row.

    They lie on `device`. Parameters and all results are NumPy's.
    """

    def __init__(
        self,
        outputs: Array,
        along_axes: Array,
        codes: Array,
        weights: Array,
        device: Any = None,
    ) -> None:
        place = partial(to_device, device=device)
        ones = np.ones(len(codes), outputs.dtype)
        self.outputs = place(np.ascontiguousarray(outputs.T))
        self.inputs = place(np.vstack([along_axes.T, ones]))
        self.weights = place(weights.astype(outputs.dtype))
        self.own = place(codes), place(np.arange(len(codes)))  # each row's class

    def in_double_precision(self) -> Self:
        """Return the same loss, for logits that are too large for float32."""
        wide = copy(self)
        wide.outputs = as_type(self.outputs, float)
        wide.inputs = as_type(self.inputs, float)
        wide.weights = as_type(self.weights, float)
        return wide

    def _sums(self, factors: Matrix) -> Array:
        """Return the sum of each parameter's input, with a factor by class and row."""
        of_slope = float(dot_rows(factors, self.outputs).sum())
        return np.append(of_slope, to_host(matmul(factors, self.inputs.T)))

    def _evaluate(self, params: Array) -> tuple[Matrix, Matrix]:
        """Return the probabilities, and each row's loss."""
        xp = namespace(self.outputs)
        placed = beside(params.astype(dtype_of(self.outputs)), self.outputs)
        logits = (1 + placed[0]) * self.outputs
        matmul(placed[1:].reshape(len(logits), -1), self.inputs, add_to=logits)
        logits -= xp.max(logits, axis=0)
        of_own_class = logits[self.own]
        probabilities = xp.exp(logits, out=logits)
        totals = probabilities.sum(0)
        probabilities /= totals
        return probabilities, xp.log(totals) - of_own_class

    def value_and_gradient(self, params: Array) -> tuple[float, Array]:
        """Return the loss and its gradient."""
        errors, losses = self._evaluate(params)
        errors[self.own] -= 1
        errors *= self.weights
        return float(as_type(self.weights * losses, float).sum()), self._sums(errors)

    def _hessian_of_slope(self, probabilities: Matrix) -> Array:
        """Return the Hessian's first column."""
        gaps = self.outputs - (probabilities * self.outputs).sum(0)
        return self._sums(self.weights * probabilities * gaps)

    def curvature(self, params: Array) -> Array:
        """Return the diagonal of the Hessian."""
        probabilities = self._evaluate(params)[0]
        variances = self.weights * probabilities * (1 - probabilities)
        by_class = to_host(matmul(variances, self.inputs.T**2))
        return np.append(max(self._hessian_of_slope(probabilities)[0], 0), by_class)

    def hessian(self, params: Array) -> Array:
        """Return the Hessian, of which only the lower triangle is right."""
        probabilities = self._evaluate(params)[0]
        weighted = self.inputs * self.weights**0.5
        within = [
            lower_gram((weighted * of_class**0.5).T) for of_class in probabilities
        ]
        hessian = block_diag(0.0, *map(to_host, within))
        hessian[:, 0] = self._hessian_of_slope(probabilities)
        for rows in row_blocks(len(self.weights), len(params)):
            means = probabilities[:, None, rows] * weighted[:, rows]
            hessian[1:, 1:] -= to_host(lower_gram(means.reshape(len(params) - 1, -1).T))
        return hessian


def fit_multinomial(
    outputs: Array, along_axes: Array, codes: Array, weights: Array, device: Any = None
) -> tuple[float, Array]:
    """Return the slope, and each class's mixture and intercept as a row."""
    is_worth_moving = outputs.size >= MIN_MOVED_OUTPUTS
    loss = LogLoss(
        outputs, along_axes, codes, weights, device if is_worth_moving else None
    )
    shape = outputs.shape[1], along_axes.shape[1] + 1
    is_intercept = np.tile(np.arange(shape[1]) == shape[1] - 1, shape[0])
    is_mixture = np.append(False, ~is_intercept)
    params = np.zeros(len(is_mixture))
    params[1:][is_intercept] = np.log(np.bincount(codes, weights) / weights.sum())

    penalties = np.where(is_mixture, FIRST_PENALTY, 0)
    penalties[0] = SLOPE_PENALTY
    if not is_mixture.any():
        variance = np.average(np.square(outputs).sum(axis=1), weights=weights)
        penalties[0] += variance / USUAL_LOGIT**2
    minimiser = _Minimiser(loss, params)
    for tolerance in (ROUGH_TOLERANCE, TOLERANCE):
        for _ in range(MAX_ROUNDS):
            minimiser.run(penalties, tolerance)
            if not is_mixture.any():
                break
            old = penalties[1]
            new = _penalty_by_evidence(
                minimiser.params[is_mixture], minimiser.curvature()[is_mixture], old
            )
            penalties[is_mixture] = new
            if 1 / SETTLED < new / old < SETTLED:
                break
    return 1 + float(minimiser.params[0]), minimiser.params[1:].reshape(shape)


def _penalty_by_evidence(mixture: Array, curvature: Array, penalty: float) -> float:
    """Return how many weights the rows determine, over their sum of squares.

    This is the update of MacKay (1992), with a diagonal Hessian. One more weight, of
    the size that the first penalty expects, steadies the ratio.
    """
    n_determined = (curvature / (curvature + penalty)).sum()
    squares = np.square(mixture).sum()
    return max((n_determined + 1) / (squares + 1 / FIRST_PENALTY), LEAST_PENALTY)


class _Minimiser:
    """Minimises one loss under one set of penalties after another."""

    def __init__(self, loss: LogLoss, params: Array) -> None:
        self.loss = loss
        self.params = params
        self.uses_newton = False
        self._curvature: Array | None = None

    def curvature(self) -> Array:
        """Return the diagonal of the Hessian at `params`."""
        if self._curvature is None:
            self._curvature = self.loss.curvature(self.params)
        return self._curvature

    def run(self, penalties: Array, tolerance: float) -> None:
        """Move `params` to the least penalised loss."""
        if not self.uses_newton:
            diagonal = self.curvature() + np.maximum(penalties, LEAST_PENALTY)
            descent = Descent(self.params[None], tolerance)
            is_small = len(self.params) <= MAX_NEWTON_SIZE
            limit = MAX_QUICK_STEPS if is_small else np.inf
            self._descend(descent, penalties, lambda _: lambda v: v / diagonal, limit)
            if descent.is_done:
                return
            self.uses_newton = True
            self.loss = self.loss.in_double_precision()
        descent = Descent(self.params[None], tolerance, history=0)
        self._descend(descent, penalties, partial(self._newton, penalties), np.inf)

    def _newton(self, penalties: Array, params: Array) -> Callable[[Array], Array]:
        @cache
        def factor() -> tuple[Array, bool]:
            hessian = self.loss.hessian(params)
            # Adding one number to all intercepts changes nothing, so it is singular.
            least = LEAST_PENALTY * hessian.diagonal().max()
            hessian += np.diag(np.where(penalties > 0, penalties, least))
            return cho_factor(hessian, lower=True)

        return lambda gradient: cho_solve(factor(), gradient[0])[None]

    def _descend(
        self,
        descent: Descent,
        penalties: Array,
        preconditioner_at: Callable[[Array], Callable[[Array], Array]],
        max_steps: float,
    ) -> None:
        n_steps = 0
        while not descent.is_done and n_steps < max_steps:
            trial = descent.trial[0]
            value, gradient = self.loss.value_and_gradient(trial)
            value += (penalties * np.square(trial)).sum() / 2
            gradient = gradient + penalties * trial
            descent.report(Evaluation(value, gradient[None], preconditioner_at(trial)))
            n_steps += 1
        self.params = descent.point[0]
        self._curvature = None
