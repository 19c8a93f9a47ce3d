"""The jobs of width.py in which skrep, like the script, gives only values."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from cases import ALPHAS, layer
from scipy import linalg
from scipy.spatial.distance import squareform
from scipy.special import logsumexp
from scipy.stats import spearmanr
from sklearn.decomposition import PCA
from sklearn.linear_model import (
    LogisticRegression,
    LogisticRegressionCV,
    Ridge,
    RidgeClassifier,
    RidgeClassifierCV,
    RidgeCV,
)
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.neighbors import KNeighborsRegressor, NearestNeighbors
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import KernelCenterer, StandardScaler, normalize

import skrep

N, D = 2000, 768
SIZE = "2,000 × 768"


class Job(NamedTuple):
    name: str
    script: str
    make: Callable  # takes 1 or 10, and returns skrep's function and the script's
    size: str = SIZE
    grows: str = "rows"


def data(n, d=D, n_classes=5):
    """Return a layer, a quantity and classes."""
    X, latent = layer(n, d)
    noisy = latent + np.random.default_rng(1).standard_normal(latent.shape)
    return X, noisy[:, 0], noisy[:, :n_classes].argmax(axis=1)


def scaled(estimator):
    return make_pipeline(StandardScaler(), estimator)


def estimator(ours, theirs_for, has_classes=True):
    """Fit and predict. The script gets skrep's penalty, for its number of rows."""

    def make(factor):
        X, quantity, classes = data(N * factor)
        y = classes if has_classes else quantity
        theirs = scaled(theirs_for(len(X)))
        return lambda: ours.fit(X, y).predict(X), lambda: theirs.fit(X, y).predict(X)

    return make


def of_two_layers(ours, theirs, n=N, d=D):
    def make(factor):
        A, B = (layer(n * factor, d, seed)[0] for seed in (0, 1))
        return partial(ours, A, B), partial(theirs, A, B)

    return make


def of_classes(ours, theirs, n=N, d=D, n_classes=5):
    def make(factor):
        X, _, y = data(n * factor, d, n_classes)
        return partial(ours, X, y), partial(theirs, X, y)

    return make


def centred(X, dtype=None):
    return X - X.mean(axis=0, dtype=dtype)


def cka(A, B):
    A, B = centred(A), centred(B)
    return linalg.norm(A.T @ B) ** 2 / (linalg.norm(A.T @ A) * linalg.norm(B.T @ B))


def many_ckas(layers):
    layers = [centred(X) for X in layers]
    products = np.zeros((len(layers), len(layers)))
    for i, j in zip(*np.triu_indices(len(layers)), strict=True):
        products[i, j] = products[j, i] = linalg.norm(layers[i].T @ layers[j]) ** 2
    return products / np.sqrt(np.outer(products.diagonal(), products.diagonal()))


def cka_matrix(factor):
    layers = [layer(N * factor, D, seed)[0] for seed in range(6)]
    return partial(skrep.cka_matrix, layers), partial(many_ckas, layers)


def rbf_cka(A, B):
    def kernel(X):
        squared = euclidean_distances(X.astype(float), squared=True)
        found = KernelCenterer().fit_transform(
            np.exp(-squared / 2 / np.median(squared))
        )
        return found.ravel() / linalg.norm(found)

    return kernel(A) @ kernel(B)


def rsa(A, B):
    pairs = (squareform(np.corrcoef(X), checks=False) for X in (A, B))
    return spearmanr(*pairs).statistic


def basis(X, variance=None):
    X = centred(X, float)
    if variance is None:
        return linalg.qr(X, mode="economic")[0]
    vectors, values, _ = linalg.svd(X, full_matrices=False)
    return vectors[
        :, : np.searchsorted(np.cumsum(values**2), variance * values @ values) + 1
    ]


def mean_cca(A, B, variance=None):
    return linalg.svdvals(basis(A, variance).T @ basis(B, variance)).mean()


def pwcca(A, B):
    of_a = basis(A)
    rotation, correlations, _ = linalg.svd(of_a.T @ basis(B))
    weights = np.abs(rotation.T @ (of_a.T @ centred(A, float))).sum(axis=1)
    return np.average(correlations, weights=weights)


def procrustes(A, B):
    A, B = centred(A, float), centred(B, float)
    return np.arccos(linalg.svdvals(A.T @ B).sum() / linalg.norm(A) / linalg.norm(B))


def neighbours(X, k=10, **options):
    return NearestNeighbors(n_neighbors=k, **options).fit(X).kneighbors()[1]


def mutual_knn(A, B):
    of_a, of_b = (neighbours(normalize(X)) for X in (A, B))
    return (of_a[:, :, None] == of_b[:, None]).sum() / of_a.size


def info_nce(A, B):
    logits = normalize(A.astype(float)) @ normalize(B.astype(float)).T / 0.1
    return (logsumexp(logits, axis=1) - logits.diagonal()).mean()


def coding_rate(Z, eps=0.5):
    Z = Z.astype(float)
    n, d = Z.shape
    gram = Z.T @ Z if n > d else Z @ Z.T
    return np.linalg.slogdet(np.eye(len(gram)) + d / (n * eps**2) * gram)[1] / 2


def rate_reduction(Z, y):
    parts = ((y == label).mean() * coding_rate(Z[y == label]) for label in np.unique(y))
    return coding_rate(Z) - sum(parts)


def class_bases(X, y, k=10):
    parts = (X[y == label].astype(float) for label in np.unique(y))
    return [np.linalg.eigh(part.T @ part)[1][:, -k:] for part in parts]


