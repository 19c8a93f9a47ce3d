"""Collect the outputs of fitted models on held-out rows, and score them."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from .._core._memory import float64_bytes
from .._core._rows import blocks_of, read, reduce_rows, row_blocks
from .._core._sequences import Sequences
from .._core._sparse import SparseRows
from .._core._statistics import LayerStatistics
from .._core._types import Array, Rows, Split
from ..exceptions import Caution
from .design._plan import Plan, tests_to_score
from .design._task import Task
from .inference._evidence import Evidence
from .metrics._metric import mean_of_defined
from .metrics._outputs import OutputKind


class Request(NamedTuple):
    """One kind of output, for a target or for one of its controls."""

    target: str
    column: int  # of `Task.answers`: 0 for the target itself, and then its controls
    kind: OutputKind


Outputs: TypeAlias = dict[Request, Array]


class Model(Protocol):
    """What was fitted to the training rows of one fold."""

    def predict(self, block: Any, requests: Sequence[Request]) -> Outputs:
        """Return the outputs for some rows, for those requests that it can answer."""


class FoldModel(Model, Protocol):
    """A fitted model, with its diagnostics."""

    # What went wrong in fitting the real targets.
    cautions: Collection[Caution]


class Fitter(Protocol):
    """What fits models. The tasks of a plan that it gets share their folds."""

    # The kinds of output that its models give.
    offers: Collection[OutputKind]

    def fit(
        self, plan: Plan, layer: LayerStatistics, trains: Mapping[int, Array]
    ) -> Iterator[Mapping[int, FoldModel]]:
        """Yield each training set's model under its key, in batches worth one pass."""


class ClassCounts(NamedTuple):
    """Counts by class. All but `n_rows` count a row each time that it is held out."""

    n_rows: Array
    true: Array
    predicted: Array
    hits: Array

    @property
    def precision(self) -> Array:
        """The share of each class's predictions that are right."""
        return _ratio(self.hits, self.predicted)

    @property
    def recall(self) -> Array:
        """The share of each class's rows that are found."""
        return _ratio(self.hits, self.true)

    @property
    def f1(self) -> Array:
        """The harmonic mean of precision and recall."""
        return _ratio(2 * self.hits, self.true + self.predicted)


def _ratio(counts: Array, totals: Array) -> Array:
    return np.divide(counts, totals, out=np.full(len(counts), np.nan), where=totals > 0)


