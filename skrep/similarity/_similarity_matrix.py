"""Any measure of similarity between all the layers of one network, or of two."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product, zip_longest
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from .._core._types import Array, Seed
from .._inputs._arrays import RowOrder
from .._inputs._layers import (
    Layers,
    has_named_layers,
    is_layer_list,
    read_twins,
)
from .._inputs._options import check_int, check_option, check_real, check_rng
from .._results._plots import Scale, mark_warnings, plot_map
from .._results._readings import conclude
from .._results._report import Report
from .._results._style import literal
from .._results._tables import Columns, Table, number, rows_of
from .._study._study import Study
from .._study._sweep import Source, Sweep
from .._study.design._design import Design
from .._study.inference._evidence import tail_for
from .._study.inference._likeness import is_clear_by_chebyshev
from ..exceptions import Caution
from ._measure import Measure
from ._panel import Panel, Workers, name_sides, read_grid
from ._resampling import (
    draw_null,
    evidence_of_cells,
    exact_chance,
    find_measure,
    open_panel,
    pvalues_of_pairs,
    study_of_grid,
)


@dataclass(frozen=True, repr=False, eq=False)
class SimilarityMatrix(Report):
    """The result of `similarity_matrix`. It prints as a table, in a notebook too.

    Each array has the shape (n_rows, n_columns), and is NaN where it was not computed.
    ``table`` and `to_frame` hold them with one row for each pair.

    Attributes
    ----------
    values : ndarray
        The measure of each pair of layers.
    chance : ndarray
        Its mean when the rows of one layer are shuffled, or for a series shifted.
    low : ndarray
        The lower bounds. For debiased CKA they are for its value on unlimited rows. For
        other measures they are for its mean over fresh samples of this size, so compare
        them with `chance`.
    high : ndarray
        The upper bounds. Intervals are not corrected for their number.
    pvalues : ndarray
        The chance of so high a value anywhere in the matrix, if no layers are related.
    untrained : ndarray
        The same measure between untrained twins, on average.
    rows : list of str
        The names of the first network's layers.
    columns : list of str
        The names of the second's.
    measure : str
        What the measure is called.
    limits : tuple of float
        The least and the greatest value that it can take.
    is_distance : bool
        Whether low values mean alike.
    is_one_network : bool
        Whether the layers were compared with themselves.
    confidence : float or None
        The level of the intervals.
    cautions : tuple of Caution
        The warnings that were issued.
    design : str
        What was assumed about the rows.
    undecided : ndarray
        Whether the design allows no p-value, or two readings differ on it. A caution
        says why.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skrep import similarity_matrix
    >>> X = load_iris().data
    >>> result = similarity_matrix(X[:, :2], X[:, 2:], order=False, random_state=0)
    >>> result.low.round(1), result.high.round(1)
    (array([[0.7]]), array([[0.8]]))
    """

    values: Array
    chance: Array
    low: Array
    high: Array
    pvalues: Array
    untrained: Array
    rows: list[str]
    columns: list[str]
    measure: str
    limits: tuple[float, float]
    is_distance: bool
    is_one_network: bool
    confidence: float | None
    cautions: tuple[Caution, ...]
    design: str = field(kw_only=True)
    undecided: Array = field(kw_only=True)

    _value = "value"

    @property
    def matches(self) -> dict[str, str | None]:
        """For each row, the other layer that is most like it; None without values."""
        alike = np.nan_to_num(
            -self.values if self.is_distance else self.values, nan=-np.inf
        )
        if self.is_one_network:
            np.fill_diagonal(alike, -np.inf)
        return {
            name: self.columns[of_row.argmax()] if of_row.max() > -np.inf else None
            for name, of_row in zip(self.rows, alike, strict=True)
        }

    @property
    def table(self) -> dict[str, Array]:
        """The matrices as columns, with a row for each pair of layers."""
        rows, columns = np.transpose(list(product(self.rows, self.columns)))
        matches = self.matches
        return {
            "row": rows,
            "column": columns,
            "value": self.values.ravel(),
            "low": self.low.ravel(),
            "high": self.high.ravel(),
            **self._cautious_column,
            "chance": self.chance.ravel(),
            "pvalue": self.pvalues.ravel(),
            "untrained": self.untrained.ravel(),
            "match": np.array([matches[name] for name in rows]) == columns,
            "undecided": self.undecided.ravel(),
        }

    @property
    def _values(self) -> Array:
        return self.values.ravel()

    def _with_table(self, table: Columns) -> Self:
        columns = {"low": "low", "high": "high", "pvalues": "pvalue"}
        columns["undecided"] = "undecided"
        shape = self.values.shape
        return self._with(
            **{name: table[key].reshape(shape) for name, key in columns.items()}
        )

    def plot(self, ax: Any = None, *, show: str = "values") -> Any:
        """Draw a heat map, in which bright means alike; needs the plot extra.

        Parameters
        ----------
        ax : Axes, default=None
            Where to draw. None makes a new figure.
        show : {"values", "chance", "untrained", "excess"}, default="values"
            What to draw. "excess" is how much more alike the layers are than by chance.
            Small maps of values also print chance in each cell.

        Returns
        -------
        Axes
            The Axes drawn on.
        """
        excess = self.values - self.chance
        options = {
            "values": (self.values, self.measure),
            "chance": (self.chance, f"{self.measure} by chance"),
            "untrained": (self.untrained, f"{self.measure} of untrained twins"),
            "excess": (
                -excess if self.is_distance else excess,
                f"{self.measure} beyond chance",
            ),
        }
        values, label = options[check_option(show, "show", options)]
        if show != "values" and np.isnan(values).all():
            needed = (
                "random_layers" if show == "untrained" else "n_permutations above 0"
            )
            raise ValueError(f"show={show!r} needs {needed}.")
        below = None
        if show == "values" and np.nan_to_num(self.chance).any():
            below = self.chance
            label = f"{label} (chance)"
        is_distance = self.is_distance and show != "excess"
        scale = Scale(literal(label, 60), *self._colour_range(values), is_distance)
        cautious = None
        if show == "values" and self._has_other_values:
            cautious = self.cautious.values
        ax = plot_map(values, below, self.rows, self.columns, scale, ax, cautious)
        mark_warnings(ax, self.table, *np.indices(values.shape).reshape(2, -1))
        return ax

    @property
    def _has_other_values(self) -> bool:
        """Whether a cautious reading has values of its own, as it has with copies."""
        return self.cautious is not None and not np.allclose(
            self.cautious.values, self.values, equal_nan=True
        )

    def _colour_range(self, values: Array) -> tuple[float, float]:
        """Start at 0 unless values lie well below it. End at the measure's limit."""
        finite = np.append(values[np.isfinite(values)], 0)
        lowest = finite.min() if finite.min() < -0.1 * finite.max() else 0.0
        highest = self.limits[1] if np.isfinite(self.limits[1]) else finite.max()
        return float(lowest), float(highest if highest > lowest else lowest + 1)

    def _tables(self) -> list[Table]:
        title = self.measure[:1].upper() + self.measure[1:]
        cells = np.vectorize(number)(self.values).tolist()
        tables = [Table.of_matrix(title, cells, self.rows, self.columns)]
        best = rows_of(self.table, self.table["match"])
        headers = {"row": "layer", "column": "match", "value": "value"}
        headers |= {"cautious_value": "cautious"} if self._has_other_values else {}
        headers |= {
            name: name for name in ("chance", "untrained", "pvalue", "undecided")
        }
        if len(best["row"]):
            tables.append(Table.of("Best matches", best, headers))
        return tables

    def _notes(self) -> list[str]:
        notes = self._design_note()
        if self.is_distance:
            notes.append("Low values mean alike.")
        if not np.isnan(self.low).all():
            notes.append(f"The intervals are at {100 * (self.confidence or 0):g}%.")
        if not np.isnan(self.pvalues).all():
            notes.append("P-values are corrected for the whole matrix.")
        if not self.is_one_network and not np.isnan(self.untrained).all():
            notes.append(
                "Untrained is one network's twin against the other's twin. For twins "
                "against a fixed reference, such as a brain, use "
                "compare_to_reference."
            )
        return [" ".join(notes)] if notes else []


