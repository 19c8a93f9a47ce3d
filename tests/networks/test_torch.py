import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from skrep import LayerFeatures, RidgeProbe, SkrepWarning, extract_layers, random_twin

torch = pytest.importorskip("torch")
nn, data = torch.nn, torch.utils.data


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mlp():
    return nn.Sequential(
        nn.Linear(4, 6), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(6, 2)
    )


def encoder(batch_first=True):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first)


def test_any_form_of_input_gives_each_modules_own_output(rng, form):
    model, X = mlp(), rng.integers(-4, 5, size=(10, 4)).astype("f4")
    model[0].eval()
    layers = extract_layers(model, form(X), batch_size=3)
    assert [m.training for m in model.modules()] == [True, False, True, True, True]
    assert list(layers) == ["0", "1", "3"]
    model.eval().requires_grad_(False)
    for name, layer in layers.items():
        assert_allclose(layer, model[: int(name) + 1](torch.tensor(X)), atol=1e-6)
    assert layers["0"].min() < 0


def test_the_input_is_not_changed():
    X = -torch.ones(3, 2)
    for inputs in (X, X.numpy(), data.DataLoader(X, batch_size=2)):
        assert not extract_layers(nn.Sequential(nn.ReLU(inplace=True)), inputs)[
            "0"
        ].any()
    assert (X == -1).all()


def test_an_error_leaves_no_hook_and_restores_the_mode():
    model, X = mlp(), torch.ones(10, 4)
    X[7] = torch.nan
    for inputs, error in [(X, ValueError), (X[:5, :3], RuntimeError)]:
        with pytest.raises(error, match=r"inputs contains NaN|shapes"):
            extract_layers(model, inputs, batch_size=2)
        assert all(m.training and not m._forward_hooks for m in model.modules())


def test_loaders_keep_the_order_or_are_refused():
    model, X = mlp(), torch.randn(10, 4)
    dataset = data.TensorDataset(X, torch.arange(10))
    found = extract_layers(model, data.DataLoader(dataset, batch_size=4))
    assert_allclose(found["3"], extract_layers(model, X)["3"], atol=1e-6)
    for options, message in [
        ({"shuffle": True}, "shuffles"),
        ({"sampler": [2, 0, 1]}, "shuffles"),
        ({"drop_last": True}, "drops its last"),
        ({"collate_fn": lambda batch: batch[0][0][None]}, "collate_fn"),
    ]:
        with pytest.raises(ValueError, match=message):
            extract_layers(model, data.DataLoader(dataset, batch_size=4, **options))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.squash, self.unused = nn.GRU(3, 5), nn.Tanh(), nn.Linear(1, 1)

    def forward(self, x):
        return self.squash(self.squash(self.rnn(x.transpose(0, 1))[0]))


def test_tuples_positions_first_and_modules_called_twice():
    model, X = Recurrent(), torch.randn(4, 4, 3)  # as many positions as rows
    layers = extract_layers(model, X, pooling="last")
    assert list(layers) == ["rnn", "squash@-1"]
    assert_allclose(
        layers["rnn"], model.rnn(X.transpose(0, 1))[0][-1].detach(), atol=1e-6
    )
    for name, message in [
        ("squash", "2 times"),
        ("unused", "0 times"),
        ("rn", r"are \['rnn'"),
    ]:
        with pytest.raises(ValueError, match=message):
            extract_layers(model, X, layers=name)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("left", [True, False])
def test_padding_never_enters_a_pooled_row(batch_first, left):
    model, X = encoder(batch_first).eval(), torch.randn(3, 6, 8)
    padding = torch.arange(6) >= torch.tensor([[5], [2], [4]])
    padding = padding.flip(1) if left else padding
    alone = [model(x[~pad]).detach() for x, pad in zip(X, padding, strict=True)]
    for pooling, expected in [
        ("mean", [h.mean(0) for h in alone]),
        ("first", [h[0] for h in alone]),
        ("last", [h[-1] for h in alone]),
        (lambda h: h.sum(1), [h.sum(0) for h in alone]),
        (lambda h, mask: mask.sum(1, keepdim=True), [[5], [2], [4]]),
    ]:
        inputs = {"src": X, "src_key_padding_mask": padding}
        layers = extract_layers(model, inputs, layers="layers.*", pooling=pooling)
        assert list(layers) == ["layers.0", "layers.1"]
        assert_allclose(layers["layers.1"], np.array(expected), atol=1e-5)


