import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg
from scipy.special import softmax
from sklearn.metrics import log_loss
from sklearn.metrics.pairwise import cosine_similarity

from skrep import (
    NearestSubspaceClassifier,
    info_nce,
    neural_collapse,
    plot_cosines,
    subspace_angles,
)

Y = np.arange(120) % 4


def test_subspaces_equal_the_svds(rng, form):
    Z = rng.integers(-3, 9, size=(120, 7)).astype(float)
    bases = [np.linalg.svd(Z[j == Y]).Vh[:2].T for j in range(4)]
    expected = [[linalg.subspace_angles(a, b).min() for a in bases] for b in bases]
    assert_allclose(
        subspace_angles(form(Z), Y, n_components=2), np.degrees(expected), atol=1e-6
    )
    residuals = [np.linalg.norm(Z - Z @ basis @ basis.T, axis=1) for basis in bases]
    predicted = NearestSubspaceClassifier(2).fit(form(Z), Y).predict(form(Z))
    assert_array_equal(predicted, np.argmin(residuals, axis=0))


@pytest.mark.parametrize("width", [2, 9])
def test_collapse_equals_its_definition(rng, disguise, width):
    Z = (
        rng.integers(5, size=(120, width)) + rng.integers(9, size=(4, width))[Y]
    ).astype(float)
    means = np.array([Z[j == Y].mean(axis=0) for j in range(4)])
    within, M = np.cov((Z - means[Y]).T, ddof=0), means - means.mean(axis=0)
    result = neural_collapse(disguise(Z), Y)
    assert result.within_class == pytest.approx(
        np.trace(within @ linalg.pinvh(M.T @ M / 4, rtol=1e-9)) / 4
    )
    frame = (np.eye(4) - 1 / 4) / 3**0.5
    assert result.etf_distance == pytest.approx(
        linalg.norm(M @ M.T / linalg.norm(M @ M.T) - frame)
    )
    assert result.within_share == pytest.approx(within.trace() / Z.var(axis=0).sum())


def test_collapse_counts_dimensions_and_knows_chance(rng):
    Z = rng.normal(size=(120, 4)) * (np.arange(4) <= Y[:, None])
    result = neural_collapse(Z, Y)
    assert result.dimensions.tolist() == [1, 2, 3, 4]
    shuffled = [neural_collapse(Z, rng.permutation(Y)).within_share for _ in range(100)]
    assert np.mean(shuffled) == pytest.approx(result.within_share_chance, abs=0.003)
    assert (
        neural_collapse([[1, 0], [-1, 0], [0, 1], [0, -1]], [0, 0, 1, 1]).within_class
        == np.inf
    )


def test_info_nce_is_a_cross_entropy_in_bits(rng):
    A, noise = rng.normal(size=(2, 2000, 5))
    expected = log_loss(
        range(2000), softmax(cosine_similarity(A, A + noise) / 0.2, axis=1)
    )
    assert info_nce(A * 1e-6, A + noise, temperature=0.2) == pytest.approx(
        expected / np.log(2)
    )


def test_cosines_are_sorted_by_class(pyplot):
    ax = plot_cosines(
        np.eye(4)[Y], np.array(["$\\a$", "b", "c", "d"])[Y], max_samples=8
    )
    ax.figure.canvas.draw()
    assert_array_equal(ax.images[0].get_array(), np.kron(np.eye(4), np.ones((2, 2))))
