from unittest.mock import patch

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import t
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import get_scorer
from sklearn.model_selection import GroupKFold, KFold, ShuffleSplit

from skrep import (
    MassMeanProbe,
    RidgeProbe,
    RidgeProbeClassifier,
    SkrepWarning,
    config_context,
    probe_layers,
    probe_transfer,
)
from skrep._core import _moments


@pytest.fixture
def study(rng):
    """Domains a and b hold the target in one unit, and c in another."""
    domains = rng.permutation(np.repeat(list("abc"), [200, 300, 250]))
    X = rng.normal(size=(750, 6))
    return (
        X,
        np.where(domains == "c", X[:, 1], X[:, 0]) + rng.normal(size=750) / 3,
        domains,
    )


def rows_of(report):
    return [
        dict(zip(report.table, row, strict=True))
        for row in zip(*report.table.values(), strict=True)
    ]


@pytest.mark.parametrize(
    ("probe", "scoring"),
    [
        (RidgeProbe(), "r2"),
        (RidgeProbeClassifier(), "roc_auc"),
        (LogisticRegression(), "accuracy"),
    ],
)
@pytest.mark.parametrize("share_groups", [False, True])
def test_equals_a_plain_loop(study, probe, scoring, share_groups):
    X, y, domains = study
    y = y if scoring == "r2" else y > 0
    groups = np.arange(750) // 5 if share_groups else None
    folds = list(
        GroupKFold(3).split(X, y, groups) if share_groups else KFold(3).split(X)
    )
    report = probe_transfer(
        X, y, domains, probe=probe, scoring=scoring, cv=folds, groups=groups
    )
    assert len(report.table["score"]) == 9
    for row in rows_of(report):
        is_folded = share_groups or row["train"] == row["test"]
        scores = []
        for train, test in folds if is_folded else [(np.arange(750),) * 2]:
            train = train[domains[train] == row["train"]]
            test = test[domains[test] == row["test"]]
            scores.append(
                get_scorer(scoring)(probe.fit(X[train], y[train]), X[test], y[test])
            )
        assert row["score"] == pytest.approx(np.mean(scores))
        assert row["readable"] == ((row["train"] == "c") == (row["test"] == "c"))
        assert row["n_test"] == (domains == row["test"]).sum()


def test_twins_and_missing_targets(study, rng):
    X, y, domains = study
    twins = (
        {"good": X[:, 2:] + rng.normal(size=(750, 4)), "bad": X[:, 3:]}
        for _ in range(4)
    )
    targets = {"all": y, "some": np.where(np.arange(750) % 3, y > 0, None)}
    layers = {"good": X, "bad": X[:, 3:]}
    report = probe_transfer(
        layers, targets, domains, random_layers=twins, missing="drop", random_state=0
    )
    for row in rows_of(report):
        transfers = (row["train"] == "c") == (row["test"] == "c")
        assert row["learned"] == (row["layer"] == "good" and transfers)
        assert row["gain"] == pytest.approx(row["score"] - row["random_score"])
    assert "untrained" in repr(report)


def test_ridge_multiplies_each_row_once(rng):
    X, domains = rng.normal(size=(3000, 5)), np.arange(3000) % 4
    with patch.object(_moments, "lower_gram", wraps=_moments.lower_gram) as spy:
        probe_transfer(X, {"a": X[:, 0] > 0, "b": X[:, 1] > 0}, domains, random_state=0)
    assert sum(len(call.args[0]) for call in spy.call_args_list) == 3000


def test_form_does_not_matter(rng, disguise):
    X = rng.integers(9, size=(120, 3)).astype(float)
    y, domains = X[:, 0] + rng.normal(size=120), np.arange(120) % 2
    expected, found = (
        probe_transfer(H, y, domains, random_state=0) for H in (X, disguise(X))
    )
    assert_allclose(found.table["score"], expected.table["score"], atol=1e-5)


def test_bad_domains(study):
    X, y, domains = study
    for bad, words in [
        (np.zeros(750), "from 2 to 100"),
        (y, "from 2 to 100"),
        (domains[:9], "9 rows"),
    ]:
        with pytest.raises(ValueError, match=words):
            probe_transfer(X, y, bad)
    with pytest.raises(ValueError, match="From domain 'a' to 'a': cv leaves no rows"):
        probe_transfer(X, y, domains, groups=domains, cv=3)
    with pytest.warns(SkrepWarning, match="same classes in every domain"):
        probe_transfer(X, (y > 0) * (1 + (domains == "c")), domains, random_state=0)


def test_heat_map(study, pyplot):
    X, y, domains = study
    report = probe_transfer(
        {"noise": X[:, 2:], "$x$": X}, y > 0, domains, random_state=0
    )
    assert_allclose(
        report.plot().images[0].get_array().ravel(), report.table["score"][9:]
    )
    assert report.plot(layer="noise").get_title() == "y in noise"


@pytest.mark.parametrize("cv", [5, 3, ShuffleSplit(1, random_state=0)])
def test_a_lucky_direction_is_no_transfer(cv):
    """A probe of noise has a random direction, which may tell strong classes apart."""
    n_lucky = n_readable = 0
    for seed in range(15):
        X = np.random.default_rng(seed).normal(size=(400, 4))
        y, domains = np.arange(400) % 2, np.arange(400) // 200
        X[200:, 0] += 4 * y[200:]
        table = probe_transfer(
            X,
            y,
            domains,
            probe=MassMeanProbe(),
            cv=cv,
            scoring="roc_auc",
            random_state=seed,
        ).table
        n_lucky += table["score"][1] > 0.7
        n_readable += table["readable"][1]
    assert n_lucky >= 4
    assert n_readable <= 1


def test_bounds_between_domains_add_the_jackknife_of_training(study):
    X, y, domains = study
    folds = list(KFold(5).split(X))
    source, goal = (np.flatnonzero(domains == name) for name in "ab")
    options = {"probe": RidgeProbe(), "scoring": "pearson"}
    row = rows_of(probe_transfer(X, y, domains, cv=folds, **options))[1]
    fixed = probe_layers(X, y, cv=[(source, goal)], n_controls=0, **options).table
    refits = []
    for train, _ in folds:
        rows = np.intersect1d(train, source)
        predicted = RidgeProbe().fit(X[rows], y[rows]).predict(X[goal])
        refits.append(np.corrcoef(predicted, y[goal])[0, 1])
    margin = t.ppf(0.975, 4) * np.sqrt(4 / 5 * np.sum((refits - np.mean(refits)) ** 2))
    for end in ("score_low", "score_high"):
        plain = fixed[end][0] - fixed["score"][0]
        assert abs(row[end] - row["score"]) == pytest.approx(np.hypot(plain, margin))


def test_too_many_pairs_of_large_domains_are_refused(rng):
    X, domains = rng.normal(size=(20_000, 2)), np.arange(20_000) % 100
    with config_context(memory_gib=0.1), pytest.raises(MemoryError, match="Pairing"):
        probe_transfer(X, X[:, 0], domains)
