"""What `erasure_test` and `intervention_test` share: folds, edits and their verdict."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import copy
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from .._core._residuals import Regressors, without_view
from .._core._statistics import LayerStatistics
from .._core._types import Array, Rows, Seed
from .._inputs._doubts import doubts_about
from .._inputs._layers import Layers
from .._inputs._options import check_int, check_real, check_rng, draw_seed
from .._inputs._targets import Target, check_targets, named_columns, option_by_target
from .._study._predictions import Predictions
from .._study._study import Decision, Study
from .._study.design._controls import intraclass_correlation
from .._study.design._design import declared_design
from .._study.design._discovery import designs_of_probes
from .._study.design._plan import Plan
from .._study.inference._corrections import Standard
from .._study.inference._effects import edit_does_good, edit_does_harm, is_above
from .._study.inference._evidence import Evidence, Interval, mean_evidence, tail_for
from .._study.inference._verdicts import cautions_about, judge
from .._study.metrics._metric import Metric
from .._study.metrics._scoring import metric_for
from ..exceptions import Caution
from ..probing._fitter import check_probe
from ..probing._leace import erasure_memory
from ..probing.studies._given import read_given
from ..probing.studies._given_functions import functions_of
from ..probing.studies._prober import LayerScores, Prober
from ..probing.studies._questions import check_probe_suits
from ._answers import Margin, is_margin
from ._carry_over import UNCHECKED, CarryOver, failure_caution
from ._edits import Edit, TrainingRows, find_edit
from ._random_directions import CONTROL_PAIRS, directions_of_noise

# Any erasure that is fitted to a sample leaves a trace in other rows. Over this share
# of the probe's lead gets a caution, as for 100 rows of 200 units.
MAX_SHARE_LEFT = 1 / 3


class ConceptScore(NamedTuple):
    """How well a probe reads the concept, on average over its columns."""

    score: float
    chance: float
    is_readable: bool  # whether any column is
    obstacle: Caution | None = None  # why it is undecided whether any can be read


def erasure_failed(before: ConceptScore, after: ConceptScore) -> bool:
    """Tell whether an erasure clearly leaves a sizeable part of what could be read."""
    left = after.score - after.chance
    return after.is_readable and left > MAX_SHARE_LEFT * (before.score - before.chance)


class FoldEdits(NamedTuple):
    """The edits that are fitted to one fold's training rows."""

    edits: list[Any]  # the real one, followed by its controls
    noise_share: float


class Effect(NamedTuple):
    """What an edit does to a model's score, beside its controls."""

    edited_score: float
    random_scores: Array
    loss: Interval  # not corrected
    decision: Decision  # on "used" and "opposes"


