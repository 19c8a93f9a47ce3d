"""Judge a finished sweep of probes, and lay it out as the columns of a report."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._core._types import Array
from ..._inputs._layers import Layers
from ..._study._design import Design, Task
from ..._study._evidence import selectivity, tail_for
from ..._study._sweep import Source, Sweep
from ..._study._verdicts import judge, ties_with_best
from ..._study.metrics._metric import mean_of_defined
from ..._study.reports._tables import Columns, columns_of, split_by
from ._prober import LayerScores
from ._second_opinion import SecondOpinion, weigh


@dataclass(frozen=True)
class ProbeScores:
    """The scores of every source of one study."""

    sweep: Sweep[LayerScores]
    design: Design
    layers: Layers
    shared: list[Source]  # the baselines that enter the gain of every layer

    def table(
        self, targets: Sequence[str], confidence: float, has_twins: bool
    ) -> dict[str, Array]:
        """Return a row for each layer and target. `has_twins` means two true ones."""
        rows = {
            (name, target): self.layers.columns_for(name)
            | {"target": target, "verdict": "undefined"}
            for name in self.layers
            for target in targets
        }
        for task in self.design.tasks:
            evidence = [
                self.sweep.of_layer(name).evidence[task.name] for name in self.layers
            ]
            ties = ties_with_best(evidence, confidence)
            for name, is_best in zip(self.layers, ties, strict=True):
                rows[name, task.name] = self._row(
                    name, task, is_best, confidence, has_twins
                )
        return columns_of(list(rows.values()))

    def _row(
        self, name: str, task: Task, is_best: bool, confidence: float, has_twins: bool
    ) -> dict[str, Any]:
        own = self.sweep.of_layer(name)
        twins = [scores.evidence[task.name] for scores in self.sweep.of_twins(name)]
        shared = [
            [self.sweep.results[source].evidence[task.name]] for source in self.shared
        ]
        verdict = judge(
            own.evidence[task.name],
            task.chance,
            [*shared, twins] if twins else shared,
            confidence=confidence,
            n_claims=len(self.layers) * len(self.design.tasks),
        )
        score = verdict.score.value
        control_score = own.control_scores[task.name]
        return {
            **self.layers.columns_for(name),
            "target": task.name,
            "metric": task.metric.name,
            **verdict.score.columns("score"),
            "chance": task.chance,
            "input_score": self._score_of(Source("inputs"), task),
            "random_score": mean_of_defined(twin.score for twin in twins),
            **verdict.gain.columns("gain"),
            "control": _control_name(self.design, task),
            "control_score": control_score,
            "selectivity": selectivity(score, control_score, task.chance),
            "verdict": verdict.words,
            "readable": verdict.is_readable,
            "learned": verdict.beats_baselines and has_twins,
            "best": is_best,
            "n_test": task.sample.n_rows,
            "lookup_score": self._score_of(Source("types"), task),
            "given_score": self._score_of(Source("given"), task),
        }

    def _score_of(self, source: Source, task: Task) -> float:
        """Return a baseline's score, or NaN if the study has no such source."""
        scores = self.sweep.results.get(source)
        return np.nan if scores is None else scores.evidence[task.name].score

    def of_named_baselines(self) -> dict[str, dict[str, float]]:
        """Return the score of each of the user's own baselines, on each target."""
        return {
            source.name: {t.name: self._score_of(source, t) for t in self.design.tasks}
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

    def second_opinions(
        self, table: Columns, confidence: float
    ) -> dict[str, SecondOpinion]:
        """Return what another metric finds for the targets that their default hides."""
        opinions = {}
        tail = tail_for(confidence, len(self.layers) * len(self.design.tasks))
        by_target = split_by(table, "target")
        for task in self.design.tasks:
            if task.second is None:
                continue
            first = {}
            second = {}
            for name, is_readable in zip(
                self.layers, by_target[task.name]["readable"], strict=True
            ):
                own = self.sweep.of_layer(name)
                first[name] = own.evidence[task.name]
                if not (task.metric.for_classes and is_readable):
                    second[name] = own.second_evidence[task.name]
            if opinion := weigh(task.second, first, second, tail):
                opinions[task.name] = opinion
        return opinions

    def class_table(self) -> dict[str, Array]:
        """Return a row for each layer, class target and class."""
        blocks = []
        for name in self.layers:
            own = self.sweep.of_layer(name)
            for task in self.design.tasks:
                if task.target.classes is None:
                    continue
                counts = own.class_counts[task.name]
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


def _control_name(design: Design, task: Task) -> str:
    if task.answers.shape[1] == 1:
        return "none"
    return "shuffle" if design.types is None else "type"
