"""How many labels does each layer need? Probe it on many small training sets."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from ..._core._memory import check_memory, float64_bytes
from ..._core._moments import moments_of
from ..._core._statistics import LayerStatistics
from ..._core._types import Array, Rows, Seed
from ..._inputs._arrays import RowOrder
from ..._inputs._layers import Layers, name_layers
from ..._inputs._options import check_int
from ..._inputs._targets import Target
from ..._results._plots import Drawing
from ..._results._readings import conclude
from ..._results._report import ChanceByRow
from ..._results._tables import Columns, columns_of
from ..._study._study import Study
from ..._study._sweep import Source, Sweep, network_then_twins
from ..._study.design._episodes import draw_order, episode
from ..._study.design._folds import Folds
from ..._study.design._task import Task
from ..._study.inference._corrections import check_standard
from ..._study.inference._effects import ties_with_best
from ..._study.inference._evidence import (
    NO_INTERVAL,
    Evidence,
    mean_evidence,
    over_draws,
    tail_for,
)
from ...exceptions import Caution
from .._linear_probe import DEFAULT_ALPHAS
from ..logistic._logistic import LogisticProbe
from ..ridge._ridge_cv import RidgeProbeCV
from ._prober import Prober
from ._questions import Questions, read_targets, study_of_layers
from ._twin_scales import TwinScales

# With a few rows for each class, standardising the units or choosing alpha only adds
# noise, which costs up to 0.13 of accuracy at one shot. This fixed alpha, on a layer of
# mean variance 1, matches logistic regression.
FEW_SHOT_ALPHA = 1e-2

ONE_EPISODE = Caution(
    "one_episode",
    "With one episode the luck of the training rows is unknown, so there are no "
    "intervals and the best layer is undecided. Use five or more episodes.",
)


@dataclass(frozen=True, repr=False, eq=False)
class ProbeCurve(ChanceByRow):
    """The result of `probe_curve`. It prints as a table, in a notebook too.

    Attributes
    ----------
    table : dict of str to ndarray of shape (n_layers * n_targets * n_sizes,)
        A row for each ``layer``, ``target`` and ``size``, which counts shots if those
        were given. It plots as curves.

        - ``score``, from ``score_low`` to ``score_high``: the mean over episodes.
        - ``cautious_score``: the same in the cautious reading, or NaN without one.
        - ``chance`` and ``untrained``: the same for a guess, and the twins' mean.
        - ``best``: whether no layer is clearly better at that size, corrected for the
          number of layers and sizes.
        - ``undecided``: the design cannot tell that, and a caution says why.
    n_samples : int
        The number of rows.
    n_episodes : int
        The number of training sets of each size.
    n_twins : int
        The number of untrained twins.
    confidence : float
        The level of the intervals and verdicts.
    design : str
        What was assumed about the rows.
    notes : tuple of str
        The sentences that are printed below the table.
    cautions : tuple of Caution
        The warnings that were issued.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skrep import probe_curve
    >>> probe_curve(*load_iris(return_X_y=True), shots=[1, 5]).table["size"]
    array([1, 5])
    """

    table: dict[str, Array]
    n_samples: int
    n_episodes: int
    n_twins: int
    confidence: float
    design: str
    notes: tuple[str, ...]
    cautions: tuple[Caution, ...]

    _value = "score"
    _drawing = Drawing("lines", "size", is_log=True)

    def _worded(self, table: Columns) -> Columns:
        at_chance = table["score_low"] <= table["chance"]
        return {**table, "best": table["best"] & ~at_chance}


def probe_curve(
    layers: Any,
    y: Any,
    *,
    sizes: Sequence[int] | None = None,
    shots: Sequence[int] | None = None,
    n_episodes: int = 20,
    random_layers: Any = None,
    groups: Any = None,
    order: Any = "auto",
    probe: Any = None,
    scoring: Any = None,
    task: str | Mapping[Any, str] | None = None,
    missing: str = "raise",
    confidence: float = 0.95,
    correction: str = "fwer",
    n_jobs: int | None = None,
    random_state: Seed = None,
    verbose: bool = False,
) -> ProbeCurve:
    """Score every layer by the number of its training rows, beside untrained twins.

    An episode trains on a few random rows, and is scored on all the others. Every layer
    and twin gets the same episodes, and the intervals allow for other training rows as
    well as for other test rows.

    Parameters
    ----------
    layers : mapping of str to array-like of shape (n_samples, ...)
        The layers, as in `probe_layers`.
    y : array-like of shape (n_samples,) or (n_samples, n_targets), mapping or DataFrame
        The targets, as in `probe_layers`.
    sizes : list of int, default=None
        The numbers of training rows. They are stratified by the first class target,
        with at least a row of each class.
        Without `shots` either, five sizes go up to half of the rows.
    shots : list of int, default=None
        In place of `sizes`, the numbers of training rows for each class.
    n_episodes : int, default=20
        The number of training sets of each size.
    random_layers : mapping, or iterable of mappings, default=None
        The layers of untrained twins, as in `probe_layers`.
    groups : array-like of shape (n_samples,), default=None
        Rows that are not independent. An episode spreads its training rows over up to
        half of the groups, and is scored on the others. Intervals count groups.
    order : "auto", bool or array-like of shape (n_samples,), default="auto"
        As in `probe_layers`.
    probe : regressor or classifier, default=None
        None is a `LogisticProbe` with a fixed alpha for classes, and `RidgeProbeCV` for
        quantities. Both scale the layer as a whole, and not unit by unit.
    scoring : str, scorer, Metric or mapping of target to one, default=None
        As in `probe_layers`.
    task : {"regression", "classification", "angle"} or mapping, default=None
        What kind the targets are, in place of the rule by dtype.
    missing : {"raise", "drop"}, default="raise"
        As in `probe_layers`. Sizes count the rows that have the target.
    confidence : float, default=0.95
        The level of the two-sided intervals.
    correction : {"fwer", "fdr"}, default="fwer"
        How ``best`` is corrected for the number of layers, as in `probe_layers`.
    n_jobs : int, default=None
        The number of layers to probe at once.
    random_state : int, Generator or RandomState, default=None
        The source of the episodes.
    verbose : bool, default=False
        Whether to show a progress bar; needs the ``progress`` extra.

    Returns
    -------
    ProbeCurve
        The scores of each layer and target at each size. It plots as curves.

    See Also
    --------
    probe_layers : Trains on most of the rows, and gives verdicts.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skrep import probe_curve
    >>> X, y = load_iris(return_X_y=True)
    >>> layers = {"all": X, "width": X[:, 1]}
    >>> table = probe_curve(layers, y, shots=[1, 5], random_state=0).table
    >>> table["score"].round(1), table["best"]
    (array([0.8, 0.9, 0.5, 0.5]), array([ True,  True, False, False]))
    """
    # Validate, and draw the episodes.
    n_episodes = check_int(n_episodes, "n_episodes")
    standard = check_standard(confidence, correction)
    layers = name_layers(layers)
    questions = read_targets(
        y, probe=probe, scoring=scoring, task=task, missing=missing
    )
    row_order = RowOrder(y=y, groups=groups, order=order)
    counts = _check_counts(sizes, shots, questions.targets)
    _check_episodes_fit(questions.targets, len(counts), n_episodes, shots is not None)
    study = study_of_layers(
        layers,
        questions,
        standard._replace(n_claims=len(counts)),
        random_state,
        groups=groups,
        order=order,
        may_cross=False,
    )
    is_shots = shots is not None
    plans = study.each(
        lambda reading: list(_plans(reading, questions, counts, is_shots, n_episodes))
    )

    # Sweep over the layers and the twins.
    largest = Prober(plans[0][-1][1], probe)
    scales = TwinScales(probe)

    def check(data: Any, source: Source) -> Rows:
        row_order.check(data, source.label)
        return scales.matched(largest.check_layer(data, source.label), source)

    sweeps = study.sweep(
        network_then_twins(layers, random_layers, check),
        [partial(_score_episodes, of_reading, probe) for of_reading in plans],
        n_jobs=n_jobs,
        verbose=verbose,
        label="Probing",
        total=len(layers) if random_layers is None else None,
    )
    report = partial(_report, layers, questions, counts, is_shots, n_episodes)
    return conclude(study, study.each(report, plans, sweeps))


def _report(
    layers: Layers,
    questions: Questions,
    counts: Sequence[int],
    is_shots: bool,
    n_episodes: int,
    study: Study,
    plans: Sequence[tuple[int, Study]],
    sweep: Sweep["EpisodeScores"],
) -> ProbeCurve:
    """Judge the layers at each size, and return the report of one reading."""
    design = study.design
    confidence = study.standard.confidence
    cells: dict[tuple[str, str, int], dict[str, Any]] = {}
    for size, of_size in plans:
        for scored_task in of_size.plan.tasks:
            judged = _judge(study, sweep, list(layers), size, scored_task)
            cells |= {
                (name, scored_task.name, size): row
                for name, row in zip(layers, judged, strict=True)
            }

    cautions = list(questions.cautions)
    cautions += [
        caution
        for size, of_size in plans
        if size == counts[-1]
        for caution in of_size.plan.cautions
    ]
    cautions += sweep.cautions()
    cautions += [ONE_EPISODE] if n_episodes == 1 else []
    rows = [
        {
            **layers.columns_for(name),
            "target": target,
            "size": size,
            **cells.get((name, target, size), {}),
        }
        for name, target, size in product(layers, questions.names, counts)
    ]
    unit = "rows for each class" if is_shots else "rows"
    note = (
        f"The size counts training {unit}. Scores are means of {n_episodes} episodes, "
        f"with {100 * confidence:g}% intervals over episodes and "
        f"{design.unit_name}."
    )
    episodes = f"{n_episodes} episode{'s' * (n_episodes > 1)}"
    return ProbeCurve(
        table=columns_of(rows),
        n_samples=design.n_rows,
        n_episodes=n_episodes,
        n_twins=sweep.n_twins,
        confidence=confidence,
        design=f"{design.describe()}, in {episodes}",
        notes=(note,),
        cautions=tuple(cautions),
    )


def _check_counts(sizes: Any, shots: Any, targets: Sequence[Target]) -> list[int]:
    """Return the numbers of rows or of shots, ascending."""
    if shots is not None and sizes is not None:
        raise ValueError("Pass sizes or shots, and not both.")
    if shots is None and sizes is None:
        n_known = min(len(target.values[target.known_rows]) for target in targets)
        half = max(n_known // 2, 2)
        least = min(max(8, *(2 * target.n_classes for target in targets)), half)
        sizes = np.geomspace(least, half, 5).round().astype(int)
    name, given, least = ("sizes", sizes, 2) if shots is None else ("shots", shots, 1)
    counts = sorted(
        {
            check_int(count, f"Each of {name}", least)
            for count in np.ravel(given).tolist()
        }
    )
    if not counts:
        raise ValueError(f"{name} is empty; expected at least one number.")
    n_classes = next((target.n_classes for target in targets if target.n_classes), 0)
    if shots is None and counts[0] < n_classes:
        raise ValueError(
            f"sizes must be at least the number of classes, {n_classes}; got "
            f"{counts[0]}."
        )
    for target in targets if shots is not None else ():
        if not target.n_classes:
            raise ValueError(
                f"shots needs classes, but target {target.name!r} is a quantity. Pass "
                "sizes."
            )
        in_class = np.bincount(target.values[target.known_rows])
        if in_class.min() <= counts[-1]:
            rarest = np.asarray(target.classes).tolist()[in_class.argmin()]
            raise ValueError(
                f"shots={counts[-1]} leaves nothing to score of class {rarest!r} of "
                f"target {target.name!r}, which has {in_class.min()} rows."
            )
    return counts


def _check_episodes_fit(
    targets: Sequence[Target], n_sizes: int, n_episodes: int, is_shots: bool
) -> None:
    """Refuse episodes whose lists of rows, or whose predictions, would not fit."""
    n_rows = len(targets[0].values)
    are_alone = is_shots or any(target.is_known is not None for target in targets)
    n_plans = n_sizes * (len(targets) if are_alone else min(len(targets), 2))
    n_columns = sum(max(target.n_classes, target.width) for target in targets)
    # While a plan is drawn or scored, the rows of all its episodes are joined.
    n_joined = 5
    check_memory(
        float64_bytes(n_rows * n_episodes, n_copies=n_plans + n_columns + n_joined),
        f"A curve of {n_episodes} episodes and {n_sizes} sizes on {n_rows:,} rows",
        "Use fewer rows, episodes or sizes",
    )


def _plans(
    study: Study,
    questions: Questions,
    counts: Sequence[int],
    is_shots: bool,
    n_episodes: int,
) -> Iterator[tuple[int, Study]]:
    """Yield the study of each size, for each set of targets that share episodes."""
    design = study.design
    lead = next((t for t in questions.targets if t.n_classes), questions.targets[0])
    orders = [draw_order(design, lead, study.rng) for _ in range(n_episodes)]
    together = defaultdict(list)
    for target, metric in zip(questions.targets, questions.metrics, strict=True):
        is_alone = is_shots or target.is_known is not None
        key = target.name if is_alone else target.n_classes > 0
        together[key].append((target, metric))
    for count, pairs in product(counts, together.values()):
        targets, metrics = zip(*pairs, strict=True)
        splits = [
            episode(design, order, targets[0], count, is_shots) for order in orders
        ]
        plan = study.planned(targets, metrics, cv=Folds(splits, False)).plan
        groups = plan.groups
        if groups is not None and any(not np.ptp(groups[train]) for train, _ in splits):
            plan = replace(plan, groups=None)  # one group has no folds to choose alpha
        yield count, study.with_plan(plan)


class EpisodeScores(NamedTuple):
    """One layer's score in each episode, by size and target."""

    evidence: dict[tuple[int, str], list[Evidence]]
    cautions: set[Caution]
    obstacle: Caution | None = None  # to the verdicts of this layer alone


