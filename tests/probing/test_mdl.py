import warnings

import numpy as np
import pytest
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

from skrep import LogisticProbeCV, MDLProbe, RidgeProbeClassifier, SkrepWarning


@pytest.fixture
def data(rng):
    y = np.repeat(np.arange(3), 400)  # sorted by class
    return (rng.integers(5, size=(1200, 4)) + 3 * np.eye(3, 4)[y]).astype(float), y


def test_equals_the_online_code(data):
    X, y = data
    order = np.random.default_rng(1).permutation(1200)
    bits = 60 * np.log2(3)
    for start, stop in [(60, 300), (300, 1200)]:
        sent, block = order[:start], order[start:stop]
        alpha = LogisticProbeCV().fit(X[sent], y[sent]).alpha_
        logistic = LogisticRegression(C=1 / (alpha * start), tol=1e-12, max_iter=999)
        probe = make_pipeline(StandardScaler(), logistic).fit(X[sent], y[sent])
        bits += log_loss(
            y[block], probe.predict_proba(X[block]), normalize=False
        ) / np.log(2)
    mdl = MDLProbe(fractions=[0.05, 0.25], random_state=1).fit(X, y)
    assert mdl.codelength_ == pytest.approx(bits)
    assert (
        mdl.compression_ == mdl.score(X, y) == pytest.approx(1200 * np.log2(3) / bits)
    )


def test_shuffled_labels_do_not_compress_beyond_their_counts(data, rng):
    X, y = data
    with pytest.warns(SkrepWarning, match="below the chance level"):
        shuffled = MDLProbe(random_state=0).fit(X, rng.permutation(y))
    assert 0.98 < shuffled.compression_ < 1
    with warnings.catch_warnings(action="ignore", category=SkrepWarning):
        skewed = MDLProbe(DummyClassifier(), random_state=0).fit(
            X, np.arange(1200) < 120
        )
    entropy = -0.1 * np.log2(0.1) - 0.9 * np.log2(0.9)
    assert skewed.chance_compression_ == pytest.approx(1 / entropy, rel=0.03)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The compression")
@pytest.mark.parametrize("probe", [None, DecisionTreeClassifier()], ids=repr)
def test_a_class_of_one_gives_a_finite_code(data, probe):
    X, y = data
    labels = np.array(list("bcd"))[y]
    labels[5] = "a"  # sorts first, so unaligned columns would show
    rare, usual = (
        MDLProbe(probe, random_state=0).fit(X, t).codelength_ for t in (labels, y)
    )
    assert rare == pytest.approx(usual, rel=0.1)


@pytest.mark.slow
def test_form_of_the_data_does_not_matter(data, disguise):
    X, y = data
    mdl = MDLProbe(fractions=[0.05], random_state=0)
    assert mdl.fit(disguise(X), y).codelength_ == pytest.approx(
        mdl.fit(X, y).codelength_
    )


@pytest.mark.slow
def test_in_a_pipeline_and_with_bad_options(data, routing):
    X, y = data[0][::7], data[1][::7]
    pipe, cv = (
        make_pipeline(StandardScaler(), MDLProbe(random_state=0)),
        [(range(172), range(172))],
    )
    assert cross_val_score(pipe, X, y, cv=cv) > 1.2
    with pytest.raises(TypeError, match="predict_proba"):
        MDLProbe(RidgeProbeClassifier()).fit(X, y)
    with pytest.raises(ValueError, match="shares in"):
        MDLProbe(fractions=[10, 100]).fit(X, y)


def test_a_wide_layer_compresses_unless_the_probe_overfits(rng):
    y = rng.integers(2, size=3000)
    X = rng.normal(size=(3000, 768))
    X[:, :100] += 0.2 * y[:, None]
    mdl = MDLProbe(random_state=0).fit(X, y)
    assert mdl.compression_ > 1.25 * mdl.chance_compression_
    with pytest.warns(SkrepWarning, match="below the chance level"):
        MDLProbe(LogisticRegression(), random_state=0).fit(X, y)
