"""Train probes on the rows of one domain, and score them on those of another."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.ndimage import maximum_filter1d

from ..._core._memory import check_memory
from ..._core._progress import inner_progress
from ..._core._statistics import LayerStatistics
from ..._core._types import Array, Rows, Split
from ..._inputs._labels import check_labels, groups_of, is_categorical, refuse_spellings
from ..._inputs._options import draw_seed
from ..._study._predictions import Predictions
from ..._study._study import Study
from ..._study._sweep import Source
from ..._study.design._design import Design
from ..._study.design._folds import Folds, inner_splits, make_folds
from ..._study.design._task import Task
from ..._study.inference._corrections import Standard
from ..._study.inference._effects import is_above
from ..._study.inference._evidence import Evidence, Interval
from ..._study.inference._linear_test import LinearTest
from ..._study.inference._verdicts import needs_test
from ...exceptions import Caution, prefixed
from .._linear_probe import is_built_in
from ._moved_monitor import Alarms, alarms_of, is_monitor
from ._prober import Prober, TaskBatch
from ._questions import Questions
from ._words import Words

MAX_DOMAINS = 100

# The cautions about a pair of domains that are not the same as those within each.
BETWEEN_DOMAINS = ("one_unit", "unscored_target")

# Each pair of domains numbers the independent units of all rows.
BYTES_PER_ROW_OF_A_PAIR = 2

# The luck of the training rows is found by leaving out each of this many parts of them.
MIN_PARTS = 5
MAX_PARTS = 10


def check_domains(domains: ArrayLike, n_rows: int) -> tuple[Array, Array]:
    """Return the distinct domains, and each row's index into them."""
    labels, codes = check_labels(domains, "domains", n_rows)
    if not 2 <= len(labels) <= MAX_DOMAINS:
        raise ValueError(
            f"domains must have from 2 to {MAX_DOMAINS} distinct values, got "
            f"{len(labels):,}."
        )
    if not is_categorical(domains):
        refuse_spellings(labels, "domains", "If they differ, pass a categorical.")
    return labels, codes


class Route(NamedTuple):
    """A target, with the domains that its probe is trained and tested on."""

    target: str
    train: str
    test: str


class Crossing(NamedTuple):
    """One job between two domains, and where its outputs on a layer are kept."""

    train: str
    test: str
    job: TaskBatch
    predictions: Predictions

    def tasks(self) -> Iterator[tuple[Route, Task]]:
        """Yield each task after its route."""
        for task in self.job.plan.tasks:
            yield Route(task.name, self.train, self.test), task


class TransferScores(NamedTuple):
    """What probing one layer found."""

    evidence: dict[Route, Evidence]
    # Between two domains, the scores of probes that each lacked some training rows.
    refits: dict[Route, list[float]]
    cautions: set[Caution]
    test: LinearTest  # of the routes that are not plainly above chance
    alarms: dict[Route, Alarms]  # of the routes that are scored as monitors
    obstacle: Caution | None = None  # to the verdicts of this layer alone


