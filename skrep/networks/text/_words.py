"""One row for each word or span of characters, from a Hugging Face model."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..._core._types import Array
from ..._inputs._labels import as_array
from ..._inputs._options import Default
from ._pieces import SpannedText
from ._text import extract_texts

FIRST = Default("first")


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
    out : str, path-like or torch.device, default=None
        A folder to stream the layers to, or a device, as in `extract_layers`.
    dtype : float dtype, default=None
        The type to store; None is float32.
    verbose : bool, default=False
        Whether to show a progress bar; needs the ``progress`` extra.

    Returns
    -------
    dict of str to ndarray of shape (n_words, width)
        The layers; memory-mapped in a folder, or tensors on a device, if `out` says so.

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


def extract_spans(
    model: Any,
    tokenizer: Any,
    texts: Sequence[str],
    spans: ArrayLike,
    *,
    layers: Any = None,
    pooling: str = "mean",
    stride: int | None = None,
    batch_size: int = 32,
    out: Any = None,
    dtype: Any = None,
    verbose: bool = False,
) -> dict[str, Array]:
    """Return the layers of a Hugging Face model, with one row for each span of text.

    A span's pieces are those that hold one of its characters. Spans may overlap and
    come in any order, and each text is run once for all of its spans.

    Parameters
    ----------
    model, tokenizer : as in `extract_words`
        The model, and its own fast tokenizer.
    texts : sequence of str
        The texts.
    spans : array-like of int of shape (n_spans, 3)
        For each span, the index of its text, its first character and its end, so that
        it is ``texts[index][first:end]``.
    layers : str or list of str, default=None
        As in `extract_words`.
    pooling : {"mean", "first", "last"}, default="mean"
        Which of a span's pieces make its row.
    stride, batch_size, out, dtype, verbose : as in `extract_words`
        How long texts are cut, and how the work is run and stored.

    Returns
    -------
    dict of str to ndarray of shape (n_spans, width)
        The layers; memory-mapped in a folder, or tensors on a device, if `out` says so.

    See Also
    --------
    extract_words : A row for every word of sentences that are split into words.

    Examples
    --------
    >>> from transformers import BertConfig, BertModel, BertTokenizer
    >>> from skrep import extract_spans
    >>> pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cat", "##s", "purr"]
    >>> tokenizer = BertTokenizer({piece: i for i, piece in enumerate(pieces)})
    >>> model = BertModel(BertConfig(vocab_size=8, hidden_size=12, num_hidden_layers=1))
    >>> layers = extract_spans(model, tokenizer, ["cats purr"], [(0, 0, 4), (0, 0, 9)])
    >>> layers["hidden_1"].shape
    (2, 12)
    """
    return extract_texts(
        model,
        tokenizer,
        _texts_with_spans(texts, spans),
        "span",
        layers=layers,
        pooling=pooling,
        stride=stride,
        batch_size=batch_size,
        out=out,
        dtype=dtype,
        verbose=verbose,
    )


def _texts_with_spans(texts: Sequence[str], spans: ArrayLike) -> Iterator[SpannedText]:
    strings = list(texts)
    if isinstance(texts, str) or not all(isinstance(text, str) for text in strings):
        raise TypeError("texts must be a list of strings.")
    table = as_array(spans)
    if table.ndim != 2 or table.shape[1] != 3 or table.dtype.kind not in "iu":
        raise ValueError(
            "spans must hold three integers for each span: the index of its text, its "
            f"first character and its end. Got shape {table.shape} of {table.dtype}."
        )
    rows_by_text = defaultdict(list)
    for row, (index, first, end) in enumerate(table.tolist()):
        if not (0 <= index < len(strings) and 0 <= first < end <= len(strings[index])):
            raise ValueError(
                f"Span {row}, {(index, first, end)}, is empty or lies outside its text."
            )
        rows_by_text[index].append(row)
    for index, rows in rows_by_text.items():
        name = f"Text {index} ({strings[index][:40]!r})"
        yield SpannedText(name, strings[index], np.array(rows), table[rows, 1:])
