import ast
import inspect
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest
from sklearn.base import BaseEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.utils.estimator_checks import check_estimator

import skrep
from skrep.__main__ import main

ROOT = Path(skrep.__file__).parent
LEVELS = [
    {"base", "stored", "datasets"},
    {"report"},
    {"causal", "geometry"},
    {"probing", "similarity", "neighbors", "networks"},
    {"_results"},
    {"_study"},
    {"_inputs"},
    {"_core"},
    {"exceptions"},
    {"_config"},
    {"_compat", "_optional", "_version"},
]
PUBLIC = [getattr(skrep, name) for name in skrep.__all__ if name != "datasets"]
PUBLIC += [getattr(skrep.datasets, name) for name in skrep.datasets.__all__]
CLASSES = [c for c in PUBLIC if inspect.isclass(c) and issubclass(c, BaseEstimator)]
ESTIMATORS = [
    *(c() for c in CLASSES if c is not skrep.LayerFeatures),  # see test_torch.py
    skrep.ControlTaskProbe(skrep.RidgeProbeClassifier()),
    skrep.RidgeProbeClassifierCV(readout="logistic"),
    skrep.SequenceProbe("mean"),
    skrep.LinearCKA(debiased=True),
    skrep.NNErrorScorer(task="classification"),
    skrep.ControlTaskProbe(LogisticRegression(tol=1e-12, max_iter=2000), n_controls=1),
]


def imports_of(path):
    package = ".".join(path.relative_to(ROOT.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ([*module.split("."), alias.name] for alias in node.names)


def rank(part):
    return next(i for i, level in enumerate(reversed(LEVELS)) if part in level)


@pytest.mark.parametrize("path", sorted(ROOT.rglob("*.py")), ids=lambda p: p.name)
def test_imports_go_one_way(path):
    topic = path.relative_to(ROOT).parts[0].removesuffix(".py")
    for top, *rest in imports_of(path):
        if top == "skrep" and not topic.startswith("__") and rest[0] != topic:
            assert rank(rest[0]) < rank(topic)
        if top == "sklearn":
            assert not any(part.startswith("_") for part in rest)
        if topic == "_core":
            assert top in {"skrep", "numpy", "scipy", *sys.stdlib_module_names}


def test_import_needs_no_extra():
    extras = {"torch", "matplotlib", "dask", "tqdm", "transformers"}
    code = f"import sys, skrep; assert not {extras} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::skrep.SkrepWarning")
@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_check_estimator(estimator):
    results = check_estimator(estimator, on_skip=None)
    skipped = [str(r["exception"]) for r in results if r["status"] != "passed"]
    assert len(results) > 30
    assert all("pandas is not installed" in reason for reason in skipped)


@pytest.mark.parametrize("thing", PUBLIC, ids=lambda t: getattr(t, "__name__", repr(t)))
def test_docstrings(thing):
    docscrape = pytest.importorskip("numpydoc.docscrape")
    doc = docscrape.NumpyDocString(inspect.getdoc(thing))
    assert doc["Examples"]
    if hasattr(thing, "__dataclass_fields__"):
        assert [a.name for a in doc["Attributes"]] == list(thing.__dataclass_fields__)
    elif inspect.isfunction(thing) or hasattr(thing, "fit"):
        documented = [n for p in doc["Parameters"] for n in p.name.split(", ")]
        documented = [name.lstrip("*") for name in documented]
        assert documented == list(inspect.signature(thing).parameters)
        related = [
            name.split(".")[0] for names, _ in doc["See Also"] for name, _ in names
        ]
        assert related
        assert set(related) <= set(skrep.__all__)


def test_demo(capsys):
    main([])
    rows = [r for r in capsys.readouterr().out.splitlines() if r.startswith("hidden_")]
    assert len(rows) == 4  # three layers, and the selected one
    assert all(float(row.split()[1]) > 0.93 for row in rows)
    assert rows[2].endswith("above baselines")
