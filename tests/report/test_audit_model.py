import tempfile
import tracemalloc

import numpy as np
import pytest
import verdicts
from numpy.testing import assert_allclose
from simulation import simulate
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skrep import (
    RandomReLUFeatures,
    audit_model,
    config_context,
    extract_layers,
    extract_words,
    probe_layers,
)
from skrep.networks._sklearn import mlp_in_torch


def test_a_trained_mlp_is_credited(rng, capsys):
    pytest.importorskip("tqdm")
    X = 9 * rng.normal(size=(1500, 12))
    y = X[:, 0] * X[:, 1] > 0
    mlp = MLPClassifier(12, learning_rate_init=0.02, tol=1e-3, random_state=0)
    net = make_pipeline(StandardScaler(), mlp).fit(X[:1000], y[:1000])
    result = audit_model(net, X[1000:], y[1000:], random_state=0, verbose=True)
    assert result.probes.table["learned"].all()
    assert (result.probes.n_twins, result.probes.stand_ins) == (5, False)
    expected = probe_layers(
        extract_layers(net, X[1000:]), y[1000:], inputs=X[1000:], random_state=0
    )
    for column in ("score", "input_score"):
        assert_allclose(result.probes.table[column], expected.table[column])
    bars = capsys.readouterr().err
    assert bars.count("\n") == 1
    assert "7/7" in bars


@pytest.mark.slow
def test_an_untrained_network_is_not_credited():
    assert not simulate(verdicts.untrained_model, 4)[0].any()


@pytest.mark.slow
@pytest.mark.parametrize("memory_gib", [8, 0.05])
def test_memory_does_not_grow_with_twins_and_no_file_is_left(
    rng, memory_gib, tmp_path, monkeypatch
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    X = rng.normal(size=(12_000, 4))
    net = RandomReLUFeatures(40, n_layers=2, random_state=0).fit(X)
    peaks = []
    for n_twins in (2, 6):
        tracemalloc.start()
        with config_context(memory_gib=memory_gib):
            audit_model(
                net,
                X,
                X[:, 0],
                n_twins=n_twins,
                n_controls=0,
                max_samples=50,
                random_state=0,
            )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 12_000 * 40 * 8 / 2
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
# A twin's random square matrix is nearly singular, and wants a very small alpha.
@pytest.mark.filterwarnings("ignore:For a twin.*alpha is at the edge")
@pytest.mark.parametrize("as_loader", [False, True])
def test_says_where_a_torch_model_uses_a_target(rng, as_loader, pyplot):
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.Linear(6, 2))
    model[0].weight.data, model[1].weight.data = torch.eye(6), torch.eye(6)[[0, 0]]
    model[1].weight.data[0] *= -1
    model[0].bias.data *= 0
    model[1].bias.data *= 0
    X = rng.normal(size=(300, 6)).astype("f4")
    y = {
        "used": X[:, 0] > 0,
        "idle": X[:, 1] > 0,
        "size": X[:, 2] + rng.normal(size=300),
    }
    inputs = torch.utils.data.DataLoader(X, batch_size=50) if as_loader else X
    result = audit_model(
        model, inputs, y, layers="0", output=lambda out: out, n_twins=2, random_state=0
    )
    assert [report.table["used"].item() for report in result.uses.values()] == [
        True,
        False,
        False,
    ]
    assert result.findings[-4].startswith(
        "The model uses used, or what goes with it, in layer “0”."
    )
    assert "does not clearly change" in result.findings[-3]
    assert result.findings[-2].startswith("Erasing size in any one layer does not")
    assert "the 2 columns of output are read as scores" in result.findings[-1]
    assert "Does the model use it?" in result._repr_html_()
    assert np.isnan(result.probes.table["input_score"]).all() == as_loader


@pytest.fixture
def bert():
    hf = pytest.importorskip("transformers")
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
    config = hf.BertConfig(
        vocab_size=13, hidden_size=12, num_hidden_layers=1, intermediate_size=8
    )
    hf.set_seed(0)
    return hf.BertModel(config), hf.BertTokenizer({p: i for i, p in enumerate(pieces)})


def test_lists_of_words_give_the_groups_and_types(bert, rng):
    model, tokenizer = bert
    sentences = [
        rng.choice(list("AbcdefgH"), rng.integers(2, 7)).tolist() for _ in range(60)
    ]
    tags = [[word in "Abc" for word in words] for words in sentences]
    result = audit_model(
        model, sentences, tags, tokenizer=tokenizer, n_twins=2, random_state=0
    )
    expected = probe_layers(
        extract_words(model, tokenizer, sentences),
        np.concatenate(tags),
        groups=np.repeat(range(60), list(map(len, tags))),
        types=np.concatenate(sentences),
        random_state=0,
    )
    assert_allclose(result.probes.table["score"], expected.table["score"])
    assert result.probes.baselines == {"look-up by word": {"y": 1}}
    assert not result.probes.table["learned"].any()
    assert "60 groups" in result.methods
    assert "BertModel (float32; torch 2." in result.methods
    assert "transformers " in result.settings["model libraries"]
    assert "). In layers with positions, a row was the mean" in result.methods
    with pytest.raises(ValueError, match="Sentence 0 has"):
        audit_model(model, sentences, [[True], *tags[1:]], tokenizer=tokenizer)
    with pytest.raises(ValueError, match="a row for each input"):
        audit_model(model, sentences, tags, tokenizer=tokenizer, output=len)


