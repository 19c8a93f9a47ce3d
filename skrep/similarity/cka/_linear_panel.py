"""Linear CKA on many pairs of layers, whose products are best made all together."""

from collections.abc import Sequence
from math import prod
from operator import call

import numpy as np

from ..._core._device import TensorRows
from ..._core._memory import check_memory, float64_bytes
from ..._core._rows import find_remote
from ..._core._types import Array, Rows
from ..._inputs._arrays import check_enough_rows
from ..._inputs._options import check_flag
from ..._study._carriers import carrier_cautions
from .._gram_products import ByOrder, gram_products
from .._measure import BuiltInMeasure
from .._panel import Panel
from ._alignment import Task, UnitLayer, gram_sums
from ._cka import undefined_cautions
from ._debiasing import MIN_UNITS, Debiaser, without_each_group
from ._hsic import gram_norms, min_rows


class LinearMeasure(BuiltInMeasure):
    """Linear CKA. Its layers are prepared and compared by a `LinearPanel`."""

    _keeps = (TensorRows,)

    def __init__(self, debiased: bool = False) -> None:
        self.debiased = check_flag(debiased, "debiased")
        self.title = "debiased CKA" if self.debiased else "linear CKA"
        self.lowest = -1.0 if self.debiased else 0.0
        self.min_rows = min_rows(self.debiased)

    def _memory(self, n_rows: int, width: int) -> float:
        """Return 0, since the values are found in blocks."""
        return 0.0

    def _check_layers(self, layers: Sequence[Rows], names: Sequence[str]) -> None:
        """Note the layers in which a few rows or one direction carry the value."""
        self._cautions += carrier_cautions(layers, names, debiased=self.debiased)


class LinearPanel(Panel):
    """The panel of a `LinearMeasure`."""

    measure: LinearMeasure
    _norms: Array  # of each layer's Gram matrix, at a trace of 1; NaN if it has none
    _by_group: Array  # each group's part of each of `_all_pairs`

    def values(self, with_jackknife: bool = False) -> Array:
        """Return the matrix. This runs first, and is told if `jackknife` follows."""
        if self.measure.debiased and (with_jackknife or self.groups is not None):
            products, whole = self._products_by_group()
        else:
            products, whole = self._products_in_blocks()
        self._norms = gram_norms(products[: len(whole)], whole)
        is_defined = ~np.isnan(self._norms)
        self.measure._cautions += undefined_cautions(
            is_defined, whole > 0, self.grid.labels
        )
        return self._cka(products, self._norms)

    @property
    def _all_pairs(self) -> list[tuple[int, int]]:
        """Each layer with itself, and then the pairs of the matrix."""
        return [*((i, i) for i in range(len(self.grid.layers))), *self.pairs]

    def _cka(self, products: Array, norms: Array) -> Array:
        first, second = np.transpose(self.pairs)
        values = products[len(norms) :] / (norms[first] * norms[second])
        return self.grid.arrange(self.pairs, np.minimum(values, 1))

    def _products_in_blocks(self) -> tuple[Array, Array]:
        layers = self.grid.layers
        workers = self.workers
        if find_remote(*layers) is not None:
            workers = workers._replace(n_jobs=1)

        def run(tasks: list[Task]) -> list[Array]:
            return workers.map(call, tasks, "CKA", len(tasks))

        pairs = [(i, j) for i, j in self.pairs if i != j]
        sums = gram_sums(layers, pairs, self.measure.debiased, run)
        first, second = np.transpose(self._all_pairs)
        return sums.hsic(self.measure.debiased)[first, second], sums.products.diagonal()

    def _debiaser(self) -> Debiaser:
        groups = np.arange(self.grid.n_samples) if self.groups is None else self.groups
        return Debiaser(groups, len(self.grid.layers))

    def _products_by_group(self) -> tuple[Array, Array]:
        layers = self.grid.layers
        widest = max(layer.shape[1] for layer in layers)
        n_columns = len(self._all_pairs) + widest
        check_memory(
            float64_bytes(self.grid.n_samples * n_columns, n_copies=3),
            f"Debiased CKA with intervals or groups on {self.grid.n_samples:,} rows",
            "Use fewer rows or layers, use cka_matrix",
        )
        self._by_group, whole = self._debiaser().products_by_group(
            layers, self._all_pairs
        )
        return self._by_group.sum(axis=1), whole[: len(layers)]

    def exact_chance(self) -> Array | None:
        """Return the matrix's mean over all permutations, if a formula gives it."""
        scale = 1 / np.outer(
            self._norms[self.grid.rows], self._norms[self.grid.columns]
        )
        if self.measure.debiased:
            return 0 * scale
        return scale / (self.grid.n_samples - 1) if self.groups is None else None

    def exact_spread(self) -> float | None:
        """Return each cell's deviation over all permutations, if a formula gives it.

        Debiased Gram matrices fill n·(n − 3)/2 dimensions, which permutations mix
        evenly.
        """
        if not self.measure.debiased or self.groups is not None:
            return None
        return float(np.sqrt(2 / (self.grid.n_samples * (self.grid.n_samples - 3))))

    def by_order(self) -> ByOrder:
        """Return the matrix as a function of the order of the columns' rows."""
        grid = self.grid
        check_memory(
            float64_bytes(sum(prod(layer.shape) for layer in grid.layers)),
            f"Permuting {len(grid.layers)} layers of {grid.n_samples:,} rows",
            "Pass n_permutations=0, use fewer rows",
        )
        centred = [UnitLayer.of(layer, np.float64).read() for layer in grid.layers]
        products = gram_products(
            [centred[i] for i in grid.rows], [centred[j] for j in grid.columns]
        )
        norms = np.outer(self._norms[grid.rows], self._norms[grid.columns])
        if not self.measure.debiased:
            return lambda order: products(order) / norms
        debiaser = self._debiaser()
        parts = [debiaser.debias(layer) for layer in centred]
        left = [parts[i] for i in grid.rows]
        right = [parts[j] for j in grid.columns]

        def matrix(order: Array) -> Array:
            return (products(order) + debiaser.corrections(left, right, order)) / norms

        return matrix

    def jackknife(
        self, rng: np.random.Generator, runs: Array | None
    ) -> tuple[Array, Array]:
        """Return the matrix without each row or group in turn, and their sizes."""
        if runs is not None or not self.measure.debiased:
            return super().jackknife(rng, runs)
        n_units = self._by_group.shape[1]
        check_enough_rows(n_units - 1, MIN_UNITS)
        products = without_each_group(self._by_group)
        n_layers = len(self.grid.layers)
        # With groups the formula is not exact, and may take too much from a layer.
        squares = np.maximum(products[:n_layers], 1e-3 * self._norms[:, None] ** 2)
        sizes = np.ones(n_units) if self.groups is None else np.bincount(self.groups)
        return np.maximum(self._cka(products, np.sqrt(squares)), -1), sizes
