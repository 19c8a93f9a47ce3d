"""An untrained ReLU network as a transformer."""

from collections import deque
from collections.abc import Iterator, Sequence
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
from .._core._memory import check_memory
from .._core._relu_network import Network, draw_relu_weights, relu_layers
from .._core._rows import work_dtype
from .._core._types import Array, Rows, Seed
from .._inputs._arrays import check_features, unchanged_on_error
from .._inputs._options import check_int, check_real, check_rng


class RandomReLUFeatures(
    ClassNamePrefixFeaturesOutMixin, TransformerMixin, Network, Versioned, BaseEstimator
):
    """The activations of an untrained ReLU network: the baseline for a trained one.

    Each layer is ``max(0, XW)`` with no bias, and W is drawn as
    ``gain * rng.normal(size=(fan_in, width)) / sqrt(fan_in)``, in layer order.

    Parameters
    ----------
    n_components : int or sequence of int, default=256
        The width of every layer, or one width for each layer.
    n_layers : int, default=1
        The depth. With a list of widths it must be 1 or the length of the list.
    gain : float, default=1.0
        The scale of the weights; √2 keeps the activations' size from layer to layer.
    random_state : int, Generator or RandomState, default=None
        The source of the weights.

    Attributes
    ----------
    weights_ : list of ndarray of shape (fan_in, width)
        The weights of each layer.
    n_features_in_ : int
        The number of columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if X had any.

    See Also
    --------
    random_twin : An untrained copy of your own network.

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import RandomReLUFeatures
    >>> RandomReLUFeatures([32, 8], random_state=0).fit_transform(np.eye(5)).shape
    (5, 8)
    """

    def __init__(
        self,
        n_components: int | Sequence[int] = 256,
        *,
        n_layers: int = 1,
        gain: float = 1.0,
        random_state: Seed = None,
    ) -> None:
        self.n_components = n_components
        self.n_layers = n_layers
        self.gain = gain
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Draw the weights. Only the number of columns of X is used.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The network's inputs.
        y : None
            Ignored.

        Returns
        -------
        self
            The network.
        """
        with unchanged_on_error(self):
            check_features(self, X, reset=True)
            self._draw()
        return self

    def _draw(self) -> None:
        n_layers = check_int(self.n_layers, "n_layers")
        widths = self.n_components
        sizes = list(widths) if np.iterable(widths) else [widths] * n_layers
        if not sizes or n_layers not in (1, len(sizes)):
            raise ValueError(
                f"n_components lists {len(sizes)} widths, but n_layers is {n_layers}."
            )
        checked = [check_int(size, "n_components") for size in sizes]
        self.weights_ = draw_relu_weights(
            [self.n_features_in_, *checked],
            check_real(self.gain, "gain"),
            check_rng(self.random_state),
            "Use narrower layers",
        )
        self._n_features_out = checked[-1]

    def _draw_like(self, trained: Self) -> None:
        self._draw()

    def _layer_names(self) -> list[str]:
        return [f"hidden_{i + 1}" for i in range(len(self.weights_))]

    def _layers(self, X: Rows) -> Iterator[Array]:
        return map(np.asarray, relu_layers(X, self.weights_))

    def transform(self, X: Any) -> Array:
        """Return the last layer. `extract_layers` returns them all.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The inputs.

        Returns
        -------
        ndarray of shape (n_samples, last_width)
            The activations: float32 for float32 or float16 inputs, else float64.
        """
        check_is_fitted(self)
        rows = check_features(self, X, reset=False)
        shape = rows.shape[0], self._n_features_out
        check_memory(
            shape[0] * shape[1] * np.dtype(work_dtype(rows)).itemsize,
            f"Making {shape[0]:,} rows of {shape[1]:,} features",
            "Transform fewer rows at a time",
        )
        layers = relu_layers(rows, self.weights_)
        return np.asarray(deque(layers, maxlen=1)[0])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
