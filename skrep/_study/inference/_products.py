"""What a ridge probe that is trained on one block of rows gains on another.

Each block has a covariance of the layer with the target. For two blocks, the product of
their covariances in the metric of a ridge probe is the one's centred prediction times
the other's centred target. It needs only moments, and no fit.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse

from ..._core._device import beside, device_of, to_host, zeros
from ..._core._linalg import eigh, lower_gram, matmul, reciprocal, rescaled
from ..._core._moments import Moments, moments_of, standardise
from ..._core._pca import leading_eigen
from ..._core._rows import (
    Derived,
    blocks_of,
    is_in_memory,
    reduce_rows,
    rows_of_matrix,
)
from ..._core._statistics import GRAM
from ..._core._types import Array, Matrix, Rows
from ..._core._wide import Standardised
from ..._inputs._targets import Target, as_columns
from ..design._autocorrelation import class_mixer, uncorrelated
from ._blocks import Blocks

# A large penalty suits a target in the layer's main directions, and a small one a
# target in faint ones. Both are tried, and the draws allow for the choice.
ALPHAS = (1.0, 1e-3)

# One pass over a layer sums at most this many values.
MAX_SUMS = 2**23

# With up to this many rows in each block, one product for all is the faster.
FEW_ROWS_A_BLOCK = 3

# A standardised layer and target that covary by less than this in every block do so by
# rounding. Templates can be balanced that exactly, and a test would magnify it.
LEAST_COVARIANCE = 1e-5


class Columns(NamedTuple):
    """Several targets side by side, with a bounded number of columns for each."""

    rows: Rows
    widths: list[int]

    @classmethod
    def of(cls, targets: Sequence[Target], rows: Array) -> "Columns":
        """Return the columns of some targets, which are made as they are read."""
        plain = as_columns([_standardised(target, rows) for target in targets])
        mixers = [class_mixer(width) for width in plain.widths]
        mixer = sparse.block_diag(mixers, format="csr")
        mixed = Derived(
            partial(_mixed, mixer), (plain,), mixer.shape[1], np.dtype("f4")
        )
        return cls(mixed, [each.shape[1] for each in mixers])

    @property
    def slices(self) -> list[slice]:
        """The columns of each target."""
        return [slice(*ends) for ends in pairwise(np.cumsum([0, *self.widths]))]


def _mixed(mixer: Any, block: Array) -> Array:
    return block @ mixer


def targets_at_a_time(n_units: int, n_blocks: int, width: int) -> int:
    """Return how many targets of some width one pass over a layer can sum."""
    return max(MAX_SUMS // (n_blocks * (n_units + 1) * width), 1)


class Products(NamedTuple):
    """What the blocks of one target show about each other."""

    by_alpha: Array  # (n_alphas, n_blocks, n_blocks); 0 where there is no link
    means: Array  # (n_blocks, n_columns); of the target, whose variance is 1 in all
    blocks: Blocks


class RidgeGeometry:
    """A layer, with the axes of a ridge probe on some of its rows, standardised.

    `moments` are those of the rows, with XᵀX if they `need_gram`.
    """

    def __init__(
        self, layer: Rows, rows: Array, moments: Moments | None = None
    ) -> None:
        if moments is None:
            moments = moments_of(
                [layer], [GRAM] if need_gram(layer, rows) else [], rows
            )
        self.mean = moments.means[0]
        self.scale = moments.inverse_scale(0)
        self.vectors: Matrix | None = None  # None if the columns are the axes
        self.is_thin = False  # whether `vectors` span only the rows, and leave a rest
        if need_gram(layer, rows):
            matrix = rescaled(moments.products[GRAM], self.scale, self.scale)
            squares, self.vectors = eigh(matrix, overwrite=True)
        elif not is_wide(layer):
            few = Standardised(layer, rows, self.mean, self.scale)
            squares, left = leading_eigen(few.lower_gram(), len(rows))
            self.vectors = few.mixed(left * reciprocal(np.sqrt(squares)))
            squares = np.append(squares, np.zeros(layer.shape[1]))
            self.is_thin = True
        else:
            square, squares = _along_principal_axes(layer, self.mean, self.scale)
            layer = rows_of_matrix(square)
            self.mean, self.scale = np.zeros(len(square)), np.ones(len(square))
            if len(rows) < len(square):
                squares, self.vectors = eigh(lower_gram(square[rows]), overwrite=True)
        self.layer = layer
        self.values = np.maximum(to_host(squares) / len(rows), 0)

    def along_axes(self, X: Matrix) -> Array:
        """Return the coordinates of some standardised rows."""
        if self.vectors is None:
            return to_host(X)
        along = to_host(matmul(X, self.vectors))
        if not self.is_thin:
            return along
        # The rows do not vary across these axes, so any basis of the rest will do.
        return np.hstack([along, to_host(X) - matmul(along, self.vectors.T)])


def need_gram(layer: Rows, rows: Array) -> bool:
    """Tell whether the axes of some rows are found from XᵀX."""
    are_few = 2 * len(rows) < layer.shape[1] and is_in_memory(layer)
    return not (are_few or is_wide(layer))


def is_wide(layer: Rows) -> bool:
    """Tell whether a layer's axes are found from the products between its rows."""
    return layer.shape[1] > layer.shape[0] and is_in_memory(layer)


