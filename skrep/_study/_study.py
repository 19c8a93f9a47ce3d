"""What every study goes through: its readings, its fits and its decisions."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from .._core._statistics import LayerStatistics
from .._inputs._targets import Target
from ..exceptions import Caution
from ._predictions import Fitter, Predictions, add_predictions
from ._sweep import Source, Sweep
from .design._design import Design
from .design._discovery import Designs
from .design._plan import Plan, make_plan
from .design._task import Task
from .inference._corrections import Standard
from .metrics._metric import Metric

T = TypeVar("T")


def no_intervals(reason: str) -> Caution:
    """Return the caution that a result lacks the intervals for its verdicts."""
    return Caution(
        "no_intervals",
        f"There are no intervals, and no verdict that needs them, since {reason}",
    )


NO_EVIDENCE = no_intervals("a number that they rest on is missing.")


class Decision(NamedTuple):
    """What the numbers of one cell show, and any reason why it is not claimed."""

    findings: Mapping[str, bool]
    reason: Caution | None

    @property
    def is_undecided(self) -> bool:
        """Whether the verdict is withheld."""
        return self.reason is not None

    def claims(self, finding: str) -> bool:
        """Tell whether one of the findings is there, and stands."""
        return bool(self.findings[finding]) and not self.is_undecided

    def columns(self) -> dict[str, bool]:
        """Return the cells of a table: each flag, and ``undecided``."""
        flags = {name: self.claims(name) for name in self.findings}
        return flags | {"undecided": self.is_undecided}


@dataclass(frozen=True, eq=False)
class Study:
    """Some rows with their design, any targets and folds, and a standard of proof.

    If the rows may depend on each other in a way that was not declared, the study has
    a second, cautious reading. `each` and `sweep` do a step in both, and give a list
    with a result for each. `conclude`, beside the reports, joins the last of them.
    """

    design: Design
    standard: Standard
    rng: np.random.Generator
    cautious: "Study | None" = None
    _plan: Plan | None = None

    @classmethod
    def of(
        cls, designs: Designs, standard: Standard, rng: np.random.Generator
    ) -> "Study":
        """Return the study of some designs. Its first reading draws as if alone."""
        if designs.cautious is None:
            return cls(designs.declared, standard, rng)
        cautious = cls(designs.cautious, standard, deepcopy(rng))
        return cls(designs.declared, standard, rng, cautious)

    @property
    def question(self) -> str:
        """What would settle which reading is right; empty if there is only one."""
        return "" if self.cautious is None else self.cautious.design.question

    def each(self, step: Callable[..., T], *earlier: Sequence[Any]) -> list[T]:
        """Return ``step(reading, *its_earlier_results)`` for each reading.

        A guess must not stop a study. So the cautious reading is given up if its groups
        or folds leave a step too little to work with.
        """
        declared = replace(self, cautious=None)
        results = [step(declared, *(of_step[0] for of_step in earlier))]
        if self.cautious and all(len(of_step) == 2 for of_step in earlier):
            with suppress(ValueError):
                results.append(
                    step(self.cautious, *(of_step[1] for of_step in earlier))
                )
        return results

    def sweep(
        self,
        sources: Iterable[tuple[Source, Any]],
        measures: Sequence[Callable[[Any, Source], T]],
        **options: Any,
    ) -> list[Sweep[T]]:
        """Return a `Sweep` for each reading's measure. Each source is loaded once."""
        sweep = Sweep(sources, partial(self._measure, measures), **options)
        n_readings = min(map(len, [measures, *sweep.results.values()]))
        return [
            sweep.with_results({key: each[i] for key, each in sweep.results.items()})
            for i in range(n_readings)
        ]

    def _measure(
        self, measures: Sequence[Callable[[Any, Source], T]], rows: Any, source: Source
    ) -> list[T]:
        return self.each(lambda _, measure: measure(rows, source), measures)

    @property
    def plan(self) -> Plan:
        """The targets, folds and controls, once `planned` has drawn them."""
        assert self._plan is not None
        return self._plan

    def planned(
        self,
        targets: Sequence[Target],
        metrics: Sequence[Metric],
        *,
        cv: Any,
        types: ArrayLike | None = None,
        n_controls: int = 0,
        may_skip: bool = False,
    ) -> "Study":
        """Return the study of some targets, whose folds and controls are drawn."""
        plan = make_plan(
            self.design,
            targets,
            metrics,
            cv=cv,
            rng=self.rng,
            types=types,
            n_controls=n_controls,
            may_skip=may_skip,
        )
        return self.with_plan(plan)

    def with_plan(self, plan: Plan) -> "Study":
        """Return the study of other targets or folds."""
        return replace(self, _plan=plan)

    def with_tasks(self, tasks: Iterable[Task]) -> "Study":
        """Return the study of other tasks on its folds."""
        return self.with_plan(self.plan.with_tasks(tasks))

    def with_claims(self, n_claims: int) -> "Study":
        """Return the study whose verdicts are corrected for so many claims."""
        return replace(self, standard=self.standard._replace(n_claims=n_claims))

    def fit_and_predict(
        self,
        fitter: Fitter,
        layer: LayerStatistics,
        all_predictions: Sequence[Predictions],
        folds: Collection[int] | None = None,
    ) -> set[Caution]:
        """Fit the tasks on each fold's training rows, and predict its held-out rows.

        Each of `all_predictions` brings its own folds, or those numbered in `folds`.
        A training set that several share is fitted once. The fits' cautions come back.
        """
        trains = {}
        users = defaultdict(list)
        for predictions in all_predictions:
            for fold, (train, _) in enumerate(predictions.splits):
                if folds is None or fold in folds:
                    key = hash(train.tobytes())
                    trains[key] = train
                    users[key].append((predictions, fold))

        cautions: set[Caution] = set()
        for models in fitter.fit(self.plan, layer, trains):
            work = [
                (predictions, fold, model)
                for key, model in models.items()
                for predictions, fold in users[key]
            ]
            add_predictions(work, layer.X)
            cautions.update(*(model.cautions for model in models.values()))
        return cautions

    def decide(
        self,
        findings: Mapping[str, bool],
        *obstacles: Caution | None,
        rests_on: ArrayLike = (),
    ) -> Decision:
        """Decide whether the findings of one cell may be claimed.

        They may not if the design has an obstacle, or the cell has one of its own, or
        if a number that they rest on is NaN.
        """
        missing = NO_EVIDENCE if np.isnan(rests_on).any() else None
        reasons = filter(None, [self.design.obstacle, *obstacles, missing])
        return Decision(findings, next(reasons, None))
