"""What kind of order do rows with memory have: a series, cycles, or jumps?

A sorted table, a set of templates and a time series can all have memory. Only a
measured target that wanders shows a series beyond doubt.
"""

import numpy as np
from scipy.signal import fftconvolve
from scipy.special import chdtr, chdtri
from scipy.stats import rankdata

from ..._core._linalg import matmul
from ..._core._types import Array
from ._autocorrelation import MAX_KNOTS, ROWS_PER_KNOT, less_regression, memory_of

# A measured series has this share of distinct values, turns this often, and its
# neighbours are closer than rows so far apart by so many standard errors. "Sorted
# tables and templates" in the rates has the designs that must not pass for one.
MIN_DISTINCT_SHARE = 0.25
MIN_TURNS = 10
FAR_LAG = 8
MIN_CLOSENESS_Z = 3.3

# Random signs on fewer groups than this cannot give a p-value of 0.05.
MIN_GROUPS = 6
# Over whole cycles, a target's mean has at most this share of the variance that it
# would have in a random order, and that is less likely than this by luck.
MAX_CYCLE_VARIANCE = 0.2
CYCLE_LUCK = 1e-4

# Independent rows are given a jump this often.
FALSE_JUMP_RATE = 0.01
MIN_STRETCH = 2
# A jump is moved to a change of the target by at most this share of a stretch.
MAX_SNAPPED_SHARE = 0.25
# A layer has a period if its steps repeat with this correlation. "Templates, whose noun
# gives the target" in the rates needs the period taken out.
MIN_PERIODIC_CORRELATION = 0.25


