"""Logistic regression along a path of penalties.

Each fit minimises  mean log-loss + α‖W‖²/2,  where the mean is weighted and W acts on
the centred, and by default standardised, columns of X. Fits to several columns of
labels and several folds take their steps together, so that a step is two matrix
products for them all.

A fit's parameters are one array with a row for each class: the weights along the axes
of a `Basis`, and then the intercept. The rows always add up to 0.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy.special import expit, softmax, xlogy

from ..._core._columns import TargetColumns, slices_of
from ..._core._linalg import reciprocal
from ..._core._memory import float64_bytes
from ..._core._rows import BLOCK_SIZE, is_worth_keeping
from ..._core._statistics import LayerStatistics
from ..._core._types import Array, Split
from .._linear_map import LinearFit, Penalty, is_improving_at_edge
from ._lbfgs import HISTORY, Descent, Evaluation
from ._logistic_basis import Basis
from ._logistic_rows import Labels, Loss, TrainingRows

# The share of the loss that a fit may leave ungained, by its precision.
TOLERANCES = {"float64": 1e-18, "float32": 1e-10}
# Fits of which only the classes or the ranks are scored need no exact probabilities.
ROUGH_TOLERANCES = {"float64": 1e-15, "float32": 1e-5}
# The fits that only choose alpha may be rougher still.
SEARCH_TOLERANCES = {"float64": 1e-6, "float32": 1e-4}

# A search stops lowering alpha once the held-out loss is this many times its least.
HOPELESS_LOSS_RATIO = 1.1

# The share of the labels' entropy, gained in the grid's last step, that counts as
# "still improving". Classes that can be separated gain a little at every step.
LOGISTIC_EDGE_GAIN = 0.05

# Gives each class's factor, from a column's number and its classes' total weights.
ClassFactors: TypeAlias = Callable[[int, Array], Array]

# Those factors, for each column of labels and each training set.
Factors: TypeAlias = Mapping[tuple[int, int], Array]


class _Sums(NamedTuple):
    """One problem's weighted sums over rows."""

    loss: float
    gradient: Array  # by the parameters
    curvature: Array  # (n_classes,)


@dataclass(eq=False)
class _Problem:
    """One column of labels on one training set, with its latest solution."""

    labels: Labels
    shares: Array  # of the fitted classes, in the total weight
    weight: float
    params: Array
    converged: bool = True

    def evaluate(
        self, params: Array, alpha: float, sums: _Sums, variances: Array
    ) -> Evaluation:
        """Return the objective at `params`, given their sums along the axes."""
        # Two classes have the weights −w/2 and w/2 here, and the penalty is on w.
        strength = 2 * alpha if len(params) == 2 else alpha
        coef = params[:, :-1]
        loss = sums.loss / self.weight + strength * np.square(coef).sum() / 2
        gradient = sums.gradient / self.weight
        gradient[:, :-1] += strength * coef

        # The Hessian is near that of the classes times the covariance of the features.
        curvature = sums.curvature / self.weight + 1e-12
        diagonal = np.column_stack(
            [np.outer(curvature, variances) + strength, curvature]
        )

        def precondition(vector: Array) -> Array:
            scaled = vector / diagonal
            return scaled - scaled.mean(axis=0)

        return Evaluation(float(loss), gradient, precondition)


def logistic_memory(n_rows: int, width: int, n_columns: int, n_folds: int) -> float:
    """Estimate the bytes that a fit takes, with `n_folds` to choose alpha on."""
    size = min(n_rows, width)
    n_square_matrices = 6
    n_feature_copies = 3 if is_worth_keeping(n_rows, size) else 0
    n_parameter_copies = 2 * HISTORY + n_folds + 12
    n_output_copies = 3  # for one block of rows
    return float64_bytes(
        n_square_matrices * size**2
        + n_feature_copies * n_rows * size
        + (n_parameter_copies * (size + 1) + 2 * width) * n_columns
        + n_output_copies * min(n_rows * n_columns, BLOCK_SIZE)
    )


def fit_logistic(
    layer: LayerStatistics,
    Y: TargetColumns,
    penalty: Penalty,
    sets: Sequence[Array],
    *,
    class_factors: ClassFactors,
    splits: Sequence[Split] = (),
    is_rough: bool = False,
) -> list[list[LinearFit]]:
    """Fit each column of labels on each set of rows, or raise `SetsDiffer`.

    With several alphas there is one set, and the best over `splits` is chosen. The
    splits hold positions within that set, and share its standardisation.
    """
    basis = Basis(layer, np.hstack(Y.parts), penalty, sets)
    n_classes = np.repeat(Y.n_classes, [part.shape[1] for part in Y.parts])
    factors = {
        (column, number): class_factors(
            column, basis.training.class_totals(column, number, k)
        )
        for number in range(len(sets))
        for column, k in enumerate(n_classes)
    }
    problems = _pose(basis, basis.training, factors)
    losses = np.zeros((len(penalty.alphas), len(problems)))
    if len(penalty.alphas) > 1:
        losses = _held_out_losses(basis, factors, penalty.alphas, splits)
    best = len(losses) - 1 - losses[::-1].argmin(axis=0)  # ties: the simpler fit
    alphas = penalty.alphas[best]
    tolerances = ROUGH_TOLERANCES if is_rough else TOLERANCES
    _minimise(basis, basis.training, problems, alphas, tolerances)

    all_fits = []
    for number, rows in enumerate(sets):
        numbers = range(number * len(n_classes), (number + 1) * len(n_classes))
        params = [problems[i].params for i in numbers]
        coef, intercept = basis.to_input_units(np.vstack(params), number)
        fits = []
        for i, classes in zip(numbers, slices_of(map(len, params)), strict=True):
            problem = problems[i]
            entropy = -xlogy(problem.shares, problem.shares).sum()
            margin = LOGISTIC_EDGE_GAIN * entropy + len(problem.shares) / len(rows)
            fits.append(
                LinearFit(
                    *_for_all_classes(
                        coef[:, classes], intercept[classes], problem.labels
                    ),
                    alpha=float(alphas[i]),
                    at_edge=is_improving_at_edge(losses[:, i], best[i], margin),
                    error=float(losses[best[i], i]),
                    converged=problem.converged,
                )
            )
        all_fits.append(fits)
    return all_fits


