"""One row for each span of characters, from a Hugging Face model."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._inputs._labels import as_array
from .._math._types import Array
from ._pieces import SpannedText
from ._text import extract_texts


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
        The layers; memory-mapped if `out` is given.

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
