"""A model with its inputs, in whichever form a user has them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import issparse

from .._inputs._arrays import as_numbers, is_tensor
from .._inputs._torch import is_module
from ..networks import extract_layers, extract_words
from ..networks._sklearn import final_network, network_inputs

# Wider inputs, such as large images, would take longer to probe than all the layers.
MAX_INPUT_WIDTH = 20_000


class Subject(NamedTuple):
    """How to get a network's layers, and what else its inputs tell an audit."""

    extract: Callable[..., Any]  # takes a network, and ``out``
    y: Any
    options: dict[str, Any]  # for `audit`
    inputs: Any  # as the model takes them; None if rows are words

    @property
    def has_words(self) -> bool:
        """Whether each row is a word, and not a whole input."""
        return self.inputs is None


def read_subject(
    model: Any, inputs: Any, y: Any, layers: Any, pooling: Any, tokenizer: Any
) -> Subject:
    """Decide how a model's layers are read."""
    if not is_module(model):
        final_network(model)  # refuses any other kind of model
        seen = network_inputs(model, inputs)[1]
        options = {} if issparse(seen) else {"inputs": seen}
        return Subject(
            partial(extract_layers, inputs=inputs, layers=layers), y, options, inputs
        )
    if tokenizer is not None:
        if isinstance(inputs, str | Mapping):
            raise TypeError(
                "With a tokenizer, inputs must list texts, or lists of words."
            )
        texts = list(inputs)
        if not all(isinstance(text, str) for text in texts):
            return _words(tokenizer, texts, y, layers, pooling)
        inputs = _tokenise(tokenizer, texts)
    extract = partial(extract_layers, inputs=inputs, layers=layers, pooling=pooling)
    return Subject(extract, y, _input_baseline(inputs), inputs)


def _tokenise(tokenizer: Any, texts: Sequence[str]) -> dict[str, Any]:
    """Return padded ids and their mask, also for a tokenizer without a pad token."""
    pieces = tokenizer(texts)["input_ids"]
    lengths = np.array([len(ids) for ids in pieces])
    if not lengths.all():
        raise ValueError(f"Text {lengths.argmin()} has no tokens.")
    is_real = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(is_real.shape, tokenizer.pad_token_id or 0)
    ids[is_real] = np.concatenate(pieces)
    return {"input_ids": ids, "attention_mask": is_real.astype(int)}


def _words(
    tokenizer: Any, sentences: list[Any], y: Any, layers: Any, pooling: Any
) -> Subject:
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
    extract = partial(
        extract_words,
        tokenizer=tokenizer,
        sentences=sentences,
        layers=layers,
        pooling=pooling,
    )
    return Subject(extract, y, options, None)


def _by_word(target: Any, lengths: Sequence[int]) -> Any:
    """Join a target that has a list for each sentence; leave any other as it is."""
    is_nested = isinstance(target, list | tuple) and len(target) == len(lengths)
    if not (
        is_nested and all(isinstance(own, list | tuple | np.ndarray) for own in target)
    ):
        return target
    for i, (own, length) in enumerate(zip(target, lengths, strict=True)):
        if len(own) != length:
            raise ValueError(
                f"Sentence {i} has {length} words, and {len(own)} targets."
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
