import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA
from sklearn.model_selection import GroupKFold, KFold
from sklearn.neighbors import KNeighborsRegressor

from skrep import RidgeProbe, RidgeProbeClassifier, RidgeProbeCV, pca_probe_curve


def test_reference_values(oscillations, pyplot):
    _, y, H1, _ = oscillations
    curve = pca_probe_curve(
        H1,
        y[:, 0] > np.median(y[:, 0]),
        n_components=[2, 10, 50, 256],
        probe=RidgeProbeClassifier(0),
        cv=[(np.arange(1500), np.arange(1500, 2000))],
    )
    assert_allclose(curve.explained_variance, [0.2925, 0.6905, 0.9389, 1], atol=1e-4)
    assert_allclose(curve.scores, [0.434, 0.888, 0.980, 0.994])
    assert_allclose(curve.plot().lines[1].get_ydata(), curve.scores)
    assert_allclose(curve.to_frame()["score"], curve.scores)


@pytest.mark.parametrize("width", [12, 150])
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(
    "probe",
    [RidgeProbe(standardize=False), RidgeProbeCV(), KNeighborsRegressor()],
    ids=repr,
)
def test_equals_pca_inside_each_fold(rng, probe, grouped, width):
    X = rng.normal(size=(120, width)) * np.geomspace(5, 0.1, width) + 3
    Y = X[:, [0, 5]] + rng.normal(size=(120, 2))
    groups = np.arange(120) // 4 if grouped else None
    cv = GroupKFold(3) if grouped else KFold(3)
    curve = pca_probe_curve(X, Y, n_components=9, probe=probe, cv=cv, groups=groups)
    assert curve.n_components.tolist() == [1, 2, 4, 8, 9]
    scores = np.zeros((5, 2))
    for a, b in cv.split(X, groups=groups):
        Z = PCA(9, svd_solver="full").fit(X[a]).transform(X)
        extra = {"groups": groups[a]} if grouped and hasattr(probe, "alphas") else {}
        for i, j in np.ndindex(5, 2):
            part = Z[:, : curve.n_components[i]]
            scores[i, j] += probe.fit(part[a], Y[a, j], **extra).score(part[b], Y[b, j])
    assert_allclose(curve.scores, scores / 3, atol=1e-8)


def test_form_of_the_data_does_not_matter(rng, disguise):
    X = rng.integers(9, size=(100, 4)).astype(float)
    y = X[:, 0] + rng.normal(size=100)
    expected = pca_probe_curve(X, y, random_state=0).scores
    found = pca_probe_curve(disguise(X), y, random_state=0).scores
    assert_allclose(found[[0, 1, -1]], expected, atol=1e-6)
    with pytest.raises(ValueError, match="numbers up to 4"):
        pca_probe_curve(X, y, n_components=[5])


@pytest.mark.parametrize("scales", [(1e8, 1), (1, 1e-12)])
def test_a_faint_column_still_counts(rng, scales):
    X = rng.normal(size=(300, 10))
    y, X[:, :2] = X[:, 1].copy(), X[:, :2] * scales
    assert pca_probe_curve(X, y, n_components=[10]).scores > 0.99
