"""Work that must be done once, counted and not timed, and limits that must hold."""

import tracemalloc
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Barrier
from unittest.mock import patch

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, sparse
from sklearn.metrics import get_scorer, make_scorer, mean_absolute_error

import skrep
from skrep._core import _moments, _progress
from skrep._core._quiet import quietly
from skrep._core.search._index import NeighborIndex
from skrep._study.inference import _products

pytestmark = pytest.mark.filterwarnings("ignore::skrep.SkrepWarning")

N_ROWS, WIDTH = 3000, 40


@contextmanager
def rows_in_gram_matrices():
    """Yield a count of the rows that enter a product XᵀX of the layer's width."""
    counts = Counter()
    multiply = _moments.lower_gram

    def counting(block, add_to=None):
        counts["rows"] += len(block) * (block.shape[1] >= WIDTH)
        return multiply(block, add_to)

    with patch.object(_moments, "lower_gram", counting):
        yield counts


def with_gaps(y):
    is_missing = np.random.default_rng(1).random((len(y), 3)) < 0.02
    return np.where(is_missing, np.nan, y[:, None])


ROWS = np.arange(N_ROWS)
# Each design, with the most rows that it may multiply, as a share of all.
DESIGNS = {
    "plain": (lambda X, y: skrep.probe_layers(X, y), 1),
    "classes": (lambda X, y: skrep.probe_layers(X, y > 0), 1),
    "40 groups": (lambda X, y: skrep.probe_layers(X, y, groups=ROWS % 40), 1),
    "given": (lambda X, y: skrep.probe_layers(X, y, given=np.cos(ROWS**2)), 1),
    "kept probes": (lambda X, y: skrep.probe_layers(X, y, keep=True), 1),
    "transfer": (lambda X, y: skrep.probe_transfer(X, y, ROWS % 4), 1),
    "PCA": (lambda X, y: skrep.pca_probe_curve(X, y, n_components=8), 1),
    # The rows that a target lacks are taken off again, in each of its folds.
    "missing": (lambda X, y: skrep.probe_layers(X, with_gaps(y), missing="drop"), 1.4),
}


@pytest.mark.parametrize("name", DESIGNS)
def test_each_row_enters_one_gram_matrix(rng, name):
    # The target is noise, so the test of `readable` runs too.
    X, y = rng.normal(size=(N_ROWS, WIDTH)), rng.normal(size=N_ROWS)
    study, most = DESIGNS[name]
    with rows_in_gram_matrices() as counts:
        study(X, y)
    assert N_ROWS <= counts["rows"] <= most * N_ROWS


def test_a_layer_that_nearly_fills_the_limit_is_multiplied_once(rng):
    X = rng.standard_normal((8000, 400), dtype=np.float32)
    # That is as tight as the default limit is for 9,000 columns.
    limit = skrep.config_context(memory_gib=8 * (400 / 9000) ** 2)
    with limit, rows_in_gram_matrices() as counts:
        skrep.probe_layers(X, rng.normal(size=len(X)))
    assert counts["rows"] == len(X)


def test_a_transfer_finds_each_domains_axes_once(rng):
    X, y = rng.normal(size=(600, 20)), rng.normal(size=600)
    with patch.object(_products, "eigh", wraps=_products.eigh) as factorise:
        skrep.probe_transfer(X, y, np.arange(600) % 6, random_state=0)
    assert factorise.call_count == 6


@pytest.mark.parametrize("has_copies", [False, True])
def test_the_axes_of_a_few_rows_give_the_metric_of_a_ridge(rng, has_copies):
    X = rng.normal(size=(200, 60)) * np.logspace(-3, 3, 60)
    X[1] = X[0] if has_copies else X[1]
    geometry = _products.RidgeGeometry(X, np.arange(12))
    assert geometry.is_thin
    Z = (X - X[:12].mean(axis=0)) / X[:12].std(axis=0)
    along = geometry.along_axes(Z)
    for alpha in _products.ALPHAS:
        expected = Z @ linalg.solve(Z[:12].T @ Z[:12] / 12 + alpha * np.eye(60), Z.T)
        found = along / (geometry.values + alpha) @ along.T
        assert_allclose(found, expected, atol=1e-9 * expected.max())


def test_an_audit_of_many_targets_searches_as_often_as_that_of_one(rng):
    X = rng.normal(size=(200, 12))
    Y = X[:, :6] + rng.normal(size=(200, 6))

    def audited(y):
        search = NeighborIndex.search
        with patch.object(
            NeighborIndex, "search", autospec=True, side_effect=search
        ) as spy:
            return skrep.audit(X, y, random_state=0), spy.call_count

    (many, n_of_many), (last, n_of_one) = audited(Y), audited(Y[:, -1])
    assert n_of_many == n_of_one
    assert len(many.pca) == 6
    for column, values in next(iter(last.pca.values())).table.items():
        if column != "target":
            found = list(many.pca.values())[-1].table[column]
            assert found == pytest.approx(values, nan_ok=True)


