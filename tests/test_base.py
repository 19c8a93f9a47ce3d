"""The public parts to build on: metrics, measures, edits, reports and cautions."""

import ast
import inspect
import pickle
import re
import warnings
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from joblib import parallel_config
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import binomtest
from sklearn import metrics
from sklearn.model_selection import GroupKFold, KFold, cross_val_score

import skrep
from skrep import (
    Caution,
    Edit,
    LogisticProbe,
    Measure,
    Metric,
    Report,
    RidgeProbe,
    RidgeProbeClassifier,
    SkrepWarning,
    config_context,
    make_measure,
    probe_layers,
    recall_at_fpr,
    similarity_matrix,
)

CV = KFold(3, shuffle=True, random_state=0)


@pytest.fixture
def data(rng):
    X = rng.normal(size=(300, 5))
    quantity = X[:, 0] + rng.normal(size=300) / 2
    words = np.array(["no", "yes"])[(quantity > 0.3).astype(int)]
    three = np.digitize(quantity, [-0.5, 0.5])
    return X, {"quantity": quantity, "words": words, "three": three}


def quick(layers, y, **options):
    options = {"cv": CV, "n_controls": 1, "random_state": 0} | options
    return probe_layers(layers, y, **options)


@pytest.mark.parametrize(
    ("scoring", "target", "probe", "chance"),
    [
        ("matthews_corrcoef", "words", RidgeProbeClassifier(), 0),
        ("jaccard_macro", "three", RidgeProbeClassifier(), 0.2),
        ("neg_mean_squared_error", "quantity", RidgeProbe(), -1.2),
        ("roc_auc_ovr", "three", LogisticProbe(), 0.5),
        ("top_k_accuracy", "three", RidgeProbeClassifier(), 0.7),
        ("neg_mean_absolute_error", "three", RidgeProbeClassifier(), -0.66),
        (
            metrics.make_scorer(metrics.f1_score, pos_label="yes"),
            "words",
            RidgeProbeClassifier(),
            0.55,
        ),
        (
            metrics.make_scorer(
                metrics.average_precision_score,
                response_method="decision_function",
                pos_label="no",
            ),
            "words",
            RidgeProbeClassifier(),
            0.63,
        ),
    ],
    ids=str,
)
def test_any_scorer_equals_cross_val_score(data, rng, scoring, target, probe, chance):
    X, y = data[0], data[1][target]
    layers = [X, rng.normal(size=X.shape)]
    report = quick(layers, y, scoring=scoring, probe=probe)
    table = report.table
    expected = [cross_val_score(probe, H, y, scoring=scoring, cv=CV) for H in layers]
    assert_allclose(table["score"], np.mean(expected, axis=1))
    assert table["chance"][0] == pytest.approx(chance, abs=0.12 * max(abs(chance), 0.4))
    assert (table["score_low"] < table["score"]).all()
    assert table["readable"].tolist() == [True, False]
    assert repr(pickle.loads(pickle.dumps(report))) == repr(report)


