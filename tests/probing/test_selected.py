import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import (
    KFold,
    RepeatedKFold,
    TimeSeriesSplit,
    cross_val_predict,
    cross_val_score,
)
from sklearn.pipeline import make_pipeline

import skrep
from skrep import probe_layers
from skrep._study.inference._choice import choose
from skrep._study.inference._evidence import ratio_evidence

OPTIONS = {"n_controls": 0, "random_state": 0}


def network(rng, y, strengths, width=4):
    return {
        f"h.{i}": rng.normal(size=(len(y), width)) + strength * y[:, None]
        for i, strength in enumerate(strengths)
    }


def means_of(values):
    return [ratio_evidence(row, np.ones(len(row)), None) for row in values]


def test_it_is_the_score_of_choosing_on_one_half_and_scoring_on_the_other(rng):
    hits = rng.random((12, 400)) < np.linspace(0.55, 0.7, 12)[:, None]
    by_hand = []
    for _ in range(4000):
        first, second = np.split(rng.permutation(400), 2)
        by_hand.append(hits[hits[:, first].mean(1).argmax(), second].mean())
    place, evidence = choose(means_of(1.0 * hits))
    assert place == hits.mean(1).argmax()
    assert evidence.score == pytest.approx(np.mean(by_hand), abs=0.003)
    assert evidence.score < hits.mean(1).max() - 0.01


@given(st.integers(0, 1000), st.integers(1, 8), st.floats(1e-3, 1e3))
def test_it_lies_between_the_mean_and_the_highest_in_any_order_and_unit(seed, n, unit):
    values = np.random.default_rng(seed).normal(size=(n, 30))
    score = choose(means_of(values)).evidence.score
    assert values.mean() - 1e-9 <= score <= values.mean(1).max() + 1e-9
    assert choose(means_of(unit * values[::-1])).evidence.score == pytest.approx(
        unit * score
    )


def test_a_clear_winner_keeps_its_score_beside_a_wild_layer(rng):
    y = rng.normal(size=300)
    layers = network(rng, y, [0, 1, 1.1, 0.2])
    layers["h.2"][7] *= 300
    report = probe_layers(layers, y, probe=Ridge(), **OPTIONS)
    assert report.table["score"][2] < -10
    selected = report.selected.table
    assert selected["layer"].tolist() == ["h.1"]
    for name in ("score", "score_low", "score_high", "chance", "readable"):
        assert selected[name][0] == report.table[name][1]


def test_the_best_of_noise_is_at_chance(rng):
    highest, selected = [], []
    for _ in range(4):
        y = rng.permutation(200) % 2
        noise = list(rng.normal(size=(40, 200, 8)))
        report = probe_layers(noise, y, scoring="roc_auc", **OPTIONS)
        highest.append(report.table["score"].max())
        selected.append(report.selected.table["score"][0])
    assert np.mean(highest) > 0.58
    assert np.mean(selected) == pytest.approx(0.5, abs=0.01)


def test_each_twin_chooses_for_itself(rng):
    y = rng.normal(size=300)
    twins = [network(rng, y, np.roll([1, 0, 0], 1 + i % 2)) for i in range(5)]
    layers = network(rng, y, [1, 0, 0])
    report = probe_layers(layers, y, random_layers=twins, **OPTIONS)
    selected = report.selected.table
    assert report.table["learned"][0]
    assert not selected["learned"][0]
    of_twins = [probe_layers(t, y, **OPTIONS).table["score"].max() for t in twins]
    assert selected["untrained"][0] == pytest.approx(np.mean(of_twins))
    assert selected["gain"][0] == pytest.approx(
        selected["score"][0] - np.mean(of_twins)
    )


@pytest.fixture
def models(rng):
    y = rng.normal(size=300)
    layers = {"good": network(rng, y, [0, 1, 0.3]), "poor": network(rng, y, [0.3, 0])}
    twins = {
        model: [network(rng, y, [0.1] * len(of_model)) for _ in range(4)]
        for model, of_model in layers.items()
    }
    return layers, y, twins


def test_several_models_score_as_each_does_alone(models):
    layers, y, twins = models
    report = probe_layers(layers, y, random_layers=twins, keep=True, **OPTIONS)
    selected = report.selected.table
    assert selected["model"].tolist() == ["good", "poor"]
    assert selected["layer"].tolist() == ["h.1", "h.0"]
    assert selected["best"].tolist() == [True, False]
    assert selected["learned"][0]
    for row, model in enumerate(layers):
        alone = probe_layers(layers[model], y, random_layers=twins[model], **OPTIONS)
        for name in ("layer", "score", "random_score", "gain_low"):
            found = report.table[name][report.table["model"] == model]
            assert_array_equal(found, alone.table[name])
        for name in ("score", "untrained", "gain_low"):
            assert selected[name][row] == alone.selected.table[name][0]
    assert report.compare(("good", "h.0"), ("poor", "h.0")).table["high"] < 0
    assert report.get_probe(("good", "h.1")).score(layers["good"]["h.1"], y) > 0.7
    assert not skrep.compare_reports(report, report).table["difference"].any()
    assert "Selected" in repr(report)
    assert repr(pickle.loads(pickle.dumps(report))) == repr(report)


