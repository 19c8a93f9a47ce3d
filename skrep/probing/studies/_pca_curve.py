"""Probe score by number of principal components."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np

from ..._core._memory import float64_bytes
from ..._core._pca import (
    Axes,
    axes_memory,
    axes_of_moments,
    principal_axes,
)
from ..._core._progress import progress
from ..._core._rows import derive
from ..._core._statistics import GRAM, LayerStatistics
from ..._core._types import Array, Rows, Seed
from ..._inputs._arrays import as_rows, check_matrix, check_row_order
from ..._inputs._options import check_int
from ..._results._plots import MAX_PANELS
from ..._results._readings import conclude
from ..._results._report import Report
from ..._results._style import BLUE, COLORS, GREY, finish, literal, subplots
from ..._results._tables import Columns, Table, columns_of, has_values, rows_of
from ..._study._predictions import Predictions
from ..._study._study import Study
from ..._study.design._plan import ordered_rows
from ..._study.design._task import Task
from ..._study.inference._corrections import Standard, check_standard
from ..._study.inference._effects import are_positive
from ..._study.inference._evidence import Evidence, tail_for
from ..._study.metrics._scoring import metric_title
from ...exceptions import Caution
from ._prober import Prober, TaskBatch
from ._questions import Questions, plan_probes, read_targets, study_of_layers

# The arrays that have a value for each score.
JUDGED = ("score_low", "score_high", "readable", "undecided")


@dataclass(frozen=True, repr=False, eq=False)
class PCACurve(Report):
    """The result of `pca_probe_curve`. It prints as a table, in a notebook too.

    Attributes
    ----------
    n_components : ndarray of shape (n_points,)
        The numbers of components, ascending.
    explained_variance : ndarray of shape (n_points,)
        Their share of the training rows' variance, averaged over folds.
    scores : ndarray of shape (n_points,), or (n_points, n_targets) for several
        The held-out score, averaged over folds.
    chance : ndarray of shape (n_targets,)
        The chance level of each target.
    targets : list of str
        The names of the targets.
    metrics : list of str
        The name of each target's metric.
    cautions : tuple of Caution
        The warnings that the study raised.
    design : str
        What was assumed about the rows, and the folds that follow from it.
    score_low : ndarray of the shape of `scores`
        The lower bound of each score's interval. This and the next three are None in a
        curve that was stored without them.
    score_high : ndarray of the shape of `scores`
        The upper bound.
    readable : ndarray of the shape of `scores`
        Whether the score is above chance, corrected for the table.
    undecided : ndarray of the shape of `scores`
        Whether the design cannot support that claim. A caution says why.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skrep import pca_probe_curve
    >>> curve = pca_probe_curve(*load_iris(return_X_y=True), random_state=0)
    >>> curve.n_components, curve.explained_variance.round(2)
    (array([1, 2, 4]), array([0.92, 0.98, 1.  ]))
    """

    n_components: Array
    explained_variance: Array
    scores: Array
    chance: Array
    targets: list[str]
    metrics: list[str]
    cautions: tuple[Caution, ...] = field(default=(), kw_only=True)
    design: str = field(default="", kw_only=True)
    score_low: Array | None = field(default=None, kw_only=True)
    score_high: Array | None = field(default=None, kw_only=True)
    readable: Array | None = field(default=None, kw_only=True)
    undecided: Array | None = field(default=None, kw_only=True)

    _value = "score"

    @property
    def _columns(self) -> Array:
        return self.scores.reshape(len(self.n_components), -1)

    @property
    def _labels(self) -> list[str]:
        pairs = zip(self.targets, self.metrics, strict=True)
        return [f"{target} ({metric_title(metric)})" for target, metric in pairs]

    @property
    def table(self) -> dict[str, Array]:
        """A row for each point and target.

        The columns are ``n_components``, ``explained_variance``, ``target``,
        ``metric``, ``score``, ``cautious_score`` and ``chance``, and the bounds and
        verdicts.
        """
        point, target = np.indices(self._columns.shape).reshape(2, -1)
        return {
            "n_components": self.n_components[point],
            "explained_variance": self.explained_variance[point],
            "target": np.array(self.targets)[target],
            "metric": np.array(self.metrics)[target],
            "score": self._values,
            **self._cautious_column,
            "chance": self.chance[target],
            **{
                name: getattr(self, name).ravel()
                for name in JUDGED
                if getattr(self, name) is not None
            },
        }

    @property
    def _values(self) -> Array:
        return self.scores.ravel()

    def _with_table(self, table: Columns) -> Self:
        shape = self.scores.shape
        return self._with(**{name: table[name].reshape(shape) for name in JUDGED})

    def plot(self, ax: Any = None) -> Any:
        """Plot the scores and the explained variance; needs the plot extra.

        Parameters
        ----------
        ax : Axes, default=None
            Where to draw. None makes a new figure.

        Returns
        -------
        Axes
            The Axes drawn on.
        """
        ax = subplots(size=(6.4, 3.8))[0] if ax is None else ax
        x = self.n_components
        lines = ax.plot(x, self.explained_variance, "--k", label="explained variance")
        if len(self.targets) > MAX_PANELS:
            label = f"{len(self.targets):,} targets"
            lines += ax.plot(x, self._columns, color=BLUE, alpha=0.15, label=label)[:1]
            ax.axhline(np.nanmedian(self.chance), ls=":", color=GREY)
        else:
            for i, label in enumerate(self._labels):
                color = COLORS[i % len(COLORS)]
                lines += ax.plot(x, self._columns[:, i], "o-", color=color, ms=4)
                lines[-1].set_label(literal(label, 40))
                ax.axhline(self.chance[i], ls=":", color=color)
                table = rows_of(self.table, slice(i, None, len(self.targets)))
                if has_values(table, "score_low"):
                    ax.vlines(x, table["score_low"], table["score_high"], color=color)
                if self.cautious is not None:
                    style = {"color": color, "ms": 4, "mfc": "w"}
                    ax.plot(x, table["cautious_score"], "o:", **style)
            if self.cautious is not None:
                lines += ax.plot([], [], "o:", color=GREY, mfc="w", label="cautious")
        lines += ax.plot([], [], ":", color=GREY, label="chance")
        ax.set_xscale("log", base=2)
        ax.xaxis.set_major_formatter("{x:g}")
        finish(ax, "principal components", "score")
        ax.legend(lines, [line.get_label() for line in lines], fontsize="small")
        return ax

    def _tables(self) -> list[Table]:
        headers = {
            "n_components": "components",
            "explained_variance": "variance",
            "score": "score",
            "cautious_score": "cautious",
            **{name: name for name in ("chance", "readable", "undecided")},
        }
        return [
            Table.of(f"{label} on the leading principal components", part, headers)
            for label, part in zip(self._labels, self._parts().values(), strict=True)
        ]


def pca_probe_curve(
    X: Any,
    y: Any,
    *,
    n_components: Any = None,
    probe: Any = None,
    cv: Any = 5,
    groups: Any = None,
    order: Any = "auto",
    scoring: Any = None,
    task: Any = None,
    missing: str = "raise",
    confidence: float = 0.95,
    correction: str = "fwer",
    random_state: Seed = None,
    verbose: bool = False,
) -> PCACurve:
    """Find how many principal components a target needs.

    PCA is centred, unscaled and fitted inside each training fold.

    Parameters
    ----------
    X : array-like of shape (n_samples, ...)
        The representation.
    y : array-like of shape (n_samples,) or (n_samples, n_targets), mapping or DataFrame
        The targets, as in `probe_layers`.
    n_components : int or sequence of int, default=None
        The numbers of components to try. An int stands for itself and the powers of 2
        below it; None is the most that the columns and the training rows allow.
    probe : regressor or classifier, default=None
        None is the default of `probe_layers`.
    cv : int, splitter or iterable of splits, default=5
        As in `probe_layers`.
    groups : array-like of shape (n_samples,), default=None
        Rows that stay together in the folds.
    order : "auto", bool or array-like of shape (n_samples,), default="auto"
        As in `probe_layers`.
    scoring, task, missing : as in `probe_layers`
        The metrics, what kind each target is, and what becomes of missing values.
    confidence, correction : as in `probe_layers`
        The level of the intervals, and how ``readable`` is corrected for the table.
    random_state : int, Generator or RandomState, default=None
        The source of the folds.
    verbose : bool, default=False
        Whether to show a progress bar; needs the ``progress`` extra.

    Returns
    -------
    PCACurve
        The explained variance and the scores for each number of components.

    See Also
    --------
    probe_layers : The score on all directions, with its baselines.

    Examples
    --------
    The direction that holds the target may be the one with the least variance:

    >>> import numpy as np
    >>> from skrep import pca_probe_curve
    >>> X = np.random.default_rng(0).normal(size=(500, 3)) * [10, 10, 1]
    >>> pca_probe_curve(X, X[:, 2], random_state=0).scores > 0.1
    array([False, False,  True])
    """
    standard = check_standard(confidence, correction)
    check_row_order(X=X, y=y, groups=groups)
    questions = read_targets(
        y, probe=probe, scoring=scoring, task=task, missing=missing
    )
    study, measured = measure_curves(
        X,
        questions,
        standard,
        n_components=n_components,
        probe=probe,
        cv=cv,
        groups=groups,
        order=order,
        random_state=random_state,
        verbose=verbose,
    )
    return conclude(study, [each.curve_of(questions.names) for each in measured])


class Curves(NamedTuple):
    """What one reading has measured of all its targets."""

    study: Study
    n_components: Array
    explained_variance: Array
    evidence: Mapping[tuple[int, Task], Evidence]  # by the number of a point
    obstacle: Caution | None

    def curve_of(self, names: list[str]) -> PCACurve:
        """Judge some of the targets together. Those that are unscored get NaN."""
        plan, n_points = self.study.plan, len(self.n_components)
        evidence = {
            key: found for key, found in self.evidence.items() if key[1].name in names
        }
        study = self.study.with_claims(len(evidence))
        cells, reasons = _judge(study, evidence, self.obstacle)
        table = columns_of(
            [cells.get(cell, {}) for cell in product(range(n_points), names)]
        )
        shape = (n_points, len(names)) if len(names) > 1 else (n_points,)
        chance = {task.name: task.chance for task in plan.tasks}
        metrics = {task.name: task.metric.name for task in plan.tasks}
        return PCACurve(
            n_components=self.n_components,
            explained_variance=self.explained_variance,
            scores=table["score"].reshape(shape),
            chance=np.array([chance.get(name, np.nan) for name in names]),
            targets=names,
            metrics=[metrics.get(name, "") for name in names],
            cautions=tuple(dict.fromkeys([*plan.cautions, *reasons])),
            design=plan.describe(),
            **{name: table[name].reshape(shape) for name in JUDGED},
        )


def measure_curves(
    X: Any,
    questions: Questions,
    standard: Standard,
    *,
    n_components: Any,
    cv: Any,
    groups: Any,
    order: Any,
    probe: Any = None,
    random_state: Seed = None,
    verbose: bool = False,
) -> tuple[Study, list[Curves]]:
    """Return the study of a layer's components, and what each reading finds."""
    layer = as_rows(X, "X", questions.n_rows)
    study = study_of_layers(
        [layer], questions, standard, random_state, groups=groups, order=order
    )
    cv = list(cv) if isinstance(cv, Iterator) else cv
    probers = study.each(partial(plan_probes, questions=questions, probe=probe, cv=cv))
    layer = check_matrix(X, "X", cost=partial(_memory, probers[0]))
    ks = _check_components(n_components, _most_components(probers[0], layer))
    statistics = LayerStatistics(layer)
    return study, study.each(
        lambda _, prober: _measure(prober, statistics, ks, verbose), probers
    )