def _pose(basis: Basis, training: TrainingRows, factors: Factors) -> list[_Problem]:
    """Return a problem for each column and set, solved as if there were no features."""
    problems = []
    for (column, number), factor in factors.items():
        totals = factor * training.class_totals(column, number, len(factor))
        if not totals.any():  # a fold that holds only rows of no weight
            totals[0] = 1
        is_fitted = totals > 0
        places = np.where(is_fitted, is_fitted.cumsum() - 1, -1)
        shares = totals[is_fitted] / totals.sum()
        params = np.zeros((len(shares), len(basis.variances) + 1))
        params[:, -1] = np.log(shares) - np.log(shares).mean()
        labels = Labels(column, number, places, factor * is_fitted)
        problems.append(_Problem(labels, shares, totals.sum(), params))
    return problems


def _sum_over_rows(loss: Loss, params: list[Array]) -> list[_Sums]:
    """Return each fit's sums at its entry of `params`."""
    # Only differences between classes matter, which saves one output in each fit.
    relative = [of_target[1:] - of_target[0] for of_target in params]
    sums = loss(np.vstack(relative))
    gradients = sums.gradient
    parts = zip(
        sums.loss,
        slices_of(map(len, relative)),
        slices_of(map(len, params)),
        strict=True,
    )
    return [
        _Sums(
            fit_loss,
            np.vstack([-gradients[outputs].sum(axis=0), gradients[outputs]]),
            sums.curvature[classes],
        )
        for fit_loss, outputs, classes in parts
    ]


def _minimise(
    basis: Basis,
    training: TrainingRows,
    problems: Sequence[_Problem],
    alphas: Array,
    tolerances: Mapping[str, float],
) -> None:
    """Solve each problem at its alpha, starting from its latest solution."""
    tolerance = tolerances[training.features.dtype.name]
    descents = [Descent(problem.params, tolerance) for problem in problems]
    while going := [i for i, descent in enumerate(descents) if not descent.is_done]:
        labels = [problems[i].labels for i in going]
        loss = basis.loss_of(training, labels)
        while not any(descents[i].is_done for i in going):
            trials = [descents[i].trial for i in going]
            all_sums = _sum_over_rows(loss, trials)
            for i, trial, sums in zip(going, trials, all_sums, strict=True):
                found = problems[i].evaluate(trial, alphas[i], sums, basis.variances)
                descents[i].report(found)
    for problem, descent in zip(problems, descents, strict=True):
        problem.params = descent.point
        problem.converged = descent.converged


def _held_out_losses(
    basis: Basis, factors: Factors, alphas: Array, splits: Sequence[Split]
) -> Array:
    """Return the mean held-out loss, (n_alphas, n_columns); infinite where not tried.

    Rows of a class that a fold has not seen cost the same at any alpha, so they add
    nothing.
    """
    folds = [_pose(basis, basis.training.select(train), factors) for train, _ in splits]
    held_weights = np.zeros(len(factors))
    for _, test in splits:
        held = basis.training.select(test)
        for (column, _), factor in factors.items():
            held_weights[column] += factor @ held.class_totals(column, 0, len(factor))

    losses = np.full((len(alphas), len(factors)), np.inf)
    going = np.arange(len(factors))
    for i in reversed(range(len(alphas))):
        total = np.zeros(len(going))
        for (train, test), all_problems in zip(splits, folds, strict=True):
            problems = [all_problems[column] for column in going]
            same_alpha = np.full(len(going), alphas[i])
            training = basis.training.select(train)
            _minimise(basis, training, problems, same_alpha, SEARCH_TOLERANCES)
            solutions = [problem.params for problem in problems]
            labels = [problem.labels for problem in problems]
            held_out_loss = basis.loss_of(basis.training.select(test), labels)
            sums = _sum_over_rows(held_out_loss, solutions)
            total += [of_fit.loss for of_fit in sums]
        losses[i, going] = total * reciprocal(held_weights[going])
        least = losses[:, going].min(axis=0)
        going = going[losses[i, going] <= HOPELESS_LOSS_RATIO * least]
        if not len(going):
            break
    return losses


def _for_all_classes(
    coef: Array, intercept: Array, labels: Labels
) -> tuple[Array, Array]:
    """Give unseen classes a logit of minus infinity, and two classes one column."""
    is_fitted = labels.places >= 0
    all_coef = np.zeros((len(coef), len(is_fitted)))
    all_coef[:, is_fitted] = coef
    all_intercept = np.full(len(is_fitted), -np.inf)
    all_intercept[is_fitted] = intercept
    if len(is_fitted) == 2:
        return np.diff(all_coef), np.diff(all_intercept)
    return all_coef, all_intercept


def probabilities_of(logits: Array) -> Array:
    """Return each class's probability; a single column is the second class's logit."""
    if logits.shape[1] == 1:
        return expit(np.hstack([-logits, logits]))
    return softmax(logits, axis=1)