class Predictions:
    """The held-out outputs of tasks that share their folds."""

    def __init__(
        self,
        plan: Plan,
        offered: Collection[str],
        source: str = "the probe",
        *,
        with_labels: bool = False,
    ) -> None:
        self.plan = plan
        self.splits = plan.tasks[0].splits
        self.offered = offered
        self.source = source
        requests = [
            self.request(task, column)
            for task in plan.tasks
            for column in range(task.answers.shape[1])
        ]
        requests += [
            self.request(replace(task, metric=task.second))
            for task in plan.tasks
            if task.second
        ]
        if with_labels:
            requests += [Request(task.name, 0, "predictions") for task in plan.tasks]
        self.requests = list(dict.fromkeys(requests))
        # The most columns that any fold's model weighs; infinite unless it is linear.
        self.n_weights = 0.0
        self.by_fold: list[Outputs] = [{} for _ in self.splits]

    @cached_property
    def n_columns(self) -> int:
        """The number of columns that a linear model of all the tasks has."""
        return self.plan.columns.shape[1]

    def request(self, task: Task, column: int = 0) -> Request:
        """Return the output that scores a target, or one of its controls."""
        kind = task.metric._choose_output(self.offered, self.source)
        return Request(task.name, column, kind)

    def memory(self) -> float:
        """Return the bytes that all the outputs will take."""
        targets = {task.name: task.target for task in self.plan.tasks}
        width = sum(
            targets[request.target].values[0].size
            if request.kind == "predictions"
            else targets[request.target].n_classes
            for request in self.requests
        )
        return float64_bytes(width * sum(len(test) for _, test in self.splits))

    def add(self, models: Mapping[int, Model], layer: Rows) -> None:
        """Run some folds' models on their held-out rows, in one pass over the layer."""
        add_predictions([(self, *item) for item in models.items()], layer)

    def put(self, fold: int, places: Array, outputs: Outputs) -> None:
        """Keep the outputs for some held-out rows, by their places in the fold."""
        n_rows = len(self.splits[fold][1])
        for request, values in outputs.items():
            if request not in self.by_fold[fold]:
                shape = (n_rows, *values.shape[1:])
                self.by_fold[fold][request] = np.empty(shape, values.dtype)
            self.by_fold[fold][request][places] = values

    def fold_of(self, split: Split) -> int | None:
        """Return the number of one of the plan's folds, or None if it is left out."""
        return next(
            (i for i, candidate in enumerate(self.splits) if candidate is split), None
        )

    def outputs(self, request: Request) -> list[Array]:
        """Return the outputs of each fold."""
        return [outputs[request] for outputs in self.by_fold]

    def evidence(self, task: Task) -> Evidence:
        """Return a target's score, with each unit's influence on it.

        Those of a level that crossed factors share add up, and the others stand side by
        side.
        """
        by_factor = zip(task.units, task.unit_shares, strict=True)
        means, influences = zip(
            *(self._influences(task, *factor) for factor in by_factor), strict=True
        )
        influence = np.concatenate(influences)
        if len(task.units) > 1 and task.metric.has_exact_influences:
            levels = np.concatenate([np.flatnonzero(s) for s in task.unit_shares])
            influence = np.bincount(
                np.unique(levels, return_inverse=True)[1], influence
            )
        bias = 0.0
        if task.metric.suffers_in_small_folds and not task.metric.pools_folds:
            bias = max(self._pooled_score(task) - means[0], 0.0)
        return Evidence(means[0], influence, task.sample, bias)

    def _influences(
        self, task: Task, units: Array, unit_shares: Array
    ) -> tuple[float, Array]:
        tests = tests_to_score(task.metric, task.splits)
        measured = [
            task.metric._influences(task.target.values[test], outputs, units[test])
            for test, outputs in zip(tests, self._outputs_to_score(task), strict=True)
        ]
        _check_range(task, [score for score, _ in measured])
        mean = float(np.mean([score for score, _ in measured]))
        influences = []
        for test, (score, influence) in zip(tests, measured, strict=True):
            # Differences between folds count too: with one group in each fold, they
            # are all there is.
            shares = task.metric._shares(task.target.values[test])
            influences.append(influence + (score - mean) * shares)
        by_unit = np.bincount(units[np.concatenate(tests)], np.concatenate(influences))

        # A unit pulls the score towards itself, which hides a part of its influence.
        # This is the bias reduction CR2 of Bell and McCaffrey (2002), for few groups.
        is_scored = unit_shares > 0
        visible = np.maximum(1 - unit_shares[is_scored], np.finfo(float).eps)
        return mean, by_unit[is_scored] / len(tests) / np.sqrt(visible)

    def fold_evidence(self, task: Task) -> list[Evidence]:
        """Return a target's score in each fold, with the influences of one factor."""
        (units,) = task.units
        factor = task.sample.variance_factor / task.sample.doubling
        sample = replace(task.sample, n_folds=1, variance_factor=factor)
        by_unit = partial(np.bincount, minlength=units.max() + 1)
        found = []
        for (_, test), outputs in zip(
            self.splits, self.outputs(self.request(task)), strict=True
        ):
            truth = task.target.values[test]
            score, influence = task.metric._influences(truth, outputs, units[test])
            shares = by_unit(units[test], task.metric._shares(truth))
            visible = np.maximum(1 - shares, np.finfo(float).eps)
            found.append(
                Evidence(
                    score, by_unit(units[test], influence) / np.sqrt(visible), sample
                )
            )
        return found

    def second_score(self, task: Task) -> float:
        """Return a target's mean score by its second metric, where that is defined."""
        second = replace(task, metric=task.second or task.metric)
        return self._mean_score(second, [0])

    def fold_scores(self, task: Task) -> list[float]:
        """Return a target's score in each fold by itself."""
        outputs = self.outputs(self.request(task))
        return [
            task.metric.score(task.target.values[test], of_fold, np.ones(len(test)))
            for (_, test), of_fold in zip(self.splits, outputs, strict=True)
        ]

    def _pooled_score(self, task: Task) -> float:
        outputs = self.outputs(self.request(task))
        truth = task.target.values[np.concatenate([test for _, test in self.splits])]
        return task.metric.score(truth, np.concatenate(outputs), np.ones(len(truth)))

    def control_score(self, task: Task) -> float:
        """Return the mean score of a target's controls, or NaN if it has none."""
        return self._mean_score(task, range(1, task.answers.shape[1]))

    def forget_controls(self) -> None:
        """Free the controls' outputs, which are most of the memory."""
        self.by_fold = [
            {
                request: values
                for request, values in outputs.items()
                if not request.column
            }
            for outputs in self.by_fold
        ]

    def _mean_score(self, task: Task, columns: Iterable[int]) -> float:
        tests = tests_to_score(task.metric, task.splits)
        return mean_of_defined(
            task.metric._try(task.answers[test, column], outputs, np.ones(len(test)))
            for column in columns
            for test, outputs in zip(
                tests, self._outputs_to_score(task, column), strict=True
            )
        )

    def class_counts(self, task: Task) -> ClassCounts:
        """Count the held-out rows and predictions of each class."""
        tests = np.concatenate([test for _, test in self.splits])
        truth = task.target.values[tests]
        guesses = np.concatenate(self.outputs(Request(task.name, 0, "predictions")))
        count = partial(np.bincount, minlength=task.target.n_classes)
        return ClassCounts(
            n_rows=count(task.target.values[np.unique(tests)]),
            true=count(truth),
            predicted=count(guesses),
            hits=count(truth[guesses == truth]),
        )

    def _outputs_to_score(self, task: Task, column: int = 0) -> list[Array]:
        """Return the outputs for each of a task's `tests_to_score`."""
        outputs = self.outputs(self.request(task, column))
        return [np.concatenate(outputs)] if task.metric.pools_folds else outputs


