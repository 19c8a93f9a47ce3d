"""Read sites batch by batch, so that each row is what its input would give alone.

Batching is only an optimisation. It is checked against rows that are run by themselves,
and given up step by step where the check fails.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from enum import IntEnum
from functools import partial
from itertools import product
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..._core._types import Array
from ..._core._wording import listing
from ...exceptions import Caution, warn_of
from ..running._batch import WHOLE_BATCHES, Batch, InputAxis
from ..running._limits import check_length
from ..running._nested import unpack
from ..running._padding import axes_padded_with_zeros, way_out
from ..running._places import Place, Runner
from ..running._shortcuts import (
    COUPLING_SLACK,
    ShortcutFailed,
    Shortcuts,
    are_close,
    spots,
)
from ._choose import choose_sites
from ._heads import Splitter
from ._site import PaddingUnknown, Site, along

T = TypeVar("T")


class Batching(IntEnum):
    """Which rows may share a forward pass, from the fastest way to the safest."""

    PADDED = 0  # any rows, with the padding on the right
    EQUAL_LENGTHS = 1
    SINGLE_ROWS = 2


class SiteValues(NamedTuple):
    """One site's values for some rows of a batch."""

    site: Site
    rows: Array  # their numbers in the batch
    batch: Batch  # those rows, as they were run
    tensor: Any  # with rows first and padding on the right; the model may overwrite it
    mask: Any  # where it is real, to broadcast against it; None if everywhere
    moved: Collection[InputAxis]  # the axes whose padding was moved and cut


