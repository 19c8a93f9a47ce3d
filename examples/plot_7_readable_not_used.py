"""
Readable, but not used
======================

A network sees a shape and a colour, and is trained to tell the shape. A probe reads
both from its hidden layer. Erasing each in turn shows which one the rest of the network
needs.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.neural_network import MLPClassifier

import skrep

rng = np.random.default_rng(0)
shape, colour = rng.integers(2, size=(2, 3000))
X = rng.normal(size=(3000, 10))
X[:, :2] += 5 * np.column_stack([shape, colour])
net = MLPClassifier(64, random_state=0, max_iter=500).fit(X[:1500], shape[:1500])
H = skrep.extract_layers(net, X[1500:])["hidden_1"]


def head(H):
    return (H @ net.coefs_[-1] + net.intercepts_[-1] > 0).astype(int)


plt.rc("axes", prop_cycle=plt.cycler(color=["#0072B2", "#E69F00", "#009E73"]))
_, axes = plt.subplots(1, 2, figsize=(9, 3.6), sharey=True, layout="constrained")
for ax, name, concept in zip(axes, ["shape", "colour"], [shape, colour], strict=True):
    result = skrep.erasure_test(head, H, concept[1500:], shape[1500:], random_state=0)
    scores = [result.score, result.random_score, result.erased_score]
    ax.bar_label(ax.bar(["nothing", "a random\ndirection", name], scores), fmt="%.2f")
    ax.axhline(result.chance, ls=":", color="black")
    ax.set(title=f"A probe reads {name}: {result.concept_before:.2f}", xlabel="erased")
axes[0].set(ylabel="the network's accuracy (dotted: chance)", ylim=(0, 1.1))
plt.show()

# %%
# The probes cannot tell the two apart. Without shape the network falls to chance, and
# without colour it loses nothing.
