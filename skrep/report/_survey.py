"""The audit's measures that take a subsample: neighbours, PCA and coding rates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from .._display._results import listing
from .._evaluation._design import make_design
from .._evaluation._metric import Metric
from .._inputs._labels import groups_of
from .._inputs._targets import Target
from .._math._coding import rates, reduction_bound
from .._math._cpu._neighbors import NeighborIndex
from .._math._hsic import reciprocal
from .._math._moments import centred_copy
from .._math._pca import principal_axes
from .._math._shuffle import shuffled_rows
from .._math._types import Array, Split
from ..neighbors import check_projection
from ..neighbors._error import MANY_COLUMNS, dominant_column, leave_one_out
from ..probing import PCACurve
from ..probing._pca_curve import probe_components
from ..probing._prober import Prober
from ..similarity import CKAMatrix

EPS = 0.5
MAX_COMPONENTS = 256
MAX_FOLDS = 5

NEIGHBOR_COLUMNS = (
    "layer",
    "target",
    "error",
    "input_error",
    "random_error",
    "chance_error",
)
GEOMETRY_COLUMNS = ("layer", "target", "rate_reduction", "random", "shuffled", "bound")


class NeighborError(NamedTuple):
    """A leave-one-out error, and its chance level."""

    error: float = np.nan
    chance: float = np.nan


@dataclass
class Survey:
    """Measures of one subsample, which note their cautions as they go."""

    targets: list[Target]
    groups: Array | None
    cv: int | list[Split]
    seed: int
    cautions: list[str] = field(default_factory=list)

    @classmethod
    def of_rows(
        cls,
        rows: Array,
        targets: list[Target],
        groups: Array | None,
        splits: list[Split] | None,
        seed: int,
    ) -> Self:
        """Restrict a study to ascending `rows`, keeping the user's own folds if any."""
        groups = groups_of(groups, rows)
        n_folds = MAX_FOLDS if groups is None else min(MAX_FOLDS, int(groups.max()) + 1)
        survey = cls([target.take(rows) for target in targets], groups, n_folds, seed)
        if splits is not None:
            survey.cv = [
                (
                    np.flatnonzero(np.isin(rows, train)),
                    np.flatnonzero(np.isin(rows, test)),
                )
                for train, test in splits[:: -(-len(splits) // MAX_FOLDS)]
            ]
        if splits is not None and groups is None:
            survey.cautions.append(
                "Neighbour errors leave out single rows, not the folds of cv. If rows "
                "that belong together flatter them, pass groups."
            )
        return survey

    def neighbor_table(
        self,
        layers: Mapping[str, Array],
        twin: Mapping[str, Array],
        inputs: Array | None,
    ) -> dict[str, Array]:
        """Return the table of NEIGHBOR_COLUMNS, and note dominant columns."""
        rows = []
        dominated = {}
        of_inputs = self._neighbor_errors(inputs)
        for name, X in layers.items():
            index = NeighborIndex(X)
            own = self._neighbor_errors(X, index)
            of_twin = self._neighbor_errors(twin.get(name))
            for target in (target.name for target in self.targets):
                error, chance = own[target]
                baselines = (of_inputs[target].error, of_twin[target].error)
                rows.append((name, target, error, *baselines, chance))
            if caution := dominant_column(index):
                dominated[name] = caution
        if dominated:
            first, *others = dominated
            also = f" One column also dominates {listing(others)}." if others else ""
            self.cautions.append(f"Layer “{first}”: {dominated[first]}{also}")
        return as_table(NEIGHBOR_COLUMNS, rows)

    def _neighbor_errors(
        self, X: Array | None, index: NeighborIndex | None = None
    ) -> dict[str, NeighborError]:
        """Return each target's error among the rows that have it; NaN without X."""
        errors = {target.name: NeighborError() for target in self.targets}
        if X is None:
            return errors
        results = []
        if complete := [target for target in self.targets if target.is_known is None]:
            index = index or NeighborIndex(X)
            results.append(leave_one_out(index, X, complete, 1, self.groups))
        for target in self.targets:
            if target.is_known is not None and self._has_two_units(target):
                known = X[target.is_known]
                groups = groups_of(self.groups, target.is_known)
                alone = [target.take(target.is_known)]
                results.append(
                    leave_one_out(NeighborIndex(known), known, alone, 1, groups)
                )
        for result in results:
            for i, name in enumerate(result.targets):
                errors[name] = NeighborError(result.error[i], result.chance_error[i])
        return errors

    def _has_two_units(self, target: Target) -> bool:
        """Tell whether the subsample has a target in at least two rows or groups."""
        ids = np.arange(len(target.values)) if self.groups is None else self.groups
        return len(np.unique(ids[target.known_rows])) > 1

    def geometry_rows(
        self, name: str, X: Array, twin: Array | None
    ) -> list[tuple[Any, ...]]:
        """Return a layer's rows of the table of GEOMETRY_COLUMNS."""
        rows = []
        for target in self.targets:
            if not (target.n_classes and self._has_two_units(target)):
                continue
            known = target.known_rows
            codes = np.unique(target.values[known], return_inverse=True)[1]
            rng = np.random.default_rng(self.seed)
            (order,) = shuffled_rows(codes, groups_of(self.groups, known), 1, rng)
            own = _reduction(X[known], codes)
            of_twin = np.nan if twin is None else _reduction(twin[known], codes)
            shuffled = _reduction(X[known], codes[order])
            bound = reduction_bound(np.bincount(codes), X.shape[1], EPS)
            rows.append((name, target.name, own, of_twin, shuffled, bound))
        return rows

    def pca_curve(
        self, name: str, X: Array, target: Target, metric: Metric
    ) -> PCACurve | None:
        """Return a target's PCA curve in one layer, and check that layer's picture."""
        rng = np.random.default_rng(self.seed)
        known = target.known_rows
        try:
            design = make_design(
                [target], [metric], cv=self.cv, groups=self.groups, rng=rng
            )
            fewest = min(len(train) for train, _ in design.tasks[0].splits)
            most = min(MAX_COMPONENTS, X.shape[1], max(fewest // 2, 1))
            curve = probe_components(Prober(design, None), X, most)
            hidden = check_projection(
                X[known],
                principal_axes(X, 2).project(X[known]),
                {target.name: target.values[known]},
                groups=groups_of(self.groups, known),
                random_state=self.seed,
            ).hidden
        except ValueError as error:
            self.cautions.append(
                f"No PCA curve for {target.name} in layer “{name}”: {error}"
            )
            return None
        if hidden:
            self.cautions.append(
                f"A 2-D PCA picture of layer “{name}” hides {target.name}: neighbours "
                "share it in the full layer, and not in the picture."
            )
        return curve

    def check_cka(self, layers: Mapping[str, Array], cka: CKAMatrix) -> None:
        """Note the layers for which CKA is undefined, one direction, or near chance."""
        flat, peaked = [], []
        for (name, X), chance in zip(
            layers.items(), cka.chance.diagonal(), strict=True
        ):
            if np.isnan(chance):
                flat.append(name)
            elif X.shape[1] >= MANY_COLUMNS:
                axes = principal_axes(X, 1)
                # A layer's chance level with itself is trace² / ((n − 1)·‖XᵀX‖²).
                if (axes.squares[0] / axes.total) ** 2 * (len(X) - 1) * chance > 0.8:
                    peaked.append(name)
        if flat:
            self.cautions.append(f"CKA is undefined for {listing(flat)}: no variance.")
        if peaked:
            self.cautions.append(
                f"In {listing(peaked)}, one direction has over 80% of the weight in "
                "CKA. Compare with linear_cka(..., drop_top=1)."
            )
        near = np.argwhere(np.triu(cka.values < cka.chance + 0.05, 1))
        if len(near):
            i, j = near[0]
            others = f", as it is for {len(near) - 1} more pairs" * (len(near) > 1)
            self.cautions.append(
                f"CKA of “{cka.rows[i]}” and “{cka.rows[j]}” is "
                f"{cka.values[i, j]:.2f}, near its chance level of "
                f"{cka.chance[i, j]:.2f}{others}."
            )


def as_table(
    columns: Sequence[str], rows: Sequence[tuple[Any, ...]]
) -> dict[str, Array]:
    """Turn rows into a dict of equal-length columns."""
    return {name: np.array([row[i] for row in rows]) for i, name in enumerate(columns)}


def _reduction(X: Array, codes: Array) -> float:
    """Return the ΔR of rows that are centred and then scaled to unit length."""
    Z = centred_copy(X)
    if not Z.size:
        return 0.0
    Z *= reciprocal(np.linalg.norm(Z, axis=1, keepdims=True))
    # Dead columns are gone, and this eps keeps d / eps² as it was with them.
    whole, by_class = rates(Z, codes, EPS * np.sqrt(Z.shape[1] / X.shape[1]))
    return whole - by_class
