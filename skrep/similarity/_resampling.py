"""What the studies of similarity share: their design, intervals and nulls."""

from collections.abc import Callable, Iterable
from functools import partial
from inspect import signature
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammaln

from .._core._types import Array, Rows
from .._inputs._dissimilarities import ROUNDING, Dissimilarities
from .._inputs._labels import group_leaders
from .._inputs._options import check_option, draw_seed
from .._study._study import Study, no_intervals
from .._study.design._controls import kinds_of_groups, shuffled_rows, swapped_groups
from .._study.design._design import Design
from .._study.design._discovery import designs_of_likeness
from .._study.inference._corrections import Standard, corrected_pvalues
from .._study.inference._evidence import Evidence, jackknife_evidence
from .._study.inference._likeness import circular_shifts, pvalues_in_order
from .._study.inference._verdicts import LASTING_MEMORY
from ..exceptions import Caution
from ._cca import (
    PWCCA,
    SVCCA,
    MeanCCA,
    Procrustes,
    mean_cca,
    procrustes_distance,
    pwcca,
    svcca,
)
from ._gram_products import ByOrder
from ._measure import FunctionMeasure, Measure
from ._pairwise import RBFCKA, RSA, MutualKNN, mutual_knn, rbf_cka, rsa
from ._panel import Grid, Panel, Workers
from .cka._cka import linear_cka
from .cka._linear_panel import LinearMeasure, LinearPanel

MEASURE_OF_FUNCTION: dict[Callable[..., float], Callable[..., Measure]] = {
    linear_cka: LinearMeasure,
    rbf_cka: RBFCKA,
    mean_cca: MeanCCA,
    svcca: SVCCA,
    pwcca: PWCCA,
    procrustes_distance: Procrustes,
    rsa: RSA,
    mutual_knn: MutualKNN,
}
MEASURE_OF_NAME: dict[str, Callable[[], Measure]] = {
    "debiased_cka": partial(LinearMeasure, debiased=True),
    **{function.__name__: measure for function, measure in MEASURE_OF_FUNCTION.items()},
}

# With fewer orders of the groups, no p-value can be 0.05.
MIN_ORDERS = 20
MAX_FIXED_SHARE = 0.2

# Where orders move the confounds, the chance level is a mean over this many, which
# bounds the time.
N_CHANCE_ORDERS = 19

# With fewer rows or groups, the jackknife says too little.
MIN_UNITS_FOR_INTERVAL = 5

MANY_CONFOUNDS = Caution(
    "many_confounds",
    "The confounds have about half as many columns as there are rows, or more, which "
    "leaves too little to permute. The p-values are undecided. Pass fewer confounds.",
)


def find_measure(measure: Any) -> Measure:
    """Return the measure that a user asks for, as a copy that one job has to itself."""
    return _as_measure(measure)._for_job()


def _as_measure(measure: Any) -> Measure:
    if isinstance(measure, Measure):
        return measure
    if not callable(measure):
        return MEASURE_OF_NAME[check_option(measure, "measure", MEASURE_OF_NAME)]()
    function = measure
    options = {}
    if isinstance(measure, partial) and not measure.args:
        function = measure.func
        options = measure.keywords
    for known, measure_class in MEASURE_OF_FUNCTION.items():
        if (
            function is known
            and options.keys() <= signature(measure_class).parameters.keys()
        ):
            return measure_class(**options)
    return FunctionMeasure(measure, None)


def open_panel(measure: Measure, grid: Grid, design: Design, workers: Workers) -> Panel:
    """Return the panel that computes a measure.

    Stretches of an order are no groups to it, so that they change no value.
    """
    kind = LinearPanel if isinstance(measure, LinearMeasure) else Panel
    return kind(
        measure, grid, None if design.guessed_groups else design.groups, workers
    )


def study_of_grid(
    grid: Grid,
    groups: Any,
    order: Any,
    confidence: float | None,
    rng: np.random.Generator,
    residuals: Grid | None = None,
) -> Study:
    """Find how the rows of a grid's layers depend on each other.

    Copies show in the layers as given. Only the memory of their `residuals` matters.
    """
    as_given = compared = grid._replace(layers=list(map(_as_rows, grid.layers)))
    if residuals is not None and residuals.confounds is not None:
        compared = residuals.untied()
    designs = designs_of_likeness(as_given.sides, compared.sides, groups, order)
    return Study.of(designs, Standard(confidence or 0.95), rng)


def _as_rows(layer: Rows) -> Rows:
    """Return a layer, or for dissimilarities those of each row from all the others."""
    return layer.matrix if isinstance(layer, Dissimilarities) else layer