def test_twins_may_be_nested_either_way_round(models):
    layers, y, twins = models
    by_twin = ({model: twins[model][i] for model in twins} for i in range(4))
    lazy = {model: iter(of_model) for model, of_model in twins.items()}
    first, second = (
        probe_layers(layers, y, random_layers=nested, **OPTIONS)
        for nested in (by_twin, lazy)
    )
    assert first.n_twins == 4
    assert repr(first) == repr(second)


def test_wrongly_nested_twins_are_refused(models):
    layers, y, twins = models
    with pytest.raises(ValueError, match=r"lacks twins of the models \['poor'\]"):
        probe_layers(layers, y, random_layers={"good": twins["good"]})
    with pytest.raises(ValueError, match="lacks twins"):
        probe_layers(layers, y, random_layers=twins["good"])
    with pytest.raises(ValueError, match="as many twins"):
        probe_layers(layers, y, random_layers=twins | {"poor": twins["poor"][:2]})
    with pytest.raises(TypeError, match="Only probe_layers takes several models"):
        skrep.describe_layers(layers)


def test_an_array_is_a_model_and_stand_ins_start_anew_in_each(models, rng):
    layers, y, _ = models
    inputs = y[:, None] + rng.normal(size=(300, 3))
    nested = {"good": layers["good"], "table": layers["good"]["h.0"]}
    table = probe_layers(nested, y, inputs=inputs, **OPTIONS).table
    assert table["layer"].tolist() == ["h.0", "h.1", "h.2", "table"]
    assert table["random_score"][3] == table["random_score"][0]


def test_models_are_drawn_by_relative_depth(models, pyplot):
    layers, y, twins = models
    baselines = {"$own$": layers["poor"]["h.0"]}
    report = probe_layers(
        layers, y, random_layers=twins, baselines=baselines, **OPTIONS
    )
    lines = {line.get_label(): line for line in report.plot().lines}
    assert_allclose(lines["good"].get_xdata(), [0, 0.5, 1])
    assert_allclose(lines["poor"].get_xdata(), [0, 1])
    assert_allclose(lines["poor"].get_ydata(), report.table["score"][3:])
    assert lines[r"“\$own\$”"].get_ydata()[0] == report.baselines["$own$"]["y"]
    ticks = report.selected.plot().get_xticklabels()
    assert [tick.get_text() for tick in ticks] == ["good: h.1", "poor: h.0"]


@pytest.mark.filterwarnings("ignore::skrep.SkrepWarning")
def test_two_readings_and_unscored_targets(rng):
    subject = np.repeat(np.arange(10), 30)
    y = {"class": subject % 2, "constant": np.ones(300)}
    layers = list(
        rng.normal(size=(3, 300, 8)) + 2 * rng.normal(size=(3, 10, 8))[:, subject]
    )
    report = probe_layers(layers, y, **OPTIONS)
    table = report.selected.table
    assert table["score"][0] > 0.8 > table["cautious_score"][0]
    assert table["undecided"][0]
    assert not table["readable"].any()
    assert np.isnan(table["score"][1])
    assert "Selected" in repr(report)


def test_summaries_and_findings_give_the_selected_score(rng):
    y = rng.normal(size=200)
    report = probe_layers(network(rng, y, [0.4] * 130), y, **OPTIONS)
    assert f"{report.selected.table['score'][0]:.3f} [" in repr(report)
    assert f"{report.table['score'].max():.3f} [" not in repr(report)
    result = skrep.audit(network(rng, y, [0.4] * 8), y, **OPTIONS)
    assert f"R² {result.probes.selected.table['score'][0]:.3f}" in result.findings[0]
    assert "allows for choosing among 8 layers" in result.findings[0]


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    ("scoring", "method"),
    [(None, "predict"), ("roc_auc", "predict"), ("neg_log_loss", "predict_proba")],
)
def test_predictions_are_those_of_cross_val_predict(rng, n_classes, scoring, method):
    codes = rng.integers(n_classes, size=150)
    X, y = rng.normal(size=(150, 3)) + codes[:, None], np.array(list("cab"))[codes]
    probe, cv = LogisticRegression(), KFold(3, shuffle=True, random_state=0)
    report = probe_layers(X, y, probe=probe, cv=cv, scoring=scoring, keep=True)
    expected = cross_val_predict(probe, X, y, cv=cv, method=method)
    assert_array_equal(report.predictions("0", "y", method=method), expected)


