"""The jobs of width.py that run or train a network, or search for clusters."""

from copy import deepcopy
from functools import partial

import numpy as np
import torch
import width_studies
import width_values as plain
from torch import nn
from width_studies import FOLDS, SEED
from width_values import D, Job, N, data

import skrep

LAYER = "1"
STRENGTHS = [-2, -1, 1, 2]


def network(factor):
    """Return a small MLP, its inputs, and two classes."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(256, D), nn.ReLU(), nn.Linear(D, D), nn.ReLU(), nn.Linear(D, 1)
    )
    X, _, classes = data(N * factor, 256, 2)
    return model.eval().requires_grad_(False), torch.tensor(X), classes


def edited(model, X, edit):
    """Return the mean output of a full pass, with one layer edited."""
    with model[1].register_forward_hook(lambda module, args, output: edit(output)):
        return model(X).mean()


def first_output(output):
    return output[:, 0]


def features(factor):
    model, X, _ = network(factor)
    transformer = skrep.LayerFeatures(model, "3")
    return partial(transformer.fit_transform, X), partial(model[:4], X)


def audit_model(factor):
    model, X, _ = network(factor)
    y = data(len(X))[1]

    def script():
        layer = model[:2](X).numpy()
        width_studies.probed(layer, y)
        plain.neighbours(layer[:N], 1)
        for _ in range(5):
            twin = deepcopy(model)
            twin[0].reset_parameters()
            of_twin = twin[:2](X).numpy()
            width_studies.probed(of_twin, y)
            plain.cka(layer[:N], of_twin[:N])

    return partial(skrep.audit_model, model, X, y, layers=LAYER, **SEED), script


def steering(factor):
    model, X, _ = network(factor)
    directions = torch.randn(11, D)

    def script():
        for direction in directions:
            for strength in STRENGTHS:
                edited(model, X, partial(torch.add, other=strength * direction))

    ours = partial(skrep.steering_curve, model, X, layer=LAYER, direction=directions[0])
    return partial(ours, output=first_output, strengths=STRENGTHS, **SEED), script


def patching(factor):
    model, X, _ = network(factor)
    sources = X.roll(1, 0) + 1

    def script():
        kept = model[:2](sources)
        model(X), model(sources)
        for rows in (torch.arange(len(X)), *(torch.randperm(len(X)) for _ in range(5))):
            edited(model, X, lambda _, rows=rows: kept[rows])

    ours = partial(skrep.patching_test, model, X, sources, output=first_output)
    return partial(ours, layers=LAYER, **SEED), script


def intervention(factor):
    model, X, concept = network(factor)

    def script():
        rng = np.random.default_rng(0)
        layer = model[:2](X).numpy() + rng.normal(size=(len(X), D)) / 1000
        for train, test in FOLDS.split(layer):
            for labels in (concept, *(rng.permutation(concept) for _ in range(10))):
                erased = plain.leace(layer[train], labels[train])
                model[2:](torch.tensor(erased[: len(test)], dtype=torch.float32))

    ours = partial(skrep.intervention_test, model, X, concept, output=first_output)
    return partial(ours, layers=LAYER, **SEED), script


def embedding(factor):
    X, _, y = data(N * factor, 64)

    def rate(Z):
        return torch.logdet(torch.eye(32) + 32 / (len(Z) * 0.25) * Z.T @ Z) / 2

    def script():
        rows, labels = torch.tensor(X), torch.tensor(y)
        model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 32))
        optimiser = torch.optim.AdamW(model.parameters(), 0.01)
        for batch in torch.randint(len(X), (600, 512)):
            Z = nn.functional.normalize(model(rows[batch] + 0.3 * torch.randn(512, 64)))
            parts = (Z[labels[batch] == label] for label in range(5))
            optimiser.zero_grad()
            (sum(len(part) / 512 * rate(part) for part in parts) - rate(Z)).backward()
            optimiser.step()

    return partial(skrep.MCR2Embedding(32, **SEED).fit, X, y), script


def clustering(factor):
    rng = np.random.default_rng(0)
    n_rows, width, eps = 60 * factor, 6, 0.1
    planes = rng.normal(size=(3, 2, width))[np.arange(n_rows) % 3]
    X = np.einsum("nk,nkd->nd", rng.normal(size=(n_rows, 2)), planes)

    def length(grams, sizes):
        scaled = grams * (width / eps**2 / sizes)[..., None, None]
        rates = np.linalg.slogdet(np.eye(width) + scaled)[1] / 2
        return (sizes + width) * rates - sizes * np.log(sizes / n_rows)

    def script():
        """Merge the pair that saves most, and measure only its new pairs again."""
        grams, sizes = X[:, :, None] * X[:, None], np.ones(n_rows)
        own, is_gone = length(grams, sizes), np.zeros(n_rows, bool)

        def costs_of(i):
            merged = length(grams + grams[i], sizes + sizes[i]) - own - own[i]
            return np.where(is_gone | (np.arange(n_rows) == i), np.inf, merged)

        costs = np.array([costs_of(i) for i in range(n_rows)])
        while costs.min() < 0:
            i, j = np.unravel_index(costs.argmin(), costs.shape)
            grams[i] += grams[j]
            sizes[i] += sizes[j]
            own[i], is_gone[j] = length(grams[i], sizes[i]), True
            costs[j] = costs[:, j] = np.inf
            costs[i] = costs[:, i] = costs_of(i)

    return partial(skrep.CodingLengthClustering(eps=eps, **SEED).fit, X), script


OF_MLP = "2,000 rows, an MLP"
VALUES = [
    Job("LayerFeatures", "torch", features, OF_MLP),
    Job("MCR2Embedding", "torch", embedding, "2,000 × 64"),
    Job("CodingLengthClustering", "NumPy", clustering, "60 × 6"),
]
STUDIES = [
    Job("audit_model", "torch, `RidgeCV`", audit_model, OF_MLP),
    Job("steering_curve", "hooks", steering, OF_MLP),
    Job("patching_test", "hooks", patching, OF_MLP),
    Job("intervention_test", "torch, NumPy", intervention, OF_MLP),
]
