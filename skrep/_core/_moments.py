"""Counts, means and centred cross-products that merge."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ._device import (
    as_type,
    beside,
    device_of,
    namespace,
    to_host,
    together,
    zeros,
)
from ._linalg import add_all, add_outer, lower_gram, matmul, mirror, sums_of_squares
from ._rows import (
    BLOCKS_PER_CACHE,
    MAX_BLOCK_ROWS,
    cached_blocks,
    read,
    reduce_rows,
    row_blocks,
    work_dtype,
)
from ._sparse import SparseRows
from ._types import Array, Matrix, Rows

Pair = tuple[int, int]

TOO_LARGE = "Values are too large to be squared; rescale the data."


@dataclass(frozen=True, eq=False)
class Moments:
    """The first and second moments of several views of the same rows, in float64.

    Attributes
    ----------
    count : int
        The number of rows with a positive weight.
    weight : float
        Their total weight.
    means : tuple of ndarray of shape (d_i,)
        The column means of each view.
    squares : tuple of ndarray of shape (d_i,)
        The sums of squares about those means; exactly 0 for a constant column.
    products : dict of (i, j) to ndarray or tensor of shape (d_i, d_j)
        The centred cross-products of the pairs of views that were asked for. They lie
        where the rows do.
    extremes : ndarray of shape (2, d_0) or None
        The least and greatest values of the first view's columns, if asked for.
    """

    count: int
    weight: float
    means: tuple[Array, ...]
    squares: tuple[Array, ...]
    products: dict[Pair, Matrix]
    extremes: Array | None = None

    def inverse_scale(self, view: int, *, standardize: bool = True) -> Array:
        """Return 1 / deviation for each column (or just 1), and 0 for dead ones."""
        deviation = np.sqrt(self.squares[view] / self.weight)
        # Variation in the last few bits of a float64 is rounding, not signal.
        live = deviation > 16 * np.finfo(float).eps * np.abs(self.means[view])
        return live / np.where(live & standardize, deviation, 1.0)

    def in_host(self) -> "Moments":
        """Return the same with NumPy's arrays alone, as an estimator stores them."""
        products = {pair: to_host(each) for pair, each in self.products.items()}
        return replace(self, products=products)

    def spread(self, view: int) -> float:
        """Return the sum of squares over all columns, and 0 if they are all dead."""
        return (
            float(self.squares[view].sum()) if self.inverse_scale(view).any() else 0.0
        )


def merge_moments(parts: Sequence[Moments]) -> Moments:
    """Return the moments of all the rows of `parts` together, which may be rough."""
    merged = _merge_roughly(parts)
    products = {}
    for (i, j), product in merged.products.items():
        wide = as_type(product, float)
        products[i, j] = mirror(wide) if i == j else wide
    return replace(merged, products=products)


def _merge_roughly(parts: Sequence[Moments]) -> Moments:
    parts = [part for part in parts if part.count] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    weights = np.array([part.weight for part in parts])[:, None]
    means = []
    squares = []
    gaps = []
    for i, origin in enumerate(parts[0].means):
        # Offsets from one part's mean keep a constant column exactly constant.
        offsets = np.array([part.means[i] - origin for part in parts])
        centre = (weights * offsets).sum(axis=0) / weights.sum()
        gaps.append(np.sqrt(weights) * (offsets - centre))
        means.append(origin + centre)
        squares.append(sum(p.squares[i] for p in parts) + (gaps[i] ** 2).sum(axis=0))
    products = {}
    for i, j in parts[0].products:
        left, *of_parts = together(gaps[i].T, *(part.products[i, j] for part in parts))
        products[i, j] = matmul(left, gaps[j])
        add_all(products[i, j], of_parts, is_lower=i == j)
    count = sum(part.count for part in parts)
    extremes = None
    if all(part.extremes is not None for part in parts):
        extremes = _extremes(np.vstack([np.asarray(part.extremes) for part in parts]))
    weight = float(weights.sum())
    return Moments(count, weight, tuple(means), tuple(squares), products, extremes)


def remove_moments(whole: Moments, part: Moments) -> Moments:
    """Return the moments of the rows of `whole` that are not in `part`.

    A column that varies only in `part` keeps a variance that is rounding, so the result
    must not be used to standardise.
    """
    weight = whole.weight - part.weight
    gaps = [
        part_mean - mean
        for part_mean, mean in zip(part.means, whole.means, strict=True)
    ]
    means = [
        m - gap * part.weight / weight for m, gap in zip(whole.means, gaps, strict=True)
    ]
    factor = part.weight * whole.weight / weight
    squares = [
        np.maximum(total - part_squares - factor * gap**2, 0)
        for total, part_squares, gap in zip(
            whole.squares, part.squares, gaps, strict=True
        )
    ]
    products = {}
    for (i, j), total in whole.products.items():
        products[i, j] = total - part.products[i, j]
        add_outer(products[i, j], -factor * gaps[i], gaps[j])
    count = whole.count - part.count
    return Moments(count, weight, tuple(means), tuple(squares), products)


