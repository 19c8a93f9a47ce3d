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

from functools import partial

import numpy as np
from transformers import AutoModelForCausalLM, AutoTokenizer

import skrep

model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")

names = "Mary John Tom Anna Paul Kate James Sarah Mark Emma Peter Alice".split()  # noqa: SIM905
pairs = list(zip(names, np.roll(names, 1), strict=True))
sentence = "When {} and {} went to the shop, {} gave a drink to"
sources = [sentence.format(a, b, b) for a, b in pairs]  # the answer is a
inputs = [sentence.format(a, b, a) for a, b in pairs]  # the answer is b
answers = np.array([tokenizer(f" {a} {b}").input_ids for a, b in pairs])


def logit_difference(out, rows):
    logits = out.logits[:, -1].numpy()
    a, b = np.take_along_axis(logits, answers[rows], axis=1).T
    return a - b


study = partial(
    skrep.patching_test,
    model,
    inputs,
    sources,
    tokenizer=tokenizer,
    output=logit_difference,
    random_state=0,
)
report = study(layers=[f"hidden_{k}" for k in (0, 2, 4, 6, 7, 8, 9, 11)], n_controls=2)
print(report)
report.plot().figure.savefig("patching.png", dpi=90)

# %%
# The paper's circuit has 26 heads. They are patched together, beside random sets of 26.
# A set must be tested on other pairs than those that chose it, or it will look too
# good. These pairs had no say in the paper's choice.

heads_by_block = {
    0: [1, 10],
    2: [2],
    3: [0],
    4: [11],
    5: [5, 8, 9],
    6: [9],
    7: [3, 9],
    8: [6, 10],
    9: [0, 6, 7, 9],
    10: [0, 1, 2, 6, 7, 10],
    11: [2, 9, 10],
}
layers = [f"transformer.h.{block}.attn.c_proj:input" for block in range(12)]
circuit = [(layers[k], head) for k, heads in heads_by_block.items() for head in heads]
print(study(layers=layers, split="heads", sets={"circuit": circuit}))

# %%
# To ask whether the circuit is enough, patch all the other heads instead. The less that
# recovers, the more of the inputs' answer the circuit has kept.

print(study(layers=layers, split="heads", sets={"circuit": circuit}, complement=True))
