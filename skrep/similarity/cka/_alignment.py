"""The sums behind linear CKA for many layers: in feature space, or on Gram tiles."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import combinations_with_replacement, pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from ..._core._device import (
    as_type,
    beside,
    device_of,
    is_tensor,
    to_host,
    zeros,
)
from ..._core._linalg import (
    dot_rows,
    lower_gram,
    matmul,
    mirror,
    reciprocal,
    sums_of_squares,
)
from ..._core._memory import check_memory, float64_bytes, memory_limit
from ..._core._moments import Pair, moments_of, standardise
from ..._core._rows import (
    block_size,
    cached_blocks,
    find_remote,
    is_in_memory,
    read,
    reduce_rows,
    row_blocks,
    work_dtype,
)
from ..._core._sparse import SparseRows
from ..._core._types import Array, Matrix, Rows
from ..._core._wide import Standardised
from ._hsic import GramSums

# One task multiplies layers of this total width with as many others.
GROUP_WIDTH = 3072

# The values in one task's tiles, for all layers together, and the rows of a tile.
TILE_SIZE = 2**27
MIN_TILE_ROWS = 64
MAX_TILE_ROWS = 2048

# A task returns its share of GramSums.products and GramSums.diagonal_products, stacked.
Task = Callable[[], Array]


def gram_sums(
    views: Sequence[Rows],
    pairs: Sequence[Pair],
    debiased: bool,
    run: Callable[[list[Task]], Iterable[Array]] | None = None,
) -> GramSums:
    """Return the sums for `pairs` of views, by the route with fewer operations."""
    n = views[0].shape[0]
    if is_faster_in_features(views, pairs):
        self_pairs = [(i, i) for i in range(len(views))]
        plan: Callable[..., list[Task]] = partial(
            _feature_tasks, views, [*self_pairs, *pairs], debiased
        )
    else:
        plan = partial(_tile_tasks, views)

    def add_up(dtype: type[np.floating]) -> GramSums:
        parts = run(plan(dtype)) if run else (task() for task in plan(dtype))
        return GramSums(n, *sum(parts, np.zeros((2, len(views), len(views)))))

    sums = add_up(dtype := work_dtype(*views))
    is_lost = cancels(sums.hsic(debiased).diagonal(), sums.products.diagonal(), dtype)
    return add_up(np.float64) if is_lost else sums


def cancels(debiased: Array, whole: Array, dtype: type[np.floating]) -> bool:
    """Tell whether debiasing took most digits, as when one row has huge values."""
    return dtype == np.float32 and bool((debiased < 0.01 * whole).any())


def is_faster_in_features(views: Sequence[Rows], pairs: Sequence[Pair]) -> bool:
    """Choose between products of columns and tiles of rows, or refuse the job."""
    n = views[0].shape[0]
    widths = [view.shape[1] for view in views]
    in_features = 2 * sum(widths[i] * widths[j] for i, j in pairs)
    in_features += sum(width**2 for width in widths)
    on_tiles = n * (sum(widths) + 64 * len(views))  # storing a tile costs 64 products
    needed = float64_bytes(max(widths) ** 2, n_copies=5)  # tiles always fit
    if find_remote(*views) is not None:
        check_memory(needed, f"CKA on {max(widths):,} columns")
        return True
    return in_features <= on_tiles and needed <= memory_limit()


def products_by_row(
    views: Sequence[Rows], pairs: Sequence[Pair], dtype: type[np.floating]
) -> Array:
    """Return each row's part of `GramSums.products`, of shape (n_pairs, n_rows)."""
    n = views[0].shape[0]
    layers = [UnitLayer.of(view, dtype) for view in views]
    found = np.zeros((len(pairs), n))
    if is_faster_in_features(views, [(i, j) for i, j in pairs if i != j]):
        for sums, (i, j) in zip(found, pairs, strict=True):
            sums[:] = _row_products_in_features(layers[i], layers[j])
        return found
    first, second = np.transpose(pairs)
    for left, right in _tile_edges(n, len(views)):
        tiles = _gram_tiles(layers, left, right)
        if left == right:
            norms = _take_diagonals(tiles)
            found[:, left] += norms[first] * norms[second]
            for tile in tiles:
                mirror(tile)
        else:
            turned = tiles.mT if is_tensor(tiles) else np.ascontiguousarray(tiles.mT)
            found[:, right] += _row_products(turned)[:, first, second].T
        found[:, left] += _row_products(tiles)[:, first, second].T
    return found


