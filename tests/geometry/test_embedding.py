import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import approx_fprime
from sklearn.datasets import load_digits, load_wine
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

from skrep import (
    MCR2Embedding,
    NearestSubspaceClassifier,
    SkrepWarning,
    coding_rate,
    rate_reduction,
    rate_reduction_scorer,
)
from skrep.geometry import _mcr2

WINE = load_wine(return_X_y=True)


def one_nn(embedding, X_train, X_test, y_train, y_test):
    search = KNeighborsClassifier(1).fit(embedding.transform(X_train), y_train)
    return search.score(embedding.transform(X_test), y_test)


@pytest.mark.parametrize("widths", [[3, 4], [3, 5, 6, 4]])
def test_gradient_equals_finite_differences(rng, widths):
    codes = rng.permutation(np.repeat([0, 2, 3, 4, 7], [1, 3, 4, 5, 7]))
    X, flat = rng.normal(size=(20, 3)), _mcr2.initial_weights(widths, rng).astype(float)

    def objective(flat):
        Z = _mcr2.forward(X, _mcr2.split_layers(flat, widths))[-1]
        Z /= np.linalg.norm(Z, axis=1, keepdims=True)
        within = coding_rate(Z, eps=0.4) - rate_reduction(Z, codes, eps=0.4)
        return 2 * coding_rate(Z * 3**0.5, eps=0.4) - within

    gradient = _mcr2.network_gradient(
        X, codes, flat, widths, _mcr2.Objective(0.4, 2, 3)
    )[1]
    assert_allclose(gradient, approx_fprime(flat, objective, 1e-7), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_digits_and_raw_wine(seed):
    X, y = load_digits(return_X_y=True)
    split = train_test_split(X * 1e-4, y, test_size=0.3, random_state=seed, stratify=y)
    X_train, X_test, y_train, y_test = split
    embedding = MCR2Embedding(30, random_state=seed).fit(X_train, y_train)
    Z = embedding.transform(X_train)
    kept = embedding.trusted_
    assert kept.mean() > 0.995
    expected = rate_reduction(Z[kept], y_train[kept])
    assert embedding.rate_reduction_ == pytest.approx(expected)
    assert embedding.rate_reduction_ >= 0.98 * 26.79
    assert embedding.score(X_test, y_test) >= 0.92 * 26.79
    assert one_nn(embedding, *split) >= 0.97
    subspaces = NearestSubspaceClassifier().fit(Z, y_train)
    assert subspaces.score(embedding.transform(X_test), y_test) >= 0.97
    split = train_test_split(*WINE, test_size=0.3, random_state=seed, stratify=WINE[1])
    assert one_nn(MCR2Embedding(random_state=seed).fit(*split[::2]), *split) >= 0.94


@pytest.mark.slow
def test_a_thousand_instances_of_four_copies(rng):
    signal, y = rng.normal(size=(1000, 16)), np.arange(4000) % 1000
    X_train, X_test = (
        np.hstack(
            [signal[y] + 0.2 * rng.normal(size=(4000, 16)), rng.normal(size=(4000, 48))]
        )
        for _ in range(2)
    )
    with pytest.warns(SkrepWarning, match="cannot be orthogonal"):
        embedding = MCR2Embedding(16, random_state=0).fit(X_train, y)
    assert one_nn(embedding, X_train, X_test, y, y) >= 0.95
    assert KNeighborsClassifier(1).fit(X_train, y).score(X_test, y) < 0.5


def test_form_of_the_data_does_not_matter(rng, disguise):
    y = np.arange(40) % 2
    X = rng.integers(4, size=(40, 3)) + 5.0 * y[:, None]
    embedding = MCR2Embedding(2, hidden_layer_sizes=(), max_iter=100, random_state=0)
    assert_allclose(
        embedding.fit_transform(disguise(X), y),
        embedding.fit_transform(X, y),
        atol=1e-4,
    )


def test_lone_classes_zero_rows_strings_and_names(capsys):
    pytest.importorskip("pandas")
    pytest.importorskip("tqdm")
    X, y = np.vstack([np.eye(3), -np.eye(3), np.zeros(3)]), list("aabbcde")
    embedding = MCR2Embedding(5, verbose=True, random_state=0).set_output(
        transform="pandas"
    )
    Z = embedding.fit_transform(X, y)
    assert "600/600" in capsys.readouterr().err
    assert_allclose(np.linalg.norm(Z, axis=1), 1)
    assert Z.columns[0] == "mcr2embedding0"
    w = np.arange(7) % 3
    assert embedding.score(X, y, w) == pytest.approx(
        embedding.score(X.repeat(w, 0), np.repeat(y, w))
    )
    with pytest.raises(ValueError, match="one class"):
        embedding.fit(X, ["a"] * 7)


def test_warns_when_training_goes_badly(rng):
    with pytest.warns(SkrepWarning, match="reached only"):
        MCR2Embedding(max_iter=50).fit(rng.normal(size=(900, 2)), np.arange(900) % 3)


def test_in_a_search():
    embedding = MCR2Embedding(max_iter=100, random_state=0)
    pipe = make_pipeline(embedding, NearestSubspaceClassifier())
    grid = {"mcr2embedding__eps": [0.3, 0.7], "mcr2embedding__n_components": [3, 6]}
    scoring = {"accuracy": "accuracy", "rate": rate_reduction_scorer}
    search = GridSearchCV(pipe, grid, scoring=scoring, refit="rate", cv=2).fit(*WINE)
    assert search.best_params_["mcr2embedding__n_components"] == 6
    assert 1.633 < search.best_score_ < 3.266
    assert search.cv_results_["mean_test_accuracy"].min() > 0.9


@pytest.mark.slow
def test_early_stopping_keeps_the_best_weights_and_fits_fewer_wrong_labels(rng):
    X, y = load_digits(return_X_y=True)
    X, y = X[:600], y[:600]
    is_wrong = rng.random(600) < 0.4
    given = np.where(is_wrong, (y + rng.integers(1, 10, 600)) % 10, y)
    fitted = []
    for early_stopping in (False, True):
        embedding = MCR2Embedding(
            early_stopping=early_stopping, label_noise=False, noise=0.3, random_state=0
        )
        Z = embedding.fit_transform(X, given)
        guesses = NearestSubspaceClassifier(3).fit(Z, given).predict(Z)
        fitted.append((guesses == given)[is_wrong].mean())
    assert fitted[1] < fitted[0] / 2
    scores = embedding.validation_scores_
    assert embedding.n_iter_ == 10 * len(scores) < 600
    assert scores[-11] == scores.max() > scores[-10:].max()
    embedding.set_params(n_iter_no_change=9).fit(X, given)
    assert_allclose(embedding.transform(X), Z)
