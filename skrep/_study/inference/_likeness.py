"""Are two layers more alike than by chance? The draws and p-values of similarity."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from scipy.special import stdtr

from ..._core._linalg import eigh, matmul
from ..._core._moments import centre
from ..._core._rows import map_rows, take_rows
from ..._core._statistics import LayerStatistics
from ..._core._types import Array, Rows
from ..._inputs._dissimilarities import Dissimilarities
from ..design._autocorrelation import MAX_CLASS_COLUMNS
from ..design._design import Design
from ._blocks import blocks_of_units
from ._corrections import Standard
from ._linear_test import LinearTest
from ._products import Columns

# The chance level of a series is a mean over at most this many circular shifts, each of
# which costs one more matrix. They move its rows by at least this share of its length,
# to get past its memory. For a long memory the level is still about 0.03 too low.
MAX_SHIFTS = 19
LEAST_SHIFT = 0.1

# The test of a series takes this many random directions of the layer that is read,
# which bounds the time.
N_READ_COLUMNS = 64


def circular_shifts(design: Design, n_shifts: int) -> Iterator[Array]:
    """Yield orders of the rows that move a series along time, and keep its memory."""
    rows = design.rows_in_time()
    shares = np.linspace(LEAST_SHIFT, 1 - LEAST_SHIFT, min(n_shifts, MAX_SHIFTS))
    for share in shares:
        order = np.empty(len(rows), dtype=np.intp)
        order[rows] = np.roll(rows, round(share * len(rows)))
        yield order


def pvalues_in_order(
    design: Design,
    layers: Sequence[Rows],
    others: Sequence[Sequence[Rows]],
    seed: int,
    given: Rows | None = None,
) -> Array:
    """Return the corrected p-value of each layer with each set of others.

    Shuffles would destroy the memory of a series, and its circular shifts alone lose
    too much at their seam. So this is the linear test of a probe, with the other layers
    as its target, whatever the measure. `given` columns are regressed out after the
    filter, which would otherwise magnify their traces. An undecided cell is NaN.
    Stretches between jumps get that test too, since their sizes differ.
    """
    targets = [
        _sketch(
            np.hstack([_sketch(layer, MAX_CLASS_COLUMNS) for layer in some]),
            MAX_CLASS_COLUMNS,
        )
        for some in others
    ]
    standard = Standard(0.95, n_claims=len(layers) * len(others))
    test = LinearTest(standard, seed)
    for i, layer in enumerate(layers):
        batches = [([(i, j)], Columns(Y, [Y.shape[1]])) for j, Y in enumerate(targets)]
        sketch = _sketch(layer, N_READ_COLUMNS)
        if design.series is not None:
            test.add_series(sketch, design, batches, design.series.rows, given=given)
        else:
            blocks = blocks_of_units(design.units[0], seed)
            all_rows = np.ones(design.n_rows, dtype=bool)
            test.add_units(
                LayerStatistics(sketch), design, batches, blocks, all_rows, given=given
            )
    pvalues = np.full((len(layers), len(others)), np.nan)
    for cell, outcome in test.outcomes.items():
        if not outcome.is_undecided:
            pvalues[cell] = min(outcome.pvalues(test.highest, standard.n_claims)[1], 1)
    return pvalues


def _sketch(layer: Rows, width: int) -> Array:
    """Return a layer in at most `width` random directions, centred and of unit size.

    Principal components would not do: those of a wide series are nearly the same
    sinusoids for any series.
    """
    if isinstance(layer, Dissimilarities):  # classical scaling gives it features
        gram = -0.5 * layer.matrix**2
        gram -= gram.mean(axis=0)
        values, vectors = eigh(gram - gram.mean(axis=1, keepdims=True))
        layer = vectors * np.sqrt(np.maximum(values, 0))
    directions = np.eye(min(layer.shape[1], width))
    if layer.shape[1] > width:
        directions = np.random.default_rng(0).normal(size=(layer.shape[1], width))
    origin = take_rows(layer, np.zeros(1, dtype=int))[0].astype(float)
    sketch = map_rows(partial(_project, origin, directions), layer, directions.shape[1])
    sketch -= sketch.mean(axis=0)
    return sketch / (np.abs(sketch).max() or 1)


def _project(origin: Array, directions: Array, block: Array) -> Array:
    return matmul(centre(block, origin, float), directions)


def is_clear_by_chebyshev(excess: Array, deviation: float, n_draws: int) -> bool:
    """Tell whether Chebyshev's bound gives every cell the draws' least p-value."""
    return bool((excess >= deviation * np.sqrt(excess.size * (1 + n_draws))).all())


def pvalues_over_subjects(excess: Array) -> Array:
    """Return how surely each layer's excess over chance would hold in other subjects.

    `excess` is of shape (n_layers, n_subjects). This is a one-sided t-test, with
    Bonferroni's correction for the layers. A single subject stands only for itself.
    """
    n_layers, n_subjects = excess.shape
    if n_subjects < 2:
        return np.zeros(n_layers)
    errors = excess.std(axis=1, ddof=1) / np.sqrt(n_subjects)
    scores = excess.mean(axis=1) / np.maximum(errors, np.finfo(float).eps)
    return np.minimum(n_layers * stdtr(n_subjects - 1, -scores), 1)
