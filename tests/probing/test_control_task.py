import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.base import is_classifier
from sklearn.dummy import DummyRegressor
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skrep import (
    ControlTaskProbe,
    RandomReLUFeatures,
    RidgeProbe,
    RidgeProbeClassifier,
    RidgeProbeClassifierCV,
    RidgeProbeCV,
    SkrepWarning,
    selectivity_scorer,
)


@pytest.fixture
def words(rng):
    """200 repeated types, each with a class; features for the class and the type."""
    types = rng.integers(200, size=3000)
    y = rng.integers(4, size=200)[types]
    of_class = np.eye(4)[y] + 0.1 * rng.normal(size=(3000, 4))
    return np.char.add("w", types.astype(str)), y, of_class, np.eye(200)[types]


def evaluate(probe, X, y, **metadata):
    cut = 2 * len(y) // 3
    probe.fit(X[:cut], y[:cut], **{k: v[:cut] for k, v in metadata.items()})
    return probe.evaluate(X[cut:], y[cut:], **{k: v[cut:] for k, v in metadata.items()})


def test_type_control_tells_structure_from_memory(words):
    types, y, of_class, of_type = words
    probe = ControlTaskProbe(RidgeProbeClassifier(), control="type", random_state=0)
    result = evaluate(probe, of_class, y, types=types)
    assert result.selectivity > 0.6
    assert result.chance == pytest.approx(0.28, abs=0.05)
    result = evaluate(probe, of_type, y, types=types)
    assert abs(result.selectivity) < 0.01
    assert result.control_score == pytest.approx(result.ceiling, abs=0.01)
    assert result.control_train_score == 1
    for control in probe.controls_:
        assert np.mean(control.predict(of_type) == y) < 0.4
    assert evaluate(probe.set_params(control="shuffle"), of_type, y).selectivity > 0.6


