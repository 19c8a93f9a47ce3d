import numpy as np
import pytest
from scipy.stats import hypergeom
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold

import skrep
from skrep import SequenceProbe, probe_transfer, recall_at_fpr
from skrep._study.inference._alarms import Scored, pvalue_of_alarms

OPTIONS = {"scoring": recall_at_fpr(0.05), "random_state": 0}
DOMAINS = np.repeat(["home", "away"], 600)
HOME_TO_AWAY = 2


def layer(rng, y, gap=2.0, shift=0.0):
    X = rng.normal(size=(len(y), 5))
    X[:, 0] += gap * y + shift * (DOMAINS == "away")
    return X


def test_the_threshold_comes_from_the_training_domain(rng):
    y = rng.integers(2, size=1200)
    X = layer(rng, y, shift=0.7)
    cv = KFold(4, shuffle=True, random_state=0)
    table = probe_transfer(
        X, y, DOMAINS, probe=LogisticRegression(), cv=cv, **OPTIONS
    ).table
    negatives, away = [], []
    for train, test in cv.split(X):
        train, test = train[train < 600], test[test < 600]
        probe = LogisticRegression().fit(X[train], y[train])
        negatives.extend(probe.decision_function(X[test[y[test] == 0]]))
        away.append(probe.decision_function(X[600:]))
    threshold = np.sort(negatives)[-int(0.05 * (len(negatives) + 1))]
    flagged = (np.array(away) > threshold).mean(axis=0)
    row = {name: column[HOME_TO_AWAY] for name, column in table.items()}
    assert (row["train"], row["test"]) == ("home", "away")
    assert row["score"] == pytest.approx(flagged[y[600:] == 1].mean())
    assert row["fpr"] == pytest.approx(flagged[y[600:] == 0].mean())
    assert 0.05 < row["fpr_low"] < row["fpr"] < row["fpr_high"] < 0.3
    assert table["exceeds_rate"].tolist() == [False, False, True, False]
    assert (table["fpr"][[0, 3]] <= 0.05).all()


@pytest.mark.parametrize("groups", [None, np.arange(1200) % 600])
def test_a_monitor_that_flags_everything_is_not_praised(rng, groups):
    y = rng.integers(2, size=1200)
    layers = {"shifted": layer(rng, y, shift=5), "steady": layer(rng, y)}
    twins = [{name: layer(rng, y, gap=0.3) for name in layers} for _ in range(5)]
    report = probe_transfer(
        layers, y, DOMAINS, random_layers=twins, groups=groups, **OPTIONS
    )
    table = report.table
    shifted, steady = HOME_TO_AWAY, 4 + HOME_TO_AWAY
    assert table["chance"][shifted] == table["fpr"][shifted] > 0.99
    assert table["verdict"][shifted] == "exceeds rate"
    assert np.flatnonzero(table["exceeds_rate"]).tolist() == [shifted]
    assert table["learned"][[1, shifted, steady]].tolist() == [False, False, True]
    assert not table["reversed"].any()
    assert table["gain"] == pytest.approx(table["score"] - table["random_score"])
    assert "exceeds rate" in repr(report)


def test_other_metrics_have_no_rate(rng):
    y = rng.integers(2, size=1200)
    X = layer(rng, y)
    assert "fpr" not in probe_transfer(X, y, DOMAINS).table
    scoring = {"a": recall_at_fpr(0.05, pos_label=0)}
    table = probe_transfer(
        X, {"a": y, "b": y}, DOMAINS, scoring=scoring, random_state=0
    ).table
    assert np.isnan(table["fpr"]).tolist() == [False] * 4 + [True] * 4
    assert (table["fpr"][:4] < 0.12).all()


def test_the_pvalue_is_that_of_dealing_the_negatives_out_at_random(rng):
    home, away = (
        Scored(np.arange(n), rng.normal(shift, size=n), np.arange(n))
        for n, shift in [(99, 0), (60, 0.6)]
    )
    threshold = np.sort(home.scores)[-5]
    n_alarms = (away.scores > threshold).sum()
    # So many alarms or more: the highest n_alarms + 4 of all hold at most 4 from home.
    expected = hypergeom.cdf(4, 159, 99, n_alarms + 4)
    assert pvalue_of_alarms(home, away, threshold, 0.05) == pytest.approx(expected)


def sequences(rng, y, shift=0.0):
    return [rng.normal(size=(rng.integers(3, 9), 3)) + label + shift for label in y]


@pytest.mark.parametrize(("pos_label", "shift"), [(1, 1.0), (0, -1.0)])
def test_calibrate_holds_the_rate_in_another_source(rng, pos_label, shift):
    y = np.arange(300) % 2
    monitor = SequenceProbe("max", fpr=0.05, pos_label=pos_label, random_state=0)
    weights = monitor.fit(sequences(rng, y), y).coef_.copy()
    negatives = sequences(rng, np.full(1399, 1 - pos_label), shift)
    assert (monitor.predict(negatives) == pos_label).mean() > 0.5
    assert monitor.calibrate(negatives[:399]) is monitor
    is_flagged = monitor.predict(negatives) == pos_label
    assert is_flagged[:399].sum() == 19
    assert is_flagged[399:].mean() == pytest.approx(0.05, abs=0.03)
    assert (monitor.coef_ == weights).all()


def test_calibrate_counts_groups_and_refuses_too_few(rng):
    y = np.arange(200) % 2
    X = sequences(rng, y)
    monitor = SequenceProbe("mean", fpr=0.05, random_state=0).fit(X, y)
    negatives = X[::2]
    once = monitor.calibrate(negatives).threshold_
    groups = np.r_[np.arange(100), np.arange(50)]
    assert monitor.calibrate(negatives + negatives[:50], groups).threshold_ == once
    with pytest.raises(ValueError, match="at least 19 groups of negatives"):
        monitor.calibrate(negatives, np.arange(100) % 18)
    with pytest.raises(ValueError, match="needs a rate"):
        monitor.set_params(fpr=None).calibrate(negatives)
    assert monitor.threshold_ == once


def test_a_kept_monitor_can_be_calibrated(rng):
    y = np.arange(300) % 2
    options = {"probe": SequenceProbe("mean"), "keep": True, "n_controls": 0}
    report = skrep.probe_layers(sequences(rng, y), y, **options, **OPTIONS)
    negatives = sequences(rng, np.zeros(99), 2)
    assert report.get_probe("0").calibrate(negatives).predict(negatives).sum() == 4


def test_the_interval_of_a_recall_is_not_swamped_by_its_steps(rng):
    # Each fold has 30 negatives, so any fewer would allow two false alarms, not three.
    y = rng.permutation(300) % 2
    options = {"scoring": recall_at_fpr(0.1), "n_controls": 0, "random_state": 0}
    tables = [
        skrep.probe_layers(rng.normal(size=300) + 2 * y, y, **options).table
        for _ in range(9)
    ]
    assert np.median([t["score_high"] - t["score_low"] for t in tables]) < 0.45
