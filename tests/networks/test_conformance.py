"""Many architectures, built tiny, against a plain forward pass of each input alone."""

import re
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose

from skrep import extract_layers, random_twin

torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")
nn = torch.nn

LENGTHS = [8, 3, 5, 8, 4]
TARGET_LENGTHS = [2, 8, 4, 3, 6]  # padded to the same length as the sources
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TOKENS = {"vocab_size": 30, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
TEXT = SIZES | TOKENS | {"intermediate_size": 24, "max_position_embeddings": 40}
LLAMA = TEXT | {"num_key_value_heads": 1, "head_dim": 8}
VIT = SIZES | {"intermediate_size": 24, "image_size": 8, "patch_size": 4}
T5 = TOKENS | {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
SWITCH = {
    "num_decoder_layers": 2,
    "num_sparse_encoder_layers": 1,
    "num_sparse_decoder_layers": 1,
    "num_experts": 4,
    "expert_capacity": 3,
}
SEQ2SEQ = {"d_model": 16} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in [("layers", 2), ("attention_heads", 2), ("ffn_dim", 24)]
}
BART = SEQ2SEQ | TOKENS | {"max_position_embeddings": 40}
MAMBA = TOKENS | {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4}
WAV = SIZES | {
    "intermediate_size": 24,
    "conv_dim": (8, 8),
    "conv_stride": (3, 2),
    "conv_kernel": (4, 3),
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
}
TOWERS = {"text_config": TEXT, "vision_config": VIT}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
# Four heads, of which two share each key. No head is as wide as a latent vector.
RECENT = TEXT | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
LATENT = TEXT | {
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 16,
    "kv_lora_rank": 12,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 4,
    "v_head_dim": 6,
}
HYBRID = RECENT | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
GEMMA = RECENT | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 4,
    "vocab_size_per_layer_input": 30,
    "hidden_size_per_layer_input": 4,
    "num_kv_shared_layers": 2,
}
RECENT_FAMILIES = {
    "qwen3_next": HYBRID | EXPERTS | {"shared_expert_intermediate_size": 8},
    "deepseek_v3": LATENT
    | ROUTED
    | {"first_k_dense_replace": 1, "n_group": 2, "topk_group": 1},
    "gemma3n_text": GEMMA
    | {"laurel_rank": 4, "activation_sparsity_pattern": [0.9, 0.9, 0.0, 0.0]},
    "recurrent_gemma": RECENT
    | {"block_types": ["recurrent", "attention"], "lru_width": 16},
    "qwen3_5_text": HYBRID,
    "gemma4_text": GEMMA | {"global_head_dim": 12},
    "gpt_oss": RECENT
    | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4},
    "glm4_moe": RECENT | ROUTED,
    "lfm2": RECENT | {"layer_types": ["conv", "full_attention"]},
    "jamba": RECENT
    | {
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "num_experts": 2,
        "use_mamba_kernels": False,
    },
    "minicpm3": LATENT,
    "afmoe": RECENT | EXPERTS,
    "smollm3": RECENT | {"no_rope_layer_interval": 2},
    **dict.fromkeys(["olmo3", "cohere2"], RECENT | SLIDING),
    **dict.fromkeys(["apertus", "nanochat"], RECENT),
}


class Case(NamedTuple):
    inputs: str
    config: dict


def cases(inputs, config, *names):
    return dict.fromkeys(names, Case(inputs, config))


# The keys are the model types of transformers.
FAMILIES = {
    **cases(
        "text",
        TEXT,
        "bert",
        "roberta",
        "electra",
        "deberta-v2",
        "mpnet",
        "fnet",
        "convbert",
        "roformer",
    ),
    **cases("text", TEXT | {"embedding_size": 8}, "albert"),
    **cases(
        "text", TEXT | {"embedding_size": 8, "intra_bottleneck_size": 8}, "mobilebert"
    ),
    **cases("text", TEXT | {"attention_window": 4}, "longformer"),
    **cases("text", SIZES | TOKENS | {"hidden_dim": 24}, "distilbert"),
    **cases(
        "text",
        TOKENS | {"d_model": 16, "n_layer": 2, "n_head": 2, "d_inner": 24, "d_head": 8},
        "xlnet",
    ),
    **cases(
        "text", TEXT, "gpt2", "openai-gpt", "gpt_neox", "bloom", "falcon", "phi", "rwkv"
    ),
    **cases("text", TEXT | {"ffn_dim": 24, "word_embed_proj_dim": 16}, "opt"),
    **cases("text", TEXT | {"block_size": 2, "num_random_blocks": 1}, "big_bird"),
    **cases("text pairs", BART | {"attention_window": 4}, "led"),
    **cases("text", LLAMA, "llama", "qwen2"),
    **cases("text", LLAMA | {"sliding_window": 4}, "mistral", "gemma2"),
    **cases("text", TEXT | {"local_attention": 4}, "modernbert"),
    **cases("text", LLAMA | {"num_local_experts": 3}, "mixtral"),
    **{name: Case("text", config) for name, config in RECENT_FAMILIES.items()},
    **cases("text", MAMBA, "mamba", "falcon_mamba"),
    **cases("text pairs", T5, "t5", "mt5"),
    **cases("text pairs", T5 | SWITCH, "switch_transformers"),
    **cases("text pairs", BART, "bart", "marian", "pegasus", "m2m_100"),
    **cases("images", VIT, "vit", "deit", "beit", "dinov2"),
    **cases(
        "images",
        VIT | {"num_register_tokens": 2},
        "dinov2_with_registers",
        "dinov3_vit",
    ),
    **cases(
        "images",
        {
            "image_size": 8,
            "patch_size": 2,
            "embed_dim": 8,
            "depths": [1, 1],
            "num_heads": [1, 1],
            "window_size": 2,
        },
        "swin",
    ),
    **cases("photos", RESNET, "resnet"),
    **cases("photos", RESNET | {"groups_width": 4}, "regnet"),
    **cases(
        "photos",
        {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2},
        "convnext",
    ),
    **cases("audio", WAV, "wav2vec2", "hubert", "wavlm"),
    **cases("audio", WAV | {"conv_pos_kernel_size": 3}, "data2vec-audio"),
    **cases(
        "spectra",
        SEQ2SEQ
        | TOKENS
        | {"num_mel_bins": 6, "max_source_positions": 8, "decoder_start_token_id": 0},
        "whisper",
    ),
    **cases("captions", TOWERS, "clip", "siglip"),
}


