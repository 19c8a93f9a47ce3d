"""Read the layers of a network."""

from typing import Any

from .._math._types import Array
from ._sklearn import hidden_layers, layer_names


def extract_layers(model: Any, inputs: Any) -> dict[str, Array]:
    """Return the activations of a network's layers, one row for each input.

    Parameters
    ----------
    model : estimator
        A fitted MLP or `RandomReLUFeatures`, alone or at the end of a Pipeline.
    inputs : array-like of shape (n_samples, n_features)
        What the model takes.

    Returns
    -------
    dict of str to ndarray of shape (n_samples, width)
        The hidden layers after their activation, named from "hidden_1".

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import RandomReLUFeatures, extract_layers
    >>> X = np.eye(5)
    >>> layers = extract_layers(RandomReLUFeatures([8, 4]).fit(X), X)
    >>> {name: layer.shape for name, layer in layers.items()}
    {'hidden_1': (5, 8), 'hidden_2': (5, 4)}
    """
    return dict(zip(layer_names(model), hidden_layers(model, inputs), strict=True))
