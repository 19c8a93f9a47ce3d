"""The forward passes of an intervention test.

Rows run without padding, so that an output's last position is its last real token. A
pass holds rows of one length, each with its own edit.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._core._memory import check_memory
from .._core._types import Array
from .._inputs._arrays import check_finite, is_tensor
from .._inputs._labels import as_array
from .._inputs._options import takes_second_argument
from .._inputs._torch import evaluating, uncompiled
from .._study._design import Design
from .._study._predictions import Predictions
from .._study.metrics._outputs import METHODS
from .._study.reports._tables import listing
from ..exceptions import Caution
from ..networks.running._batch import Batch, InputAxis
from ..networks.running._feed import Feed
from ..networks.running._hooks import Hooks
from ..networks.running._limits import padding_cautions
from ..networks.running._places import Runner, main_tensor, map_tensors
from ..networks.sites._pooling import at_position, positions_by_site
from ..networks.sites._positions import (
    ALL,
    LAST_TOKEN,
    Position,
    Selection,
    check_positions,
)
from ..networks.sites._reader import Batching, Reader, SiteValues
from ..networks.sites._site import Site
from ..networks.sites._writer import Change, Writer, on_units
from ._answers import AnswerReader, as_predictions
from ._edits import FittedEdit

# Rows are sorted by length within this many batches at a time.
BATCHES_AT_A_TIME = 16
DEFAULT_BATCH_SIZE = 32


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


class Passes:
    """A model and its inputs. It must be used inside `evaluating`."""

    def __init__(
        self,
        model: Any,
        feed: Feed,
        batch_size: int,
        layers: Any,
        layout: Any,
        selection: Selection,
    ) -> None:
        self.feed = feed
        self.batch_size = batch_size
        self.selection = selection
        selection.check_rows(feed.n_rows)
        _, self.first = next(iter(feed))
        self.reader = Reader(model, self.first, layers, layout)
        self.runner = Runner(model)
        self.reader.keep_padding_needed_by(self.runner)
        self.writers = {
            site.name: Writer(self.reader.choice, site) for site in self.reader.sites
        }
        # For each cell of the table, the one that is run. They differ where a layer has
        # no positions.
        self.cells: dict[Cell, Cell] = {}
        self.positions: dict[Cell, Position] = {}
        by_site = positions_by_site(self.reader, self.first, selection)
        for site in self.reader.sites:
            cells = {
                Cell(site.name, str(name)): own
                for name, own in by_site[site.name].items()
            }
            self.positions |= cells
            for cell in cells:
                self.cells[cell] = cell if site.position_axes() else next(iter(cells))

    def cautions(self, output: Callable[..., Any]) -> Iterator[Caution]:
        """Yield what would make the edits or the outputs other than they seem."""
        yield from padding_cautions(self.runner.model, self.first)
        yield from self.selection.cautions(self.first)
        pair = self.first.take([0, self.first.n_rows - 1])
        returned = self.runner.run(pair)
        yield from unread_layers(self.runner, pair, returned, self.writers)
        if not takes_second_argument(output, "rows"):
            yield from padded_outputs(self.first, self.reader.fixed, returned)
        if LAST_TOKEN in self.positions.values():
            yield from corners_of_images(self.first, self.reader.sites)

    def _rows_by_length(self) -> Iterator[tuple[Array, Batch]]:
        for start, batch in self.feed:
            for rows, unpadded in self.reader.without_padding(batch):
                yield start + rows, unpadded

    def _batches(self) -> Iterator[tuple[Array, Batch]]:
        """Yield every row once, in batches of one length, after the rows' numbers."""
        for rows, unpadded in self._rows_by_length():
            for start in range(0, len(rows), self.batch_size):
                own = np.arange(start, min(start + self.batch_size, len(rows)))
                yield rows[own], unpadded.take(own)

    def count(self, n_copies: Array, n_edits_by_trial: Sequence[int]) -> int:
        """Return the number of passes, given how often each row is held out."""
        total = 0
        for rows, _ in self._rows_by_length():
            sizes = [len(rows), *(n * n_copies[rows].sum() for n in n_edits_by_trial)]
            total += sum(len(range(0, size, self.batch_size)) for size in sizes)
        return total

    def read(self, on_pass: Callable[[], Any]) -> dict[Cell, Array]:
        """Return the rows at each cell that is run."""
        found: dict[Cell, Array] = {}
        for rows, batch in self._batches():
            for own, by_site in self.reader.read(batch, self._at_cells):
                parts = {
                    cell: values
                    for by_cell in by_site.values()
                    for cell, values in by_cell.items()
                }
                found = found or self._allocate(parts)
                for cell, values in parts.items():
                    found[cell][rows[own]] = values
            on_pass()
        for cell, values in found.items():
            check_finite(values, name=f"Layer {cell.layer!r}")
        return found

    def _at_cells(self, reading: SiteValues) -> dict[Cell, Array]:
        cells = {c for c in self.cells.values() if c.layer == reading.site.name}
        return {cell: at_position(reading, self.positions[cell]) for cell in cells}

    def _allocate(self, parts: Mapping[Cell, Array]) -> dict[Cell, Array]:
        n_rows = self.feed.n_rows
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
        design: Design,
        output: Callable[..., Any],
        answers: AnswerReader,
        on_pass: Callable[[], Any],
        trials: Sequence[Trial],
    ) -> list[list[Predictions]]:
        """Return the held-out rows' predictions, by trial and then by edit."""
        found = [
            [Predictions(design, METHODS, "output") for _ in range(trial.n_edits)]
            for trial in trials
        ]
        first = found[0][0]
        tests = [test for _, test in first.splits]
        # An entry is one row in one fold that holds it out.
        entry_rows = np.concatenate(tests)
        entry_folds = np.repeat(np.arange(len(tests)), [len(test) for test in tests])
        entry_places = np.concatenate([np.arange(len(test)) for test in tests])
        size = 1 if self.reader.batching == Batching.SINGLE_ROWS else self.batch_size
        output = _taking_rows(output)

        for rows, unpadded in self._rows_by_length():
            own_entries = np.flatnonzero(np.isin(entry_rows, rows))
            for trial, by_edit in zip(trials, found, strict=True):
                all_entries = np.tile(own_entries, trial.n_edits)
                all_edits = np.repeat(range(trial.n_edits), len(own_entries))
                for start in range(0, len(all_entries), size):
                    entries = all_entries[start : start + size]
                    plan = Plan(
                        entry_rows[entries],
                        entry_folds[entries],
                        entry_places[entries],
                        all_edits[start : start + size],
                    )
                    batch = unpadded.take(rows.searchsorted(plan.rows))
                    raw = self._predict(batch, plan.rows, output, trial, plan)
                    outputs = answers.read(raw, len(entries), first.requests)
                    for edit, fold, own in plan.parts():
                        part = {key: values[own] for key, values in outputs.items()}
                        by_edit[edit].put(fold, plan.places[own], part)
                    on_pass()
        return found

    def predict_all(self, output: Callable[..., Any]) -> tuple[Array, int]:
        """Return each unedited row's prediction, and the columns that it came from."""
        output = _taking_rows(output)
        found: dict[int, Any] = {}
        for rows, batch in self._batches():
            raw = self._predict(batch, rows, output)
            found.update(zip(rows, as_predictions(raw), strict=True))
        predictions = np.array([found[row] for row in range(self.feed.n_rows)])
        return predictions, np.size(raw[0])

    def _predict(
        self,
        batch: Batch,
        rows: Array,
        output: Callable[[Any, Array], Any],
        trial: Trial | None = None,
        plan: "Plan | None" = None,
    ) -> Array:
        """Return what `output` makes of one pass. The logits are not kept."""
        if batch.n_rows == 1 and not self.reader.takes_one_row:
            twice = None if plan is None else plan.twice()
            raw = self._predict(
                batch.take([0, 0]), rows.repeat(2), output, trial, twice
            )
            return raw[:1]
        with Hooks() as hooks:
            if trial is not None and trial.cell is not None and plan is not None:
                writer = self.writers[trial.cell.layer]
                function = partial(
                    on_units, writer.site, partial(_edit_rows, trial, plan)
                )
                writer.add_edit(
                    hooks, batch, Change(function, [self.positions[trial.cell]])
                )
            returned = self.runner.run(batch)
        return as_array(output(returned, rows))


