"""What is regressed out of both sides before they are compared, such as batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import linalg

from .._core._columns import TargetColumns
from .._core._linalg import matmul
from .._core._memory import check_memory, float64_bytes
from .._core._moments import centred_copy
from .._core._pca import regress_out, total_squares
from .._core._types import Array, Rows
from .._inputs._dissimilarities import Dissimilarities
from .._inputs._labels import group_leaders
from .._inputs._targets import as_columns, check_targets

# A remainder with less than this share of a layer's variance is only rounding.
ROUNDING = 1e-24
# With fewer rows beyond the confounds, any two sets of residuals are nearly the same.
MIN_FREE_ROWS = 5


@dataclass(frozen=True, eq=False)
class Confounds:
    """Quantities and categories for each row."""

    columns: TargetColumns
    batches: Array | None  # the codes of the categories that have the most levels

    @classmethod
    def read(cls, confounds: Any, n_rows: int, width: int) -> "Confounds":
        """Validate a user's confounds, for layers of up to some width."""
        parts = check_targets(
            confounds, n_rows, role="Confound", must_vary=False, allows_columns=True
        )
        columns = as_columns(parts)
        k = columns.shape[1]
        check_memory(
            float64_bytes(k * (k + width), n_copies=4),
            f"Regressing out {k:,} confounds",
            "Use fewer",
        )
        finest = max(parts, key=lambda part: part.n_classes)
        return cls(columns, finest.values if finest.n_classes else None)

    def residuals(self, layer: Rows) -> Array:
        """Return what least squares on the confounds leaves of a layer."""
        if isinstance(layer, Dissimilarities):
            raise TypeError(
                "confounds are regressed out of features, which Dissimilarities lack. "
                "Remove them before the dissimilarities are computed."
            )
        n_rows, width = layer.shape
        check_memory(float64_bytes(n_rows * width), "The residuals of a layer")
        left = np.asarray(regress_out(layer, self.columns))
        before, after = total_squares([layer, left])
        return left * (after > ROUNDING * before)

    @cached_property
    def _basis(self) -> Array:
        """Orthonormal columns that span the centred confounds."""
        n_rows, k = self.columns.shape
        check_memory(
            float64_bytes(n_rows * k, n_copies=6), f"Permuting {k:,} confounds"
        )
        columns = centred_copy(np.asarray(self.columns, float), standardize=True)
        return linalg.orth(columns, 1e-8) if columns.size else columns

    def redrawn(self, residuals: Sequence[Array], order: Array) -> list[Array]:
        """Return residuals with their rows in an order, and still residuals.

        Permuted rows are orthogonal to the permuted confounds. Reflecting those onto
        the real ones loses no variance, as with the basis of Huh and Jhun (2001).
        Regressing again would, and the chance level of wide layers would be too low.
        """
        moved = [X[order] - X[order].mean(axis=0) for X in residuals]
        real = self._basis
        if not real.size:
            return moved
        drawn = linalg.qr(real[order] - real[order].mean(axis=0), mode="economic")[0]
        left, cosines, right = linalg.svd(matmul(real.T, drawn))
        real, drawn = matmul(real, left), matmul(drawn, right.T)
        mirrors = (real + drawn) / (1 + cosines)
        for X in moved:
            X -= matmul(drawn, matmul(drawn.T, X))  # for an order that repeats rows
            X -= matmul(mirrors, matmul(real.T, X))
        return moved

    def without_both(self, residuals: Sequence[Array], order: Array) -> list[Array]:
        """Return residuals less their part along the confounds in another order too."""
        if not self._basis.size:
            return list(residuals)
        drawn = self._basis[order] - self._basis[order].mean(axis=0)
        both = linalg.orth(np.hstack([self._basis, drawn]), 1e-8)
        if len(both) - both.shape[1] < MIN_FREE_ROWS:
            return [np.zeros_like(X) for X in residuals]  # the test is then undecided
        return [X - matmul(both, matmul(both.T, X)) for X in residuals]

    def untied(self, residuals: Array, rng: np.random.Generator) -> Array:
        """Return residuals with noise in place of what was regressed out.

        Those of a batch add up to 0, which in sorted rows would look like memory.
        """
        n_rows, k = self.columns.shape
        noise = rng.permutation(residuals) * np.sqrt(n_rows / max(n_rows - k, 1))
        return residuals + noise - self.residuals(noise)

    def are_kept_by(self, order: Array) -> bool:
        """Tell whether an order moves only rows that have the same confounds."""
        return all(np.array_equal(part[order], part) for part in self.columns.parts)

    def batches_of(self, units: Array) -> Array | None:
        """Return each row's batch, unless some unit lies in several."""
        if self.batches is None or group_leaders(self.batches, units) is None:
            return None
        return self.batches
