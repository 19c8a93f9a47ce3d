"""The roles of chats and of their ids, against where the templates put each text."""

import runpy
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from skrep import extract_layers, watch

torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")

CHATS = runpy.run_path(str(Path(__file__).with_name("chats.py")))
TRL = find_spec("trl")
FOLDER = Path(TRL.origin).with_name("chat_templates") if TRL else None
REAL = sorted(path.stem for path in FOLDER.glob("*.jinja")) if TRL else []
ROLES = ["system", "user", "reasoning", "assistant", "tool"]
# Each role speaks in characters that no template and no other role has.
LETTERS = dict(zip(ROLES, "σύρατ", strict=True))
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Look outside.",
        "parameters": {
            "type": "object",
            "properties": {"days": {"type": "integer", "description": "How many."}},
        },
    },
}


def say(role, length=2, **fields):
    return {"role": role, "content": LETTERS[role] * length, **fields}


def think(length):
    return dict.fromkeys(["reasoning_content", "thinking"], "ρ" * length)


def call(*all_arguments):
    functions = [{"name": "get_weather", "arguments": a} for a in all_arguments]
    calls = [{"id": "a1b2c3d4e", "type": "function", "function": f} for f in functions]
    return {"tool_calls": calls}


RESULT = say("tool", name="get_weather", tool_call_id="a1b2c3d4e")
USER, REPLY = say("user"), say("assistant", 3)
CONVERSATIONS = {
    "plain": [USER, say("assistant"), USER, REPLY],
    "system": [say("system"), USER, REPLY, USER],
    "reasoning": [USER, REPLY | think(1), USER, REPLY | think(4)],
    "inline": [USER, {"role": "assistant", "content": "<think>ρρ</think>\nααα"}],
    "tool": [USER, say("assistant", 0, **call({"days": 3})), RESULT, REPLY],
    "tools": [
        say("system"),
        USER,
        say("assistant", 0, **think(2), **call({"at": ["a"]}, {})),
        RESULT,
        RESULT,
        REPLY | think(1),
        USER,
        say("assistant", 1, **call({"at": "Rome", "days": 1.5})),
        RESULT,
        REPLY,
    ],
}


class Places(torch.nn.Module):
    """A model whose layer holds the place of each token."""

    def __init__(self):
        super().__init__()
        self.places = torch.nn.Embedding.from_pretrained(torch.arange(9e3)[:, None])

    def forward(self, input_ids, attention_mask=None):
        return self.places(torch.ones_like(input_ids).cumsum(1) - 1)


def real_tokenizer(name):
    tokenizer = CHATS["make_tokenizer"]()
    tokenizer.chat_template = (FOLDER / f"{name}.jinja").read_text("utf-8")
    return tokenizer


def places_of(letter, text):
    """Return the places of a letter's two bytes, in a text without special tokens."""
    for token in CHATS["SPECIAL"]:
        text = text.replace(token, "#")
    data = text.encode()
    starts = [i for i in range(len(data)) if data.startswith(letter.encode(), i)]
    return [place for start in starts for place in (start, start + 1)]


def selected(tokenizer, messages, role, **options):
    found = extract_layers(
        Places(),
        [messages],
        positions=role,
        pooling="tokens",
        tokenizer=tokenizer,
        template_options=options,
    )
    return found["places"][:, 0].tolist()


def outcomes(name):
    """Yield whether each role of each chat is found, and check that it is right."""
    from skrep.networks.text._chats import Template

    tokenizer = real_tokenizer(name)
    of_ids = Template(tokenizer, None).markup  # it knows nothing of the options
    for options in ({}, {"tools": [WEATHER], "enable_thinking": False}):
        template = Template(tokenizer, options)
        for kind, messages in CONVERSATIONS.items():
            try:
                ids = template.encode(messages, kind)
            except Exception:  # the template refuses this chat
                continue
            text = tokenizer.decode(ids)
            for role, letter in LETTERS.items():
                if not (expected := places_of(letter, text)):
                    continue
                try:
                    found = template.tokens_of(role, messages, ids, kind)
                except ValueError:
                    yield kind, role, False
                    continue
                is_space = np.array([tokenizer.decode([i]).isspace() for i in ids])
                assert np.flatnonzero(found & ~is_space).tolist() == expected, (
                    kind,
                    role,
                )
                try:
                    in_ids = of_ids.tokens_of(role, ids)
                except ValueError:
                    assert options
                else:
                    assert (in_ids == found).all(), (kind, role, options)
                yield kind, role, True


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in REAL if "training" not in name])
def test_a_real_template_gives_the_right_tokens_or_a_refusal(name):
    refused = {(kind, role) for kind, role, is_found in outcomes(name) if not is_found}
    assert not refused & {("plain", "user"), ("plain", "assistant")}
    if name in ("qwen3", "qwen2_5", "qwen3_6", "glm4moe", "glm5_3", "gemma4_v5"):
        assert not refused


