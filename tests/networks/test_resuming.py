"""An extraction to a folder goes on where it was cut short, and only then."""

import errno
import subprocess
import sys
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from skrep import extract_layers, intervene, load_layers
from skrep.networks import _draft

torch = pytest.importorskip("torch")
nn = torch.nn

IDS = np.random.default_rng(0).integers(1, 50, size=(80, 6))
MASK = np.arange(6) < np.random.default_rng(1).integers(2, 7, size=(80, 1))
INPUTS = {"input": IDS, "attention_mask": MASK}
N_BATCHES = 16
# Beside the first stored batch, these run again: the 4th, the last, and the one with
# the largest value.
N_CHECKED = 3


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(51, 4), nn.Linear(4, 3))


@contextmanager
def batches_of(model, limit=None, error=KeyboardInterrupt):
    """Yield a list with an item for each batch that runs, and stop after some."""
    found = []

    def count(module, args):
        if module is model[0]:
            found.extend([1] * (len(args[0]) == 5))
            if limit is not None and len(found) > limit:
                raise error

    # A hook on the model itself would make it another model.
    with nn.modules.module.register_module_forward_pre_hook(count):
        yield found


def extract(model, folder, inputs=INPUTS, **options):
    options = {"pooling": "mean", "batch_size": 5} | options
    with batches_of(model) as batches:
        return extract_layers(model, inputs, out=folder, **options), len(batches)


def cut_short(model, folder, inputs=INPUTS, error=KeyboardInterrupt, **options):
    with pytest.raises(error), batches_of(model, 13, error):
        extract(model, folder, inputs, **options)


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, layer in expected.items():
        for a, b in zip(found[name], layer, strict=True):
            assert_array_equal(a, b)


def loader(ids):
    return torch.utils.data.DataLoader(torch.tensor(ids), batch_size=5)


