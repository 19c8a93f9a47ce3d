"""Linear CKA as an estimator.

Debiasing needs each row's squared norm about the final mean, which is unknown while
the rows arrive. The squared norm about any fixed origin differs from it by a linear
term, so it is carried as one more view and corrected at the end.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations_with_replacement
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags

from ..._compat import Versioned
from ..._config import config_context
from ..._core._linalg import matmul, reciprocal
from ..._core._memory import check_memory, float64_bytes
from ..._core._moments import Moments, centre, find_origin, merge_moments, moments_of
from ..._core._pca import axes_memory, leading_eigen, principal_axes
from ..._core._rows import map_rows, work_dtype
from ..._core._sparse import SparseRows
from ..._core._types import Array, Rows
from ..._inputs._arrays import (
    check_enough_rows,
    check_features,
    check_matrix,
    check_row_order,
    unchanged_on_error,
)
from ..._inputs._labels import check_groups, check_weights, require_y
from ..._inputs._options import check_flag, check_int
from ..._study._carriers import carrier_cautions
from ...exceptions import warn_of
from .._similarity_matrix import similarity_matrix
from ._cka import (
    debiased_cka_of_groups,
    linear_cka,
    remainders,
    sums_of_pair,
    undefined_cautions,
)
from ._hsic import GramSums, min_rows

# The views are A, B, and the two columns of their squared norms.
PAIRS = tuple(combinations_with_replacement(range(3), 2))
SIDES = ((0, 0), (0, 1), (1, 1))

# A chance level that has no formula is the mean over this many.
N_PERMUTATIONS = 19

# Up to this total width, fit keeps moments even if there are fewer rows than columns.
ALWAYS_STREAMED_WIDTH = 1024


@dataclass(frozen=True, eq=False)
class CKAStream:
    """All that linear CKA needs to know of the rows so far."""

    origins: Sequence[Array]
    moments: Moments

    def sums(self, drop_top: int) -> tuple[GramSums, float]:
        """Return the sums, and the share of ‖AᵀB‖² between the leading directions.

        With `drop_top`, the sums serve only for biased CKA.
        """
        moments = self.moments
        products = {pair: moments.products[pair] for pair in SIDES}
        bases = [leading_eigen(products[i, i], drop_top + 1)[1] for i in (0, 1)]
        spreads = np.array([moments.spread(0), moments.spread(1)])
        if drop_top:
            for i, j in SIDES:
                kept = _without(products[i, j], bases[j][:, :-1])
                products[i, j] = _without(kept.T, bases[i][:, :-1]).T
            left = np.array([products[i, i].trace() for i in (0, 1)])
            is_more_than_rounding = (left > 1e-10 * spreads) & (spreads > 0)
            spreads = np.where(is_more_than_rounding, left, 0.0)
        roots = np.sqrt(reciprocal(spreads))
        whole, diagonal = np.zeros((2, 2, 2))
        for i, j in SIDES:
            scale = roots[i] * roots[j]
            whole[i, j] = whole[j, i] = np.square(products[i, j] * scale).sum()
            diagonal[i, j] = diagonal[j, i] = self._norm_product(i, j) * scale**2
        top = np.einsum("i,ij,j", bases[0][:, -1], products[0, 1], bases[1][:, -1])
        share = (top * roots.prod()) ** 2 / whole[0, 1] if whole[0, 1] else np.nan
        return GramSums(moments.count, whole, diagonal), float(share)

    def _norm_product(self, i: int, j: int) -> float:
        """Return the sum over rows of the two sides' centred squared norms."""
        m = self.moments
        a, b = (2 * (m.means[k] - self.origins[k]) for k in (i, j))
        covariation = (
            m.products[2, 2][i, j]
            - a @ m.products[i, 2][:, j]
            - b @ m.products[j, 2][:, i]
            + np.einsum("i,ij,j", a, m.products[i, j], b)
        )
        return covariation + m.spread(i) * m.spread(j) / m.count


def _without(matrix: Array, basis: Array) -> Array:
    return matrix - matmul(matmul(matrix, basis), basis.T)


def _squared_norms(block: Array, origin: Array) -> Array:
    return np.square(centre(block, origin, float)).sum(axis=1, keepdims=True)


def add_rows(
    stream: CKAStream | None, views: Sequence[Rows], dtype: type, weights: Array | None
) -> CKAStream:
    """Return `stream`, or a new one, with the rows of (A, B) added."""
    origins = (
        stream.origins
        if stream
        else [find_origin(np.asarray(v[:64]))[0].astype(float) for v in views]
    )
    norms = [
        map_rows(partial(_squared_norms, origin=origin), view, 1)
        for view, origin in zip(views, origins, strict=True)
    ]
    batch = moments_of([*views, np.hstack(norms)], PAIRS, weights=weights, dtype=dtype)
    return CKAStream(
        origins, merge_moments([stream.moments, batch]) if stream else batch
    )


