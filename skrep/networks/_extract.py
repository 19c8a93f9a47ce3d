"""Read the layers of a network."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from .._core._progress import progress
from .._core._types import Array
from .._inputs._options import check_flag, check_int, check_option
from .._inputs._torch import evaluating, is_module, uncompiled
from ..exceptions import warn_of
from ._draft import Job, Output
from ._journal import fingerprint, fingerprint_of_model
from ._sklearn import hidden_layers, layer_names, network_inputs
from ._store import collect
from ._torch_layers import AsGiven, RowByRow, TorchLayers
from .running._feed import Feed
from .sites._heads import check_split
from .sites._names import select_layers
from .sites._pooling import BY_TOKEN, POOLINGS
from .sites._positions import check_positions, is_all
from .text._markup import special_ids


def extract_layers(
    model: Any,
    inputs: Any,
    *,
    layers: Any = None,
    positions: Any = "all",
    pooling: Any = None,
    split: str | int | None = None,
    tokenizer: Any = None,
    template_options: Mapping[str, Any] | None = None,
    layout: str | Mapping[str, str] | None = None,
    as_given: bool = False,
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
        A fitted MLP, `RandomReLUFeatures` or `MCR2Embedding`, alone or at the end of a
        Pipeline, or any torch module.
    inputs : array-like of shape (n_samples, ...), dict of them, DataLoader, or list
        What the model takes, or with a `tokenizer` a list of texts or of chats. A chat
        is a list of dicts with a ``role`` and a ``content``. A dict is passed by
        keyword, less any ``labels``, and a single number in it goes to every batch.
        Padding may be marked by a mask of any name, or by lengths. An
        ``attention_mask`` can be added for a model that takes none. A loader must not
        shuffle, and of its tuples the first item is used.
    layers : str or list of str, default=None
        Any mix of these names, in which a star matches anything but a dot:

        - Hidden states: "hidden_3" or "decoder_hidden_1".
        - What a module of ``named_modules()`` returns, or takes: "h.2.mlp" or
          "h.2.mlp:input".
        - Calls of a module that runs several times: "cell@0", "cell@-1" or "cell@*".
        - Other tensors that it returns, by index or key: "blocks.*[1]".
        - One head, as the pair ``(layer, head)`` that `split` gives.

        None gives the hidden states of a scikit-learn or Hugging Face model. Of any
        other it gives each stream of the top-level blocks, at their last call.
    positions : str, int, array, slice or mapping, default="all"
        Which tokens, frames or pixels to read. Padding is never among them, and a layer
        without positions ignores this.

        - "all", "first", "last", an index, an index for each row, or a slice. Indices
          count real tokens, from the end if they are negative.
        - A boolean mask of the shape of ``input_ids``.
        - "content": the tokens that are neither special nor a decoder's first, or
          the patches of an image.
        - "user", "assistant", "system" or "tool": the text of those messages in a chat.
          "assistant" is the visible reply, and "reasoning" what comes before it.
        - "prompt" or "generated", which differ only in `watch` and `intervene`.
        - A mapping from names to any of those, or "each" in rows of one length. Every
          one gives a result, which is named ``(layer, position)``.
    pooling : str or callable, default=None
        How to reduce the selected positions.

        - "mean", "max", "first", "last" or "flatten". "first" is the class token.
        - "tokens" gives a row for each of them.
        - "sequences" gives a list, with an array (n_tokens, n_units) for each input.
        - None keeps the shape, with all other positions set to 0. It drops the axis if
          `positions` is a single index.
        - A function gets that tensor. If it takes a second argument, that is the
          layer's own mask of shape (n_rows, n_positions), or None.
    split : "heads" or int, default=None
        Gives a result for each attention head, named ``(layer, head)``. The layer must
        be the input of the attention's last projection, or its queries, keys or values.
        A number splits the last axis into that many equal parts.
    tokenizer : transformers tokenizer, default=None
        The model's own. It tokenises texts, and applies its template to chats.
    template_options : dict, default=None
        Options of that template, such as ``tools`` or ``enable_thinking``. A chat that
        ends with the assistant's message is left open, unless they have
        ``{"continue_final_message": False}``.
    layout : str or mapping of layer to str, default=None
        The role of each axis as the model has it, such as "batch,position,unit". It is
        needed only where no experiment tells positions from units.
    as_given : bool, default=False
        Whether each item of `inputs` is a finished batch, such as a graph or what a
        processor makes of images and texts. It runs unchanged: a dict by keyword, a
        tuple by position, and anything else as the only argument. A layer's rows are
        then those of its own row axis.
    return_index : bool, default=False
        Whether to also return the input that each row comes from. With "tokens", pass
        that as ``groups`` to `probe_layers`. With `as_given` and any other pooling, it
        is the number of the row's batch.
    batch_size : int, default=None
        The rows in a pass: by default 32 for torch. A loader keeps its own.
    out : str, path-like or torch.device, default=None
        A folder to stream the layers to, for `load_layers`. Layers stored there before
        are replaced once this run has finished. If the run of a torch model is cut
        short, the same call goes on from there. A ``torch.device`` keeps the layers
        there, as tensors; a string is always a folder.
    dtype : float dtype, default=None
        The type to store, such as "float16". None is float32, or float64 for a model
        that computes in it. A torch dtype serves too, and on a device bfloat16.
    verbose : bool, default=False
        Whether to show a progress bar; needs the ``progress`` extra.

    Returns
    -------
    layers : dict of name to ndarray of shape (n_rows, ...)
        The layers; memory-mapped in a folder, or tensors on a device, if `out` says so.
    index : ndarray of shape (n_rows,)
        The number of each row's input; only if `return_index` is true.

    See Also
    --------
    list_layers : The names, shapes and axes of a model's layers.
    extract_words : A row for each word.
    watch : Records layers in your own calls, and in ``generate``.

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
    split = check_split(split)
    as_given = check_flag(as_given, "as_given")
    if not is_module(model):
        for_torch = (pooling, layout, split, tokenizer, template_options)
        if as_given or not is_all(positions) or any(o is not None for o in for_torch):
            raise ValueError(
                "pooling must be None, as must layout, split and tokenizer, positions "
                "must be 'all', and as_given False: these layers have no positions."
            )
        found = _extract_sklearn(model, inputs, layers, size, out, dtype, verbose)
        index = np.arange(len(next(iter(found.values()))))
        return (found, index) if return_index else found

    model = uncompiled(model)
    selection = check_positions(positions, model, tokenizer, template_options)
    source = TorchLayers(model, layers, layout, selection, pooling, split)
    n_rows = None
    # What decides the layers, beside the model.
    call = [positions, pooling, split, layout, as_given, return_index]
    if tokenizer is not None:
        call += [tokenizer.chat_template, special_ids(tokenizer), template_options]
    if as_given:
        jobs = AsGiven(source, inputs, return_index).jobs
    else:
        feed = Feed(model, selection.encode(inputs), size)
        jobs = RowByRow(source, feed).jobs
        n_rows = None if pooling in BY_TOKEN else feed.n_rows
        call += [
            feed.n_rows,
            size,
            feed.shared,
            feed.columns if feed.loader is None else None,
        ]
    with evaluating(model):
        found, lengths = collect(
            partial(jobs, verbose),
            n_rows,
            out,
            dtype,
            identify=lambda: fingerprint(fingerprint_of_model(model), call),
            are_sequences=pooling == "sequences",
        )
    warn_of(source.first_tokens.cautions())
    if not return_index:
        return found
    if lengths and pooling != "sequences":
        return found, np.repeat(np.arange(len(lengths)), lengths)
    return found, np.arange(len(next(iter(found.values()))))


def _extract_sklearn(
    model: Any, inputs: Any, layers: Any, size: int, out: Any, dtype: Any, verbose: bool
) -> dict[str, Array]:
    known = layer_names(model)
    names = select_layers(layers, known)
    net, X = network_inputs(model, inputs)

    def run(start: int) -> Output:
        all_layers = hidden_layers(net, X[start : start + size])
        found = dict(zip(known, all_layers, strict=True))
        return Output({name: found[name] for name in names})

    def jobs() -> Iterator[Job]:
        for start in progress(range(0, X.shape[0], size), verbose, "Extracting"):
            yield Job(partial(run, start))

    return collect(jobs, X.shape[0], out, dtype)[0]