def nearest_subspace(X, y):
    return np.argmax([linalg.norm(X @ V, axis=1) for V in class_bases(X, y)], axis=0)


def subspace_angles(X, y):
    bases = class_bases(X, y)
    return [[linalg.subspace_angles(a, b).min() for a in bases] for b in bases]


def mass_mean(X, y):
    first, second = (X[y == label].mean(axis=0, dtype=float) for label in (0, 1))
    return (X - (first + second) / 2) @ (second - first) > 0


def leace(X, y):
    Z = centred(X, float)
    values, vectors = np.linalg.eigh(Z.T @ Z)
    whitening = vectors / np.sqrt(values)
    concept = linalg.orth(whitening.T @ (Z.T @ np.eye(y.max() + 1)[y]))
    return X - Z @ (whitening @ concept) @ (vectors * np.sqrt(values) @ concept).T


def relu_features(X, _):
    weights = np.random.default_rng(0).normal(size=(D, 256)) / np.sqrt(D)
    return np.maximum(X @ weights.astype(X.dtype), 0)


def neighbour_scorer(n, d):
    def make(factor):
        X, y, _ = data(n * factor, d)
        X_new = layer(n * factor, d, seed=1)[0]

        def run(model):
            return model.fit(X, y).predict(X_new)

        return partial(run, skrep.NNErrorScorer()), partial(run, KNeighborsRegressor(1))

    return make


def picture_of(X):
    return PCA(2, random_state=0).fit_transform(X)


JOBS = [
    Job(
        "RidgeProbe",
        "`Ridge`",
        estimator(skrep.RidgeProbe(), lambda n: Ridge(n / 100), False),
    ),
    Job(
        "RidgeProbeCV",
        "`RidgeCV`",
        estimator(skrep.RidgeProbeCV(), lambda n: RidgeCV(n * ALPHAS), False),
    ),
    Job(
        "RidgeProbeClassifier",
        "`RidgeClassifier`",
        estimator(skrep.RidgeProbeClassifier(), lambda n: RidgeClassifier(n / 100)),
    ),
    Job(
        "RidgeProbeClassifierCV",
        "`RidgeClassifierCV`",
        estimator(
            skrep.RidgeProbeClassifierCV(), lambda n: RidgeClassifierCV(n * ALPHAS)
        ),
    ),
    Job(
        "LogisticProbe",
        "`LogisticRegression`",
        estimator(
            skrep.LogisticProbe(),
            lambda n: LogisticRegression(C=100 / n, max_iter=1000),
        ),
    ),
    Job(
        "LogisticProbeCV",
        "`LogisticRegressionCV`",
        estimator(
            skrep.LogisticProbeCV(),
            lambda n: LogisticRegressionCV(Cs=1 / (n * ALPHAS), max_iter=1000),
        ),
    ),
    Job(
        "MassMeanProbe",
        "NumPy",
        of_classes(
            lambda X, y: skrep.MassMeanProbe().fit(X, y).predict(X),
            mass_mean,
            n_classes=2,
        ),
    ),
    Job(
        "ConceptEraser", "NumPy", of_classes(skrep.ConceptEraser().fit_transform, leace)
    ),
    Job(
        "RandomReLUFeatures",
        "NumPy",
        of_classes(skrep.RandomReLUFeatures().fit_transform, relu_features),
    ),
    Job("NNErrorScorer", "`KNeighborsRegressor`", neighbour_scorer(N, D)),
    Job(
        "NNErrorScorer", "`KNeighborsRegressor`", neighbour_scorer(5000, 3), "5,000 × 3"
    ),
    Job("linear_cka", "NumPy", of_two_layers(skrep.linear_cka, cka)),
    Job("cka_matrix", "NumPy", cka_matrix, f"6 of {SIZE}"),
    Job(
        "rbf_cka",
        "scikit-learn",
        of_two_layers(skrep.rbf_cka, rbf_cka, 500),
        "500 × 768",
    ),
    Job("rsa", "SciPy", of_two_layers(skrep.rsa, rsa, 500), "500 × 768"),
    Job("mean_cca", "SciPy", of_two_layers(skrep.mean_cca, mean_cca)),
    Job("svcca", "SciPy", of_two_layers(skrep.svcca, partial(mean_cca, variance=0.99))),
    Job("pwcca", "SciPy", of_two_layers(skrep.pwcca, pwcca)),
    Job(
        "procrustes_distance",
        "SciPy",
        of_two_layers(skrep.procrustes_distance, procrustes),
    ),
    Job(
        "mutual_knn", "`NearestNeighbors`", of_two_layers(skrep.mutual_knn, mutual_knn)
    ),
    Job("info_nce", "SciPy", of_two_layers(skrep.info_nce, info_nce, 500), "500 × 768"),
    Job(
        "coding_rate",
        "NumPy",
        of_classes(lambda X, _: skrep.coding_rate(X), lambda X, _: coding_rate(X)),
    ),
    Job("rate_reduction", "NumPy", of_classes(skrep.rate_reduction, rate_reduction)),
    Job(
        "subspace_angles",
        "SciPy",
        of_classes(partial(skrep.subspace_angles, n_components=10), subspace_angles),
    ),
    Job(
        "NearestSubspaceClassifier",
        "NumPy",
        of_classes(
            lambda X, y: skrep.NearestSubspaceClassifier(10).fit(X, y).predict(X),
            nearest_subspace,
        ),
    ),
]