FORMS = {
    "rows": (INPUTS, {}),
    "tokens": (INPUTS, {"pooling": "tokens", "dtype": "float16"}),
    "sequences": (INPUTS, {"pooling": "sequences"}),
    "loader": (loader(IDS), {}),
    "as given": (
        list(torch.tensor(IDS).split(5)),
        {"as_given": True, "layout": "batch,position,unit"},
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_the_same_call_goes_on_and_earlier_layers_stay(model, tmp_path, form, error):
    inputs, options = FORMS[form]
    earlier, _ = extract(model, tmp_path, IDS[:7])
    cut_short(model, tmp_path, inputs, error, **options)
    assert_same(load_layers(tmp_path), earlier)
    found, n_batches = extract(model, tmp_path, inputs, **options)
    assert n_batches <= 6 + N_CHECKED
    expected, _ = extract(model, None, inputs, **options)
    assert_same(found, expected)
    assert_same(load_layers(tmp_path), expected)
    assert len(list(tmp_path.iterdir())) == 3


def test_the_index_of_tokens_is_resumed_too(model, tmp_path):
    options = {"pooling": "tokens", "return_index": True}
    cut_short(model, tmp_path, **options)
    (_, index), _ = extract(model, tmp_path, **options)
    assert_array_equal(index, MASK.nonzero()[0])


@pytest.mark.parametrize(
    "change", ["inputs", "loader", "weights", "pooling", "hook", "intervention"]
)
def test_another_call_never_takes_up_the_work(model, tmp_path, change):
    ids = IDS.copy()
    ids[20, 0] = 50  # no other row has this token
    inputs, options = loader(ids) if change == "loader" else ids, {}
    cut_short(model, tmp_path, inputs)
    block = batches_of(model)
    if change in ("inputs", "loader"):
        inputs = loader(IDS) if change == "loader" else IDS
    elif change == "weights":
        model[0].weight.data[50] += 1
    elif change == "pooling":
        options = {"pooling": "last"}
    elif change == "hook":
        block = model[0].register_forward_hook(lambda module, args, h: 2 * h)
    else:
        is_rare = lambda h: (h == model[0].weight[50]).all(-1, keepdim=True)  # noqa: E731
        block = intervene(model, "0", lambda h: h + is_rare(h))
    with block:
        found, n_batches = extract(model, tmp_path, inputs, **options)
        assert_same(found, extract(model, None, inputs, **options)[0])
    assert n_batches >= (12 if change == "loader" else N_BATCHES)
    assert len(list(tmp_path.iterdir())) == 3


class Clip(nn.Module):
    def __init__(self):
        super().__init__()
        self.most = 60.0
        self.register_buffer("also", torch.tensor(70.0), persistent=False)

    def forward(self, h):
        return h.clamp(max=self.most).minimum(self.also)


CAP = 2.0e3


def capped(cap):
    return lambda h: h.clamp(max=cap).sum(1)


POOLINGS = {
    "a constant": (lambda h: h.clamp(max=40).sum(1), lambda h: h.clamp(max=30).sum(1)),
    "a closure": (capped(40), capped(30)),
    "a global": [lambda h: torch.clamp(h, max=CAP).sum(1)] * 2,
}


@pytest.mark.parametrize("change", [None, *POOLINGS, "attribute", "buffer", "hook"])
def test_a_change_that_spares_the_first_batch_is_noticed(
    model, tmp_path, change, monkeypatch
):
    ids = IDS.copy()
    ids[20, 0] = 50  # no other row has this token
    model[0].weight.data[50] = 100
    model[1] = Clip()
    before, after = POOLINGS.get(change, POOLINGS["a global"])
    cut_short(model, tmp_path, ids, pooling=before, layers="1")
    if change == "a global":
        monkeypatch.setitem(globals(), "CAP", 30.0)
    elif change == "attribute":
        model[1].most = 30.0
    elif change == "buffer":
        model[1].also.fill_(30)
    elif change == "hook":
        model[0].register_forward_hook(lambda module, args, h: h.clamp(max=30))
    found, n_batches = extract(model, tmp_path, ids, pooling=after, layers="1")
    assert_same(found, extract(model, None, ids, pooling=after, layers="1")[0])
    assert (n_batches < N_BATCHES) == (change is None)


class Truncating(nn.Module):
    def __init__(self):
        super().__init__()
        self.cfg, self._most = SimpleNamespace(max_len=6), 6

    def kept(self):
        return min(self.cfg.max_len, self._most)

    def forward(self, h):
        return h * (torch.arange(h.shape[1]) < self.kept())[:, None]


@pytest.mark.parametrize("change", ["config", "private", "method"])
@pytest.mark.parametrize("long_rows", [[22], [62], range(10, 80)])
def test_a_change_in_code_starts_afresh(
    model, tmp_path, change, long_rows, monkeypatch
):
    model[1] = Truncating()
    mask = np.arange(6) < np.where(np.isin(range(80), long_rows), 6, 3)[:, None]
    inputs = {"input": IDS, "attention_mask": mask}
    cut_short(model, tmp_path, inputs)
    if change == "config":
        model[1].cfg.max_len = 4
    elif change == "private":
        model[1]._most = 4
    else:
        monkeypatch.setattr(Truncating, "kept", lambda self: 4)
    found, _ = extract(model, tmp_path, inputs)
    assert_same(found, extract(model, None, inputs)[0])
    assert len(list(tmp_path.iterdir())) == 3


def test_batches_that_are_used_up_are_not_taken_for_all(model, tmp_path):
    batches, options = FORMS["as given"]
    model[1] = Truncating()
    cut_short(model, tmp_path, batches, **options)
    of_first = model[0](batches[0]).detach()
    model[1].forward = lambda h: h if h.equal(of_first) else 2 * h
    with pytest.raises(ValueError, match="call this again"):
        extract(model, tmp_path, iter(batches), **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_swapped", [False, True])
def test_a_stop_at_the_swap_of_the_index_loses_nothing(
    model, tmp_path, monkeypatch, is_swapped
):
    extract(model, tmp_path, IDS[:7])
    replace = Path.replace

    def stop(draft, target):
        if is_swapped or target.name != "layers.json":
            replace(draft, target)
        if target.name == "layers.json":
            raise PermissionError

    monkeypatch.setattr(Path, "replace", stop)
    with pytest.raises(PermissionError):
        extract(model, tmp_path)
    monkeypatch.undo()
    expected, _ = extract(model, None)
    assert len(load_layers(tmp_path)["0"]) == (80 if is_swapped else 7)
    (tmp_path / "layer-0123abcd-000.npy").touch()
    (tmp_path / "layer-of-my-own.npy").touch()
    found, n_batches = extract(model, tmp_path)
    assert_same(found, expected)
    assert is_swapped or n_batches <= 1 + N_CHECKED
    assert len(list(tmp_path.iterdir())) == 4
    assert (tmp_path / "layer-of-my-own.npy").exists()


def test_a_file_system_without_locks_serves(model, tmp_path, monkeypatch):
    def refuse(*args):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    cut_short(model, tmp_path)
    found, n_batches = extract(model, tmp_path)
    assert n_batches < N_BATCHES
    assert_same(found, extract(model, None)[0])
    assert len(list(tmp_path.iterdir())) == 3


def test_a_full_disk_loses_nothing(model, tmp_path, monkeypatch):
    write = _draft.LayerFile.write

    def write_until_full(file, runs, values):
        if runs[0][0] >= 70 and file.path.name.endswith("1.npy"):
            raise OSError(28, "No space left on device")
        write(file, runs, values)

    monkeypatch.setattr(_draft.LayerFile, "write", write_until_full)
    with pytest.raises(OSError, match="No space"):
        extract(model, tmp_path)
    monkeypatch.undo()
    found, n_batches = extract(model, tmp_path)
    assert n_batches == 3 + N_CHECKED
    assert_same(found, extract(model, None)[0])


def test_what_a_crash_has_lost_is_extracted_again(model, tmp_path):
    cut_short(model, tmp_path)
    (layer,), (journal,) = tmp_path.glob("*001.npy"), tmp_path.glob("*.journal")
    layer.write_bytes(layer.read_bytes()[:-130] + bytes(130))
    journal.write_bytes(journal.read_bytes()[:-9])
    found, n_batches = extract(model, tmp_path)
    assert 5 < n_batches - N_CHECKED + 1 < 9
    assert_same(found, extract(model, None)[0])


def test_a_run_that_is_still_at_work_is_left_alone(model, tmp_path):
    other = deepcopy(model)

    def run_the_same_call(module, args):
        if module is model[0] and len(batches) == 9:
            assert extract(other, tmp_path)[1] == N_BATCHES

    with (
        batches_of(model) as batches,
        nn.modules.module.register_module_forward_pre_hook(run_the_same_call),
    ):
        found, _ = extract(model, tmp_path)
    assert_same(found, extract(model, None)[0])
    assert_same(load_layers(tmp_path), found)


@pytest.mark.slow
def test_a_killed_run_goes_on_in_another_process(model, tmp_path):
    code = """
import os, sys, numpy, skrep, torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Embedding(51, 4), torch.nn.Linear(4, 3))
ids = numpy.random.default_rng(0).integers(1, 50, size=(80, 6))
is_last = lambda found: found[-1].tolist() == ids[69].tolist()
kill = lambda m, x: os._exit(1) if m is model[0] and is_last(x[0]) else None
torch.nn.modules.module.register_module_forward_pre_hook(kill)
skrep.extract_layers(model, ids, out=sys.argv[1], pooling="mean", batch_size=5)
"""
    subprocess.run([sys.executable, "-c", code, tmp_path], check=False)
    found, n_batches = extract(model, tmp_path, IDS)
    assert n_batches == 4 + N_CHECKED
    assert_same(found, extract(model, None, IDS)[0])


@pytest.mark.parametrize("positions", [4, slice(3, None)])
def test_a_fault_in_a_late_row_comes_before_any_pass(model, positions):
    mask = np.ones_like(MASK)
    mask[78, 2:] = False
    inputs = {"input": IDS, "attention_mask": mask}
    with pytest.raises(ValueError, match="row 78"), batches_of(model, -1):
        extract(model, None, inputs, positions=positions)
