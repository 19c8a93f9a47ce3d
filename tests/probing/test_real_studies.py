"""Studies as people run them: imbalanced, grouped, ordered, and with untidy labels."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.signal import lfilter
from sklearn.datasets import load_iris
from sklearn.model_selection import (
    KFold,
    LeaveOneGroupOut,
    LeaveOneOut,
    ShuffleSplit,
)

import skrep
from skrep import SkrepWarning, audit, probe_layers


def flat(report):
    return " ".join(repr(report).split())


def test_a_rare_class_is_found_by_auc_and_pointed_to_by_default(rng):
    y = np.arange(2000) < 100
    X = rng.normal(size=(2000, 20))
    X[:, 0] += 3 * y
    table = probe_layers(X, y, scoring="roc_auc", random_state=0).table
    assert table["score"] == pytest.approx(0.98, abs=0.01)
    assert table["readable"]
    by_accuracy = probe_layers(X, y, random_state=0).table
    assert by_accuracy["score_low"] > by_accuracy["chance"]
    X[:, 0] -= 1.5 * y  # now even the best rule seldom names the rare class
    with pytest.warns(SkrepWarning, match=r"imbalanced.*AUC is 0\.8[3-6].*scoring="):
        result = audit(X, y, max_samples=400, random_state=0)
    assert re.match(r"y can be read from layer “0” \(ROC AUC 0\.8", result.findings[0])
    assert not probe_layers(X[:, 1:], y, random_state=0).cautions


def test_rare_classes_among_several_are_pointed_to(rng):
    y = np.repeat(list("abc"), [1400, 50, 50])
    X = rng.normal(size=(1500, 5)) + 1.5 * (y[:, None] == list("bcdef"))
    with pytest.warns(SkrepWarning, match="imbalanced"):
        probe_layers(X, y, probe=skrep.LogisticProbe(), random_state=0)


def test_stand_ins_never_credit_training(rng):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    contrast = rng.uniform(0.5, 2, 400)
    images = rng.normal(size=(400, 1, 12, 12)) * contrast[:, None, None, None]
    net = torch.nn.Sequential(torch.nn.Conv2d(1, 16, 3), torch.nn.ReLU())
    layers = skrep.extract_layers(net, images, layers="1", pooling="mean")
    result = audit(layers, contrast, inputs=images, random_state=0)
    table = result.probes.table
    assert (table["verdict"], table["learned"]) == ("above baselines", False)
    assert "above baselines*" in repr(result.probes)
    assert "says nothing about training" in result.findings[0]
    assert "clearly better" not in result.findings[0]


def test_the_report_says_what_stand_ins_assume(rng):
    X = rng.normal(size=(100, 4))
    checkpoints = {f"step {i}": np.tanh(X) for i in range(6)}
    report = probe_layers(
        checkpoints, X[:, 0] + rng.normal(size=100), inputs=X, random_state=0
    )
    assert "successive depths of one network, in the order given" in flat(report)


@pytest.mark.parametrize("cv", [LeaveOneGroupOut(), 5, 2])
@pytest.mark.parametrize("scoring", ["accuracy", "balanced_accuracy", "f1_macro"])
def test_chance_cannot_be_beaten_by_luck_of_the_folds(rng, cv, scoring):
    groups = np.arange(200) // 20
    y = {"other": rng.integers(3, size=200), "label": groups % 2}
    for names in (["other", "label"], ["label", "other"]):
        table = probe_layers(
            rng.normal(size=(200, 8)),
            {name: y[name] for name in names},
            groups=groups,
            cv=cv,
            scoring=scoring,
            n_controls=0,
            random_state=0,
        ).table
        assert table["chance"][names.index("label")] == pytest.approx(0.5, abs=0.1)
        assert table["chance"][names.index("label")] >= 0.5
        assert set(table["verdict"]) == {"at chance"}


def test_chance_is_the_largest_class_among_the_scored_rows(rng):
    X, y = rng.normal(size=(60, 3)), np.arange(60) % 2
    assert (
        probe_layers(X, y, cv=LeaveOneOut(), n_controls=0, random_state=0).table[
            "chance"
        ]
        == 0.5
    )
    split = np.arange(40), np.array([40, 42, 44, 46, 41])
    assert probe_layers(X, y, cv=[split], random_state=0).table["chance"] == 0.8


def test_a_quantity_that_varies_between_groups_points_to_pooled_r2(rng):
    groups = np.arange(320) // 40
    y = rng.normal(size=8)[groups] + 0.1 * rng.normal(size=320)
    X = np.column_stack(
        [y + y.std() / 2 * rng.normal(size=320), rng.normal(size=(320, 4))]
    )
    options = {"groups": groups, "random_state": 0}
    pooled = probe_layers(X, y, scoring="pooled_r2", **options).table["score"][0]
    assert pooled == pytest.approx(0.72, abs=0.08)
    with pytest.warns(SkrepWarning, match=f"{pooled:.2f}. Pass scoring='pooled_r2'"):
        result = audit(X, y, **options)
    assert result.probes.table["score"] < -1
    assert "cannot be read" not in result.findings[0]
    assert f"pooled R² {pooled:.3f}" in result.findings[0]


@pytest.mark.parametrize("function", [probe_layers, skrep.pca_probe_curve])
@pytest.mark.parametrize("is_class", [False, True])
def test_ordered_rows_get_contiguous_folds_or_else_a_caution(rng, function, is_class):
    series = lfilter([1], [1, -0.9], rng.normal(size=(300, 33)), axis=0)
    X, y = series[:, 1:], series[:, 0]
    y = y > np.median(y) if is_class else y
    shuffled = ShuffleSplit(3, random_state=0, test_size=0.2)
    with pytest.warns(SkrepWarning, match="order=False"):
        assert function(X, y, cv=shuffled, random_state=0).table["undecided"].any()
    with skrep.config_context(silence=["two_readings"]):
        found = function(X, y, random_state=0)
    # Only a quantity can show a series beyond doubt.
    assert (found.cautious is not None) == is_class
    assert "in order, in 5 contiguous folds" in (found.cautious or found).design
    assert not found.table["readable"].any()
    for options in (
        {"order": True},
        {"groups": np.arange(300) // 50},
        {"cv": shuffled, "order": False},
    ):
        assert not function(X, y, random_state=0, **options).cautions


@pytest.mark.parametrize("step", [1, -1])
def test_independent_rows_that_are_sorted_get_no_caution(oscillations, step):
    _, y, H1, _ = oscillations
    order = np.argsort(y[:600, 0])[::step]
    omega, gamma = y[order].T
    for targets in (omega, {"sum": omega + gamma, "ω": omega}):
        assert not probe_layers(H1[order], targets, random_state=0).cautions
    order = np.argsort(y[:600, 0] > 35, kind="stable")[::step]
    assert not probe_layers(H1[order], y[order, 0] > 35, random_state=0).cautions


@pytest.mark.filterwarnings("ignore:.*edge of its grid")  # copies reward memorising
@pytest.mark.parametrize("width", [3, 200])
@pytest.mark.parametrize("is_class", [False, True])
def test_copies_are_one_group_unless_the_users_folds_part_them(rng, width, is_class):
    rows = rng.permutation(np.append(np.arange(200), np.arange(60)))
    X, y = rng.normal(size=(200, width)), rng.normal(size=200)
    if width > 16:
        X *= rng.random(X.shape) < 0.05  # most rows agree in any few columns
    y = y > 0 if is_class else y
    with pytest.warns(SkrepWarning, match="copies of a row.*undecided"):
        assert probe_layers(X[rows], y[rows], cv=KFold(), random_state=0).table[
            "undecided"
        ]
    found = probe_layers(X[rows], y[rows], random_state=0)
    assert not found.cautions
    assert (found.n_groups, found.table["verdict"]) == (200, "at chance")
    assert not probe_layers(X[rows], y[rows], groups=rows, random_state=0).cautions
    assert not probe_layers(X, y, random_state=0).cautions
    unrelated = rng.permutation(y[rows])
    assert not probe_layers(X[rows], unrelated, random_state=0).cautions


def test_coarse_rows_that_coincide_are_not_copies():
    X, y = load_iris(return_X_y=True)
    assert not probe_layers(
        [X, X[:, 2:], X[:, 3], np.eye(9)[y]], y, random_state=0
    ).cautions


def test_a_perfect_score_on_few_rows_keeps_an_interval(rng):
    y = np.arange(40) % 2
    table = probe_layers(
        rng.normal(size=(40, 2)) + 20 * y[:, None], y, random_state=0
    ).table
    found = [table[column][0] for column in ("score", "score_low", "score_high")]
    assert_allclose(found, [1, 0.91, 1], atol=0.005)


def test_the_report_counts_the_rows_and_groups_that_were_scored(rng):
    X, y = rng.normal(size=(300, 3)), rng.normal(size=300)
    cv = [(np.arange(270), np.arange(270, 300))]
    report = probe_layers(X, y, cv=cv, random_state=0)
    assert report.table["n_test"] == 30
    assert "intervals over 30 rows" in flat(report)
    report = probe_layers(X, y, cv=cv, groups=np.arange(300) // 5, random_state=0)
    assert "intervals over 6 groups (30 rows)" in flat(report)


def test_a_heavy_tailed_target_gets_a_caution(rng):
    X = rng.normal(size=(200, 3))
    with (
        skrep.config_context(silence="pooled_r2"),
        pytest.warns(SkrepWarning, match="heavy tails.*logarithm"),
    ):
        probe_layers(X, np.exp(1.5 * X[:, 0]), random_state=0)


@pytest.mark.parametrize(
    ("make", "task"),
    [
        (lambda rng: rng.integers(18, 80, 2000), "regression"),
        (lambda rng: rng.integers(1990, 2021, 2000), "regression"),
        (lambda rng: rng.geometric(0.15, 2000).clip(max=25), "regression"),
        (lambda rng: rng.integers(3, size=2000) * 1.0, "classification"),
    ],
    ids=["ages", "years", "lengths", "classes as floats"],
)
def test_a_doubtful_dtype_points_to_task(rng, make, task):
    y = make(rng)
    signal = y[:, None] if task == "regression" else y[:, None] == [1, 2]
    X = signal + 0.1 * rng.normal(size=signal.shape)
    # Many integers are refused. A few floats are a quantity in any case.
    expected = ValueError if task == "regression" else SkrepWarning
    with pytest.raises(expected, match=f"task='{task}'"):
        probe_layers(X, y, cv=KFold(2), n_controls=0, random_state=0)
    for option in (task, {"y": task}):
        assert (
            probe_layers(X, y, task=option, cv=KFold(2), random_state=0).table["score"]
            > 0.99
        )


def test_many_class_codes_get_no_caution(rng):
    assert not probe_layers(
        rng.normal(size=(900, 3)), np.arange(900) % 30, n_controls=0, random_state=0
    ).cautions


@pytest.mark.parametrize(
    "labels", [[0, 1, -100], ["a", "b", ""], [0, 1, 2, -1], ["a", "b", "nan"]]
)
def test_a_label_for_none_points_to_missing(rng, labels):
    X, y = rng.normal(size=(120, 3)), np.resize(labels, 120)
    with pytest.raises(ValueError, match=f"{labels[-1]!r}.*missing='drop'"):
        probe_layers(X, y)
    if labels[-1] == -1:  # it may be real, so it is never dropped in silence
        with pytest.raises(ValueError, match="replace it with None"):
            probe_layers(X, y, missing="drop")
        with pytest.warns(SkrepWarning, match="scored like any other"):
            probe_layers(X, y, task="classification", random_state=0)
        return
    as_none = [None if label == labels[-1] else label for label in y.tolist()]
    dropped, expected = (
        probe_layers(X, each, missing="drop", random_state=0).table
        for each in (y, as_none)
    )
    assert (dropped["n_test"], dropped["score"]) == (80, expected["score"])


def test_an_index_in_another_order_is_refused(rng):
    pd = pytest.importorskip("pandas")
    X = pd.DataFrame(rng.normal(size=(100, 3)))
    y = (X[0] > 0).sample(frac=1, random_state=0)
    with pytest.raises(ValueError, match=r"index of y in another order.*pass arrays"):
        probe_layers({"h": X}, {"t": y})
    found = probe_layers(X.values, y, random_state=0).table["score"]
    assert found == probe_layers(X.values, y.values, random_state=0).table["score"]
    for function in [
        skrep.pca_probe_curve,
        skrep.nn_error,
        skrep.linear_cka,
        skrep.LogisticProbe().fit,
        skrep.ControlTaskProbe(scoring="accuracy").fit,
        skrep.ConceptEraser().fit,
    ]:
        with pytest.raises(ValueError, match="another order"):
            function(X, y)
        function(X, y.sort_index())


def test_several_labels_a_row_are_refused(rng):
    pd = pytest.importorskip("pandas")
    X = rng.normal(size=(40, 3))
    sets = pd.Series([frozenset("a"), frozenset("b")] * 20)
    ragged = [["a"], ["a", "b"]] * 20
    for y in (sets, ragged, pd.Series(ragged), {"tags": [{"a"}, {"b"}] * 20}):
        for missing in ("raise", "drop"):
            with pytest.raises(ValueError, match="MultiLabelBinarizer"):
                probe_layers(X, y, missing=missing, random_state=0)
    for function in (skrep.RidgeProbeClassifier().fit, skrep.nn_error):
        with pytest.raises(ValueError, match="MultiLabelBinarizer"):
            function(X, sets)
    with pytest.raises(TypeError, match=r"sparse matrix. Call \.toarray"):
        probe_layers(X, sparse.csr_array(X > 0), random_state=0)


class Group:
    """Like a zarr group: it has keys and can be indexed, but is not a Mapping."""

    def __init__(self, arrays):
        self.keys = arrays.keys
        self.arrays = arrays

    def __getitem__(self, name):
        return self.arrays[name]


def test_open_files_and_views_of_dicts_are_read(rng, tmp_path):
    safetensors = pytest.importorskip("safetensors.numpy")
    layers = {"a": rng.normal(size=(50, 3)), "b": rng.normal(size=(50, 2))}
    y, path = layers["a"][:, 0] + rng.normal(size=50), tmp_path / "layers.safetensors"
    safetensors.save_file(layers, path)
    expected = probe_layers(layers, y, random_layers=layers, random_state=0).table
    assert_allclose(expected["random_score"], expected["score"], rtol=1e-14)
    with safetensors.safe_open(path, "np") as file:
        for source in (file, Group(layers), layers.values()):
            table = probe_layers(source, y, random_layers=source, random_state=0).table
            assert_array_equal(table["score"], expected["score"])
            assert_array_equal(table["random_score"], expected["random_score"])
    with pytest.raises(TypeError, match=r"got generator\. Put it in a dict"):
        probe_layers((layer for layer in layers.values()), y, random_state=0)


def test_leaks_are_noticed_with_given_columns_and_missing_targets(rng):
    rows = np.append(np.arange(200), np.arange(100))
    X, y = rng.normal(size=(200, 20))[rows], rng.integers(2, size=200)[rows]
    assert (
        probe_layers(X, y, given=rng.normal(size=300), random_state=0).n_groups == 200
    )
    series = lfilter([1], [1, -0.95], rng.normal(size=(600, 33)), axis=0)
    y = np.where(np.arange(600) % 2, series[:, 0], np.nan)
    with pytest.warns(SkrepWarning, match="Does the order"):
        report = probe_layers(series[:, 1:], y, missing="drop", random_state=0)
    assert "in order" in report.cautious.design
    assert not report.table["readable"]


@pytest.mark.parametrize("is_flag", [True, False])
def test_rare_columns_beside_larger_units_keep_their_worth(rng, is_flag):
    kinds = rng.integers(60, size=400)
    rare = np.eye(60)[kinds] * (1 if is_flag else rng.uniform(0.8, 1.2, (400, 1)))
    y = rare @ rng.normal(size=60) + 0.3 * rng.normal(size=400)
    table = probe_layers(
        100 * rng.normal(size=(400, 2)), y, given=rare, types=kinds, random_state=0
    ).table
    assert table["score"] == pytest.approx(table["given_score"], abs=0.03)
    assert table["score"] > 0.8


def test_twins_that_all_predict_the_majority_still_count(rng):
    y = np.arange(400) % 7 == 0
    X, *twins = rng.normal(size=(6, 400, 8))
    X[:, 0] += 6 * y
    assert probe_layers(X, y, random_layers=twins, random_state=0).table["learned"]


def test_a_single_held_out_group_gets_a_caution(rng):
    X, split = rng.normal(size=(300, 3)), (np.arange(200), np.arange(200, 300))
    with pytest.warns(SkrepWarning, match="single row or group.*Hold out several"):
        probe_layers(
            X, X[:, 0] > 0, groups=np.arange(300) // 100, cv=[split], random_state=0
        )


@pytest.mark.parametrize("seed", range(4))
def test_a_quantity_that_few_rows_have_reaches_every_fold(rng, seed):
    X = rng.normal(size=(300, 2))
    y = np.where(np.arange(300) % 25, np.nan, X[:, 0])
    assert probe_layers(X, y, missing="drop", random_state=seed).table["score"] > 0.9