def ids(lengths):
    return [torch.randint(3, 30, (length,)) for length in lengths]


def rows_of(kind):
    """Return each argument as a list of unpadded rows."""
    return {
        "text": lambda: {"input_ids": ids(LENGTHS)},
        "text pairs": lambda: {
            "input_ids": ids(LENGTHS),
            "decoder_input_ids": ids(TARGET_LENGTHS),
        },
        "images": lambda: {"pixel_values": list(torch.randn(5, 3, 8, 8))},
        "photos": lambda: {"pixel_values": list(torch.randn(5, 3, 32, 32))},
        "audio": lambda: {"input_values": [torch.randn(11 * n) for n in LENGTHS]},
        "spectra": lambda: {
            "input_features": list(torch.randn(5, 6, 16)),
            "decoder_input_ids": ids(TARGET_LENGTHS),
        },
        # The longest text has as many tokens as an image has.
        "captions": lambda: {
            "input_ids": ids([5, 3, 4, 2, 5]),
            "pixel_values": list(torch.randn(5, 3, 8, 8)),
        },
    }[kind]()


def padded(rows, side):
    pad = torch.nn.utils.rnn.pad_sequence
    batch = {}
    for key, column in rows.items():
        if column[0].ndim > 1:
            batch[key] = torch.stack(column)
        else:
            batch[key] = pad(
                column, batch_first=True, padding_value=1, padding_side=side
            )
            mask = "decoder_attention_mask" if "decoder" in key else "attention_mask"
            ones = [torch.ones(len(row), dtype=torch.long) for row in column]
            batch[mask] = pad(ones, batch_first=True, padding_side=side)
    return batch


def build(name):
    """Return a model whose every tensor is far from how it starts, as if trained."""
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(name, **FAMILIES[name].config)
    model = hf.AutoModel.from_config(config).eval()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor += 0.1 * torch.randn_like(tensor)
    return model


@torch.no_grad()
def states_alone(model, row):
    """Return the hidden states of one input, each as (position, unit)."""
    output = model(
        **{key: value[None] for key, value in row.items()}, output_hidden_states=True
    )
    by_prefix = {
        "": output.get("hidden_states") or output.get("encoder_hidden_states"),
        "decoder_": output.get("decoder_hidden_states"),
        "text_": output.get("text_model_output", {}).get("hidden_states"),
        "vision_": output.get("vision_model_output", {}).get("hidden_states"),
    }

    def by_position(state):
        if state.ndim < 4:
            return state[0]
        has_streams = "pixel_values" not in row  # they come before the rows
        return (
            state[:, 0].transpose(0, 1).flatten(1)
            if has_streams
            else state[0].flatten(1).T
        )

    return {
        f"{prefix}hidden_{i}": by_position(state)
        for prefix, states in by_prefix.items()
        for i, state in enumerate(states or ())
    }