def _along_principal_axes(
    layer: Rows, mean: Array, scale: Array
) -> tuple[Matrix, Matrix]:
    """Return a wide layer's standardised rows as a square array, and its squares."""
    gram = Standardised(layer, slice(None), mean, scale).lower_gram()
    squares, vectors = eigh(gram, overwrite=True)
    vectors *= squares.clip(min=0) ** 0.5
    return vectors, squares


def block_products(
    geometry: RidgeGeometry, Y: Columns, blocks: Blocks, tie: float = 0.0
) -> Iterator[Products]:
    """Yield the products of each target. All must have the rows of `blocks`.

    Two sets of residuals of one regression err alike. `tie` is the product that this
    gives two blocks, as a share of a block's product with itself.
    """
    layer = geometry.layer
    n_blocks = len(blocks.links)
    rows = np.flatnonzero(blocks.of_row >= 0)
    sizes = np.bincount(blocks.of_row[rows], minlength=n_blocks)[:, None]
    job = partial(
        _block_sums, n_blocks=n_blocks, mean=geometry.mean, scale=geometry.scale
    )
    ((sums, squares),) = reduce_rows(
        [layer, Y.rows, blocks.of_row], [(job, rows)], add_up
    )
    means = sums / sizes[:, None]
    rotated = geometry.along_axes(means[:, :, 1:].reshape(-1, layer.shape[1]))
    rotated = rotated.reshape(n_blocks, means.shape[1], -1)
    x = rotated[:, 0]
    middle = (_robust_weights(means[:, 0, 1:])[:, None] * x).sum(axis=0)
    metrics = [
        BlockMetric(x, middle, 1 / (geometry.values + alpha), blocks)
        for alpha in ALPHAS
    ]

    for columns in Y.slices:
        y = means[:, 1:, 0][:, columns]
        within = rotated[:, 1:][:, columns] - y[:, :, None] * x[:, None]
        # Every block counts equally, and so does every class.
        variance = (squares[:, columns] / sizes).mean(axis=0) - y.mean(axis=0) ** 2
        inverse = reciprocal(np.sqrt(np.maximum(variance, 0) * y.shape[1]))
        y = (y - y.mean(axis=0)) * inverse
        within *= inverse[:, None]
        by_alpha = np.array([metric.products(y, within) for metric in metrics])
        covariances = within + y[:, :, None] * (x - middle)[:, None]
        by_alpha *= np.abs(covariances).max(initial=0) > LEAST_COVARIANCE
        self_products = np.trace(by_alpha, axis1=1, axis2=2)[:, None, None]
        by_alpha -= tie * self_products / n_blocks
        yield Products(by_alpha * blocks.links, y, blocks)