@pytest.mark.parametrize("groups", [None, np.arange(300) // 5])
def test_the_jackknife_agrees_with_exact_influences(data, groups):
    X, y = data[0], data[1]["words"]
    scorer = metrics.make_scorer(metrics.accuracy_score)
    exact, plain = (
        quick(X, y, scoring=scoring, groups=groups, cv=3).table
        for scoring in (None, scorer)
    )
    assert plain["score"] == pytest.approx(exact["score"])
    assert plain["chance"] == pytest.approx(exact["chance"], abs=0.01)
    widths = [table["score_high"] - table["score_low"] for table in (exact, plain)]
    assert widths[1] == pytest.approx(widths[0], rel=0.4)


class NegMeanError(Metric):
    name = "neg_mean_error"
    for_classes = False

    def score(self, truth, outputs, weights):
        return -np.average(np.abs(truth - outputs), weights=weights)


@pytest.mark.parametrize("scoring", [NegMeanError(), "neg_mean_squared_error"], ids=str)
@settings(max_examples=3)
@given(st.sampled_from([1e-7, 1e-3, 1e9]))
def test_rescaling_the_target_changes_no_verdict(scoring, factor):
    rng = np.random.default_rng(0)
    X, noise, *twins = rng.normal(size=(5, 200, 4))
    y = X[:, 0] + rng.normal(size=200) / 3
    options = {"scoring": scoring, "random_layers": [[t, t] for t in twins], "cv": 2}
    plain, scaled = (quick([X, noise], y * f, **options) for f in (1, factor))
    assert plain.table["learned"].tolist() == [True, False]
    for name in ("verdict", "readable", "learned", "best"):
        assert_array_equal(scaled.table[name], plain.table[name])
    ratio = scaled.table["score"][0] / plain.table["score"][0]
    for name in ("chance", "score_low", "gain_low"):
        assert_allclose(scaled.table[name], ratio * plain.table[name], rtol=1e-5)
    assert "0.000 [" not in repr(scaled)


@pytest.mark.parametrize(
    ("scoring", "error", "words"),
    [
        (metrics.mean_squared_error, TypeError, "make_scorer"),
        (skrep.cka_scorer, TypeError, "uses only"),
        (metrics.make_scorer(metrics.mean_squared_error), ValueError, "Higher must"),
        ("matthews_corrcoef", ValueError, "is for classes"),
        (NegMeanError, ValueError, "an instance of Metric"),
    ],
)
def test_a_scorer_that_cannot_serve_is_refused(data, scoring, error, words):
    with pytest.raises(error, match=words):
        quick(data[0], data[1]["quantity"], scoring=scoring)


@pytest.mark.slow
def test_scorers_reach_every_study(data):
    X, y = data[0], data[1]["words"]
    options = {"scoring": "matthews_corrcoef", "random_state": 0}
    head = RidgeProbeClassifier().fit(X, y)
    expected = metrics.matthews_corrcoef(y, head.predict(X))
    control = skrep.ControlTaskProbe(RidgeProbeClassifier(), **options).fit(X, y)
    assert control.evaluate(X, y).task_score == pytest.approx(expected)
    erased = skrep.erasure_test(head, X, y, y, cv=2, n_controls=3, **options)
    assert erased.score == pytest.approx(expected, abs=0.02)
    assert skrep.pca_probe_curve(X, y, cv=2, **options).scores[-1] > 0.6
    transfer = skrep.probe_transfer(X, y, np.arange(300) % 2, **options)
    assert transfer.table["readable"].all()
    audit = skrep.audit(X, y, cv=2, n_controls=0, **options)
    assert "matthews_corrcoef 0." in audit.findings[0]


@settings(max_examples=15)
@given(st.integers(0, 999), st.sampled_from([0.01, 0.1, 0.29]))
def test_recall_at_fpr_is_a_point_of_the_roc_curve(seed, fpr):
    rng = np.random.default_rng(seed)
    y = np.arange(150) >= 100
    X = np.round(rng.normal(size=(150, 1)) + 2 * y[:, None], 1)  # with ties
    probe = RidgeProbeClassifier().fit(X, y)
    rates, recalls, _ = metrics.roc_curve(y, X[:, 0], drop_intermediate=False)
    assert recall_at_fpr(fpr)(probe, X, y) == pytest.approx(recalls[rates <= fpr].max())


def test_recall_at_fpr_knows_chance_and_too_few_negatives(data, rng):
    X, y = data[0], data[1]["words"]
    metric = recall_at_fpr(0.1, pos_label="yes")
    report = quick(X, y, scoring=metric, probe=RidgeProbeClassifier(), n_controls=200)
    expected = cross_val_score(RidgeProbeClassifier(), X, y, scoring=metric, cv=CV)
    assert report.table["score"] == pytest.approx(expected.mean())
    assert report.chance == pytest.approx(report.table["control_score"], abs=0.01)
    with pytest.warns(SkrepWarning, match="cannot show a false positive rate of 0.01"):
        quick(X, y == "yes", scoring=recall_at_fpr(0.01))
    with pytest.raises(ValueError, match="pos_label=1"):
        quick(X, y, scoring=recall_at_fpr(0.1))


def test_a_distance_can_be_declared(rng):
    A, noise = rng.normal(size=(2, 60, 4))
    layers = {"noise": noise, "near": A + noise / 5}
    options = {"n_permutations": 19, "random_state": 0}

    def distance(a, b):
        return skrep.procrustes_distance(a, b)

    measure = make_measure(distance, greater_is_alike=False)
    declared = similarity_matrix(A, layers, measure=measure, **options)
    built_in = similarity_matrix(A, layers, measure="procrustes_distance", **options)
    assert declared.matches == {"0": "near"}
    assert_allclose(
        [declared.chance, declared.pvalues], [built_in.chance, built_in.pvalues]
    )
    assert skrep.compare_similarity(A, *layers.values(), measure=measure).closer == "B"
    with pytest.raises(ValueError, match="greater_is_alike=False"):
        similarity_matrix(A, layers, measure=distance, **options)


def test_a_measure_that_prepares_a_gram_matrix_is_shuffled_rightly(rng):
    class GramCosine(Measure):
        lowest, highest = 0, 1

        def prepare(self, layer, name):
            centred = layer - layer.mean(axis=0)
            return centred @ centred.T / np.linalg.norm(centred.T @ centred)

        def compare(self, a, b):
            return (a * b).sum()

    A, B = rng.normal(size=(2, 40, 6))
    custom, built_in = (
        similarity_matrix(A, A + B, measure=m, n_permutations=199, random_state=0)
        for m in (GramCosine(), "linear_cka")
    )
    assert_allclose([custom.values, custom.low], [built_in.values, built_in.low])
    assert_allclose(custom.chance, built_in.chance, rtol=0.05)


@pytest.mark.parametrize("measure", ["linear_cka", "debiased_cka", "mean_cca"])
@pytest.mark.parametrize("is_swapped", [False, True])
def test_both_permutation_tests_exchange_unequal_groups(rng, measure, is_swapped):
    groups = np.repeat(np.arange(12), np.arange(2, 14))
    B = rng.normal(size=(12, 3))[groups]
    pair = (B + rng.normal(size=B.shape) / 3, B)[:: -1 if is_swapped else 1]
    options = {"groups": groups, "n_permutations": 39, "random_state": 0}
    matrix = similarity_matrix(*pair, measure=measure, confidence=None, **options)
    assert (
        matrix.pvalues == skrep.cka_permutation_test(*pair, **options).pvalue == 0.025
    )


def test_an_edit_of_ones_own_is_fitted_by_fold_and_has_controls_of_its_size(rng):
    torch = pytest.importorskip("torch")
    seen = []

    class Shift(Edit):
        name = "shift"

        def fit(self, X, concept):
            seen.append(len(X))
            self.gap = torch.tensor(X[concept].mean(0) - X[~concept].mean(0))
            return self

        def apply(self, units, rows):
            signs = torch.tensor(np.where(y[rows], -1.0, 1.0))
            return units + signs[:, None, None] * self.gap

    X = rng.normal(size=(200, 8))
    y = X[:, 0] > 0
    lengths = []

    def output(out, rows):
        lengths.extend(np.linalg.norm(out.numpy() - X[rows], axis=1).round(4))
        return out[:, 0] > 0

    model = torch.nn.Sequential(torch.nn.Identity())
    options = {"output": output, "cv": 2, "random_state": 0}
    shifted = skrep.intervention_test(model, X, y, method=Shift(), **options)
    assert seen == [100, 100]
    assert len(set(lengths)) == 3  # no edit, and one size for each fold
    swap = skrep.intervention_test(model, X, y, method="swap", **options)
    assert shifted.table["edited_score"] == pytest.approx(
        swap.table["edited_score"], abs=0.02
    )
    assert shifted.table["used"].all()
    assert shifted.method == "shift"
    with skrep.intervene(model, "0", Shift().fit(X, y)):
        assert ((model(torch.tensor(X))[:, 0] > 0).numpy() != y).mean() > 0.8


@pytest.mark.parametrize("study", ["probe_layers", "describe_layers"])
def test_pairs_as_names_give_a_map(data, pyplot, study):
    X, y = data[0], data[1]["three"]
    layers = {
        (f"h{i}", np.int64(j)): X[:, : 1 + i + j] for i in range(2) for j in range(3)
    }
    report = getattr(skrep, study)(layers, y)
    assert report.table["layer"][1] == "('h0', 1)"
    assert report.table["row"].tolist() == ["h0"] * 3 + ["h1"] * 3
    assert report.table["column"].tolist() == [0, 1, 2] * 2
    ax = np.ravel(report.plot())[0]
    values = report.table.get("score", report.table.get("effective_rank"))
    assert_allclose(ax.images[0].get_array(), values.reshape(2, 3))
    ax.figure.canvas.draw()


@pytest.mark.parametrize(("n_layers", "n_targets"), [(4, 300), (150, 1)])
def test_hundreds_of_rows_fit_one_screen(rng, pyplot, n_layers, n_targets):
    layers = list(rng.normal(size=(n_layers, 60, 2)))
    y = layers[0][:, :1] + rng.normal(size=(60, n_targets)) / 2
    with config_context(silence="all"):
        report = quick(layers, y, cv=2, n_controls=0)
    lines = repr(report).splitlines()
    assert len(lines) < 40
    assert max(map(len, lines)) < 120
    assert f"{report.table['score'].max():.3f}" in repr(report)
    assert report.plot().figure.get_size_inches().max() < 8
    assert len(repr(report.compare("0", "1")).splitlines()) < 40


@pytest.mark.parametrize("kind", ["constant", "missing", "constant in a fold"])
def test_one_target_without_a_score_spares_the_others(data, pyplot, kind):
    X, good = data[0], data[1]["quantity"]
    bad = {
        "constant": np.full(300, 14.62),
        "missing": np.full(300, np.nan),
        "constant in a fold": 1.5 * (np.arange(300) == 0),
    }[kind]
    y = {"bad": bad, "good": good}
    options = {"cv": CV, "missing": "drop", "random_state": 0}
    with pytest.warns(SkrepWarning, match="Target 'bad' .* Its scores are NaN"):
        report = probe_layers([X, -X], y, **options)
    alone = probe_layers([X, -X], good, **options).table
    assert report.table["verdict"][::2].tolist() == ["undefined"] * 2
    assert np.isnan(report.table["score"][::2]).all()
    assert_allclose(report.table["score_low"][1::2], alone["score_low"])
    assert np.isnan(report.compare("0", "1").table["low"]).tolist() == [True, False]
    with config_context(silence="all"):
        transfer = skrep.probe_transfer(X, y, np.arange(300) % 2, **options)
        curve = skrep.pca_probe_curve(X, y, **options)
        audit = skrep.audit(X, y, **options)
    assert np.isnan(transfer.table["score"]).tolist() == [True] * 4 + [False] * 4
    assert np.isnan(curve.scores[0]).tolist() == [True, False]
    assert audit.findings[0] == "bad could not be scored."
    for result in (report, transfer, curve):
        assert "good" in repr(result)
        np.ravel(result.plot())[0].figure.canvas.draw()


@pytest.mark.parametrize("n_missing", [1, 2, 4])
@pytest.mark.parametrize("target", ["words", "quantity"])
def test_a_few_missing_labels_give_no_warning(data, target, n_missing):
    y = data[1][target].astype(object)
    y[:n_missing] = None
    with warnings.catch_warnings(action="error"):
        report = probe_layers(data[0], y, missing="drop", n_controls=0)
    assert report.table["n_test"] == 300 - n_missing


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["multiprocessing", "loky", "threading"])
def test_every_backend_gives_the_result(data, backend):
    X, y = data[0], data[1]["three"]
    layers = [X, X[:, :2], X[:, 2:]]

    def study(n_jobs):
        options = {"n_jobs": n_jobs, "random_state": 0}
        return [
            probe_layers(layers, y, inputs=X, **options).table["gain"],
            skrep.describe_layers(layers, y, **options).table["collapse"],
            similarity_matrix(layers, measure="svcca", **options).pvalues[0],
        ]

    with parallel_config(backend=backend):
        assert_allclose(study(2), study(1))


@pytest.mark.parametrize("dtype", ["Float64", "Float32"])
def test_nullable_frames_reach_a_model(rng, dtype):
    torch, pandas = pytest.importorskip("torch"), pytest.importorskip("pandas")
    X = rng.integers(-9, 9, size=(100, 3)) / 4
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh())

    def study(inputs):
        options = {"cv": 2, "n_controls": 1, "random_state": 0}
        with config_context(silence="all"):
            audit = skrep.audit_model(model, inputs, X[:, 0], n_twins=0, **options)
            used = skrep.intervention_test(
                model, inputs, X[:, 0], output=lambda out: out[:, 0], **options
            )
        return [audit.table["score"], audit.table["input_score"], used.table["effect"]]

    frame = pandas.DataFrame(X).astype(dtype)
    assert_allclose(study(frame), study(X))
    frame.iloc[3, 1] = None
    with pytest.raises(TypeError, match="missing values"):
        study(frame)


