"""Cross-validate probes on any number of layers, all under one plan."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike

from ..._core._memory import check_memory, memory_limit
from ..._core._progress import inner_progress
from ..._core._rows import derive, is_worth_keeping, side_by_side, work_dtype
from ..._core._sequences import Sequences
from ..._core._sparse import SparseRows
from ..._core._statistics import LayerStatistics
from ..._core._types import Array, Rows
from ..._inputs._arrays import check_matrix
from ..._inputs._targets import Target
from ..._study._predictions import ClassCounts, Predictions
from ..._study._study import Study
from ..._study.design._copies import COPIED_ROWS, folds_part_copies
from ..._study.design._plan import Plan
from ..._study.design._task import Task
from ..._study.inference._evidence import Evidence
from ..._study.inference._linear_test import LinearTest
from ..._study.inference._verdicts import Claim, needs_test
from ..._study.metrics._metric import Metric
from ...exceptions import Caution
from .._fitter import ProbeFitter
from .._linear_probe import fitter_for, is_built_in
from ..ridge._held_out import is_gcv_safe
from ..ridge._ridge_cv import RidgeProbeClassifierCV, RidgeProbeCV
from ..ridge._ridge_fitter import RidgeFitter
from ._held_out_rows import outputs_by_row
from ._kept_threshold import with_scored_threshold
from ._second_opinion import second_metric
from ._words import Words, WordsFitter

CLEAR_TAIL = 1e-4

# GCV serves a series whose width is at most this share of its effective rows. Beyond
# it, GCV would shrink too much wherever the errors have less memory than the target.
MAX_GCV_SHARE = 2 / 3


@dataclass(eq=False)
class LayerScores:
    """What probing one layer found. The mappings are by target."""

    evidence: dict[str, Evidence] = field(default_factory=dict)
    control_scores: dict[str, float] = field(default_factory=dict)
    cautions: set[Caution] = field(default_factory=set)
    # These are filled only on request.
    folds: dict[str, list[Evidence]] = field(default_factory=dict)
    second_scores: dict[str, float] = field(default_factory=dict)
    class_counts: dict[str, ClassCounts] = field(default_factory=dict)
    probes: dict[str, Any] = field(default_factory=dict)
    outputs: dict[str, dict[str, Array]] = field(default_factory=dict)
    test: Any = None  # the `LinearTest` of the targets that are not plain
    obstacle: Caution | None = None  # to the verdicts of this layer alone


class TaskBatch(NamedTuple):
    """Tasks that share their folds and their fitter, and so are fitted together."""

    study: Study
    fitter: ProbeFitter

    @property
    def plan(self) -> Plan:
        """The tasks and their folds."""
        return self.study.plan

    def predictions(self, *, with_labels: bool = False) -> Predictions:
        """Return room for the tasks' held-out outputs."""
        return Predictions(self.plan, self.fitter.offers, with_labels=with_labels)

    def for_width(self, width: int) -> "TaskBatch":
        """Return the job for a layer, in which a long series may need no inner folds.

        A ridge probe then chooses alpha by GCV on the effective number of rows.
        """
        plan, fitter = self.plan, self.fitter
        series = plan.design.series
        if series is None or plan.design.factors or not isinstance(fitter, RidgeFitter):
            return self
        fewest = min((train for train, _ in plan.tasks[0].splits), key=len)
        if (
            fitter.cv is not None
            or not is_gcv_safe(width, fewest)
            or series.inflation * width > MAX_GCV_SHARE * len(fewest)
        ):
            return self
        study = self.study.with_plan(replace(plan, groups=None))
        return TaskBatch(study, fitter.with_inflation(series.inflation))