def test_clear_references_need_no_permutations_for_the_same_pvalues(rng):
    shared = rng.normal(size=(300, 5))
    layer, *subjects = (shared + rng.normal(size=shared.shape) for _ in range(5))
    options = {"n_permutations": 99, "random_state": 0}
    module = "skrep.similarity._reference"
    with patch(f"{module}.draw_null", side_effect=AssertionError):
        found = skrep.compare_to_reference(layer, subjects, **options).table
    with patch(f"{module}.is_clear_by_chebyshev", return_value=False):
        expected = skrep.compare_to_reference(layer, subjects, **options).table
    for column in ("chance", "pvalue"):
        assert_allclose(found[column], expected[column])


@pytest.mark.parametrize("n_classes", [2, 4])
def test_matthews_is_scikit_learns_scorer(rng, n_classes):
    X = rng.normal(size=(200, 5))
    y = (X[:, :n_classes] + rng.normal(size=(200, n_classes))).argmax(axis=1)
    found, expected = (
        skrep.probe_layers(X, y, scoring=scoring, random_state=0).table
        for scoring in ("matthews_corrcoef", get_scorer("matthews_corrcoef"))
    )
    for column in ("score", "score_low", "score_high", "chance", "control_score"):
        assert_allclose(found[column], expected[column], atol=1e-12)


def test_studies_in_threads_leave_the_warning_filters(rng):
    X, y = rng.normal(size=(60, 3)), rng.normal(size=60)
    scorer = make_scorer(mean_absolute_error, greater_is_better=False)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: skrep.probe_layers(X, y, scoring=scorer), range(4)))
    with pytest.raises(RuntimeWarning):  # as the filters of these tests say
        warnings.warn("It is still heard.", RuntimeWarning, stacklevel=1)


def test_one_thread_is_quiet_while_another_is_heard():
    before = list(warnings.filters)
    step = Barrier(2, timeout=30)

    def quiet():
        with quietly():
            warnings.warn("It is ignored.", RuntimeWarning, stacklevel=1)
            step.wait()
            step.wait()

    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(quiet)
        step.wait()
        with pytest.raises(RuntimeWarning):
            warnings.warn("It is heard.", RuntimeWarning, stacklevel=1)
        step.wait()
        done.result()
    assert warnings.filters == before


@pytest.mark.parametrize(
    ("study", "labels"),
    [
        (skrep.probe_layers, ["Folds"]),
        (skrep.audit, ["Folds", "Neighbours", "PCA"]),
        (
            lambda X, y, **options: skrep.probe_transfer(
                X, y, ROWS[:90] % 3, **options
            ),
            ["Folds", "Scores", "Tests"],
        ),
    ],
)
def test_slow_steps_have_bars_of_their_own(rng, capsys, monkeypatch, study, labels):
    pytest.importorskip("tqdm")
    monkeypatch.setattr(_progress, "INNER_DELAY", 0)
    X, y = rng.normal(size=(90, 3)), rng.normal(size=90)
    study(X, y, verbose=True)
    shown = capsys.readouterr().err
    assert all(label in shown for label in labels)
    study(X, y)
    assert not capsys.readouterr().err


@contextmanager
def within(gib):
    """Run a block under a memory limit, and check that it keeps to it."""
    tracemalloc.start()
    try:
        with skrep.config_context(memory_gib=gib):
            yield
        assert tracemalloc.get_traced_memory()[1] < gib * 2**30
    finally:
        tracemalloc.stop()


def sparse_layer(rng, n_rows, width):
    places = np.arange(n_rows).repeat(20), rng.integers(width, size=20 * n_rows)
    return sparse.csr_array((rng.random(20 * n_rows), places), (n_rows, width))


def test_a_wide_sparse_layer_is_probed_or_refused_within_the_limit(rng):
    small, large = sparse_layer(rng, 300, 2**18), sparse_layer(rng, 20_000, 10**6)
    with within(0.25):
        skrep.probe_layers(small, rng.normal(size=300))
        with pytest.raises(MemoryError):
            skrep.probe_layers(large, rng.normal(size=20_000))


def test_given_columns_keep_to_the_limit(rng):
    X = rng.standard_normal((40_000, 400), dtype=np.float32)
    with within(0.1):
        skrep.probe_layers(X, rng.normal(size=len(X)), given=X[:, :3] ** 2)


def test_large_outputs_are_refused(rng):
    X, y = rng.normal(size=(10_000, 4)), rng.integers(20, size=10_000)
    with within(0.02):
        with pytest.raises(MemoryError, match="pairs of domains"):
            skrep.probe_transfer(X, y, np.arange(len(y)) % 8, scoring="roc_auc")
        with pytest.raises(MemoryError, match="max_samples"):
            skrep.plot_cosines(X, y, max_samples=2000)
        with pytest.raises(MemoryError, match="fewer rows"):
            skrep.RandomReLUFeatures(1000).fit_transform(X)
