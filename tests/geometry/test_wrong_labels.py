import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import load_digits, make_classification
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

from skrep import MCR2Embedding
from skrep.geometry import _disputes
from skrep.probing.ridge._left_out import leave_each_row_out

pytestmark = pytest.mark.filterwarnings("ignore:Training reached:skrep.SkrepWarning")


def trusted(X, y, **options):
    return MCR2Embedding(max_iter=1, random_state=0, **options).fit(X, y).trusted_


def redrawn(rng, y, share):
    return np.where(
        rng.random(len(y)) < share, rng.integers(y.max() + 1, size=len(y)), y
    )


@settings(max_examples=8)
@given(st.integers(0, 999), st.sampled_from([2, 3]), st.sampled_from([3, 40]))
def test_the_judges_outputs_are_those_of_refits(seed, n_classes, width):
    X, codes = (
        np.random.default_rng(seed).normal(size=(24, width)),
        np.arange(24) % n_classes,
    )
    found = leave_each_row_out(X, codes, np.array([0.5]))
    Y = 2 * np.eye(n_classes)[codes] - 1
    ridge = Ridge(0.5 * 24)
    means_of_others = (Y.sum(axis=0) - Y) / 23
    left_out = cross_val_predict(ridge, X, Y, cv=LeaveOneOut())
    assert_allclose(found.outputs, left_out - means_of_others, atol=1e-5)
    whole = ridge.fit(X, Y).predict(X) - Y.mean(axis=0)
    assert_allclose(X @ found.coef + found.intercept, whole, atol=1e-5)


def test_digits_with_half_of_their_labels_redrawn(rng):
    X, y = load_digits(return_X_y=True)
    train, test = np.split(rng.permutation(len(y)), [1250])
    given = redrawn(rng, y[train], 0.5)
    scores = []
    for options in ({"label_noise": False, "noise": 0.3}, {}):
        embedding = MCR2Embedding(random_state=0, **options)
        model = make_pipeline(embedding, KNeighborsClassifier(15))
        scores.append(model.fit(X[train], given).score(X[test], y[test]))
    assert scores[0] < 0.85
    assert scores[1] > 0.94
    is_right = given == y[train]
    assert is_right[embedding.trusted_].mean() > 0.95
    assert embedding.trusted_[is_right].mean() > 0.95
    assert embedding.n_iter_ == np.ceil(600 * embedding.trusted_.mean())


def test_rows_beyond_the_judges_sample_are_judged_too(rng, monkeypatch):
    monkeypatch.setattr(_disputes, "MAX_JUDGE_ROWS", 400)
    y = np.arange(3000) % 4
    X = rng.normal(size=(3000, 6)) + 5 * np.eye(6)[y]
    given = redrawn(rng, y, 0.4)
    assert (trusted(X, given) == (given == y)).mean() > 0.98


@pytest.mark.parametrize("gap", [1, 5])
@pytest.mark.parametrize("n_rare", [4, 15])
def test_a_rare_class_is_kept(rng, n_rare, gap):
    y = np.r_[np.arange(900) % 3, [3] * n_rare]
    X = rng.normal(size=(len(y), 8)) + np.where(y == 3, gap, 4)[:, None] * np.eye(8)[y]
    assert trusted(X, y)[y == 3].all()
    given = np.r_[redrawn(rng, y[:900], 0.3), y[900:]]
    assert trusted(X, given)[y == 3].mean() > 0.7


def test_nothing_is_disputed_where_the_rows_tell_nothing(rng):
    assert trusted(rng.normal(size=(400, 10)), rng.integers(3, size=400)).all()


def test_classes_of_several_clusters_are_kept():
    X, y = make_classification(
        1500,
        20,
        n_informative=8,
        n_classes=4,
        n_clusters_per_class=4,
        flip_y=0,
        random_state=0,
    )
    assert trusted(X, y).mean() > 0.99


@pytest.mark.parametrize("n_copies", [3, 12])
def test_augmented_copies_are_kept(rng, n_copies):
    y = np.arange(60).repeat(n_copies)
    X = rng.normal(size=(60, 10))[y] + 0.7 * rng.normal(size=(len(y), 10))
    assert trusted(X, y).mean() > 0.99


def test_disputed_rows_have_no_say_and_others_train_as_before(rng):
    y = np.arange(300) % 3
    X = rng.normal(size=(300, 4)) + 8 * np.eye(4)[y]
    options = {"noise": 0.3, "max_iter": 20, "random_state": 0}
    clean, on_all = (
        MCR2Embedding(label_noise=flag, **options) for flag in (True, False)
    )
    assert_array_equal(clean.fit_transform(X, y), on_all.fit_transform(X, y))
    first, second = (
        np.r_[(y[:30] + steps) % 3, y[30:]] for steps in ([1, 2] * 15, [2, 1] * 15)
    )
    assert_array_equal(clean.fit_transform(X, first), clean.fit_transform(X, second))
    assert_array_equal(clean.trusted_, np.arange(300) >= 30)
    assert on_all.fit(X, first).trusted_.all()


def test_rows_without_a_label_are_not_trusted(rng):
    y = np.arange(300) % 3
    X = rng.normal(size=(300, 4)) + 8 * np.eye(4)[y]
    given = np.r_[(y[:18] + [1, 2] * 9) % 3, y[18:200], [-1] * 100]
    assert_array_equal(trusted(X, given, unlabeled=-1), given == y)


def test_sparse_rows_give_what_dense_ones_do(rng):
    X, y = (part[:400] for part in load_digits(return_X_y=True))
    given = redrawn(rng, y, 0.3)
    dense, of_sparse = (
        MCR2Embedding(max_iter=10, random_state=0).fit(rows, given)
        for rows in (X, sparse.csr_matrix(X))
    )
    assert not dense.trusted_.all()
    assert_array_equal(of_sparse.trusted_, dense.trusted_)
    assert_allclose(
        of_sparse.transform(sparse.csr_array(X)), dense.transform(X), atol=1e-4
    )
