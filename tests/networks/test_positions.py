"""Each selection of tokens, against the model run on that row alone."""

import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import skrep
from skrep import SkrepWarning, extract_layers, intervene, watch

torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")

ZOO = runpy.run_path(str(Path(__file__).with_name("test_conformance.py")))
CHATS = runpy.run_path(str(Path(__file__).with_name("chats.py")))
FAMILIES, make_tokenizer = ZOO["FAMILIES"], CHATS["make_tokenizer"]
DECODERS = ["gpt2", "llama", "mamba"]
OTHER_DECODERS = [
    "openai-gpt",
    "gpt_neox",
    "bloom",
    "falcon",
    "phi",
    "opt",
    "mistral",
    "qwen2",
    "gemma2",
    "mixtral",
    "falcon_mamba",
]
RECENT = list(ZOO["RECENT_FAMILIES"])
ENCODERS = [
    n
    for n, c in FAMILIES.items()
    if c.inputs == "text" and n not in [*DECODERS, *OTHER_DECODERS, *RECENT, "rwkv"]
]
ROWS = [[0, 7, 8, 9, 10, 11], [0, 12, 13], [14, 15, 0, 16, 17]]
STEPS = {"min_new_tokens": 4, "max_new_tokens": 4}


def slow(names):
    return [pytest.param(name, marks=pytest.mark.slow) for name in names]


def language_model(name="llama", **options):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(name, **FAMILIES[name].config | options)
    model = hf.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for tensor in model.parameters():
        tensor += 0.1 * torch.randn_like(tensor)
    return model


@pytest.fixture(scope="module")
def chat_model():
    return language_model(vocab_size=CHATS["N_TOKENS"], max_position_embeddings=400)


def padded(side, rows=ROWS):
    return ZOO["padded"]({"input_ids": [torch.tensor(row) for row in rows]}, side)


@torch.no_grad()
def alone(model, ids, layer=1):
    ids = torch.as_tensor(ids)[None]
    return model(input_ids=ids, output_hidden_states=True).hidden_states[layer][0]


def assert_rows(found, expected):
    for values, row in zip(found, expected, strict=True):
        assert values.shape == tuple(row.shape)
        assert_allclose(values, row, atol=2e-4)


def by_row(model, inputs, **options):
    layers, index = extract_layers(
        model, inputs, layers="hidden_1", pooling="tokens", return_index=True, **options
    )
    return [layers["hidden_1"][index == row] for row in range(index.max() + 1)]


@torch.no_grad()
def edited_places(model, inputs, **options):
    before = model(**inputs, output_hidden_states=True).hidden_states[1]
    with intervene(model, "hidden_1", np.ones(16), **options):
        after = model(**inputs, output_hidden_states=True).hidden_states[1]
    return (after != before).any(-1)


# Each form, as a function of the inputs, and the tokens that it takes from each row.
FORMS = {
    "last": (lambda inputs: "last", [[5], [2], [4]]),
    "by row": (lambda inputs: [2, -3, 1], [[2], [0], [1]]),
    "slice": (lambda inputs: slice(1, None, 2), [[1, 3, 5], [1], [1, 3]]),
    "slice from the end": (
        lambda inputs: slice(-4, -1),
        [[2, 3, 4], [0, 1], [1, 2, 3]],
    ),
    "mask": (lambda inputs: inputs["input_ids"] % 2 == 1, [[1, 3, 5], [2], [1, 4]]),
    "content": (lambda inputs: "content", [[1, 2, 3, 4, 5], [1, 2], [1, 3, 4]]),
    "prompt": (lambda inputs: "prompt", [list(range(len(row))) for row in ROWS]),
}