def wanders(series: Array) -> bool:
    """Tell whether one column, of shape (n_stretches, length), is a measured series.

    Rows that are sorted by something, or listed item by item, are not.
    """
    if len(np.unique(series)) < MIN_DISTINCT_SHARE * series.size:
        return False
    # Sorted rows turn only by the long steps with which they start again.
    steps = np.diff(series).ravel()
    short_steps = steps[(np.abs(steps) <= np.median(np.abs(steps))) & (steps != 0)]
    if np.count_nonzero(np.diff(np.sign(short_steps))) < MIN_TURNS:
        return False

    # Sorting by something that the target follows gives it only a smooth curve.
    ranks = rankdata(series).reshape(*series.shape, 1)
    time = np.arange(series.size).reshape(ranks.shape)
    n_knots = int(np.clip(series.size // ROWS_PER_KNOT, 1, MAX_KNOTS))
    curves = np.maximum(time - np.arange(n_knots) * series.size / n_knots, 0)
    left = less_regression(ranks, curves)[..., 0]
    now = left[:, :-FAR_LAG]
    near = np.abs(left[:, 1 : 1 - FAR_LAG] - now)
    far = np.abs(left[:, FAR_LAG:] - now)
    gains = far - near
    return bool(gains.mean() > MIN_CLOSENESS_Z * gains.std() / np.sqrt(gains.size))


def length_of_cycle(columns: Array) -> int | None:
    """Return after how many rows a target has had its values again, in the same shares.

    `columns` is of shape (n_rows, k). The order within a cycle may change.
    """
    if (columns == columns[0]).all():
        return None
    gaps = columns - columns.mean(axis=0)
    gaps /= np.sqrt(np.square(gaps).sum(axis=1).mean())
    sums = np.vstack([np.zeros(gaps.shape[1]), gaps.cumsum(axis=0)])
    lengths = np.arange(2, len(gaps) // MIN_GROUPS + 1)
    cycles = []
    for length in lengths[np.square(sums[lengths]).sum(axis=1) <= lengths]:
        totals = np.diff(sums[::length], axis=0)
        share = np.square(totals).sum(axis=1).mean() / length
        if (
            share < MAX_CYCLE_VARIANCE
            and chdtr(len(totals), share * len(totals)) < CYCLE_LUCK
        ):
            cycles.append((round(share, 2), int(length)))
    return min(cycles)[1] if cycles else None


def places_of_jumps(rows: Array, changes: Array) -> Array:
    """Return the first row after each jump of a layer's sample, of shape (n_rows, k).

    There are none if a moving average predicts each row better than the mean of its
    stretch does, as it does in a drift. `changes` are the rows at which a target does.
    """
    if not rows.size:
        return np.empty(0, dtype=int)
    rows = _without_period(rows)
    steps = np.diff(rows, axis=0)
    noise = matmul(steps.T, steps) / (2 * len(steps))
    if not noise.any():
        return np.empty(0, dtype=int)
    # The squares that a cut gains by luck are about χ², by Satterthwaite's formula.
    freedom = noise.trace() ** 2 / np.square(noise).sum()
    unit = noise.trace() / freedom
    starts = _partition(rows, unit * chdtri(freedom, FALSE_JUMP_RATE / len(rows)))
    starts = np.append(0, _snapped(starts[1:], changes, len(rows)))

    sizes = np.diff(starts, append=len(rows))
    means = np.add.reduceat(rows, starts) / sizes[:, None]
    squares = np.square(rows - means.repeat(sizes, axis=0)).sum(axis=1)
    left_out = squares @ np.square(sizes / np.maximum(sizes - 1, 1)).repeat(sizes)
    # Choosing the place of a jump freely flatters the stretches by about this much.
    n_free = len(starts) - 1
    if len(changes) <= 2 * n_free:
        n_free -= int(np.isin(starts, changes).sum())
    left_out += 2 * unit * np.log(len(rows)) * n_free
    return starts[1:] if left_out < _error_of_smoothing(rows) else starts[:0]


def _snapped(jumps: Array, changes: Array, n_rows: int) -> Array:
    """Move each jump to where a target changes, if that is near and it seldom does.

    Noise puts a jump a few rows off, which would give a stretch a few rows of another.
    """
    if not 0 < len(changes) <= 2 * len(jumps):
        return jumps
    nearest = changes[np.abs(jumps[:, None] - changes).argmin(axis=1)]
    is_near = np.abs(nearest - jumps) <= MAX_SNAPPED_SHARE * n_rows / (len(jumps) + 1)
    return np.unique(np.where(is_near, nearest, jumps))


def _without_period(rows: Array) -> Array:
    """Return rows less what repeats with a period, as a template's inner words do."""
    by_lag = memory_of(np.diff(rows, axis=0)[None], len(rows)).by_lag
    period = int(by_lag.argmax()) + 1
    if period == 1 or by_lag.max() < MIN_PERIODIC_CORRELATION:
        return rows
    return less_means(rows, np.arange(len(rows)) % period)


def less_means(values: Array, codes: Array) -> Array:
    """Return values of shape (..., k), less the mean of those with the same code."""
    sums = np.zeros((codes.max() + 1, values.shape[-1]))
    np.add.at(sums, codes, values)
    return values - sums[codes] / np.bincount(codes.ravel())[codes, None]


def _partition(rows: Array, penalty: float) -> Array:
    """Return the starts of the stretches whose means fit best, at a price for each.

    This is the optimal partitioning of Jackson and others (2005).
    """
    n_rows = len(rows)
    sums = np.vstack([np.zeros(rows.shape[1]), rows.cumsum(axis=0)])
    products = matmul(sums, sums.T)
    lengths = products.diagonal()
    best_gain = np.append(0, np.full(n_rows, -np.inf))
    last_start = np.zeros(n_rows + 1, dtype=int)
    for end in range(MIN_STRETCH, n_rows + 1):
        some = slice(end - MIN_STRETCH + 1)
        squared_sums = lengths[end] - 2 * products[end, some] + lengths[some]
        gains = best_gain[some] + squared_sums / np.arange(end, MIN_STRETCH - 1, -1)
        last_start[end] = gains.argmax()
        best_gain[end] = gains[last_start[end]] - penalty
    starts = [last_start[n_rows]]
    while starts[-1]:
        starts.append(last_start[starts[-1]])
    return np.array(starts[::-1])


def _error_of_smoothing(rows: Array) -> float:
    """Return the least leave-one-out error of a moving average, over its widths."""
    errors = []
    for width in 2 ** np.arange(len(rows).bit_length() - 1):
        side = np.arange(1, width + 1)
        weights = np.concatenate([side, [0], side[::-1]])[:, None]
        totals = fftconvolve(np.ones((len(rows), 1)), weights, "same", axes=0)
        averages = fftconvolve(rows, weights, "same", axes=0) / totals
        errors.append(np.square(rows - averages).sum())
    return float(min(errors))
