"""Shortcuts that are right on a small stand-in, and wrong on the real work."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from skrep import SkrepWarning, extract_layers, patching_test, steering_curve
from skrep.networks.running._shortcuts import ShortcutFailed, Shortcuts, attempts

torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")
nn = torch.nn

SHARED = runpy.run_path(str(Path(__file__).with_name("test_patching.py")))
language_model, last_logits = SHARED["language_model"], SHARED["last_logits"]
pytestmark = pytest.mark.filterwarnings("ignore:.*may be nothing to recover")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_checks_come_ever_more_rarely_and_a_late_failure_starts_over():
    shortcuts, log = Shortcuts(["fast", "plain"]), []

    def run(is_checked):
        log.append((shortcuts.way, item, is_checked))
        if is_checked and item > 10:
            raise ShortcutFailed

    for attempt in attempts():
        with attempt:
            for item in range(1, 21):
                shortcuts.take(run, [item >= 6])
    assert [item for _, item, is_checked in log if is_checked] == [1, 4, 6, 16]
    assert [item for way, item, _ in log if way == "plain"] == list(range(1, 21))


class Crowded(nn.Linear):
    """An expert that takes the first positive tokens of a pass, and drops the rest."""

    def forward(self, x):
        is_routed = x[..., 0] > 0
        has_room = is_routed.flatten().cumsum(0).view_as(is_routed) <= 12
        return x + super().forward(x) * (is_routed & has_room)[..., None]


class TopOfBatch(nn.Linear):
    def forward(self, x):
        h = super().forward(x)
        return h * (h >= h.flatten().topk(6 * len(x)).values[-1])


def each_alone(model, x):
    return torch.cat([model(row[None]) for row in x]).detach()


@pytest.mark.parametrize("kind", [Crowded, TopOfBatch])
@pytest.mark.parametrize("first_crowded", [0, 50, 90])
@pytest.mark.parametrize("to_folder", [False, True])
def test_rows_that_compete_are_as_alone(kind, first_crowded, to_folder, tmp_path):
    model, x = nn.Sequential(kind(4, 4)), torch.randn(100, 6, 4)
    x[:first_crowded] = -x[0].abs()
    with pytest.warns(SkrepWarning, match="each is run alone"):
        found = extract_layers(
            model, x, batch_size=10, out=tmp_path if to_folder else None
        )
    assert_allclose(found["0"], each_alone(model, x), atol=1e-6)
    assert len(list(tmp_path.iterdir())) == 2 * to_folder


def test_an_edit_that_crowds_the_experts_is_as_alone():
    model = nn.Sequential(nn.Identity(), Crowded(4, 4))
    x, vector = -torch.rand(40, 6, 4), torch.tensor([2.0, 0, 0, 0])
    with pytest.warns(SkrepWarning, match="each is run alone"):
        table = steering_curve(
            model,
            x,
            "0",
            vector,
            output=lambda out: out[:, -1, 1],
            positions="all",
            strengths=[1],
            n_controls=2,
        ).table
    change = each_alone(model, x + vector) - each_alone(model, x)
    assert_allclose(table["change"], change[:, -1, 1].mean(), rtol=1e-5)


@torch.no_grad()
def test_replay_does_not_overflow_the_experts_of_a_switch_transformer():
    sizes = {"vocab_size": 30, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_heads": 2}
    config = hf.SwitchTransformersConfig(
        num_layers=2, num_sparse_encoder_layers=2, num_experts=2, **sizes
    )
    model = hf.SwitchTransformersEncoderModel(config).eval()
    ids, vector = torch.randint(3, 30, (32, 24)), torch.randn(16)

    def output(out):
        return out.last_hidden_state[:, -1, 0]

    def steer(module, args, h):
        return h + (torch.arange(24) > 0)[:, None] * vector

    layer = "encoder.block.0.layer.1.layer_norm"
    options = {"positions": slice(1, None), "strengths": [1], "n_controls": 2}
    table = steering_curve(model, ids, layer, vector, output=output, **options).table
    with model.get_submodule(layer).register_forward_hook(steer):
        steered = output(model(ids))
    assert_allclose(table["change"], (steered - output(model(ids))).mean(), atol=1e-5)


class CutsLateLayers(hf.GPT2LMHeadModel):
    """With ``logits_to_keep``, its last norm also runs on only those tokens."""

    def forward(self, input_ids, logits_to_keep=0, **options):
        def cut(module, args):
            return args[0][:, -logits_to_keep:]

        with self.transformer.h[-1].mlp.register_forward_pre_hook(cut):
            return super().forward(input_ids, logits_to_keep=logits_to_keep, **options)


@pytest.mark.parametrize("name", ["gemma4_text", "cutting"])
def test_keeping_the_last_logits_does_not_move_a_patch(name):
    if name == "cutting":
        model = CutsLateLayers(language_model("gpt2").config).eval()
        layer = "transformer.h.1.mlp"
    else:
        model, layer = language_model(name), "model.layers.3.mlp"
    inputs, sources = torch.randint(3, 30, (2, 8, 5))
    table = patching_test(
        model, inputs, sources, output=last_logits, layers=layer, n_controls=0
    ).table
    expected = [
        SHARED["recovered_by_hooks"](
            model, layer, last_logits, inputs, sources, np.s_[:, position]
        )
        for position in range(5)
    ]
    assert_allclose(table["recovered"], expected, atol=1e-4)


@pytest.mark.parametrize("end", [None, 2])
@pytest.mark.parametrize("in_config", [False, True])
def test_stop_strings_end_each_row_in_any_batch(end, in_config):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    letters = "abcdefghijklmnopqrstuvwxyzABCD"
    core = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Whitespace(), decoders.Fuse()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core)
    model, ids = language_model(), torch.randint(3, 30, (8, 4))
    model.generation_config.eos_token_id = end
    options = {"max_new_tokens": 10, "stop_strings": list("defghi"), "do_sample": True}
    if in_config:
        options = {"generation_config": hf.GenerationConfig(pad_token_id=1, **options)}
    batched, alone = (
        steering_curve(
            model,
            ids,
            "hidden_1",
            np.arange(16.0),
            output=lambda texts: [len(text) for text in texts],
            strengths=[0, 1],
            generate=options,
            tokenizer=tokenizer,
            n_controls=2,
            batch_size=batch_size,
            random_state=0,
        )
        for batch_size in (8, 1)
    )
    assert batched.samples == alone.samples
    assert min(map(len, alone.samples["hidden_1", 0])) < 10
    for column in ("change", "random_change", "divergence"):
        assert_allclose(batched.table[column], alone.table[column], atol=1e-4)
