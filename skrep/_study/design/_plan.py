"""Everything about a probing study but the layers: targets, folds and controls."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any
from zlib import crc32

import numpy as np
from numpy.typing import ArrayLike

from ..._core._columns import TargetColumns
from ..._core._memory import check_memory
from ..._core._types import Array, Split
from ..._inputs._labels import check_labels, group_leaders
from ..._inputs._options import draw_seed
from ..._inputs._targets import Target
from ...exceptions import Caution
from ..inference._evidence import Sample
from ..metrics._metric import N_PARTS, Metric
from ..metrics._scoring import metric_for
from ._controls import few_types_seen, with_controls
from ._design import Design
from ._folds import (
    Folds,
    between_share,
    main_factor,
    make_folds,
    parts_groups,
    strata_of,
)
from ._task import Task, cautions_about, lack_of_power, obstacles_to

# Influences are summed within this many bins of rows or groups, which bounds the
# memory that intervals take and leaves their variance unbiased.
MAX_UNITS = 4096

# An interval of a series is relied on if no more than these shares of a held-out row's
# dependence are on training rows, and on other runs. Both are empirical: beyond them,
# blocks of trials and groups that are cut from one series give false findings.
MAX_TRUSTED_LEAK = 0.1
MAX_TRUSTED_BETWEEN_RUNS = 0.2
# With a user's folds that leak more than this, a score says little. It is empirical,
# and lies between the leak of `KFold` and that of shuffled `KFold` on an AR(0.9)
# series.
MAX_DECIDED_LEAK = 0.4


class UnscorableTarget(ValueError):
    """A target has no score on a study's folds."""


def unscored(reason: str) -> Caution:
    """Return the caution for one of several targets that has no score."""
    return Caution("unscored_target", f"{reason} Its scores are NaN.")


@dataclass(frozen=True, eq=False)
class Plan:
    """Tasks on the same rows, fixed once so that every layer is scored alike."""

    design: Design
    tasks: list[Task]
    folds: Folds  # before any rows are dropped
    groups: Array | None  # the factor that inner folds keep whole
    types: tuple[Array, Array] | None  # the distinct types, and each row's index
    # For each factor, the bin of each row. Intervals take bins to be independent.
    units: Sequence[Array]
    # False if rows that depend on each other lie in different folds or units, so that
    # an interval is no ground for a verdict.
    trusts_intervals: bool
    seed: int  # for probes that are random, and for random signs
    cautions: tuple[Caution, ...]

    @property
    def n_rows(self) -> int:
        """The number of rows that every layer must have."""
        return self.design.n_rows

    @property
    def splits(self) -> list[Split]:
        """The training and held-out rows of each fold."""
        return self.folds.splits

    def describe(self) -> str:
        """Say in one sentence what is assumed."""
        return f"{self.design.describe()}, {self.folds.describe()}"

    @cached_property
    def columns(self) -> TargetColumns:
        """All targets and controls, as the columns of a linear model."""
        return TargetColumns(
            tuple(task.target.for_linear_model(task.answers) for task in self.tasks),
            tuple(task.target.n_classes for task in self.tasks),
        )

    def with_tasks(self, tasks: Iterable[Task]) -> "Plan":
        """Return the plan for other tasks on its rows."""
        return replace(self, tasks=list(tasks))

    def without_controls(self) -> "Plan":
        """Return the plan of the real targets alone, for baselines."""
        return self.with_tasks(
            replace(task, answers=task.answers[:, :1], second=None)
            for task in self.tasks
        )

    def plan_task(self, target: Target, metric: Metric, splits: list[Split]) -> Task:
        """Return the task of scoring a target, with no controls, on some folds."""
        # A guessed fold may hold only a narrow range of a quantity.
        if self.design.question and metric.name == "r2":
            metric = metric_for(target, "pooled_r2")
        splits = _scorable_folds(target, metric, splits)
        tests = tests_to_score(metric, splits)
        truths = [target.values[test] for test in tests]
        scored = np.concatenate(tests)
        shares = np.concatenate([metric._shares(truth) for truth in truths]) / len(
            tests
        )
        units = self.units
        if not metric.has_exact_influences:
            units = [_merged_into_parts(bins, scored) for bins in units]
        unit_shares = [np.bincount(bins[scored], shares) for bins in units]

        # Of crossed factors, the one with the fewest units sets the limits.
        n_draws = 1 / np.bincount(scored, shares).max()
        kept = 1.0
        for codes in self.design.clusters:
            groups = np.unique(codes[scored], return_inverse=True)[1]
            share_kept = _share_of_groups_kept(target, metric, codes, tests)
            kept = min(kept, share_kept)
            # Groups that each have one value of the target are one draw of it apiece.
            if group_leaders(target.values[scored], groups) is not None:
                n_draws = min(n_draws, share_kept / np.bincount(groups, shares).max())
        n_groups = [len(np.unique(codes[scored])) for codes in self.design.factors]
        sample = Sample(
            n_rows=int(np.count_nonzero(np.bincount(scored))),
            n_groups=min(n_groups, default=None),
            n_folds=len(splits),
            n_effective=float(
                kept / max(np.square(of_factor).sum() for of_factor in unit_shares)
            ),
            n_draws=float(n_draws),
            # With several folds each row both trains and is scored, so two rows can
            # help each other's predictions. That at most doubles the variance.
            variance_factor=(2.0 if len(splits) > 1 else 1.0) / kept,
            lowest=metric.lowest,
            highest=metric.highest,
            cost_of_a_miss=metric.cost_of_a_miss,
            fingerprint=_fingerprint(target, splits, self.units),
            declared_fingerprint=self._declared_fingerprint(target, splits),
            unit=metric.unit,
            is_by_parts=not metric.has_exact_influences,
        )
        chance = _chance(target, metric, splits)
        answers = target.values[:, None]
        return Task(target, metric, answers, splits, chance, sample, units, unit_shares)

    def _declared_fingerprint(self, target: Target, splits: list[Split]) -> int:
        """Return a checksum of what the user has said, which no guess changes."""
        seeds = np.array([self.seed, len(self.splits)])
        if self.folds.are_given:
            return _fingerprint(target, splits, self.design.declared)
        return _fingerprint(target, [], [*self.design.declared, seeds])