def test_predictions_of_quantities_columns_and_angles(rng):
    X = rng.normal(size=(200, 3))
    y = {"a": 50 + 9 * X[:, 0], "xy": X[:, :2] + 3, "angle": np.arctan2(*X.T[:2])}
    cv = KFold(4, shuffle=True, random_state=0)
    report = probe_layers(
        X, y, cv=cv, task={"angle": "angle"}, keep=True, probe=skrep.RidgeProbe()
    )
    for name in ("a", "xy"):
        expected = cross_val_predict(skrep.RidgeProbe(), X, y[name], cv=cv)
        assert_allclose(report.predictions("0", name), expected, atol=1e-6)
    assert np.cos(report.predictions("0", "angle") - y["angle"]).mean() > 0.95
    with pytest.raises(ValueError, match="does not score predict_proba"):
        report.predictions("0", "a", method="predict_proba")
    with pytest.raises(ValueError, match="keep=True"):
        probe_layers(X, y["a"]).predictions("0")


def test_rows_that_no_fold_scored_are_missing(rng):
    X = rng.normal(size=(120, 2))
    labels = np.where(np.arange(120) % 7 == 0, None, X[:, 0] > 0)
    y = {"class": labels, "value": X[:, 1]}
    report = probe_layers(X, y, missing="drop", cv=TimeSeriesSplit(3), keep=True)
    is_early = np.arange(120) < 30
    assert_array_equal(np.isnan(report.predictions("0", "value")), is_early)
    found = report.predictions("0", "class")
    is_missing = is_early | (np.arange(120) % 7 == 0)
    assert [label is None for label in found] == is_missing.tolist()
    assert (found == labels)[~is_missing].mean() > 0.9


def test_repeated_folds_give_each_rows_first_prediction(rng):
    X, y = rng.normal(size=(60, 2)), rng.normal(size=60)
    folds = list(RepeatedKFold(n_splits=3, n_repeats=2, random_state=0).split(X))
    report = probe_layers(X, y, cv=folds, probe=Ridge(), keep=True)
    expected = cross_val_predict(Ridge(), X, y, cv=folds[:3])
    assert_allclose(report.predictions("0"), expected)


def test_predictions_of_sequences(rng):
    y = np.arange(120) % 2
    X = [rng.normal(size=(rng.integers(3, 9), 3)) + label for label in y]
    probe, cv = skrep.SequenceProbe("mean", random_state=0), KFold(3)
    report = probe_layers(
        X, y, probe=probe, cv=cv, scoring="roc_auc", keep=True, **OPTIONS
    )
    expected = cross_val_predict(probe, X, y, cv=cv, method="decision_function")
    assert_allclose(report.predictions("0", method="decision_function"), expected)


def test_noise_in_a_vast_sparse_layer_is_not_readable(rng):
    cells = rng.integers([6000, 60_000], size=(50_000, 2)).T
    X = sparse.coo_array((np.ones(50_000), tuple(cells)), shape=(6000, 60_000))
    y, groups = rng.integers(2, size=6000), np.arange(6000) % 12
    with skrep.config_context(memory_gib=0.2):
        report = probe_layers(
            X, y, probe=LogisticRegression(), groups=groups, **OPTIONS
        )
    assert not report.table["readable"][0]


@pytest.mark.parametrize("groups", [None, np.arange(600) // 50])
def test_a_sparse_layer_stays_sparse_for_a_probe_that_takes_it(rng, groups, recwarn):
    y = rng.integers(2, size=600)
    cells = rng.integers([600, 60_000], size=(4000, 2)).T
    X = sparse.coo_array((np.ones(4000), tuple(cells)), shape=(600, 60_000))
    X = sparse.hstack([X, y[:, None] + rng.normal(size=(600, 1))], format="csr")
    probe = make_pipeline(SelectKBest(k=5), skrep.RidgeProbeClassifier())
    cv = KFold(3)
    with skrep.config_context(memory_gib=0.2):
        report = probe_layers(X, y, probe=probe, cv=cv, groups=groups, **OPTIONS)
    assert sum("are constant" in str(each.message) for each in recwarn) == 1
    expected = cross_val_score(probe, X, y, cv=cv).mean()
    assert report.table["score"][0] == pytest.approx(expected)
