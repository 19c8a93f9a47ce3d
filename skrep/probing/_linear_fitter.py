"""Fit a linear probe to many targets at once, reading the layer in blocks.

An estimator's ``fit`` and a whole study go through the same `LinearFitter.solve`, so
their results agree.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone
from sklearn.utils import compute_sample_weight
from sklearn.utils.validation import validate_data

from .._core._columns import TargetColumns, pick_class, slices_of
from .._core._linalg import reciprocal
from .._core._memory import float64_bytes
from .._core._progress import inner_progress
from .._core._statistics import LayerStatistics
from .._core._types import Array, Split
from .._inputs._arrays import (
    IN_BLOCKS,
    check_features,
    check_n_rows,
    check_row_order,
    unchanged_on_error,
)
from .._inputs._labels import (
    as_array,
    check_groups,
    check_weights,
    groups_of,
    require_y,
)
from .._inputs._targets import Target, as_columns
from .._study._predictions import FoldModel, Outputs, Request
from .._study.design._folds import make_splits
from .._study.design._plan import Plan
from .._study.metrics._outputs import OutputKind
from ..exceptions import Caution, prefixed, warn_of
from ._linear_map import LinearFit, Penalty, apply_map
from ._linear_probe import AlphaSearch, LinearProbe
from .logistic._logistic_solver import probabilities_of

AT_EDGE = Caution(
    "alpha_at_edge",
    "Alpha is at the edge of its grid and the score is still improving there. Pass a "
    "probe with wider alphas.",
)
NOT_CONVERGED = Caution(
    "not_converged",
    "The logistic fit has not converged. Pass a probe with a larger alpha.",
)


# Given columns are scaled by each of these, so their penalty may be from 100 times that
# of the layer down to a ten-thousandth of it.
GIVEN_BOOSTS = (1.0, 0.1, 10.0, 100.0)


class Training(NamedTuple):
    """The rows that one fit learns from. Weights and groups cover all rows."""

    rows: Array
    groups: Array | None = None
    weights: Array | None = None

    def weights_of(self, rows: Array) -> Array:
        """Return the weights of some rows."""
        return np.ones(len(rows)) if self.weights is None else self.weights[rows]


class LinearModel:
    """The linear maps of one fold, for all the columns of a plan."""

    def __init__(self, plan: Plan, fits: Sequence[LinearFit]) -> None:
        self.coef = np.hstack([fit.coef for fit in fits])
        self.intercept = np.hstack([fit.intercept for fit in fits])
        self.n_classes = {task.name: task.target.n_classes for task in plan.tasks}
        widths = {
            (task.name, column): task.target.width
            for task in plan.tasks
            for column in range(task.answers.shape[1])
        }
        self.slices = dict(zip(widths, slices_of(widths.values()), strict=True))
        is_real = np.repeat([not column for _, column in widths], [*widths.values()])
        starts = [columns.start for columns in plan.columns.slices]
        real = list(compress(fits, is_real[starts]))
        self.cautions: Collection[Caution] = cautions_of(real)
        self.n_weights = np.count_nonzero(self.coef.any(axis=1))  # no dead unit has one

    def predict(self, block: Array, requests: Sequence[Request]) -> Outputs:
        """Return the outputs for some rows."""
        all_outputs = apply_map(block, self.coef, self.intercept)
        found = {}
        for request in requests:
            if request.target not in self.n_classes:
                continue
            outputs = all_outputs[:, self.slices[request.target, request.column]]
            n_classes = self.n_classes[request.target]
            if request.kind == "probabilities":
                found[request] = probabilities_of(outputs)
            elif request.kind == "scores":
                found[request] = outputs
            elif n_classes:
                found[request] = pick_class(outputs, n_classes).astype(np.int32)
            else:
                found[request] = outputs[:, 0] if outputs.shape[1] == 1 else outputs
        return found


def classes_of_columns(plan: Plan) -> list[Array | None]:
    """Return the labels of each target in `Plan.columns`."""
    parts = zip(plan.tasks, plan.columns.parts, strict=True)
    return [task.target.classes for task, part in parts for _ in part[0]]


def cautions_of(fits: Sequence[LinearFit]) -> list[Caution]:
    """Return what went wrong in any of the fits."""
    cautions = []
    if any(fit.at_edge for fit in fits):
        cautions.append(AT_EDGE)
    if not all(fit.converged for fit in fits):
        cautions.append(NOT_CONVERGED)
    return cautions


def _without_moments(fits: Sequence[LinearFit]) -> list[LinearFit]:
    """Drop the d × d matrices, which only a later batch would need."""
    return [replace(fit, moments=None) for fit in fits]


def _by_column(fit: LinearFit) -> list[LinearFit]:
    """Return the fit of an angle as one for its cosine, and one for its sine."""
    return [
        replace(fit, coef=fit.coef[:, [j]], intercept=fit.intercept[[j]])
        for j in range(len(fit.intercept))
    ]


def _least_errors(by_penalty: Sequence[Sequence[LinearFit]]) -> list[LinearFit]:
    """Return the best of several fits for each target."""
    return [
        min(fits, key=lambda fit: fit.error) for fits in zip(*by_penalty, strict=True)
    ]


class LinearFitter:
    """The options of a linear probe. Subclasses solve for its weights."""

    offers: Collection[OutputKind]
    keeps = IN_BLOCKS

    def __init__(self, probe: LinearProbe, penalty: Penalty) -> None:
        self.probe = probe
        self.penalty = penalty
        # The penalties that a study tries. Each fit keeps the one with the least error.
        self.candidates = [self]
        self.is_search = isinstance(probe, AlphaSearch)
        self.cv = probe.cv if self.is_search else None
        self.class_weight = getattr(probe, "class_weight", None)
        is_balanced = (
            isinstance(self.class_weight, str) and self.class_weight == "balanced"
        )
        if not (is_balanced or isinstance(self.class_weight, Mapping | None)):
            raise ValueError(
                "class_weight must be None, 'balanced' or a dict, got "
                f"{self.class_weight!r}."
            )

    def with_given(self, n_given: int, width: int) -> "LinearFitter":
        """Return the fitter that also chooses a penalty for a layer's last columns."""
        if not (self.is_search and 0 < n_given < width):
            return self
        fitter = copy(self)
        fitter.candidates = [copy(self) for _ in GIVEN_BOOSTS]
        for candidate, boost in zip(fitter.candidates, GIVEN_BOOSTS, strict=True):
            candidate.penalty = replace(self.penalty, n_given=n_given, boost=boost)
        return fitter

    def solve_memory(self, n_rows: int, width: int, Y: TargetColumns) -> float:
        """Estimate the bytes that `solve` takes."""
        raise NotImplementedError

    def default_splits(self, n_rows: int, groups: Array | None) -> list[Split]:
        """Return the folds that choose alpha when the probe has no ``cv``."""
        raise NotImplementedError

    def solve_together(
        self,
        layer: LayerStatistics,
        Y: TargetColumns,
        classes: Sequence[Any],
        training: Training,
    ) -> list[LinearFit]:
        """Do what `solve` does, for targets that can share all the work."""
        raise NotImplementedError

    def can_share(self, Y: TargetColumns) -> bool:
        """Tell whether several targets can be solved together."""
        return self.cv is None or not any(Y.n_classes)  # cv may stratify by each

    def solve(
        self,
        layer: LayerStatistics,
        Y: TargetColumns,
        classes: Sequence[Any],
        training: Training,
    ) -> list[LinearFit]:
        """Return the fit of each target in Y, whose labels are in `classes`."""
        if self.can_share(Y):
            return self.solve_together(layer, Y, classes, training)
        return [
            self.solve_together(layer, alone, [labels], training)[0]
            for alone, labels in zip(Y.each_target(), classes, strict=True)
        ]

    def inner_splits(self, Y: TargetColumns, training: Training) -> list[Split]:
        """Return the folds that choose alpha, as positions in the training rows."""
        if not self.is_search:
            return []
        groups = groups_of(training.groups, training.rows)
        if self.cv is None:
            splits = self.default_splits(len(training.rows), groups)
        else:
            y = Y.parts[0][training.rows, 0]
            splits = make_splits(self.cv, y, groups, stratify=Y.n_classes[0] > 0)
        if training.weights is None or not splits:
            return splits
        weights = training.weights[training.rows]
        splits = [(a, b) for a, b in splits if weights[a].any() and weights[b].any()]
        if not splits:
            raise ValueError(
                "No inner fold has rows of positive weight on both sides, so alpha "
                "cannot be chosen. Drop the rows without weight, or fix alpha."
            )
        return splits

    def class_factors(self, classes: Array, totals: Array) -> Array:
        """Return the factor on each class's rows, given the classes' total weights."""
        if self.class_weight is None:
            return np.ones(len(classes))
        if isinstance(self.class_weight, Mapping):
            factors = compute_sample_weight(self.class_weight, classes)
        else:
            factors = reciprocal(totals)
        if not (factors >= 0).all() or not (factors * totals).any():
            raise ValueError("class_weight must be non-negative and not all zero.")
        return factors

    def memory(self, plan: Plan, n_rows: int, width: int) -> float:
        """Estimate the bytes that `fit` takes for a layer of this shape."""
        Y = plan.columns
        n_folds = len(plan.tasks[0].splits)
        all_maps = float64_bytes(width * Y.shape[1], n_copies=n_folds)
        return self.solve_memory(n_rows, width, Y) + all_maps

    def expect(
        self,
        layer: LayerStatistics,
        Y: TargetColumns,
        *stages: Iterable[Array],
        dtype: Any = float,
    ) -> None:
        """Tell a layer which sets of its rows will be fitted."""
        reserved = self.solve_memory(layer.X.shape[0], layer.X.shape[1], Y)
        layer.expect(*stages, dtype=dtype, reserved=reserved)

    def solve_folds(
        self, plan: Plan, layer: LayerStatistics, trains: Sequence[Array]
    ) -> Iterator[list[LinearFit]]:
        """Yield the fits of each training set."""
        classes = classes_of_columns(plan)
        self.expect(layer, plan.columns, trains)
        for train in trains:
            yield self.solve(layer, plan.columns, classes, Training(train, plan.groups))

    def fit(
        self, plan: Plan, layer: LayerStatistics, trains: Mapping[int, Array]
    ) -> Iterator[Mapping[int, FoldModel]]:
        """Yield the models of all folds at once, since they are small."""
        sets = list(trains.values())
        by_penalty = []
        for fitter in self.candidates:
            solved = fitter.solve_folds(plan, layer, sets)
            solved = iter(inner_progress(solved, "Folds", len(sets)))
            by_penalty.append([_without_moments(fits) for fits in solved])
        all_fits = map(_least_errors, zip(*by_penalty, strict=True))
        yield {
            fold: LinearModel(plan, fits)
            for fold, fits in zip(trains, all_fits, strict=True)
        }

    def fit_rows(
        self,
        probe: Any,
        layer: LayerStatistics,
        target: Target,
        rows: Array,
        groups: Array | None,
    ) -> Any:
        """Return a clone of `probe` that is fitted to some rows of a layer."""
        training = Training(rows, groups)
        part = target.for_linear_model(target.values[:, None])
        Y = TargetColumns((part,), (target.n_classes,))
        classes = [target.classes] * len(Y.widths)
        fits = _least_errors(
            [
                candidate.solve(layer, Y, classes, training)
                for candidate in self.candidates
            ]
        )
        fitted = clone(probe)
        fitted.n_features_in_ = layer.X.shape[1]
        fits = _by_column(*fits) if target.is_angle else fits
        fitted._store([target], fits, target.values.ndim == 1)
        return fitted

    def fit_clones(
        self, X: ArrayLike, ys: list[Array], weights: Array | None, groups: Array | None
    ) -> list[Any]:
        """Return a clone of the probe for each of several targets, fitted to all X."""
        clones = [clone(self.probe) for _ in ys]
        self.fit_probes(clones, X, ys, weights, groups)
        return clones

    def fit_probes(
        self,
        probes: Sequence[LinearProbe],
        X: ArrayLike,
        ys: Sequence[ArrayLike],
        sample_weight: ArrayLike | None,
        groups: ArrayLike | None,
    ) -> None:
        """Validate users' data, and fit each of several equal probes to its own y."""
        first = probes[0]
        with unchanged_on_error(first):
            require_y(first, ys[0])
            check_row_order(X=X, y=ys[0], sample_weight=sample_weight, groups=groups)
            by_probe = [probe._encode(y) for probe, y in zip(probes, ys, strict=True)]
            targets = [target for of_probe in by_probe for target in of_probe]
            Y = as_columns(targets)
            cost = partial(self.solve_memory, Y=Y)
            layer = check_features(first, X, reset=True, cost=cost, keeps=IN_BLOCKS)
            n_rows = layer.shape[0]
            check_n_rows(Y.shape[0], n_rows, "y")
            training = Training(
                np.arange(n_rows),
                check_groups(groups, n_rows, for_estimator=True),
                check_weights(sample_weight, n_rows),
            )
            statistics = LayerStatistics(layer, training.weights)
            classes = [target.classes for target in targets]
            fits = self.solve(statistics, Y, classes, training)
            if len(probes) > 1:  # the moments are of all the probes' targets
                fits = [replace(fit, moments=None) for fit in fits]

            has_classes = targets[0].classes is not None
            flat = has_classes or as_array(ys[0]).ndim == 1
            n_each = len(by_probe[0])
            for i, probe in enumerate(probes):
                validate_data(probe, X, skip_check_array=True)
                probe._store(by_probe[i], fits[i * n_each : (i + 1) * n_each], flat)
            cautions = cautions_of(fits[:n_each])
            name = type(first).__name__
            warn_of(
                [prefixed(f"In {name},", caution) for caution in cautions], stacklevel=3
            )