def similarity_matrix(
    layers_a: Any,
    layers_b: Any = None,
    *,
    measure: str | Measure | Callable[[Array, Array], float] = "debiased_cka",
    groups: ArrayLike | None = None,
    order: Any = "auto",
    confounds: Any = None,
    random_layers: Any = None,
    n_permutations: int = 199,
    confidence: float | None = 0.95,
    n_jobs: int | None = None,
    random_state: Seed = None,
    verbose: bool = False,
) -> SimilarityMatrix:
    """Compare every pair of layers, with chance levels, intervals and p-values.

    Parameters
    ----------
    layers_a : mapping of str to array-like of shape (n_samples, ...)
        The layers. A list gets the names "0", "1", ...; one array is one layer.
    layers_b : mapping of str to array-like of shape (n_samples, ...), default=None
        Other layers for the same rows. None compares `layers_a` with themselves.
    measure : str, Measure or callable, default="debiased_cka"
        "debiased_cka", "linear_cka", "rbf_cka", "mean_cca", "svcca", "pwcca",
        "procrustes_distance", "rsa" or "mutual_knn". For other options, pass that
        function in a ``functools.partial``. Any other function gets two 2-D arrays and
        returns a number that is high when they are alike. For a distance, see
        `make_measure`.
    groups : array-like of shape (n_samples,), default=None
        Rows that are not independent. Intervals leave out whole groups, and
        permutations exchange groups: of any size if one side is constant in them, and
        else of equal size. Debiased CKA also leaves out the pairs of rows within a
        group, so that its chance level stays 0. Copies of a row are one group.
    order : "auto", bool or array-like of shape (n_samples,), default="auto"
        As in `probe_layers`. Rows are plainly a series if the leading components of
        both sides wander. For a series, intervals leave out stretches, chance comes
        from circular shifts, and the p-values are of a linear relation.
    confounds : array-like, mapping or DataFrame of n_samples rows, default=None
        What to regress out of every layer first, such as the batch. Floats are
        quantities; integers and strings are categories. Residuals are tied to each
        other, so the chance level then comes from permutations, within the batches.
    random_layers : iterable of mappings, default=None
        The layers of untrained twins. With two networks, pass a twin of the first and
        then one of the second, and so on in turn, or a pair of lists of twins. With one
        network, each twin is compared with itself.
    n_permutations : int, default=199
        The shuffles of the rows behind the p-values, and behind chance levels that have
        no formula. 0 skips them. For the CCA family and for Procrustes, each one costs
        about half as much as the values.
    confidence : float or None, default=0.95
        The level of the two-sided intervals; None skips them. For any measure but
        debiased CKA, they cost 20 times as much as the values.
    n_jobs : int, default=None
        The number of threads. Linear algebra uses all cores anyway.
    random_state : int, Generator or RandomState, default=None
        The source of the permutations, and of the parts that intervals leave out.
    verbose : bool, default=False
        Whether to show progress bars; needs the ``progress`` extra.

    Returns
    -------
    SimilarityMatrix
        The values and their baselines, and which layer matches which.

    See Also
    --------
    compare_similarity : Whether one layer is more like a reference than another is.
    cka_matrix : Linear CKA alone, for layers on disk or on a cluster.

    References
    ----------
    Kornblith, Norouzi, Lee and Hinton (2019). Similarity of Neural Network
    Representations Revisited. ICML.

    Song, Smola, Gretton, Bedo and Borgwardt (2012). Feature Selection via Dependence
    Maximization. JMLR 13.

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import similarity_matrix
    >>> A, B, noise = np.random.default_rng(0).normal(size=(3, 200, 10))
    >>> result = similarity_matrix({"a": A}, {"b": B, "c": A + noise}, random_state=0)
    >>> result.matches, result.pvalues <= 0.05
    ({'a': 'c'}, array([[False,  True]]))
    """
    chosen = find_measure(measure)
    n_permutations = check_int(n_permutations, "n_permutations", 0)
    if confidence is not None:
        confidence = check_real(confidence, "confidence", below=1)
    rng = check_rng(random_state)
    sides = name_sides(layers_a, layers_b)
    names = [list(layers) for layers in sides.values()]
    row_order = RowOrder(groups=groups, order=order, confounds=confounds)
    as_given = read_grid(sides, chosen, row_order=row_order)
    grid = as_given.without(confounds)
    study = study_of_grid(as_given, groups, order, confidence, rng, grid)
    workers = Workers(n_jobs, verbose)

    def measure_layers(reading: Study) -> tuple[Panel, Array]:
        panel = open_panel(chosen._for_reading(), grid, reading.design, workers)
        values = panel.values(with_jackknife=confidence is not None)
        panel.measure._check_layers(grid.layers, grid.labels)
        return panel, values

    measured = study.each(measure_layers)

    def measure_twins(panel: Panel, sides: Mapping[str, Layers], _: Source) -> Array:
        twins = read_grid(sides, panel.measure, n_rows=grid.n_samples)
        return panel.on(twins.without(confounds)).values()

    pairs_of_twins = enumerate(_twins_to_compare(random_layers, names), 1)
    sweeps = study.sweep(
        ((Source("twin", twin=i), pair) for i, pair in pairs_of_twins),
        [partial(measure_twins, panel) for panel, _ in measured],
        n_jobs=1,
    )
    report = partial(_report, names, n_permutations, confidence)
    return conclude(study, study.each(report, measured, sweeps))


