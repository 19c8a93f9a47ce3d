"""Which layer is most like a brain, or any other fixed reference?"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._core._types import Array, Seed
from .._inputs._arrays import RowOrder
from .._inputs._layers import Layers, name_layers, read_twins
from .._inputs._options import check_int, check_real, check_rng
from .._results._plots import Drawing
from .._results._readings import conclude
from .._results._report import ByLayer
from .._results._tables import Columns, columns_of, number
from .._study._study import Study
from .._study._sweep import Source, Sweep
from .._study.design._design import Design
from .._study.inference._corrections import corrected_pvalues
from .._study.inference._effects import ties_with_best
from .._study.inference._evidence import Evidence, over_draws, tail_for
from .._study.inference._likeness import is_clear_by_chebyshev, pvalues_over_subjects
from ..exceptions import Caution
from ._measure import Measure
from ._pairwise import RSA, PairMeasure, centred_ranks
from ._panel import Grid, Panel, Workers, read_grid
from ._resampling import (
    draw_null,
    evidence_of_cells,
    exact_chance,
    find_measure,
    open_panel,
    series_pvalues,
    study_of_grid,
)
from .cka._linear_panel import LinearMeasure


@dataclass(frozen=True, repr=False, eq=False)
class ReferenceReport(ByLayer):
    """The result of `compare_to_reference`. It prints as a table, in a notebook too.

    Attributes
    ----------
    table : dict of str to ndarray of shape (n_layers,)
        A row for each ``layer``.

        - ``value``, from ``low`` to ``high``: the mean over subjects. The interval
          allows for other rows and other subjects, and is not corrected.
        - ``chance`` and ``untrained``: the same for shuffled rows, and the twins' mean.
        - ``pvalue``: how often shuffled rows give a value that stands out as much in
          any layer. With several subjects, it is at least that of a t-test over them.
        - ``best``: whether no layer is clearly more like the references.
        - ``undecided``: the design allows no claim, and a caution says why.
    ceiling : tuple of two floats, or None
        A lower and an upper bound on what a perfect layer would reach: each subject
        against the mean of the others, and of all. It is None for one subject, and for
        measures other than CKA and RSA.
    n_subjects : int
        The number of references.
    n_twins : int
        The number of untrained twins.
    confidence : float
        The level of the intervals and verdicts.
    design : str
        What was assumed about the rows.
    notes : tuple of str
        The sentences that are printed below the table.
    cautions : tuple of Caution
        The warnings that were issued.

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import compare_to_reference
    >>> layer, *subjects = np.random.default_rng(0).normal(size=(4, 60, 10))
    >>> compare_to_reference(layer, subjects).n_subjects
    3
    """

    table: dict[str, Array]
    ceiling: tuple[float, float] | None
    n_subjects: int
    n_twins: int
    confidence: float
    design: str
    notes: tuple[str, ...]
    cautions: tuple[Caution, ...]

    _heading = "Likeness to the reference"
    _value = "value"

    @property
    def _drawing(self) -> Drawing:
        return Drawing(band=self.ceiling)

    def _worded(self, table: Columns) -> Columns:
        at_chance = table["pvalue"] > 1 - self.confidence
        return {**table, "best": table["best"] & ~at_chance}


def compare_to_reference(
    layers: Any,
    references: Any,
    *,
    measure: str | Measure | Callable[[Array, Array], float] = "debiased_cka",
    random_layers: Any = None,
    groups: ArrayLike | None = None,
    order: Any = "auto",
    confounds: Any = None,
    n_permutations: int = 199,
    confidence: float = 0.95,
    n_jobs: int | None = None,
    random_state: Seed = None,
    verbose: bool = False,
) -> ReferenceReport:
    """Compare every layer with some subjects' data, beside twins and the noise ceiling.

    Parameters
    ----------
    layers : mapping of str to array-like of shape (n_samples, ...)
        The layers. A list gets the names "0", "1", ...; one array is one layer.
    references : array-like of shape (n_samples, ...), Dissimilarities, or list of them
        The same rows in one subject, or in each of several. Their widths may differ.
    measure : str, Measure or callable, default="debiased_cka"
        As in `similarity_matrix`. `Dissimilarities` need "rsa", "rbf_cka" or
        "mutual_knn".
    random_layers : mapping, or iterable of mappings, default=None
        The layers of untrained twins, which are compared with the same references.
    groups : array-like of shape (n_samples,), default=None
        Rows that are not independent, as in `similarity_matrix`.
    order : "auto", bool or array-like of shape (n_samples,), default="auto"
        As in `similarity_matrix`.
    confounds : array-like, mapping or DataFrame of n_samples rows, default=None
        What to regress out of every layer and subject, as in `similarity_matrix`.
    n_permutations : int, default=199
        The number of shuffles of the rows, for p-values and chance levels; 0 for none.
    confidence : float, default=0.95
        The level of the two-sided intervals.
    n_jobs : int, default=None
        The number of threads.
    random_state : int, Generator or RandomState, default=None
        The source of the shuffles, and of the parts of the jackknife.
    verbose : bool, default=False
        Whether to show progress bars; needs the ``progress`` extra.

    Returns
    -------
    ReferenceReport
        Each layer's likeness to the references, and the noise ceiling.

    See Also
    --------
    similarity_matrix : Every pair of layers of two networks.

    References
    ----------
    Nili, Wingfield, Walther, Su, Marslen-Wilson and Kriegeskorte (2014). A Toolbox for
    Representational Similarity Analysis. PLoS Computational Biology 10(4).

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import compare_to_reference
    >>> rng = np.random.default_rng(0)
    >>> early, late = rng.normal(size=(2, 60, 10))
    >>> subjects = [late + rng.normal(size=(60, 10)) for _ in range(5)]
    >>> report = compare_to_reference([early, late], subjects, random_state=0)
    >>> report.table["best"], report.ceiling[0] < report.ceiling[1]
    (array([False,  True]), True)
    """
    # Validate.
    chosen = find_measure(measure)
    n_permutations = check_int(n_permutations, "n_permutations", 0)
    confidence = check_real(confidence, "confidence", below=1)
    rng = check_rng(random_state)
    layers = name_layers(layers)
    subjects = name_layers(references, "references")
    row_order = RowOrder(groups=groups, order=order, confounds=confounds)
    sides = {"layers": layers, "references": subjects}
    as_given = read_grid(sides, chosen, row_order=row_order)
    grid = as_given.without(confounds)
    study = study_of_grid(as_given, groups, order, confidence, rng, grid)
    workers = Workers(n_jobs, verbose)

    # Measure the layers and the twins against each subject.
    def measure_layers(reading: Study) -> tuple[Panel, Array]:
        panel = open_panel(chosen._for_reading(), grid, reading.design, workers)
        values = panel.values(with_jackknife=True)
        panel.measure._check_layers(grid.layers, grid.labels)
        return panel, values

    measured = study.each(measure_layers)

    def measure_twin(panel: Panel, twin: Layers, source: Source) -> Array:
        sides = {f"twin {source.twin}": twin, "references": subjects}
        of_twin = read_grid(sides, panel.measure, n_rows=grid.n_samples)
        return panel.on(of_twin.without(confounds)).values().mean(axis=1)

    twins = () if random_layers is None else read_twins(random_layers, list(layers))
    sweeps = study.sweep(
        ((Source("twin", twin=i), twin) for i, twin in enumerate(twins, 1)),
        [partial(measure_twin, panel) for panel, _ in measured],
        n_jobs=1,
    )
    report = partial(_report, layers, n_permutations)
    return conclude(study, study.each(report, measured, sweeps))


def _report(
    layers: Layers,
    n_permutations: int,
    study: Study,
    measured: tuple[Panel, Array],
    sweep: Sweep[Array],
) -> ReferenceReport:
    """Judge the layers, and return the report of one reading."""
    panel, values = measured
    chosen = panel.measure
    design, rng = study.design, study.rng
    confidence = study.standard.confidence
    n_subjects = len(panel.grid.columns)
    sign = 1 if chosen.greater_is_alike else -1
    table = columns_of([layers.columns_for(name) for name in layers])
    table["metric"] = np.full(len(layers), chosen.title)
    table["value"] = values.mean(axis=1)
    table["low"], table["high"], is_best = _intervals(
        evidence_of_cells(panel, design, values, rng), values.shape, confidence, sign
    )
    table["chance"], pvalues = _against_chance(
        panel, design, values, n_permutations, rng
    )
    table["untrained"] = np.mean(
        sweep.of_twins("") or [np.full(len(layers), np.nan)], axis=0
    )
    needed = np.transpose([table["low"], pvalues] if n_permutations else [table["low"]])
    flags = columns_of(
        [
            study.decide({"best": best}, rests_on=numbers).columns()
            for best, numbers in zip(is_best, needed, strict=True)
        ]
    )
    table["pvalue"] = np.where(flags["undecided"], np.nan, pvalues)
    table["best"] = flags["best"]
    table["undecided"] = flags["undecided"] & ~np.isnan(table["value"])

    ceiling = _noise_ceiling(panel)
    cautions = tuple(dict.fromkeys(chosen._cautions))
    units = design.unit_name
    over = (
        f"{units} and {n_subjects} subjects"
        if n_subjects > 1
        else f"{units}, for this one reference"
    )
    notes = [
        f"The {100 * confidence:g}% intervals are over {over}. P-values are corrected "
        "for the table."
    ]
    if ceiling is not None:
        notes.append(
            f"The noise ceiling lies between {number(ceiling[0])} and "
            f"{number(ceiling[1])}."
        )
    if sign < 0:
        notes.append("Low values mean alike.")
    return ReferenceReport(
        table=table,
        ceiling=ceiling,
        n_subjects=n_subjects,
        n_twins=sweep.n_twins,
        confidence=confidence,
        design=design.describe(),
        notes=tuple(notes),
        cautions=cautions,
    )


def _intervals(
    evidence: Mapping[tuple[int, ...], Evidence],
    shape: tuple[int, ...],
    confidence: float,
    sign: int,
) -> tuple[Array, Array, Array]:
    """Return each layer's bounds, and whether it ties with the best."""
    n_layers, n_subjects = shape
    low, high = np.full((2, n_layers), np.nan)
    is_best = np.zeros(n_layers, dtype=bool)
    by_layer = {
        i: [evidence[i, j] for j in range(n_subjects)]
        for i in range(n_layers)
        if all((i, j) in evidence for j in range(n_subjects))
    }
    for i, subjects in by_layer.items():
        _, low[i], high[i] = over_draws(subjects).interval(tail_for(confidence))
    if by_layer:
        is_best[list(by_layer)] = ties_with_best(
            list(by_layer.values()), confidence, sign=sign
        )
    return low, high, is_best


