"""Measures that first align two layers by a linear map."""

from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from .._core._linalg import matmul, sums_of_squares
from .._core._memory import float64_bytes
from .._core._moments import centred_copy
from .._core._subspaces import column_basis, narrowed, singular_values
from .._core._types import Array, Rows
from .._inputs._options import check_real
from ..exceptions import Caution
from ._measure import BuiltInMeasure

# Above this cosine, the angle would magnify the rounding of `singular_values`.
MAX_ROUGH_COSINE = 0.99


class AlignedMeasure(BuiltInMeasure):
    """A measure that works on centred copies of the layers."""

    def _memory(self, n_rows: int, width: int) -> float:
        """Estimate the bytes that preparing and comparing two such layers takes."""
        n_copies = 7  # centred layers, their bases and the SVD's workspace
        return float64_bytes(n_rows * width, n_copies)

    def _reorder(self, prepared: Any, layer: Rows, order: Array) -> Any:
        return prepared[order]


class MeanCCA(AlignedMeasure):
    """The measure of `mean_cca`. A prepared layer is an orthonormal basis."""

    title = "mean CCA"
    variance = 1.0
    standardizes = True
    way_out = "svcca"

    def prepare(self, layer: Rows, name: str) -> Any:
        """Return a basis of the layer's centred columns."""
        centred = centred_copy(layer, standardize=self.standardizes)
        if not centred.size:
            return self._undefined(name)
        basis = column_basis(centred, self.variance)
        n_rows, rank = basis.shape
        if rank >= n_rows - 1:
            raise ValueError(
                f"{name} has rank {rank} on {n_rows} rows, so it can reproduce any "
                "layer and every canonical correlation is 1. Use more rows, "
                f"linear_cka, or {self.way_out}."
            )
        return np.ascontiguousarray(basis)

    def compare(self, a: Any, b: Any) -> float:
        """Return the mean canonical correlation."""
        return float(np.minimum(singular_values(self._cosines(a, b)), 1).mean())

    def _cosines(self, a: Array, b: Array) -> Array:
        if (n_forced := a.shape[1] + b.shape[1] - (len(a) - 1)) > 0:
            caution = Caution(
                "forced_correlations",
                f"With ranks {a.shape[1]} and {b.shape[1]} on {len(a)} rows, "
                f"{n_forced} canonical correlations are 1 whatever the data. Use more "
                f"rows, or {self.way_out}.",
            )
            self._note(caution)
        return matmul(a.T, b)


class SVCCA(MeanCCA):
    """The measure of `svcca`."""

    title = "SVCCA"
    standardizes = False
    way_out = "svcca with a lower variance"

    def __init__(self, variance: float = 0.99) -> None:
        self.variance = check_real(variance, "variance")
        if self.variance > 1:
            raise ValueError(f"variance must be a share in (0, 1], got {variance!r}.")


class LoadedBasis(NamedTuple):
    """A basis of a layer, and the layer's centred columns in that basis."""

    basis: Array
    loadings: Array


class PWCCA(MeanCCA):
    """The measure of `pwcca`."""

    title = "PWCCA"
    is_symmetric = False

    def prepare(self, layer: Rows, name: str) -> LoadedBasis | None:
        """Return a basis with the loadings that weight its directions."""
        if (basis := super().prepare(layer, name)) is None:
            return None
        return LoadedBasis(basis, matmul(basis.T, centred_copy(layer)))

    def compare(self, a: LoadedBasis, b: LoadedBasis) -> float:
        """Return the canonical correlations' mean, weighted by their part in `a`."""
        cosines = self._cosines(a.basis, b.basis)
        rotation, correlations, _ = linalg.svd(cosines, full_matrices=False)
        weights = np.abs(matmul(rotation.T, a.loadings)).sum(axis=1)
        return float(np.average(np.minimum(correlations, 1), weights=weights))

    def _reorder(self, prepared: LoadedBasis, layer: Rows, order: Array) -> LoadedBasis:
        """Return the basis with its rows in another order."""
        return prepared._replace(basis=prepared.basis[order])


