"""A probe that gives one label to a whole sequence of tokens."""

from typing import Any, Self

import numpy as np
from scipy.special import expit, log_expit, softmax
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from ..._compat import Versioned
from ..._core._sequences import Sequences
from ..._core._types import Array, Seed
from ..._inputs._arrays import (
    check_features,
    check_row_order,
    holds_sequences,
    unchanged_on_error,
)
from ..._inputs._labels import check_groups, groups_of, require_y
from ..._inputs._layers import has_named_layers
from ..._inputs._options import check_option, check_real, check_rng, draw_seed
from ..._inputs._sequences import check_sequences
from ..._inputs._targets import check_classes, require_classes
from ..._study.metrics._outputs import AccuracyMixin
from ..._study.metrics._threshold import conformal_threshold, count_needed
from ._pooled_fit import N_FOLDS, PooledFit, centred_tokens, pooled_scores

POOLINGS = ("attention", "max", "mean", "last")

# This share of the negatives sets the threshold, or more if the rate needs them.
HELD_OUT_SHARE = 0.3


class SequenceProbe(AccuracyMixin, Versioned, BaseEstimator):
    """A classifier of whole sequences, in which a few tokens may carry the label.

    It gives each token a linear score, and pools those into the sequence's log-odds.
    With `fpr` it is a monitor that holds a rate of false alarms.

    Parameters
    ----------
    pooling : {"attention", "max", "mean", "last"}, default="attention"
        "attention" is a mean of the tokens' scores under their own softmax. Its
        sharpness is chosen on held-out sequences, and may give the plain mean. With
        "max", a score never falls as tokens arrive, so `fpr` also holds for a monitor
        that stops ``generate``.
    fpr : float, default=None
        The share of new negative sequences that may be flagged, on average. Some
        negatives are held out of the fit to set the threshold. It needs two classes.
    pos_label : label, default=None
        The class that "max" looks for and `fpr` is about. None is the label 1 or True.
    random_state : int, Generator or RandomState, default=None
        The source of the inner folds and of the held-out negatives.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels.
    coef_ : ndarray of shape (n_classes, n_units), or (1, n_units) for two classes
        The weights of a token's score.
    intercept_ : ndarray of shape (n_classes,), or (1,)
        Its constant.
    sharpness_ : ndarray of shape (n_classes,), or (1,)
        The factor of the scores in the softmax. 0 is the mean, and infinity the
        maximum. It is negative if the telling tokens are those of ``classes_[0]``.
    threshold_ : float
        With two classes, the `decision_function` above which ``classes_[1]`` is
        predicted. It is 0 without `fpr`. `calibrate` sets it again.
    n_features_in_ : int
        The number of units.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if X was a table with any.

    See Also
    --------
    extract_layers : Gives its input, with ``pooling="sequences"``.
    watch : Gives the same while a model generates.
    recall_at_fpr : The metric of a monitor.

    References
    ----------
    Lee, Barber and Willett (2023). Distribution-free inference with hierarchical data.
    arXiv:2306.06342.

    Examples
    --------
    One token in each positive sequence carries the label:

    >>> import numpy as np
    >>> from skrep import SequenceProbe
    >>> rng = np.random.default_rng(0)
    >>> X = [rng.normal(size=(length, 8)) for length in rng.integers(20, 60, size=300)]
    >>> y = np.arange(300) % 2
    >>> for tokens in X[1::2]:
    ...     tokens[7, 0] += 8
    >>> monitor = SequenceProbe(fpr=0.05, random_state=0).fit(X[:200], y[:200])
    >>> monitor.score(X[200:], y[200:]) > 0.9
    True
    >>> int(monitor.token_scores(X[-1:])[0].argmax())
    7
    """

    # Requested by default, so that switching metadata routing on is enough.
    __metadata_request__fit = {"groups": True}  # noqa: RUF012

    def __init__(
        self,
        pooling: str = "attention",
        *,
        fpr: float | None = None,
        pos_label: Any = None,
        random_state: Seed = None,
    ) -> None:
        self.pooling = pooling
        self.fpr = fpr
        self.pos_label = pos_label
        self.random_state = random_state

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit the tokens' scores, and the threshold.

        Parameters
        ----------
        X : list of array-like of shape (n_tokens, n_units)
            The sequences, without padding. The rows of a matrix are single tokens.
        y : array-like of shape (n_sequences,)
            Their labels.
        groups : array-like of shape (n_sequences,), default=None
            Sequences that belong together, such as the replies to one prompt. They are
            held out together, and `fpr` is then for a sequence of a new group.

        Returns
        -------
        self
            The fitted probe.
        """
        with unchanged_on_error(self):
            require_y(self, y)
            pooling = check_option(self.pooling, "pooling", POOLINGS)
            fpr = None if self.fpr is None else check_real(self.fpr, "fpr", below=1)
            rng = check_rng(self.random_state)
            check_row_order(X=X, y=y, groups=groups)
            sequences = self._check(X, reset=True)
            self.classes_, codes = check_classes(y, len(sequences))
            require_classes(self.classes_)
            groups = check_groups(groups, len(codes), for_estimator=True)
            self._reads_last = pooling == "last"
            if self._reads_last:
                sequences = _of_single_tokens(
                    np.array([s[-1] for s in sequences.items])
                )

            is_binary = len(self.classes_) == 2
            positive = 1
            if fpr is not None or (is_binary and pooling == "max"):
                positive = self._positive_class()
            is_held_out = np.zeros(len(codes), dtype=bool)
            if fpr is not None:
                is_held_out = _hold_out(codes != positive, groups, fpr, rng)
            train = np.flatnonzero(~is_held_out)
            self._fit_scores(
                sequences[train],
                [codes[train] == code for code in range(len(self.classes_))],
                positive if is_binary else None,
                groups_of(groups, train),
                draw_seed(rng),
            )

            self.threshold_ = 0.0
            if fpr is not None:
                negatives = np.flatnonzero(is_held_out & (codes != positive))
                self._set_threshold(
                    sequences[negatives], fpr, groups_of(groups, negatives)
                )
        return self

    def calibrate(self, negatives: Any, groups: Any = None) -> Self:
        """Set `threshold_` again, so that `fpr` holds for another source.

        The tokens' scores stay as they are.

        Parameters
        ----------
        negatives : list of array-like of shape (n_tokens, n_units)
            Negative sequences of that source, which `fit` has not seen. It takes about
            ``1 / fpr`` of them or more.
        groups : array-like of shape (n_sequences,), default=None
            Sequences that belong together, as in `fit`. It then takes as many groups.

        Returns
        -------
        self
            The probe, with its new threshold.
        """
        check_is_fitted(self)
        if self.fpr is None:
            raise ValueError(
                "calibrate needs a rate of false alarms: call set_params(fpr=...)."
            )
        fpr = check_real(self.fpr, "fpr", below=1)
        check_row_order(negatives=negatives, groups=groups)
        sequences = self._check(negatives, reset=False)
        groups = check_groups(groups, len(sequences), for_estimator=True)
        n_units = len(sequences) if groups is None else len(np.unique(groups))
        if n_units < (n_needed := count_needed(fpr)):
            kind = "negative sequences" if groups is None else "groups of negatives"
            raise ValueError(
                f"fpr={fpr:g} needs at least {n_needed:,} {kind}, and there are "
                f"{n_units:,}. Collect more, or raise fpr."
            )
        self._set_threshold(sequences, fpr, groups)
        return self

    def _set_threshold(
        self, negatives: Sequences, fpr: float, groups: Array | None
    ) -> None:
        sign = 1 if self._positive_class() else -1
        scores = sign * self._pooled(negatives)[:, 0]
        self.threshold_ = boundary_for(conformal_threshold(scores, fpr, groups), sign)

    def _fit_scores(
        self,
        sequences: Sequences,
        is_of_class: list[Array],
        positive: int | None,
        groups: Array | None,
        seed: int,
    ) -> None:
        """Fit each class against the rest, or of two classes the positive one."""
        self._origin = sequences.means.mean(axis=0, dtype=float).astype(sequences.dtype)
        scorers = [
            PooledFit(sequences, self._origin, is_in, groups, seed).scorer(self.pooling)
            for is_in in (is_of_class if positive is None else [is_of_class[positive]])
        ]
        # As in scikit-learn, a high score stands for the second of two classes.
        sign = -1 if positive == 0 else 1
        self.coef_, self._offsets, self.sharpness_ = (
            sign * np.array(part) for part in zip(*scorers, strict=True)
        )
        self.intercept_ = self._offsets - self.coef_ @ self._origin

    def _positive_class(self) -> int:
        labels = self.classes_.tolist()
        label = 1 if self.pos_label is None else self.pos_label
        if len(labels) != 2 or label not in labels:
            raise ValueError(
                f"This monitor needs two classes, of which one is pos_label={label!r}; "
                f"got {labels[:5]}. Pass the class to be found as pos_label=."
            )
        return labels.index(label)

    def _check(self, X: Any, *, reset: bool) -> Sequences:
        if has_named_layers(X):
            raise TypeError("A probe takes one layer, but got a mapping of layers.")
        if not holds_sequences(X):
            return _of_single_tokens(check_features(self, X, reset=reset))
        sequences = check_sequences(X, "X")
        check_features(self, sequences.means[:1], reset=reset)
        return sequences

    def _token_scores(self, sequences: Sequences) -> list[Array]:
        """Return the scores of each sequence's tokens, as (n_tokens, n_scores)."""
        dtype = np.result_type(self._origin, sequences.dtype)
        origin, coef = self._origin.astype(dtype), self.coef_.T.astype(dtype)
        return [
            centred_tokens(tokens, origin) @ coef + self._offsets
            for tokens in sequences.items
        ]

    def _pooled(self, sequences: Sequences) -> Array:
        scores, lengths = np.vstack(self._token_scores(sequences)), sequences.lengths
        if self._reads_last:
            return scores[lengths.cumsum() - 1]
        columns = zip(scores.T, self.sharpness_, strict=True)
        return np.column_stack([pooled_scores(s, lengths, k) for s, k in columns])

    def token_scores(self, X: Any) -> list[Array]:
        """Return the score of each token, on the scale of `decision_function`.

        Parameters
        ----------
        X : list of array-like of shape (n_tokens, n_units)
            The sequences.

        Returns
        -------
        list of ndarray of shape (n_tokens, n_classes), or (n_tokens,) for two classes
            An array for each sequence.
        """
        check_is_fitted(self)
        scores = self._token_scores(self._check(X, reset=False))
        return [s[:, 0] for s in scores] if len(self.coef_) == 1 else scores

    def decision_function(self, X: Any) -> Array:
        """Return the pooled score of each sequence.

        Parameters
        ----------
        X : list of array-like of shape (n_tokens, n_units)
            The sequences.

        Returns
        -------
        ndarray of shape (n_sequences, n_classes), or (n_sequences,) for two classes
            The log-odds of each class against the rest, or of ``classes_[1]``.
        """
        check_is_fitted(self)
        scores = self._pooled(self._check(X, reset=False))
        return scores[:, 0] if len(self.coef_) == 1 else scores

    def predict_proba(self, X: Any) -> Array:
        """Return the probability of each class. It does not depend on `threshold_`.

        Parameters
        ----------
        X : list of array-like of shape (n_tokens, n_units)
            The sequences.

        Returns
        -------
        ndarray of shape (n_sequences, n_classes)
            The probabilities.
        """
        scores = self.decision_function(X)
        if scores.ndim == 1:
            return expit(np.column_stack([-scores, scores]))
        return softmax(log_expit(scores), axis=1)

    def predict(self, X: Any) -> Array:
        """Predict the class of each sequence.

        Parameters
        ----------
        X : list of array-like of shape (n_tokens, n_units)
            The sequences.

        Returns
        -------
        ndarray of shape (n_sequences,)
            Labels from `classes_`.
        """
        scores = self.decision_function(X)
        if scores.ndim == 1:
            return self.classes_[(scores > self.threshold_).astype(int)]
        return self.classes_[scores.argmax(axis=1)]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        tags.classifier_tags.multi_class = self.fpr is None
        return tags


