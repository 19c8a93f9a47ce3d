"""The baseline of words: what texts tell about a target without any network."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
from sklearn.preprocessing import StandardScaler

from ..._core._sparse import SparseRows
from ..._core._statistics import LayerStatistics
from ..._core._types import Array
from ..._inputs._arrays import check_n_rows
from ..._inputs._labels import holds_labels, is_categorical
from ..._inputs._targets import named_columns
from ..._inputs._texts import holds_texts, is_chat, text_of_chat
from ..._study._predictions import FoldModel, Outputs, Request
from ..._study.design._plan import Plan
from ...exceptions import Caution
from .._fitter import ProbeFitter

# A word, a sign, or one character of a script that has no spaces between its words.
UNSPACED = "\u0e00-\u0e7f\u3040-\u9fff"
WORD = rf"[{UNSPACED}]|[^\W{UNSPACED}]+|[^\w\s]"

# Strings are labels if they are at most this long, and either repeat or are one word.
MAX_WORDS_OF_A_LABEL = 4
MAX_CHARACTERS_OF_A_WORD = 20
# A longer word, such as a protein or a stretch of DNA, is also cut into such k-mers.
SIZES_OF_PIECES = (1, 2, 3, 4)

# A probe's time grows with the cube of its rows or of its columns, whichever are fewer.
# So with more texts than this, only that many of the commonest terms are kept.
MAX_TERMS = 4096
# The deviation of the columns of length, beside the rows of unit length of the terms.
LENGTH_WEIGHT = 0.3


@dataclass(frozen=True, eq=False)
class Words:
    """The counts of the words and pairs of words in some texts, and their lengths."""

    counts: sparse.csr_array
    lengths: Array  # (n_texts, 2): the logarithms of their characters and words

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Words":
        """Count the terms of some texts."""
        words = CountVectorizer(token_pattern=WORD, ngram_range=(1, 2)).build_analyzer()
        counter = CountVectorizer(analyzer=lambda t: [*words(t), *_spellings(t)])
        # Every text gets one more word, since a vocabulary must not be empty.
        counts = counter.fit_transform([f"_ {text}" for text in texts])
        lengths = [(len(text), len(text.split())) for text in texts]
        return cls(sparse.csr_array(counts), np.log1p(lengths))

    @property
    def row_numbers(self) -> Array:
        """What stands for the texts where a study expects a layer."""
        return np.arange(len(self.lengths))[:, None]

    def features(self, train: Array) -> SparseRows:
        """Return the TF-IDF and lengths of all texts, as fitted to some of them."""
        n_texts = (self.counts[train] > 0).sum(axis=0)
        terms = np.flatnonzero(n_texts)
        if len(train) > MAX_TERMS:
            terms = np.sort(
                terms[np.argsort(-n_texts[terms], kind="stable")[:MAX_TERMS]]
            )
        counts = self.counts[:, terms]
        weights = TfidfTransformer(sublinear_tf=True).fit(counts[train])
        lengths = StandardScaler().fit(self.lengths[train]).transform(self.lengths)
        columns = [weights.transform(counts), sparse.csr_array(LENGTH_WEIGHT * lengths)]
        return SparseRows.of(sparse.hstack(columns, format="csr"))


def _spellings(text: str) -> Iterator[str]:
    """Yield what words in lower case leave out: capitals, and pieces of long words."""
    for word in re.findall(WORD, text):
        if len(word) > MAX_CHARACTERS_OF_A_WORD:
            for size in SIZES_OF_PIECES:
                yield from (word[i : i + size] for i in range(len(word) - size + 1))
        elif word != word.lower():
            yield word


def read_words(
    data: Any, name: str, n_rows: int, *, may_be_labels: bool
) -> Words | None:
    """Return the words of a column of texts or chats, and None for any other data."""
    if tuple(getattr(data, "shape", ()))[1:] == (1,):  # a table of one column
        data = next(iter(named_columns(data).values())) if holds_labels(data) else data
    if not holds_texts(data) or (may_be_labels and is_categorical(data)):
        return None
    texts = [text_of_chat(row) if is_chat(row) else row for row in data]
    for i, text in enumerate(texts):
        if not isinstance(text, str):
            raise TypeError(f"Row {i} of {name} is no text or chat, but {text!r:.40}.")
    check_n_rows(len(texts), n_rows, name)
    if may_be_labels and isinstance(next(iter(data)), str) and _are_labels(texts):
        return None
    return Words.of(texts)


def _are_labels(strings: Sequence[str]) -> bool:
    n_words = np.mean([len(string.split()) for string in strings])
    n_characters = np.mean([len(string) for string in strings])
    is_unspaced = re.search(f"[{UNSPACED}]", "".join(strings)) is not None
    n_words = n_characters / 2 if is_unspaced else n_words
    if 2 * len(set(strings)) <= len(strings):
        return bool(n_words <= MAX_WORDS_OF_A_LABEL)
    return bool(n_words < 1.5 and n_characters <= MAX_CHARACTERS_OF_A_WORD)


class WordsModel(NamedTuple):
    """A probe of one fold's features, which is given the numbers of texts."""

    model: FoldModel
    features: SparseRows

    @property
    def cautions(self) -> Collection[Caution]:
        """Those of its probe, less that about alpha: the user has not chosen a grid."""
        return [c for c in self.model.cautions if not c.code.startswith("alpha")]

    def predict(self, block: Array, requests: Sequence[Request]) -> Outputs:
        """Return the outputs for some texts."""
        return self.model.predict(self.features[block[:, 0]], requests)


class WordsFitter:
    """Fits a linear probe to the features of words, which each fold makes anew."""

    def __init__(self, fitter: ProbeFitter, words: Words) -> None:
        self.fitter = fitter
        self.words = words
        self.offers = fitter.offers

    def with_given(self, n_given: int, width: int) -> "WordsFitter":
        """Return this fitter, since a baseline has no given columns."""
        return self

    def fit(
        self, plan: Plan, layer: LayerStatistics, trains: Mapping[int, Array]
    ) -> Iterator[Mapping[int, WordsModel]]:
        """Yield the model of one fold after another."""
        for fold, train in trains.items():
            features = self.words.features(train)
            for models in self.fitter.fit(
                plan, LayerStatistics(features), {fold: train}
            ):
                yield {fold: WordsModel(models[fold], features)}