def _score_episodes(
    plans: Sequence[tuple[int, Study]], probe: Any, layer: Rows, source: Source
) -> EpisodeScores:
    moments = moments_of([layer], [], dtype=float)
    n_live = int(np.count_nonzero(moments.inverse_scale(0)))
    variance = moments.spread(0) / moments.weight / n_live if n_live else 1.0
    found = EpisodeScores({}, set())
    for size, study in plans:
        episode_probe = probe
        if probe is None and study.plan.tasks[0].target.n_classes:
            episode_probe = LogisticProbe(FEW_SHOT_ALPHA * variance, standardize=False)
        elif probe is None:
            episode_probe = RidgeProbeCV(
                variance * np.array(DEFAULT_ALPHAS), standardize=False
            )
        prober = Prober(study, episode_probe)
        scores = prober.score(LayerStatistics(layer), by_fold=True)
        found.evidence.update(
            {(size, name): folds for name, folds in scores.folds.items()}
        )
        # With a few rows, the best alpha is often no finite one.
        found.cautions.update(c for c in scores.cautions if c.code != "alpha_at_edge")
    if source.kind == "layer" and (obstacle := prober.obstacle_in(layer)):
        return EpisodeScores(found.evidence, found.cautions | {obstacle}, obstacle)
    return found


