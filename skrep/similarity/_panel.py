"""One measure on many pairs of layers, with its permutations and its jackknife."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import combinations_with_replacement, product
from typing import Any, NamedTuple

import numpy as np

from .._core._memory import check_memory
from .._core._moments import Pair
from .._core._progress import progress
from .._core._types import Array, Rows
from .._inputs._arrays import Kinds, RowOrder, check_enough_rows, check_matrix
from .._inputs._labels import groups_of
from .._inputs._layers import Layers, name_layers
from .._study._sweep import run_jobs
from .._study.metrics._metric import N_PARTS
from ._confounds import Confounds
from ._gram_products import ByOrder
from ._measure import Measure


class Grid(NamedTuple):
    """Checked layers, and which of them are a matrix's rows and its columns."""

    layers: list[Any]  # rows, or for some measures `Dissimilarities`
    labels: list[str]  # what errors and cautions call them
    rows: range
    columns: range  # equal to `rows` for one network against itself
    confounds: Confounds | None = None  # which have been regressed out of the layers

    @property
    def n_samples(self) -> int:
        """The number of rows in every layer."""
        return self.layers[0].shape[0]

    @property
    def sides(self) -> tuple[list[Rows], list[Rows]]:
        """The layers of the rows and of the columns; one list twice for one network."""
        first = [self.layers[i] for i in self.rows]
        if self.rows == self.columns:
            return first, first
        return first, [self.layers[j] for j in self.columns]

    def without(self, confounds: Any) -> "Grid":
        """Return the grid of residuals on a user's confounds, if there are any."""
        if confounds is None:
            return self
        width = max(layer.shape[1] for layer in self.layers)
        known = Confounds.read(confounds, self.n_samples, width)
        layers = [known.residuals(layer) for layer in self.layers]
        return self._replace(layers=layers, confounds=known)

    def untied(self) -> "Grid":
        """Return the grid in whose rows no ties between residuals pass for memory."""
        if self.confounds is None:
            return self
        rng = np.random.default_rng(0)
        return self._replace(
            layers=[self.confounds.untied(X, rng) for X in self.layers]
        )

    def pairs(self, is_symmetric: bool) -> list[Pair]:
        """Return the pairs of layers that have to be compared."""
        if is_symmetric and self.rows == self.columns:
            return list(combinations_with_replacement(self.rows, 2))
        return list(product(self.rows, self.columns))

    def arrange(self, pairs: Sequence[Pair], values: Array) -> Array:
        """Turn an entry for each pair into the matrix, mirroring where needed."""
        first, second = np.transpose(pairs)
        matrix = np.empty((len(self.rows), len(self.columns), *values.shape[1:]))
        if self.rows == self.columns:
            matrix[second, first] = values
        matrix[first, second - self.columns.start] = values
        return matrix


def name_sides(layers_a: Any, layers_b: Any) -> dict[str, Layers]:
    """Return the layers of one network or of two, by the names of their arguments."""
    sides = {"layers_a": name_layers(layers_a, "layers_a")}
    if layers_b is not None:
        sides["layers_b"] = name_layers(layers_b, "layers_b")
    return sides


def read_grid(
    sides: Mapping[str, Mapping[str, Any] | Layers],
    measure: Measure,
    *,
    keeps: Kinds = (),
    n_rows: int | None = None,
    row_order: RowOrder | None = None,
) -> Grid:
    """Validate the layers of one network or of two, each under the side's name."""
    layers: list[Rows] = []
    labels = []
    row_order = row_order or RowOrder()
    for side, named in sides.items():
        for name, layer in named.items():
            labels.append(_label(name, side, len(sides)))
            row_order.check(layer, labels[-1])
            if keeps:
                layers.append(
                    check_matrix(layer, labels[-1], n_rows=n_rows, keeps=keeps)
                )
            else:
                layers.append(measure._admit(layer, labels[-1], n_rows))
            n_rows = layers[0].shape[0]
    check_enough_rows(layers[0].shape[0], measure.min_rows)
    sizes = [len(named) for named in sides.values()]
    columns = range(len(layers) - sizes[-1], len(layers))
    return Grid(layers, labels, range(sizes[0]), columns)


def _label(name: str, side: str, n_sides: int) -> str:
    if side == "layers_a" and n_sides == 1:
        return f"layer “{name}”"
    return f"layer {name!r} of {side}" if side else name


