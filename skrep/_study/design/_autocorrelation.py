"""Do rows depend on their neighbours in time? The one rule for memory.

By Bartlett's formula, the variance of the covariance of two unrelated series is
1 + 2·Σₖ ρₓ(k)·ρᵧ(k) times that of independent rows, where ρ is the autocorrelation at
lag k. So rows are dependent if a layer and a target both have memory, at the same lags.
The sum is taken under triangular windows of doubling widths, as by Newey and West.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, linalg, sparse
from scipy.signal import fftconvolve
from scipy.special import ndtri

from ..._core._linalg import eigh, lower_gram, matmul, reciprocal
from ..._core._moments import centred_copy
from ..._core._rows import row_blocks, spread_columns, take_rows
from ..._core._sparse import SparseRows
from ..._core._types import Array, Rows
from ..._inputs._targets import Target

# A long series is judged by this many stretches of this many rows. That bounds the
# time, and so memory at lags over 512 goes unseen.
N_STRETCHES = 4
STRETCH = 1024
# A wide layer is judged by as many of its columns as give about this many values, which
# bounds the time.
SAMPLE_SIZE = 2**17
MAX_COLUMNS = 256
# If under this share of those values is not 0, they show too little of the layer, as
# for dictionary features. Sums of all its columns are then used.
SPARSE_SHARE = 1 / 16
# Fewer rows than this are too few to estimate an autocorrelation.
MIN_ROWS = 20

# A smaller Bartlett sum is ignored, however surely it is above 0. It adds 6% to a
# variance, which raises a one-sided rate of 5% by half a point.
MIN_OVERLAP = 0.03
# A layer without memory is taken for one with it this often, in a whole study. It is
# low so that independent rows keep their folds and their scores.
FALSE_ALARM_RATE = 0.002
# The target's part must be this many standard errors. They may be few, since it matters
# only where the layer has memory beyond doubt, and a faint drift needs that.
MIN_TARGET_Z = 2.5

# A series alone is tried further if a sum of its autocorrelations passes the first
# number of standard errors, or if their squares or any one of them pass the second. The
# sum finds drifts, and single lags find seasons and interleaved subjects.
MIN_SUM_Z = 2.3
MIN_LAG_Z = 4

# The steps between the rows of a grid repeat by this many standard errors, and both a
# row's neighbours, beside it and above it, have at least this correlation with it. A
# line has at least this many cells. All three are empirical, for smooth fields that are
# listed line by line.
MIN_GRID_Z = 4.5
MIN_GRID_CORRELATION = 0.1
MIN_LINE = 4

# More classes than this are mixed at random into this many columns, which bounds the
# time.
MAX_CLASS_COLUMNS = 32
# The columns of an angle or a place are whitened. With more, that would raise their
# noise above what they share. An axis under this share of the longest is rounding.
MAX_WHITENED_COLUMNS = 4
LEAST_AXIS = 1e-5
# What a layer holds of a quantity is taken to be piecewise linear, with a knot for this
# many rows. Otherwise rows that are sorted by the quantity would seem to have memory.
ROWS_PER_KNOT = 25
MAX_KNOTS = 16
# With a knot for each value, it would also follow subjects who each have their own.
VALUES_PER_KNOT = 3

# Given columns are left in a layer's sample if they leave more of it than this, since
# residuals are tied to each other, which looks like memory.
MAX_UNCOVERED_SHARE = 0.5

# A target's memory ends where its autocorrelation falls under this share of its peak.
# For an AR(1) series that is three time constants.
FADED_SHARE = 0.05
# The prewhitening filter has 2√n lags, up to this many, which bounds the time.
MAX_AR_ORDER = 128


def sample_stretches(rows: Array) -> Array:
    """Return some of a series' rows, as (n_stretches, length)."""
    length = min(len(rows), STRETCH)
    n_stretches = min(-(-len(rows) // STRETCH), N_STRETCHES)
    if len(rows) < n_stretches * length:  # stretches that overlap would count twice
        length = len(rows) // n_stretches
    starts = np.linspace(0, len(rows) - length, n_stretches).astype(int)
    return rows[starts[:, None] + np.arange(length)]


def sample_layer(layer: Rows, stretches: Array, n_columns: int = 0) -> Array:
    """Return some columns of a layer, standardised, as (n_stretches, length, k)."""
    n_columns = n_columns or min(SAMPLE_SIZE // stretches.size, MAX_COLUMNS)
    values = take_rows(
        layer, stretches.ravel(), spread_columns(layer.shape[1], n_columns)
    )
    if layer.shape[1] > n_columns and np.mean(values != 0) < SPARSE_SHARE:
        values = _summed_columns(layer, stretches.ravel(), n_columns)
    values = np.where(np.isfinite(values), values, 0)  # they are refused later
    columns = centred_copy(values, standardize=True)
    return columns.reshape(*stretches.shape, columns.shape[1])


def _summed_columns(layer: Rows, rows: Array, n_sums: int) -> Array:
    """Return some rows with all their columns dealt into a few sums."""
    width = layer.shape[1]
    dealing = sparse.eye_array(n_sums, format="csr")[np.arange(width) % n_sums]
    if isinstance(layer, SparseRows):
        return (layer.matrix[rows] @ dealing).toarray()
    blocks = row_blocks(layer.shape[0], width, rows)
    return np.vstack(
        [take_rows(layer, some).astype(float) @ dealing for some in blocks]
    )


def uncorrelated(target: Target) -> Target:
    """Return a target in which no choice of axes, or of an angle's zero, matters."""
    if target.classes is not None or not 1 < target.width <= MAX_WHITENED_COLUMNS:
        return target
    known = target.values[target.known_rows]
    gaps = (target.values - known.mean(axis=0)) * reciprocal(np.ptp(known, axis=0))
    _, sizes, axes = np.linalg.svd(gaps[target.known_rows], full_matrices=False)
    sizes[sizes < LEAST_AXIS * sizes.max()] = 0
    return replace(target, values=gaps @ axes.T * reciprocal(sizes))


def target_columns(target: Target, rows: Array) -> Array:
    """Return a target's values in some rows, with one more axis for its columns."""
    values = target.values[rows]
    if target.classes is None:
        return values.reshape(*rows.shape, -1) @ class_mixer(target.width)
    return class_mixer(target.n_classes)[values]


def class_mixer(n_columns: int) -> Array:
    """Return the map from a column for each class to a bounded number of columns."""
    if n_columns <= MAX_CLASS_COLUMNS:
        return np.eye(n_columns)
    return np.random.default_rng(0).normal(size=(n_columns, MAX_CLASS_COLUMNS))


class Memory(NamedTuple):
    """The autocorrelation of one series, at the lags 1, 2, ..."""

    by_lag: Array
    # What the variance of `by_lag` would be at each lag, if rows were independent.
    noise: float
    n_rows: int
    # The centred sample, as (n_sampled, n_columns), with a sum of squares of 1.
    columns: Array | None = None

    @property
    def is_clear(self) -> bool:
        """Whether the series has any memory, by its sums or by Box and Pierce."""
        windows = _windows(len(self.by_lag))
        scores = self.by_lag / np.sqrt(self.noise)
        lengths = np.linalg.norm(windows, axis=1)
        sums = (windows * scores).sum(axis=1) / lengths
        squares = (windows * (scores**2 - 1)).sum(axis=1) / (np.sqrt(2) * lengths)
        return bool(
            sums.max() > MIN_SUM_Z or max(squares.max(), scores.max()) > MIN_LAG_Z
        )

    @property
    def reach(self) -> int:
        """The lag at which the memory has faded; all rows if it outlasts the sample."""
        floor = max(FADED_SHARE * self.by_lag.max(), np.sqrt(self.noise))
        lag = int(max(np.cumsum(self.by_lag - floor).argmax(), self.by_lag.argmax()))
        return self.n_rows if lag == len(self.by_lag) - 1 else lag + 1


def memory_of(columns: Array, n_rows: int) -> Memory:
    """Return the memory of an array of shape (n_stretches, length, n_columns)."""
    n_stretches, length, _ = columns.shape
    gaps = columns - columns.mean(axis=(0, 1))
    gaps /= np.abs(gaps).max() or 1
    sums = _autocovariances(gaps)
    # The columns count for less than their number if they go together.
    flat = gaps.reshape(n_stretches * length, -1)
    gram = matmul(flat.T, flat)
    n_columns = gram.trace() ** 2 / np.square(gram).sum() if gram.any() else 1
    total = sums[0] or 1
    noise = 1 / (len(flat) * n_columns)
    return Memory(sums[1:] / total, noise, n_rows, flat / np.sqrt(total))


def _autocovariances(sample: Array) -> Array:
    """Return the sums of products at the lags from 0 to half of a stretch."""
    length = sample.shape[1]
    size = fft.next_fast_len(2 * length, real=True)
    spectrum = fft.rfft(sample, size, axis=1)
    power = (spectrum.real**2 + spectrum.imag**2).sum(axis=(0, 2))
    return fft.irfft(power, size)[: length // 2 + 1]


def shared_memory(
    sample: Array,
    target: Memory,
    explained: Array | None,
    groups: Sequence[Array],
    false_alarm_rate: float,
) -> Array | None:
    """Return ρₓ(k)·ρᵧ(k) at each lag, or None unless its sum is clearly above 0.

    Parameters
    ----------
    sample : ndarray of shape (n_stretches, length, n_columns)
        The layer, as `sample_layer` gives it.
    target : Memory
        That of the target, in the same rows.
    explained : ndarray of shape (n_stretches, length, k) or None
        Columns whose part in the layer is removed first. With those of the target,
        rows that are merely sorted by it show no memory.
    groups : list of ndarray of shape (n_stretches, length)
        The codes of each factor. Only pairs of rows that share no group count.
    false_alarm_rate : float
        How often a layer without memory may be taken for one with it.
    """
    if not sample.size:
        return None
    flat = matmul(sample.reshape(-1, sample.shape[2]), _whitening(sample))
    total = np.square(flat).sum()
    residuals = flat.reshape(sample.shape)
    if explained is not None:
        residuals = less_regression(residuals, explained)
    if np.square(residuals).sum() <= 1e-9 * total:
        return None
    sums, within, n_pairs, variance = _lagged_products(residuals, groups)
    by_lag = sums / total
    overlap = by_lag * target.by_lag

    windows = _windows(len(overlap))
    bartlett_sums = (windows * overlap).sum(axis=1)
    # Rows that are alike within groups make the products across groups go together.
    inflation = 1 + 2 * (windows * np.abs(within / total)).sum(axis=1)
    inflation[0] = 1
    variances = n_pairs * variance / total**2
    layer_noise = (windows**2 * target.by_lag**2 * variances).sum(axis=1)
    # A layer that holds the target shares its luck at each lag, even without memory.
    luck = n_pairs * _squared_covariance(residuals, target) / total
    excess = bartlett_sums - (windows * luck).sum(axis=1)
    if target.columns is not None and variances.any():
        layer_noise *= 1 + min(luck.max() ** 2 / (variances.max() * target.noise), 1)
    target_noise = (windows**2 * by_lag**2 * target.noise).sum(axis=1)
    critical = -ndtri(false_alarm_rate / len(windows))
    is_clear = excess > critical * inflation * np.sqrt(layer_noise)
    is_clear &= bartlett_sums > MIN_TARGET_Z * np.sqrt(target_noise)
    if not is_clear.any() or bartlett_sums.max() < MIN_OVERLAP:
        return None
    window = windows[bartlett_sums.argmax()]
    return (window * overlap)[window > 0]


def _squared_covariance(sample: Array, target: Memory) -> float:
    """Return the sum of the squared covariances between a sample and a target."""
    if target.columns is None:
        return 0.0
    flat = sample.reshape(-1, sample.shape[2])
    return float(np.square(matmul(flat.T, target.columns) / len(flat)).sum())


def less_regression(sample: Array, explained: Array) -> Array:
    """Return a sample less its regression on some columns of the same rows."""
    flat = sample.reshape(-1, sample.shape[2])
    basis = linalg.orth(_with_constant(explained.reshape(len(flat), -1)), 1e-8)
    return (flat - matmul(basis, matmul(basis.T, flat))).reshape(sample.shape)


def uncovered(sample: Array, covers: Array) -> Array:
    """Return a layer's sample, less the part of some columns if that is most of it.

    Such a part would hide the memory of the rest.
    """
    n_rows = sample.shape[0] * sample.shape[1]
    if not (sample.size and 0 < covers.shape[-1] <= n_rows / 2):
        return sample
    left = less_regression(sample, covers)
    share = np.square(left).sum() / np.square(sample).sum()
    return left / np.sqrt(share) if 1e-10 < share < MAX_UNCOVERED_SHARE else sample


def _with_constant(columns: Array) -> Array:
    gaps = columns - columns.mean(axis=0)
    return np.column_stack(
        [gaps / (np.abs(gaps).max(initial=0) or 1), np.ones(len(gaps))]
    )


def _windows(n_lags: int) -> Array:
    """Return triangular weights for the lags 1, 2, ..., as (n_widths, n_lags)."""
    widths = 2 ** np.arange(n_lags.bit_length() + 1)
    return np.maximum(1 - np.arange(n_lags) / widths[:, None], 0)


def _whitening(sample: Array) -> Array:
    """Return the map that whitens a sample, as far as its number of rows allows."""
    X = sample.reshape(-1, sample.shape[2])
    scale = reciprocal(X.std(axis=0))
    values, vectors = eigh(lower_gram(X * scale) / len(X))
    ridge = max(X.shape[1] / len(X), 0.01)
    return scale[:, None] * vectors / np.sqrt(np.maximum(values, 0) + ridge)


def _mapped(sample: Array, matrix: Array) -> Array:
    return matmul(sample.reshape(-1, len(matrix)), matrix).reshape(sample.shape)


def _lagged_products(
    sample: Array, groups: Sequence[Array]
) -> tuple[Array, Array, Array, float]:
    """Return sums over the pairs of rows at each lag.

    They are the inner products across groups, those within groups, and the number of
    pairs across groups. Last comes the variance of one product of independent rows.
    """
    n_stretches, length, _ = sample.shape
    n_lags = length // 2
    flat = sample.reshape(-1, sample.shape[2])
    n_pairs = n_stretches * (length - np.arange(1, n_lags + 1))
    across = _autocovariances(sample)[1:]
    within = np.zeros(n_lags)
    for i, stretch in enumerate(sample.astype(np.float32) if groups else ()):
        is_shared = np.any([codes[i][:, None] == codes[i] for codes in groups], axis=0)
        within += _diagonal_sums(matmul(stretch, stretch.T) * is_shared, n_lags)
        n_pairs -= _diagonal_sums(is_shared, n_lags)
    gram = matmul(flat.T, flat)
    off_diagonal = np.square(gram).sum() - np.square(np.square(flat).sum(axis=1)).sum()
    variance = max(off_diagonal, 0) / (len(flat) * (len(flat) - 1))
    return np.where(n_pairs > 0, across - within, 0), within, n_pairs, variance


def _diagonal_sums(matrix: Array, n_lags: int) -> Array:
    """Return the sums of the first diagonals above a square matrix's main one."""
    padded = np.pad(matrix, [(0, 0), (0, n_lags)])
    bands = sliding_window_view(padded, n_lags + 1, axis=1).diagonal()
    return bands[1:].sum(axis=1)


def flexible_columns(target: Target, rows: Array) -> Array:
    """Return columns that can follow any smooth function of a target, in some rows."""
    values = target.values[rows]
    if target.classes is not None:
        common = np.argsort(-np.bincount(values.ravel()))[: rows.size // 4][
            :MAX_COLUMNS
        ]
        return (values[..., None] == common).astype(float)
    columns = target_columns(target, rows)[..., : rows.size // ROWS_PER_KNOT + 1, None]
    n_knots = np.clip(rows.size // ROWS_PER_KNOT // columns.shape[-2], 1, MAX_KNOTS)
    flat = columns.reshape(rows.size, -1)
    n_knots = min(n_knots, max(len(np.unique(flat[:, 0])) // VALUES_PER_KNOT, 1))
    knots = np.quantile(flat, np.arange(n_knots) / n_knots, axis=0).T
    return np.maximum(columns - knots, 0).reshape(*rows.shape, -1)


def looks_like_a_grid(sample: Array) -> bool:
    """Tell whether rows are the cells of a field, which are listed line by line.

    The step from one row to the next then jumps at the end of each line, and a row is
    like the one a line earlier. No filter in time can take that memory out.
    """
    if not sample.size:
        return False
    steps = np.square(np.diff(sample, axis=1)).sum(axis=2, keepdims=True)
    jumps = memory_of(np.diff(np.log(steps + 1e-6 * steps.mean() + 1e-12), axis=1), 0)
    by_lag = memory_of(sample, 0).by_lag
    line = jumps.by_lag[: len(by_lag) // 2].argmax()
    repeats = jumps.by_lag[line] > MIN_GRID_Z * np.sqrt(jumps.noise)
    # Groups of one size have such jumps too, but their memory only fades with the lag.
    returns = by_lag[line] - by_lag[line // 2] > MIN_GRID_CORRELATION / 2
    is_alike = min(by_lag[0], by_lag[line]) > MIN_GRID_CORRELATION
    return bool(line >= MIN_LINE - 1 and repeats and returns and is_alike)


def prewhitening_weights(sample: Array, n_rows: int) -> Array:
    """Return the filter that takes the memory out of a layer's sample.

    This is Box and Jenkins's prewhitening. The filter leaves the residuals of one
    autoregression of order 2√n, which is fitted to all columns by least squares. It is
    fitted again after whitening by those residuals, so that faint directions count too.
    """
    order = min(int(2 * np.sqrt(n_rows)), n_rows // 8, MAX_AR_ORDER)
    if not (sample.size and order):
        return np.ones(1)
    weights = _autoregression(sample, order)
    residuals = fftconvolve(sample, weights[None, :, None], "valid", axes=1)
    return _autoregression(_mapped(sample, _whitening(residuals)), order)


def _autoregression(sample: Array, order: int) -> Array:
    series = np.hstack(list(sample))  # each stretch gives more columns
    windows = sliding_window_view(matmul(series, series.T), (order + 1, order + 1))
    lagged = windows.diagonal().sum(axis=2)[::-1, ::-1]  # by the lags of two rows
    coefficients = linalg.lstsq(lagged[1:, 1:], lagged[1:, 0], cond=1e-9)[0]
    return np.append(1, -coefficients)