def _against_chance(
    panel: Panel,
    design: Design,
    values: Array,
    n_permutations: int,
    rng: np.random.Generator,
) -> tuple[Array, Array]:
    """Return each layer's chance level and p-value. Subjects are shuffled alike."""
    sign = 1 if panel.measure.greater_is_alike else -1
    chance, deviation = exact_chance(panel, design), panel.exact_spread()
    if n_permutations and chance is not None and deviation is not None:
        # A mean over subjects varies no more than one of them does.
        excess = values - chance
        if is_clear_by_chebyshev(excess.mean(axis=1), deviation, n_permutations):
            least = 1 / (1 + n_permutations)
            return chance.mean(axis=1), pvalues_over_subjects(excess).clip(min=least)

    null, drawn_chance = draw_null(panel, design, n_permutations, rng)
    if drawn_chance is None:
        unknown = np.full(len(panel.grid.rows), np.nan)
        return unknown.copy() if chance is None else chance.mean(axis=1), unknown
    chance = drawn_chance if chance is None else chance
    if not design.follows_order:
        means = sign * null.mean(axis=2)
        over_rows = corrected_pvalues(means[0], means[1:])
    else:
        over_rows = series_pvalues(panel, design, rng, pools_columns=True)[:, 0]
    over_subjects = pvalues_over_subjects(sign * (null[0] - chance))
    return chance.mean(axis=1), np.maximum(over_rows, over_subjects)