def _report(
    names: Sequence[list[str]],
    n_permutations: int,
    confidence: float | None,
    study: Study,
    measured: tuple[Panel, Array],
    twins: Sweep[Array],
) -> SimilarityMatrix:
    """Return the report of one reading, given its panel and values."""
    panel, values = measured
    design = study.design
    jackknife_rng, permutation_rng = map(check_rng, study.rng.integers(2**31, size=2))
    low, high = np.full((2, *values.shape), np.nan)
    if confidence is not None:
        for cell, evidence in evidence_of_cells(
            panel, design, values, jackknife_rng
        ).items():
            _, low[cell], high[cell] = evidence.interval(tail_for(confidence))

    chance, pvalues = _against_chance(
        panel, design, values, n_permutations, permutation_rng
    )
    undecided = np.zeros(values.shape, dtype=bool)
    for cell, pvalue in np.ndenumerate(pvalues) if n_permutations else ():
        undecided[cell] = study.decide({}, rests_on=pvalue).is_undecided

    measure = panel.measure
    return SimilarityMatrix(
        values=values,
        chance=chance,
        low=low,
        high=high,
        pvalues=pvalues,
        untrained=np.mean(twins.of_twins("") or [np.full_like(values, np.nan)], axis=0),
        rows=names[0],
        columns=names[-1],
        measure=measure.title,
        limits=(measure.lowest, measure.highest),
        is_distance=not measure.greater_is_alike,
        is_one_network=len(names) == 1,
        confidence=confidence,
        cautions=tuple(measure._cautions),
        design=design.describe(),
        undecided=undecided & ~np.isnan(values),
    )