@pytest.mark.parametrize("name", ["gpt2", *slow(["llama", "mamba", *OTHER_DECODERS])])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_form_means_the_same_everywhere(name, side):
    model, inputs = language_model(name), padded(side)
    states = [alone(model, row) for row in ROWS]
    for form, chosen in FORMS.values():
        positions = form(inputs)
        expected = [of_row[some] for of_row, some in zip(states, chosen, strict=True)]
        assert_rows(by_row(model, inputs, positions=positions, batch_size=2), expected)

        places = torch.zeros_like(inputs["input_ids"], dtype=torch.bool)
        for row, mask, some in zip(
            places, inputs["attention_mask"], chosen, strict=True
        ):
            row[mask.nonzero()[some, 0]] = True
        assert edited_places(model, inputs, positions=positions).equal(places)
        with watch(model, "hidden_1", positions=positions) as seen:
            state = model(**inputs, output_hidden_states=True).hidden_states[1]
        assert_rows(
            seen["hidden_1"],
            [of_row[some] for of_row, some in zip(state, places, strict=True)],
        )


@pytest.mark.parametrize("name", ["bert", *slow(sorted(set(ENCODERS) - {"bert"}))])
def test_an_encoder_keeps_its_first_token_as_content(name):
    model, inputs = ZOO["build"](name), padded("left")
    with pytest.raises(ValueError, match="tokenizer="):
        extract_layers(model, inputs, positions="content", pooling="mean")
    inputs["special_tokens_mask"] = inputs["input_ids"] < 3
    expected = [alone(model, row)[np.array(row) > 2] for row in ROWS]
    assert_rows(by_row(model, inputs, positions="content"), expected)


def test_a_decoder_without_a_head_is_told_by_experiment():
    model = ZOO["build"]("gpt2")
    found = by_row(model, padded("right"), positions="content")
    assert_rows(found[2:], [alone(model, ROWS[2])[[1, 3, 4]]])


@settings(max_examples=25)
@given(st.slices(6), st.sampled_from(["left", "right"]))
def test_a_slice_is_pythons(bounds, side):
    model = torch.nn.Sequential(torch.nn.Embedding(30, 2)).requires_grad_(False)
    ids, mask = padded(side).values()
    inputs = {"input": ids, "attention_mask": mask}
    if all(row[bounds] for row in ROWS):
        found = extract_layers(model, inputs, positions=bounds, pooling="mean")["0"]
        assert_rows(found, [model[0].weight[row[bounds]].mean(0) for row in ROWS])
    else:
        empty = [not row[bounds] for row in ROWS].index(True)
        with pytest.raises(ValueError, match=f"no token of row {empty}"):
            extract_layers(model, inputs, positions=bounds, pooling="mean")


def test_pooling_acts_on_the_selection():
    model, inputs = language_model(), padded("left")
    mask = (inputs["input_ids"] > 7) & (inputs["input_ids"] != 17)
    expected = [
        alone(model, row)[(np.array(row) > 7) & (np.array(row) != 17)] for row in ROWS
    ]

    def pooled(how):
        return extract_layers(model, inputs, positions=mask, pooling=how)["hidden_1"]

    for how, reduce in ZOO["POOLINGS"].items():
        assert_rows(pooled(how), map(reduce, expected))
    assert_allclose(pooled(None)[mask], torch.cat(expected), atol=1e-4)
    assert not pooled(None)[~mask].any()
    assert_allclose(pooled(lambda h, real: real.float()), mask)


def test_positions_of_an_encoder_decoder():
    model = ZOO["build"]("t5")
    rows = {
        "input_ids": ROWS,
        "decoder_input_ids": [[4, 5], [4, 6, 2, 7, 8, 9], [4, 3]],
    }
    rows = {key: [torch.tensor(row) for row in column] for key, column in rows.items()}
    options = {"positions": "content", "tokenizer": make_tokenizer(), "pooling": "mean"}
    found = extract_layers(
        model,
        ZOO["padded"](rows, "left"),
        layers=["hidden_1", "decoder_hidden_1"],
        **options | {"positions": slice(1, None)},
    )
    second = {key: column[1] for key, column in rows.items()}
    expected = ZOO["states_alone"](model, second)
    for name, layer in found.items():
        assert_allclose(layer[1], expected[name][1:].mean(0), atol=1e-4)
    one = {key: column[None] for key, column in second.items()}
    found = extract_layers(model, one, layers="decoder_hidden_1", **options)
    assert_allclose(
        found["decoder_hidden_1"][0],
        expected["decoder_hidden_1"][[1, 3, 4, 5]].mean(0),
        atol=1e-4,
    )


