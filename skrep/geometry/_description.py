"""The figures that describe one layer's shape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.stats import entropy

from .._core._memory import float64_bytes
from .._core._moments import centred_copy
from .._core._rows import unit_rows
from .._core._subspaces import singular_values
from .._core._types import Array
from .._core.search._dimension import two_neighbor_dimension
from .._core.search._index import NeighborIndex
from .._core.search._neighbor_scores import Neighborhoods, neighbor_errors
from .._study._carriers import carrier_cautions
from .._study._sweep import Source
from ..exceptions import Caution
from ._coding import class_rows, rate_of_unit_rows
from ._collapse import measure_collapse

LABEL_FREE = ("effective_rank", "intrinsic_dimension", "coding_rate")
LABELLED = ("knn_accuracy", "rate_reduction", "collapse")
OF_A_QUANTITY = ("knn_error",)


def description_memory(n_rows: int, width: int) -> float:
    """Estimate the bytes that a `Describer` takes."""
    n_copies = 5  # centred rows, unit rows, one class's rows, and the search's index
    return float64_bytes(n_rows * width, n_copies)


CONSTANT_LAYER = Caution("constant_layer", "No column varies, so the figures are NaN.")


class Description(NamedTuple):
    """One layer's figures, by name."""

    figures: dict[str, float]
    cautions: list[Caution]


@dataclass(frozen=True)
class Describer:
    """Finds the same figures of any layer."""

    names: Sequence[str]
    # Empty, or the class codes or the quantity, and then shuffles of it.
    labelings: Sequence[Array]
    groups: Array
    n_neighbors: int
    eps: float

    def __call__(self, layer: Array, source: Source) -> Description:
        """Return a layer's figures; all are NaN if it has no variance."""
        shuffled = [f"shuffled_{name}" for name in self.names if name not in LABEL_FREE]
        figures = dict.fromkeys([*self.names, *shuffled], np.nan)
        centred = centred_copy(layer)
        if not centred.size:
            return Description(figures, [CONSTANT_LAYER])
        centred /= np.abs(centred).max()
        unit = _directions(centred)
        if figures.keys() & {"intrinsic_dimension", "knn_accuracy", "knn_error"}:
            index = NeighborIndex(layer)

        if "effective_rank" in figures:
            figures["effective_rank"] = float(np.exp(entropy(singular_values(centred))))
        if "intrinsic_dimension" in figures:
            figures["intrinsic_dimension"] = two_neighbor_dimension(index, self.groups)
        if "coding_rate" in figures:
            figures["coding_rate"] = rate_of_unit_rows(unit, self.eps)
        if "knn_accuracy" in figures:
            near = Neighborhoods.of(index, self.n_neighbors, self.groups)
            vote = partial(
                near.accuracy_of_votes, groups=self.groups, k=self.n_neighbors
            )
            figures |= self._beside_shuffles("knn_accuracy", vote)
        if "knn_error" in figures:
            found = index.search(layer, self.n_neighbors, self.groups)
            values, tasks = self.labelings, ["regression"] * len(self.labelings)
            errors = neighbor_errors(index, found, values, values, tasks, self.groups)
            figures["knn_error"] = float(errors[:, 0].mean())
            figures["shuffled_knn_error"] = float(errors[:, 1:].mean())
        if "rate_reduction" in figures:
            whole = rate_of_unit_rows(unit, self.eps)
            figures |= self._beside_shuffles(
                "rate_reduction", lambda codes: whole - self._class_rate(unit, codes)
            )
        if "collapse" in figures:
            figures |= self._beside_shuffles(
                "collapse", lambda codes: measure_collapse(centred, codes).within_class
            )
        return Description(
            figures, carrier_cautions([layer], ["these activations"], is_cka=False)
        )

    def _class_rate(self, unit: Array, codes: Array) -> float:
        bits = (
            len(members) * rate_of_unit_rows(unit[members], self.eps)
            for members in class_rows(codes)
        )
        return sum(bits) / len(codes)

    def _beside_shuffles(
        self, name: str, figure: Callable[[Array], float]
    ) -> dict[str, float]:
        real, *shuffled = map(figure, self.labelings)
        return {name: real, f"shuffled_{name}": float(np.mean(shuffled))}


def _directions(centred: Array) -> Array:
    """Return rows of length 1. One that only rounding parts from the mean stays 0."""
    peaks = np.abs(centred).max(axis=1, keepdims=True)
    return unit_rows(centred * (peaks > 1e-12 * peaks.max()))
