"""Released programs keep working, and what they stored keeps opening."""

import inspect
import io
import json
import pickle
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import skrep

HERE = Path(__file__).parent
RECORD = runpy.run_path(str(HERE / "record.py"))
RECORDED, CURRENT = (
    json.loads((HERE / "signatures.json").read_text()),
    RECORD["signatures"](),
)
STORE = runpy.run_path(str(HERE / "store.py"))
FIXTURES = sorted(path.parent.name for path in HERE.glob("v*/objects.pickle"))


@pytest.mark.parametrize("name", sorted(RECORDED | CURRENT))
def test_signatures_are_as_recorded(name):
    old, new = RECORDED[name], CURRENT[name]
    assert sorted(old) == sorted(new), "record what is new, and keep what is old"
    assert [p for p in old if p[0] != "*"] == [p for p in new if p[0] != "*"]


def test_the_api_reference_lists_every_name():
    listed = re.findall(
        r"^   (\w+)", (HERE.parents[1] / "docs/api.rst").read_text(), re.M
    )
    assert sorted(listed) == sorted(skrep.__all__)


def load(fixture):
    stored = pickle.loads((HERE / fixture / "objects.pickle").read_bytes())
    if fixture == "v1":
        X, y, estimators, results = stored
        estimators = [(estimator, {}) for estimator in estimators]
        stored = {"X": X, "y": y, "estimators": estimators, "results": results}
    return stored, json.loads((HERE / fixture / "attributes.json").read_text())