@pytest.mark.parametrize("shape", [(7,), (7, 6)])
def test_convolutions_are_pooled_over_positions(shape):
    model = nn.Sequential([nn.Conv1d, nn.Conv2d][len(shape) - 1](2, 3, 3)).bfloat16()
    X = torch.randn(5, 2, *shape)
    expected = model(X.bfloat16()).detach().float()
    assert_array_equal(extract_layers(model, X)["0"], expected)
    assert_array_equal(
        extract_layers(model, X, pooling="flatten")["0"], expected.flatten(1)
    )
    assert_allclose(
        extract_layers(model, X, pooling="mean")["0"],
        expected.flatten(2).mean(2),
        atol=1e-6,
    )


def test_nothing_learned_survives_in_a_transformer():
    model = encoder()
    for parameter in model.parameters():
        parameter.data += 7
    before, state = [p.clone() for p in model.parameters()], torch.get_rng_state()
    twin, same, other = (random_twin(model, random_state=seed) for seed in (0, 0, 1))
    assert torch.equal(state, torch.get_rng_state())
    assert all(map(torch.equal, before, model.parameters()))
    assert all(map(torch.equal, twin.parameters(), same.parameters()))
    assert not twin.training
    assert not twin.layers[0].linear1.weight.equal(other.layers[0].linear1.weight)
    for new, fresh in zip(twin.parameters(), encoder().parameters(), strict=True):
        assert new.abs().max().item() == pytest.approx(
            fresh.abs().max().item(), rel=0.4
        )


def test_what_cannot_be_redrawn_is_named():
    model = mlp()
    model.register_buffer("codebook", torch.randn(3))
    with pytest.warns(SkrepWarning, match="codebook"):
        random_twin(model)
    model.class_token = nn.Parameter(torch.ones(3))
    with pytest.raises(ValueError, match=r"redraw \['class_token'\]"):
        random_twin(model)


def test_a_twins_batch_norms_keep_deep_layers_alive():
    blocks = [(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU()) for _ in range(25)]
    model, X = (
        nn.Sequential(*(part for block in blocks for part in block)),
        torch.randn(200, 32),
    )
    model(X + 9)
    twin = random_twin(model, random_state=0)
    last = extract_layers(twin, X, batch_size=7)["74"]
    assert 0.2 < last.std(axis=0).mean() < 50
    assert not twin[1].running_mean.allclose(model[1].running_mean)
    assert_allclose(last, twin(X).detach(), atol=1e-2)
    again = extract_layers(random_twin(model, random_state=0), data.DataLoader(X, 50))
    assert_allclose(again["74"], last, atol=1e-2)


def test_layer_features_in_a_search():
    model, X = mlp(), torch.randn(90, 4)
    y = model.eval()[:2](X).sum(1).detach().numpy()
    pipe = make_pipeline(LayerFeatures(model, "0"), RidgeProbe(0))
    assert clone(pipe)[0].model is model
    search = GridSearchCV(pipe, {"layerfeatures__layer": ["0", "1", "3"]}).fit(X, y)
    assert search.best_params_ == {"layerfeatures__layer": "1"}
    assert search.best_score_ == pytest.approx(1)


def test_layer_features_pass_the_estimator_checks():
    results = check_estimator(LayerFeatures(nn.Sequential(nn.Tanh()), "0"))
    assert {result["status"] for result in results} == {"passed"}


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(9, 4, padding_idx=0), nn.Embedding(9, 4)
        self.rnn = nn.LSTM(4, 3)

    def forward(self, ids):
        x = self.words(ids.T) + self.places(torch.arange(ids.shape[1]))[:, None]
        lengths = (ids != 0).sum(1)
        return self.rnn(
            nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        )


def test_positions_are_never_taken_for_rows_and_packed_sequences_are_read():
    model, ids = Tagger(), torch.randint(1, 9, (5, 5))
    ids[1, 2:] = 0
    unmarked = extract_layers(model, ids, pooling="last")
    inputs = {"ids": ids, "attention_mask": ids != 0}
    layers = extract_layers(model, inputs, pooling="last")
    assert list(layers) == ["words", "rnn"]
    assert_array_equal(unmarked["words"], layers["words"])
    last_ids = ids[torch.arange(5), [4, 1, 4, 4, 4]]
    assert_array_equal(layers["words"], model.words(last_ids).detach())
    assert_allclose(layers["rnn"], model(ids)[1][0][0].detach(), atol=1e-6)
    with pytest.raises(ValueError, match="one row for each input"):
        extract_layers(model, inputs, layers="places")


def test_each_fit_of_layer_features_calibrates_its_own_twin():
    twin = random_twin(nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)))
    X = torch.randn(50, 4)
    for rows in (X, X + 9):
        assert (
            np.abs(LayerFeatures(twin, "1").fit_transform(rows).mean(axis=0)).max()
            < 1e-4
        )
