"""Alpha by exact leave-one-out, against refitting without each row."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import skrep
from skrep._core._columns import TargetColumns
from skrep._core._statistics import LayerStatistics
from skrep.probing._linear_map import Penalty
from skrep.probing.ridge._held_out import Cells
from skrep.probing.ridge._ridge_search import InnerFolds, Searcher

ALPHAS = np.logspace(-3, 2, 6)


def refitted(X, Y, weights, alphas):
    """Return each row's prediction by a fit to the others, and their mean target."""
    Z = StandardScaler().fit(X, sample_weight=weights).transform(X)
    predictions = np.empty((len(X), len(alphas), Y.shape[1]))
    means = np.empty((len(X), 1, Y.shape[1]))
    for i in range(len(X)):
        rest = np.arange(len(X)) != i
        means[i] = np.average(Y[rest], axis=0, weights=weights[rest])
        for j, alpha in enumerate(alphas):
            ridge = Ridge(alpha * weights.sum(), solver="svd")
            predictions[i, j] = ridge.fit(Z[rest], Y[rest], weights[rest]).predict(
                Z[[i]]
            )
    return predictions, means


def errors_of(predictions, Y, weights):
    return np.average((predictions - Y[:, None]) ** 2, axis=0, weights=weights)


@given(
    n=st.integers(4, 14),
    d=st.integers(1, 18),
    is_weighted=st.booleans(),
    has_copy=st.booleans(),
    n_alphas=st.sampled_from([2, 3]),
)
def test_errors_and_outputs_are_those_of_refits(n, d, is_weighted, has_copy, n_alphas):
    rng = np.random.default_rng([n, d])
    X, Y = rng.normal(size=(n, d)), rng.normal(size=(n, 2))
    X[1] = X[0] if has_copy else X[1]
    weights = rng.uniform(0.1, 3, n) if is_weighted else np.ones(n)
    alphas = ALPHAS[::2][:n_alphas]
    layer = LayerStatistics(X, weights if is_weighted else None)
    rows = np.arange(n)
    searcher = Searcher(
        layer, TargetColumns((Y,), (0,)), Penalty(alphas, True), True, rows
    )
    search = searcher.search(rows, InnerFolds([], np.zeros(1, int)))
    predictions, means = refitted(X, Y, weights, alphas)
    assert_allclose(search.mean_errors(), errors_of(predictions, Y, weights), rtol=1e-6)
    choices = np.array([[0, 1], [1, 0]])
    (outputs,) = search.outputs(choices, [Cells(np.arange(n), slice(0, 2))])
    assert_allclose(outputs, (predictions - means)[:, choices, [0, 1]], atol=1e-6)


@pytest.mark.filterwarnings("ignore::skrep.SkrepWarning")
@pytest.mark.parametrize("width", [12, 39, 40, 41, 90])
@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_both_probes_choose_as_refits_do(rng, width, store, is_weighted):
    X = rng.normal(size=(40, width)) * (rng.random((40, width)) < 0.3)
    Y = X[:, :6] @ rng.normal(size=(6, 4)) + rng.normal(size=(40, 4)) * [0.1, 0.5, 1, 3]
    weights = rng.integers(4, size=40) if is_weighted else np.ones(40)
    kept = weights > 0

    def best(Y):
        found = refitted(X[kept], Y[kept], weights[kept], ALPHAS)[0]
        return errors_of(found, Y[kept], weights[kept])

    passed = weights if is_weighted else None
    probe = skrep.RidgeProbeCV(ALPHAS).fit(store(X), Y, passed)
    assert_array_equal(probe.alpha_, ALPHAS[best(Y).argmin(axis=0)])
    labels = Y[:, :3].argmax(axis=1)
    probe = skrep.RidgeProbeClassifierCV(ALPHAS).fit(store(X), labels, passed)
    assert probe.alpha_ == ALPHAS[best(np.eye(3)[labels]).sum(axis=1).argmin()]


@pytest.mark.parametrize("width", [440, 450, 512])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_one_repeated_row_does_no_harm(rng, width, dtype):
    X = rng.normal(size=(2450, width)).astype(dtype)
    y = X @ rng.normal(size=width) / np.sqrt(width) + rng.normal(size=2450)
    without = skrep.RidgeProbeCV().fit(X[:450], y[:450]).score(X[450:], y[450:])
    X[1], y[1] = X[0], y[0]
    score = skrep.RidgeProbeCV().fit(X[:450], y[:450]).score(X[450:], y[450:])
    assert score == pytest.approx(without, abs=0.01)
    assert score > 0.14


@pytest.mark.parametrize("rows_a_column", [1, 3, 5, 10])
def test_an_embedding_layer_is_read_as_ridge_cv_reads_it(rng, rows_a_column):
    """Common words repeat and rare ones stand alone, so their leverages differ."""
    n = 100 * rows_a_column
    table = rng.normal(size=(5000, 100))
    of_word = table @ rng.normal(size=100) / 10 + rng.normal(size=5000)
    word = rng.zipf(1.5, n + 3000) % 5000
    X, y = table[word], of_word[word]
    peer = make_pipeline(StandardScaler(), RidgeCV(n * np.logspace(-4, 4, 17)))
    ours, theirs = (
        model.fit(X[:n], y[:n]).score(X[n:], y[n:])
        for model in [skrep.RidgeProbeCV(), peer]
    )
    assert ours == pytest.approx(theirs, abs=1e-6)


@pytest.mark.filterwarnings("ignore::skrep.SkrepWarning")
@pytest.mark.parametrize("width", [10, 29, 60])
def test_an_alpha_of_0_wins_only_where_it_predicts(rng, width):
    X = rng.normal(size=(30, width))
    X[1] = X[0]
    Y = np.column_stack([X[:, 0], rng.normal(size=30)])
    probe = skrep.RidgeProbeCV([0, 1, 100]).fit(X, Y)
    assert probe.alpha_[1] > 0
    assert probe.alpha_[0] == 0 or width > 10


def test_a_large_float32_layer_chooses_as_float64_does(rng):
    for n, d in [(600, 2000), (1500, 300)]:
        X = rng.standard_t(4, size=(n, d)).astype(np.float32)
        Y = X[:, :40].sum(axis=1)[:, None] + rng.normal(size=(n, 3)) * [3, 6, 12]
        single, double = (skrep.RidgeProbeCV().fit(H, Y) for H in (X, X.astype(float)))
        assert_array_equal(single.alpha_, double.alpha_)
