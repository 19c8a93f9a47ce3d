"""Row permutations that respect groups."""

from collections.abc import Iterator

import numpy as np

from ._types import Array


def group_leaders(y: Array, groups: Array) -> Array | None:
    """Return one row of each group if y is constant within every group, else None."""
    leaders = np.unique(groups, return_index=True)[1]
    return leaders if np.array_equal(y[leaders][groups], y) else None


def shuffled_rows(
    y: Array, groups: Array | None, n_shuffles: int, rng: np.random.Generator
) -> Iterator[Array]:
    """Yield indices that shuffle y: as whole groups if each has a single value."""
    leaders = None if groups is None else group_leaders(y, groups)
    for _ in range(n_shuffles):
        if leaders is None:
            yield rng.permutation(len(y))
        else:
            yield rng.permutation(leaders)[groups]


def swapped_groups(
    groups: Array, n_shuffles: int, rng: np.random.Generator
) -> Iterator[Array]:
    """Yield permutations that exchange groups of equal size, row for row in order."""
    sizes = np.bincount(groups)
    places = np.lexsort((groups, sizes[groups]))
    for _ in range(n_shuffles):
        rows = np.empty_like(places)
        rows[places] = np.lexsort((rng.permutation(len(sizes))[groups], sizes[groups]))
        yield rows


def subsample(n_rows: int, at_most: int, rng: np.random.Generator) -> Array:
    """Return all rows, or a random `at_most` of them, ascending."""
    if n_rows <= at_most:
        return np.arange(n_rows)
    return np.sort(rng.choice(n_rows, at_most, replace=False))
