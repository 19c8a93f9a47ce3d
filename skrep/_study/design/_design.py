"""Which rows of a study depend on each other: by their groups, copies and order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from ..._core._types import Array, Split
from ..._inputs._arrays import check_n_rows
from ..._inputs._labels import (
    as_array,
    check_factors,
    factor_columns,
    refuse_crossed,
)
from ...exceptions import Caution
from ._autocorrelation import MIN_ROWS

# A series is cut into runs of this many times its memory, which count as independent,
# as in the method of batch means. The factor is empirical, for AR(0.9) rows.
RUN_OVER_REACH = 3
# Leaks are measured at no more rows than this, which bounds the time.
MAX_MEASURED_ROWS = 1000

# Groups are not merged into fewer than this, which the default folds need.
MIN_MERGED_GROUPS = 5


def one_unit(subject: str) -> Caution:
    """Return the caution that a study or a target has a single independent unit."""
    return Caution(
        "one_unit",
        f"{subject} is scored on a single row or group, which gives no interval, so "
        "its verdicts are undecided. Hold out several, or pass more inputs.",
    )


@dataclass(frozen=True, eq=False)
class Series:
    """Rows that depend on their neighbours in time."""

    rows: Array  # in the order of time
    reach: int  # the lag at which the memory has faded
    runs: Array  # for each row, its stretch of time; they keep groups whole
    # What each lag adds to the variance of a covariance, from lag 1 on.
    overlap: Array

    @property
    def inflation(self) -> float:
        """How many rows tell as much of a covariance as one independent row."""
        return float(1 + 2 * self.overlap.sum())

    def leak(self, splits: Sequence[Split]) -> float:
        """Return how much of a held-out row's dependence is on training rows."""
        shares = []
        for train, test in splits[:: -(-len(splits) // 20)]:
            side = np.zeros(len(self.rows), dtype=np.int8)
            side[train] = 1
            side[test] = -1
            side = side[self.rows]
            places = _evenly(np.flatnonzero(side < 0))
            shares.append(self._share_of(np.pad(side, len(self.overlap)), places, 1))
        return float(np.mean(shares))

    @property
    def leak_between_runs(self) -> float:
        """How much of a row's dependence is on the rows of other runs."""
        in_time = self.runs[self.rows]
        places = _evenly(np.arange(len(in_time)))
        padded = np.pad(in_time, len(self.overlap), mode="edge")
        within = self._share_of(padded, places, in_time[places, None])
        return float(2 * self._weights.sum() - within)

    @property
    def _weights(self) -> Array:
        """The share of a row's dependence at each lag, on one side."""
        weights = np.maximum(self.overlap, 0)
        return weights / (1 + 2 * weights.sum())

    def _share_of(self, padded: Array, places: Array, value: Any) -> float:
        """Return the mean weight of the rows around `places` that have some value."""
        weights = np.concatenate([self._weights[::-1], [0], self._weights])
        around = padded[places[:, None] + np.arange(len(weights))]
        return float(((around == value).mean(axis=0) * weights).sum())


def _evenly(places: Array) -> Array:
    """Return a random few of some places, the same in every call."""
    if len(places) <= MAX_MEASURED_ROWS:
        return places
    return np.random.default_rng(0).choice(places, MAX_MEASURED_ROWS)


@dataclass(frozen=True, eq=False)
class Design:
    """How a study's rows depend on each other. Its folds and draws all follow that."""

    n_rows: int
    # The codes of the user's factors of groups. Several are crossed.
    declared: Sequence[Array] = ()
    # The same, or the groups that copies or a guess make.
    factors: Sequence[Array] = ()
    # Each declared factor again, in codes that equal labels of different factors share.
    levels: Sequence[Array] = ()
    names: Sequence[str] = ()  # of the declared factors
    # Whether the user has said which rows share their items, by naming several factors.
    has_declared_items: bool = False
    # The targets whose groups seem to share items, although the user has not said so.
    targets_with_shared_items: frozenset[str] = frozenset()
    n_copies: int = 0  # the rows that repeat an earlier one
    may_part_copies: bool = False  # since another reading keeps them together
    time: Array | None = None  # of each row, if the user gave it
    may_be_ordered: bool = True
    series: Series | None = None
    # The rest is only for a cautious design. This question would settle its guess.
    question: str = ""
    guessed_groups: str = ""  # what they are, if the order of the rows gave them
    are_copies_near: bool = False  # and not all exact
    # Stretches of rows that are too few to be groups. Only what varies within them
    # counts as a finding.
    batches: Array | None = None

    @property
    def groups(self) -> Array | None:
        """The first factor, for a study that takes only one."""
        return self.factors[0] if self.factors else None

    @property
    def n_groups(self) -> int | None:
        """The number of groups, in the factor that has the fewest."""
        return min((int(codes.max()) + 1 for codes in self.factors), default=None)

    @property
    def clusters(self) -> Sequence[Array]:
        """For each factor, the sets of rows that count as one; empty if none do."""
        if self.series is not None and len(self.factors) < 2:
            return [self.series.runs]
        return self.factors

    @property
    def units(self) -> Sequence[Array]:
        """For each factor, every row's independent unit: a run, a group or itself."""
        return self.clusters or [np.arange(self.n_rows)]

    @cached_property
    def obstacle(self) -> Caution | None:
        """Why no study of these rows can have a verdict, if that is so."""
        return None if self.units[0].any() else one_unit("The study")

    @property
    def unit_name(self) -> str:
        """What a sentence calls the units."""
        if self.series is not None:
            return "runs of successive rows"
        return "groups" if self.factors else "rows"

    @property
    def follows_order(self) -> bool:
        """Whether the order of the rows has given it a series, groups or batches."""
        return bool(self.series or self.guessed_groups or self.batches is not None)

    def rows_in_time(self) -> Array:
        """Return the rows in the order of time. Groups with times follow each other."""
        rows: Array = np.arange(
            self.n_rows, dtype=np.int32 if self.n_rows < 2**31 else np.intp
        )
        if self.time is None:
            return rows
        rows = rows[np.argsort(self.time, kind="stable")]
        if len(self.declared) != 1:
            return rows
        firsts = np.unique(self.declared[0][rows], return_index=True)[1]
        return rows[np.argsort(firsts[self.declared[0][rows]], kind="stable")]

    def places_of_units(self) -> Array:
        """Return each row's group, or else the row, numbered in the order of time."""
        places = np.empty(self.n_rows, dtype=np.intp)
        places[self.rows_in_time()] = np.arange(self.n_rows)
        if len(self.factors) != 1:
            return places
        (groups,) = self.factors
        middles = np.bincount(groups, places) / np.bincount(groups)
        return middles.argsort(kind="stable").argsort()[groups]

    def with_copies(self, copies: Array) -> "Design":
        """Return the design in which the rows that share a code of `copies` are joined.

        Groups that share copies are merged. If that would leave too few of them, as
        when all subjects see the same stimuli, the copies are the only groups.
        """
        n_copies = self.n_rows - int(copies.max()) - 1
        if not n_copies:
            return self
        if len(self.factors) == 1:
            merged = _joined(self.factors[0], copies)
            if merged.max() + 1 >= max((self.n_groups or 0) / 2, MIN_MERGED_GROUPS):
                return replace(self, factors=[merged], n_copies=n_copies)
        # Declared groups have a reading of their own, but guessed ones have no other.
        if self.guessed_groups and 2 * n_copies < self.n_rows:
            return self
        return replace(self, factors=[copies], n_copies=n_copies, guessed_groups="")

    def with_guessed_groups(self, groups: Array, name: str) -> "Design":
        """Return the design whose groups the order of the rows suggests."""
        guessed = replace(self, factors=[groups], guessed_groups=name, n_copies=0)
        return guessed.with_copies(self.factors[0]) if self.n_copies else guessed

    def with_memory(self, overlap: Array, reach: int, min_runs: int) -> "Design":
        """Return the design of a series whose memory fades after `reach` rows."""
        length = max(min(RUN_OVER_REACH * reach, self.n_rows // min_runs), 1)
        units = self.places_of_units()
        sizes = np.bincount(units)
        starts = sizes.cumsum() - sizes
        last = max(self.n_rows // length - 1, 0)  # which takes the rows that are left
        runs = np.unique(np.minimum(starts // length, last), return_inverse=True)[1]
        series = Series(
            self.rows_in_time(), reach, runs.astype(np.int32)[units], overlap
        )
        return replace(self, series=series)

    def describe(self, noun: str = "row") -> str:
        """Say what the rows are taken to be, as "400 rows in order"."""
        rows = f"{self.n_rows:,} {noun}{'s' * (self.n_rows != 1)}"
        if not (self.factors or self.follows_order):
            return rows.replace(" ", " independent ", 1)
        counts = " × ".join(f"{codes.max() + 1:,}" for codes in self.factors)
        if self.guessed_groups:
            rows += f" in {counts} {self.guessed_groups}"
        elif self.factors:
            crossed = "crossed " * (len(self.factors) > 1)
            rows += f" in {counts} {crossed}group{'s' * (counts != '1')}"
        near = "near " * self.are_copies_near
        if self.n_copies == 1:
            rows += f" that keep a {near}copy with its original"
        elif self.n_copies:
            rows += f" that keep {self.n_copies:,} {near}copies with their originals"
        if self.batches is not None:
            rows += f", tested within {self.batches.max() + 1} stretches between jumps"
        if self.series is not None:
            rows += ", in order" if self.factors else " in order"
        return rows


def _joined(first: Array, second: Array) -> Array:
    """Return the finest groups that keep those of both factors whole."""
    n_first = first.max() + 1
    size = n_first + second.max() + 1
    edges = sparse.coo_array(
        (np.ones(len(first)), (first, n_first + second)), (size, size)
    )
    return connected_components(edges, directed=False)[1][first].astype(np.intp)


def declared_design(
    n_rows: int, groups: Any, order: Any, *, may_cross: bool = True
) -> Design:
    """Validate a study's ``groups`` and ``order``."""
    factors = check_factors(groups, n_rows)
    if not may_cross:
        refuse_crossed(list(factors))
    levels = _shared_levels(list(factors.values()))
    declared = [codes for _, codes in factors.values()]
    time = _check_order(order, n_rows)
    if time is not None and declared and not np.any(declared):
        declared = levels = []  # a single recording is a plain series
    if time is not None and not declared and n_rows < MIN_ROWS:
        raise ValueError(
            f"A series needs at least {MIN_ROWS} rows, since fewer do not show how far "
            f"its memory reaches; got {n_rows}. If the rows are independent, pass "
            "order=False."
        )
    return Design(
        n_rows,
        declared=declared,
        factors=declared,
        levels=levels,
        names=list(factors),
        has_declared_items=len(factor_columns(groups)) > 1,
        time=time,
        may_be_ordered=not (isinstance(order, bool | np.bool_) and not order),
    )


def _shared_levels(factors: Sequence[tuple[Array, Array]]) -> list[Array]:
    """Return the rows' codes in each factor, which are equal for equal labels."""
    if len(factors) < 2:
        return [codes for _, codes in factors]
    level_of: dict[Any, int] = {}
    levels = []
    for labels, codes in factors:
        of_labels = [
            level_of.setdefault(label, len(level_of)) for label in labels.tolist()
        ]
        levels.append(np.array(of_labels)[codes])
    return levels


def _check_order(order: Any, n_rows: int) -> Array | None:
    """Return each row's time, or None if the user gave none."""
    if order is True or order is np.True_:
        return np.arange(n_rows)
    if np.ndim(order) == 0:
        if order is False or order is np.False_ or str(order) == "auto":
            return None
        raise ValueError(
            f"order must be 'auto', True, False or the time of each row; got {order!r}."
        )
    time = as_array(order)
    if time.ndim != 1:
        raise ValueError(f"order must hold one time for each row, got {time.shape}.")
    check_n_rows(len(time), n_rows, "order")
    if time.dtype.kind in "SUT" or any(isinstance(value, str) for value in time[:1]):
        raise TypeError(
            "order holds strings, whose alphabetical order may not be that of time. "
            "Convert them to numbers or to dates."
        )
    try:
        ranks = np.unique(time, return_inverse=True)[1]
    except TypeError:
        ranks = None
    if ranks is None or (time != time).any():
        raise ValueError("order has missing values; expected a time for each row.")
    return ranks
