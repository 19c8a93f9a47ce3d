"""Cross-validate probes on any number of layers, with the same folds and controls."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from .._evaluation._controls import (
    few_types_seen,
    shuffled_targets,
    target_distribution,
    type_targets,
)
from .._evaluation._folds import inner_splits, make_splits
from .._inputs._arrays import check_matrix
from .._inputs._labels import check_groups, check_labels
from .._inputs._options import draw_seed
from .._inputs._targets import Target, check_targets
from .._math._columns import TargetColumns
from .._math._ridge import (
    RidgeFit,
    fit_ridge,
    fit_ridge_to_sets,
    predict,
    ridge_memory,
)
from .._math._rows import reduce_rows, row_blocks
from .._math._scores import Scores, Tally, add_tallies, summarise, tally
from .._math._types import Array, Rows, Split
from ..exceptions import SkrepWarning
from ._any_probe import check_probe, fit_probe, seeded_clone, shares_one_system, widen
from ._control_task import ControlTaskProbe
from ._ridge_base import USE_A_CLASSIFIER, AlphaSearch
from ._ridge_cv import RidgeProbeCV

# Errors are summed within this many bins of rows or groups, which bounds the memory
# that intervals take and leaves their variance unbiased.
MAX_UNITS = 4096


@dataclass(frozen=True, eq=False)
class Study:
    """Everything about a probing study but the layers.

    Each part of `Y` holds one target in its first column and its controls after it.
    """

    targets: list[Target]
    Y: TargetColumns
    splits: list[Split]
    groups: Array | None
    probe: Any
    seed: int
    cautions: tuple[str, ...]

    @property
    def n_rows(self) -> int:
        """The number of rows that every layer must have."""
        return self.Y.shape[0]

    @property
    def units(self) -> Array:
        """The bin of each row; intervals take bins to be independent."""
        ids = np.arange(self.n_rows) if self.groups is None else self.groups
        return (ids % MAX_UNITS).astype(np.int16)

    @property
    def is_ridge(self) -> bool:
        """Whether the fast path applies."""
        return shares_one_system(self.probe) and getattr(self.probe, "cv", None) is None

    def without_controls(self) -> "Study":
        """Return the study of the real targets alone, for baselines."""
        parts = tuple(part[:, :1] for part in self.Y.parts)
        return replace(self, Y=TargetColumns(parts, self.Y.n_classes))

    def check_layer(self, layer: Any, name: str) -> Rows:
        """Validate a layer against this study's rows and the memory limit."""
        k = self.Y.shape[1]

        def cost(n: int, d: int) -> float:
            if not self.is_ridge:
                return 16.0 * n * d  # a fold's rows, and the probe's own copy
            return ridge_memory(n, d, k) + 8.0 * len(self.splits) * d * k

        return check_matrix(
            layer, name, n_rows=self.n_rows, cost=cost, streams=self.is_ridge
        )

    def chance(self) -> Array:
        """Return each target's chance level on these folds."""
        return chance_scores(self.targets, self.splits)

    def score(self, X: Rows) -> Scores:
        """Cross-validate the probe on one layer."""
        if self.is_ridge:
            return self.score_fits(X, list(self._ridge_fits(X)))
        units, at_edge = self.units, np.zeros(len(self.targets), dtype=bool)
        tallies = [
            tally(self.Y[b], self._predict(X, a, b), units[b], units.max() + 1)
            for a, b in self.splits
        ]
        return summarise(self.Y, self.splits, units, tallies, at_edge)

    def score_fits(self, X: Rows, fits: Sequence[RidgeFit]) -> Scores:
        """Score a linear map for each fold on that fold's held-out rows."""
        units = self.units
        jobs = [
            (partial(_tally_ridge, fit=fit, n_bins=units.max() + 1), test)
            for fit, (_, test) in zip(fits, self.splits, strict=True)
        ]
        tallies = reduce_rows([X, self.Y, units], jobs, add_tallies)
        edges = np.any([fit.at_edge for fit in fits], axis=0)
        at_edge = edges.reshape(len(self.Y.parts), -1)[:, 0]
        return summarise(self.Y, self.splits, units, tallies, at_edge)

    @property
    def is_nested(self) -> bool:
        """Whether alpha is chosen on inner folds of groups."""
        return self.groups is not None and isinstance(self.probe, AlphaSearch)

    def inner_splits(self, train: Array) -> list[Split]:
        """Return the folds of `train` that choose alpha; none if GCV does."""
        return inner_splits(np.asarray(self.groups), train) if self.is_nested else []

    def _ridge_fits(self, X: Rows) -> Iterator[RidgeFit]:
        penalty, trains = self.probe._penalty(), [train for train, _ in self.splits]
        if self.is_nested:
            fits: Iterator[RidgeFit] = (
                fit_ridge(X, self.Y, penalty, t, splits=self.inner_splits(t))
                for t in trains
            )
        else:
            fits = fit_ridge_to_sets(X, self.Y, penalty, trains)
        return (replace(fit, moments=None) for fit in fits)

    def _predict(self, X: Rows, train: Array, test: Array) -> list[Array]:
        """Fit a clone of any probe to each target and control, and predict."""
        X_train, X_test = widen(np.asarray(X[train])), widen(np.asarray(X[test]))
        groups = None if self.groups is None else self.groups[train]
        parts = []
        for target, part in zip(self.targets, self.Y.parts, strict=True):
            columns = []
            for values in part[train].T:
                probe = seeded_clone(self.probe, self.seed)
                fit_probe(probe, X_train.copy(), target.labels(values), None, groups)
                guess = np.ravel(probe.predict(X_test.copy()))
                if target.classes is not None:
                    guess = np.searchsorted(target.classes, guess)
                columns.append(guess)
            parts.append(np.column_stack(columns))
        return parts


