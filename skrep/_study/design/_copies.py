"""Find rows that are copies of each other. A set of copies counts as one group."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any
from zlib import crc32

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from ..._core._linalg import matmul
from ..._core._moments import centre, centred_copy
from ..._core._rows import map_rows, spread_columns, subsample, take_rows
from ..._core._sparse import SparseRows
from ..._core._types import Array, Rows, Split
from ..._inputs._targets import Target
from ...exceptions import Caution

COPIED_ROWS = Caution(
    "copies",
    "Copies of a row lie on both sides of a fold with the same target, so scores may "
    "be too high and the verdict is undecided. Drop the copies, or keep them together "
    "with groups=. If rows repeat by nature, as words do, give probe_layers types=.",
)

# A verdict is withheld if this share of the scored rows has a copy in training. Noise
# that is repeated with its labels can gain as many points of accuracy.
MIN_COPIED_SHARE = 0.05
# A larger set of copies than this cannot be dealt evenly into folds. It is then left in
# all of them, and the verdict is withheld.
MAX_SET_SHARE = 1 / 8
# Rows that take no more than this many values may be categories, as in an embedding of
# the weekdays, and not copies.
FEW_DISTINCT_ROWS = 20
# Rows of fewer columns than this may be equal by coincidence, as the iris flowers' are.
FEW_COLUMNS = 8
# These sizes of samples only bound the time: the columns that clear most layers of
# copies, the rows of a checksum, and those that give each column's scale.
N_SCREENED_COLUMNS = 16
N_CHECKSUM_ROWS = 16
N_SCALING_ROWS = 128
# Rows are compared along a few random directions, where they lie about 3.5 apart.
N_DIRECTIONS = 4
# Near copies, such as one input in two batches of half precision, lie within one of
# these distances, with next to no other rows within four times that. It takes this many
# rows with a copy to tell such a gap from luck.
NEAR_RADII = 0.1 / 2.0 ** np.arange(13)
MAX_GROWTH_IN_GAP = 1.05
MIN_NEAR_ROWS = 8
# That gap is looked for around this many rows, which bounds the time.
N_SCREENED_ROWS = 1024
# A set of near copies is joined up through each row's nearest few.
N_NEAREST = 6
# In a later layer, rounding may have moved copies apart by this share of the usual
# squared distance between rows.
DRIFTED_SHARE = 0.02
# That is checked on this many pairs, which bounds the time.
MAX_PAIRS = 200


def find_copies(layers: Iterable[Rows]) -> Array | None:
    """Return a code for each row that its copies in all layers share, or None."""
    codes = None
    are_coarse = True
    for layer in layers:
        if codes is None or not _stay_close(layer, codes):
            found = _codes_of_copies(layer)
            if found is None:
                return None
            codes = found if codes is None else _combined(codes, found)
            if codes.max() == len(codes) - 1:
                return None
        are_coarse &= may_coincide(layer, codes)
    return None if are_coarse else codes


def _combined(first: Array, second: Array) -> Array:
    return np.unique(first * (second.max() + 1) + second, return_inverse=True)[1]


def _codes_of_copies(layer: Rows) -> Array | None:
    # A few columns are enough to clear most layers.
    for n_columns in (N_SCREENED_COLUMNS, layer.shape[1]):
        with np.errstate(invalid="ignore"):  # infinity is refused later
            codes = _row_ids(layer, spread_columns(layer.shape[1], n_columns))
        if codes.max() == len(codes) - 1:
            return None
    return codes


def _pairs_of(codes: Array) -> Array:
    """Return each row that has a later copy, and the next such copy, as (2, n)."""
    order = np.argsort(codes, kind="stable")
    is_copy = np.diff(codes[order]) == 0
    return np.array([order[:-1][is_copy], order[1:][is_copy]])


def _stay_close(layer: Rows, codes: Array) -> bool:
    """Tell whether nearly all copies of an earlier layer are near copies in this."""
    rng = np.random.default_rng(0)
    pairs = _pairs_of(codes)
    pairs = pairs[:, subsample(pairs.shape[1], MAX_PAIRS, rng)]
    others = rng.integers(len(codes), size=MAX_PAIRS)
    values = take_rows(
        layer, np.append(pairs, others), spread_columns(layer.shape[1], 256)
    )
    values = centred_copy(np.where(np.isfinite(values), values, 0), standardize=True)
    originals, copies = np.split(values[: pairs.size], 2)
    distances = np.square(originals - copies).sum(axis=1)
    return bool(np.quantile(distances, 0.9) <= DRIFTED_SHARE * 2 * values.shape[1])


def may_coincide(layer: Rows, codes: Array) -> bool:
    """Tell whether a layer is so coarse that equal rows are natural.

    It is if it is narrow or is a code for a few categories, and no one column tells
    the distinct rows apart.
    """
    n_distinct = codes.max() + 1
    if layer.shape[1] >= FEW_COLUMNS and n_distinct > FEW_DISTINCT_ROWS:
        return False
    leaders = np.unique(codes, return_index=True)[1]
    leaders = leaders[subsample(n_distinct, 4096, np.random.default_rng(0))]
    columns = take_rows(layer, leaders, spread_columns(layer.shape[1], 256))
    n_values = 1 + np.count_nonzero(np.diff(np.sort(columns, axis=0), axis=0) != 0, 0)
    if layer.shape[1] == 1 or n_distinct < 4:
        return True
    is_code = np.count_nonzero(n_values > 1) <= max(n_distinct, FEW_COLUMNS)
    return bool(is_code and n_values.max() < 0.95 * len(leaders))


def without_class_points(
    codes: Array | None, targets: Sequence[Target]
) -> Array | None:
    """Return the codes of copies, less those that stand for a whole class.

    One point for a class is what a good layer makes of distinct inputs.
    """
    for target in targets:
        if codes is not None and target.n_classes:
            codes = _without_class_points(codes, target)
    return codes


def targets_go_with(codes: Array, targets: Sequence[Target]) -> bool:
    """Tell whether copies have alike targets, or opposite ones, beyond luck."""
    # In the rows' own order, the successive copies of a template may just alternate.
    rows = np.random.default_rng(0).permutation(len(codes))
    originals, copies = rows[_pairs_of(codes[rows])]
    least = min(0.5, 3 / np.sqrt(max(len(originals), 1)))
    return any(abs(_pair_correlation(t, originals, copies)) > least for t in targets)


def share_across(copies: Array, groups: Array) -> float:
    """Return the share of rows with a copy in another group.

    The largest set of copies is left out, since it may be that of the dead rows.
    """
    in_groups = np.unique(copies * (groups.max() + 1) + groups) // (groups.max() + 1)
    is_spread = np.bincount(in_groups) > 1
    sizes = np.bincount(copies)
    return float(np.sort(sizes[is_spread])[:-1].sum() / len(copies))


def are_types(copies: Array, types: Array) -> bool:
    """Tell whether rows repeat because their types do, as the embeddings of words do.

    Copies then share a type, and the types are no mere categories of them.
    """
    originals, repeats = _pairs_of(copies)
    n_alike = np.count_nonzero(types[originals] == types[repeats])
    n_sets = np.count_nonzero(np.bincount(copies) > 1)
    return bool(n_alike >= 0.75 * len(originals) and 2 * (types.max() + 1) >= n_sets)


def _without_class_points(codes: Array, target: Target) -> Array:
    """Give codes of their own to copies that make up half of a class or more."""
    sizes = np.bincount(codes)[codes]
    class_sizes = np.bincount(target.values)[target.values]
    is_point = (2 * sizes > class_sizes) & (sizes > len(codes) / 200)
    single = np.where(is_point, codes.max() + 1 + np.arange(len(codes)), codes)
    return np.unique(single, return_inverse=True)[1]


def _pair_correlation(target: Target, first: Array, second: Array) -> float:
    """Return how alike a target is within pairs of rows: 0 by chance, and at most 1."""
    if target.is_known is not None:
        are_known = target.is_known[first] & target.is_known[second]
        first, second = first[are_known], second[are_known]
    if not (len(first) and target.varies):
        return 0.0
    known = target.values[target.known_rows]
    a, b = target.values[first], target.values[second]
    if target.classes is None:
        return float(1 - np.square(a - b).mean() / (2 * known.var(axis=0).mean()))
    by_chance = np.square(np.bincount(known) / len(known)).sum()
    return float(((a == b).mean() - by_chance) / (1 - by_chance))


def folds_part_copies(
    layer: Rows,
    targets: Sequence[Target],
    splits: Sequence[Split],
    *,
    are_grouped: bool,
) -> bool:
    """Tell whether many of a layer's held-out rows have a copy in training.

    Unless copies `are_grouped` in the study, one small set of them does not count. The
    rows in which no unit of a sparse layer is active are such a set.
    """
    codes = without_class_points(find_copies([layer]), targets)
    if codes is None or not targets_go_with(codes, targets):
        return False
    is_largest = codes == np.bincount(codes).argmax()
    if not are_grouped and is_largest.mean() <= MAX_SET_SHARE:
        codes = np.where(is_largest, -1 - np.arange(len(codes)), codes)
    n_copied = sum(np.isin(codes[test], codes[train]).sum() for train, test in splits)
    return n_copied >= MIN_COPIED_SHARE * sum(len(test) for _, test in splits)


def _row_ids(layer: Rows, columns: slice) -> Array:
    """Return a number from 0 for each row, shared by rows that are nearly equal."""
    middle, spread = _middle_and_spread(layer, columns)
    spread[spread == 0] = spread.mean() or 1
    directions = np.random.default_rng(0).normal(size=(len(middle), N_DIRECTIONS))
    directions /= spread[:, None] * np.sqrt(len(middle))
    project = partial(_project, columns=columns, middle=middle, directions=directions)
    if isinstance(layer, SparseRows):
        points = layer[:, columns].matrix @ directions
    else:
        points = map_rows(project, layer, N_DIRECTIONS)

    # Sorted along one direction, an exact copy comes next to its original.
    order = np.argsort(points[:, 0])
    points = np.nan_to_num(points[order], copy=False, posinf=0, neginf=0)
    steps = np.abs(np.diff(points, axis=0)).max(axis=1)
    is_first = np.append(True, steps > min(1e-5, 0.05 / len(points)))
    ids = np.empty(len(points), dtype=np.intp)
    ids[order] = _codes_of_near_points(points[is_first])[is_first.cumsum() - 1]
    return ids


def _middle_and_spread(layer: Rows, columns: slice) -> tuple[Array, Array]:
    """Return some columns' medians in a sample of rows, and their mean gaps from it."""
    middle, spread = np.zeros((2, len(range(layer.shape[1])[columns])))
    if isinstance(layer, SparseRows):
        few = layer[_even_rows(layer, N_SCALING_ROWS), columns]
        filled: Any = np.unique(few.matrix.indices)
        sample = np.asarray(few[:, filled], float)
    else:
        filled = slice(None)
        sample = _take_evenly(layer, columns, N_SCALING_ROWS).astype(float)
    middle[filled] = np.median(sample, axis=0)
    spread[filled] = np.abs(sample - middle[filled]).mean(axis=0)
    return middle, spread


