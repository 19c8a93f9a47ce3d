"""Read or write a site during a forward pass that is run elsewhere."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple, Self

import numpy as np

from ..._core._device import is_tensor
from ..running._batch import Batch, InputAxis
from ..running._hooks import Hooks, experimenting
from ..running._nested import item_at, main_tensor, map_tensors, unpack, with_item
from ..running._places import CallCounts, Place
from ._choose import Choice
from ._names import parse, several_calls, with_each_call
from ._pooling import selected
from ._positions import ALL, Position
from ._reader import SiteValues
from ._site import PaddingUnknown, Site, along


class Change(NamedTuple):
    """What to do to a site in one pass."""

    # Maps a site and its values, with rows first, to new values of that shape.
    function: Callable[[Site, Any], Any]
    positions: Collection[Position]  # where the new values are used
    on_writing: Callable[[], None] | None = None  # called if any position is written


class Writer:
    """A layer, with the place at which a change reaches all that comes after it."""

    def __init__(
        self, modules: Mapping[str, Any], name: str, place: Place, *, is_in_place: bool
    ) -> None:
        self.modules = modules
        self.name = name
        self.place = place
        # A state that is first seen as one module's input may have other readers.
        self.is_in_place = is_in_place
        self.fixed: Collection[InputAxis] = ()
        # The axis of the inputs that a state is cut to, if the model pads it inside.
        self.tokens: InputAxis | None = None
        # The calls of its module in a pass, where the layer's name depends on those.
        self.n_calls: int | None = None
        self._parsed = parse(name, modules)
        if self._parsed.call is None and self._parsed.module == place.module:
            self.n_calls = 1

    def in_pass(self, counts: CallCounts) -> Self:
        """Return the writer for one pass, in which the last call has a number."""
        if self.place.call >= 0:
            return self
        writer = copy(self)
        writer.n_calls = counts[self.place.point]
        with_each_call(self._parsed, writer.n_calls)  # refuses a pass that lacks it
        writer.place = self.place._replace(call=writer.n_calls + self.place.call)
        return writer

    def locate(self, tensor: Any, batch: Batch) -> tuple[Site, Batch]:
        """Return the site of the layer's tensor, and the batch that has its rows."""
        raise NotImplementedError

    def add_edit(
        self, hooks: Hooks, batch: Batch, change: Change, *, is_first: bool = True
    ) -> None:
        """Add a hook that edits the next forward pass, which is of `batch`.

        If it `is_first`, the module's other hooks get the edited values.
        """
        edit = partial(self._edit_inside, batch=batch, change=change)
        self.add_hook(hooks, edit, prepend=is_first)

    def add_reader(
        self, hooks: Hooks, batch: Batch, visitor: Callable[[SiteValues], None]
    ) -> None:
        """Add a hook that shows `visitor` the site's values in the next pass."""

        def read(value: Any) -> None:
            tensor, is_real = unpack(self.place.tensor_in(value))
            visitor(self._values(tensor.detach(), batch, is_real, needs_mask=True))

        self.add_hook(hooks, read)

    def add_hook(
        self, hooks: Hooks, hook: Callable[[Any], Any], **options: bool
    ) -> None:
        """Add a hook that gets what the site's module takes or returns."""
        place = self.place
        calls = count()

        def on_output(value: Any) -> Any:
            number = next(calls)
            if number == self.n_calls:
                raise ValueError(self._one_call_more())
            return hook(value) if number == place.call else None

        def on_input(args: Any, kwargs: Any) -> Any:
            return on_output((args, kwargs))

        on_side = on_input if place.side == "input" else on_output
        hooks.add(self.modules[place.module], place.side, on_side, **options)

    def _one_call_more(self) -> str:
        if self._parsed.call is None:
            return several_calls(self._parsed, "several")
        return (
            f"The module of layer {self.name!r} runs more often than in a trial of "
            "this pass, so its last call is not known beforehand. Count the calls "
            "from 0."
        )

    def _edit_inside(self, value: Any, batch: Batch, change: Change) -> Any:
        """Return a module's arguments or output, with the layer's tensor edited."""
        place = self.place
        old = place.tensor_in(value)
        if not is_tensor(old):
            new = self._edit_packed(old, batch, change)
            old = old.data
        else:
            new = self._edit_tensor(old, batch, change)
        if self.is_in_place:
            old.copy_(new)
            return None
        item = map_tensors(
            item_at(value, place.path), lambda key, t: new if t is old else t
        )
        value = with_item(value, place.path, item)
        if place.side == "output" and place.path in [(), ("0",)]:
            return with_matching_state(self.modules[place.module], value)
        return value

    def _edit_packed(self, packed: Any, batch: Batch, change: Change) -> Any:
        import torch

        padded, is_real = unpack(packed)
        edited = self._edit_tensor(padded, batch, change, is_real)
        numbers = torch.arange(len(packed.data), device=padded.device)
        order = unpack(packed._replace(data=numbers))[0][is_real].argsort()
        return edited[is_real][order]

    def _edit_tensor(
        self, tensor: Any, batch: Batch, change: Change, is_real: Any = None
    ) -> Any:
        """Return an edited copy, which has the same layout in memory."""
        import torch

        if not tensor.is_floating_point():
            raise TypeError(
                f"Layer {self.name!r} holds {tensor.dtype}; only floats can be edited."
            )
        edited = tensor.clone()
        reading = self._values(
            tensor, batch, is_real, needs_mask=ALL not in change.positions
        )
        values = reading.tensor
        where = selected(reading, change.positions).mask
        new = change.function(reading.site, values.clone())
        new = torch.tensor(new) if isinstance(new, np.ndarray) else new
        if not is_tensor(new) or new.shape != values.shape:
            found = tuple(new.shape) if is_tensor(new) else type(new).__name__
            raise ValueError(
                f"edit must return a tensor of the shape {tuple(values.shape)} that it "
                f"gets, but it returned {found}."
            )
        new = new.to(values)
        if where is not None:
            new = torch.where(where, new, values)
        if not new.isfinite().all() and values.isfinite().all():
            raise ValueError(
                f"The edit gives NaN or infinity in layer {self.name!r}, which "
                f"holds {values.dtype}."
            )
        if change.on_writing is not None and (where is None or where.any()):
            change.on_writing()
        self._view(reading.site, edited, reading.batch).copy_(new)
        return edited

    def _view(self, site: Site, tensor: Any, batch: Batch) -> Any:
        view = site.rows_first(tensor, batch.n_rows)
        return view if self.tokens is None else view[:, : batch.size(self.tokens)]

    def _values(
        self, tensor: Any, batch: Batch, is_real: Any, *, needs_mask: bool
    ) -> SiteValues:
        site, batch = self.locate(tensor, batch)
        values = self._view(site, tensor, batch)
        if is_real is not None:
            mask = along(is_real, 1, values.ndim)
        else:
            try:
                mask = site.mask(values, batch, self.fixed)
            except PaddingUnknown as error:
                if needs_mask:
                    raise ValueError(str(error)) from None
                mask = None  # the padding is edited too, and the model ignores it
        return SiteValues(site, np.arange(len(values)), batch, values, mask, ())


