"""A sparse matrix gives what its dense form gives, and is never made dense whole."""

import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.neighbors import NearestNeighbors

import skrep
from skrep._core._moments import moments_of
from skrep._core._sparse import SparseRows
from skrep._core._wide import Standardised

pytestmark = pytest.mark.filterwarnings("ignore::skrep.SkrepWarning")

SHAPES = {"tall": (200, 30), "wide": (80, 600)}


def make_layer(rng, shape):
    """Return thin columns, with a dead, a constant, a crowded and a shifted one."""
    X = rng.exponential(size=shape) * (rng.random(shape) < 0.04)
    X[:, 0] = 0
    X[:, 1] = 0.1
    X[:, 2] = rng.normal(size=len(X)) * (rng.random(len(X)) < 0.5)
    X[:, 3] = 1e6 + rng.normal(size=len(X))
    return X


@pytest.fixture(params=SHAPES)
def data(request, rng):
    X = make_layer(rng, SHAPES[request.param])
    y = X[:, 3] - 1e6 + X[:, 4:].sum(axis=1) / 2 + rng.normal(size=len(X)) / 3
    return X, y


@given(st.integers(0, 1000), st.booleans())
def test_moments_and_products_are_the_definitions(seed, is_weighted):
    rng = np.random.default_rng(seed)
    X = make_layer(rng, (40, 50))
    rows, others = np.arange(25), np.arange(25, 40)
    weights = rng.integers(3, size=40) + 0.0 if is_weighted else np.ones(40)
    layer = SparseRows.of(sparse.coo_array(X))
    found = moments_of([layer], [], rows, weights=weights, extremes=True)
    mean = np.average(X[rows], axis=0, weights=weights[rows])
    squares = weights[rows] @ np.square(X[rows] - mean)
    counted = X[rows][weights[rows] > 0]
    assert_allclose(found.means[0], mean)
    assert_allclose(found.squares[0], squares, atol=1e-20)
    assert found.squares[0][1] == 0
    assert_array_equal(found.extremes, [counted.min(axis=0), counted.max(axis=0)])

    scale = found.inverse_scale(0)
    Z = (X - found.means[0]) * scale
    train = Standardised(layer, rows, found.means[0], scale)
    held = train._replace(rows=others)
    assert_allclose(train.lower_gram(), np.tril(Z[rows] @ Z[rows].T), atol=1e-9)
    assert_allclose(held.products_with(train), Z[others] @ Z[rows].T, atol=1e-9)
    assert_allclose(held.squared_norms(), np.square(Z[others]).sum(axis=1))
    assert_allclose(train.mixed(Z[rows, 2:4]), Z[rows].T @ Z[rows, 2:4], atol=1e-9)


