"""Read the layers of a network."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from .._core._progress import progress
from .._core._types import Array
from .._inputs._options import check_flag, check_int, check_option
from .._inputs._torch import evaluating, is_module, uncompiled
from ..exceptions import Caution, warn_of
from ._sklearn import hidden_layers, layer_names, network_inputs
from ._store import Part, collect
from .running._feed import Feed
from .running._limits import padding_cautions
from .sites._choose import select_layers
from .sites._pooling import POOLINGS, pool
from .sites._reader import Reader
from .twins._torch_twin import calibrate


def extract_layers(
    model: Any,
    inputs: Any,
    *,
    layers: Any = None,
    pooling: Any = None,
    layout: str | Mapping[str, str] | None = None,
    return_index: bool = False,
    batch_size: int | None = None,
    out: Any = None,
    dtype: Any = None,
    verbose: bool = False,
) -> Any:
    """Return the activations of a network's layers, one row for each input.

    A row is what the model gives for that input alone, without padding. Inputs are
    batched as far as a check against a row run by itself allows. A torch model runs on
    its own device with dropout off, stops after the last layer that is wanted, and gets
    its mode back afterwards.

    Parameters
    ----------
    model : estimator or torch module
        A fitted MLP or `RandomReLUFeatures`, alone or at the end of a Pipeline, or any
        torch module.
    inputs : array-like of shape (n_samples, ...), dict of them, or DataLoader
        What the model takes. A dict is passed by keyword, less any ``labels``. Padding
        is marked by its ``attention_mask``, ``decoder_attention_mask``, ``pixel_mask``,
        or torch's ``src_key_padding_mask`` and ``tgt_key_padding_mask``. A loader must
        not shuffle, and of its tuples the first item is used.
    layers : str or list of str, default=None
        Any mix of hidden states ("hidden_3", "decoder_hidden_1"), modules by their name
        in ``named_modules()``, and modules' inputs ("h.2.attn.c_proj:input"). A star
        matches anything but a dot. None gives the hidden states of a scikit-learn or
        Hugging Face model, and the top-level blocks of any other.
    pooling : {"mean", "first", "last", "flatten", "tokens"} or callable, default=None
        How to reduce tokens, frames or pixels; "first" is the class token. "tokens"
        gives a row for each real position. None keeps the shape, with padding set to 0.
        A function gets that tensor, and the layer's own mask of shape (n_rows,
        n_positions), or None, if it takes a second argument.
    layout : str or mapping of layer to str, default=None
        The role of each axis as the model has it, such as "batch,position,unit". It is
        needed only where no experiment tells positions from units.
    return_index : bool, default=False
        Whether to also return the input that each row comes from. With "tokens", pass
        that as ``groups`` to `probe_layers`.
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
    layers : dict of str to ndarray of shape (n_rows, ...)
        The layers; memory-mapped if `out` is given.
    index : ndarray of shape (n_rows,)
        The number of each row's input; only if `return_index` is true.

    See Also
    --------
    list_layers : The names, shapes and axes of a model's layers.
    extract_words : A row for each word.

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
    return_index = check_flag(return_index, "return_index")
    if not callable(pooling):
        check_option(pooling, "pooling", POOLINGS)
    lengths: list[int] = []  # with "tokens", the number of rows from each input
    if is_module(model):
        model = uncompiled(model)
        feed = Feed(model, inputs, size)
        with evaluating(model):
            parts = _torch_parts(model, feed, layers, pooling, layout, verbose, lengths)
            n_rows = None if pooling == "tokens" else feed.n_rows
            found = collect(parts, n_rows, out, dtype)
    elif pooling is not None or layout is not None:
        raise ValueError(
            "pooling must be None, as must layout: these layers have no positions."
        )
    else:
        found = _extract_sklearn(model, inputs, layers, size, out, dtype, verbose)
    if not return_index:
        return found
    if pooling == "tokens":
        return found, np.repeat(np.arange(len(lengths)), lengths)
    return found, np.arange(len(next(iter(found.values()))))


def _extract_sklearn(
    model: Any, inputs: Any, layers: Any, size: int, out: Any, dtype: Any, verbose: bool
) -> dict[str, Array]:
    known = layer_names(model)
    names = select_layers(layers, known)
    net, X = network_inputs(model, inputs)

    def parts() -> Iterator[Part]:
        for start in progress(range(0, X.shape[0], size), verbose, "Extracting"):
            rows = slice(start, start + size)
            found = dict(zip(known, hidden_layers(net, X[rows]), strict=True))
            yield rows, {name: found[name] for name in names}

    return collect(parts(), X.shape[0], out, dtype)


def _torch_parts(
    model: Any,
    feed: Feed,
    layers: Any,
    pooling: Any,
    layout: Any,
    verbose: bool,
    lengths: list[int],
) -> Iterator[Part]:
    """Yield pooled rows. With "tokens", add each input's row count to `lengths`."""
    calibrate(model, feed)
    reader = None
    cautions: list[Caution] = []
    for start, batch in progress(feed, verbose, "Extracting", feed.n_batches):
        if not cautions:
            cautions = list(padding_cautions(model, batch))
            warn_of(cautions, stacklevel=5)
        if reader is None or reader.is_outgrown_by(batch):
            reader = Reader(model, batch, layers, layout)
        parts = reader.read(batch, partial(pool, batch=batch, how=pooling))
        if pooling == "tokens":
            yield None, _tokens_in_order(parts, lengths)
        else:
            yield from ((start + rows, found) for rows, found in parts)


def _tokens_in_order(
    parts: Sequence[tuple[Array, dict[str, list[Array]]]], lengths: list[int]
) -> dict[str, Array]:
    """Join a batch's tokens, input by input, and add their counts to `lengths`."""
    order = np.concatenate([rows for rows, _ in parts]).argsort()
    layers = {}
    counts = {}
    for name in parts[0][1]:
        by_input = [tokens for _, found in parts for tokens in found[name]]
        layers[name] = np.concatenate([by_input[i] for i in order])
        counts[name] = [len(by_input[i]) for i in order]
    first, *others = counts
    for name in others:
        if counts[name] != counts[first]:
            raise ValueError(
                f"Layers {first!r} and {name!r} have different numbers of positions, "
                "so their rows would not line up. Extract them one after the other."
            )
    lengths += counts[first]
    return layers