def counted_from_last(writers: Iterable[Writer]) -> set[tuple[str, str]]:
    """Return the points whose calls must be counted before `Writer.in_pass`."""
    return {writer.place.point for writer in writers if writer.place.call < 0}


class SurveyedWriter(Writer):
    """A layer whose site was found by experiments."""

    def __init__(self, choice: Choice, site: Site) -> None:
        layer = parse(site.name, choice.runner.modules).module
        returned = choice.trace.returned_states.get(layer)
        is_copy = returned is not None and not _is_inside(site.place, returned.module)
        self.site = site
        if returned is not None and is_copy:
            self.site = _source_of(site, choice, returned.module)
        place = self.site.place
        is_in_place = returned is not None and place.side == "input"
        super().__init__(
            choice.runner.modules, site.name, place, is_in_place=is_in_place
        )
        self.fixed = choice.survey.fixed
        if is_copy and 1 in site.one_to_one:
            n_tokens = choice.survey.values[site.place].shape[1]
            for axis in choice.survey.shorter:
                if choice.survey.pair.size(axis) == n_tokens:
                    self.tokens = site.masked_by.get(1, axis)

    def locate(self, tensor: Any, batch: Batch) -> tuple[Site, Batch]:
        return self.site, batch


@experimenting()
def _source_of(site: Site, choice: Choice, body: str) -> Site:
    """Return the first site with the values of a state that is only a copy."""
    state = choice.survey.values[site.place]
    n_calls: CallCounts = Counter()
    sources: list[Site] = []

    def arrive(name: str, side: str, value: Any) -> None:
        place = Place(name, side, n_calls[name, side])
        n_calls[name, side] += 1
        if not sources and _is_inside(place, body):
            row_axis = _row_axis_if_equal(main_tensor(value), state)
            if row_axis is not None:
                sources.append(replace(site, place=place, row_axis=row_axis))

    with choice.runner.watching(choice.trace.n_calls, arrive):
        choice.runner.visit(choice.survey.pair, [site.place], lambda *_: None)
    if not sources:
        raise ValueError(
            f"Layer {site.name!r} cannot be edited, since no module takes or "
            "returns it. Name a module in its place; list_layers shows them."
        )
    return sources[0]


def on_units(function: Callable[[Any], Any], site: Site, values: Any) -> Any:
    """Apply a function of a (row, position, unit) tensor to a site's values."""
    axes = site.position_axes()
    front = tuple(range(1, len(axes) + 1))
    moved = values.movedim(axes, front)
    n_positions = moved.shape[1 : len(axes) + 1].numel()
    changed = function(moved.reshape(len(values), n_positions, -1))
    return changed.reshape(moved.shape).movedim(front, axes)


def _is_inside(place: Place, body: str) -> bool:
    return place.module != body and place.module.startswith(f"{body}." if body else "")


def _row_axis_if_equal(tensor: Any, state: Any) -> int | None:
    """Return the row axis of a tensor that is a state, perhaps with more positions."""
    if not is_tensor(tensor) or tensor.ndim != state.ndim:
        return None
    if tensor.dtype != state.dtype:
        return None
    for row_axis in (0, 1):
        if tensor.movedim(row_axis, 0)[:, : state.shape[1]].equal(state):
            return row_axis
    return None


def with_matching_state(module: Any, returned: Any) -> Any:
    """Return what a module returned, with any copy of its outputs brought up to date.

    The top of an RNN's final state is a second copy of its last output, and of its
    first for the backward direction. A head may read either copy.
    """
    import torch

    if not isinstance(module, torch.nn.RNNBase) or not isinstance(returned, tuple):
        return returned
    outputs, state = returned
    by_row, is_real = unpack(outputs)
    if is_real is not None:
        last = by_row[torch.arange(len(by_row)), is_real.sum(1) - 1]
    else:
        by_row = by_row if module.batch_first else by_row.transpose(0, 1)
        last = by_row[:, -1]

    hidden, *cell = state if isinstance(state, tuple) else (state,)
    width = hidden.shape[-1]
    ends = [last[:, :width]]
    if module.bidirectional:
        ends.append(by_row[:, 0, width:])
    hidden = torch.cat([hidden[: -len(ends)], torch.stack(ends)])
    return outputs, (hidden, *cell) if cell else hidden
