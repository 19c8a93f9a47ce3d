"""Random directions that follow the way in which a layer differs from row to row.

Directions that are drawn evenly from all of space would miss most of what a model
reads, and so any real edit would look strong beside them.
"""

from collections import defaultdict
from functools import partial

import numpy as np

from .._core._linalg import matmul, reciprocal
from .._core._types import Array
from .._inputs._arrays import check_finite, unwrap
from ..networks.sites._pooling import pool, selected
from ..networks.sites._reader import SiteValues
from ._passes import Passes

# The differences are between this many pairs of rows, each at this many positions.
N_PAIRS = 64
N_POSITIONS = 4
MAX_DIFFERENCES = N_PAIRS * N_POSITIONS

# A longer difference than this many medians is shortened, or it would set the
# direction.
MAX_LENGTH = 2


def read_differences(passes: Passes, rng: np.random.Generator) -> dict[str, Array]:
    """Return some differences between rows for each layer, as (n, n_units)."""
    sample = passes.feed.sample(2 * N_PAIRS)
    n_pairs = max(sample.n_rows // 2, 1)
    # Both rows of a pair are read at the same shares of their selected positions.
    shares = rng.random((n_pairs, N_POSITIONS))

    def pick(numbers: Array, reading: SiteValues) -> list[Array]:
        chosen = selected(reading, passes.selection.positions.values())
        by_row = pool(chosen, reading.batch, "tokens")
        return [
            unwrap(own[(shares[number % n_pairs] * len(own)).astype(int)])
            for number, own in zip(numbers[reading.rows], by_row, strict=True)
        ]

    found: dict[str, dict[int, Array]] = defaultdict(dict)
    for some in passes.cut(sample.n_rows):
        for rows, by_site in passes.reader.read(sample.take(some), partial(pick, some)):
            for name, picked in by_site.items():
                found[name].update(zip(some[rows], picked, strict=True))
    return {
        name: _differences(
            np.array([own[i] for i in range(len(own))], float), n_pairs, name, rng
        )
        for name, own in found.items()
    }


def _differences(
    picked: Array, n_pairs: int, name: str, rng: np.random.Generator
) -> Array:
    gaps = picked[:n_pairs] - picked[: 2 * n_pairs][-n_pairs:]
    check_finite(gaps.reshape(n_pairs, -1), name=f"Layer {name!r}")
    # A selection of one position is picked several times.
    is_new = [
        [not (own[:i] == own[i]).all(axis=1).any() for i in range(N_POSITIONS)]
        for own in gaps
    ]
    gaps = gaps[np.array(is_new) & gaps.any(axis=2)]
    noise = rng.normal(size=(max(len(gaps), N_PAIRS), picked.shape[2]))
    if not len(gaps):
        return noise
    lengths = np.linalg.norm(gaps, axis=1, keepdims=True)
    gaps /= np.maximum(lengths, MAX_LENGTH * np.median(lengths))
    # Units that never differ, such as those of one head, may then go in any direction.
    return gaps + 1e-6 * noise[: len(gaps)]


def unit_length(vectors: Array) -> Array:
    """Scale the last axis to length 1, unless it is all 0."""
    return vectors * reciprocal(np.linalg.norm(vectors, axis=-1, keepdims=True))


def directions_like(
    direction: Array, differences: Array, n_controls: int, rng: np.random.Generator
) -> Array:
    """Return random vectors of a direction's length, at right angles to it.

    They favour the layer's main axes as much as the direction does. That is not at all
    for one that was drawn evenly, and fully for a difference of two means.
    """
    unit = unit_length(direction)
    gram = matmul(differences, differences.T)
    squares = gram.diagonal()
    # The layer's variance along the direction, along an even one, and along a
    # difference.
    own = np.square(differences @ unit).mean()
    even = squares.mean() / len(unit)
    n_others = max(len(gram) - 1, 1)
    full = (np.square(gram).sum() - np.square(squares).sum()) / n_others / squares.sum()
    share = np.clip((own - even) / (full - even), 0, 1) if full > even else 0.0

    following = unit_length(rng.normal(size=(n_controls, len(gram))) @ differences)
    evenly = unit_length(rng.normal(size=following.shape))
    mixed = np.sqrt(share) * following + np.sqrt(1 - share) * evenly
    across = mixed - np.outer(mixed @ unit, unit) if len(unit) > 1 else np.sign(mixed)
    return np.linalg.norm(direction) * unit_length(across)
