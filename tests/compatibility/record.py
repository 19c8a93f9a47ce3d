"""Record what is new in the public API, and store objects for a new format version.

Run: python tests/compatibility/record.py [folder for a new version's objects]
"""

import inspect
import json
import pickle
import sys
from pathlib import Path

import numpy as np

import skrep

SIGNATURES = Path(__file__).with_name("signatures.json")


def describe(function):
    parameters = inspect.signature(function).parameters.values()
    return [
        "*" * (p.kind == p.KEYWORD_ONLY) + str(p.replace(annotation=p.empty))
        for p in parameters
        if p.name != "self"
    ]


def signatures():
    """Return each public callable's parameters; a star marks a keyword-only one."""
    things = {name: getattr(skrep, name) for name in skrep.__all__}
    things |= {
        f"datasets.{n}": getattr(skrep.datasets, n) for n in skrep.datasets.__all__
    }
    found = {}
    for name, thing in things.items():
        if callable(thing) and thing is not skrep.SkrepWarning:
            found[name] = describe(thing)
        methods = (
            inspect.getmembers(thing, inspect.isfunction)
            if inspect.isclass(thing)
            else []
        )
        for key, method in methods:
            is_public = key == "__call__" or not key.startswith("_")
            if is_public and inspect.unwrap(method).__module__.startswith("skrep"):
                found[f"{name}.{key}"] = describe(method)
    return found


def use(thing, X, y):
    """Return numbers that depend on all that a fitted estimator has stored."""
    if hasattr(thing, "partial_fit"):
        thing.partial_fit(X[:9], y[:9])
    if hasattr(thing, "transform"):
        return thing.transform(X[:3])
    if hasattr(thing, "predict"):
        return np.append(thing.predict(X[:3]), thing.score(X, y))
    return getattr(thing, "cka_", None) or thing.codelength_


def store(folder):
    rng, y = np.random.default_rng(0), np.arange(60) % 2
    X = rng.normal(size=(60, 3)) + np.outer(y, [4, 0, 0])
    net = skrep.RandomReLUFeatures([5, 4], random_state=0).fit(X)
    layers = skrep.extract_layers(net, X, out=folder / "layers")
    estimators = [
        net,
        skrep.RidgeProbe(),
        skrep.RidgeProbeCV(),
        skrep.RidgeProbeClassifier(),
        skrep.RidgeProbeClassifierCV(),
        skrep.ControlTaskProbe(n_controls=1, random_state=0),
        skrep.MDLProbe(random_state=0),
        skrep.ConceptEraser(),
        skrep.LinearCKA(True),
        skrep.NNErrorScorer(),
        skrep.MCR2Embedding(2, hidden_layer_sizes=[4], max_iter=60, random_state=0),
        skrep.NearestSubspaceClassifier(),
        skrep.LayerFeatures(net, "hidden_1"),
    ]
    estimators = [estimator.fit(X, y) for estimator in estimators]
    results = [
        skrep.audit(layers, y, inputs=X, random_state=0),
        skrep.probe_layers(layers, y, inputs=X, random_state=0),
        estimators[5].evaluate(X, y),
        skrep.erasure_test(estimators[3], X, y, y, random_state=0),
        skrep.cka_permutation_test(X, y, n_permutations=9, random_state=0),
        skrep.nn_error(X, y),
        skrep.check_projection(X, X[:, :2], y, random_state=0),
        skrep.maximize_rate_reduction(X, y, max_iter=5),
        skrep.neural_collapse(X, y),
    ]
    (folder / "objects.pickle").write_bytes(pickle.dumps((X, y, estimators, results)))
    expected = {
        "estimators": [np.asarray(use(e, X, y)).tolist() for e in estimators],
        "results": [repr(result) for result in results],
    }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    recorded = json.loads(SIGNATURES.read_text()) if SIGNATURES.exists() else {}
    for name, parameters in signatures().items():
        old = recorded.setdefault(name, [])
        old += [parameter for parameter in parameters if parameter not in old]
    lines = (f" {json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(recorded.items()))
    SIGNATURES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for folder in map(Path, sys.argv[1:]):
        folder.mkdir()
        store(folder)
