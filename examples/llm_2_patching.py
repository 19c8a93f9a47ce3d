"""
Where GPT-2 keeps the indirect object
=====================================

In "When Mary and John went to the shop, John gave a drink to", GPT-2 prefers "Mary".
Each input here repeats the other name instead, and patching brings the answer back.
Wang et al. (2022) found that it moves from the repeated name to the last token in the
later layers.

.. image:: /images/patching.png

This needs the ``text`` and ``plot`` extras, downloads the model, and takes about a
minute on two cores. The manual does not run it.
"""

import numpy as np
from transformers import AutoModelForCausalLM, AutoTokenizer

import skrep

model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")

names = [
    "Mary",
    "John",
    "Tom",
    "Anna",
    "Paul",
    "Kate",
    "James",
    "Sarah",
    "Mark",
    "Emma",
]
pairs = list(zip(names, np.roll(names, 1), strict=True))
sentence = "When {} and {} went to the shop, {} gave a drink to"
sources = [sentence.format(a, b, b) for a, b in pairs]  # the answer is a
inputs = [sentence.format(a, b, a) for a, b in pairs]  # the answer is b
answers = np.array([tokenizer(f" {a} {b}").input_ids for a, b in pairs])


def logit_difference(out, rows):
    logits = out.logits[:, -1].numpy()
    a, b = np.take_along_axis(logits, answers[rows], axis=1).T
    return a - b


# The two sentences of a pair are the same up to the repeated name, which is token 9.
words = [",", "repeated name", "gave", "a", "drink", "to"]
report = skrep.patching_test(
    model,
    inputs,
    sources,
    tokenizer=tokenizer,
    output=logit_difference,
    layers=[f"hidden_{k}" for k in (0, 2, 4, 6, 7, 8, 9, 11)],
    positions={word: 8 + i for i, word in enumerate(words)},
    n_controls=2,
    random_state=0,
)
print(report)
report.plot().figure.savefig("patching.png", dpi=90)
