"""Find rows that nearly repeat each other, as paraphrases and noisy repeats do."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse
from scipy.linalg.blas import sgemm
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from sklearn.neighbors import NearestNeighbors

from ..._core._rows import subsample
from ..._core._types import Array, Rows
from ._autocorrelation import MAX_COLUMNS, sample_layer
from ._copies import MIN_COPIED_SHARE, may_coincide

# A near copy is under half as far from a row as its tenth neighbour is, or for larger
# sets its fortieth. In a layer of few dimensions that happens by luck, so it must also
# be closer than all but this share of independent rows are to their nearest.
RANKS = (10, 40)
MAX_DISTANCE_SHARE = 0.5
LUCK = 0.01
# Once there are near copies, missing one does more harm than joining two other rows.
LUCK_ONCE_FOUND = 0.1

# These only bound the time: the columns that are compared, and the rows among which
# and around which copies are looked for first.
N_COLUMNS = 32
N_SCREENED_ROWS = 4096
N_QUERIES = 128
# Many rows are searched within the leaves of a few k-d trees, so that the time stays
# linear in their number.
LEAF_SIZE = 2048
N_TREES = 4


def find_near_copies(layer: Rows, copies: Array | None) -> Array | None:
    """Return a code for each row that its near copies share, or None if they are few.

    Rows that share a code of `copies` count once.
    """
    n_rows = layer.shape[0]
    distinct = None if copies is None else np.unique(copies, return_index=True)[1]
    n_distinct = n_rows if distinct is None else len(distinct)

    def points_of(rows: Array, n_columns: int) -> Array:
        rows = rows if distinct is None else distinct[rows]
        return sample_layer(layer, rows[None], n_columns)[0].astype(np.float32)

    screened = subsample(n_distinct, N_SCREENED_ROWS, np.random.default_rng(0))
    closeness = _closeness_of_copies(points_of(screened, N_COLUMNS))
    # The rows of a sparse layer often agree in a few columns by luck.
    if not (closeness and _closeness_of_copies(points_of(screened, MAX_COLUMNS))):
        return None
    codes = _codes_of_near_rows(points_of(np.arange(n_distinct), N_COLUMNS), *closeness)
    codes = codes if copies is None else codes[copies]
    return None if may_coincide(layer, codes) else codes


def _closeness_of_copies(points: Array) -> tuple[int, float] | None:
    """Return a rank, and a share of its distance within which many rows have a copy."""
    ranks = [rank for rank in RANKS if 4 * rank <= len(points)]
    if not (ranks and points.size):
        return None
    queries = subsample(len(points), N_QUERIES, np.random.default_rng(0))
    distances = _nearest_distances(points, queries, 2 * ranks[-1])
    for rank in ranks:
        share = _share_of_distance(distances, rank, LUCK)
        is_copied = distances[:, 0] < share * distances[:, rank - 1]
        if is_copied.mean() >= MIN_COPIED_SHARE + LUCK:
            return rank, _share_of_distance(distances, rank, LUCK_ONCE_FOUND)
    return None


def _nearest_distances(points: Array, queries: Array, count: int) -> Array:
    """Return the distances from some rows to their nearest others, ascending."""
    lengths = np.square(points).sum(axis=1)
    squares = sgemm(-2, points, points[queries], trans_b=True).T
    squares += lengths
    squares.partition(count)
    nearest = np.sort(squares[:, : count + 1])[:, 1:]
    return np.sqrt(np.maximum(nearest + lengths[queries, None], 0))


def _share_of_distance(distances: Array, rank: int, luck: float) -> float:
    """Return how close a near copy is, as a share of the distance at some rank.

    In m dimensions, doubling the number of neighbours takes 2^(1/m) times the distance.
    That gives m, and from it the share that a nearest neighbour seldom gets under.
    """
    inner, outer = distances[:, rank - 1], distances[:, 2 * rank - 1]
    if not inner.any():
        return 0.0
    inverse_dimension = np.median(np.log2(outer[inner > 0] / inner[inner > 0]))
    return float(min((luck / rank) ** inverse_dimension, MAX_DISTANCE_SHARE))


def _codes_of_near_rows(points: Array, rank: int, share: float) -> Array:
    search = NearestNeighbors(n_neighbors=rank, algorithm="brute")
    pairs = []
    for rows in _leaves(points):
        distances, nearest = search.fit(points[rows]).kneighbors()
        is_near = distances < share * distances[:, -1:]
        pairs.append([rows[is_near.nonzero()[0]], rows[nearest[is_near]]])
    edges = np.hstack(pairs)
    graph = sparse.coo_array((np.ones(edges.shape[1]), edges), (len(points),) * 2)
    return connected_components(graph, directed=False)[1].astype(np.intp)


def _leaves(points: Array) -> Iterator[Array]:
    """Yield sets of rows, such that two rows that are near nearly always share one."""
    if len(points) <= N_TREES * LEAF_SIZE:
        yield np.arange(len(points))
        return
    depth = ((len(points) - 1) // LEAF_SIZE).bit_length()
    rng = np.random.default_rng(0)
    for directions in rng.normal(size=(N_TREES, points.shape[1], depth)):
        tree = KDTree(points @ directions, leafsize=LEAF_SIZE)
        yield from np.array_split(tree.indices, 2**depth)
