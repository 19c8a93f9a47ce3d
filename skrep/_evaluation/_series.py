"""Tell whether a target is a series, in which each row is like the one before it."""

from collections.abc import Sequence

import numpy as np

from .._inputs._targets import Target
from .._math._types import Array, Split

MIN_SERIAL_CORRELATION = 0.2
# A tendency has to be this many standard errors from what independent rows show.
MIN_Z = 3

# A series is cut into runs of this many times its memory, but into no fewer runs.
RUN_OVER_MEMORY = 4
MIN_RUNS = 12


def pair_correlation(target: Target, first: Array, second: Array) -> float:
    """Return how alike a target is within pairs of rows: 0 by chance, and at most 1."""
    if target.is_known is not None:
        are_known = target.is_known[first] & target.is_known[second]
        first, second = first[are_known], second[are_known]
    both = target.values[np.concatenate([first, second])]
    if not len(both) or not np.ptp(both):
        return 0.0
    a, b = target.values[first], target.values[second]
    if target.classes is None:
        return float(1 - np.square(a - b).mean() / (2 * both.var()))
    by_chance = np.square(np.bincount(both) / len(both)).sum()
    return float(((a == b).mean() - by_chance) / (1 - by_chance))


def is_serial(correlation: float, n_pairs: int) -> bool:
    """Tell whether a correlation between successive rows is clear and of some size."""
    return correlation > max(MIN_SERIAL_CORRELATION, MIN_Z / np.sqrt(n_pairs))


def run_length(targets: Sequence[Target], splits: Sequence[Split]) -> int:
    """Return how many successive rows an interval should count as one unit.

    Folds that hold out stretches of a series do not leak, but the errors within a
    stretch rise and fall together.
    """
    n_rows = len(targets[0].values)
    n_scored = sum(len(test) for _, test in splits)
    rows = np.concatenate([test[:-1][np.diff(test) == 1] for _, test in splits])
    if len(rows) < 0.75 * n_scored:
        return 1
    correlations = [
        pair_correlation(target, rows, rows + 1)
        for target in targets
        if not _is_sorted(target)
    ]
    strongest = min(max(correlations, default=0.0), 0.999)
    if not is_serial(strongest, len(rows)):
        return 1
    memory = (1 + strongest) / (1 - strongest)
    longest = min(n_rows, n_scored) // MIN_RUNS
    return max(min(int(RUN_OVER_MEMORY * memory), longest), 1)


def _is_sorted(target: Target) -> bool:
    """Tell whether rows may be independent, and only put in the order of the target."""
    steps = np.diff(target.values[target.known_rows])
    if target.classes is None:
        return bool((steps >= 0).all() or (steps <= 0).all())
    return bool(np.count_nonzero(steps) < 2 * target.n_classes)