@pytest.mark.filterwarnings("ignore:.*copies of a row")
def test_each_position_and_a_mapping_give_a_map(tmp_path, rng, pyplot):
    model, ids = language_model(), rng.integers(3, 30, size=(60, 3))
    options = {"layers": "hidden_[01]", "positions": "each"}
    layers = extract_layers(model, ids, out=tmp_path, **options)
    assert (
        list(layers)
        == list(skrep.load_layers(tmp_path))
        == [(f"hidden_{k}", i) for k in range(2) for i in range(3)]
    )
    assert_allclose(layers["hidden_1", 2][7], alone(model, ids[7])[2], atol=1e-5)
    report = skrep.probe_layers(
        layers,
        ids[:, 1] > 15,
        probe=skrep.RidgeProbeClassifier(),
        n_controls=0,
        random_state=0,
    )
    assert report.plot().images[0].get_array().shape == (2, 3)

    named = extract_layers(
        model, padded("left"), layers="hidden_1", positions={"a": 1, "b": "last"}
    )
    assert_rows(named["hidden_1", "b"], [alone(model, row)[-1] for row in ROWS])
    with watch(model, "hidden_1", positions="each") as seen:
        model(**padded("right"))
    assert [len(row) for row in seen["hidden_1", 4]] == [1, 0, 1]
    assert_allclose(seen["hidden_1", 4][2][0], alone(model, ROWS[2])[4], atol=1e-4)


HEADS = {
    "gpt2": "h.1.attn.c_proj:input",
    "llama": "layers.1.self_attn.o_proj:input",
    "bert": "encoder.layer.1.attention.output.dense:input",
    "distilbert": "transformer.layer.1.attention.out_lin:input",
    "gpt_neox": "layers.1.attention.dense:input",
    "bloom": "h.1.self_attention.dense:input",
    "falcon": "h.1.self_attention.dense:input",
    "opt": "decoder.layers.1.self_attn.out_proj:input",
    "t5": "encoder.block.1.layer.0.SelfAttention.o:input",
}


@pytest.mark.parametrize("name", HEADS)
def test_heads_are_the_parts_of_the_last_projections_input(name):
    model, inputs, layer = ZOO["build"](name), padded("left"), HEADS[name]
    whole = extract_layers(model, inputs, layers=layer, pooling="mean")[layer]
    heads = extract_layers(model, inputs, layers=layer, pooling="mean", split="heads")
    assert list(heads) == [(layer, 0), (layer, 1)]
    assert_allclose(np.hstack(list(heads.values())), whole, atol=1e-6)
    for mixed in ("hidden_1", layer.removesuffix(":input")):
        with pytest.raises(ValueError, match="not known to be attention heads"):
            extract_layers(model, inputs, layers=mixed, split="heads")


def test_shared_keys_have_fewer_heads_and_fused_ones_are_refused():
    layers = "layers.0.self_attn.[qk]_proj"
    heads = extract_layers(
        ZOO["build"]("llama"), padded("left"), layers=layers, split="heads"
    )
    assert [head for _, head in heads] == [0, 1, 0]
    gpt2 = ZOO["build"]("gpt2")
    with pytest.raises(ValueError, match="not known"):
        extract_layers(gpt2, padded("left"), layers="h.0.attn.c_attn", split="heads")
    assert len(extract_layers(gpt2, padded("left"), layers="hidden_1", split=4)) == 4
    with pytest.raises(ValueError, match="5 equal parts"):
        extract_layers(gpt2, padded("left"), layers="hidden_1", split=5)


def chat(*texts, system=None):
    roles = ["user", "assistant"] * len(texts)
    messages = [
        {"role": role, "content": text}
        for role, text in zip(roles, texts, strict=False)
    ]
    return [{"role": "system", "content": system}, *messages] if system else messages


