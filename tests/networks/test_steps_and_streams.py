"""Names for one call of a module, one of its tensors and one head, against hooks."""

from collections import namedtuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import skrep
from skrep import SkrepWarning, extract_layers, intervene, list_layers, watch
from skrep.networks.sites._names import Name, parse

torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore:.*may be nothing to recover")


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Loop(nn.Module):
    def __init__(self, cell=nn.GRUCell):
        super().__init__()
        self.cell, self.head = cell(3, 5), nn.Linear(5, 1)

    def states(self, x, edit=lambda step, h: h):
        found = []
        for step, values in enumerate(x.unbind(1)):
            found.append(edit(step, self.cell(values, found[-1] if found else None)))
        return found

    def forward(self, x):
        last = self.states(x)[-1]
        return self.head(last[0] if isinstance(last, tuple) else last)[:, 0]


Streams = namedtuple("Streams", "branch residual")


class Block(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.linear, self.wrap = nn.Linear(3, 3), wrap

    def forward(self, branch, residual):
        residual = residual + branch
        return self.wrap(self.linear(residual).tanh(), residual)


WRAPS = {
    "1": lambda a, b: (a, b),
    "residual": Streams,
    "rest": lambda a, b: {"new": a, "rest": b},
}


class TwoStreams(nn.Module):
    def __init__(self, wrap=WRAPS["1"], n_blocks=12):
        super().__init__()
        self.blocks = nn.ModuleList(Block(wrap) for _ in range(n_blocks))

    def streams(self, x, edit=lambda i, residual: residual):
        found = [(x, x / 2)]
        for i, block in enumerate(self.blocks):
            out = block(*found[-1])
            branch, residual = out.values() if isinstance(out, dict) else out
            found.append((branch, edit(i, residual)))
        return found[1:]

    def forward(self, x):
        return sum(self.streams(x)[-1]).sum((1, 2))


def test_each_call_of_a_cell_is_a_layer():
    model, x = Loop(), torch.randn(9, 6, 3)
    states = model.states(x)
    names = ["cell@*", "cell@-2", "cell@1:input"]
    found = extract_layers(model, x, layers=names, batch_size=4)
    assert list(found) == [*(f"cell@{i}" for i in range(6)), *names[1:]]
    for layer, expected in zip(
        found.values(), [*states, states[-2], x[:, 1]], strict=True
    ):
        assert_allclose(layer, expected, atol=1e-6)
    assert list(extract_layers(model, x)) == ["cell@-1", "head"]
    assert list_layers(model, x).table["name"].tolist() == ["cell@0", "cell@-1", "head"]
    twin = skrep.random_twin(model, random_state=0)
    of_twin = extract_layers(twin, x, layers=list(found))
    assert_allclose(of_twin["cell@3"], twin.states(x)[3], atol=1e-6)


def test_the_steps_plot_as_one_curve(pyplot):
    model, x = Loop(), torch.randn(60, 5, 3)
    layers = extract_layers(model, x, layers="cell@*")
    line = skrep.probe_layers(layers, x[:, 0, 0], random_state=0).plot().lines[0]
    assert line.get_linestyle() == "-"
    assert np.isfinite(line.get_ydata()).tolist() == [True] * 5


@pytest.mark.parametrize("batch_size", [1, 2, 5])
def test_the_last_step_is_each_rows_own(batch_size):
    model, x, lengths = Loop(), torch.randn(5, 8, 3), [8, 7, 8, 5, 3]
    inputs = {"x": x, "attention_mask": np.arange(8) < np.c_[lengths]}
    found = extract_layers(model, inputs, batch_size=batch_size)["cell@-1"]
    alone = [model.states(x[[i], :n])[-1][0] for i, n in enumerate(lengths)]
    assert_allclose(found, torch.stack(alone), atol=1e-6)
    with pytest.raises(ValueError, match="steps that all rows have"):
        extract_layers(model, inputs, layers="cell@3", batch_size=batch_size)


def test_the_steps_of_padding_that_cannot_be_cut_are_refused():
    model = Loop()
    model.register_forward_pre_hook(lambda module, args: args[0] + torch.zeros(8, 3))
    inputs = {"": torch.randn(4, 8, 3), "attention_mask": np.tri(4, 8, 4)}
    with pytest.raises(ValueError, match="holds the padding"):
        extract_layers(model, inputs, layers="cell@-1")


@pytest.mark.parametrize("layout", [None, "batch,unit"])
def test_a_users_calls_may_have_more_steps_than_the_first(layout):
    model, vector = Loop(), torch.randn(5)
    calls = [torch.randn(4, n_steps, 3) for n_steps in (3, 7, 2)]
    for name, is_edited in {
        "cell@*": lambda step, n_steps: True,
        "cell@-2": lambda step, n_steps: step == n_steps - 2,
        "cell@1": lambda step, n_steps: step == 1,
    }.items():
        with intervene(model, name, vector, layout=layout):
            found = [model(x) for x in calls]
        for x, output in zip(calls, found, strict=True):
            flags = [is_edited(step, x.shape[1]) for step in range(x.shape[1])]
            states = model.states(x, lambda step, h, f=flags: h + f[step] * vector)
            assert_allclose(output, model.head(states[-1])[:, 0], atol=1e-6)
    with watch(model, "cell@-1", layout=layout) as seen:
        for x in calls:
            model(x)
    expected = torch.cat([model.states(x)[-1] for x in calls])
    assert_allclose(np.vstack(seen["cell@-1"]), expected, atol=1e-6)


def test_a_plain_name_is_refused_once_its_module_repeats():
    model = Loop()
    with intervene(model, "cell", np.ones(5)):
        model(torch.randn(4, 1, 3))
        with pytest.raises(ValueError, match="'cell@-1'"):
            model(torch.randn(4, 2, 3))


def test_steps_are_patched_and_steered():
    model, (x, noise) = Loop(), torch.randn(2, 60, 4, 3)
    sources, vector = noise + 2, torch.randn(5)
    theirs, gap = model.states(sources), (model(sources) - model(x)).mean()

    def change(edit):
        return (model.head(model.states(x, edit)[-1])[:, 0] - model(x)).mean()

    options = {"output": lambda out: out, "random_state": 0}
    table = skrep.patching_test(
        model, x, sources, layers=["cell@*", "cell@-2"], **options
    ).table
    expected = [
        change(lambda step, h, k=k: theirs[k] if step == k else h) / gap
        for k in (0, 1, 2, 3, 2)
    ]
    assert_allclose(table["recovered"], expected, atol=1e-4)
    curve = skrep.steering_curve(
        model, x, None, {"cell@*": vector}, strengths=[1], **options
    )
    assert_allclose(curve.table["change"], change(lambda _, h: h + vector), atol=1e-5)
    report = skrep.intervention_test(
        model, x, x[:, -1, 0], y=model(x), layers="cell@-1", **options
    )
    assert report.table["layer"].tolist() == ["cell@-1"]
    assert report.table["edited_score"] < report.table["score"]


@pytest.mark.parametrize("key", WRAPS)
def test_each_stream_of_a_block_is_read_and_edited(key):
    model, x, vector = TwoStreams(WRAPS[key]), torch.randn(6, 4, 3), torch.randn(3)
    streams = model.streams(x)
    defaults = extract_layers(model, x)
    assert list(defaults)[:2] == ["blocks.0", f"blocks.0[{key}]"]
    assert_allclose(list(defaults.values()), [s for p in streams for s in p], atol=1e-4)
    for pattern in (f"blocks.*[{key}]", "blocks.*[1]", "blocks.*[-1]"):
        found = extract_layers(model, x, layers=pattern, pooling="mean")
        assert_allclose(
            list(found.values()), [r.mean(1) for _, r in streams], atol=1e-4
        )
    with watch(model) as seen:
        model(x)
    assert list(seen) == list(defaults)

    edited = model.streams(x, lambda i, residual: residual + (i == 2) * vector)
    expected = sum(edited[-1]).sum((1, 2))
    for layout in (None, "batch,position,unit"):
        with intervene(model, f"blocks.2[{key}]", vector, layout=layout):
            assert_allclose(model(x), expected, rtol=1e-5)
    options = {"output": lambda out: out, "strengths": [1], "positions": "all"}
    table = skrep.steering_curve(model, x, f"blocks.2[{key}]", vector, **options).table
    assert_allclose(table["change"], (expected - model(x)).mean(), rtol=1e-4)


def test_calls_and_tensors_combine():
    model, x = Loop(nn.LSTMCell), torch.randn(4, 3, 3)
    assert list(extract_layers(model, x)) == ["cell@-1", "cell@-1[1]", "head"]
    found = extract_layers(model, x, layers="cell@1[*]")
    assert list(found) == ["cell@1[0]", "cell@1[1]"]
    assert_allclose(list(found.values()), model.states(x)[1], atol=1e-6)
    lstm = nn.Sequential(nn.LSTM(3, 5, batch_first=True))
    (cells,) = extract_layers(lstm, x, layers="0[1][1]").values()
    assert_allclose(cells[:, 0], lstm(x)[1][1][0], atol=1e-6)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cell", r"3 times.*'cell@-1'"),
        ("cell@3", "called 3 times"),
        ("cell@-4", "called 3 times"),
        ("cell@0[2]", r"returns \['cell@0\[0\]', 'cell@0\[1\]'\]"),
        ("head[0]", r"returns \['head'\]"),
        ("cell@0[1]:input", "only the first tensor"),
        ("cel@0", "nearest names"),
    ],
)
def test_a_wrong_name_says_what_there_is(name, message):
    with pytest.raises(ValueError, match=message):
        extract_layers(Loop(nn.LSTMCell), torch.randn(4, 3, 3), layers=name)


