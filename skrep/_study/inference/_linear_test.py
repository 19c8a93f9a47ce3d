"""The randomisation test of whether a layer carries a target linearly.

The design decides how the draws are made: by random signs on blocks of its units, by
permuting its groups if a class has few of them, or as for a series. With given columns,
both the layer and the target are first replaced by their residuals.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._core._moments import moments_of
from ..._core._residuals import Regressors
from ..._core._rows import derive, side_by_side, take_rows, work_dtype
from ..._core._sparse import SparseRows
from ..._core._statistics import GRAM, LayerStatistics
from ..._core._types import Array, Rows
from ..._inputs._targets import Target
from ..design._autocorrelation import MAX_CLASS_COLUMNS, class_mixer
from ..design._design import Design
from ..design._plan import Plan
from ..design._task import Task
from ._blocks import N_BLOCKS, Blocks, blocks_between, blocks_in_time, blocks_of
from ._corrections import Standard, count_reaching, share_reaching
from ._products import (
    Columns,
    Products,
    RidgeGeometry,
    block_means,
    block_products,
    need_gram,
    targets_at_a_time,
)
from ._rare_groups import classes_of_groups, cosines_of_groups, permuted_groups
from ._series import Prewhitening, keeps_memory, shares_of_shifts, trends
from ._signs import between_domains, random_signs, within_domain

# Given columns are regressed out if they are at most this share of the rows, as in the
# generalised covariance measure (Shah and Peters, 2020). With more, the residuals are
# mostly the noise of the regression.
MAX_GIVEN_SHARE = 0.5
# Keeps h / (1 − h) finite if the given columns explain whole blocks.
MAX_LEVERAGE = 0.9

# Maps the number of a round to the statistic at each alpha, and to that round's draws.
Draw = Callable[[int], tuple[Array, Array]]

# Beside a probe that is not linear, this test only helps out the interval. It finds
# nothing in a sparse layer with more rows and columns than this, since it would take
# far longer than the probe.
MAX_SPARSE_RANK = 4096


class Outcome(NamedTuple):
    """One cell's statistic in standard deviations, at its highest and lowest alpha."""

    highest: float = 0.0
    lowest: float = np.inf  # which every draw reaches, if there is no statistic
    pvalue: float = 1.0  # of `highest`, not corrected
    # For a series: the share of the circular shifts that do as well, and whether the
    # filter has failed.
    shifted: float = 0.0
    is_undecided: bool = False

    def pvalues(self, highest: Array, n_claims: int) -> tuple[float, float]:
        """Return the p-value alone, and in a table whose draws have these maxima."""
        in_table = max(share_reaching(highest, self.highest), self.pvalue)
        return max(self.pvalue, self.shifted), max(in_table, self.shifted * n_claims)


