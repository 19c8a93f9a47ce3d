"""Measures that compare how two layers relate their rows to each other."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse
from scipy.spatial.distance import squareform
from scipy.stats import rankdata

from .._core._memory import float64_bytes
from .._core._moments import centred_copy
from .._core._types import Array, Rows
from .._core.search._index import NeighborIndex, index_memory
from .._core.search._neighbor_scores import Neighborhoods, shared_neighbors
from .._inputs._dissimilarities import Dissimilarities
from .._inputs._options import check_flag, check_int, check_real
from .._study._carriers import carrier_cautions
from ..exceptions import Caution
from ._gram_products import ByOrder, condensed_products
from ._kernels import (
    condense,
    correlation_ranks,
    debias_kernel,
    rbf_kernel,
    squared_distances,
)
from ._measure import BuiltInMeasure
from .cka._hsic import double_centre, min_rows


class PairMeasure(BuiltInMeasure):
    """The cosine between two vectors that have an entry for each pair of rows."""

    _takes_dissimilarities = True

    def _memory(self, n_rows: int, width: int) -> float:
        """Estimate the bytes that preparing and comparing two such layers takes."""
        return float64_bytes(n_rows * (n_rows + width), n_copies=4)

    def _kept_memory(self, n_rows: int, width: int) -> float:
        """Estimate the bytes that a prepared layer and a copy of it take."""
        return float64_bytes(n_rows**2)

    def compare(self, a: Array, b: Array) -> float:
        """Return the dot product of two unit vectors."""
        return float(np.clip(a @ b, -1, 1))

    def _by_order(
        self, left: Sequence[Any], right: Sequence[Any], right_layers: Sequence[Rows]
    ) -> ByOrder:
        """Return the function that compares all pairs, with the right rows shuffled."""
        return condensed_products(left, right, right_layers[0].shape[0])


class RBFCKA(PairMeasure):
    """The measure of `rbf_cka`."""

    title = "RBF CKA"

    def __init__(self, bandwidth: float = 1.0, debiased: bool = False) -> None:
        self.bandwidth = check_real(bandwidth, "bandwidth")
        self.debiased = check_flag(debiased, "debiased")
        self.min_rows = min_rows(self.debiased)
        self.lowest = -1.0 if self.debiased else 0.0

    def prepare(self, layer: Array | Dissimilarities, name: str) -> Any:
        """Return the centred kernel as a unit vector."""
        if isinstance(layer, Dissimilarities):
            if layer.matrix.min() < 0:
                raise ValueError(
                    f"{name} has negative dissimilarities, which rbf_cka cannot take "
                    "for distances. Use rsa."
                )
            squared = np.square(layer.matrix / (layer.matrix.max() or 1))
        else:
            squared = squared_distances(centred_copy(layer))
        if not squared.any():
            return self._undefined(name)
        kernel = double_centre(rbf_kernel(squared, self.bandwidth, name))
        whole = np.linalg.norm(kernel)
        vector = condense(debias_kernel(kernel) if self.debiased else kernel)
        norm = np.linalg.norm(vector)
        if norm**2 <= 1e-11 * whole**2:
            return self._undefined(name, "has nothing left after debiasing")
        return vector / norm

    def _check_layers(self, layers: Sequence[Rows], names: Sequence[str]) -> None:
        """Note the layers in which a few rows or one direction carry the value."""
        self._cautions += carrier_cautions(layers, names, debiased=self.debiased)


class RSA(PairMeasure):
    """The measure of `rsa`."""

    title = "RSA"
    lowest = -1.0
    min_rows = 3

    def prepare(self, layer: Array | Dissimilarities, name: str) -> Any:
        """Return the centred ranks of the rows' correlations as a unit vector."""
        if isinstance(layer, Dissimilarities):
            ranks = centred_ranks(-squareform(layer.matrix, checks=False))
        elif (layer == layer[0]).all():
            return self._undefined(name)
        else:
            ranks = correlation_ranks(layer, name)
        if not ranks.any():
            return self._undefined(name, "has rows that are all equally dissimilar")
        return ranks / np.linalg.norm(ranks)


def centred_ranks(values: Array) -> Array:
    """Return the ranks of some values, less their mean."""
    return rankdata(values) - (len(values) + 1) / 2


def _nearest(matrix: Array, k: int) -> Neighborhoods:
    """Return the k least dissimilar others of each row. Ties share the last places."""
    others = matrix + np.diag(np.full(len(matrix), np.inf))
    last = np.partition(others, k - 1, axis=1)[:, [k - 1]]
    is_nearer, is_tied = others < last, others == last
    left = (k - is_nearer.sum(axis=1)) / is_tied.sum(axis=1)
    shares = (is_nearer + is_tied * left[:, None]) / k
    return Neighborhoods(sparse.csr_array(shares), np.arange(len(matrix)))


