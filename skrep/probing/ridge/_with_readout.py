"""Multiply a ridge fit and its readout into one linear map of logits."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from ..._core._device import device_of
from ..._core._linalg import blas_matmul
from ..._core._types import Array
from .._linear_map import LinearFit
from ._held_out import Cells
from ._readout import (
    NEVER,
    Readout,
    fit_readout,
    sample_of_classes,
)
from ._ridge_search import Search
from ._ridge_solver import least_errors

# A readout chooses between the alpha of the least squared error, and the one that is
# this many steps lower. In the default grid that is a tenth of it.
STEPS_DOWN = np.array([0, 2])

# The held-out outputs of this many columns are found in one pass over their rows.
COLUMNS_AT_ONCE = 128


class ClassSample(NamedTuple):
    """The rows from which the readout of one target learns."""

    target: int
    classes: Array  # the codes of those that have training rows
    shares: Array  # of these classes, in the weight of all training rows
    rows: Array
    codes: Array  # of `rows`, as places in `classes`
    weights: Array  # of `rows`; 1 stands for an independent row


def fit_with_readouts(search: Search, rows: Array, worths: Array) -> list[LinearFit]:
    """Fit each target on the training `rows`, and give those with classes a readout.

    `worths` tells for each target how many independent rows a training row is worth.
    """
    system = search.system
    Y = system.Y
    errors = search.mean_errors()
    chosen = np.zeros(len(worths), int) if errors is None else least_errors(errors)
    samples = [
        _sample(search, number, target.parts[0][:, 0], rows, worths[number])
        for number, target in enumerate(Y.each_target())
        if target.n_classes[0]
    ]
    steps = STEPS_DOWN if max(Y.n_classes) > 2 else STEPS_DOWN[:1]
    choices = np.maximum(chosen - steps[:, None], 0)
    readouts = {}
    for sample, outputs in _held_out_outputs(search, choices, samples):
        best, readouts[sample.target] = fit_readout(
            outputs,
            sample.codes,
            sample.weights,
            sample.shares,
            system.n_live,
            device_of(system.X),
        )
        chosen[sample.target] = choices[best, sample.target]

    fits = system.fit(errors, chosen)
    slices = Y.slices
    for sample in samples:
        number = sample.target
        means = system.moments.means[1][slices[number]]
        fits[number] = _as_logits(fits[number], means, readouts[number], sample.classes)
    return fits


def _sample(
    search: Search, target: int, codes: Array, rows: Array, worth: float
) -> ClassSample:
    """Draw from a target's held-out rows, weighted to stand for all training rows."""
    weights_of = search.system.weights_of
    totals = np.bincount(codes[rows], weights_of(rows))
    classes = np.flatnonzero(totals)
    shares = totals[classes] / totals.sum()
    # The draw follows the order of the training rows, as it does in an estimator's fit.
    rows = rows[search.has_output(target, codes)[rows]]
    rows = rows[sample_of_classes(codes[rows])]
    places = classes.searchsorted(codes[rows])
    weights = weights_of(rows)
    weights = weights * shares[places] / np.bincount(places, weights)[places]
    return ClassSample(
        target, classes, shares, rows, places, weights * worth * len(rows)
    )


def _held_out_outputs(
    search: Search, choices: Array, samples: Sequence[ClassSample]
) -> Iterator[tuple[ClassSample, Array]]:
    """Yield each sample with its outputs, as (n_rows, n_choices, n_classes)."""
    Y = search.system.Y
    widths = Y.widths
    slices = Y.slices
    batches = [
        list(batch)
        for _, batch in groupby(
            samples, lambda sample: slices[sample.target].start // COLUMNS_AT_ONCE
        )
    ]
    all_cells = [
        Cells(
            np.unique(np.concatenate([sample.rows for sample in batch])),
            slice(slices[batch[0].target].start, slices[batch[-1].target].stop),
        )
        for batch in batches
    ]
    all_outputs = search.outputs(np.repeat(choices, widths, axis=1), all_cells)
    for batch, cells, outputs in zip(batches, all_cells, all_outputs, strict=True):
        for sample in batch:
            start = slices[sample.target].start - cells.columns.start
            of_target = outputs[:, :, start : start + widths[sample.target]]
            of_sample = of_target[cells.rows.searchsorted(sample.rows)]
            yield sample, _by_class(of_sample, sample.classes)


def _by_class(outputs: Array, classes: Array) -> Array:
    """Turn outputs for targets of ±1 into those for 0 and 1, with a column a class."""
    if outputs.shape[-1] == 1:
        outputs = np.concatenate([-outputs, outputs], axis=-1)
    return outputs[..., classes] / 2


def _as_logits(
    fit: LinearFit, target_means: Array, readout: Readout, classes: Array
) -> LinearFit:
    """Return the map to logits. Two classes share one column."""
    affine = np.vstack([fit.coef, fit.intercept - target_means])
    logits = np.zeros((len(affine), max(len(target_means), 2)))
    logits[:, classes] = blas_matmul(_by_class(affine, classes), readout.matrix)
    offsets = np.full(logits.shape[1], NEVER)
    offsets[classes] = readout.intercept
    logits[-1] += offsets
    if len(target_means) == 1:
        logits = np.diff(logits)
    return replace(fit, coef=logits[:-1], intercept=logits[-1])
