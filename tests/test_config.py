import subprocess
import sys
from contextlib import suppress
from unittest.mock import patch

import numpy as np
import pytest
from numpy.testing import assert_allclose

import skrep
from skrep import config_context, get_config, probe_layers, set_config
from skrep._core import _device, _memory
from skrep._study._sweep import run_jobs


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_settings_nest_and_come_back(monkeypatch):
    monkeypatch.setenv("SKREP_MEMORY_GIB", "3")
    with config_context(memory_gib=5):
        with suppress(KeyError), config_context(memory_gib=1):
            set_config(memory_gib=2)
            assert get_config()["memory_gib"] == 2
            raise KeyError
        with config_context(device="numpy"):
            assert get_config() == {"device": "numpy", "memory_gib": 5, "silence": ()}
    assert get_config()["memory_gib"] == 3
    for bad in (0, "8", np.nan, True):
        with pytest.raises(ValueError, match="memory_gib must be"):
            set_config(memory_gib=bad)


@pytest.mark.slow
@pytest.mark.parametrize("require", ["sharedmem", None])
def test_settings_reach_the_workers_and_what_feeds_them(require):
    def report(when_drawn):
        return when_drawn, skrep.get_config()["memory_gib"]

    with config_context(memory_gib=1.5):
        arguments = ((get_config()["memory_gib"],) for _ in range(6))
        assert set(run_jobs(report, arguments, 2, require)) == {(1.5, 1.5)}


def test_the_limit_refuses_a_job(rng):
    X = rng.normal(size=(600, 500))
    with (
        config_context(memory_gib=0.001),
        pytest.raises(MemoryError, match="set_config"),
    ):
        probe_layers(X, X[:, 0])


@pytest.mark.parametrize("name", ["cuda:99", "meta", "abacus"])
def test_a_missing_device_is_an_error_at_once(torch, name):
    before = get_config()
    with pytest.raises(ValueError, match=f"device '{name}' is not available"):
        set_config(device=name, memory_gib=1)
    assert get_config() == before


def test_a_job_too_large_for_the_device_is_refused(torch, rng):
    X = rng.normal(size=(600, 500))
    with (
        patch.object(_memory, "free_memory", lambda device: 1e6 if device else np.inf),
        config_context(device="cpu"),
        pytest.raises(MemoryError, match="the device 'cpu' has"),
    ):
        probe_layers(X, X[:, 0])


def study(X, y):
    groups = np.arange(len(X)) // 2
    logistic = skrep.LogisticProbe()
    return [
        probe_layers(X, X[:, 0] + y, groups=groups, random_state=0).table["score"],
        probe_layers(
            X, y, probe=logistic, scoring="roc_auc", n_controls=1, random_state=0
        ).table["score"],
        skrep.RidgeProbe().fit(X, y).predict(X[:5]),
        skrep.LogisticProbeCV([0.1, 1]).fit(X, y).predict_proba(X[:5]),
        skrep.cka_matrix([X, X[:, :3]]).values,
        skrep.similarity_matrix(X, X[:, :3], n_permutations=3, random_state=0).low,
        skrep.nn_error(X, y, groups=groups).error,
    ]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*edge of its grid")
@pytest.mark.parametrize(
    ("shape", "dtype"), [((90, 5), "f8"), ((60, 200), "f4"), ((9000, 150), "f2")]
)
@pytest.mark.parametrize("has_float64", [True, False])
def test_a_device_gives_what_numpy_does(torch, rng, shape, dtype, has_float64):
    X = rng.normal(size=shape).astype(dtype)
    y = np.digitize(X[:, 1] + rng.normal(size=len(X)), [-0.5, 0.5])
    with config_context(device="numpy"):
        expected = study(X, y)
    with (
        config_context(device=torch.device("cpu")),
        patch.object(_device, "has_float64", return_value=has_float64),
        patch.object(_device, "_new_tensor", wraps=_device._new_tensor) as moved,
        torch.autocast("cpu"),
    ):
        found = study(X, y)
    for on_device, other in zip(found, expected, strict=True):
        assert isinstance(on_device, np.ndarray)
        assert_allclose(on_device, other, atol=1e-7 if dtype == "f8" else 1e-4)
    assert moved.called == has_float64  # a device without it is not used


@pytest.mark.slow
@pytest.mark.parametrize("switches", ["common", "common and old", "per backend"])
def test_products_keep_full_precision_and_the_users_settings(torch, switches):
    if switches == "per backend" and not hasattr(torch.backends, "fp32_precision"):
        pytest.skip("torch < 2.9")
    common = "torch.set_float32_matmul_precision('medium')"
    setting, check = {
        "common": (common, "torch.get_float32_matmul_precision() == 'medium'"),
        "common and old": (
            f"{common}; torch.backends.cuda.matmul.allow_tf32 = True",
            "torch.backends.cuda.matmul.allow_tf32",
        ),
        "per backend": (
            "torch.backends.fp32_precision = 'tf32'",
            "torch.backends.cuda.matmul.fp32_precision == 'tf32'",
        ),
    }[switches]
    code = f"""
import torch, skrep
from unittest.mock import patch
{setting}
A, B = torch.randn(2, 300, 100)
seen = set()
multiply = torch.Tensor.__matmul__
def spy(a, b):
    seen.add(a.dtype)
    return multiply(a, b)
with patch.object(torch.Tensor, "__matmul__", spy):
    found = skrep.linear_cka(A, B)
assert abs(found - skrep.linear_cka(A.double().numpy(), B.double().numpy())) < 1e-6
assert seen == {{torch.float64}}, seen
assert {check}
"""
    # The switches cannot be put back, so they are thrown in another process.
    subprocess.run([sys.executable, "-c", code], check=True)


def test_threads_leave_the_users_precision_as_it_was(rng):
    torch = pytest.importorskip("torch")
    layers = list(rng.normal(size=(6, 500, 100)).astype("f4"))
    try:
        torch.set_float32_matmul_precision("high")
        with skrep.config_context(device="cpu"):
            skrep.similarity_matrix(layers, n_permutations=19, n_jobs=2)
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("width", [1, 3, 12])
def test_narrow_products_on_a_device_keep_their_digits(torch, rng, width):
    A = (rng.normal(size=(30_000, 12)) + 1e4).astype(np.float32)
    B = A[:, :width].copy()
    exact = skrep.linear_cka(A.astype(float), B.astype(float))
    with config_context(device="cpu"):
        assert skrep.linear_cka(A, B) == pytest.approx(exact, abs=1e-6)