CONVERSATIONS = [
    chat("assistant", "user", "model", "assistant"),
    chat("Say: no.", "Say: no."),
    chat("Größe?", "a", "a", "€ 5", "And so?"),
]


def spoken(tokenizer, messages, role):
    """Return a chat's ids, and a role's tokens, which change if its text is changed."""

    def encode(messages):
        asks = messages[-1]["role"] != "assistant"
        text = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=asks
        )
        return np.array(tokenizer(text, add_special_tokens=False)["input_ids"])

    blanked = [
        {**m, "content": "#" * len(m["content"].encode())} if m["role"] == role else m
        for m in messages
    ]
    return encode(messages), encode(messages) != encode(blanked)


@pytest.mark.parametrize("template", CHATS["TEMPLATES"])
@pytest.mark.parametrize("role", ["user", "assistant"])
def test_roles_select_the_text_of_their_messages(chat_model, template, role):
    tokenizer = make_tokenizer(template)
    rows, marks = zip(
        *(spoken(tokenizer, messages, role) for messages in CONVERSATIONS), strict=True
    )
    expected = [
        alone(chat_model, ids)[mark] for ids, mark in zip(rows, marks, strict=True)
    ]
    options = {"positions": role, "tokenizer": tokenizer}
    assert_rows(by_row(chat_model, CONVERSATIONS, batch_size=2, **options), expected)
    for side in ("left", "right"):
        inputs = padded(side, rows)
        assert_rows(by_row(chat_model, inputs, **options), expected)
        edited = edited_places(chat_model, inputs, **options)
        assert (
            edited[inputs["attention_mask"] == 1].tolist() == np.hstack(marks).tolist()
        )


@pytest.mark.parametrize("template", ["chatml", "llama", "gemma"])
def test_the_system_message_and_text_that_is_trimmed(chat_model, template):
    tokenizer = make_tokenizer(template)
    messages = chat("system", "x", system="user")
    for role in ("system", "user"):
        ids, marks = spoken(tokenizer, messages, role)
        if template == "gemma":  # nothing in its ids tells the two apart
            with pytest.raises(ValueError, match=r"merge|does not set"):
                by_row(chat_model, [messages], positions=role, tokenizer=tokenizer)
            continue
        found = by_row(chat_model, [messages], positions=role, tokenizer=tokenizer)
        assert_rows(found, [alone(chat_model, ids)[marks]])
    found = by_row(
        chat_model, [chat("a", " bc\n")], positions="assistant", tokenizer=tokenizer
    )
    assert len(found[0]) == (4 if template == "chatml" else 2)
    with pytest.raises(ValueError, match="Chat 1 has no message with the role 'ass"):
        by_row(
            chat_model,
            [messages, chat("a")],
            positions="assistant",
            tokenizer=tokenizer,
        )


def test_assistant_masks_are_used_or_get_a_caution():
    model, inputs = language_model(), padded("left")
    inputs["assistant_masks"] = (inputs["input_ids"] % 2 == 1).long() * inputs[
        "attention_mask"
    ]
    expected = [
        alone(model, row)[some]
        for row, some in zip(ROWS, FORMS["mask"][1], strict=True)
    ]
    assert_rows(by_row(model, inputs, positions="assistant"), expected)
    assert edited_places(model, inputs, positions="assistant").equal(
        inputs["assistant_masks"] == 1
    )
    with pytest.warns(SkrepWarning, match="positions='assistant'"):
        extract_layers(model, inputs, pooling="mean")
    with pytest.warns(SkrepWarning, match="positions='assistant'"), watch(model):
        model(**inputs)
    inputs["assistant_masks"][1] = 0
    with pytest.raises(ValueError, match=r"no token of row 1.*generation tag"):
        by_row(model, inputs, positions="assistant")


