"""Turn a finished sweep into the columns of a report."""

from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np

from .._display._results import columns_of
from .._evaluation._design import Design, Task
from .._evaluation._evidence import Evidence, selectivity, tail_for
from .._evaluation._verdicts import judge, ties_with_best
from .._math._types import Array
from ..probing._prober import Prober
from ..probing._second_opinion import SecondOpinion, is_worth_asking, second_task, weigh
from ._sweep import Source, Sweep


def probe_table(sweep: Sweep, confidence: float, has_twins: bool) -> dict[str, Array]:
    """Return a row for each layer and target; `has_twins` means several true ones."""
    design = sweep.prober.design
    is_best = {}
    for task in design.tasks:
        by_layer = [
            sweep.evidence(Source("layer", name), task.name)[0] for name in sweep.layers
        ]
        ties = ties_with_best(by_layer, confidence)
        is_best[task.name] = dict(zip(sweep.layers, ties, strict=True))

    rows = []
    for name in sweep.layers:
        (own,) = sweep.scores[Source("layer", name)]
        twin = Source("twin", name)
        sources = [*sweep.shared_baselines, *([twin] if sweep.n_twins else [])]
        for task in design.tasks:
            verdict = judge(
                own.evidence[task.name],
                task.chance,
                [sweep.evidence(source, task.name) for source in sources],
                confidence=confidence,
                n_claims=len(sweep.layers) * len(design.tasks),
            )
            score = verdict.score.value
            control_score = own.control_scores[task.name]
            rows.append(
                {
                    "layer": name,
                    "target": task.name,
                    "metric": task.metric.name,
                    "score": score,
                    "score_low": verdict.score.low,
                    "score_high": verdict.score.high,
                    "chance": task.chance,
                    "input_score": sweep.mean_score(Source("inputs"), task.name),
                    "random_score": sweep.mean_score(twin, task.name),
                    "gain": verdict.gain.value,
                    "gain_low": verdict.gain.low,
                    "gain_high": verdict.gain.high,
                    "control": _control_name(design, task),
                    "control_score": control_score,
                    "selectivity": selectivity(score, control_score, task.chance),
                    "verdict": verdict.words,
                    "readable": verdict.is_readable,
                    "learned": verdict.beats_baselines and has_twins,
                    "best": is_best[task.name][name],
                    "n_test": task.sample.n_rows,
                    "lookup_score": sweep.mean_score(Source("types"), task.name),
                    "given_score": sweep.mean_score(Source("given"), task.name),
                }
            )
    return columns_of(rows)


def _control_name(design: Design, task: Task) -> str:
    if task.answers.shape[1] == 1:
        return "none"
    return "shuffle" if design.types is None else "type"


def class_table(sweep: Sweep) -> dict[str, Array]:
    """Return a row for each layer, class target and class."""
    blocks = []
    for name in sweep.layers:
        (own,) = sweep.scores[Source("layer", name)]
        for task in sweep.prober.design.tasks:
            if task.target.classes is None:
                continue
            counts = own.class_counts[task.name]
            twins = [
                scores.class_counts[task.name].f1
                for scores in sweep.scores[Source("twin", name)]
            ]
            n_classes = task.target.n_classes
            blocks.append(
                {
                    "layer": np.full(n_classes, name),
                    "target": np.full(n_classes, task.name),
                    "class": task.target.classes.astype(object),
                    "n_test": counts.n_rows,
                    "precision": counts.precision,
                    "recall": counts.recall,
                    "f1": counts.f1,
                    "chance": counts.true / counts.true.sum(),
                    "random_f1": np.mean(twins or [np.full(n_classes, np.nan)], axis=0),
                }
            )
    if not blocks:
        return {}
    return {key: np.concatenate([block[key] for block in blocks]) for key in blocks[0]}


def second_opinions(
    sweep: Sweep,
    table: Mapping[str, Array],
    targets: Collection[str],
    confidence: float,
) -> dict[str, SecondOpinion]:
    """Score `targets` again by another metric, in layers where theirs may mislead."""
    prober = sweep.without_controls
    pairs = zip(table["layer"].tolist(), table["target"].tolist(), strict=True)
    is_readable = dict(zip(pairs, table["readable"], strict=True))
    tasks = []
    for design, fitter in prober.jobs:
        for task in design.tasks:
            if task.name in targets and (
                second := second_task(design, task, fitter.offers)
            ):
                tasks.append(second)

    found: dict[str, dict[str, Evidence]] = defaultdict(dict)
    for name in sweep.layers:
        asked = [
            task
            for task in tasks
            if is_worth_asking(task, is_readable[name, task.name])
        ]
        if asked:
            again = Prober(prober.design.with_tasks(asked), prober.probe)
            for target, evidence in again.score(
                sweep.read_layer(name, again)
            ).evidence.items():
                found[target][name] = evidence

    opinions = {}
    tail = tail_for(confidence, len(is_readable))
    for task in tasks:
        first = {
            name: sweep.evidence(Source("layer", name), task.name)[0]
            for name in sweep.layers
        }
        if opinion := weigh(task, first, found[task.name], tail):
            opinions[task.name] = opinion
    return opinions
