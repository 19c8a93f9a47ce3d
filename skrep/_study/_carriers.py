"""Caution against a value that is carried by something else than it seems."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._core._device import beside, to_host
from .._core._linalg import matmul, sums_of_squares
from .._core._rows import cached_blocks, find_remote, read, subsample
from .._core._types import Array, Rows
from .._core._wording import join_names
from .._inputs._dissimilarities import Dissimilarities, looks_like_dissimilarities
from ..exceptions import Caution

# These constants only decide two cautions. The rows whose lengths are looked at, and
# the most of each kind that are multiplied, bound the time.
MAX_ROWS = 20_000
N_SAMPLED = 64

# A row is far if it lies this many times the median distance from the middle, as a
# language model's first tokens do.
FAR = 5

# Power iteration converges this quickly to a direction that stands out.
N_POWER_STEPS = 8


# Among fewer columns or rows, it is no surprise that one leads.
MIN_COLUMNS = 8
MIN_ROWS = 20

# The shares of a Gram matrix's sum of squares that far rows, or one direction, may
# hold. The second is empirical: variances that fall as 1/k stay under it.
MAX_IN_FAR_ROWS = 0.5
MAX_IN_TOP_DIRECTION = 0.85


class Carriers(NamedTuple):
    """Estimated shares of the sum of a Gram matrix's squared entries."""

    n_varying: int  # the columns that are not constant
    far_rows: float  # as a share of the rows
    in_far_rows: float
    in_top_direction: float


def find_carriers(X: Rows, *, with_diagonal: bool) -> Carriers:
    """Return what carries a layer's Gram matrix, from a fixed sample of its rows."""
    rng = np.random.default_rng(0)
    pool = subsample(X.shape[0], MAX_ROWS, rng)
    is_all = len(pool) == X.shape[0]
    sample = to_host(read(X[pool[subsample(len(pool), N_SAMPLED // 2, rng)]]))
    middle = np.sort(sample, axis=0)[len(sample) // 2]
    middle = middle.astype(np.promote_types(middle.dtype, np.float32))
    size = float(np.abs(sample - middle).max()) or 1.0

    def gaps(rows: Array | slice) -> Any:
        found = read(X[rows])
        found = found - beside(middle, found)
        if not 1e-9 < size < 1e9:  # or float32 could not square them
            found /= size
        return found

    blocks = cached_blocks(X, None if is_all else pool)
    squares = np.concatenate([to_host(sums_of_squares(gaps(b), 1)) for b in blocks])
    is_far = squares > FAR**2 * np.median(squares)

    # Far and near rows are sampled apart, and weighted by the rows that they stand for.
    kinds = [pool[is_far], pool[~is_far]]
    chosen = [rows[subsample(len(rows), N_SAMPLED, rng)] for rows in kinds]
    counts = [len(rows) for rows in chosen]
    weights = np.repeat([len(rows) for rows in kinds], counts) / np.repeat(
        counts, counts
    )
    values = to_host(gaps(np.concatenate(chosen))).astype(float)
    n_varying = np.count_nonzero((values != values[0]).any(axis=0))
    values -= np.average(values, axis=0, weights=weights)
    if not n_varying:
        return Carriers(0, 0.0, 0.0, 0.0)
    values *= np.sqrt(weights)[:, None] / np.abs(values).max()
    gram = matmul(values, values.T)
    diagonal = gram.diagonal() ** 2 / weights if with_diagonal else np.zeros(len(gram))
    np.fill_diagonal(gram, 0)
    by_row = np.square(gram).sum(axis=1) + diagonal
    near = slice(counts[0], None)
    in_near_rows = np.square(gram[near, near]).sum() + diagonal[near].sum()
    total = by_row.sum() or 1.0
    return Carriers(
        int(n_varying),
        float(is_far.mean()),
        float(1 - in_near_rows / total) if counts[0] else 0.0,
        _top_eigenvalue(gram) ** 2 / total,
    )


def _top_eigenvalue(matrix: Array) -> float:
    """Return the largest eigenvalue in size, which is accurate if it stands out."""
    vector = matrix[np.square(matrix).sum(axis=1).argmax()]
    for _ in range(N_POWER_STEPS):
        vector = (matrix * vector).sum(axis=1) / (np.linalg.norm(vector) or 1)
    return float(np.linalg.norm(vector))


def carrier_cautions(
    layers: Sequence[Rows],
    labels: Sequence[str],
    *,
    debiased: bool = False,
    is_cka: bool = True,
) -> list[Caution]:
    """Return a caution for each cause in some layers. Only CKA minds one direction."""
    by_rows = {}
    by_direction = []
    for layer, label in zip(layers, labels, strict=True):
        if isinstance(layer, Dissimilarities):
            continue
        if looks_like_dissimilarities(layer):
            raise ValueError(
                f"{label[:1].upper()}{label[1:]} is square and symmetric with 0 on its "
                "diagonal, so it may hold dissimilarities and not features. If so, "
                "pass Dissimilarities(D) to rsa, rbf_cka or mutual_knn. If its rows "
                "are features, add 1 to every entry."
            )
        is_small = layer.shape[0] < MIN_ROWS or layer.shape[1] < MIN_COLUMNS
        if is_small or find_remote(layer) is not None:
            continue
        found = find_carriers(layer, with_diagonal=not debiased)
        if found.n_varying < MIN_COLUMNS:
            continue
        if found.in_far_rows > MAX_IN_FAR_ROWS:
            by_rows[label] = found.far_rows
        elif is_cka and found.in_top_direction > MAX_IN_TOP_DIRECTION:
            by_direction.append(label)
    cautions = []
    if by_rows:
        cautions.append(
            Caution(
                "far_rows",
                f"In {join_names(list(by_rows))}, a few rows carry "
                f"{'CKA' if is_cka else 'the variance'}: at most "
                f"{100 * max(by_rows.values()):.2g}% of the rows lie far from the "
                "rest, as a language model's first tokens do. The value may say "
                "little about the other rows. Leave out the rows with the largest "
                "norms, as positions='content' does for first tokens.",
            )
        )
    if by_direction:
        cautions.append(
            Caution(
                "one_direction",
                f"In {join_names(by_direction)}, one direction carries CKA, so the "
                "value says little about the other directions. Compare it with "
                "linear_cka(..., drop_top=1), or standardise the columns.",
            )
        )
    return cautions