def test_cautions_are_silenced_by_code_and_kept(data):
    X, y = data[0], data[1]["three"].astype(float)
    with config_context(silence=["floats_as_quantity"]):
        (caution,) = quick(X, y).cautions
    assert pickle.loads(pickle.dumps(caution)).code == "floats_as_quantity"
    with config_context(silence="copies"), pytest.warns(SkrepWarning) as caught:
        quick(X, y)
    assert caught[0].message.args[0].code == caution.code


def test_each_code_is_worded_once_and_is_in_the_manual():
    root = Path(skrep.__file__).parent
    codes = [
        node.args[0].value
        for path in root.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Call)
        and re.search(r"(^Caution|\._note)$", ast.unparse(node.func))
        and isinstance(node.args[0], ast.Constant)
    ]
    page = (Path(__file__).parents[1] / "docs/cautions.md").read_text("utf-8")
    assert sorted(codes) == sorted(re.findall(r"^\| `(\w+)` \|", page, re.M))


def test_a_report_of_ones_own(pyplot):
    table = {"layer": list("ab"), "value": [1.0, 2], "low": [0.5, 1], "high": [2, 3.0]}
    caution = Caution("mine", "Take care.")
    report = Report(table | {"untrained": [0.1, 0.2]}, cautions=[caution])
    assert "b      2.000 [1.000, 3.000]      0.200" in repr(report)
    assert repr(report).endswith("Caution: Take care.")
    assert [line.get_label() for line in report.plot().lines][1] == "untrained"
    with pytest.raises(ValueError, match="one length"):
        Report({"a": [1], "b": [1, 2]})


