"""
Three ways to get a high CKA
============================

None of these pairs of layers has learned anything in common.
"""

import matplotlib.pyplot as plt
import numpy as np

import skrep
from skrep.datasets import make_damped_oscillations

plt.rc("axes", prop_cycle=plt.cycler(color=["#0072B2", "#E69F00", "#009E73"]))
_, (few, untrained, shared) = plt.subplots(
    1, 3, figsize=(10, 3.4), sharey=True, layout="constrained"
)
rng = np.random.default_rng(0)
A, B = rng.normal(size=(2, 2000, 256))

# Unrelated layers score high when rows are few.
sizes = [25, 50, 100, 250, 500, 1000, 2000]
fits = [skrep.LinearCKA().fit(A[:n], B[:n]) for n in sizes]
few.semilogx(sizes, [fit.cka_ for fit in fits], "o", label="CKA")
few.semilogx(sizes, [fit.chance_ for fit in fits], label="chance")
few.semilogx(
    sizes,
    [skrep.linear_cka(A[:n], B[:n], debiased=True) for n in sizes],
    "s:",
    label="debiased",
)
few.set(title="Two sets of noise", xlabel="rows", ylabel="linear CKA")

# Untrained nets score high with each other, since both keep much of their input.
X, _ = make_damped_oscillations(random_state=rng)
nets = [skrep.RandomReLUFeatures(n_layers=5, random_state=rng).fit(X) for _ in range(2)]
matrix = skrep.cka_matrix(*(skrep.extract_layers(net, X) for net in nets))
untrained.plot(range(1, 6), matrix.values.diagonal(), "o", label="CKA")
untrained.plot(range(1, 6), matrix.chance.diagonal(), label="chance")
untrained.set(title="Two untrained nets", xlabel="layer")

# One shared direction can carry the whole value.
spreads, column = np.arange(0, 13, 2), rng.normal(size=(2000, 1))
pairs = [[np.hstack([H, spread * column]) for H in (A, B)] for spread in spreads]
fits = [skrep.LinearCKA().fit(*pair) for pair in pairs]
shared.plot(spreads, [fit.cka_ for fit in fits], "o", label="CKA")
shared.plot(spreads, [fit.chance_ for fit in fits], label="chance")
shared.plot(
    spreads, [skrep.linear_cka(*p, drop_top=1) for p in pairs], "s:", label="drop_top=1"
)
shared.set(title="Noise with one shared column", xlabel="its deviation")

for ax in (few, untrained, shared):
    ax.legend()
plt.show()

# %%
# Chance explains only the first. The second needs an untrained twin as the baseline,
# and the third shows in ``top_share_``.