def make_plan(
    design: Design,
    targets: Sequence[Target],
    metrics: Sequence[Metric],
    *,
    cv: Any,
    rng: np.random.Generator,
    types: ArrayLike | None = None,
    n_controls: int = 0,
    may_skip: bool = False,
) -> Plan:
    """Draw a study's folds and controls. `cv` is the user's, or finished `Folds`.

    With `may_skip`, a target that these folds cannot score gets a caution and no task.
    """
    checked_types = None
    if types is not None:
        checked_types = check_labels(types, "types", design.n_rows)
    _check_size(targets, n_controls)
    fold_seed = draw_seed(rng)
    control_seed = draw_seed(rng)
    probe_seed = draw_seed(rng)

    folds = cv
    if not isinstance(cv, Folds):
        folds = make_folds(design, cv, *strata_of(targets, cv), fold_seed)
    splits = folds.splits
    leak = 0.0 if design.series is None else design.series.leak(splits)
    between_runs = 0.0 if design.series is None else design.series.leak_between_runs
    trusts_intervals = (
        leak <= MAX_TRUSTED_LEAK
        and between_runs <= MAX_TRUSTED_BETWEEN_RUNS
        and design.batches is None
    )
    if design.question and design.factors and folds.are_given:
        trusts_intervals &= not parts_groups(splits, design.factors)
    plan = Plan(
        design=design,
        tasks=[],
        folds=folds,
        groups=main_factor(targets[0], design.clusters),
        types=checked_types,
        units=[(codes % MAX_UNITS).astype(np.int16) for codes in _unit_levels(design)],
        trusts_intervals=trusts_intervals,
        seed=probe_seed,
        cautions=(),
    )
    of_folds = _obstacle_in_folds(design, folds, leak)
    shared_cautions = list(filter(None, [design.obstacle, of_folds]))
    if of_folds is None and folds.are_given and leak > MAX_TRUSTED_LEAK:
        shared_cautions.append(ordered_rows("may be too high", folds))

    tasks: list[Task] = []
    cautions: list[Caution] = []
    splits_by_rows = {b"": splits}
    for target, metric in zip(targets, metrics, strict=True):
        key = b"" if target.is_known is None else target.is_known.tobytes()
        try:
            if key not in splits_by_rows:
                splits_by_rows[key] = _known_rows_of_folds(target, splits)
            target_splits = splits_by_rows[key]
            task = plan.plan_task(target, metric, target_splits)
        except UnscorableTarget as error:
            if not may_skip or (target is targets[-1] and not tasks):
                raise
            cautions.append(unscored(str(error)))
            continue
        obstacles = list(obstacles_to(task, design))
        few_units = None if obstacles else lack_of_power(task, design.factors)
        cautions += filter(None, [few_units, *obstacles, *cautions_about(task)])
        factor = main_factor(target, design.factors)
        answers = with_controls(target, factor, checked_types, n_controls, control_seed)
        tasks.append(
            replace(
                task,
                answers=answers,
                obstacle=next(iter(obstacles), of_folds),
                lack_of_power=few_units,
            )
        )
        if n_lost := len(target_splits) - len(task.splits):
            cautions.append(
                Caution(
                    "folds_left_out",
                    f"Target {target.name!r} has only one class in {n_lost} of "
                    f"{len(target_splits)} held-out folds, where {metric.title} is "
                    "undefined, so those folds are left out. Use fewer folds, or ones "
                    "that each have its rare class.",
                )
            )

    cautions += shared_cautions
    if checked_types is not None and n_controls:
        kinds = checked_types[1]
        seen = [np.isin(kinds[test], kinds[train]).mean() for train, test in splits]
        cautions += few_types_seen(float(np.mean(seen)))
    return replace(plan, tasks=tasks, cautions=tuple(cautions))