def _most_components(prober: Prober, layer: Rows) -> int:
    sizes = (len(train) for task in prober.plan.tasks for train, _ in task.splits)
    return min(layer.shape[1], *sizes)


def _measure(
    prober: Prober, statistics: LayerStatistics, ks: Array, verbose: bool
) -> Curves:
    """Score every target of one reading on each number of components."""
    layer = statistics.X
    plan = prober.plan
    # A cautious reading may train on fewer rows, and so have fewer components.
    used = np.minimum(ks, _most_components(prober, layer))
    variances = []
    evidence = {}
    for job in prober.jobs:
        tasks = [_at_components(t, k) for k in np.unique(used) for t in job.plan.tasks]
        predictions = Predictions(plan.with_tasks(tasks), job.fitter.offers)
        folds = _probe_folds(job, statistics, np.unique(used), predictions)
        for axes in progress(folds, verbose, "Folds", len(predictions.splits)):
            if not axes.total:
                raise ValueError(
                    "X has no variance in a training fold, so no components."
                )
            shares = axes.squares.cumsum()[used - 1] / axes.total
            variances.append(np.minimum(shares, 1))
        for (point, k), task in product(enumerate(used), job.plan.tasks):
            evidence[point, task] = predictions.evidence(_at_components(task, k))

    explained = np.mean(variances, axis=0)
    return Curves(prober.study, ks, explained, evidence, prober.obstacle_in(layer))