class EditStudy:
    """A concept and a model's task on the same folds, for any number of layers.

    It checks its options at once. `settle` then finds the designs, once there are
    layers, and gives an `EditStudy` for each reading.
    """

    def __init__(
        self,
        concept: Any,
        targets: Sequence[Target],
        *,
        method: str | Edit,
        cv: Any,
        groups: ArrayLike | None,
        order: Any,
        given: Any,
        n_controls: int,
        confidence: float,
        shrinkage: float | str,
        scoring: Any,
        task: Any,
        probe: Any = None,
        device: Any = "cpu",
        random_state: Seed,
    ) -> None:
        self.edit = find_edit(method, shrinkage)
        self.n_controls = check_int(n_controls, "n_controls")
        self.confidence = check_real(confidence, "confidence", below=1)
        self._device = device
        self._rng = check_rng(random_state)

        n_rows = len(targets[0].values)
        self._concepts = check_targets(concept, n_rows, task=task, role="Concept")
        self.edit._check_concepts(self._concepts)
        self.cautions = list(_doubts(self._concepts, concept, task))
        for target in self._concepts if probe is not None else ():
            check_probe_suits(target, check_probe(probe))
        self._metrics = [_metric_for_concept(each, scoring) for each in self._concepts]
        of_model = Margin() if is_margin(scoring) else scoring
        self._model_tasks = [(each, metric_for(each, of_model)) for each in targets]
        declared = declared_design(n_rows, groups, order)
        self._cv = list(cv) if isinstance(cv, Iterator) else cv
        self._groups = groups
        self._order = order
        self._probe = probe
        self.given = None
        if given is not None:
            columns = read_given(given, n_rows, keeps=())
            expanded = columns.expanded
            functions = functions_of(columns, self._concepts, declared)
            self.given = Regressors.of(functions.joined_to(expanded))
            if 2 * self.given.whitening.shape[1] > n_rows:
                raise ValueError(
                    f"given has {expanded.shape[1]:,} columns for {n_rows:,} rows, "
                    "which would explain any concept. Pass fewer, such as its main "
                    "components."
                )

    def settle(
        self, layers: Layers | Sequence[Rows], n_cells: int
    ) -> tuple[Study, list["EditStudy"]]:
        """Find the designs from the layers, and draw the folds of each reading."""
        given = None if self.given is None else self.given.columns
        designs = designs_of_probes(
            layers, self._concepts, self._groups, self._order, given=given
        )
        study = Study.of(
            designs, Standard(self.confidence, n_claims=n_cells), self._rng
        )
        return study, study.each(lambda reading: copy(self)._planned(reading))

    def _planned(self, study: Study) -> Self:
        probe = self._probe
        self.study = study.planned(self._concepts, self._metrics, cv=self._cv)
        self.plan = self.study.plan
        self.model_plan = self.plan.with_tasks(
            self.plan.plan_task(target, metric, self.plan.splits)
            for target, metric in self._model_tasks
        )
        self.cautions = [*self.cautions, *self.plan.cautions]
        self.standard = study.standard
        self.prober = Prober(
            self.study.with_claims(study.standard.n_claims * len(self._concepts)), probe
        )
        self.carry_over = CarryOver(self.study, probe)
        self._control_seed = draw_seed(study.rng)
        self._draws = study.rng.random(self.plan.n_rows)
        return self

    @property
    def model_chance(self) -> float:
        """The chance level of the model's own score."""
        return _mean_chance(self.model_plan)

    @property
    def _rank(self) -> int:
        """The most directions that an edit has."""
        return max(self.plan.columns.shape[1], 2)

    def memory(self, n_rows: int, width: int) -> float:
        """Estimate the bytes that fitting edits and probes to one layer takes."""
        n_noise = self._rank * self.n_controls
        edits = erasure_memory(width, self._rank + n_noise) + 4.0 * n_rows * n_noise
        return max(edits, self.prober.memory(n_rows, width))

    def fit_edits(self, layer: Rows) -> Iterator[FoldEdits]:
        """Yield the edits of each fold."""
        rng = np.random.default_rng(self._control_seed)
        noise = self._noise(rng)
        statistics = LayerStatistics(layer)
        views: list[Rows] = [self.plan.columns, noise]
        pairs = [*CONTROL_PAIRS, *self.edit._pairs]
        if self.given is not None:
            views.append(self.given.columns)
            pairs += [(3, view) for view in range(4)]
            layer = self.given.residuals(layer)  # for a user's edit
        concepts = [task.target for task in self.plan.tasks]
        trains = [train for train, _ in self.plan.splits]
        statistics.expect(trains)
        for train in trains:
            moments = statistics.moments(train, *views, pairs=pairs, dtype=float)
            if self.given is not None:
                moments = without_view(moments, 3, CONTROL_PAIRS)
            edit = self.edit._fit_fold(
                TrainingRows(
                    layer,
                    train,
                    concepts,
                    moments,
                    self._rank,
                    self._draws,
                    noise[:, :: self._rank],
                    self._device,
                )
            )
            controls = directions_of_noise(
                moments, edit.directions, self.n_controls, rng
            )
            others = edit.controls(controls)
            yield FoldEdits([edit, *others], controls.noise_share)

    def _noise(self, rng: np.random.Generator) -> Array:
        """Return concepts of pure noise, whose directions in a layer are the controls.

        Like the real concept they are the same in every fold, and as alike within
        groups as it is.
        """
        groups = self.plan.groups
        shape = (self.plan.n_rows, self._rank * self.n_controls)
        noise = rng.standard_normal(shape, dtype=np.float32)
        if groups is None:
            return noise
        share = max(
            intraclass_correlation(part.values, groups, has_classes=part.n_classes > 0)
            for part in (task.target for task in self.plan.tasks)
        )
        return share**0.5 * noise[groups] + (1 - share) ** 0.5 * noise

    def probe(self, layer: Rows) -> LayerScores:
        """Probe and test a layer as it is, less what the given columns explain."""
        given = self.given
        whole = LayerStatistics(layer)
        left = whole if given is None else LayerStatistics(given.residuals(layer))
        scores = self.prober.score(left)
        self.prober.test(whole, scores, given and given.columns)
        return scores

    def concepts_before(
        self, by_cell: Sequence[LayerScores]
    ) -> tuple[list[ConceptScore], list[Caution]]:
        """Judge the probes of all cells together, as `probe_layers` does."""
        tasks = self.plan.tasks
        claims = [
            self.prober.claim(scores, task) for scores in by_cell for task in tasks
        ]
        verdicts = judge(self.prober.study, claims, [scores.test for scores in by_cell])
        found = []
        for start in range(0, len(verdicts), len(tasks)):
            of_cell = verdicts[start : start + len(tasks)]
            decisions = [verdict.decision for verdict in of_cell]
            is_readable = any(decision.claims("readable") for decision in decisions)
            reason = next(filter(None, (each.reason for each in decisions)), None)
            score = float(np.mean([verdict.score.value for verdict in of_cell]))
            chance = _mean_chance(self.plan)
            found.append(
                ConceptScore(
                    score, chance, is_readable, None if is_readable else reason
                )
            )
        cautions = list(cautions_about(verdicts))
        cautions += {scores.obstacle for scores in by_cell if scores.obstacle}
        return found, cautions

    def concept_after(self, layer: Rows, folds: Sequence[FoldEdits]) -> ConceptScore:
        """Probe each fold's held-out rows after that fold's erasure, if any."""
        plan = self.carry_over.plan
        if not self.edit._erases or plan is None:
            return ConceptScore(np.nan, np.nan, False)
        erasures = [fold.edits[0].erasure for fold in folds]
        all_evidence = self.carry_over.score(layer, erasures, self.given)
        is_left = any(
            is_above(evidence, task.chance, self.prober.study.standard)
            for evidence, task in zip(all_evidence, plan.tasks, strict=True)
        )
        score = float(np.mean([evidence.score for evidence in all_evidence]))
        return ConceptScore(score, _mean_chance(plan), is_left)

    def effect(
        self,
        by_edit: Sequence[Predictions],
        folds: Sequence[FoldEdits],
        before: ConceptScore,
        unedited: Evidence | None = None,
    ) -> Effect:
        """Judge the model's outputs after the real edit and after each control."""
        edited, *controls = map(model_evidence, by_edit)
        # The direction of a concept that cannot be read is one more random direction,
        # and so may be that of a user's edit.
        share = 1.0
        if before.is_readable and self.edit._follows_concept:
            share = float(np.mean([fold.noise_share for fold in folds]))
        loss = edited.loss_against(controls, share, tail_for(self.confidence))
        is_used = edit_does_harm(edited, controls, share, self.standard)
        opposes = unedited is not None and edit_does_good(
            edited, unedited, controls, share, self.standard
        )
        random_scores = np.array([control.score for control in controls])
        findings = {"used": is_used, "opposes": opposes}
        decision = self.study.decide(findings, before.obstacle)
        return Effect(edited.score, random_scores, loss, decision)

    def cautions_about_erasure(self, failed_in: str | None) -> Iterator[Caution]:
        """Yield a caution if an erasure cannot be checked, or has failed somewhere."""
        if failed_in is not None:
            yield failure_caution(failed_in)
        elif self.edit._erases and self.carry_over.plan is None:
            yield UNCHECKED

    def cautions_about_model(
        self, unedited: Evidence, source: str
    ) -> Iterator[Caution]:
        """Yield a caution unless the model is above chance before any edit."""
        if not is_above(unedited, self.model_chance, Standard(self.confidence)):
            yield (
                Caution(
                    "model_at_chance",
                    f"Unedited, the model scores {unedited.score:.3f}, which is not "
                    f"clearly above chance ({self.model_chance:.3f}), so it has "
                    f"nothing to lose. Check that what {source} returns matches y; "
                    "scores for classes must come in the sorted order of the labels.",
                )
            )


def model_evidence(predictions: Predictions) -> Evidence:
    """Return the model's score, on average over the columns of y."""
    return mean_evidence([predictions.evidence(t) for t in predictions.plan.tasks])


def _mean_chance(plan: Plan) -> float:
    return float(np.mean([task.chance for task in plan.tasks]))


def _metric_for_concept(concept: Target, scoring: Any) -> Metric:
    """Return the model's metric if it suits the concept, and else the default."""
    with suppress(ValueError):
        return metric_for(concept, scoring)
    return metric_for(concept, None)


def _doubts(concepts: Sequence[Target], concept: Any, task: Any) -> Iterator[Caution]:
    columns = named_columns(concept)
    kinds = option_by_target(task, list(columns), "task")
    for target in concepts:
        yield from doubts_about(target, columns[target.name], kinds[target.name])
