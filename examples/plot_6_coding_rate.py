"""
Three lines turn orthogonal
===========================

Three classes start along lines about 20° apart. Raising the coding rate reduction ΔR
pushes them onto orthogonal lines.
"""

import matplotlib.pyplot as plt
import numpy as np

import skrep

rng = np.random.default_rng(0)
y = np.arange(300) % 3
start = (1 + 0.5 * np.eye(3))[y] * rng.choice([-1, 1], (300, 1))
start += 0.08 * rng.normal(size=start.shape)
start /= np.linalg.norm(start, axis=1, keepdims=True)
moved = skrep.maximize_rate_reduction(start, y, max_iter=100)

plt.rc("axes", prop_cycle=plt.cycler(color=["#0072B2", "#E69F00", "#009E73"]))
figure = plt.figure(figsize=(10, 3.4), layout="constrained")
for i, Z in enumerate([start, moved.embedding], 1):
    ax = figure.add_subplot(1, 3, i, projection="3d", xticks=[], yticks=[], zticks=[])
    for j in range(3):
        ax.scatter(*Z[y == j].T, s=12)
        ax.plot(*np.outer([-1, 1], np.linalg.svd(Z[y == j]).Vh[0]).T)
    ax.set_title(f"{skrep.subspace_angles(Z, y)[0, 1]:.0f}° apart")
moved.history.plot(figure.add_subplot(1, 3, 3))

# %%
# Given six dimensions, each class spreads over a plane of its own. Under neural
# collapse, where cross-entropy leads, each shrinks to a corner of a triangle and its
# inner variety is gone.

angle = 2 * np.pi * y / 3
collapsed = np.pad(np.column_stack([np.cos(angle), np.sin(angle)]), [(0, 0), (0, 4)])
spread = skrep.maximize_rate_reduction(collapsed, y).embedding
_, axes = plt.subplots(1, 2, figsize=(9, 3.8), layout="constrained")
for ax, name, Z in zip(
    axes, ["MCR²", "Neural collapse"], [spread, collapsed], strict=True
):
    skrep.plot_cosines(Z, y, ax=ax)
    width = skrep.neural_collapse(Z, y).dimensions[0]
    ax.set_title(f"{name}: ΔR {skrep.rate_reduction(Z, y):.2f}, {width}-D classes")
plt.show()
