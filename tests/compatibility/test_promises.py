"""Released programs keep working, and what they stored keeps opening."""

import json
import pickle
import re
import runpy
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import skrep

HERE = Path(__file__).parent
RECORD = runpy.run_path(str(HERE / "record.py"))
RECORDED, CURRENT = (
    json.loads((HERE / "signatures.json").read_text()),
    RECORD["signatures"](),
)
NUMBER = re.compile(r"-?\d+\.\d+")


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


@pytest.mark.parametrize("version", ["v1"])
def test_stored_objects_open_whole(version):
    folder = HERE / version
    X, y, estimators, results = pickle.loads((folder / "objects.pickle").read_bytes())
    expected = json.loads((folder / "expected.json").read_text())
    layers = skrep.load_layers(folder / "layers")
    assert list(layers) == ["hidden_1", "hidden_2"]
    assert_allclose(layers["hidden_2"], estimators[0].transform(X), atol=1e-12)
    for estimator, values in zip(estimators, expected["estimators"], strict=True):
        assert_allclose(RECORD["use"](estimator, X, y), values, atol=1e-9)
    for result, text in zip(results, expected["results"], strict=True):
        assert NUMBER.findall(repr(result)) == NUMBER.findall(text)
