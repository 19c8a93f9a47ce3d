"""A model with its inputs, in whichever form a user has them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from .._core._device import is_tensor
from .._inputs._arrays import as_numbers
from .._inputs._texts import holds_texts, is_chat, text_of_chat
from .._inputs._torch import is_module
from ..networks import extract_layers, extract_words
from ..networks._sklearn import final_network, network_inputs
from ..networks.running._feed import Feed
from ..networks.running._tokens import ROLES
from ..networks.sites._positions import check_positions, is_all, is_auto, is_decoder
from ..probing import SequenceProbe

# Wider inputs, such as large images, would take longer to probe than all the layers.
MAX_INPUT_WIDTH = 20_000


class Subject(NamedTuple):
    """How to get a network's layers, and what else its inputs tell an audit."""

    extract: Callable[..., Any]  # takes a network, and ``out``
    y: Any
    options: dict[str, Any]  # for `audit`
    inputs: Any  # as the model takes them; None if rows are words
    positions: Any = "all"

    @property
    def has_words(self) -> bool:
        """Whether each row is a word, and not a whole input."""
        return self.inputs is None


def read_subject(
    model: Any, inputs: Any, y: Any, reading: Mapping[str, Any]
) -> Subject:
    """Decide how a model's layers are read, given the options of `extract_layers`."""
    is_chosen = not is_auto(reading["positions"])
    reading = {**reading, "positions": reading["positions"] if is_chosen else "all"}
    if not is_module(model):
        final_network(model)  # refuses any other kind of model
        seen = network_inputs(model, inputs)[1]
        options = {"inputs": seen}
        reading = {**reading, "pooling": None, "tokenizer": None}
        return Subject(
            partial(extract_layers, inputs=inputs, **reading), y, options, inputs
        )
    tokenizer = reading["tokenizer"]
    if tokenizer is not None and isinstance(inputs, Iterator):
        inputs = list(inputs)
    if tokenizer is not None and _holds_words(inputs):
        return _words(list(inputs), y, reading)
    # The twins get these same tokens.
    selection = check_positions(
        reading["positions"], model, tokenizer, reading["template_options"]
    )
    texts = None
    if holds_texts(inputs):
        names = [position.name for position in selection.positions.values()]
        roles = names if set(names) <= set(ROLES) else ()
        texts = [text_of_chat(row, roles) if is_chat(row) else row for row in inputs]
    inputs = selection.encode(inputs)
    if not is_chosen and reading["pooling"] == "mean":
        reading["positions"] = _positions_of_a_mean(model, inputs, tokenizer)
    extract = partial(extract_layers, inputs=inputs, **reading)
    options = _input_baseline(inputs) if texts is None else {"inputs": texts}
    if reading["pooling"] == "sequences":
        options["probe"] = SequenceProbe()
    return Subject(extract, y, options, inputs, reading["positions"])


def _positions_of_a_mean(model: Any, inputs: Any, tokenizer: Any) -> str:
    """Leave out a decoder's first token, which may outweigh all the others."""
    feed = Feed(model, inputs, batch_size=1024)
    if not is_decoder(feed):
        return "all"
    try:
        check_positions("content", model, tokenizer).check_inputs(feed)
    except ValueError:  # a text has no other token
        return "all"
    return "content"


def _holds_words(inputs: Any) -> bool:
    """Tell whether inputs list sentences that are split into words."""
    is_list = isinstance(inputs, Iterable) and not isinstance(inputs, str | Mapping)
    lists = (
        (row for row in inputs if isinstance(row, list | tuple | np.ndarray))
        if is_list
        else ()
    )
    return isinstance(next(chain.from_iterable(lists), None), str)


def _words(sentences: list[Any], y: Any, reading: Mapping[str, Any]) -> Subject:
    if not is_all(reading["positions"]) or reading["split"] is not None:
        raise ValueError(
            "positions and split are for texts and chats. With lists of words, every "
            "word gets a row."
        )
    lengths = [len(words) for words in sentences]
    forms = np.array([str(word).lower() for word in chain.from_iterable(sentences)])
    options = {
        "groups": np.repeat(np.arange(len(lengths)), lengths),
        "types": forms,
        "baselines": {"look-up by word": forms},
    }
    if isinstance(y, Mapping):
        y = {name: _by_word(column, lengths) for name, column in y.items()}
    else:
        y = _by_word(y, lengths)
    word_options = {name: reading[name] for name in ("tokenizer", "layers", "pooling")}
    extract = partial(extract_words, sentences=sentences, **word_options)
    return Subject(extract, y, options, None)


def _by_word(target: Any, lengths: Sequence[int]) -> Any:
    """Join a target that has a list for each sentence; leave any other as it is."""
    is_nested = isinstance(target, list | tuple) and len(target) == len(lengths)
    if not (
        is_nested
        and all(isinstance(entry, list | tuple | np.ndarray) for entry in target)
    ):
        return target
    for i, (of_sentence, length) in enumerate(zip(target, lengths, strict=True)):
        if len(of_sentence) != length:
            raise ValueError(
                f"Sentence {i} has {length} words, and {len(of_sentence)} targets."
            )
    return list(chain.from_iterable(target))


def _input_baseline(inputs: Any) -> dict[str, Any]:
    """Return the inputs as a baseline, if they are one narrow array of floats."""
    if isinstance(inputs, Mapping):
        inputs = next(iter(inputs.values())) if len(inputs) == 1 else None
    if not (is_tensor(inputs) or hasattr(inputs, "__array__")):
        return {}
    values = as_numbers(inputs)
    is_narrow = values.size <= MAX_INPUT_WIDTH * len(values)
    return {"inputs": values} if values.dtype.kind == "f" and is_narrow else {}
