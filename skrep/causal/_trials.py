"""Run the edits of an intervention test on each fold's held-out rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._core._memory import check_memory
from .._core._types import Array
from .._inputs._arrays import check_finite
from .._study._predictions import Outputs, Predictions
from .._study.design._plan import Plan
from .._study.metrics._outputs import METHODS
from ..networks.sites._pooling import at_position, positions_by_site
from ..networks.sites._positions import Position
from ..networks.sites._reader import SiteValues
from ._answers import AnswerReader, by_row
from ._edits import FittedEdit
from ._passes import Passes, Result


class Cell(NamedTuple):
    """A layer and a position in it."""

    layer: str
    position: str


class Trial(NamedTuple):
    """The edits at one cell."""

    cell: Cell | None  # None for the model as it is
    edits: Sequence[Sequence[FittedEdit]]  # by fold: the real one, and its controls

    @property
    def n_edits(self) -> int:
        """The number of times that each held-out row is run."""
        return len(self.edits[0]) if self.edits else 1


class PassRows(NamedTuple):
    """What each row of one pass is."""

    rows: Array  # its number among the inputs
    folds: Array
    places: Array  # among its fold's held-out rows
    edits: Array  # 0 for the real edit, and then the controls

    @classmethod
    def held_out_by(cls, plan: Plan) -> "PassRows":
        """Return each row of each fold that holds it out, unedited."""
        tests = [test for _, test in plan.tasks[0].splits]
        folds = np.repeat(np.arange(len(tests)), [len(test) for test in tests])
        places = np.concatenate([np.arange(len(test)) for test in tests])
        return cls(np.concatenate(tests), folds, places, np.zeros_like(folds))

    def take(self, entries: Array) -> "PassRows":
        """Return some of the rows."""
        return PassRows(*(column[entries] for column in self))

    def parts(self) -> Iterator[tuple[int, int, Array]]:
        """Yield each edit and fold in the pass, with the rows that have them."""
        for edit, fold in np.unique([self.edits, self.folds], axis=1).T.tolist():
            yield (
                edit,
                fold,
                np.flatnonzero((self.edits == edit) & (self.folds == fold)),
            )


def _keep(outputs: Outputs, held: PassRows, by_edit: Sequence[Predictions]) -> None:
    """Put the outputs of one pass among the predictions of their edits and folds."""
    for edit, fold, rows in held.parts():
        part = {key: values[rows] for key, values in outputs.items()}
        by_edit[edit].put(fold, held.places[rows], part)


def _edit_rows(trial: Trial, held: PassRows, units: Any) -> Any:
    """Give each row of a tensor of shape (row, position, unit) its own edit."""
    for number, fold, members in held.parts():
        rows = members.tolist()
        units[rows] = trial.edits[fold][number].apply(units[rows], held.rows[members])
    return units


class Trials:
    """The layers and positions that are tested, and the passes that test them."""

    def __init__(self, passes: Passes) -> None:
        self.passes = passes
        # For each cell of the table, the one that is run. They differ where a layer has
        # no positions.
        self.cells: dict[Cell, Cell] = {}
        self.positions: dict[Cell, Position] = {}
        by_site = positions_by_site(passes.reader, passes.first, passes.selection)
        for site in passes.reader.sites:
            cells = {
                Cell(site.name, str(name)): values
                for name, values in by_site[site.name].items()
            }
            self.positions |= cells
            for cell in cells:
                self.cells[cell] = cell if site.position_axes() else next(iter(cells))

    def read(self, on_rows: Callable[[int], Any]) -> dict[Cell, Array]:
        """Return the rows at each cell that is run."""
        found: dict[Cell, Array] = {}
        for batch in self.passes.batches():
            for members, by_site in self.passes.reader.read(batch, self._at_cells):
                parts = {
                    cell: values
                    for by_cell in by_site.values()
                    for cell, values in by_cell.items()
                }
                found = found or self._allocate(parts)
                for cell, values in parts.items():
                    found[cell][batch.rows[members]] = values
            on_rows(batch.n_rows)
        for cell, values in found.items():
            check_finite(values, name=f"Layer {cell.layer!r}")
        return found

    def _at_cells(self, reading: SiteValues) -> dict[Cell, Array]:
        cells = {c for c in self.cells.values() if c.layer == reading.site.name}
        return {cell: at_position(reading, self.positions[cell]) for cell in cells}

    def _allocate(self, parts: Mapping[Cell, Array]) -> dict[Cell, Array]:
        n_rows = self.passes.feed.n_rows
        check_memory(
            n_rows * sum(values[0].nbytes for values in parts.values()),
            f"Keeping {len(parts):,} layers and positions of {n_rows:,} rows",
            "Test fewer at a time",
        )
        return {
            cell: np.empty((n_rows, values.shape[1]), values.dtype)
            for cell, values in parts.items()
        }

    def run(
        self,
        answers: AnswerReader,
        on_rows: Callable[[int], Any],
        by_plan: Sequence[tuple[Plan, Sequence[Trial]]],
    ) -> list[list[list[Predictions]]]:
        """Return the held-out rows' predictions: by plan, by trial, and then by edit.

        All plans share each batch's unedited pass.
        """
        found = [
            [
                [Predictions(plan, METHODS, "output") for _ in range(trial.n_edits)]
                for trial in trials
            ]
            for plan, trials in by_plan
        ]
        held_out = [PassRows.held_out_by(plan) for plan, _ in by_plan]
        is_edited = by_plan[0][1][0].cell is not None
        passes = self.passes
        for batch in passes.batches(np.concatenate([held.rows for held in held_out])):
            unedited = passes.run_for_edits(batch) if is_edited else passes.run(batch)
            for (_, trials), held, by_trial in zip(
                by_plan, held_out, found, strict=True
            ):
                of_batch = held.take(np.flatnonzero(np.isin(held.rows, batch.rows)))
                for trial, by_edit in zip(trials, by_trial, strict=True):
                    for some in passes.cut(trial.n_edits * len(of_batch.rows)):
                        edits, places = np.divmod(some, len(of_batch.rows))
                        of_pass = of_batch.take(places)._replace(edits=edits)
                        raw = self._predictions(unedited, trial, of_pass)
                        outputs = answers.read(raw, len(some), by_edit[0].requests)
                        _keep(outputs, of_pass, by_edit)
                        on_rows(len(some))
        return found

    def _predictions(self, unedited: Result, trial: Trial, held: PassRows) -> Array:
        rows = unedited.batch.rows.searchsorted(held.rows)
        if trial.cell is None:
            return by_row(unedited.predictions, unedited.batch.n_rows, "output")[rows]
        edits = {trial.cell.layer: partial(_edit_rows, trial, held)}
        positions = [self.positions[trial.cell]]
        return self.passes.run_edited(unedited, rows, edits, positions).predictions