@pytest.mark.parametrize("side", ["left", "right"])
def test_texts_get_their_special_tokens_once(chat_model, side):
    tokenizer = make_tokenizer(padding_side=side)
    expected = [
        alone(chat_model, tokenizer(text)["input_ids"]) for text in ("abc", "d")
    ]
    assert_rows(by_row(chat_model, ["<bos>abc", "d"], tokenizer=tokenizer), expected)
    spans = skrep.extract_spans(
        chat_model, tokenizer, ["<bos>abc"], [(0, 6, 7), (0, 0, 5)]
    )
    assert_allclose(spans["hidden_1"], expected[0][[2, 0]], atol=1e-5)
    mask = tokenizer(["abc", "d"], padding=True, return_tensors="pt")["input_ids"] > 4
    found = by_row(
        chat_model, np.array(["abc", "d"]), tokenizer=tokenizer, positions=mask
    )
    assert_rows(found, [of_row[1:] for of_row in expected])
    with pytest.raises(ValueError, match="Text 1 already has the special"):
        by_row(chat_model, ["abc", "<bos>d"], tokenizer=tokenizer, positions=mask)


def test_chats_reach_every_function_that_runs_a_model(chat_model, rng):
    tokenizer, y = make_tokenizer(), np.arange(40) % 2
    chats = [
        chat(str(rng.integers(999)), "ab"[label] * rng.integers(1, 4) + str(i))
        for i, label in enumerate(y)
    ]
    options = {"positions": "assistant", "tokenizer": tokenizer}
    layers = extract_layers(
        chat_model, chats, layers="hidden_1", pooling="mean", **options
    )
    features = skrep.LayerFeatures(chat_model, "hidden_1", pooling="mean", **options)
    assert_allclose(features.fit_transform(chats), layers["hidden_1"], atol=1e-5)
    assert (
        "hidden_1"
        in skrep.list_layers(chat_model, chats, tokenizer=tokenizer).table["name"]
    )
    study = {"layers": "hidden_1", "cv": 2, "random_state": 0, **options}
    with skrep.config_context(silence="all"):
        audit = skrep.audit_model(chat_model, chats, y, n_twins=2, **study)
        use = skrep.intervention_test(
            chat_model,
            chats,
            y,
            output=lambda out: out.logits[:, -1, 5:7],
            n_controls=2,
            **study,
        )
        expected = skrep.probe_layers(layers, y, cv=2, random_state=0).table["score"]
    assert audit.probes.table["score"] == pytest.approx(expected, abs=0.06)
    assert "positions assistant" in audit.methods
    assert use.table["position"] == "assistant"
    assert use.table["readable"]


@pytest.mark.parametrize(
    ("positions", "words"),
    [
        ("generated", "no token of row 0"),
        (slice(3, None), "no token of row 1"),
        (4, "row 1 has only 3"),
        ("each", "row 1 has 3"),
        (np.ones((3, 5), bool), "5 columns, but row 0 has 6"),
        (np.ones((2, 6), bool), "row 2 is in only one"),
        ([[True] * 6, [True] * 3, [True] * 5], "Row 1 of positions"),
        (np.arange(18).reshape(3, 6) < 12, "no token of row 2"),
        ("user", "needs tokenizer="),
        (slice(0.5), "no slice of integers"),
        ({"a": "each"}, "positions must be"),
    ],
)
def test_errors_name_the_row(positions, words):
    with pytest.raises(ValueError, match=words):
        extract_layers(
            language_model(), padded("right"), positions=positions, batch_size=1
        )


@pytest.mark.parametrize("inputs", ["abc", [], chat("a"), [["a", "b"]], ["a", None]])
def test_inputs_that_are_no_list_of_texts(chat_model, inputs):
    with pytest.raises(TypeError, match="texts only, or chats only"):
        extract_layers(chat_model, inputs, tokenizer=make_tokenizer())


def test_a_long_first_token_gets_a_caution_in_a_mean_over_unequal_texts():
    model = language_model("gpt2")
    model.transformer.wpe.weight[0] *= 40
    with pytest.warns(SkrepWarning, match="token 0.*positions='content'"):
        extract_layers(model, padded("left"), pooling="mean", batch_size=1)
    extract_layers(model, padded("left"), pooling="mean", positions="content")
    extract_layers(model, padded("left", ROWS[:1] * 2), pooling="mean")


