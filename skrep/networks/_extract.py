"""Read the layers of a network."""

import warnings
from collections.abc import Iterator
from typing import Any

from .._display._progress import progress
from .._inputs._options import check_int
from .._inputs._torch import evaluating, is_module
from .._math._types import Array
from ..exceptions import SkrepWarning
from ._feed import Feed
from ._hooks import Catcher
from ._names import select_layers
from ._padding import padding_caution
from ._sklearn import hidden_layers, layer_names, network_inputs
from ._store import Batch, collect
from ._torch_twin import calibrate


def extract_layers(
    model: Any,
    inputs: Any,
    *,
    layers: Any = None,
    pooling: Any = None,
    batch_size: int | None = None,
    out: Any = None,
    dtype: Any = None,
    verbose: bool = False,
) -> dict[str, Array]:
    """Return the activations of a network's layers, one row for each input.

    A torch model runs on its own device with dropout off, once for all layers, and
    gets its mode back afterwards.

    Parameters
    ----------
    model : estimator or torch module
        A fitted MLP or `RandomReLUFeatures`, alone or at the end of a Pipeline, or any
        torch module.
    inputs : array-like of shape (n_samples, ...), dict of them, or DataLoader
        What the model takes. A dict is passed by keyword, less any ``labels``; its
        ``attention_mask`` or ``src_key_padding_mask`` marks the padding. A loader must
        not shuffle, and of its tuples the first item is used.
    layers : str or list of str, default=None
        Names from ``named_modules()``, or patterns such as ``"encoder.layer.*"``, in
        which a star does not cross a dot. None gives the hidden states of a
        scikit-learn or Hugging Face model, named like "hidden_1", and the top-level
        blocks of any other.
    pooling : {"mean", "first", "last", "flatten"} or callable, default=None
        How to reduce tokens or pixels; "first" is the class token. None keeps the
        shape, with padding set to 0. A function gets the output tensor, and the mask if
        it takes a second argument.
    batch_size : int, default=None
        The rows in a pass: by default 32 for torch. A loader keeps its own.
    out : str or path-like, default=None
        A folder to stream the layers to, for `load_layers`. Layers stored there before
        are replaced once this run has finished.
    dtype : float dtype, default=None
        The type to store, such as "float16". None is float32, or float64 for a model
        that computes in it.
    verbose : bool, default=False
        Whether to show a progress bar; needs the ``progress`` extra.

    Returns
    -------
    dict of str to ndarray of shape (n_samples, ...)
        The layers; memory-mapped if `out` is given.

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import RandomReLUFeatures, extract_layers
    >>> X = np.eye(5)
    >>> layers = extract_layers(RandomReLUFeatures([8, 4]).fit(X), X)
    >>> {name: layer.shape for name, layer in layers.items()}
    {'hidden_1': (5, 8), 'hidden_2': (5, 4)}
    """
    default = 32 if is_module(model) else 4096
    size = check_int(default if batch_size is None else batch_size, "batch_size")
    if is_module(model):
        feed = Feed(model, inputs, size)
        with evaluating(model):
            batches = _torch_batches(model, feed, layers, pooling, verbose)
            return collect(batches, feed.n_rows, out, dtype)

    known = layer_names(model)
    names = select_layers(layers, known)
    if pooling is not None:
        raise ValueError("pooling must be None: this model's layers have no positions.")
    net, X = network_inputs(model, inputs)

    def sklearn_batches() -> Iterator[Batch]:
        for start in progress(range(0, X.shape[0], size), verbose, "Extracting"):
            rows = slice(start, start + size)
            found = dict(zip(known, hidden_layers(net, X[rows]), strict=True))
            yield rows, {name: found[name] for name in names}

    return collect(sklearn_batches(), X.shape[0], out, dtype)


def _torch_batches(
    model: Any, feed: Feed, layers: Any, pooling: Any, verbose: bool
) -> Iterator[Batch]:
    catch, caution = Catcher(model, layers, pooling), None
    calibrate(model, feed)
    for rows, call in progress(feed, verbose, "Extracting", feed.n_batches):
        if not rows.start:
            catch.settle(feed, call)
        if not caution and (caution := padding_caution(model, call)):
            warnings.warn(caution, SkrepWarning, stacklevel=5)
        yield rows, catch(call)
