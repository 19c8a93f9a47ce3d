"""Reduce a site's values to one row for each input, leaving padding out."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..._core._types import Array
from ..._inputs._arrays import unwrap
from ..._inputs._options import takes_second_argument
from ..running._batch import Batch
from ._positions import ALL, OneOfEach, Position, Selection
from ._reader import Reader, SiteValues
from ._site import Site

# These keep every selected position, so that an input has several rows.
BY_TOKEN = ("tokens", "sequences")
POOLINGS = (None, "mean", "max", "first", "last", "flatten", *BY_TOKEN)


def pool(reading: SiteValues, batch: Batch, how: Any) -> Any:
    """Return a pooled copy, which later in-place operations cannot reach.

    Those `BY_TOKEN` give a list, with the real positions of each input.
    """
    if how in ("mean", "max", "first", "last", *BY_TOKEN):
        values, is_real = by_position(reading)
        if how in BY_TOKEN:
            if is_real is None:
                return list(values.clone())
            return [row[of_row] for row, of_row in zip(values, is_real, strict=True)]
        return _over_positions(values, is_real, how)
    values, is_real = _padded_as_given(reading, batch)
    if not callable(how):
        return values if how is None else values.flatten(1)
    if is_real is None and values.ndim == 2 and reading.moved:
        # A layer without positions has no mask, so the function gets the input's.
        is_real = batch.is_real(next(iter(reading.moved)))[reading.rows.tolist()]
    pooled = how(values, is_real) if takes_second_argument(how, "mask") else how(values)
    if len(pooled) != len(values):
        raise ValueError(f"pooling gave {len(pooled)} rows for {len(values)} inputs.")
    return pooled


def widened(tensor: Any) -> Any:
    import torch

    tensor = tensor if tensor.dtype == torch.float64 else tensor.float()
    return tensor[:, None] if tensor.ndim == 1 else tensor


def by_position(reading: SiteValues) -> tuple[Any, Any]:
    """Return values as (row, position, unit), and which positions are real, or None."""
    tensor = widened(reading.tensor)
    positions = reading.site.position_axes()
    front = tuple(range(1, len(positions) + 1))
    n_positions = int(np.prod([tensor.shape[axis] for axis in positions]))
    values = tensor.movedim(positions, front).reshape(len(tensor), n_positions, -1)
    return values, real_positions(reading.site, tensor, reading.mask)


def real_positions(site: Site, tensor: Any, mask: Any) -> Any:
    """Turn a mask that broadcasts against a tensor into (row, position); keep None."""
    if mask is None:
        return None
    positions = site.position_axes()
    sizes = [tensor.shape[axis] for axis in positions]
    mask = mask.movedim(positions, tuple(range(1, len(positions) + 1)))
    if mask.shape[len(positions) + 1 :].numel() > 1:
        raise ValueError(
            f"Layer {site.name!r} has padding along an axis that is taken for units. "
            "Call that axis a position in layout=."
        )
    mask = mask.reshape(mask.shape[: len(positions) + 1])
    return mask.expand(len(tensor), *sizes).reshape(len(tensor), -1)


def real_places(site: Site, tensor: Any, mask: Any) -> Array:
    """Return which of a tensor's positions are real, as an array (row, position)."""
    if mask is not None:
        return real_positions(site, tensor, mask).numpy(force=True)
    sizes = [tensor.shape[axis] for axis in site.position_axes()]
    return np.ones((len(tensor), int(np.prod(sizes))), dtype=bool)


def selected(reading: SiteValues, positions: Iterable[Position]) -> SiteValues:
    """Return the values with a mask of the places that any of the positions selects."""
    import torch

    site, tensor, batch = reading.site, reading.tensor, reading.batch
    positions = list(positions)
    if ALL in positions or not site.position_axes():
        return reading
    if site.pattern_axes:
        return _selected_queries(reading, positions)
    is_real = real_places(site, tensor, reading.mask)
    if tokens := site.tokens_in(batch, is_real):
        by_place = [position.select(tokens, batch.rows) for position in positions]
        chosen = tokens.placed(np.any(by_place, axis=0), is_real)
    else:
        each = [p.select_without_tokens(is_real, site, batch) for p in positions]
        chosen = np.any(each, axis=0)
    axes = (0, *site.position_axes())
    shape = [size if axis in axes else 1 for axis, size in enumerate(tensor.shape)]
    mask = torch.from_numpy(chosen.reshape(shape))
    return reading._replace(mask=mask.to(tensor.device))


