"""Find the design that the order of a study's rows suggests, and how sure that is."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ..._core._moments import centred_copy
from ..._core._pca import principal_axes
from ..._core._rows import take_rows
from ..._core._types import Array, Rows
from ..._inputs._targets import Target
from ._arrangement import (
    MIN_GROUPS,
    MIN_TURNS,
    length_of_cycle,
    less_means,
    places_of_jumps,
    wanders,
)
from ._autocorrelation import (
    FALSE_ALARM_RATE,
    MIN_ROWS,
    Memory,
    flexible_columns,
    less_regression,
    memory_of,
    sample_layer,
    sample_stretches,
    shared_memory,
    target_columns,
    uncorrelated,
    uncovered,
)
from ._design import Design

# Of many targets, such as voxels, those with the most memory are tried against the
# layers. This bounds the time.
MAX_TRIED_TARGETS = 4
# So many columns of a target, or leading components, are asked whether they wander.
N_COMPONENTS = 3
# Classes linger if neighbours have this correlation. "Classes of one series, cut into
# 20 groups" in the rates needs such classes to be looked at beyond their groups.
MIN_LINGERING = 0.25

# However long its memory, a series is cut into this many runs, since random walks and
# trends would otherwise have too few for any interval. A mean over rows has no second
# test behind it, and so gets fewer and longer ones.
MIN_RUNS = 12
MIN_RUNS_OF_A_MEAN = 6
# Whole cycles are joined into at most this many blocks, so that few pairs are parted
# where the rhythm is broken. More stretches than this are short enough for a series.
MAX_BLOCKS = 32
# Jumps explain only the memory of neighbours, so they need this share of the greatest
# overlap at lag 1. "50 interleaved subjects" in the rates has none there.
MIN_NEIGHBOUR_SHARE = 0.25
# Jumps are looked for in this many evenly spaced rows, which bounds the time.
MAX_SEGMENTED_ROWS = 2048


class Order(NamedTuple):
    """The design that follows the order of the rows."""

    design: Design
    is_plain: bool  # whether the rows are a series beyond doubt


@dataclass(frozen=True, eq=False)
class Suspect:
    """A target that has memory of its own, in a sample of the rows."""

    target: Target
    columns: Array  # the sample, or what given columns leave of it
    memory: Memory
    is_sorted: bool

    @cached_property
    def wanders(self) -> bool:
        """Whether it is a measured series."""
        return self.target.classes is None and _columns_wander(self.columns)

    @cached_property
    def cycle(self) -> int | None:
        """The length of its cycle, if it has one."""
        may_cycle = self.target.repeats and not (self.is_sorted or self.wanders)
        return length_of_cycle(self.columns[0]) if may_cycle else None

    @cached_property
    def changes(self) -> Array:
        """The rows that have another value than the row before."""
        return 1 + np.flatnonzero(np.diff(self.target.first_column))

    def runs_through(self, groups: Array) -> bool:
        """Tell whether it goes its way whatever the groups, as a series does."""
        if self.target.classes is None:
            return self.wanders
        n_within = np.count_nonzero(groups[self.changes] == groups[self.changes - 1])
        lingers = self.memory.by_lag[0] > MIN_LINGERING and n_within >= MIN_TURNS
        return bool(lingers and not self.cycle)


def order_of_probes(
    design: Design,
    layers: Sequence[Rows],
    targets: Sequence[Target],
    domains: Array | None,
    given: Rows | None,
) -> Order | None:
    """Return the order of rows in which some layer and some target share memory."""
    if not _may_have_memory(design):
        return None
    rows = design.rows_in_time()
    stretches = sample_stretches(rows)
    covers = _covers(domains, given, stretches)
    suspects = [
        Suspect(target, columns, memory, _is_in_order(target, rows))
        for target in targets
        for columns in _samples_of_target(target, stretches, covers)
        if (memory := memory_of(columns, design.n_rows)).is_clear
    ]
    # The reach is the targets' alone, so that two networks get the same folds.
    reach = max((suspect.memory.reach for suspect in suspects), default=1)
    sorting = [each.target for each in suspects if each.is_sorted][:MAX_TRIED_TARGETS]
    suspects.sort(key=lambda suspect: -np.square(suspect.memory.by_lag).sum())
    suspects = suspects[:MAX_TRIED_TARGETS]
    if design.declared and design.time is None:  # they are taken at their word
        suspects = [each for each in suspects if each.runs_through(design.declared[0])]

    def explained(suspect: Suspect, rows: Array) -> Array:
        # Rows may be arranged by classes or by set values, but not by a measurement
        # that they are not sorted by.
        arranging = [suspect.target] * suspect.target.repeats + sorting
        return _explained(arranging, domains, rows)

    found = []
    tried = {suspect: explained(suspect, stretches) for suspect in suspects}
    shared = partial(_overlap, design, stretches, len(layers) * len(suspects))
    for number, layer in enumerate(layers if tried else ()):
        for sample in _samples_of_layer(layer, stretches, covers):
            for suspect, columns in tried.items():
                overlap = _overlap_with_target(shared, sample, suspect, columns)
                found += [] if overlap is None else [(overlap, number, suspect)]
    if not found:
        return _declared_series(design, reach, MIN_RUNS)

    overlap, number, suspect = max(found, key=lambda each: each[0].sum())
    series = design.with_memory(overlap, reach, MIN_RUNS)
    measured = next((each for _, _, each in found if each.wanders), None)
    if design.time is not None or design.declared:
        return Order(series, design.time is not None or measured is not None)
    if suspect.cycle and measured is None:
        return Order(_in_whole_cycles(design, suspect.cycle), False)
    explain = partial(explained, suspect)
    of_row = _stretches_between_jumps(layers[number], explain, suspect.changes)
    wandering = None if measured is None else measured.columns
    return _series_or_stretches(design, series, of_row, wandering)


def order_of_likeness(
    design: Design, few: Sequence[Rows], many: Sequence[Rows]
) -> Order | None:
    """Return the order of rows in which a layer of each side has the same memory."""
    if not _may_have_memory(design):
        return None
    stretches = sample_stretches(design.rows_in_time())
    samples = (sample_layer(layer, stretches) for layer in few)
    memories = (memory_of(sample, design.n_rows) for sample in samples if sample.size)
    strongest = max(
        (memory for memory in memories if memory.is_clear),
        key=lambda memory: np.square(memory.by_lag).sum(),
        default=None,
    )
    if strongest is None or strongest.columns is None:
        return _declared_series(design, 1, MIN_RUNS)
    shared = partial(_overlap, design, stretches, len(many))
    found = [
        (overlap, layer)
        for layer in many
        if (overlap := shared(sample_layer(layer, stretches), strongest)) is not None
    ]
    if not found:
        return _declared_series(design, strongest.reach, MIN_RUNS)

    overlap, layer = max(found, key=lambda each: each[0].sum())
    series = design.with_memory(overlap, strongest.reach, MIN_RUNS)
    sides = [
        strongest.columns.reshape(*stretches.shape, -1),
        sample_layer(layer, stretches),
    ]
    components = list(map(_leading_components, sides))
    both_wander = all(map(_columns_wander, components))
    if design.time is not None or design.declared:
        return Order(series, True) if design.time is not None or both_wander else None
    of_row = _stretches_between_jumps(layer, None, np.empty(0, dtype=int))
    return _series_or_stretches(
        design, series, of_row, components[0] if both_wander else None
    )


def order_of_means(design: Design, values: Array) -> Order | None:
    """Return the order of rows whose values have memory.

    A mean is a covariance with a constant, whose memory never fades.
    """
    if not _may_have_memory(design):
        return None
    stretches = sample_stretches(design.rows_in_time())
    sample = sample_layer(values, stretches)
    reach = memory_of(sample, design.n_rows).reach if sample.size else 1
    constant = Memory(np.ones(stretches.shape[1] // 2), 0.0, design.n_rows)
    overlap = _overlap(design, stretches, 1, sample, constant)
    if overlap is None:
        return _declared_series(design, reach, MIN_RUNS_OF_A_MEAN)
    is_plain = design.time is not None or _columns_wander(_leading_components(sample))
    if design.declared and not is_plain:
        return None
    return Order(design.with_memory(overlap, reach, MIN_RUNS_OF_A_MEAN), is_plain)


def _may_have_memory(design: Design) -> bool:
    return design.may_be_ordered and design.n_rows >= MIN_ROWS


def _declared_series(design: Design, reach: int, min_runs: int) -> Order | None:
    """Rows with times and without groups are a series even if they show no memory."""
    if design.time is None or design.declared:
        return None
    return Order(design.with_memory(np.zeros(1), reach, min_runs), True)


def _overlap(
    design: Design,
    stretches: Array,
    n_tests: int,
    sample: Array,
    memory: Memory,
    explained: Array | None = None,
) -> Array | None:
    """Return the memory that a layer's sample shares with a target, if it does."""
    groups = [codes[stretches] for codes in design.factors]
    return shared_memory(sample, memory, explained, groups, FALSE_ALARM_RATE / n_tests)