@pytest.mark.parametrize(
    "estimator",
    [
        skrep.RidgeProbe(),
        skrep.RidgeProbeCV(standardize="robust"),
        skrep.RidgeProbeCV(cv=3, standardize=False),
        skrep.RidgeProbeClassifierCV(class_weight="balanced"),
        skrep.RidgeProbeClassifierCV(readout="logistic"),
        skrep.LogisticProbe(),
        skrep.MassMeanProbe(),
        skrep.ControlTaskProbe(random_state=0),
    ],
    ids=repr,
)
def test_probes_give_the_dense_result(data, rng, estimator):
    X, y = data
    is_classifier = hasattr(estimator, "decision_function")
    y = y > np.median(y) if is_classifier else y
    weights = rng.integers(3, size=len(y))
    dense = clone(estimator).fit(X, y, sample_weight=weights)
    thin = clone(estimator).fit(sparse.csc_matrix(X), y, sample_weight=weights)
    method = "decision_function" if is_classifier else "predict"
    found = getattr(thin, method)(sparse.csr_array(X))
    assert_allclose(found, getattr(dense, method)(X), atol=1e-4)
    assert thin.score(sparse.csr_array(X), y) == pytest.approx(dense.score(X, y))


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("is_binary", [False, True])
def test_neighbours_are_the_dense_ones(data, metric, standardize, is_binary):
    X, y = data
    X = np.vstack([X, X[:9]]) - 1e6 * np.eye(X.shape[1])[3]
    X = X > 0 if is_binary else X  # with many ties
    y = np.append(y, y[:9] + 1)
    options = {"metric": metric, "standardize": standardize, "n_neighbors": 3}
    for groups in [None, np.arange(len(y)) // 4]:
        dense = skrep.nn_error(X, y, groups=groups, **options)
        thin = skrep.nn_error(sparse.csr_array(X), y, groups=groups, **options)
        assert_allclose(thin.error, dense.error)
    dense = skrep.NNErrorScorer(**options).fit(X[20:], y[20:])
    thin = clone(dense).fit(sparse.csr_array(X[20:]), y[20:])
    thin = pickle.loads(pickle.dumps(thin))
    assert_allclose(thin.distance_shares_, dense.distance_shares_, atol=1e-9)
    for fitted, queries in [(thin, X[:20]), (dense, sparse.csr_array(X[:20]))]:
        assert_allclose(fitted.predict(queries), dense.predict(X[:20]))
        distances = fitted.kneighbors(queries)[0]
        assert_allclose(distances, dense.kneighbors(X[:20])[0], atol=1e-7)


def test_neighbours_are_those_of_scikit_learn(rng):
    X = sparse.random_array((300, 2000), density=0.01, format="csr", rng=rng)
    expected = NearestNeighbors(n_neighbors=4).fit(X[50:]).kneighbors(X[:50])
    found = skrep.NNErrorScorer(4).fit(X[50:], rng.random(250)).kneighbors(X[:50])
    assert_allclose(found[0], expected[0])
    assert_array_equal(found[1], expected[1])


def table_of(report, *columns):
    return np.concatenate([report.table[column] for column in columns])


def sweep(X, y, **options):
    noise = np.random.default_rng(0).permutation(y)
    targets = {"y": y, "noise": noise > np.median(noise)}
    report = skrep.probe_layers(X, targets, random_state=0, **options)
    return table_of(report, "score", "pvalue")


CALLS = {
    "sweep": sweep,
    "sweep with groups": lambda X, y: sweep(X, y, groups=np.arange(len(y)) // 2),
    "sweep in order": lambda X, y: sweep(X, y, order=np.arange(len(y))),
    "sweep with given": lambda X, y: sweep(X, y, given=np.sin(np.arange(len(y)))),
    "sweep with baselines": lambda X, y: sweep(
        X, y, inputs=X, baselines={"same": X}, random_layers=[X], keep=True
    ),
    "outside probe": lambda X, y: table_of(
        skrep.probe_layers(X, y, probe=Ridge(tol=1e-12), random_state=0), "score"
    ),
    "transfer": lambda X, y: table_of(
        skrep.probe_transfer(X, y, np.arange(len(y)) % 2, random_state=0), "score"
    ),
    "curve": lambda X, y: table_of(
        skrep.probe_curve(X, y, sizes=[20], n_episodes=2, random_state=0), "score"
    ),
    "pca curve": lambda X, y: table_of(
        skrep.pca_probe_curve(X, y, n_components=4, random_state=0), "score"
    ),
    "audit": lambda X, y: np.append(
        (audit := skrep.audit({"a": X}, y, random_state=0)).probes.table["score"],
        audit.neighbors["error"],
    ),
    "cka": lambda X, y: [
        skrep.linear_cka(X, y, debiased=debiased, **options)
        for debiased in (False, True)
        for options in ({}, {"drop_top": 1}, {"groups": np.arange(len(y)) // 4})
    ],
    "cka matrix": lambda X, y: skrep.cka_matrix({"a": X, "b": y}).values,
    "cka estimator": lambda X, y: [
        [fitted.cka_, fitted.chance_, fitted.top_share_, fitted.score(X, X)]
        for fitted in [skrep.LinearCKA().fit(X, y), skrep.LinearCKA(True).fit(X, X)]
    ],
    "relu": lambda X, y: skrep.RandomReLUFeatures([8, 4], random_state=0).fit_transform(
        X
    ),
    "layers": lambda X, y: skrep.extract_layers(
        skrep.RandomReLUFeatures(4, random_state=0).fit(X), X
    )["hidden_1"],
    "converted": lambda X, y: skrep.rbf_cka(X, y),
}


@pytest.mark.parametrize("name", CALLS)
def test_functions_give_the_dense_result(data, name):
    X, y = data
    call = CALLS[name]
    assert_allclose(call(sparse.csr_array(X), y), call(X, y), rtol=1e-5, atol=1e-6)


def test_entries_that_repeat_are_added_and_the_input_is_left_alone():
    X = sparse.csr_array(([1, 2, 0, 5], [1, 1, 0, 0], [0, 3, 4]), shape=(2, 2))
    assert_array_equal(np.asarray(SparseRows.of(X)), [[0, 3], [5, 0]])
    assert X.nnz == 4


def test_a_missing_value_is_named(data):
    X, y = data
    X[17, 5] = np.nan
    with pytest.raises(ValueError, match="contains NaN, first in row 17"):
        skrep.probe_layers(sparse.csr_array(X), y)


def test_a_layer_is_never_dense_as_a_whole(rng):
    X = sparse.random_array((600, 50_000), density=0.001, format="csr", rng=rng)
    y = rng.normal(size=600)
    tracemalloc.start()
    skrep.probe_layers(X, y, n_controls=1, random_state=0)
    skrep.LogisticProbe().fit(X, y > 0).predict(X)
    skrep.nn_error(X, y)
    skrep.linear_cka(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 600 * 50_000 * 0.75
    with (
        skrep.config_context(memory_gib=0.1),
        pytest.raises(MemoryError, match="dense"),
    ):
        skrep.rbf_cka(X, y)