def _against_chance(
    panel: Panel,
    design: Design,
    values: Array,
    n_permutations: int,
    rng: np.random.Generator,
) -> tuple[Array, Array]:
    """Return each cell's chance level and p-value, or NaN where it has none."""
    grid = panel.grid
    unknown = np.full_like(values, np.nan)
    chance, deviation = exact_chance(panel, design), panel.exact_spread()
    if (
        n_permutations
        and chance is not None
        and deviation is not None
        and is_clear_by_chebyshev(values - chance, deviation, n_permutations)
    ):
        return chance, np.full_like(values, 1 / (1 + n_permutations))
    null, drawn_chance = draw_null(panel, design, n_permutations, rng)
    if drawn_chance is None:
        return unknown.copy() if chance is None else chance, unknown

    # A symmetric measure of one network has each pair once, whichever is shuffled.
    by_pair = null[:, *panel.cells]
    if chance is None:
        chance = grid.arrange(panel.pairs, drawn_chance[*panel.cells])
    pvalues = pvalues_of_pairs(panel, design, by_pair, rng)
    return chance, grid.arrange(panel.pairs, pvalues)


def _twins_to_compare(
    random_layers: Any, names: Sequence[Sequence[str]]
) -> Iterator[Mapping[str, Layers]]:
    """Yield the sides of each matrix between twins."""
    if random_layers is None:
        return
    if len(names) == 1:
        for count, twin in enumerate(read_twins(random_layers, names[0]), 1):
            yield {f"twin {count}": twin}
        return
    if _is_pair_of_lists(random_layers, names):
        random_layers = _in_turn(*random_layers)
    # A last twin without a partner is compared with the one before it.
    twins = enumerate(read_twins(random_layers, *names), 1)
    partner = None
    for first in twins:
        partner = next(twins, partner)
        if partner is None:
            raise ValueError(
                "random_layers needs a twin for each of the two networks, got one. "
                "Pass [twin_of_a, twin_of_b], made with different seeds."
            )
        yield {f"twin {count}": twin for count, twin in (first, partner)}


def _in_turn(first: Iterable[Any], second: Iterable[Any]) -> Iterator[Any]:
    """Yield a twin of the first network and one of the second, again and again."""
    for pair in zip_longest(first, second):
        if any(twin is None for twin in pair):
            raise ValueError(
                "random_layers must hold equally many twins for the two networks."
            )
        yield from pair


def _is_pair_of_lists(random_layers: Any, names: Sequence[Sequence[str]]) -> bool:
    """Tell a list of twins for each network from one twin of each."""

    def holds_twins(item: Any, layer_names: Sequence[str]) -> bool:
        if not (isinstance(item, list | tuple) and item):
            return isinstance(item, Iterator)
        if has_named_layers(item[0]) or is_layer_list(item[0]):
            return True
        return len(layer_names) == 1 and is_layer_list(
            item
        )  # each twin is a bare array

    is_pair = isinstance(random_layers, list | tuple) and len(random_layers) == 2
    return is_pair and all(map(holds_twins, random_layers, names))