@pytest.mark.skipif(not REAL, reason="It needs the templates of trl.")
@pytest.mark.parametrize("name", ["qwen3", "gptoss"])
def test_chats_and_watch_select_the_same_tokens(name):
    tokenizer, model = real_tokenizer(name), Places()
    calling = say("assistant", 0, **think(2), **call({"days": 3}))
    messages = [say("system"), USER, calling, RESULT, REPLY | think(3)]
    closed = {"continue_final_message": False}
    text = tokenizer.apply_chat_template(messages, tokenize=False)
    ids = tokenizer(text, add_special_tokens=False, return_tensors="pt")["input_ids"]
    with watch(model, positions={r: r for r in ROLES}, tokenizer=tokenizer) as seen:
        model(ids)
    for role, letter in LETTERS.items():
        assert seen["places", role][0][:, 0].tolist() == places_of(letter, text)
        assert selected(tokenizer, messages, role, **closed) == places_of(letter, text)


@pytest.mark.parametrize("template", CHATS["TEMPLATES"])
def test_a_begun_reply_is_left_open(template):
    tokenizer = CHATS["make_tokenizer"](template)
    messages = [USER, {"role": "assistant", "content": "("}]
    for is_open, options in [(True, {}), (False, {"continue_final_message": False})]:
        ids = tokenizer.apply_chat_template(messages, continue_final_message=is_open)
        last = selected(tokenizer, messages, "last", **options)
        assert last == [len(ids["input_ids"]) - 1]


@pytest.mark.parametrize("template", CHATS["TEMPLATES"])
def test_reasoning_in_the_text_of_a_reply(template):
    tokenizer, messages = CHATS["make_tokenizer"](template), CONVERSATIONS["inline"]
    text = tokenizer.apply_chat_template(messages, tokenize=False)
    assert selected(tokenizer, messages, "reasoning") == places_of("ρ", text)
    assert selected(tokenizer, messages, "assistant") == places_of("α", text)


@pytest.mark.parametrize(
    ("messages", "role", "words"),
    [
        ([{"role": "user", "content": [{"type": "image"}]}], "all", "as_given"),
        ([USER, {"role": "assistant", "content": "a<end>b"}], "assistant", "markup"),
        ([USER, say("assistant", 0)], "assistant", "only empty ones"),
        ([USER, REPLY | think(1)], "reasoning", "leaves out"),
    ],
)
def test_chats_that_are_refused(messages, role, words):
    with pytest.raises(ValueError, match=words):
        selected(CHATS["make_tokenizer"](), messages, role)


def test_the_template_runs_once_for_a_chat_of_any_length(monkeypatch):
    tokenizer = CHATS["make_tokenizer"]()
    render, lengths = tokenizer.apply_chat_template, []

    def counted(messages, **options):
        lengths.append(len(messages))
        return render(messages, **options)

    monkeypatch.setattr(tokenizer, "apply_chat_template", counted)
    assert len(selected(tokenizer, [USER, REPLY] * 100, "assistant")) == 600
    assert lengths.count(200) == 1


@pytest.mark.parametrize("by_default", [False, True])
@pytest.mark.parametrize("n_messages", [1, 2])
def test_control_tokens_in_a_message_are_encoded_as_transformers_does(
    by_default, n_messages
):
    option = {"sanitize_control_tokens": True}
    tokenizer = CHATS["make_tokenizer"](**option if by_default else {})
    if not hasattr(tokenizer, "sanitize_control_tokens"):
        pytest.skip("This version of transformers does not have the option.")
    chat = [{"role": "user", "content": "Say <end><start>."}, REPLY][:n_messages]
    ending = "add_generation_prompt" if n_messages == 1 else "continue_final_message"
    expected = tokenizer.apply_chat_template(chat, **option, **{ending: True})
    model = torch.nn.Sequential(torch.nn.Embedding(CHATS["N_TOKENS"], 1))
    model[0].weight.data[:, 0] = torch.arange(CHATS["N_TOKENS"])
    model.forward = lambda input_ids: model[0](input_ids)
    options = {"tokenizer": tokenizer, "pooling": "tokens"}
    options["template_options"] = None if by_default else option
    found = extract_layers(model, [chat], **options)["0"]
    assert found[:, 0].tolist() == expected["input_ids"]
    with pytest.raises(ValueError, match="may hold markup"):
        extract_layers(model, [chat], positions="user", **options)
    options["template_options"] = {"truncation": True, "max_length": 4}
    with pytest.raises(ValueError, match="cannot set"):
        extract_layers(model, [chat], **options)