def _row_products(tiles: Any) -> Array:
    by_row = tiles.swapaxes(0, 1)
    return to_host(matmul(by_row, by_row.mT))


def _row_products_in_features(a: "UnitLayer", b: "UnitLayer") -> Array:
    width = len(a.mean) + len(b.mean)
    blocks = list(row_blocks(a.values.shape[0], width, at_least=2048))
    cross = zeros((len(a.mean), len(b.mean)), device=device_of(a.values, b.values))
    for block in blocks:
        cross += matmul(a.read(block).T, b.read(block))
    cross = as_type(cross, a.dtype)
    by_block = (
        dot_rows(matmul(a.read(block), cross), beside(b.read(block), cross))
        for block in blocks
    )
    return np.concatenate([to_host(products) for products in by_block])


def _feature_tasks(
    views: Sequence[Rows],
    pairs: Sequence[Pair],
    debiased: bool,
    dtype: type[np.floating],
) -> list[Task]:
    group = np.cumsum([0, *(view.shape[1] for view in views)]) // GROUP_WIDTH
    batches = defaultdict(list)
    for i, j in pairs:
        batches[group[i], group[j]].append((i, j))
    return [
        partial(
            _in_feature_space,
            {i: views[i] for i in sorted({i for pair in batch for i in pair})},
            batch,
            len(views),
            debiased,
            dtype,
        )
        for batch in batches.values()
    ]


def _in_feature_space(
    views: dict[int, Rows],
    pairs: Sequence[Pair],
    n_views: int,
    debiased: bool,
    dtype: type[np.floating],
) -> Array:
    place = {i: k for k, i in enumerate(views)}
    rows = list(views.values())
    local = [(place[i], place[j]) for i, j in pairs]
    moments = moments_of(rows, local, dtype=dtype)
    scale = reciprocal(np.array([moments.spread(k) for k in place.values()]))
    norms = np.zeros((len(rows), len(rows)))
    if debiased:
        job = partial(_norm_products, means=moments.means, scale=scale, dtype=dtype)
        norms = reduce_rows(rows, [(job, None)], partial(np.sum, axis=0))[0]
    sums = np.zeros((2, n_views, n_views))
    for (i, j), (a, b) in zip(pairs, local, strict=True):
        product = moments.products[a, b]
        product *= float(np.sqrt(scale[a]) * np.sqrt(scale[b]))
        whole = float(sums_of_squares(product, axis=1).sum())
        sums[:, i, j] = sums[:, j, i] = whole, norms[a, b]
    return sums


def _norm_products(
    *views: Rows,
    rows: None,
    means: Sequence[Array],
    scale: Array,
    dtype: type[np.floating],
) -> Array:
    """Return the products of the views' squared row norms, summed over rows."""
    norms = np.empty((views[0].shape[0], len(views)))
    for i, view in enumerate(views):
        for block in cached_blocks(view):
            part = standardise(view[block], means[i], np.sqrt(scale[i]), dtype, unit=0)
            norms[block, i] = to_host(sums_of_squares(part, axis=1))
    return matmul(norms.T, norms)


