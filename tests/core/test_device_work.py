"""How much a device is asked to do, counted on the CPU, and what it is left with."""

from collections import Counter
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import skrep
from skrep._core import _device
from skrep.probing.logistic._lbfgs import Descent

torch = pytest.importorskip("torch")
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.counts[function.overloadpacket.__name__] += 1
        return function(*args, **(kwargs or {}))


def test_wide_cka_takes_few_operations_and_copies(rng):
    layers = list(rng.standard_normal((4, 2000, 2048), dtype=np.float32))
    with skrep.config_context(device="cpu"), Counting() as mode:
        found = skrep.cka_matrix(layers).values
    # Each copy to the device makes a fresh tensor, and each copy back detaches one.
    assert mode.counts.total() < 1680
    assert mode.counts["lift_fresh"] + mode.counts["detach"] < 155
    with skrep.config_context(device="numpy"):
        assert_allclose(found, skrep.cka_matrix(layers).values, atol=1e-6)


@contextmanager
def copies(device="cpu"):
    """Yield the shape of each copy to the host, and of each copy to the device."""
    to_host, to_device = [], []
    as_numpy, as_tensor = torch.Tensor.numpy, _device._new_tensor

    def numpy(tensor, **options):
        assert options["force"]  # a GPU's tensors become arrays in no other way
        to_host.append(tuple(tensor.shape))
        return as_numpy(tensor, **options)

    def tensor(array, device):
        to_device.append(array.shape)
        return as_tensor(array, device)

    with (
        skrep.config_context(device=device),
        patch.object(torch.Tensor, "numpy", numpy),
        patch.object(_device, "_new_tensor", tensor),
    ):
        yield to_host, to_device


@pytest.mark.parametrize("n_classes", [2, 5])
def test_a_logistic_fit_waits_twice_in_each_step(rng, n_classes):
    X = rng.standard_normal((20_000, 96), dtype=np.float32)
    y = (X[:, :n_classes] + rng.normal(size=(len(X), n_classes))).argmax(axis=1)

    def count(alpha):
        with (
            patch.object(
                Descent, "report", autospec=True, side_effect=Descent.report
            ) as step,
            copies() as (to_host, _),
            Counting() as mode,
        ):
            skrep.LogisticProbe(alpha).fit(X, y)
        # Each copy to the device makes a fresh tensor, that of a NumPy index too.
        n_waits = len(to_host) + mode.counts["lift_fresh"]
        n_waits += mode.counts["_local_scalar_dense"]
        return np.array([step.call_count, n_waits])

    more_steps, more_waits = count(1e-3) - count(1e3)
    assert more_steps > 2
    assert more_waits == 2 * more_steps


def probed(X, y, **options):
    table = skrep.probe_layers(X, y, n_controls=1, random_state=0, **options).table
    return [table[column] for column in ("score", "control_score", "pvalue")]


def compared(X, **options):
    found = skrep.similarity_matrix([X, X[:, :9]], random_state=0, **options)
    return [found.values, found.low, found.pvalues]


JOBS = {
    "ridge": lambda X, y: probed(X, y),
    "a list": lambda X, y: probed([X, X.reshape(len(X), 4, -1)], y),
    "noise": lambda X, y: probed(X, np.roll(y, 7) + 0.5),
    "groups": lambda X, y: probed(X, y, groups=np.arange(len(y)) // 5),
    "twins": lambda X, y: probed(X, y, random_layers=[X[:, :9], X[:, 9:]]),
    "given": lambda X, y: probed(X, y, given=np.cos(np.arange(len(y)))),
    "logistic": lambda X, y: probed(X, y, probe=skrep.LogisticProbe()),
    "estimator": lambda X, y: skrep.RidgeProbeCV().fit(X, y).predict(X),
    "mass mean": lambda X, y: skrep.MassMeanProbe().fit(X, y).decision_function(X),
    "linear_cka": lambda X, y: skrep.linear_cka(X, X[:, :9], debiased=True),
    "cka_matrix": lambda X, y: skrep.cka_matrix([X, X[:, :9]]).values,
    "similarity": lambda X, y: compared(X),
    "neighbours": lambda X, y: skrep.nn_error(X, y).error,
    "transfer": lambda X, y: skrep.probe_transfer(
        X, y, np.arange(len(y)) % 3, random_state=0
    ).table["score"],
}


@pytest.mark.filterwarnings("ignore::skrep.SkrepWarning")
@pytest.mark.parametrize("shape", [(12_000, 160), (300, 6000)], ids=["tall", "wide"])
@pytest.mark.parametrize("name", JOBS)
def test_layers_on_the_device_stay_there(rng, name, shape):
    latent = rng.normal(size=(shape[0], 12))
    X = (latent @ rng.normal(size=(12, shape[1])) + rng.normal(size=shape)).astype("f4")
    y = (latent[:, 0] + rng.normal(size=len(X)) > 0).astype(int)
    with skrep.config_context(device="numpy"):
        expected = JOBS[name](X, y)
    tensor = torch.tensor(X, requires_grad=True)
    with copies("auto") as (to_host, to_device):
        found = JOBS[name](tensor, y)
    assert_allclose(found, expected, atol=2e-4)
    assert_array_equal(tensor.detach(), X)
    assert to_host  # so torch did the work
    assert not large_matrices(to_host + to_device, shape)


def large_matrices(copied, shape):
    """Return the copies that could hold a layer's smaller Gram matrix."""
    return [each for each in copied if sum(side >= min(shape) for side in each) > 1]


def test_a_gram_matrix_that_came_to_the_host_would_be_seen(rng):
    X = torch.randn(2000, 160)
    y = rng.normal(size=2000)
    factorise = torch.linalg.eigh

    def in_the_host(matrix):
        return factorise(torch.tensor(_device.to_host(matrix)))

    with (
        copies("auto") as (to_host, _),
        patch("array_api_compat.torch.linalg.eigh", in_the_host),
    ):
        probed(X, y)
    assert (160, 160) in large_matrices(to_host, X.shape)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "int8"])