def test_released_names_mean_what_they_meant():
    model, x = TwoStreams(), torch.randn(4, 2, 3)
    assert list(extract_layers(model, x, layers="blocks.[13]")) == [
        "blocks.1",
        "blocks.3",
    ]
    odd = nn.Sequential()
    for name in ("layer1", "layer2", "a@0", "b[1]"):
        odd.add_module(name, nn.Linear(3, 3))
    found = extract_layers(odd, x, layers=["layer[12]", "a@0", "b[1]"])
    assert list(found) == ["layer1", "layer2", "a@0", "b[1]"]


@given(
    st.sampled_from(["cell", "blocks.1", "1", "11"]),
    st.none() | st.integers(-9, 99).map(str),
    st.lists(st.sampled_from(["0", "1", "-1", "logits"]), max_size=2).map(tuple),
    st.sampled_from(["input", "output"]),
    st.none() | st.integers(0, 99),
)
def test_a_name_reads_back_as_it_was_written(module, call, path, side, head):
    name = Name(module, call, path, side, head)
    assert parse(name.text, ["", "cell", "cell1", "blocks.1", "1", "11"]) == name


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        norm = nn.utils.parametrizations.weight_norm
        self.conv, self.relu = norm(nn.Conv1d(3, 4, 1)), nn.ReLU()
        self.pairs = nn.ModuleList([nn.ModuleList([nn.Conv1d(4, 4, 1), nn.Tanh()])])
        self.helper = nn.Sequential(nn.Conv1d(4, 2, 1))
        self.attention = nn.MultiheadAttention(2, 1, batch_first=True)

    def forward(self, x):
        h = self.relu(self.conv(x))
        for first, second in self.pairs:
            h = self.relu(second(first(h)))
        h = self.helper.forward(h).transpose(1, 2)
        return self.attention(h, h, h)[0]