class LinearCKA(Versioned, BaseEstimator):
    """Linear CKA between X and a second representation y, with its chance level.

    An instance is also a metric, ``LinearCKA()(A, B)``, which ``make_scorer`` accepts.

    Parameters
    ----------
    debiased : bool, default=False
        Whether to use the unbiased estimate of HSIC.
    drop_top : int, default=0
        The number of leading principal directions to remove from each side.

    Attributes
    ----------
    cka_ : float
        The value, as `linear_cka` gives it.
    chance_ : float
        Its mean over permutations of the rows of y. Without confounds, that is 0 when
        debiased.
    top_share_ : float
        The share of ``‖XᵀY‖²`` that lies between the two sides' first principal
        directions, of those that `drop_top` leaves. Near 1, one direction is all
        that the value speaks of.
    n_samples_seen_ : int
        The number of rows so far.
    n_features_in_ : int
        The number of columns of X.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if X had any.

    See Also
    --------
    linear_cka : The value alone, as a function.
    cka_matrix : The same for every pair of layers.

    References
    ----------
    Kornblith, Norouzi, Lee and Hinton (2019). Similarity of Neural Network
    Representations Revisited. ICML.

    Song, Smola, Gretton, Bedo and Borgwardt (2012). Feature Selection via Dependence
    Maximization. JMLR 13.

    Examples
    --------
    Unrelated layers look a third alike at 500 rows, which is chance:

    >>> import numpy as np
    >>> from skrep import LinearCKA
    >>> A, B = np.random.default_rng(0).normal(size=(2, 500, 256))
    >>> cka = LinearCKA().fit(A, B)
    >>> round(cka.cka_, 2), round(cka.chance_, 2)
    (0.34, 0.34)
    """

    _stream: CKAStream | None

    __name__ = "linear_cka"  # make_scorer shows it

    # Requested by default, so that switching metadata routing on is enough.
    __metadata_request__fit = {"groups": True, "confounds": True}  # noqa: RUF012
    __metadata_request__score = {"groups": True, "confounds": True}  # noqa: RUF012

    def __init__(self, debiased: bool = False, *, drop_top: int = 0) -> None:
        self.debiased = debiased
        self.drop_top = drop_top

    def _check(self, X: Any, y: Any, *, reset: bool) -> tuple[Rows, Rows]:
        require_y(self, y)
        check_flag(self.debiased, "debiased")
        check_int(self.drop_top, "drop_top", 0)

        def cost(n: int, d: int) -> float:
            return axes_memory(n, d if self.drop_top else min(n, d))

        X = check_features(self, X, reset=reset, cost=cost)
        return X, check_matrix(y, "y", n_rows=X.shape[0], cost=cost, keeps=[SparseRows])

    def _extend(
        self,
        stream: CKAStream | None,
        views: tuple[Rows, Rows],
        weights: Array | None = None,
    ) -> CKAStream:
        width = views[0].shape[1] + views[1].shape[1]
        check_memory(
            float64_bytes(width**2, n_copies=4),
            f"Keeping the moments of {width:,} columns",
        )
        # Both options subtract what may be nearly everything, and cannot try again.
        dtype = float if self.debiased or self.drop_top else work_dtype(*views)
        return add_rows(stream, views, dtype, weights)

    def _store(self, sums: GramSums, top_share: float) -> None:
        self.n_samples_seen_ = int(sums.n_rows)
        self.cka_ = self.chance_ = self.top_share_ = np.nan
        if sums.n_rows >= min_rows(self.debiased):
            self.cka_ = _defined_cka(sums, self.debiased)
            self.chance_ = float(sums.chance(self.debiased)[0, 1])
            self.top_share_ = top_share

    def _allow_for(self, left: Sequence[Rows], groups: Any, confounds: Any) -> None:
        """Mend the value and its chance level, given what is left of the two sides."""
        self._stream = None
        if np.isnan(self.cka_):
            return
        if self.debiased and groups is not None:
            self.cka_ = debiased_cka_of_groups(left, groups)
        if self.debiased and confounds is None:
            return
        with config_context(silence=["far_rows", "one_direction"]):  # fit gives these
            result = similarity_matrix(
                *([np.asarray(side)] for side in left),
                measure="debiased_cka" if self.debiased else "linear_cka",
                groups=groups,
                order=False,
                confounds=confounds,
                n_permutations=N_PERMUTATIONS,
                confidence=None,
                random_state=0,
            )
        self.chance_ = result.chance.item()

    def fit(self, X: Any, y: Any, *, groups: Any = None, confounds: Any = None) -> Self:
        """Compare two representations.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            One representation.
        y : array-like of shape (n_samples, ...)
            The other.
        groups : array-like of shape (n_samples,), default=None
            Rows that are not independent, as in `linear_cka`. The chance level of
            plain CKA then comes from exchanging groups. No batch can be added later.
        confounds : array-like, mapping or DataFrame of n_samples rows, default=None
            What to regress out of both sides, as in `linear_cka`. The chance level then
            comes from permutations that allow for it, and no batch can be added later.

        Returns
        -------
        self
            The fitted estimator.
        """
        with unchanged_on_error(self):
            check_row_order(X=X, y=y, groups=groups, confounds=confounds)
            views = self._check(X, y, reset=True)
            n = views[0].shape[0]
            width = views[0].shape[1] + views[1].shape[1]
            check_enough_rows(n, min_rows(self.debiased))
            self._stream = None
            needs_rows = (self.debiased and self.drop_top) or confounds is not None
            if not needs_rows and width <= max(2 * n, ALWAYS_STREAMED_WIDTH):
                self._stream = self._extend(None, views)
                sums, share = self._stream.sums(self.drop_top)
            # Moments cannot resolve what a vastly larger direction leaves behind.
            if not self._stream or (
                self.drop_top and not sums.products.diagonal().all()
            ):
                sums, left = sums_of_pair(
                    views, self.debiased, self.drop_top, confounds
                )
                share = _top_share(left, sums)
            self._store(sums, share)
            codes = check_groups(groups, n, for_estimator=True)
            if codes is not None or confounds is not None:
                self._allow_for(
                    remainders(views, self.drop_top, confounds), codes, confounds
                )
            # Otherwise top_share_ describes what is left.
            if not self.drop_top and confounds is None:
                warn_of(carrier_cautions(views, ["X", "y"], debiased=self.debiased))
        return self

    def partial_fit(self, X: Any, y: Any) -> Self:
        """Add a batch; the result is that of `fit` on all the rows so far.

        The values are NaN until there are 2 rows, or 4 when debiased. A batch that
        fails leaves the estimator as it was.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            More rows of one representation.
        y : array-like of shape (n_samples, ...)
            The same rows of the other.

        Returns
        -------
        self
            The updated estimator.
        """
        with unchanged_on_error(self):
            first = not hasattr(self, "cka_")
            views = self._check(X, y, reset=first)
            if self.debiased and self.drop_top:
                raise ValueError(
                    "Debiased CKA with drop_top needs a second pass over the rows, so "
                    "it cannot be streamed. Use fit, which reads memory-mapped arrays."
                )
            stream = None if first else self._stream
            if not first and stream is None:
                raise ValueError(
                    "partial_fit cannot continue a fit that kept no moments, as one "
                    "with groups, or on more columns than rows, does. Use partial_fit "
                    "for every batch."
                )
            if stream and views[1].shape[1] != (width := len(stream.origins[1])):
                raise ValueError(
                    f"y has {views[1].shape[1]} columns; earlier batches had {width}."
                )
            self._stream = self._extend(stream, views)
            self._store(*self._stream.sums(self.drop_top))
        return self

    def score(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        confounds: Any = None,
    ) -> float:
        """Return the CKA of these rows alone; nothing that was fitted enters it.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            One representation.
        y : array-like of shape (n_samples, ...)
            The other.
        sample_weight : array-like of shape (n_samples,), default=None
            How often each row counts. Debiased CKA takes no weights.
        groups : array-like of shape (n_samples,), default=None
            Rows that are not independent, as in `linear_cka`.
        confounds : array-like, mapping or DataFrame of n_samples rows, default=None
            What to regress out of both sides, without the weights.

        Returns
        -------
        float
            The CKA.
        """
        check_row_order(X=X, y=y, groups=groups, confounds=confounds)
        views = self._check(X, y, reset=False)
        weights = check_weights(sample_weight, views[0].shape[0])
        if weights is None or not np.ptp(weights):
            return self(*views, groups=groups, confounds=confounds)
        if self.debiased:
            raise ValueError("Debiased CKA is not defined for unequal sample_weight.")
        first, second = remainders(views, 0, confounds)
        sums = self._extend(None, (first, second), weights).sums(self.drop_top)[0]
        return _defined_cka(sums, debiased=False)

    def __call__(
        self, A: Any, B: Any, *, groups: Any = None, confounds: Any = None
    ) -> float:
        """Return `linear_cka` of A and B, with this estimator's options."""
        return linear_cka(
            A,
            B,
            debiased=self.debiased,
            drop_top=self.drop_top,
            groups=groups,
            confounds=confounds,
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.target_tags.required = tags.target_tags.multi_output = True
        return tags


def _defined_cka(sums: GramSums, debiased: bool) -> float:
    warn_of(undefined_cautions(sums.is_defined(debiased), sums.is_live, ["X", "y"]), 3)
    return float(sums.cka(debiased)[0, 1])


def _top_share(views: Any, sums: GramSums) -> float:
    if not sums.products[0, 1]:
        return np.nan
    leading = []
    for view in views:
        axes = principal_axes(view, 1)
        leading.append(map_rows(axes.project, view, 1)[:, 0] / np.sqrt(axes.total))
    return float((leading[0] @ leading[1]) ** 2 / sums.products[0, 1])
