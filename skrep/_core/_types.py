"""Type names shared across the package."""

from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

# A NumPy array, or a tensor on any device. Its functions come from `namespace`.
Matrix: TypeAlias = Any

# The training rows and the held-out rows of one fold.
Split: TypeAlias = tuple[Array, Array]

Seed: TypeAlias = int | np.random.Generator | np.random.RandomState | None


class Rows(Protocol):
    """A matrix of numbers, wherever it lies and however large it is.

    A NumPy array is one. So are `TensorRows`, `SparseRows`, `DaskRows`, and rows that
    are `Derived` from others as they are read. `as_rows` settles the kind of a user's
    data. After that, code needs only the functions of `_rows.py`: it goes through
    `blocks_of` them and will `read` each, or it takes a few by `take_rows`.
    """

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of rows and of columns."""

    @property
    def dtype(self) -> np.dtype:
        """The type of the values."""

    def __getitem__(self, rows: Any, /) -> Any:
        """Return the rows of a slice or of an array of their numbers, of this kind."""

    def __array__(self) -> Array:
        """Return all the values in the host."""
