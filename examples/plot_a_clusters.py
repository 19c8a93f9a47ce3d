"""
Are the clusters of a picture in the layer?
===========================================

k-means cuts any cloud into as many parts as it is asked for. Coding length splits rows
only where that saves bits, so it can also answer that there are no clusters.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.manifold import TSNE
from sklearn.metrics import adjusted_rand_score
from sklearn.neural_network import MLPClassifier

import skrep

X, digits = load_digits(return_X_y=True)
X = X / 16
net = MLPClassifier((64, 32), tol=0.001, random_state=0).fit(X[::3], digits[::3])
is_new = np.arange(len(X)) % 3 > 0
X, digits = X[is_new], digits[is_new]

trained = skrep.extract_layers(net, X)["hidden_2"]
twin = skrep.extract_layers(skrep.random_twin(net, random_state=0), X)["hidden_2"]
rng = np.random.default_rng(0)
noise = rng.multivariate_normal(trained.mean(axis=0), np.cov(trained.T), len(X))

# %%
# The clusterer never sees the digits. The noise has the trained layer's covariance.

_, axes = plt.subplots(1, 3, figsize=(11, 4), layout="constrained")
layers = {"Trained": trained, "Untrained twin": twin, "Noise": noise}
for ax, (name, layer) in zip(axes, layers.items(), strict=True):
    found = skrep.CodingLengthClustering(affine=True, random_state=0).fit(layer)
    agreement = adjusted_rand_score(digits, found.labels_)
    picture = TSNE(max_iter=300, random_state=0).fit_transform(layer)
    ax.scatter(*picture.T, c=found.labels_, cmap="tab10", vmin=0, vmax=9, s=6)
    ax.set(xticks=[], yticks=[], title=f"{name}: {found.n_clusters_} found")
    ax.set_xlabel(f"{found.saved_bits_:,.0f} bits saved; agreement {agreement:z.2f}")
plt.show()

# %%
# The untrained twin has clusters too, since the inputs have them. What training adds is
# the saving, and the agreement with the digits, beyond the twin's.