@pytest.mark.slow
def test_type_targets_follow_the_row_distribution_and_survive_a_new_process():
    code = (
        "import numpy as np, skrep;"
        "p = skrep.ControlTaskProbe(control='type', n_controls=1, random_state=0);"
        "y = (np.arange(4000) % 10 == 0) * 1.0;"
        "p.fit(np.ones((4000, 1)), y, types=[f'w{i}' for i in range(4000)]);"
        "print(p.controls_[0].intercept_)"
    )
    shares = {
        subprocess.check_output(
            [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    }
    assert len(shares) == 1
    assert float(shares.pop()) == pytest.approx(0.1, abs=0.015)


def test_types_are_the_same_as_integers_or_floats(rng):
    types = rng.integers(20, size=300)
    X, y = np.eye(20)[types], rng.normal(size=(300, 2))
    probe = ControlTaskProbe(control="type", random_state=0).fit(X, y, types=types)
    assert probe.evaluate(X, y, types=types * 1.0).control_score > 0.99


@pytest.mark.parametrize(
    "ridge", [RidgeProbe(), RidgeProbeCV(), RidgeProbeClassifierCV()], ids=repr
)
def test_shared_factorisation_equals_separate_fits(words, ridge):
    types, y, of_class, of_type = words
    X, groups = np.hstack([of_class, of_type[:, :30]]), np.arange(len(y)) // 10
    probes = [ridge, make_pipeline(ridge)]
    together, apart = (
        vars(
            evaluate(
                ControlTaskProbe(p, control="type", random_state=0),
                X,
                y,
                types=types,
                groups=groups,
            )
        )
        for p in probes
    )
    assert together == pytest.approx(apart)


def test_shuffle_moves_whole_groups(rng):
    groups = np.repeat(np.arange(20), 10)
    X, y = np.eye(20)[groups], groups % 2
    probe = ControlTaskProbe(KNeighborsClassifier(), random_state=0)
    assert probe.fit(X, y, groups=groups).control_train_score_ == 1
    assert probe.fit(X, y).control_train_score_ < 0.8


def test_search_over_alpha_does_not_pick_the_most_overfit(oscillations):
    _, y, H1, _ = oscillations
    grid = {"probe__alpha": [1e-6, 1e-4, 1e-2, 1, 100]}
    search = GridSearchCV(
        ControlTaskProbe(random_state=0),
        grid,
        scoring=selectivity_scorer,
        refit="selectivity",
    ).fit(H1[:300], y[:300, 0])
    results = search.cv_results_
    assert (results["mean_test_task"] - results["mean_test_control"]).argmax() == 0
    assert search.best_params_ == {"probe__alpha": 1e-2}
    assert_allclose(results["mean_test_selectivity"], results["mean_test_task"])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_search_over_width_picks_a_probe_that_generalises(rng):
    types = rng.integers(60, size=600)
    embedding = rng.normal(size=(60, 6))
    X, y = embedding[types], embedding[types, 0]
    mlp = MLPRegressor(solver="lbfgs", max_iter=100)
    probe = ControlTaskProbe(mlp, control="type", n_controls=2, random_state=0)
    with config_context(enable_metadata_routing=True):
        search = GridSearchCV(probe, {"probe__hidden_layer_sizes": [(2,), (64,)]}, cv=2)
        search.fit(X, y, types=types)
    assert search.best_params_ == {"probe__hidden_layer_sizes": (2,)}
    assert search.cv_results_["mean_test_score"][1] < 0.1 < 0.5 < search.best_score_


@pytest.mark.parametrize("n_jobs", [None, 2])
def test_type_control_through_a_pipeline_in_a_search(words, routing, n_jobs):
    types, y, of_class, of_type = words
    probe = ControlTaskProbe(RidgeProbeClassifier(), control="type", random_state=0)
    pipeline, groups = make_pipeline(StandardScaler(), probe), np.arange(len(y)) // 10
    assert is_classifier(pipeline)
    X, grid = (
        np.hstack([of_class, of_type]),
        {"controltaskprobe__probe__alpha": [0.01, 9]},
    )
    common = {"cv": GroupKFold(3), "n_jobs": n_jobs, "error_score": "raise"}
    plain = GridSearchCV(pipeline, grid, **common)
    three = GridSearchCV(
        pipeline, grid, scoring=selectivity_scorer, refit=False, **common
    )
    plain.fit(X, y, types=types, groups=groups)
    three.fit(X, y, types=types, groups=groups)
    scores = plain.cv_results_["mean_test_score"]
    assert_allclose(scores, three.cv_results_["mean_test_selectivity"])
    assert scores[0] < 0.02 < scores[1]


def test_cross_val_score_with_input_and_random_net_baselines(oscillations):
    X, y, *_ = oscillations
    untrained = make_pipeline(RandomReLUFeatures(random_state=1), RidgeProbeCV())
    assert abs(cross_val_score(RidgeProbeCV(), X, y[:, 0]).mean()) < 0.02
    assert cross_val_score(untrained, X, y[:, 0]).mean() > 0.95


def test_seeds_its_clones_but_keeps_a_seed_that_was_set(rng):
    X, y = rng.normal(size=(30, 2)), rng.normal(size=30)

    def fitted(own_seed, seed):
        mlp = MLPRegressor(hidden_layer_sizes=(2,), tol=1, random_state=own_seed)
        return ControlTaskProbe(make_pipeline(mlp), random_state=seed).fit(X, y)

    assert_array_equal(fitted(None, 0).predict(X), fitted(None, 0).predict(X))
    assert_array_equal(fitted(7, 0).predict(X), fitted(7, 1).predict(X))


def test_form_of_the_data_does_not_matter(rng, disguise):
    X = rng.integers(9, size=(100, 4)).astype(float)
    y, probe = X[:, 0] + rng.normal(size=100), ControlTaskProbe(random_state=0)
    expected = vars(probe.fit(X, y).evaluate(X, y))
    found = vars(probe.fit(disguise(X), y).evaluate(disguise(X), y))
    assert found == pytest.approx(expected, abs=1e-5)


def test_errors_and_warnings(rng):
    X, y = rng.normal(size=(30, 2)), rng.normal(size=30)
    with pytest.raises(ValueError, match="enable_metadata_routing"):
        ControlTaskProbe(control="type").fit(X, y)
    with pytest.raises(ValueError, match="control must be one of"):
        ControlTaskProbe(control="types").fit(X, y)
    with pytest.raises(ValueError, match="RidgeProbeClassifier"):
        ControlTaskProbe().fit(X, ["a", "b"] * 15)
    with pytest.raises(TypeError, match="regressor or classifier"):
        ControlTaskProbe(StandardScaler()).fit(X, y)
    with pytest.raises(TypeError, match="needs a ControlTaskProbe"):
        selectivity_scorer(DummyRegressor().fit(X, y), X, y)
    with pytest.warns(SkrepWarning, match="Only 0% of held-out rows"):
        evaluate(ControlTaskProbe(control="type"), X, y, types=np.arange(30))


def test_one_constant_column_among_several_scores_zero(rng):
    X = rng.normal(size=(400, 3))
    Y = np.column_stack([X[:, 0], np.arange(400) < 3])
    assert evaluate(ControlTaskProbe(), X, Y).task_score == pytest.approx(0.5, abs=0.01)
    with pytest.warns(SkrepWarning, match="R² is undefined"):
        assert np.isnan(evaluate(ControlTaskProbe(), X, Y[:, 1]).task_score)