class LinearTest:
    """The tests of some cells under the same draws, and the extremes of those draws."""

    def __init__(self, standard: Standard, seed: int) -> None:
        self.standard = standard
        self.seed = seed
        self.outcomes: dict[Any, Outcome] = {}
        self.highest = np.full(standard.n_draws, -np.inf)
        self.lowest = np.full(standard.n_draws, np.inf)

    def add_tasks(
        self,
        statistics: LayerStatistics,
        plan: Plan,
        tasks: Mapping[Any, Task],
        *,
        given: Rows | None = None,
        is_between: bool = False,
        is_linear: bool = True,
    ) -> None:
        """Test some tasks on one layer, and keep the outcomes under their keys.

        `is_between` tells that the plan trains in one domain and scores in another.
        Given columns that are too many for a regression leave a task untested.
        """
        layer = statistics.X
        is_vast = isinstance(layer, SparseRows) and min(layer.shape) > MAX_SPARSE_RANK
        if is_vast and not is_linear:
            self.outcomes |= dict.fromkeys(tasks, Outcome())
            return
        together = defaultdict(list)
        for key, task in tasks.items():
            together[id(task.splits)].append(key)
        for keys in together.values():
            splits = tasks[keys[0]].splits
            is_trained, is_tested = (
                np.bincount(np.concatenate(side), minlength=plan.n_rows) > 0
                for side in zip(*splits, strict=True)
            )
            is_used = is_trained | is_tested
            if given is not None and given.shape[1] > MAX_GIVEN_SHARE * is_used.sum():
                continue
            targets = {key: tasks[key].target for key in keys}
            rows = np.flatnonzero(is_used)
            batches = _in_batches(targets, rows, layer.shape[1], plan.design)
            if (series := plan.design.series) is None:
                known = np.arange(plan.n_rows)[targets[keys[0]].known_rows]
                blocks = (blocks_between if is_between else blocks_of)(plan)
                self.add_units(
                    statistics,
                    plan.design,
                    batches,
                    blocks.among(known),
                    is_trained,
                    given=given,
                    is_between=is_between,
                    targets=targets,
                )
            elif is_between:
                sides = [
                    series.rows[side[series.rows]] for side in (is_trained, is_tested)
                ]
                self.add_series(
                    layer, plan.design, batches, np.concatenate(sides), is_tested
                )
            else:
                in_time = series.rows[is_used[series.rows]]
                self.add_series(layer, plan.design, batches, in_time, given=given)

    def add_units(
        self,
        statistics: LayerStatistics,
        design: Design,
        batches: Sequence[tuple[list[Any], Columns]],
        blocks: Blocks,
        is_trained: Array,
        *,
        given: Rows | None = None,
        is_between: bool = False,
        targets: Mapping[Any, Target] | None = None,
    ) -> None:
        """Test the columns of some keys, whose independent units are rows or groups.

        The keys' `targets`, if there are any, tell which have a class in few groups.
        """
        if not len(blocks.links):
            for keys, _ in batches:
                self.outcomes |= dict.fromkeys(keys, Outcome())
            return
        given = _with_batches(given, design)
        rows = np.flatnonzero(blocks.of_row >= 0)
        trained = np.flatnonzero(is_trained)
        tie = 0.0
        if given is None:
            geometry = _geometry_of(statistics, trained)
        else:
            regressors = Regressors.of(given, rows)
            tie = _tie_of_units(regressors, blocks)
            geometry = _geometry_of_residuals(statistics, trained, regressors)

        for keys, Y in batches:
            if given is not None:
                Y = Y._replace(rows=regressors.residuals(Y.rows))
            all_products = block_products(geometry, Y, blocks, tie)
            for key, products in zip(keys, all_products, strict=True):
                draw = partial(self._signs, products, is_between)
                classes = None
                if targets and given is None and not is_between:
                    classes = classes_of_groups(design, targets[key], rows)
                if classes is not None:
                    cosines = cosines_of_groups(
                        geometry, design.units[0], classes, rows
                    )
                    draw = partial(self._permutations, cosines, classes)
                self.outcomes[key] = self._outcome(draw)

    def add_series(
        self,
        layer: Rows,
        design: Design,
        batches: Sequence[tuple[list[Any], Columns]],
        rows: Array,
        is_tested: Array | None = None,
        *,
        given: Rows | None = None,
    ) -> None:
        """Test the columns of some keys on `rows`, which are in the order of time.

        Between two domains, `is_tested` tells which rows are of the second.
        """
        prewhitening = Prewhitening.of(layer, rows, [Y for _, Y in batches], given)
        kept = prewhitening.kept_rows
        sides = None if is_tested is None else is_tested[kept]
        blocks = blocks_in_time(design.places_of_units()[kept], sides)
        if prewhitening.is_grid or not len(blocks.links):
            for keys, _ in batches:
                self.outcomes |= dict.fromkeys(keys, Outcome(is_undecided=True))
            return

        removed: Rows = trends(kept, sides, [Y for _, Y in batches])
        if given is not None:
            filtered = prewhitening.apply(given)
            width = filtered.shape[1] + removed.shape[1]
            removed = derive(
                side_by_side, [filtered, removed], width, work_dtype(filtered)
            )
        regressors = Regressors.of(removed)
        tie = 0.0 if given is None else _tie_of_rows(regressors, blocks)
        layer = regressors.residuals(prewhitening.apply(layer))
        geometry = RidgeGeometry(layer, np.arange(len(kept)))

        for keys, Y in batches:
            Y = Y._replace(rows=regressors.residuals(prewhitening.apply(Y.rows)))
            # A target that is only the time itself cannot be told from any other trend.
            is_left = moments_of([Y.rows], []).squares[0] > 0
            shares = (
                shares_of_shifts(geometry, Y) if sides is None else [0.0] * len(keys)
            )
            for key, columns, products, share, has_memory in zip(
                keys,
                Y.slices,
                block_products(geometry, Y, blocks, tie),
                shares,
                keeps_memory(layer, Y, blocks),
                strict=True,
            ):
                if has_memory or not is_left[columns].any():
                    self.outcomes[key] = Outcome(is_undecided=True)
                else:
                    outcome = self._outcome(
                        partial(self._signs, products, sides is not None)
                    )
                    self.outcomes[key] = outcome._replace(shifted=share)

    def _signs(
        self, products: Products, is_between: bool, number: int
    ) -> tuple[Array, Array]:
        n_signs = products.blocks.units.shape[1]
        signs = random_signs(self.seed, number, n_signs, self.standard.n_draws)
        return (between_domains if is_between else within_domain)(products, signs)

    def _permutations(
        self, cosines: Array, classes: Array, number: int
    ) -> tuple[Array, Array]:
        rng = np.random.default_rng([self.seed, number])
        return permuted_groups(cosines, classes, rng, self.standard.n_draws)

    def _outcome(self, draw: Draw) -> Outcome:
        """Draw for one cell. One that no draw reaches may get more rounds."""
        n_draws = self.standard.n_draws
        observed, draws = draw(0)
        np.maximum(self.highest, draws.max(axis=0), out=self.highest)
        np.minimum(self.lowest, draws.min(axis=0), out=self.lowest)
        n_reached = count_reaching(draws.max(axis=0), observed.max())
        n_rounds = 1
        while not n_reached and n_rounds * n_draws < self.standard.most_draws:
            again, draws = draw(n_rounds)
            n_reached += count_reaching(draws.max(axis=0), again.max())
            n_rounds += 1
        pvalue = (1 + n_reached) / (1 + n_rounds * n_draws)
        return Outcome(observed.max(), observed.min(), pvalue)


