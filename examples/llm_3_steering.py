"""
Steering a verb's number, and breaking the model
================================================

The difference between plural and singular sentences in a layer of distilgpt2 makes the
model prefer "are" to "is". Random vectors of the same length do not. At high strengths
the divergence shows that any such vector also ruins the model's other predictions.

.. image:: /images/steering.png

This needs the ``text`` and ``plot`` extras, downloads the model, and takes half a
minute on two cores. The manual does not run it.
"""

from transformers import AutoModelForCausalLM, AutoTokenizer

import skrep

model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")

nouns = [
    "dog",
    "cat",
    "teacher",
    "doctor",
    "student",
    "farmer",
    "pilot",
    "driver",
    "writer",
    "singer",
]
texts = [f"The {noun}{ending} near the house" for noun in nouns for ending in ("", "s")]
last = skrep.extract_layers(model, texts, tokenizer=tokenizer, positions="last")
direction = skrep.MassMeanProbe().fit(last["hidden_5"], [False, True] * 10).direction_

# %%
# The direction is tried on other nouns than those that it was found on.

others = [
    "player",
    "lawyer",
    "boy",
    "girl",
    "king",
    "artist",
    "worker",
    "author",
    "officer",
    "manager",
]
singular, plural = tokenizer(" is are").input_ids
report = skrep.steering_curve(
    model,
    [f"The {noun} behind the {place}" for noun in others for place in ("tree", "car")],
    "hidden_5",
    direction,
    tokenizer=tokenizer,
    output=lambda out: out.logits[:, -1, plural] - out.logits[:, -1, singular],
    strengths=[-4, -1, 0, 1, 2, 4, 8, 16],
    positions="last",
    groups=[noun for noun in others for _ in range(2)],
    random_state=0,
)
print(report)
report.plot()[0].figure.savefig("steering.png", dpi=90)