def _taking_rows(output: Callable[..., Any]) -> Callable[[Any, Array], Any]:
    """Return a user's function as one that also takes the rows' numbers."""
    if takes_second_argument(output, "rows"):
        return output
    return lambda returned, rows: output(returned)


class Plan(NamedTuple):
    """What each row of one pass is."""

    rows: Array  # its number among the inputs
    folds: Array
    places: Array  # among its fold's held-out rows
    edits: Array  # 0 for the real edit, and then the controls

    def twice(self) -> "Plan":
        """Return the plan with each row repeated."""
        return Plan(*(column.repeat(2) for column in self))

    def parts(self) -> Iterator[tuple[int, int, Array]]:
        """Yield each edit and fold in the pass, with the rows that have them."""
        for edit, fold in np.unique([self.edits, self.folds], axis=1).T.tolist():
            yield (
                edit,
                fold,
                np.flatnonzero((self.edits == edit) & (self.folds == fold)),
            )


def _edit_rows(trial: Trial, plan: Plan, units: Any) -> Any:
    """Give each row of a tensor of shape (row, position, unit) its own edit."""
    for number, fold, own in plan.parts():
        rows = own.tolist()
        units[rows] = trial.edits[fold][number].apply(units[rows], plan.rows[own])
    return units


def own_predictions(
    model: Any, inputs: Any, output: Callable[..., Any], layers: Any
) -> tuple[Array, int]:
    """Return what `output` makes of each row, and how many columns it gives."""
    model = uncompiled(model)
    feed = Feed(model, inputs, BATCHES_AT_A_TIME * DEFAULT_BATCH_SIZE)
    with evaluating(model):
        passes = Passes(
            model, feed, DEFAULT_BATCH_SIZE, layers, None, check_positions("all", model)
        )
        return passes.predict_all(output)