def _unit_levels(design: Design) -> Sequence[Array]:
    """Return each factor's units, in codes that crossed factors have in common."""
    return design.levels if len(design.factors) > 1 else design.units


def _obstacle_in_folds(design: Design, folds: Folds, leak: float) -> Caution | None:
    """Return a caution if folds part rows which depend on each other."""
    levels = design.levels
    if folds.are_given and parts_groups(
        folds.splits, levels or [np.arange(design.n_rows)]
    ):
        what = "Groups" if design.declared else "Rows"
        shared = " Equal labels in two factors are one group." * (len(levels) > 1)
        return Caution(
            "overlapping_folds",
            f"{what} lie on both sides of a fold of cv, so scores may be too high and "
            f"the verdicts are undecided. Pass a number as cv.{shared}",
        )
    is_crossed_series = design.series is not None and len(design.factors) > 1
    if is_crossed_series or (folds.are_given and leak > MAX_DECIDED_LEAK):
        outcome = "may be far too high and the verdicts are undecided"
        return ordered_rows(outcome, folds)
    return None


def ordered_rows(outcome: str, folds: Folds) -> Caution:
    """Return the caution that folds part the neighbours of a series."""
    way_out = "Pass a number as cv, which gives contiguous folds with gaps."
    if not folds.are_given:
        way_out = "Pass long stretches of time as a factor of groups."
    return Caution(
        "ordered_rows",
        "Neighbouring rows are alike, as are their targets, and the folds put them on "
        f"both sides. So scores {outcome}. {way_out} If the order means nothing, pass "
        "order=False.",
    )


def tests_to_score(metric: Metric, splits: Sequence[Split]) -> list[Array]:
    """Return the sets of held-out rows whose scores are averaged."""
    tests = [test for _, test in splits]
    return [np.concatenate(tests)] if metric.pools_folds else tests


def _share_of_groups_kept(
    target: Target, metric: Metric, groups: Array, tests: Sequence[Array]
) -> float:
    """Return the share of the groups that still count, once each fold is centred.

    A metric that compares the rows of a fold gets only k − 1 comparisons from k groups,
    in so far as the target varies between them. The AUC of 10 groups that each have one
    class needs this.
    """
    if not metric.compares_rows:
        return 1.0
    lost = [
        between_share(target, groups, test) / len(np.unique(groups[test]))
        for test in tests
    ]
    return max(1 - float(np.mean(lost)), np.finfo(float).eps)


