"""Held-out accuracy of MCR2Embedding beside other supervised maps, over five splits.

Run: python examples/benchmarks/embeddings.py

For wrong labels, see accuracy/wrong_labels.py.
"""

import warnings

import numpy as np
from sklearn.datasets import load_digits, load_wine, make_classification
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import StratifiedShuffleSplit, cross_val_score
from sklearn.neighbors import KNeighborsClassifier, NeighborhoodComponentsAnalysis
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skrep import MCR2Embedding, NearestSubspaceClassifier, extract_layers, random_twin

DATA = {
    "Digits": load_digits(return_X_y=True),
    "Wine": load_wine(return_X_y=True),
    "Four clusters a class": make_classification(
        2000, 20, n_informative=8, n_classes=4, n_clusters_per_class=4, random_state=0
    ),
}
NEAREST = KNeighborsClassifier(1)
MODELS = {
    "Inputs as given, 1-NN": [NEAREST],
    "Standardised inputs, 1-NN": [StandardScaler(), NEAREST],
    "LDA, 1-NN": [LinearDiscriminantAnalysis(), NEAREST],
    "NCA, 1-NN": [StandardScaler(), NeighborhoodComponentsAnalysis(), NEAREST],
    "MLP of 256": [
        StandardScaler(),
        MLPClassifier(256, alpha=0.1, max_iter=500, random_state=0),
    ],
    "MCR², 1-NN": [MCR2Embedding(random_state=0), NEAREST],
    "MCR², nearest subspace": [
        MCR2Embedding(random_state=0),
        NearestSubspaceClassifier(),
    ],
}


def compare_what_is_kept(cv):
    """Print how well 12 columns that are trained on parity still tell the digit."""
    X, digit = DATA["Digits"]
    X = X / 16
    scores = []
    for train, test in cv.split(X, digit):
        parity = digit[train] % 2
        mcr2 = MCR2Embedding(12, random_state=0).fit(X[train], parity)
        mlp = MLPClassifier((256, 12), random_state=0).fit(X[train], parity)
        maps = {
            "MCR²": mcr2.transform(X),
            "Its untrained twin": random_twin(mcr2, random_state=0).transform(X),
            "An MLP's bottleneck": extract_layers(mlp, X)["hidden_2"],
            "PCA": PCA(12).fit(X[train]).transform(X),
        }
        scores.append(
            [
                [
                    NEAREST.fit(Z[train], y[train]).score(Z[test], y[test])
                    for Z in maps.values()
                ]
                for y in (digit % 2, digit)
            ]
        )
    print(f"\n| | {' | '.join(maps)} |\n|---|---|---|---|---|")
    for name, row in zip(["Parity", "Digit"], np.mean(scores, axis=0), strict=True):
        print(f"| {name} | {' | '.join(f'{score:.3f}' for score in row)} |")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    cv = StratifiedShuffleSplit(5, test_size=0.3, random_state=0)
    print(f"| | {' | '.join(DATA)} |\n|---|---|---|---|")
    for name, steps in MODELS.items():
        scores = [
            cross_val_score(make_pipeline(*steps), *data, cv=cv)
            for data in DATA.values()
        ]
        print(
            f"| {name} | {' | '.join(f'{np.mean(s):.3f}' for s in scores)} |",
            flush=True,
        )
    compare_what_is_kept(cv)
