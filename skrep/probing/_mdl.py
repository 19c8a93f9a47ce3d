"""Minimum description length: how cheaply a layer lets labels be sent."""

from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import Tags

from .._compat import Versioned
from .._core._memory import check_memory, float64_bytes
from .._core._progress import progress
from .._core._rows import row_blocks
from .._core._statistics import LayerStatistics
from .._core._types import Array, Seed
from .._inputs._arrays import check_features, check_row_order, unchanged_on_error
from .._inputs._labels import as_array, check_weights, require_y
from .._inputs._options import check_real, check_rng, draw_seed
from .._inputs._targets import Target, check_classes, require_classes
from .._study.metrics._outputs import outputs_of
from ..exceptions import Caution, warn_of
from ._fitter import check_probe, seeded_clone
from ._linear_probe import fitter_for, is_built_in
from .logistic._logistic import N_LOGISTIC_FOLDS, LogisticProbeCV
from .logistic._logistic_solver import logistic_memory

FRACTIONS = (0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.0625, 0.125, 0.25, 0.5, 1.0)


class Code(NamedTuple):
    """What it cost to send the labels."""

    classes: Array
    ends: Array  # the rows sent by the end of each block
    bits: Array  # of each block
    chance_bits: float  # of all blocks, from the label counts alone

    @property
    def uniform_bits(self) -> float:
        """The cost if every class were equally likely."""
        return float(self.ends[-1] * np.log2(len(self.classes)))

    @property
    def compression(self) -> float:
        """The compression with the layer."""
        return self.uniform_bits / float(self.bits.sum())

    @property
    def chance_compression(self) -> float:
        """The compression from the label counts alone."""
        return self.uniform_bits / self.chance_bits

    def caution(self) -> Caution:
        """Say what a compression below chance means."""
        return Caution(
            "compression_below_chance",
            f"The compression, {self.compression:.3f}, is below the chance level of "
            f"{self.chance_compression:.3f} that the label counts give alone. Either "
            "the layer does not hold the labels, or the probe is too sure of itself on "
            "few rows. Try a larger penalty, or start fractions higher.",
        )


class MDLProbe(Versioned, BaseEstimator):
    """The bits needed to send the labels to someone who has the layer.

    This is Voita and Titov's online code. The rows are shuffled and cut into growing
    blocks. The first costs log₂K bits a row for K classes, and each later one costs
    ``−log₂ p(y|x)`` under a probe fitted to all before it. So a layer scores well if
    a probe learns from it early, not only in the end.

    Parameters
    ----------
    probe : classifier with ``predict_proba``, default=None
        None is `LogisticProbeCV` with ``standardize="robust"``, which chooses its
        penalty for each block from the rows before it.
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
        when classes are unequal. A compression below it raises a caution.
    block_ends_, block_codelengths_ : ndarray of shape (n_blocks,)
        The rows sent by the end of each block, and that block's bits.
    classes_ : ndarray of shape (n_classes,)
        The labels.
    n_features_in_ : int
        The number of columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if X had any.

    See Also
    --------
    ControlTaskProbe : Another way to discount the probe's own work.

    Notes
    -----
    A class that the m rows so far have not shown gets the probability 1 / (m + K), and
    the probe shares out the rest. No label costs more than 52 bits.

    References
    ----------
    Voita and Titov (2020). Information-Theoretic Probing with Minimum Description
    Length. EMNLP.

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

    def _send(self, X: ArrayLike, y: ArrayLike, *, reset: bool) -> Code:
        """Send the labels block by block."""
        require_y(self, y)
        check_row_order(X=X, y=y)
        rng = check_rng(self.random_state)
        probe = (
            LogisticProbeCV(standardize="robust") if self.probe is None else self.probe
        )
        if not hasattr(check_probe(probe), "predict_proba"):
            raise TypeError(f"probe must have predict_proba, which {probe!r} lacks.")
        layer = check_features(self, X, reset=reset, cost=partial(_memory, probe, 2))
        classes, codes = check_classes(y, len(layer))
        require_classes(classes)
        check_memory(
            _memory(probe, len(classes), *layer.shape),
            f"Coding a target of {len(classes):,} classes",
            "Merge rare classes or use fewer rows",
        )
        ends = self._block_ends(len(layer))
        order = rng.permutation(len(layer))
        seed = draw_seed(rng)

        first_bits = ends[0] * np.log2(len(classes))
        bits = [first_bits]
        chance_bits = [first_bits]
        blocks = progress(pairwise(ends), self.verbose, "Coding", len(ends) - 1)
        for start, stop in blocks:
            sent, block = order[:start], order[start:stop]
            counts = np.bincount(codes[sent], minlength=len(classes))
            prior = (counts + 1) / (start + len(classes))
            is_seen = counts > 0
            given = prior[codes[block]]
            chance_bits.append(_bits(given))
            if is_seen.sum() > 1:
                target = Target("y", codes, classes)
                of_seen = _probabilities(
                    seeded_clone(probe, seed), layer, target, sent, block
                )
                given = np.where(
                    is_seen[codes[block]], of_seen * prior[is_seen].sum(), given
                )
            bits.append(_bits(given))
        code = Code(classes, ends, np.array(bits), float(np.sum(chance_bits)))
        if code.bits.sum() > code.chance_bits:
            warn_of([code.caution()], stacklevel=3)
        return code

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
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
            code = self._send(X, y, reset=True)
            self.classes_ = code.classes
            self.block_ends_ = code.ends
            self.block_codelengths_ = code.bits
            self.codelength_ = float(code.bits.sum())
            self.compression_ = code.compression
            self.chance_compression_ = code.chance_compression
        return self

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: Any = None) -> float:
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
        weights = check_weights(sample_weight, len(as_array(y)))
        if weights is not None and np.ptp(weights):
            raise ValueError("A codelength is not defined for unequal sample_weight.")
        return self._send(X, y, reset=False).compression

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags


def _memory(probe: Any, n_classes: int, n_rows: int, width: int) -> float:
    """Estimate the bytes that the last and largest fit takes."""
    if is_built_in(probe):
        return logistic_memory(n_rows, width, n_classes, N_LOGISTIC_FOLDS)
    n_copies = 2  # of the rows, and of their probabilities
    return float64_bytes(n_rows * (width + n_classes), n_copies)


def _probabilities(
    probe: Any, layer: Array, target: Target, sent: Array, block: Array
) -> Array:
    """Fit to the rows sent, and return the probability of each label in the block."""
    parts = []
    try:
        if is_built_in(probe):
            statistics = LayerStatistics(layer)
            probe = fitter_for(probe, 0).fit_rows(probe, statistics, target, sent, None)
        else:
            probe.fit(layer[sent].astype(float), target.labels(target.values[sent]))
        for rows in row_blocks(len(layer), layer.shape[1] + target.n_classes, block):
            X = layer[rows].astype(float)
            outputs = outputs_of(probe, X, "probabilities", target.classes)
            parts.append(outputs[np.arange(len(rows)), target.values[rows]])
    except ValueError as error:
        raise ValueError(
            f"The probe failed on the first {len(sent)} rows. If it needs more, start "
            f"fractions higher. It said: {error}"
        ) from error
    return np.concatenate(parts)


def _bits(probabilities: Array) -> float:
    return float(-np.log2(np.maximum(probabilities, np.finfo(float).eps)).sum())
