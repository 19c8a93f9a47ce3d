"""Tiny tokenizers with chat templates in the manner of three families of models."""

import pytest

tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")

TEMPLATES = {
    "chatml": (
        "{% if messages[0].role != 'system' %}<start>system\nBe kind.<end>\n{% endif %}"
        "{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}<end>{{ '\n' }}"
        "{% endfor %}{% if add_generation_prompt %}<start>assistant\n{% endif %}"
    ),
    "llama": (
        "<bos>{% for m in messages %}<start>{{ m.role }}<head>\n\n"
        "{{ m.content | trim }}<end>{% endfor %}"
        "{% if add_generation_prompt %}<start>assistant<head>\n\n{% endif %}"
    ),
    "llama 2": (
        "{% for m in messages %}{% if m.role == 'user' %}"
        "<bos>[INST] {{ m.content | trim }} [/INST]{% elif m.role == 'assistant' %}"
        " {{ m.content | trim }} <end>{% else %}{{ raise_exception('No system.') }}"
        "{% endif %}{% endfor %}"
    ),
    # It calls the assistant "model", and puts the system's text into the first turn.
    "gemma": (
        "<bos>{% set has_system = messages[0].role == 'system' %}"
        "{% for m in messages[has_system | int :] %}"
        "<start>{{ 'model' if m.role == 'assistant' else 'user' }}{{ '\n' }}"
        "{% if loop.first and has_system %}{{ messages[0].content }}\n\n{% endif %}"
        "{{ m.content | trim }}<end>{{ '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<start>model\n{% endif %}"
    ),
}
SPECIAL = ["<bos>", "<pad>", "<end>", "<start>", "<head>"]
N_TOKENS = len(SPECIAL) + 256


def make_tokenizer(template="llama", **options):
    """Return a tokenizer with a token for each byte, which adds its own first token."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {piece: i for i, piece in enumerate([*SPECIAL, *alphabet])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<bos> $A", special_tokens=[("<bos>", 0)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<bos>",
        pad_token="<pad>",
        eos_token="<end>",
        chat_template=TEMPLATES[template],
        model_input_names=["input_ids", "attention_mask"],
        **options,
    )