def _extremes(values: Array) -> Array:
    return np.array([values.min(axis=0), values.max(axis=0)])


def rough_moments(
    views: Sequence[Rows],
    pairs: Sequence[Pair],
    sets: Sequence[Array | None],
    *,
    weights: Array | None = None,
    dtype: Any = None,
    extremes: bool = False,
) -> list[Moments]:
    """Return the moments of each set of rows from one pass, for `merge_moments`.

    They are rough in two ways, which save time and memory. A view's product with itself
    is right only in its lower triangle, and one block's products stay in `dtype`.
    """
    dtype = dtype or work_dtype(*views)
    measure = partial(_measure, pairs=pairs, dtype=dtype, extremes=extremes)
    jobs = [(measure, rows) for rows in sets]
    return reduce_rows([*views, weights], jobs, _merge_roughly)


def moments_of(
    views: Sequence[Rows],
    pairs: Sequence[Pair],
    rows: Array | None = None,
    *,
    weights: Array | None = None,
    dtype: Any = None,
    extremes: bool = False,
) -> Moments:
    """Return the moments of some rows, or of all.

    Blocks are multiplied in `dtype`, which by default follows the views.
    """
    options: dict[str, Any] = {"weights": weights, "dtype": dtype, "extremes": extremes}
    return merge_moments(rough_moments(views, pairs, [rows], **options))


def find_origin(sample: Array) -> tuple[Array, bool]:
    """Return a point near the mean of `sample`, and whether float32 can square it.

    The point is in the sample's working precision, so that subtracting it is exact
    under a large offset, and it equals the value of a constant column.
    """
    gaps = np.subtract(sample, sample[0], dtype=float)
    spread = np.abs(gaps).max(axis=0)
    in_range = (spread == 0) | ((spread > 1e-14) & (spread < 1e14))
    origin = (sample[0] + gaps.mean(axis=0)).astype(work_dtype(sample))
    return origin, bool(in_range.all())


def subtract(block: Rows | Matrix, origin: Array, dtype: Any) -> Matrix:
    """Return ``block - origin`` as `dtype`, rounding only after the subtraction."""
    values = read(block)
    wide = origin.astype(np.promote_types(origin.dtype, dtype), copy=False)
    return as_type(values - beside(wide, values), dtype)


def centre(block: Rows | Matrix, mean: Array, dtype: Any) -> Matrix:
    """Return ``block - mean`` as `dtype`, for a float64 mean that it may not hold."""
    origin = mean.astype(np.promote_types(work_dtype(block), dtype))
    centred = subtract(block, origin, dtype)
    if origin.dtype != mean.dtype:
        centred -= beside((mean - origin).astype(dtype), centred)
    return centred


def standardise(
    block: Rows | Matrix, mean: Array, scale: Any, dtype: Any, unit: float = 1.0
) -> Matrix:
    """Return ``(block - mean) * scale`` as `dtype`; its entries are about `unit`."""
    origin = mean.astype(np.promote_types(work_dtype(block), dtype))
    # What the working precision cannot hold of the mean matters under a large offset.
    rest = ((mean - origin) * scale).astype(dtype)
    has_rest = np.abs(rest).max() > np.finfo(dtype).eps * unit
    found = zeros(block.shape, dtype, device_of(block))
    origin, factors = beside(origin, found), beside(np.asarray(scale, dtype), found)
    for rows in cached_blocks(block):
        standardised = found[rows]
        values = beside(read(block[rows]), found)
        namespace(found).subtract(values, origin, out=standardised)
        standardised *= factors
        if has_rest:
            standardised -= beside(rest, found)
    return found


def centred_copy(X: Rows, *, standardize: bool = False) -> Array:
    """Return X in float64, centred, and without its dead columns."""
    centred = np.array(X, dtype=float)
    mean = centred.mean(axis=0)
    centred -= mean
    centred -= centred.mean(axis=0)  # what the mean lost to rounding under an offset
    squares = sums_of_squares(centred, axis=0)
    if not np.isfinite(squares).all():
        raise ValueError(TOO_LARGE)
    moments = Moments(len(centred), len(centred), (mean,), (squares,), {})
    scale = moments.inverse_scale(0, standardize=standardize)
    if standardize:
        centred *= scale
    return centred if scale.all() else centred[:, scale > 0]


