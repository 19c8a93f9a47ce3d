"""Clusters by coding length, and unlabelled rows in the embedding."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation
from sklearn.datasets import load_digits, make_blobs
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import KNeighborsClassifier

import skrep
from skrep import CodingLengthClustering, MCR2Embedding, SkrepWarning, coding_length
from skrep.geometry._segmentation import Code


def subspaces(rng, dimensions=(3, 2, 1), width=8, size=80, noise=0.02):
    parts = [
        rng.normal(size=(size * k, k)) @ rng.normal(size=(k, width)) for k in dimensions
    ]
    X = np.vstack(parts)
    return X + noise * rng.normal(size=X.shape), np.repeat(
        range(len(parts)), list(map(len, parts))
    )


def fit(X, *args, **options):
    return CodingLengthClustering(*args, random_state=0, **options).fit(X)


@pytest.mark.parametrize("eps", ["auto", 0.1])
def test_subspaces_are_found_and_coded_by_the_definition(rng, eps):
    X, y = subspaces(rng)
    model = fit(X[::2], eps=eps)
    assert model.dimensions_.tolist() == [3, 2, 1]
    assert (model.labels_ == y[::2]).mean() > 0.98
    assert (pickle.loads(pickle.dumps(model)).predict(X[1::2]) == y[1::2]).mean() > 0.97
    length = coding_length(X[::2], model.labels_, eps=model.eps_)
    assert model.coding_length_ == pytest.approx(length)
    assert model.saved_bits_ == pytest.approx(
        coding_length(X[::2], eps=model.eps_) - length
    )
    assert model.chance_saved_bits_ == 0
    if eps == "auto":
        costs = [
            coding_length(X[::2], model.labels_, eps=eps) + X[::2].size * np.log2(eps)
            for eps in model.eps_ * np.array([1, 0.9, 1.1])
        ]
        assert np.argmin(costs) == 0
    else:
        assert model.eps_ == pytest.approx(eps)


@settings(max_examples=10)
@given(st.integers(0, 99), st.sampled_from([3, 9]))
def test_a_rows_cost_and_a_merge_are_differences_of_coding_lengths(seed, width):
    rng = np.random.default_rng(seed)
    X, labels, code = (
        rng.normal(size=(18, width)),
        np.arange(18) % 3,
        Code(False, 0.1, 0),
    )
    eps = np.sqrt(0.1 * width)
    now = coding_length(X, labels, eps=eps)
    costs = code.row_costs(X, code.partition(X, labels).spectra, 0.1, labels)
    moved = coding_length(X, np.where(np.arange(18) == 0, 2, labels), eps=eps)
    assert costs[0, 2] - costs[0, 0] == pytest.approx(moved - now)
    for coder in (code, code._replace(is_affine=True)):
        merges = coder.merge_costs(
            [coder.cluster(X[labels == j]) for j in range(3)], 0.1
        )
        assert merges[1, 2] == pytest.approx(
            coder.partition(X, labels > 0).cost - coder.partition(X, labels).cost
        )


@settings(max_examples=12)
@given(st.integers(0, 99), st.sampled_from([2, 10, 200]), st.booleans())
def test_one_normal_cloud_is_one_cluster(seed, width, affine):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(120, width)) @ rng.normal(size=(width, width)) + rng.normal(
        size=width
    )
    model = fit(X, affine=affine)
    assert (model.n_clusters_, model.saved_bits_) == (1, 0)


def test_a_given_number_of_clusters_stands_beside_that_of_noise(rng):
    model = fit(rng.normal(size=(300, 5)), 4)
    assert len(np.unique(model.labels_)) == model.n_clusters_ == 4
    assert model.saved_bits_ == pytest.approx(model.chance_saved_bits_, rel=0.3)
    assert model.saved_bits_ < 0
    assert np.bincount(model.labels_).min() > 20
    assert fit(rng.normal(size=(50, 2)), 50).n_clusters_ == 50


def test_the_form_of_the_rows_changes_no_affine_cluster(disguise):
    X, y = make_blobs(
        200, n_features=3, centers=20 * np.eye(3), cluster_std=2, random_state=0
    )
    X = X.round()
    expected, found = fit(X, affine=True), fit(disguise(X), affine=True)
    assert adjusted_rand_score(y, expected.labels_) == 1
    assert adjusted_rand_score(y, found.labels_) == 1
    assert found.saved_bits_ == pytest.approx(expected.saved_bits_, rel=1e-3)


def test_scale_dead_units_and_copies_change_no_linear_cluster(rng):
    X, _ = subspaces(rng)
    expected = fit(X)
    found = fit(np.column_stack([1e-9 * X, np.zeros(len(X)), np.ones(len(X))]))
    assert_array_equal(found.labels_, expected.labels_)
    assert_allclose(
        [found.eps_ * 1e9, found.saved_bits_],
        [expected.eps_, expected.saved_bits_],
        rtol=1e-4,
    )
    assert_array_equal(fit(X.repeat(3, axis=0)).labels_, expected.labels_.repeat(3))


@pytest.mark.parametrize(
    ("width", "size", "noise", "n_axes"),
    [(500, 30, 0.2, 18), (8, 80, 0, 6), (70, 800, 0.05, 70)],
)
def test_wide_noiseless_and_long_layers(rng, width, size, noise, n_axes):
    X, y = subspaces(rng, width=width, size=size, noise=noise)
    model = fit(X)
    assert adjusted_rand_score(y, model.labels_) > 0.95
    assert (model.n_components_, model.dimensions_.tolist()) == (n_axes, [3, 2, 1])


@pytest.mark.parametrize("affine", [False, True])
def test_clouds_that_are_not_normal_stay_whole(rng, affine):
    for X in [
        rng.normal(size=(500, 10)) / np.sqrt(rng.chisquare(3, (500, 1))),
        np.maximum(rng.normal(size=(500, 20)) - 1, 0),
    ]:
        model = fit(X, affine=affine)
        assert (model.n_clusters_, model.saved_bits_) == (1, 0)
        assert model.chance_saved_bits_ > 100


@pytest.mark.parametrize(
    ("n_rows", "width", "n_blobs"), [(1500, 128, 4), (300, 768, 10), (400, 32, 2)]
)
def test_blobs_are_found_at_any_width(n_rows, width, n_blobs):
    X, y = make_blobs(n_rows, n_features=width, centers=n_blobs, random_state=0)
    for layer in [X, np.maximum(X, 0)]:
        model = fit(layer, affine=True)
        assert adjusted_rand_score(y, model.labels_) > 0.95
        assert_array_equal(model.predict(layer), model.labels_)


def test_rectified_units_of_few_inputs_stay_whole(rng):
    X = np.maximum(rng.normal(size=(600, 10)) @ rng.normal(size=(10, 60)), 0)
    assert fit(X, affine=True).n_clusters_ == 1


@pytest.mark.parametrize("seed", range(3))
def test_a_moving_body_is_not_cut_into_its_faces(seed):
    """Two boxes turn before a near camera, which bends their tracks a little."""
    rng = np.random.default_rng(seed)
    tracks = []
    for n_points in (240, 120):
        points = rng.uniform(-1, 1, (n_points, 3))
        points[np.arange(n_points), rng.integers(3, size=n_points)] = 1
        steps = rng.normal(size=(2, 25, 3)).cumsum(axis=1) / 20
        frames = [
            Rotation.from_rotvec(turn).apply(points) + shift
            for turn, shift in zip(*steps, strict=True)
        ]
        seen = np.hstack([frame[:, :2] / (8 + frame[:, 2:]) for frame in frames])
        drift = rng.normal(size=(n_points, 25, 2)).cumsum(axis=1).reshape(n_points, -1)
        tracks.append(1000 * seen + drift / 10)
    labels = fit(np.vstack(tracks), affine=True).labels_
    assert adjusted_rand_score(np.repeat([0, 1], [240, 120]), labels) > 0.95


def test_two_small_blobs_beside_a_large_one_stay_apart():
    X, y = make_blobs([900, 50, 50], n_features=32, random_state=1)
    assert adjusted_rand_score(y, fit(X, affine=True).labels_) == 1


@pytest.mark.parametrize("width", [2, 32])
def test_long_parallel_clusters_are_found(rng, width):
    y = np.arange(900) % 3
    X = rng.normal(size=(900, width))
    X[:, 0] *= 30
    X[:, 1] += 12 * y
    assert adjusted_rand_score(y, fit(X, affine=True).labels_) > 0.99


def test_what_cannot_be_clustered(rng):
    X = rng.normal(size=(5, 2)).repeat(2, axis=0)
    for options, words in [
        ({"n_clusters": 6}, "5 distinct rows"),
        ({"eps": "best"}, "eps"),
        ({"eps": 0}, "eps"),
    ]:
        with pytest.raises(ValueError, match=words):
            fit(X, **options)
    with pytest.raises(MemoryError, match="SKREP_MEMORY_GIB"):
        fit(np.broadcast_to(np.float32("nan"), (2_000_000, 1000)))
    assert fit(np.ones((9, 3))).labels_.tolist() == [0] * 9


def test_unlabelled_digits_help_the_embedding():
    X, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    X, y = X[order], y[order]
    partial = np.where(np.arange(1200) < 100, y[:1200], -1)

    def accuracy(model):
        return (
            KNeighborsClassifier(1)
            .fit(model.transform(X[:100]), y[:100])
            .score(model.transform(X[1200:]), y[1200:])
        )

    helped = MCR2Embedding(unlabeled=-1, max_iter=300, random_state=0).fit(
        X[:1200], partial
    )
    alone = MCR2Embedding(max_iter=300, random_state=0).fit(X[:100], y[:100])
    assert accuracy(helped) > max(0.93, accuracy(alone) + 0.03)
    assert helped.score(X[:1200], partial) == pytest.approx(
        helped.score(X[:100], y[:100])
    )
    with pytest.raises(ValueError, match="unlabeled=-1"):
        MCR2Embedding(max_iter=1).fit(X[:1200], partial)


def test_a_marker_that_no_row_has_changes_nothing(rng):
    X, y = make_blobs(60, random_state=0)
    with skrep.config_context(silence="far_from_bound"):
        plain, marked = (
            MCR2Embedding(max_iter=5, unlabeled=marker, random_state=0).fit_transform(
                X, y
            )
            for marker in (None, -1)
        )
        assert_array_equal(plain, marked)
        words = np.where(np.arange(60) < 20, y.astype(str), "?")
        assert MCR2Embedding(max_iter=5, unlabeled="?").fit_transform(
            X, words
        ).shape == (60, 9)
    with pytest.raises(ValueError, match="class"):
        MCR2Embedding(unlabeled=-1).fit(X, np.where(y > 0, -1, 0))


def test_one_loud_column_hides_no_clusters(rng):
    y = np.arange(600) % 3
    X = np.column_stack(
        [rng.normal(size=(600, 4)) + 10 * np.eye(4)[y], 1e4 * rng.normal(size=600)]
    )
    assert adjusted_rand_score(y, fit(X, affine=True).labels_) == 1
    with pytest.raises(ValueError, match="eps=1e-09 is too small"):
        fit(X, eps=1e-9)


def test_a_collapsed_layer_gets_a_caution(rng):
    with pytest.warns(SkrepWarning, match="only 10 distinct rows"):
        fit(rng.normal(size=(10, 8)).repeat(60, axis=0), affine=True)


@pytest.mark.parametrize(
    ("dtype", "marker"), [(object, -1), (str, -1), (float, np.nan)]
)
def test_any_marker_is_left_out_of_the_classes_and_the_scores(dtype, marker):
    X, y = make_blobs(60, random_state=0)
    labels = (y if dtype is float else y.astype(str)).astype(dtype)
    labels[::2] = marker
    with skrep.config_context(silence="far_from_bound"):
        model = MCR2Embedding(max_iter=5, unlabeled=marker).fit(X, labels)
    assert model.transform(X).shape == (60, 9)
    assert skrep.rate_reduction_scorer(model, X, labels) == pytest.approx(
        model.score(X[1::2], y[1::2])
    )
