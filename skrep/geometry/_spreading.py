"""Guess the classes of unlabelled rows, by spreading labels over near neighbours."""

import numpy as np
from scipy import sparse
from sklearn.neighbors import kneighbors_graph

from .._core._linalg import reciprocal
from .._core._types import Array

N_NEIGHBORS = 5
# The share of a label that is passed on at each step, and the number of steps.
PASSED_ON = 0.95
N_STEPS = 100
# The least certain guesses are left out.
DOUBTFUL_SHARE = 0.03


def spread_labels(X: Array, codes: Array) -> Array:
    """Return `codes`, with a guess in place of each -1 that is not too doubtful.

    This is label spreading (Zhou et al., 2004). Each class's total is then set to its
    share of the labels, or a class with a central label would take in its neighbours.
    """
    known = np.flatnonzero(codes >= 0)
    k = min(N_NEIGHBORS, len(X) - 1)
    graph = kneighbors_graph(X, k, mode="distance")
    distances = graph.data.reshape(-1, k)
    graph.data = np.exp(
        -4 * np.square(distances * reciprocal(distances.max(axis=1, keepdims=True)))
    ).ravel()
    graph = sparse.csr_array(graph + graph.T)
    scale = sparse.diags_array(graph.sum(axis=1) ** -0.5)
    graph = PASSED_ON * scale @ graph @ scale

    labels = np.zeros((len(X), codes.max() + 1))
    labels[known, codes[known]] = 1
    votes = labels
    for _ in range(N_STEPS):
        votes = graph @ votes + labels
    votes *= labels.sum(axis=0) / votes.sum(axis=0)
    certainty = votes.max(axis=1) * reciprocal(votes.sum(axis=1))
    is_sure = certainty >= np.quantile(certainty[codes < 0], DOUBTFUL_SHARE)
    return np.where(
        (codes < 0) & is_sure & (certainty > 0), votes.argmax(axis=1), codes
    )
