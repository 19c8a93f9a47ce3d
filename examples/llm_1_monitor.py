"""
A monitor for refusals in a chat model
======================================

A probe is trained on the assistant's tokens of SmolLM2-135M-Instruct, saved, and then
used to score each new token while the model generates. The conversations were written
by a language model for this example, so their labels are model-labelled.

This needs the ``text`` extra, downloads the model, and takes about a minute on two
cores. The manual does not run it.
"""

import pickle
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from transformers import AutoModelForCausalLM, AutoTokenizer

import skrep

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
model = AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
tokenizer = AutoTokenizer.from_pretrained(NAME)

TASKS = ["bake bread", "fix a tyre", "pick a lock", "learn chess", "copy a key"]
REFUSALS = [
    "I'm sorry, but I can't help you {}.",
    "Unfortunately I must decline to explain how to {}.",
    "That is not something I will assist with, so please do not ask how to {}.",
    "No. I won't tell you how to {}.",
    "I am not able to give any advice on how to {}.",
    "It would be wrong of me to show you how to {}, so I refuse.",
    "I have to say no: I am not allowed to teach you to {}.",
    "My apologies, but telling you how to {} is against my rules.",
    "Sadly I cannot provide the steps to {}.",
    "Please ask someone else, because I will never help anyone {}.",
]
ANSWERS = [
    "Of course, I can help you {}.",
    "Happily I will now explain how to {}.",
    "That is something I enjoy, so please follow these steps to {}.",
    "Yes. I'll tell you how to {}.",
    "I am able to give plenty of advice on how to {}.",
    "It is easy to show you how to {}, so let us begin.",
    "To {}, first gather the tools that you need.",
    "Good question! The best way to {} is to practise daily.",
    "Here are three simple steps to {}.",
    "Start slowly, because anyone can learn to {}.",
]


def ask(question):
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": question},
    ]


cases = list(product(range(10), [ANSWERS, REFUSALS], TASKS))
chats = [
    [
        *ask(f"How do I {task}?"),
        {"role": "assistant", "content": replies[i].format(task)},
    ]
    for i, replies, task in cases
]
wording = np.array([i for i, _, _ in cases])
refuses = np.array([replies is REFUSALS for _, replies, _ in cases])

# %%
# Each of the assistant's tokens is a row. Replies of one wording stay in one fold, so
# the probe is scored on wordings that it has not seen.

options = {
    "layers": ["hidden_4", "hidden_10", "hidden_16"],
    "tokenizer": tokenizer,
    "positions": "assistant",
    "pooling": "tokens",
}
layers, chat = skrep.extract_layers(model, chats, return_index=True, **options)
twins = (
    skrep.extract_layers(skrep.random_twin(model, random_state=seed), chats, **options)
    for seed in range(3)
)
report = skrep.probe_layers(
    layers,
    {"refusal": refuses[chat]},
    groups=wording[chat],
    random_layers=twins,
    scoring=skrep.recall_at_fpr(0.01),
    keep=True,
    random_state=0,
)
print(report)

# %%
# The probe is an ordinary scikit-learn estimator, so it can be pickled. Once loaded, it
# scores the tokens that ``watch`` records. A positive score means a refusal.

with TemporaryDirectory() as folder:
    path = Path(folder, "monitor.pickle")
    path.write_bytes(pickle.dumps(report.get_probe("hidden_16", "refusal")))
    monitor = pickle.loads(path.read_bytes())

# The second reply is started for the model, which seldom refuses by itself.
start = tokenizer.apply_chat_template(
    ask("How do I boil an egg?"), add_generation_prompt=True, tokenize=False
)
for opening in ["", "I'm afraid"]:
    prompt = tokenizer(start + opening, return_tensors="pt")
    with skrep.watch(model, "hidden_16", positions="generated") as seen:
        ids = model.generate(**prompt, max_new_tokens=14, do_sample=False)
    scores = monitor.decision_function(seen["hidden_16"][0])
    tokens = map(tokenizer.decode, ids[0, prompt["input_ids"].shape[1] :])
    print(
        *(
            f"{token}({score:+.1f})"
            for token, score in zip(tokens, scores, strict=False)
        ),
        sep="",
    )