def evidence_of_cells(
    panel: Panel, design: Design, values: Array, rng: np.random.Generator
) -> dict[tuple[int, ...], Evidence]:
    """Return the evidence for each cell that has an interval, or note why none has."""
    measure = panel.measure
    n_rows = panel.grid.n_samples
    n_groups = design.n_groups
    runs = design.clusters[0] if design.series or design.guessed_groups else None
    if (n_groups or n_rows) < MIN_UNITS_FOR_INTERVAL:
        units = "groups" if n_groups else "rows"
        return _no_intervals(
            measure, f"they need at least {MIN_UNITS_FOR_INTERVAL} {units}."
        )
    try:
        without_parts, sizes = panel.jackknife(rng, runs)
    except ValueError as error:
        return _no_intervals(
            measure, f"the measure fails once some rows are left out: {error}"
        )
    limits = (measure.lowest, measure.highest)
    return {
        cell: jackknife_evidence(value, without_parts[cell], sizes, limits, n_groups)
        for cell, value in np.ndenumerate(values)
        if np.isfinite(value) and np.isfinite(without_parts[cell]).all()
    }


def _no_intervals(measure: Measure, reason: str) -> dict[tuple[int, ...], Evidence]:
    measure._note(no_intervals(reason))
    return {}


def exact_chance(panel: Panel, design: Design) -> Array | None:
    """Return the chance levels, if a formula gives them for this design."""
    has_formula = not design.follows_order and panel.grid.confounds is None
    return panel.exact_chance() if has_formula else None


def pvalues_of_pairs(
    panel: Panel, design: Design, by_pair: Array, rng: np.random.Generator
) -> Array:
    """Return the corrected p-value of each of a panel's pairs.

    `by_pair` holds their values in each of the null's matrices.
    """
    if not design.follows_order:
        alike = by_pair if panel.measure.greater_is_alike else -by_pair
        return corrected_pvalues(alike[0], alike[1:])
    pvalues = series_pvalues(panel, design, rng)[panel.cells]
    return np.where(np.isnan(by_pair[0]), np.nan, pvalues)


def series_pvalues(
    panel: Panel,
    design: Design,
    rng: np.random.Generator,
    *,
    pools_columns: bool = False,
) -> Array:
    """Return the p-values of a series' cells, and note it if some are undecided."""
    first, second = panel.grid.untied().sides
    others = [second] if pools_columns else [[layer] for layer in second]
    confounds = panel.grid.confounds
    given = None if confounds is None else np.asarray(confounds.columns, float)
    pvalues = pvalues_in_order(design, first, others, draw_seed(rng), given)
    if np.isnan(pvalues).any():
        panel.measure._note(LASTING_MEMORY)
    return pvalues


class Null(NamedTuple):
    """What a panel's matrix is when the rows of one side come in other orders."""

    # The matrix for the real order, and then for the others. It is empty if nothing is
    # to be shuffled, or if the groups cannot be.
    matrices: Array
    chance: Array | None


NO_NULL = Null(np.empty(0), None)


def draw_null(
    panel: Panel, design: Design, n_permutations: int, rng: np.random.Generator
) -> Null:
    """Return the matrices of other orders. Those of a series give only its chance."""
    if not n_permutations:
        return NO_NULL
    rows = np.arange(panel.grid.n_samples)
    units = rows if panel.groups is None else panel.groups
    confounds = panel.grid.confounds
    side = panel.grid.columns
    quick = None
    if design.follows_order:
        orders = circular_shifts(design, n_permutations)
    elif (constant := _side_constant_in_unequal_groups(panel, design)) is not None:
        orders = shuffled_rows(len(units), units, n_permutations, rng)
        side = constant
    else:
        batches = None if confounds is None else confounds.batches_of(units)
        kinds = kinds_of_groups(units, batches)
        if panel.groups is not None or confounds is not None:
            panel.measure._cautions += _cautions_about_orders(units, kinds)
            if _log_orders(kinds) < np.log(MIN_ORDERS):
                return NO_NULL
        orders = swapped_groups(units, kinds, n_permutations, rng)
        quick = panel.by_order()

    def run(matrix: ByOrder, orders: Iterable[Array], total: int) -> Array:
        return np.array(panel.workers.map(matrix, orders, "Permuting", total))

    redrawn = partial(_with_side_redrawn, panel, side)
    orders = iter(orders)
    first = list(islice(orders, N_CHANCE_ORDERS))
    moves_confounds = confounds is not None and not all(
        map(confounds.are_kept_by, first)
    )
    if design.follows_order or not moves_confounds:
        all_orders = chain([rows], first, orders)
        matrices = run(quick or redrawn, all_orders, 1 + n_permutations)
        return Null(matrices, matrices[1:].mean(axis=0))
    real = redrawn(rows)
    gain_of = partial(_gain_of_order, panel, side)
    gains = run(gain_of, chain(first, orders), n_permutations)
    if np.isnan(gains[:, ~np.isnan(real)]).any():
        panel.measure._note(MANY_CONFOUNDS)
    chance = run(redrawn, first, len(first)).mean(axis=0)
    return Null(np.array([real, *(real + gains)]), chance)


