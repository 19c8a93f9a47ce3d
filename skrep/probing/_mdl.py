"""Minimum description length: how cheaply a layer lets labels be sent."""

from itertools import pairwise
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import Tags

from .._compat import Versioned
from .._display._progress import progress
from .._inputs._arrays import check_features, unchanged_on_error
from .._inputs._labels import as_array, check_weights, require_y
from .._inputs._options import check_real, check_rng, draw_seed
from .._inputs._targets import check_classes, require_classes
from .._math._types import Array, Seed
from ._fitter import check_probe, seeded_clone

FRACTIONS = (0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.0625, 0.125, 0.25, 0.5, 1.0)


class MDLProbe(Versioned, BaseEstimator):
    """The bits needed to send the labels to someone who has the layer.

    This is Voita and Titov's online code. The rows are shuffled and cut into growing
    blocks. The first costs log₂K bits a row for K classes, and each later one costs
    ``−log₂ p(y|x)`` under a probe fitted to all before it. So a layer scores well if
    a probe learns from it early, not only in the end.

    Parameters
    ----------
    probe : classifier with ``predict_proba``, default=None
        None is logistic regression on standardised columns.
    fractions : sequence of float, default=0.001, 0.002, ..., 0.25, 0.5, 1
        Where the blocks end, as shares of the rows.
    random_state : int, Generator or RandomState, default=None
        The source of the order, and of the probe's seed.
    verbose : bool, default=False
        Whether to show a progress bar; needs the ``progress`` extra.

    Attributes
    ----------
    codelength_ : float
        The total, in bits.
    compression_ : float
        ``n_samples·log₂K / codelength_``.
    chance_compression_ : float
        The compression from the label counts alone, without the layer. It is above 1
        when classes are unequal.
    block_ends_, block_codelengths_ : ndarray of shape (n_blocks,)
        The rows sent by the end of each block, and that block's bits.
    classes_ : ndarray of shape (n_classes,)
        The labels.
    n_features_in_ : int
        The number of columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if X had any.

    Notes
    -----
    A class that the m rows so far have not shown gets the probability 1 / (m + K), and
    the probe shares out the rest. No label costs more than 52 bits.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from skrep import MDLProbe
    >>> mdl = MDLProbe(random_state=0).fit(*load_digits(return_X_y=True))
    >>> mdl.compression_ > 5, round(mdl.chance_compression_, 1)
    (True, 1.0)
    """

    def __init__(
        self,
        probe: Any = None,
        *,
        fractions: Any = FRACTIONS,
        random_state: Seed = None,
        verbose: bool = False,
    ) -> None:
        self.probe = probe
        self.fractions = fractions
        self.random_state = random_state
        self.verbose = verbose

    def _block_ends(self, n_rows: int) -> Array:
        shares = [check_real(f, "Each of fractions") for f in np.ravel(self.fractions)]
        if not shares or max(shares) > 1:
            raise ValueError(
                f"fractions must list shares in (0, 1], got {self.fractions}."
            )
        ends = (np.array([*shares, 1]) * n_rows + 1e-6).astype(int)
        return np.unique(np.maximum(ends, 1))

    def _send(
        self, X: Any, y: Any, *, reset: bool
    ) -> tuple[Array, Array, Array, Array]:
        """Return the classes, the blocks' ends, and their bits with and without X."""
        require_y(self, y)
        X = check_features(self, X, reset=reset, cost=lambda n, d: 16.0 * n * d)
        classes, codes = check_classes(y, len(X))
        require_classes(classes)
        probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
        probe = probe if self.probe is None else check_probe(self.probe)
        if not hasattr(probe, "predict_proba"):
            raise TypeError(f"probe must have predict_proba, which {probe!r} lacks.")
        rng, ends, K = (
            check_rng(self.random_state),
            self._block_ends(len(X)),
            len(classes),
        )
        order, seed = rng.permutation(len(X)), draw_seed(rng)
        bits = [np.full(2, ends[0] * np.log2(K))]
        for start, stop in progress(
            pairwise(ends), self.verbose, "Coding", len(ends) - 1
        ):
            sent, block = order[:start], order[start:stop]
            counts = np.bincount(codes[sent], minlength=K)
            prior = (counts + 1) / (start + K)
            chances = prior[codes[block]]
            if (seen := counts > 0).sum() > 1:
                try:
                    fitted = seeded_clone(probe, seed).fit(
                        X[sent].astype(float), classes[codes[sent]]
                    )
                    shares = (
                        fitted.predict_proba(X[block].astype(float)) * prior[seen].sum()
                    )
                except ValueError as error:
                    raise ValueError(
                        f"The probe failed on the first {start} rows. If it needs "
                        f"more, start fractions higher. It said: {error}"
                    ) from error
                own = shares[np.arange(len(block)), (seen.cumsum() - 1)[codes[block]]]
                chances = np.where(seen[codes[block]], own, chances)
            both = np.maximum([chances, prior[codes[block]]], np.finfo(float).eps)
            bits.append(-np.log2(both).sum(axis=1))
        with_layer, without = np.transpose(bits)
        return classes, ends, with_layer, without

    def fit(self, X: Any, y: Any) -> Self:
        """Send the labels and count the bits.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The representation.
        y : array-like of shape (n_samples,)
            The labels.

        Returns
        -------
        self
            The fitted probe.
        """
        with unchanged_on_error(self):
            self.classes_, self.block_ends_, bits, without = self._send(
                X, y, reset=True
            )
            uniform = self.block_ends_[-1] * np.log2(len(self.classes_))
            self.block_codelengths_, self.codelength_ = bits, float(bits.sum())
            self.compression_ = float(uniform / bits.sum())
            self.chance_compression_ = float(uniform / without.sum())
        return self

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the compression of these rows alone; the code needs no held-out rows.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The representation.
        y : array-like of shape (n_samples,)
            The labels.
        sample_weight : None
            A code sends each row once, so unequal weights are refused.

        Returns
        -------
        float
            The compression.
        """
        require_y(self, y)
        if (
            weights := check_weights(sample_weight, len(as_array(y)))
        ) is not None and np.ptp(weights):
            raise ValueError("A codelength is not defined for unequal sample_weight.")
        classes, ends, bits, _ = self._send(X, y, reset=False)
        return float(ends[-1] * np.log2(len(classes)) / bits.sum())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags
