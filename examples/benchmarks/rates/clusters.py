"""How often does CodingLengthClustering split one cloud, and does it say so?"""

import warnings
from functools import partial

import numpy as np
from simulation import Table, rates

from skrep import CodingLengthClustering

CLOUDS = {
    "Normal, 500 × 10": lambda rng: rng.normal(size=(500, 10)),
    "Normal, 30 × 2": lambda rng: rng.normal(size=(30, 2)),
    "Normal, correlated and far from 0": lambda rng: (
        5 + rng.normal(size=(300, 8)) @ rng.normal(size=(8, 8))
    ),
    "Normal, 300 × 50, variances as 1/k²": lambda rng: (
        rng.normal(size=(300, 50)) / np.arange(1, 51)
    ),
    "Normal, 100 × 300": lambda rng: rng.normal(size=(100, 300)),
    "Normal, of rank 3 in 40 columns": lambda rng: (
        rng.normal(size=(300, 3)) @ rng.normal(size=(3, 40))
    ),
    "Normal, each row five times": lambda rng: rng.normal(size=(100, 6)).repeat(
        5, axis=0
    ),
    "Uniform in a cube, 1,000 × 3": lambda rng: rng.random((1000, 3)),
    "Heavy-tailed rows (t₃)": lambda rng: (
        rng.normal(size=(500, 10)) / np.sqrt(rng.chisquare(3, (500, 1)))
    ),
    "Heavy-tailed units (t₃)": lambda rng: rng.standard_t(3, size=(500, 10)),
    "ReLU units, half of them active": lambda rng: np.maximum(
        rng.normal(size=(500, 20)), 0
    ),
    "ReLU units, a sixth of them active": lambda rng: np.maximum(
        rng.normal(size=(500, 20)) - 1, 0
    ),
    "60 ReLU units of 10 normal inputs": lambda rng: np.maximum(
        rng.normal(size=(600, 10)) @ rng.normal(size=(10, 60)), 0
    ),
}


def splits(rng, draw):
    """For each form, return whether a cloud is split, and whether that is silent."""
    X = draw(rng)
    events = []
    for affine in (False, True):
        with warnings.catch_warnings(record=True, action="always") as cautions:
            found = CodingLengthClustering(affine=affine, random_state=rng).fit(X)
        events += [found.n_clusters_ > 1, found.n_clusters_ > 1 and not cautions]
    return events


TABLES = {
    "Clusters in one cloud": Table(
        "How often `CodingLengthClustering` splits one cloud, and how often it does "
        "so\nwithout a caution.",
        ["Cloud", "Linear: split", "silently", "Affine: split", "silently"],
        {name: partial(rates, splits, draw=draw) for name, draw in CLOUDS.items()},
        n_trials=100,
    )
}