POOLINGS = {
    "mean": lambda h: h.mean(0),
    "first": lambda h: h[0],
    "last": lambda h: h[-1],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_every_row_is_that_input_alone(name):
    model, rows = build(name), rows_of(FAMILIES[name].inputs)
    alone = [
        states_alone(model, dict(zip(rows, row, strict=True)))
        for row in zip(*rows.values(), strict=True)
    ]
    assert len(alone[0]) >= 2
    for side, batch_size, pooling in [
        ("left", 5, "mean"),
        ("right", 2, "last"),
        ("left", 3, "first"),
        ("right", 1, "mean"),
    ]:
        layers = extract_layers(
            model,
            padded(rows, side),
            layers=list(alone[0]),
            pooling=pooling,
            batch_size=batch_size,
        )
        for layer, found in layers.items():
            expected = np.array([POOLINGS[pooling](states[layer]) for states in alone])
            assert_allclose(
                found,
                expected,
                atol=2e-5 * np.abs(expected).max(),
                err_msg=f"{layer}, {side}",
            )


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_a_twin_shares_nothing_learned(name):
    model = build(name)
    twin = random_twin(model, random_state=0)
    learned = model.state_dict()
    for key, tensor in twin.state_dict().items():
        assert not (tensor.is_floating_point() and tensor.equal(learned[key])), key
    inputs = padded(rows_of(FAMILIES[name].inputs), "right")
    *_, last = extract_layers(twin, inputs, pooling="mean").values()
    assert last.std(axis=0).mean() > 1e-4 * np.abs(last).mean()


@pytest.mark.parametrize("name", ["mamba", "rwkv"])
def test_weights_that_a_formula_sets_do_not_stop_a_twin(name):
    model = hf.AutoModel.from_config(
        hf.AutoConfig.for_model(name, **FAMILIES[name].config)
    )
    twin = random_twin(model, random_state=0)
    assert not twin.embeddings.weight.equal(model.embeddings.weight)


def test_weights_that_building_loads_are_refused():
    class Loading(hf.BertModel):
        def __init__(self, config):
            super().__init__(config)
            self.pooler.dense.weight.data = learned.clone()

    learned = torch.randn(16, 16)
    with pytest.raises(ValueError, match=r"did not redraw 'pooler\.dense\.weight'"):
        random_twin(Loading(hf.BertConfig(**TEXT)))


def test_a_parametrisation_without_an_inverse_has_layers_and_a_twin():
    class Symmetric(nn.Module):
        def forward(self, weight):
            return weight.triu() + weight.triu(1).T

    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    nn.utils.parametrize.register_parametrization(model[0], "weight", Symmetric())
    twin = random_twin(model, random_state=0)
    assert twin[0].weight.equal(twin[0].weight.T)
    assert (twin[0].weight != model[0].weight).all()
    assert list(extract_layers(twin, torch.randn(3, 4))) == ["0", "1"]


@pytest.mark.slow
@pytest.mark.parametrize("name", RECENT_FAMILIES)
def test_heads_are_counted_or_refused(name):
    model, inputs = build(name), padded(rows_of("text"), "right")
    found = {}
    for layer, module in model.layers[1].named_modules(prefix="layers.1"):
        for side in ("", ":input") if isinstance(module, nn.Linear) else ():
            try:
                heads = extract_layers(
                    model, inputs, layers=layer + side, split="heads"
                )
            except ValueError as error:
                assert re.search("not known to be|called 2 times", str(error))  # noqa: PT017
            else:
                found[layer.rpartition(".")[2].replace("out_", "o_") + side] = len(
                    heads
                )
    right = {"o_proj:input": 4, "q_proj": 4, "k_proj": 2, "v_proj": 2}
    if "q_lora_rank" in RECENT_FAMILIES[name]:
        right = {"o_proj:input": 4, "q_b_proj": 4, "kv_b_proj": 4}
    assert found == right | ({"gate_proj": 4} if name == "afmoe" else {})


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv1d(3, 4, 1), nn.Conv1d(3, 5, 3, padding=1)

    def forward(self, x):
        return torch.cat([self.a(x), self.b(x)], 1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(3, 8, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.rnn(x)[0]


def transformer():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    return nn.Sequential(nn.Linear(3, 4), nn.TransformerEncoder(layer, 2))


# How to build each model, and whether it has its positions last. None takes a mask.
PLAIN = {
    "GLU": (lambda: nn.Sequential(nn.Conv1d(3, 16, 1), nn.GLU(1)), True),
    "branches": (Branches, True),
    "strided": (lambda: nn.Sequential(nn.Conv1d(3, 8, 2, 2), nn.BatchNorm1d(8)), True),
    "group norm": (
        lambda: Residual(nn.Conv1d(3, 3, 3, padding=1), nn.GroupNorm(1, 3)),
        True,
    ),
    "LSTM": (Recurrent, False),
    "transformer": (transformer, False),
}


@pytest.mark.parametrize("name", PLAIN)
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("batch_size", [1, 3, 5])
def test_plain_modules_give_each_input_alone(name, side, batch_size):
    torch.manual_seed(0)
    make, has_positions_last = PLAIN[name]
    model = nn.Sequential(make()).eval()
    rows = [torch.randn(length, 3) for length in LENGTHS]
    mask = padded({"input_ids": ids(LENGTHS)}, side)["attention_mask"]
    x = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
    if has_positions_last:
        x, rows = x.transpose(1, 2), [row.T for row in rows]
    for net in (model, twin := random_twin(model, random_state=1)):
        inputs = {"input": x, "attention_mask": mask}
        found = extract_layers(
            net, inputs, layers="0", pooling="mean", batch_size=batch_size
        )
        expected = [
            net(row[None])[0].mean(1 if has_positions_last else 0) for row in rows
        ]
        assert_allclose(found["0"], torch.stack(expected).detach(), atol=1e-5)
    assert not next(twin.parameters()).equal(next(model.parameters()))
