"""The rows of each array that an audit keeps for all its parts but the probes."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._evaluation._sweep import Source
from .._inputs._arrays import check_matrix, is_dask
from .._inputs._layers import Layers, read_twins
from .._math._memory import check_memory
from .._math._types import Array, Rows


class Subsample:
    """The same `rows` of arrays that have `n_rows`, within the memory limit.

    Those of twins wait in a folder, so memory does not grow with their number.
    """

    def __init__(self, rows: Array, n_rows: int, folder: str) -> None:
        self.rows = rows
        self.n_rows = n_rows
        self.folder = folder
        self.twins: list[Layers] = []
        self._n_bytes = 0

    def take(self, data: ArrayLike, name: str) -> Array:
        """Validate an array, and return a copy of the chosen rows to keep in memory."""
        X = check_matrix(data, name, n_rows=self.n_rows, streams=True)
        self._n_bytes += len(self.rows) * X.shape[1] * X.dtype.itemsize
        check_memory(
            self._n_bytes,
            "The audit's subsample",
            "Pool the columns or lower max_samples",
        )
        return np.asarray(X.array[self.rows]) if is_dask(data) else X[self.rows]

    def watch_twins(self, random_layers: Any, names: Sequence[str]) -> Iterator[Layers]:
        """Yield each twin, and keep its rows as it passes."""
        for number, twin in enumerate(read_twins(random_layers, names), 1):
            in_use = self._n_bytes
            self.add_twin(
                (name, self.take(twin[name], Source("twin", name, number).label))
                for name in names
            )
            self._n_bytes = in_use
            yield twin

    def add_twin(self, layers: Iterable[tuple[str, Rows]]) -> None:
        """Store the rows of one more twin."""
        paths = {}
        for number, (name, layer) in enumerate(layers):
            paths[name] = Path(self.folder, f"{len(self.twins)}-{number}.npy")
            np.save(paths[name], np.asarray(layer))
        self.twins.append(Layers(np.load, paths))
