import numpy as np
import pytest
from sklearn.datasets import load_digits, make_blobs, make_moons, make_swiss_roll
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE

from skrep import check_projection, nn_error


def tsne(X, perplexity):
    return TSNE(perplexity=perplexity, max_iter=500, random_state=0).fit_transform(X)


@pytest.mark.parametrize("width", [5, 50])
def test_tsne_of_noise_invents_its_clusters(rng, width):
    X = rng.normal(size=(400, width))
    check = check_projection(X, tsne(X, 2), rng.normal(size=400), random_state=0)
    assert check.n_clusters > 5
    assert check.clusters_exist is False
    assert check.hidden == []
    assert "do not exist" in repr(check)


def test_real_clusters_exist():
    digits, blobs = (
        load_digits().data[:500],
        make_blobs(300, 40, cluster_std=6, random_state=0)[0],
    )
    moons = make_moons(400, noise=0.05, random_state=0)[0]
    for X, picture in [
        (digits, tsne(digits, 30)),
        (blobs, PCA(2).fit_transform(blobs)),
        (moons, moons),
    ]:
        assert check_projection(X, picture, random_state=0).clusters_exist is True


def test_pca_of_h1_hides_omega(oscillations):
    _, y, H1, _ = oscillations
    picture = PCA(2).fit_transform(H1)
    check = check_projection(H1, picture, {"ω": y[:, 0]}, random_state=0)
    assert "The picture hides ω" in repr(check)
    assert check.picture_error == pytest.approx(nn_error(picture, y[:, 0]).error)
    assert check.full_error == pytest.approx(nn_error(H1, y[:, 0]).error)


def test_a_faithful_and_a_random_picture(rng, disguise):
    X = rng.integers(99, size=(300, 2)).astype(float)
    same = check_projection(disguise(X), X[:, ::-1], max_samples=200, random_state=0)
    assert (same.neighbors_kept, same.distance_correlation) == pytest.approx(
        (1, 1), abs=1e-4
    )
    assert same.n_samples == 200
    random = check_projection(X, rng.permutation(X), random_state=0)
    assert random.neighbors_kept == pytest.approx(random.neighbors_chance, abs=0.015)
    assert np.abs(random.distance_correlation) < 0.1


def test_pieces_of_one_sheet_are_not_clusters():
    X = make_swiss_roll(600, random_state=0)[0]
    assert check_projection(X, tsne(X, 5), random_state=0).clusters_exist is False