@pytest.mark.parametrize(
    "function",
    [
        "rsa",
        "mutual_knn",
        "svcca",
        "pwcca",
        "mean_cca",
        "procrustes_distance",
        "describe_layers",
    ],
)
def test_far_rows_get_a_caution_from_every_measure(rng, function):
    A, B = rng.normal(size=(2, 300, 20))
    others = () if function == "describe_layers" else (B,)
    getattr(skrep, function)(A, *others)
    A[::15] += 25 * rng.normal(size=20)
    with pytest.warns(SkrepWarning, match="a few rows carry.*content"):
        getattr(skrep, function)(A, *others)


def test_padding_that_spoils_one_position_is_noticed():
    class Leaky(torch.nn.Module):
        """A row's last position gets a little of the padding after it."""

        def forward(self, x):
            return x + 0.1 * torch.nn.functional.pad(x[:, 1:] == 9, (0, 0, 0, 1))

    x, mask = torch.randn(2, 64, 8).bfloat16(), torch.ones(2, 64)
    x[1, 48:], mask[1, 48:] = 9, 0
    model = torch.nn.Sequential(Leaky())
    found = extract_layers(
        model,
        {"input": x, "attention_mask": mask},
        pooling="last",
        layout="batch,position,unit",
    )
    assert_allclose(found["0"][1], x[1, 47].float())


# Generation.


@pytest.mark.parametrize("name", [*DECODERS, *slow(OTHER_DECODERS)])
@pytest.mark.parametrize("cache", ["dynamic", "none", "static"])
def test_generated_tokens_are_seen_once(name, cache):
    model, inputs = language_model(name), padded("left")
    if cache == "static" and ("mamba" in name or name == "openai-gpt"):
        pytest.skip("The model has no static cache.")
    if name == "openai-gpt":  # it counts padding among its positions
        inputs = padded("left", ROWS[:1])
    options = (
        STEPS
        | {
            "static": {"cache_implementation": "static"},
            "none": {"use_cache": False},
            "dynamic": {},
        }[cache]
    )
    positions = {
        name: name for name in ("all", "prompt", "generated", "last", "content")
    }
    with watch(model, "hidden_1", positions=positions | {"six": 6}) as seen:
        ids = model.generate(**inputs, **options)
    with (
        intervene(model, "hidden_1", lambda h: h * 0, positions=6),
        watch(model, "hidden_1") as edited,
    ):
        model.generate(**inputs, **options)
    for i, prompt in enumerate(ROWS[: len(ids)]):
        n, text = len(prompt), ids[i, 6 - len(prompt) : -1]
        states = alone(model, text)
        is_content = (text > 2) & (torch.arange(len(text)) > 0)
        expected = [
            states,
            states[:n],
            states[n:],
            states[n - 1 :],
            states[is_content],
            states[6:7],
        ]
        assert_rows([seen[key][i] for key in seen], expected)
        assert np.flatnonzero(~edited["hidden_1"][i].any(1)).tolist() == [6] * (n > 3)
    assert "generate" not in vars(model)


def test_a_row_that_ends_early_has_what_it_has_alone():
    model, inputs = language_model(), padded("left")
    end = model.generate(**inputs, **STEPS)[0, 7].item()
    options = {"max_new_tokens": 6, "eos_token_id": end}
    with watch(model, "hidden_1", positions="generated") as together:
        model.generate(**inputs, **options)
    with watch(model, "hidden_1", positions="generated") as apart:
        for row in ROWS:
            model.generate(torch.tensor([row]), **options)
    assert_rows(together["hidden_1"], apart["hidden_1"])
    with watch(model, "lm_head", positions="last") as logits:
        model.generate(**inputs, **options)
    assert [len(row) - 1 for row in logits["lm_head"]] == list(
        map(len, apart["hidden_1"])
    )
    assert len(together["hidden_1"][0]) < 2 < max(map(len, together["hidden_1"]))


