"""Give each twin's layer the scale of the network's own, for a probe that minds it.

Training often changes a layer's scale. A probe with a fixed penalty would read a small
twin worse for that reason alone, and training would get the credit.
"""

from functools import partial
from typing import Any

import numpy as np

from ..._core._device import as_type
from ..._core._rows import derive, spread_columns, take_rows, work_dtype
from ..._core._sparse import SparseRows
from ..._core._types import Array, Matrix, Rows
from ..._study._sweep import Source
from .._linear_probe import is_built_in
from ..sequences._sequence_probe import takes_sequences

N_ROWS = 512
N_COLUMNS = 256
# A twin whose scale is within this factor of the layer's is left as it is.
SAME_SCALE = 1.2


class TwinScales:
    """Notes the scale of each layer as it passes, and gives it to its twins."""

    def __init__(self, probe: Any) -> None:
        standardises = is_built_in(probe) and getattr(probe, "standardize", True)
        self.is_needed = not (probe is None or standardises or takes_sequences(probe))
        self._scales: dict[str, float] = {}

    def matched(self, layer: Rows, source: Source) -> Rows:
        """Return a layer as it is, and a twin's at the scale of that layer."""
        if not self.is_needed:
            return layer
        scale = _usual_deviation(layer)
        wanted = self._scales.setdefault(source.name, scale)
        if not (scale and wanted) or 1 / SAME_SCALE < wanted / scale < SAME_SCALE:
            return layer
        if isinstance(layer, SparseRows):
            return SparseRows(layer.matrix * (wanted / scale))
        rescale = partial(_rescaled, wanted / scale)
        return derive(rescale, [layer], layer.shape[1], work_dtype(layer))


def _rescaled(factor: float, block: Matrix) -> Matrix:
    return factor * as_type(block, float)


def _usual_deviation(layer: Rows) -> float:
    """Return the median deviation of the units, which a few huge ones do not move."""
    rows = np.linspace(0, layer.shape[0] - 1, N_ROWS).astype(int)
    sample: Array = take_rows(layer, rows, spread_columns(layer.shape[1], N_COLUMNS))
    deviations = (sample.astype(float) - sample[0]).std(axis=0)
    return float(np.median(deviations[deviations > 0])) if deviations.any() else 0.0
