"""CKA from a few sums over centred Gram matrices, however those sums were found."""

from dataclasses import dataclass

import numpy as np

from ..._core._types import Array


@dataclass(frozen=True, eq=False)
class GramSums:
    """Sums over the centred Gram matrices K_1 ... K_m, each scaled to a trace of 1.

    Entries for a pair that was not asked for are arbitrary, and those of a layer with
    no variance are 0.
    """

    n_rows: float
    products: Array  # (m, m): the sum of K_i * K_j
    diagonal_products: Array  # the same over the diagonals; needed only to debias

    def hsic(self, debiased: bool) -> Array:
        """Return HSIC, or Song's unbiased estimate of it, up to a common factor."""
        if not debiased:
            return self.products
        n = self.n_rows
        traces = np.outer(self.is_live, self.is_live) / ((n - 1) * (n - 2))
        return self.products - self.diagonal_products * n / (n - 2) + traces

    @property
    def is_live(self) -> Array:
        """Which layers have any variance."""
        return self.products.diagonal() > 0

    def is_defined(self, debiased: bool) -> Array:
        """Tell which layers have a CKA."""
        return ~np.isnan(self._norms(debiased))

    def _norms(self, debiased: bool) -> Array:
        return gram_norms(self.hsic(debiased).diagonal(), self.products.diagonal())

    def cka(self, debiased: bool) -> Array:
        """Return CKA for every pair, with NaN where it is undefined."""
        norms = self._norms(debiased)
        return np.minimum(self.hsic(debiased) / np.outer(norms, norms), 1)

    def chance(self, debiased: bool) -> Array:
        """Return the exact mean of `cka` over the permutations of one side's rows."""
        norms = self._norms(debiased)
        mean_product = 0.0 if debiased else 1 / (self.n_rows - 1)
        return mean_product / np.outer(norms, norms)


def gram_norms(squares: Array, whole: Array) -> Array:
    """Return the roots of Gram matrices' squared norms, or NaN if nothing is left.

    Debiasing leaves only rounding of a layer whose rows are all equally far apart.
    """
    return np.sqrt(np.where(squares > 1e-11 * whole, squares, np.nan))


def min_rows(debiased: bool) -> int:
    """Return the number of rows below which CKA is undefined."""
    return 4 if debiased else 2


def double_centre(kernel: Array) -> Array:
    """Centre the rows and columns of a symmetric matrix in place."""
    means = kernel.mean(axis=0)
    kernel -= means
    kernel -= (means - means.mean())[:, None]
    return kernel