def _codes_of_near_points(points: Array) -> Array:
    """Return codes that points share if they are far closer than any others are.

    Rows on a smooth curve are close too, but have ever more neighbours as the radius
    grows. Only near copies leave a plateau in that count, the correlation sum.
    """
    tree = KDTree(points, balanced_tree=False, compact_nodes=False)
    some = points[subsample(len(points), N_SCREENED_ROWS, np.random.default_rng(0))]
    radii = np.append(NEAR_RADII, 4 * NEAR_RADII)
    counts, wider = np.split(KDTree(some).count_neighbors(tree, radii) - len(some), 2)
    has_gap = (counts >= MIN_NEAR_ROWS) & (wider <= MAX_GROWTH_IN_GAP * counts)
    if not has_gap.any():
        return np.arange(len(points))
    radius = NEAR_RADII[has_gap].max()
    distances, nearest = tree.query(points, 1 + N_NEAREST, distance_upper_bound=radius)
    is_near = np.isfinite(distances)
    edges = (is_near[is_near], (is_near.nonzero()[0], nearest[is_near]))
    graph = sparse.coo_array(edges, shape=(len(points), len(points)))
    return connected_components(graph, directed=False)[1]


def _project(
    block: Array, *, columns: slice, middle: Array, directions: Array
) -> Array:
    return matmul(centre(block[:, columns], middle, float), directions)


def _even_rows(layer: Rows, n_rows: int) -> Array:
    return np.unique(np.linspace(0, layer.shape[0] - 1, n_rows).astype(int))


def _take_evenly(layer: Rows, columns: slice, n_rows: int) -> Array:
    return take_rows(layer, _even_rows(layer, n_rows), columns)


def sample_checksum(layer: Rows) -> int:
    """Return what tells a layer from any other, going by a few rows at even steps."""
    return crc32(_take_evenly(layer, slice(None), N_CHECKSUM_ROWS).tobytes())