def _judge(
    study: Study,
    sweep: Sweep[EpisodeScores],
    names: Sequence[str],
    size: int,
    task: Task,
) -> Iterator[dict[str, Any]]:
    """Yield the figures of each layer, for one size and target."""
    by_layer = [sweep.of_layer(name).evidence[size, task.name] for name in names]
    # All episodes draw from the same rows, and so share some of their luck.
    n_tested = np.mean([len(test) for _, test in task.splits])
    overlap = float(1 - n_tested / len(task.target.values[task.target.known_rows]))
    confidence, correction, n_sizes = study.standard
    is_single = len(task.splits) == 1
    ties = ties_with_best(
        by_layer,
        1 - (1 - confidence) / n_sizes,
        correction=correction,
        overlap=overlap,
        chance=task.chance,
    )
    for name, episodes, is_tied in zip(names, by_layer, ties, strict=True):
        score = over_draws(episodes, overlap=overlap).interval(tail_for(confidence))
        twins = [
            mean_evidence(twin.evidence[size, task.name]).score
            for twin in sweep.of_twins(name)
        ]
        row = {
            "metric": task.metric.name,
            **(NO_INTERVAL._replace(value=score.value) if is_single else score).columns(
                "score"
            ),
            "chance": task.chance,
            "untrained": float(np.mean(twins)) if twins else np.nan,
        }
        obstacles = [task.obstacle, sweep.of_layer(name).obstacle]
        obstacles += [ONE_EPISODE] if is_single else []
        yield row | study.decide({"best": is_tied}, *obstacles).columns()