def _judge(
    study: Study,
    evidence: Mapping[tuple[int, Task], Evidence],
    obstacle: Caution | None,
) -> tuple[dict[tuple[int, str], dict[str, Any]], list[Caution]]:
    """Return the cells of each point and target, and why any are undecided."""

    def excess(found: Evidence, task: Task, tail: float) -> float:
        return found.interval(tail).low - task.chance

    bounds = [partial(excess, found, task) for (_, task), found in evidence.items()]
    tail = tail_for(study.standard.confidence)
    cells = {}
    reasons: list[Caution] = []
    for ((point, task), found), is_above in zip(
        evidence.items(), are_positive(bounds, study.standard), strict=True
    ):
        leak = None
        if is_above and not study.plan.trusts_intervals:
            leak = ordered_rows("above chance are undecided", study.plan.folds)
        decision = study.decide({"readable": is_above}, obstacle, task.obstacle, leak)
        cells[point, task.name] = (
            found.interval(tail).columns("score") | decision.columns()
        )
        reasons += filter(None, [decision.reason])
    return cells, reasons


def _memory(prober: Prober, n_rows: int, width: int) -> float:
    """Estimate the bytes that a curve takes."""
    rank = min(n_rows, width)
    is_streamed = prober.is_linear
    projections = 0 if is_streamed else float64_bytes(n_rows * rank, n_copies=4)
    outputs = max(job.predictions().memory() for job in prober.jobs)
    n_points = rank.bit_length() + 1
    return (
        prober.memory(n_rows, rank)
        + axes_memory(n_rows, width)
        + projections
        + n_points * outputs
    )