def _geometry_of(statistics: LayerStatistics, rows: Array) -> RidgeGeometry:
    """Return the axes of a probe on some rows, from the products that probes made."""

    def find() -> RidgeGeometry:
        pairs = [GRAM] if need_gram(statistics.X, rows) else []
        moments = statistics.moments(rows, pairs=pairs)
        return RidgeGeometry(statistics.X, rows, moments)

    return statistics.axes_of(rows, find)


def _geometry_of_residuals(
    statistics: LayerStatistics, rows: Array, regressors: Regressors
) -> RidgeGeometry:
    """Do the same for what some regressors leave of the layer."""
    regression = regressors.regress(statistics.X)
    residuals = regression.residuals(statistics.X, regressors.columns)
    are_regressed = np.array_equal(rows, np.asarray(regressors.rows))
    if not (are_regressed and need_gram(residuals, rows)):
        return RidgeGeometry(residuals, rows)
    # What is left may be a millionth of the whole, which float32 would lose.
    whole = statistics.moments(rows, pairs=[GRAM], dtype=float)
    return RidgeGeometry(residuals, rows, regression.moments_left(whole))


def _in_batches(
    targets: Mapping[Any, Any], rows: Array, n_units: int, design: Design
) -> list[tuple[list[Any], Columns]]:
    """Return the keys and columns of as many targets at a time as one pass can sum."""
    widest = max(target.width for target in targets.values())
    n_blocks = N_BLOCKS * (10 if len(design.factors) > 1 else 1)
    step = targets_at_a_time(n_units, n_blocks, min(widest, MAX_CLASS_COLUMNS))
    keys = list(targets)
    batches = (keys[start : start + step] for start in range(0, len(keys), step))
    return [
        (some, Columns.of([targets[key] for key in some], rows)) for some in batches
    ]


def _with_batches(given: Rows | None, design: Design) -> Rows | None:
    """Return any given columns, and one for each of a design's batches."""
    if design.batches is None:
        return given
    indicators = np.eye(design.batches.max() + 1, dtype=np.float32)[design.batches, 1:]
    if given is None:
        return indicators
    width = given.shape[1] + indicators.shape[1]
    return derive(side_by_side, [given, indicators], width, work_dtype(given))


def _tie_of_units(regressors: Regressors, blocks: Blocks) -> float:
    """Return how much a regression ties two blocks, from the leverage of their means.

    Given columns that are constant in 40 groups need it taken off.
    """
    ones = np.ones(len(regressors.mean))
    means = block_means(regressors.columns, blocks.of_row, regressors.mean, ones)
    means = means @ regressors.whitening
    sizes = np.bincount(blocks.of_row[blocks.of_row >= 0])
    n_explained = sizes @ np.square(means).sum(axis=1) / sizes.sum()
    if np.isclose(n_explained, len(means) - 1):  # the groups themselves are given
        return _tie_of_rows(regressors, blocks)
    leverage = min(np.square(means).sum() / len(means) ** 2, MAX_LEVERAGE)
    return float(leverage / (1 - leverage) / (len(means) - 1))


def _tie_of_rows(regressors: Regressors, blocks: Blocks) -> float:
    """Return the same for independent rows, from the squares of the hat matrix.

    Batches in time explain whole blocks, and yet hardly tie those that are linked.
    """
    n_rows = np.count_nonzero(blocks.of_row >= 0)
    whitening = regressors.whitening / np.sqrt(n_rows)
    directions = class_mixer(whitening.shape[1])  # Hutchinson's, if there are many
    directions *= np.sqrt(len(directions) / np.square(directions).sum())
    grams, free = [], []
    for block in range(len(blocks.links)):
        rows = take_rows(regressors.columns, np.flatnonzero(blocks.of_row == block))
        basis = (rows - regressors.mean) @ whitening
        grams.append((basis.T @ (basis @ directions)).ravel())
        free.append(len(basis) - 2 * np.square(basis).sum())
    squares = np.inner(grams, grams)
    of_itself = np.mean(free + squares.diagonal())
    return float(np.average(squares, weights=blocks.links) / max(of_itself, 0.1))