def chance_scores(targets: Sequence[Target], splits: Sequence[Split]) -> Array:
    """Return the training majority's accuracy for classes, and 0 for R²."""
    chance = np.zeros(len(targets))
    for i, target in enumerate(targets):
        if target.n_classes:
            y = target.values
            hits = [y[b] == np.bincount(y[a]).argmax() for a, b in splits]
            chance[i] = np.mean([hit.mean() for hit in hits])
    return chance


def _tally_ridge(
    X: Rows, Y: TargetColumns, units: Array, *, rows: Array, fit: RidgeFit, n_bins: int
) -> Tally:
    tallies = []
    for block in row_blocks(X.shape[0], X.shape[1] + len(fit.intercept), rows):
        guesses = Y.decode(predict(X[block], fit.coef, fit.intercept))
        tallies.append(tally(Y[block], guesses, units[block], n_bins))
    return add_tallies(tallies)


def plan_study(
    targets: list[Target],
    *,
    probe: Any,
    cv: Any,
    groups: Any,
    rng: np.random.Generator,
    types: Any = None,
    n_controls: int = 0,
) -> Study:
    """Validate the arguments of a study, and draw its folds and controls."""
    targets = match_targets(targets, probe)
    n_rows = len(targets[0].values)
    groups = check_groups(groups, n_rows)
    fold_seed, control_seed, probe_seed = (draw_seed(rng) for _ in range(3))
    splits = splits_for(targets, cv, groups, fold_seed)

    cautions = list(_check_design(targets, splits, groups))
    if types is not None:
        types = check_labels(types, "types", n_rows)
        codes = types[1]
        seen = np.mean([np.isin(codes[b], codes[a]).mean() for a, b in splits])
        if n_controls and (caution := few_types_seen(float(seen))):
            cautions.append(caution)
    for caution in cautions:
        warnings.warn(caution, SkrepWarning, stacklevel=3)

    parts = []
    for target in targets:
        values = target.values
        if types is None or not n_controls:
            controls = shuffled_targets(values, groups, n_controls, control_seed)
        else:
            distribution = target_distribution(values)
            controls = type_targets(distribution, types, n_controls, control_seed)
        parts.append(np.column_stack([values, *controls]))
    Y = TargetColumns(tuple(parts), tuple(target.n_classes for target in targets))
    # On the fast path only the probe's penalty counts, so one default serves all.
    probe = RidgeProbeCV() if probe is None else probe
    return Study(targets, Y, splits, groups, probe, probe_seed, tuple(cautions))


def splits_for(
    targets: list[Target], cv: Any, groups: Array | None, seed: int
) -> list[Split]:
    """Return the folds of `cv`; those of an int are stratified by the first classes."""
    lead = next((target for target in targets if target.n_classes), targets[0])
    return make_splits(cv, lead.values, groups, stratify=lead.n_classes > 0, seed=seed)


def match_targets(targets: list[Target], probe: Any) -> list[Target]:
    """Return the targets as a user's probe, if there is one, will see them."""
    if probe is None:
        return targets
    if isinstance(check_probe(probe), ControlTaskProbe):
        raise TypeError("Pass the inner probe: the controls are run for you.")
    return [_match(target, probe) for target in targets]


def _match(target: Target, probe: Any) -> Target:
    """Return the target as `probe` will see it, or say why the two do not fit."""
    if bool(target.n_classes) == is_classifier(probe):
        return target
    if target.n_classes:
        raise ValueError(
            f"Target {target.name!r} holds classes, but the probe is a regressor. "
            f"{USE_A_CLASSIFIER} For a quantity, pass floats."
        )
    if (target.values % 1).any():
        raise ValueError(
            f"Target {target.name!r} is a quantity, but the probe is a classifier. Use "
            "a regressor such as RidgeProbe."
        )
    return check_targets({target.name: target.values.astype(np.int64)})[0]


def _check_design(
    targets: Sequence[Target], splits: Sequence[Split], groups: Array | None
) -> Iterator[str]:
    """Refuse folds on which a score is undefined, and yield cautions about the rest."""
    for target in targets:
        is_integer = target.classes is not None and target.classes.dtype.kind in "iu"
        if target.n_classes > max(len(target.values) / (10 if is_integer else 2), 20):
            yield (
                f"Target {target.name!r} is read as {target.n_classes} classes, for "
                f"{len(target.values)} rows. If it is a quantity, pass floats."
            )
        if not target.n_classes and any(
            not np.ptp(target.values[b]) for _, b in splits
        ):
            raise ValueError(
                f"Target {target.name!r} is constant in a held-out fold, where R² is "
                "undefined. Use fewer, larger folds."
            )
    ids = np.arange(len(targets[0].values)) if groups is None else groups
    if any(np.isin(ids[test], ids[train]).any() for train, test in splits):
        what = "Rows" if groups is None else "Groups"
        yield f"{what} lie on both sides of a fold of cv, so scores may be too high."
