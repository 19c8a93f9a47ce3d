"""Choose positions of a layer, counting real tokens and not padding."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from ..._core._types import Array
from ..._inputs._labels import as_array

# None for all positions. Else one index for all rows, of shape (), or one for each.
Index: TypeAlias = Array | None

NAMED_POSITIONS = {"all": None, "first": np.array(0), "last": np.array(-1)}


def check_positions(positions: Any) -> dict[str, Index]:
    """Return a ``positions`` argument as indices under their names."""
    if isinstance(positions, Mapping) and positions:
        indices = {str(name): _check_index(own) for name, own in positions.items()}
        if len(indices) < len(positions):
            raise ValueError("positions has two keys that read the same as text.")
        return indices
    index = _check_index(positions)
    if isinstance(positions, str):
        return {positions: index}
    return {"by row" if np.ndim(positions) else str(index): index}


def _check_index(positions: Any) -> Index:
    if isinstance(positions, str) and positions in NAMED_POSITIONS:
        return NAMED_POSITIONS[positions]
    index = as_array(positions)
    if index.dtype.kind not in "iu" or index.ndim > 1:
        raise ValueError(
            "positions must be 'all', 'first', 'last', an integer, an integer for each "
            f"row, or a mapping from names to those; got {positions!r}."
        )
    return index.astype(np.int64)


def check_one_for_each_row(index: Index, n_rows: int) -> None:
    """Refuse a list of indices that is not as long as the rows are many."""
    if index is not None and index.ndim and len(index) != n_rows:
        raise ValueError(
            f"positions has {len(index)} indices for {n_rows} rows. A list holds one "
            "index for each row that the model runs, beams included. For several "
            "positions of every row, pass a mapping such as {'a': 1, 'b': 2}."
        )


def index_of_rows(index: Index, rows: Array) -> Index:
    """Return the index for some of the rows."""
    return index if index is None or not index.ndim else index[rows]


def is_chosen(is_real: Any, index: Index, n_cached: Any = None) -> Any:
    """Return which entries of a mask of shape (n_rows, n_positions) `index` means.

    With a cache, `n_cached` counts each row's real positions in it. An index may then
    lie in a pass that is still to come.
    """
    import torch

    if index is None:
        return is_real
    check_one_for_each_row(index, len(is_real))
    device = is_real.device
    numbers = is_real.cumsum(1) - 1
    if n_cached is not None:
        numbers += torch.as_tensor(n_cached, device=device).reshape(-1, 1)
    lengths = numbers[:, -1:] + 1
    given = torch.tensor(index, device=device).reshape(-1, 1).expand_as(lengths)
    wanted = torch.where(given < 0, given + lengths, given)
    is_outside = wanted < 0
    if n_cached is None:
        is_outside |= wanted >= lengths
    if is_outside.any():
        raise ValueError(
            f"positions asks for the index {given[is_outside][0]}, but that row has "
            f"only {lengths[is_outside][0]} real positions."
        )
    return is_real & (numbers == wanted)