class Transfer:
    """The folds of every pair of domains, fixed once for all layers."""

    def __init__(
        self,
        study: Study,
        questions: Questions,
        domains: tuple[Array, Array],
        *,
        probe: Any,
        cv: Any,
        n_layers: int,
    ) -> None:
        design = study.design
        targets = questions.targets
        n_rows = len(targets[0].values)
        labels, codes = domains
        check_memory(
            BYTES_PER_ROW_OF_A_PAIR * n_rows * len(labels) ** 2,
            f"Pairing {len(labels)} domains of {n_rows:,} rows in all",
            "Merge domains or use fewer rows",
        )
        self.names = [str(label) for label in labels.tolist()]
        lead = next((target for target in targets if target.n_classes), None)
        strata = codes if lead is None else codes * lead.n_classes + lead.values
        folds = make_folds(design, cv, strata, True, draw_seed(study.rng))
        self.description = f"{design.describe()}, {folds.describe()}"

        seed = draw_seed(study.rng)
        plans = {}
        self.cautions = list(questions.cautions)
        pairs = list(product(enumerate(self.names), repeat=2))
        for (a, train), (b, test) in inner_progress(pairs, "Folds"):
            where = f"From domain {train!r} to {test!r}"
            try:
                between = _folds_between(design, codes == a, codes == b, folds)
                seeded = replace(study, rng=np.random.default_rng(seed))
                plan = seeded.planned(
                    targets, questions.metrics, cv=between, may_skip=True
                ).plan
            except ValueError as error:
                raise ValueError(f"{where}: {error}") from None
            plans[train, test] = plan
            if a == b:
                self.cautions += [
                    prefixed(f"In domain {test!r}:", c) for c in plan.cautions
                ]
            else:
                skipped = [c for c in plan.cautions if c.code in BETWEEN_DOMAINS]
                self.cautions += [prefixed(f"{where}:", c) for c in skipped]

        # A target is scored between all domains, or between none.
        scored = set.intersection(*({t.name for t in d.tasks} for d in plans.values()))
        if not scored:
            raise ValueError("No target can be scored in every domain.")
        self.study = study.with_claims(n_layers * len(scored) * len(plans))
        self.probers: dict[tuple[str, str], Prober] = {}
        self.tasks: dict[Route, Task] = {}
        for pair, plan in plans.items():
            tasks = [task for task in plan.tasks if task.name in scored]
            self.probers[pair] = Prober(
                self.study.with_plan(plan.with_tasks(tasks)), probe
            )
            self.tasks |= {Route(task.name, *pair): task for task in tasks}
        self.seed = seed
        self.is_linear = probe is None or is_built_in(probe)
        self.cautions += _classes_not_trained_on(self.tasks)

    def check_layer(self, layer: ArrayLike, name: str) -> Rows:
        """Validate a layer against the study's rows and the memory limit."""
        return next(iter(self.probers.values())).check_layer(layer, name)

    def score(self, layer: Rows, source: Source) -> TransferScores:
        """Score every route on one layer. Twins need no refits."""
        probers = self.probers
        if isinstance(layer, Words):
            probers = {
                pair: prober.for_words(layer) for pair, prober in probers.items()
            }
            layer = layer.row_numbers
        statistics = LayerStatistics(layer)
        routes = []
        refitted = []
        moved = []
        for (train, test), prober in probers.items():
            for job in prober.jobs:
                routes.append(Crossing(train, test, job, job.predictions()))
                if source.kind == "layer" and train != test:
                    refit = self._without_each_part(job, train)
                    refitted.append(Crossing(train, test, refit, refit.predictions()))
                for task in filter(is_monitor, job.plan.tasks):
                    monitor = self._with_home_folds(job, task, train)
                    moved.append(Crossing(train, test, monitor, monitor.predictions()))

        check_memory(
            sum(
                crossing.predictions.memory()
                for crossing in [*routes, *refitted, *moved]
            ),
            f"Keeping the held-out outputs of {len(probers):,} pairs of domains",
            "Merge domains, use fewer rows or targets",
        )

        # Crossings with the same tasks and fitter are fitted in one go, each distinct
        # set of training rows once. A ridge fitter then reads the layer a single time.
        together = defaultdict(list)
        for crossing in [*routes, *refitted, *moved]:
            together[tuple(task.name for task in crossing.job.plan.tasks)].append(
                crossing
            )
        scores = TransferScores(
            {}, {}, set(), LinearTest(self.study.standard, self.seed), {}
        )
        for crossings in together.values():
            all_predictions = [crossing.predictions for crossing in crossings]
            study, fitter = crossings[0].job
            scores.cautions.update(
                study.fit_and_predict(fitter, statistics, all_predictions)
            )

        for crossing in inner_progress(routes, "Scores"):
            for route, task in crossing.tasks():
                scores.evidence[route] = crossing.predictions.evidence(task)
        for crossing in refitted:
            for route, task in crossing.tasks():
                scores.refits[route] = crossing.predictions.fold_scores(task)
        monitors = {route: c.predictions for c in moved for route, _ in c.tasks()}
        for route, away in monitors.items():
            at_home = monitors[route._replace(test=route.train)]
            scores.alarms[route] = alarms_of(self.tasks[route], at_home, away)
        if source.kind != "layer":
            return scores
        statistics = statistics.of_means()
        for name in self.names:
            if obstacle := self.probers[name, name].obstacle_in(statistics.X):
                scores.cautions.add(obstacle)
                return scores._replace(obstacle=obstacle)
        self._test(statistics, scores)
        return scores

    def _test(self, layer: LayerStatistics, scores: TransferScores) -> None:
        """Run the linear test for the routes whose scores leave doubt."""
        for (train, test), prober in inner_progress(self.probers.items(), "Tests"):
            in_doubt = {}
            for task in prober.plan.tasks:
                route = Route(task.name, train, test)
                interval = partial(self.interval, scores, route)
                if needs_test(prober.study, task, interval):
                    in_doubt[route] = task
            scores.test.add_tasks(
                layer,
                prober.plan,
                in_doubt,
                is_between=train != test,
                is_linear=self.is_linear,
            )

    def interval(self, scores: TransferScores, route: Route, tail: float) -> Interval:
        """Return a route's score with its bounds.

        A direction that is partly luck can still score well in another domain, if that
        holds the target strongly. The bounds between domains allow for that luck.
        """
        evidence = scores.evidence[route]
        if route.train == route.test:
            return evidence.interval(tail)
        score, low, high = evidence.interval_over_training(scores.refits[route], tail)
        home = route._replace(test=route.train)
        at_home = scores.evidence[home]
        if is_above(
            at_home, self.tasks[home].chance, Standard(self.study.standard.confidence)
        ):
            return Interval(score, low, high)
        # The direction may be all luck, and then the refits show too little of it.
        chance = self.tasks[route].chance
        return Interval(score, min(low, chance), max(high, chance))

    def _with_home_folds(self, job: TaskBatch, task: Task, source: str) -> TaskBatch:
        """Return one task's job, in which the probes are those of the source's folds.

        A route with several folds has them already.
        """
        if len(task.splits) == 1:
            ((allowed, goal),) = task.splits
            at_home = self.tasks[Route(task.name, source, source)].splits
            splits = [(train[np.isin(train, allowed)], goal) for train, _ in at_home]
            task = replace(task, splits=splits)
        return job._replace(study=job.study.with_tasks([task]))

    def _without_each_part(self, job: TaskBatch, source: str) -> TaskBatch:
        """Return the job whose folds each lack a part of the source domain's rows.

        They all score the same rows, so only their training makes them differ.
        """
        first = job.plan.tasks[0]
        trains, tests = zip(*first.splits, strict=True)
        parts = _cut_into_parts(
            np.unique(np.concatenate(trains)),
            self.tasks[Route(first.name, source, source)].splits,
            job.plan.groups,
        )
        goal = np.unique(np.concatenate(tests))
        splits = [(train, goal) for train, _ in parts]
        tasks = (replace(task, splits=splits) for task in job.plan.tasks)
        return job._replace(study=job.study.with_tasks(tasks))