def test_a_report_is_drawn_as_it_says(pyplot):
    table = {"layer": list("aabb"), "size": [1.0, 2, 1, 2], "score": [1.0, 2, 3, 5]}
    lines = Report(table, kind="lines", x="size").plot().lines
    assert [line.get_ydata().tolist() for line in lines] == [[1, 2], [3, 5]]
    cells = {"row": list("aabb"), "column": list("cdcd"), "score": table["score"]}
    assert Report(cells, kind="map").plot().images[0].get_array().tolist() == [
        [1, 2],
        [3, 5],
    ]
    assert not Report(cells).plot().images
    with pytest.raises(ValueError, match="needs x to name a column"):
        Report(table, kind="lines")
    with pytest.raises(ValueError, match="needs a column 'row'"):
        Report(table, kind="map")


@pytest.mark.parametrize(
    ("names", "joined"),
    [
        (["bert", "gpt", "t5"], []),
        (["resnet18", "resnet34", "resnet50"], []),
        (["gpt2", "gpt3", "pythia-70m", "pythia-160m"], []),
        (["hidden_0", "hidden_4", "hidden_8"], [(0, 1), (1, 2)]),
        (["1", "3", "conv1", "conv2"], [(0, 1), (2, 3)]),
        (["h.9", "h.10", "h.11"], [(0, 1), (1, 2)]),
        (["bert.0", "bert.1", "gpt.0", "gpt.1"], [(0, 1), (2, 3)]),
    ],
)
def test_only_layers_that_count_up_are_joined_by_a_line(names, joined, rng, pyplot):
    X = rng.normal(size=(60, 2))
    layers = {name: X + rng.normal(size=X.shape) for name in names}
    line = probe_layers(layers, X[:, 0] > 0, random_state=0).plot().lines[0]
    x = line.get_xdata() if line.get_linestyle() == "-" else []
    assert [pair for pair in pairwise(x) if not np.isnan(pair).any()] == joined
    assert (line.get_label() == "this network") == bool(joined)