class MutualKNN(BuiltInMeasure):
    """The measure of `mutual_knn`."""

    title = "mutual k-NN"
    _takes_dissimilarities = True

    def __init__(self, n_neighbors: int = 10) -> None:
        self.n_neighbors = check_int(n_neighbors, "n_neighbors")
        self.min_rows = self.n_neighbors + 1

    def _memory(self, n_rows: int, width: int) -> float:
        """Estimate the bytes that preparing and comparing two such layers takes."""
        return index_memory(n_rows, width)

    def _kept_memory(self, n_rows: int, width: int) -> float:
        """Estimate the bytes that a prepared layer and a shuffled copy of it take."""
        return float64_bytes(n_rows * self.n_neighbors, n_copies=4)

    def prepare(self, layer: Array | Dissimilarities, name: str) -> Any:
        """Return every row's nearest neighbours."""
        if isinstance(layer, Dissimilarities):
            is_even = not np.ptp(squareform(layer.matrix, checks=False))
            return (
                self._undefined(name)
                if is_even
                else _nearest(layer.matrix, self.n_neighbors)
            )
        if (layer == layer[0]).all():
            return self._undefined(name)
        index = NeighborIndex(layer, cosine=True, name=name)
        return Neighborhoods.of(index, self.n_neighbors)

    def compare(self, a: Neighborhoods, b: Neighborhoods) -> float:
        """Return the mean overlap of each row's neighbours."""
        overlap, by_luck = shared_neighbors(a, b, self.n_neighbors)
        if overlap > by_luck + 0.1:
            caution = Caution(
                "tied_neighbors",
                f"Much of this overlap of {overlap:.2f} is rows that tie in both "
                f"layers; with ties broken at random it is {by_luck:.2f}. Drop copies "
                "of rows, or raise n_neighbors.",
            )
            self._note(caution)
        return overlap

    def _reorder(
        self, prepared: Neighborhoods, layer: Rows, order: Array
    ) -> Neighborhoods:
        """Return the neighbours of the rows in another order."""
        return Neighborhoods(prepared.shares[order], prepared.point_of_row[order])


def rbf_cka(A: Any, B: Any, *, bandwidth: float = 1.0, debiased: bool = False) -> float:
    """Return the CKA of the kernels ``exp(-d² / (2·bandwidth²·m))``.

    For each side, m is the median of all n × n squared distances d².

    Parameters
    ----------
    A, B : array-like of shape (n_samples, ...) or Dissimilarities
        Two representations of the same rows.
    bandwidth : float, default=1.0
        The kernel's width in median distances. Wide kernels approach linear CKA, and
        narrow ones push the biased value to 1 for any data.
    debiased : bool, default=False
        Whether to use the unbiased estimate of HSIC.

    Returns
    -------
    float
        1 for layers that differ by a rotation and a scale.

    See Also
    --------
    linear_cka : The limit for a wide kernel, which needs less memory.
    similarity_matrix : The same for all layers, with chance levels and intervals.

    References
    ----------
    Kornblith, Norouzi, Lee and Hinton (2019). Similarity of Neural Network
    Representations Revisited. ICML.

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import linear_cka, rbf_cka
    >>> x = np.linspace(-1, 1, 101)
    >>> round(linear_cka(x, x**2), 6), rbf_cka(x, x**2, bandwidth=0.5) > 0.3
    (0.0, True)
    """
    return RBFCKA(bandwidth, debiased).of(A, B)


def rsa(A: Any, B: Any) -> float:
    """Return the Spearman correlation of two layers' dissimilarities between rows.

    The dissimilarity of two rows is 1 less their Pearson correlation. Columns are not
    centred, so a column's offset counts, that of a dead unit too.

    Parameters
    ----------
    A, B : array-like of shape (n_samples, ...) or Dissimilarities
        Two representations of the same rows. No row may be constant.

    Returns
    -------
    float
        From −1 to 1, and 0 on average for unrelated layers.

    See Also
    --------
    similarity_matrix : The same for all layers, with chance levels and intervals.

    References
    ----------
    Kriegeskorte, Mur and Bandettini (2008). Representational Similarity Analysis:
    Connecting the Branches of Systems Neuroscience. Frontiers in Systems Neuroscience
    2.

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import rsa
    >>> A = np.random.default_rng(0).normal(size=(30, 8))
    >>> round(rsa(A, 2 * A + 5), 6)
    1.0
    """
    return RSA().of(A, B)


def mutual_knn(A: Any, B: Any, *, n_neighbors: int = 10) -> float:
    """Return the mean share of a row's nearest neighbours that two layers agree on.

    Neighbours are by cosine, with no centring, and a row is not its own. Rows that tie
    for the last places share them equally.

    Parameters
    ----------
    A, B : array-like of shape (n_samples, ...) or Dissimilarities
        Two representations of the same rows. No row may be all zeros.
    n_neighbors : int, default=10
        The size of each neighbourhood.

    Returns
    -------
    float
        From 0 to 1. Without ties, chance is ``n_neighbors / (n_samples - 1)``.

    See Also
    --------
    similarity_matrix : The same for all layers, with chance levels and intervals.

    References
    ----------
    Huh, Cheung, Wang and Isola (2024). Position: The Platonic Representation
    Hypothesis. ICML.

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import mutual_knn
    >>> A, B = np.random.default_rng(0).normal(size=(2, 101, 8))
    >>> mutual_knn(A, 2 * A), round(mutual_knn(A, B), 1)
    (1.0, 0.1)
    """
    return MutualKNN(n_neighbors).of(A, B)