def _gain_of_order(panel: Panel, side: range, order: Array) -> Array:
    """Return by how much an order of one side raises the matrix, beside confounds.

    The confounds are removed in both orders from both matrices, which then have one
    distribution. This is Guan's (2024) permutation-augmented regression. At a level α
    it guarantees a rate of false findings of at most 2α, and not α.
    """
    confounds = panel.grid.confounds
    assert confounds is not None
    layers = panel.grid.layers
    left = confounds.without_both(layers, order)
    moved = confounds.without_both([layers[i][order] for i in side], order)
    grid = panel.grid._replace(layers=left)
    kept = [left[i] for i in side]
    return _with_side(panel, grid, side, moved) - _with_side(panel, grid, side, kept)


def _side_constant_in_unequal_groups(panel: Panel, design: Design) -> range | None:
    """Return the layers of one side if any group can take their row from any other."""
    grid = panel.grid
    if panel.groups is None or not np.ptp(np.bincount(panel.groups)):
        return None
    if (
        design.n_copies
        and _fixed_share(panel.groups, kinds_of_groups(panel.groups)) <= MAX_FIXED_SHARE
    ):
        return None  # exchanging groups of equal size will do, and is far quicker
    for side in (grid.columns, grid.rows):
        if all(_is_constant_in(panel.groups, grid.layers[i]) for i in side):
            return side
    return None


def _is_constant_in(groups: Array, layer: Rows) -> bool:
    if not isinstance(layer, Dissimilarities):
        return group_leaders(np.asarray(layer), groups) is not None
    sizes = np.abs(layer.matrix)
    return bool(sizes[groups[:, None] == groups].max() <= ROUNDING * sizes.max())


def _with_side_redrawn(panel: Panel, side: range, order: Array) -> Array:
    """Return the matrix with one side's rows in an order, which may repeat some."""
    grid = panel.grid
    layers = [grid.layers[i] for i in side]
    if grid.confounds is None:
        return _with_side(panel, grid, side, [layer[order] for layer in layers])
    return _with_side(panel, grid, side, grid.confounds.redrawn(layers, order))


def _with_side(panel: Panel, grid: Grid, side: range, layers: list[Any]) -> Array:
    """Return the matrix of a grid in which one side has other layers."""
    rows, columns = grid.sides
    rows, columns = (rows, layers) if side is grid.columns else (layers, columns)
    moved = Grid(
        [*rows, *columns],
        [grid.labels[i] for i in (*grid.rows, *grid.columns)],
        range(len(rows)),
        range(len(rows), len(rows) + len(columns)),
    )
    return panel.values_of(moved, panel.groups)


def _cautions_about_orders(groups: Array, kinds: Array) -> list[Caution]:
    """Return a caution if too few groups have another of their size to change with."""
    fixed_share = _fixed_share(groups, kinds)
    if _log_orders(kinds) < np.log(MIN_ORDERS):
        problem = (
            f"which allows {np.exp(_log_orders(kinds)):.0f} orders: too few for a "
            "p-value under 0.05, so it is undecided."
        )
    elif fixed_share > MAX_FIXED_SHARE:
        problem = (
            f"so {fixed_share:.0%} of the rows stay in place. P-values, and chance "
            "levels from permutations, may be too high."
        )
    else:
        return []
    text = (
        f"Only groups of equal size can be exchanged, {problem} "
        "Cut the groups to "
        "equal sizes, or pool each group into one row."
    )
    if np.ptp(kinds) and not np.ptp(np.bincount(groups)):
        text = (
            f"Rows or groups are exchanged only within the batches of confounds, "
            f"{problem} Pass batches that each hold several."
        )
    return [Caution("few_orders", text)]


def _fixed_share(groups: Array, kinds: Array) -> float:
    """Return the share of rows whose group has no other of its kind."""
    return float((np.bincount(kinds)[kinds[groups]] == 1).mean())


def _log_orders(kinds: Array) -> float:
    return float(gammaln(np.bincount(kinds) + 1).sum())
