"""The search by a k-d tree, against all distances in plain NumPy."""

from unittest.mock import patch

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import skrep
from skrep._core.search import _index


@pytest.mark.parametrize("has_ties", [False, True])
@pytest.mark.parametrize("group_size", [1, 5, 300])
def test_a_tree_finds_every_nearest_row(rng, has_ties, group_size):
    X = rng.normal(size=(3000, 3))
    X = np.round(5 * X) if has_ties else X
    X = X[np.argsort(X[:, 0])] + 1e6  # a row's neighbours are often in its own group
    y = rng.normal(size=len(X))
    groups = np.arange(len(X)) // group_size

    distances = np.where(groups[:, None] == groups, np.inf, cdist(X, X))
    is_nearest = distances == distances.min(axis=1, keepdims=True)
    errors = (np.abs(y[:, None] - y) * is_nearest).sum(axis=1) / is_nearest.sum(axis=1)

    with (
        skrep.config_context(device="numpy", silence="all"),
        patch.object(_index, "pairs_in_tree", wraps=_index.pairs_in_tree) as search,
    ):
        found = skrep.nn_error(X, y, groups=groups).error
    assert search.called
    assert found == pytest.approx(errors.mean(), rel=1e-9)
