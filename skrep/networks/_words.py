"""One row for each word, from a Hugging Face model."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from .._math._types import Array
from ._pieces import SpannedText
from ._text import DefaultPooling, extract_texts

FIRST = DefaultPooling("first")


def extract_words(
    model: Any,
    tokenizer: Any,
    sentences: Sequence[Sequence[str]],
    *,
    layers: Any = None,
    pooling: str = FIRST,
    stride: int | None = None,
    batch_size: int = 32,
    out: Any = None,
    dtype: Any = None,
    verbose: bool = False,
) -> dict[str, Array]:
    """Return the layers of a Hugging Face model, with one row for each word.

    Words are joined by spaces and tokenised as running text. Batches are sorted by
    length, which spares most padding, and rows come back in the order given. A word
    that the model would not see is an error.

    Parameters
    ----------
    model : transformers model
        An encoder or a decoder. Of an encoder-decoder, the encoder is used.
    tokenizer : transformers tokenizer
        The model's own; a fast one, which knows where its pieces come from.
    sentences : sequence of sequence of str
        Each sentence as a list of words.
    layers : str or list of str, default=None
        Hidden states, modules and modules' inputs, as in `extract_layers`. None is
        all the hidden states: "hidden_0", "hidden_1", and so on.
    pooling : {"first", "last", "mean"}, default="first"
        Which of the pieces that hold a word's characters make its row. In a decoder
        only the last has seen the whole word, and a sentence's first piece often has a
        far larger norm than the rest.
    stride : int, default=None
        A sentence that is too long for the model goes through windows that start this
        many pieces apart. Each word is read from the one that gives it most context.
        With None, such a sentence is an error.
    batch_size : int, default=32
        The sentences in a pass.
    out : str or path-like, default=None
        A folder to stream the layers to, as in `extract_layers`.
    dtype : float dtype, default=None
        The type to store; None is float32.
    verbose : bool, default=False
        Whether to show a progress bar; needs the ``progress`` extra.

    Returns
    -------
    dict of str to ndarray of shape (n_words, width)
        The layers; memory-mapped if `out` is given.

    See Also
    --------
    extract_spans : A row for each span of characters.

    Examples
    --------
    >>> from transformers import BertConfig, BertModel, BertTokenizer
    >>> from skrep import extract_words
    >>> pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cat", "##s", "purr"]
    >>> tokenizer = BertTokenizer({piece: i for i, piece in enumerate(pieces)})
    >>> model = BertModel(BertConfig(vocab_size=8, hidden_size=12, num_hidden_layers=1))
    >>> layers = extract_words(model, tokenizer, [["cats", "purr"], ["cat"]])
    >>> {name: layer.shape for name, layer in layers.items()}
    {'hidden_0': (3, 12), 'hidden_1': (3, 12)}
    """
    return extract_texts(
        model,
        tokenizer,
        _texts_of_words(sentences),
        "word",
        layers=layers,
        pooling=pooling,
        stride=stride,
        batch_size=batch_size,
        out=out,
        dtype=dtype,
        verbose=verbose,
    )


def _texts_of_words(sentences: Iterable[Sequence[str]]) -> Iterator[SpannedText]:
    n_rows = 0
    for i, words in enumerate(sentences):
        if isinstance(words, str) or not all(isinstance(word, str) for word in words):
            raise TypeError(f"Sentence {i} must be a list of words, got {words!r:.60}.")
        if not len(words):
            continue
        string = " ".join(words)
        lengths = np.array([len(word) for word in words])
        ends = np.cumsum(lengths + 1) - 1
        rows = n_rows + np.arange(len(words))
        n_rows += len(words)
        name = f"Sentence {i} ({string[:40]!r})"
        yield SpannedText(name, string, rows, np.column_stack([ends - lengths, ends]))