def _overlap_with_target(
    shared: Callable[..., Array | None],
    sample: Array,
    suspect: Suspect,
    explained: Array,
) -> Array | None:
    """Return a sample's overlap with a target, beyond the part that is `explained`."""
    memory = suspect.memory
    if suspect.cycle:  # alike rows with opposite targets mislead a probe too
        memory = memory._replace(by_lag=np.abs(memory.by_lag))
    if suspect.target.n_classes or not (suspect.is_sorted and sample.size):
        return shared(sample, memory, explained)
    # One trend explains nearly all of any other. Only the rest can show that it is one,
    # however little that is.
    left = less_regression(sample, explained)
    is_left = np.square(left).sum() > 1e-9 * np.square(sample).sum()
    if not is_left or (of_rest := shared(left, memory)) is None:
        return None
    of_all = shared(sample, memory)
    return of_rest if of_all is None else of_all


def _columns_wander(columns: Array) -> bool:
    return any(map(wanders, np.moveaxis(columns, 2, 0)[:N_COMPONENTS]))


def _leading_components(sample: Array) -> Array:
    flat = sample.reshape(-1, sample.shape[2])
    axes = principal_axes(flat, min(N_COMPONENTS, flat.shape[1]))
    return axes.project(flat).reshape(*sample.shape[:2], -1)


