"""The jobs of width.py in which skrep adds intervals, tests or controls to the values.

Where skrep fits controls or shuffles by default, so does the script.
"""

from functools import partial
from itertools import pairwise

import numpy as np
import torch
import width_values as plain
from cases import ALPHAS, layer
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifierCV, RidgeCV
from sklearn.manifold import trustworthiness
from sklearn.metrics import log_loss, r2_score
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    cross_val_predict,
    cross_val_score,
    learning_curve,
)
from sklearn.preprocessing import normalize
from width_values import D, Job, N, data, scaled

import skrep

FOLDS = KFold(5, shuffle=True, random_state=0)
SEED = {"random_state": 0}


def ridge(n):
    return scaled(RidgeCV(n * ALPHAS, alpha_per_target=True))


def with_controls(Y):
    rng = np.random.default_rng(0)
    return np.column_stack([Y, *(rng.permutation(Y) for _ in range(5))])


def probed(X, Y):
    Y = with_controls(Y)
    return r2_score(Y, cross_val_predict(ridge(len(X)), X, Y, cv=FOLDS))


def targets(n_targets):
    X, latent = layer(N, D)
    Y = latent[:, :n_targets] + np.random.default_rng(0).normal(size=(N, n_targets))
    return X, Y


def probe_rows(factor):
    X, y, _ = data(N * factor)
    return partial(skrep.probe_layers, X, y, **SEED), partial(probed, X, y)


def probe_targets(factor):
    X, Y = targets(4 * factor)
    return partial(skrep.probe_layers, X, Y, **SEED), partial(probed, X, Y)


def probe_groups(factor):
    X, y, _ = data(N)
    groups = np.arange(N) % (40 * factor)
    Y = with_controls(y)

    def script():
        for train, test in GroupKFold(5).split(X, Y, groups):
            grid = {"ridge__alpha": len(train) * ALPHAS}
            search = GridSearchCV(scaled(Ridge()), grid, cv=GroupKFold(5))
            search.fit(X[train], Y[train], groups=groups[train]).score(X[test], Y[test])

    return partial(skrep.probe_layers, X, y, groups=groups, **SEED), script


def transfer(factor):
    X, _, y = data(N, n_classes=2)
    domains = np.arange(N) % (3 * factor)
    rows = [domains == domain for domain in range(3 * factor)]

    def script():
        for train in rows:
            model = RidgeClassifierCV(train.sum() * ALPHAS)
            cross_val_score(scaled(model), X[train], y[train], cv=FOLDS)
            model = scaled(model).fit(X[train], y[train])
            for test in rows:
                model.score(X[test], y[test])

    return partial(skrep.probe_transfer, X, y, domains, **SEED), script


def audit(factor):
    X, Y = targets(2 * factor)

    def script():
        probed(X, Y)
        np.square(Y[plain.neighbours(X, 1)[:, 0]] - Y).mean(axis=0)
        for train, test in FOLDS.split(X):
            pca = PCA(256, random_state=0).fit(X[train])
            fitted, held = pca.transform(X[train]), pca.transform(X[test])
            for k in 2 ** np.arange(9):
                ridge(N).fit(fitted[:, :k], Y[train]).score(held[:, :k], Y[test])

    return partial(skrep.audit, X, Y, **SEED), script


def pca_curve(factor):
    X, y, _ = data(N * factor)
    counts = 2 ** np.arange(9)

    def script():
        for train, test in FOLDS.split(X):
            pca = PCA(256, random_state=0).fit(X[train])
            fitted, held = pca.transform(X[train]), pca.transform(X[test])
            for k in counts:
                ridge(len(X)).fit(fitted[:, :k], y[train]).score(held[:, :k], y[test])

    return partial(skrep.pca_probe_curve, X, y, n_components=256, **SEED), script


def probe_curve(factor):
    X, y, _ = data(N * factor)
    sizes = [factor * size for size in (25, 100, 400, 1600)]
    return (
        partial(skrep.probe_curve, X, y, sizes=sizes, **SEED),
        partial(learning_curve, ridge(1), X, y, train_sizes=sizes, cv=FOLDS),
    )


def control_task(X, y):
    for labels in with_controls(y).T:
        scaled(RidgeClassifierCV(len(X) * ALPHAS)).fit(X, labels)


def online_code(X, y):
    ends = (len(X) * np.array(skrep.MDLProbe().fractions)).astype(int)
    for start, stop in pairwise(ends[2:]):
        model = scaled(LogisticRegression(C=100 / start)).fit(X[:start], y[:start])
        log_loss(y[start:stop], model.predict_proba(X[start:stop]), labels=[0, 1])


def sequences(factor):
    n = 200 * factor
    tokens, _, labels = data(20 * n, 256, 2)
    items, y = list(tokens.reshape(n, 20, -1)), labels[::20]

    def script():
        X, truth = torch.tensor(np.array(items)), torch.tensor(y, dtype=torch.float32)
        X = (X - X.mean((0, 1))) / X.std((0, 1))
        weights = torch.zeros(256, 2, requires_grad=True)
        optimiser = torch.optim.AdamW([weights], 1e-2)
        for _ in range(200):
            values, attention = (X @ weights).unbind(-1)
            logits = (values * attention.softmax(1)).sum(1)
            optimiser.zero_grad()
            torch.nn.functional.binary_cross_entropy_with_logits(
                logits, truth
            ).backward()
            optimiser.step()

    return partial(skrep.SequenceProbe(**SEED).fit, items, y), script


