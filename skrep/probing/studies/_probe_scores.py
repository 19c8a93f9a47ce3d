"""Judge a finished sweep of probes, and lay it out as the columns of a report."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from ..._core._types import Array
from ..._core._wording import listing
from ..._inputs._layers import Layers
from ..._results._tables import Columns, columns_of, rows_of, split_by
from ..._study._sweep import Source, Sweep
from ..._study.design._plan import Plan
from ..._study.design._task import Task
from ..._study.inference._effects import ties_with_best
from ..._study.inference._evidence import selectivity
from ..._study.inference._verdicts import Claim, Verdict, cautions_about, judge
from ..._study.metrics._metric import mean_of_defined
from ...exceptions import Caution
from ._probe_report import ProbeReport, full_names
from ._prober import LayerScores, Prober
from ._second_opinion import SecondOpinion, second_opinion
from ._selected import select_layers


@dataclass(frozen=True)
class ProbeScores:
    """The scores of every source of one study."""

    sweep: Sweep[LayerScores]
    prober: Prober
    layers: Layers
    shared: list[Source]  # the baselines that enter the gain of every layer

    @property
    def plan(self) -> Plan:
        """The tasks and their folds."""
        return self.prober.plan

    def tables(
        self, targets: Sequence[str], *, has_twins: bool
    ) -> tuple[dict[str, Array], dict[str, Array], list[Caution]]:
        """Return the table of layers, that of the selected, and what limits verdicts.

        `has_twins` means two true ones.
        """
        rows = {
            (name, target): self.layers.columns_for(name)
            | {"target": target, "verdict": "undefined"}
            for name in self.layers
            for target in targets
        }
        cells = list(product(self.plan.tasks, self.layers))
        claims = [self._claim(name, task) for task, name in cells]
        tests = [self.sweep.of_layer(name).test for name in self.layers]
        study = self.prober.study
        verdicts = judge(study, claims, tests, has_twins=has_twins)
        are_best = []
        for task in self.plan.tasks:
            evidence = [
                self.sweep.of_layer(name).evidence[task.name] for name in self.layers
            ]
            are_best += ties_with_best(
                [[one] for one in evidence],
                study.standard.confidence,
                chance=task.chance,
            )
        judged = {}
        for (task, name), claim, verdict, is_best in zip(
            cells, claims, verdicts, are_best, strict=True
        ):
            rows[name, task.name] = self._row(name, task, verdict, is_best)
            judged[name, task.name] = claim, verdict
        table = columns_of(list(rows.values()))
        table["best"] &= ~table["undecided"]
        selected = select_layers(
            study, self.layers, targets, judged, has_twins=has_twins
        )
        inputs = dict(zip(table["target"], table["input_score"], strict=True))
        selected["inputs"] = np.array([inputs[target] for target in selected["target"]])
        return table, selected, list(cautions_about(verdicts))

    def _claim(self, name: str, task: Task) -> Claim:
        baselines = {
            source: self.sweep.results[source].evidence[task.name]
            for source in self.shared
        }
        return self.prober.claim(self.sweep.of_layer(name), task)._replace(
            question=(task.name, self.layers.columns_for(name).get("model")),
            baselines=list(baselines.values()),
            twins=[twin.evidence[task.name] for twin in self.sweep.of_twins(name)],
            given=[baselines[source] for source in baselines if source.kind == "given"],
        )

    def _row(
        self, name: str, task: Task, verdict: Verdict, is_best: bool
    ) -> dict[str, Any]:
        scores = self.sweep.of_layer(name)
        twins = [twin.evidence[task.name] for twin in self.sweep.of_twins(name)]
        given = [
            self._score_of(source, task)
            for source in self.shared
            if source.kind == "given"
        ]
        score = verdict.score.value
        control_score = scores.control_scores[task.name]
        return {
            **self.layers.columns_for(name),
            "target": task.name,
            "metric": task.metric.name,
            **verdict.score.columns("score"),
            "chance": task.chance,
            "input_score": self._score_of(Source("inputs"), task),
            "random_score": mean_of_defined(twin.score for twin in twins),
            **verdict.gain.columns("gain"),
            "control": _control_name(self.plan, task),
            "control_score": control_score,
            "selectivity": selectivity(score, control_score, task.chance),
            **verdict.columns(),
            "best": is_best,
            "n_test": task.sample.n_rows,
            "lookup_score": self._score_of(Source("types"), task),
            "given_score": max(given, default=np.nan),
        }

    def _score_of(self, source: Source, task: Task) -> float:
        """Return a baseline's score, or NaN if the study has no such source."""
        scores = self.sweep.results.get(source)
        return np.nan if scores is None else scores.evidence[task.name].score

    def of_named_baselines(self) -> dict[str, dict[str, float]]:
        """Return the score of each of the user's own baselines, on each target."""
        return {
            source.name: {t.name: self._score_of(source, t) for t in self.plan.tasks}
            for source in self.shared
            if source.kind == "baseline"
        }

    def by_cell(self, part: str) -> dict[tuple[str, str], Any]:
        """Return one part of the layers' `LayerScores`, by layer and target."""
        return {
            (name, target): value
            for name in self.layers
            for target, value in getattr(self.sweep.of_layer(name), part).items()
        }

    def with_advice(self, report: ProbeReport) -> ProbeReport:
        """Return a finished report, with the cautions that follow from its verdicts."""
        table = report.table | {"layer": full_names(report.table)}
        opinions = self._second_opinions(table)
        advice = [*_cautions_about_reversal(table)]
        advice += [opinion.caution for opinion in opinions.values()]
        return report._with(
            cautions=(*report.cautions, *advice), second_opinions=opinions
        )

    def _second_opinions(self, table: Columns) -> dict[str, SecondOpinion]:
        """Return what another metric finds for the targets that their default hides."""
        opinions = {}
        by_target = split_by(table, "target")
        for task in self.plan.tasks:
            by_layer = (self.sweep.of_layer(name).second_scores for name in self.layers)
            second = np.array([scores.get(task.name, np.nan) for scores in by_layer])
            if opinion := second_opinion(task, by_target[task.name], second):
                opinions[task.name] = opinion
        return opinions

    def class_table(self) -> dict[str, Array]:
        """Return a row for each layer, class target and class."""
        blocks = []
        for name in self.layers:
            of_layer = self.sweep.of_layer(name)
            for task in self.plan.tasks:
                if task.target.classes is None:
                    continue
                counts = of_layer.class_counts[task.name]
                twins = [
                    scores.class_counts[task.name].f1
                    for scores in self.sweep.of_twins(name)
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
                        "random_f1": np.mean(
                            twins or [np.full(n_classes, np.nan)], axis=0
                        ),
                    }
                )
        if not blocks:
            return {}
        return {
            key: np.concatenate([block[key] for block in blocks]) for key in blocks[0]
        }


def _control_name(plan: Plan, task: Task) -> str:
    if task.answers.shape[1] == 1:
        return "none"
    return "shuffle" if plan.types is None else "type"


def _cautions_about_reversal(table: Columns) -> Iterator[Caution]:
    """Yield a caution for each target that some layer predicts the wrong way round."""
    for target, rows in split_by(rows_of(table, table["reversed"]), "target").items():
        yield Caution(
            "reversed",
            f"Target {target!r} is predicted the wrong way round from "
            f"{listing(rows['layer'].tolist())}. That happens when the folds split "
            "pairs of similar rows with opposite targets. Pass the pairs as groups=.",
        )
