"""A place in a model, with its axes and its own mask."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ..._core._types import Array
from ..running._batch import Batch, InputAxis
from ..running._places import Place
from ..running._tokens import Tokens

AXIS_ROLES = ("batch", "position", "unit")


class PaddingUnknown(Exception):
    """No mask of the inputs says which of a site's positions are padding."""


@dataclass(frozen=True, eq=False)
class Site:
    """One layer. Its axes are numbered as in a tensor that has its rows first."""

    name: str
    place: Place
    row_axis: int  # in the tensor as the model has it
    # Whether that axis holds all the positions of one row, and then those of the next.
    is_folded: bool
    shape: tuple[int, ...]  # of one row, for an input of the size that was surveyed
    # None if neither an experiment nor a module's own word has settled them.
    positions: tuple[int, ...] | None
    # For each axis that a masked axis of the inputs controls, that input axis.
    masked_by: dict[int, InputAxis]
    # For each axis with one position for each position of an input axis, that one.
    one_to_one: dict[int, InputAxis]
    # For each axis that starts with PEFT's virtual tokens, their number.
    n_virtual: dict[int, int]
    # The axes whose padding reaches the layer, at places that no experiment tells.
    unmapped: tuple[InputAxis, ...] = ()
    # Of one head, the units that it has among those of the last axis.
    head_units: slice | None = None

    @property
    def pattern_axes(self) -> tuple[int, ...]:
        """Of an attention pattern, the axes of its queries and keys; else none."""
        axes = tuple(axis for axis in self.positions or () if axis in self.one_to_one)
        is_last = axes == (len(self.shape) - 1, len(self.shape))
        if not is_last:
            return ()
        queries, keys = (self.one_to_one[axis] for axis in axes)
        is_of_an_image = queries != keys and queries.inputs & keys.inputs
        return () if is_of_an_image else axes

    def rows_first(self, tensor: Any, n_rows: int) -> Any:
        """Return a view with one entry for each input, and without virtual tokens."""
        size = tensor.shape[self.row_axis]
        if size % n_rows if self.is_folded else size != n_rows:
            raise ValueError(
                f"Layer {self.name!r} has the shape {tuple(tensor.shape)}, which does "
                f"not give one row for each of {n_rows} inputs."
            )
        if self.is_folded:
            tensor = tensor.unflatten(self.row_axis, (n_rows, -1))
        tensor = tensor.movedim(self.row_axis, 0)
        for axis, count in self.n_virtual.items():
            tensor = tensor.narrow(axis, count, tensor.shape[axis] - count)
        return tensor if self.head_units is None else tensor[..., self.head_units]

    def tokens_in(self, batch: Batch, is_real: Array) -> Tokens | None:
        """Return the tokens that the layer has one real position for, if any."""
        keys = [axis.key for axis in (self.one_to_one | self.masked_by).values()]
        if not keys and all(tensor.ndim <= 2 for tensor in batch.tensors.values()):
            keys = list(batch.tokens)  # the model takes only one length
        found = (batch.tokens[key] for key in keys if key in batch.tokens)
        return next((tokens for tokens in found if tokens.fills(is_real)), None)

    def mask(self, tensor: Any, batch: Batch, fixed: Collection[InputAxis]) -> Any:
        """Return where a tensor is real, to broadcast against it; None if all of it is.

        The model takes the axes in `fixed` at one size only, so their padding stays.
        """
        for input_axis in self.unmapped:
            if not batch.is_real(input_axis).all():
                raise PaddingUnknown(
                    f"No experiment tells where layer {self.name!r}, whose rows have "
                    f"the shape {self.shape}, holds the padding that "
                    f"{input_axis.mask!r} marks. Pass inputs without padding, or a "
                    "layout in which only that axis is 'position'."
                )
        mask = None
        for axis, input_axis in self.masked_by.items():
            is_real = batch.is_real(input_axis)
            size, input_size = tensor.shape[axis], is_real.shape[1]
            if is_real.all():
                continue
            if input_axis in fixed and input_size % size == 0:
                is_real = is_real.unflatten(1, (size, -1)).any(2)
            elif axis not in self.one_to_one or size != input_size:
                raise PaddingUnknown(
                    f"Layer {self.name!r} has {size} positions, which a mask of "
                    f"{input_size} does not describe. Pass inputs without padding."
                )
            along_axis = along(is_real.to(tensor.device), axis, tensor.ndim)
            mask = along_axis if mask is None else mask & along_axis
        return mask

    def position_axes(self) -> tuple[int, ...]:
        """Return the axes that hold positions, or ask for them."""
        if self.positions is None:
            positions = ",".join(["position"] * (len(self.shape) - 1))
            raise ValueError(
                f"No experiment tells which axes of layer {self.name!r}, whose rows "
                f"have the shape {self.shape}, are positions. Say so with layout=: "
                f"'batch,unit,{positions}' if its channels come first, or "
                f"'batch,{positions},unit' if they come last."
            )
        return self.positions

    def describe_axes(self) -> str:
        """Return the roles of the axes with rows first, with "?" for one not known."""
        roles = ["batch"]
        for axis in range(1, len(self.shape) + 1):
            if self.positions is None:
                roles.append("?")
            else:
                roles.append("position" if axis in self.positions else "unit")
        return ",".join(roles)


def along(values: Any, axis: int, ndim: int) -> Any:
    """Reshape (n_rows, size) so that its second axis lies at `axis` of `ndim`."""
    shape = [len(values), *[1] * (ndim - 1)]
    shape[axis] = -1
    return values.reshape(shape)


def roles_for(layout: Any, name: str, n_axes: int) -> tuple[str, ...]:
    """Return the role of each axis of a layer, from text such as "batch,unit"."""
    roles = tuple(role.strip() for role in str(layout).split(","))
    if roles.count("batch") != 1 or not set(roles) <= set(AXIS_ROLES):
        raise ValueError(
            "layout must name each axis as 'batch', 'position' or 'unit', with one "
            f"'batch', as in 'batch,position,unit'; got {layout!r}."
        )
    if len(roles) != n_axes:
        raise ValueError(
            f"layout={layout!r} names {len(roles)} axes, but layer {name!r} has "
            f"{n_axes}. For layers that differ, pass a mapping from layer to layout."
        )
    return roles


def named_positions(roles: Sequence[str], *, is_folded: bool) -> tuple[int, ...]:
    """Return the position axes of a layout, numbered with the rows first."""
    in_a_row = [role for role in roles if is_folded or role != "batch"]
    return tuple(axis for axis, role in enumerate(in_a_row, 1) if role != "unit")
