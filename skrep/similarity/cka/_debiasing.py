"""Debiased CKA with groups, and its jackknife.

Debiasing drops the Gram matrix's diagonal, and removes from the other entries the
offsets a_i + a_j that fit them best. With groups, it drops every entry within a group.
Whatever the groups' sizes, the product of two such matrices then has a mean of 0 for
unrelated layers. No n × n matrix is needed, since all corrections are sums over rows
or over pairs within groups.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._core._device import to_host
from ..._core._linalg import matmul
from ..._core._memory import check_memory, float64_bytes
from ..._core._moments import Pair
from ..._core._rows import work_dtype
from ..._core._types import Array, Matrix, Rows
from ._alignment import UnitLayer, cancels, products_by_row

# Fitting the offsets uses up all that fewer rows or groups have.
MIN_UNITS = 4


class Debiased(NamedTuple):
    """What debiasing takes from one layer's Gram matrix."""

    offsets: Array  # (n_rows,)
    dropped: Array  # the entries within groups, less their offsets


class Debiaser:
    """Debiases layers whose rows have the same groups."""

    def __init__(self, groups: Array, n_layers: int) -> None:
        self.groups = groups
        self.sizes = np.bincount(groups)
        if len(self.sizes) < MIN_UNITS:
            raise ValueError(
                f"Debiased CKA needs at least {MIN_UNITS} groups, got "
                f"{len(self.sizes)}."
            )
        n_entries = np.square(self.sizes.astype(float)).sum()
        check_memory(
            float64_bytes(n_entries, n_copies=n_layers + 6),
            f"Debiasing within groups of up to {self.sizes.max():,} rows",
            "Use fewer rows of each group",
        )
        # For each size, the rows of the groups of that size, as (n_groups, size).
        group_sizes = self.sizes[groups]
        in_order = np.lexsort((groups, group_sizes))
        self.members = [
            in_order[group_sizes[in_order] == size].reshape(-1, size)
            for size in np.unique(self.sizes)
        ]
        # The row and column of each entry within a group, and each row's first entry.
        self.rows = np.repeat(in_order, group_sizes[in_order])
        self.columns = np.concatenate(
            [np.tile(members, members.shape[1]).ravel() for members in self.members]
        )
        self.starts = np.empty_like(in_order)
        self.starts[in_order] = group_sizes[in_order].cumsum() - group_sizes[in_order]

    def debias(self, centred: Matrix) -> Debiased:
        """Return the corrections for a centred layer."""
        blocks = (centred[members] for members in self.members)
        within = np.concatenate([to_host(block @ block.mT).ravel() for block in blocks])
        # Whole rows of a centred Gram matrix add up to 0.
        offsets = self._fit_offsets(-np.bincount(self.rows, within))
        return Debiased(offsets, within - offsets[self.rows] - offsets[self.columns])

    def _fit_offsets(self, row_sums: Array) -> Array:
        """Solve the normal equations, given each row's sum outside its own group."""
        n = len(row_sums)
        sizes = self.sizes
        group_sums = np.bincount(self.groups, row_sums)
        # A group's total offset t solves (n − 2·size)·t + size·total = its sum. The
        # solution is smooth where a group has half of the rows, but this form is not.
        slopes = np.where(n == 2 * sizes, 1e-7 * n, n - 2 * sizes)
        total = (group_sums / slopes).sum() / (1 + (sizes / slopes).sum())
        group_offsets = (group_sums - sizes * total) / slopes / sizes
        gaps = row_sums - (group_sums / sizes)[self.groups]
        return gaps / (n - sizes)[self.groups] + group_offsets[self.groups]

    def products_by_group(
        self, layers: Sequence[Rows], pairs: Sequence[Pair]
    ) -> tuple[Array, Array]:
        """Return each group's part of the products of pairs of debiased Gram matrices.

        They have the shape (n_pairs, n_groups). The products before debiasing come too.
        """
        dtype = work_dtype(*layers)
        units = [UnitLayer.of(layer, np.float64) for layer in layers]
        parts = [self.debias(unit.read()) for unit in units]
        offsets = np.array([part.offsets for part in parts])
        corrections = np.zeros((len(pairs), len(self.groups)))
        first, second = np.transpose(pairs)
        for i, unit in enumerate(units):
            centred = unit.read()
            cross_terms = to_host(matmul(matmul(offsets, centred), centred.T))
            corrections[first == i] -= cross_terms[second[first == i]]
            corrections[second == i] -= cross_terms[first[second == i]]
        for correction, (i, j) in zip(corrections, pairs, strict=True):
            a, b = offsets[i], offsets[j]
            correction += len(a) * a * b + a * b.sum() + b * a.sum() + (a * b).sum()
            correction -= np.bincount(self.rows, parts[i].dropped * parts[j].dropped)

        plain = products_by_row(layers, pairs, dtype)
        is_same_group = first == second
        whole = plain[is_same_group].sum(axis=1)
        if cancels(whole + corrections[is_same_group].sum(axis=1), whole, dtype):
            plain = products_by_row(layers, pairs, np.float64)
        by_group = [np.bincount(self.groups, by_row) for by_row in plain + corrections]
        return np.array(by_group), plain.sum(axis=1)

    def corrections(
        self, left: Sequence[Debiased], right: Sequence[Debiased], order: Array
    ) -> Array:
        """Return what debiasing adds to each product, with the right rows in `order`.

        The order must exchange whole groups, row for row.
        """
        places = np.arange(len(self.rows)) - self.starts[self.rows]
        entries = self.starts[order[self.rows]] + places
        a = np.array([part.offsets for part in left])
        b = np.array([part.offsets[order] for part in right])
        dropped = matmul(
            np.array([part.dropped for part in left]),
            np.array([part.dropped[entries] for part in right]).T,
        )
        sums = np.outer(a.sum(axis=1), b.sum(axis=1))
        return 2 * len(order) * matmul(a, b.T) + 2 * sums - dropped


def without_each_group(by_group: Array) -> Array:
    """Turn each group's part of a product into the product without that group.

    This is exact for single rows, whose offsets would be fitted again.
    """
    n_groups = by_group.shape[-1]
    refit = (n_groups - 2) / (n_groups - 3)
    return by_group.sum(axis=-1, keepdims=True) - 2 * refit * by_group
