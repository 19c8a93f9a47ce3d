"""Store one of every estimator and result, with the values that each must keep.

Run: python tests/compatibility/store.py <a new folder>
"""

import dataclasses
import json
import pickle
import sys
import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator

import skrep


def attributes(thing):
    """Return the public attributes of a result or an estimator, as plain data."""
    if isinstance(thing, BaseEstimator | skrep.Report) or dataclasses.is_dataclass(
        thing
    ):
        public = {k: v for k, v in vars(thing).items() if not k.startswith("_")}
        return {"class": type(thing).__name__, **attributes(public)}
    if isinstance(thing, Mapping):
        return {str(key): attributes(value) for key, value in thing.items()}
    if isinstance(thing, np.ndarray | np.generic):
        return thing.tolist()
    if isinstance(thing, list | tuple):
        return [attributes(item) for item in thing]
    if isinstance(thing, partial):
        return thing.func.__name__
    return str(thing) if isinstance(thing, str) else thing


def use(thing, X, y, **metadata):
    """Return numbers that depend on all that a fitted estimator has stored."""
    if hasattr(thing, "partial_fit"):
        thing.partial_fit(X[:9], y[:9])
    if hasattr(thing, "transform"):
        return thing.transform(X[:3])
    if hasattr(thing, "fit_predict"):
        return thing.predict(X)
    if hasattr(thing, "predict"):
        return np.append(thing.predict(X[:3]), thing.score(X, y, **metadata))
    return getattr(thing, "cka_", None) or thing.codelength_


def make_data():
    rng = np.random.default_rng(0)
    y = np.arange(90) % 3
    X = rng.normal(size=(90, 4)) + 4 * np.eye(3, 4)[y]
    metadata = {"types": rng.integers(12, size=90), "groups": np.arange(90) // 6}
    return X, y, metadata


def make_estimators(net, X, y, metadata):
    """Return each fitted estimator, with the metadata that its score takes."""
    plain = [
        skrep.RidgeProbe(),
        skrep.RidgeProbeCV(),
        skrep.RidgeProbeClassifier(class_weight="balanced"),
        skrep.ControlTaskProbe(n_controls=2, random_state=0),
        skrep.LogisticProbe(standardize="robust"),
        skrep.LogisticProbeCV(),
        skrep.RidgeProbe(standardize="robust"),
        skrep.ControlTaskProbe(scoring="roc_auc", random_state=0),
        skrep.MDLProbe(random_state=0),
        skrep.ConceptEraser(),
        skrep.ConceptEraser(shrinkage="auto"),
        skrep.MassMeanProbe(),
        skrep.MCR2Embedding(3, max_iter=30, early_stopping=True, random_state=0),
        skrep.LinearCKA(True),
        skrep.NNErrorScorer(),
        skrep.NNErrorScorer(3, task="classification", metric="cosine"),
        skrep.MCR2Embedding(3, hidden_layer_sizes=[4], max_iter=60, random_state=0),
        skrep.NearestSubspaceClassifier(),
        skrep.LayerFeatures(net, "hidden_1"),
        skrep.CodingLengthClustering(affine=True, random_state=0),
        skrep.MCR2Embedding(3, max_iter=30, unlabeled=2, random_state=0),
        skrep.SequenceProbe(random_state=0),
        skrep.RidgeProbeClassifierCV(readout="logistic"),
    ]
    fitted = [(net, {}), *((estimator.fit(X, y), {}) for estimator in plain)]
    grouped = skrep.RidgeProbeClassifierCV().fit(X, y, groups=metadata["groups"])
    fitted.append((grouped, {}))
    on_sparse = skrep.NNErrorScorer(task="angle").fit(sparse.csr_array(X * (X > 1)), y)
    fitted.append((on_sparse, {}))
    for probe in [skrep.RidgeProbeCV(), skrep.RidgeProbeClassifier()]:
        for control in ["type", "shuffle"]:
            wrapper = skrep.ControlTaskProbe(probe, control=control, random_state=0)
            fitted.append((wrapper.fit(X, y, **metadata), metadata))
    return fitted


def audit_a_torch_model(X, y):
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 3))
    return skrep.audit_model(model, X, y, output=lambda out: out, random_state=0)


def edit_a_torch_model(X):
    import torch

    model = torch.nn.Sequential(torch.nn.Tanh())
    options = {"output": lambda out: out[:, 0], "random_state": 0}
    return [
        skrep.patching_test(model, X, X + 1, **options),
        skrep.steering_curve(model, X, "0", [1, 0, 0, 0], strengths=[-1, 1], **options),
    ]


def read_twice(X):
    subject = np.arange(90) // 10
    offsets = np.random.default_rng(0).normal(size=(9, 4))
    layers = {"a": X + 9 * offsets[subject], "b": X[:, ::-1] - 9 * offsets[subject]}
    report = skrep.probe_layers(layers, subject % 2, keep=True, random_state=0)
    results = [
        report,
        report.compare("a", "b"),
        skrep.pca_probe_curve(layers["a"], subject % 2, random_state=0),
        skrep.similarity_matrix(layers["a"], layers["b"], random_state=0),
    ]
    assert all(result.cautious for result in results)
    return results


