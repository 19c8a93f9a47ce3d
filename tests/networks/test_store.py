import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from skrep import RandomReLUFeatures, extract_layers, load_layers
from skrep.networks._draft import Job, Output
from skrep.networks._store import collect

X = np.random.default_rng(0).normal(size=(10, 3))
NET = RandomReLUFeatures([4, 2], random_state=0).fit(X)


def store(layers, folder):
    return collect(lambda: [Job(lambda: Output(layers))], 10, folder, None)[0]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_round_trip_and_replacement(tmp_path):
    (tmp_path / "notes.npy").write_text("mine")
    extract_layers(NET, X, out=tmp_path, batch_size=3, dtype="float16")
    for name, layer in extract_layers(NET, X).items():
        assert_array_equal(load_layers(tmp_path)[name], layer.astype("float16"))
    layers = extract_layers(NET, X[:4], layers="*_2", out=str(tmp_path))
    assert list(layers) == ["hidden_2"]
    assert isinstance(layers["hidden_2"], np.memmap)
    assert len(contents(tmp_path)) == 3


def test_a_name_is_not_a_path(tmp_path):
    names = ["../up", "/root", "a\0b", "A", "a", ""]
    assert list(store(dict.fromkeys(names, X), tmp_path / "in")) == names
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_an_interrupted_run_changes_nothing(tmp_path):
    def batches():
        yield Job(lambda: Output({"h": X[:5]}))
        raise KeyboardInterrupt

    extract_layers(NET, X, out=tmp_path)
    before = contents(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        collect(batches, 10, tmp_path, None)
    with pytest.raises(ValueError, match="too large for float16"):
        extract_layers(NET, X * 1e6, out=tmp_path, dtype="float16")
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_a_killed_run_never_looks_complete(tmp_path):
    code = """
import os, sys, numpy
from skrep.networks._store import Job, Output, collect
def batches():
    yield Job(lambda: Output({"h": numpy.ones((5, 2))}))
    os._exit(1)
collect(batches, 10, sys.argv[1], None)
"""
    subprocess.run([sys.executable, "-c", code, tmp_path], check=False)
    assert len(contents(tmp_path)) == 1
    with pytest.raises(FileNotFoundError, match="no extraction has finished"):
        load_layers(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "upgrade skrep"),
        ({"format": "other"}, "format is 'other'"),
        (
            {"layers": [{"name": "h", "file": "../x.npy", "shape": [1]}]},
            "of this folder",
        ),
    ],
)
def test_a_foreign_index_is_neither_read_nor_replaced(tmp_path, change, message):
    extract_layers(NET, X, out=tmp_path)
    index = tmp_path / "layers.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | change))
    before = contents(tmp_path)
    for call in (load_layers, lambda folder: extract_layers(NET, X, out=folder)):
        with pytest.raises(ValueError, match=message):
            call(tmp_path)
    assert contents(tmp_path) == before


def test_a_truncated_file_is_named_and_a_huge_job_refused(tmp_path, monkeypatch):
    extract_layers(NET, X, out=tmp_path)
    path = next(tmp_path.glob("*001.npy"))
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(ValueError, match=r"'hidden_2' .* is damaged"):
        load_layers(tmp_path)
    monkeypatch.setenv("SKREP_MEMORY_GIB", "3e-7")
    with pytest.raises(MemoryError, match="out="):
        extract_layers(NET, X)


def test_each_of_two_writers_gets_its_own_layers(tmp_path, monkeypatch):
    swap = Path.replace

    def swap_and_be_overtaken(draft, index):
        monkeypatch.setattr(Path, "replace", swap)
        swap(draft, index)
        store({"h": 2 * X}, tmp_path)

    monkeypatch.setattr(Path, "replace", swap_and_be_overtaken)
    assert_array_equal(store({"h": X}, tmp_path)["h"], X)
    assert_array_equal(load_layers(tmp_path)["h"], 2 * X)


def edit_layers(change):
    def edit(data):
        index = json.loads(data)
        return json.dumps(index | {"layers": change(index["layers"])}).encode()

    return edit


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("*000.npy", lambda data: data.replace(b"<f8", b"<f4")),
        ("*000.npy", lambda data: data.replace(b"<f8", b"<i8")),
        ("*000.npy", lambda data: data.replace(b"}", b" ", 1)),
        ("*000.npy", lambda data: data[:3]),
        ("layers.json", edit_layers(lambda layers: [])),
        ("layers.json", edit_layers(lambda layers: layers[:1] * 2)),
        ("layers.json", lambda data: data[:40]),
        ("layers.json", lambda data: b"\xff\x00\x00"),
    ],
)
def test_damage_is_named_and_does_not_block_a_new_extraction(tmp_path, pattern, damage):
    extract_layers(NET, X, out=tmp_path)
    (path,) = tmp_path.glob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=path.name):
        load_layers(tmp_path)
    extract_layers(NET, X, out=tmp_path)
    assert_array_equal(load_layers(tmp_path)["hidden_2"], NET.transform(X))


def test_a_file_that_cannot_be_deleted_is_left(tmp_path, monkeypatch):
    def refuse(path, missing_ok=False):
        raise PermissionError("as Windows does for a mapped file")

    old = extract_layers(NET, X, out=tmp_path)
    monkeypatch.setattr(Path, "unlink", refuse)
    extract_layers(NET, 2 * X, out=tmp_path)
    assert_array_equal(load_layers(tmp_path)["hidden_2"], 2 * old["hidden_2"])
    with pytest.raises(ValueError, match="too large for float16"):
        extract_layers(
            NET,
            X * np.geomspace(1, 1e7, 10)[:, None],
            out=tmp_path,
            dtype="float16",
            batch_size=2,
        )
