"""Products of the standardised rows of a wide layer, which is never copied whole."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ._device import as_type, device_of, to_host, zeros
from ._linalg import lower_gram, matmul
from ._moments import standardise
from ._rows import block_size, row_blocks
from ._sparse import SparseRows
from ._types import Array, Matrix

# A column of a sparse matrix with more entries than this share is multiplied faster in
# dense form. Its mean may also be too large to be taken off after the product.
CROWDED_SHARE = 1 / 16


class Standardised(NamedTuple):
    """The matrix ``(X[rows] - mean) * scale``, in the precision `dtype`."""

    X: Any  # rows in memory
    rows: Any  # an array of their numbers, or a slice
    mean: Array
    scale: Array
    dtype: Any = np.float64

    @property
    def n_rows(self) -> int:
        """The number of rows."""
        return len(np.arange(self.X.shape[0])[self.rows])

    def lower_gram(self) -> Matrix:
        """Return the products between the rows, with zeros above the diagonal."""
        crowded = self._crowded_columns()
        gram = zeros((self.n_rows, self.n_rows), self.dtype, device_of(self.X))
        for Z in self._dense_blocks(crowded):
            lower_gram(Z.T, add_to=gram)
        if crowded is not None:
            for rows, products in self._thin_products(self, crowded):
                gram[rows] += np.tril(products, rows.start)
        return gram

    def products_with(self, other: "Standardised") -> Matrix:
        """Return the products of these rows with some that have the same columns."""
        crowded = other._crowded_columns()
        products = zeros((self.n_rows, other.n_rows), self.dtype, device_of(self.X))
        blocks = self._dense_blocks(crowded), other._dense_blocks(crowded)
        for left, right in zip(*blocks, strict=True):
            matmul(left, right.T, add_to=products)
        if crowded is not None:
            for rows, thin in self._thin_products(other, crowded):
                products[rows] += thin
        return products

    def squared_norms(self) -> Array:
        """Return each row's product with itself, for a sparse X."""
        crowded = self._crowded_columns()
        matrix, offset = self._thin_part(crowded)
        norms = matrix.power(2).sum(axis=1) - 2 * (matrix @ offset) + offset @ offset
        return norms + sum(
            np.square(Z).sum(axis=1) for Z in self._dense_blocks(crowded)
        )

    def mixed(self, mixtures: Matrix) -> Array:
        """Return sums of the rows, weighted by each column of `mixtures`, as (d, k)."""
        crowded = self._crowded_columns()
        mixtures = as_type(mixtures, self.dtype)
        blocks = [to_host(matmul(Z.T, mixtures)) for Z in self._dense_blocks(crowded)]
        if crowded is None:
            return np.vstack(blocks)
        matrix, offset = self._thin_part(crowded)
        sums = matrix.T @ mixtures - np.outer(offset, mixtures.sum(axis=0, dtype=float))
        if blocks:
            sums[crowded] = np.vstack(blocks)
        return sums

    def _crowded_columns(self) -> Array | None:
        """Return the columns of a sparse X that go the dense way, and else None."""
        if not isinstance(self.X, SparseRows):
            return None
        counts = np.bincount(self.X.matrix.indices, minlength=self.X.shape[1])
        return np.flatnonzero(counts > CROWDED_SHARE * self.X.shape[0])

    def _dense_blocks(self, columns: Array | None) -> Iterator[Matrix]:
        """Yield the rows in blocks of some columns, or of all."""
        width = self.X.shape[1]
        at_least = max(block_size(self.X) // 2048, 1)
        for block in row_blocks(width, min(width, 2048), columns, at_least=at_least):
            mean, scale = self.mean[block], self.scale[block]
            yield standardise(self.X[self.rows, block], mean, scale, self.dtype)

    def _thin_part(self, crowded: Array | None) -> tuple[sparse.csr_array, Array]:
        """Return the other columns of a sparse X, as a matrix less one row."""
        scale = self.scale.copy()
        scale[crowded] = 0
        matrix = self.X.matrix[self.rows].astype(float)
        matrix.data = matrix.data * scale[matrix.indices]
        matrix.eliminate_zeros()
        return matrix, self.mean * scale

    def _thin_products(
        self, other: "Standardised", crowded: Array
    ) -> Iterator[tuple[slice, Array]]:
        """Yield the part of the products that the thin columns give, in strips."""
        left, offset = self._thin_part(crowded)
        right = other._thin_part(crowded)[0]
        of_left = left @ offset - offset @ offset
        of_right = right @ offset
        right = right.T.tocsr()
        for rows in row_blocks(len(of_left), len(of_right)):
            products = (left[rows] @ right).toarray()
            yield rows, products - of_left[rows, None] - of_right
