"""The intrinsic dimension of some rows, from each one's two nearest neighbours."""

import numpy as np

from .._types import Array
from ._index import NeighborIndex

# Rows are copies if their distance is under this share of the typical distance from the
# mean. One input gives such rows when it runs in two batches.
COPY_DISTANCE = 1e-5


# Of the largest tenth of the ratios, it only counts that they are that large.
TRUSTED_SHARE = 0.9


def two_neighbor_dimension(index: NeighborIndex, groups: Array) -> float:
    """Estimate the intrinsic dimension from each row's two nearest in other groups.

    In d dimensions, the logarithm of the ratio of the two distances is exponential with
    a mean of 1/d. Copies of a row count once. NaN if there are too few rows, or the
    distances tie.
    """
    points = index.points
    groups = groups[index.rows[index.starts]]
    tolerance = max(COPY_DISTANCE * index.unit, _rounding(points, index.unit))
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


def _rounding(points: Array, spread: float) -> float:
    """Return how far apart the last bits can put two rows. An offset raises that."""
    first = points[:100].astype(float)
    with np.errstate(over="ignore"):
        was_single = np.array_equal(first.astype(np.float32), first)
    precision = np.finfo(np.float32 if was_single else float).eps
    return min(
        8 * float(precision) * np.linalg.norm(first, axis=1).max(), 0.02 * spread
    )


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