def _check_components(n_components: Any, most: int) -> Array:
    if n_components is None or isinstance(n_components, Integral):
        top = most if n_components is None else check_int(n_components, "n_components")
        n_components = [*(2**power for power in range(top.bit_length())), top]
    ks = np.unique([check_int(k, "n_components") for k in np.ravel(n_components)])
    if not len(ks) or ks[-1] > most:
        raise ValueError(
            f"n_components must list numbers up to {most}, the lesser of the columns "
            f"and the training rows; got {ks.tolist()}."
        )
    return ks


def _at_components(task: Task, k: int) -> Task:
    """Name a task after a number of components, so that one pass scores all numbers."""
    return replace(task, target=replace(task.target, name=f"{k}:{task.name}"))


def _probe_folds(
    job: TaskBatch, layer: LayerStatistics, ks: Array, predictions: Predictions
) -> Iterator[Axes]:
    """Add each fold's predictions, and yield its axes."""
    X = layer.X
    trains = [train for train, _ in predictions.splits]
    layer.expect(trains, reserved=axes_memory(*X.shape))
    for fold, train in enumerate(trains):
        if len(train) < X.shape[1]:
            axes = principal_axes(X, ks[-1], train)
        else:
            moments = layer.moments(train, pairs=[GRAM], dtype=float)
            axes = axes_of_moments(moments, 0, ks[-1])
        projected = derive(axes.project, [X], ks[-1], float)
        for k in ks:
            if isinstance(projected, np.ndarray):
                components: Rows = projected[:, :k]
            else:  # they are too large to keep, and are computed as they are read
                components = derive(axes.leading(k).project, [X], k, float)
            study = job.study.with_tasks(_at_components(t, k) for t in job.plan.tasks)
            study.fit_and_predict(
                job.fitter, LayerStatistics(components), [predictions], [fold]
            )
        yield axes
