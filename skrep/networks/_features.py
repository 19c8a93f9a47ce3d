"""A frozen network's layer as a Pipeline step."""

from collections.abc import Mapping
from copy import deepcopy
from numbers import Integral
from typing import Any, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.base import (
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
)
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from .._compat import Versioned
from .._core._types import Array
from .._inputs._arrays import unchanged_on_error, unwrap
from .._inputs._torch import is_module
from ._extract import extract_layers
from .running._feed import is_shared, spread_rows
from .twins._torch_twin import CALIBRATION_ROWS, uncalibrated_norms


class LayerFeatures(
    ClassNamePrefixFeaturesOutMixin, TransformerMixin, Versioned, BaseEstimator
):
    """One layer of a frozen network, as a transformer.

    Clones share the network, so a search neither copies nor unfits it. Each
    `transform` runs it again: for many probes, `extract_layers` once is faster.

    Parameters
    ----------
    model : estimator or torch module
        Anything that `extract_layers` takes.
    layer : str
        The name of one layer.
    positions : str, int or slice, default="all"
        As in `extract_layers`; one that means the same for any rows.
    pooling : {"mean", "first", "last", "flatten"} or callable, default=None
        As in `extract_layers`. Whatever shape is left is flattened.
    tokenizer : transformers tokenizer, default=None
        The model's own. X is then a list of texts or of chats.
    template_options : dict, default=None
        Options of the tokenizer's chat template, as in `extract_layers`.
    layout : str, default=None
        As in `extract_layers`.
    batch_size : int, default=None
        The rows in a forward pass.

    Attributes
    ----------
    n_features_in_ : int
        The length of the second axis of X.
    feature_names_in_ : ndarray of shape (n_features,)
        The names of its columns, if X had any.

    See Also
    --------
    extract_layers : Several layers at once, outside a Pipeline.
    RandomReLUFeatures : An untrained network, as a baseline.

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import LayerFeatures, RandomReLUFeatures
    >>> X = np.eye(5)
    >>> net = RandomReLUFeatures([8, 4]).fit(X)
    >>> LayerFeatures(net, "hidden_1").fit_transform(X).shape
    (5, 8)
    """

    def __init__(
        self,
        model: Any,
        layer: str,
        *,
        positions: Any = "all",
        pooling: Any = None,
        tokenizer: Any = None,
        template_options: Mapping[str, Any] | None = None,
        layout: str | None = None,
        batch_size: int | None = None,
    ) -> None:
        self.model = model
        self.layer = layer
        self.positions = positions
        self.pooling = pooling
        self.tokenizer = tokenizer
        self.template_options = template_options
        self.layout = layout
        self.batch_size = batch_size

    def set_params(self, **params: Any) -> Self:
        """Set parameters. Those of the network are set on a copy of it.

        Parameters
        ----------
        **params : dict
            The new values.

        Returns
        -------
        self
            This transformer.
        """
        if any(name.startswith("model__") for name in params):
            params["model"] = deepcopy(params.get("model", self.model))
        return super().set_params(**params)

    def _check(self, X: Any, *, reset: bool) -> Any:
        if isinstance(X, Mapping) and not issparse(X):  # as from a tokenizer
            return X
        if self.tokenizer is not None:
            return X if isinstance(X, str) or hasattr(X, "columns") else list(X)
        # A Pipeline checks its own inputs, which may be text or mixed columns.
        skip = not is_module(self.model)
        return validate_data(
            self, unwrap(X), reset=reset, skip_check_array=skip, allow_nd=True
        )

    def _extract(self, X: Any) -> Array:
        if self.pooling == "tokens":
            raise ValueError("pooling='tokens' would not give one row for each input.")
        if not isinstance(self.positions, str | slice | Integral):
            raise ValueError(
                "positions must be a name, an index or a slice, since it has to suit "
                "the rows of any call."
            )
        layers = extract_layers(
            self.model if self._twin is None else self._twin,
            X,
            layers=self.layer,
            positions=self.positions,
            pooling=self.pooling,
            tokenizer=self.tokenizer,
            template_options=self.template_options,
            layout=self.layout,
            batch_size=self.batch_size,
        )
        if len(layers) > 1:
            raise ValueError(
                f"layer must name one layer, but it matches {list(layers)}."
            )
        (layer,) = layers.values()
        return layer.reshape(len(layer), -1)

    def fit(self, X: Any, y: Any = None) -> Self:
        """Check that the network takes X. Nothing is learned.

        Parameters
        ----------
        X : array-like of shape (n_samples, ...), or dict of them
            The network's inputs.
        y : None
            Ignored.

        Returns
        -------
        self
            This transformer.
        """
        with unchanged_on_error(self):
            X = self._check(X, reset=True)
            # A new twin takes its statistics from this fit's rows, so each fit has its
            # own.
            is_new = is_module(self.model) and uncalibrated_norms(self.model)
            self._twin = deepcopy(self.model) if is_new else None
            self._n_features_out = self._extract(_few_rows(X)).shape[1]
        return self

    def transform(self, X: Any) -> Array:
        """Return the layer's activations.

        Parameters
        ----------
        X : array-like of shape (n_samples, ...), or dict of them
            The network's inputs.

        Returns
        -------
        ndarray of shape (n_samples, width)
            The activations.
        """
        check_is_fitted(self)
        return self._extract(self._check(X, reset=False))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_n_features_out")

    def __sklearn_clone__(self) -> Self:
        clone = type(self)(**self.get_params(deep=False))
        if hasattr(self, "_sklearn_output_config"):
            clone._sklearn_output_config = dict(self._sklearn_output_config)
        return clone

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        tags.transformer_tags.preserves_dtype = []  # the network decides
        return tags


def _few_rows(X: Any) -> Any:
    if isinstance(X, Mapping):
        return {
            key: column if is_shared(column) else _few_rows(np.asarray(unwrap(column)))
            for key, column in X.items()
        }
    return (
        X[spread_rows(len(X), CALIBRATION_ROWS)] if isinstance(X, np.ndarray) else X[:1]
    )