class Procrustes(AlignedMeasure):
    """The measure of `procrustes_distance`."""

    title = "Procrustes distance"
    highest = np.pi / 2
    greater_is_alike = False

    def prepare(self, layer: Rows, name: str) -> Any:
        """Return the centred layer with a norm of 1."""
        centred = centred_copy(layer)
        if not centred.size:
            return self._undefined(name)
        centred /= np.sqrt(sums_of_squares(centred, axis=0).sum())
        return narrowed(centred)

    def compare(self, a: Array, b: Array) -> float:
        """Return the angle between the layers after the best rotation."""
        product = matmul(a.T, b)
        cosine = singular_values(product).sum()
        if cosine > MAX_ROUGH_COSINE:
            cosine = linalg.svdvals(product).sum()
        return float(np.arccos(min(cosine, 1)))


def mean_cca(A: Any, B: Any) -> float:
    """Return the mean of the min(rank A, rank B) canonical correlations.

    Parameters
    ----------
    A, B : array-like of shape (n_samples, ...)
        Two representations of the same rows, each of rank below n_samples − 1.

    Returns
    -------
    float
        1 if either is a linear map of the other.

    See Also
    --------
    svcca : The same on leading principal components.
    similarity_matrix : The same for all layers, with chance levels and intervals.

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import mean_cca
    >>> rng = np.random.default_rng(0)
    >>> A = rng.normal(size=(100, 5))
    >>> round(mean_cca(A, A @ rng.normal(size=(5, 5))), 6)
    1.0
    """
    return MeanCCA().of(A, B)


def svcca(A: Any, B: Any, *, variance: float = 0.99) -> float:
    """Return `mean_cca` of the two layers' leading principal components.

    Parameters
    ----------
    A, B : array-like of shape (n_samples, ...)
        Two representations of the same rows.
    variance : float, default=0.99
        Each side keeps the fewest components that reach this share of its variance.

    Returns
    -------
    float
        1 if one side's components span the other's.

    See Also
    --------
    mean_cca : The same on all directions.
    similarity_matrix : The same for all layers, with chance levels and intervals.

    References
    ----------
    Raghu, Gilmer, Yosinski and Sohl-Dickstein (2017). SVCCA: Singular Vector Canonical
    Correlation Analysis for Deep Learning Dynamics and Interpretability. NeurIPS.

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import svcca
    >>> rng = np.random.default_rng(0)
    >>> A, noise = rng.normal(size=(2, 100, 5))
    >>> round(svcca(np.hstack([A, noise / 100]), A), 3)
    1.0
    """
    return SVCCA(variance).of(A, B)


def pwcca(A: Any, B: Any) -> float:
    """Return the canonical correlations' mean, weighted by their part in A.

    The weight of a correlation is the sum of the absolute dot products of A's
    unit-norm variate with A's centred columns, so the order of A and B matters.

    Parameters
    ----------
    A, B : array-like of shape (n_samples, ...)
        Two representations of the same rows, each of rank below n_samples − 1.

    Returns
    -------
    float
        1 if either is a linear map of the other.

    See Also
    --------
    mean_cca : The same with equal weights.
    similarity_matrix : The same for all layers, with chance levels and intervals.

    References
    ----------
    Morcos, Raghu and Bengio (2018). Insights on Representational Similarity in Neural
    Networks with Canonical Correlation. NeurIPS.

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import mean_cca, pwcca
    >>> shared, a, b = np.random.default_rng(0).normal(size=(3, 500, 1))
    >>> A, B = np.hstack([10 * shared, a]), np.hstack([shared, b])
    >>> round(mean_cca(A, B), 1), round(pwcca(A, B), 1)
    (0.5, 0.9)
    """
    return PWCCA().of(A, B)


def procrustes_distance(A: Any, B: Any) -> float:
    """Return the angle between two centred layers after the best rotation.

    It is ``arccos(‖AᵀB‖_* / (‖A‖·‖B‖))``, with the nuclear norm above and Frobenius
    norms below, and it obeys the triangle inequality.

    Parameters
    ----------
    A, B : array-like of shape (n_samples, ...)
        Two representations of the same rows, of any widths.

    Returns
    -------
    float
        Radians: 0 for the same shape, and at most π/2.

    See Also
    --------
    similarity_matrix : The same for all layers, with chance levels and intervals.

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import procrustes_distance
    >>> A = np.random.default_rng(0).normal(size=(100, 5))
    >>> round(procrustes_distance(A, 3 * A[:, ::-1]), 6)
    0.0
    """
    return Procrustes().of(A, B)