def _in_whole_cycles(design: Design, length: int) -> Design:
    n_cycles = design.n_rows // length
    cycles = np.minimum(np.arange(design.n_rows) // length, n_cycles - 1)
    blocks = cycles * min(n_cycles, MAX_BLOCKS) // n_cycles
    return design.with_guessed_groups(blocks, "blocks of whole cycles")


def _stretches_between_jumps(
    layer: Rows, explain: Callable[[Array], Array] | None, changes: Array
) -> Array:
    """Return each row's stretch of a layer, given the rows where a target changes."""
    rows = np.arange(layer.shape[0])
    some = rows[:: -(-len(rows) // MAX_SEGMENTED_ROWS)].copy()
    sample = sample_layer(layer, some[None])
    if explain is not None and sample.size:
        sample = less_regression(sample, explain(some[None]))
    # A jump at a change of the target takes its row, which the sample may have skipped.
    changes = changes[changes <= some[-1]]
    places = some.searchsorted(changes)
    some[places] = changes
    jumps = some[places_of_jumps(sample[0], np.unique(places))]
    return jumps.searchsorted(rows, "right")


def _series_or_stretches(
    design: Design, series: Design, of_row: Array, wandering: Array | None
) -> Order:
    """Choose between a series and a layer's stretches, given any columns that wander.

    Those may do so only because they jump where the layer does.
    """
    n_stretches = int(of_row[-1]) + 1
    assert series.series is not None
    overlap = series.series.overlap
    if n_stretches == 1 or overlap[0] < MIN_NEIGHBOUR_SHARE * overlap.max():
        return Order(series, wandering is not None)
    if wandering is not None:
        sampled = of_row[sample_stretches(np.arange(design.n_rows))]
        is_plain = _columns_wander(less_means(wandering, sampled))
        if is_plain or n_stretches > MAX_BLOCKS:
            return Order(series, is_plain)
    if n_stretches < MIN_GROUPS:
        return Order(replace(design, batches=of_row), False)
    return Order(design.with_guessed_groups(of_row, "stretches between jumps"), False)


def _samples_of_layer(
    layer: Rows, stretches: Array, covers: Array | None
) -> Iterator[Array]:
    """Yield a sample of a layer, and what any columns that hide it leave."""
    sample = sample_layer(layer, stretches)
    yield sample
    if covers is not None and (left := uncovered(sample, covers)) is not sample:
        yield left


def _covers(domains: Array | None, given: Rows | None, rows: Array) -> Array | None:
    """Return the columns whose part in a target the verdict is not about, if any."""
    parts = []
    if domains is not None:
        parts.append(domains[rows][..., None] == np.unique(domains[rows]))
    if given is not None:
        values = take_rows(given, rows.ravel()).astype(float)
        parts.append(centred_copy(values, standardize=True).reshape(*rows.shape, -1))
    if not parts or not 0 < sum(part.shape[2] for part in parts) <= rows.size / 2:
        return None
    return np.concatenate(parts, axis=2, dtype=float)


def _samples_of_target(
    target: Target, stretches: Array, covers: Array | None
) -> Iterator[Array]:
    """Yield a sample of a target, and what some columns leave of it."""
    columns = target_columns(uncorrelated(target), stretches).astype(float)
    if target.is_known is not None:
        is_known = target.is_known[stretches]
        columns[~is_known] = columns[is_known].mean(axis=0) if is_known.any() else 0
    yield columns
    if covers is not None:
        if target.is_known is not None and is_known.any():
            covers = np.where(
                is_known[..., None], covers, covers[is_known].mean(axis=0)
            )
        yield less_regression(columns, covers)


def _explained(targets: Sequence[Target], domains: Array | None, rows: Array) -> Array:
    """Return the columns whose part in a layer is no memory, but an arrangement."""
    parts = [flexible_columns(target, rows) for target in dict.fromkeys(targets)]
    parts.append(np.ones((*rows.shape, 1)))
    if domains is not None:
        indicators = domains[rows][..., None] == np.unique(domains[rows])
        if indicators.shape[2] * parts[0].shape[2] <= rows.size / 4:
            parts += [
                parts[0] * indicators[..., [i]] for i in range(indicators.shape[2])
            ]
        parts.append(indicators[..., : rows.size // 4])
    return np.concatenate(parts, axis=2)


def _is_in_order(target: Target, rows: Array) -> bool:
    """Tell whether each value of a target comes in one stretch, as after sorting."""
    if target.is_angle:  # once around the circle, in either direction
        turns = np.diff(target.as_given[rows])
        return any((sign * turns % (2 * np.pi)).sum() <= 2 * np.pi for sign in (1, -1))
    steps = np.diff(target.values[rows], axis=0)
    if target.classes is None:
        return bool(((steps >= 0).all(axis=0) | (steps <= 0).all(axis=0)).any())
    return bool(np.count_nonzero(steps) < target.n_classes)