class Workers(NamedTuple):
    """How to run the steps of a job."""

    n_jobs: int | None = None
    verbose: bool = False

    def map(
        self, function: Callable[..., Any], items: Iterable[Any], label: str, total: int
    ) -> list[Any]:
        """Return the function of each item. Threads share the prepared layers."""
        arguments = ((item,) for item in progress(items, self.verbose, label, total))
        return run_jobs(function, arguments, self.n_jobs, require="sharedmem")


class Panel:
    """The values of a measure on a grid, for which each layer is prepared once."""

    def __init__(
        self, measure: Measure, grid: Grid, groups: Array | None, workers: Workers
    ) -> None:
        self.measure = measure
        self.grid = grid
        self.groups = groups
        self.workers = workers
        self.pairs = grid.pairs(measure.is_symmetric)
        self.prepared: list[Any] = []

    @property
    def cells(self) -> tuple[Array, Array]:
        """The row and the column of the matrix in which each of `pairs` stands."""
        first, second = np.transpose(self.pairs)
        return first, second - self.grid.columns.start

    def values(self, with_jackknife: bool = False) -> Array:
        """Return the matrix. This runs first, and is told if `jackknife` follows."""
        measure = self.measure
        grid = self.grid
        check_memory(
            sum(measure._kept_memory(*layer.shape) for layer in grid.layers),
            f"Comparing {len(grid.layers)} layers of {grid.n_samples:,} rows",
            "Use fewer layers or rows",
        )
        self.prepared = self.workers.map(
            lambda i: measure._prepare(grid.layers[i], grid.labels[i]),
            range(len(grid.layers)),
            "Preparing",
            len(grid.layers),
        )
        found = self.workers.map(
            self._compare, self.pairs, "Comparing", len(self.pairs)
        )
        return grid.arrange(self.pairs, np.array(found))

    def _compare(self, pair: Pair) -> float:
        a, b = (self.prepared[i] for i in pair)
        return np.nan if a is None or b is None else self.measure.compare(a, b)

    def on(self, grid: Grid) -> "Panel":
        """Return the panel of other layers of the same rows, such as those of twins."""
        return type(self)(self.measure, grid, self.groups, self.workers)

    def values_of(self, grid: Grid, groups: Array | None) -> Array:
        """Return the matrix for shuffled or fewer rows, whose cautions go nowhere."""
        return type(self)(self.measure._for_job(), grid, groups, Workers()).values()

    def exact_chance(self) -> Array | None:
        """Return the matrix's mean over all permutations, if a formula gives it."""
        return None

    def exact_spread(self) -> float | None:
        """Return each cell's deviation over all permutations, if a formula gives it."""
        return None

    def by_order(self) -> ByOrder:
        """Return the matrix as a function of the order of the columns' rows."""
        grid = self.grid
        left = [i for i in grid.rows if self.prepared[i] is not None]
        right = [j for j in grid.columns if self.prepared[j] is not None]
        if not (left and right):
            return lambda order: np.full((len(grid.rows), len(grid.columns)), np.nan)
        compare_all = self.measure._for_job()._by_order(
            [self.prepared[i] for i in left],
            [self.prepared[j] for j in right],
            [grid.layers[j] for j in right],
        )

        cells = np.ix_(np.array(left), np.array(right) - grid.columns.start)

        def matrix(order: Array) -> Array:
            found = np.full((len(grid.rows), len(grid.columns)), np.nan)
            found[cells] = compare_all(order)
            return found

        return matrix

    def jackknife(
        self, rng: np.random.Generator, runs: Array | None
    ) -> tuple[Array, Array]:
        """Return the matrix without each part of the rows in turn, and their sizes.

        The parts are along the last axis. They keep groups whole, or the `runs` of a
        series.
        """
        units = np.arange(self.grid.n_samples) if self.groups is None else self.groups
        units = units if runs is None else runs
        parts = (rng.permutation(units.max() + 1) % N_PARTS)[units]
        sizes = np.bincount(parts)

        def without(part: int) -> Array:
            layers = [layer[parts != part] for layer in self.grid.layers]
            check_enough_rows(len(layers[0]), self.measure.min_rows)
            groups = None if runs is None else groups_of(self.groups, parts != part)
            return self.values_of(self.grid._replace(layers=layers), groups)

        found = self.workers.map(without, range(len(sizes)), "Jackknife", len(sizes))
        return np.stack(found, axis=-1), sizes