def test_a_map_of_heads_is_labelled_by_numbers_under_one_pattern(pyplot):
    rows = [f"model.layers.{i}.self_attn.o_proj:input" for i in (9, 9, 10, 10)]
    cells = {"row": rows, "column": [0, 1, 0, 1], "score": [1.0, 2, 3, 5]}
    ax = Report(cells, kind="map").plot()
    assert [label.get_text() for label in ax.get_yticklabels()] == ["9", "10"]
    assert ax.get_ylabel() == "model.layers.*.self_attn.o_proj:input"


def test_a_screened_map_prints_its_patches_largest_first():
    torch = pytest.importorskip("torch")
    inputs, noise = torch.randn(2, 20, 12, 2, generator=torch.manual_seed(0))
    report = skrep.patching_test(
        torch.nn.Sequential(torch.nn.Identity()),
        inputs,
        noise + 3,
        output=lambda out: out[:, 7, 0] + out[:, 2, 0] / 2,
        layout="batch,position,unit",
        layers="0",
        screen=2,
        random_state=0,
    )
    rows = repr(report).split("\n\n")[0].splitlines()[2:]
    assert len(report.table["layer"]) == 12
    assert len(rows) == 4
    assert [row.split()[1] for row in rows[:2]] == ["7", "2"]


def test_a_printed_table_tells_strong_faint_and_absent_apart(rng):
    y = rng.integers(2, size=20_000)
    strong, faint, noise = rng.normal(size=(3, len(y))) + np.outer([2.4, 0.11, 0], y)
    layers = {"strong": strong, "faint": faint, "noise": noise}
    report = probe_layers(layers, y, scoring="roc_auc", random_state=0)
    assert report.table["verdict"].tolist() == ["no baseline"] * 2 + ["at chance"]
    words = [line.split("  ")[-1].strip() for line in repr(report).splitlines()[2:5]]
    assert words == ["readable", "faintly readable", "at chance"]

    nothing = probe_layers(
        {"a": noise[:200], "b": noise[-200:]}, y[:200], random_state=0
    )
    assert nothing.table["best"].all()
    assert "yes" not in repr(nothing)