def make_results(net, layers, X, y, metadata):
    targets = {"class": np.array(list("abc"))[y], "size": X[:, 0] + X[:, 3]}
    twins = [
        skrep.extract_layers(skrep.random_twin(net, random_state=seed), X)
        for seed in range(3)
    ]
    study = {"inputs": X, "random_layers": twins, "random_state": 0, **metadata}
    classifier = skrep.RidgeProbeClassifier().fit(X, y)
    controlled = skrep.ControlTaskProbe(classifier, control="type", random_state=0)
    moved = skrep.maximize_rate_reduction(X, y, max_iter=5)
    rare = np.where(np.arange(90) % 9, X[:, 0] > 4.3, None)
    kept = skrep.probe_layers(
        layers,
        {"rare": rare, **targets},
        scoring={"size": "pearson"},
        missing="drop",
        baselines={"first": X[:, 0]},
        keep=True,
        **study,
    )
    audited = audit_a_torch_model(X, y)
    runs = [skrep.probe_layers(twin, y, random_state=0) for twin in twins]
    return [
        kept,
        kept.compare("hidden_1", "hidden_2"),
        kept.per_class(),
        skrep.list_layers(net, X),
        skrep.audit(layers, targets, **study),
        skrep.probe_layers(layers, targets, **study),
        skrep.probe_layers(layers, y, n_controls=0, random_state=0),
        controlled.fit(X, y, **metadata).evaluate(X, y, **metadata),
        skrep.pca_probe_curve(X, targets, groups=metadata["groups"], random_state=0),
        skrep.erasure_test(classifier, X, y, y, random_state=0),
        skrep.cka_matrix(layers, debiased=True),
        skrep.cka_permutation_test(X, y, n_permutations=9, random_state=0),
        skrep.nn_error(X, targets, groups=metadata["groups"]),
        skrep.check_projection(X, X[:, :2], y, random_state=0),
        moved,
        moved.history,
        skrep.neural_collapse(X, y, random_state=0),
        skrep.probe_transfer(
            layers, y, np.arange(90) % 2, random_layers=twins, random_state=0
        ),
        skrep.similarity_matrix(
            layers,
            layers,
            random_layers=twins,
            groups=metadata["groups"],
            random_state=0,
        ),
        skrep.compare_similarity(X, *layers.values(), random_state=0),
        skrep.describe_layers(layers, y, random_layers=twins, random_state=0),
        audited,
        audited.uses["y"],
        skrep.Report({"layer": ["a", "b"], "score": [0.5, 0.9], "chance": [0.5, 0.5]}),
        skrep.Report(
            {"layer": ["a", "a"], "step": [1.0, 2], "score": [0.5, 0.9]},
            settings={"chance": 0.5},
            kind="lines",
            x="step",
        ),
        skrep.probe_layers(
            {("hidden", i): layer for i, layer in enumerate(layers.values())},
            {"first": y == 0, "constant": np.ones(90)},
            scoring=skrep.recall_at_fpr(0.2),
            groups={"group": metadata["groups"], "type": metadata["types"]},
            given=X[:, 3],
            cv=2,
            correction="fdr",
            random_state=0,
        ),
        *edit_a_torch_model(X),
        skrep.probe_curve(layers, y, shots=[1, 3], n_episodes=3, random_state=0),
        skrep.compare_runs({"A": runs[:2], "B": runs[1:]}),
        skrep.compare_to_reference(layers, [X, X[:, :2]], random_state=0),
        skrep.probe_layers(
            X.cumsum(axis=0),
            X[:, 0].cumsum(),
            order=np.arange(90),
            given=np.array(list("abc"))[y],
            keep=True,
            random_state=0,
        ),
        skrep.probe_layers(
            X,
            {"phase": X[:, 0], "place": X[:, 1:3]},
            task={"phase": "angle"},
            keep=True,
            random_state=0,
        ),
        *read_twice(X),
        skrep.probe_layers({"net": layers, "X": X}, y, keep=True, random_state=0),
        skrep.probe_layers(layers, y, random_state=0).selected,
        skrep.nn_error(layers, y),
        skrep.describe_layers(layers, X[:, 0], random_state=0),
    ]


def store_sequences(folder):
    import torch

    inputs = {
        "input": np.arange(6.0).reshape(2, 3, 1),
        "attention_mask": [[1, 1, 0], [1, 1, 1]],
    }
    model = torch.nn.Sequential(torch.nn.ReLU())
    skrep.extract_layers(model, inputs, pooling="sequences", out=folder)


def store(folder):
    X, y, metadata = make_data()
    net = skrep.RandomReLUFeatures([5, 4], random_state=0).fit(X)
    layers = skrep.extract_layers(net, X, out=folder / "layers")
    store_sequences(folder / "sequences")
    stored = {
        "X": X,
        "y": y,
        "estimators": make_estimators(net, X, y, metadata),
        "results": make_results(net, layers, X, y, metadata),
        "parts": [
            skrep.recall_at_fpr(0.2),
            skrep.make_measure(skrep.rsa),
            skrep.stored.with_splines,
            skrep.Dissimilarities([1, 2, 3]),
        ],
        # A pickled search names its scorer, and a Pipeline may name any function.
        "names": {n: getattr(skrep, n) for n in skrep.__all__ if n != "datasets"},
    }
    (folder / "objects.pickle").write_bytes(pickle.dumps(stored))
    expected = {
        "estimators": [attributes(estimator) for estimator, _ in stored["estimators"]],
        "results": attributes(stored["results"]),
        "uses": [
            attributes(use(estimator, X, y, **routed))
            for estimator, routed in stored["estimators"]
        ],
    }
    (folder / "attributes.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    warnings.simplefilter("ignore", skrep.SkrepWarning)
    (folder := Path(sys.argv[1])).mkdir()
    store(folder)
