"""Linear CKA of two layers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..._core._pca import axes_memory, drop_leading, regress_out, total_squares
from ..._core._rows import read, rows_of_matrix
from ..._core._types import Array, Rows
from ..._inputs._arrays import IN_BLOCKS, check_matrix, check_pair, check_row_order
from ..._inputs._labels import check_groups
from ..._inputs._options import check_flag, check_int
from ..._study._carriers import carrier_cautions
from ..._study.metrics._outputs import represent
from ...exceptions import Caution, warn_of
from .._confounds import ROUNDING, Confounds
from ._alignment import gram_sums
from ._debiasing import Debiaser
from ._hsic import GramSums, gram_norms, min_rows


def linear_cka(
    A: Any,
    B: Any,
    *,
    debiased: bool = False,
    drop_top: int = 0,
    confounds: Any = None,
    groups: Any = None,
) -> float:
    """Return ``‖AᵀB‖² / (‖AᵀA‖·‖BᵀB‖)`` for centred columns, in Frobenius norms.

    Parameters
    ----------
    A, B : array-like of shape (n_samples, ...)
        Two representations of the same rows, of any widths.
    debiased : bool, default=False
        Whether to use the unbiased estimate of HSIC, which is near 0 for unrelated
        layers at any size and may be negative.
    drop_top : int, default=0
        The number of leading principal directions to remove from each side.
    confounds : array-like, mapping or DataFrame of n_samples rows, default=None
        What to regress out of both sides first. Floats are quantities; integers and
        strings are categories. Residuals are tied to each other, so with few rows for
        each confound even debiased CKA of unrelated layers is above 0. `LinearCKA`
        gives a chance level that allows for that.
    groups : array-like of shape (n_samples,), default=None
        Rows that are not independent. Debiased CKA then leaves out the pairs of rows
        within a group, so that it stays near 0 for unrelated layers.

    Returns
    -------
    float
        1 for layers that differ by a rotation and a scale. NaN, with a warning, if a
        side has no variance.

    See Also
    --------
    LinearCKA : Gives the value's chance level too.
    similarity_matrix : The same for all layers, with intervals and p-values.

    References
    ----------
    Kornblith, Norouzi, Lee and Hinton (2019). Similarity of Neural Network
    Representations Revisited. ICML.

    Song, Smola, Gretton, Bedo and Borgwardt (2012). Feature Selection via Dependence
    Maximization. JMLR 13.

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import linear_cka
    >>> A, B = np.random.default_rng(0).normal(size=(2, 40, 2000))
    >>> round(linear_cka(A, B), 2), abs(linear_cka(A, B, debiased=True)) < 0.1
    (0.98, True)
    """
    debiased = check_flag(debiased, "debiased")
    drop_top = check_int(drop_top, "drop_top", 0)
    cost = axes_memory if drop_top else None
    check_row_order(A=A, B=B, groups=groups, confounds=confounds)
    check = partial(check_matrix, cost=cost, keeps=IN_BLOCKS)
    views = check_pair(A, B, check, min_rows(debiased))
    codes = check_groups(groups, views[0].shape[0])
    sums, left = sums_of_pair(views, debiased, drop_top, confounds)
    cautions = undefined_cautions(sums.is_defined(debiased), sums.is_live, ["A", "B"])
    warn_of(cautions or carrier_cautions(left, ["A", "B"], debiased=debiased))
    if debiased and codes is not None and not cautions:
        return debiased_cka_of_groups(left, codes)
    return float(sums.cka(debiased)[0, 1])


def debiased_cka_of_groups(views: Sequence[Rows], groups: Array) -> float:
    """Return debiased CKA without the pairs of rows that share a group."""
    layers = [rows_of_matrix(read(view)) for view in views]
    by_group, whole = Debiaser(groups, 2).products_by_group(
        layers, [(0, 0), (1, 1), (0, 1)]
    )
    products = by_group.sum(axis=1)
    return float(
        np.minimum(products[2] / gram_norms(products[:2], whole[:2]).prod(), 1)
    )


def remainders(views: Sequence[Rows], drop_top: int, confounds: Any) -> Sequence[Rows]:
    """Return some layers without confounds, and then without leading directions."""
    if confounds is not None:
        width = max(view.shape[1] for view in views)
        known = Confounds.read(confounds, views[0].shape[0], width)
        views = [regress_out(view, known.columns) for view in views]
    return [drop_leading(view, drop_top) for view in views] if drop_top else views


def sums_of_pair(
    views: Sequence[Rows], debiased: bool, drop_top: int, confounds: Any = None
) -> tuple[GramSums, Sequence[Rows]]:
    """Return the sums of what is left of two layers, and those remainders."""
    if confounds is None and not drop_top:
        return gram_sums(views, [(0, 1)], debiased), views
    left = remainders(views, drop_top, confounds)
    # A remainder that is only rounding has no shape to compare.
    live = total_squares(left) > ROUNDING * total_squares(views)
    sums = gram_sums(left, [(0, 1)], debiased)
    return replace(sums, products=sums.products * np.outer(live, live)), left


def undefined_cautions(
    is_defined: Array, is_live: Array, names: Sequence[str]
) -> list[Caution]:
    """Return a caution for each layer that has no CKA."""
    cautions = []
    for i in np.flatnonzero(~is_defined).tolist():
        if is_live[i]:
            why = "nothing is left of it after debiasing"
        else:
            why = "it has no variance, or none that rounding has left"
        text = f"CKA is undefined (NaN) for {names[i]}: {why}."
        cautions.append(Caution("undefined_cka", text))
    return cautions


def cka_scorer(estimator: Any, X: Any, y: Any) -> float:
    """Score a transformer by the linear CKA of its output with y; for ``scoring=``.

    Parameters
    ----------
    estimator : transformer or Pipeline
        Fitted. If a Pipeline ends in a predictor, that predictor's input is used.
    X : array-like of shape (n_samples, n_features)
        The held-out inputs.
    y : array-like of shape (n_samples, ...)
        The representation to compare with.

    Returns
    -------
    float
        The biased CKA, whose chance level rises with the output's width.

    See Also
    --------
    LinearCKA : Gives the chance level too, and can end a Pipeline.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.decomposition import PCA
    >>> from sklearn.model_selection import cross_val_score
    >>> from skrep import cka_scorer
    >>> X = load_iris().data
    >>> cross_val_score(PCA(4), X, X, scoring=cka_scorer, cv=2).round(3)
    array([1., 1.])
    """
    return linear_cka(represent(estimator, X), y)