def takes_sequences(probe: Any) -> bool:
    """Tell whether a probe is a `SequenceProbe`, or a search or Pipeline around one."""
    parts = probe.get_params().values() if hasattr(probe, "get_params") else ()
    return any(isinstance(part, SequenceProbe) for part in (probe, *parts))


def boundary_for(threshold: float, sign: int) -> float:
    """Return the decision value that flags only scores beyond a threshold.

    `sign` is -1 if the scores were negated, since the first class is the positive one.
    A score that ties with the threshold up to rounding is not flagged.
    """
    return sign * (threshold + 1e-6 * (1 + abs(threshold)))


def _of_single_tokens(X: Array) -> Sequences:
    return check_sequences(X[:, None], "X")


def _hold_out(
    is_negative: Array, groups: Array | None, fpr: float, rng: np.random.Generator
) -> Array:
    """Tell which sequences are kept out of the fit: some negatives, or their groups."""
    units = np.arange(len(is_negative)) if groups is None else groups
    candidates = np.unique(units[is_negative])
    n_needed = count_needed(fpr)
    if len(candidates) < n_needed + N_FOLDS:
        kind = "negative sequences" if groups is None else "groups with negatives"
        raise ValueError(
            f"fpr={fpr:g} needs at least {n_needed + N_FOLDS:,} {kind}: {n_needed:,} "
            f"for the threshold, and the others to fit. There are {len(candidates):,}. "
            "Collect more, or raise fpr."
        )
    size = max(n_needed, round(HELD_OUT_SHARE * len(candidates)))
    is_held_out = np.isin(units, rng.choice(candidates, size, replace=False))
    if is_negative[~is_held_out].all():
        raise ValueError(
            "The groups that set the threshold hold all the positive sequences. More "
            "groups with positives are needed."
        )
    return is_held_out
