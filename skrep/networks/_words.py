"""One row for each word, from a Hugging Face model."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._display._progress import progress
from .._inputs._arrays import unwrap
from .._inputs._options import check_int, check_option
from .._inputs._torch import as_input, evaluating, is_hugging_face
from .._math._types import Array
from ._hooks import hidden_states
from ._names import as_patterns, select_layers
from ._store import Batch, collect


class Sentence(NamedTuple):
    """A tokenised sentence."""

    ids: list[int]
    rows: Array  # the result's row for each word
    starts: Array  # each word's first piece
    lengths: Array  # and its number of pieces


def extract_words(
    model: Any,
    tokenizer: Any,
    sentences: Sequence[Sequence[str]],
    *,
    layers: Any = None,
    pooling: str = "first",
    batch_size: int = 32,
    out: Any = None,
    dtype: Any = None,
    verbose: bool = False,
) -> dict[str, Array]:
    """Return every hidden state of a Hugging Face model, with one row for each word.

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
        Which of "hidden_0" (the embeddings), "hidden_1", ... to keep; None is all.
    pooling : {"first", "last", "mean"}, default="first"
        Which of a word's pieces make its row. In a decoder only the last has seen the
        whole word, and a sentence's first piece often has a far larger norm than the
        rest.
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
        The hidden states; memory-mapped if `out` is given.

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
    if not is_hugging_face(model):
        raise TypeError(
            f"model must be a transformers model, got {type(model).__name__}."
        )
    check_option(pooling, "pooling", ("first", "last", "mean"))
    patterns = as_patterns(layers)
    size = check_int(batch_size, "batch_size")
    limit = min(
        tokenizer.model_max_length,
        getattr(model.config, "max_position_embeddings", None) or np.inf,
    )
    # The longest go first, so that a batch too large for memory fails at once.
    todo = sorted(_tokenise(tokenizer, sentences, limit), key=lambda s: -len(s.ids))
    if not todo:
        raise ValueError("sentences has no words; expected at least one.")

    def batches() -> Iterator[Batch]:
        for start in progress(range(0, len(todo), size), verbose, "Extracting"):
            batch = todo[start : start + size]
            counts = np.array([len(sentence.ids) for sentence in batch])
            mask = np.arange(counts[0]) < counts[:, None]
            ids = np.full(mask.shape, tokenizer.pad_token_id or 0)
            ids[mask] = np.concatenate([sentence.ids for sentence in batch])
            states = hidden_states(
                model,
                input_ids=as_input(ids, model),
                attention_mask=as_input(mask.astype(int), model),
            )
            starts = np.concatenate(
                [s.starts + i * counts[0] for i, s in enumerate(batch)]
            )
            lengths = np.concatenate([sentence.lengths for sentence in batch])
            names = select_layers(patterns, list(states))
            yield (
                np.concatenate([sentence.rows for sentence in batch]),
                {
                    n: _pool(
                        unwrap(states[n].float().flatten(0, 1)),
                        starts,
                        lengths,
                        pooling,
                    )
                    for n in names
                },
            )

    with evaluating(model):
        return collect(batches(), sum(len(s.rows) for s in todo), out, dtype)


def _pool(pieces: Array, starts: Array, lengths: Array, pooling: str) -> Array:
    rows = pieces[starts + (lengths - 1) * (pooling == "last")]
    if pooling == "mean":
        for step in range(1, lengths.max()):
            rows[lengths > step] += pieces[starts[lengths > step] + step]
        rows /= lengths[:, None]
    return rows


def _tokenise(tokenizer: Any, sentences: Any, limit: float) -> Iterator[Sentence]:
    if not getattr(tokenizer, "is_fast", False):
        raise TypeError(
            "tokenizer must be a fast transformers tokenizer, which gives offsets."
        )
    n_rows = 0
    for i, words in enumerate(sentences):
        if isinstance(words, str) or not all(isinstance(word, str) for word in words):
            raise TypeError(f"Sentence {i} must be a list of words, got {words!r:.60}.")
        if not len(words):
            continue
        text = " ".join(words)
        encoded = tokenizer(
            text,
            return_offsets_mapping=True,
            return_special_tokens_mask=True,
            verbose=False,
        )
        name = f"Sentence {i} ({text[:40]!r})"
        if len(ids := encoded["input_ids"]) > limit:
            raise ValueError(
                f"{name} has {len(ids)} pieces and the model takes {limit}, so words "
                "would be lost. Split it."
            )
        # A piece belongs to the word that it ends in; a space, to the word after it.
        real = np.flatnonzero(np.logical_not(encoded["special_tokens_mask"]))
        piece_ends = np.reshape(encoded["offset_mapping"], (-1, 2))[real, 1]
        word_ends = np.cumsum([len(word) + 1 for word in words]) - 1
        lengths = np.bincount(word_ends.searchsorted(piece_ends), minlength=len(words))
        for word, length in zip(words, lengths, strict=True):
            if not length or not word.strip():
                raise ValueError(
                    f"{name}: the tokenizer gives no piece for the word {word!r}."
                )
        rows = np.arange(n_rows, n_rows := n_rows + len(words))
        yield Sentence(ids, rows, real[lengths.cumsum() - lengths], lengths)
