"""
What PCA hides and t-SNE invents
================================

On the left, a layer that holds ω almost perfectly. On the right, pure noise.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE

import skrep
from skrep.datasets import make_damped_oscillations

rng = np.random.default_rng(0)
X, y = make_damped_oscillations(random_state=rng)
H = skrep.RandomReLUFeatures(random_state=rng).fit_transform(X)
flat = PCA(2).fit_transform(H)
print(skrep.check_projection(H, flat, {"ω": y[:, 0]}, random_state=0), end="\n\n")

noise = rng.normal(size=(500, 10))
clumps = TSNE(perplexity=2, random_state=0).fit_transform(noise)
print(skrep.check_projection(noise, clumps, random_state=0))

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 4), layout="constrained")
figure.colorbar(left.scatter(*flat.T, c=y[:, 0], s=6, cmap="cividis"), label="ω")
right.scatter(*clumps.T, s=6, color="#0072B2")
left.set(title="PCA of the layer", xticks=[], yticks=[])
right.set(title="t-SNE of noise, perplexity 2", xticks=[], yticks=[])

# %%
# The first two components hold under a third of the variance, and little of ω. It takes
# dozens to read it out.

skrep.pca_probe_curve(H, {"ω": y[:, 0]}, random_state=0).plot()
plt.show()