def _merged_into_parts(units: Array, scored: Array) -> Array:
    """Deal the scored units out at random into the parts of a jackknife."""
    shuffled = np.random.default_rng(0).permutation(np.unique(units[scored]))
    part_of_unit = np.zeros(MAX_UNITS, dtype=units.dtype)
    part_of_unit[shuffled] = np.arange(len(shuffled)) % N_PARTS
    return part_of_unit[units]


def _check_size(targets: Sequence[Target], n_controls: int) -> None:
    """Refuse targets that, with their controls and predictions, would not fit."""
    n_copies = 2  # the true values and the predictions
    size = sum(target.values.nbytes for target in targets)
    check_memory(
        size + n_copies * size * (1 + n_controls),
        f"Scoring {len(targets):,} targets of {len(targets[0].values):,} rows, with "
        f"{n_controls} controls each,",
        "Pass fewer targets at a time or lower n_controls",
    )


def _known_rows_of_folds(target: Target, splits: list[Split]) -> list[Split]:
    """Drop the rows that lack the target, and the folds that then hold out none."""
    is_known = np.asarray(target.is_known)
    cut = [(train[is_known[train]], test[is_known[test]]) for train, test in splits]
    kept = [(train, test) for train, test in cut if len(test)]
    if not kept or not all(len(train) for train, _ in kept):
        raise UnscorableTarget(
            f"Target {target.name!r} is known in {is_known.sum():,} rows, which leaves "
            "a fold of cv without training rows, or all folds without held-out rows."
        )
    return kept


def _scorable_folds(target: Target, metric: Metric, splits: list[Split]) -> list[Split]:
    """Return the folds in which the metric is defined; `splits` itself if all are."""
    tests = tests_to_score(metric, splits)
    is_defined = [metric._is_defined(target.values[test]) for test in tests]
    if all(is_defined):
        return splits
    # Dropping the folds in which a quantity is constant would hide their errors.
    if metric.for_classes and any(is_defined):
        return list(compress(splits, is_defined))
    if not np.ptp(target.values[np.concatenate(tests)], axis=0).any():
        raise UnscorableTarget(
            f"Target {target.name!r} is constant in all held-out rows, so "
            f"{metric.title} is undefined. It needs rows that differ in the target."
        )
    other = "balanced_accuracy" if metric.for_classes else "pooled_r2"
    raise UnscorableTarget(
        f"Target {target.name!r} is constant in a held-out fold, or has one row "
        f"there, so {metric.title} is undefined. Use fewer, larger folds, or "
        f"scoring={other!r}."
    )


def _chance(target: Target, metric: Metric, splits: list[Split]) -> float:
    """Return the best score that is reached without a layer.

    The training rows' majority or mean is not enough. Holding out a fold tilts them
    away from that fold, so a guess that ignores them can do better.
    """
    truths = [target.values[test] for test in tests_to_score(metric, splits)]
    weights = [np.ones(len(truth)) for truth in truths]
    guesses = [_guess_from_training(target, metric, *split) for split in splits]
    if metric.pools_folds:
        guesses = [np.concatenate(guesses)]
    scores = [
        metric._try(truth, guess, weight)
        for truth, guess, weight in zip(truths, guesses, weights, strict=True)
    ]
    return float(np.fmax(metric.chance(truths, weights), np.mean(scores)))


def _guess_from_training(
    target: Target, metric: Metric, train: Array, test: Array
) -> Array:
    """Return the outputs on `test` of a model that saw only the training targets."""
    values = target.values[train]
    if target.classes is None:
        return np.full((len(test), *values.shape[1:]), values.mean(axis=0))
    counts = np.bincount(values, minlength=target.n_classes)
    if metric.needs[0] == "predictions":
        return np.full(len(test), counts.argmax())
    shares = metric._from_shares(counts / len(train))
    return np.broadcast_to(shares, (len(test), len(shares)))


def _fingerprint(target: Target, splits: list[Split], units: Sequence[Array]) -> int:
    parts = [*units, target.values]
    for train, test in splits:
        # The order of training rows does not matter, and they are many.
        parts += [test.astype(np.int64), np.array([len(train), train.sum()], np.int64)]
    checksum = 0
    for part in parts:
        checksum = crc32(part.tobytes(), checksum)
    return checksum
