"""Padding by any marker, against plain passes of each row alone."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import skrep
from skrep import extract_layers, watch

torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")
nn = torch.nn

SIZE = 12
LENGTHS = torch.tensor([12, 4, 7, 12, 5, 9, 3])
IS_REAL = torch.arange(SIZE) < LENGTHS[:, None]


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def below(lengths, x):
    return torch.arange(x.shape[1]) < lengths.reshape(-1, 1)


# How each marker is made from the real places, and how a model gets them back.
MARKERS = {
    "lengths": (lambda real: real.sum(1), below),
    "a column of lengths": (lambda real: real.sum(1, keepdim=True).float(), below),
    "shares": (
        lambda real: real.float().mean(1),
        lambda shares, x: below((shares * x.shape[1]).round(), x),
    ),
    "1 if real": (lambda real: real.float(), lambda mask, x: mask > 0),
    "true if padding": (lambda real: ~real, lambda mask, x: ~mask),
    "additive": (lambda real: real.float().log(), lambda mask, x: mask == 0),
    "to broadcast": (lambda real: real[:, None, None], lambda mask, x: mask[:, 0, 0]),
    "by channel": (
        lambda real: real[..., None].expand(-1, -1, 3),
        lambda mask, x: mask[..., 0],
    ),
}


def packed(model, h, real):
    pack = nn.utils.rnn.pack_padded_sequence
    return model.rnn(pack(h, real.sum(1), True, enforce_sorted=False))[1][0][0]


def convolved(model, h, real):
    h = model.conv(h.transpose(1, 2)).transpose(1, 2)
    return (h * real[..., None]).sum(1) / real.sum(1, keepdim=True)


def attended(model, h, real):
    is_later = torch.ones(h.shape[1], h.shape[1], dtype=bool).triu(1)
    return h + model.attention(h, h, h, ~real, attn_mask=is_later)[0]


USES = {"packed": packed, "convolved": convolved, "attended": attended}


class Marked(nn.Module):
    def __init__(self, read, use):
        super().__init__()
        self.read, self.use = read, use
        self.first, self.rnn = nn.Linear(3, 4), nn.LSTM(4, 4, batch_first=True)
        self.conv = nn.Conv1d(4, 4, 3, padding=1)
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, x, z):
        return self.use(self, self.first(x), self.read(z, x))


def pooled(values, is_real, how):
    rows = [row[real] for row, real in zip(values, is_real, strict=True)]
    return torch.stack([row.mean(0) if how == "mean" else row[-1] for row in rows])


@pytest.mark.parametrize("marker", MARKERS)
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("filler", ["zeros", "noise"])
def test_any_marker_is_found(marker, use, filler):
    make, read = MARKERS[marker]
    model, x = Marked(read, USES[use]), torch.randn(7, SIZE, 3)
    if filler == "zeros":
        x *= IS_REAL[..., None]
    inputs = {"x": x, "z": make(IS_REAL)}
    for how in ("mean", "last"):
        found = extract_layers(model, inputs, layers=["first", ""], pooling=how)
        assert_allclose(found["first"], pooled(model.first(x), IS_REAL, how), atol=1e-5)
        for i, n in enumerate(LENGTHS):
            alone = model(x[[i], :n], make(IS_REAL[[i], :n]))
            if alone.ndim == 3:
                alone = pooled(alone, IS_REAL[[i], :n], how)
            assert_allclose(found[""][i], alone[0], atol=1e-5)


@pytest.mark.parametrize("marker", ["lengths", "shares", "true if padding", "additive"])
@pytest.mark.parametrize("layout", [None, "batch,position,unit"])
def test_a_users_calls_may_be_padded_only_later(marker, layout):
    make, read = MARKERS[marker]
    model, x = Marked(read, packed), torch.randn(7, SIZE, 3)
    with watch(model, "first", layout=layout) as seen:
        model(x, make(torch.ones_like(IS_REAL)))
        model(x, make(IS_REAL))
    assert [len(row) for row in seen["first"]] == [SIZE] * 7 + LENGTHS.tolist()


@settings(max_examples=15)
@given(st.lists(st.integers(1, 9), min_size=2, max_size=9), st.integers(1, 4))
def test_a_loader_may_have_its_padding_in_any_batch(lengths, batch_size):
    model = Marked(below, packed)
    rows = [torch.randn(n, 3) for n in lengths]

    def collate(some):
        x = nn.utils.rnn.pad_sequence(some, batch_first=True)
        return {"x": x, "z": torch.tensor([len(row) for row in some])}

    loader = torch.utils.data.DataLoader(rows, batch_size, collate_fn=collate)
    found = extract_layers(model, loader, layers="first", pooling="mean")["first"]
    expected = [model.first(row).mean(0).detach() for row in rows]
    assert_allclose(found, torch.stack(expected), atol=1e-5)


class Listener(nn.Module):
    """It has its lengths only for a loss, and their shares are rounded up."""

    def __init__(self):
        super().__init__()
        self.frames = nn.Sequential(nn.Conv1d(1, 8, 20, 10), nn.ReLU())

    def forward(self, wav, wav_lens):
        return self.frames(wav[:, None])


def test_noise_does_not_tell_the_class_by_its_length(rng):
    y = np.arange(200) % 2
    lengths = rng.uniform(200, 300, 200) + 200 * y
    waves = rng.normal(size=(200, 500)) * (np.arange(500) < np.ceil(lengths)[:, None])
    inputs = {"wav": waves, "wav_lens": lengths / 500}
    layers = extract_layers(Listener(), inputs, layers="frames", pooling="mean")
    table = skrep.probe_layers(layers, y, order=False, random_state=0).table
    assert table["score"] < 0.6


def test_a_marker_that_the_model_does_not_take_is_used_or_refused():
    model, x = nn.Sequential(nn.Linear(3, 4)), torch.randn(7, SIZE, 3)
    zeroed = x * IS_REAL[..., None]
    for marker in (IS_REAL, ~IS_REAL, LENGTHS):
        found = extract_layers(model, {"input": zeroed, "z": marker}, pooling="mean")
        assert_allclose(found["0"], pooled(model(x), IS_REAL, "mean"), atol=1e-6)
    with pytest.raises(ValueError, match="by which value"):
        extract_layers(model, {"input": x, "z": IS_REAL}, pooling="mean")
    inputs = {"input": x, "attention_mask": IS_REAL[:, :7]}
    with pytest.raises(ValueError, match="does not describe"):
        extract_layers(model, inputs, pooling="mean")


def test_zeros_that_nothing_marks_are_refused():
    model, x = nn.Sequential(nn.Linear(3, 4)), torch.randn(7, SIZE, 3)
    x *= IS_REAL[..., None]
    for rows in (x, x.flip(1)):
        with pytest.raises(ValueError, match="padded with zeros"):
            extract_layers(model, rows, pooling="mean")
    assert_allclose(extract_layers(model, x)["0"], model(x), atol=1e-6)
    inputs = {"input": x, "attention_mask": torch.ones(7, SIZE)}
    found = extract_layers(model, inputs, pooling="mean")["0"]
    assert_allclose(found, model(x).mean(1), atol=1e-6)
    # A table has no positions, and a blank margin lies on both sides.
    extract_layers(nn.Sequential(nn.Linear(SIZE, 2)), x[..., 0], pooling="mean")
    extract_layers(model, torch.cat([x.flip(1), x], 1), pooling="mean")


def test_lengths_are_cut_with_a_mask_that_is_added():
    make, read = MARKERS["shares"]
    model, x = Marked(read, convolved), torch.randn(7, SIZE, 3)
    inputs = {"x": x, "z": make(IS_REAL), "attention_mask": IS_REAL}
    alone = [model(x[[i], :n], torch.ones(1))[0] for i, n in enumerate(LENGTHS)]
    found = extract_layers(model, inputs, layers="")[""]
    assert_allclose(found, torch.stack(alone), atol=1e-5)


def hidden(model, h, flags):
    h = torch.where(flags[..., None], 1.0, h)
    return model.attention(h, h, h)[0]


# Inputs that look like markers: the input, and what a model does with it.
OTHERS = {
    "a time step": (LENGTHS, lambda m, h, t: m.rnn(h + t[:, None, None].sin())[0]),
    "a noise level": (LENGTHS / 12, lambda m, h, t: h * 100 ** t[:, None, None]),
    "a class": (LENGTHS, lambda m, h, c: (h.mean(1) * c[:, None].cos()).tanh()[:, 0]),
    "an index": (LENGTHS - 1, lambda m, h, i: m.rnn(h)[0][torch.arange(len(h)), i]),
    "segments": (~IS_REAL, lambda m, h, s: m.rnn(h + s[..., None])[0]),
    "masked tokens": (torch.arange(7 * SIZE).view(7, SIZE) % 5 == 0, hidden),
}


@pytest.mark.parametrize("other", OTHERS)
def test_other_inputs_mark_no_padding(other):
    z, use = OTHERS[other]
    for _ in range(10):
        model, x = Marked(lambda z, x: z, use), torch.randn(7, SIZE, 3)
        found = extract_layers(model, {"x": x, "z": z}, layers="first", pooling="mean")
        assert_allclose(found["first"], model.first(x).mean(1), atol=1e-6)


def test_places_that_are_ignored_here_and_there_are_left_out():
    model = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    x, is_ignored = torch.randn(7, SIZE, 4), OTHERS["masked tokens"][0]
    inputs = {"src": x, "src_key_padding_mask": is_ignored}
    found = extract_layers(model, inputs, layers="", pooling="mean")[""]
    expected = pooled(model.eval()(**inputs), ~is_ignored, "mean")
    assert_allclose(found, expected, atol=1e-5)


def test_causal_tests_count_only_real_positions():
    model, x = Marked(below, packed), torch.randn(7, SIZE, 3)
    vector = torch.randn(4)
    table = skrep.steering_curve(
        model,
        {"x": x, "z": LENGTHS},
        "first",
        vector,
        output=lambda out: out[:, 0],
        positions="last",
        strengths=[1],
    ).table
    is_last = torch.arange(SIZE) == LENGTHS[:, None] - 1
    steered = packed(model, model.first(x) + is_last[..., None] * vector, IS_REAL)
    assert_allclose(table["change"], (steered - model(x, LENGTHS))[:, 0].mean(), 1e-4)


@pytest.mark.parametrize("lengths", [[32, 8, 20, 12], [32, 7, 21, 14]])
@pytest.mark.parametrize("added", [False, True])
def test_timesfm_gives_its_real_patches(lengths, added):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "head_dim": 8}
    model = hf.TimesFmModel(hf.TimesFmConfig(patch_length=4, **sizes, **heads)).eval()
    is_padding = torch.arange(32) < 32 - torch.tensor(lengths)[:, None]
    inputs = {
        "past_values": torch.randn(4, 32) * ~is_padding,
        "past_values_padding": is_padding.long(),
        "freq": torch.zeros(4, 1, dtype=torch.long),
    }
    expected = []
    for i, length in enumerate(lengths):
        start = (32 - length) // 4 * 4
        row = {k: t[[i], start:] if k != "freq" else t[[i]] for k, t in inputs.items()}
        expected.append(model(**row).last_hidden_state[0].mean(0))
    if added:
        inputs["attention_mask"] = ~is_padding
    found = extract_layers(model, inputs, layers="layers.0", pooling="mean")
    assert_allclose(found["layers.0"], torch.stack(expected), atol=1e-4)


@pytest.mark.parametrize("added", [False, True])
def test_patchtst_gives_its_real_patches_or_is_refused(added):
    sizes = {"context_length": 32, "patch_length": 4, "patch_stride": 4, "d_model": 12}
    config = hf.PatchTSTConfig(num_input_channels=2, num_hidden_layers=1, **sizes)
    model = hf.PatchTSTModel(config).eval()
    is_real = torch.arange(32) >= torch.tensor([[0], [8], [20]])
    observed = is_real[..., None].expand(-1, -1, 2)
    inputs = {"past_values": torch.randn(3, 32, 2) * observed}
    inputs["attention_mask" if added else "past_observed_mask"] = (
        is_real if added else observed
    )
    options = {"layers": "encoder.layers.0", "pooling": "mean"}
    with pytest.raises(ValueError, match="only that axis is 'position'"):
        extract_layers(model, inputs, **options)
    (found,) = extract_layers(
        model, inputs, layout="batch,unit,position,unit", **options
    ).values()
    states = model(inputs["past_values"], None if added else observed).last_hidden_state
    expected = pooled(states.transpose(1, 2).flatten(2), is_real[:, ::4], "mean")
    assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("step", [torch.tensor(3), np.float64(3), 3])
def test_an_argument_without_rows_goes_to_every_batch(step):
    model, x = Marked(lambda z, x: z, lambda m, h, t: h * t), torch.randn(7, SIZE, 3)
    inputs = {"z": step, "x": x}
    found = extract_layers(model, inputs, layers="", batch_size=3)[""]
    assert_allclose(found, model(x, 3), atol=1e-5)
    features = skrep.LayerFeatures(model, "", pooling="mean").fit_transform(inputs)
    assert_allclose(features, model(x, 3).mean(1), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "n_added"), [("dinov2_with_registers", 3), ("dinov3_vit", 3), ("deit", 2)]
)
def test_the_content_of_an_image_is_its_patches(name, n_added):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = hf.AutoConfig.for_model(
        name, image_size=12, patch_size=4, num_register_tokens=2, **sizes
    )
    model, images = hf.AutoModel.from_config(config).eval(), torch.randn(3, 3, 12, 12)
    states = model(images, output_hidden_states=True).hidden_states
    found = extract_layers(model, images, positions="content", pooling="mean")
    expected = [state[:, n_added:].mean(1) for state in states]
    assert_allclose(list(found.values()), expected, atol=1e-5)
    with watch(model, "hidden_1", positions="content") as seen:
        model(images)
    assert_allclose(seen["hidden_1"], states[1][:, n_added:], atol=1e-5)
