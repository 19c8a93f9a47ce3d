"""Turn a ``cv`` argument into rows."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    StratifiedGroupKFold,
    StratifiedKFold,
    check_cv,
)

from .._inputs._options import check_int
from .._inputs._targets import Target
from .._math._types import Array, Split


def make_splits(
    cv: Any, y: Array, groups: Array | None, *, stratify: bool, seed: int = 0
) -> list[Split]:
    """Return the folds of `cv`; an int gives shuffled folds that keep groups whole."""
    if cv is None or isinstance(cv, Integral):
        n_splits = 5 if cv is None else check_int(cv, "cv", 2)
        stratify = stratify and np.unique(y, return_counts=True)[1].max() >= n_splits
        if groups is None:
            splitter = StratifiedKFold if stratify else KFold
        elif (n_groups := groups.max() + 1) < n_splits:
            raise ValueError(
                f"cv={n_splits} needs at least {n_splits} groups, got {n_groups}."
            )
        else:
            splitter = StratifiedGroupKFold if stratify else GroupKFold
        cv = splitter(n_splits, shuffle=True, random_state=seed)
    rows = np.arange(len(y))
    try:
        splits = [
            (rows[train], rows[test])
            for train, test in check_cv(cv).split(np.empty((len(y), 0)), y, groups)
        ]
    except IndexError as error:
        raise ValueError(
            f"cv must give indices of the {len(y)} rows: {error}"
        ) from error
    if not splits or not all(len(train) and len(test) for train, test in splits):
        raise ValueError("cv must give folds, each with training and held-out rows.")
    return splits


def splits_for(
    targets: Sequence[Target], cv: Any, groups: Array | None, seed: int
) -> list[Split]:
    """Return the folds of `cv`; those of an int are stratified by the first classes."""
    lead = next((target for target in targets if target.n_classes), targets[0])
    if lead.is_known is None:
        return make_splits(
            cv, lead.values, groups, stratify=lead.n_classes > 0, seed=seed
        )
    # The rows that lack the target are one more class, so each fold gets its share.
    strata = np.where(lead.is_known, lead.values + 1 if lead.n_classes else 1, 0)
    n_splits = int(cv) if isinstance(cv, Integral) else getattr(cv, "n_splits", 5)
    if np.count_nonzero(strata == 0) < max(n_splits, 2):  # too few to share out
        strata[strata == 0] = np.bincount(strata[lead.is_known]).argmax()
    return make_splits(cv, strata, groups, stratify=True, seed=seed)


def inner_splits(n_rows: int, groups: Array | None, n_splits: int) -> list[Split]:
    """Cut training rows into up to `n_splits` folds that choose alpha."""
    rows = np.empty((n_rows, 0))
    if groups is None:
        if n_rows < 2:
            return []
        return list(
            KFold(min(n_splits, n_rows), shuffle=True, random_state=0).split(rows)
        )
    n_groups = groups.max() + 1
    if n_groups < 2:
        raise ValueError(
            "Choosing alpha needs at least 2 groups among the training rows, got 1. "
            "Use a probe with a fixed alpha."
        )
    # Groups of equal size are dealt out in turn. If classes cycled over them, each
    # fold would hold out a whole class, so their order is shuffled first.
    shuffled = np.random.default_rng(0).permutation(n_groups)[groups]
    return list(GroupKFold(min(n_splits, n_groups)).split(rows, groups=shuffled))