def _selected_queries(reading: SiteValues, positions: Iterable[Position]) -> SiteValues:
    """Select among an attention pattern's queries, each of which keeps its keys."""
    site, mask = reading.site, reading.mask
    queries, _ = site.pattern_axes
    of_queries = reading._replace(
        site=replace(site, positions=(queries,)),
        mask=None if mask is None else mask.any(-1, keepdim=True),
    )
    chosen = selected(of_queries, positions).mask
    return reading._replace(mask=chosen if mask is None else chosen & mask)


def at_position(reading: SiteValues, position: Position) -> Array:
    """Return each row's mean over the tokens that a position selects."""
    values, is_chosen = by_position(selected(reading, [position]))
    is_one = position.is_single and not reading.site.pattern_axes
    return unwrap(_over_positions(values, is_chosen, "first" if is_one else "mean"))


def positions_by_site(
    reader: Reader, first: Batch, selection: Selection
) -> dict[str, Mapping[Any, Position]]:
    """Return each site's positions by name. For "each", they are the first row's."""
    if not selection.is_each:
        return {site.name: selection.positions for site in reader.sites}
    ((_, lengths),) = reader.read(
        first.take([0]),
        lambda reading: int(
            real_places(reading.site, reading.tensor, reading.mask).sum()
        ),
    )
    return {
        name: {i: OneOfEach(i, length) for i in range(length)}
        for name, length in lengths.items()
    }


def _over_positions(values: Any, is_real: Any, how: str) -> Any:
    import torch

    if is_real is None:
        if how in ("mean", "max"):
            return values.mean(1) if how == "mean" else values.amax(1)
        return values[:, 0 if how == "first" else -1].clone()
    if not is_real.any(dim=1).all():
        raise ValueError("A row of inputs is all padding, so it cannot be pooled.")
    if how == "mean":
        totals = values.masked_fill(~is_real[..., None], 0).sum(1)
        return totals / is_real.sum(1, keepdim=True)
    if how == "max":
        return values.masked_fill(~is_real[..., None], -torch.inf).amax(1)
    # argmax gives the first of equal values.
    wanted = is_real if how == "first" else is_real.cumsum(1)
    return values[torch.arange(len(values)), wanted.int().argmax(1)]


def _padded_as_given(reading: SiteValues, batch: Batch) -> tuple[Any, Any]:
    """Return a copy with zeros where the user's padding was, and its mask.

    The mask has the shape (row, position). It is None unless one axis has padding.
    """
    site = reading.site
    tensor = widened(reading.tensor)
    mask = _all_real(site, tensor) if reading.mask is None else reading.mask
    values = tensor.masked_fill(~mask, 0)
    for axis, input_axis in site.masked_by.items():
        if input_axis in reading.moved:
            size, starts = _given_extent(reading, batch, axis)
            shape = list(mask.shape)
            shape[axis] = values.shape[axis]
            mask = _placed(mask.expand(shape), axis, size, starts)
            values = _placed(values, axis, size, starts)
    masked_axes = [
        axis
        for axis in range(1, mask.ndim)
        if axis in site.masked_by or mask.shape[axis] > 1
    ]
    if len(masked_axes) != 1:
        return values, None
    return values, mask.flatten(1)


def _all_real(site: Site, tensor: Any) -> Any:
    """Return the mask of a tensor that has no padding."""
    import torch

    shape = [1] * tensor.ndim
    for axis in (0, *site.masked_by):
        shape[axis] = tensor.shape[axis]
    return torch.ones(shape, dtype=torch.bool, device=tensor.device)


def _given_extent(
    reading: SiteValues, batch: Batch, axis: int
) -> tuple[int, list[int]]:
    """Return an axis's size with the user's padding, and where each row starts."""
    site = reading.site
    if axis not in site.one_to_one:  # such as the frames of a sound
        return site.shape[axis - 1], [0] * len(reading.tensor)
    input_axis = site.masked_by[axis]
    starts, _ = batch.extents(input_axis)
    return batch.size(input_axis), starts[reading.rows].tolist()


def _placed(tensor: Any, axis: int, size: int, starts: list[int]) -> Any:
    """Lengthen an axis with zeros, and move each row to its start."""
    import torch

    if size > tensor.shape[axis]:
        shape = list(tensor.shape)
        shape[axis] = size - tensor.shape[axis]
        tensor = torch.cat([tensor, tensor.new_zeros(shape)], axis)
    if not any(starts):
        return tensor
    rows = zip(tensor, starts, strict=True)
    return torch.stack([row.roll(start, axis - 1) for row, start in rows])
