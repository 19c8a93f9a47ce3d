"""Everything about a study but the layers: targets, rows, folds and controls."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any
from zlib import crc32

import numpy as np
from numpy.typing import ArrayLike

from .._core._columns import TargetColumns
from .._core._memory import check_memory
from .._core._types import Array, Split
from .._inputs._labels import check_groups, check_labels
from .._inputs._options import draw_seed
from .._inputs._targets import Target
from ..exceptions import Caution
from ._controls import control_targets, few_types_seen, group_leaders
from ._evidence import Sample
from ._folds import run_length, splits_for
from .metrics._metric import N_PARTS, Metric

# Influences are summed within this many bins of rows or groups, which bounds the
# memory that intervals take and leaves their variance unbiased.
MAX_UNITS = 4096


# A normal quantity has a kurtosis of 3. Its rows over its kurtosis is the number of
# rows that carry its variance.
HEAVY_KURTOSIS = 8
MIN_CARRYING_ROWS = 40


class UnscorableTarget(ValueError):
    """A target has no score on a study's folds."""


def unscored(reason: str) -> Caution:
    """Return the caution for one of several targets that has no score."""
    return Caution("unscored_target", f"{reason} Its scores are NaN.")


@dataclass(frozen=True, eq=False)
class Task:
    """One target, and how it is scored."""

    target: Target
    metric: Metric
    # (n_rows, 1 + n_controls): the target's values, and then those of each control.
    answers: Array
    # The folds, cut down to the rows that have this target. Tasks that have the same
    # rows share one list.
    splits: list[Split]
    chance: float
    sample: Sample
    # The unit of each row, and the share of the score that rests on each unit.
    units: Array
    unit_shares: Array
    # The same target under a metric that may show what the default one hides.
    second: "Task | None" = None

    @property
    def name(self) -> str:
        """The name of the target."""
        return self.target.name


@dataclass(frozen=True, eq=False)
class Design:
    """Tasks on the same rows, fixed once so that every layer is scored alike."""

    tasks: list[Task]
    splits: list[Split]  # before any rows are dropped
    groups: Array | None
    types: tuple[Array, Array] | None  # the distinct types, and each row's index
    units: Array  # the bin of each row; intervals take bins to be independent
    seed: int  # for probes that are random
    cautions: tuple[Caution, ...]

    @property
    def n_rows(self) -> int:
        """The number of rows that every layer must have."""
        return len(self.units)

    @property
    def columns(self) -> TargetColumns:
        """All targets and controls, as the columns of a linear model."""
        return TargetColumns(
            tuple(task.answers for task in self.tasks),
            tuple(task.target.n_classes for task in self.tasks),
        )

    def with_tasks(self, tasks: Iterable[Task]) -> "Design":
        """Return the design for other tasks on its rows."""
        return replace(self, tasks=list(tasks))

    def without_controls(self) -> "Design":
        """Return the design of the real targets alone, for baselines."""
        return self.with_tasks(
            replace(task, answers=task.answers[:, :1], second=None)
            for task in self.tasks
        )

    def plan_task(
        self, target: Target, metric: Metric, splits: list[Split], controls: list[Array]
    ) -> Task:
        """Return the task of scoring a target on some folds of this design's rows."""
        splits = _scorable_folds(target, metric, splits)
        tests = tests_to_score(metric, splits)
        truths = [target.values[test] for test in tests]
        scored = np.concatenate(tests)
        shares = np.concatenate([metric._shares(truth) for truth in truths]) / len(
            tests
        )
        units = self.units
        if not metric.has_exact_influences:
            units = _merged_into_parts(units, scored)
        unit_shares = np.bincount(units[scored], shares)

        # Groups that each have one value of the target are one draw of it apiece.
        is_scored = np.bincount(scored) > 0
        draws = scored
        n_groups = None
        if self.groups is not None:
            group_names, groups = np.unique(self.groups[scored], return_inverse=True)
            n_groups = len(group_names)
            if group_leaders(target.values[scored], groups) is not None:
                draws = groups
        sample = Sample(
            n_rows=int(is_scored.sum()),
            n_groups=n_groups,
            n_folds=len(splits),
            n_effective=float(1 / np.square(unit_shares).sum()),
            n_draws=float(1 / np.bincount(draws, shares).max()),
            # With several folds each row both trains and is scored, so two rows can
            # help each other's predictions. That at most doubles the variance.
            variance_factor=2.0 if len(splits) > 1 else 1.0,
            lowest=metric.lowest,
            highest=metric.highest,
            cost_of_a_miss=metric.cost_of_a_miss,
            fingerprint=_fingerprint(target, splits, self.units),
            unit=metric.unit,
        )
        chance = _chance(target, metric, splits)
        answers = target.values[:, None]
        if controls:
            answers = np.column_stack([answers, *controls])
        return Task(target, metric, answers, splits, chance, sample, units, unit_shares)


