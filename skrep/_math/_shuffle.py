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
