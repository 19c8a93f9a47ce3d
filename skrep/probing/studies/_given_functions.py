"""Further functions of the given columns, which only a verdict's test takes out.

A layer that is any function of the given columns adds nothing to them. No list of
functions is complete (Shah and Peters, 2020), so these are the usual ones: categories
that are coded as numbers, curves, smooth surfaces and jumps. They change no score.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import linalg
from sklearn.compose import ColumnTransformer
from sklearn.kernel_approximation import Nystroem
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from ..._core._device import to_host
from ..._core._linalg import matmul, reciprocal
from ..._core._rows import derive, subsample, take_rows
from ..._core._types import Array, Rows
from ..._inputs._targets import Target
from ..._study.design._arrangement import less_means
from ..._study.design._autocorrelation import (
    MAX_CLASS_COLUMNS,
    class_mixer,
    less_regression,
    target_columns,
)
from ..._study.design._design import Design
from ._given import (
    MAX_CURVED_COLUMNS,
    MAX_FITTED_ROWS,
    MAX_PRODUCTS,
    ROWS_PER_COLUMN,
    Given,
    products,
    splines,
)

# A jump is taken out if the squares that it explains are this many times log(n) times
# the variance that is left. That is the BIC for its place and two coefficients.
JUMP_PENALTY = 3
MAX_JUMPS = 8
# Less than this share of a column's squares is rounding.
LEAST_SHARE = 1e-9


class FunctionsOfGiven(NamedTuple):
    """Maps from the plain given columns to more columns. It holds no rows."""

    maps: Sequence[Callable[[Array], Array]] = ()
    n_plain: int = 0
    width: int = 0

    def joined_to(self, expanded: Rows) -> Rows:
        """Return the expanded columns, of which the plain are the last, with these."""
        if not self.maps:
            return expanded
        width = expanded.shape[1] + self.width
        return derive(self._joined, [expanded], width, expanded.dtype)

    def _joined(self, block: Array) -> Array:
        block = to_host(block)
        plain = block[:, -self.n_plain :].astype(float)
        return np.hstack([block, *(function(plain) for function in self.maps)])


def functions_of(
    given: Given, targets: Sequence[Target], design: Design
) -> FunctionsOfGiven:
    """Return what a test takes out, beside the expanded columns."""
    n_rows, n_plain = given.plain.shape
    if not 0 < given.n_numbers <= min(n_rows // ROWS_PER_COLUMN, MAX_PRODUCTS):
        return FunctionsOfGiven()
    rows = subsample(n_rows, MAX_FITTED_ROWS, np.random.default_rng(0))
    expanded = take_rows(given.expanded, rows).astype(float)
    plain = expanded[:, -n_plain:]
    numbers = plain[:, : given.n_numbers]
    # Rows of one group that have the same given values count once.
    n_cases = min(
        len(np.unique(np.column_stack([plain, units[rows]]), axis=0))
        for units in design.factors or [np.arange(n_rows)]
    )
    budget = n_cases // ROWS_PER_COLUMN

    Y = _columns_of(targets, rows)
    left = less_regression(Y[None], expanded[None])[0]
    maps = [*_categories(numbers, left, budget)]
    if given.n_columns > MAX_CURVED_COLUMNS:
        maps += _curves(plain, given)
    elif given.n_columns > 1:
        maps += _kernel(plain)
    known = np.hstack([expanded, *(function(plain) for function in maps)])
    penalty = JUMP_PENALTY * np.log(n_cases) * len(rows) / n_cases
    jumps = _find_jumps(plain, given.n_numbers, known, Y, penalty)
    maps += [jump.column for jump in jumps[:budget]]
    width = sum(function(plain[:1]).shape[1] for function in maps)
    return FunctionsOfGiven(maps, n_plain, width)


def _categories(
    numbers: Array, left: Array, budget: int
) -> Iterator[Callable[[Array], Array]]:
    """Yield the indicators of the columns that take few values, as far as they fit.

    Those come first whose values explain most of what is `left` of the targets.
    """
    totals = np.square(left).sum(axis=0)
    candidates = []
    for column, values in enumerate(numbers.T):
        levels, codes = np.unique(values, return_inverse=True)
        if 2 < len(levels) <= budget:
            explained = totals - np.square(less_means(left, codes)).sum(axis=0)
            share = (explained * reciprocal(totals)).max()
            candidates.append((share / (len(levels) - 1), len(levels), column))
    for _, n_levels, column in sorted(candidates, reverse=True):
        if n_levels <= budget:
            budget -= n_levels
            encoder = OneHotEncoder(sparse_output=False, handle_unknown="ignore")
            yield partial(_of_column, encoder.fit(numbers[:, [column]]), column)


def _of_column(encoder: OneHotEncoder, column: int, plain: Array) -> Array:
    return encoder.transform(plain[:, [column]])


def _curves(plain: Array, given: Given) -> Iterator[Callable[[Array], Array]]:
    """Yield the splines of many columns or else their squares, and any products."""
    numbers = plain[:, : given.n_numbers]
    if not (steps := splines(numbers)):
        yield partial(_squares, numbers.mean(axis=0), np.ptp(numbers, axis=0))
    if steps := steps + products(plain, given.n_numbers, given.n_columns, len(plain)):
        yield ColumnTransformer(steps).fit(plain).transform


def _squares(means: Array, ranges: Array, plain: Array) -> Array:
    return np.square((plain[:, : len(means)] - means) / np.where(ranges, ranges, 1))


def _kernel(plain: Array) -> Iterator[Callable[[Array], Array]]:
    """Yield features that can follow any smooth function of a few columns."""
    distinct = np.unique(plain, axis=0)
    if n_features := min(len(distinct) // ROWS_PER_COLUMN, MAX_PRODUCTS):
        features = Nystroem(n_components=n_features, random_state=0)
        yield make_pipeline(StandardScaler(), features).fit(distinct).transform


class Jump(NamedTuple):
    """A function that is 0 unless some columns are above their thresholds.

    There it is 1, or one column less its mean and over its range.
    """

    thresholds: tuple[tuple[int, float], ...] = ()
    slope: tuple[int, float, float] | None = None

    def column(self, plain: Array) -> Array:
        """Return its values, of shape (n_rows, 1)."""
        values = np.ones(len(plain))
        if self.slope is not None:
            index, mean, extent = self.slope
            values = (plain[:, index] - mean) / extent
        for index, threshold in self.thresholds:
            values = values * (plain[:, index] > threshold)
        return values[:, None]


def _columns_of(targets: Sequence[Target], rows: Array) -> Array:
    """Return the targets in some rows, as a bounded number of standardised columns."""
    parts = []
    for target in targets:
        columns = target_columns(target, rows).astype(float)
        is_known = np.ones(len(rows), bool)
        if target.is_known is not None:
            is_known = target.is_known[rows]
        if is_known.any():
            gaps = (columns - columns[is_known].mean(axis=0)) * is_known[:, None]
            parts.append(gaps / (np.abs(gaps).max() or 1))
    columns = np.hstack([np.zeros((len(rows), 1)), *parts])
    if columns.shape[1] > MAX_CLASS_COLUMNS:
        return columns @ class_mixer(columns.shape[1])
    return columns


def _find_jumps(
    plain: Array, n_numbers: int, known: Array, Y: Array, penalty: float
) -> list[Jump]:
    """Return the jumps that some column of Y makes, beyond the `known` columns.

    They are found one at a time by least squares, as in the forward pass of MARS
    (Friedman, 1991), with steps in place of its hinges.
    """
    parents = [Jump()]
    if plain.shape[1] <= MAX_CURVED_COLUMNS:
        parents += [
            Jump(slope=(index, column.mean(), np.ptp(column)))
            for index, column in enumerate(plain.T)
            if np.ptp(column)
        ]
    gaps = known - known.mean(axis=0)
    known = gaps / np.where(gaps.any(axis=0), np.abs(gaps).max(axis=0), 1)
    known = np.column_stack([known, np.ones(len(known))])

    jumps: list[Jump] = []
    while len(jumps) < MAX_JUMPS:
        basis = linalg.orth(known, np.sqrt(LEAST_SHARE))
        left = Y - matmul(basis, matmul(basis.T, Y))
        squares = np.square(left).sum(axis=0)
        is_left = squares > LEAST_SHARE * np.square(Y).sum(axis=0)
        freedom = len(Y) - basis.shape[1]
        if not is_left.any():
            break
        left = left[:, is_left] * np.sqrt(freedom / squares[is_left])
        gain, jump = max(
            _best_jumps(plain, n_numbers, parents, basis, left),
            key=lambda each: each[0],
        )
        if gain < penalty:
            break
        step = jump._replace(slope=None)
        new = [each for each in dict.fromkeys([jump, step]) if each not in jumps]
        jumps += new
        parents.append(step)
        known = np.hstack([known, *(each.column(plain) for each in new)])
    return jumps


def _best_jumps(
    plain: Array, n_numbers: int, parents: Sequence[Jump], basis: Array, left: Array
) -> Iterator[tuple[float, Jump]]:
    """Yield the best threshold of each column for each parent, and what it explains."""
    by_parent = [parent.column(plain) for parent in parents]
    for index in range(n_numbers):
        order = np.argsort(-plain[:, index])
        values = plain[order, index]
        is_cut = values[:-1] > values[1:]
        in_basis, in_left = basis[order[:-1]], left[order[:-1]]
        for parent, column in zip(parents, by_parent, strict=True):
            # Row i of each running sum is that of a threshold after the first i + 1.
            weights = column[order[:-1]]
            totals = np.square(weights).cumsum()
            explained = (weights * in_basis).cumsum(axis=0)
            new = totals - np.einsum("ij,ij->i", explained, explained)
            is_new = is_cut & (new > np.sqrt(LEAST_SHARE) * totals)
            covariances = np.square((weights * in_left).cumsum(axis=0)).max(axis=1)
            gains = covariances * is_new / np.where(is_new, new, 1)
            best = gains.argmax()
            threshold = (index, float(values[best : best + 2].mean()))
            yield (
                gains[best],
                parent._replace(thresholds=(*parent.thresholds, threshold)),
            )