def make_design(
    targets: Sequence[Target],
    metrics: Sequence[Metric],
    *,
    cv: Any,
    groups: ArrayLike | None,
    rng: np.random.Generator,
    types: ArrayLike | None = None,
    n_controls: int = 0,
    may_skip: bool = False,
) -> Design:
    """Validate the arguments of a study, and draw its folds and controls.

    With `may_skip`, a target that these folds cannot score gets a caution and no task.
    """
    n_rows = len(targets[0].values)
    group_codes = check_groups(groups, n_rows)
    checked_types = None if types is None else check_labels(types, "types", n_rows)
    _check_size(targets, n_controls)
    fold_seed = draw_seed(rng)
    control_seed = draw_seed(rng)
    probe_seed = draw_seed(rng)

    splits = splits_for(targets, cv, group_codes, fold_seed)
    ids = np.arange(n_rows) if group_codes is None else group_codes
    runs = ids // run_length(targets, splits) if group_codes is None else ids
    units = (runs % MAX_UNITS).astype(np.int16)
    design = Design([], splits, group_codes, checked_types, units, probe_seed, ())

    tasks: list[Task] = []
    cautions: list[Caution] = []
    splits_by_rows = {b"": splits}
    for target, metric in zip(targets, metrics, strict=True):
        key = b"" if target.is_known is None else target.is_known.tobytes()
        controls = control_targets(
            target, group_codes, checked_types, n_controls, control_seed
        )
        try:
            if key not in splits_by_rows:
                splits_by_rows[key] = _known_rows_of_folds(target, splits)
            own_splits = splits_by_rows[key]
            task = design.plan_task(target, metric, own_splits, controls)
        except UnscorableTarget as error:
            if not may_skip or (target is targets[-1] and not tasks):
                raise
            cautions.append(unscored(str(error)))
            continue
        tasks.append(task)
        cautions += cautions_about(task)
        if n_lost := len(own_splits) - len(task.splits):
            cautions.append(
                Caution(
                    "folds_left_out",
                    f"Target {target.name!r} has only one class in {n_lost} of "
                    f"{len(own_splits)} held-out folds, where {metric.title} is "
                    "undefined, so those folds are left out. Use fewer folds, or ones "
                    "that each have its rare class.",
                )
            )

    if any(np.isin(ids[test], ids[train]).any() for train, test in splits):
        what = "Rows" if groups is None else "Groups"
        cautions.append(
            Caution(
                "overlapping_folds",
                f"{what} lie on both sides of a fold of cv, so scores may be too high.",
            )
        )
    if checked_types is not None and n_controls:
        codes = checked_types[1]
        seen = [np.isin(codes[test], codes[train]).mean() for train, test in splits]
        cautions += few_types_seen(float(np.mean(seen)))
    return replace(design, tasks=tasks, cautions=tuple(cautions))


def tests_to_score(metric: Metric, splits: Sequence[Split]) -> list[Array]:
    """Return the sets of held-out rows whose scores are averaged."""
    tests = [test for _, test in splits]
    return [np.concatenate(tests)] if metric.pools_folds else tests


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
        return np.full(len(test), values.mean())
    counts = np.bincount(values, minlength=target.n_classes)
    if metric.needs[0] == "predictions":
        return np.full(len(test), counts.argmax())
    shares = metric._from_shares(counts / len(train))
    return np.broadcast_to(shares, (len(test), len(shares)))


def _fingerprint(target: Target, splits: list[Split], units: Array) -> int:
    parts = [units, target.values]
    for train, test in splits:
        # The order of training rows does not matter, and they are many.
        parts += [test.astype(np.int64), np.array([len(train), train.sum()], np.int64)]
    checksum = 0
    for part in parts:
        checksum = crc32(part.tobytes(), checksum)
    return checksum


def cautions_about(task: Task) -> Iterator[Caution]:
    """Yield what limits a task's scores, whatever the layer."""
    if np.count_nonzero(task.unit_shares) < 2:
        yield (
            Caution(
                "few_units",
                f"Target {task.name!r} is scored on a single row or group, which gives "
                "no interval, so no layer can be shown to be above chance. Hold out "
                "several.",
            )
        )
    if not task.metric.for_classes:
        yield from _heavy_tails(task)
    elif task.metric.needs == ("probabilities",) and np.isinf(task.metric.lowest):
        yield from _unseen_classes(task)
    truths = [task.target.values[test] for _, test in task.splits]
    yield from task.metric._cautions(task.name, truths)


def _unseen_classes(task: Task) -> Iterator[Caution]:
    """Yield a caution if a fold holds out a class that it does not train on."""
    values = task.target.values
    n_unseen = sum(
        (~np.isin(values[test], values[train])).sum() for train, test in task.splits
    )
    if n_unseen:
        yield (
            Caution(
                "unseen_class",
                f"Target {task.name!r} has held-out rows ({n_unseen:,}) of a class "
                "that their fold did not train on. Such a class gets a probability of "
                f"0, which can outweigh all other rows in the {task.metric.title}. "
                "Merge rare classes, or replace them with None and pass "
                "missing='drop'.",
            )
        )


def _heavy_tails(task: Task) -> Iterator[Caution]:
    """Yield a caution if a few rows hold much of a quantity's variance."""
    values = task.target.values[task.target.known_rows]
    gaps = values - values.mean()
    squares = np.square(gaps / np.abs(gaps).max())
    kurtosis = np.square(squares).mean() / squares.mean() ** 2
    n_carrying = task.sample.n_rows / kurtosis
    if kurtosis > HEAVY_KURTOSIS and n_carrying < MIN_CARRYING_ROWS:
        yield (
            Caution(
                "heavy_tails",
                f"Target {task.name!r} has heavy tails: about "
                f"{np.ceil(n_carrying):.0f} scored rows carry its variance, so "
                f"{task.metric.title} may be further from its value on new rows than "
                "its interval says. Probe the target's logarithm or its ranks.",
            )
        )
