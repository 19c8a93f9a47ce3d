"""Rows in order: the rule for memory, the folds that follow, and the filter."""

import numpy as np
import ordered
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter
from sklearn import datasets
from sklearn.model_selection import (
    KFold,
    StratifiedKFold,
    TimeSeriesSplit,
    cross_val_score,
)

import skrep
from skrep._core import _filters
from skrep._core._filters import filter_rows
from skrep._inputs._options import draw_seed
from skrep._inputs._targets import Target
from skrep._study.design._autocorrelation import (
    memory_of,
    prewhitening_weights,
    shared_memory,
)
from skrep._study.design._design import declared_design
from skrep._study.design._discovery import designs_of_probes
from skrep._study.design._folds import make_folds
from skrep._study.inference import _series
from skrep._study.inference._products import ALPHAS, Columns, RidgeGeometry

pytestmark = pytest.mark.filterwarnings("ignore::skrep.SkrepWarning")


def study(layers, y, **options):
    return skrep.probe_layers(
        layers, y, **{"n_controls": 0, "random_state": 0} | options
    )


@pytest.fixture
def series(rng):
    values = ordered.autoregressive(rng, 17)
    return values[:, 1:], values[:, 0]


@pytest.mark.parametrize("width", [1, 2, 6])
def test_a_layer_that_holds_its_target_is_no_series_for_that(width):
    n_series = 0
    for seed in range(150):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(300, width))
        target = Target("y", X[:, 0] + rng.normal(size=300) / 10, None)
        declared, cautious = designs_of_probes([X], [target], None, "auto")
        n_series += (cautious or declared).follows_order
    assert n_series <= 1


def test_a_series_that_is_too_short_is_refused(series):
    X, y = series
    with pytest.raises(ValueError, match="at least 20 rows"):
        study(X[:19], y[:19], order=np.arange(19))


def test_a_curve_says_its_design(rng):
    X, y = rng.normal(size=(90, 3)), rng.integers(2, size=90)
    curve = skrep.probe_curve(X, y, shots=[3], n_episodes=3, random_state=0)
    assert curve.design == "90 independent rows, in 3 episodes"


def test_memory_is_the_autocorrelation(rng):
    x = ordered.autoregressive(rng, 3)
    gaps = x - x.mean(axis=0)
    expected = [
        (gaps[k:] * gaps[:-k]).sum() / np.square(gaps).sum() for k in (1, 2, 50)
    ]
    assert_allclose(memory_of(x[None], 400).by_lag[[0, 1, 49]], expected)


@pytest.mark.parametrize(("first", "second"), [(0.5, 0.5), (0.9, 0.4), (0.7, 0.7)])
def test_the_overlap_is_bartletts_sum(rng, first, second):
    X, y = (
        ordered.autoregressive(rng, width, memory, 4096).reshape(4, 1024, width)
        for width, memory in [(16, first), (1, second)]
    )
    overlap = shared_memory(X, memory_of(y, 4096), None, [], 0.01)
    product = first * second
    assert overlap.sum() == pytest.approx(product / (1 - product), rel=0.2)


def test_rows_of_one_group_share_no_memory(rng):
    X, y = (ordered.joined_recordings(rng, width)[None] for width in (16, 1))
    recordings = [np.arange(400)[None] // 40]
    assert shared_memory(X, memory_of(y, 400), None, [], 0.01) is not None
    assert shared_memory(X, memory_of(y, 400), None, recordings, 0.01) is None


def test_the_filter_of_an_autoregression_is_its_own(rng):
    X = ordered.autoregressive(rng, 32, 0.8, 1024)
    weights = prewhitening_weights(X[None], 1024)
    assert_allclose(weights, np.eye(1, 65)[0] - 0.8 * np.eye(1, 65, 1)[0], atol=0.03)


@given(st.integers(0, 99), st.integers(1, 200), st.booleans())
def test_filtered_rows_are_a_convolution(seed, order, is_lazy):
    rng = np.random.default_rng(seed)
    X, weights, rows = (
        rng.normal(size=(700, 3)),
        rng.normal(size=order),
        rng.permutation(700),
    )
    expected = lfilter(weights, 1, X[rows] - 2, axis=0)[order - 1 :]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_filters, "is_worth_keeping", lambda *shape: not is_lazy)
        found = filter_rows(X, rows, weights, np.full(3, 2.0))
    some = np.sort(rng.integers(len(expected), size=50))
    assert_allclose(np.asarray(found), expected, atol=1e-10)
    assert_allclose(np.asarray(found[some]), expected[some], atol=1e-10)