def test_a_second_generation_from_the_first_has_a_prompt_of_its_own():
    model = language_model()
    with watch(
        model, ["hidden_*", "model.layers.*.mlp"], positions="generated"
    ) as seen:
        ids = model.generate(torch.tensor(ROWS[:1]), use_cache=False, **STEPS)
        assert len(seen["hidden_2"]) == 1
        model.generate(
            ids, use_cache=False, do_sample=True, num_return_sequences=2, **STEPS
        )
    assert len(seen) == 5
    assert [len(row) for row in pickle.loads(pickle.dumps(seen))["hidden_2"]] == [3] * 3


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_a_loop_of_ones_own_and_a_prompt_in_chunks():
    model, ids = language_model(), torch.tensor(ROWS[:1])
    with watch(model, "hidden_1", positions={"all": "all", "new": "generated"}) as seen:
        cache = hf.DynamicCache()
        for part in ids.split(4, dim=1):
            model(part, past_key_values=cache)
        whole = model.generate(ids, prefill_chunk_size=2, **STEPS)[0, :-1]
    assert_rows(seen["hidden_1", "all"], [alone(model, ids[0]), alone(model, whole)])
    assert [len(row) for row in seen["hidden_1", "new"]] == [2, 3]


@pytest.mark.parametrize("use_cache", [True, False])
def test_a_reply_is_the_assistants_while_it_is_generated(chat_model, use_cache):
    tokenizer, messages = make_tokenizer("gemma"), chat("a", "bc", "d")
    ids, marks = spoken(tokenizer, messages, "assistant")
    with watch(
        chat_model, "hidden_1", positions="assistant", tokenizer=tokenizer
    ) as seen:
        whole = chat_model.generate(
            torch.tensor(ids)[None],
            use_cache=use_cache,
            suppress_tokens=[0, 1, 3, 4],
            **STEPS,
        )
    assert_rows(
        seen["hidden_1"],
        [alone(chat_model, whole[0, :-1])[np.append(marks, [True] * 3)]],
    )


def test_an_encoder_decoder_is_watched_on_both_sides():
    config = hf.AutoConfig.for_model(
        "t5", **FAMILIES["t5"].config, decoder_start_token_id=0
    )
    model = hf.AutoModelForSeq2SeqLM.from_config(config).eval()
    with watch(model, ["hidden_1", "decoder_hidden_1"]) as seen:
        ids = model.generate(**padded("right"), **STEPS)
    row = {"input_ids": torch.tensor(ROWS[1]), "decoder_input_ids": ids[1, :-1]}
    expected = ZOO["states_alone"](model, row)
    assert_rows([seen[name][1] for name in seen], [expected[name] for name in seen])
    keys = "decoder.block.0.layer.1.EncDecAttention.k"
    with watch(model, keys) as seen:
        model.generate(**padded("right"), use_cache=False, **STEPS)
    assert list(map(len, seen[keys])) == list(map(len, ROWS))


def test_what_watch_cannot_follow_is_never_silent():
    model, ids = language_model(), torch.tensor(ROWS[:1])
    with pytest.raises(ValueError, match="beams"), watch(model):
        model.generate(ids, num_beams=2, **STEPS)
    with pytest.raises(ValueError, match="only on the last"), watch(model, "lm_head"):
        model.generate(ids, **STEPS)
    with pytest.warns(SkrepWarning, match="No layer was recorded"), watch(model):
        pass


@pytest.mark.parametrize("kind", ["PromptTuningConfig", "PrefixTuningConfig"])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@torch.no_grad()
def test_virtual_tokens_are_not_real(kind, name):
    peft = pytest.importorskip("peft")
    config = getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(language_model(name), config).eval()
    states = [alone(model, row)[-len(row) :] for row in ROWS]
    inputs = padded("right")
    assert_rows(by_row(model, inputs), states)
    assert_rows(by_row(model, inputs, positions=2), [of_row[2:3] for of_row in states])
    for positions, expected in [
        (2, inputs["input_ids"] * 0 + torch.arange(6) == 2),
        (inputs["input_ids"] > 8,) * 2,
    ]:
        edited = edited_places(model, inputs, positions=positions)
        assert edited[:, -6:].equal(expected)
        assert not edited[:, :-6].any()
    with watch(model, "hidden_1", positions={"a": "content", "b": "generated"}) as seen:
        ids = model.generate(
            input_ids=torch.tensor(ROWS[:1]), suppress_tokens=[0, 1], **STEPS
        )
    whole = alone(model, ids[0, :-1])[-9:]
    assert_rows([seen[key][0] for key in seen], [whole[1:], whole[6:]])


