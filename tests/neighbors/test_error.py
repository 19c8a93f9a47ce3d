import pickle
import tracemalloc
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn import config_context
from sklearn.datasets import load_iris
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.neighbors import (
    KNeighborsClassifier,
    KNeighborsRegressor,
    NearestNeighbors,
)
from sklearn.pipeline import make_pipeline

from skrep import NNErrorScorer, SkrepWarning, get_config, mutual_knn, nn_error
from skrep._core.search import _index as _neighbors
from skrep._core.search import _pruning, _tiles


def shares(distances, k):
    distances = distances.round(9)
    last = np.sort(distances, axis=1)[:, [k - 1]]
    closer, tied = distances < last, distances == last
    return (closer + tied * ((k - closer.sum(1)) / tied.sum(1))[:, None]) / k


def test_reference_values(oscillations, rng):
    X, y, H1, _ = oscillations

    def evaluate(Z, **options):
        return (
            NNErrorScorer(**options)
            .fit(Z[:1500], y[:1500])
            .evaluate(Z[1500:], y[1500:])
        )

    assert_allclose(evaluate(X).error, [0.54214, 0.34927], atol=1e-5)
    assert_allclose(evaluate(H1).error, [0.63764, 0.35964], atol=1e-5)
    assert_allclose(evaluate(H1).chance_error, [10.61286, 1.15071], atol=1e-5)
    sensor = np.column_stack([H1, rng.normal(298_000, 2000, 2000)])
    with pytest.warns(SkrepWarning, match="Column 256 holds"):
        assert evaluate(sensor).error[0] == pytest.approx(10.3, abs=0.8)
    assert evaluate(sensor, standardize=True).error[0] == pytest.approx(0.64, abs=0.03)


@pytest.mark.filterwarnings("ignore:Much of this overlap")
@given(
    st.integers(0, 999),
    st.integers(1, 6),
    st.integers(1, 4),
    st.sampled_from(["euclidean", "cosine"]),
    st.sampled_from([3, 9, 50]),
)
def test_ties_copies_and_groups_follow_the_definition(seed, k, width, metric, n_groups):
    rng = np.random.default_rng(seed)
    X, Z = rng.integers(1, 5, size=(2, 50, width + (metric == "cosine")))
    y = {"q": rng.normal(size=50).round(1), "c": rng.integers(3, size=50)}
    groups = np.arange(50) % n_groups
    others = groups[:, None] != groups
    weights = shares(np.where(others, cdist(X, X, metric), 1e9), k)
    losses = [abs(y["q"][:, None] - y["q"]), y["c"][:, None] != y["c"]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_neighbors, "POINT_BLOCK", 13)
        patch.setattr(_neighbors, "MAX_CANDIDATES", 64)
        result = nn_error(X * 0.1, y, groups=groups, n_neighbors=k, metric=metric)
    assert_allclose(result.error, [(weights * loss).sum(1).mean() for loss in losses])
    assert_allclose(
        result.chance_error, [np.mean(loss, 1, where=others).mean() for loss in losses]
    )
    if metric == "cosine":
        a, b = (shares(cdist(S, S, metric) + 9 * np.eye(50), k) for S in (X, Z))
        assert mutual_knn(X, Z, n_neighbors=k) == pytest.approx(
            np.minimum(a, b).sum() / 50
        )


@pytest.mark.parametrize("kind", ["offset", "far clusters", "outlier"])
def test_finds_the_true_neighbours_in_float32(rng, kind):
    X = rng.normal(size=(3000, 64))
    X += 1e4 * (rng.integers(2, size=(3000, 1)) if kind == "far clusters" else 1)
    X[0] *= 1e12 if kind == "outlier" else 1
    X = X.astype("f4")
    distances, rows = NNErrorScorer(3).fit(X[:500], np.zeros(500)).kneighbors(X[500:])
    exact = cdist(X[500:], X[:500])
    assert_array_equal(rows, exact.argsort(axis=1, kind="stable")[:, :3])
    assert_allclose(distances, np.sort(exact)[:, :3])


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_predictions_equal_scikit_learns(rng, metric):
    X, y = rng.normal(size=(300, 5)), rng.normal(size=(300, 2))
    for peer, task, target in [
        (KNeighborsRegressor, "regression", y),
        (
            KNeighborsClassifier,
            "classification",
            np.array(list("abc"))[X[:, :3].argmax(1)],
        ),
    ]:
        ours = NNErrorScorer(4, task=task, metric=metric).fit(X[:200], target[:200])
        theirs = peer(4, metric=metric).fit(X[:200], target[:200])
        assert ours.predict(X[200:]) == pytest.approx(theirs.predict(X[200:]))
        assert_allclose(ours.kneighbors(X[200:]), theirs.kneighbors(X[200:]))