class Prober:
    """A study, with the probe that each of its tasks gets."""

    def __init__(self, study: Study, probe: Any, standardize: Any = "robust") -> None:
        self.study = study
        self.plan = plan = study.plan
        self.probe = probe
        self.probes = {
            task.name: default_probe(task.metric, standardize)
            if probe is None
            else probe
            for task in plan.tasks
        }
        # The default ridge probes differ only in how they read y, so the fitter for
        # classes serves quantities too.
        fitters: dict[type, ProbeFitter] = {}
        together = defaultdict(list)
        for task in plan.tasks:
            fitter = fitter_for(self.probes[task.name], plan.seed)
            task.metric._choose_output(fitter.offers, "the probe")
            if task.target.n_classes or type(fitter) not in fitters:
                fitters[type(fitter)] = fitter
            together[type(fitter), id(task.splits)].append(task)
        self.jobs = [
            TaskBatch(study.with_tasks(tasks), fitters[kind])
            for (kind, _), tasks in together.items()
        ]
        self.is_linear = all(map(is_built_in, self.probes.values()))
        self.keeps = min((job.fitter.keeps for job in self.jobs), key=len)

    def without_controls(self) -> "Prober":
        """Return the prober of the real targets alone, for baselines."""
        return Prober(self.study.with_plan(self.plan.without_controls()), self.probe)

    def for_words(self, words: Words) -> "Prober":
        """Return the prober that scores some words, given their `row_numbers`."""
        # Standardising would give a term of one text the weight of the commonest.
        study = self.study.with_plan(self.plan.without_controls())
        prober = Prober(study, None, standardize=False)
        prober.jobs = [
            job._replace(fitter=cast(ProbeFitter, WordsFitter(job.fitter, words)))
            for job in prober.jobs
        ]
        return prober

    def with_second_tasks(self, targets: Collection[str]) -> "Prober":
        """Return the prober that also scores these targets by a second metric."""
        tasks = []
        for task in self.plan.tasks:
            if task.name in targets:
                offers = fitter_for(self.probes[task.name], self.plan.seed).offers
                task = replace(task, second=second_metric(task, offers))
            tasks.append(task)
        return Prober(self.study.with_tasks(tasks), self.probe)

    def memory(self, n_rows: int, width: int) -> float:
        """Estimate the bytes that scoring a layer of this shape takes."""
        answers = sum(task.answers.nbytes for task in self.plan.tasks)
        return answers + max(
            job.fitter.memory(job.plan, n_rows, width) + job.predictions().memory()
            for job in self.jobs
        )

    def check_layer(self, layer: ArrayLike, name: str) -> Rows:
        """Validate a layer against the plan's rows and the memory limit."""
        # What another library's probe needs for a sparse matrix is its own affair.
        is_left_sparse = SparseRows in self.keeps and not self.is_linear
        rows = check_matrix(
            layer,
            name,
            n_rows=self.plan.n_rows,
            cost=self._cost,
            keeps=self.keeps,
            sparse_cost=(lambda n, _: self._cost(n, 1)) if is_left_sparse else None,
        )
        return layer if isinstance(layer, Sequences) else rows

    def join(self, layer: Rows, extra: Rows, name: str) -> Rows:
        """Return two checked arrays side by side; lazily if they are large."""
        n_rows = layer.shape[0]
        width = layer.shape[1] + extra.shape[1]
        dtype = np.dtype(work_dtype(layer, extra))
        if isinstance(layer, Sequences):
            size = dtype.itemsize * width * layer.lengths.sum()
            check_memory(size, f"{name} with the given columns")
            return layer.with_columns(np.asarray(extra))
        copy = dtype.itemsize * n_rows * width if is_worth_keeping(n_rows, width) else 0
        check_memory(self._cost(n_rows, width) + copy, f"{name} with the given columns")
        return derive(side_by_side, [layer, extra], width, dtype)

    def _cost(self, n_rows: int, width: int) -> float:
        """Return `memory`, after refusing a job that its targets make too large."""
        needed = self.memory(n_rows, width)
        tasks = self.plan.tasks
        widest = max(tasks, key=lambda task: task.target.n_classes)
        one_column = replace(
            widest,
            target=Target(widest.name, widest.target.first_column, None),
            answers=widest.target.first_column[:, None],
            second=None,
        )
        least = self.plan.with_tasks([one_column])
        if all(
            job.fitter.memory(least, n_rows, width) < memory_limit() / 2
            for job in self.jobs
        ):
            if widest.target.n_classes > len(tasks):
                job = f"Target {widest.name!r}, of {widest.target.n_classes:,} classes,"
                way_out = "Pass a quantity as floats or ids as groups, lower n_controls"
            else:
                job = f"Scoring {len(tasks):,} targets with their controls"
                way_out = "Pass fewer targets at a time, lower n_controls"
            check_memory(needed, job, way_out)
        return needed

    def score(
        self,
        layer: LayerStatistics,
        *,
        count_classes: bool = False,
        keep_probes: bool = False,
        n_given: int = 0,
        by_fold: bool = False,
    ) -> LayerScores:
        """Cross-validate every task on one layer, whose last columns may be given."""
        scores = LayerScores()
        for job in inner_progress(self.jobs, "Targets"):
            job = job.for_width(layer.X.shape[1])
            plan = job.plan
            fitter = job.fitter.with_given(n_given, layer.X.shape[1])
            predictions = job.predictions(with_labels=count_classes or keep_probes)
            scores.cautions |= job.study.fit_and_predict(fitter, layer, [predictions])
            for task in plan.tasks:
                scores.control_scores[task.name] = predictions.control_score(task)
            predictions.forget_controls()
            for task in plan.tasks:
                if by_fold:
                    scores.folds[task.name] = predictions.fold_evidence(task)
                evidence = predictions.evidence(task)
                evidence = evidence.of_linear_probe(predictions.n_weights, task.chance)
                scores.evidence[task.name] = evidence
                # An accuracy that is above chance hides nothing, and AUC takes time.
                is_shown = (
                    task.target.n_classes
                    and evidence.interval(CLEAR_TAIL).low > task.chance
                )
                if task.second and not is_shown:
                    scores.second_scores[task.name] = predictions.second_score(task)
                if count_classes and task.target.n_classes:
                    scores.class_counts[task.name] = predictions.class_counts(task)
                if keep_probes:
                    rows = np.unique(np.concatenate([s[0] for s in task.splits]))
                    probe = fitter.fit_rows(
                        self.probes[task.name], layer, task.target, rows, plan.groups
                    )
                    probe = with_scored_threshold(probe, task, predictions)
                    scores.probes[task.name] = probe
                    scores.outputs[task.name] = outputs_by_row(predictions, task)
        return scores

    def obstacle_in(self, layer: Rows) -> Caution | None:
        """Return a caution if the folds part copies of rows, which share a target."""
        plan = self.plan
        targets = [task.target for task in plan.tasks]
        # Without copies in all layers, only a target that repeats makes them likely.
        is_likely = plan.design.n_copies or any(target.repeats for target in targets)
        if plan.types is not None or plan.design.may_part_copies or not is_likely:
            return None
        are_grouped = plan.design.n_copies > 0
        if folds_part_copies(layer, targets, plan.splits, are_grouped=are_grouped):
            return COPIED_ROWS
        return None

    def test(
        self, layer: LayerStatistics, scores: LayerScores, given: Rows | None = None
    ) -> None:
        """Add to a layer's scores what their verdicts need: the linear test."""
        scores.test = LinearTest(self.study.standard, self.plan.seed)
        scores.obstacle = self.obstacle_in(layer.X)
        if scores.obstacle:
            scores.cautions.add(scores.obstacle)
            return
        in_doubt = {
            task.name: task
            for task in self.plan.tasks
            if needs_test(
                self.study,
                task,
                scores.evidence[task.name].interval,
                has_given=given is not None,
            )
        }
        scores.test.add_tasks(
            layer, self.plan, in_doubt, given=given, is_linear=self.is_linear
        )

    def claim(self, scores: LayerScores, task: Task) -> Claim:
        """Return what a tested layer is judged by on one task, its baselines aside."""
        evidence = scores.evidence[task.name]
        return Claim(
            question=task.name,
            plan=self.plan,
            task=task,
            evidence=evidence,
            interval=evidence.interval,
            outcome=scores.test.outcomes.get(task.name),
            is_linear=self.is_linear,
            obstacle=scores.obstacle,
        )


def default_probe(metric: Metric, standardize: Any = "robust") -> Any:
    """Return the probe of a study that names none."""
    if not metric.for_classes:
        return RidgeProbeCV(standardize=standardize)
    return RidgeProbeClassifierCV(standardize=standardize, readout="logistic")
