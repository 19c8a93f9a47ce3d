"""Candidates for the nearest neighbours from a k-d tree, for points of few columns."""

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from .._types import Array

# In more columns a tree visits most points, and tiles are faster.
MAX_WIDTH = 8
# Fewer points or queries do not repay building it.
MIN_SIZE = 1024
# Queries that need more candidates, through ties or their groups, are left to tiles.
MAX_CANDIDATES = 256


def suits_a_tree(shape: tuple[int, ...], n_queries: int, k: int) -> bool:
    """Tell whether a tree is the faster way to search points of this shape."""
    n_points, width = shape
    is_large = min(n_points, n_queries) >= MIN_SIZE
    return is_large and width <= MAX_WIDTH and 2 * k <= MAX_CANDIDATES


def pairs_in_tree(
    tree: KDTree, queries: Array, k: int, barred: sparse.coo_array | None, tie: float
) -> tuple[Array, Array, Array, Array] | None:
    """Return pairs of a query and a point, their squared distances and its error.

    They include each query's k nearest points that are not barred, and all that tie
    with those. Returns None if that takes too many.
    """
    is_barred = None if barred is None else barred.tocsr()
    # How far the rounding of the coordinates may have moved a distance near a query.
    blur = 8 * np.finfo(float).eps * (1 + np.linalg.norm(queries, axis=1))
    parts = []
    waiting = np.arange(len(queries))
    n_asked = k + 1 + (barred is not None)
    while len(waiting):
        if n_asked > MAX_CANDIDATES:
            return None
        distances, points = tree.query(queries[waiting], n_asked)
        farthest = distances[:, -1].copy()
        if is_barred is not None:
            cells = is_barred[np.repeat(waiting, n_asked), points.ravel()]
            distances[cells.reshape(points.shape) != 0] = np.inf
        reach = np.sort(distances, axis=1)[:, k - 1] * (1 + 2 * tie) + 2 * blur[waiting]
        is_done = farthest > reach
        rows, places = np.nonzero((distances <= reach[:, None]) & is_done[:, None])
        parts.append((waiting[rows], points[rows, places], distances[rows, places]))
        waiting = waiting[~is_done]
        n_asked *= 4
    query, point, distance = map(np.concatenate, zip(*parts, strict=True))
    return query, point, distance**2, blur[query] * (2 * distance + blur[query])
