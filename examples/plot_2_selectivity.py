"""
Selectivity against probe capacity
==================================

This layer holds each word's tag, and also which word it is. A probe with enough
capacity can learn any label for each word, so its accuracy says little. The type
control measures that, and a grid search can choose the probe that leans on it least.
"""

import matplotlib.pyplot as plt
import numpy as np
import sklearn
from sklearn.model_selection import GridSearchCV

import skrep

rng = np.random.default_rng(0)
word = rng.integers(300, size=4000)
tag = rng.integers(5, size=300)[word]
X = rng.normal(size=(300, 256))[word] + 0.5 * rng.normal(size=(5, 256))[tag]
X += 0.5 * rng.normal(size=X.shape)

alphas = np.logspace(-3, 4, 15)
probe = skrep.ControlTaskProbe(
    skrep.RidgeProbeClassifier(), control="type", random_state=0
)
search = GridSearchCV(
    probe,
    {"probe__alpha": alphas},
    scoring=skrep.selectivity_scorer,
    refit="selectivity",
)
with sklearn.config_context(enable_metadata_routing=True):
    search.fit(X, tag, types=word)

plt.rc("axes", prop_cycle=plt.cycler(color=["#0072B2", "#E69F00", "#009E73"]))
_, ax = plt.subplots(layout="constrained")
for name, label in [
    ("task", "tags"),
    ("control", "type control"),
    ("selectivity", "selectivity"),
]:
    ax.semilogx(alphas, search.cv_results_[f"mean_test_{name}"], "o-", label=label)
ax.axvline(search.best_params_["probe__alpha"], ls=":", color="grey", label="chosen")
ax.set(xlabel="alpha (less capacity →)", ylabel="held-out accuracy")
ax.legend()
plt.show()

# %%
# The weakly penalised probes get every tag right, and most random labels too. The
# chosen probe still gets the tags, and memorises far fewer of the words.