def shuffled_ckas(left, right, n_shuffles=199):
    """Find the CKAs of two lists of layers, in the real order and in shuffled ones."""

    def unit_grams(layers):
        grams = (plain.centred(X) @ plain.centred(X).T for X in layers)
        return [gram / np.linalg.norm(gram) for gram in grams]

    rng = np.random.default_rng(0)
    flat = np.array([gram.ravel() for gram in unit_grams(left)])
    right = unit_grams(right)
    for _ in range(1 + n_shuffles):
        order = rng.permutation(len(right[0]))
        for gram in right:
            flat @ gram[order].take(order, axis=1).ravel()


def similarity(ours, n_left, n_right, n_shuffles=199):
    def make(factor):
        layers = [layer(200 * factor, D, seed)[0] for seed in range(n_left + n_right)]
        left, right = layers[:n_left], layers[n_left:]
        return partial(ours, left, right), partial(
            shuffled_ckas, left, right, n_shuffles
        )

    return make


def described(X, y):
    rng = np.random.default_rng(0)
    Z = normalize(plain.centred(X))
    np.linalg.eigvalsh(np.cov(X.T))
    plain.neighbours(X[:10_000])
    for labels in (y, *(rng.permutation(y) for _ in range(5))):
        plain.rate_reduction(Z[:10_000], labels[:10_000])


def collapse(X, y):
    rng = np.random.default_rng(0)
    for labels in (y, *(rng.permutation(y) for _ in range(5))):
        means = np.array([X[labels == label].mean(axis=0) for label in np.unique(y)])
        within = np.cov((X - means[labels]).T)
        np.trace(within @ np.linalg.pinv(np.cov(means.T), hermitian=True))


def projection(factor):
    X, y, _ = data(500 * factor)
    picture = plain.picture_of(X)

    def script():
        trustworthiness(X, picture, n_neighbors=10)
        for rows in (X, picture):
            np.square(y[plain.neighbours(rows)].mean(axis=1) - y).mean()

    return partial(skrep.check_projection, X, picture, y, **SEED), script


def erasure(factor):
    X, y, concept = data(N * factor)
    head = Ridge(len(X)).fit(X, y)

    def script():
        rng = np.random.default_rng(0)
        for train, test in FOLDS.split(X):
            for labels in (concept, *(rng.permutation(concept) for _ in range(10))):
                erased = plain.leace(X[train], labels[train])
                head.predict(erased[: len(test)])

    return partial(skrep.erasure_test, head, X, concept, y, **SEED), script


JOBS = [
    Job("probe_layers", "`RidgeCV`", probe_rows),
    Job("probe_layers", "`RidgeCV`", probe_targets, "4 targets", "targets"),
    Job("probe_layers", "`GridSearchCV`", probe_groups, "40 groups", "groups"),
    Job("probe_transfer", "`RidgeClassifierCV`", transfer, "3 domains", "domains"),
    Job("audit", "scikit-learn", audit, "2 targets", "targets"),
    Job("pca_probe_curve", "`PCA`, `RidgeCV`", pca_curve),
    Job("probe_curve", "`learning_curve`", probe_curve),
    Job(
        "ControlTaskProbe",
        "`RidgeClassifierCV`",
        plain.of_classes(skrep.ControlTaskProbe(**SEED).fit, control_task),
    ),
    Job(
        "MDLProbe",
        "`LogisticRegression`",
        plain.of_classes(
            skrep.MDLProbe(skrep.LogisticProbe(), **SEED).fit, online_code, n_classes=2
        ),
    ),
    Job("SequenceProbe", "torch", sequences, "200 × 20 × 256"),
    Job("erasure_test", "NumPy", erasure),
    Job("LinearCKA", "NumPy", plain.of_two_layers(skrep.LinearCKA().fit, plain.cka)),
    Job(
        "similarity_matrix",
        "NumPy",
        similarity(partial(skrep.similarity_matrix, **SEED), 4, 4),
        "8 of 200 × 768",
    ),
    Job(
        "compare_to_reference",
        "NumPy",
        similarity(partial(skrep.compare_to_reference, **SEED), 1, 8),
        "9 of 200 × 768",
    ),
    Job(
        "compare_similarity",
        "NumPy",
        similarity(
            lambda left, right: skrep.compare_similarity(*left, *right, **SEED),
            1,
            2,
            20,
        ),
        "3 of 200 × 768",
    ),
    Job(
        "cka_permutation_test",
        "NumPy",
        similarity(
            lambda left, right: skrep.cka_permutation_test(*left, *right, **SEED),
            1,
            1,
            999,
        ),
        "200 × 768",
    ),
    Job(
        "nn_error",
        "`NearestNeighbors`",
        plain.of_classes(
            skrep.nn_error, lambda X, y: y[plain.neighbours(X, 1)[:, 0]] != y
        ),
    ),
    Job("check_projection", "`trustworthiness`", projection, "500 × 768"),
    Job(
        "describe_layers",
        "NumPy",
        plain.of_classes(partial(skrep.describe_layers, **SEED), described),
    ),
    Job(
        "neural_collapse",
        "NumPy",
        plain.of_classes(partial(skrep.neural_collapse, **SEED), collapse),
    ),
]