def _robust_weights(means: Array) -> Array:
    """Return weights for the blocks' means, which are low for those far out."""
    ordered = np.sort(np.ascontiguousarray(means.T))  # far faster than np.median
    median = (ordered[:, len(means) // 2] + ordered[:, (len(means) - 1) // 2]) / 2
    squares = np.square(means - median).sum(axis=1)
    weights = 1 / np.maximum(squares, np.median(squares) or 1)
    return weights / weights.sum()


class BlockMetric:
    """Products between blocks at one alpha, given the blocks' means `x`.

    A block's covariance is the part within it, plus its mean of the layer times its
    mean of the target. Centring those means on all blocks would make unrelated blocks
    seem to agree. So each block's products are centred on the blocks that it is linked
    to, which leaves their sum unbiased however few they are.
    """

    def __init__(self, x: Array, middle: Array, weights: Array, blocks: Blocks) -> None:
        self.weights = weights
        self.links = blocks.links
        self.n_links = self.links.sum(axis=1)
        # The layer's spread is taken about a robust middle. The plain mean follows the
        # blocks that vary most, and would make them agree with each other. A rare class
        # that is only more spread out, in 40 rows, needs this.
        self.middle = middle
        size = max((middle**2 * weights).sum(), 0)
        self.share = 1 / (1 + size + np.sqrt(1 + size))
        self.x = self._about_middle(x)

        kernel = matmul(self.x * weights, self.x.T)
        # With two sides, a constant may move from one's offsets to the other's.
        equations = np.diag(self.n_links + 1e-7) + self.links
        factor = linalg.cho_factor(equations, check_finite=False)
        offsets = linalg.cho_solve(factor, (kernel * self.links).sum(axis=1))
        self.kernel = kernel - offsets - offsets[:, None]

    def _about_middle(self, vectors: Array) -> Array:
        """Shorten vectors along the middle, as adding it to the covariance would."""
        amounts = (vectors * (self.weights * self.middle)).sum(axis=-1, keepdims=True)
        return vectors - self.share * amounts * self.middle

    def products(self, y: Array, within: Array) -> Array:
        """Return each two blocks' product, given their parts for one target."""
        within = self._about_middle(within)
        weighted = within * self.weights
        inside = matmul(weighted.reshape(len(y), -1), within.reshape(len(y), -1).T)

        crossed = matmul(weighted.reshape(y.size, -1), self.x.T).reshape(*y.shape, -1)
        linked_mean = (crossed * self.links[:, None]).sum(axis=2) / self.n_links[
            :, None
        ]
        mixed = np.einsum("ukv,vk->uv", crossed - linked_mean[:, :, None], y)

        between = self.kernel * matmul(y, y.T)
        return inside + mixed + mixed.T + between


def _standardised(target: Target, rows: Array) -> Target:
    """Take away a quantity's offset and units, which would spoil its squares."""
    if target.classes is not None:
        return target
    target = uncorrelated(target)
    gaps = target.values - target.values[rows].mean(axis=0)
    return replace(target, values=gaps / (np.abs(gaps[rows]).max() or 1))


def block_means(X: Rows, of_row: Array, mean: Array, scale: Array) -> Array:
    """Return the mean of each block's standardised rows. A row of -1 is in none."""
    job = partial(_block_sums, n_blocks=of_row.max() + 1, mean=mean, scale=scale)
    no_targets = np.empty((len(of_row), 0))
    rows = np.flatnonzero(of_row >= 0)
    ((sums, _),) = reduce_rows([X, no_targets, of_row], [(job, rows)], add_up)
    return sums[:, 0, 1:] / sums[:, 0, :1]


def _block_sums(
    X: Rows,
    Y: Rows,
    of_row: Array,
    *,
    rows: Array,
    n_blocks: int,
    mean: Array,
    scale: Array,
) -> tuple[Array, Array]:
    """Return each block's sum of [1, y]ᵀ[1, x], and of the squares of y."""
    of_targets = np.zeros((n_blocks, 1 + Y.shape[1], 1))
    of_layer = zeros((n_blocks, 1 + Y.shape[1], X.shape[1]), device=device_of(X))
    squares = np.zeros((n_blocks, Y.shape[1]))
    rows = rows[np.argsort(of_row[rows], kind="stable")]
    for some in blocks_of(X, rows, X.shape[1] + Y.shape[1]):
        x = standardise(X[some], mean, scale, float)
        y = np.column_stack([np.ones(len(some)), np.asarray(Y[some], dtype=float)])
        present, starts = np.unique(of_row[some], return_index=True)
        of_targets[present, :, 0] += np.add.reduceat(y, starts)
        squares[present] += np.add.reduceat(y[:, 1:] ** 2, starts)
        if len(some) <= FEW_ROWS_A_BLOCK * len(present):
            spread = np.zeros((len(some), n_blocks, y.shape[1]))
            spread[np.arange(len(some)), of_row[some]] = y
            flat = of_layer.reshape(-1, X.shape[1])
            matmul(spread.reshape(len(some), -1).T, x, add_to=flat)
            continue
        y = beside(y, x)
        for block, of_block in zip(
            present, map(slice, starts, [*starts[1:], None]), strict=True
        ):
            matmul(y[of_block].T, x[of_block], add_to=of_layer[block])
    return np.concatenate([of_targets, to_host(of_layer)], axis=2), squares


def add_up(parts: Sequence[tuple[Array, ...]]) -> tuple[Any, ...]:
    """Merge the sums that several chunks of rows have given."""
    return tuple(map(sum, zip(*parts, strict=True)))
