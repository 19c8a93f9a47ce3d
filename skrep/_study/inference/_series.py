"""What the linear test does for rows in order: prewhitening and circular shifts.

One filter takes the memory out of the layer and the target, and a trend is
removed from both. Random signs on stretches of the result then allow for variances that
change with time, and circular shifts for the slow memory that the filter leaves. A
finding needs both.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.polynomial.legendre import legvander
from scipy import fft, linalg, sparse
from scipy.signal import fftconvolve

from ..._core._device import to_host
from ..._core._filters import filter_rows
from ..._core._linalg import matmul, reciprocal
from ..._core._moments import centred_copy, standardise
from ..._core._rows import reduce_rows, row_blocks, take_rows
from ..._core._types import Array, Rows
from ..design._autocorrelation import (
    MIN_ROWS,
    less_regression,
    looks_like_a_grid,
    memory_of,
    prewhitening_weights,
    sample_layer,
    sample_stretches,
    shared_memory,
    uncovered,
)
from ._blocks import N_SERIES_BLOCKS, Blocks
from ._products import ALPHAS, Columns, RidgeGeometry, add_up

# More columns of targets than this would take the layer's own memory with them.
MAX_REMOVED_COLUMNS = 4

# Beside given columns, the filter is fitted again this often. That is empirical, for 8
# columns with their splines in 400 rows: one round leaves memory, and more fit noise.
N_REFITS = 2

# A target is a smooth curve if a polynomial of this degree leaves under this share of
# it. "A smooth trend" in the rates needs the degree, and "2 blocks of trials" the
# share.
TREND_DEGREE = 5
MAX_SHARE_BESIDE_CURVE = 0.03

# Of a layer with more values than this, only evenly spaced stretches are tested, since
# each pass has to filter it anew. At 768 units that is 175,000 rows.
MAX_TESTED_VALUES = 2**27

# A longer series is shifted by whole bins of rows, of which it has this many. That
# bounds the memory.
MAX_BINS = 1024
# A shift that leaves a periodic target this much like itself is no other order. Regular
# blocks of trials could otherwise never be found.
MAX_LIKENESS = 0.9

# A cell is undecided if Bartlett's sum between linked blocks is over this after the
# filter. A filter that has done its work is doubted at the second rate. Both are
# empirical, for spatial fields and for many interleaved subjects.
MAX_OVERLAP_LEFT = 0.1
DOUBT_RATE = 0.03


class Prewhitening(NamedTuple):
    """The filter of one layer, for some rows in the order of time."""

    rows: Array
    weights: Array
    is_grid: bool

    @classmethod
    def of(
        cls,
        layer: Rows,
        rows: Array,
        targets: Sequence[Columns],
        given: Rows | None = None,
    ) -> "Prewhitening":
        """Fit the filter to a sample of the layer, less what it holds of a few targets.

        A filter that was fitted to a strong signal would take that signal out.
        """
        share = MAX_TESTED_VALUES / (len(rows) * max(layer.shape[1], 256))
        if share < 1 and share * len(rows) > 10 * layer.shape[1]:
            parts = np.array_split(rows, N_SERIES_BLOCKS)
            rows = np.concatenate([part[: int(share * len(part))] for part in parts])
        stretches = sample_stretches(rows)
        sample = sample_layer(layer, stretches)
        if sample.size and sum(sum(Y.widths) for Y in targets) <= MAX_REMOVED_COLUMNS:
            values = np.hstack([take_rows(Y.rows, stretches.ravel()) for Y in targets])
            left = less_regression(sample, values.astype(float))
            sample = left if np.square(left).mean() > 1e-6 else sample
        is_grid = len(rows) >= MIN_ROWS and looks_like_a_grid(sample)
        weights = prewhitening_weights(sample, len(rows))
        if given is not None:
            covers = take_rows(given, stretches.ravel()).astype(float)
            covers = centred_copy(covers, standardize=True)
            covers = covers.reshape(*stretches.shape, covers.shape[1])
            if uncovered(sample, covers) is not sample:
                weights = _refitted(weights, sample, covers, len(rows))
        return cls(rows, weights, is_grid)

    @property
    def kept_rows(self) -> Array:
        """The rows whose past is long enough to be filtered."""
        return self.rows[len(self.weights) - 1 :]

    def apply(self, X: Rows) -> Rows:
        """Return the `kept_rows` of any array, filtered."""
        some = self.rows[:: -(-len(self.rows) // 64)]
        origin = np.median(take_rows(X, some).astype(float), axis=0)
        return filter_rows(X, self.rows, self.weights, origin)


def _refitted(weights: Array, sample: Array, covers: Array, n_rows: int) -> Array:
    """Return the filter for what some columns leave of a sample.

    The regression and the filter are fitted in turn, as by Cochrane and Orcutt (1949).
    """
    for _ in range(N_REFITS):
        x, z = (
            fftconvolve(each, weights[None, :, None], "valid", axes=1).reshape(
                -1, each.shape[2]
            )
            for each in (sample, covers)
        )
        slopes = linalg.lstsq(z - z.mean(axis=0), x, cond=1e-8)[0]
        weights = prewhitening_weights(sample - covers @ slopes, n_rows)
    return weights


def trends(rows: Array, sides: Array | None, targets: Sequence[Columns]) -> Array:
    """Return the columns of a trend in some rows; with two domains, of one in each.

    It is a line, unless a target is itself a smooth curve. Any other trend would share
    a part of that curve.
    """
    curves = legvander(np.linspace(-1, 1, len(rows), dtype=np.float32), TREND_DEGREE)
    some = slice(None, None, -(-len(rows) // MAX_BINS))
    values = np.hstack([take_rows(Y.rows, rows[some]) for Y in targets]).astype(float)
    left = less_regression(values[None], curves[None, some].astype(float))[0]
    is_curve = (left.var(axis=0) < MAX_SHARE_BESIDE_CURVE * values.var(axis=0)).any()
    time = curves[:, 1:] if is_curve else curves[:, 1:2]
    return (
        time if sides is None else np.column_stack([time, sides, time * sides[:, None]])
    )


def keeps_memory(layer: Rows, Y: Columns, blocks: Blocks) -> list[bool]:
    """Tell for each target whether it shares memory with the layer after the filter."""
    if layer.shape[0] < MIN_ROWS:
        return [False] * len(Y.widths)
    stretches = sample_stretches(np.arange(layer.shape[0]))
    sample = sample_layer(layer, stretches)
    values = take_rows(Y.rows, stretches.ravel()).reshape(*stretches.shape, -1)
    # Two rows share one of these codes if their blocks are the same or neighbours.
    codes = blocks.of_row[stretches]
    unlinked = [codes // 2, (codes + 1) // 2]
    found = []
    for columns in Y.slices:
        target = values[..., columns].astype(float)
        memory = memory_of(target, layer.shape[0])
        overlap = None
        if memory.is_clear:
            overlap = shared_memory(sample, memory, target, unlinked, DOUBT_RATE)
        found.append(overlap is not None and overlap.sum() > MAX_OVERLAP_LEFT)
    return found


def shares_of_shifts(geometry: RidgeGeometry, Y: Columns) -> list[float]:
    """Return for each target the share of its circular shifts that are read as well.

    The statistic is the squared covariance in the metric of a ridge probe. Within a bin
    no row is shifted, so that part is replaced by its mean for white noise.
    """
    n_rows = geometry.layer.shape[0]
    n_bins = min(n_rows, MAX_BINS)
    bins = (np.arange(n_rows) * n_bins // n_rows).astype(np.int16)
    job = partial(_bin_sums, n_bins=n_bins, mean=geometry.mean, scale=geometry.scale)
    ((x, y, crossed, squares),) = reduce_rows(
        [geometry.layer, Y.rows, bins], [(job, None)], add_up
    )
    sizes = np.bincount(bins)[:, None]
    x = geometry.along_axes(x)
    crossed = geometry.along_axes(crossed)
    x_within = geometry.values - (x**2 / sizes).sum(axis=0) / n_rows
    x_spectrum = fft.rfft(x.astype(np.float32), axis=0)

    weights = 1 / (geometry.values[:, None] + ALPHAS)  # (n_axes, n_alphas)
    shrunk = geometry.values[:, None] * weights
    inverse_deviations = reciprocal(np.linalg.norm(shrunk, axis=0))

    def standardised(statistic: Array) -> Array:
        return ((statistic - shrunk.sum(axis=0)) * inverse_deviations).max(axis=-1)

    shares = []
    for columns in Y.slices:
        scale = reciprocal(np.sqrt(squares[columns] * len(squares[columns])))
        means = y[:, columns] / sizes * scale
        spectra = fft.rfft(means.astype(np.float32), axis=0)
        shifted = sum(
            np.square(fft.irfft(x_spectrum * spectrum.conj()[:, None], n_bins, axis=0))
            for spectrum in spectra.T
        )
        y_within = 1 - (means**2 * sizes).sum()
        if n_rows > n_bins:
            shifted = shifted + x_within * y_within * n_rows / (n_rows - n_bins)
        observed = np.square(crossed[columns] * scale[:, None]).sum(axis=0)
        reaches = standardised(matmul(shifted, weights)) >= standardised(
            observed @ weights
        )
        likeness = fft.irfft(np.square(np.abs(spectra)).sum(axis=1), n_bins)
        is_other = np.abs(likeness) < MAX_LIKENESS * likeness[0]
        shares.append(float((reaches & is_other).mean()))
    return shares


def _bin_sums(
    X: Rows, Y: Rows, bins: Array, *, rows: None, n_bins: int, mean: Array, scale: Array
) -> tuple[Array, Array, Array, Array]:
    """Return each bin's sums of x and of y, and the totals of yᵀx and of y²."""
    x_sums = np.zeros((n_bins, X.shape[1]))
    y_sums = np.zeros((n_bins, Y.shape[1]))
    crossed = np.zeros((Y.shape[1], X.shape[1]))
    squares = np.zeros(Y.shape[1])
    for block in row_blocks(X.shape[0], X.shape[1] + Y.shape[1]):
        x = to_host(standardise(X[block], mean, scale, np.float32))
        y = np.asarray(Y[block], dtype=np.float32)
        in_bin = sparse.eye_array(n_bins, dtype=np.float32, format="csc")[
            :, bins[block]
        ]
        x_sums += in_bin @ x
        y_sums += in_bin @ y
        crossed += matmul(y.T, x)
        squares += np.square(y, dtype=float).sum(axis=0)
    return x_sums, y_sums, crossed, squares
