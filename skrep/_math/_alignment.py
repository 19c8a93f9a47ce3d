"""The sums behind linear CKA for many layers: in feature space, or on Gram tiles."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import combinations_with_replacement, pairwise

import numpy as np

from ._cpu._blas import lower_gram, matmul
from ._hsic import GramSums, reciprocal
from ._memory import check_memory, memory_limit
from ._moments import Pair, centre, moments_of
from ._rows import find_remote, reduce_rows, row_blocks, work_dtype
from ._types import Array, Rows

# One task multiplies layers of this total width with as many others.
GROUP_WIDTH = 3072

# The values in one task's tiles, for all layers together, and the most rows of a tile.
TILE_SIZE = 2**27
MAX_TILE_ROWS = 2048

# A task returns its share of GramSums.whole and GramSums.diagonal, stacked.
Task = Callable[[], Array]


def gram_sums(
    views: Sequence[Rows],
    pairs: Sequence[Pair],
    debiased: bool,
    run: Callable[[list[Task]], Iterable[Array]] | None = None,
) -> GramSums:
    """Return the sums for `pairs` of views, by the route with fewer operations."""
    n, widths = views[0].shape[0], [view.shape[1] for view in views]
    own = [(i, i) for i in range(len(views))]
    in_features = 2 * sum(widths[i] * widths[j] for i, j in pairs)
    in_features += sum(width**2 for width in widths)
    on_tiles = n * (sum(widths) + 64 * len(views))  # storing a tile costs 64 products
    needed = 40.0 * max(widths) ** 2  # tiles always fit
    is_better = in_features <= on_tiles and needed <= memory_limit()
    if is_better or find_remote(*views) is not None:
        check_memory(needed, f"CKA on {max(widths):,} columns")
        plan: Callable[..., list[Task]] = partial(
            _feature_tasks, views, [*own, *pairs], debiased
        )
    else:
        plan = partial(_tile_tasks, views)

    def add_up(dtype: type[np.floating]) -> GramSums:
        parts = run(plan(dtype)) if run else (task() for task in plan(dtype))
        return GramSums(n, *sum(parts, np.zeros((2, len(views), len(views)))))

    sums = add_up(dtype := work_dtype(*views))
    # Debiasing can cancel most digits, as when one row has a huge activation.
    cancels = sums.hsic(debiased).diagonal() < 0.01 * sums.whole.diagonal()
    return add_up(np.float64) if dtype == np.float32 and cancels.any() else sums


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
    place, rows = {i: k for k, i in enumerate(views)}, list(views.values())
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
        product *= np.sqrt(scale[a]) * np.sqrt(scale[b])
        whole = np.einsum("ij,ij->", product, product)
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
        for block in row_blocks(view.shape[0], 16 * view.shape[1]):
            part = _unit(view[block], means[i], scale[i], dtype)
            norms[block, i] = np.einsum("ij,ij->i", part, part)
    return matmul(norms.T, norms)


def _unit(block: Rows, mean: Array, scale: float, dtype: type[np.floating]) -> Array:
    """Return centred rows of a layer whose squares add up to 1."""
    part = centre(block, mean, dtype)
    part *= dtype(np.sqrt(scale))
    return part


def _tile_tasks(views: Sequence[Rows], dtype: type[np.floating]) -> list[Task]:
    n, moments = (
        views[0].shape[0],
        [moments_of([view], [], dtype=dtype) for view in views],
    )
    means = [own.means[0] for own in moments]
    scale = reciprocal(np.array([own.spread(0) for own in moments]))
    most = min(int(np.sqrt(TILE_SIZE / len(views))), MAX_TILE_ROWS)
    edges = np.linspace(0, n, -(-n // most) + 1).astype(int)
    strips = [[view[start:stop] for view in views] for start, stop in pairwise(edges)]
    return [
        partial(_on_tile, left, None if left is right else right, means, scale, dtype)
        for left, right in combinations_with_replacement(strips, 2)
    ]


def _on_tile(
    left: Sequence[Rows],
    right: Sequence[Rows] | None,
    means: Sequence[Array],
    scale: Array,
    dtype: type[np.floating],
) -> Array:
    """Add up one tile and its mirror image; without `right` it is on the diagonal."""
    n = left[0].shape[0]
    tiles = np.zeros((len(left), n, (right or left)[0].shape[0]), dtype)
    for i, tile in enumerate(tiles):
        for columns in row_blocks(len(means[i]), n, at_least=2048):
            a, *b = (
                _unit(
                    np.asarray(side[i])[:, columns], means[i][columns], scale[i], dtype
                )
                for side in (left, right)
                if side
            )
            if b:
                matmul(a, b[0].T, add_to=tile)
            else:
                lower_gram(a.T, add_to=tile)
    sums = np.zeros((2, len(left), len(left)))
    if right is None:
        # The diagonal dwarfs the rest in a wide layer, so it is summed apart.
        norms = tiles[:, range(n), range(n)].astype(float)
        tiles[:, range(n), range(n)] = 0
        sums += matmul(norms, norms.T)
    for start in range(0, n, 4):
        stop = None if right else start + 4
        flat = tiles[:, start : start + 4, :stop].reshape(len(left), -1)
        sums[0] += 2 * matmul(flat, flat.T)
    return sums
