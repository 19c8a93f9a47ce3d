"""
The untrained net that scores 0.97
==================================

A linear probe cannot read an oscillation's frequency ω from the raw curve. From the
first layer of this network it reads it with an R² of 0.97. Has the network learned
about frequency?
"""

import matplotlib.pyplot as plt

import skrep
from skrep.datasets import make_damped_oscillations

X, y = make_damped_oscillations(random_state=0)
net = skrep.RandomReLUFeatures(256, n_layers=3, random_state=1).fit(X)
twins = (skrep.random_twin(net, random_state=seed) for seed in range(5))

report = skrep.probe_layers(
    skrep.extract_layers(net, X),
    {"ω": y[:, 0], "γ": y[:, 1]},
    inputs=X,
    random_layers=(skrep.extract_layers(twin, X) for twin in twins),
    random_state=0,
)
print(report)
report.plot()
plt.show()

# %%
# It has learned nothing: it was never trained. The inputs and the shuffled labels both
# make the score look impressive, and only the untrained twins give it away.