def test_the_default_layers_drop_nothing_in_silence():
    model, x = Assorted(), torch.randn(4, 3, 5)
    layers = extract_layers(model, x, pooling="mean")
    names = ["conv", "pairs.0.0", "pairs.0.1", "relu@-1", "helper.0", "attention"]
    assert sorted(layers) == sorted(names)
    assert_allclose(layers["conv"], model.conv(x).mean(2), atol=1e-6)

    model.helper[0].register_forward_hook(
        lambda module, args, h: h.permute(2, 0, 1).flatten(0, 1)
    )
    model.helper.append(nn.Unflatten(0, (5, -1)))
    model.helper[1].register_forward_hook(lambda module, args, h: h.permute(1, 2, 0))
    with pytest.warns(SkrepWarning, match=r"leave out layers? “helper.0”"):
        extract_layers(model, x)


def gpt2(**options):
    sizes = {"n_embd": 12, "n_head": 3, "n_layer": 2, "vocab_size": 30}
    config = hf.GPT2Config(**sizes, initializer_range=0.3, **options)
    return hf.GPT2LMHeadModel(config).eval()


def test_attention_patterns_are_read_where_they_are_returned():
    model, ids = gpt2(attn_implementation="eager"), torch.randint(3, 30, (3, 5))
    lengths, name = [5, 3, 4], "transformer.h.1.attn[1]"
    inputs = {"input_ids": ids, "attention_mask": (np.arange(5) < np.c_[lengths]) * 1}
    whole = extract_layers(model, inputs, layers=name)[name]
    of_last = extract_layers(model, inputs, layers=name, positions="last")[name]
    assert of_last.shape == (3, 3, 5)
    for i, n in enumerate(lengths):
        expected = np.zeros((3, 5, 5))
        expected[:, :n, :n] = model(ids[[i], :n], output_attentions=True).attentions[1]
        assert_allclose(whole[i], expected, atol=1e-6)
        assert_allclose(of_last[i], expected[:, n - 1], atol=1e-6)
    with pytest.raises(ValueError, match="'eager'"):
        extract_layers(gpt2(attn_implementation="sdpa"), inputs, layers=name)