def _check_range(task: Task, scores: Sequence[float]) -> None:
    """Refuse scores that would make a wrong interval: NaN, or beyond their limits."""
    metric = task.metric
    slack = task.sample.resolution
    for score in scores:
        if not metric.lowest - slack <= score <= metric.highest + slack:
            raise ValueError(
                f"scoring={metric.name!r} gave {score} for target {task.name!r}; "
                f"expected a number from {metric.lowest} to {metric.highest}. A "
                "subclass of Metric can state other limits."
            )


def add_predictions(
    work: Sequence[tuple[Predictions, int, Model]], layer: Rows
) -> None:
    """Run each model on the held-out rows of its fold, all in one pass."""
    jobs = []
    for predictions, fold, model in work:
        run = partial(
            _predict_rows,
            model=model,
            requests=predictions.requests,
            n_columns=predictions.n_columns,
        )
        jobs.append((run, predictions.splits[fold][1]))
        n_weights = getattr(model, "n_weights", np.inf)
        predictions.n_weights = max(predictions.n_weights, n_weights)
    for (predictions, fold, _), outputs in zip(
        work, reduce_rows([layer], jobs, _join), strict=True
    ):
        # The rows were read in ascending order, which need not be the fold's own.
        test = predictions.splits[fold][1]
        if (np.diff(test) < 0).any():
            places = np.sort(test).searchsorted(test)
            outputs = {key: values[places] for key, values in outputs.items()}
        # A Dask cluster sends the keys back as plain tuples.
        predictions.by_fold[fold] |= {Request(*key): outputs[key] for key in outputs}


def _predict_rows(
    X: Rows, *, rows: Array, model: Model, requests: Sequence[Request], n_columns: int
) -> Outputs:
    if isinstance(X, SparseRows | Sequences):
        blocks = row_blocks(X.shape[0], n_columns, rows)
        return _join([model.predict(X[block], requests) for block in blocks])
    blocks = blocks_of(X, rows, X.shape[1] + n_columns)
    return _join([model.predict(read(X[block]), requests) for block in blocks])


def _join(parts: Sequence[Outputs]) -> Outputs:
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