class UnitLayer(NamedTuple):
    """A layer that is read centred, and scaled so that its squares add up to 1."""

    values: Rows
    mean: Array
    scale: float  # on the squares; 0 for a layer with no variance
    dtype: type[np.floating]

    @classmethod
    def of(cls, values: Rows, dtype: type[np.floating]) -> Self:
        """Measure a layer's mean and spread."""
        moments = moments_of([values], [], dtype=dtype)
        spread = moments.spread(0)
        return cls(values, moments.means[0], 1 / spread if spread else 0.0, dtype)

    def read(self, rows: Any = slice(None), columns: Any = slice(None)) -> Matrix:
        """Return a copy of some rows and columns."""
        block = self.values[rows]
        block = (block if is_in_memory(block) else read(block))[:, columns]
        unit = (self.values.shape[0] * len(self.mean)) ** -0.5
        return standardise(
            block, self.mean[columns], np.sqrt(self.scale), self.dtype, unit
        )

    def sparse_tile(self, left: slice, right: slice) -> Array:
        """Return what `_gram_tiles` does, for one sparse layer."""
        scale = np.full(len(self.mean), np.sqrt(self.scale))
        rows = Standardised(self.values, left, self.mean, scale, self.dtype)
        if left == right:
            return rows.lower_gram()
        return rows.products_with(rows._replace(rows=right))


def _tile_edges(n_rows: int, n_layers: int) -> Iterator[tuple[slice, slice]]:
    """Return the rows and columns of the tiles on and above the diagonal."""
    n_values = min(TILE_SIZE, memory_limit() / float64_bytes(1, n_copies=3))
    most = int(np.clip(np.sqrt(n_values / n_layers), MIN_TILE_ROWS, MAX_TILE_ROWS))
    edges = np.linspace(0, n_rows, -(-n_rows // most) + 1).astype(int).tolist()
    strips = [slice(start, stop) for start, stop in pairwise(edges)]
    return combinations_with_replacement(strips, 2)


def _tile_tasks(views: Sequence[Rows], dtype: type[np.floating]) -> list[Task]:
    layers = [UnitLayer.of(view, dtype) for view in views]
    edges = _tile_edges(views[0].shape[0], len(views))
    return [partial(_on_tile, layers, left, right) for left, right in edges]


def _gram_tiles(layers: Sequence[UnitLayer], left: slice, right: slice) -> Matrix:
    """Return one tile of each layer's Gram matrix; on the diagonal, its lower half."""
    shape = (len(layers), left.stop - left.start, right.stop - right.start)
    tiles = zeros(
        shape, layers[0].dtype, device_of(*(layer.values for layer in layers))
    )
    for layer, tile in zip(layers, tiles, strict=True):
        if isinstance(layer.values, SparseRows):
            tile += beside(layer.sparse_tile(left, right), tile)
            continue
        for columns in row_blocks(len(layer.mean), len(tile), at_least=2048):
            part = layer.read(left, columns)
            if left == right:
                lower_gram(part.T, add_to=tile)
            else:
                matmul(part, layer.read(right, columns).T, add_to=tile)
    return tiles


def _take_diagonals(tiles: Matrix) -> Array:
    """Remove the diagonals, which dwarf the rest in a wide layer, and return them."""
    rows = np.arange(tiles.shape[1])
    diagonals = to_host(tiles[:, rows, rows]).astype(float)
    tiles[:, rows, rows] = 0
    return diagonals


def _on_tile(layers: Sequence[UnitLayer], left: slice, right: slice) -> Array:
    """Add up one tile and its mirror image."""
    tiles = _gram_tiles(layers, left, right)
    sums = np.zeros((2, len(layers), len(layers)))
    if left == right:
        norms = _take_diagonals(tiles)
        sums += matmul(norms, norms.T)
    # In float32, a few rows keep the sums short and in the cache.
    step, dtype = 4, layers[0].dtype
    if is_tensor(tiles):
        step = max(block_size(tiles) // (len(tiles) * tiles.shape[2]), 1)
        dtype = np.float64
    for start in range(0, tiles.shape[1], step):
        stop = start + step if left == right else None
        flat = as_type(tiles[:, start : start + step, :stop], dtype).reshape(
            len(layers), -1
        )
        sums[0] += 2 * to_host(matmul(flat, flat.T))
    return sums