def unread_layers(
    runner: Runner, pair: Batch, returned: Any, writers: Mapping[str, Writer]
) -> Iterator[Caution]:
    """Yield a caution for layers that can be scrambled without changing `returned`."""
    before = _tensors_in(returned)
    scramble = Change(lambda values: 1 - values.roll(1, -1), [ALL])
    unread = []
    for name, writer in writers.items():
        with Hooks() as hooks:
            writer.add_edit(hooks, pair, scramble)
            after = _tensors_in(runner.run(pair))
        if before and all(a.equal(b) for a, b in zip(before, after, strict=False)):
            unread.append(name)
    if unread:
        yield (
            Caution(
                "unread_layer",
                f"Overwriting {listing(unread)} changes nothing that the model "
                "returns, so no edit there can have an effect. Of a module that "
                "returns several tensors, only the first is edited; name the input of "
                "the module that reads the other one.",
            )
        )


def _tensors_in(returned: Any) -> list[Any]:
    tensors: list[Any] = []

    def keep(key: str, tensor: Any) -> Any:
        tensors.append(tensor)
        return tensor

    map_tensors(returned, keep)
    return tensors


def padded_outputs(
    batch: Batch, fixed: Collection[InputAxis], returned: Any
) -> Iterator[Caution]:
    """Yield a caution if what `output` gets has positions that are padding."""
    tensor = main_tensor(returned)
    sizes = tensor.shape[1:] if is_tensor(tensor) else ()
    if any(batch.size(a) in sizes and not batch.is_real(a).all() for a in fixed):
        yield (
            Caution(
                "padded_output",
                "The model takes only one length, so its rows keep their padding, and "
                "position -1 of its output may be padding. Give output a second "
                "argument, which gets the rows' numbers, and pick each row's own "
                "position.",
            )
        )


def corners_of_images(batch: Batch, sites: Sequence[Site]) -> Iterator[Caution]:
    """Yield a caution for layers whose last position is only a corner of an image."""
    is_image = all(tensor.ndim > 3 for tensor in batch.tensors.values())
    if names := [site.name for site in sites if is_image and site.position_axes()]:
        yield (
            Caution(
                "image_corner",
                f"In {listing(names)}, positions='last' edits only one corner of the "
                "image. To edit all of it, pass positions='all'.",
            )
        )