class Reader:
    """The chosen sites of one model, and how far batching has been shown to be safe."""

    def __init__(
        self,
        model: Any,
        first: Batch,
        layers: Any,
        layout: Any = None,
        *,
        splitter: Splitter | None = None,
        batching: Shortcuts[Batching] | None = None,
    ) -> None:
        try:
            self.choice = choose_sites(model, first, layers, layout, splitter=splitter)
        except (IndexError, RuntimeError) as error:
            error.add_note(WHOLE_BATCHES)
            raise
        warn_of(self.choice.cautions, stacklevel=5)
        self.runner = self.choice.runner
        self.sites = self.choice.sites
        survey = self.choice.survey
        self.fixed = survey.fixed
        self.movable = [
            axis
            for axis in survey.shorter
            if axis.mask is not None and axis not in self.fixed
        ]
        self.takes_one_row = survey.takes_one_row
        # No experiment can shorten an axis of one position.
        self._untried = [axis for axis in self.fixed if first.size(axis) == 1]
        self._keep_padding_of_odd_lengths(first)
        self.batching = batching or Shortcuts(Batching)
        self._is_known_to_run_alone = False
        n_calls = self.choice.trace.n_calls
        self._has_steps = any(n_calls[site.place.point] > 1 for site in self.sites)
        self.is_random = bool(survey.random)
        if self.is_random and self.batching.way == Batching.PADDED:
            self.batching.give_up()  # since nothing can be checked
        # A random place that gives no row for each input is not among the sites.
        if names := [site.name for site in self.sites if site.place in survey.random]:
            caution = Caution(
                "random_model",
                f"The model is random in eval mode: two runs of one input differ in "
                f"{listing(names)}. They cannot be compared with another extraction. "
                "Switch the randomness off, as mask_ratio=0 and a fixed noise do for "
                "ViT-MAE.",
            )
            warn_of([caution], stacklevel=5)

    def _keep_padding_of_odd_lengths(self, first: Batch) -> None:
        """Stop cutting an axis that must hold whole patches, if its rows do not."""
        survey = self.choice.survey
        for axis in list(self.movable):
            size = first.size(axis)
            lengths = set(first.extents(axis)[1].tolist()) - {size}
            takes = partial(survey.takes_size, axis)
            if lengths and not takes(size - 1) and not all(map(takes, lengths)):
                self._keep_padding(axis)

    def _keep_padding(self, axis: InputAxis) -> None:
        self.movable.remove(axis)
        self.fixed.append(axis)

    def refuse_unmarked_padding(self, rows: Batch) -> None:
        """Refuse layers whose positions seem to include padding that nothing marks."""
        survey, trace = self.choice.survey, self.choice.trace
        for axis, site in product(axes_padded_with_zeros(rows), self.sites):
            if survey.follows(site, axis, trace):
                name = f"inputs[{axis.key!r}]" if axis.key else "inputs"
                raise ValueError(
                    f"The rows of {name} seem to be padded with zeros, which no input "
                    f"marks, so they would count in layer {site.name!r}. {way_out()}"
                )

    def keep_padding_needed_by(self, runner: Runner) -> None:
        """Stop cutting the padding of axes that a whole pass takes at one size only."""
        pair = self.choice.survey.pair
        for axis in list(self.movable):
            shorter_size, _ = self.choice.survey.shorter[axis]
            try:
                runner.run(pair.cropped(axis, shorter_size))
            except Exception:  # a refusal is the experiment's answer
                self._keep_padding(axis)

    def is_outgrown_by(self, batch: Batch) -> bool:
        """Tell whether a batch can show what the first one was too short for."""
        return any(batch.size(axis) > 1 for axis in self._untried)

    def read(
        self, batch: Batch, reduce: Callable[[SiteValues], T], *, is_late: bool = False
    ) -> list[tuple[Array, dict[str, T]]]:
        """Return each site's reduced values, for each set of rows that ran together.

        The first batch that `is_late` in its job is checked too.
        """
        for axis in self.movable:
            batch = batch.padded_on_the_right(axis)
        return self.batching.take(
            partial(self._read_parts, batch, reduce), [is_late, *self._kinds_of(batch)]
        )

    def _kinds_of(self, batch: Batch) -> Iterator[Hashable]:
        """Yield what may make a batch go wrong where earlier ones have not."""
        yield "rows", batch.n_rows.bit_length()
        lengths = self._lengths(batch)
        # A little padding may do too little harm to show, so much more is checked anew.
        yield "padding", int(_padding(lengths).max()).bit_length()
        if self._has_steps:  # a short row may lack one of them
            yield "shortest", *lengths.min(axis=0).tolist()

    def _read_parts(
        self, batch: Batch, reduce: Callable[[SiteValues], T], is_checked: bool
    ) -> list[tuple[Array, dict[str, T]]]:
        if self.batching.way == Batching.SINGLE_ROWS:
            self.check_rows_can_run_alone(batch)
        parts = self._cut(batch)
        checked = max(parts, key=len) if is_checked and not self.is_random else None
        try:
            return [
                self._read_rows(batch, rows, reduce, rows is checked and len(rows) > 1)
                for rows in parts
            ]
        except PaddingUnknown as error:
            if self.batching.way != Batching.PADDED:
                raise ValueError(str(error)) from None
            raise ShortcutFailed from None

    def check_rows_can_run_alone(self, batch: Batch) -> None:
        """Refuse rows that depend on each other, or caution once that they do."""
        if self._is_known_to_run_alone:
            return
        dependence = "The model's rows depend on each other"
        if not self.takes_one_row:
            raise ValueError(
                f"{dependence}, and it cannot run on one alone. A batch norm needs "
                f"track_running_stats=True for that. {WHOLE_BATCHES}"
            )
        alone = "To run each row alone, pass batch_size=1."
        if all(t.ndim < 3 and t.is_floating_point() for t in batch.tensors.values()):
            raise ValueError(f"{dependence}. {WHOLE_BATCHES} {alone}")
        message = f"{dependence}, so each is run alone. {WHOLE_BATCHES}"
        warn_of([Caution("rows_run_alone", message)], stacklevel=10)
        self._is_known_to_run_alone = True

    def without_padding(self, batch: Batch) -> list[tuple[Array, Batch]]:
        """Return the rows of each length, with their numbers in the batch."""
        for axis in self.movable:
            batch = batch.padded_on_the_right(axis)
        return [
            (rows, self._trimmed(batch, rows)) for rows in self._equal_lengths(batch)
        ]

    def _lengths(self, batch: Batch) -> Array:
        """Return the rows' lengths along each axis that can be cut, as (n, n_axes)."""
        lengths = [batch.extents(axis)[1] for axis in self.movable]
        return np.array(lengths, dtype=int).reshape(-1, batch.n_rows).T

    def _cut(self, batch: Batch) -> list[Array]:
        """Return the sets of rows that may run together."""
        rows = np.arange(batch.n_rows)
        if self.batching.way == Batching.SINGLE_ROWS:
            return list(rows[:, None])
        return (
            [rows]
            if self.batching.way == Batching.PADDED
            else self._equal_lengths(batch)
        )

    def _equal_lengths(self, batch: Batch) -> list[Array]:
        rows = np.arange(batch.n_rows)
        if not self.movable:
            return [rows]
        kinds = np.unique(self._lengths(batch), axis=0, return_inverse=True)[1].ravel()
        return [rows[kinds == kind] for kind in range(kinds.max() + 1)]

    def _trimmed(self, batch: Batch, rows: Any) -> Batch:
        """Return some rows, without the padding that none of them needs."""
        batch = batch.take(rows)
        for axis, length in zip(
            self.movable, self._lengths(batch).max(axis=0), strict=True
        ):
            batch = batch.cropped(axis, int(length))
        return batch

    def _read_rows(
        self,
        whole: Batch,
        rows: Array,
        reduce: Callable[[SiteValues], T],
        is_checked: bool,
    ) -> tuple[Array, dict[str, T]]:
        batch = self._trimmed(whole, rows)
        padding = _padding(self._lengths(batch))
        shortest = int(padding.argmax())
        checked = dict.fromkeys([shortest, *spots(len(rows))] if is_checked else ())
        in_batch: dict[int, dict[str, Any]] = {row: {} for row in checked}
        found = {}

        def keep(reading: SiteValues) -> None:
            for row, by_site in in_batch.items():
                by_site[reading.site.name] = _real_values(reading, row)
            found[reading.site.name] = reduce(reading)

        self._visit(batch, rows, keep)
        for row, by_site in in_batch.items():
            alone = self._trimmed(batch, [row])
            if row == shortest and padding[row]:
                is_right = self._gives(alone, by_site, 1)
            else:
                # An untrained net can amplify the rounding of another batch size's
                # kernels without bound. A batch of copies takes the same kernels.
                copies = batch.take([row] * len(rows))
                is_right = self._gives(alone, by_site, COUPLING_SLACK) or self._gives(
                    copies, by_site, 1
                )
            if not is_right:
                raise ShortcutFailed
        return rows, {site.name: found[site.name] for site in self.sites}

    def _gives(self, batch: Batch, expected: Mapping[str, Any], slack: float) -> bool:
        """Tell whether a batch's first row has the expected values at each site."""
        agree = []

        def compare(reading: SiteValues) -> None:
            agree.append(
                are_close(
                    expected[reading.site.name],
                    _real_values(reading, 0),
                    slack,
                    by_row=True,
                )
            )

        self._visit(batch, np.arange(batch.n_rows), compare)
        return all(agree)

    def _visit(
        self, batch: Batch, rows: Array, visitor: Callable[[SiteValues], None]
    ) -> None:
        given = batch
        n_rows = batch.n_rows
        if n_rows == 1 and not self.takes_one_row:
            batch = batch.take([0, 0])
        by_place = defaultdict(list)
        for site in self.sites:
            by_place[site.place].append(site)

        def arrive(place: Place, value: Any) -> None:
            native, packed_mask = unpack(value)
            for site in by_place.pop(place):
                tensor = site.rows_first(native, batch.n_rows)
                if packed_mask is None:
                    mask = site.mask(tensor, batch, self.fixed)
                else:
                    mask = along(packed_mask, 1, tensor.ndim)
                mask = None if mask is None else mask[:n_rows]
                visitor(
                    SiteValues(site, rows, given, tensor[:n_rows], mask, self.movable)
                )

        try:
            self.runner.visit(batch, list(by_place), arrive)
        except (IndexError, RuntimeError) as error:
            check_length(self.runner.model, batch, error)
            if sizes := [batch.size(axis) for axis in self.movable]:
                error.add_note(
                    f"Rows run without their padding, here at lengths {sizes}."
                )
            raise
        if by_place:
            site = next(iter(by_place.values()))[0]
            raise ValueError(
                f"Layer {site.name!r} is not called for some of the inputs. Of a loop "
                "over rows of unequal lengths, name only the steps that all rows have, "
                "or count from the last, as in 'cell@-1'."
            )


def _padding(lengths: Array) -> Array:
    """Return each row's padding, if its batch is cut to the longest on every axis."""
    return (lengths.max(axis=0) - lengths).sum(axis=1)


def _real_values(reading: SiteValues, row: int) -> Any:
    """Return a copy of one row as (position, unit), less its padding."""
    site = reading.site
    axes = [axis - 1 for axis in sorted({*(site.positions or ()), *site.masked_by})]
    front = list(range(len(axes)))
    values = reading.tensor[row].movedim(axes, front)
    n_units = values.shape[len(axes) :].numel()
    if reading.mask is not None:
        values = values[reading.mask[row].movedim(axes, front).expand(values.shape)]
    return values.reshape(-1, n_units).clone()
