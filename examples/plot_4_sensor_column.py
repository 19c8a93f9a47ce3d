"""
The sensor column that wrecks retrieval
=======================================

Rows that are near each other in this layer have nearly the same frequency. Then someone
appends a pressure reading, in pascals.
"""

import warnings

import matplotlib.pyplot as plt
import numpy as np

import skrep
from skrep.datasets import make_damped_oscillations

rng = np.random.default_rng(0)
X, y = make_damped_oscillations(random_state=rng)
H = skrep.RandomReLUFeatures(random_state=rng).fit_transform(X)
joined = np.column_stack([H, rng.normal(298_000, 2000, len(H))])

with warnings.catch_warnings(record=True) as caught:
    results = {
        "the layer": skrep.nn_error(H, y[:, 0]),
        "with pressure": skrep.nn_error(joined, y[:, 0]),
        "with pressure,\nstandardised": skrep.nn_error(
            joined, y[:, 0], standardize=True
        ),
    }
print(*(warning.message for warning in caught))

plt.rc("axes", prop_cycle=plt.cycler(color=["#0072B2", "#E69F00", "#009E73"]))
_, ax = plt.subplots(figsize=(5.5, 3.6), layout="constrained")
ax.bar_label(
    ax.bar(list(results), [r.error[0] for r in results.values()]), fmt="%.2f", padding=8
)
ax.axhline(results["the layer"].chance_error[0], ls=":", color="grey", label="chance")
ax.set(ylabel="error in the nearest neighbour's ω", ylim=(0, 13))
ax.legend()
plt.show()

# %%
# One column in 257 decides every distance, and the error rises to that of a random row.
# The warning names the column.