def _cut_into_parts(
    rows: Array, folds: list[Split], groups: Array | None
) -> list[Split]:
    """Return the folds if they will do as parts, since they are fitted anyway."""
    n_left_out = sum(len(rows) - len(train) for train, _ in folds)
    if MIN_PARTS <= len(folds) <= MAX_PARTS and n_left_out == len(rows):
        return folds
    parts = inner_splits(len(rows), groups_of(groups, rows), MIN_PARTS)
    return [(rows[train], rows[test]) for train, test in parts]


def _folds_between(
    design: Design, is_source: Array, is_goal: Array, folds: Folds
) -> Folds:
    """Return all of one domain against all of the other, unless that would leak.

    In a series, the source loses its rows that are near the goal's, if those are few.
    """
    units = np.arange(design.n_rows) if design.groups is None else design.groups
    is_apart = is_source.copy()
    if (series := design.series) is not None:
        gap = min(series.reach, is_source.sum() // 10)
        is_apart[series.rows] &= ~maximum_filter1d(is_goal[series.rows], 2 * gap + 1)
    shares_units = np.isin(units[is_goal], units[is_source]).any()
    if not shares_units and 2 * is_apart.sum() > is_source.sum():
        return folds._replace(
            splits=[(np.flatnonzero(is_apart), np.flatnonzero(is_goal))]
        )
    cut = [
        (train[is_source[train]], test[is_goal[test]]) for train, test in folds.splits
    ]
    splits = [(train, test) for train, test in cut if len(test)]
    if not splits or not all(len(train) for train, _ in splits):
        raise ValueError(
            "cv leaves no rows to train on or to hold out. Each domain needs several "
            "rows, and several groups if there are groups."
        )
    return folds._replace(splits=splits)


def _classes_not_trained_on(tasks: dict[Route, Task]) -> Iterator[Caution]:
    """Yield a caution for each target that has a class in only some of the domains."""
    classes = defaultdict(set)
    for route, task in tasks.items():
        if task.target.n_classes and route.train == route.test:
            rows = np.concatenate([np.concatenate(split) for split in task.splits])
            classes[route.target].add(frozenset(task.target.values[rows].tolist()))
    for target, by_domain in classes.items():
        if len(by_domain) > 1:
            yield (
                Caution(
                    "classes_differ_by_domain",
                    f"Target {target!r} does not have the same classes in every "
                    "domain. A probe cannot predict a class that it was not trained "
                    "on, so transfer may look poor for that reason alone. Keep the "
                    "shared classes.",
                )
            )