def test_equidistant_rows_share_the_place():
    for y in ([0, 1], [1, 0]):
        scorer = NNErrorScorer().fit([[-1], [1]], y)
        assert scorer.predict([[0]]) == 0.5
        assert scorer.score([[0]], [0]) == -0.5


def test_thousands_of_copies_take_little_memory(rng):
    X, y = rng.normal(size=(3, 16))[np.arange(30_000) % 3], np.arange(30_000) % 6
    tracemalloc.start()
    error = nn_error(X, y).error
    with pytest.warns(SkrepWarning, match="tie in both"):
        assert mutual_knn(X, 2 * X) == pytest.approx(1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert error == pytest.approx(5000 / 9999)
    assert peak < 10 * X.nbytes


@pytest.mark.parametrize("standardize", [False, True])
def test_form_of_the_data_does_not_matter(rng, disguise, standardize):
    X, y = rng.integers(9, size=(200, 3)).astype(float), rng.normal(size=200)
    expected = nn_error(X, y, standardize=standardize).error
    assert nn_error(disguise(X), y, standardize=standardize).error == pytest.approx(
        expected
    )


def test_unseen_classes_weights_and_the_relative_score():
    scorer = NNErrorScorer(task="classification", relative=True).fit(
        [[0], [1]], ["a", "c"]
    )
    result = scorer.evaluate([[0], [1]], ["a", "b"], sample_weight=[3, 1])
    assert (result.error, result.chance_error) == (0.25, 0.625)
    assert scorer.score([[0], [1]], ["a", "b"], sample_weight=[3, 1]) == 0.6
    with pytest.raises(ValueError, match="Mix of label"):
        scorer.score([[0]], [0])


@pytest.mark.parametrize("routed", [False, True])
def test_in_pipelines_and_as_scoring(routed):
    X, y = load_iris(return_X_y=True)  # sorted by class, so folds must be stratified
    scorer, cv = (
        NNErrorScorer(task="classification"),
        KFold(3, shuffle=True, random_state=0),
    )
    expected = [
        -nn_error(PCA(2).fit(X[a]).transform(X[b]), y[b]).error[0]
        for a, b in cv.split(X)
    ]
    with config_context(enable_metadata_routing=routed):
        pipe = make_pipeline(PCA(2), scorer)
        assert cross_val_score(pipe, X, y, cv=3).mean() > -0.1
        search = GridSearchCV(pipe, {"pca__n_components": [1, 3]}).fit(X, y)
        assert search.best_params_ == {"pca__n_components": 3}
        for model in (PCA(2), pipe):
            assert_allclose(
                cross_val_score(model, X, y, cv=cv, scoring=scorer), expected
            )
        search = GridSearchCV(PCA(), {"n_components": [2]}, cv=cv, scoring=scorer)
        assert search.fit(X, y).best_score_ == pytest.approx(np.mean(expected))


def test_errors_and_the_named_column(rng):
    X, y = rng.normal(size=(20, 9)), rng.normal(size=20)
    for call, message in [
        (
            lambda: nn_error(X * (np.arange(20) != 3)[:, None], y, metric="cosine"),
            "Row 3 of X",
        ),
        (lambda: nn_error(X, y, groups=[0] * 20), "only 0 rows outside"),
        (lambda: nn_error(X, y, metric="taxicab"), "'metric' parameter"),
        (lambda: NNErrorScorer().fit(X, ["a"] * 20), "task='classification'"),
        (lambda: NNErrorScorer(21).fit(X, y).predict(X), "n_neighbors=21"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    frame = pytest.importorskip("pandas").DataFrame(X).add_prefix("c").assign(pa=99 * y)
    with pytest.warns(SkrepWarning, match="Column 'pa'"):
        scorer = NNErrorScorer().fit(frame, y)
    assert_allclose(scorer.distance_shares_, frame.var() / frame.var().sum())


def test_distances_count_a_column_that_was_constant():
    assert NNErrorScorer().fit([[0, 1], [9, 1]], [0, 1]).kneighbors([[3, 5]])[
        0
    ] == pytest.approx(5)


@pytest.mark.parametrize("k", [1, 4])
def test_near_copies_are_told_apart(rng, k):
    X = rng.normal(size=(2, 32))[np.arange(600) % 2] * (
        1 + 1e-9 * rng.normal(size=(600, 32))
    )
    rows = NNErrorScorer(k).fit(X[:300], np.zeros(300)).kneighbors(X[300:])[1]
    assert_array_equal(rows, cdist(X[300:], X[:300]).argsort(axis=1)[:, :k])


@pytest.mark.parametrize("decay", [0, 1.5])
@pytest.mark.parametrize("k", [1, 5])
@pytest.mark.parametrize("search", ["others", "other groups", "queries"])
@pytest.mark.filterwarnings("ignore:Column 0 holds")
def test_pruned_and_mirrored_searches_are_exact(rng, monkeypatch, decay, k, search):
    for module, name, value in [
        (_neighbors, "POINT_BLOCK", 128),
        (_tiles, "POINT_BLOCK", 256),
        (_tiles, "LONG_STRIP", 512 if search == "queries" else 2048),
        (_neighbors, "MIN_SPARING_WIDTH", 0),
        (_pruning, "COST_OF_A_PAIR", 10),
        (_pruning, "MIN_PAIRS_PER_SQUARED_WIDTH", 0),
    ]:
        monkeypatch.setattr(module, name, value)
    X, queries = 50 + rng.normal(size=(2, 1101, 48)) * np.arange(1, 49) ** -float(decay)
    X[900:] = X[rng.integers(99, size=201)]  # copies, in the same group or in another
    y, groups = rng.normal(size=1101), rng.integers(7, size=1101)
    distances = cdist(queries if search == "queries" else X, X)
    with patch.object(
        _tiles.SparingTiles,
        "strips",
        autospec=True,
        side_effect=_tiles.SparingTiles.strips,
    ) as spy:
        if search == "queries":
            found = NNErrorScorer(k).fit(X, y).kneighbors(queries)[0]
            assert_allclose(found, np.sort(distances, axis=1)[:, :k], rtol=1e-9)
        else:
            groups = groups if search == "other groups" else np.arange(1101)
            distances[groups[:, None] == groups] = np.inf
            last = np.sort(distances, axis=1)[:, k - 1 : k]
            closer, tied = distances < last, distances == last
            shares = closer + tied * ((k - closer.sum(1)) / tied.sum(1))[:, None]
            expected = (shares * np.abs(y[:, None] - y)).sum() / (k * 1101)
            assert nn_error(X, y, groups=groups, n_neighbors=k).error == pytest.approx(
                expected
            )
    if get_config()["device"] == "numpy":
        ways = [call.args[0] for call in spy.call_args_list]
        assert any(way.pruner for way in ways) == (decay > 0)
        assert any(way.table is not None for way in ways) == (search != "queries")


@pytest.mark.parametrize(
    "metric", ["jaccard", "manhattan", "hamming", lambda a, b: np.abs(a - b).max()]
)
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_other_metrics_share_ties_and_skip_the_own_group(rng, metric, form):
    X, y = rng.random((60, 6)) < 0.4, rng.normal(size=60)
    groups = np.arange(60) % 20
    distances = cdist(
        1.0 * X, 1.0 * X, "cityblock" if metric == "manhattan" else metric
    )
    distances[groups[:, None] == groups] = np.inf
    is_nearest = np.isclose(distances, distances.min(axis=1, keepdims=True))
    expected = (np.abs(y[:, None] - y) * is_nearest).sum(1) / is_nearest.sum(1)
    result = nn_error(form(X), y, groups=groups, metric=metric)
    assert result.error[0] == pytest.approx(expected.mean())


@pytest.mark.parametrize("standardize", [False, True])
def test_another_metric_finds_the_neighbours_of_scikit_learn(rng, standardize):
    X, y = rng.normal(size=(80, 3)) * [1, 5, 20] + 9, rng.normal(size=60)
    scorer = NNErrorScorer(3, metric="manhattan", standardize=standardize).fit(
        X[:60], y
    )
    Z = (X - X[:60].mean(0)) / X[:60].std(0) if standardize else X
    expected = NearestNeighbors(n_neighbors=3, p=1).fit(Z[:60]).kneighbors(Z[60:])
    assert_allclose(pickle.loads(pickle.dumps(scorer)).kneighbors(X[60:]), expected)


def test_metrics_that_do_not_suit_the_rows_are_refused():
    with pytest.raises(ValueError, match="only 0 and 1"):
        nn_error([[0, 2], [1, 1], [1, 0]], [0.5, 1, 2], metric="jaccard")
    with pytest.raises(ValueError, match="undefined"):
        nn_error([[0, 2], [1, 1], [1, 0]], [0.5, 1, 2], metric="correlation")


def test_several_layers_give_a_row_each(rng):
    layers = dict(zip("ab", rng.normal(size=(2, 50, 3)), strict=True))
    y = {"u": layers["a"][:, 0], "v": layers["b"][:, 0] > 0}
    result = nn_error(layers, y)
    assert_allclose(result.error, [nn_error(X, y).error for X in layers.values()])
    assert result.table["layer"].tolist() == ["a", "a", "b", "b"]
    assert result.table["target"].tolist() == ["u", "v", "u", "v"]
    assert "chance" in repr(result)
