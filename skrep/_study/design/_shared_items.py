"""Do declared groups share their items, as speakers may share their sentences?

A target that repeats in one pattern in every group suggests it. A balanced design does
that too, so the layers must show the items as well.
"""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist
from scipy.stats import binom
from scipy.stats import f as f_distribution

from ..._core._types import Array, Rows
from ..._inputs._targets import Target
from ._autocorrelation import VALUES_PER_KNOT, less_regression, sample_layer

# Targets may repeat by design in groups that are smaller, as those of pairs do.
MIN_PATTERN_ROWS = 8
# A layer without shared items is taken for one with them this often.
FALSE_ALARM_RATE = 0.001
# The rows that are looked at, which bounds the time.
MAX_ROWS = 4096


class Pattern(NamedTuple):
    """The rows of groups in which a target repeats."""

    target: Target
    rows: Array  # (n_groups, size), with one value of the target in each column
    has_items_in_columns: bool  # otherwise a shared item may be anywhere in its class


def repeated_pattern(target: Target, groups: Array) -> Pattern | None:
    """Return the pattern of a target, if it is an odd one and most groups have it."""
    known = np.arange(len(groups))[target.known_rows]
    codes = groups[known]
    sizes = np.bincount(codes)
    size = np.bincount(sizes[sizes > 0]).argmax()
    is_usual = sizes[codes] == size
    if size < MIN_PATTERN_ROWS or is_usual.sum() < max(3 * size, len(codes) / 2):
        return None
    rows = known[is_usual][np.argsort(codes[is_usual], kind="stable")].reshape(-1, size)
    values = target.first_column[rows]
    first = values[0]
    counts = np.unique_counts(first).counts
    # A balanced design also repeats its classes, but in blocks or in turn.
    is_regular = np.count_nonzero(np.diff(first)) < len(counts)
    is_regular |= np.array_equal(first[len(counts) :], first[: -len(counts)])
    is_same_order = (values == first).all() and not is_regular
    has_odd_counts = np.ptp(counts) > 0 and counts.min() > 1
    is_telling = has_odd_counts or not target.n_classes
    if not (
        is_same_order or (is_telling and (np.sort(values) == np.sort(first)).all())
    ):
        return None
    by_value = np.take_along_axis(rows, values.argsort(kind="stable"), axis=1)
    has_items_in_columns = (values == first).all() or counts.max() == 1
    n_groups = max(MAX_ROWS // size, 3)
    return Pattern(target, by_value[:n_groups, :MAX_ROWS], bool(has_items_in_columns))


def shows_shared_items(layer: Rows, pattern: Pattern) -> bool:
    """Tell whether a layer's rows recur across groups, beyond the target's part."""
    sample = sample_layer(layer, pattern.rows)
    sample = sample - sample.mean(axis=1, keepdims=True)
    values = pattern.target.first_column[pattern.rows]
    levels = np.unique(values)
    if pattern.target.n_classes:
        explained = (values[..., None] == levels[1:]).astype(float)
    else:
        n_knots = min(len(levels) // VALUES_PER_KNOT + 1, MIN_PATTERN_ROWS)
        knots = np.quantile(levels, np.arange(n_knots) / n_knots)
        explained = np.maximum(values[..., None] - knots, 0)
    left = less_regression(sample, explained) if sample.size else sample
    if np.square(left).sum() <= 1e-9 * np.square(sample).sum():
        return False
    if pattern.has_items_in_columns:
        return _columns_differ(left, explained.shape[2])
    return _rows_match_across_groups(left)


def _columns_differ(left: Array, n_explained: int) -> bool:
    """Test by ANOVA whether the items of an array (group, item, unit) differ."""
    n_groups, n_items, _ = left.shape
    means = left.mean(axis=0)
    noise = (left - means).reshape(n_groups * n_items, -1)
    gram = noise.T @ noise
    between = n_items - 1 - n_explained
    within = (n_groups - 1) * (n_items - 1)
    if not (between > 0 and gram.any()):
        return between > 0
    n_units = gram.trace() ** 2 / np.square(gram).sum()  # that count as independent
    ratio = (n_groups * np.square(means).sum() / between) / (gram.trace() / within)
    pvalue = f_distribution.sf(ratio, between * n_units, within * n_units)
    return bool(pvalue < FALSE_ALARM_RATE)


def _rows_match_across_groups(left: Array) -> bool:
    """Test whether rows are closer to one of the next group than to their own."""
    n_groups, size, _ = left.shape
    n_closer = 0
    for own, other in zip(left, np.roll(left, 1, axis=0), strict=True):
        in_own = np.sort(cdist(own, own, "sqeuclidean"))[:, 1]
        # Centring each group has drawn the groups together by this factor.
        in_other = cdist(own, other[1:], "sqeuclidean").min(axis=1) * size / (size - 1)
        n_closer += int(np.count_nonzero(in_other < in_own))
    return bool(binom.sf(n_closer - 1, n_groups * size, 0.5) < FALSE_ALARM_RATE)
