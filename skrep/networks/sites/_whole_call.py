"""Find layers in a call that is never taken apart, such as one of a graph network.

No experiment is possible, so a layer's axes come from ``layout``, or from a shape that
has only one reading. Its rows are those of its own row axis.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ..running._batch import Batch, InputAxis, input_axes
from ..running._call import CallRunner
from ..running._hooks import experimenting
from ..running._places import Place
from ..running._trace import Trace
from ._choose import find_places, is_state, layouts_by_layer, wants_states
from ._heads import Splitter
from ._names import Name, parse
from ._site import Site, named_positions, roles_for
from ._writer import Writer


class WholeCallWriter(Writer):
    """A layer whose axes are read off its tensor, anew in each pass."""

    def __init__(
        self,
        runner: CallRunner,
        name: Name,
        place: Place,
        layout: str | None,
        trace: Trace | None,
    ) -> None:
        is_a_state = is_state(name.text, runner)
        is_in_place = is_a_state and place.side == "input"
        super().__init__(runner.modules, name.text, place, is_in_place=is_in_place)
        self.layout = layout
        self.is_a_state = is_a_state
        self.has_text = runner.call.ids is not None
        self.trace = trace
        self.head = name.head
        self._splitter = Splitter("heads")

    def locate(self, tensor: Any, batch: Batch) -> tuple[Site, Batch]:
        """Return the site of a tensor, and the batch that has its rows."""
        shape = tuple(tensor.shape)
        tokens = [
            axis for axis in input_axes(batch) if axis.mask or axis.key in batch.tokens
        ]
        roles = self._roles(shape, batch, tokens)
        row_axis = roles.index("batch")
        row_shape = [*shape[:row_axis], *shape[row_axis + 1 :]]
        folded = [
            batch.size(axis)
            for axis in tokens
            if "position" not in roles
            and shape[row_axis] == batch.n_rows * batch.size(axis)
            and (self.has_text or batch.size(axis) > 1)
        ]
        if folded:
            row_shape.insert(row_axis, folded[0])
        elif not tokens or shape[row_axis] != batch.n_rows:
            batch = Batch({"": tensor.new_empty(shape[row_axis], 0)})
            tokens = []
        positions = named_positions(roles, is_folded=bool(folded))
        sizes = {axis: row_shape[axis - 1] for axis in positions}
        masked_by, one_to_one = _match_axes(sizes, tokens, batch)
        site = Site(
            self.name,
            self.place,
            row_axis,
            bool(folded),
            tuple(row_shape),
            positions,
            masked_by,
            one_to_one,
            n_virtual={},
        )
        if self.head is not None and self.trace is not None:
            site = self._splitter.one_head(site, self.trace, self.head)
        return site, batch

    def _roles(
        self, shape: Sequence[int], batch: Batch, tokens: Sequence[InputAxis]
    ) -> tuple[str, ...]:
        if self.layout is not None:
            return roles_for(self.layout, self.name, len(shape))
        if len(shape) in (1, 2):
            return ("batch", "unit")[: len(shape)]
        # The head of a generating model has only the last position.
        is_of_text = self.has_text and any(
            shape[:2] in [(batch.n_rows, batch.size(axis)), (batch.n_rows, 1)]
            for axis in tokens
        )
        if len(shape) == 3 and (self.is_a_state or is_of_text):
            return ("batch", "position", "unit")
        raise ValueError(
            f"The call is run as it is, so no experiment tells the axes of layer "
            f"{self.name!r}, which has the shape {tuple(shape)}. Name them with "
            "layout=, as in 'batch,position,unit'."
        )


def _match_axes(
    sizes: Mapping[int, int], tokens: Sequence[InputAxis], batch: Batch
) -> tuple[dict[int, InputAxis], dict[int, InputAxis]]:
    """Return the `masked_by` and `one_to_one` of a site with these position axes."""
    padded = [axis for axis in tokens if axis.mask and not batch.is_real(axis).all()]
    one_to_one = {}
    for position, size in sizes.items():
        alike = [axis for axis in tokens if batch.size(axis) == size]
        if len(alike) == 1 or (alike and not set(alike) & set(padded)):
            one_to_one[position] = alike[0]
    masked_by = {position: axis for position, axis in one_to_one.items() if axis.mask}
    if padded and not one_to_one:  # which of its positions are padding is unknown
        masked_by = {position: padded[0] for position in sizes if sizes[position] > 1}
    return masked_by, one_to_one


@experimenting()
def whole_call_writers(
    runner: CallRunner, layers: Sequence[str] | None, layout: Any
) -> list[Writer]:
    """Return the layers of a call. A module's plain name needs no pass."""
    with_states = wants_states(layers, runner)
    names = [parse(layer, runner.modules) for layer in layers or ()]
    are_plain = all(name.head is None and not name.path for name in names)
    trace = None
    if layers is None or with_states or not are_plain:
        trace = Trace(runner, runner.call.batch, with_states=with_states)
        places = find_places(trace, layers)
        places |= _embeddings_as_read(places, trace)
        if layers is None:
            places = {n: p for n, p in places.items() if trace.is_like_first(p)}
    else:
        places = {name: name.place for name in names}
    layouts = layouts_by_layer(layout, places, runner.modules)
    for name, place in places.items():
        if place.state is not None:
            raise ValueError(
                f"No module takes or returns {name.key!r}, and the call is run as it "
                "is. Name a module in its place."
            )
    return [
        WholeCallWriter(runner, name, place, layouts[name], trace)
        for name, place in places.items()
    ]


def _embeddings_as_read(
    places: Mapping[Name, Place], trace: Trace
) -> dict[Name, Place]:
    """Move the first state to the first block, since later calls may add images."""
    first = Name("hidden_0")
    if first not in places or "hidden_1" not in trace.states:
        return {}
    block = trace.states["hidden_1"]._replace(side="input")
    return {first: block} if trace.origins.get(block) == places[first] else {}