def test_every_public_class_has_its_source_and_every_result_is_a_report():
    for name in skrep.__all__:
        if inspect.isclass(thing := getattr(skrep, name)):
            assert f"class {name}" in inspect.getsource(thing)
            assert issubclass(thing, Report) >= hasattr(thing, "__dataclass_fields__")


def test_a_subclass_pickles_and_is_fitted_as_it_says(data):
    X, y = data[0], data[1]["quantity"]
    assert type(pickle.loads(pickle.dumps(Backwards()))) is Backwards
    groups = np.arange(300) // 3
    report = quick(X, y, probe=Backwards(), groups=groups, cv=GroupKFold(2))
    assert report.table["score"] < -1


class Backwards(RidgeProbe):
    def predict(self, X):
        return -super().predict(X)


def test_a_rare_class_keeps_a_jackknife_interval_wide(rng):
    y = np.arange(200) < 8
    X = rng.normal(size=(200, 1)) + 1.5 * y[:, None]
    for seed in range(4):
        table = probe_layers(
            X, y, scoring=recall_at_fpr(0.1), cv=4, n_controls=0, random_state=seed
        ).table
        wilson = binomtest(round(8 * table["score"][0]), 8).proportion_ci(
            method="wilson"
        )
        assert table["score_low"] <= wilson.low + 0.01
        assert table["score_high"] >= wilson.high - 0.01


def test_scorers_that_fall_back_on_a_number_are_noticed(data):
    X, y = data[0], data[1]["words"] == "yes"
    with pytest.raises(ValueError, match="larger folds"):
        quick(X[:20], y[:20], scoring="matthews_corrcoef", cv=KFold(20))
    with pytest.warns(SkrepWarning, match="a constant guess has a perfect recall"):
        quick(X, y, scoring="recall")
    assert quick(X, y, scoring="positive_likelihood_ratio").table["score"] > 3