def test_a_head_is_named_as_extraction_returns_it():
    model, (ids, sources) = gpt2(), torch.randint(3, 30, (2, 6, 5))
    layer, vector = "transformer.h.0.attn.c_proj:input", torch.randn(4)
    heads = extract_layers(model, ids, layers=layer, split="heads")
    head = (layer, 1)
    for options in ({}, {"split": "heads"}):
        found = extract_layers(model, ids, layers=[head], **options)
        assert list(found) == [head]
        assert_allclose(found[head], heads[head])
    with watch(model, head, positions={"end": -1}) as seen:
        model(ids)
    assert_allclose(np.vstack(seen[*head, "end"]), heads[head][:, -1], atol=1e-6)

    def output(out):
        return out.logits[:, -1, 0]

    with intervene(model, layer, torch.cat([0 * vector, vector, 0 * vector])):
        expected = output(model(ids))
    for layout in (None, "batch,position,unit"):
        with intervene(model, {head: vector}, layout=layout):
            assert_allclose(output(model(ids)), expected, atol=1e-5)
    options = {"output": output, "positions": "all"}
    curve = skrep.steering_curve(model, ids, head, vector, strengths=[1], **options)
    change = (expected - output(model(ids))).mean()
    assert_allclose(curve.table["change"], change, atol=1e-5)

    options["n_controls"] = 0
    every = skrep.patching_test(
        model, ids, sources, layers=layer, split="heads", **options
    )
    one = skrep.patching_test(model, ids, sources, layers=[head], **options)
    assert_allclose(one.table["recovered"], every.table["recovered"][1], rtol=1e-3)
    # A table has the pair as text, which names it too.
    assert list(extract_layers(model, ids, layers=one.table["layer"])) == [head]
    with pytest.raises(ValueError, match="that layer has 3"):
        extract_layers(model, ids, layers=(layer, 3))
