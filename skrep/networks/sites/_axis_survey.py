"""Find the axes of a model's layers by experiment.

The row axis is the one that changes with the number of inputs. Position axes are those
that change with the size of an input.

A mask belongs to the axes that change with it. In a text only the tokens are positions,
so heads and parallel streams are units. If the model takes only one size, the units are
what its modules declare, such as a convolution's channels.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

from ..._core._device import is_tensor
from ..._inputs._torch import count_virtual_tokens
from ..running._batch import Batch, InputAxis, input_axes
from ..running._nested import unpack
from ..running._places import Place, Runner
from ..running._shortcuts import COUPLING_SLACK, are_close
from ..running._trace import Declared, Trace
from ._site import Site, named_positions, roles_for

Shapes: TypeAlias = dict[Place, tuple[int, ...]]


class RowAxis(NamedTuple):
    """Where a model's own tensor has its rows."""

    axis: int
    # Whether that axis holds all the positions of one row, and then those of the next.
    is_folded: bool

    def shape_of_row(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Return the shape of one row, from that of a tensor for two inputs."""
        folded = [shape[self.axis] // 2] if self.is_folded else []
        return (*shape[: self.axis], *folded, *shape[self.axis + 1 :])


class SizeChanges(NamedTuple):
    """Which axes of a layer follow the inputs' sizes, and how; see `Site`."""

    varying: set[int]
    masked_by: dict[int, InputAxis]
    one_to_one: dict[int, InputAxis]
    n_virtual: dict[int, int]


class AxisSurvey:
    """What a few small forward passes show about some places in a model."""

    def __init__(self, runner: Runner, pair: Batch, places: Collection[Place]) -> None:
        self.runner = runner
        self.pair = pair  # two rows, padded on the right
        self.places = places
        self.n_virtual = count_virtual_tokens(runner.model)
        self.packed: set[Place] = set()
        self.values = self.read(pair)
        self.shapes = {
            place: tuple(value.shape) for place, value in self.values.items()
        }
        self.of_three = self.read(pair.take([0, 1, 0]))
        again = self.read(pair)
        self.random = {
            place
            for place, value in self.values.items()
            if not are_close(again[place], value, COUPLING_SLACK)
        }

        # A model that squeezes its tensors loses the row axis of a lone input.
        of_one = self._shapes_until_failure(pair.take([0]))
        self.takes_one_row = all(
            len(of_one.get(place, ())) == len(shape)
            for place, shape in self.shapes.items()
        )

        # For each input axis, the shapes when it is shorter, as far as the model ran.
        self.shorter: dict[InputAxis, tuple[int, Shapes]] = {}
        # The masked axes whose size the model does not let change.
        self.fixed: list[InputAxis] = []
        # For each of those, the places that depend on it.
        self.dependent: dict[InputAxis, set[Place]] = {}
        has_positions = any(len(shape) > 2 for shape in self.shapes.values())
        for axis in input_axes(pair):
            if has_positions or axis.mask is not None or self._has_folded_rows():
                self._vary(axis)

    def read(self, batch: Batch, places: Collection[Place] = ()) -> dict[Place, Any]:
        """Return a copy of the tensor at each of its own places, or of others."""
        values = {}

        def keep(place: Place, value: Any) -> None:
            if value is not None:
                values[place] = unpack(value)[0].clone()
                if not is_tensor(value):
                    self.packed.add(place)

        self.runner.visit(batch, places or self.places, keep)
        return values

    def _has_folded_rows(self) -> bool:
        return any(2 not in shape[:1] for shape in self.shapes.values())

    def _vary(self, axis: InputAxis) -> None:
        """Shorten one axis. Lengthening it could run past a table of positions."""
        full = self.pair.size(axis)
        best: tuple[int, Shapes] = (full, {})
        # An odd size shows up a model that pads to a multiple inside.
        for size in dict.fromkeys([(full // 2) | 1, full // 2, full - 1]):
            if 0 < size < full and len(best[1]) < len(self.shapes):
                shapes = self._shapes_until_failure(self.pair.cropped(axis, size))
                best = max(best, (size, shapes), key=lambda found: len(found[1]))
        self.shorter[axis] = best
        # If nothing is cut with a mask, it may be that of any layer's positions.
        is_lone = axis.has_only_markers and best[1].items() <= self.shapes.items()
        if is_lone or (axis.mask is not None and len(best[1]) < len(self.shapes)):
            self.fixed.append(axis)
            flipped = self.read(self.pair.changed(axis, lambda t, dim: t.flip(dim)))
            self.dependent[axis] = {
                place
                for place, value in self.values.items()
                if is_lone or not are_close(flipped[place], value)
            }

    def takes_size(self, axis: InputAxis, size: int) -> bool:
        """Tell whether the model runs with an axis of its inputs cut to some size."""
        shapes = self._shapes_until_failure(self.pair.cropped(axis, size))
        return len(shapes) == len(self.shapes)

    def _shapes_until_failure(self, batch: Batch) -> Shapes:
        shapes = {}

        def keep(place: Place, value: Any) -> None:
            if place in self.shapes:
                shapes[place] = tuple(unpack(value)[0].shape)

        with suppress(Exception):  # a refusal is the experiment's answer
            self.runner.visit(batch, self.places, keep)
            return self.shapes | shapes  # a loop over a shorter input has fewer steps
        return shapes

    def site(self, name: str, place: Place, trace: Trace, layout: Any) -> Site | None:
        """Return the site at a place, or None if it has no row for each input."""
        if place not in self.values:
            return None
        shape = self.shapes[place]
        roles = None if layout is None else roles_for(layout, name, len(shape))
        row_axis = self._row_axis(place)
        if row_axis is None:
            return None
        if roles is not None and roles.index("batch") != row_axis:
            raise ValueError(
                f"layout={layout!r} does not fit layer {name!r}: it is axis {row_axis} "
                "that changes with the number of inputs."
            )
        rows = RowAxis(row_axis, is_folded=shape[row_axis] != 2)
        changes = self._changes_with_size(place, rows)
        positions: tuple[int, ...] | None
        if roles is None:
            positions = self._found_positions(place, rows, changes, trace)
        else:
            positions = named_positions(roles, is_folded=rows.is_folded)
        fixed_masks, unmapped = self._fixed_masks(place, rows, positions, changes)
        # The steps of a loop over an axis that cannot be cut include its padding.
        n_calls = trace.n_calls[place.point]
        unmapped += [
            a for a in self.fixed if n_calls == self.pair.size(a) > 1 and not positions
        ]
        return Site(
            name,
            place,
            rows.axis,
            rows.is_folded,
            tuple(
                size - changes.n_virtual.get(axis, 0)
                for axis, size in enumerate(rows.shape_of_row(shape), 1)
            ),
            positions,
            changes.masked_by | fixed_masks,
            changes.one_to_one,
            changes.n_virtual,
            tuple(unmapped),
        )

    def depends_on_inputs(self, place: Place) -> bool:
        """Tell whether a place holds floats that change with the inputs, or may do."""
        if place not in self.values or place not in self.of_three:
            return True
        two, three = self.values[place], self.of_three[place]
        if place in self.random:
            return two.shape != three.shape
        return two.is_floating_point() and not are_close(three, two)

    def is_a_stream(self, site: Site) -> bool:
        """Tell whether a site holds units, unlike a mask or an attention pattern."""
        rows = RowAxis(site.row_axis, site.is_folded)
        varying = self._changes_with_size(site.place, rows).varying
        units = set(range(1, len(site.shape) + 1)) - set(site.positions or ())
        values = self.values[site.place]
        has_floats = values.is_floating_point() and values.numel() > 0
        return has_floats and not site.pattern_axes and bool(units - varying)

    def _changes_with_size(self, place: Place, rows: RowAxis) -> SizeChanges:
        """Compare a place's shape with its shapes for shorter inputs."""
        shape = self.shapes[place]
        changes = SizeChanges(set(), {}, {}, {})
        for input_axis, (size, shapes) in self.shorter.items():
            if len(shapes.get(place, ())) != len(shape):
                continue
            before = rows.shape_of_row(shape)
            after = rows.shape_of_row(shapes[place])
            for axis, sizes in enumerate(zip(before, after, strict=True), 1):
                if sizes[0] == sizes[1]:
                    continue
                changes.varying.add(axis)
                if input_axis.mask is not None:
                    changes.masked_by[axis] = input_axis
                n_extra = sizes[1] - size
                is_in_step = sizes[0] - n_extra == self.pair.size(input_axis)
                if is_in_step and n_extra in (0, self.n_virtual):
                    changes.one_to_one[axis] = input_axis
                    if n_extra:
                        changes.n_virtual[axis] = n_extra
        return changes

    def _found_positions(
        self, place: Place, rows: RowAxis, changes: SizeChanges, trace: Trace
    ) -> tuple[int, ...] | None:
        """Return the position axes that the experiments and the modules show."""
        shape = self.shapes[place]
        row_shape = rows.shape_of_row(shape)
        if place in self.packed:
            return (1,)
        if len(row_shape) <= 1:
            return tuple(changes.masked_by)  # a number for each token
        in_step = changes.one_to_one.items()
        if tokens := [axis for axis, inputs in in_step if self._holds_tokens(inputs)]:
            # A text has no other positions. Heads and parallel streams are units.
            return tuple(sorted({*tokens, *changes.masked_by}))
        last_two = (len(row_shape) - 1, len(row_shape))
        if len({changes.one_to_one.get(axis, axis) for axis in last_two}) == 1:
            return last_two  # the queries and keys of an attention pattern
        call = trace.as_traced(place)
        unit = _declared_unit(shape, rows.axis, trace.declared.get(call, []))
        if unit is None and call in trace.expected and not place.path:
            unit = _declared_unit(shape, rows.axis, [trace.expected[call]])
        if unit is not None and (rows.is_folded or unit < rows.axis):
            unit += 1  # its number once the rows come first
        return _positions(row_shape, changes.varying, unit)

    def _holds_tokens(self, axis: InputAxis) -> bool:
        tokens = self.pair.tokens.get(axis.key)
        has_ids = tokens is not None and tokens.ids is not None
        return has_ids or ("inputs_embeds", 1) in axis.members

    def _fixed_masks(
        self,
        place: Place,
        rows: RowAxis,
        positions: Sequence[int] | None,
        changes: SizeChanges,
    ) -> tuple[dict[int, InputAxis], list[InputAxis]]:
        """Give the mask of an input of fixed size to the one position axis left.

        If several are left, the input axis is returned as one that cannot be mapped.
        """
        shape = rows.shape_of_row(self.shapes[place])
        masks = [
            axis
            for axis, dependent in self.dependent.items()
            if place in dependent and axis not in changes.masked_by.values()
        ]
        are_lone = all(axis.has_only_markers for axis in masks)
        taken = changes.masked_by if are_lone else changes.varying
        left = [a for a in positions or () if a not in taken and shape[a - 1] > 1]
        if not left:
            return {}, []
        if len(left) == len(masks) and len({axis.mask for axis in masks}) <= 1:
            return dict(zip(left, masks, strict=True)), []  # an image has two of each
        return {}, masks

    def follows(self, site: Site, axis: InputAxis, trace: Trace) -> bool:
        """Tell whether a layer's positions, or its steps, lie along an input's axis."""
        place = site.place
        if place.call < 0 and trace.n_calls[place.point] == self.pair.size(axis):
            return True
        _, shapes = self.shorter.get(axis, (0, {}))
        is_resized = shapes.get(place, self.shapes[place]) != self.shapes[place]
        return is_resized and bool(site.positions)

    def _row_axis(self, place: Place) -> int | None:
        """Return the one axis that grows by half from two inputs to three."""
        two = self.values[place]
        three = self.of_three.get(place)
        if three is None or three.ndim != two.ndim:
            return None
        grown = [
            axis for axis in range(two.ndim) if two.shape[axis] != three.shape[axis]
        ]
        if len(grown) != 1 or 3 * two.shape[grown[0]] != 2 * three.shape[grown[0]]:
            return None
        (axis,) = grown
        if two.shape[axis] == 2:
            return axis
        # The first and third inputs are equal, so their parts of a folded axis must be.
        first, _, third = three.chunk(3, axis)
        is_row_by_row = are_close(third, first, COUPLING_SLACK) and are_close(
            three.narrow(axis, 0, two.shape[axis]), two, COUPLING_SLACK
        )
        return axis if is_row_by_row else None


def _declared_unit(
    shape: Sequence[int], row_axis: int, declared: Sequence[Declared]
) -> int | None:
    """Return the axis of the model's tensor that its modules call units, or None."""
    alike = [declaration for declaration in declared if declaration.ndim == len(shape)]
    if alike:
        # The last module counts whose units are still where it put them.
        axes = [
            declaration.axis % len(shape)
            for declaration in alike
            if shape[declaration.axis] == declaration.width
        ]
        return axes[-1] if axes and axes[-1] != row_axis else None
    widths = {declaration.width for declaration in declared}
    matches = [a for a, size in enumerate(shape) if a != row_axis and size in widths]
    return matches[0] if len(matches) == 1 else None


def _positions(
    row_shape: Sequence[int], varying: Collection[int], unit: int | None
) -> tuple[int, ...] | None:
    """Return the position axes, given those that vary and the declared unit axis."""
    axes = range(1, len(row_shape) + 1)
    steady = [axis for axis in axes if axis not in varying]
    wide = [axis for axis in steady if row_shape[axis - 1] > 1]
    if varying and steady and len(wide) <= 1:
        return tuple(sorted(varying))
    if unit is not None and (unit in steady or not steady):
        return tuple(axis for axis in axes if axis != unit)
    if varying and steady:  # such as heads and their units
        return tuple(sorted(varying))
    if not varying and len(wide) <= 1 and len(row_shape) > 2:
        return tuple(axis for axis in axes if axis not in wide)
    return None