def _noise_ceiling(panel: Panel) -> tuple[float, float] | None:
    """Compare each subject with the mean of the others, and with the mean of all."""
    measure, grid = panel.measure, panel.grid
    subjects = range(len(grid.columns))
    if len(subjects) < 2 or not isinstance(measure, LinearMeasure | PairMeasure):
        return None
    if isinstance(measure, RSA):
        ranks = [panel.prepared[j] for j in grid.columns]
        if any(of_subject is None for of_subject in ranks):
            return np.nan, np.nan
        return _ceiling_of_ranks(np.array(ranks))

    # CKA is a cosine, so those between the subjects give any with a mean of them.
    among = Grid(
        [grid.layers[j] for j in grid.columns],
        [grid.labels[j] for j in grid.columns],
        subjects,
        subjects,
    )
    cosines = panel.values_of(among, panel.groups)
    sums = cosines.sum(axis=1)
    lower = (sums - 1) / np.sqrt(sums.sum() - 2 * sums + 1)
    return float(lower.mean()), float((sums / np.sqrt(sums.sum())).mean())


def _ceiling_of_ranks(unit_ranks: Array) -> tuple[float, float]:
    """Return the ceiling of Spearman's correlation, for which mean ranks are ranked."""
    # Twice the centred ranks are whole numbers, so equal sums of them stay tied.
    ranks = np.array([2 * centred_ranks(of_subject) for of_subject in unit_ranks])
    total = ranks.sum(axis=0)

    def correlation(subject: Array, pooled: Array) -> float:
        pooled = centred_ranks(pooled)
        return float(subject @ pooled / (np.linalg.norm(pooled) or np.inf))

    lower = [
        correlation(unit, total - of_subject)
        for unit, of_subject in zip(unit_ranks, ranks, strict=True)
    ]
    return float(np.mean(lower)), correlation(unit_ranks.mean(axis=0), total)
