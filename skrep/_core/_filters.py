"""Filter the rows of a series in time, without a copy of a large one."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import convolution_matrix

from ._device import to_host
from ._linalg import matmul
from ._moments import centre
from ._rows import find_remote, is_worth_keeping, row_blocks, work_dtype
from ._sparse import SparseRows, check_dense_form
from ._types import Array, Rows

# The filter is applied as a banded matrix, to this many rows at a time.
TILE = 128


def filter_rows(X: Rows, rows: Array, weights: Array, origin: Array) -> Rows:
    """Return the convolution of ``X[rows] - origin`` with some weights, along time.

    The first ``len(weights) - 1`` of `rows` have too short a past, and are left out.
    """
    reach = len(weights) - 1
    dtype = np.dtype(work_dtype(X))
    band = convolution_matrix(weights, TILE + reach, "valid").astype(dtype)
    convolve = partial(_convolve, band, origin)
    if (remote := find_remote(X)) is not None:
        return remote.sliding(convolve, rows, reach, dtype)
    filtered = Filtered(convolve, X, rows, reach, np.arange(len(rows) - reach), dtype)
    if not is_worth_keeping(*filtered.shape):
        return filtered
    if isinstance(X, SparseRows):
        check_dense_form(*filtered.shape, dtype)
    return np.asarray(filtered)


def _convolve(band: Array, origin: Array, block: Rows) -> Array:
    reach = band.shape[1] - len(band)
    centred = to_host(centre(block, origin, band.dtype))
    found = np.empty((len(centred) - reach, centred.shape[1]), band.dtype)
    for start in range(0, len(found), TILE):
        window = centred[start : start + TILE + reach]
        tile = band[: len(window) - reach, : len(window)]
        found[start : start + TILE] = matmul(tile, window)
    return found


@dataclass(frozen=True, eq=False)
class Filtered:
    """Rows that are filtered when they are read."""

    convolve: Any
    source: Rows
    rows: Array  # of the source, in the order of time
    reach: int
    starts: Array  # for each filtered row, where in `rows` its window starts
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the result."""
        return len(self.starts), self.source.shape[1]

    def __getitem__(self, rows: Any) -> "Filtered":
        return replace(self, starts=self.starts[rows])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        found = np.empty(self.shape, dtype or self.dtype)
        jumps = np.flatnonzero(np.diff(self.starts) != 1) + 1
        for stretch in np.split(np.arange(len(found)), jumps):
            for places in row_blocks(*self.shape, stretch):
                first, last = self.starts[places[[0, -1]]]
                window = self.rows[first : last + 1 + self.reach]
                found[places] = self.convolve(self.source[window])
        return found
