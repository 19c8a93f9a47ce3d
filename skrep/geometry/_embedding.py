"""A learned map that maximises the coding rate reduction."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, Self

import numpy as np
from sklearn.base import (
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
)
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from .._compat import Versioned
from .._core._memory import check_memory, float64_bytes
from .._core._moments import centred_copy, moments_of
from .._core._progress import progress
from .._core._relu_network import Network
from .._core._rows import (
    derive,
    map_rows,
    spread_columns,
    subsample,
    take_rows,
    unit_rows,
)
from .._core._sparse import SparseRows
from .._core._types import Array, Rows, Seed
from .._inputs._arrays import check_features, unchanged_on_error
from .._inputs._labels import check_weights, require_y
from .._inputs._options import (
    check_flag,
    check_int,
    check_option,
    check_real,
    check_rng,
)
from .._inputs._targets import require_classes
from ..exceptions import Caution, warn_of
from ._coding import class_rows, rates, reduction_bound
from ._disputes import judge_labels
from ._mcr2 import (
    Ascent,
    EarlyStopping,
    Objective,
    forward,
    held_out_accuracy,
    initial_weights,
    split_layers,
    train,
)
from ._points import RateHistory
from ._spreading import check_partial_classes, refuse_unmarked, spread_labels

# Training that ends below this share of the bound on ΔR gets a caution. Digits reach
# nine tenths.
MIN_BOUND_SHARE = 0.5

# With noise="auto", this share of the judge's smoothing is added to the least variance,
# up to the most. All are empirical, for examples/benchmarks/accuracy/wrong_labels.py.
LEAST_NOISE = 0.3
MOST_NOISE = 0.7
SMOOTHING_SHARE = 0.5

# Noise is reduced in proportion if the median eigenvalue of the columns' correlations
# is under this. It is empirical: digits have 0.4 and gain from noise, and spectra have
# 0.01.
COLLINEAR_VARIANCE = 0.15
N_SAMPLED_ROWS = 2000
N_SAMPLED_COLUMNS = 256

# A check of early stopping compares at most this many held-out and training rows.
MAX_CHECKED_ROWS = 2000


class MCR2Embedding(
    ClassNamePrefixFeaturesOutMixin, TransformerMixin, Network, Versioned, BaseEstimator
):
    """A network that maps rows to the unit sphere, each class to its own subspace.

    It maximises ΔR = R(Z) − R_c(Z): all rows spread wide and each class stays narrow.
    Rows whose labels their neighbours dispute are left out of the training.
    With the id of an instance as y, it learns what augmented copies have in common.
    `extract_layers` and `random_twin` take it as a network, whose last layer is called
    "embedding".

    Parameters
    ----------
    n_components : int, default=None
        The output's width. None is three for each class, up to 128.
    eps : float, default=0.5
        The distortion allowed, as in `coding_rate`.
    hidden_layer_sizes : sequence of int, default=(256,)
        The widths of the ReLU layers; ``()`` gives a linear map.
    rate_weight : float, default=1.0
        A factor on R in the objective. Above 1 it spreads the rows more.
    rate_gain : float, default=1.0
        A factor on ZᵀZ inside R, as if eps² were that much smaller for R alone.
    label_noise : bool, default=True
        Whether to leave out the rows whose labels are more likely wrong than right, by
        a kernel ridge's predictions without them. That needs signs that some labels are
        random. A class of under 10 rows, or under 1 in 200, is always trusted.
    noise : float or "auto", default="auto"
        The deviation of the Gaussian noise added to the scaled inputs in training.
        "auto" is from 0.3 to 0.7, by how much that ridge has to smooth the labels.
        Either is reduced for collinear columns, whose faint directions it would drown.
    weight_decay : float, default=0.5
        AdamW's decay.
    learning_rate : float, default=0.01
        AdamW's first rate, which falls to 0 as a cosine.
    batch_size : int, default=512
        The rows in each step, drawn as runs of 8 from one class.
    max_iter : int, default=600
        The number of steps, less the share of the rows that are left out.
    early_stopping : bool, default=False
        Whether to hold out some rows, check every ten steps how many of them lie along
        their own class, and keep the best weights. Without it, the network fits every
        label that it is given.
    validation_fraction : float, default=0.1
        The share of each class to hold out, for early stopping.
    n_iter_no_change : int, default=10
        The number of checks in a row below the best, after which training stops.
    unlabeled : int, float or str, default=None
        The label of rows that have no class, such as -1. They take the classes that
        spread to them through near neighbours, and so need classes that lie apart.
        With None, the label -1 is refused unless the only other one is 1.
    random_state : int, Generator or RandomState, default=None
        The source of the first weights, the batches and the noise.
    verbose : bool, default=False
        Whether to show a progress bar; needs the ``progress`` extra.

    Attributes
    ----------
    trusted_ : ndarray of shape (n_samples,)
        Whether each row of `fit` kept its label. One that had none is False.
    noise_ : float
        The deviation of the noise that was used.
    rate_reduction_ : float
        The ΔR of the rows that were trained on, in bits.
    bound_share_ : float
        That as a share of `rate_reduction_bound`. Under a half, `fit` warns, unless
        `early_stopping` is on.
    history_ : RateHistory
        The rates of each step's batch, noise included.
    mean_, scale_ : ndarray of shape (n_features,)
        Inputs become ``(X - mean_) / scale_``. The scale is the larger of a column's
        deviation and a third of its farthest value from the mean, so that a rarely
        active column is not blown up. It is infinite for a dead column.
    weights_ : list of ndarray of shape (fan_in + 1, width)
        Each layer's weights, with its biases as the last row. Dead columns have none.
    n_iter_ : int
        The number of steps taken.
    validation_scores_ : ndarray of shape (n_checks,) or None
        The held-out accuracy at each check of early stopping.
    n_features_in_ : int
        The number of columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if X had any.

    See Also
    --------
    rate_reduction_loss : The same objective, for a torch network of your own.
    NearestSubspaceClassifier : A classifier that suits the embedding.

    References
    ----------
    Yu, Chan, You, Song and Ma (2020). Learning Diverse and Discriminative
    Representations via the Principle of Maximal Coding Rate Reduction. NeurIPS.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from skrep import MCR2Embedding
    >>> X, y = load_wine(return_X_y=True)
    >>> embedding = MCR2Embedding(6, random_state=0).fit(X[::2], y[::2])
    >>> embedding.transform(X[1::2]).shape, embedding.bound_share_ > 0.95
    ((89, 6), True)
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        eps: float = 0.5,
        hidden_layer_sizes: Any = (256,),
        rate_weight: float = 1.0,
        rate_gain: float = 1.0,
        label_noise: bool = True,
        noise: float | str = "auto",
        weight_decay: float = 0.5,
        learning_rate: float = 0.01,
        batch_size: int = 512,
        max_iter: int = 600,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 10,
        unlabeled: Any = None,
        random_state: Seed = None,
        verbose: bool = False,
    ) -> None:
        self.n_components = n_components
        self.eps = eps
        self.hidden_layer_sizes = hidden_layer_sizes
        self.rate_weight = rate_weight
        self.rate_gain = rate_gain
        self.label_noise = label_noise
        self.noise = noise
        self.weight_decay = weight_decay
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.max_iter = max_iter
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.n_iter_no_change = n_iter_no_change
        self.unlabeled = unlabeled
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any) -> Self:
        """Train the map.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The inputs, in any units.
        y : array-like of shape (n_samples,)
            The classes; at least two.

        Returns
        -------
        self
            The fitted embedding.
        """
        with unchanged_on_error(self):
            require_y(self, y)
            X = check_features(self, X, reset=True)
            classes, codes = check_partial_classes(y, len(X), self.unlabeled)
            require_classes(classes)
            if self.unlabeled is None:
                refuse_unmarked(classes)
            self.mean_, self.scale_ = _scaling(X)
            widths = self._widths(len(classes))
            is_labelled = codes >= 0
            self.trusted_, noise = self._judge(X, codes, widths[0])
            codes = np.where(self.trusted_, codes, -1)
            if not is_labelled.all():
                check_memory(
                    float64_bytes(len(X) * (widths[0] + 3 * len(classes))),
                    "Spreading the labels",
                )
                codes = spread_labels(map_rows(self._scale, X, widths[0]), codes)
            if (codes < 0).any():
                X, codes = X[np.flatnonzero(codes >= 0)], codes[codes >= 0]
            self._train(X, codes, widths, noise, self.trusted_[is_labelled].mean())
            whole, by_class = rates(self._embed(X), codes, self.eps)
            self.rate_reduction_ = whole - by_class
            bound = self.history_.bound
            self.bound_share_ = self.rate_reduction_ / bound if bound > 1e-9 else np.nan
        if self._n_features_out < len(classes):
            caution = Caution(
                "few_components",
                f"{len(classes)} classes cannot be orthogonal in "
                f"{self._n_features_out} components, so they will share directions.",
            )
            warn_of([caution])
        if self.bound_share_ < MIN_BOUND_SHARE and not self.early_stopping:
            caution = Caution(
                "far_from_bound",
                f"Training reached only {self.bound_share_:.0%} of the bound on ΔR. "
                "Try more steps, wider layers or less noise; or X may not hold the "
                "classes.",
            )
            warn_of([caution])
        return self

    def _widths(self, n_classes: int) -> list[int]:
        hidden = np.atleast_1d(self.hidden_layer_sizes).tolist()
        last = (
            min(3 * n_classes, 128) if self.n_components is None else self.n_components
        )
        return [
            int(np.isfinite(self.scale_).sum()),
            *(check_int(width, "Each of hidden_layer_sizes") for width in hidden),
            check_int(last, "n_components"),
        ]

    def _judge(self, X: Rows, codes: Array, width: int) -> tuple[Array, float]:
        """Return which rows keep their labels, and the noise to train with."""
        is_trusted = codes >= 0
        leaves_out = check_flag(self.label_noise, "label_noise")
        is_auto = isinstance(self.noise, str)
        if is_auto:
            check_option(self.noise, "noise", ("auto",))
        else:
            noise = check_real(self.noise, "noise", allow_zero=True)
        if not (leaves_out or is_auto):
            return is_trusted, noise

        rows = np.flatnonzero(is_trusted)
        labelled = X if is_trusted.all() else X[rows]
        scaled = derive(self._scale, [labelled], width, np.float32)
        ruling = judge_labels(scaled, codes[rows], check_rng(self.random_state))
        if leaves_out:
            is_trusted[rows] = ruling.is_trusted
        if is_auto:
            variance = LEAST_NOISE**2 + SMOOTHING_SHARE * ruling.smoothing
            noise = min(variance**0.5, MOST_NOISE)
        return is_trusted, noise

    def _train(
        self, X: Rows, codes: Array, widths: list[int], noise: float, kept_share: float
    ) -> None:
        objective = Objective(
            check_real(self.eps, "eps"),
            check_real(self.rate_weight, "rate_weight"),
            check_real(self.rate_gain, "rate_gain"),
        )
        rate = check_real(self.learning_rate, "learning_rate")
        decay = check_real(
            self.weight_decay, "weight_decay", allow_zero=True, below=1 / rate
        )
        # Each row is then seen as often as if none were left out.
        n_steps = int(np.ceil(kept_share * check_int(self.max_iter, "max_iter")))
        size = check_int(self.batch_size, "batch_size", 2)
        n_weights = sum(a * b for a, b in pairwise(widths))
        n_activations = min(size, len(codes)) * sum(widths)
        training = float64_bytes(n_weights + n_activations, n_copies=4)
        outputs = float64_bytes(len(codes) * widths[-1])
        check_memory(training + outputs, f"A network of widths {widths}")

        rng = check_rng(self.random_state)
        ascent = Ascent(initial_weights(widths, rng), rate, decay, n_steps)
        scaled = derive(self._scale, [X], widths[0], np.float32)
        self.noise_ = noise = noise * _share_of_noise(scaled)
        bound = reduction_bound(np.bincount(codes), widths[-1], objective.eps)
        stopping = None
        if check_flag(self.early_stopping, "early_stopping"):
            rows, stopping = self._hold_out(scaled, codes, ascent.values, widths, rng)
            scaled, codes = scaled[rows], codes[rows]
        steps = train(scaled, codes, widths, objective, ascent, size, noise, rng)
        if stopping is not None:
            steps = stopping.watch(steps, n_steps)
        shown = progress(steps, self.verbose, "Training", n_steps)
        self.history_ = RateHistory._record(shown, bound)
        self.weights_ = split_layers(ascent.values.astype(float), widths)
        self.validation_scores_ = (
            None if stopping is None else np.array(stopping.scores)
        )
        self.n_iter_ = ascent.count
        self._n_features_out = widths[-1]

    def _hold_out(
        self,
        scaled: Rows,
        codes: Array,
        weights: Array,
        widths: list[int],
        rng: np.random.Generator,
    ) -> tuple[Array, EarlyStopping]:
        """Return the rows to train on, and what checks `weights` on the others."""
        share = check_real(self.validation_fraction, "validation_fraction", below=1)
        is_held = np.zeros(len(codes), dtype=bool)
        for rows in class_rows(codes):
            n_held = min(int(np.ceil(share * len(rows))), len(rows) - 1)
            is_held[rng.choice(rows, n_held, replace=False)] = True
        if not is_held.any():
            raise ValueError("early_stopping needs a class with at least 2 rows.")
        known, held = (
            rows[subsample(len(rows), MAX_CHECKED_ROWS, rng)]
            for rows in (np.flatnonzero(~is_held), np.flatnonzero(is_held))
        )
        inputs = np.asarray(scaled[np.concatenate([known, held])])
        layers = split_layers(weights, widths)

        def score() -> float:
            Z = unit_rows(forward(inputs, layers)[-1], "the output")
            return held_out_accuracy(
                Z[: len(known)], codes[known], Z[len(known) :], codes[held]
            )

        patience = check_int(self.n_iter_no_change, "n_iter_no_change")
        return np.flatnonzero(~is_held), EarlyStopping(weights, score, patience)

    def _scale(self, block: Any) -> Array:
        return ((np.asarray(block) - self.mean_) / self.scale_)[
            :, np.isfinite(self.scale_)
        ]

    def _embed(self, X: Rows) -> Array:
        def embed(block: Array) -> Array:
            return unit_rows(
                forward(self._scale(block), self.weights_)[-1], "the output"
            )

        return map_rows(embed, X, self._n_features_out)

    def _layer_names(self) -> list[str]:
        return [*(f"hidden_{i}" for i in range(1, len(self.weights_))), "embedding"]

    def _layers(self, X: Rows) -> Iterator[Array]:
        *hidden, last = forward(self._scale(X), self.weights_)[1:]
        yield from hidden
        yield unit_rows(last, "the output")

    def _draw_like(self, trained: Self) -> None:
        """Take first weights, behind the scaling that a trained embedding has."""
        self.mean_, self.scale_ = trained.mean_.copy(), trained.scale_.copy()
        widths = [len(trained.weights_[0]) - 1, *(w.shape[1] for w in trained.weights_)]
        weights = initial_weights(widths, check_rng(self.random_state))
        self.weights_ = split_layers(weights.astype(float), widths)
        self._n_features_out = widths[-1]

    def transform(self, X: Any) -> Array:
        """Embed rows, seen or not, without their labels.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The inputs.

        Returns
        -------
        ndarray of shape (n_samples, n_components)
            Rows of unit length.
        """
        check_is_fitted(self)
        return self._embed(check_features(self, X, reset=False))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the ΔR of these rows once embedded, at this estimator's eps.

        A smaller eps or more components always score higher. To search over them,
        score a classifier on the embedding.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The inputs.
        y : array-like of shape (n_samples,)
            Their classes. Rows without one are left out.
        sample_weight : array-like of shape (n_samples,), default=None
            How often each row counts.

        Returns
        -------
        float
            ΔR in bits.
        """
        Z = np.asarray(self.transform(X))
        _, codes = check_partial_classes(y, len(Z), self.unlabeled)
        weights = check_weights(sample_weight, len(Z))
        is_known = codes >= 0
        Z, codes = Z[is_known], codes[is_known]
        weights = None if weights is None else weights[is_known]
        whole, by_class = rates(Z, codes, check_real(self.eps, "eps"), weights)
        return whole - by_class

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.target_tags.required = True
        return tags


def _share_of_noise(X: Rows) -> float:
    """Return how much of the usual noise leaves the faint directions of X readable."""
    rows = subsample(X.shape[0], N_SAMPLED_ROWS, np.random.default_rng(0))
    sample = take_rows(X, rows, spread_columns(X.shape[1], N_SAMPLED_COLUMNS))
    sample = centred_copy(sample, standardize=True)
    variances = np.linalg.svd(sample, compute_uv=False) ** 2 / len(rows)
    # Columns that repeat each other exactly have no direction in which they differ.
    variances = variances[variances > 1e-10]
    return (
        min(float(np.median(variances)) / COLLINEAR_VARIANCE, 1)
        if len(variances)
        else 1
    )


def _scaling(X: Array | SparseRows) -> tuple[Array, Array]:
    moments = moments_of([X], [], dtype=float)
    mean = moments.means[0]
    inverse = moments.inverse_scale(0)
    if not inverse.any():
        raise ValueError("X has no variance; expected rows that differ.")
    lowest, highest = (
        X.extremes() if isinstance(X, SparseRows) else (X.min(axis=0), X.max(axis=0))
    )
    farthest = np.maximum(highest - mean, mean - lowest)
    deviation = np.divide(1, inverse, out=np.full_like(mean, np.inf), where=inverse > 0)
    return mean, np.maximum(deviation, farthest / 3)