def _measure_apart(
    views: Sequence[Rows],
    weights: Array | None,
    rows: Array,
    dtype: Any,
    extremes: bool,
) -> Moments:
    """Return moments without products, view by view, so that sparse ones stay so."""
    of_rows = np.ones(len(rows)) if weights is None else weights[rows]
    means = []
    squares = []
    for view in views:
        if isinstance(view, SparseRows):
            mean, sums = view[rows].column_moments(of_rows)
        else:
            dense = _measure(
                view, weights, rows=rows, pairs=[], dtype=dtype, extremes=False
            )
            mean, sums = dense.means[0], dense.squares[0]
        means.append(mean)
        squares.append(sums)
    if not all(np.isfinite(sums).all() for sums in squares):
        raise ValueError(TOO_LARGE)
    ends = SparseRows.of(views[0][rows]).extremes() if extremes else None
    return Moments(
        len(rows), float(of_rows.sum()), tuple(means), tuple(squares), {}, ends
    )


def _measure(
    *chunks: Any, rows: Array | None, pairs: Sequence[Pair], dtype: Any, extremes: bool
) -> Moments:
    """Compute the rough moments of some rows; the last of `chunks` is their weights."""
    *views, weights = chunks
    n_rows = views[0].shape[0]
    widths = [view.shape[1] for view in views]
    pool = np.arange(n_rows) if rows is None else rows
    total = float(len(pool))
    chances = None
    if weights is not None:
        rows = pool = pool[weights[pool] > 0]
        total = float(weights[pool].sum())
        chances = weights[pool] / total
    if not len(pool):
        nothing = tuple(np.zeros(width) for width in widths)
        empty = {(i, j): np.zeros((widths[i], widths[j])) for i, j in pairs}
        return Moments(0, 0.0, nothing, nothing, empty)
    if not pairs and SparseRows in map(type, views):
        return _measure_apart(views, weights, pool, dtype, extremes)

    # Products are taken about an origin near the mean and corrected at the end, which
    # is as accurate as centring and needs one pass instead of two.
    sample = np.sort(np.random.default_rng(0).choice(pool, 64, p=chances))
    origins, in_range = zip(
        *(find_origin(np.asarray(view[sample])) for view in views), strict=True
    )
    dtype = dtype if all(in_range) else np.float64
    unit = total / len(pool)  # the mean weight, kept out of the float32 products

    totals: dict[Any, Matrix] = {}
    ends = []
    # Without products, a block is only read, and had better stay in the cache.
    is_cached = not pairs and device_of(*views) is None
    width = sum(widths) * (BLOCKS_PER_CACHE if is_cached else 1)
    at_least = 16 if is_cached else MAX_BLOCK_ROWS
    for block in row_blocks(n_rows, width, rows, at_least=at_least):
        parts = together(
            *(
                subtract(view[block], origin, dtype)
                for view, origin in zip(views, origins, strict=True)
            )
        )
        xp = namespace(parts[0])
        if extremes:
            ends += [xp.min(parts[0], axis=0), xp.max(parts[0], axis=0)]
        roots = xp.ones_like(parts[0][:, :1])
        if weights is not None:
            roots[:, 0] = beside(np.sqrt(weights[block] / unit), roots)
        for i, part in enumerate(parts):
            if weights is not None:
                part *= roots
            _add(totals, ("sums", i), matmul(roots.T, part)[0])
            if (i, i) not in pairs:
                _add(totals, ("squares", i), sums_of_squares(part, axis=0))
        for i, j in dict.fromkeys(pairs):
            product = lower_gram(parts[i]) if i == j else matmul(parts[i].T, parts[j])
            _add(totals, (i, j), product)
        del parts, part  # or two blocks are alive while the next is read

    means = []
    sums = []
    squares = []
    for i, origin in enumerate(origins):
        sums.append(to_host(totals["sums", i]).astype(float))
        raw = totals[i, i].diagonal() if (i, i) in pairs else totals["squares", i]
        squares.append(unit * np.maximum(to_host(raw) - sums[i] ** 2 / len(pool), 0))
        if not np.isfinite(squares[i]).all():
            raise ValueError(TOO_LARGE)
        means.append(origin + sums[i] / len(pool))
    products = {}
    for i, j in dict.fromkeys(pairs):
        product = totals[i, j]
        add_outer(product, -sums[i], sums[j] / len(pool))
        products[i, j] = product if weights is None else unit * as_type(product, float)
    reach = None
    if extremes:
        reach = origins[0] + _extremes(to_host(xp.stack(ends))).astype(float)
    return Moments(len(pool), total, tuple(means), tuple(squares), products, reach)


def _add(totals: dict[Any, Matrix], key: Any, part: Matrix) -> None:
    """Add one block's part to a total, which is in float64 from the second on."""
    if key not in totals:
        totals[key] = part
        return
    totals[key] = as_type(totals[key], float)
    totals[key] += part