def test_texts_give_a_row_each(bert, rng):
    model, tokenizer = bert
    texts = [
        " ".join(rng.choice(list("abcdefgh"), rng.integers(4, 12))) for _ in range(80)
    ]
    y = np.array([text.count("a") / len(text) for text in texts])
    result = audit_model(
        model, texts, y, tokenizer=tokenizer, n_twins=0, random_state=0
    )
    layers = extract_layers(model, dict(tokenizer(texts, padding=True)), pooling="mean")
    assert_allclose(
        result.probes.table["score"],
        probe_layers(layers, y, random_state=0).table["score"],
        atol=1e-5,
    )


def test_a_wrong_option_is_refused_at_once():
    with pytest.raises(TypeError, match=r"unexpected arguments: \['group'\]"):
        audit_model(None, None, None, group=[1])
    with pytest.raises(TypeError, match="model must be"):
        audit_model(StandardScaler(), np.eye(3), [0, 1, 0])


@pytest.mark.parametrize(
    ("kind", "activation"),
    [
        ("binary", "relu"),
        ("three", "tanh"),
        ("quantity", "logistic"),
        ("count", "identity"),
    ],
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_an_mlp_in_torch_is_the_same_network(rng, kind, activation):
    torch = pytest.importorskip("torch")
    X = 5 * rng.normal(size=(60, 4))
    options = {"activation": activation, "max_iter": 5, "random_state": 0}
    mlp, y = {
        "binary": (MLPClassifier((6, 5), **options), X[:, 0] > 0),
        "three": (MLPClassifier((6, 5), **options), X[:, :3].argmax(axis=1)),
        "quantity": (MLPRegressor(hidden_layer_sizes=(6, 5), **options), X[:, 0]),
        "count": (
            MLPRegressor(loss="poisson", hidden_layer_sizes=(6, 5), **options),
            abs(X[:, 0]),
        ),
    }[kind]
    net = make_pipeline(StandardScaler(), mlp).fit(X, y)
    module, rows = mlp_in_torch(net, X)
    expected = getattr(net, "predict_proba", net.predict)(X)
    assert_allclose(module(torch.tensor(rows)), expected, strict=True)
    for name, layer in extract_layers(net, X).items():
        assert_allclose(
            extract_layers(module, rows, layers=name)[name], layer, atol=1e-12
        )


@pytest.mark.filterwarnings("ignore:For layer.*alpha is at the edge")
def test_says_where_an_mlp_uses_a_target(rng):
    pytest.importorskip("torch")
    X = rng.normal(size=(900, 6))
    mlp = MLPClassifier(32, learning_rate_init=0.02, tol=1e-3, random_state=0)
    mlp.fit(X[:600], X[:600, 0] > 0)
    X = X[600:]
    y = {"first": X[:, 0] > 0, "second": X[:, 1] > 0}
    result = audit_model(mlp, X, y, output=lambda p: p, n_twins=0, random_state=0)
    assert result.probes.table["readable"].all()
    assert result.uses["first"].table["used"].all()
    assert not result.uses["second"].table["used"].any()
    with pytest.raises(ValueError, match="makes no predictions"):
        audit_model(RandomReLUFeatures().fit(X), X, y, output=len)


def test_a_target_that_the_mean_over_positions_loses_gets_a_caution(rng):
    torch = pytest.importorskip("torch")
    images, y = rng.normal(size=(300, 1, 4, 4)) / 3, np.arange(300) % 2 == 0
    images[y, 0, 0, 0] += 2
    images[~y, 0, 3, 3] += 2
    model = torch.nn.Sequential(torch.nn.Conv2d(1, 1, 1))
    model[0].weight.data[:] = 1
    result = audit_model(
        model,
        images,
        y,
        pooling="flatten",
        output=lambda out: out[:, 0, 0, 0] > out[:, 0, 3, 3],
        n_twins=0,
        random_state=0,
    )
    assert "cannot be read clearly from the mean over positions" in result.cautions[-1]


def test_the_use_of_a_quantity_is_tested_by_erasure():
    torch = pytest.importorskip("torch")
    X = torch.randn(400, 4, generator=torch.manual_seed(0))
    model = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Tanh())
    y = {"read": X[:, 0], "unread": X[:, 1], "place": X[:, 2:]}
    options = {"layers": "0", "n_twins": 0, "random_state": 0}
    result = audit_model(model, X, y, output=lambda out: out[:, 0], **options)
    assert "Use was not tested for place" in repr(result)
    assert {name: use.table["used"][0] for name, use in result.uses.items()} == {
        "read": True,
        "unread": False,
    }
    assert "The model uses read" in " ".join(result.findings)
    assert "LEACE" in result.methods
