"""CodingLengthClustering and MCR² with unlabelled rows, beside scikit-learn.

Run: python examples/benchmarks/clustering.py [quality] [speed] [unlabelled] [FILE.npz]

KMeans, GaussianMixture and SpectralClustering are told the number of clusters. For
SpectralClustering and HDBSCAN, each study takes the best of several settings.

The file has an array for each sequence of Hopkins 155 (Tron and Vidal, 2007). A row is
one tracked point: the label of its motion, and then its x and y in each frame.
"""

import sys
import time
import tracemalloc
import warnings
from itertools import product

import numpy as np
from scipy.optimize import linear_sum_assignment
from sklearn.cluster import HDBSCAN, KMeans, SpectralClustering
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.cluster import contingency_matrix
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import normalize
from sklearn.semi_supervised import LabelSpreading

from skrep import CodingLengthClustering, MCR2Embedding

N_STUDIES = 30
N_WITH_PEERS = 3


def subspaces(rng, dimensions, width, sizes=None, outliers=0.0):
    """Draw rows from balls of diameter 1, with noise of length 0.04."""
    sizes = sizes or [100 * dimension for dimension in dimensions]
    parts = []
    for dimension, size in zip(dimensions, sizes, strict=True):
        ball = normalize(rng.normal(size=(size, dimension)))
        ball *= rng.random((size, 1)) ** (1 / dimension) / 2
        basis = np.linalg.qr(rng.normal(size=(width, dimension))).Q
        parts.append(ball @ basis.T + 0.04 * normalize(rng.normal(size=(size, width))))
    parts.append(rng.uniform(-0.5, 0.5, (int(outliers * sum(sizes)), width)))
    return np.vstack(parts), np.repeat(range(len(parts)), list(map(len, parts)))


def peers(X, y):
    k = len(set(y))
    squared_cosines = np.square(normalize(X) @ normalize(X).T)
    found = [
        [KMeans(k, n_init=10).fit_predict(X)],
        [
            GaussianMixture(k, n_init=3, init_params=start).fit_predict(X)
            for start in ("kmeans", "random_from_data")
        ],
        [SpectralClustering(k, affinity="nearest_neighbors").fit_predict(X)]
        + [
            SpectralClustering(k, affinity="precomputed").fit_predict(
                squared_cosines**power
            )
            for power in (4, 16)
        ],
        [HDBSCAN(size, copy=True).fit_predict(X) for size in (5, 15, 40)],
    ]
    return [
        max(adjusted_rand_score(y, labels) for labels in of_peer) for of_peer in found
    ]


def quality():
    digits = load_digits(return_X_y=True)
    cases = {
        "(4, 2, 2, 1) in 5": lambda rng: subspaces(rng, (4, 2, 2, 1), 5),
        "(7, 5, 2, 1, 1) in 8": lambda rng: subspaces(rng, (7, 5, 2, 1, 1), 8),
        "(5, 4, 3, 3, 2, 2) in 30": lambda rng: subspaces(rng, (5, 4, 3, 3, 2, 2), 30),
        "The first, with 1,000, 40, 300 and 20 rows": lambda rng: subspaces(
            rng, (4, 2, 2, 1), 5, [1000, 40, 300, 20]
        ),
        "The first, with 10% outliers": lambda rng: subspaces(
            rng, (4, 2, 2, 1), 5, outliers=0.1
        ),
        "(3, 3, 2) in 1,000, with 200 rows": lambda rng: subspaces(
            rng, (3, 3, 2), 1000, [80, 80, 40]
        ),
        "Digits": lambda rng: digits,
        "Digits, affine": lambda rng: digits,
    }
    print(
        "| Data | skrep | Right count | `KMeans` | `GaussianMixture` | "
        "`SpectralClustering` | `HDBSCAN` |"
    )
    print("|---" * 7 + "|")
    for name, draw in cases.items():
        of_skrep, others = [], []
        for seed in range(N_STUDIES // 3 if "Digits" in name else N_STUDIES):
            X, y = draw(np.random.default_rng(seed))
            found = CodingLengthClustering(
                affine="affine" in name, random_state=seed
            ).fit(X)
            of_skrep.append(
                [
                    adjusted_rand_score(y, found.labels_),
                    found.n_clusters_ == len(set(y)),
                ]
            )
            if seed < N_WITH_PEERS and "affine" not in name:
                others.append(peers(X, y))
        index, is_right = np.mean(of_skrep, axis=0)
        cells = (
            [f"{index:z.2f}" for index in np.mean(others, axis=0)]
            if others
            else [""] * 4
        )
        print(
            f"| {name} | {index:.2f} | {is_right:.0%} | {' | '.join(cells)} |",
            flush=True,
        )


def share_wrong(y, labels):
    """Return the share of points that are wrong, under the best match of clusters."""
    counts = contingency_matrix(y, labels)
    return 1 - counts[linear_sum_assignment(-counts)].sum() / len(y)


def motions(path):
    errors = []
    for seed, table in product(range(N_WITH_PEERS), np.load(path).values()):
        y, X = table[:, 0], table[:, 1:]
        models = (
            CodingLengthClustering(count, affine=True, random_state=seed)
            for count in (None, len(set(y)))
        )
        errors.append([share_wrong(y, model.fit_predict(X)) for model in models])
    without, with_count = np.mean(errors, axis=0)
    print(f"Motions: {without:.1%} wrong, or {with_count:.1%} with the count")


def speed():
    for n_rows in (12_500, 50_000):
        X, y = subspaces(np.random.default_rng(0), [8] * 5, 256, [n_rows // 5] * 5)
        X = X.astype(np.float32)
        for model in (
            CodingLengthClustering(random_state=0),
            GaussianMixture(5, random_state=0),
        ):
            tracemalloc.start()
            start = time.perf_counter()
            labels = model.fit_predict(X)
            seconds = time.perf_counter() - start
            peak = tracemalloc.get_traced_memory()[1] / 1e6
            tracemalloc.stop()
            index = adjusted_rand_score(y, labels)
            print(
                f"{n_rows:,} rows, {type(model).__name__}: {seconds:.1f} s, "
                f"{peak:.0f} MB, index {index:.2f}",
                flush=True,
            )


def unlabelled():
    """Score 597 new digits by their nearest among the 100 labelled ones."""
    X, y = load_digits(return_X_y=True)
    scores = []
    for seed in range(10):
        known, new, labels, answers = train_test_split(
            X, y, train_size=1200, stratify=y, random_state=seed
        )
        few, _ = train_test_split(
            np.arange(1200), train_size=100, stratify=labels, random_state=seed
        )
        partial = np.full(1200, -1)
        partial[few] = labels[few]
        embeddings = [
            MCR2Embedding(random_state=seed).fit(known[few], labels[few]),
            MCR2Embedding(unlabeled=-1, random_state=seed).fit(known, partial),
        ]
        of_skrep = [
            KNeighborsClassifier(1)
            .fit(each.transform(known[few]), labels[few])
            .score(each.transform(new), answers)
            for each in embeddings
        ]
        spreading = [
            LabelSpreading("knn", alpha=alpha, max_iter=300)
            .fit(known, partial)
            .score(new, answers)
            for alpha in (0.8, 0.9, 0.99)
        ]
        scores.append([*of_skrep, *spreading])
    alone, helped, *spreading = np.mean(scores, axis=0)
    print(
        f"Labelled rows alone {alone:.3f}, with the others {helped:.3f}, "
        f"LabelSpreading {max(spreading):.3f}"
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for part in (quality, speed, unlabelled):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
    for path in (argument for argument in sys.argv if argument.endswith(".npz")):
        motions(path)
