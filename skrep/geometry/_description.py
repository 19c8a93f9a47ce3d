"""The figures that describe one layer's shape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.stats import entropy

from .._core._linalg import reciprocal
from .._core._memory import float64_bytes
from .._core._moments import centred_copy
from .._core._subspaces import singular_values
from .._core._types import Array
from .._core.search._index import NeighborIndex
from .._core.search._neighbor_scores import Neighborhoods
from .._study._sweep import Source
from ..exceptions import Caution
from ._coding import class_rows, rate_of_unit_rows
from ._collapse import measure_collapse

LABEL_FREE = ("effective_rank", "intrinsic_dimension", "coding_rate")
LABELLED = ("knn_accuracy", "rate_reduction", "collapse")


# Rows are copies if their distance is under this share of the typical distance from the
# mean. One input gives such rows when it runs in two batches.
COPY_DISTANCE = 1e-5

# Of the largest tenth of the ratios, it only counts that they are that large.
TRUSTED_SHARE = 0.9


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
    # Empty, or the class codes and then shuffles of them.
    labelings: Sequence[Array]
    groups: Array
    n_neighbors: int
    eps: float

    def __call__(self, layer: Array, source: Source) -> Description:
        """Return a layer's figures; all are NaN if it has no variance."""
        shuffled = [f"shuffled_{name}" for name in self.names if name in LABELLED]
        figures = dict.fromkeys([*self.names, *shuffled], np.nan)
        centred = centred_copy(layer)
        if not centred.size:
            return Description(figures, [CONSTANT_LAYER])
        centred /= np.abs(centred).max()
        unit = _unit_length(centred)
        if "intrinsic_dimension" in figures or "knn_accuracy" in figures:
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
        if "rate_reduction" in figures:
            whole = rate_of_unit_rows(unit, self.eps)
            figures |= self._beside_shuffles(
                "rate_reduction", lambda codes: whole - self._class_rate(unit, codes)
            )
        if "collapse" in figures:
            figures |= self._beside_shuffles(
                "collapse", lambda codes: measure_collapse(centred, codes).within_class
            )
        return Description(figures, [])

    def _class_rate(self, unit: Array, codes: Array) -> float:
        bits = (
            len(own) * rate_of_unit_rows(unit[own], self.eps)
            for own in class_rows(codes)
        )
        return sum(bits) / len(codes)

    def _beside_shuffles(
        self, name: str, figure: Callable[[Array], float]
    ) -> dict[str, float]:
        own, *shuffled = map(figure, self.labelings)
        return {name: own, f"shuffled_{name}": float(np.mean(shuffled))}


def _unit_length(centred: Array) -> Array:
    """Scale rows to length 1. A row at the mean has no direction, and stays 0."""
    unit = centred / np.abs(centred).max()
    lengths = np.linalg.norm(unit, axis=1, keepdims=True)
    unit *= reciprocal(np.where(lengths > 1e-12, lengths, 0))
    return unit


def two_neighbor_dimension(index: NeighborIndex, groups: Array) -> float:
    """Estimate the intrinsic dimension from each row's two nearest in other groups.

    In d dimensions, the logarithm of the ratio of the two distances is exponential with
    a mean of 1/d. Copies of a row count once. NaN if there are too few rows, or the
    distances tie.
    """
    points = index.points
    groups = groups[index.rows[index.starts]]
    tolerance = COPY_DISTANCE * index.unit
    distances = _two_nearest(points, groups)
    has_copy: Array = distances[:, 0] < tolerance
    if has_copy.any():
        is_kept: Array = ~has_copy
        is_kept[_one_of_each(points, np.flatnonzero(has_copy), tolerance)] = True
        distances = _two_nearest(points[is_kept], groups[is_kept])

    logs = np.sort(np.log(distances[:, 1] / distances[:, 0]))
    n_trusted = int(TRUSTED_SHARE * len(logs))
    total = np.minimum(logs, logs[n_trusted - 1]).sum() if n_trusted > 1 else 0
    return float((n_trusted - 1) / total) if total > 0 else np.nan


def _two_nearest(points: Array, groups: Array) -> Array:
    """Return the distances to two others, as (n, 2); empty if a row lacks them."""
    if len(groups) - np.bincount(groups).max() < 2:
        return np.empty((0, 2))
    index = NeighborIndex(points)
    squared = []
    for found in index.search(points, 2, groups):
        firsts = np.flatnonzero(np.diff(found.query, prepend=-1))
        squared.append(found.squared[np.column_stack([firsts, firsts + 1])])
    return np.sqrt(np.vstack(squared)) * index.unit


def _one_of_each(points: Array, rows: Array, tolerance: float) -> Array:
    """Thin out some rows until no two of them are within `tolerance`."""
    while len(rows) > 1:
        distances, nearest = NeighborIndex(points[rows]).kneighbors(points[rows], 2)
        is_later = nearest < np.arange(len(rows))[:, None]
        is_copy = (is_later & (distances < tolerance)).any(axis=1)
        if not is_copy.any():
            break
        rows = rows[~is_copy]
    return rows