def assert_holds(found, expected):
    """Every stored attribute must be there, unchanged. New ones may have joined it."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_holds(found[key], value)
    elif isinstance(expected, list):
        for item, value in zip(found, expected, strict=True):
            assert_holds(item, value)
    else:
        assert_equal(found, expected)


@pytest.mark.parametrize("fixture", FIXTURES)
@pytest.mark.parametrize("stored_again", [False, True])
def test_stored_objects_open_whole(fixture, stored_again):
    stored, expected = load(fixture)
    if stored_again:
        stored = pickle.loads(pickle.dumps(stored))
    estimators = [estimator for estimator, _ in stored["estimators"]]
    assert_holds(STORE["attributes"](estimators), expected["estimators"])
    assert_holds(STORE["attributes"](stored["results"]), expected["results"])
    uses = zip(stored["estimators"], expected["uses"], strict=True)
    for (estimator, metadata), values in uses:
        assert clone(estimator).get_params().keys() == estimator.get_params().keys()
        if fixture < "v5" and "groups" in metadata and estimator.control == "shuffle":
            # Its control leaked with such groups, so it predicts and gives no score.
            with pytest.raises(NotFittedError, match="Fit it again"):
                estimator.score(stored["X"], stored["y"], **metadata)
            assert_allclose(estimator.predict(stored["X"][:3]), values[:-1], atol=1e-9)
            estimator.fit(stored["X"], stored["y"], **metadata)
            assert np.isfinite(estimator.score(stored["X"], stored["y"], **metadata))
            continue
        found = STORE["use"](estimator, stored["X"], stored["y"], **metadata)
        assert_allclose(found, values, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("fixture", FIXTURES)
def test_stored_results_still_print_and_plot(fixture, pyplot):
    pytest.importorskip("pandas")
    for result in load(fixture)[0]["results"]:
        assert re.search(r"\d", repr(result))
        for method in ["plot", "to_frame", "_repr_html_"]:
            if hasattr(result, method):
                assert getattr(result, method)() is not None
        pyplot.close("all")


@pytest.mark.parametrize("fixture", FIXTURES)
def test_stored_layers_open(fixture):
    stored, _ = load(fixture)
    net, _ = stored["estimators"][0]
    layers = skrep.load_layers(HERE / fixture / "layers")
    assert list(layers) == ["hidden_1", "hidden_2"]
    assert_allclose(layers["hidden_2"], net.transform(stored["X"]), atol=1e-12)


def test_stored_sequences_open():
    (layer,) = skrep.load_layers(HERE / "v5/sequences").values()
    assert [tokens.tolist() for tokens in layer] == [[[0], [1]], [[3], [4], [5]]]


@pytest.mark.parametrize("fixture", sorted(set(FIXTURES) - {"v1"}))
def test_a_fixture_has_every_class_and_name_of_its_release(fixture):
    stored, _ = load(fixture)
    objects = [
        *(estimator for estimator, _ in stored["estimators"]),
        *stored["results"],
        *stored.get("parts", ()),
    ]
    classes = {thing for thing in stored["names"].values() if inspect.isclass(thing)}
    without_state = {skrep.SkrepWarning, skrep.Edit, skrep.Measure, skrep.Metric}
    assert (
        classes - {type(thing) for thing in objects} - {skrep.Caution} <= without_state
    )
    for name, thing in stored["names"].items():
        current = getattr(skrep, name)
        assert thing is current or type(thing) is type(skrep.selectivity_scorer)


class PathRecorder(pickle.Unpickler):
    def find_class(self, module, name):
        self.paths.add(module)
        return super().find_class(module, name)


@pytest.mark.parametrize("fixture", FIXTURES)
def test_new_pickles_name_only_public_paths(fixture):
    stored, _ = load(fixture)
    # A bare class is named by the module that defines it. The fixtures hold those too.
    names = stored.get("names", {})
    stored["names"] = [
        skrep.cka_scorer,
        *(t for t in names.values() if not inspect.isclass(t)),
    ]
    recorder = PathRecorder(io.BytesIO(pickle.dumps(stored)))
    recorder.paths = set()
    recorder.load()
    paths = {path for path in recorder.paths if path.startswith("skrep")}
    assert paths == {"skrep", "skrep.stored"}


@pytest.mark.parametrize("fixture", FIXTURES)
def test_state_from_a_later_release_is_refused(fixture):
    stored, _ = load(fixture)
    for thing in [*(pair[0] for pair in stored["estimators"]), *stored["results"]]:
        state = thing.__getstate__()
        state["_skrep_version"] += 1
        with pytest.raises(ValueError, match="Upgrade skrep"):
            thing.__setstate__(state)


@pytest.mark.slow
def test_an_old_pickle_opens_before_skrep_is_imported():
    code = "import pickle, sys; pickle.load(open(sys.argv[1], 'rb'))"
    path = HERE / "v1_complete/objects.pickle"
    subprocess.run([sys.executable, "-c", code, path], check=True)


def test_stored_plain_reports_keep_their_attributes_and_plots(pyplot):
    *_, patching, steering, curve, runs, reference = load("v4")[0]["results"]
    assert patching.chance == 0
    assert patching.input_output == patching.settings["input_output"]
    assert patching.plot().images
    assert np.ravel(steering.plot())[0].get_xlabel() == "strength"
    assert curve.plot().get_xscale() == "log"
    assert runs.chance.tolist() == runs.table["chance"].tolist()
    assert reference.ceiling[0] < reference.ceiling[1]
    assert [band.get_label() for band in reference.plot().patches] == ["noise ceiling"]


def test_a_stored_report_still_compares_and_predicts():
    stored, _ = load("v2")
    report, differences, classes, *_ = stored["results"]
    compared = report.compare("hidden_1", "hidden_2").table
    for column in ("difference", "low", "high"):
        assert_allclose(compared[column], differences.table[column], atol=1e-9)
    assert_equal(report.per_class().table["f1"], classes.table["f1"])
    layer = skrep.load_layers(HERE / "v2/layers")["hidden_1"]
    assert set(report.get_probe("hidden_1", "class").predict(layer)) <= set("abc")
    with pytest.raises(ValueError, match="Run probe_layers again"):
        load("v1_complete")[0]["results"][1].compare("hidden_1", "hidden_2")


@pytest.mark.parametrize("fixture", FIXTURES)
def test_every_result_has_a_frame_a_notebook_form_and_a_chance_level(fixture, pyplot):
    pytest.importorskip("pandas")
    # These hold no score that guessing could reach.
    without_chance = (skrep.LayerList, skrep.MovedPoints, skrep.RateHistory)
    for result in load(fixture)[0]["results"]:
        assert len(result.to_frame())
        assert "<table>" in result._repr_html_()
        assert hasattr(result, "chance") != isinstance(result, without_chance)