@pytest.mark.parametrize("has_float64", [True, False])
def test_any_type_of_tensor_on_the_device_gives_the_same(rng, dtype, has_float64):
    if dtype == "float64" and not has_float64:
        dtype = "float32"
    X = rng.integers(90, 110, size=(300, 12)).astype(float)
    y = X[:, 0] + 5 * rng.normal(size=300) > 100
    tensor = torch.tensor(X.T, dtype=getattr(torch, dtype)).T
    with (
        skrep.config_context(device="cpu"),
        patch.object(_device, "has_float64", return_value=has_float64),
    ):
        found = [JOBS[name](tensor, y) for name in ("given", "logistic", "similarity")]
    for result, name in zip(found, ("given", "logistic", "similarity"), strict=True):
        assert_allclose(result, JOBS[name](X, y), atol=1e-4)


@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_a_bad_value_on_the_device_is_named(value, word):
    X = torch.ones(9000, 3)
    X[8765, 1] = value
    with (
        skrep.config_context(device="cpu"),
        pytest.raises(ValueError, match=f"{word}, first in row 8765"),
    ):
        skrep.probe_layers(X, np.arange(9000) % 2)


@pytest.mark.parametrize("pooling", ["mean", "tokens", None, lambda t: t.numpy()[:, 0]])
def test_extraction_can_leave_layers_on_a_device(pooling):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 6))
    ids = torch.randint(9, (70, 5))
    options = {"pooling": pooling, "layout": "batch,position,unit", "dtype": "float16"}
    expected = skrep.extract_layers(net, ids, **options)
    found = skrep.extract_layers(net, ids, out=torch.device("cpu"), **options)
    assert list(found) == list(expected)
    for name, layer in found.items():
        assert layer.dtype == torch.float16
        assert_array_equal(layer, expected[name])


def test_extraction_takes_torchs_types_and_names_what_it_cannot_do():
    net, X = torch.nn.Sequential(torch.nn.Linear(6, 4)), torch.randn(9, 6)
    extract = partial(skrep.extract_layers, net, X, out=torch.device("cpu"))
    for dtype in (torch.bfloat16, "bfloat16"):
        assert torch.equal(extract(dtype=dtype)["0"], net(X).bfloat16())
    assert extract(dtype=torch.float16, out=None)["0"].dtype == np.float16
    with pytest.raises(ValueError, match="NumPy has no bfloat16"):
        extract(dtype=torch.bfloat16, out=None)
    with pytest.raises(ValueError, match="must be None or a float type"):
        extract(dtype=torch.int32)
    with pytest.raises(ValueError, match="'cuda:99' is not available"):
        extract(out=torch.device("cuda:99"))


@pytest.mark.filterwarnings("ignore::skrep.SkrepWarning")
def test_an_audit_probes_the_layers_of_a_model_where_they_are(rng):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(4, 200), torch.nn.ReLU())
    X = rng.normal(size=(6000, 4)).astype("f4")
    options = {"layers": "1", "n_twins": 2, "max_samples": 50, "random_state": 0}
    with skrep.config_context(device="numpy"):
        expected = skrep.audit_model(net, X, X[:, 0] > 0, **options).probes.table
    with copies() as (to_host, _):
        found = skrep.audit_model(net, X, X[:, 0] > 0, **options).probes.table
    assert to_host.count((32, 200)) < 20  # of the 3 × 187 batches
    assert max(map(np.prod, to_host)) < 6000 * 200 / 10
    for column in ("score", "random_score"):
        assert_allclose(found[column], expected[column], atol=1e-3)


def test_folds_may_be_tensors_and_a_full_device_leaves_the_host_alone(rng, monkeypatch):
    def refuse(tensor, *args, **options):
        raise TypeError("A GPU's tensors do not become arrays by themselves.")

    X, y = rng.normal(size=(60, 3)), rng.normal(size=60)
    rows = torch.arange(60)
    expected = probed(X, y, cv=[(np.arange(40), np.arange(40, 60))])
    monkeypatch.setattr(torch.Tensor, "__array__", refuse)
    assert_array_equal(probed(X, y, cv=[(rows[:40], rows[40:])]), expected)

    monkeypatch.setattr(
        "skrep._core._memory.free_memory", lambda device: 0 if device else np.inf
    )
    model = torch.nn.Sequential(torch.nn.Tanh())
    assert_allclose(skrep.extract_layers(model, X)["0"], np.tanh(X))
    with pytest.raises(MemoryError, match="the device"):
        skrep.extract_layers(model, X, out=torch.device("cpu"))


@pytest.mark.parametrize("is_ordered", [False, True], ids=["L-BFGS", "Newton"])
def test_a_large_readout_is_fitted_where_the_layer_is(rng, is_ordered):
    X = rng.normal(size=(8000, 12))
    y = (X[:, :10] + rng.normal(size=(len(X), 10))).argmax(axis=1)
    if is_ordered:
        y = np.digitize(X[:, 0], np.linspace(-1.5, 1.5, 9))
    probe = skrep.RidgeProbeClassifierCV(readout="logistic")
    with skrep.config_context(device="numpy"):
        expected = probe.fit(X, y).predict_proba(X)
    with copies("auto") as (_, to_device):
        found = probe.fit(torch.tensor(X), y).predict_proba(X)
    assert any(shape[:1] == (10,) and shape[-1] > 7000 for shape in to_device)
    assert_allclose(found, expected, atol=1e-4)