def test_shifts_are_those_of_a_plain_loop(rng):
    X, y = rng.normal(size=(90, 4)), rng.normal(size=90)
    X, y = (X - X.mean(axis=0)) / X.std(axis=0), (y - y.mean()) / y.std()
    covariance = X.T @ X / 90

    def statistic(target):
        scores = []
        for alpha in ALPHAS:
            inverse = np.linalg.inv(covariance + alpha * np.eye(4))
            shrunk = inverse @ covariance
            explained = target @ X @ inverse @ X.T @ target / 90
            scores.append((explained - shrunk.trace()) / np.linalg.norm(shrunk))
        return max(scores)

    reached = [statistic(np.roll(y, k)) >= statistic(y) for k in range(1, 90)]
    geometry = RidgeGeometry(X, np.arange(90))
    (share,) = _series.shares_of_shifts(geometry, Columns(y[:, None], [1]))
    assert 0 < share == pytest.approx(sum(reached) / 90)


@given(st.integers(0, 99), st.integers(2, 8), st.integers(1, 60), st.booleans())
def test_contiguous_folds_hold_out_each_row_once_behind_a_gap(
    seed, n_splits, reach, by_class
):
    time = np.random.default_rng(seed).permutation(300)
    design = declared_design(300, None, time).with_memory(np.zeros(1), reach, 12)
    folds = make_folds(design, n_splits, time // 100, by_class, 0)
    assert sorted(np.concatenate([test for _, test in folds.splits])) == list(
        range(300)
    )
    for train, test in folds.splits:
        assert np.abs(time[train, None] - time[test]).min() == folds.gap + 1
        assert not by_class or len(set(time[train] // 100)) == 3
        assert by_class or np.ptp(time[test]) == len(test) - 1


def test_an_unrelated_series_is_at_chance_and_a_related_one_readable(series):
    X, y = series
    report = study([X, X + np.outer(y, np.eye(16)[0])], y)
    assert report.design.startswith(
        "400 rows in order, in 5 contiguous folds with gaps"
    )
    assert report.design in " ".join(repr(report).split())
    assert report.table["readable"].tolist() == [False, True]
    assert report.table["score"][0] < 0
    assert study(X, y, order=False).table["score"] > 0.2


def test_times_put_shuffled_rows_back_in_order(rng, series):
    X, y = series
    X = X + 0.2 * y[:, None]
    rows = rng.permutation(400)
    days = np.datetime64("2020-01-01") + rows
    expected = study(X, y, probe=skrep.RidgeProbe())
    found = study(X[rows], y[rows], order=days, probe=skrep.RidgeProbe())
    assert found.design == expected.design
    for column in ("score", "score_low", "pvalue"):
        assert_allclose(found.table[column], expected.table[column])


def test_the_form_of_a_series_changes_no_pvalue(series, disguise):
    X, y = series
    X = np.round(3 * X[:, :6] + 0.25 * y[:, None])
    expected = study(X, y, cv=2)
    found = study({"X": disguise(X)}, y, cv=2)
    assert found.design == expected.design
    assert 0.002 < expected.table["pvalue"] < 0.99
    assert found.table["pvalue"] == pytest.approx(expected.table["pvalue"], abs=0.01)


def test_recordings_with_times_are_their_groups(rng):
    X, y = ordered.joined_recordings(rng, 8), ordered.joined_recordings(rng, 1)[:, 0]
    recording, time = np.divmod(np.arange(400), 40)
    report = study(X, y, groups=recording, order=time)
    assert report.design == "400 rows in 10 groups, in 5 shuffled folds"


def test_groups_that_are_cut_from_one_series_stay_whole_and_in_order(series):
    report = study(*series, groups=np.arange(400) // 20)
    assert "in 20 groups, in order, in 5 contiguous folds" in report.design


@pytest.mark.parametrize("order", ["time", 1, [1, 2], ["a"] * 400, [np.nan] * 400])
def test_a_wrong_order_is_refused(series, order):
    with pytest.raises((ValueError, TypeError), match="order"):
        study(*series, order=order)


def test_a_users_folds_are_kept_and_judged(series):
    X, y = series
    X = X + np.outer(y, np.eye(16)[0])
    shuffled = KFold(shuffle=True, random_state=0)
    for cv, is_decided in [(TimeSeriesSplit(), True), (shuffled, False)]:
        table = study(X, y, cv=cv, probe=skrep.RidgeProbe()).table
        expected = cross_val_score(skrep.RidgeProbe(), X, y, cv=cv).mean()
        assert table["score"] == pytest.approx(expected)
        assert (table["readable"], table["undecided"]) == (is_decided, not is_decided)


@pytest.mark.parametrize("labels", [np.arange(300) // 100, np.arange(300) % 3])
def test_independent_rows_keep_their_shuffled_folds(rng, labels):
    X = rng.normal(size=(300, 8)) + np.eye(3, 8)[labels]
    probe = skrep.RidgeProbeClassifier()
    report = study(X, labels, probe=probe)
    cv = StratifiedKFold(shuffle=True, random_state=draw_seed(np.random.default_rng(0)))
    assert report.design == "300 independent rows, in 5 shuffled folds"
    assert report.table["score"] == pytest.approx(
        cross_val_score(probe, X, labels, cv=cv).mean()
    )


@pytest.mark.parametrize(
    "name", ["iris", "wine", "breast_cancer", "digits", "diabetes"]
)
def test_the_classic_data_sets_are_readable(rng, name):
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    layers = [X, *rng.normal(size=(5, len(X), 8))]
    assert study(layers, y).table["readable"].tolist() == [True] + [False] * 5


def test_a_field_is_undecided(rng):
    report = study(ordered.field(rng, 16), ordered.field(rng, 1)[:, 0])
    assert report.table["verdict"] == "undecided"
    assert "lasting_memory" in [caution.code for caution in report.cautions]


def test_a_target_that_is_only_the_time_is_undecided(series):
    assert study(series[0], np.arange(400.0)).table["undecided"]


def test_two_networks_on_one_series_can_be_compared(rng, series):
    X, y = series
    other = ordered.autoregressive(rng, 5, 0.5) + y[:, None]
    assert skrep.compare_reports(study(other, y), study(X, y)).table["low"] > 0


def test_a_long_series_is_tested_in_bins_and_stretches(rng, monkeypatch):
    monkeypatch.setattr(_series, "MAX_TESTED_VALUES", 3000 * 256)
    values = ordered.autoregressive(rng, 9, n_rows=6000)
    X, y = values[:, 1:], values[:, 0]
    assert study([X, X + 0.05 * y[:, None]], y).table["readable"].tolist() == [
        False,
        True,
    ]


@pytest.mark.parametrize("measure", ["debiased_cka", "linear_cka", "rsa"])
def test_chance_allows_for_the_order(rng, measure):
    A, B = (ordered.SLOW(rng, 32) for _ in range(2))
    result = skrep.similarity_matrix(
        A, {"B": B, "both": A + B}, measure=measure, random_state=0
    )
    assert result.design == "300 rows in order"
    # The value is over 0.35, and varies by 0.04 between studies.
    assert result.chance[0, 0] == pytest.approx(result.values[0, 0], abs=0.12)
    assert_array_equal(result.pvalues <= 0.05, [[False, True]])
    blind = skrep.similarity_matrix(A, B, measure=measure, order=False, random_state=0)
    assert blind.values == pytest.approx(result.values[0, 0])
    assert blind.pvalues <= 0.05


def test_every_study_of_similarity_follows_the_order(rng):
    from scipy.spatial.distance import pdist

    A, B, C = (ordered.SLOW(rng, 32) for _ in range(3))
    assert skrep.cka_permutation_test(A, B, random_state=0).pvalue > 0.05
    assert skrep.compare_similarity(A, B, C, random_state=0).closer is None
    brains = [skrep.Dissimilarities(pdist(X, "correlation")) for X in (B, A + B)]
    for brain, is_related in zip(brains, [False, True], strict=True):
        report = skrep.compare_to_reference(A, brain, measure="rsa", random_state=0)
        assert report.design == "300 rows in order"
        assert (report.table["pvalue"] <= 0.05) == is_related


def test_a_curve_on_a_series_does_not_leak(series):
    table = skrep.probe_curve(*series, sizes=[100], n_episodes=5, random_state=0).table
    assert table["score"] < 0
    blind = skrep.probe_curve(
        *series, sizes=[100], n_episodes=5, order=False, random_state=0
    )
    assert blind.table["score"] > 0.1
