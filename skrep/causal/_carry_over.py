"""Check that an erasure holds on rows that the eraser never saw.

On the eraser's own rows the class means coincide, so a probe that is trained there
learns nothing, whatever is left in other rows. The probe must be both trained and
scored within a fold's held-out rows.
"""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from .._core._moments import moments_of
from .._core._residuals import Regressors
from .._core._rows import derive
from .._core._statistics import LayerStatistics
from .._core._types import Array, Rows, Split
from .._inputs._labels import groups_of
from .._study._predictions import Predictions
from .._study._study import Study
from .._study.design._folds import make_splits, strata_of
from .._study.design._plan import Plan
from .._study.design._task import Task
from .._study.inference._evidence import Evidence
from .._study.metrics._scoring import metric_for
from ..exceptions import Caution
from ..probing._leace import Erasure
from ..probing._linear_map import robust_inverse_scale
from ..probing.studies._prober import Prober

# An erasure is checked by cross-validation within each fold's held-out rows, in as many
# folds as scikit-learn's default, and with at least two rows in each.
N_INNER_FOLDS = 5
MIN_HELD_OUT_ROWS = 10
# One group is scored, and the choice of alpha needs two more.
MIN_HELD_OUT_GROUPS = 3

UNCHECKED = Caution(
    "erasure_unchecked",
    f"No fold holds out {MIN_HELD_OUT_ROWS} rows, of {MIN_HELD_OUT_GROUPS} groups if "
    "there are groups, on which to check that the erasure carries over. Finding no "
    "effect therefore says little. Use fewer folds.",
)


def failure_caution(where: str) -> Caution:
    """Return the caution for an erasure that leaves the concept readable."""
    return Caution(
        "erasure_failed",
        f"The erasure did not carry over to held-out rows{where}: a probe that is "
        "trained on them still reads the concept. Finding no effect therefore does not "
        "show that it is unused. Use more rows for each column, or, for classes, "
        "intervention_test with method='swap'.",
    )


class CarryOver:
    """Folds inside each fold's held-out rows. `plan` is None if they are too few."""

    def __init__(self, study: Study, probe: Any) -> None:
        outer = study.plan
        self.study = study
        self.probe = probe
        self.inner_splits = [_split_again(outer, test) for _, test in outer.splits]
        splits = [split for of_fold in self.inner_splits for split in of_fold]
        self.plan: Plan | None = None
        if not splits:
            return
        tasks = []
        for task in outer.tasks:
            # The mean of R² over such small folds would be far too low.
            metric = task.metric
            if not metric.for_classes:
                metric = metric_for(task.target, "pooled_r2")
            elif not any(metric._is_defined(task.target.values[t]) for _, t in splits):
                return
            tasks.append(outer.plan_task(task.target, metric, splits))
        self.plan = outer.with_tasks(tasks)

    def score(
        self, layer: Rows, erasures: Sequence[Erasure], given: Regressors | None
    ) -> list[Evidence]:
        """Return each concept's evidence, given each fold's erasure.

        What given columns explain is meant to stay, and is hidden from the probe.
        """
        assert self.plan is not None
        found: dict[str, Evidence] = {}
        # An erasure leaves a faint trace in units that are silent in so few rows. The
        # default probe would blow that up, so it gets the whole layer's scale instead.
        scale = np.ones(layer.shape[1])
        if self.probe is None:
            scale = robust_inverse_scale(moments_of([layer], [], extremes=True))
        prober = Prober(self.study.with_plan(self.plan), self.probe, standardize=False)
        for job in prober.jobs:
            plan = job.plan
            predictions = job.predictions()
            for erasure, splits in zip(erasures, self.inner_splits, strict=True):
                numbers = map(predictions.fold_of, splits)
                if folds := [fold for fold in numbers if fold is not None]:
                    erased = derive(
                        partial(_erase, erasure, scale), [layer], len(scale), float
                    )
                    erased = erased if given is None else given.residuals(erased)
                    job.study.fit_and_predict(
                        job.fitter, LayerStatistics(erased), [predictions], folds
                    )
            for task in plan.tasks:
                _keep_in_range(predictions, task)
            found |= {task.name: predictions.evidence(task) for task in plan.tasks}
        return [found[task.name] for task in self.plan.tasks]


def _erase(erasure: Erasure, scale: Array, block: Array) -> Array:
    return erasure.apply(block) * scale


def _keep_in_range(predictions: Predictions, task: Task) -> None:
    """Clip a quantity's predictions to its range, so no wild one sets the score."""
    if not task.target.n_classes:
        values = task.target.values
        for outputs in predictions.outputs(predictions.request(task)):
            outputs.clip(values.min(), values.max(), out=outputs)


def _split_again(outer: Plan, rows: Array) -> list[Split]:
    groups = groups_of(outer.groups, rows)
    n_units = len(rows) if groups is None else int(groups.max()) + 1
    if len(rows) < MIN_HELD_OUT_ROWS or n_units < MIN_HELD_OUT_GROUPS:
        return []
    targets = [task.target.take(rows) for task in outer.tasks]
    with warnings.catch_warnings():
        # So few rows may have a class that cannot be in every fold, which is harmless.
        warnings.filterwarnings("ignore", "The least populated class")
        n_splits = min(N_INNER_FOLDS, n_units)
        y, stratify = strata_of(targets, n_splits)
        splits = make_splits(n_splits, y, groups, stratify=stratify, seed=outer.seed)
    return [(rows[train], rows[test]) for train, test in splits]