def test_an_audit_of_several_positions_has_a_page(rng, pyplot):
    ids = rng.integers(3, 30, size=(24, 2))
    with skrep.config_context(silence="all"):
        audit = skrep.audit_model(
            language_model(),
            ids,
            np.arange(24) % 2,
            layers="hidden_1",
            positions="each",
            n_twins=0,
            cv=2,
            output=lambda out, rows: out.logits[:, -1, 5].numpy() + rows > 12,
            random_state=0,
        )
    assert audit.uses["y"].table["position"].tolist() == ["0", "1"]
    assert "<img" in audit._repr_html_() or "<svg" in audit._repr_html_()


def test_padding_without_a_mask_is_marked_or_refused():
    model, inputs = language_model(), padded("right")
    ids = inputs["input_ids"]
    expected = [alone(model, row)[-1] for row in ROWS]
    assert_rows(extract_layers(model, ids, positions="last")["hidden_1"], expected)
    loader = torch.utils.data.DataLoader(ids, batch_size=3)
    with pytest.raises(ValueError, match=r"are padded.*attention_mask"):
        extract_layers(model, loader, positions="last")
    with pytest.raises(ValueError, match="are padded"), watch(model, positions="last"):
        model(ids)
    with pytest.raises(ValueError, match="also a real token"):
        extract_layers(model, ids.where(ids != 1, 2), positions="last")
    ended = torch.tensor([[5, 6, 2], [7, 8, 2]])
    assert extract_layers(model, ended, pooling="tokens")["hidden_1"].shape == (6, 16)
    marked = {"input_ids": ids.where(ids != 1, 29), "padding_mask": ids == 1}
    assert_rows(extract_layers(model, marked, positions="last")["hidden_1"], expected)
    marked["input_ids"] = torch.arange(3, 3 + ids.numel()).view(ids.shape) % 26 + 3
    with pytest.raises(ValueError, match="by which value"):
        extract_layers(model, marked)


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_default_positions_suit_the_model(name, rng):
    model = language_model() if name == "llama" else ZOO["build"](name)
    ids, y = rng.integers(3, 30, size=(24, 3)), np.arange(24) % 2
    options = {"layers": "hidden_1", "cv": 2, "random_state": 0}
    with skrep.config_context(silence="all"):
        audit = skrep.audit_model(model, ids, y, n_twins=0, **options)
        of_one_token = skrep.audit_model(model, ids[:, :1], y, n_twins=0, **options)
        use = skrep.intervention_test(
            model, ids, y, output=lambda out: out[0][:, -1, :2], n_controls=2, **options
        )
    assert audit.settings.get("positions") == ("content" if name == "llama" else None)
    assert "positions" not in of_one_token.settings
    assert use.table["position"] == ("last" if name == "llama" else "all")


def test_the_twin_of_an_offloaded_model_is_offloaded_too(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model, ids = language_model(), torch.tensor(ROWS[:1])
    expected = extract_layers(skrep.random_twin(model, random_state=0), ids)
    places = {"model.layers.1": "disk", "model.layers.0": "cpu", "lm_head": "cpu"}
    places |= {
        f"model.{name}": "cpu" for name in ("embed_tokens", "norm", "rotary_emb")
    }
    accelerate.dispatch_model(model, places, offload_dir=tmp_path / "weights")
    twin = skrep.random_twin(model, random_state=0)
    assert twin.hf_device_map == places
    assert twin.model.layers[1].mlp.up_proj.weight.is_meta
    found = extract_layers(twin, ids, out=tmp_path / "layers")
    assert_allclose(found["hidden_2"], expected["hidden_2"], atol=1e-6)
